"""The words that the parts of the page share."""

from __future__ import annotations

from hangproof.model.history import RankLog
from hangproof.model.wording import name_signal
from hangproof.report.page.markup import clip
from hangproof.report.page_model import PageModel
from hangproof.report.phrases import line_of, place_of


def within(place: str, longest: int) -> str:
    """A long file name gives way to its line number."""
    name, colon, line = place.rpartition(":")
    return clip(name, longest - len(line) - 1) + colon + line if line.isdecimal() else clip(place, longest)


def state_of(model: PageModel, log: RankLog) -> tuple[str, str]:
    """What the rank was doing at the verdict, and where."""
    if log.absent:
        return "no record", ""
    if pending := model.pending.get(log.rank):
        state = "gave up" if log.failure or log.gone else "waiting"
        return f"{state} in {pending.call.op}", place_of(pending.call.site.stack)
    if log.failure and log.failure.type != "SystemExit":
        return f"raised {log.failure.type}", line_of(log.failure.stack)
    if log.gone and (log.exit_code or 0) < 0:
        return f"died of {name_signal(-(log.exit_code or 0))}", line_of(log.main_stack)
    if log.gone:
        return "exited" if log.exit_code is None else f"exited with status {log.exit_code}", ""
    if log.exiting:
        return "exiting", ""
    return ("in no collective", line_of(log.main_stack)) if log.stacks else ("record ends", "")

"""The table that `hangproof status` prints."""

from __future__ import annotations

import shlex

from hangproof.model.notes import SlowRanks
from hangproof.model.status import JobStatus, RankStatus
from hangproof.model.wording import count_of, name_ranks
from hangproof.report import notes
from hangproof.report.document import Document, Line, align, indented, joined
from hangproof.report.phrases import line_of, name_call, name_duration, shortened

_MOST_ROWS = 32
_QUEUED = "Under NCCL a host runs ahead: `queued` is the call that its GPU cannot get past yet."


def render(status: JobStatus, cwd: str) -> Document:
    folder = shortened(status.folder, cwd)
    backends = f" on {', '.join(status.backends)}" if status.backends else ""
    title = f"RUNNING: {count_of(len(status.ranks), 'rank')}{backends}, in {folder}"
    by_steps = any(rank.step for rank in status.ranks)
    rows = [["rank", "step", "calls", "steps/s" if by_steps else "calls/s", "waiting", "now"]]
    groups = _groups(status.ranks)
    rows += [_row(alike) for alike in groups[:_MOST_ROWS]]

    remarks = [f"... and {count_of(len(groups[_MOST_ROWS:]), 'more row')}"] if groups[_MOST_ROWS:] else []
    remarks += [_QUEUED] if any(rank.doing == "queued" for rank in status.ranks) else []
    remarks += [f"Note: {notes.describe(SlowRanks(status.slow))}."] if status.slow else []
    if status.is_broken:
        remarks.append(f"These calls do not pair up: `hangproof explain {shlex.quote(folder)}` says why.")
    elif status.has_report:
        remarks.append(f"A report has been written while it ran: {folder}/report.json")
    table = (indented(line)._replace(wraps=False) for line in align(rows))
    return joined([[Line(title, len("RUNNING:"), wraps=False)], table, map(indented, remarks)])


def _groups(ranks: tuple[RankStatus, ...]) -> list[list[RankStatus]]:
    """A row for each rank; or in a large job, for those that do the same, the fewest first."""
    if len(ranks) <= _MOST_ROWS:
        return [[rank] for rank in ranks]
    alike: dict[object, list[RankStatus]] = {}
    for rank in ranks:
        alike.setdefault((rank.step, rank.doing, rank.site and rank.site.identity), []).append(rank)
    return sorted(alike.values(), key=len)


def _row(alike: list[RankStatus]) -> list[str]:
    status = max(alike, key=lambda rank: rank.seconds)
    who = name_ranks((rank.rank for rank in alike), most=4).partition(" ")[2]
    if status.doing == "no record":
        return [who, "-", "-", "-", "-", status.doing]
    rate = (
        "-" if status.rate is None else f"{status.rate:.3g}" if status.rate < 1000 else f"{status.rate:.0f}"
    )
    waited = _duration(status) if status.doing in ("waiting", "queued") else "-"
    return [who, str(status.step), str(status.calls), rate, waited, _now(status)]


def _now(status: RankStatus) -> str:
    if not (status.call and status.site):
        return status.doing
    place = line_of(status.site.stack)
    call = name_call(status.call) + (f" at {place}" if place else "")
    if status.doing == "working":
        return f"last call {_duration(status)} ago: {call}"
    awaited = f", for {name_ranks(status.awaited, most=4)}" if status.awaited else ""
    return f"{'queued' if status.doing == 'queued' else 'in'} {call}{awaited}"


def _duration(status: RankStatus) -> str:
    return name_duration(max(status.seconds, 0))  # another machine's clock may be ahead

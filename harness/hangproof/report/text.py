"""The report as text. The answer comes first, in the user's own code."""

from __future__ import annotations

import itertools
import textwrap

from hangproof.model.causes import Diverged
from hangproof.model.findings import Finding
from hangproof.model.frames import Frame, Stack, innermost_user_frame
from hangproof.model.history import History, RankLog, ThreadStack
from hangproof.model.operations import Raised
from hangproof.model.verdict import Outcome
from hangproof.model.wording import count_of, name_ranks
from hangproof.report import decision, notes
from hangproof.report.causes import words_of
from hangproof.report.document import Document, Line, headline, indented, joined
from hangproof.report.escaping import printable
from hangproof.report.phrases import label, name_frame, name_injection, shortened
from hangproof.report.table import divergence_table
from hangproof.report.verdict import summary_of

ADD_OUT = indented("Full report: add --out DIR to write it")._replace(wraps=False)
_GUESS = "The choice of rank and line is a guess, from the stacks and the source."
_LINES_BEFORE = 1
_MOST_LINES_AFTER = 4
_MAX_MESSAGE_LINES = 12
_MAX_STACKS = 16
_THREADS = {"thread": ", another thread", "child": ", a child process"}


def render(history: History, finding: Finding, cwd: str, page: str | None) -> Document:
    """The report of a finding. Paths below `cwd` are shortened; `page` is that of the full report."""
    _, fix, explanation = words_of(finding)
    shows_stacks = finding.outcome == Outcome.INTERRUPTED or (
        finding.outcome in (Outcome.HANG, Outcome.TIMEOUT) and not finding.certain
    )
    answer, chains = _answer(history, finding, cwd), _chains(finding)
    if explanation:
        answer.append(indented(explanation))
    if not finding.raised and not shows_stacks and not chains:
        answer += [
            indented(f"See also {name_frame(f, cwd)} (rank {rank}).") for rank, f in finding.places[1:]
        ]

    advice = [indented(f"Fix: {fix}")._replace(emphasis=len("  Fix:"))] if fix else []
    advice += [indented(f"Note: {notes.describe(note)}.") for note in finding.notes]
    if page:
        advice.append(indented(f"Full report: {shortened(page, cwd)}")._replace(wraps=False))

    return joined(
        [
            [headline(finding.outcome, label(finding.outcome, finding.certain), summary_of(finding))],
            answer,
            chains,
            map(indented, _traceback(history, finding.raised, cwd) if finding.raised else []),
            [divergence_table(history, finding.divergence)] if finding.divergence else [],
            map(indented, _stacks(history, cwd) if shows_stacks and not history.is_from_dumps else []),
            [indented(name_injection(injection, cwd)) for injection in finding.injections],
            advice,
        ]
    )


def _answer(history: History, finding: Finding, cwd: str) -> list[Line]:
    """The line to edit: where the ranks parted if that is known, and else the most responsible line."""
    found, place = finding.decision, finding.places[0].frame if finding.places else None
    if found is None:
        guess = [] if finding.is_blame_observed else [indented(_GUESS)]
        return [*_excerpt(history, place, cwd), *guess] if place else []
    # The lines that it leads to are shown below it, if they are near.
    line, same_file = found.frame.line, place is not None and place.file == found.frame.file
    then = (found.exit_line, place.line if place and same_file else 0)
    last = max([line, *(number for number in then if 0 < number - line <= _MOST_LINES_AFTER)])
    lines = _excerpt(history, found.frame, cwd, (line, last), decision.name_ways(found))
    lines += map(indented, filter(None, [*decision.name_values(found), decision.caveat(found)]))
    if place is None or (same_file and line <= place.line <= last):
        return lines
    if found.is_a_lead:
        return [*_excerpt(history, place, cwd), Line(""), *lines]
    return [*lines, Line(""), *_excerpt(history, place, cwd, (place.line, place.line))]


def _chains(finding: Finding) -> list[Line]:
    found = finding.evidence
    if not isinstance(found, Diverged) or finding.raised or not found.call.site.stack:
        return []
    return list(map(indented, decision.chains(found)))


def _excerpt(
    history: History, frame: Frame, cwd: str, span: tuple[int, int] | None = None, remark: str = ""
) -> list[Line]:
    first, last = span or (frame.line - _LINES_BEFORE, frame.line)
    texts = {n: history.sources.text(frame.file, n) for n in range(first, last + 1)}
    known = {number: text for number, text in texts.items() if text and text.strip()}
    lines = [indented(name_frame(frame, cwd) + (f": {remark}" if remark else ""))]
    for number, code in zip(known, textwrap.dedent("\n".join(known.values())).split("\n"), strict=False):
        gutter = f"{'>' if number == frame.line else ' '} {number:4} | "
        line = indented(gutter + code[:200])._replace(gutter=len(gutter) + 2)
        lines.append(line._replace(emphasis=len(printable(line.text))) if number == frame.line else line)
    return lines


def _traceback(history: History, raised: Raised, cwd: str) -> list[str]:
    message = f"{raised.type}: {raised.message}".removesuffix(": ").splitlines()
    return ["Traceback:", *_frames(history, raised.stack, cwd), *message[:_MAX_MESSAGE_LINES]]


def _stacks(history: History, cwd: str) -> list[str]:
    """Each rank's stacks, once for all the ranks that have the same."""
    alike: dict[tuple[ThreadStack, ...] | str, list[int]] = {}
    for rank, log in history.ranks.items():
        own = tuple(s for s in log.stacks if s.thread == "main" or innermost_user_frame(s.stack))
        alike.setdefault(own or _why_no_stack(log), []).append(rank)
    lines = []
    for threads, ranks in list(alike.items())[:_MAX_STACKS]:
        if isinstance(threads, str):
            lines.append(f"{name_ranks(ranks)}: {threads}")
            continue
        for entry in threads:
            which = _THREADS.get(entry.kind, "") + (", which sleeps in a loop" if entry.is_polling else "")
            lines += [f"{name_ranks(ranks)}{which}:", *_frames(history, entry.stack, cwd)]
    if others := [rank for ranks in list(alike.values())[_MAX_STACKS:] for rank in ranks]:
        lines.append(f"{name_ranks(others)}: see the full report")
    for stack in dict.fromkeys(history.other_stacks):
        lines += ["a process that is not one of these ranks:", *_frames(history, stack, cwd)]
    return lines


def _why_no_stack(log: RankLog) -> str:
    if log.absent:
        return "no record"
    if not log.gone:
        return "no stack (stopped, or not yet started)"
    return "exited" if log.exit_code is None else f"exited with status {log.exit_code}"


def _frames(history: History, stack: Stack, cwd: str) -> list[str]:
    """Outermost first, with each stretch of library frames folded into a line."""
    start = next((i for i, frame in enumerate(stack) if not frame.library), 0)
    lines = []
    for is_library, run in itertools.groupby(stack[start:], key=lambda frame: bool(frame.library)):
        frames = list(run)
        if is_library:
            libraries = ", ".join(dict.fromkeys(frame.library for frame in frames))
            lines.append(
                f"  ({count_of(len(frames), 'frame')} of {libraries}, ending in {frames[-1].function})"
            )
            continue
        for frame in frames:
            text = (history.sources.text(frame.file, frame.line) or "").strip()[:200]
            lines.append(f"  {name_frame(frame, cwd)}{f': {text}' if text else ''}")
    return lines

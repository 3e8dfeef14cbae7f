"""The report as text. The answer comes first, in the user's own code."""

from __future__ import annotations

import textwrap

from hangproof.model.causes import Diverged, InLog, OnStacks
from hangproof.model.findings import Finding
from hangproof.model.frames import Frame
from hangproof.model.history import History
from hangproof.model.operations import Raised
from hangproof.model.verdict import Outcome
from hangproof.model.wording import name_ranks
from hangproof.report import attached, decision, logs, notes, stacks
from hangproof.report.causes import words_of
from hangproof.report.document import Document, Line, align, headline, indented, joined
from hangproof.report.escaping import printable
from hangproof.report.phrases import label, name_frame, name_injection, shortened
from hangproof.report.table import divergence_table
from hangproof.report.verdict import summary_of

ADD_OUT = indented("Full report: add --out DIR to write it")._replace(wraps=False)
_GUESS = "The choice of rank and line is a guess, from the stacks and the source."
_LINES_BEFORE = 1
_MOST_LINES_AFTER = 4
_MAX_MESSAGE_LINES = 12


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
            indented(f"See also {name_frame(frame, cwd)}{f' (rank {rank})' if rank >= 0 else ''}.")
            for rank, frame in finding.places[1:]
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
            _outside_evidence(finding, cwd),
            map(indented, _traceback(history, finding.raised, cwd) if finding.raised else []),
            [divergence_table(history, finding.divergence)] if finding.divergence else [],
            map(
                indented,
                stacks.grouped(history, cwd) if shows_stacks and _may_have_stacks(history, finding) else [],
            ),
            [indented(name_injection(injection, cwd)) for injection in finding.injections],
            advice,
        ]
    )


def _answer(history: History, finding: Finding, cwd: str) -> list[Line]:
    """The line to edit: where the ranks parted if that is known, and else the most responsible line."""
    found, place = finding.decision, finding.places[0].frame if finding.places else None
    if found is None:
        guess = [] if finding.is_blame_observed or isinstance(finding.evidence, InLog) else [indented(_GUESS)]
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


def _may_have_stacks(history: History, finding: Finding) -> bool:
    """Whether a rank without a stack is worth a word. Dumps have none, and logs seldom have."""
    is_outside = history.is_from_dumps or isinstance(finding.evidence, InLog)
    return not is_outside or any(log.stacks for log in history.ranks.values())


def _outside_evidence(finding: Finding, cwd: str) -> list[Line]:
    match finding.evidence:
        case InLog(found=in_log):
            return logs.evidence(in_log, cwd)
        case OnStacks(found=on_stacks):
            return attached.evidence(on_stacks, cwd)
        case _:
            return []


def _chains(finding: Finding) -> list[Line]:
    found = finding.evidence
    if not isinstance(found, Diverged) or finding.raised or not found.call.site.stack:
        return []
    return list(
        map(indented, align([[name_ranks(ranks), *cells] for ranks, cells in decision.chains(found)]))
    )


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
    lines: list[str] = []
    for each in (*raised.earlier, raised):
        message = f"{each.type}: {each.message}".removesuffix(": ").splitlines()
        lines.append("That led to:" if lines else "Traceback:")
        lines += [*stacks.frame_lines(history, each.stack, cwd), *message[:_MAX_MESSAGE_LINES]]
    return lines

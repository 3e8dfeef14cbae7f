"""What a hunt says at its end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hangproof.model.verdict import Outcome
from hangproof.model.wording import count_of, join_words
from hangproof.report.document import Document, Line, headline, indented, joined

_LISTED = 5
STARTED_ELSEWHERE = (
    "if the command starts processes through a daemon, as srun, ssh and docker do, those can change your files "
    "from native code"
)
FAILED_IN_A_USER_NAMESPACE = (
    "the job failed in one, perhaps as it cannot change files of other users or groups there"
)
_POINTS = {"checkpoint": "checkpoint write", "batch": "DataLoader", "step": "optimizer step"}


class Effort(NamedTuple):
    trials: int
    seconds: float
    seed: int

    def __str__(self) -> str:
        return f"{count_of(self.trials, 'trial')} in {self.seconds:.0f} s, with --seed {self.seed}"


class Covered(NamedTuple):
    sites: Mapping[str, int]  # how many were tried, by kind of fault
    untried: Sequence[str]
    lacking: Mapping[str, str]  # for each kind that could not be tried, the point that the job lacks
    unconfirmed: Sequence[Sequence[str]]  # faults that broke the job only once
    crashes: int


class SetApart(NamedTuple):
    """A finding with a kind of fault that breaks most jobs."""

    kind: str
    summary: str
    replay: str


def not_covered(folders: Sequence[str]) -> str:
    return f"trials can change your files in {_some_of(folders)}, where overlayfs does not work"


def in_a_copy(reason: str, too_large: Sequence[str]) -> str:
    also = f", and those that are too large to copy: {_some_of(too_large)}" if too_large else ""
    return (
        f"there is no mount namespace ({reason}), so trials run in a copy of the working folder. Native code and "
        f"programs other than Python can still change your files at paths outside that copy{also}"
    )


def _some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:_LISTED]) + (f", and {len(names) - _LISTED} more" if len(names) > _LISTED else "")


def interrupted(runs: int, seed: int) -> Document:
    summary = f"the hunt was stopped after {count_of(runs, 'run')}, with seed {seed}"
    return [headline(Outcome.INTERRUPTED, "INTERRUPTED", summary)]


def failed_without_faults(report: Document) -> Document:
    why = (
        "That is with no fault, so there was nothing to hunt for. If `hangproof run` "
        'passes, the job may not work in the hunt\'s sandbox: see "Your files" in docs/hunting.md.'
    )
    return joined([report, [Line(why)]])


def found(report: Document, effort: Effort, command: str, test: str, apart: Sequence[SetApart]) -> Document:
    return joined(
        [
            report,
            [Line(f"Found and confirmed in {effort}.")],
            [Line("Replay it:"), _to_paste(command)] if command else [],
            [Line("Keep it as a test:"), _to_paste(test)],
            _set_apart(apart),
        ]
    )


def nothing_found_summary(effort: Effort) -> str:
    return f"no hang was found in {effort}"


def nothing_found(effort: Effort, covered: Covered, apart: Sequence[SetApart]) -> Document:
    sites = [f"{kind} at {count_of(count, 'site')}" for kind, count in covered.sites.items()]
    lines = [f"Covered: {join_words(sites) or 'nothing'}."]
    if untried := covered.untried:
        lines.append(f"Not covered, for lack of time: {_some_of(untried)}. Raise --budget.")
    for kind, point in covered.lacking.items():
        lines.append(f"Not covered: {kind}, as the job has no {_POINTS.get(point, f'{point} point')}.")
    lines += [f"Broke the job once, and not again: {' '.join(specs)}" for specs in covered.unconfirmed]
    lines.append(f"Clean crashes, which are no finding: {covered.crashes}.")
    title = headline(Outcome.PASS, "PASS", nothing_found_summary(effort))
    return joined([[title], map(indented, lines), _set_apart(apart)])


def _set_apart(findings: Sequence[SetApart]) -> list[Line]:
    lines = []
    for kind, summary, replay in findings:
        lines += [
            Line(f"Apart, as it breaks most jobs (ask for it with --kind {kind}): {summary}"),
            _to_paste(replay),
        ]
    return lines


def _to_paste(code: str) -> Line:
    return indented(code)._replace(wraps=False)

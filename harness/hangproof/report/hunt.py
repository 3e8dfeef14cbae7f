"""What a hunt says at its end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hangproof.model.verdict import Outcome
from hangproof.model.wording import count_of, join_words
from hangproof.report.document import Document, Line, align, headline, indented, joined
from hangproof.report.phrases import POINT_NAMES

_LISTED = 5
STARTED_ELSEWHERE = (
    "if the command starts processes through a daemon, as srun, ssh and docker do, those can change your files "
    "from native code"
)
FAILED_IN_A_USER_NAMESPACE = (
    "the job failed in one, perhaps as it cannot change files of other users or groups there"
)
_POINTS = {**POINT_NAMES, "batch": "DataLoader"}
_LISTED_GUARDS = 20
_WAYS = {True: "always true", False: "always false", None: "never entered"}


class Effort(NamedTuple):
    trials: int
    seconds: float
    seed: int

    def __str__(self) -> str:
        return f"{count_of(self.trials, 'trial')} in {self.seconds:.0f} s, with --seed {self.seed}"


class Unturned(NamedTuple):
    """A condition or a handler that guards a collective, and has gone only one way."""

    where: str
    text: str
    always: bool | None  # None for a handler


class Covered(NamedTuple):
    sites: Mapping[str, int]  # how many were tried, by kind of fault
    untried: Sequence[str]  # what is left of the first round, which has each kind at each of its sites
    never_fired: Sequence[str]
    lacking: Mapping[str, str]  # for each kind that could not be tried, the point that the job lacks
    unturned: Sequence[Unturned]
    has_paths: bool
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


def nothing_found_summary(effort: Effort, covered: Covered) -> str:
    summary = f"no hang was found in {effort}"
    if covered.untried:
        whole = len(covered.untried) + len(covered.never_fired) + sum(covered.sites.values())
        left = f"{len(covered.untried)} of its {count_of(whole, 'fault')} untried"
        summary = f"the budget ended before the first round did, with {left}; {summary}"
    if covered.unturned:
        count = len(covered.unturned)
        branches = "1 branch that guards" if count == 1 else f"{count} branches that guard"
        summary += f"; {branches} a collective never went the other way"
    return summary


def nothing_found(effort: Effort, covered: Covered, apart: Sequence[SetApart]) -> Document:
    sites = [f"{kind} at {count_of(count, 'site')}" for kind, count in covered.sites.items()]
    lines = [f"Covered: {join_words(sites) or 'nothing'}."]
    if untried := covered.untried:
        lines.append(f"Not covered, for lack of time: {_some_of(untried)}. Raise --budget.")
    if covered.never_fired:
        lines.append(f"Not covered, with nothing to act on: {_some_of(covered.never_fired)}.")
    for point in dict.fromkeys(covered.lacking.values()):
        kinds = join_words([kind for kind, lacks in covered.lacking.items() if lacks == point])
        lines.append(f"Not covered: {kinds}, as the job has no {_POINTS.get(point, f'{point} point')}.")
    lines += [f"Broke the job once, and not again: {' '.join(specs)}" for specs in covered.unconfirmed]
    lines.append(f"Clean crashes, which are no finding: {covered.crashes}.")
    label = "PASS (incomplete)" if untried else "PASS"
    title = headline(Outcome.PASS, label, nothing_found_summary(effort, covered))
    return joined([[title], map(indented, lines), _unturned(covered), _set_apart(apart)])


def _unturned(covered: Covered) -> list[Line]:
    if not covered.has_paths:
        return [
            indented(
                "Which way each branch went is not known: the job ran without probes, as a command does."
            )
        ]
    if not covered.unturned:
        return []
    rows = [[where, _WAYS[always], text] for where, text, always in covered.unturned[:_LISTED_GUARDS]]
    more = len(covered.unturned) - len(rows)
    return [
        indented(
            "These decide whether a collective is made, and no trial turned them. Can one differ between ranks?"
        ),
        *(_to_paste(f"  {row}") for row in align(rows)),
        *([indented(f"  and {more} more, in report.json")] if more else []),
    ]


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

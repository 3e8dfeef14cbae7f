"""What comes of a job, and the one way to it from a history, live or stored."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

from hangproof.judge import attempts as judge
from hangproof.judge import idle_workers, injected, silent, slow_ranks
from hangproof.judge.attempts import Judged
from hangproof.model import causes
from hangproof.model.ending import Ending, Reason
from hangproof.model.faults import Fault
from hangproof.model.findings import Finding
from hangproof.model.history import History
from hangproof.model.notes import EditedSource, SlowRanks
from hangproof.model.verdict import Outcome, Verdict
from hangproof.report import text
from hangproof.report.document import Document, as_text
from hangproof.report.page_model import PageModel
from hangproof.report.verdict import verdict_of
from hangproof.runs.attempt import Attempt
from hangproof.runs.folder import RunFolder
from hangproof.runs.index import LedgerIndex


@dataclass(frozen=True)
class Result:
    verdict: Verdict
    report: Document  # the verdict's report, for a terminal to lay out
    page: PageModel | None = None  # None if there is to be no page
    nodes: Sequence[RunFolder] = ()  # where the page finds the job's output and metadata
    attempts: Sequence[History] = ()
    left_running: bool = False
    signal: int = 0  # that interrupted the supervisor
    rank_signal: int = 0  # that made one of our own ranks exit early
    status: int | None = None  # of a watched command that exited by itself

    def with_report(self, report: Document) -> Result:
        return replace(self, report=report, verdict=replace(self.verdict, report=as_text(report)))


def judge_run(
    index: LedgerIndex,
    attempts: Sequence[Attempt],
    ending: Ending,
    backend: str | None,
    faults: Sequence[Fault],
) -> Judged:
    """Judge a job over all its attempts and nodes. Each node, and `explain`, finds the same in the same folders."""
    for attempt in attempts:
        attempt.mark_lost(index.lost_nodes())
        attempt.read_paths()
    histories = [attempt.history for attempt in attempts] or [History({}, index.sources)]
    other_stacks = [stack for node in index.nodes.values() for stack in node.other_stacks]
    index.sources.read_files(frame.file for stack in other_stacks for frame in stack)
    histories = [replace(history, other_stacks=other_stacks) for history in histories]

    last_nodes = {member.folder for a in attempts[-1:] for member in a.members.values()} or index.nodes.keys()
    endings = [
        ending,
        *(node.ending for name, node in index.nodes.items() if node.ending and name in last_nodes),
    ]
    ending = max(endings, key=lambda ending: (get_args(Reason).index(ending.reason), bool(ending.status)))
    lost_a_node = len(index.nodes) > 1 and ending.reason not in ("exited", "unknown")

    between_tasks = None
    if ending.reason == "stall":
        histories[-1], between_tasks = idle_workers.as_exited(histories[-1])
    history, finding = judge.decide(histories, ending, backend, lost_a_node)
    if between_tasks:
        finding = finding.with_notes(between_tasks)
    if index.unreadable and finding.cause == causes.Cause.NO_PROCESS_GROUP:
        finding = Finding(
            Outcome.INCONCLUSIVE, causes.UnreadableLedgers(len(index.unreadable)), certain=False
        )
    finding = injected.account(silent.add_to(finding, history), faults, history, histories)
    if not finding.divergence:  # after one, calls are paired with those of other steps
        has_passed = finding.outcome == Outcome.PASS
        slow = slow_ranks.find(
            history, slow_ranks.MOST_CALLS if has_passed else slow_ranks.MOST_CALLS_OF_A_FAILURE
        )
        finding = finding.with_notes(SlowRanks(slow)) if slow else finding
    frames = [place.frame for place in finding.places] + (
        [finding.decision.frame] if finding.decision else []
    )
    edited = index.sources.edited(frame.file for frame in frames)
    return Judged(history, finding.with_notes(*(EditedSource(*entry) for entry in edited.items())))


def write_up(judged: Judged, folder: RunFolder, *, new_page: bool, old_page: bool = False) -> Result:
    """Put a finding into words. The report points to the folder's page if that is to be written, or is there."""
    history, finding = judged
    page = PageModel.of(history, finding) if new_page else None
    if page:
        page.keep_sources()
    report = text.render(history, finding, _cwd(), str(folder.page) if new_page or old_page else None)
    return Result(verdict_of(history, finding, report, str(folder.path)), report, page, [folder])


def _cwd() -> str:
    try:
        return os.getcwd()
    except OSError:  # it has been deleted
        return ""

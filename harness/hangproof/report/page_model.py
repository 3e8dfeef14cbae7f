"""What the page shows: a copy of the run as it stood at its verdict, as ranks go on while they are stopped."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hangproof.judge.proofs import wait_graph
from hangproof.judge.proofs.matching import difference
from hangproof.model.findings import Finding
from hangproof.model.frames import Frame, Stack, user_frames
from hangproof.model.history import Call, History, RankLog
from hangproof.model.source import Sources
from hangproof.model.verdict import Outcome

LINES_BEFORE, LINES_AFTER = 5, 3  # around a line that the finding names


class Pending(NamedTuple):
    call: Call
    awaited: frozenset[int]  # the ranks that have not made their part of it


@dataclass(frozen=True)
class PageModel:
    finding: Finding
    ranks: Mapping[int, RankLog]
    sources: Sources
    pending: Mapping[int, Pending]
    diverged: Mapping[int, Call]  # each rank's call at the first divergence
    other_stacks: Sequence[Stack]

    @classmethod
    def of(cls, history: History, finding: Finding) -> PageModel:
        ranks = {
            rank: replace(log, calls=deque(log.calls), waits=dict(log.waits), firings=list(log.firings))
            for rank, log in sorted(history.ranks.items())
        }
        pending = {} if finding.outcome == Outcome.PASS else _pending(history)
        diverged = dict(history.calls_at(*finding.divergence)) if finding.divergence else {}
        return cls(finding, ranks, history.sources, pending, diverged, history.other_stacks)

    def keep_sources(self) -> None:
        """Look up each line that the page shows, so that the run folder stores it."""
        decided = [self.finding.decision.frame] if self.finding.decision else []
        for frame in (*(place.frame for place in self.finding.places), *decided):
            for line in range(frame.line - LINES_BEFORE, frame.line + LINES_AFTER + 1):
                self.sources.text(frame.file, line)
        frames: set[Frame] = {frame for stack in self.other_stacks for frame in user_frames(stack)}
        for log in self.ranks.values():
            sites = {id(call.site): call.site for call in log.calls}.values()
            stacks = [site.stack + site.origin for site in sites] + [entry.stack for entry in log.stacks]
            stacks += [each.stack for each in (log.failure, *log.failure.earlier)] if log.failure else []
            for stack in stacks:
                frames.update(user_frames(stack))
        for frame in frames:
            self.sources.text(frame.file, frame.line)


def _pending(history: History) -> dict[int, Pending]:
    awaited: dict[object, frozenset[int]] = {}  # a thousand ranks may wait in the same call
    pending = {}
    for rank, call in wait_graph.pending_calls(history).items():
        key = (call.operation, call.seq, call.count, None if call.is_collective else call.rank)
        if key not in awaited:
            paired = history.calls_at(call.group, call.seq) if call.is_collective else {}
            rivals = {peer for peer, other in paired.items() if difference(call, other)}
            awaited[key] = frozenset(wait_graph.missing_ranks(history, call) | rivals)
        pending[rank] = Pending(call, awaited[key])
    return pending

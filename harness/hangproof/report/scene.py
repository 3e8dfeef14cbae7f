"""A run as it stood at its verdict. The ranks may go on writing while they are stopped."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hangproof.model.diagnosis import Diagnosis
from hangproof.model.frames import Frame, Stack, user_frames
from hangproof.model.history import Call, RankLog
from hangproof.model.source import Sources

LINES_BEFORE, LINES_AFTER = 5, 3  # around a line that the diagnosis names


class Pending(NamedTuple):
    call: Call
    awaited: frozenset[int]  # the ranks that have not made their part of it


@dataclass(frozen=True)
class Scene:
    diagnosis: Diagnosis
    ranks: Mapping[int, RankLog]
    sources: Sources
    pending: Mapping[int, Pending]
    diverged: Mapping[int, Call]  # each rank's call at the first divergence
    fault_times: Mapping[int, Sequence[float]]  # of each rank's latest firings
    bystanders: Sequence[Stack] = ()

    def keep_sources(self) -> None:
        """Look up each line that the page shows, so that the run folder stores it."""
        for _, frame in self.diagnosis.places:
            for line in range(frame.line - LINES_BEFORE, frame.line + LINES_AFTER + 1):
                self.sources.text(frame.file, line)
        frames: set[Frame] = {frame for stack in self.bystanders for frame in user_frames(stack)}
        for log in self.ranks.values():
            sites = {id(call.site): call.site for call in log.calls}.values()
            stacks = [site.stack + site.origin for site in sites] + [entry.stack for entry in log.stacks]
            for stack in [*stacks, log.failure.stack if log.failure else ()]:
                frames.update(user_frames(stack))
        for frame in frames:
            self.sources.text(frame.file, frame.line)

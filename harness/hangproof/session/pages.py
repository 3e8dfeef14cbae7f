"""report.html: what it shows is noted at the verdict, and it is written once the user has been told."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hangproof.judge import waiting
from hangproof.judge.matching import difference
from hangproof.model.diagnosis import Diagnosis
from hangproof.model.errors import HangproofError
from hangproof.model.history import Call, History
from hangproof.model.verdict import Outcome, Verdict
from hangproof.report.scene import Pending, Scene
from hangproof.runs import metadata
from hangproof.runs.folder import RunFolder
from hangproof.runs.identity import Seat

VARIABLE = "HANGPROOF_HTML"


def is_requested() -> bool:
    """Whether a run that passes gets a page too."""
    return os.environ.get(VARIABLE, "") not in ("", "0")


class Page:
    def __init__(self, folder: RunFolder, wanted: bool | None = None) -> None:
        """If `wanted` is None, only a run that does not pass gets one."""
        self._folder = folder
        self._wanted = True if wanted is None and is_requested() else wanted
        self._scene: Scene | None = None
        self.nodes: Sequence[RunFolder] = [folder]  # where the output and the description are

    def note(self, history: History, diagnosis: Diagnosis, seating: Mapping[int, Seat]) -> str:
        """Return where the page will be, or nothing if there will be none."""
        wanted = diagnosis.outcome != Outcome.PASS if self._wanted is None else self._wanted
        self._scene = _scene(history, diagnosis, seating) if wanted else None
        if self._scene is None:
            return ""
        self._scene.keep_sources()
        return str(self._folder.page)

    def write(self, verdict: Verdict) -> None:
        if self._scene is None:
            return self._folder.write_page(None)
        from hangproof.report.page import render  # most runs pass, and never need it

        return self._folder.write_page(render(self._scene, verdict, self._description(), self.nodes))

    def _description(self) -> metadata.Description:
        try:
            return metadata.read_description(self.nodes[0]) if self.nodes else metadata.Description()
        except HangproofError:  # the verdict's notes say so
            return metadata.Description()


def _scene(history: History, diagnosis: Diagnosis, seating: Mapping[int, Seat]) -> Scene:
    ranks = {
        rank: replace(log, calls=deque(log.calls), waits=dict(log.waits), firings=list(log.firings))
        for rank, log in sorted(history.ranks.items())
    }
    pending = {} if diagnosis.outcome == Outcome.PASS else waiting.pending_calls(history)
    awaited: dict[object, frozenset[int]] = {}

    def awaited_by(call: Call) -> frozenset[int]:
        key = (call.operation, call.index, call.count, None if call.takes_slot else call.rank)
        if key not in awaited:
            slot = history.slot(call.group, call.index) if call.takes_slot else {}
            rivals = {rank for rank, other in slot.items() if difference(call, other)}
            awaited[key] = frozenset(waiting.missing_ranks(history, call) | rivals)
        return awaited[key]

    return Scene(
        diagnosis,
        ranks,
        history.sources,
        {rank: Pending(call, awaited_by(call)) for rank, call in pending.items()},
        dict(history.slot(*diagnosis.divergence)) if diagnosis.divergence else {},
        {rank: metadata.fault_times(seat.stem) for rank, seat in seating.items() if ranks[rank].firings},
        history.bystanders,
    )

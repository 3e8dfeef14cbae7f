"""Count the points that this rank passes, and spring the faults that are aimed at them."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from hangproof.faults.parts import FOR_GOOD, OnProcess, Raises
from hangproof.ledger import records
from hangproof.model.faults import KINDS, Fault, base_of
from hangproof.rank import recorder as recording
from hangproof.rank.faults import clock


@dataclass
class Trap:
    number: int
    fault: Fault
    armed: bool = False
    sprung: int = 0


_traps: list[Trap] = []
_counts: Counter[str] = Counter()
_pid = 0  # of the rank, whose forked children inherit these but are not it
_raised: list[BaseException] = []


def set_all(faults: Iterable[tuple[int, Fault]]) -> None:
    global _pid
    if _pid != os.getpid():
        _pid, _traps[:] = os.getpid(), [Trap(*numbered) for numbered in faults]
        _counts.clear()


def is_set() -> bool:
    return recording.active is not None and _pid == os.getpid()


def reach(point: str) -> list[Trap]:
    """Faults that need nothing more happen here. Those that act on this point's data are returned."""
    if not is_set():
        return []
    _note_swallowed()
    base = base_of(point)
    _counts.update({base, point})
    _record(records.POINT, point, count=_counts[point])
    due = []
    for trap in _traps:
        fault, acts_on = trap.fault, KINDS[trap.fault.kind].acts_on
        aimed_here = fault.point in (base, point)
        trap.armed |= (
            _is_in_step(fault)
            if acts_on and fault.point == "step"
            else (aimed_here and _counts[fault.point] == fault.nth)
        )
        if not trap.armed or trap.sprung >= fault.options.times:
            continue
        if not acts_on:
            _spring_now(trap)
        elif aimed_here if base_of(fault.point) in acts_on else base == acts_on[0]:
            due.append(trap)
    return due


def spring(trap: Trap) -> None:
    """Record the fault before it acts: it may kill the rank."""
    trap.sprung += 1
    if trap.sprung == 1:
        effect = KINDS[trap.fault.kind].effect
        pauses = isinstance(effect, OnProcess) and effect.pauses and trap.fault.options.seconds != FOR_GOOD
        _record(records.FAULT, "", index=trap.number, count=pauses)


def watching(error: BaseException) -> BaseException:
    _raised.append(error)
    return error


def _is_in_step(fault: Fault) -> bool:
    """The data of step N comes before that step of the optimizer, and its checkpoint after."""
    done = recording.active.steps if recording.active else 0
    carrier = KINDS[fault.kind].acts_on[0]
    is_training = carrier != "collective" or done or _counts["forward"]  # and not yet building the model
    return bool(is_training) and done >= fault.nth - (carrier != "checkpoint")


def _spring_now(trap: Trap) -> None:
    __tracebackhide__ = True
    effect, options = KINDS[trap.fault.kind].effect, trap.fault.options
    if isinstance(effect, Raises):
        try:
            error = effect.make_error(options)
        except Exception as problem:
            recording.warn(f"cannot raise {options.error} ({problem})")
            trap.armed = False
            return
        spring(trap)
        raise watching(error)
    spring(trap)
    try:
        if isinstance(effect, OnProcess):
            effect.act(options)
        else:
            clock.jump(options.seconds)
    finally:
        if recording.active:
            recording.active.note(records.FAULT_OVER)


def _note_swallowed() -> None:
    """We know this exception, so we can tell where it was caught even if its handler is silent."""
    if _raised and sys.exc_info()[1] is not _raised[0] and recording.active:
        error = _raised.pop(0)
        if traceback := error.__traceback__:
            recording.active.caught(error, (id(traceback.tb_frame.f_code), traceback.tb_lasti))


def _record(kind: int, label: str, index: int = 0, count: int = 0) -> None:
    if recorder := recording.active:
        try:
            site = recorder.sites.at(sys._getframe(), label, recorder.thread.origin)
            recorder.writer.write(kind, recorder.thread.number, site, 0, index, count)
        except Exception as error:
            recording.give_up(error)

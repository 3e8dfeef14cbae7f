"""Count the points that this rank passes, and trigger the faults that are aimed at them."""

from __future__ import annotations

import functools
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_map

from hangproof.faults.kinds import KINDS
from hangproof.faults.parts import FOR_GOOD, Effect, OnProcess, OnValue, Options, Raises, ShiftsClock
from hangproof.ledger import records
from hangproof.model.faults import Fault, base_of, parse_all
from hangproof.model.frames import before_copying
from hangproof.rank.faults import clock
from hangproof.rank.faults.armed import ArmedFault, ArmedFaults
from hangproof.rank.patching import hide_from_dynamo
from hangproof.rank.record.recorder import warn
from hangproof.rank.state import state

E = TypeVar("E", bound=Effect)


def arm(rank: int, specs: str) -> None:
    """Arm this rank's faults, from the JSON list of the job's. Points count from the first call in a process."""
    if state.faults and state.faults.pid == os.getpid():
        return
    hide_from_dynamo(with_changed_values, _changed, callees=True)
    state.faults = ArmedFaults(
        [
            ArmedFault(number, fault, KINDS[fault.kind].effect)
            for number, fault in enumerate(parse_all(json.loads(specs)))
            if fault.attempt == state.attempt and (rank in fault.ranks or not fault.ranks)
        ]
    )


def armed_faults() -> ArmedFaults | None:
    """None where points do not count: in a rank's forked child, and once recording has stopped."""
    faults = state.faults
    return faults if faults and state.recorder and faults.pid == os.getpid() else None


def reach(point: str) -> list[ArmedFault]:
    """Pass a point. Faults that need no data happen here. Those that act on this point's data are returned."""
    own = armed_faults()
    if own is None:
        return []
    _note_swallowed(own)
    base = base_of(point)
    own.counts.update({base, point})
    own.polled = None
    _record(records.POINT, point, count=own.counts[point])
    due = []
    for armed in own.faults:
        fault, acts_on = armed.fault, armed.effect.acts_on
        if acts_on and fault.point == "step":
            armed.is_due |= _has_reached_step(fault, own)
        else:
            armed.is_due |= fault.point in (base, point) and own.counts[fault.point] == fault.nth
        if not armed.is_due or armed.times_triggered >= fault.options.times:
            continue
        if not acts_on:
            _act(armed)
        elif _takes_data_of(fault, point):
            due.append(armed)
    return due


def effect_of(armed: ArmedFault, expected: type[E]) -> E:
    """The effect of a fault that `reach` returned, where only one type of effect acts on the point's data."""
    assert isinstance(armed.effect, expected), f"{armed.fault.kind} does not act on this point"
    return armed.effect


def trigger(armed: ArmedFault, file: str = "") -> None:
    """Record the fault, and the file that it acts on. This comes before it acts, as it may kill the rank."""
    armed.times_triggered += 1
    if armed.times_triggered == 1:
        pauses = isinstance(armed.effect, OnProcess) and armed.effect.pauses
        ends = armed.fault.options.seconds != FOR_GOOD
        label = file and before_copying(os.path.abspath(file))
        _record(records.FAULT, label, index=armed.number, count=int(pauses and ends))


def raise_error(armed: ArmedFault, make_error: Callable[[Options], BaseException], file: str = "") -> None:
    """Trigger a fault that raises. It returns only if the user has named an error that cannot be made."""
    __tracebackhide__ = True
    try:
        error = make_error(armed.fault.options)
    except Exception as problem:
        warn(f"cannot raise {armed.fault.options.error} ({problem})")
        armed.is_due = False
        return
    trigger(armed, file)
    raise tracked(error)


def tracked(error: BaseException) -> BaseException:
    """Remember an injected exception, to tell where it was caught even if its handler is silent."""
    if state.faults:
        state.faults.raised.append(error)
    return error


def with_changed_values(value: Any, due: Sequence[ArmedFault]) -> Any:
    """A model's output or a metric, after these faults have changed each of its floats. Its graph is kept."""
    for armed in (armed for armed in due if isinstance(armed.effect, OnValue)):
        floats: list[object] = []
        effect = effect_of(armed, OnValue)
        changed = tree_map(functools.partial(_changed, effect, armed.fault.options, floats), value)
        if floats:
            trigger(armed)
            value = changed
    return value


def _changed(effect: OnValue, options: Options, floats: list[object], value: Any) -> Any:
    is_float = value.is_floating_point() if isinstance(value, torch.Tensor) else isinstance(value, float)
    if not is_float:
        return value
    floats.append(value)
    return effect.change(value, options)


def _takes_data_of(fault: Fault, point: str) -> bool:
    """A fault that is aimed at a point without its kind of data takes the next that has some."""
    if base_of(fault.point) in fault.acts_on:
        return fault.point in (base_of(point), point)
    return base_of(point) == fault.acts_on[0]


def _has_reached_step(fault: Fault, own: ArmedFaults) -> bool:
    """For `step=N` on a fault that needs data. Step N's data comes before that step, and its checkpoint after."""
    done = state.recorder.steps if state.recorder else 0
    data = fault.acts_on[0]
    if data == "collective" and not done and not own.counts["forward"]:
        return False  # the model is still being built
    return done >= (fault.nth if data == "checkpoint" else fault.nth - 1)


def _act(armed: ArmedFault) -> None:
    __tracebackhide__ = True
    effect, options = armed.effect, armed.fault.options
    if isinstance(effect, Raises):
        raise_error(armed, effect.make_error)
        return
    trigger(armed)
    try:
        if isinstance(effect, ShiftsClock):
            clock.jump(options.seconds)
        else:
            effect_of(armed, OnProcess).act(options)
    finally:
        if state.recorder:
            state.recorder.note(records.FAULT_OVER)


def _note_swallowed(own: ArmedFaults) -> None:
    if own.raised and sys.exc_info()[1] is not own.raised[0] and state.recorder:
        error = own.raised.pop(0)
        if traceback := error.__traceback__:
            state.recorder.caught(error, (id(traceback.tb_frame.f_code), traceback.tb_lasti))


def _record(kind: int, label: str, index: int = 0, count: int = 0) -> None:
    if recorder := state.recorder:
        try:
            site = recorder.sites.at(sys._getframe(), label, recorder.thread.origin)
            recorder.writer.write(kind, recorder.thread.number, site, 0, index, count)
        except Exception as error:
            recorder.give_up(error)

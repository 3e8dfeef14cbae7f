"""The objects that take the place of source/probes.py's constants, and record each turn.

A probe is an integer 0 that notices being compared. So whatever reads the job's bytecode, such as Dynamo or numba,
sees a constant, and a pickled function needs no hangproof.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import sys
from _thread import get_ident
from collections import Counter
from time import perf_counter  # now, as a `clock` fault replaces it
from types import CodeType, FrameType, ModuleType
from typing import Any

from hangproof.ledger.paths import PathWriter
from hangproof.model.frames import before_copying
from hangproof.rank.patching import hide_modules_from_dynamo, when_imported
from hangproof.rank.paths import values
from hangproof.rank.record import exceptions, variables
from hangproof.rank.record.recorder import Recorder
from hangproof.rank.state import state
from hangproof.source.probes import FIRST_CONSTANT, Way

# The budget, in seconds. It grows with time, and with each record of the ledger, as a collective is slow anyway.
_PER_SECOND, _PER_RECORD, _MOST_SAVED = 0.003, 2e-6, 0.02
_LONGEST_TURN = 100e-6  # one that took longer was interrupted
_UNMEASURED = 0.5e-6  # of each turn, to get to the clock and back
_PLAIN_TURN = 1.5e-6  # one that reads no values, and is not worth timing
_TURNS_BETWEEN_REVIEWS = 256
_encode = json.JSONEncoder(separators=(",", ":")).encode


class QuietProbe(int):
    """One that has been switched off. It compares at the speed of any integer."""

    way: Way
    file: str
    id = 0  # of its definition, once it has been reached
    reads_values = True
    last_values: tuple[dict[str, Any], str] = ({}, "")  # with their JSON

    def __reduce_ex__(self, protocol: object) -> tuple[type[int], tuple[()]]:
        return (int, ())


class Probe(QuietProbe):
    def __lt__(self, other: int) -> bool:
        if paths := state.paths:
            try:
                paths.passed(self, sys._getframe(1))
            except Exception:  # such as a RecursionError, which the job may expect for itself
                paths.switch_off(self)
        return False


class PathRecorder:
    """Records the main thread's turns, and switches off the most frequent when they would slow the job."""

    # Those that the compiled recorder reads for every pass.
    __slots__ = (
        "__dict__",
        "_file",
        "_last_code",
        "_last_frame",
        "_last_pass",
        "_recent",
        "_recorder",
        "_thread",
    )

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._ledger = recorder, recorder.writer
        self._file = PathWriter(recorder.writer.stem)
        self._thread = get_ident()
        self._recent: list[Probe] = []  # since the last review
        self._last_pass: Probe | None = None  # the latest turn, if a `for` made it, with its frame's id
        self._last_frame = 0
        self._last_code: CodeType | None = None  # as a frame of Dynamo's may get the id of one that has ended
        self._budget, self._spent, self._idle_reviews = _MOST_SAVED, 0.0, 0
        self._reviewed_at, self._reviewed_length = perf_counter(), 0

    def passed(self, probe: Probe, frame: FrameType) -> None:
        if frame.f_code.co_filename != probe.file or state.recorder is not self._recorder:
            return  # Dynamo is folding the constant
        self._recent.append(probe)
        if probe is self._last_pass and id(frame) == self._last_frame and get_ident() == self._thread:
            # Reading values is most of the cost, and a `for` loop that has only gone round has the same ones.
            self._file.write_again(self._ledger.length)
            self._spent += _PLAIN_TURN
        else:
            if probe.way.kind == "handler":
                exceptions.note_handled()
            if get_ident() == self._thread:
                self._record(probe, frame)
        if len(self._recent) >= _TURNS_BETWEEN_REVIEWS:
            self._review()

    def _record(self, probe: Probe, frame: FrameType) -> None:
        start = perf_counter()
        if not probe.id:
            probe.reads_values = bool(probe.way.references) and variables.may_read(frame.f_code)
        found = _values_at(probe, frame) if probe.reads_values else ""
        probe.id = probe.id or self._define(probe.way, frame.f_code, found)
        self._file.write(self._ledger.length, probe.id, found)
        self._last_pass = probe if probe.way.is_a_for_pass else None
        self._last_frame, self._last_code = id(frame), frame.f_code
        self._spent += min(perf_counter() - start, _LONGEST_TURN)

    def switch_off(self, probe: QuietProbe) -> None:
        probe.__class__, self._last_pass = QuietProbe, None
        if probe.id:
            with contextlib.suppress(Exception):
                self._ledger.define("way off", way=probe.id, position=self._ledger.length)

    def _define(self, way: Way, code: CodeType, found: str) -> int:
        place = {"file": before_copying(code.co_filename), "line": way.line, "function": code.co_name}
        facts = {"of": way.kind, "taken": way.taken, "changes_data": way.changes_data}
        turn = {"number": self._file.count + 1, "position": self._ledger.length, "values": found}
        return self._ledger.define("way", **place, **facts, **turn)

    def _review(self) -> None:
        recent, self._recent = self._recent, []
        spent, self._spent = self._spent + len(recent) * _UNMEASURED, 0.0
        now, length = perf_counter(), self._ledger.length
        earned = (now - self._reviewed_at) * _PER_SECOND + (length - self._reviewed_length) * _PER_RECORD
        self._idle_reviews = self._idle_reviews + 1 if length == self._reviewed_length else 0
        self._reviewed_at, self._reviewed_length = now, length
        if self._idle_reviews >= 2:  # a loop that makes no collective, and would only flood the ring
            for probe in _most_frequent(recent):
                self.switch_off(probe)
            return
        self._budget = min(self._budget + earned, _MOST_SAVED) - spent
        if self._budget < 0:
            self._budget = 0.0
            for probe in _most_frequent(recent):
                if probe.reads_values:
                    probe.reads_values, self._last_pass = False, None
                else:
                    self.switch_off(probe)


def start(recorder: Recorder) -> None:
    state.paths = PathRecorder(recorder)
    os.register_at_fork(after_in_child=_stop)
    state.install_once(prepare)


def prepare() -> None:
    """Call it before any code has probes. They do nothing until `start`."""
    state.adds_probes = True
    when_imported("torch", lambda _: hide_modules_from_dynamo(sys.modules[__name__], values, variables))
    when_imported("torch._dynamo", _pass_as_constants)
    use_the_compiled_recorder()


def use_the_compiled_recorder() -> None:
    """Leave the commonest turns to it, if it has been loaded by now."""
    if state.call_cache:
        compiled = state.call_cache.wrap_probe(Probe.__lt__, _TURNS_BETWEEN_REVIEWS)
        Probe.__lt__ = compiled  # type: ignore[method-assign]


def with_probes(code: CodeType, ways: list[Way]) -> CodeType:
    """The compiled module, and the functions in it, with a probe in place of each constant."""
    constants: list[Any] = list(code.co_consts)
    for at, constant in enumerate(constants):
        if type(constant) is CodeType:
            constants[at] = with_probes(constant, ways)
        elif type(constant) is int and 0 <= constant - FIRST_CONSTANT < len(ways):
            constants[at] = probe = Probe()
            probe.way, probe.file = ways[constant - FIRST_CONSTANT], code.co_filename
    code = code.replace(co_consts=tuple(constants))
    if any(type(constant) is Probe for constant in constants):
        state.probed_constants.append(code.co_consts)
    return code


def without_probes(code: CodeType) -> CodeType:
    constants = (
        without_probes(each) if type(each) is CodeType else 0 if isinstance(each, QuietProbe) else each
        for each in code.co_consts
    )
    return code.replace(co_consts=tuple(constants))


def _values_at(probe: Probe, frame: FrameType) -> str:
    found = values.read(frame, probe.way.references)
    if found != probe.last_values[0]:
        probe.last_values = (found, _encode(found) if found else "")
    return probe.last_values[1]


def _most_frequent(recent: list[Probe]) -> list[Probe]:
    counts, probes = Counter(map(id, recent)), {id(probe): probe for probe in recent}  # they are all equal
    most = max(counts.values())
    return [probes[key] for key, count in counts.items() if 2 * count > most]


def _stop() -> None:
    """A DataLoader's worker runs the same code, at full speed."""
    if state.paths:
        state.paths, state.adds_probes = None, False
        del Probe.__lt__


def _pass_as_constants(dynamo: ModuleType) -> None:
    """Dynamo knows constants by their exact types. If it cannot be told of ours, they have to go."""
    try:
        dynamo.utils.common_constant_types.update((Probe, QuietProbe))
        dynamo.variables.ConstantVariable.create(Probe())
    except Exception:
        remove_all()


def remove_all() -> None:
    """Write plain zeros over the probes. There is no other way to change code that is already running."""
    state.paths, state.adds_probes, zero = None, False, 0
    for constants in state.probed_constants:
        items = id(constants) + tuple.__basicsize__
        for at in (at for at, constant in enumerate(constants) if isinstance(constant, QuietProbe)):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(zero))
            ctypes.c_void_p.from_address(items + at * tuple.__itemsize__).value = id(zero)

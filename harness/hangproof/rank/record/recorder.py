"""Write a rank's calls, waits and exceptions to its ledger. Whatever goes wrong here, the job carries on."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from hangproof.ledger import records
from hangproof.ledger.records import CALLED, HANDLING, REJECTED, RETURNED, WAIT_FAILED, WAITING
from hangproof.ledger.writer import Writer
from hangproof.model.operations import UNKNOWN, Group, Operation
from hangproof.rank.record import loop_keys, other_threads
from hangproof.rank.record.calls import (
    DEFAULT_TIMEOUT_MS,
    CallArguments,
    GroupState,
    KnownGroups,
    Pending,
    milliseconds,
)
from hangproof.rank.record.models import Models
from hangproof.rank.record.sites import Sites

_thread_numbers = itertools.count(1)


class ThreadState:
    """What one thread is in the middle of."""

    __slots__ = (
        "batch",
        "blocking",
        "intercepted",
        "label",
        "last",
        "number",
        "options",
        "origin",
        "serves_main",
        "simulates",
    )

    def __init__(self) -> None:
        is_main = threading.get_ident() == threading.main_thread().ident
        self.serves_main = not is_main and _is_autograd_thread()  # its calls count as the main thread's
        self.number = 0 if is_main or self.serves_main else next(_thread_numbers) % 0xFFFF + 1
        self.last: Pending | None = None  # its latest call
        self.label = ""  # what its calls carry, such as a metric's name
        self.origin = 0  # the site of the user's line behind them, where that is not on the stack
        self.blocking = False  # inside C++ that waits for each call that it makes
        self.intercepted: list[FrameType | None] = []  # the caller of a call that the faults have let through
        self.options: object = None  # those of the call that Python is making
        self.batch: list[int] | None = None  # the calls that are being coalesced
        self.simulates = False  # its calls are only timed, and reach no peer


class PerThread(threading.local):
    def __init__(self, numbers: dict[int, int]) -> None:
        """`numbers` is shared by all threads, and gets each one's number under its `get_ident()`."""
        self.state = ThreadState()
        numbers[threading.get_ident()] = self.state.number


class Recorder:
    """One ledger, and all that is known only for as long as it is open.

    `detach` takes the recorder out of use when it gives up, and returns whether it was in use.
    """

    # Those that the compiled recorder reads for every call.
    __slots__ = ("__dict__", "capture", "restate_at", "started", "writer")

    def __init__(self, writer: Writer, detach: Callable[[Recorder], bool] = lambda _: True) -> None:
        self.writer = writer
        self.sites = Sites(writer)
        self.thread_numbers: dict[int, int] = {}
        self.local = PerThread(self.thread_numbers)
        self.groups = KnownGroups()
        self.started: dict[int, tuple[weakref.ref[Any], Pending]] = {}  # by the id of a Work
        self.steps = 0
        self.models = Models(writer, self.sites)
        self.origins: dict[str, int] = {}  # by label: the site that last supplied it, such as a `self.log`
        self.graphs: weakref.WeakKeyDictionary[Any, list[CallArguments]] = weakref.WeakKeyDictionary()
        self.capture: list[CallArguments] | None = None  # the calls of the CUDA graph that is being captured
        self.has_queued_a_collective = False
        self.before_capture: Callable[[], None] | None = None
        self.restate_at = records.CAPACITY // 4  # the record after which sequence numbers are written again
        self._detach = detach
        self._loop_keys: dict[int, loop_keys.LoopKey | None] = {}
        self._keyed_sites: set[int] = set()
        self._caught: dict[object, Pending | None] = {}

    @property
    def thread(self) -> ThreadState:
        return self.local.state

    def add_group(self, group: Group, timeout_ms: int) -> GroupState:
        self.groups.states.append(GroupState(group, timeout_ms))
        return self.groups.states[-1]

    def forming_state(self, name: str, ranks: Iterable[int], op: str, timeout: object) -> GroupState:
        """The state of the calls that form a group. It has no backend, and one operation."""
        groups = self.groups
        key = (str(name), groups.members(ranks))
        if key not in groups.forming:
            group_state = groups.forming[key] = self.add_group(Group(*key, 0, ""), 0)
            group_state.next_sequence = groups.formed_earlier.get(key, 0)
            group_state.operations[()] = self.operation(group_state, op)
        groups.forming[key].timeout_ms = milliseconds(timeout) or DEFAULT_TIMEOUT_MS
        return groups.forming[key]

    def operation(
        self,
        group_state: GroupState,
        op: str,
        dtype: str = "",
        itemsize: int = 0,
        reduce_op: str = "",
        peer: int = UNKNOWN,
        is_batched: bool = False,
    ) -> int:
        """Define an operation in the ledger, and return its id."""
        timeout = group_state.timeout_ms / 1000 if group_state.queues else 0.0
        operation = Operation(op, group_state.group, dtype, itemsize, reduce_op, peer, timeout, is_batched)
        return self.writer.define("operation", **operation._asdict())

    def called(
        self,
        group_state: GroupState,
        operation: int,
        count: int,
        frame: FrameType | None,
        tag: int | None = None,
    ) -> Pending:
        """Record a call before it is made. A point-to-point call has a tag in place of a sequence number."""
        thread, write = self.local.state, self.writer.write
        site = self.sites.at(frame, thread.label, thread.origin)
        if self._loop_keys.get(site, True):
            site = self._with_loop_key(site, frame, tag is None and group_state.group.backend != "")
        if thread.serves_main and frame:
            site = self.sites.below_main_thread(site)
        if (error := sys.exc_info()[1]) is not None:
            write(HANDLING, thread.number, 0, self.sites.of_exception(error))
        if tag is None:
            tag = group_state.next_sequence
            group_state.next_sequence = tag + 1
        number = write(CALLED, thread.number, site, operation, tag, count)
        if number >= self.restate_at:
            self._restate_sequence_numbers(number)
        thread.last = pending = (number, group_state.timeout_ms)
        return pending

    def called_to_form(self, group_state: GroupState, label: str) -> Pending:
        """Record the call of a `forming_state`, under this label."""
        thread = self.thread
        before, thread.label = thread.label, label
        try:
            return self.called(group_state, group_state.operations[()], 0, sys._getframe())
        finally:
            thread.label = before

    def steady_site(self, frame: FrameType | None) -> int:
        """The site of the call that was just recorded, or 0 if it depends on a loop's key."""
        thread = self.thread
        site = self.sites.at(frame, thread.label, thread.origin)
        if self._loop_keys.get(site, True):
            return 0
        return self.sites.below_main_thread(site) if thread.serves_main and frame else site

    def rejected(self, pending: Pending, group_state: GroupState | None) -> None:
        """Record that a call raised before it started. Give its group, to take back its sequence number."""
        if group_state:
            group_state.next_sequence -= 1
        self.thread.last = None
        self.note(REJECTED, index=pending[0])

    def waiting(self, pending: Pending, frame: FrameType | None = None, timeout_ms: int = 0) -> None:
        """Record that the thread blocks for a call. Give `frame` if it waits elsewhere than it called."""
        try:
            site = self.sites.at(frame) if frame else 0
            number = self.local.state.number
            self.writer.write(
                WAITING, number, site, other_threads.count(), pending[0], timeout_ms or pending[1]
            )
        except Exception as error:
            self.give_up(error)

    def waited(self, pending: Pending, failed: bool) -> None:
        self.note(WAIT_FAILED if failed else RETURNED, int(failed), pending[0])

    def aborted(self, group: Group) -> None:
        """Record that the rank gives up on the group's calls, so that peers need not make them."""
        try:
            self.note(records.ABORTED, self.operation(GroupState(group.without_backend(), 0), "abort"))
        except Exception as error:
            self.give_up(error)

    def failed(self, error: BaseException) -> None:
        """Record the exception that ends the user's code."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        self.note_exception(
            records.FAILED, error, type(error) is SystemExit and not in_signal_handler(frames)
        )

    def note_exception(self, kind: int, error: BaseException, index: int = 0) -> None:
        try:
            self.note(kind, self.sites.of_exception(error, is_final=kind == records.FAILED), index)
        except Exception as own:
            self.give_up(own)

    def caught(self, error: BaseException, place: object, kind: int = records.CAUGHT) -> None:
        """Record a caught exception, once for each place between two calls: a loop may catch thousands."""
        if self._caught.get(place, ()) is not self.thread.last:
            self._caught[place] = self.thread.last
            self.note_exception(kind, error)

    def define(self, kind: str, **fields: object) -> None:
        try:
            self.writer.define(kind, **fields)
        except Exception as error:
            self.give_up(error)

    def note(self, kind: int, detail: int = 0, index: int = 0, count: int = 0) -> None:
        try:
            self.writer.write(kind, self.local.state.number, 0, detail, index, count)
        except Exception as error:
            self.give_up(error)

    def give_up(self, error: Exception) -> None:
        """Stop recording for good, and say so once."""
        if not self._detach(self):
            return
        reason = f"recording stopped ({error})"
        with contextlib.suppress(OSError):
            self.writer.define("gap", reason=reason)
        with contextlib.suppress(OSError):
            os.rename(self.writer.stem + records.SIGNALS, self.writer.stem + records.GAVE_UP)
        warn(reason)

    def _with_loop_key(self, site: int, frame: FrameType | None, is_collective: bool) -> int:
        thread = self.thread
        if site not in self._loop_keys:
            self._loop_keys[site] = loop_keys.find(frame) if is_collective and not thread.label else None
        key = self._loop_keys[site]
        if key and len(self._keyed_sites) < loop_keys.MAX_SITES:
            site = self.sites.at(frame, key.read(frame), thread.origin)
            self._keyed_sites.add(site)
        return site

    def _restate_sequence_numbers(self, number: int) -> None:
        """Write each group's sequence number again, so that none is lost when the ring wraps."""
        self.restate_at = number + records.CAPACITY // 4
        for group_state in self.groups.states[-1024:]:
            if group_state.operations:
                self.note(
                    records.NEXT_SEQUENCE,
                    next(iter(group_state.operations.values())),
                    group_state.next_sequence,
                )


def warn(reason: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"hangproof: warning: {reason}; the job goes on\n".encode(errors="replace"))


def in_signal_handler(frames: list[FrameType]) -> bool:
    """Python gives a handler the frame that it interrupted, which is how it is known. The outermost comes first."""
    for caller, frame in zip(frames, frames[1:]):  # noqa: B905, RUF007  Python 3.8 loads this too.
        values = list(frame.f_locals.values()) if frame.f_code.co_flags & inspect.CO_OPTIMIZED else []
        values += [item for value in values if type(value) is tuple for item in value[:3]]  # *args
        if any(value is caller for value in values):
            return True
    return False


def _is_autograd_thread() -> bool:
    """Whether this thread runs a backward pass for another, which waits. A GPU's always runs so."""
    own = (thread for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread))
    torch = sys.modules.get("torch")
    task = getattr(getattr(torch, "_C", None), "_current_graph_task_id", lambda: -1)
    return bool(task() != -1) and all(thread.ident != threading.get_ident() for thread in own)

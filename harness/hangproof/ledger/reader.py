"""Follow one process's ledger, live or afterwards, into a History."""

from __future__ import annotations

import json
import os
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from hangproof.ledger import definitions, paths, plain_files, records, ring, stretches
from hangproof.ledger.records import ACCEPTED, CALLED, HELD, RECORD, RETURNED, WAITING
from hangproof.ledger.replicas import TrainingReader
from hangproof.ledger.ring import Record
from hangproof.model.frames import Frame, Stack
from hangproof.model.history import (
    Call,
    CallSite,
    Firing,
    Flag,
    History,
    Placement,
    RankLog,
    State,
    Visit,
    Wait,
)
from hangproof.model.job import STOP_SIGNALS
from hangproof.model.operations import MODULE_FORWARD, STORE_WAIT, UNKNOWN, Operation, Raised
from hangproof.model.packed_history import PackedHistory, Stretch
from hangproof.model.paths import Path, Turn, Way

_OPEN_CALLS = 4096  # calls that may still be waited for
_NO_PROGRESS = bytes(range(records.CAUGHT, 256))  # a loop that only retries gets nowhere
_ADVANCES = (records.FORWARD, records.STEP, records.EPOCH, records.LOADER, records.EXITING)
_DELETED = "its record was lost, as the run folder was deleted"
_DAMAGED = "the ledger is damaged"


class Reader:
    def __init__(self, stem: str) -> None:
        self.stem = stem
        self.position = 0  # the number of the last record read
        self.process: dict[str, Any] = {}
        self.formed: set[str] = set()
        self.gap = ""
        self._aborted_at = 0.0
        self.new_files: set[str] = set()  # source files that its stacks name, for the caller to take
        self._defined: set[int] = {0}
        self._sites: dict[int, CallSite] = {}
        self._joined: Stack = ()  # that of its first `init_process_group`
        self._training = TrainingReader(self._sites)
        self._operations: dict[int, Operation] = {}
        self._exceptions: dict[int, Raised] = {}
        self._devices: dict[int, str] = {}
        self.first_turns: dict[int, Turn] = {}  # by the id of their way
        self._ways_off: dict[Way, int] = {}
        self._definitions_read = 0
        self._signals_read = 0
        self._calls: dict[int, Call] = {}
        self._packed: list[tuple[stretches.Packed, Stretch]] = []
        self._handling: dict[int, Raised] = {}
        self._step = 0
        self._epoch = UNKNOWN

    @property
    def step(self) -> int:
        """The optimizer steps that the rank has finished, as far as has been read."""
        return self._step

    def read_definitions(self) -> None:
        for line in self._tail(records.DEFINITIONS, self._definitions_read).split(b"\n")[:-1]:
            self._definitions_read += len(line) + 1
            try:
                self._define(*definitions.decode(line))
            except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
                self.gap = self.gap or _DAMAGED

    def read_into(self, history: History, log: RankLog, limit: int | None = None) -> None:
        """Add the new records to the history, up to the one numbered `limit` if that is given."""
        data = ring.read_after(self.stem + records.RECORDS, self.position)
        self.read_definitions()  # after the records, as a definition is written before its first use
        if data := data if limit is None else ring.up_to(data, limit):
            first, last = ring.first_number(data), ring.last_number(data)
            if first > self.position + 1:
                log.wrapped = True
                log.waits.clear()
            fresh: Iterator[Record] = RECORD.iter_unpack(data)
            if isinstance(history, PackedHistory):
                fresh = chain.from_iterable(self._between_stretches(data, history, log))
            while failed := self._apply_all(fresh, history, log):
                if limit is not None and not self._is_defined(failed):
                    last = failed[0] - 1  # from another machine, the two files may arrive in either order
                    break
                self.gap = self.gap or _DAMAGED
            self.position = last if last >= first else self.position
            kinds = ring.kinds(ring.up_to(data, last))
            log.progress += len(kinds.translate(None, _NO_PROGRESS))
            if moves := len(kinds.rstrip(_NO_PROGRESS)):
                log.moved_at = first + moves - 1
            if len(self._calls) > 2 * _OPEN_CALLS:
                self._calls = dict(list(self._calls.items())[-_OPEN_CALLS:])
        log.formed, log.aborted_at, log.training = self.formed, self._aborted_at, self._training.training
        log.joined_from = self._joined
        if self.gap == _DELETED:
            log.waits.clear()  # they would never be seen to end
        gave_up = os.path.exists(self.stem + records.GAVE_UP)
        log.gap = self.gap or ("recording stopped (the disk may be full)" if gave_up else "")
        handled = self._tail(records.SIGNALS, self._signals_read)
        self._signals_read += len(handled)
        log.signals = tuple(int(n) for n in STOP_SIGNALS if n in handled or n in log.signals)

    def read_path(self) -> Path:
        """The rank's turns, up to now."""
        data = self._tail(paths.SUFFIX, 0)[: paths.SIZE] if self.first_turns else b""
        self.read_definitions()
        ways = {number: turn.way for number, turn in self.first_turns.items()}
        return Path(list(self.first_turns.values()), self._ways_off, lambda: paths.decode(data, ways))

    def read_cells(self) -> dict[str, str]:
        """The source of a notebook's cells, by the names that their frames have."""
        try:
            return {
                name: str(text) for name, text in json.loads(self._tail(records.CELLS, 0) or "{}").items()
            }
        except (ValueError, AttributeError, RecursionError):
            return {}

    def frames(self) -> set[Frame]:
        """Every frame that the ledger has named so far."""
        found: list[CallSite | Raised] = [*self._sites.values(), *self._exceptions.values()]
        found += (earlier for raised in self._exceptions.values() for earlier in raised.earlier)
        return {frame for value in found for frame in value.stack + value.origin}

    def _is_defined(self, record: Record) -> bool:
        return self._defined.issuperset(record[3:4] if record[1] == WAITING else record[3:5])

    def _define(self, number: int, kind: str, value: Any) -> None:
        if kind == "site":
            self._sites[number] = definitions.after_joining(value, self._joined)
            if not self._joined and value.joins_the_job:
                self._joined = value.stack
            self.new_files |= value.files
        elif kind == "operation":
            self._operations[number] = value
        elif kind == "exception":
            self._exceptions[number] = value
            self.new_files.update(frame.file for earlier in value.earlier for frame in earlier.stack)
            self.new_files.update(frame.file for frame in value.stack + value.origin)
        elif kind == "way":
            self.first_turns[number] = turn = paths.decode_way(value)
            self.new_files.add(turn.way.frame.file)
        elif kind == "way off":
            self._ways_off[self.first_turns[value["way"]].way] = int(value["position"])
        elif kind == "device":
            self._devices[number] = str(value["name"])
        elif kind == "process":
            self.process.update(value)
        elif kind == "formed":
            self.formed.update(map(str, value["backends"]))
        elif kind == "gap":
            self.gap = str(value["reason"])
        elif kind == "aborted":
            self._aborted_at = float(value["time"])
        else:
            self._training.add(number, kind, value)
        self._defined.add(number)

    def _between_stretches(
        self, data: bytes, history: PackedHistory, log: RankLog
    ) -> Iterator[Iterable[Record]]:
        """The records that have to be applied one by one. Each stretch is added once those before it are taken."""
        position = 0
        for span in stretches.find(data):
            yield RECORD.iter_unpack(data[position : span.start])
            yield self._add_stretch(data[span], history, log)
            position = span.stop
        yield RECORD.iter_unpack(data[position:])

    def _add_stretch(self, data: bytes, history: PackedHistory, log: RankLog) -> Iterable[Record]:
        """Do what `_apply_all` would with these routine records, and return those that are still left to it."""
        found = stretches.pack(
            data, history, log.rank, (self._sites, self._operations), self._step, self._epoch
        )
        if found is None:
            return RECORD.iter_unpack(data)
        packed, stretch = found
        outline, first = packed.outline, stretch.call(0)
        first.forwards, log.forwards = first.forwards + log.forwards, outline.forwards[-1]
        first.loaders, log.loaders = first.loaders + log.loaders, outline.loaders[-1]
        first.handling = self._handling.pop(0, None)
        for index in outline.unaccepted:
            stretch.call(index)
        history.add_stretch(log.rank, stretch)
        self._packed.append(found)
        self._step, self._epoch = packed.steps[-1], packed.epochs[-1]
        log.used.update(specimen.group.backend for specimen in stretch.distinct)
        polls = sum(stretch.specimens.count(each) for each in stretch.distinct if each.op == STORE_WAIT)
        log.advances += len(stretch) - polls + outline.events
        return [RECORD.unpack_from(data, place * RECORD.size) for place in outline.left_over]

    def _packed_call(self, number: int) -> Call | None:
        if not self._packed or not (at := bisect_right(self._packed, number, key=lambda pair: pair[0].first)):
            return None
        packed, stretch = self._packed[at - 1]
        return None if (index := packed.index_of(number)) is None else stretch.call(index)

    def _apply_all(self, fresh: Iterator[Record], history: History, log: RankLog) -> Record | None:
        """Apply records until one makes no sense, and return that one.

        A large job has millions, so the common kinds are handled in place, with few calls.
        """
        rank, calls, waits, handling, sites = log.rank, self._calls, log.waits, self._handling, self._sites
        adders: dict[int, tuple[Operation, Callable[[Call], None]]] = {}
        called, accepted, done, new = State.CALLED, State.ACCEPTED, State.DONE, tuple.__new__
        try:
            for record in fresh:
                number, kind, thread, site, detail, index, count, time, _ = record
                if kind == CALLED:
                    if detail not in adders:
                        operation = self._operations[detail]
                        adders[detail] = (operation, history.adder(rank, operation))
                        log.used.add(operation.group.backend)
                    (operation, add), where = adders[detail], sites[site]
                    raised = handling.pop(thread, None) if handling else None
                    calls[number] = made = Call(
                        rank, operation, index, count, where, thread, time, self._step, self._epoch,
                        log.forwards, log.loaders, raised, called, None, number,
                    )  # fmt: skip
                    log.forwards = log.loaders = 0
                    add(made)
                    if operation.op == STORE_WAIT:
                        pass  # polling a store gets a rank nowhere
                    elif thread:
                        log.thread_calls[thread] += 1
                    else:
                        log.advances += 1
                elif (call := calls.get(index) or self._packed_call(index)) is None:
                    self._apply(record, None, history, log)
                elif kind == ACCEPTED:
                    call.state = accepted
                    if thread in waits and waits[thread].call is call:  # its group has connected
                        del waits[thread]
                elif kind == WAITING:
                    where = sites[site] if site else call.site
                    waits[thread] = new(Wait, (call, where, count / 1000, detail, time or call.time))
                elif kind == RETURNED:
                    waits.pop(thread, None)
                    call.state, log.failed_wait = done, None
                elif kind == HELD:
                    call.held_at = call.held_at or number
                else:
                    self._apply(record, call, history, log)
        except KeyError:
            return record
        return None

    def _apply(self, record: Record, call: Call | None, history: History, log: RankLog) -> None:
        """Apply one of the rarer kinds of record. `call` is the one that its index names, if any."""
        number, kind, thread, site, detail, index, count, time, _ = record
        sites, exceptions = self._sites, self._exceptions
        log.advances += kind in _ADVANCES
        if records.REJECTED <= kind <= records.WAIT_FAILED:
            ended = log.waits.pop(thread, None)
            if call:
                call.state, log.failed_wait = State.FAILED, ended or log.failed_wait
                if kind == records.REJECTED:
                    history.withdraw(call)
                elif ended and not ended.is_blocking and (not time or time - call.time >= ended.timeout):
                    call.state = State.TIMED_OUT  # early ledgers have no time here
        elif kind == records.DROPPED and call:
            call.state = State.DROPPED
        elif kind == records.FORWARD:
            log.forwards += 1
        elif kind == records.LOADER:
            log.loaders += 1
        elif kind == records.STEP:
            self._step = count
        elif kind == records.EPOCH:
            self._epoch = count
        elif kind == records.HANDLING:
            self._handling[thread] = exceptions[detail]._replace(time=time)
        elif kind == records.FAILED and log.failure is None:
            log.failure, log.chose_to_exit = exceptions[detail]._replace(time=time), bool(index)
        elif kind == records.CAUGHT:
            log.caught.append(exceptions[detail]._replace(time=time))
        elif kind == records.UNWINDING:
            log.unwinding = exceptions[detail] if detail else None
        elif kind == records.THREAD_DIED:
            log.thread_failure = exceptions[detail]
        elif kind == records.POINT:
            log.pass_point(sites[site], Visit(count, number, time))
        elif kind == records.FAULT:
            log.firings.append(Firing(log.rank, index, sites[site], self._step, self._epoch, time))
            log.paused = bool(count)
        elif kind == records.FAULT_OVER:
            log.paused = False
        elif kind == records.STOPPING:
            log.flags.append(Flag(sites[site], self._step, number))
        elif kind == records.MODULE:
            log.run_module(Call(log.rank, MODULE_FORWARD, UNKNOWN, UNKNOWN, sites[site], thread, time, self._step,
                                self._epoch, number=number))  # fmt: skip
        elif kind == records.TRAINING:
            log.started_at_step = count
        elif kind == records.EXITING:
            log.exiting = True
        elif kind == records.NEXT_SEQUENCE:
            next_seq = history.next_seq.setdefault(self._operations[detail].group, {})
            next_seq[log.rank] = max(index, next_seq.get(log.rank, 0))
        elif kind == records.PLACED and call:
            log.placements.append(Placement(call, self._devices[detail]))
        elif kind in (records.STARTED, records.FINISHED):
            log.starting = call
        elif kind == records.LEFT:
            log.destroyed.add(self._operations[detail].group)
        elif kind == records.DESTROYED:
            log.has_destroyed_default_group = True
        elif kind == records.RESCUED:
            log.was_rescued = True
        elif kind == records.ABORTED:
            log.aborted.add(self._operations[detail].group)
            history.aborted |= log.aborted

    def _tail(self, suffix: str, offset: int) -> bytes:
        try:
            return plain_files.read(self.stem + suffix, 2 * records.MAX_DEFINITION_BYTES, offset)
        except FileNotFoundError:
            if suffix == records.DEFINITIONS:
                self.gap = _DELETED
            return b""
        except OSError:
            return b""

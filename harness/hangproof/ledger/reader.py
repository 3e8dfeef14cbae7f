"""Follow one process's ledger, live or afterwards, into a History."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from typing import Any

from hangproof.ledger import records
from hangproof.ledger.records import CAPACITY, RECORD, decode_stack
from hangproof.model.frames import Frame
from hangproof.model.history import Call, CallSite, Firing, History, Placement, RankLog, State, Wait
from hangproof.model.job import STOP_SIGNALS
from hangproof.model.operations import UNKNOWN, Group, Operation, Raised

_OPEN_CALLS = 4096  # calls that may still be waited for
_Record = tuple[int, int, int, int, int, int, int, float, int]


class Reader:
    def __init__(self, stem: str) -> None:
        self.stem = stem
        self.position = 0  # the number of the last record read
        self.process: dict[str, Any] = {}
        self.formed: set[str] = set()
        self.gap = ""
        self._aborted_at = 0.0
        self.user_files: set[str] = set()
        self._definitions: dict[int, Any] = {}
        self._definitions_read = 0
        self._signals_read = 0
        self._calls: dict[int, Call] = {}
        self._handling: dict[int, Raised] = {}
        self._step = 0
        self._epoch = UNKNOWN

    def read_definitions(self) -> None:
        for line in self._tail(records.DEFINITIONS, self._definitions_read).split(b"\n")[:-1]:
            self._definitions_read += len(line) + 1
            try:
                self._define(json.loads(line))
            except (ValueError, KeyError, TypeError, RecursionError):
                self.gap = self.gap or "the ledger is damaged"

    def read_into(self, history: History, log: RankLog, limit: int | None = None) -> None:
        """`limit` is the number of the last record to read."""
        fresh = [record for record in self._new_records() if limit is None or record[0] <= limit]
        self.read_definitions()  # after the records, as a definition is written before its first use
        if fresh and fresh[0][0] > self.position + 1:
            log.wrapped = True
            log.waits.clear()
        for record in fresh:
            if limit is not None and not self._is_defined(record):
                break  # from another machine, the two files may arrive in either order
            try:
                self._apply(record, history, log)
            except (KeyError, AttributeError, TypeError):
                self.gap = self.gap or "the ledger is damaged"
            self.position = record[0]
            log.progress += record[1] < records.CAUGHT  # a loop that only retries gets nowhere
        log.formed, log.aborted_at = self.formed, self._aborted_at
        gave_up = os.path.exists(self.stem + records.GAVE_UP)
        log.gap = self.gap or ("recording stopped (the disk may be full)" if gave_up else "")
        handled = self._tail(records.SIGNALS, self._signals_read)
        self._signals_read += len(handled)
        log.signals = tuple(int(n) for n in STOP_SIGNALS if n in handled or n in log.signals)

    def length(self) -> int:
        """The number of the last record, of a ledger that nobody writes to."""
        return max((record[0] for record in self._new_records()[-1:]), default=0)

    def frames(self) -> set[Frame]:
        found = (value for value in self._definitions.values() if isinstance(value, CallSite | Raised))
        return {frame for value in found for frame in value.stack + value.origin}

    def _is_defined(self, record: _Record) -> bool:
        named = (record[3],) if record[1] == records.WAITING else record[3:5]
        return all(number == 0 or number in self._definitions for number in named)

    def _define(self, entry: dict[str, Any]) -> None:
        kind = entry["kind"]
        value: object = None
        if kind == "process":
            self.process.update(entry)
        elif kind == "formed":
            self.formed.update(entry["backends"])
        elif kind == "gap":
            self.gap = str(entry["reason"])
        elif kind == "aborted":
            self._aborted_at = float(entry["time"])
        elif kind == "device":
            value = str(entry["name"])
        elif kind == "site":
            value = site = CallSite(
                decode_stack(entry["stack"]), entry["label"], decode_stack(entry["origin"])
            )
            self.user_files.update(frame.file for frame in site.stack + site.origin if not frame.library)
        elif kind == "exception":
            value = Raised(
                entry["type"], entry["message"], decode_stack(entry["stack"]), decode_stack(entry["origin"])
            )
        elif kind == "operation":
            name, members, incarnation, backend = entry["group"]
            group = Group(str(name), tuple(map(int, members)), int(incarnation), str(backend))
            value = Operation(
                entry["op"],
                group,
                entry["dtype"],
                int(entry["itemsize"]),
                entry["reduce_op"],
                int(entry["peer"]),
                float(entry.get("timeout", 0)),
            )
        self._definitions[entry["id"]] = value

    def _apply(self, record: _Record, history: History, log: RankLog) -> None:
        number, kind, thread, site, detail, index, count, time, _ = record
        defined = self._definitions
        if kind == records.CALLED:
            call = Call(
                log.rank, defined[detail], index, count, defined[site], thread, time, self._step, self._epoch
            )
            call.number, call.state, call.handling = number, State.CALLED, self._handling.pop(thread, None)
            call.forwards, log.forwards = log.forwards, 0
            call.loaders, log.loaders = log.loaders, 0
            log.used.add(call.group.backend)
            history.add(call)
            self._calls[number] = call
            if len(self._calls) > 2 * _OPEN_CALLS:
                self._calls = dict(list(self._calls.items())[-_OPEN_CALLS:])
        elif kind <= records.DROPPED:
            self._follow_up(record, self._calls.get(index), history, log)
        elif kind == records.FORWARD:
            log.forwards += 1
        elif kind == records.LOADER:
            log.loaders += 1
        elif kind == records.STEP:
            self._step = count
        elif kind == records.EPOCH:
            self._epoch = count
        elif kind == records.HANDLING:
            self._handling[thread] = defined[detail]._replace(time=time)
        elif kind == records.FAILED:
            log.failure = log.failure or defined[detail]._replace(time=time)
        elif kind == records.CAUGHT:
            log.caught.append(defined[detail]._replace(time=time))
        elif kind == records.UNWINDING:
            log.unwinding = defined[detail] if detail else None
        elif kind == records.THREAD_DIED:
            log.thread_failure = defined[detail]
        elif kind == records.POINT:
            log.pass_point(defined[site], count)
        elif kind == records.FAULT:
            log.firings.append(Firing(log.rank, index, defined[site], self._step, self._epoch))
            log.paused = bool(count)
        elif kind == records.FAULT_OVER:
            log.paused = False
        elif kind == records.STOPPING:
            log.stop_request = defined[site]
        elif kind == records.EXITING:
            log.exiting = True
        elif kind == records.TAKEN:
            made = history.made.setdefault(defined[detail].group, {})
            made[log.rank] = max(index, made.get(log.rank, 0))
        elif kind >= records.HELD:
            self._follow_device(record, self._calls.get(index), log)

    def _follow_device(self, record: _Record, call: Call | None, log: RankLog) -> None:
        number, kind, _, _, detail, *_ = record
        if kind == records.HELD and call:
            call.held_at = call.held_at or number
        elif kind == records.PLACED and call:
            log.placements.append(Placement(call, self._definitions[detail]))
        elif kind in (records.STARTED, records.FINISHED):
            log.starting = call
        elif kind == records.LEFT:
            log.left.add(self._definitions[detail].group)

    def _follow_up(self, record: _Record, call: Call | None, history: History, log: RankLog) -> None:
        _, kind, thread, site, detail, _, count, _, _ = record
        ended = log.waits.pop(thread, None) if records.REJECTED <= kind <= records.WAIT_FAILED else None
        if call is None:
            return
        if kind == records.ACCEPTED:
            call.state = State.ACCEPTED
            if thread in log.waits and log.waits[thread].call is call:  # its group has connected
                del log.waits[thread]
        elif kind == records.WAITING:
            where = self._definitions[site] if site else call.site
            log.waits[thread] = Wait(call, where, count / 1000, detail)
        elif kind == records.RETURNED:
            call.state, log.failed_wait = State.DONE, None
        elif kind == records.DROPPED:
            call.state = State.DROPPED
        else:
            call.state, log.failed_wait = State.FAILED, ended or log.failed_wait
            if kind == records.REJECTED:
                history.withdraw(call)

    def _new_records(self) -> list[_Record]:
        try:
            fd = os.open(self.stem + records.RECORDS, os.O_RDONLY)
        except OSError:
            return []
        try:
            first = self._first_surviving(fd)
            # A record that was whole in one read is whole in the next, however the bytes were copied.
            count = sum(1 for _ in _run_from(fd, first, CAPACITY))
            return list(_run_from(fd, first, count))
        finally:
            os.close(fd)

    def _first_surviving(self, fd: int) -> int:
        wanted = self.position + 1
        there = os.pread(fd, RECORD.size, self.position % CAPACITY * RECORD.size)
        if len(there) < RECORD.size or RECORD.unpack(there)[0] <= wanted:
            return wanted
        ring = _unpack(os.pread(fd, CAPACITY * RECORD.size, 0))
        newest = max((record[0] for record in ring if record[0] & 0xFFFFFFFF == record[8]), default=0)
        return max(wanted, newest - CAPACITY * 7 // 8)  # leave a live writer some room

    def _tail(self, suffix: str, offset: int) -> bytes:
        try:
            with open(self.stem + suffix, "rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                return os.pread(
                    file.fileno(), min(max(size - offset, 0), 2 * records.MAX_DEFINITION_BYTES), offset
                )
        except OSError:
            return b""


def _unpack(data: bytes) -> Iterator[_Record]:
    return RECORD.iter_unpack(data[: len(data) - len(data) % RECORD.size])


def _run_from(fd: int, number: int, limit: int) -> Iterator[_Record]:
    """Consecutive whole records, starting at `number`."""
    end = number + limit
    while number < end:
        place = (number - 1) % CAPACITY
        wanted = min(256, CAPACITY - place, end - number)
        start = number
        for record in _unpack(os.pread(fd, wanted * RECORD.size, place * RECORD.size)):
            if record[0] != number or record[8] != number & 0xFFFFFFFF:
                return
            yield record
            number += 1
        if number - start < wanted:
            return

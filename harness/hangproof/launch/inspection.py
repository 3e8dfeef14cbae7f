"""Look into running ranks from outside: their stacks, and whether they are getting anywhere."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping

from hangproof.launch import processes
from hangproof.ledger import records
from hangproof.ledger.stacks import DUMP_SIGNAL, parse_dump
from hangproof.model.frames import Stack
from hangproof.model.history import ThreadStack

_ANSWER_SECONDS = 1.0
_QUIET_SECONDS = 0.01
_MAX_CHILDREN = 8
# An idle rank still uses a little CPU, in gloo's and NCCL's own threads.
_BUSY_SHARE = 0.05


def take_stacks(
    pids: Mapping[int, int], stems: Mapping[int, str], children: bool
) -> dict[int, list[ThreadStack]]:
    """Ask each rank, then its forked children one by one, as those share its file."""
    table = processes.everything() if children else []
    queues = {
        rank: [pid, *[child.pid for child in processes.descendants(pid, table)][:_MAX_CHILDREN]]
        for rank, pid in pids.items()
        if rank in stems
    }
    found: dict[int, list[ThreadStack]] = {rank: [] for rank in queues}
    for turn in range(max(map(len, queues.values()), default=0)):
        asked = {
            stems[rank] + records.STACKS: queue[turn] for rank, queue in queues.items() if turn < len(queue)
        }
        answers = _ask(asked, _ANSWER_SECONDS if turn == 0 else _ANSWER_SECONDS / 5)
        for rank in queues:
            threads = answers.get(stems[rank] + records.STACKS, [])
            found[rank] += (
                [ThreadStack(stack, "child") for stack in threads[:1]] if turn else name_threads(threads)
            )
    return found


def last_words(stem: str) -> list[ThreadStack]:
    """The stacks that a rank wrote as a fatal signal hit it."""
    _, fatal, dump = _read(stem + records.STACKS, 0).rpartition("Fatal Python error")
    return name_threads(parse_dump(dump)) if fatal else []


def name_threads(threads: list[Stack]) -> list[ThreadStack]:
    return [
        ThreadStack(stack, "thread" if i else "main") for i, stack in enumerate(threads) if stack or not i
    ]


def _ask(pids: dict[str, int], patience: float) -> dict[str, list[Stack]]:
    # The signal would kill a process that does not catch it, and a stopped one cannot answer.
    able = {file: pid for file, pid in pids.items() if _can_answer(pid)}
    starts = {file: _size(file) for file in able}
    for pid in able.values():
        processes.send(pid, DUMP_SIGNAL)
    deadline, sizes = time.monotonic() + patience, starts
    while able and time.monotonic() < deadline:
        time.sleep(_QUIET_SECONDS)
        before, sizes = sizes, {file: _size(file) for file in able}
        done = (_is_whole(file, starts[file]) or not _can_answer(able[file]) for file in able)
        if sizes == before and all(done):
            break
    return {file: parse_dump(_read(file, start)) for file, start in starts.items()}


def _is_whole(file: str, start: int) -> bool:
    """A dump has no end mark, but its last line is the main thread's outermost frame."""
    last = _read(file, start).rstrip("\n").rpartition("\n")[2]
    return last.endswith(("in <module>", "in _run_module_as_main", "in _shutdown", "...", "Python frame>"))


def _can_answer(pid: int) -> bool:
    process = processes.inspect(pid)
    return process is not None and process.state not in "TtZX" and processes.catches(pid, DUMP_SIGNAL)


def _size(file: str) -> int:
    try:
        return os.path.getsize(file)
    except OSError:
        return 0


def _read(file: str, start: int) -> str:
    try:
        with open(file, "rb") as dump:
            dump.seek(start)
            return dump.read(1 << 22).decode(errors="replace")
    except OSError:
        return ""


class Activity:
    """CPU time and I/O of each rank with its children, between one look and the next."""

    def __init__(self) -> None:
        self._before: dict[int, tuple[float, int]] = {}
        self._when = 0.0

    def busy_ranks(self, pids: Mapping[int, int], now: float) -> set[int]:
        table = processes.everything()
        usage, busy = {}, set()
        for rank, pid in pids.items():
            family = {process for process in table if pid in (process.pid, process.session)}
            family.update(processes.descendants(pid, table))
            cpu = sum(process.cpu_seconds for process in family)
            moved = sum(processes.bytes_moved(process.pid) for process in family)
            usage[rank] = (cpu, moved)
            cpu_before, moved_before = self._before.get(rank, (0.0, 0))
            if cpu - cpu_before > max(_BUSY_SHARE * (now - self._when), 0.025) or moved > moved_before:
                busy.add(rank)
        self._before, self._when = usage, now
        return busy

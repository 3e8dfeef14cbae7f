"""Watch a job's ranks for a moment: what changes on their stacks, and what each thread uses."""

from __future__ import annotations

import contextlib
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from hangproof.attaching import ranks, sleeps
from hangproof.attaching.candidates import GLOO_LOOP, GLOO_WORKER, Candidate, thread_names
from hangproof.attaching.reader import StackReader
from hangproof.importers.py_spy import Thread, Variable
from hangproof.launch import processes
from hangproof.launch.processes import Usage
from hangproof.model.attached import Local, RankSample, ThreadSample, Value
from hangproof.model.frames import user_frames, without_own_frames
from hangproof.runs.redaction import without_secrets
from hangproof.supervise.system_calls import blocked_in

SECONDS = 0.7
_PAUSE = 0.1  # between samples. With only two, a job that runs is too often seen in one place
_MOST_CHILDREN = 8  # of a rank, whose stacks are read
_DATA_PER_SECOND = 64 << 10  # a log is less
_LONGEST_NUMBER = 12  # digits. A longer one may be a key
_CONSTANTS: dict[str, Value] = {"True": True, "False": False, "None": None}


class Watched(NamedTuple):
    samples: dict[int, RankSample]  # by rank. One that has ended meanwhile is left out
    seconds: float
    idle_threads: dict[
        int, dict[int, int]
    ]  # by rank: how often each thread woke that used no CPU to speak of


class _Reading(NamedTuple):
    threads: dict[int, Usage]
    children: dict[int, Usage]
    whole: Usage


def watch(members: Mapping[int, Candidate], reader: StackReader) -> Watched:
    pids = [each.pid for each in members.values()]
    start, before = time.monotonic(), _readings(pids)
    rounds = [reader.read(pids)]
    # The children of ranks that are outside torch.distributed may be what those wait for.
    children = {
        pid: list(before[pid].children)[:_MOST_CHILDREN] for pid in pids if not _is_in_a_call(rounds[0], pid)
    }
    of_children = reader.read([child for own in children.values() for child in own if _is_python(child)])
    while len(rounds) < 2 or time.monotonic() - start < SECONDS:
        time.sleep(_PAUSE)
        rounds.append(reader.read(pids))
    seconds, after = time.monotonic() - start, _readings(pids)

    samples, idle = {}, {}
    for rank, process in members.items():
        pid = process.pid
        if processes.is_alive(pid):
            seen = [each[pid] for each in rounds if pid in each] or [[Thread(pid, ())]]
            samples[rank] = _rank_sample(rank, process, seen, before[pid], after[pid], of_children, seconds)
            used = {
                key: after[pid].threads.get(key, Usage(1.0)).since(was)
                for key, was in before[pid].threads.items()
            }
            idle[rank] = {key: int(usage.wakeups) for key, usage in used.items() if not usage.cpu}
    return Watched(samples, seconds, idle)


def _rank_sample(
    rank: int,
    process: Candidate,
    seen: Sequence[Sequence[Thread]],
    before: _Reading,
    after: _Reading,
    of_children: Mapping[int, Sequence[Thread]],
    seconds: float,
) -> RankSample:
    pid = process.pid
    used = {key: usage.since(before.threads.get(key, Usage())) for key, usage in after.threads.items()}
    mains = [threads[0]._replace(id=pid) for threads in seen]
    threads = [_thread_sample(pid, "main", mains, used.pop(pid, Usage()), seconds)]
    for last in seen[-1][1:]:
        # Before Python 3.11 py-spy cannot name a thread without stopping it.
        earlier = [thread for each in seen for thread in each if last.id and thread.id == last.id]
        if without_own_frames(list(last.stack)):
            threads.append(
                _thread_sample(pid, "thread", earlier or [last], used.pop(last.id, Usage()), seconds)
            )
    for child, usage in after.children.items():
        main = of_children[child][0] if child in of_children else Thread(child, ())
        # Where it runs none of the user's code, the lines on its stack are those of the fork.
        main = main._replace(id=child, stack=main.stack if user_frames(ranks.own_frames(main.stack)) else ())
        since = usage.since(before.children.get(child, Usage()))
        threads.append(_thread_sample(child, "child", [main], since, seconds))
    # gloo's loop also spins in a hang, over a message that nobody receives.
    names = thread_names(pid)
    for key in (key for key, name in names.items() if name == GLOO_LOOP and key in used):
        if used[key].written <= _DATA_PER_SECOND * seconds:
            del used[key]
    # Children that came and went in between.
    if cpu := after.whole.children_cpu - before.whole.children_cpu:
        threads.append(ThreadSample((), "child", cpu=cpu / seconds))
    limits = [
        threads[0].wakes_in,
        *(sleeps.seconds_left(pid, key) for key in names if names[key] == GLOO_WORKER),
    ]
    return RankSample(
        rank,
        tuple(threads),
        native_cpu=Usage.sum([Usage(), *used.values()]).cpu / seconds,
        has_gpu=process.has_gpu,
        is_stopped=processes.state_of(pid) in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP),
        values=tuple(_harmless_values(mains[-1])),
        times_out_in=min(filter(None, limits), default=None),
        backends=" ".join(sorted(process.backends)),
        pid=pid,
        host=socket.gethostname(),
        cwd=process.cwd,
    )


def _thread_sample(pid: int, kind: str, seen: Sequence[Thread], used: Usage, seconds: float) -> ThreadSample:
    last = seen[-1]
    # Another thread may change a value that this one shares.
    has_new_values = bool(used.wakeups or used.cpu) and any(_has_changed_values(each, last) for each in seen)
    return ThreadSample(
        without_own_frames(list(last.stack)),
        kind,
        has_moved=has_new_values or any(_lines_of(each) != _lines_of(last) for each in seen),
        cpu=round(used.cpu / seconds, 3),
        wakeups=int(used.wakeups),
        moves_data=used.read + used.written > _DATA_PER_SECOND * seconds,
        blocked_in=blocked_in(pid, last.id),
        wakes_in=sleeps.seconds_left(pid, last.id),
        holds_gil=any(each.holds_gil for each in seen[-2:]),
    )


def _lines_of(thread: Thread) -> list[object]:
    """Not those of the standard library, whose waits go round in loops of their own."""
    return [frame for frame in thread.stack if frame.library not in ("python", "hangproof")]


def _has_changed_values(earlier: Thread, later: Thread) -> bool:
    """A variable's first value is no change. A wait that is tried again sets some, as a DataLoader's does after 5 s."""
    frames = zip(_values_of(earlier), _values_of(later), strict=False)
    return any(old[name] != new[name] for old, new in frames for name in old.keys() & new.keys())


def _values_of(thread: Thread) -> list[Mapping[str, Variable]]:
    frames = zip(thread.stack, thread.variables, strict=False)
    return [own for frame, own in frames if frame.library not in ("python", "hangproof")]


def _harmless_values(thread: Thread) -> Iterator[Local]:
    """The numbers in the user's frames, unless their names are those of secrets. Never a string."""
    kept = without_own_frames(list(thread.stack))
    frames = (own for frame, own in zip(thread.stack, thread.variables, strict=False) if not frame.library)
    depths = (depth for depth, frame in enumerate(kept) if not frame.library)
    for depth, variables in zip(depths, frames, strict=False):
        for name, (_, text) in variables.items():
            with contextlib.suppress(ValueError):
                value = _CONSTANTS[text] if text in _CONSTANTS else _number(text)
                if without_secrets([f"{name}=0"], Path()) == [f"{name}=0"]:
                    yield Local(depth, name, value)


def _number(text: str) -> int | float:
    """Raises ValueError for anything else."""
    if len(text.partition(".")[0]) > _LONGEST_NUMBER:
        raise ValueError
    return int(text) if text.lstrip("-").isdecimal() else float(text)


def _readings(pids: Sequence[int]) -> dict[int, _Reading]:
    return {
        pid: _Reading(
            processes.usage_by_thread(pid),
            {child: processes.usage_of(child) for child in family if child != pid},
            processes.usage_of(pid),
        )
        for pid, family in processes.families(pids).items()
    }


def _is_in_a_call(threads: Mapping[int, Sequence[Thread]], pid: int) -> bool:
    stack = threads[pid][0].stack if pid in threads else ()
    return bool(stack) and stack[-1].file.endswith(("distributed_c10d.py", "autograd/graph.py"))


def _is_python(pid: int) -> bool:
    try:
        return "python" in Path(psutil.Process(pid).exe()).name
    except psutil.Error:
        return False

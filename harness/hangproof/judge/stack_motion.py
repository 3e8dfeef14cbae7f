"""Tell a rank that works from one that stands still, by what changed while it was watched.

When in doubt it works. A rank that sleeps works too, unless the sleep has no end in sight.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from hangproof.judge import stack_states
from hangproof.model.attached import Doing, RankSample, State, ThreadSample
from hangproof.model.frames import Frame, Stack, last_user_index, user_frames
from hangproof.model.history import LONG_TIMEOUT, RankLog, ThreadStack
from hangproof.model.operations import FORMING_OPS
from hangproof.model.source import Block, Sources

LONG_SLEEP = 300.0  # seconds. No job that means to go on keeps its peers waiting for longer
# Shares of a core. An idle rank still uses a little, and a thread that polls uses more.
_BUSY = 0.05
_BUSY_BESIDE_A_WAIT = 0.2
_NAP = 0.002  # seconds
_LINES_OF_A_POLL = 3
# A loop that does one of these gets somewhere as time passes.
_MAKES_PROGRESS = re.compile(r"\b(time|monotonic|perf_counter|now)(_ns)?\(|\.(put|set|notify\w*)\(|\byield\b")
_COMPARES, _COUNTS = re.compile(r"^[^#]*[<>]"), re.compile(r"^[^#]*[-+]=")


def log_of(sample: RankSample, sources: Sources) -> RankLog:
    def name(thread: ThreadSample) -> str:
        is_polling = thread.kind != "main" and _is_asleep(thread) and _polls(thread, sources)
        return f"polling {thread.kind}" if is_polling else thread.kind

    threads = [thread for thread in sample.threads if thread.stack or thread.kind == "main"]
    stacks = [ThreadStack(thread.stack, name(thread)) for thread in threads]
    return RankLog(sample.rank, stacks=stacks, formed=set(sample.backends.split()))


def states_of(samples: Mapping[int, RankSample], sources: Sources) -> dict[int, State]:
    seen = {rank: stack_states.state_of(log_of(sample, sources), sources) for rank, sample in samples.items()}
    waits = list({state.stack for state in seen.values() if state.doing in (Doing.COLLECTIVE, Doing.DEVICE)})
    return {
        rank: state._replace(doing=_doing(samples[rank], state, waits, sources))
        for rank, state in seen.items()
    }


def seconds_to_wake(sample: RankSample, sources: Sources) -> float | None:
    """Until the first of its threads or children wakes from a sleep that is a part of its work."""
    asleep = [thread for thread in sample.threads if _is_asleep(thread)]
    left = [t.wakes_in or 0.0 for t in asleep if t is sample.main or not _polls(t, sources)]
    return min((seconds for seconds in left if seconds < LONG_SLEEP), default=None)


def _doing(sample: RankSample, seen: State, waits: Sequence[Stack], sources: Sources) -> Doing:
    main = sample.main
    if sample.is_stopped:
        return Doing.STOPPED
    if main.has_moved or main.moves_data:
        return Doing.WORKING
    if seen.doing == Doing.COLLECTIVE:
        if _gets_on_in_a_call(sample, seen):
            return Doing.WORKING
        return Doing.TIMING_OUT if _will_catch_a_timeout(sample, seen, sources) else Doing.COLLECTIVE
    if _is_asleep(main) and not (sample.has_gpu and _naps(main) and not _polls(main, sources)):
        if _polls(main, sources) and not any(
            _is_in_the_same_loop(main.stack, wait, sources) for wait in waits
        ):
            return _unless_helped(sample, Doing.POLLING, sources)
        return (
            Doing.SLEEPING
            if (main.wakes_in or 0.0) < LONG_SLEEP
            else _unless_helped(sample, Doing.BLOCKED, sources)
        )
    is_in_a_wait = seen.doing in (Doing.BLOCKED, Doing.STORE, Doing.EXITING)  # which may wake now and then
    if sample.has_gpu and not is_in_a_wait and (main.has_run or seen.doing == Doing.DEVICE):
        return Doing.DEVICE
    if main.cpu > _BUSY or (main.has_run and not is_in_a_wait) or _has_native_work(sample):
        return Doing.WORKING
    if seen.doing == Doing.STORE and "lock" in main.blocked_in:  # a store waits on a socket
        return _unless_helped(sample, Doing.BLOCKED, sources)
    return _unless_helped(sample, seen.doing if is_in_a_wait else _on_an_unknown_line(main, sources), sources)


def _gets_on_in_a_call(sample: RankSample, seen: State) -> bool:
    """A gloo rank sleeps in a call until that ends. A host that waits for its GPU spins, and so shows nothing."""
    main, others = sample.main, [thread for thread in sample.threads if thread.kind == "thread"]
    # A thread that computes may yet make the call that a peer waits for.
    if any(
        thread.cpu > _BUSY_BESIDE_A_WAIT and (thread.has_moved or not sample.has_gpu) for thread in others
    ):
        return True
    caller = next((thread for thread in sample.threads if thread.stack == seen.stack), main)
    if caller.has_moved:
        return True
    if sample.has_gpu:  # there, a backward pass runs its hooks on a thread of autograd's
        return any(thread.has_moved and stack_states.is_native(thread.stack) for thread in others)
    if seen.op in FORMING_OPS:  # a store in a file is polled
        return caller.cpu > _BUSY_BESIDE_A_WAIT
    return caller.has_run or _has_native_work(sample)


def _will_catch_a_timeout(sample: RankSample, seen: State, sources: Sources) -> bool:
    """A job may probe its peers with a short one."""
    is_soon = sample.times_out_in is not None and sample.times_out_in < LONG_TIMEOUT and not sample.has_gpu
    # A `try` further out is mostly one around the whole program.
    frames = user_frames(seen.stack)[-2:]
    around = (block for frame in frames for block in sources.blocks(frame))
    return is_soon and any(block.catches for block in around)


def _unless_helped(sample: RankSample, doing: Doing, sources: Sources) -> Doing:
    """The main thread stands still. It may be waiting for a thread or a child that does not."""
    for helper in sample.threads[1:]:
        if helper.moves_data or helper.cpu > (_BUSY_BESIDE_A_WAIT if _polls(helper, sources) else _BUSY):
            return Doing.WORKING
        if helper.has_moved and user_frames(helper.stack) and not _open_loop(helper.stack, sources):
            return Doing.WORKING
    if sample.main.blocked_in == "sleep" or seconds_to_wake(sample, sources) is None:
        return doing
    return doing if doing == Doing.POLLING else Doing.SLEEPING


def _has_native_work(sample: RankSample) -> bool:
    """NCCL's threads and autograd's spin in a hang too."""
    return not sample.has_gpu and sample.native_cpu > _BUSY


def _on_an_unknown_line(main: ThreadSample, sources: Sources) -> Doing:
    """A wait for a collective is a wait on a lock, in torch's code or on a line that says `wait`."""
    if not main.stack:  # Python has finished, or py-spy cannot read it
        return Doing.UNKNOWN
    last = main.stack[-1]
    is_unseen = last.library in ("torch", "generated") or (
        not last.library and not sources.text(last.file, last.line)
    )
    return Doing.UNKNOWN if is_unseen and "lock" in main.blocked_in else Doing.BLOCKED


def _is_asleep(thread: ThreadSample) -> bool:
    """In `time.sleep`, or in a wait of the standard library's that the user's line has given a timeout."""
    below = thread.stack[last_user_index(thread.stack) + 1 :]
    is_own_wait = 0 < len(below) < len(thread.stack) and all(frame.library == "python" for frame in below)
    return thread.blocked_in == "sleep" or (
        thread.wakes_in is not None and (is_own_wait or _is_a_timer(thread))
    )


def _is_a_timer(thread: ThreadSample) -> bool:
    """A `threading.Timer`, which has no frames but `threading`'s."""
    return thread.kind == "thread" and all(frame.file.endswith("/threading.py") for frame in thread.stack)


def _naps(thread: ThreadSample) -> bool:
    """As a host does between two looks at its GPU."""
    return thread.wakeups > 1 and (thread.wakes_in or 0.0) < _NAP


def _polls(thread: ThreadSample, sources: Sources) -> bool:
    """Whether it is in a loop that only waits, or beats: for a file or a flag, or in a library's thread."""
    if not user_frames(thread.stack):
        return bool(thread.stack) and thread.kind != "main" and not _is_a_timer(thread)
    found = _open_loop(thread.stack, sources)
    if found is None:
        return False
    frame, loop = found
    lines = [sources.text(frame.file, line) or "" for line in range(loop.header, loop.last + 1)]
    if thread.kind != "main":  # a heartbeat may well write the time
        return not _MAKES_PROGRESS.search(lines[0]) and not any(_hands_over(line) for line in lines)
    if _COMPARES.search(lines[0]) and any(map(_COUNTS.search, lines)):
        return False
    is_tight = thread.wakeups > 1 or loop.last - loop.header <= _LINES_OF_A_POLL
    return is_tight and thread.cpu <= _BUSY_BESIDE_A_WAIT and not any(map(_MAKES_PROGRESS.search, lines))


def _hands_over(line: str) -> bool:
    return any(found[0].startswith((".", "yield")) for found in _MAKES_PROGRESS.finditer(line))


def _open_loop(stack: Stack, sources: Sources) -> tuple[Frame, Block] | None:
    """The user's innermost loop, if that has no end in sight. A `for` loop gets further each time."""
    for frame in reversed(user_frames(stack)):
        if loops := [block for block in sources.blocks(frame) if block.kind == "loop"]:
            return (frame, loops[-1]) if loops[-1].is_open_ended else None
    return None


def _is_in_the_same_loop(stack: Stack, other: Stack, sources: Sources) -> bool:
    """Then it is the training loop, and the sleep is a part of a step."""
    found = _open_loop(stack, sources)
    return found is not None and any(
        frame.file == found[0].file and found[1].holds(frame.line) for frame in other
    )

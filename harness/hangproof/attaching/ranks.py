"""Tell ranks from launchers and from their own children."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hangproof.attaching.candidates import Candidate
from hangproof.model.frames import Stack, last_user_index, user_frames

# Each launcher's name for the rank, with its name for the world size. The innermost launcher comes first.
RANK_VARIABLES = {
    "RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "MV2_COMM_WORLD_RANK": "MV2_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "PMIX_RANK": "WORLD_SIZE",
    "SLURM_PROCID": "SLURM_NTASKS",
    "JSM_NAMESPACE_RANK": "JSM_NAMESPACE_SIZE",
    "LOCAL_RANK": "WORLD_SIZE",
}
# Each pattern is searched for in a frame's `file:function`.
_LAUNCHES = re.compile(
    r"torch/distributed/(run\.py|launch\.py|launcher/|elastic/agent/)|torch/multiprocessing/spawn\.py:join$"
    r"|deepspeed/launcher/|accelerate/commands/|/hangproof/rank/forkserver/"
)
_WAITS_FOR_A_CHILD = re.compile(r"/subprocess\.py:|/multiprocessing/(process|popen_fork)\.py:(join|wait)$")
_IN_A_GROUP = re.compile(r"torch/distributed/(distributed_c10d|rendezvous)\.py:")
_JOINS = re.compile(r"torch/multiprocessing/spawn\.py:join$")
_SPAWNED = re.compile(r"torch/multiprocessing/spawn\.py:_wrap$")


def among(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Those that are ranks, of any job."""
    in_a_group = [each for each in candidates if is_in_a_group(each)]
    pids = {each.pid for each in in_a_group}
    rest = [each for each in candidates if each.pid not in pids and not _is_a_launcher(each)]
    ranks = in_a_group + [
        each
        for each in rest
        if (_is_spawned(each, candidates) and pids.isdisjoint(each.ancestors))
        or _was_given_a_number(each, candidates)
        or any(_runs_beside(each, rank) for rank in in_a_group)
    ]
    ranks += [each for each in rest if each not in ranks and _is_the_first_rank(each, ranks)]
    return sorted(ranks, key=lambda each: each.pid)


def is_in_a_group(process: Candidate) -> bool:
    """Whether it is seen to have a process group. One that is not may still have one."""
    return bool(process.backends) or _has_frame(_IN_A_GROUP, own_frames(process.main.stack))


def spawn_index(process: Candidate) -> int | None:
    """The number that `mp.spawn` has given it."""
    stack = process.main.stack
    for depth in range(len(stack) - len(own_frames(stack)), len(process.main.variables)):
        index = process.main.variables[depth].get("i")
        if index and index.text.isdecimal() and _has_frame(_SPAWNED, stack[depth : depth + 1]):
            return int(index.text)
    return None


def own_frames(stack: Stack) -> Stack:
    """A forked process's stack starts with the frames that its parent had."""
    starts = [
        depth
        for depth, frame in enumerate(stack)
        if frame.function == "_bootstrap" and frame.file.endswith("multiprocessing/process.py")
    ]
    return stack[max(starts, default=0) :]


def _is_spawned(process: Candidate, candidates: Sequence[Candidate]) -> bool:
    """By `mp.spawn`. One that is still importing, or is exiting, has no frame with its number."""
    if spawn_index(process) is not None:
        return True
    parents = (own_frames(each.main.stack) for each in candidates if each.pid == process.parent)
    return _is_from_multiprocessing(process) and any(_has_frame(_JOINS, stack) for stack in parents)


def _is_from_multiprocessing(process: Candidate) -> bool:
    first = [frame.function for frame in own_frames(process.main.stack)[:1]]
    return first == ["_bootstrap"] or "--multiprocessing-fork" in process.command


def _is_a_launcher(process: Candidate) -> bool:
    stack = own_frames(process.main.stack)
    return _has_frame(_LAUNCHES, stack[last_user_index(stack) + 1 :])


def _was_given_a_number(process: Candidate, candidates: Sequence[Candidate]) -> bool:
    """Variables are inherited. So of a family that has the same, one is the rank: the eldest that has torch."""
    numbers = _numbers(process)
    if not any(numbers):
        return False
    alike = [each for each in candidates if _numbers(each) == numbers and each.pid != process.pid]
    elders = [each for each in alike if each.pid in process.ancestors]
    heirs = [each for each in alike if process.pid in each.ancestors]
    if not process.has_torch:  # it has not got that far, if it is a rank at all
        is_beside_one = any(each.parent == process.parent and is_in_a_group(each) for each in candidates)
        has_heirs = any(each.has_torch and process.pid in each.ancestors for each in candidates)
        return is_beside_one and not elders and not has_heirs
    is_inherited = any(each.has_torch and not _is_a_launcher(each) for each in elders)
    return not is_inherited and not any(map(is_in_a_group, heirs))


def _runs_beside(process: Candidate, rank: Candidate) -> bool:
    """Whether `multiprocessing` has started both for one function."""
    stacks = [own_frames(each.main.stack) for each in (process, rank)]
    ours, theirs = ([(frame.file, frame.function) for frame in user_frames(stack)[:1]] for stack in stacks)
    is_started = _is_from_multiprocessing(process) and _is_from_multiprocessing(rank)
    return process.parent == rank.parent and is_started and bool(ours) and ours == theirs


def _is_the_first_rank(process: Candidate, ranks: Sequence[Candidate]) -> bool:
    """Under Lightning, the process that the user started is rank 0, and starts the others."""
    numbers = {each.variables.get("LOCAL_RANK") for each in ranks if each.parent == process.pid}
    stack = process.main.stack
    only_waits = _has_frame(_WAITS_FOR_A_CHILD, stack[last_user_index(stack) + 1 :][:1])
    return bool(numbers) and numbers.isdisjoint({None, "0"}) and bool(stack) and not only_waits


def _numbers(process: Candidate) -> list[str]:
    return [process.variables.get(name, "") for name in RANK_VARIABLES]


def _has_frame(pattern: re.Pattern[str], stack: Stack) -> bool:
    return any(pattern.search(f"{frame.file}:{frame.function}") for frame in stack)

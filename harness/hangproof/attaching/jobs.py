"""Sort ranks into jobs, and find each one's number."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hangproof.attaching import ranks
from hangproof.attaching.candidates import Candidate
from hangproof.importers.flight_recorder.dump import MAX_RANKS

# These are the same on all the ranks of a job, also on other nodes.
_NAMES_OF_A_JOB = (
    "TORCHELASTIC_RUN_ID MASTER_PORT SLURM_JOB_ID OMPI_MCA_ess_base_jobid PMIX_NAMESPACE".split()
)


class Job(NamedTuple):
    """As much of one as is on this node."""

    ranks: Mapping[int, Candidate]
    world_size: int
    is_numbered_by_start: bool = False
    spawned: Sequence[int] = ()  # all that `mp.spawn` has started here, if its process was seen

    @property
    def names(self) -> dict[str, str]:
        """What tells it from other jobs, as digests: a run's id may be all that it takes to join the job."""
        found = {name: value for each in self.ranks.values() for name, value in _names(each).items()}
        return {name: hashlib.sha256(value.encode()).hexdigest()[:12] for name, value in found.items()}


class _Numbering(NamedTuple):
    numbers: Sequence[int | None]
    sizes: Sequence[int | None]
    spawned: Sequence[int] = ()


def among(candidates: Sequence[Candidate]) -> list[Job]:
    members = ranks.among(candidates)
    pids = {each.pid for each in members}
    alike: dict[object, list[Candidate]] = {}
    for each in members:
        names = _names(each)
        # A rank 0 that starts the others sets the variables only for them.
        first_child = next((child for child in members if child.parent == each.pid), None)
        names = _names(first_child) if first_child else names
        is_from_one_parent = not names or not _variable(first_child or each, *ranks.RANK_VARIABLES)
        head = each.pid if first_child else each.parent
        key = (tuple(names.items()), head if is_from_one_parent or ranks.spawn_index(each) is not None else 0)
        alike.setdefault(key, []).append(each)
    jobs = [_job(part, candidates) for group in _joined(list(alike.values())) for part in _split(group, pids)]
    return [job for job in jobs if job.world_size > 1 or any(map(ranks.is_in_a_group, job.ranks.values()))]


def _joined(groups: list[list[Candidate]]) -> list[list[Candidate]]:
    """Ranks that were given different ports by mistake are still one job, if one parent gave them their numbers."""
    joined: list[list[Candidate]] = []
    for group in groups:
        kin = (other for other in joined if other[0].parent == group[0].parent and _given(other + group, []))
        if other := next(kin, None):
            other += group
        else:
            joined.append(group)
    return joined


def _split(group: list[Candidate], pids: set[int]) -> list[list[Candidate]]:
    """Two jobs may have the same names, as in two containers. Then their numbers repeat."""
    if _given(group, []):
        return [group]
    by_launcher: dict[int, list[Candidate]] = {}
    for each in group:
        launcher = next((pid for pid in (*each.ancestors, each.pid) if pid in pids), each.pid)
        has_children = any(other.parent == launcher for other in group)
        by_launcher.setdefault(launcher if has_children else each.parent, []).append(each)
    return list(by_launcher.values())


def _job(members: list[Candidate], candidates: Sequence[Candidate]) -> Job:
    given = _given(members, candidates)
    numbers = [number or 0 for number in given.numbers] if given else list(range(len(members)))
    sizes = (
        [size for size in given.sizes if size and size <= MAX_RANKS]
        if given
        else [_spawned_beside(members[0], candidates)]
    )
    by_rank = dict(sorted(zip(numbers, members, strict=True), key=lambda pair: pair[0]))
    return Job(by_rank, max([*sizes, max(numbers) + 1]), not given, given.spawned if given else ())


def _given(members: Sequence[Candidate], candidates: Sequence[Candidate]) -> _Numbering | None:
    """The first numbering in which each has a number of its own."""
    for found in _numberings(members, candidates):
        numbers = {number for number in found.numbers if number is not None and number < MAX_RANKS}
        if len(numbers) == len(members):
            return found
    return None


def _numberings(members: Sequence[Candidate], candidates: Sequence[Candidate]) -> Iterator[_Numbering]:
    in_frames = _Numbering(
        [_local(each, "global_rank", "rank") for each in members],
        [_local(each, "world_size") or _number(each, "WORLD_SIZE") for each in members],
    )
    indices = [ranks.spawn_index(each) for each in members]
    if known := [index for index in indices if index is not None]:
        # `mp.spawn` counts from 0 on each node. Only the script knows how many ranks come before.
        started = _spawned_beside(members[0], candidates)
        if indices.count(None) == 1 and len(unused := set(range(started)) - set(known)) == 1:
            indices[indices.index(None)] = unused.pop()
        per_node = max(max(known) + 1, started)
        offsets = {
            a - b for a, b in zip(in_frames.numbers, indices, strict=True) if a is not None and b is not None
        }
        first = min(offsets) if len(offsets) == 1 else 0
        first = max(first, 0) or (_number(members[0], "NODE_RANK") or 0) * per_node
        numbers = [None if index is None else first + index for index in indices]
        yield _Numbering(numbers, [*in_frames.sizes, first + per_node], range(first, first + started))
    for name, size in ranks.RANK_VARIABLES.items():
        numbers = [_number(each, name) for each in members]
        if name == "LOCAL_RANK":
            numbers = _from_local_ranks(members, numbers)
        yield _Numbering(numbers, [_number(each, "WORLD_SIZE", size) for each in members])
    yield in_frames


def _spawned_beside(rank: Candidate, candidates: Sequence[Candidate]) -> int:
    """How many ranks its parent has started with `mp.spawn`; or 0."""
    parents = (each for each in candidates if each.pid == rank.parent)
    return min(max((_local(each, "nprocs") or 0 for each in parents), default=0), MAX_RANKS)


def _from_local_ranks(members: Sequence[Candidate], numbers: list[int | None]) -> list[int | None]:
    """As Lightning does, whose first rank on a node is the parent of the others."""
    parents = {each.parent for each in members}
    local = [0 if each.pid in parents else number for each, number in zip(members, numbers, strict=True)]
    per_node = max((number for number in local if number is not None), default=0) + 1
    node = max(_number(each, "NODE_RANK", "GROUP_RANK") or 0 for each in members)
    return [None if number is None else node * per_node + number for number in local]


def _names(process: Candidate) -> dict[str, str]:
    return {name: process.variables[name] for name in _NAMES_OF_A_JOB if name in process.variables}


def _variable(process: Candidate, *names: str) -> str:
    return next((value for name in names if (value := process.variables.get(name, "")).isdecimal()), "")


def _number(process: Candidate, *names: str) -> int | None:
    return int(value[:9]) if (value := _variable(process, *names)) else None


def _local(process: Candidate, *names: str) -> int | None:
    """The value of a variable with one of these names, in the outermost of its own frames that has one."""
    frames = process.main.variables[-len(ranks.own_frames(process.main.stack)) :]
    texts = (frame[name].text for name in names for frame in frames if name in frame)
    return next((int(text) for text in texts if text.isdecimal()), None)

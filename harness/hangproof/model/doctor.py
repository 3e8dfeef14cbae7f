"""What `hangproof doctor` finds out about a machine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple


class Software(NamedTuple):
    versions: Mapping[str, str | None]


class Hardware(NamedTuple):
    backends: tuple[str, ...]
    gpus: list[tuple[str, int, str]]  # each one's name, bytes of memory and identity
    visible_devices: str | None  # CUDA_VISIBLE_DEVICES
    built_with_cuda: bool
    cores: int


class SharedMemory(NamedTuple):
    total: int = 0
    free: int = 0
    problem: str = ""  # why there is none


class AllReduce(NamedTuple):
    """How one check went."""

    title: str
    failure: str | None  # the verdict's summary
    is_experiment: bool  # a healthy machine may fail it


class Remedy(NamedTuple):
    """A setting that was tried after a check failed."""

    setting: Mapping[str, str]
    helped: bool


class NcclNotRun(NamedTuple):
    reason: str | None


class StartMethod(NamedTuple):
    forks: bool


class RankFacts(NamedTuple):
    """What a rank saw for itself. `rank/checkup.py` writes the first two fields."""

    compiled: bool  # the recorder
    interface: str  # on which gloo listens
    recorder_problem: str = ""  # why no job will build the compiled one


Finding = Software | Hardware | SharedMemory | AllReduce | Remedy | NcclNotRun | StartMethod | RankFacts

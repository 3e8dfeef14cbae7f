"""One entry of a dump, checked and reduced to what the judge needs."""

from __future__ import annotations

import functools
import math
import operator
import re
from typing import Any, NamedTuple

from hangproof.model.frames import Frame, frame_at
from hangproof.model.history import CallSite
from hangproof.model.operations import UNKNOWN

_MOST_FRAMES = 200
_LONGEST_TEXT = 1000
_OPS = {
    name: op
    for op, names in {
        "all_reduce": "allreduce_coalesced",
        "barrier": "all_reduce_barrier",
        "all_gather": "_all_gather_base all_gather_single all_gather_into_tensor_coalesced ALLGATHER_coalesced "
        "allgather_coalesced",
        "reduce_scatter": "_reduce_scatter_base reduce_scatter_single reduce_scatter_tensor_coalesced "
        "REDUCE_SCATTER_coalesced",
        "all_to_all": "all_to_all_single all_to_all_v_single",
    }.items()
    for name in names.split()
}
# The side whose size the ranks must agree on. NCCL is not known to record the last two as gloo does.
_MEASURED = {"all_reduce": "input", "broadcast": "input", "reduce": "input", "reduce_scatter": "input"}
_MEASURED |= {"all_gather": "output", "send": "input", "recv": "output"}
_MEASURED_ON_GLOO = {**_MEASURED, "gather": "input", "scatter": "output"}
_DTYPES = {
    "Bool": ("bool", 1),
    "Byte": ("uint8", 1),
    "Char": ("int8", 1),
    "Short": ("int16", 2),
    "Int": ("int32", 4),
    "Long": ("int64", 8),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Float": ("float32", 4),
    "Double": ("float64", 8),
}
_NAME = re.compile(r"([\w.-]+):(\w+)(?: (\d{1,9})(?:->|<-)(\d{1,9}))?")
_TORCH_ANYWHERE = re.compile(r"/torch/((distributed|nn|autograd|utils|multiprocessing|_\w+)/|_\w+\.py$)")
STARTERS = ("python", "generated", "torch", "hangproof")
# These keep a record of their own. From torch 2.16 a hook records the others, such as nccl2 and gloo.
_SELF_RECORDING = ("nccl", "ncclx", "rccl", "rcclx", "xccl")
_PLACE = operator.itemgetter("filename", "line", "name")
_NUMBERS = operator.itemgetter("record_id", "collective_seq_id", "time_created_ns")


class Kind(NamedTuple):
    """What an entry has in common with those that repeat it."""

    group: str
    creation: int  # how many groups the rank had made before this one
    is_default: bool
    backend: str
    is_self_recorded: bool
    op: str
    peer: int  # the other end of a message, numbered within the group
    dtype: str
    itemsize: int
    elements: int
    timeout: float
    site: CallSite
    thread: int = 0  # 1 for any that `threading` has started
    is_in_backward: bool = False  # it was made on a thread of autograd's


class Entry(NamedTuple):
    kind: Kind
    record: int  # how many entries the rank had made before this one
    sequence: int  # of the group's latest collective, from 1
    message: int  # the same for its latest message, or batch of them
    is_open: bool  # not known to have ended
    has_started: bool  # which is known only if torch times its calls
    time: float


class EntryParser:
    """For all the dumps of a job, so that they share their call sites."""

    def __init__(self) -> None:
        self._sites: dict[object, CallSite] = {}
        self._kinds: dict[object, Kind] = {}

    def parse(self, entries: list[Any]) -> list[Entry]:
        """Raises ValueError, TypeError or the like for a field that is not what torch writes."""
        sizes: dict[int, int] = {}
        return [self._entry(entry, sizes) for entry in entries]

    def _entry(self, entry: dict[str, Any], sizes: dict[int, int]) -> Entry:
        record, sequence, time = map(as_number, _NUMBERS(entry))
        kind, state = self._kind(entry, sizes), entry.get("state")
        # NCCL's watchdog also retires a call that has timed out. gloo retires its calls, and completes none.
        is_open = state != "completed" and (kind.is_self_recorded or not entry.get("retired"))
        message = as_number(entry.get("p2p_seq_id", 0))
        return Entry(kind, record, sequence, message, is_open, state == "started", time / 1e9)

    def _kind(self, entry: dict[str, Any], sizes: dict[int, int]) -> Kind:
        name = as_text(entry["profiling_name"])
        backend, op, peer, side = _parts_of(name)
        dtypes = as_list(entry.get(f"{side}_dtypes") or [])
        dtype, itemsize = _DTYPES.get(as_text(dtypes[0]) if dtypes else "", ("", 0))
        elements = _elements(as_list(entry[f"{side}_sizes"]), sizes) if itemsize else UNKNOWN
        group, description = entry["process_group"]
        creation, timeout = as_number(entry["pg_id"]), as_number(entry.get("timeout_ms", 0))
        places = tuple(map(_PLACE, as_list(entry.get("frames") or [])[:_MOST_FRAMES]))
        is_in_backward = as_text(entry.get("thread_name") or "").startswith("pt_autograd")
        key = (name, group, description, creation, dtype, elements, timeout, places, is_in_backward)
        if kind := self._kinds.get(key):
            return kind
        kind = self._kinds[key] = Kind(
            as_text(group),
            creation,
            description == "default_pg",
            "nccl" if backend.startswith("nccl") else backend,  # as the job named it: nccl2, nccl-lazy
            backend in _SELF_RECORDING,
            op,
            peer,
            dtype,
            itemsize,
            elements,
            timeout / 1e3,
            self._site(places, f"{op} of {elements} {dtype}"),
            int(any(function == "_bootstrap_inner" for _, _, function in places[-2:])),
            is_in_backward,
        )
        return kind

    def _site(self, places: tuple[Any, ...], signature: str) -> CallSite:
        """Without frames, the arguments are all that tells one call site from another."""
        if site := self._sites.get(places or signature):
            return site
        stack = [_frame(*frame) for frame in reversed(places)]
        start = next((i for i, frame in enumerate(stack) if frame.library not in STARTERS), 0)
        kept = tuple(frame for frame in stack[start:] if frame.library != "hangproof")
        site = self._sites[places or signature] = CallSite(kept or (Frame("", 0, signature, "torch"),))
        return site


@functools.lru_cache(maxsize=4096)
def _parts_of(profiling_name: str) -> tuple[str, str, int, str | None]:
    """The backend, the operation, a message's peer, and the side whose size counts."""
    name = _NAME.match(profiling_name)
    if name is None:
        raise ValueError
    backend, op = name[1], _OPS.get(name[2], name[2])
    side = (_MEASURED_ON_GLOO if backend == "gloo" else _MEASURED).get(op)
    return backend, op, int(name[4] or UNKNOWN), side


def _frame(file: object, line: object, function: object) -> Frame:
    frame = frame_at(
        as_text(file).replace("\0", ""),
        line if type(line) is int and 0 < line < 1 << 31 else 0,
        as_text(function),
    )
    # torch built from source, on a machine that is not this one
    return (
        frame._replace(library="torch") if not frame.library and _TORCH_ANYWHERE.search(frame.file) else frame
    )


def _elements(shapes: list[Any], known: dict[int, int]) -> int:
    """A pickle can name one long list a million times, so each is measured once."""
    if id(shapes) not in known:
        for shape in (shape for shape in shapes if id(shape) not in known):
            known[id(shape)] = as_number(math.prod(map(as_number, as_list(shape)[:64])))
        known[id(shapes)] = sum(known[id(shape)] for shape in shapes)
    return known[id(shapes)]


def as_text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value[:_LONGEST_TEXT]


def as_number(value: object) -> int:
    if type(value) is not int or not 0 <= value < 1 << 64:
        raise ValueError
    return value


def as_list(value: object) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError
    return value

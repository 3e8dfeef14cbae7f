"""One rank's dump, checked and reduced to what the judge needs."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from hangproof.importers.flight_recorder.plain_data import Unreadable, load
from hangproof.model.frames import Frame, frame_at
from hangproof.model.history import CallSite
from hangproof.model.operations import UNKNOWN

MAX_RANKS = 4096
FORMAT = (2, 10)  # torch raises the first number when it changes a field, and the second when it adds one
_MOST_FRAMES = 200
_LONGEST_TEXT = 1000
_OPS = {
    name: op
    for op, names in {
        "all_reduce": "allreduce_coalesced",
        "barrier": "all_reduce_barrier",
        "all_gather": "_all_gather_base all_gather_single all_gather_into_tensor_coalesced ALLGATHER_coalesced",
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
_NAME = re.compile(r"(\w+):(\w+)(?: (\d{1,9})(?:->|<-)(\d{1,9}))?")
_TORCH_ANYWHERE = re.compile(r"/torch/((distributed|nn|autograd|utils|multiprocessing|_\w+)/|_\w+\.py$)")
_STARTERS = ("python", "generated", "torch", "hangproof")


class Entry(NamedTuple):
    group: str
    creation: int  # how many groups the rank had made before this one
    is_default: bool
    backend: str
    op: str
    sequence: int  # of the group's latest collective, from 1
    peer: int  # the other end of a message, numbered within the group
    dtype: str
    itemsize: int
    elements: int
    is_open: bool  # not known to have ended, well or badly
    time: float
    timeout: float
    site: CallSite


@dataclass
class Dump:
    entries: list[Entry]
    lost: int  # earlier calls that the ring buffer had overwritten
    unread: int  # earlier calls that were passed over, to bound the memory
    members: dict[str, tuple[int, ...]]  # by group; gloo names none
    newer_version: str  # of the format, if it may have fields that are not known here
    has_frames: bool


class Parser:
    """For all the dumps of a job, so that they share their call sites."""

    def __init__(self) -> None:
        self._sites: dict[object, CallSite] = {}
        self._members: dict[str, tuple[int, ...]] = {}

    def parse(self, data: bytes, most_entries: int) -> Dump:
        content = load(data)
        if not isinstance(content, dict) or not {"entries", "pg_config"} & content.keys():
            raise Unreadable("is no Flight Recorder dump")
        try:
            return self._parse(content, most_entries)
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
            raise Unreadable("is damaged: a field is missing, or is not what torch writes") from None

    def _parse(self, content: dict[str, Any], most_entries: int) -> Dump:
        version = _text(content["version"])[:20]
        major, minor = map(int, version.split(".")[:2])
        if major != FORMAT[0]:
            age = "a newer" if major > FORMAT[0] else "an older"
            raise Unreadable(f"has {age} format, {version}; this hangproof reads {FORMAT[0]}.x")
        everything = _list(content.get("entries", []))  # JSON leaves an empty list out
        kept, sizes = everything[-most_entries:], dict[int, int]()
        configs = content.get("pg_config") or {}
        return Dump(
            [self._entry(entry, sizes) for entry in kept],
            _number(everything[0]["record_id"]) if everything else 0,
            len(everything) - len(kept),
            {name: self._ranks(config["ranks"]) for name, config in configs.items()},
            version if minor > FORMAT[1] else "",
            any(entry.get("frames") for entry in kept),
        )

    def _entry(self, entry: dict[str, Any], sizes: dict[int, int]) -> Entry:
        name = _NAME.match(_text(entry["profiling_name"]))
        if name is None:
            raise ValueError
        backend, op = name[1], _OPS.get(name[2], name[2])
        side = (_MEASURED_ON_GLOO if backend == "gloo" else _MEASURED).get(op)
        dtypes = _list(entry.get(f"{side}_dtypes") or [])
        dtype, itemsize = _DTYPES.get(_text(dtypes[0]) if dtypes else "", ("", 0))
        elements = _elements(_list(entry[f"{side}_sizes"]), sizes) if itemsize else UNKNOWN
        group, description = map(_text, entry["process_group"])
        return Entry(
            group,
            _number(entry["pg_id"]),
            description == "default_pg",
            backend,
            op,
            _number(entry["collective_seq_id"]),
            int(name[4] or UNKNOWN),
            dtype,
            itemsize,
            elements,
            not entry.get("retired") and entry.get("state") != "completed",
            _number(entry["time_created_ns"]) / 1e9,
            _number(entry.get("timeout_ms", 0)) / 1e3,
            self._site(_list(entry.get("frames") or []), f"{op} of {elements} {dtype}"),
        )

    def _site(self, frames: list[Any], signature: str) -> CallSite:
        """Without frames, the arguments are all that tells one call site from another."""
        key = tuple([(f["filename"], f["line"], f["name"]) for f in frames[:_MOST_FRAMES]])
        if site := self._sites.get(key or signature):
            return site
        stack = [_frame(*frame) for frame in reversed(key)]
        start = next((i for i, frame in enumerate(stack) if frame.library not in _STARTERS), 0)
        kept = tuple(frame for frame in stack[start:] if frame.library != "hangproof")
        site = self._sites[key or signature] = CallSite(kept or (Frame("", 0, signature, "torch"),))
        return site

    def _ranks(self, listed: object) -> tuple[int, ...]:
        if not isinstance(listed, str):
            raise TypeError
        if listed not in self._members:
            ranks = tuple(map(int, re.findall(r"\d+", listed)))
            if len(ranks) > MAX_RANKS or max(ranks, default=0) >= MAX_RANKS:
                raise Unreadable(f"is of a job with more than {MAX_RANKS:,} ranks")
            self._members[listed] = tuple(dict.fromkeys(ranks))
        return self._members[listed]


def _frame(file: object, line: object, function: object) -> Frame:
    frame = frame_at(
        _text(file).replace("\0", ""),
        line if type(line) is int and 0 < line < 1 << 31 else 0,
        _text(function),
    )
    # torch built from source, on a machine that is not this one
    return (
        frame._replace(library="torch") if not frame.library and _TORCH_ANYWHERE.search(frame.file) else frame
    )


def _elements(shapes: list[Any], known: dict[int, int]) -> int:
    """A pickle can name one long list a million times, so each is measured once."""
    if id(shapes) not in known:
        for shape in (shape for shape in shapes if id(shape) not in known):
            known[id(shape)] = _number(math.prod(map(_number, _list(shape)[:64])))
        known[id(shapes)] = sum(known[id(shape)] for shape in shapes)
    return known[id(shapes)]


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value[:_LONGEST_TEXT]


def _number(value: object) -> int:
    if type(value) is not int or not 0 <= value < 1 << 64:
        raise ValueError
    return value


def _list(value: object) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError
    return value

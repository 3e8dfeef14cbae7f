"""Decode a ledger's definitions. Ranks mostly define the same things, and then share one copy."""

from __future__ import annotations

import functools
import json
import re
from dataclasses import replace
from typing import Any

from hangproof.ledger.records import decode_stack
from hangproof.model.frames import Stack
from hangproof.model.history import CallSite
from hangproof.model.operations import Group, Operation, Raised

_ID = re.compile(rb'\{"id": (-?\d{1,18}), ')
_LONGEST_SHARED = 1 << 16


def decode(line: bytes) -> tuple[int, str, Any]:
    """Its id, its kind and its value. The value must not be changed."""
    if (match := _ID.match(line)) and len(line) <= _LONGEST_SHARED:
        return (int(match[1]), *_shared(line[match.end() :]))
    entry = json.loads(line)
    return (entry["id"], *_value(entry))


def after_joining(site: CallSite, joined: Stack) -> CallSite:
    """The site with its `launch_depth`. `joined` is the stack with which its rank joined the job."""
    pairs = zip(site.stack, joined, strict=False)
    depth = next((depth for depth, (own, then) in enumerate(pairs) if own != then), 0)
    return _at_depth(site, depth) if depth else site


@functools.lru_cache(maxsize=1024)
def _at_depth(site: CallSite, depth: int) -> CallSite:
    return replace(site, launch_depth=depth)


@functools.lru_cache(maxsize=1024)
def _shared(rest: bytes) -> tuple[str, Any]:
    return _value(json.loads(b"{" + rest))


def _value(entry: dict[str, Any]) -> tuple[str, Any]:
    kind = entry["kind"]
    if kind == "site":
        return kind, CallSite(
            decode_stack(entry["stack"]), _text(entry["label"]), decode_stack(entry["origin"])
        )
    if kind == "exception":
        stack, origin = decode_stack(entry["stack"]), decode_stack(entry["origin"])
        earlier = tuple(
            Raised(_text(name), _text(message), decode_stack(frames))
            for name, message, frames in entry.get("earlier", ())
        )
        return kind, Raised(_text(entry["type"]), _text(entry["message"]), stack, origin, earlier=earlier)
    if kind == "operation":
        name, members, incarnation, backend, *is_on_device = entry["group"]
        group = Group(str(name), tuple(map(int, members)), int(incarnation), str(backend), any(is_on_device))
        return kind, Operation(
            _text(entry["op"]),
            _one_copy(group),
            _text(entry["dtype"]),
            int(entry["itemsize"]),
            _text(entry["reduce_op"]),
            int(entry["peer"]),
            float(entry.get("timeout", 0)),
            bool(entry.get("is_batched")),
        )
    return kind, entry


@functools.lru_cache(maxsize=1024)
def _one_copy(group: Group) -> Group:
    """So that comparing two groups of a thousand members is a test of identity."""
    return group


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(value)
    return value

"""The values of the names in a condition, as far as they are harmless to store. None of the job's code is run.

Those are numbers, booleans, None, lengths, shapes and a dictionary's keys; never what a string or a tensor holds.
"""

from __future__ import annotations

import collections
import sys
from types import FrameType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from hangproof.rank.record.variables import release
from hangproof.source.probes import Reference

_MISSING: Any = object()
_SIZED = (str, bytes, list, tuple, set, frozenset, range, collections.deque)
_MOST_KEYS = 16
_LONGEST_KEY = 60
_LARGEST = 1 << 64
_MOST_TYPES = 4096
_classes: dict[
    int, tuple[type, dict[str, Any]]
] = {}  # by id, as hashing a class may run its metaclass's code
_bases = type.__dict__["__mro__"].__get__
_namespace = type.__dict__["__dict__"].__get__


def read(frame: FrameType, references: tuple[Reference, ...]) -> dict[str, Any]:
    """Of `batch.shape[0]` or `cache.exists`, it has the longest part that can be read."""
    found, variables = {}, frame.f_locals
    try:
        for reference in references:
            name = reference[0]
            value = variables[name] if name in variables else frame.f_globals.get(name, _MISSING)
            for step in reference[1:]:
                if (inner := _follow(value, step)) is _MISSING:
                    break
                name, value = name + (step if step[0] == "." else f"[{step[1:]!r}]"), inner
            if (summary := _summary(value)) is not _MISSING:
                found[name] = summary
    finally:
        release(frame, variables)
    return found


def _follow(owner: Any, step: str) -> Any:
    kind, name = type(owner), step[1:]
    if step[0] == "[":
        return dict.get(owner, name, _MISSING) if issubclass(kind, dict) else _MISSING
    of_class = _class_attribute(kind, name)
    if type(of_class) is MemberDescriptorType:  # a slot
        try:
            return of_class.__get__(owner)
        except AttributeError:
            return _MISSING
    holder = _class_attribute(kind, "__dict__")
    if type(holder) in (GetSetDescriptorType, MemberDescriptorType) and type(of_class) is not property:
        own = holder.__get__(owner)
        if name in own:
            return own[name]
    return of_class if of_class is None or type(of_class) in (bool, int, float) else _MISSING


def _class_attribute(kind: type, name: str) -> Any:
    if id(kind) not in _classes:
        if len(_classes) >= _MOST_TYPES:
            _classes.clear()
        _classes[id(kind)] = (kind, {})
    known = _classes[id(kind)][1]
    if name not in known:
        known[name] = next((own for own in map(_namespace, _bases(kind)) if name in own), {})
    return known[name].get(name, _MISSING)


def _summary(value: Any) -> Any:
    kind = type(value)
    if value is None or kind is bool or kind is float:
        return value
    if kind is int:
        return value if -_LARGEST < value < _LARGEST else _MISSING
    if issubclass(kind, dict):
        keys = list(dict.keys(value)) if dict.__len__(value) <= _MOST_KEYS else [None]
        if all(type(key) is int or (type(key) is str and len(key) <= _LONGEST_KEY) for key in keys):
            return {"keys": keys}
        return {"length": dict.__len__(value)}
    if issubclass(kind, _SIZED):
        return {"length": next(base for base in _SIZED if issubclass(kind, base)).__len__(value)}
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and issubclass(kind, torch.Tensor):
        with torch._C.DisableTorchFunction():
            is_plain = kind is torch.Tensor or kind is torch.nn.Parameter
            return {"shape": list(value.shape)} if is_plain and not value.is_nested else _MISSING
    if numpy and kind is numpy.ndarray:
        return {"shape": list(value.shape)}
    if numpy and issubclass(kind, (numpy.integer, numpy.floating, numpy.bool_)):
        number = numpy.generic.item(value)
        return number if type(number) in (bool, int, float) else _MISSING
    return _MISSING

"""Load a pickle or JSON that nobody vouches for.

Even with imports forbidden, ten bytes can make `pickle` allocate gigabytes, and a nested key can crash it. So `load`
does without it, and knows only the opcodes for lists, dicts, strings and numbers: it has no way to run code.
"""

from __future__ import annotations

import io
import json
import pickle
import re
import struct
from typing import Any, NoReturn

MAX_VALUES = 4_000_000
_JSON = re.compile(rb"[\xef\xbb\xbf \t\r\n]*\{")
_CONSTANTS = {pickle.NONE[0]: None, pickle.NEWTRUE[0]: True, pickle.NEWFALSE[0]: False}
_NUMBERS = {
    opcode[0]: struct.Struct(layout)
    for opcode, layout in {
        pickle.BININT1: "<B",
        pickle.BININT2: "<H",
        pickle.BININT: "<i",
        pickle.BINFLOAT: ">d",
    }.items()
}
_SIZED = {pickle.SHORT_BINUNICODE[0]: 1, pickle.BINUNICODE[0]: 4, pickle.LONG1[0]: 1}  # bytes of the length
_TUPLES = {pickle.EMPTY_TUPLE[0]: 0, pickle.TUPLE1[0]: 1, pickle.TUPLE2[0]: 2, pickle.TUPLE3[0]: 3}
_HEADERS = {pickle.PROTO[0]: 1, pickle.FRAME[0]: 8}
_OBJECTS = pickle.GLOBAL + pickle.STACK_GLOBAL + pickle.INST + pickle.EXT1 + pickle.EXT2 + pickle.EXT4
_GET, _LONG_GET, _PUT, _LONG_PUT = pickle.BINGET + pickle.LONG_BINGET + pickle.BINPUT + pickle.LONG_BINPUT


class Unreadable(Exception):
    """The message completes a sentence that starts with the file's name."""


class _WithoutImports(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise Unreadable("holds more than plain data")


def is_json(data: bytes) -> bool:
    return _JSON.match(data) is not None


def load_when_confined(data: bytes) -> Any:
    """Ten times as fast as `load`, for a process that may crash, and whose memory and time are limited."""
    try:
        if is_json(data):
            return json.loads(data)
        # Without a file that has `peek`, pickle calls `read` for each opcode.
        return _WithoutImports(io.BufferedReader(io.BytesIO(data), 1 << 17)).load()
    except Exception:  # pickle raises whatever the data leads it to
        raise Unreadable("is damaged or cut short") from None


def load(data: bytes) -> Any:
    try:
        if not is_json(data):
            return _unpickle(data)
        if data.count(b",") + data.count(b"[") > MAX_VALUES:
            raise Unreadable(f"holds more than {MAX_VALUES:,} values")
        return json.loads(data)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, struct.error):
        raise Unreadable("is damaged or cut short") from None


def _unpickle(data: bytes) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    at = 0
    for _ in range(MAX_VALUES):
        opcode, at = data[at], at + 1
        if opcode == _GET:
            stack.append(memo[data[at]])
            at += 1
        elif opcode == _LONG_GET:
            stack.append(memo[int.from_bytes(data[at : at + 4], "little")])
            at += 4
        elif opcode in _NUMBERS:
            stack += _NUMBERS[opcode].unpack_from(data, at)
            at += _NUMBERS[opcode].size
        elif opcode == pickle.MARK[0]:
            marks.append(len(stack))
        elif opcode == pickle.EMPTY_LIST[0]:
            stack.append([])
        elif opcode == pickle.EMPTY_DICT[0]:
            stack.append({})
        elif opcode in _CONSTANTS:
            stack.append(_CONSTANTS[opcode])
        elif opcode in _SIZED:
            start = at + _SIZED[opcode]
            at = start + int.from_bytes(data[at:start], "little")
            is_text, raw = opcode != pickle.LONG1[0], data[start:at]
            stack.append(
                raw.decode(errors="replace") if is_text else int.from_bytes(raw, "little", signed=True)
            )
        elif opcode in (_PUT, _LONG_PUT):
            start, at = at, at + (1 if opcode == _PUT else 4)
            memo[int.from_bytes(data[start:at], "little")] = stack[-1]
        elif opcode == pickle.MEMOIZE[0]:
            memo[len(memo)] = stack[-1]
        elif opcode in _HEADERS:
            at += _HEADERS[opcode]
        elif opcode == pickle.STOP[0]:
            return stack.pop()
        else:
            _gather(opcode, stack, marks)
    raise Unreadable(f"holds more than {MAX_VALUES:,} values")


def _gather(opcode: int, stack: list[Any], marks: list[int]) -> None:
    """Move the values at the top of the stack into a container. Tuples become lists, as they do in JSON."""
    if opcode in pickle.APPENDS + pickle.SETITEMS + pickle.TUPLE:
        start = marks.pop()
    elif opcode in _OBJECTS:
        raise Unreadable("was refused: it holds more than plain data, and loading it could run code")
    else:
        start = len(stack) - {pickle.APPEND[0]: 1, pickle.SETITEM[0]: 2, **_TUPLES}[opcode]
    values, stack[start:] = stack[start:], []
    if opcode in pickle.APPENDS + pickle.APPEND:
        stack[-1].extend(values)
    elif opcode in pickle.SETITEMS + pickle.SETITEM:
        if not all(type(key) is str for key in values[::2]):  # other keys can be made to collide
            raise ValueError
        stack[-1].update(zip(values[::2], values[1::2], strict=True))
    else:
        stack.append(values)

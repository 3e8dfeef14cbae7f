"""Label a collective with the key of the loop that it is in, as in `for name in metrics: all_reduce(...)`.

One line that reduces equal tensors looks the same in any order, but for that key.
"""

from __future__ import annotations

import inspect
import linecache
from types import CodeType, FrameType

from hangproof.model.frames import frame_at
from hangproof.rank.record.variables import may_read, release
from hangproof.source.keyed_loops import Key, key_of_loop

_USER_FRAMES = 3  # the loop may call the collective through helpers
_MAX_KEYS = 512  # more than that are not the names of metrics
MAX_SITES = 2048  # over all loops, as each key costs a definition
_MAX_LENGTH = 100


class LoopKey:
    def __init__(self, code: CodeType, key: Key) -> None:
        self._code, self._key = code, key
        self._seen: set[str] = set()

    def read(self, frame: FrameType | None) -> str:
        while frame is not None and frame.f_code is not self._code:
            frame = frame.f_back
        if frame is None or len(self._seen) >= _MAX_KEYS:
            return ""
        variables = frame.f_locals
        value = variables.get(self._key.variable)
        if self._key.within:
            name, *attributes = self._key.within
            value = _key_of(value, variables.get(name, frame.f_globals.get(name)), attributes)
        release(frame, variables)
        label = str(value)[:_MAX_LENGTH] if type(value) in (str, int) else ""
        self._seen.add(label)
        return label


def _key_of(value: object, owner: object, attributes: list[str]) -> object:
    for attribute in attributes:
        owner = inspect.getattr_static(owner, attribute, None)  # which runs none of the user's code
    items = dict.items(owner) if isinstance(owner, dict) else ()
    return next((key for key, item in items if item is value), None)


def find(frame: FrameType | None) -> LoopKey | None:
    """The key of the nearest loop over names, in the user's innermost frames."""
    users = 0
    while frame is not None and users < _USER_FRAMES:
        code = frame.f_code
        if not frame_at(code.co_filename, 0, "").library:
            users += 1
            key = key_of_loop("".join(linecache.getlines(code.co_filename)), frame.f_lineno or 0)
            if key and may_read(code):
                return LoopKey(code, key)
        frame = frame.f_back
    return None

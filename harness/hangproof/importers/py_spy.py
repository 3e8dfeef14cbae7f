"""Read what `py-spy dump --json` wrote."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from hangproof.model.frames import Frame, Stack, frame_at


class Variable(NamedTuple):
    address: int
    text: str  # as `repr` would give it, cut short. It may be a secret


class Thread(NamedTuple):
    id: int  # the kernel's, or 0 if py-spy cannot tell
    stack: Stack
    holds_gil: bool = False
    variables: tuple[Mapping[str, Variable], ...] = ()  # of each frame, with `--locals`


def parse_threads(dump: bytes, cwd: str = "") -> list[Thread]:
    """The main thread first. `cwd` is the process's, for files that it names by a relative path.

    Raises ValueError if this is no dump.
    """
    listed = json.loads(dump)[::-1]  # Python lists the newest first
    listed.sort(key=lambda thread: thread["os_thread_id"] != thread["pid"])
    return [_thread(thread, cwd) for thread in listed]


def absolute(file: str, cwd: str) -> str:
    return file if file.startswith(("/", "<")) or not cwd else os.path.normpath(os.path.join(cwd, file))


def _thread(thread: dict[str, Any], cwd: str) -> Thread:
    frames = thread["frames"][::-1]
    variables = (
        {each["name"]: Variable(each["addr"], each["repr"] or "") for each in frame["locals"] or ()}
        for frame in frames
    )
    stack = tuple(_frame(frame, cwd) for frame in frames)
    return Thread(thread["os_thread_id"] or 0, stack, thread["owns_gil"], tuple(variables))


def _frame(frame: dict[str, Any], cwd: str) -> Frame:
    return frame_at(absolute(frame["filename"], cwd), frame["line"], frame["name"].rpartition(".")[2])

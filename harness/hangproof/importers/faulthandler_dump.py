"""Read what `faulthandler` wrote."""

from __future__ import annotations

import re

from hangproof.model.frames import Frame, Stack, frame_at, without_own_frames

_THREAD = re.compile(r"(Current thread|Thread|Stack)\b.*\(most recent call first\):")
_FRAME = re.compile(r'  File "(.*)", line (\d+|\?\?\?) in (.*)')
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))")


def parse_dump(text: str) -> list[Stack]:
    """The stack of each thread, the main thread's first."""
    threads: list[list[Frame]] = []
    for line in text.splitlines():
        if _THREAD.match(line):
            threads.append([])
        elif threads and (frame := _FRAME.fullmatch(line)):
            number = int(frame[2]) if frame[2].isdigit() else 0
            threads[-1].append(frame_at(_unescape(frame[1]), number, _unescape(frame[3])))
    return [without_own_frames(frames[::-1]) for frames in reversed(threads)]


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1] or match[2] or match[3], 16)), text)

"""Pick out the parts of a log that are worth reading line by line, in bounded time and memory.

Python parses some 30,000 lines a second, and searches for a string a hundred times as fast. So only the text
around a marker is parsed. Each marker has a budget, so that a flood of one kind of message hides no other kind.
The end of the log, where the failure usually is, is searched whatever is left of the budgets.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

# Each costs most of a second for each GB, so there are few. Other messages are near one, or near either end.
_MARKERS = (
    "NCCL.cpp",
    "most recent call",
    'File "',
    "what():",
    "multiprocessing",
    "run: error",
    "MainThread",
)
_BEFORE, _AFTER = 2000, 8000  # characters around a marker
_START, _LAST = 1 << 20, 1 << 18  # characters at either end, which are parsed whole
_END = 4 << 20
_EACH_BUDGET, _TOTAL_BUDGET = 6 << 20, 14 << 20
_LINE_COST = 100  # in characters: short lines take longer than their length says
_LEAST_SHARE = 1 / 256


class Part(NamedTuple):
    line: int  # the number of its first
    text: str


class Scan:
    """One pass over one file. `share` is its part of the budgets, which all the files have together."""

    def __init__(self, share: float = 1.0) -> None:
        share = max(share, _LEAST_SHARE)
        self.lines = 0
        self.skimmed_at = 0  # the first line near which a sign of failure was passed over
        self._budgets = dict.fromkeys(_MARKERS, _EACH_BUDGET * share)
        self._total, self._end, self._last = _TOTAL_BUDGET * share, _END * share, int(_LAST * share)
        self._owed = int(_START * share)  # how much of the next chunk is parsed in any case

    def parts(self, chunks: Iterable[str]) -> Iterator[Part]:
        held: deque[str] = deque()
        size = 0
        for chunk in _in_whole_lines(chunks):
            held.append(chunk)
            size += len(chunk)
            while size - len(held[0]) >= self._end:
                size -= len(held[0])
                yield from self._parts_of(held.popleft(), size, is_limited=True)
        is_ended = not held or held[-1].endswith("\n")
        while held:
            size -= len(held[0])
            yield from self._parts_of(held.popleft(), size, is_limited=False)
        self.lines += not is_ended

    def _parts_of(self, chunk: str, following: int, is_limited: bool) -> Iterator[Part]:
        """`following` is how much text is known to come after this chunk."""
        spans = [(0, self._owed)] if self._owed > 0 else []
        if following < self._last:
            spans.append((max(len(chunk) + following - self._last, 0), len(chunk)))
        for marker in self._budgets:
            if not is_limited or min(self._budgets[marker], self._total) > 0:
                spans += self._spans_around(marker, chunk)
            elif not self.skimmed_at and marker in chunk:
                self.skimmed_at = self.lines + 1
        self._owed = max((end for _, end in spans), default=0) - len(chunk)
        counted = 0
        for start, end in _merged(chunk, spans):
            self.lines += chunk.count("\n", counted, start)
            self._total -= _cost(chunk, start, end)
            counted = start
            yield Part(self.lines + 1, chunk[start:end])
        self.lines += chunk.count("\n", counted)

    def _spans_around(self, marker: str, chunk: str) -> Iterator[tuple[int, int]]:
        found = chunk.find(marker)
        while found >= 0:
            self._budgets[marker] -= _cost(chunk, found, found + _AFTER // 2)
            yield max(found - _BEFORE, 0), found + _AFTER
            found = chunk.find(marker, found + _AFTER // 2)


def _in_whole_lines(chunks: Iterable[str]) -> Iterator[str]:
    """The same text, cut at the ends of lines wherever a line is shorter than a chunk."""
    rest = ""
    for chunk in chunks:
        end = chunk.rfind("\n") + 1 or chunk.rfind("\r") + 1 or max(len(chunk) - _AFTER, 0)
        if end:
            yield rest + chunk[:end]
        rest = chunk[end:] if end else rest + chunk
    if rest:
        yield rest


def _merged(chunk: str, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The spans, widened to whole lines of an ordinary length, and joined where they then meet."""
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        start = chunk.rfind("\n", max(start - _BEFORE, 0), start) + 1 or (start if start > _BEFORE else 0)
        end = chunk.find("\n", end, end + _AFTER) + 1 or end
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        else:
            merged.append((start, end))
    return merged


def _cost(chunk: str, start: int, end: int) -> int:
    lines = chunk.count("\n", start, end) + chunk.count("\r", start, end)
    return min(end, len(chunk)) - start + _LINE_COST * lines

"""Undo what lies between a process and its log: colours, progress bars, spliced lines and launchers' prefixes."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from hangproof.model.logs import Quote

_LONGEST_QUOTE = 320
_ESCAPES = re.compile(
    r"(?:\x1b|\^\[|#033)\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\x1b]{0,200}\x07|\[(?:\d;)?\d\d?m|[\0\ufeff]"
)
_PREFIX = re.compile(
    r"""
      \[?\d{4}-\d\d-\d\d[T\ ]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?\]?:?(?:\ std(?:out|err)\ [FP])?(?:\s|$)
    | \ {0,4}(?P<srun>\d{1,5}):(?:\ |$)
    | \[\d+,(?P<mpi>\d{1,5})\](?:\ ?<std(?:out|err)>)?:
    | \([\w.:]*\ ?(?P<ray>pid=\d+)(?:,\ ip=[\w.:]+)?\)\ ?
    | \[(?P<pod>pod/[\w./-]+)\]\ ?
    | (?P<container>[a-z][\w.-]*[-_]\d+)\ +\|(?:\ |$)
    | \[(?!rank\d)[a-z_]+(?P<tee>\d{1,3})\]:
    | (?!rank_?\d|step|epoch|iter)(?P<host>(?=[a-z.-]*\d)[a-z0-9][a-z0-9.-]{2,60}):(?:\ |$)
    """,
    re.VERBOSE,
)
# torch writes a message and its tag in one piece, but into the middle of whatever line is unfinished.
_MESSAGE_START = re.compile(r"(?=\[rank\d{1,6}\]:)|(?<!\]:)(?=\[[EWF][\d :.]{0,30} \w+\.cpp:\d+\])")
_RANK_TAG = re.compile(r"\[rank(\d{1,6})\]:( ?)")
_FIRST_ROW = re.compile(r"\[rank\d|\.cpp:|Traceback|File |^\s*$")
_GIST = re.compile(r"Timeout\(ms\)=|last completed (NCCL )?work: -?\d+(\.|\s*$)")
_MOST_ROWS = 6
_JSON_KEYS = ("log", "message", "textPayload")  # of docker, and of log collectors


class Speaker(NamedTuple):
    """Who wrote a line, as far as the file's name and the line's prefixes say."""

    file: str
    label: str = ""  # a pod, a container, a host, or a Ray actor's "pid=N"
    task: int | None = None  # of srun or mpirun: a rank, or a node that has a launcher of its own
    local_rank: int | None = None
    rank: int | None = None

    @property
    def node(self) -> Speaker:
        return Speaker(self.file, self.label, self.task)

    @property
    def is_ray_actor(self) -> bool:
        return self.label.startswith("pid=")


class Line(NamedTuple):
    speaker: Speaker
    number: int
    text: str  # without its prefixes
    tag: str = ""  # the `[rank1]: ` that it had

    @property
    def quote(self) -> Quote:
        text = f"{self.tag}{self.text}".strip()
        return Quote(
            self.speaker.file, self.number, text[:_LONGEST_QUOTE] + "..." * (len(text) > _LONGEST_QUOTE)
        )


def numbered(text: str, first: int) -> Iterator[tuple[int, str]]:
    """The lines with their numbers. A message of the watchdog's that a terminal has wrapped is one line again."""
    rows, index = text.split("\n"), 0
    while index < len(rows):
        count = _rows_of_message(rows, index) if "NCCL.cpp" in rows[index] else 1
        yield first + index, rows[index] if count == 1 else _rejoined(rows[index : index + count])
        index += count


def _rows_of_message(rows: list[str], index: int) -> int:
    for end in range(index + 1, min(index + _MOST_ROWS, len(rows)) + 1):
        if _GIST.search(_rejoined(rows[index:end])):
            return end - index
        if end < len(rows) and _FIRST_ROW.search(rows[end]):
            break
    return 1


def _rejoined(rows: list[str]) -> str:
    return "".join(row.removesuffix("\r") for row in rows)


def split(raw: str, number: int, speaker: Speaker) -> Iterator[Line]:
    """What each process wrote on one line of the file."""
    if raw.startswith('{"'):
        raw = _unwrapped(raw)
    for piece in _ESCAPES.sub("", raw).replace("\n", "\r").split("\r"):
        speaker, piece = _without_prefixes(speaker, piece)
        for text in _MESSAGE_START.split(piece) if "]" in piece else [piece]:
            if tag := _RANK_TAG.match(text):
                line = Line(speaker._replace(rank=int(tag[1])), number, text[tag.end() :].rstrip(), tag[0])
            else:
                line = Line(speaker, number, text.rstrip())
            if line.text:
                yield line


def _without_prefixes(speaker: Speaker, text: str) -> tuple[Speaker, str]:
    start = 0
    while start < 300 and (prefix := _PREFIX.match(text, start)):
        start, kind = prefix.end(), prefix.lastgroup
        if kind in ("srun", "mpi"):
            speaker = speaker._replace(task=int(prefix[kind]))
        elif kind == "tee":
            speaker = speaker._replace(local_rank=int(prefix[kind]))
        elif kind:
            speaker = speaker._replace(label=prefix[kind])
    return speaker, text[start:]


def _unwrapped(raw: str) -> str:
    try:
        record = json.loads(raw)
    except (ValueError, RecursionError):
        return raw
    return next((record[key] for key in _JSON_KEYS if isinstance(record.get(key), str)), raw)

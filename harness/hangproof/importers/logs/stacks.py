"""Collect stacks: py-spy's as text or JSON, faulthandler's, and that of a collective that timed out."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from hangproof.importers.logs.events import CallStack, Event
from hangproof.importers.logs.frames import MOST_FRAMES, printed_frame
from hangproof.importers.logs.lines import Line, Speaker
from hangproof.model.frames import Frame, Stack
from hangproof.model.logs import Exit, Quote, Stacks

_SPY_PROCESS = re.compile(r"\s*Process (\d{1,9}): ")
_SPY_THREAD = re.compile(r'\s*Thread (?:0x)?[0-9A-Fa-f]+(?: \([\w+]+\))?(?:: "(.*)")?$')
_SPY_FRAME = re.compile(r"\s*(?P<function>[\w<>.]+) \((?P<file>[^()]{1,500}(?:\.py|>)):(?P<line>\d{1,9})\)$")
_SPY_RANK = re.compile(r"\s{8,}(?:global_)?rank: (\d{1,6})$")  # of --locals
_HANDLER_THREAD = re.compile(r"(Current thread|Thread|Stack)\b.{0,80}\(most recent call first\):")
_HANDLER_FRAME = re.compile(
    r'.{0,200}?File "(?P<file>[^"]{1,500})", line (?P<line>\d{1,9}) in (?P<function>\S+)$'
)
_FATAL = re.compile(r"Fatal Python error: (Segmentation fault|Bus error|Illegal instruction|Floating.point)")
_SIGNALS = {"S": -11, "B": -7, "I": -4, "F": -8}
_CALL_FRAME = re.compile(r"#\d+ (?P<function>\S+) from (?P<file>.{1,500}):(?P<line>\d{1,9})$")
_LOCAL_RANK = re.compile(r"--local[-_]rank[= ](\d{1,4})\b")
_MOST_THREADS = 64
_LONGEST_JSON = 100_000  # lines


@dataclass
class _Dump:
    kind: Literal["py-spy", "faulthandler", "call"]
    speaker: Speaker
    quote: Quote
    line: int  # its latest
    pid: int = 0
    status: int = 0  # of the signal that made faulthandler write it
    threads: list[list[Frame]] = field(default_factory=list)  # each with its innermost frame first
    first: int | None = None  # the thread that is named as the main one, or that got the signal

    def add(self, frame: re.Match[str]) -> None:
        if len(self.threads[-1]) < MOST_FRAMES:
            self.threads[-1].append(printed_frame(frame["file"], int(frame["line"]), frame["function"]))

    @property
    def has_main_thread(self) -> bool:
        """faulthandler writes that one last. Every other starts in threading.py."""
        return bool(self.threads and self.threads[-1]) and self.threads[-1][-1].function != "_bootstrap"


class StackReader:
    def __init__(self) -> None:
        self._open: dict[Speaker, _Dump] = {}
        self._json: list[str] = []
        self._json_start: tuple[Speaker, Quote] | None = None
        self._done: list[Event] = []

    def read(self, line: Line, author: Speaker) -> bool:
        """Whether the line is part of a dump. One that starts here is `author`'s."""
        if self._read_json(line, author):
            return True
        # Only the first line of a message from C++ has the rank's tag.
        key, text = line.speaker._replace(rank=None), line.text
        dump = self._open.get(key)
        if dump and self._read_frame(dump, text):
            dump.line = line.number
            return True
        if "Stack trace of the failed collective:" in text:
            self._begin(key, _Dump("call", line.speaker, line.quote, line.number, threads=[[]]))
        elif "Process " in text and (process := _SPY_PROCESS.match(text)):
            if local := _LOCAL_RANK.search(text):
                author = author._replace(local_rank=int(local[1]))
            self._begin(key, _Dump("py-spy", author, line.quote, line.number, pid=int(process[1])))
        elif "Fatal Python" in text:
            status = _SIGNALS[fatal[1][0]] if (fatal := _FATAL.search(text)) else 0
            self._begin(key, _Dump("faulthandler", author, line.quote, line.number, status=status))
        elif "hread" in text or "Stack (" in text:
            return self._read_thread(line, author, key)
        else:
            return bool(
                dump and dump.kind == "py-spy" and text.startswith((" " * 4, "Python v", "Parent Process"))
            )
        return True

    def take(self, everything: bool = False) -> list[Event]:
        for key in list(self._open) if everything else ():
            self._done += _events_of(self._open.pop(key))
        done, self._done = self._done, []
        return done

    def _begin(self, key: Speaker, dump: _Dump) -> _Dump:
        if key in self._open:
            self._done += _events_of(self._open[key])
        self._open[key] = dump
        return dump

    def _read_thread(self, line: Line, author: Speaker, key: Speaker) -> bool:
        dump = self._open.get(key)
        if thread := _HANDLER_THREAD.search(line.text):
            is_over = dump and (dump.has_main_thread or line.number - dump.line > 10)
            if (
                not dump
                or dump.kind != "faulthandler"
                or (is_over and author != line.speaker)
                or _is_whole(dump)
            ):
                dump = self._begin(key, _Dump("faulthandler", author, line.quote, line.number))
            is_first = bool(dump.status) and thread[1] == "Current thread"
        elif thread := _SPY_THREAD.match(line.text):
            is_first = thread[1] == "MainThread"
            if not dump or dump.kind != "py-spy" or (is_first and dump.first is not None):
                dump = self._begin(key, _Dump("py-spy", author, line.quote, line.number))
        else:
            return False
        if len(dump.threads) >= _MOST_THREADS:
            dump.threads.pop()
        dump.first, dump.line = len(dump.threads) if is_first else dump.first, line.number
        dump.threads.append([])
        return True

    def _read_frame(self, dump: _Dump, text: str) -> bool:
        if not dump.threads:
            return False
        pattern = {"py-spy": _SPY_FRAME, "faulthandler": _HANDLER_FRAME, "call": _CALL_FRAME}[dump.kind]
        if frame := pattern.match(text):
            dump.add(frame)
        elif dump.kind == "py-spy" and dump.speaker.rank is None and (rank := _SPY_RANK.match(text)):
            dump.speaker = dump.speaker._replace(local_rank=int(rank[1]))
        return bool(frame)

    def _read_json(self, line: Line, author: Speaker) -> bool:
        text = line.text
        if text == "[" or text.startswith(('[{"pid"', '[{"thread_id"')):
            self._json, self._json_start = [], (author, line.quote)
        elif not self._json_start or not text.startswith((" ", "\t", "]")) or len(self._json) > _LONGEST_JSON:
            self._json_start = None
            return False
        self._json.append(text)
        if text == "]" or text.startswith("[{"):
            for dump in _dumps_in_json("".join(self._json), *self._json_start):
                self._done += _events_of(dump)
            self._json_start = None
        return True


def _is_whole(dump: _Dump) -> bool:
    return dump.has_main_thread and dump.threads[-1][-1].function in ("<module>", "_run_module_as_main")


def _dumps_in_json(text: str, speaker: Speaker, quote: Quote) -> list[_Dump]:
    dumps: dict[int, _Dump] = {}
    try:
        for thread in json.loads(text):
            pid = int(thread["pid"])
            dump = dumps.setdefault(
                pid, _Dump("py-spy", speaker, quote._replace(text=f'"pid": {pid}'), 0, pid)
            )
            dump.first = len(dump.threads) if thread.get("thread_name") == "MainThread" else dump.first
            frames = [
                (str(f["filename"]), int(f["line"]), str(f["name"])) for f in thread["frames"][:MOST_FRAMES]
            ]
            dump.threads.append(
                [printed_frame(*frame) for frame in frames if frame[0].endswith((".py", ">"))]
            )
    except (ValueError, TypeError, KeyError, RecursionError, OverflowError):
        return []  # it is some other JSON
    return list(dumps.values())


def _events_of(dump: _Dump) -> Iterator[Event]:
    stacks: list[Stack] = [tuple(reversed(frames)) for frames in dump.threads]
    if stacks:
        usual = len(stacks) - 1 if dump.kind == "faulthandler" else 0
        stacks.insert(0, stacks.pop(usual if dump.first is None else dump.first))
    if dump.status:
        yield Event(
            dump.speaker, Exit(quote=dump.quote, status=dump.status, stack=stacks[0] if stacks else ())
        )
    elif stacks and stacks[0] and dump.kind == "call":
        yield Event(dump.speaker, CallStack(quote=dump.quote, stack=stacks[0]))
    elif stacks and stacks[0] and not _is_no_rank(stacks[0]):
        yield Event(dump.speaker, Stacks(quote=dump.quote, threads=tuple(stacks), pid=dump.pid))


def _is_no_rank(stack: Stack) -> bool:
    """A launcher, a DataLoader's worker, or another helper that a rank has started."""
    helpers = ("launch_agent", "_worker_loop", "launch_command", "start_processes")
    is_helper = any(frame.library and frame.function in helpers for frame in stack)
    return is_helper or any(
        frame.file.endswith(("resource_tracker.py", "compile_worker/__main__.py")) for frame in stack
    )

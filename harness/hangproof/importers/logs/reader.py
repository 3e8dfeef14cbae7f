"""Read one file into events, by handing each line to the reader that knows it."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from hangproof.importers.logs import headings, launchers, lines, nccl
from hangproof.importers.logs.events import Event
from hangproof.importers.logs.lines import Line, Speaker
from hangproof.importers.logs.scan import Scan
from hangproof.importers.logs.stacks import StackReader
from hangproof.importers.logs.tracebacks import TracebackReader
from hangproof.model.logs import Gap, Quote

_MOST_EVENTS = 60_000  # of all the files together: half from the start of each, and half from its end
_MOST_SPEAKERS = 40_000
_NO_QUOTE = Quote("", 0, "")
_LONGEST_LINE = 4000
_LONGEST_ERROR = 12  # lines
_FROM_TORCH = re.compile(r"\[([EWFI])(?:\d+ (\d\d):(\d\d):(\d\d)[.\d]*)? \w+\.[ch]pp:\d+\]")
_AROUND_AN_ERROR = re.compile(
    r"\s*(frame #\d|Exception raised from|terminate called|Extension modules|Timeout \(\d|\^+$|[=*`~-]{3,}\w{0,8}$|"
    r"Failures:|<NO_OTHER|\[\d+\]:$|(time|host|error_file|traceback) *: |\S+ FAILED$|==> .* <==|"
    r"CUDA kernel errors might|For debugging consider|Compile with `TORCH_USE|Search for `cuda|Last error:|nccl\w+:)"
)
_TORCH_WORDS = re.compile(
    r"WorkNCCL|what\(\):|Watchdog caught|is running (inconsistent )?collective|"
    r"\[TC\]|ast enqueued|[EF]\d{4} .* ProcessGroup\w+\.cpp:"
)
_ELIDED = re.compile(
    r"\W{0,8}(\.\.\.|…)\W{0,8}$|"
    r"\s*[\[<(.…*#-].{0,60}\b(truncated|omitted|snip|snipped|elided|cut|lines skipped)\b.{0,60}$",
    re.IGNORECASE,
)
_NO_PROGRESS = re.compile(r"NCCL (INFO|WARN)|^wandb:|Warning|warn\(|\.cpp:\d+\]")
_FILTER = re.compile(r".{0,80}[$#%] .{0,200}\b(grep|tail|head)\b ")
_FOLDED = re.compile(r"repeated \d+x across cluster|message repeated \d+ times")
_SIGNED = re.compile(r"(?i)^rank[ _]?(\d{1,6})\b|[\[(]rank[ :=_]{0,2}(\d{1,6})(?:/\d+)?[\])]")


class FileLog(NamedTuple):
    speaker: Speaker  # as far as the file's name says
    events: list[Event]
    last_lines: dict[Speaker, Quote]  # of ordinary output
    source: dict[tuple[str, int], str]
    lines: int
    output: int  # how many of those are ordinary output
    clock: int | None  # of its last message of torch's


def read(chunks: Iterable[str], speaker: Speaker, share: float = 1.0) -> FileLog:
    scan, reader = Scan(share), _Reader(max(int(_MOST_EVENTS * share / 2), 20))
    expected = 1
    for number, text in scan.parts(chunks):
        reader.pass_over(number - expected)
        for expected, raw in lines.numbered(text, number):
            for line in lines.split(raw, expected, speaker) if raw else ():
                reader.read(line)
    reader.pass_over(scan.lines - expected)
    events = reader.finish()
    if line_number := min(filter(None, (scan.skimmed_at, reader.dropped_at)), default=0):
        events.append(Event(speaker, Gap(quote=Quote(speaker.file, line_number, ""), kind="skimmed"), True))
    source = reader.tracebacks.source
    return FileLog(speaker, events, reader.last_lines, source, scan.lines, reader.output, reader.clock)


class _Reader:
    def __init__(self, most_events: int) -> None:
        self.tracebacks = TracebackReader()
        self.last_lines: dict[Speaker, Quote] = {}
        self.output = self.dropped_at = 0
        self.clock: int | None = None
        self._stacks, self._launchers = StackReader(), launchers.LauncherReader()
        self._desync = nccl.DesyncReader()
        self._early: list[Event] = []
        self._late: deque[Event] = deque(maxlen=most_events)
        self._said: set[object] = set()  # sizes and gaps, which need saying only once between failures
        self._timeout: Event | None = None
        self._previous: Line | None = None  # the line just before this one, if it was ordinary output
        self._sharers: dict[int, list[int]] = {}  # by the first line of a stack
        self._error: Line | None = None  # the latest line of a failure
        self._has_failed = self._has_start = False

    def pass_over(self, count: int) -> None:
        if count > 0:
            self.output += count
            self._has_start, self._previous = True, None

    def finish(self) -> list[Event]:
        self._add(self.tracebacks.take(everything=True), stamp=False)
        self._add_stacks(self._stacks.take(everything=True))
        return sorted([*self._early, *self._late], key=lambda event: event.message.quote.line)

    def read(self, line: Line) -> None:
        if "repeated" in line.text and (folded := _FOLDED.search(line.text)):
            self._add_once(Event(line.speaker, Gap(quote=line.quote, kind="folded"), True), "folded")
            line = line._replace(text=line.text[: folded.start()].rstrip(" ["))
        author = headings.author_of(line, self._previous)
        if self._stacks.read(line, author):
            if sharers := headings.sharers_of(line, self._previous):
                self._sharers[line.number] = sharers
            self._add_stacks(self._stacks.take())
            self._previous = None
            return
        line = line._replace(text=line.text[:_LONGEST_LINE]) if len(line.text) > _LONGEST_LINE else line
        if self._read_failure(line, author):
            self._previous, self._error = None, line
        elif not _AROUND_AN_ERROR.match(line.text):
            self._read_output(line)

    def _read_failure(self, line: Line, author: Speaker) -> bool:
        text, from_torch = line.text, _FROM_TORCH.match(line.text)
        entry = self._launchers.in_summary.get(line.speaker) if "traceback :" in text else None
        author = author._replace(rank=entry[0]) if entry else author
        is_traceback = not from_torch and self.tracebacks.read(
            line, author, self.output, is_fatal=bool(entry)
        )
        if is_traceback:
            self._add(self.tracebacks.take(), stamp=False)
            # A log that starts within a traceback has a line or two of source before its first frame.
            is_cut = not self._has_failed and "Traceback" not in text and self.output <= 2
            self._has_start &= not (is_cut and self._previous and self._previous.text.startswith(" "))
        if from_torch and from_torch[2]:
            self.clock = (int(from_torch[2]) * 60 + int(from_torch[3])) * 60 + int(from_torch[4])
        events = self._desync.read(line, self._timeout)
        if events is None and (not is_traceback or not text.startswith(" ")):
            events = self._launchers.read(line)
        is_error = from_torch[1] in "EF" if from_torch else bool(_TORCH_WORDS.search(text))
        if events is None and is_error and (not is_traceback or "WorkNCCL" in text):
            events = list(nccl.read_message(line)) or ([] if from_torch else None)
        if events is None and not is_traceback:
            return False
        if events and "Setting OMP" in text:
            self._has_start = True
        elif not self._has_failed:
            self._has_failed = True
            if not self._has_start:
                self._add([Event(line.speaker, Gap(quote=line.quote, kind="start"), True)])
        self._said.clear()
        self._add(events or [])
        return True

    def _read_output(self, line: Line) -> None:
        text = line.text
        if len(text) < 300 and ((is_filter := bool(_FILTER.match(text))) or _ELIDED.match(text)):
            self._has_start = False
            if self._has_failed or is_filter:
                self._add_once(Event(line.speaker, Gap(quote=line.quote, kind="middle"), True), "middle")
            return
        self._has_start = True
        # What a rank prints as it fails is no sign that the job went on.
        error = self._error
        goes_on = error and line.speaker == error.speaker and line.number - error.number <= _LONGEST_ERROR
        self.output += not (error and ((goes_on and line.tag.endswith(" ")) or _NO_PROGRESS.search(text)))
        # py-spy's command may stand between a heading and its stack.
        if "py-spy" not in text or "rank" in text.lower():
            self._previous = line
        speaker = line.speaker
        if speaker.rank is None and "ank" in text and (signed := _SIGNED.search(text)):
            speaker = speaker._replace(rank=int(signed[1] or signed[2]))
        if len(self.last_lines) < _MOST_SPEAKERS or speaker in self.last_lines:
            self.last_lines[speaker] = line.quote
        for event in launchers.facts_in(line):
            self._add_once(event, replace(event.message, quote=_NO_QUOTE))

    def _add_stacks(self, events: list[Event]) -> None:
        for event in events:
            sharers = self._sharers.pop(event.message.quote.line, [])
            self._add([event.changed(rank=rank) for rank in sharers] or [event], stamp=False)

    def _add_once(self, event: Event, key: object) -> None:
        if key not in self._said:
            if len(self._said) < _MOST_SPEAKERS:
                self._said.add(key)
            self._add([event])

    def _add(self, events: Iterable[Event], stamp: bool = True) -> None:
        for event in events:
            event = event._replace(output=self.output, clock=self.clock) if stamp else event
            self._timeout = event if event.is_timeout else self._timeout
            if len(self._early) < (self._late.maxlen or 0):
                self._early.append(event)
                continue
            if len(self._late) == self._late.maxlen:
                self.dropped_at = self.dropped_at or self._late[0].message.quote.line
            self._late.append(event)

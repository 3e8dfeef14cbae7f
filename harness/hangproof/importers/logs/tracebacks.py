"""Collect Python's tracebacks, which several processes may be printing at once."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from hangproof.importers.logs import errors
from hangproof.importers.logs.events import Event
from hangproof.importers.logs.frames import MOST_FRAMES, printed_frame
from hangproof.importers.logs.lines import Line, Speaker
from hangproof.model.frames import Frame
from hangproof.model.logs import Quote
from hangproof.model.operations import Raised

_HEADER = "Traceback (most recent call last)"
_FRAME = re.compile(r'File "([^"]{1,500})", line (\d{1,9}), in ([\w<>.]{1,200})')
_RICH_FRAME = re.compile(r"│ (\S{1,500}\.py):(\d{1,9}) in ([\w<>.]{1,200})")
_EXCEPTION = re.compile(r"((?:[A-Za-z_][\w<>]*\.)*[A-Za-z_]\w*)(?:\([\w.]+\))?(?::(.*))?$")
_USUAL_TYPE = re.compile(r"(Error|Exception|Interrupt|Exit|Warning|Timeout|StopIteration)\w*$|\.[A-Z]\w+$")
_CHAINED = re.compile(r"During handling of the above exception|The above exception was the direct cause")
_HARMLESS = re.compile(r"Exception ignored|--- Logging error ---")
_SPAWNED = re.compile(r"-- Process (\d{1,4}) terminated with the following error")
_QUOTED = re.compile(r"\(RANK (\d{1,6})\)$")  # by torch.distributed.checkpoint
_RAY_TASK = re.compile(r"ray::\S+ \((pid=\d+)")
_DIGITS = str.maketrans("123456789", "000000000")
_PATIENCE = 2000  # lines without a frame, after which a traceback counts as cut off
_LONGEST_ERROR = 30  # lines
_OF_TORCH = re.compile(
    r"/gloo/|NCCL|mismatch between collectives|monitoredBarrier|CUDA out of memory|Dist\w+Error"
)
_MOST_SOURCE_LINES = 10_000


@dataclass
class _Traceback:
    speaker: Speaker
    line: int  # its latest
    is_fatal: bool = False
    is_harmless: bool = False
    margin: str = ""  # what a logger has put in front of each line, with its digits as zeros
    frames: list[Frame] = field(default_factory=list)
    wants_source: bool = False
    headers: int = 1  # more than one if processes without a prefix are printing together
    endings: list[tuple[Raised, Quote]] = field(default_factory=list)
    chain: list[tuple[Raised, Quote]] = field(default_factory=list)
    output: int = 0

    @property
    def is_open(self) -> bool:
        return len(self.endings) < self.headers


class TracebackReader:
    """A traceback becomes events once nothing more can be chained to it."""

    def __init__(self) -> None:
        self.source: dict[tuple[str, int], str] = {}  # the lines of code that tracebacks quote
        self._current: dict[Speaker, _Traceback] = {}
        self._next: dict[Speaker, _Traceback] = {}  # what the line before a header has said of it
        self._done: list[Event] = []

    def read(self, line: Line, author: Speaker, output: int, is_fatal: bool) -> bool:
        """Whether the line is part of a traceback. One that starts here is `author`'s."""
        current, text = self._current.get(line.speaker), line.text
        if current and current.is_open and line.number - current.line > _PATIENCE:
            self._finish(line.speaker)
            current = None
        frames = list(
            _FRAME.finditer(text) if 'File "' in text else _RICH_FRAME.finditer(text) if "│" in text else ()
        )
        if _HEADER in text:
            author = author._replace(rank=int(quoted[1])) if (quoted := _QUOTED.search(text)) else author
            # torch's excepthook tags each line, and only an uncaught exception reaches it.
            current = self._begin(
                line, author, is_fatal or (line.tag.endswith(" ") and text.startswith(_HEADER))
            )
            current.headers += text.count(_HEADER) - 1
        elif frames and not (current and current.is_open):
            current = self._begin(line, author, is_fatal or line.tag.endswith(" "))
        elif not frames:
            is_known = self._read_between(line, current) or bool(
                current and self._read_rest(line, current, output)
            )
            return is_known or self._read_alone(line, current, output)
        assert current is not None
        current.line = line.number
        if frames and len(current.frames) < MOST_FRAMES * current.headers:
            current.frames += (printed_frame(f[1], int(f[2]), f[3]) for f in frames)
            current.margin = text[: max(frames[0].start() - 2, 0)].translate(_DIGITS)
            current.wants_source = current.headers == 1 and frames[0].re is _FRAME
        return True

    def take(self, everything: bool = False) -> list[Event]:
        for speaker in list(self._current) if everything else ():
            self._finish(speaker)
        done, self._done = self._done, []
        return done

    def _begin(self, line: Line, author: Speaker, is_fatal: bool) -> _Traceback:
        current = self._current.get(line.speaker)
        if current and current.is_open and line.speaker.rank is None:
            current.headers += 1
            return current
        if current and current.endings and "Original Traceback" in line.text:  # of a DataLoader's worker
            current.endings.pop()
            return current
        announced = self._next.pop(line.speaker, None)
        if announced and announced.chain:
            del self._current[line.speaker]
        self._finish(line.speaker)
        self._current[line.speaker] = announced or _Traceback(author, line.number, is_fatal)
        return self._current[line.speaker]

    def _read_between(self, line: Line, current: _Traceback | None) -> bool:
        """The lines that say whose the next traceback is."""
        speaker, text = line.speaker, line.text
        if "xception" in text and _CHAINED.search(text):
            if current and len(current.endings) == current.headers == 1:
                chain = [*current.chain, *current.endings][-8:]
                self._next[speaker] = _Traceback(
                    current.speaker, line.number, current.is_fatal, current.is_harmless, chain=chain
                )
        elif ("ignored" in text or "Logging" in text) and _HARMLESS.search(text):
            self._next[speaker] = _Traceback(speaker, line.number, is_harmless=True)
        elif "-- Process" in text and (spawned := _SPAWNED.search(text)):
            self._next[speaker] = _Traceback(speaker._replace(local_rank=int(spawned[1])), line.number, True)
        elif "ray::" in text and (task := _RAY_TASK.search(text)):
            self._finish(speaker)
            self._next[speaker] = _Traceback(speaker._replace(label=task[1]), line.number, True)
        else:
            return False
        return True

    def _read_rest(self, line: Line, current: _Traceback, output: int) -> bool:
        """A line of source, or the exception itself."""
        if not current.is_open:
            return False
        has_margin = line.text[: len(current.margin)].translate(_DIGITS) == current.margin
        text = line.text[len(current.margin) :] if has_margin else line.text
        if text.startswith((" ", "\t", "│", "╰")):
            if current.wants_source and len(self.source) < _MOST_SOURCE_LINES:
                frame = current.frames[-1]
                self.source |= {} if frame.library else {(frame.file, frame.line): text.strip()[:200]}
            current.wants_source = False
            return True
        found = _EXCEPTION.match(text)
        # Without a tag, another process's "Epoch: 3" may come between the lines.
        if not found or not (_USUAL_TYPE.search(found[1]) or (line.tag and has_margin)):
            return False
        raised = Raised(found[1], (found[2] or "").strip()[:1000], tuple(current.frames))
        current.endings.append((raised, line.quote))
        current.output, current.line = output, line.number
        return True

    def _read_alone(self, line: Line, current: _Traceback | None, output: int) -> bool:
        """An exception whose traceback has been cut away. A job may print such a line too, so it must be torch's."""
        goes_on = current is not None and (current.is_open or line.number - current.line < _LONGEST_ERROR)
        found = None if goes_on or "Error" not in line.text else _EXCEPTION.match(line.text)
        if not found or not _USUAL_TYPE.search(found[1]):
            return False
        if not line.tag.endswith(" ") and not _OF_TORCH.search(line.text):
            return False
        raised = Raised(found[1], (found[2] or "").strip()[:1000], ())
        events = errors.events_of(line.speaker, [(raised, line.quote)], is_fatal=line.tag.endswith(" "))
        self._done += (event._replace(output=output) for event in events)
        return True

    def _finish(self, speaker: Speaker) -> None:
        done = self._current.pop(speaker, None)
        if done is None or done.is_harmless:
            return
        for ending in _untangled(done) if done.headers > 1 else done.endings:
            events = errors.events_of(done.speaker, [*done.chain, ending], done.is_fatal)
            self._done += (event._replace(output=done.output) for event in events)


def _untangled(mixed: _Traceback) -> Iterator[tuple[Raised, Quote]]:
    """Give each exception its frames. If k of n processes raised it, those were printed k times, or n times."""
    printed, kinds = Counter(mixed.frames), Counter(raised.type for raised, _ in mixed.endings)
    counts = (*kinds.values(), mixed.headers)
    is_even = all(times in counts for frame, times in printed.items() if not frame.library)
    for raised, quote in mixed.endings:
        count = kinds[raised.type]
        is_clear = is_even and not mixed.is_open and list(kinds.values()).count(count) == 1
        stack = tuple(frame for frame, times in printed.items() if times in (count, mixed.headers))
        yield raised._replace(stack=stack if is_clear else ()), quote

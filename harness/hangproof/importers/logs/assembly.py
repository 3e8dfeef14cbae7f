"""Put a job's logs together: the messages of its last failed attempt, each with its rank."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hangproof.importers.logs import attempts, coverage, endings, files, reader, waits
from hangproof.importers.logs.events import MAX_RANKS, Event
from hangproof.importers.logs.lines import Speaker
from hangproof.importers.logs.ranks import RankFinder
from hangproof.importers.logs.reader import FileLog
from hangproof.model import logs
from hangproof.model.errors import UsageError
from hangproof.model.logs import Absence, Counters, Exit, Failure, JobLog, Stacks, Stop, StuckWatchdog, Wait

_IN_LOG_DIR = re.compile(r"attempt_(\d+)/(\d{1,4})/[^/]*$")  # of torchrun
_MOST_UNREAD = 5


class Assembled(NamedTuple):
    log: JobLog
    source: dict[tuple[str, int], str]  # the lines of code that tracebacks quote
    notes: list[logs.Note]


def read(paths: Sequence[Path]) -> Assembled:
    files.check_limits(paths)
    found, problems = [], []
    total = sum(map(files.size_of, paths))
    for path in paths:
        share = (1 / len(paths) + (files.size_of(path) / total if total else 1 / len(paths))) / 2
        try:
            found.append(_read_file(path, share))
        except files.NoLog as problem:
            problems.append(problem)
    if not any(file.lines for file in found):
        raise problems[0] if problems else files.not_a_log(paths[0], "it is empty")
    assembled = assemble(found)
    assembled.notes.extend(logs.Unread(str(problem)) for problem in problems[:_MOST_UNREAD])
    return assembled


def _read_file(path: Path, share: float) -> FileLog:
    in_log_dir = _IN_LOG_DIR.search(str(path))
    speaker = Speaker(files.name_of(path), local_rank=int(in_log_dir[2]) if in_log_dir else None)
    file = reader.read(files.chunks_of(path), speaker, share)
    if (
        path.suffix in (".json", ".jsonl")
        and not attempts.has_failure(file.events)
        and not _has_stacks(file.events)
    ):
        raise files.not_a_log(path, "it is JSON with neither a failure nor a stack in it")
    return file


def assemble(found: Sequence[FileLog]) -> Assembled:
    found, events, failed = _last_attempt(found)
    finder = RankFinder(events, (speaker for file in found for speaker in (file.speaker, *file.last_lines)))
    events = [event.changed(rank=finder.of(event)) for event in events]
    events = endings.completed(events, {file.speaker.file: file.output for file in found})
    _check_one_job(events)
    if any(
        isinstance(e.message, Exit) or (isinstance(e.message, Wait) and e.message.rank is not None)
        for e in events
    ):
        # The job had started, so the agents only miss each other because it has failed.
        events = [e for e in events if not (isinstance(e.message, Wait) and e.message.op == logs.RENDEZVOUS)]
    joined = waits.joined(events)
    ranks = [event.message.rank for event in events] + [finder.of_speaker(file.speaker) for file in found]
    size = max(
        [finder.size, *(rank + 1 for rank in ranks if rank is not None), *(w.group_size for w in joined)]
    )
    # A rank that waits has a peer, and the first of a group has one above it.
    size = max([size, 1, *((wait.rank or 0) + 2 if wait.group_rank == 0 else 2 for wait in joined)])
    if size > MAX_RANKS:
        raise UsageError(f"the log speaks of {size:,} ranks, and the limit is {MAX_RANKS:,}")
    kept = Counters | Absence | StuckWatchdog | Failure | Exit | logs.End | Stop | Stacks
    last_lines = {
        finder.of_speaker(speaker): line for file in found for speaker, line in file.last_lines.items()
    }
    launchers = {event.speaker.node for event in events if isinstance(event.message, Exit)}
    log = JobLog(
        world_size=size,
        is_size_known=size in (finder.stated_size, *(wait.group_size for wait in joined if wait.group == "0"))
        or any(finder.on_node(node).stop == size for node in launchers),
        waits=tuple(joined),
        messages=(
            *(e.message for e in events if isinstance(e.message, kept)),
            *coverage.gaps(found, events, finder),
        ),
        last_lines={rank: line for rank, line in last_lines.items() if rank is not None},
        covered=coverage.covered(found, events, finder, size),
        has_output_of_ranks=not _is_filtered(found) and _starts_with_output(events),
        lines=sum(file.lines for file in found),
    )
    source = {place: text for file in found for place, text in file.source.items()}
    return Assembled(log, source, [logs.Restarted(failed)] if failed > 1 else [])


def _last_attempt(found: Sequence[FileLog]) -> tuple[list[FileLog], list[Event], int]:
    """Its files and its events, and how many attempts failed."""
    numbers = {f.speaker.file: int(m[1]) for f in found if (m := _IN_LOG_DIR.search(f.speaker.file))}
    failing = {
        numbers[f.speaker.file] for f in found if f.speaker.file in numbers and attempts.has_failure(f.events)
    }
    last = max(failing or numbers.values(), default=0)
    found = [file for file in found if numbers.get(file.speaker.file, last) == last]
    events, failed = [], len(failing)
    for file in found:
        each = attempts.split(file.events)
        with_failure = [attempt for attempt in each if attempts.has_failure(attempt)]
        events += (with_failure or each or [[]])[-1]
        failed = max(failed, len(with_failure))
    return found, events, failed


def _starts_with_output(events: Sequence[Event]) -> bool:
    """A log that is cut within the launcher's own traceback starts with lines that only look like output."""
    first = next((event for event in events if isinstance(event.message, Wait | Exit | logs.End)), None)
    if first is None or not first.output or isinstance(first.message, logs.End):
        return False
    # An exit that is no end is an entry of torchrun's summary, which comes last of all.
    ends = {event.message.quote for event in events if isinstance(event.message, logs.End)}
    return isinstance(first.message, Wait) or first.message.quote in ends


def _is_filtered(found: Sequence[FileLog]) -> bool:
    """As by torchrun's --local-ranks-filter, which shows one rank as a rule."""
    return len({s.local_rank for file in found for s in file.last_lines if s.local_rank is not None}) == 1


def _has_stacks(events: Sequence[Event]) -> bool:
    return any(isinstance(event.message, Stacks) for event in events)


def _check_one_job(events: Sequence[Event]) -> None:
    """A rank may be in two files, as with --tee. But then they have the same failure."""
    failures: dict[tuple[int, type], dict[str, set[object]]] = defaultdict(lambda: defaultdict(set))
    for event in events:
        message = event.message
        if message.rank is None or event.is_hearsay:
            continue
        if isinstance(message, Wait) and message.seq is not None:
            failures[message.rank, Wait][message.quote.file].add(message.seq)
        elif isinstance(message, Failure) and message.is_fatal:
            failures[message.rank, Failure][message.quote.file].add(message.raised.type)
    for (rank, _), by_file in failures.items():
        one = next(iter(by_file))
        if other := next((file for file in by_file if by_file[file].isdisjoint(by_file[one])), None):
            raise UsageError(
                f"rank {rank} fails in one way in {one}, and in another in {other}; name the logs of one run"
            )

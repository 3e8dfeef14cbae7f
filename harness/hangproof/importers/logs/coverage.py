"""Decide what a rank's silence is worth: whether its errors would be in these files, and whether lines are missing."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from hangproof.importers.logs.events import Abort, Event, Signalled
from hangproof.importers.logs.lines import Speaker
from hangproof.importers.logs.ranks import RankFinder
from hangproof.importers.logs.reader import FileLog
from hangproof.model.logs import End, Gap, Stop, StuckWatchdog, Wait

_LONG_ENOUGH = (
    5  # seconds after the last timeout, in which a rank that waited with the others would time out too
)


def covered(
    files: Sequence[FileLog], events: Sequence[Event], finder: RankFinder, size: int
) -> frozenset[int]:
    """The ranks whose errors would be in these files."""
    waiting: dict[str, dict[Speaker, set[int]]] = defaultdict(lambda: defaultdict(set))
    heard: dict[str, set[int | None]] = defaultdict(set)
    for event in events:
        if not event.is_hearsay:
            heard[event.speaker.file].add(event.message.rank)
            if isinstance(event.message, Wait | StuckWatchdog) and event.message.rank is not None:
                waiting[event.speaker.file][event.speaker._replace(rank=None)].add(event.message.rank)
    ranks: set[int | None] = set()
    for file in files:
        name = file.speaker.file
        heard[name].update(map(finder.of_speaker, file.last_lines))
        if name in waiting:
            ranks |= heard[name] | _sharing_the_file(waiting[name], finder, size)
        elif "stdout" not in name and not name.endswith(".out") and len(heard[name] - {None}) <= 1:
            ranks |= heard[name] | {finder.of_speaker(file.speaker)}  # one rank's own file
    return frozenset(rank for rank in ranks if rank is not None)


def _sharing_the_file(waiting: dict[Speaker, set[int]], finder: RankFinder, size: int) -> set[int]:
    """The ranks that write where these do."""
    ranks = set().union(*waiting.values())
    # torchrun's --local-ranks-filter shows some ranks only.
    is_filtered = len(ranks) == 1 and any(speaker.local_rank is not None for speaker in waiting)
    shared = (
        set()
        if is_filtered
        else {rank for node in {speaker.node for speaker in waiting} for rank in finder.on_node(node)}
    )
    by_node: dict[Speaker, set[int]] = defaultdict(set)
    for speaker, own in waiting.items():
        is_merged = speaker.is_ray_actor or (speaker.task is not None and finder.are_tasks_ranks)
        by_node[Speaker(speaker.file) if is_merged else speaker.node] |= own
    # Nodes are of one size. So if some have several ranks, no whole node is missing from all the ranks but one.
    if len(ranks) == size - 1 and any(len(own) > 1 for own in by_node.values()):
        return set(range(size))
    return shared.union(*(range(min(own), max(own) + 1) for own in by_node.values()))


def gaps(files: Sequence[FileLog], events: Sequence[Event], finder: RankFinder) -> Iterator[Gap]:
    """The signs that lines are missing."""
    waits = [event for event in events if isinstance(event.message, Wait) and not event.is_hearsay]
    own_files = {file.speaker.file for file in files if finder.of_speaker(file.speaker) is not None}
    shared = {event.speaker.file for event in waits} - own_files
    for event in events:
        if isinstance(gap := event.message, Gap) and (gap.kind != "start" or gap.quote.file in shared):
            yield gap
    first = {event.message.rank for event in waits if not event.is_repeat}
    for event in waits:
        if event.message.rank is not None and event.message.rank not in first:
            yield Gap(quote=event.message.quote, kind="middle")
            break
    if own_files or any(isinstance(event.message, End | Signalled | Stop) for event in events):
        return
    latest = {event.speaker.file: event for event in waits if not event.is_repeat}
    aborts = [event.message.quote for event in events if isinstance(event.message, Abort)]
    for file in files:
        last = latest.get(file.speaker.file)
        if last is None or (last.clock is not None and (file.clock or 0) - last.clock >= _LONG_ENOUGH):
            continue
        # Or the ranks all timed out together, and the log goes on until each of them has ended.
        if len(first) < 2 or sum(map(last.message.quote.precedes, aborts)) < len(first):
            yield Gap(quote=last.message.quote._replace(line=file.lines), kind="end")

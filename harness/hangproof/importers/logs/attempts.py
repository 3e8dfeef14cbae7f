"""Split a file at the job's restarts. The logs of several nodes, one after the other, are no restart."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from hangproof.importers.logs.events import Abort, Event, Size, Start
from hangproof.model.logs import End, Exit, Failure, Wait

_AGENT = re.compile(r"^[EW]\d{4} [\d:.]+ +(\d+) .*failed \(exitcode")


def split(events: Sequence[Event]) -> list[list[Event]]:
    attempts: list[list[Event]] = []
    over: set[object] = set()
    ranks: list[int] = []
    for part in _parts(events):
        now = [rank for event in part for rank in _rank_of(event)]
        is_begun_anew = _is_start(part[0]) and "end" in over
        # The ranks of a node are consecutive, so those of two nodes never lie between each other.
        is_same_node = bool(now and ranks) and min(now) <= max(ranks) and min(ranks) <= max(now)
        is_again = any(key in over for event in part for key in _repeats(event))
        if (
            not attempts
            or is_again
            or (is_begun_anew and is_same_node)
            or "restart" in part[0].message.quote.text
        ):
            attempts.append([])
            over, ranks = set(), []
        attempts[-1] += part
        over.update(key for event in part for key in _ends(event))
        if any(isinstance(event.message, Exit) and event.message.is_root_cause for event in part):
            # That agent has given up. In a container, another node's may have the same process id.
            over = {key for key in over if not (isinstance(key, tuple) and key[0] == "agent")}
        ranks = [min(ranks + now), max(ranks + now)] if now else ranks
    return attempts


def has_failure(events: Sequence[Event]) -> bool:
    return any(isinstance(event.message, Wait | Exit) or _is_fatal(event) for event in events)


def _parts(events: Sequence[Event]) -> Iterator[list[Event]]:
    """Cut wherever a restart may be: at a start after a death, and at a failure after a launcher's last word."""
    part: list[Event] = []
    has_death = has_end = False
    for event in events:
        if (has_death and _is_start(event)) or (has_end and _is_new_failure(event)):
            yield part
            part, has_death, has_end = [], False, False
        part.append(event)
        has_end |= isinstance(event.message, End)
        has_death |= has_end or isinstance(event.message, Abort) or _is_fatal(event)
    if part:
        yield part


def _is_start(event: Event) -> bool:
    message = event.message
    is_size = isinstance(message, Size) and message.is_of_world and "Error" not in message.quote.text
    return is_size or isinstance(message, Start)


def _is_new_failure(event: Event) -> bool:
    return isinstance(event.message, Wait | Failure) and not event.is_repeat and not event.is_hearsay


def _is_fatal(event: Event) -> bool:
    message = event.message
    return (
        message.is_fatal
        if isinstance(message, Failure)
        else isinstance(message, Wait) and bool(message.stack)
    )


def _rank_of(event: Event) -> list[int]:
    rank = event.message.rank if isinstance(event.message, Exit) else event.speaker.rank
    return [rank] if rank is not None and isinstance(event.message, Wait | Failure | Exit) else []


def _who(event: Event) -> object:
    speaker = event.speaker
    return speaker.rank if speaker.rank is not None else (speaker, event.message.group_rank)


def _ends(event: Event) -> Iterator[object]:
    """What cannot happen again in this attempt, after this event."""
    message = event.message
    if isinstance(message, End):
        yield "end"
    elif isinstance(message, Abort):
        yield "timeout", _who(event)
    elif isinstance(message, Exit):
        yield from _repeats(event)
        yield from (("timeout", message.rank), ("traceback", message.rank))
    elif _is_fatal(event) and event.speaker != event.speaker.node:
        yield "traceback", _who(event)


def _repeats(event: Event) -> Iterator[object]:
    message = event.message
    if isinstance(message, Exit):
        if agent := _AGENT.match(message.quote.text):
            yield "agent", event.speaker, agent[1]
        if message.rank is not None and message.local_rank is not None and message.is_root_cause:
            yield "node", message.rank - message.local_rank
    elif _is_new_failure(event):
        yield "traceback" if _is_fatal(event) else "timeout" if event.is_timeout else "", _who(event)

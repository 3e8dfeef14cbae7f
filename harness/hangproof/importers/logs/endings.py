"""Match tracebacks with what the launcher says of the ranks' exits.

Before torch 2.3, and before a group is formed, a traceback does not say whose it is, nor whether it was caught.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from hangproof.importers.logs.events import Event, Signalled
from hangproof.importers.logs.lines import Speaker
from hangproof.model.logs import End, Exit, Failure, Stop, Wait

_BUFFERED = 20  # lines that ranks may yet print, or flush, once one of them has raised
_FEW = 3
_OUTERMOST = ("<module>", "_run_module_as_main", "_bootstrap", "_wrap")
_STOPPING = (-15, -2, -1, 143, 130)  # SIGTERM, SIGINT and SIGHUP, also as a shell gives them


def completed(events: Sequence[Event], output: Mapping[str, int]) -> list[Event]:
    """The events, whose ranks are set already, with what follows from their exits. `output` is each file's total."""
    events = _with_lines_after(_with_stops(events), output)
    nodes: dict[Speaker, list[int]] = defaultdict(list)
    for index, event in enumerate(events):
        nodes[event.speaker.node].append(index)
    for indices in nodes.values():
        for index, rank in _by_elimination({index: events[index] for index in indices}).items():
            events[index] = events[index].changed(rank=rank)
    exits = {e.message.rank: e.message for e in events if isinstance(e.message, Exit)}
    endings: set[str] = {e.message.ending for e in events if isinstance(e.message, Wait)}
    statuses = {each.status for each in exits.values() if not each.was_stopped}
    return [
        event.changed(is_fatal=_is_fatal(event.message, exits, statuses, endings))
        if isinstance(event.message, Failure)
        else event
        for event in events
    ]


def _with_stops(events: Sequence[Event]) -> list[Event]:
    signalled = {
        (event.speaker.node, event.message.pid) for event in events if isinstance(event.message, Signalled)
    }
    stopped_files, marked = set(), []
    for event in events:
        message = event.message
        if isinstance(message, Stop):
            stopped_files.add(message.quote.file)
        elif isinstance(message, Exit):
            was_signalled = (
                event.speaker.node,
                message.pid,
            ) in signalled or message.quote.file in stopped_files
            event = event.changed(
                was_stopped=message.status in _STOPPING or (was_signalled and message.status == -9)
            )
        marked.append(event)
    return marked


def _with_lines_after(events: list[Event], output: Mapping[str, int]) -> list[Event]:
    until = dict(output)
    for index in reversed(range(len(events))):
        event, file = events[index], events[index].message.quote.file
        if isinstance(event.message, Failure):
            events[index] = event.changed(lines_after=max(until[file] - event.output, 0))
        elif isinstance(event.message, Wait | Exit | End | Signalled) and (event.output or event.clock):
            until[file] = event.output
    return events


def _by_elimination(events: Mapping[int, Event]) -> dict[int, int]:
    """If as many ranks failed without a word as there are like tracebacks without a rank, those are theirs."""
    messages = {index: event.message for index, event in events.items()}
    exits = [m for m in messages.values() if isinstance(m, Exit) and m.rank is not None and not m.was_stopped]
    explained = {
        m.rank for m in messages.values() if isinstance(m, Wait) or (isinstance(m, Failure) and m.is_fatal)
    }
    tracebacks: dict[int, object] = {}
    crashes: dict[int, int] = {}
    for index, message in messages.items():
        if message.rank is not None:
            continue
        if isinstance(message, Failure) and not message.raised.stack and message.is_fatal:
            crashes[index] = -6  # of C++
        elif isinstance(message, Failure) and _may_be_fatal(message):
            tracebacks[index] = (message.raised.type, message.raised.stack)
        elif isinstance(message, Wait) and message.stack:
            tracebacks[index] = message.stack
        elif isinstance(message, Exit) and message.stack:
            crashes[index] = message.status
    found = {}
    unexplained = {m.rank: m.status for m in exits if m.rank is not None and m.rank not in explained}
    usual = 1 if 1 in unexplained.values() or -6 not in crashes.values() else -6
    silent = sorted(rank for rank, status in unexplained.items() if status == usual)
    if len(silent) == len(tracebacks) and len(set(tracebacks.values())) == 1:
        found = dict(zip(tracebacks, silent, strict=True))
    for index, status in crashes.items():
        if len(ranks := {rank for rank in unexplained if unexplained[rank] == status}) == 1:
            found[index] = ranks.pop()
    return found


def _may_be_fatal(failure: Failure) -> bool:
    is_of_a_thread = any(frame.is_in_standard_library("threading.py") for frame in failure.raised.stack[:1])
    return failure.lines_after <= _BUFFERED and not is_of_a_thread


def _is_fatal(
    failure: Failure, exits: Mapping[int | None, Exit], statuses: set[int], endings: set[str]
) -> bool:
    own = exits.get(failure.rank) if failure.rank is not None else None
    if failure.is_fatal and failure.quote.text.startswith("[rank") and failure.raised.stack:
        # A job's own logger may tag its lines as torch does. Then the job goes on, and nobody misses the rank.
        is_missed = "lost peer" in endings or None in exits or (own is not None and own.status == 1)
        return is_missed or failure.then_waited or failure.lines_after <= _FEW
    if failure.is_fatal or failure.then_waited:
        return True
    if not _may_be_fatal(failure):
        return False
    if own:
        return not own.was_stopped and own.status in (1, -6)
    if failure.rank is None and 1 in statuses and "timeout" not in endings:
        return True
    if statuses - {1, -6}:
        return False  # some rank was killed, and that explains the rest
    is_from_the_top = bool(failure.raised.stack) and failure.raised.stack[0].function in _OUTERMOST
    if failure.rank is not None and endings:
        return is_from_the_top and failure.lines_after <= 2 and not exits  # a launcher would have listed it
    return "timeout" not in endings and failure.lines_after <= (2 if "lost peer" in endings else 0)

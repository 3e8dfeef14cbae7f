"""NCCL writes an entry for each part of a batch, and one more for its end. Only that one is ever marked as ended."""

from __future__ import annotations

import itertools
from collections.abc import Container

from hangproof.importers.flight_recorder.entry import Entry
from hangproof.model.operations import P2P_OPS, UNKNOWN

_END = "coalesced"
_PARTS = ("_broadcast_oop", "_reduce_oop")  # of an all_gather or a reduce_scatter with uneven sizes


def merged(entries: list[Entry]) -> list[Entry]:
    """A batch of collectives as one entry. The messages of a batch get its state, and one record number."""
    kept: list[Entry] = []
    ended = 0  # how many of those come before the end of the latest batch
    for entry in entries:
        kind = entry.kind
        last = kept[-1] if kept and kept[-1].kind.creation == kind.creation else None
        if last and last.kind.op in P2P_OPS and kind.op == _END:
            for at in reversed(range(len(kept))):
                if kept[at].record != last.record or at < ended:
                    break
                kept[at] = kept[at]._replace(is_open=entry.is_open, has_started=entry.has_started)
            ended = len(kept)
        elif last and last.kind.op in P2P_OPS and kind.op in P2P_OPS and _are_one_batch(last, entry):
            kept.append(entry._replace(record=last.record))
        elif last and last.sequence == entry.sequence and P2P_OPS.isdisjoint((last.kind.op, kind.op)):
            op = last.kind.op if kind.op == _END else kind.op
            kept[-1] = entry._replace(kind=kind._replace(op=op, dtype="", itemsize=0, elements=UNKNOWN))
        elif kind.op != _END:
            kept.append(entry)
    return kept


def without_finished_parts(entries: list[Entry], idle: Container[int]) -> list[Entry]:
    """For a dump of unfinished calls: it has the parts of each finished batch, and leaves out the end.

    `idle` has the groups, by their `creation`, whose counters say that their latest call has finished.
    """
    runs = [
        list(run) for _, run in itertools.groupby(entries, lambda e: (e.kind.creation, e.sequence, e.message))
    ]
    batching = {run[0].kind.creation for run in runs if run[1:] and run[0].kind.op in P2P_OPS}
    latest = {entry.kind.creation: entry for entry in entries}
    records = {entry.record for entry in entries}

    def is_finished(run: list[Entry]) -> bool:
        last, group = run[-1], run[-1].kind.creation
        if not last.kind.is_self_recorded or last.record + 1 in records or last.kind.op in _PARTS:
            return last.kind.op in _PARTS
        # A message that is alone may be a batch of one, or no batch at all.
        is_a_part = len(run) > 1 or group in idle or (group in batching and last is not latest[group])
        return last.kind.op in P2P_OPS and is_a_part

    return [entry for run in runs if not is_finished(run) for entry in run]


def _are_one_batch(last: Entry, entry: Entry) -> bool:
    """The hook does not mark batches, so any unfinished messages in a row may be one."""
    if entry.kind.is_self_recorded:
        return last.is_open and entry.is_open and last.message == entry.message
    return last.is_open and entry.is_open and entry.kind.backend != "gloo"

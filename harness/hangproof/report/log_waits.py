"""How a report names the calls that a log's ranks waited in."""

from __future__ import annotations

from collections.abc import Sequence

from hangproof.model import logs
from hangproof.model.logs import Wait, Waiting
from hangproof.model.wording import count_of, join_words, name_ranks

_VERBS = {"lost peer": "lost a peer in", "mismatch": "called", "error": "failed in"}
_MOST_SETS = 3


def who(ranks: logs.Ranks) -> str:
    return name_ranks(ranks) if ranks else "a rank"


def meanwhile(waiting: Sequence[Waiting]) -> str:
    return f"; {name_sets(waiting)}" if waiting else ""


def name_sets(waiting: Sequence[Waiting]) -> str:
    parts = [
        f"{who(ranks)} {_VERBS.get(wait.ending, 'waited in')} {'' if wait.op or wait.seq else 'a '}{name_call(wait)}"
        for ranks, wait in waiting[:_MOST_SETS]
    ]
    rest = [rank for each in waiting[_MOST_SETS:] for rank in each.ranks]
    return join_words(parts + [f"{who(tuple(rest))} in other calls"] * bool(waiting[_MOST_SETS:]))


def name_call(wait: Wait) -> str:
    """`ALLREDUCE 41 (1024 elements, group 3)`, in the log's own names, which can be searched for."""
    size = count_of(int(wait.size), "element") if wait.size.isdecimal() else wait.size
    group = f"group {wait.group.lstrip('#')}" if wait.group not in ("", logs.DEFAULT_GROUP) else ""
    name = (wait.op or "collective") + ("" if wait.seq is None else f" {wait.seq}")
    return name + (f" ({about})" if (about := ", ".join(filter(None, [size, group]))) else "")

"""The words for a decision: which way each rank went, with what values, and how it got to its call."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

from hangproof import frameworks
from hangproof.model.causes import Diverged
from hangproof.model.decisions import Decision, Side
from hangproof.model.frames import Frame, user_frames
from hangproof.model.history import Call
from hangproof.model.paths import Value
from hangproof.model.wording import join_words, name_ranks

_WAYS = {
    "branch": ("false", "true"),
    "loop": ("ended", "continued"),
    "flag": ("not set", "set"),
    "decorator": ("skipped", "ran"),
}
_MOST_VALUES = 4
_MOST_FRAMES = 6


def name_ways(decision: Decision) -> str:
    """`true on rank 3, false on ranks 0-2`."""
    sides = sorted(decision.sides, key=lambda side: (len(side.ranks), not side.taken))
    return ", ".join(f"{_way(decision, side)} on {name_ranks(side.ranks)}" for side in sides)


def caveat(decision: Decision) -> str:
    if decision.is_a_lead:
        return "This is a guess: it is the last place at which the ranks were seen to go different ways."
    return "" if decision.is_observed else "This is a guess, from the stacks and the source."


def name_values(decision: Decision) -> list[str]:
    """`` `recall` is 0.2 on rank 3, and 0.8 on ranks 0-2. ``"""
    sentences = []
    for name, values in decision.values.items():
        groups = _grouped(values)
        parts = [f"{_name_value(value)} on {name_ranks(ranks)}" for ranks, value in groups[:_MOST_VALUES]]
        if len({part.partition(" ")[0] for part in parts}) == 1:  # one verb is enough
            parts[1:] = [part.partition(" ")[2] for part in parts[1:]]
        sentences.append(
            f"`{name}` {join_words(parts + ['others on the rest'] * bool(groups[_MOST_VALUES:]))}."
        )
    return sentences


def chains(found: Diverged) -> list[tuple[tuple[int, ...], tuple[str, ...]]]:
    """Each side's ranks, with their call and their way to it through the user's frames. The culprits come first."""
    rows: dict[tuple[str, ...], tuple[int, ...]] = {}
    sides = [(found.callers, found.call, found.other_call), (found.others, found.other_call, found.call)]
    for ranks, call, other in sorted(sides, key=lambda side: side[0] != found.culprits):
        cells = (call.op, _chain(call, other)) if call else ("no call",)
        rows[cells] = rows.get(cells, ()) + ranks
    return [(ranks, cells) for cells, ranks in rows.items()]


def as_json(decision: Decision) -> dict[str, Any]:
    frame = decision.frame
    return {
        "file": os.path.normpath(frame.file),
        "line": frame.line,
        "function": frame.function,
        "kind": "lead" if decision.is_a_lead else decision.kind,
        "ways": [{"ranks": list(side.ranks), "way": _way(decision, side)} for side in decision.sides],
        "exit": {"statement": decision.exit, "line": decision.exit_line} if decision.exit else None,
        "values": {
            name: [{"ranks": ranks, "value": _finite(value)} for ranks, value in _grouped(values)]
            for name, values in decision.values.items()
        },
    }


def _way(decision: Decision, side: Side) -> str:
    return _WAYS[decision.kind][side.taken]


def _grouped(values: Mapping[int, Value]) -> list[tuple[list[int], Value]]:
    """The rarest first."""
    groups: dict[str, tuple[list[int], Value]] = {}
    for rank, value in values.items():
        groups.setdefault(repr(value), ([], value))[0].append(rank)
    return sorted(groups.values(), key=lambda group: len(group[0]))


def _name_value(value: Value) -> str:
    match value:
        case {"length": length}:
            return f"has length {length}"
        case {"shape": shape}:
            return f"has shape {shape}"
        case {"keys": keys}:
            return f"has keys {keys}"
        case float():
            return f"is {value:.6g}"
        case _:
            return f"is {value}"


def _finite(value: Value) -> Value | str:
    """JSON has no NaN."""
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _starts_both(frame: Frame, other: Call | None) -> bool:
    return other is None or frame in user_frames(other.site.stack)[:1]


def _chain(call: Call, other: Call | None) -> str:
    frames = user_frames(call.site.origin) or user_frames(call.site.stack)
    if len(frames) > 1 and frames[0].function == "<module>" and _starts_both(frames[0], other):
        frames = frames[1:]  # as `main()`
    steps = [f"{os.path.basename(f.file)}:{f.line} {f.function}".removesuffix(" <module>") for f in frames]
    steps = list(dict.fromkeys(step for step in steps if not step.endswith("comp>")))
    if len(steps) > _MOST_FRAMES:
        steps[1 : 2 - _MOST_FRAMES] = ["..."]
    hidden = frameworks.hidden_call(call.site.stack)
    return " > ".join(
        filter(None, [*steps, hidden.name if hidden else frameworks.own_doing(call.site.stack)])
    )

"""Name sets of ranks. A set whose name is cut short is a button, which lists it in the search."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping

from hangproof.model.findings import Finding
from hangproof.model.history import Call
from hangproof.model.operations import Raised
from hangproof.model.wording import name_ranks, runs_in
from hangproof.report.page.markup import Child, Element, tag

_LONGEST_LABEL = 24


def some_ranks(ranks: Iterable[int]) -> str:
    """Short enough for a label."""
    listed = sorted(set(ranks))
    if len(name := name_ranks(listed)) <= _LONGEST_LABEL or len(listed) < 4:
        return name
    if len({later - rank for rank, later in itertools.pairwise(listed)}) == 1:
        return f"ranks {listed[0]}, {listed[1]}, … {listed[-1]}"
    return f"ranks {listed[0]}, {listed[1]} and {len(listed) - 2:,} more"


def label(ranks: Iterable[int]) -> Child:
    listed = list(ranks)
    return _openable(some_ranks(listed), listed)


def named(ranks: Iterable[int], starts_a_sentence: bool = False) -> Child:
    """As the terminal names them."""
    listed = list(ranks)
    name = name_ranks(listed)
    return _openable(name.capitalize() if starts_a_sentence else name, listed)


def of_ranks(element: Element, ranks: Iterable[int]) -> Element:
    """Tell the page's script which ranks an element is about."""
    element.set("data-ranks", encode(ranks))
    return element


def encode(ranks: Iterable[int]) -> str:
    """`0-3,7`, as one would type it into the search."""
    runs = runs_in(sorted(set(ranks)))
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


class Sentences:
    """Makes buttons of the sets in a finding's sentences, which come as plain text."""

    def __init__(self, finding: Finding) -> None:
        names = {name_ranks(ranks): ranks for ranks in set(_sets_in(finding))}
        self._cut_short = {name: ranks for name, ranks in names.items() if name.endswith(" more")}

    def of(self, sentence: str) -> Child:
        if not self._cut_short:
            return sentence
        parts = re.split(f"({'|'.join(map(re.escape, self._cut_short))})", sentence, flags=re.IGNORECASE)
        return [
            _openable(part, self._cut_short[part.lower()]) if at % 2 else part
            for at, part in enumerate(parts)
        ]


def _openable(name: str, ranks: Iterable[int]) -> Child:
    is_whole = not name.endswith(" more") and "…" not in name
    return name if is_whole else of_ranks(tag("button.set", name, title="List these ranks"), ranks)


def _sets_in(value: object) -> Iterator[tuple[int, ...]]:
    """Each collection of whole numbers in a finding, and each set of ranks that have the same value."""
    if isinstance(value, Call | Raised):
        return
    if isinstance(value, Mapping):
        alike: dict[str, list[object]] = {}
        for key, item in value.items():
            alike.setdefault(repr(item), []).append(key)
        value = [list(value), *value.values(), *alike.values()]
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple | set | frozenset) and value:
        if all(type(item) is int for item in value):
            yield tuple(value)
        else:
            yield from (ranks for item in value for ranks in _sets_in(item))

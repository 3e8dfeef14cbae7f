"""Find the first release on which a job ends differently."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hangproof.upgrades.results import Result


class Boundary(NamedTuple):
    last_same: str
    first_changed: str
    stepped_over: list[str]  # between those two. Any of them may be the real first


def search(releases: Sequence[str], result_on: Callable[[str], Result]) -> Boundary:
    """The first and the last release differ. One that is like neither, or gives no answer, is stepped over."""
    kinds = [result_on(release).kind for release in (releases[0], releases[-1])]
    low, high = 0, len(releases) - 1
    passed_over: set[int] = set()
    while untried := [index for index in range(low + 1, high) if index not in passed_over]:
        middle = untried[len(untried) // 2]
        kind = result_on(releases[middle]).kind
        if kind == kinds[0]:
            low = middle
        elif kind == kinds[1]:
            high = middle
        else:
            passed_over.add(middle)
    return Boundary(releases[low], releases[high], list(releases[low + 1 : high]))

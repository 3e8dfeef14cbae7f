"""Report each subtest once, for all the ranks that ran it."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import pytest

_WORST_FIRST = ("failed", "skipped", "passed")


class Subtest(NamedTuple):
    report: pytest.TestReport
    rank: int  # whose report that is
    alike: list[int]  # the ranks on which it had that outcome


class Subtests:
    def __init__(self, item: pytest.Item) -> None:
        self._item = item
        self._seen: Counter[tuple[int, str]] = Counter()
        self._runs: dict[tuple[str, int], list[tuple[float, int, pytest.TestReport]]] = {}

    def add(self, rank: int, data: dict[str, Any], ended_at: float) -> None:
        config, context = self._item.config, data.get("_subtest.context")
        data["nodeid"] = self._item.nodeid  # xdist may have added to it
        report = config.hook.pytest_report_from_serializable(config=config, data=data)
        if context:  # pytest 9 has just quoted the values a second time
            report.context.kwargs.update(context["kwargs"])
        self._seen[rank, label := str(context)] += 1
        self._runs.setdefault((label, self._seen[rank, label]), []).append((ended_at, rank, report))

    def merged(self) -> list[Subtest]:
        """Each with its worst outcome, from the first rank to have that: a later one may have lost its peer."""
        found = []
        for runs in self._runs.values():
            _, rank, shown = min(runs, key=lambda run: (_WORST_FIRST.index(run[2].outcome), run[0]))
            found.append(
                Subtest(shown, rank, [n for _, n, report in runs if report.outcome == shown.outcome])
            )
        return found

"""Phrases that reports and error messages share."""

from __future__ import annotations

import signal
from collections.abc import Iterable, Mapping

_FEW_RANKS = 64


def name_ranks(ranks: Iterable[int], most: int | None = None) -> str:
    """`rank 1`, `ranks 0 and 2`, `ranks 0-3 and 7`. A long list, or one of more than `most` parts, is cut short."""
    ordered = sorted(set(ranks))
    if len(ordered) == 1:
        return f"rank {ordered[0]}"
    spans = [
        span for run in runs_in(ordered) for span in ([run] if len(run) > 2 else [[rank] for rank in run])
    ]
    parts = [f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans]
    most = most or (_FEW_RANKS if len(ordered) <= _FEW_RANKS else 5)
    if len(parts) > most:
        shown = min(most - 1, 4)
        parts[shown:] = [f"{sum(map(len, spans[shown:]))} more"]
    return f"ranks {join_words(parts)}" if parts else "no rank"


def runs_in(ordered: Iterable[int]) -> list[list[int]]:
    """The stretches of consecutive numbers."""
    runs: list[list[int]] = []
    for number in ordered:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return runs


def name_missing(nodes: Mapping[int, int | None]) -> str:
    """`node 1 (ranks 2 and 3)`, given each rank's node, if that is known."""
    numbers = sorted({node for node in nodes.values() if node is not None})
    if not numbers:
        return name_ranks(nodes)
    return f"{name_ranks(numbers).replace('rank', 'node')} ({name_ranks(nodes)})"


def join_words(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def count_of(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def with_article(word: str) -> str:
    return f"{'an' if word[:1] in 'aeiou' else 'a'} {word}"


def name_signal(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"

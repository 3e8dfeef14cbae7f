"""Fold what repeats, and leave out what is far from anything of interest."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

_LONGEST_PERIOD = 600
_SHORT_PERIOD = 8
_MOST_TRIES = 40
_AT_THE_ENDS = 8


class Run(NamedTuple):
    """One column, some times in a row."""

    start: int
    times: int


class Cycle(NamedTuple):
    """Blocks that repeat together: epochs of steps, or steps of layers."""

    start: int
    times: int


class Block(NamedTuple):
    """Runs that come `times` in a row; or, if there are none, a stretch that is left out."""

    runs: tuple[Run, ...]
    times: int
    span: range  # the columns that it stands for. The last block of a cycle has all the later rounds
    cycle: Cycle | None = None
    is_whole: bool = True


def fold(kinds: Sequence[Hashable]) -> list[Block]:
    lengths = [sum(1 for _ in group) for _, group in itertools.groupby(kinds)]
    starts = [0, *itertools.accumulate(lengths)]
    runs = list(map(Run, starts, lengths))
    codes = _numbered((kinds[run.start], run.times) for run in runs)
    inner = list(_repetitions(codes, innermost=True))
    blocks = [
        Block(tuple(runs[at : at + period]), times, range(starts[at], starts[at + period * times]))
        for at, period, times in inner
    ]
    folded: list[Block] = []
    for at, period, times in _repetitions(_numbered((*codes[at : at + n], times) for at, n, times in inner)):
        cycle = Cycle(blocks[at].span.start, times) if times > 1 else None
        folded += [block._replace(cycle=cycle) for block in blocks[at : at + period]]
        span = range(folded[-1].span.start, blocks[at + period * times - 1].span.stop)
        folded[-1] = folded[-1]._replace(span=span)
    return folded


def shorten(blocks: list[Block], is_marked: Callable[[Run], bool], most: int) -> list[Block]:
    """Keep about `most` runs: the marked ones, the two ends, and what is nearest to those."""
    runs = [run for block in blocks for run in block.runs]
    if len(runs) <= most:
        return blocks
    marks = [at for at, run in enumerate(runs) if is_marked(run)][: most // 2] or [len(runs) - 1]
    kept = {*range(_AT_THE_ENDS), *range(len(runs) - _AT_THE_ENDS, len(runs))}
    for distance in range(most):
        near = (at for mark in marks for at in (mark - distance, mark + distance) if 0 <= at < len(runs))
        kept.update(at for at in near if len(kept) < most)
    starts = {runs[at].start for at in kept}
    short: list[Block] = []
    for block in blocks:
        if shown := tuple(run for run in block.runs if run.start in starts):
            short.append(block._replace(runs=shown, is_whole=shown == block.runs))
        elif short[-1].runs:
            short.append(Block((), 1, block.span))
        else:
            short[-1] = Block((), 1, range(short[-1].span.start, block.span.stop))
    return short


def _numbered(items: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(item, len(numbers)) for item in items]


def _repetitions(codes: list[int], innermost: bool = False) -> Iterator[tuple[int, int, int]]:
    """Cover the codes with (start, period, times), taking at each point the period that covers most."""
    following, seen = [len(codes)] * len(codes), dict[int, int]()
    for at in reversed(range(len(codes))):
        following[at], seen[codes[at]] = seen.get(codes[at], len(codes)), at
    at = 0
    while at < len(codes):
        best, again = (1, 1), following[at]
        for _ in range(_MOST_TRIES):
            period, times = again - at, 1
            if period > _LONGEST_PERIOD or again + period > len(codes):
                break
            if codes[again - 1] == codes[again + period - 1]:
                step = codes[at:again]
                if innermost and period > max(_SHORT_PERIOD, 2 * len(set(step))):
                    break  # it has repetitions of its own
                while codes[at + times * period : at + (times + 1) * period] == step:
                    times += 1
            if times > 1 and period * times > best[0] * best[1]:
                best = (period, times)
            again = following[again]
        yield at, *best
        at += best[0] * best[1]

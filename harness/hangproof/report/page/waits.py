"""A picture of who waits for whom. Ranks share a box if they are in the same state, and wait for the same ranks."""

from __future__ import annotations

from typing import NamedTuple

from hangproof.report.page import rank_sets
from hangproof.report.page.markup import Child, Element, clip, section, tag
from hangproof.report.page.phrases import state_of, within
from hangproof.report.page_model import PageModel

_MOST_BOXES = 8
_MOST_EXACT = 5  # where there are more
_WIDTH, _HEIGHT, _GAP, _MARGIN = 320, 66, 50, 100


class _Box(NamedTuple):
    ranks: list[int]
    state: tuple[str, str]
    is_culprit: bool
    awaited: frozenset[int]
    is_mixed: bool = False  # its ranks wait for different ones


def render(model: PageModel) -> Element | None:
    if not model.pending:
        return None
    boxes = _boxes(model)
    shown, unshown = sorted(boxes[:_MOST_BOXES], key=lambda box: box.ranks), boxes[_MOST_BOXES:]
    edges = [
        (i, j)
        for i, box in enumerate(shown)
        for j, other in enumerate(shown)
        if not box.awaited.isdisjoint(other.ranks)
    ]
    width = _WIDTH + _MARGIN * any(abs(i - j) != 1 for i, j in edges)
    height = len(shown) * (_HEIGHT + _GAP) - _GAP
    head = tag("path", d="M0 0L10 5L0 10z")
    sizes = {"viewBox": "0 0 10 10", "refX": 9, "refY": 5, "markerWidth": 6, "markerHeight": 6}
    picture = tag(
        "svg",
        tag("marker", head, id="arrow", orient="auto", **sizes),
        (_draw_box(number, box) for number, box in enumerate(shown)),
        (_draw_edge(*edge) for edge in edges),
        viewBox=f"-2 -2 {width + 4} {height + 4}",
        width=width + 4,
        role="img",
        aria_labelledby="waits-text",
    )
    sentences = [_sentence(box) for box in shown]
    if unshown:
        sentences.append(["Not shown: ", rank_sets.named(rank for box in unshown for rank in box.ranks), "."])
    caption = tag("figcaption", (tag("p", sentence) for sentence in sentences), id="waits-text")
    return section("waits", "Who waits for whom", tag("figure.card", picture, caption))


def _boxes(model: PageModel) -> list[_Box]:
    """The most telling first. Where there are too many, the rest share boxes although they wait for different ranks."""
    culprits = set(model.finding.culprits)
    alike: dict[tuple[tuple[str, str], bool, frozenset[int]], list[int]] = {}
    for rank, log in model.ranks.items():
        awaited = model.pending[rank].awaited if rank in model.pending else frozenset()
        alike.setdefault((state_of(model, log), rank in culprits, awaited), []).append(rank)
    boxes = _nearest_first([_Box(ranks, *key) for key, ranks in alike.items()])
    if len(boxes) <= _MOST_BOXES:
        return boxes
    rest: dict[tuple[tuple[str, str], bool], list[_Box]] = {}
    for box in boxes[_MOST_EXACT:]:
        rest.setdefault((box.state, box.is_culprit), []).append(box)
    return boxes[:_MOST_EXACT] + sorted(map(_merged, rest.values()), key=lambda box: -len(box.ranks))


def _nearest_first(boxes: list[_Box]) -> list[_Box]:
    """Start with a culprit, or a rank that others wait for, and follow the chains of ranks that wait for it."""
    wanted = frozenset().union(*(box.awaited for box in boxes))
    left = sorted(boxes, key=lambda box: (not box.is_culprit, wanted.isdisjoint(box.ranks), -len(box.ranks)))
    ordered: list[_Box] = []
    while left and len(ordered) < _MOST_EXACT:
        placed = {rank for box in ordered for rank in box.ranks}
        ordered.append(next((box for box in left if not box.awaited.isdisjoint(placed)), left[0]))
        left.remove(ordered[-1])
    return ordered + left


def _merged(boxes: list[_Box]) -> _Box:
    ranks = sorted(rank for box in boxes for rank in box.ranks)
    awaited = frozenset().union(*(box.awaited for box in boxes))
    return boxes[0]._replace(ranks=ranks, awaited=awaited.difference(ranks), is_mixed=len(boxes) > 1)


def _sentence(box: _Box) -> Child:
    state, where = box.state
    whom: Child = [" for ", rank_sets.named(box.awaited)] if box.awaited else None
    whom = ", not all for the same ranks" if box.is_mixed else whom
    return [
        rank_sets.named(box.ranks, starts_a_sentence=True),
        f": {state}{where and f' ({where})'}",
        whom,
        ".",
    ]


def _draw_box(number: int, box: _Box) -> Element:
    top, (state, where) = number * (_HEIGHT + _GAP), box.state
    return tag(
        f"g.box.{'culprit' * box.is_culprit}",
        tag("rect", y=top, width=_WIDTH, height=_HEIGHT, rx=8),
        tag("text.name", clip(rank_sets.some_ranks(box.ranks), 28), x=14, y=top + 21),
        tag("text.blame", "culprit", x=_WIDTH - 12, y=top + 21) if box.is_culprit else None,
        tag("text", clip(state, 38), x=14, y=top + 40),
        tag("text.where", within(where, 38), x=14, y=top + 56),
    )


def _draw_edge(waiter: int, awaited: int) -> Element:
    step, distance = _HEIGHT + _GAP, awaited - waiter
    if abs(distance) == 1:
        x = 70 if distance > 0 else _WIDTH - 120
        upper = min(waiter, awaited) * step + _HEIGHT
        start, end = (upper, upper + _GAP)[::distance]
        path, label = f"M{x} {start}V{end}", tag("text", "waits for", x=x + 10, y=upper + _GAP // 2 + 4)
    else:
        shift = 12 if distance >= 0 else -12  # so that the two directions do not meet
        start, end = waiter * step + _HEIGHT // 2 + shift, awaited * step + _HEIGHT // 2 - shift
        reach = _WIDTH + 40 + 12 * abs(distance)
        path, label = f"M{_WIDTH} {start}C{reach} {start} {reach} {end} {_WIDTH + 1} {end}", None
    return tag(
        "g.edge", tag("path", d=path, marker_end="url(#arrow)"), label, data_edge=f"{waiter}>{awaited}"
    )

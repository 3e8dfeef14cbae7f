"""A picture of who waits for whom. Ranks in the same state share a box."""

from __future__ import annotations

from typing import NamedTuple

from hangproof.model.wording import name_ranks
from hangproof.report.page.markup import Element, clip, section, tag
from hangproof.report.page.phrases import some_ranks, state_of, within
from hangproof.report.page_model import PageModel

_MOST_BOXES = 7
_WIDTH, _HEIGHT, _GAP, _MARGIN = 320, 66, 50, 90


class _Box(NamedTuple):
    ranks: list[int]
    state: tuple[str, str]
    is_culprit: bool
    awaited: frozenset[int]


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
        sentences.append(f"Not shown: {name_ranks(rank for box in unshown for rank in box.ranks)}.")
    caption = tag("figcaption", (tag("p", sentence) for sentence in sentences), id="waits-text")
    return section("waits", "Who waits for whom", tag("figure.card", picture, caption))


def _boxes(model: PageModel) -> list[_Box]:
    """The most telling first: the culprits, those whom others wait for, and then the largest."""
    culprits = set(model.finding.culprits)
    alike: dict[tuple[tuple[str, str], bool], list[int]] = {}
    for rank, log in model.ranks.items():
        alike.setdefault((state_of(model, log), rank in culprits), []).append(rank)
    boxes = []
    for (state, is_culprit), ranks in alike.items():
        awaited = {model.pending[rank].awaited for rank in ranks if rank in model.pending}
        boxes.append(_Box(ranks, state, is_culprit, frozenset().union(*awaited)))
    wanted = frozenset().union(*(box.awaited for box in boxes))
    largest = max(boxes, key=lambda box: len(box.ranks))
    return sorted(
        boxes,
        key=lambda box: (
            box is not largest,
            not box.is_culprit,
            wanted.isdisjoint(box.ranks),
            -len(box.ranks),
        ),
    )


def _sentence(box: _Box) -> str:
    state, where = box.state
    parts = [state, where and f"({where})", f"for {name_ranks(box.awaited)}" if box.awaited else ""]
    return f"{name_ranks(box.ranks).capitalize()}: {' '.join(filter(None, parts))}."


def _draw_box(number: int, box: _Box) -> Element:
    top, (state, where) = number * (_HEIGHT + _GAP), box.state
    return tag(
        f"g.box.{'culprit' * box.is_culprit}",
        tag("rect", y=top, width=_WIDTH, height=_HEIGHT, rx=8),
        tag("text.name", clip(some_ranks(box.ranks), 28), x=14, y=top + 21),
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

"""Look a rank up: what it was doing, whom it waited for, its last calls and its stack."""

from __future__ import annotations

from itertools import islice
from typing import NamedTuple

from hangproof.model.frames import Stack
from hangproof.model.history import RankLog
from hangproof.report.page import rank_sets
from hangproof.report.page.markup import Budget, Element, clip, facts, section, tag
from hangproof.report.page.phrases import state_of
from hangproof.report.page.stacks import Stacks, stack_of
from hangproof.report.page_model import PageModel
from hangproof.report.phrases import place_of

_ENTRY_BYTES = 900_000
_STACK_BYTES = 400_000
_LAST_CALLS = 3
_HINT = "A rank, several as in 0-3,7, or a word such as culprit, barrier or train.py:40"


class _Entry(NamedTuple):
    """What ranks have to have in common to share one."""

    role: str
    state: tuple[str, str]
    node: int | None
    awaited: frozenset[int]
    last_calls: tuple[str, ...]
    stack: Stack


def render(model: PageModel, stacks: Stacks) -> Element | None:
    if len(model.ranks) <= 2:  # the rest of the page shows each in full
        return None
    roles = dict.fromkeys(model.finding.slow_ranks, "slow") | dict.fromkeys(model.finding.culprits, "culprit")
    has_nodes = len({log.node for log in model.ranks.values()}) > 1
    alike: dict[_Entry, list[int]] = {}
    for rank, log in model.ranks.items():
        alike.setdefault(_entry(model, log, roles.get(rank, ""), has_nodes), []).append(rank)

    entry_bytes, stack_bytes = Budget(_ENTRY_BYTES), Budget(_STACK_BYTES)
    templates: dict[Stack, Element | None] = {(): None}
    shown, unshown = [], []
    for entry, ranks in sorted(alike.items(), key=lambda pair: (not pair[0].role, -len(pair[1]))):
        if entry.stack not in templates:
            template = tag("template", stacks.of(entry.stack), id=f"rank-stack-{len(templates)}")
            templates[entry.stack] = template if stack_bytes.admits(template) else None
        element = _element(entry, ranks, templates[entry.stack])
        if entry_bytes.admits(element):
            shown.append(element)
        else:
            unshown += ranks
    return section(
        "ranks",
        "Find a rank",
        tag(
            "div.card",
            tag("label.quiet", _HINT, for_="rank-search"),
            tag("input", id="rank-search", type="search", autocomplete="off", spellcheck="false"),
            tag("p", id="rank-status", role="status"),
            tag("div", id="rank-numbers"),
            tag("div", shown, id="rank-entries"),
            tag("p.quiet", "Only in report.json: ", rank_sets.named(unshown), ".") if unshown else None,
        ),
        (template for template in templates.values() if template is not None),
    )


def _entry(model: PageModel, log: RankLog, role: str, has_nodes: bool) -> _Entry:
    pending, latest = model.pending.get(log.rank), islice(reversed(log.calls), _LAST_CALLS)
    return _Entry(
        role,
        state_of(model, log),
        log.node if has_nodes else None,
        pending.awaited if pending else frozenset(),
        tuple(f"{call.op} {place_of(call.site.stack)}".strip() for call in latest)[::-1],
        stack_of(model, log)[1],
    )


def _element(entry: _Entry, ranks: list[int], stack: Element | None) -> Element:
    state, where = entry.state
    about = [
        ("waits for", rank_sets.named(entry.awaited) if entry.awaited else ""),
        ("last calls", clip(", then ".join(entry.last_calls), 400)),
    ]
    element = tag(
        "details",
        tag(
            "summary",
            tag("b", rank_sets.some_ranks(ranks)),
            None if entry.node is None else f" on node {entry.node}",
            [" ", tag("em", entry.role)] if entry.role else None,
            tag("span.state", f" {clip(state, 60)}{where and f' at {clip(where, 100)}'}"),
        ),
        facts(about),
        data_stack=None if stack is None else stack.get("id"),
    )
    return rank_sets.of_ranks(element, ranks)

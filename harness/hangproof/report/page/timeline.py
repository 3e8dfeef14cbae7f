"""The timeline: a table with a row for each set of ranks that acted alike, and what a click on a call shows."""

from __future__ import annotations

import itertools
import json
from collections.abc import Collection, Iterator

from hangproof.model.causes import OnStacks
from hangproof.model.history import Call, CallSite, Firing
from hangproof.model.operations import FORMING_OPS, P2P_OPS, UNKNOWN
from hangproof.model.wording import count_of, name_ranks
from hangproof.report.page import folding, rank_sets
from hangproof.report.page.folding import Block, Run
from hangproof.report.page.markup import Budget, Child, Element, clip, section, tag
from hangproof.report.page.phrases import within
from hangproof.report.page.rank_sets import some_ranks
from hangproof.report.page.rows import Event, Row, columns_of, rows_of
from hangproof.report.page.stacks import Stacks
from hangproof.report.page_model import PageModel
from hangproof.report.phrases import differing_arguments, line_of, place_of

_MOST_CELLS = 900
_MOST_COLUMNS = 240
_STACK_BYTES = 900_000
_DETAIL_BYTES = 700_000
_TIMES = "\N{MULTIPLICATION SIGN}"
_DIVERGES, _WAITS, _FAULT = "≠", "‖", "↯"
_Fact = tuple[str, str | Collection[int]]  # a name, with text or with ranks


class Timeline:
    def __init__(self, model: PageModel, stacks: Stacks) -> None:
        self._model, self._stacks = model, stacks
        self._rows, self._rest = rows_of(model)
        self._columns = columns_of(self._rows)
        self._kinds = [tuple(event and event.kind for event in column) for column in self._columns]
        most = min(_MOST_CELLS // max(len(self._rows), 1), _MOST_COLUMNS)
        self._blocks = folding.shorten(folding.fold(self._kinds), self._is_marked, most)
        self._details: list[tuple[Element, Event, Row, int]] = []

    def render(self) -> Element:
        if not self._columns:
            has_only_stacks = isinstance(self._model.finding.evidence, OnStacks)
            why = "Stacks do not show earlier calls." if has_only_stacks else "No rank recorded a collective."
            return section("timeline", "Timeline", tag("p.quiet", why))
        table = tag(
            "table",
            tag(
                "thead",
                self._cycles(),
                tag("tr", tag("td.ranks"), map(self._heading, self._blocks), tag("th.end", "at the end")),
            ),
            tag("tbody", (self._row(number, row) for number, row in enumerate(self._rows))),
        )
        others = [rank for row in self._rest for rank in row.ranks]
        unshown = ["Not shown: ", rank_sets.named(others), f", on {count_of(len(self._rest), 'other path')}."]
        return section(
            "timeline",
            "Timeline",
            tag(
                "p.legend",
                tag("span.diverges", tag("b", _DIVERGES), " first divergence"),
                tag("span.waits", tag("b", _WAITS), " waiting"),
                tag("span.fault", tag("b", _FAULT), " injected fault"),
                tag("span.quiet", "Calls in one column were paired. Click one, or use the arrow keys."),
            ),
            self._dropped(),
            tag("div.scroller", table),
            tag("p.quiet", unshown) if others else None,
            tag("div", id="detail", role="region", aria_live="polite", aria_label="The selected call"),
            self._templates(),
        )

    def _dropped(self) -> Element | None:
        """Say so if the start of the job is missing."""
        firsts: dict[tuple[int, object], int] = {}  # by row and group
        for number, row in enumerate(self._rows):
            for call in (event.what for event in row.events if isinstance(event.what, Call)):
                if call.is_collective and call.op not in FORMING_OPS:
                    firsts.setdefault((number, call.group), call.seq)
        earlier = max(
            (sum(seq for key, seq in firsts.items() if key[0] == n) for n in range(len(self._rows))),
            default=0,
        )
        logs = (self._model.ranks[row.ranks[0]] for row in self._rows)
        if not earlier and not any(log.wrapped or len(log.calls) == log.calls.maxlen for log in logs):
            return None
        which = f"At least {count_of(earlier, 'earlier call')}" if earlier else "Earlier calls"
        return tag("p.quiet", f"{which} cannot be shown: only a job's latest calls are kept.", id="dropped")

    def _is_marked(self, run: Run) -> bool:
        return any(event and event.is_marked for event in self._columns[run.start])

    def _diverges(self, run: Run) -> bool:
        return any(event and event.diverges for event in self._columns[run.start])

    def _cycles(self) -> Element | None:
        if not any(block.cycle for block in self._blocks):
            return None
        cells = []
        for cycle, blocks in itertools.groupby(self._blocks, key=lambda block: block.cycle):
            width = sum(len(block.runs) or 1 for block in blocks)
            cells.append(_bracket(cycle.times, width) if cycle else tag("td", colspan=width))
        return tag("tr", tag("td.ranks"), cells, tag("td"))

    def _heading(self, block: Block) -> Element:
        first = block.runs[0] if block.runs else None
        if first is None:
            return tag("th.gap", "…", scope="col")
        if block.times > 1:
            return _bracket(block.times, len(block.runs), block.is_whole)
        calls = (e.what for e in self._columns[first.start] if e and isinstance(e.what, Call))
        call = next((call for call in calls if call.is_collective and call.op not in FORMING_OPS), None)
        text = ""
        if call:
            whole = len(call.group.members) == len(self._model.ranks) and call.group.name == "0"
            text = f"{call.seq + 1}" + (f"-{call.seq + first.times}" if first.times > 1 else "")
            text += "" if whole else f" of group {clip(call.group.name, 8)}"
        if self._diverges(first):
            return tag("th.split", f"{text}{': ' * bool(text)}first divergence", scope="col")
        return tag("th", text, scope="col")

    def _row(self, number: int, row: Row) -> Element:
        size = f"{len(row.ranks):,} ranks" * (len(row.ranks) > 3)
        name = tag(
            "th.ranks",
            tag("span", rank_sets.label(row.ranks)),
            tag("small", size) if size else None,
            tag("em", "culprit") if row.is_culprit else None,
            scope="row",
        )
        state, where = row.state
        end = tag("td.end", tag("span", clip(state, 60)), tag("small", within(where, 40)))
        cells = (self._cells(number, row, block) for block in self._blocks)
        return rank_sets.of_ranks(tag(f"tr.{'blamed' * row.is_culprit}", name, cells, end), row.ranks)

    def _cells(self, number: int, row: Row, block: Block) -> Iterator[Element]:
        if not block.runs:
            skipped = sum(self._columns[at][number] is not None for at in block.span)
            yield tag("td.gap", f"{skipped:,} more")
        rounds = block.cycle.times if block.cycle else 1
        for run in block.runs:
            event = self._columns[run.start][number]
            style = f"td.{'split' * self._diverges(run)}"
            if event is None:
                groups = [call.group.members for call in self._model.diverged.values()]
                missed = self._diverges(run) and row.ranks[0] in groups[0] and row.state[0] != "no record"
                yield tag(style, tag("span.missed", "not called") if missed else None)
                continue
            kinds = set(self._kinds[run.start])
            button = self._button(event, run, plain=len(kinds) == 1 and not event.is_marked)
            self._details.append((button, event, row, run.times * block.times * rounds))
            yield tag(style, button)

    def _button(self, event: Event, run: Run, plain: bool) -> Element:
        what = event.what
        if isinstance(what, Firing):
            kind = self._spec(what).partition(":")[0]
            parts: list[Child] = [_mark(_FAULT, "injected fault"), clip(kind, 24)]
            return tag("button.fault", tag("span", parts), tag("small", within(line_of(what.site.stack), 34)))
        parts = [
            _mark(_DIVERGES, "first divergence") if event.diverges else None,
            _mark(_WAITS, "waiting") if event.waits else None,
            clip(what.op, 24),
            clip(differing_arguments(what, self._model.diverged.values()), 60) if event.diverges else None,
            tag("i", f" {_TIMES}{run.times:,}") if run.times > 1 else None,
        ]
        style = f"button.{'diverges' * event.diverges}.{'waits' * event.waits}.{'plain' * plain}"
        place = within(place_of(what.site.stack), 20 if plain else 34)
        place += f" {clip(repr(what.site.label), 40)}" * bool(event.diverges and what.site.label)
        place += f", after {what.forwards} forward passes" * (event.diverges and what.forwards > 1)
        return tag(style, tag("span", parts), tag("small", place))

    def _spec(self, firing: Firing) -> str:
        injections = self._model.finding.injections
        return injections[firing.number].fault.spec if 0 <= firing.number < len(injections) else "fault"

    def _templates(self) -> Iterator[Element]:
        """Marked calls come first, so that only others can be left without details."""
        stack_bytes, detail_bytes = Budget(_STACK_BYTES), Budget(_DETAIL_BYTES)
        stacks: dict[CallSite, int | None] = {}
        ordered = sorted(self._details, key=lambda detail: detail[1].is_marked)[::-1]
        for number, (button, event, row, times) in enumerate(ordered):
            site = event.what.site
            if site not in stacks:
                stack = tag("template", self._stacks.of_site(site), id=f"stack-{number}")
                stacks[site] = number if stack_bytes.admits(stack) else None
                yield from [stack] if stacks[site] is not None else []
            pairs = [_fact(name, value) for name, value in self._facts(event, row, times) if value]
            title = f"{self._title(event.what)} on {some_ranks(row.ranks)}"
            detail = tag("template", id=f"call-{number}", data_stack=stacks[site])
            detail.text = json.dumps([clip(title, 200), pairs], ensure_ascii=False, separators=(",", ":"))
            if detail_bytes.admits(detail):
                button.set("data-call", str(number))
                yield detail

    def _title(self, what: Call | Firing) -> str:
        return f"Injected {self._spec(what)}" if isinstance(what, Firing) else what.op

    def _facts(self, event: Event, row: Row, times: int) -> Iterator[_Fact]:
        what = event.what
        if isinstance(what, Call):
            yield from _arguments(what)
            pending = self._model.pending.get(what.rank)
            if pending and pending.call is what and pending.awaited:
                yield "waits for", pending.awaited
        yield "steps done", str(what.step or "")
        yield "epoch", "" if what.epoch == UNKNOWN else str(what.epoch)
        shown = [f"the first of {times:,}"] * (times > 1) + [f"on rank {what.rank}"] * (len(row.ranks) > 1)
        yield "shown", ", ".join(shown)


def _fact(name: str, value: str | Collection[int]) -> list[str]:
    """A set of ranks whose name is cut short also has their numbers, for the script to make a button of."""
    if isinstance(value, str):
        return [name, clip(value, 300)]
    text = name_ranks(value)
    return [name, text, rank_sets.encode(value)] if text.endswith(" more") else [name, text]


def _arguments(call: Call) -> Iterator[_Fact]:
    operation, group = call.operation, call.group
    is_p2p, is_forming = call.op in P2P_OPS, call.op in FORMING_OPS
    yield "collective", str(call.seq + 1) if call.is_collective and not is_forming else ""
    yield "group", group.name if group.members else ""
    yield "members", group.members
    yield "backend", group.backend
    yield "elements", "" if call.count == UNKNOWN or is_forming else f"{call.own_count:,}"
    yield "dtype", operation.dtype
    yield "reduce op", operation.reduce_op
    yield "peer" if is_p2p else "root", "" if operation.peer == UNKNOWN else f"rank {operation.peer}"
    yield "tag", str(call.seq) if is_p2p else ""
    yield "forward passes", str(call.forwards or "")
    yield "label", call.site.label
    yield "thread", "not the main one" if call.thread else ""
    yield "while handling", call.handling.type if call.handling else ""


def _bracket(times: int, width: int, is_whole: bool = True) -> Element:
    text = f"{times:,} times{'' if is_whole else ', shown in part'}"
    return tag("th.repeat", tag("span", text), colspan=width, scope="colgroup")


def _mark(sign: str, meaning: str) -> Element:
    return tag("b", sign, role="img", aria_label=meaning)

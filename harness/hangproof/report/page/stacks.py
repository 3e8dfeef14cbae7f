"""Stacks, with framework frames folded, and merged across ranks as far as they agree."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from hangproof.model.frames import Frame, Stack, innermost_user_frame
from hangproof.model.history import CallSite, RankLog
from hangproof.model.wording import count_of
from hangproof.report.page import rank_sets
from hangproof.report.page.markup import Budget, Child, Element, clip, section, tag
from hangproof.report.page_model import PageModel
from hangproof.report.phrases import shortened

_MERGED_BYTES = 600_000
_MOST_FRAMES = 120
_MOST_STACKS = 24
_THREADS = {"thread": "Other threads", "child": "Child processes"}
_LIVE, _RAISED = "Where it was at the verdict", "Where it raised or exited"
_RECORDED = "Last recorded call, for lack of a stack"
_TITLES = (_RAISED, _LIVE, _RECORDED, *_THREADS.values())


class _Path(NamedTuple):
    steps: tuple[Stack, ...]  # each is one frame of the user's, or a stretch of library frames
    ranks: list[int]


class Stacks:
    def __init__(self, model: PageModel, cwd: str) -> None:
        self._model, self.cwd = model, cwd

    def of(self, stack: Stack) -> Element:
        return tag("ol.stack", map(self._step, _steps(stack)))

    def of_site(self, site: CallSite) -> Iterator[Element]:
        yield (
            self.of(site.stack)
            if any(f.line for f in site.stack)
            else tag("p.quiet", "No stack was recorded.")
        )
        if site.origin:
            yield from (tag("p.quiet", "Caused by"), self.of(site.origin))

    def merged(self) -> Element | None:
        kinds: dict[str, dict[Stack, list[int]]] = {}
        for log in self._model.ranks.values():
            for title, stack in dict.fromkeys(self._stacks_of(log)):
                kinds.setdefault(title, {}).setdefault(stack, []).append(log.rank)
        parts: list[Child] = []
        budget = Budget(_MERGED_BYTES)
        for title, stacks in sorted(kinds.items(), key=lambda kind: _TITLES.index(kind[0])):
            parts += [tag("h3", title) if list(kinds) != [_LIVE] else None, *self._within(budget, stacks)]
        for stack in list(dict.fromkeys(self._model.other_stacks))[:_MOST_STACKS]:
            if budget.admits(shown := self.of(stack)):
                parts += [tag("h3", "A process that is no rank"), shown]
        return section("stacks", "Stacks", tag("div.card", parts)) if parts else None

    def _stacks_of(self, log: RankLog) -> Iterator[tuple[str, Stack]]:
        if (main := stack_of(self._model, log))[1]:
            yield main
        for entry in log.stacks:
            if entry.kind in _THREADS and innermost_user_frame(entry.stack):
                yield _THREADS[entry.kind], entry.stack

    def _within(self, budget: Budget, stacks: dict[Stack, list[int]]) -> Iterator[Element]:
        culprits = set(self._model.finding.culprits)
        paths = [_Path(_steps(stack), ranks) for stack, ranks in stacks.items()]
        paths.sort(
            key=lambda path: (len(path.ranks) == 1 and culprits.isdisjoint(path.ranks), -len(path.ranks))
        )
        count = _MOST_STACKS
        while count and not budget.admits(
            tree := self._tree(sorted(paths[:count], key=lambda p: p.ranks), 0)
        ):
            count //= 2
        yield from [tree] if count else []
        if unshown := [rank for path in paths[count:] for rank in path.ranks]:
            yield tag("p.quiet", "Not shown: ", rank_sets.named(unshown), ". report.json has every stack.")

    def _tree(self, paths: list[_Path], depth: int) -> Element:
        """The steps that these paths share from `depth`, and then a branch for each way that they go on."""
        shared = []
        while len(ways := _ways(paths, depth)) == 1 and None not in ways:
            shared.append(self._step(paths[0].steps[depth]))
            depth += 1
        ranks = {rank for path in paths for rank in path.ranks}
        is_culprit = ranks <= set(self._model.finding.culprits)
        return tag(
            "div.branch",
            tag("p.who", rank_sets.label(ranks), tag("em", "culprit") if is_culprit else None),
            tag("ol.stack", shared),
            (self._tree(way, depth) for step, way in ways.items() if step is not None),
        )

    def _step(self, frames: Stack) -> Element:
        last = frames[-1]
        if not last.library:
            text = (self._model.sources.text(last.file, last.line) or "").strip()
            return tag("li", self._name(last), tag("code", clip(text, 200)) if text else None)
        libraries = clip(", ".join(dict.fromkeys(frame.library for frame in frames)), 80)
        summary = f"{count_of(len(frames), 'frame')} of {libraries}, ending in {clip(last.function, 60)}"
        return tag(
            "li",
            tag("details", tag("summary", summary), tag("ol", (tag("li", self._name(f)) for f in frames))),
        )

    def _name(self, frame: Frame) -> Element:
        file = shortened(frame.file, self.cwd).rpartition("-packages/")[2]
        return tag("span", f"{clip(file, 200)}:{frame.line} ", tag("i", f"in {clip(frame.function, 80)}"))


def stack_of(model: PageModel, log: RankLog) -> tuple[str, Stack]:
    """The best that is known of a rank's main thread, with a title that says what it is. It may be empty."""
    pending = model.pending.get(log.rank)
    last = pending.call if pending else log.calls[-1] if log.calls else None
    if log.main_stack:
        return _LIVE, log.main_stack
    if log.failure and log.failure.stack:
        return _RAISED, log.failure.stack
    if last and (pending or not log.gone or log.died) and any(frame.line for frame in last.site.stack):
        return _RECORDED, last.site.stack
    return "", ()


def _steps(stack: Stack) -> tuple[Stack, ...]:
    steps: list[Stack] = []
    for is_library, run in itertools.groupby(stack[-_MOST_FRAMES:], key=lambda frame: bool(frame.library)):
        frames = tuple(run)
        steps += [frames] if is_library else [(frame,) for frame in frames]
    return tuple(steps)


def _ways(paths: list[_Path], depth: int) -> dict[object, list[_Path]]:
    ways: dict[object, list[_Path]] = {}
    for path in paths:
        step = tuple(frame.identity for frame in path.steps[depth]) if depth < len(path.steps) else None
        ways.setdefault(step, []).append(path)
    return ways

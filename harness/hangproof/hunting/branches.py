"""The conditions that guard a job's collectives: which ways they have gone, and which faults could turn them."""

from __future__ import annotations

import ast
import linecache
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from hangproof.frameworks import COLLECTIVE_METHODS
from hangproof.hunting.candidates import DISTURBANCES, FILE_POINTS, Target
from hangproof.model.frames import user_frames
from hangproof.model.history import History
from hangproof.model.paths import Line
from hangproof.source.guards import Guard, guards_in
from hangproof.source.inputs import Definitions, Inputs
from hangproof.source.syntax import parse

_MOST_FILES = 100


class Unturned(NamedTuple):
    guard: Guard
    always: bool | None  # the value of its condition. None for a handler, which never ran
    text: str


class Branches:
    def __init__(self, clean: History, targets: Sequence[Target]) -> None:
        """Learn them from a run with no fault."""
        self._ways: dict[Line, set[bool]] = {}
        self._ran: set[tuple[str, str]] = set()  # functions, each with its file
        self.add_run(clean)
        calls = (call for rank in clean.ranks for call in clean.specimens_of(rank))
        stacks = {call.site.stack for call in calls if call.op != "init_process_group"}
        made_at = {(frame.file, frame.line) for stack in stacks for frame in user_frames(stack)}
        self._sources = _read(sorted({file for file, _ in self._ran}))
        self._guards = guards_in(self._sources, made_at, COLLECTIVE_METHODS)
        definitions = Definitions(self._sources)
        self._distances: dict[Target, dict[Guard, int]] = {target: {} for target in targets}
        for guard in self._guards:
            inputs = definitions.inputs_of(guard)
            for target in targets:
                if (distance := min(_distances(target, inputs), default=None)) is not None:
                    self._distances[target][guard] = distance

    def add_run(self, history: History) -> bool:
        """Return whether any condition went a way that it had not gone before."""
        before = sum(map(len, self._ways.values()))
        for log in history.ranks.values():
            frames = [frame for site in log.visits for frame in user_frames(site.stack)]
            for turn in log.path.first_turns:
                self._ways.setdefault(turn.way.line, set()).add(turn.way.taken)
                frames.append(turn.way.frame)
            self._ran.update((frame.file, frame.function) for frame in frames)
        return sum(map(len, self._ways.values())) > before

    @property
    def are_recorded(self) -> bool:
        """Whether the runs had probes, or needed none."""
        return bool(self._ways) or not self._guards

    def unturned(self) -> list[Unturned]:
        """The guards that a run has reached, and that have gone one way only, on every rank and in every run."""
        return [
            Unturned(
                guard,
                next(iter(self._ways.get((guard.file, guard.line), ())), None),
                self._sources[guard.file].split("\n")[guard.line - 1].strip(),
            )
            for guard in self._guards
            if self.are_recorded and self._is_unturned(guard)
        ]

    def feeds_a_guard(self, target: Target) -> bool:
        return bool(self._distances[target])

    def may_turn(self, target: Target) -> bool:
        """Whether the target feeds a guard that is still unturned."""
        return any(map(self._is_unturned, self._distances[target]))

    def priority(self, target: Target) -> tuple[int, int]:
        """Lowest first: what feeds an unturned guard, then what feeds any other, each by how directly it does."""
        distances = self._distances[target].items()
        return min(((int(not self._is_unturned(guard)), steps) for guard, steps in distances), default=(2, 0))

    def _is_unturned(self, guard: Guard) -> bool:
        ways = self._ways.get((guard.file, guard.line), ())
        if guard.kind == "handler":
            return not ways and (guard.file, guard.function) in self._ran
        return guard.kind == "branch" and len(ways) == 1


def _distances(target: Target, inputs: Inputs) -> Iterator[int]:
    """For each way in which the target's fault reaches a condition, the number of steps that it takes."""
    point, changes = target.place.point, DISTURBANCES[target.kind].changes
    lines = [(frame.file, frame.line) for frame in target.place.frames]
    is_a_race = changes == "order" and point in FILE_POINTS
    found: list[int | None] = []
    if changes == "values" or is_a_race:
        found += map(inputs.values.get, lines)
    if changes == "errors" or is_a_race:
        found += map(inputs.errors.get, lines)
    if changes == "values" and point.startswith("metric="):
        found.append(inputs.strings.get(point.removeprefix("metric=")))
    if changes == "values" and point == "batch":
        found.append(inputs.arguments)
    if changes == "time":
        found.append(inputs.clock)
    return (distance for distance in found if distance is not None)


def _read(files: Sequence[str]) -> dict[str, str]:
    """These files, and the modules beside them that they import, which may not have run a line yet."""
    sources: dict[str, str] = {}
    todo, folders = deque(files), list(dict.fromkeys(map(os.path.dirname, files)))
    while todo and len(sources) < _MOST_FILES:
        if (file := todo.popleft()) not in sources:
            linecache.checkcache(file)
            sources[file] = "".join(linecache.getlines(file))
            todo += _imported_by(sources[file], [os.path.dirname(file), *folders])
    return sources


def _imported_by(source: str, folders: Iterable[str]) -> list[str]:
    modules = []
    for node in ast.walk(parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = getattr(node, "module", None) or ""
            modules += [package, *(f"{package}.{alias.name}".lstrip(".") for alias in node.names)]
    paths = (os.path.join(folder, *module.split(".")) for folder in folders for module in modules if module)
    return [file for path in paths for file in (f"{path}.py", f"{path}/__init__.py") if os.path.isfile(file)]

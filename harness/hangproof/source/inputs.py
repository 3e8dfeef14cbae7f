"""What a condition is computed from, as far as the names in the user's files show.

Variables are matched by name within a file, and attributes and functions by name across files. That finds too much
rather than too little, which is right for putting a hunt's trials in order.
"""

from __future__ import annotations

import ast
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from hangproof.model.paths import Line
from hangproof.source.guards import Guard
from hangproof.source.syntax import called_name, parse

_MOST_STEPS = 6
_CLOCKS = ("time", "monotonic", "perf_counter", "now", "utcnow")
_COLLECTING = ("append", "extend", "add", "update", "setdefault")
Key = tuple[str, str]  # a file and a variable; or "." and an attribute; or "()" and a function


class _Input(NamedTuple):
    file: str
    node: ast.expr | ast.Try  # a value, or the statement whose exceptions lead to a handler


@dataclass
class Inputs:
    """Each has the number of assignments and calls between it and the condition."""

    values: dict[Line, int] = field(default_factory=dict)  # lines that compute it
    errors: dict[Line, int] = field(default_factory=dict)  # lines at which an exception changes it
    strings: dict[str, int] = field(default_factory=dict)  # such as the name of a metric
    clock: int | None = None
    arguments: int | None = None  # of a function that only a framework calls, such as `training_step`


class Definitions:
    """Where each name of some files gets its value."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        self._definitions: dict[Key, list[_Input]] = defaultdict(list)
        self._conditions: dict[Line, _Input] = {}
        self._uncalled: set[Key] = set()  # the parameters of functions that these files never call
        self._calls: dict[str, list[tuple[str, ast.Call]]] = defaultdict(list)
        trees = {file: parse(source) for file, source in sources.items()}
        for file, tree in trees.items():
            for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
                self._calls[called_name(call)].append((file, call))
        for file, tree in trees.items():
            self._add_file(file, tree)

    def inputs_of(self, guard: Guard) -> Inputs:
        found, start = Inputs(), self._conditions.get((guard.file, guard.line))
        todo, followed = deque([(start, 0)] if start else []), set[Key]()
        while todo:
            (file, node), steps = todo.popleft()
            if isinstance(node, ast.Try):
                for line in range(node.lineno, (node.body[-1].end_lineno or 0) + 1):
                    found.errors.setdefault((file, line), steps)
                continue
            _note(found, file, node, steps)
            keys = [key for key in _keys_read(file, node) if key not in followed]
            followed.update(keys)
            if found.arguments is None and not self._uncalled.isdisjoint(keys):
                found.arguments = steps + 1
            if steps < _MOST_STEPS:
                todo += [(each, steps + 1) for key in keys for each in self._definitions.get(key, ())]
        return found

    def _add_file(self, file: str, tree: ast.Module) -> None:
        # Each node comes with its function, and with what decides whether it runs: a flag depends on that too.
        todo: list[tuple[ast.AST, str, list[_Input]]] = [(tree, "", [])]
        while todo:
            node, function, deciding = todo.pop()
            for key, value in _assignments(file, node, function):
                self._definitions[key] += [_Input(file, value), *deciding]
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                function, deciding = node.name, []
                self._add_parameters(file, node)
            elif isinstance(node, ast.If | ast.While | ast.IfExp):
                deciding = [_Input(file, node.test)]
                self._conditions.setdefault((file, node.lineno), deciding[0])
            elif isinstance(node, ast.For | ast.comprehension):
                self._conditions.setdefault((file, node.iter.lineno), _Input(file, node.iter))
            elif isinstance(node, ast.Try):
                deciding = [_Input(file, node), *deciding[-1:]]
                self._conditions.update({(file, handler.lineno): deciding[0] for handler in node.handlers})
            elif isinstance(node, ast.Expr) and isinstance(node.value, ast.BoolOp):  # `is_best and save()`
                self._conditions.setdefault((file, node.lineno), _Input(file, node.value))
            todo += [(child, function, deciding) for child in ast.iter_child_nodes(node)]

    def _add_parameters(self, file: str, function: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        names = [each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)]
        names = [name for name in names if name not in ("self", "cls")]
        if not function.name.startswith("__") and not self._calls.get(function.name):
            self._uncalled.update((file, name) for name in names)
        for caller, call in self._calls.get(function.name, ()):
            given = [
                *zip(names, call.args, strict=False),
                *((each.arg, each.value) for each in call.keywords),
            ]
            for name, value in given:
                self._definitions[file, name or ""].append(_Input(caller, value))


def _note(found: Inputs, file: str, value: ast.expr, steps: int) -> None:
    for line in range(value.lineno, (value.end_lineno or 0) + 1):
        found.values.setdefault((file, line), steps)
    for node in ast.walk(value):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            found.strings.setdefault(node.value, steps)
        elif found.clock is None and called_name(node).removesuffix("_ns") in _CLOCKS:
            found.clock = steps


def _assignments(file: str, node: ast.AST, function: str) -> Iterator[tuple[Key, ast.expr]]:
    """The names to which this node gives a value, or whose value it adds to."""
    targets: list[ast.expr] = []
    match node:
        case ast.Return(value=ast.expr() as value) | ast.Yield(value=ast.expr() as value):
            yield ("()", function), value
        case ast.Assign(value=value):
            targets = node.targets
        case (
            ast.AugAssign(value=value) | ast.AnnAssign(value=ast.expr() as value) | ast.NamedExpr(value=value)
        ):
            targets = [node.target]
        case ast.For(iter=value) | ast.comprehension(iter=value):
            targets = [node.target]
        case ast.withitem(context_expr=value, optional_vars=ast.expr() as target):
            targets = [target]
        case ast.Call(func=ast.Attribute(value=owner, attr=method)) if method in _COLLECTING:
            targets, value = [owner], node
    for target in targets:
        yield from ((key, value) for key in _keys_written(file, target))


def _keys_written(file: str, target: ast.expr) -> list[Key]:
    match target:
        case ast.Name():
            return [(file, target.id)]
        case ast.Attribute():
            return [(".", target.attr)]
        case ast.Subscript() | ast.Starred():
            return _keys_written(file, target.value)
        case ast.Tuple() | ast.List():
            return [key for part in target.elts for key in _keys_written(file, part)]
        case _:
            return []


def _keys_read(file: str, value: ast.expr) -> Iterator[Key]:
    for node in ast.walk(value):
        if isinstance(node, ast.Name):
            yield from ((file, node.id), ("()", node.id))
        elif isinstance(node, ast.Attribute):
            yield from ((".", node.attr), ("()", node.attr))  # the second may be a property

"""The branches, loops and handlers of the user's files that decide whether a collective is made."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Literal, NamedTuple

from hangproof.model.operations import is_named_like_a_collective
from hangproof.model.paths import Line
from hangproof.source.controls import controls_of
from hangproof.source.syntax import called_name, functions_around, parse, spans

# `gather`, `reduce` and `send` mean other things too, so those count only on these objects.
_OWNERS = ("dist", "distributed", "accelerator", "fabric", "strategy")
_PLAIN_NAMES = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "barrier", "broadcast_object")


class Guard(NamedTuple):
    file: str
    line: int  # of the `if`, the loop or the `except`
    function: str
    kind: Literal["branch", "loop", "comprehension", "handler"]


def guards_in(sources: Mapping[str, str], made_at: Collection[Line], methods: Collection[str]) -> list[Guard]:
    """`made_at` has the lines below which a run made a collective, and `methods` the frameworks' calls that make one.

    A call that no run has reached is known only by its name, or by that of the user's function around it.
    """
    lines: dict[str, set[int]] = defaultdict(set)
    for file, line in _collective_lines(sources, made_at, methods):
        lines[file].add(line)
    found = [guard for file in lines for guard in _guards_of(file, sources[file], lines[file])]
    return sorted(set(found))


def _collective_lines(
    sources: Mapping[str, str], made_at: Collection[Line], methods: Collection[str]
) -> set[Line]:
    found = {(file, line) for file, line in made_at if file in sources}
    callers: dict[str, list[Line]] = defaultdict(list)
    for file, source in sources.items():
        for call in (node for node in ast.walk(parse(source)) if isinstance(node, ast.Call)):
            callers[called_name(call)].append((file, call.lineno))
            if _is_a_collective(call, methods):
                found.add((file, call.lineno))
    todo = list(found)
    while todo:
        file, line = todo.pop()
        for function in functions_around(parse(sources[file]), line)[-1:]:
            new = set() if function.name.startswith("__") else set(callers.pop(function.name, ())) - found
            found |= new
            todo += new
    return found


def _is_a_collective(call: ast.Call, methods: Collection[str]) -> bool:
    name, owner = called_name(call), getattr(call.func, "value", None)
    is_on_a_group = (getattr(owner, "attr", None) or getattr(owner, "id", "")) in _OWNERS
    return (
        name in methods
        or name.startswith(_PLAIN_NAMES)
        or (is_on_a_group and is_named_like_a_collective(name))
    )


def _guards_of(file: str, source: str, lines: set[int]) -> Iterator[Guard]:
    tree = parse(source)

    def guard(line: int, kind: Literal["branch", "loop", "comprehension", "handler"]) -> Guard:
        functions = functions_around(tree, line)
        return Guard(file, line, functions[-1].name if functions else "<module>", kind)

    tries = [node for node in ast.walk(tree) if isinstance(node, ast.Try)]
    handlers = {handler.lineno for statement in tries for handler in statement.handlers}
    # A rank that raises fails openly, and `if __name__ == "__main__"` has only one way.
    controls = [control for line in lines for control in controls_of(source, line) if control.exit != "raise"]
    entries = {
        node.lineno for node in tree.body if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
    }
    for control in controls:
        if control.header not in handlers | entries:
            yield guard(control.header, control.kind)
    deciding = lines | {control.exit_line for control in controls if control.exit}
    for statement in tries:
        for handler in statement.handlers:
            parts = (statement.body, statement.orelse, handler.body)
            holds_one = any(spans(part, line) for part in parts for line in lines)
            if any(spans(handler.body, line) for line in deciding) or (holds_one and _may_go_on(handler)):
                yield guard(handler.lineno, "handler")


def _may_go_on(handler: ast.ExceptHandler) -> bool:
    jumps = any(isinstance(node, ast.Return | ast.Continue | ast.Break) for node in ast.walk(handler))
    return jumps or not isinstance(handler.body[-1], ast.Raise)

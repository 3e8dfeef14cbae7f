"""Find loops in which a key says what each call carries. Only the structure of the source is read."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hangproof.source.syntax import SCOPES, names_in, parse

_COUNTING = ("range", "enumerate", "zip")


class Key(NamedTuple):
    variable: str
    within: tuple[str, ...] = ()  # for a loop over a dict's values: the dict, as a name and its attributes


def key_of_loop(source: str, line: int) -> Key | None:
    """The variable of the innermost loop around this line whose result is filed under that variable.

    A loop over files or batches has none: each rank may take those in an order of its own.
    """
    around = list(_around(parse(source), line))
    for node in reversed(around):
        if isinstance(node, SCOPES):
            return None
        if isinstance(node, ast.DictComp):
            key, _ = _variables(node.generators[-1])
            if key and key in names_in(node.key) and _spans(node.value, line):
                return Key(key)
        elif isinstance(node, ast.ListComp) and isinstance(node.elt, ast.Call) and _spans(node.elt, line):
            if found := _key(node.generators[-1], [ast.copy_location(ast.Expr(node.elt), node.elt)], line):
                return found
        elif isinstance(node, ast.For):
            body = [inner for inner in ast.walk(node) if isinstance(inner, (ast.Assign, ast.Expr))]
            if found := _key(node, body, line):
                return found
    return None


def _key(loop: ast.For | ast.comprehension, body: list[ast.Assign | ast.Expr], line: int) -> Key | None:
    call = next((statement for statement in body if _spans(statement, line)), None)
    key, value = _variables(loop)
    within = _dict_of_values(loop.iter)
    if call is None or not key or not _is_filed(body, call, *(("", key) if within else (key, value))):
        return None
    return Key(key, within)


def _dict_of_values(iterable: ast.expr) -> tuple[str, ...]:
    path: list[str] = []
    node = getattr(iterable, "func", None)
    while isinstance(node, ast.Attribute):
        path.insert(0, node.attr)
        node = node.value
    return (node.id, *path[:-1]) if isinstance(node, ast.Name) and path[-1:] == ["values"] else ()


def _is_filed(statements: list[ast.Assign | ast.Expr], call: ast.stmt, key: str, value: str) -> bool:
    def is_entry(node: ast.AST) -> bool:
        if isinstance(node, ast.Call) and names_in(node.func) == {"getattr"}:
            return key in names_in(*node.args[1:2])
        if isinstance(node, ast.Subscript):
            return key in names_in(node.slice)
        return isinstance(node, ast.Name) and node.id == value

    functions = {name for node in ast.walk(call) if isinstance(node, ast.Call) for name in _root(node.func)}
    carried = names_in(call) - functions - {key}
    sources = [
        s.value
        for s in statements
        if isinstance(s, ast.Assign) and s.lineno < call.lineno and carried & names_in(*s.targets)
    ]
    uses = [s for s in statements if s.lineno >= call.lineno and carried & names_in(s.value)]
    arguments = [argument for node in ast.walk(call) if isinstance(node, ast.Call) for argument in node.args]
    in_place = isinstance(call, ast.Expr) and any(map(is_entry, [*arguments, *sources]))
    stored = any(isinstance(s, ast.Assign) and any(map(is_entry, s.targets)) for s in uses)
    drawn = any(is_entry(node) for origin in (call, *sources) for node in ast.walk(origin))
    shown = any(key in names_in(*_arguments(s)) for s in uses if isinstance(s, ast.Expr))
    return in_place or stored or (drawn and shown)


def _variables(loop: ast.For | ast.comprehension) -> tuple[str, str]:
    """The key and the value of `for key in ...` or `for key, value in ....items()`."""
    target, calls = loop.target, [node.func for node in ast.walk(loop.iter) if isinstance(node, ast.Call)]
    if isinstance(target, ast.Name):
        counts = any(isinstance(function, ast.Name) and function.id in _COUNTING for function in calls)
        return "" if counts else target.id, ""
    parts = [part.id for part in getattr(target, "elts", []) if isinstance(part, ast.Name)]
    has_items = any(isinstance(function, ast.Attribute) and function.attr == "items" for function in calls)
    return (parts[0], parts[1]) if has_items and len(parts) == 2 else ("", "")


def _arguments(statement: ast.Expr) -> list[ast.AST]:
    """Those of a call such as `print(key, x)` or `log({key: x})`, but not a lookup by the key."""
    call = statement.value
    given = [*call.args, *call.keywords] if isinstance(call, ast.Call) else []
    return [argument for argument in given if not isinstance(argument, (ast.Subscript, ast.Call))]


def _root(function: ast.expr) -> Iterable[str]:
    while isinstance(function, ast.Attribute):
        function = function.value
    return [function.id] if isinstance(function, ast.Name) else []


def _spans(node: ast.AST, line: int) -> bool:
    return bool(getattr(node, "lineno", 0) <= line <= (getattr(node, "end_lineno", None) or 0))


def _around(tree: ast.AST, line: int) -> Iterator[ast.AST]:
    """Outermost first. Without recursion, as each `elif` of a chain is nested in the one before."""
    todo = [tree]
    while todo:
        yield (node := todo.pop())
        children = [c for c in ast.iter_child_nodes(node) if _spans(c, line) or not hasattr(c, "lineno")]
        todo += reversed(children)

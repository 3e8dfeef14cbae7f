"""Put probes into a module's syntax tree, one on each way of its conditions and loops.

A probe is the comparison `N < 0`, with a large constant N. It adds no name and no jump, and moves no line, so
coverage and debuggers see the module as it was written. rank/paths/ replaces each N by an object that records.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from hangproof.source.syntax import COMPREHENSIONS, SCOPES, has_a_call

FIRST_CONSTANT = int.from_bytes(b"hangproof", "big") << 32
_MOST_NAMES = 6
_CHANGING_METHODS = frozenset("append extend insert add update setdefault pop remove discard clear".split())
_CHANGES = (
    ast.Assign,
    ast.AugAssign,
    ast.AnnAssign,
    ast.Delete,
    ast.Return,
    ast.Continue,
    ast.Break,
    ast.Yield,
)

# A variable, and then attributes or constant keys: `self.losses["box"]` is ("self", ".losses", "[box").
Reference = tuple[str, ...]

Probed = ast.stmt | ast.expr | ast.ExceptHandler
Node = TypeVar("Node", ast.stmt, ast.expr)


class Way(NamedTuple):
    """What a probe stands for. It is stored with `marshal`, as a plain tuple."""

    line: int
    kind: str  # "branch", "loop", "comprehension", or "handler" for an `except`
    taken: bool  # the condition was true, or the loop made another pass
    references: tuple[Reference, ...]  # what the condition reads
    changes_data: bool  # one of its ways assigns or jumps, and so may matter later
    is_a_for_pass: bool = False  # what it reads was evaluated once, before the first


def add_probes(tree: ast.Module) -> list[Way]:
    """Change the tree in place. The probe whose constant is `FIRST_CONSTANT + n` stands for way n."""
    ways: list[Way] = []
    lines: set[int] = set()  # a line names its condition, so each has at most one

    def probe(way: Way, at: Probed) -> ast.expr:
        ways.append(way)
        constants = [ast.Constant(FIRST_CONSTANT + len(ways) - 1), ast.Constant(0)]
        return _placed(ast.Compare(constants[0], [ast.Lt()], [constants[1]]), at, *constants)

    for parent, node, assigned in list(_conditions(tree)):
        if node.lineno in lines:
            continue
        lines.add(node.lineno)
        if isinstance(node, ast.If | ast.While | ast.For | ast.AsyncFor):
            condition = node.test if isinstance(node, ast.If | ast.While) else node.iter
            kind, changes = ("branch", _changes_data(node)) if isinstance(node, ast.If) else ("loop", False)
            way = Way(node.lineno, kind, True, _references(condition, assigned), changes)
            for body, taken in ((node.body, True), (node.orelse, False)):
                at = body[0] if body else node
                own = way._replace(taken=taken, is_a_for_pass=taken and isinstance(node, ast.For))
                body.insert(0, _placed(ast.Expr(probe(own, at)), at))
        elif isinstance(node, ast.ExceptHandler):
            way, at = Way(node.lineno, "handler", True, (), False), node.body[0]
            node.body.insert(0, _placed(ast.Expr(probe(way, at)), at))
        elif isinstance(node, ast.IfExp):
            way = Way(node.lineno, "branch", True, _references(node.test, assigned), True)
            node.body = _after(probe(way, node.body), node.body)
            node.orelse = _after(probe(way._replace(taken=False), node.orelse), node.orelse)
        elif isinstance(node, COMPREHENSIONS):
            # Only its start: its passes are often a job's hottest code.
            way = Way(
                node.lineno, "comprehension", True, _references(node.generators[0].iter, assigned), False
            )
            _replace(parent, node, _after(probe(way, node), node))
    return ways


def _conditions(tree: ast.Module) -> Iterator[tuple[ast.AST, Probed, dict[str, ast.expr]]]:
    """In source order, each with its parent and the latest value of each variable of its function.

    Without recursion, as each `elif` of a chain is nested in the one before.
    """
    todo: list[tuple[ast.AST, ast.AST, dict[str, ast.expr]]] = [(tree, tree, {})]
    while todo:
        parent, node, assigned = todo.pop()
        if isinstance(node, ast.If | ast.While | ast.For | ast.AsyncFor | ast.ExceptHandler) or (
            isinstance(node, (ast.IfExp, *COMPREHENSIONS)) and has_a_call(node)
        ):
            yield parent, node, dict(assigned)
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            assigned[node.targets[0].id] = node.value
        inner = {} if isinstance(node, SCOPES) else assigned
        todo += [(node, child, inner) for child in reversed(list(_children(node)))]


def _children(node: ast.AST) -> Iterator[ast.AST]:
    """pytest and Dynamo read the shape of an `assert`, and an annotation may be kept as text."""
    if not isinstance(node, (ast.Assert, ast.arguments, *COMPREHENSIONS)):
        annotation = getattr(node, "annotation", None) or getattr(node, "returns", None)
        yield from (child for child in ast.iter_child_nodes(node) if child is not annotation)


def _references(condition: ast.expr, assigned: dict[str, ast.expr]) -> tuple[Reference, ...]:
    """Those in the condition, then those that its flags were computed from, as in `is_best = loss < best`."""
    found = list(_references_in(condition))
    for name, *_ in list(found):
        if isinstance(value := assigned.get(name), ast.Compare | ast.BoolOp | ast.UnaryOp):
            found += _references_in(value)
    return tuple(dict.fromkeys(found))[:_MOST_NAMES]


def _references_in(expression: ast.expr) -> Iterator[Reference]:
    todo: list[ast.AST] = [expression]
    while todo:
        node = todo.pop()
        if reference := _reference(node):
            yield reference
        elif not isinstance(node, ast.Lambda):
            called = node.func if isinstance(node, ast.Call) else None
            children = [child for child in ast.iter_child_nodes(node) if child is not called]
            children += [called.value] if isinstance(called, ast.Attribute) else []
            todo += reversed(children)


def _reference(node: ast.AST) -> Reference | None:
    steps: list[str] = []
    while not isinstance(node, ast.Name):
        if isinstance(node, ast.Attribute):
            steps.append(f".{node.attr}")
        elif isinstance(node, ast.Subscript) and type(key := getattr(node.slice, "value", None)) is str:
            steps.append(f"[{key}")
        else:
            return None
        node = node.value
    return (node.id, *reversed(steps))


def _changes_data(statement: ast.If) -> bool:
    is_chain = len(statement.orelse) == 1 and isinstance(statement.orelse[0], ast.If)
    nodes = (node for inner in statement.body + statement.orelse * (not is_chain) for node in ast.walk(inner))
    return any(isinstance(node, _CHANGES) or getattr(node, "attr", "") in _CHANGING_METHODS for node in nodes)


def _after(probe: ast.expr, value: ast.expr) -> ast.expr:
    """An expression with the same value, as a probe is false."""
    return _placed(ast.BoolOp(ast.Or(), [probe, value]), value)


def _replace(parent: ast.AST, old: ast.expr, new: ast.expr) -> None:
    for name, field in ast.iter_fields(parent):
        if field is old:
            setattr(parent, name, new)
        elif isinstance(field, list):
            field[:] = [new if item is old else item for item in field]


def _placed(node: Node, at: Probed, *parts: ast.expr) -> Node:
    for each in list[ast.stmt | ast.expr]([node, *parts]):
        each.lineno = each.end_lineno = at.lineno
        each.col_offset = each.end_col_offset = at.col_offset
    return node

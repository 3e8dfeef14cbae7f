"""The control flow around a line of source: which loops and conditions decide whether it runs."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Literal

from hangproof.model.source import Block
from hangproof.source.syntax import SCOPES, parse

_LOOPS = (ast.For, ast.AsyncFor, ast.While)


def blocks_around(source: str, line: int) -> tuple[Block, ...]:
    found: list[Block] = []
    statements = parse(source).body
    while statement := next((s for s in statements if _spans([s], line)), None):
        end = statements[-1].end_lineno or line
        found += [
            Block("jump", s.lineno, (s.end_lineno or s.lineno) + 1, end, _negate(_special(s)), _catches(s))
            for s in statements[: statements.index(statement)]
            if not isinstance(s, SCOPES) and _jumps(s)
        ]
        block, statements = next(
            ((block, body) for block, body in _bodies(statement) if _spans(body, line)), (None, [])
        )
        if isinstance(statement, _LOOPS) and not _spans(statement.orelse, line):
            last = statement.body[-1].end_lineno or line
            found.append(
                Block(
                    "loop", statement.lineno, statement.lineno, last, is_open_ended=_is_open_ended(statement)
                )
            )
        elif isinstance(statement, SCOPES) and statements:
            found.clear()
        elif block:
            found.append(block)
    return tuple(found)


def _is_open_ended(loop: ast.For | ast.AsyncFor | ast.While) -> bool:
    if isinstance(loop, ast.While):
        return True
    return _called_name(loop.iter) in ("count", "cycle", "repeat")  # those of itertools


def _called_name(expression: ast.expr) -> str:
    function = getattr(expression, "func", None)
    return str(getattr(function, "attr", None) or getattr(function, "id", ""))


def _spans(body: list[ast.stmt], line: int) -> bool:
    return bool(body) and body[0].lineno <= line <= (body[-1].end_lineno or line)


def _bodies(statement: ast.stmt) -> Iterator[tuple[Block | None, list[ast.stmt]]]:
    def block(kind: Literal["branch", "jump"], body: list[ast.stmt], special: bool | None = None) -> Block:
        return Block(kind, statement.lineno, body[0].lineno, body[-1].end_lineno or 0, special)

    if isinstance(statement, ast.If):
        yield block("branch", statement.body, _special(statement)), statement.body
        if statement.orelse:
            yield block("branch", statement.orelse, _negate(_special(statement))), statement.orelse
        return
    handlers = getattr(statement, "handlers", [])
    for case in [*handlers, *getattr(statement, "cases", [])]:
        yield block("branch", case.body), case.body
    for name in ("body", "orelse", "finalbody"):
        if body := getattr(statement, name, None):
            guarded = (handlers or _catches(statement)) and name != "finalbody"
            yield (
                (block("jump", body, False)._replace(catches=_catches(statement)) if guarded else None),
                body,
            )


def _catches(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.With):
        return any(_called_name(item.context_expr) == "suppress" for item in statement.items)
    return any(not isinstance(handler.body[-1], ast.Raise) for handler in getattr(statement, "handlers", []))


def _special(statement: ast.stmt) -> bool | None:
    """Whether an `if` singles out one value. Only the operator is read, never a name."""
    test = statement.test if isinstance(statement, ast.If) else None
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        test = next((part for part in test.values if _compares(part, ast.Eq)), None)
    if _compares(test, ast.Eq):
        return True
    return False if _compares(test, ast.NotEq) else None


def _compares(test: ast.expr | None, operator: type[ast.cmpop]) -> bool:
    return isinstance(test, ast.Compare) and isinstance(test.ops[0], operator)


def _negate(special: bool | None) -> bool | None:
    return None if special is None else not special


def _jumps(statement: ast.stmt) -> bool:
    """Without recursion, as each `elif` of a chain is nested in the one before."""
    todo: list[tuple[ast.AST, bool]] = [(statement, False)]
    while todo:
        node, in_own_loop = todo.pop()
        if isinstance(node, ast.Return) or (isinstance(node, ast.Continue | ast.Break) and not in_own_loop):
            return True
        inner = in_own_loop or isinstance(node, _LOOPS)
        todo += [(child, inner) for child in ast.iter_child_nodes(node) if not isinstance(child, SCOPES)]
    return False

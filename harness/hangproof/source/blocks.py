"""The control flow around a line of source: which loops and conditions decide whether it runs."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Literal

from hangproof.model.source import Block
from hangproof.source.syntax import COMPREHENSIONS, SCOPES, called_name, has_a_call, names_in, parse, spans

_LOOPS = (ast.For, ast.AsyncFor, ast.While)


def blocks_around(source: str, line: int) -> tuple[Block, ...]:
    found: list[Block] = []
    statements, around = parse(source).body, None
    while statement := next((s for s in statements if spans([s], line)), None):
        end = statements[-1].end_lineno or line
        found += [
            Block("jump", s.lineno, (s.end_lineno or s.lineno) + 1, end, _catches(s))
            for s in statements[: statements.index(statement)]
            if not isinstance(s, SCOPES) and _jumps(s)
        ]
        block, statements = next(
            ((block, body) for block, body in _bodies(statement) if spans(body, line)), (None, [])
        )
        if isinstance(statement, _LOOPS) and not spans(statement.orelse, line):
            last, around = statement.body[-1].end_lineno or line, statement
            found.append(
                Block(
                    "loop", statement.lineno, statement.lineno, last, is_open_ended=_is_open_ended(statement)
                )
            )
        elif isinstance(statement, SCOPES) and statements:
            found, around = [], None
        elif block:
            found.append(block._replace(is_retried=block.catches and _retries(around, statement)))
        elif not statements and (loop := comprehension_at(statement, line)):
            found.append(Block("loop", loop.lineno, loop.lineno, loop.end_lineno or line))
    return tuple(found)


def comprehension_at(statement: ast.stmt, line: int) -> ast.expr | None:
    """One that makes calls in each pass, in a statement that has no body."""
    for node in ast.walk(statement) if not hasattr(statement, "body") else ():
        if isinstance(node, COMPREHENSIONS) and spans([node], line):
            parts = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
            if any(map(has_a_call, parts)):
                return node
    return None


def _retries(loop: ast.stmt | None, attempt: ast.stmt) -> bool:
    """Whether the loop ends once its `try` has succeeded: by a jump, or by a flag that the `try` sets."""
    if not isinstance(loop, _LOOPS):
        return False
    on_success = [*getattr(attempt, "body", ()), *getattr(attempt, "orelse", ())]
    if isinstance(on_success[-1], ast.Break | ast.Return) or isinstance(
        loop.body[-1], ast.Break | ast.Return
    ):
        return True
    assigned = [target for each in on_success if isinstance(each, ast.Assign) for target in each.targets]
    return isinstance(loop, ast.While) and bool(names_in(loop.test) & names_in(*assigned))


def _is_open_ended(loop: ast.For | ast.AsyncFor | ast.While) -> bool:
    if isinstance(loop, ast.While):
        return True
    return called_name(loop.iter) in ("count", "cycle", "repeat")  # those of itertools


def _bodies(statement: ast.stmt) -> Iterator[tuple[Block | None, list[ast.stmt]]]:
    def block(kind: Literal["branch", "jump"], body: list[ast.stmt]) -> Block:
        return Block(kind, statement.lineno, body[0].lineno, body[-1].end_lineno or 0)

    if isinstance(statement, ast.If):
        yield block("branch", statement.body), statement.body
        if statement.orelse:
            yield block("branch", statement.orelse), statement.orelse
        return
    handlers = getattr(statement, "handlers", [])
    for case in [*handlers, *getattr(statement, "cases", [])]:
        yield block("branch", case.body), case.body
    for name in ("body", "orelse", "finalbody"):
        if body := getattr(statement, name, None):
            guarded = (handlers or _catches(statement)) and name != "finalbody"
            yield (
                (block("jump", body)._replace(catches=_catches(statement)) if guarded else None),
                body,
            )


def _catches(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.With):
        return any(called_name(item.context_expr) == "suppress" for item in statement.items)
    return any(not isinstance(handler.body[-1], ast.Raise) for handler in getattr(statement, "handlers", []))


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

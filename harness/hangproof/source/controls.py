"""The conditions that decide whether a line runs: those around it, and those that lead to a jump past it."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from hangproof.model.source import Control
from hangproof.source.blocks import comprehension_at
from hangproof.source.rank_conditions import is_about_rank, is_the_same_everywhere
from hangproof.source.syntax import SCOPES, called_name, functions_around, names_in, parse, spans

Loop = ast.For | ast.AsyncFor | ast.While
_MOST_NESTED = 8  # conditions around one jump. Those further out are the earlier arms of an `elif`


class _Inside(NamedTuple):
    """The body of a loop, or one arm of an `if`."""

    statement: ast.If | Loop
    way: bool

    def holds(self, line: int) -> bool:
        return spans(self.statement.body if self.way else self.statement.orelse, line)


def controls_of(source: str, line: int) -> tuple[Control, ...]:
    tree = parse(source)
    statements = list(_statements([tree, *functions_around(tree, line)][-1].body))
    own, around = next((each for each in reversed(statements) if spans([each[0]], line)), (None, ()))
    loops = [part.statement for part in around if not isinstance(part.statement, ast.If)]

    def control(statement: ast.If | Loop, misses_if: bool) -> Control:
        loop = next((loop for loop in reversed(loops) if spans(loop.body, statement.lineno)), None)
        if not isinstance(statement, ast.If):
            return Control("loop", statement.lineno, False, statement.lineno, False, _has_a_start(statement))
        counters = names_in(loop.target) if isinstance(loop, ast.For) else set()
        facts = is_about_rank(tree, statement.test), not counters.isdisjoint(names_in(statement.test))
        return Control("branch", statement.lineno, misses_if, loop.lineno if loop else 0, *facts)

    found = [control(part.statement, not part.way) for part in around]
    for statement, inside in statements:
        if (jump := _jump(statement)) and _leads_past(statement, inside, line):
            if handler := _handler_of(statement, statements):
                loop_header = next((each.lineno for each in reversed(loops) if spans(each.body, handler)), 0)
                found.append(
                    Control(
                        "branch",
                        handler,
                        True,
                        loop_header,
                        False,
                        False,
                        jump,
                        statement.lineno,
                        handler,
                        True,
                    )
                )
                continue
            ways = [p for p in inside if isinstance(p.statement, ast.If) and not p.holds(line)][
                -_MOST_NESTED:
            ]
            for part in ways:
                last = {"last_header": ways[-1].statement.lineno, "last_way": ways[-1].way}
                found.append(
                    control(part.statement, part.way)._replace(exit=jump, exit_line=statement.lineno, **last)  # type: ignore[arg-type]
                )
    if own and (loop := comprehension_at(own, line)):
        found.append(Control("comprehension", loop.lineno, False, loop.lineno))
    elif isinstance(choice := getattr(own, "value", None), ast.IfExp):
        arms = [way for way, arm in ((True, choice.body), (False, choice.orelse)) if _calls_at(arm, line)]
        if len(arms) == 1:
            found.append(Control("branch", choice.lineno, not arms[0], 0, is_about_rank(tree, choice.test)))
    elif isinstance(own, ast.Expr) and isinstance(chain := own.value, ast.BoolOp):  # `is_main and save()`
        guard = ast.BoolOp(chain.op, chain.values[:-1])
        found.append(
            Control("branch", own.lineno, isinstance(chain.op, ast.Or), 0, is_about_rank(tree, guard))
        )
    tests = {each.lineno: each.test for each, _ in statements if isinstance(each, ast.If)}
    found = [
        each
        for each in found
        if each.header not in tests or not is_the_same_everywhere(tree, tests[each.header])
    ]
    return tuple(sorted(found, key=lambda each: (each.header, not each.exit)))


def _statements(body: list[ast.stmt]) -> Iterator[tuple[ast.stmt, tuple[_Inside, ...]]]:
    """Those of one function, each with what it is inside. Without recursion, as each `elif` nests in the last."""
    todo: list[tuple[ast.AST, tuple[_Inside, ...]]] = [(statement, ()) for statement in reversed(body)]
    while todo:
        node, inside = todo.pop()
        if isinstance(node, ast.stmt):
            yield node, inside
        if isinstance(node, ast.If | Loop):
            otherwise = (*inside, _Inside(node, False)) if isinstance(node, ast.If) else inside
            todo += [(inner, otherwise) for inner in reversed(node.orelse)]
            todo += [(inner, (*inside, _Inside(node, True))) for inner in reversed(node.body)]
        elif not isinstance(node, SCOPES):
            children = [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]
            todo += [(child, inside) for child in reversed(children)]


def _handler_of(jump: ast.stmt, statements: list[tuple[ast.stmt, tuple[_Inside, ...]]]) -> int:
    """The line of the `except` that ends in this jump, if one does."""
    handlers = (handler for statement, _ in statements for handler in getattr(statement, "handlers", ()))
    return next((handler.lineno for handler in handlers if handler.body[-1] is jump), 0)


def _jump(statement: ast.stmt) -> str:
    if isinstance(statement, ast.Return | ast.Break | ast.Continue | ast.Raise):
        return type(statement).__name__.lower()
    is_exit = isinstance(statement, ast.Expr) and called_name(statement.value) in ("exit", "_exit", "quit")
    return "exit" if is_exit else ""


def _leads_past(jump: ast.stmt, inside: tuple[_Inside, ...], line: int) -> bool:
    loops = [part for part in inside if not isinstance(part.statement, ast.If)]
    is_before = (jump.end_lineno or jump.lineno) < line
    if isinstance(jump, ast.Break | ast.Continue):
        return bool(loops) and loops[-1].holds(line) and (is_before or isinstance(jump, ast.Break))
    return is_before or (not spans([jump], line) and any(loop.holds(line) for loop in loops))


def _has_a_start(loop: Loop) -> bool:
    """As in `range(resumed_at, steps)` or `while step < steps`, where ranks may differ in where they begin."""
    if isinstance(loop, ast.While):
        return isinstance(loop.test, ast.Compare)
    ranges = (node for node in ast.walk(loop.iter) if isinstance(node, ast.Call))
    return any(
        called_name(call).endswith("range") and call.args[1:] and not isinstance(call.args[0], ast.Constant)
        for call in ranges
    )


def _calls_at(expression: ast.expr, line: int) -> bool:
    return any(isinstance(node, ast.Call) and spans([node], line) for node in ast.walk(expression))

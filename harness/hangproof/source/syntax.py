"""Parse the user's source, quietly and once."""

from __future__ import annotations

import ast
import functools
import warnings
from collections.abc import Sequence

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@functools.lru_cache(maxsize=32)
def parse(source: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ast.Module([], [])


def names_in(*nodes: ast.AST) -> set[str]:
    return {inner.id for node in nodes for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def has_a_call(node: ast.AST) -> bool:
    return any(isinstance(inner, ast.Call) for inner in ast.walk(node))


def called_name(expression: ast.AST) -> str:
    """`f` for `f()` and for `a.b.f()`; empty for anything but a call."""
    function = getattr(expression, "func", None)
    return str(getattr(function, "attr", None) or getattr(function, "id", ""))


def spans(body: Sequence[ast.stmt | ast.expr], line: int) -> bool:
    return bool(body) and body[0].lineno <= line <= (body[-1].end_lineno or line)


def functions_around(tree: ast.Module, line: int) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
    """The functions whose bodies hold the line, outermost first."""
    found, todo = [], list[ast.AST]([tree])
    while todo:
        node = todo.pop()
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and spans(node.body, line):
            found.append(node)
        inner = (child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr))
        todo += [child for child in inner if not isinstance(child, ast.stmt) or spans([child], line)]
    return found

"""Whether a function is a generic helper, which a report should look out of."""

from __future__ import annotations

import ast

from hangproof.model.operations import is_named_like_a_collective
from hangproof.model.source import Function
from hangproof.source.syntax import called_name, functions_around, names_in, parse, spans

Definition = ast.FunctionDef | ast.AsyncFunctionDef
_MOST_STATEMENTS = 30


def function_at(source: str, line: int) -> Function:
    functions = functions_around(parse(source), line)
    if not functions:
        return Function()
    function = functions[-1]
    nodes = list(ast.walk(function))
    calls = [node for node in nodes if isinstance(node, ast.Call) and spans([node], line)]
    given = {name for each in functions for name in _parameters(each)}
    is_context_manager = function.name in ("__enter__", "__exit__") or any(
        "contextmanager" in ast.unparse(decorator) for decorator in function.decorator_list
    )
    is_short = sum(isinstance(node, ast.stmt) for node in nodes) <= _MOST_STATEMENTS
    return Function(
        decorator=function.decorator_list[0].lineno if function.decorator_list else 0,
        is_short=is_short,
        only_passes_on=is_short and _has_no_other_effect(function, line) and _uses_its_input(function, calls),
        runs_callers_code=is_context_manager or any(_is_passed_through(call, given) for call in calls),
    )


def _parameters(function: Definition) -> set[str]:
    return {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)} - {"self", "cls"}


def _is_passed_through(call: ast.Call, given: set[str]) -> bool:
    """As in `function(*args)` or `callback()`. `model(batch)` may call a parameter too, but is a step of its own."""
    only_forwards = all(isinstance(argument, ast.Starred) for argument in call.args)
    forwards_all = any(keyword.arg is None for keyword in call.keywords) and bool(call.args)
    return isinstance(call.func, ast.Name) and call.func.id in given and (only_forwards or forwards_all)


def _has_no_other_effect(function: Definition, line: int) -> bool:
    """Each call whose result is dropped is a collective, or changes a tensor or a list in place.

    A function that decides on further collectives has logic of its own.
    """
    for branch in (
        node for node in ast.walk(function) if isinstance(node, ast.If) and not spans([node], line)
    ):
        if any(is_named_like_a_collective(called_name(node)) for node in ast.walk(branch)):
            return False
    statements = (
        node for node in ast.walk(function) if isinstance(node, ast.Expr) and not spans([node], line)
    )
    names = [called_name(statement.value) for statement in statements]
    harmless = ("", "append", "extend", "wait", "synchronize")
    return all(name in harmless or name.endswith("_") or is_named_like_a_collective(name) for name in names)


def _uses_its_input(function: Definition, calls: list[ast.Call]) -> bool:
    """Whether what it hands on comes from its parameters, and goes back to its caller. A barrier hands on nothing."""
    arguments = [argument for call in calls for argument in (*call.args, *(k.value for k in call.keywords))]
    if not any(call.args for call in calls):
        return True
    parameters = _parameters(function)
    derived = set(parameters)
    for node in sorted(ast.walk(function), key=lambda node: getattr(node, "lineno", 0)):
        if isinstance(node, ast.Assign) and derived & names_in(node.value):
            derived |= names_in(*node.targets)
        elif isinstance(node, ast.For) and derived & names_in(node.iter):
            derived |= names_in(node.target)
    returns = any(isinstance(node, ast.Return) and node.value for node in ast.walk(function))
    in_place = any(isinstance(each, ast.Name) and each.id in parameters for each in arguments)
    in_a_loop = any(
        isinstance(node, ast.For) and parameters & names_in(node.iter) for node in ast.walk(function)
    )
    starred = any(isinstance(each, ast.Starred) for each in arguments)
    return bool(derived & names_in(*arguments)) and (returns or in_place or in_a_loop or starred)

"""Whether a condition asks which rank this is, however it is spelled.

The only names that mean anything here are those by which torch, its launchers and the frameworks give the rank.
"""

from __future__ import annotations

import ast
import functools
import sys
from collections import defaultdict

from hangproof.source.syntax import called_name, names_in

_GIVE_THE_RANK = frozenset(
    "rank local_rank global_rank node_rank get_rank get_local_rank get_global_rank get_node_local_rank "
    "is_global_zero process_index local_process_index is_main_process is_local_main_process is_last_process "
    "is_world_process_zero is_local_process_zero RANK LOCAL_RANK SLURM_PROCID OMPI_COMM_WORLD_RANK".split()
)
_DESCRIBE_THE_JOB = frozenset(
    "get_world_size world_size num_processes is_initialized is_available WORLD_SIZE".split()
)


def is_about_rank(tree: ast.Module, condition: ast.expr) -> bool:
    return _asks(tree, condition, _GIVE_THE_RANK)


def is_the_same_everywhere(tree: ast.Module, condition: ast.expr) -> bool:
    """As the `if world_size == 1` that most helpers start with."""
    parts = condition.values if isinstance(condition, ast.BoolOp) else [condition]
    about_the_job = (_asks(tree, part, _DESCRIBE_THE_JOB) and len(names_in(part)) == 1 for part in parts)
    return all(about_the_job) and not is_about_rank(tree, condition)


def _asks(tree: ast.Module, condition: ast.expr, sources: frozenset[str]) -> bool:
    """Whether the condition's answer comes from one of these names."""
    definitions, imported = _definitions(tree)
    todo, followed = [condition], set[str]()
    while todo:
        node = todo.pop()
        name = called_name(node) or getattr(node, "attr", None) or getattr(node, "id", "")
        is_variable = isinstance(node, ast.Name) and name in definitions  # then its value decides
        if (name in sources and not is_variable) or (
            isinstance(node, ast.Constant) and node.value in sources
        ):
            return True
        is_unknown_call = (
            isinstance(node, ast.Call) and name not in definitions and name not in _DESCRIBE_THE_JOB
        )
        if sources is _GIVE_THE_RANK and is_unknown_call and _asks_another_module(node, imported):
            return True
        if name not in followed:
            followed.add(name)
            todo += definitions.get(name, ())
        todo += _parts(node, name)
    return False


def _asks_another_module(call: ast.expr, imported: set[str]) -> bool:
    """As in `utils.is_master()`. With no arguments, the answer is about the process and not about its data."""
    assert isinstance(call, ast.Call)
    owner = call.func.value if isinstance(call.func, ast.Attribute) else call.func
    return not call.args and not call.keywords and isinstance(owner, ast.Name) and owner.id in imported


def _parts(node: ast.expr, name: str) -> list[ast.expr]:
    """Those that make the whole a question about the rank, if they are one."""
    match node:
        case ast.BoolOp():
            return node.values
        case ast.UnaryOp():
            return [node.operand]
        case ast.Compare():
            return [node.left, *node.comparators]
        case ast.BinOp(op=ast.Mod()):
            return [node.left]
        case ast.IfExp():
            return [node.body, node.orelse]
        case ast.Subscript(slice=ast.Constant()):
            return [node.slice]
        case ast.Call() if name in ("int", "bool", "get", "getenv"):
            return node.args[:1]
    return []


@functools.lru_cache(maxsize=32)
def _definitions(tree: ast.Module) -> tuple[dict[str, list[ast.expr]], set[str]]:
    """What each name of the file is assigned or returns, and the names that come from the user's other modules."""
    values: dict[str, list[ast.expr]] = defaultdict(list)
    imported: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            target, value = node.targets[0], node.value
            is_unpacked = isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)
            pairs = zip(target.elts, value.elts, strict=False) if is_unpacked else [(target, value)]  # type: ignore[attr-defined]
            for each, given in pairs:
                values[getattr(each, "attr", None) or getattr(each, "id", "")].append(given)
        elif isinstance(node, ast.FunctionDef):
            values[node.name] += [r.value for r in ast.walk(node) if isinstance(r, ast.Return) and r.value]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                package = (getattr(node, "module", None) or alias.name).partition(".")[0]
                if package not in sys.stdlib_module_names and package not in ("torch", "numpy"):
                    imported.add(alias.asname or alias.name)
    values.pop("", None)
    return dict(values), imported

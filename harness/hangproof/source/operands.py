"""What a line hands to a collective. Two lines are compared by it; no name means anything."""

from __future__ import annotations

import ast

from hangproof.source.syntax import names_in, parse

_BLANKS = ("zeros", "zeros_like", "new_zeros", "empty", "empty_like", "new_empty")


def operand_at(source: str, line: int) -> str:
    tree = parse(source)
    statements = (node for node in ast.walk(tree) if isinstance(node, ast.Expr | ast.Assign))
    call = next((s.value for s in statements if s.lineno <= line <= (s.end_lineno or 0)), None)
    operand = call.args[0] if isinstance(call, ast.Call) and call.args else None
    if not isinstance(operand, ast.Name | ast.Attribute | ast.Subscript):
        return ""
    return "" if isinstance(operand, ast.Name) and _is_blank(tree, operand) else ast.unparse(operand)


def _is_blank(tree: ast.Module, operand: ast.Name) -> bool:
    """A tensor of zeros that is only reduced into. Ranks swap those on purpose, to exchange values."""
    earlier = (
        node for node in ast.walk(tree) if isinstance(node, ast.Assign | ast.AugAssign | ast.Attribute)
    )
    writes = [node for node in earlier if node.lineno < operand.lineno and _writes(node, operand.id)]
    last = max(writes, key=lambda node: node.lineno, default=None)
    if not isinstance(last, ast.Assign):
        return False
    target, value = last.targets[0], last.value
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
        pairs = zip(target.elts, value.elts, strict=False)
        target, value = next((pair for pair in pairs if operand.id in names_in(pair[0])), (target, value))
    made_by = getattr(getattr(value, "func", None), "attr", "")
    return isinstance(target, ast.Name) and made_by in _BLANKS


def _writes(node: ast.Assign | ast.AugAssign | ast.Attribute, name: str) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr.endswith("_") and name in names_in(node.value)  # add_, copy_ and their like
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    return name in names_in(*targets)

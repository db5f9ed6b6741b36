"""A family's rules: arithmetic and comparisons over its constants, in Python's syntax."""

import ast
import functools
import re
from collections.abc import Mapping
from types import CodeType

MAX_LENGTH = 300

_ALLOWED = (
    *(ast.Expression, ast.Name, ast.Load, ast.Constant, ast.Compare, ast.cmpop),
    *(ast.BoolOp, ast.boolop, ast.UnaryOp, ast.Not, ast.USub),
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod),
)


def holds(rule: str, names: Mapping[str, object]) -> bool:
    try:
        return bool(eval(_compiled(rule), {"__builtins__": {}}, names))
    except (SyntaxError, NameError, TypeError, ArithmeticError) as error:
        raise ValueError(f"the rule {rule!r} cannot be evaluated: {error}") from None


@functools.cache
def names_in(rule: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", rule))


@functools.cache
def _compiled(rule: str) -> CodeType:
    if len(rule) > MAX_LENGTH:
        raise ValueError(f"a rule is longer than the limit of {MAX_LENGTH} characters")
    tree = ast.parse(rule.strip(), mode="eval")
    if not all(isinstance(node, _ALLOWED) for node in ast.walk(tree)):
        raise ValueError(f"the rule {rule!r} may use only + - * // %, comparisons, and, or, not")
    return compile(tree, "rule", "eval")

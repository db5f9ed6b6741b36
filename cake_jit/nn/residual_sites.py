"""Finds the residual additions in a layer's `forward`, and hands them to its patch."""

import ast
import dis
import inspect
from typing import Any, NamedTuple

from torch import nn

from cake_jit.nn.rewrite import (
    PATCH,
    Source,
    assigned_name,
    mentions,
    statements,
    substitute,
)

_NORMED = "_cake_jit_normed"


class Joins(NamedTuple):
    norms: tuple[str, ...]  # those that take an addition, or its gradient
    first_norm: str | None  # the one that takes the layer's input
    hands_on: bool  # whether the layer ends with an addition


def has_additions(module: nn.Module) -> bool:
    """A look at the bytecode spares most modules the reading of their source."""
    instructions = dis.get_instructions(inspect.unwrap(type(module).forward))
    return any((each.opname, each.argrepr) == ("BINARY_OP", "+") for each in instructions)


def replace_additions(source: Source, norms: frozenset[str]) -> Joins | None:
    """None if there is none beside these norms."""
    first_norm = _first_norm(source, norms)
    joined = [name for block in source.blocks() for name in _join(source, block, norms)]
    hands_on = first_norm is not None and _hand_on(source)
    return Joins(tuple(dict.fromkeys(joined)), first_norm, hands_on) if joined or hands_on else None


def _join(source: Source, block: list[ast.stmt], norms: frozenset[str]) -> list[str]:
    """Finds `x = a + b`, then any `residual = x`, then a statement that starts with a norm of x."""
    joined = []
    for statement in list(block):
        call = _first_call(statement)
        name = None if call is None else source.child_called(call)
        if call is None or name not in norms or not isinstance(call.args[0], ast.Name):
            continue
        x, start = call.args[0].id, block.index(statement)
        aliases, end = {x}, start + 1
        while start > 0 and (alias := _alias_of(x, block[start - 1])):
            aliases, start = aliases | {alias}, start - 1
        before = block[start - 1] if start > 0 else None
        if before is not None and assigned_name(before) == x and (terms := _terms(before)):
            text = f"{_NORMED}, {x} = {PATCH}.add_and_norm(NORM, A, B)"
            block[start - 1] = statements(text, before, NORM=call.func, A=terms[0], B=terms[1])[0]
        elif _is_added(aliases, block[block.index(statement) :]):
            text = f"{_NORMED}, {x} = {PATCH}.fork(NORM, {x})"
            block[start:start], end = statements(text, statement, NORM=call.func), end + 1
        else:
            continue
        normed = ast.copy_location(ast.Name(_NORMED, ast.Load()), call)
        substitute(statement, call, normed)
        block[end:end] = statements(f"del {_NORMED}", statement)
        joined.append(name)
    return joined


def _hand_on(source: Source) -> bool:
    """Finds `x = a + b` and `return x` at the end, or `return a + b`."""
    *others, last = source.tree.body
    if not isinstance(last, ast.Return):
        return False
    is_named = isinstance(last.value, ast.Name) and assigned_name(others[-1]) == last.value.id
    adding: Any = others[-1] if is_named else last
    if terms := _terms(adding):
        text = f"{PATCH}.add_last({source.parameters[0]}, A, B)"
        call: Any = statements(text, adding, A=terms[0], B=terms[1])[0]
        adding.value = call.value
    return terms is not None


def _first_norm(source: Source, norms: frozenset[str]) -> str | None:
    """The first child that is called, if it is a norm and takes the first argument."""
    for statement in source.tree.body:
        calls = (node for node in ast.walk(statement) if isinstance(node, ast.Call))
        children = [(name, call) for call in calls if (name := source.child_called(call))]
        for name, call in children:
            if name in norms and any(mentions(call, each) for each in source.parameters[1:2]):
                return name
        if _stored(statement).intersection(source.parameters[1:2]):
            break
    return None


def _first_call(statement: ast.stmt) -> ast.Call | None:
    """The call that an assignment always makes before any other."""

    def first_in(node: ast.AST) -> ast.Call | bool:
        """Or whether the search may go on past this node."""
        if not isinstance(node, _IN_ORDER):
            return False
        for child in ast.iter_child_nodes(node):
            if (found := first_in(child)) is not True:
                return found
        return node if isinstance(node, ast.Call) else True

    found = first_in(statement.value) if isinstance(statement, ast.Assign) else False
    return found if isinstance(found, ast.Call) else None


# Nodes that evaluate all their children, in order.
_IN_ORDER = (ast.Call, ast.keyword, ast.BinOp, ast.operator, ast.Attribute, ast.Name, ast.Load)


def _alias_of(name: str, statement: ast.stmt) -> str | None:
    match statement:
        case ast.Assign([ast.Name(alias)], ast.Name(value)) if value == name:
            return alias
    return None


def _terms(statement: ast.stmt) -> tuple[ast.expr, ast.expr] | None:
    match getattr(statement, "value", None):
        case ast.BinOp(a, ast.Add(), b):
            return a, b
    return None


def _is_added(names: set[str], rest: list[ast.stmt]) -> bool:
    """Whether one of these variables is a term of a sum, before it gets another value."""
    for statement in rest:
        for node in ast.walk(statement):
            match node:
                case ast.BinOp(a, ast.Add(), b) if {ast.unparse(a), ast.unparse(b)} & names:
                    return True
        if isinstance(statement, ast.Assign):
            names = names - _stored(statement)
    return False


def _stored(statement: ast.stmt) -> set[str]:
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {each.id for each in names if isinstance(each.ctx, ast.Store)}

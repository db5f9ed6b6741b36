"""Finds the calls of RoPE in attention's `forward`, and hands them to its patch."""

import ast
import functools
import inspect
from typing import Any, NamedTuple

from torch import Tensor, nn

from cake_jit.errors import Refusal
from cake_jit.nn import rotating as rotations
from cake_jit.nn.rewrite import (
    PATCH,
    Source,
    assigned_name,
    mentions,
    statements,
    substitute,
)
from cake_jit.nn.rotating import Rotating


class Deferred(NamedTuple):
    """A norm that was taken out of the code before the rotation."""

    name: str
    is_transposed: bool  # whether its result had dimensions 1 and 2 swapped on the way

    def call(self, attention: nn.Module, x: Tensor) -> Any:
        norm = getattr(attention, self.name)
        return norm(x.transpose(1, 2)).transpose(1, 2) if self.is_transposed else norm(x)


class Site(NamedTuple):
    """A call of a function for RoPE."""

    function: Any
    keywords: dict[str, object]  # its constant arguments
    tensors: int  # Q and K, or just one of them
    rotating: Rotating
    norms: tuple[Deferred, ...]  # one for each tensor, or none

    def returned(self, results: list[Tensor]) -> Any:
        return results[0] if self.tensors == 1 else tuple(results)


def replace_calls(source: Source, norms: frozenset[str]) -> list[Site]:
    """Each becomes `rotate(self, its index, the function, its tensors...)` of the patch."""
    sites: list[Site] = []
    refusals = []
    for block in source.blocks():
        for i in range(len(block)):
            try:
                if site := _replace_call(source, block[: i + 1], norms, len(sites)):
                    sites.append(site)
            except Refusal as refusal:
                refusals.append(refusal)
    if refusals and not sites:
        raise refusals[0]
    return sites


def rope_parameters(function: Any) -> tuple[inspect.Signature, int, int] | None:
    """Its signature, how many tensors of heads it starts with, and how many of angles follow."""
    if isinstance(function, nn.Module):  # as transformers wraps it for the hub's kernels
        function = function.forward
    if not inspect.isroutine(function) or inspect.isbuiltin(function):
        return None
    signature = inspect.signature(function)
    names = list(signature.parameters)
    for tensors in (1, 2):
        if names[tensors : tensors + 2] == ["cos", "sin"]:
            return signature, tensors, 2
        if names[tensors : tensors + 1] in (["freqs_cis"], ["freqs_ci"]):
            return signature, tensors, 1
    return None


def _replace_call(
    source: Source, block: list[ast.stmt], norms: frozenset[str], index: int
) -> Site | None:
    """If the block's last statement is `... = function(q, k, cos, sin)`."""
    *before, statement = block
    match statement:
        case ast.Assign([target], ast.Call(ast.Name(name), args, keywords)):
            function = source.function.__globals__.get(name)
        case _:
            return None
    if (found := rope_parameters(function)) is None:
        return None
    signature, tensors, angles = found
    try:
        bound = signature.bind(*args, **{str(each.arg): each.value for each in keywords}).arguments
        given = list(bound.values())[: tensors + angles]
        constants = {k: ast.literal_eval(bound[k]) for k in list(bound)[tensors + angles :]}
    except (TypeError, ValueError):
        raise Refusal(f"it gives {name} more than tensors and constants") from None
    if len(given) < tensors + angles or any(isinstance(each, ast.Starred) for each in given):
        raise Refusal(f"it does not give {name} its tensors one by one")
    rotating = rotations.fit(functools.partial(function, **constants), tensors, angles == 1)

    deferred: tuple[Deferred, ...] = ()
    if rotating.keeps_columns:
        deferred = _defer_norms(source, before, target, given[:tensors], given[tensors:], norms)
    call: Any = statements(f"{PATCH}.rotate({source.parameters[0]}, {index}, {name})", statement)[0]
    call.value.args += given
    statement.value = call.value
    return Site(function, constants, tensors, rotating, deferred)


def _defer_norms(
    source: Source,
    before: list[ast.stmt],
    target: ast.expr,
    heads: list[ast.expr],
    angles: list[ast.expr],
    norms: frozenset[str],
) -> tuple[Deferred, ...]:
    """Takes out the norms whose results reach only the rotation, if all the heads have one."""
    names = [each.id for each in heads if isinstance(each, ast.Name)]
    results = [getattr(each, "id", None) for each in getattr(target, "elts", [target])]
    if len(set(names)) < len(heads) or names != results:
        return ()
    if any(mentions(each, name) for each in angles for name in names):
        return ()
    found = [each for name in names if (each := _last_norm(source, before, name, norms))]
    if len(found) < len(names):
        return ()
    for _, statement, call in found:
        substitute(statement, call, call.args[0])
    return tuple(norm for norm, _, _ in found)


def _last_norm(
    source: Source, before: list[ast.stmt], name: str, norms: frozenset[str]
) -> tuple[Deferred, ast.stmt, ast.Call] | None:
    """Goes back from the rotation, through `.transpose(1, 2)` and statements about other things."""
    is_transposed = False
    for statement in reversed(before):
        if not isinstance(statement, ast.Assign) or _may_change_a_tensor(statement):
            return None
        if not mentions(statement, name):
            continue
        value = statement.value
        while isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
            if not ast.unparse(value).endswith(".transpose(1, 2)"):
                break
            value, is_transposed = value.func.value, not is_transposed
        if assigned_name(statement) != name:
            return None
        if isinstance(value, ast.Call) and (norm := source.child_called(value)) in norms:
            return Deferred(str(norm), is_transposed), statement, value
        if not (isinstance(value, ast.Name) and value.id == name):
            return None
    return None


def _may_change_a_tensor(statement: ast.Assign) -> bool:
    targets = (node for each in statement.targets for node in ast.walk(each))
    methods = (node.attr for node in ast.walk(statement) if isinstance(node, ast.Attribute))
    return any(isinstance(n, ast.Subscript) for n in targets) or any(
        m.endswith("_") for m in methods
    )

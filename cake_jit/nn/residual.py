"""Joins a layer's residual additions to its norms, in forward and in backward."""

import ast
import dis
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cake_jit.nn import handover
from cake_jit.nn.base import Expected, Plan
from cake_jit.nn.context import Context
from cake_jit.nn.handover import StackPatch
from cake_jit.nn.install import patches_of
from cake_jit.nn.norm_patch import Fitted, NormPatch, fit_to_join, patch_of, runs_only_our_forward
from cake_jit.nn.plain import why_watched
from cake_jit.nn.prebuilt import forbids_compiling, why_not_prebuilt
from cake_jit.nn.rewrite import (
    PATCH,
    RewrittenPatch,
    Source,
    assigned_name,
    mentions,
    names_used,
    owner_of_forward,
    statements,
    substitute,
)
from cake_jit.routing.usage import Use

_NORMED = "_cake_jit_normed"
_APART = "its norm and its addition run apart"


class Joins(NamedTuple):
    norms: tuple[str, ...]  # those that take an addition, or its gradient
    first_norm: str | None  # the one that takes the layer's input
    hands_on: bool  # whether the layer ends with an addition


class ResidualPatch(RewrittenPatch):
    """Each of its methods gives what the statements that it stands for would."""

    found: Joins | None

    @staticmethod
    def edit(source: Source, norms: frozenset[str]) -> Joins | None:
        first_norm = _first_norm(source, norms)
        joined = [name for block in source.blocks() for name in _join(source, block, norms)]
        hands_on = first_norm is not None and _hand_on(source)
        return (
            Joins(tuple(dict.fromkeys(joined)), first_norm, hands_on)
            if joined or hands_on
            else None
        )

    def add_and_norm(self, norm: nn.Module, a: Any, b: Any) -> tuple[Any, Any]:
        """`norm(a + b)` and `a + b`."""
        if not _are_alike(a, b):
            return self.fork(norm, a + b)
        fitted = fit_to_join(norm, a, self, _APART)
        if fitted is not None and self._is_built(fitted, a, b):
            return fitted.normalizing.added(a, b, fitted.weight, fitted.bias)
        total = a + b
        return norm(total), total

    def fork(self, norm: nn.Module, x: Any) -> tuple[Any, Any]:
        """`norm(x)` and `x`."""
        if (handed := handover.take(norm, x)) is not None:
            return handed, x
        if isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled():
            fitted = fit_to_join(norm, x, self, _APART)
            if fitted is not None and self._is_built(fitted, x):
                return fitted.normalizing.forked(x, fitted.weight, fitted.bias)
        return norm(x), x

    def add_last(self, layer: nn.Module, a: Any, b: Any) -> Any:
        """`a + b`. If all is plain up to the next norm, that is computed too, and left for it."""
        norm = _next_norm(layer)
        patch = patch_of(norm)
        if norm is None or patch is None or not _are_alike(a, b):
            return a + b
        fitted = patch.fit(norm, a)
        if isinstance(fitted, str) or not fitted.normalizing.can_join:
            return a + b
        if fitted.weight is not None and fitted.weight.device != a.device:
            return a + b
        if not self._is_built(fitted, a, b):
            return a + b
        if torch.is_inference_mode_enabled():  # whose tensors would not show a change in place
            with torch.inference_mode(False), torch.no_grad():
                result, total = fitted.normalizing.added(a, b, fitted.weight, fitted.bias)
        else:
            result, total = fitted.normalizing.added(a, b, fitted.weight, fitted.bias)
        handover.leave(norm, total, result)
        return total

    def uses(self, layer: nn.Module, plan: Expected) -> list[Use]:
        names = () if self.found is None else (*self.found.norms, self.found.first_norm)
        return [use for name in names for use in _joined_uses(layer, name, plan)]

    def _is_built(self, fitted: Fitted, x: Tensor, *others: Tensor) -> bool:
        if not forbids_compiling():
            return True
        uses = fitted.uses(x, *others, adds=True)
        if not others:  # a fork's forward adds nothing
            uses = [fitted.uses(x)[0], *uses[1:]]
        if cause := why_not_prebuilt(x.device, uses):
            self.fall_back(cause, _APART)
        return cause is None


class JoiningStackPatch(StackPatch):
    def uses(self, model: nn.Module, plan: Expected) -> list[Use]:
        return _joined_uses(model, self.last_norm, plan)


def _joined_uses(parent: nn.Module, name: str | None, plan: Expected) -> list[Use]:
    norm = parent._modules.get(name or "")
    patch = patch_of(norm)
    return [] if norm is None or patch is None else patch.uses(norm, plan, adds=True)


def _are_alike(a: Any, b: Any) -> bool:
    """Fitting the norm to one then fits it to both."""
    if type(a) is not type(b) or not isinstance(a, Tensor) or a.is_nested or b.is_nested:
        return False
    return bool(a.shape == b.shape and a.dtype == b.dtype and a.device == b.device)


def _next_norm(layer: nn.Module) -> nn.Module | None:
    """Unless some hook or wrapper lies between the two, as those of FSDP and offloading do."""
    following = handover.following(layer)
    if (
        following is None
        or why_watched()
        or not all(map(runs_only_our_forward, (layer, following)))
    ):
        return None
    patch = patches_of(following).get("forward")
    if not isinstance(patch, ResidualPatch):
        return following
    if following._compiled_call_impl is not None or patch.found is None:
        return None
    norm = following._modules.get(patch.found.first_norm or "")
    return norm if norm is not None and runs_only_our_forward(norm) else None


def recognize(module: nn.Module, context: Context) -> Plan | None:
    """None if its `forward` adds nothing beside a patched norm."""
    norms = frozenset(context.children_with(module, NormPatch)).intersection(names_used(module))
    if not norms or not _adds(module):
        return None
    patch = ResidualPatch(owner_of_forward(module), norms)
    if patch.found is None:
        return None
    joined = [*patch.found.norms, *(["the next norm"] if patch.found.hands_on else [])]
    return Plan(f"residual additions join {', '.join(joined)}", ((module, patch),))


def recognize_stack(module: nn.Module, context: Context) -> Plan | None:
    """None unless it holds a list of layers that end with an addition."""
    names = list(module._modules)
    for i, (name, layers) in enumerate(module._modules.items()):
        if isinstance(layers, nn.ModuleList | nn.Sequential) and any(
            _hands_on(context.patch_of(each)) for each in layers
        ):
            norms = context.children_with(module, NormPatch)
            last_norm = next((each for each in names[i + 1 :] if each in norms), None)
            patch = JoiningStackPatch(name, last_norm)
            return Plan(f"hands norms on between its {name}", ((module, patch),))
    return None


def _adds(module: nn.Module) -> bool:
    """A look at the bytecode spares most modules the reading of their source."""
    instructions = dis.get_instructions(inspect.unwrap(type(module).forward))
    return any((each.opname, each.argrepr) == ("BINARY_OP", "+") for each in instructions)


def _hands_on(patch: object) -> bool:
    return isinstance(patch, ResidualPatch) and patch.found is not None and patch.found.hands_on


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

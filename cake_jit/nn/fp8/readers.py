"""Proves from the source that a value reaches nothing but FP8 layers.

Only then may a norm hand on codes in place of a tensor. A module may pass the value to its children
and ask for its shape. Any other mention of it counts as a use of the 16-bit values.
"""

import ast
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from cake_jit.errors import Refusal
from cake_jit.nn.attention import AttentionPatch
from cake_jit.nn.context import Context
from cake_jit.nn.fp8.inputs import TakesCodes, is_unhooked
from cake_jit.nn.install import patches_of
from cake_jit.nn.norm_patch import has_our_forward, runs_only_our_forward
from cake_jit.nn.plain import has_hooks
from cake_jit.nn.rewrite import Source, substitute

_METADATA = ("shape", "size", "dtype", "device")  # which a QuantizedInput has too
_RESULT = "_cake_jit_result"
# Decorators of transformers that do not look at the arguments' values.
_PASS_ON = ("deprecate_kwarg.", "use_kernelized_func.")


class Read(NamedTuple):
    """`self.child(...)`, which is given the value at a position or as a keyword."""

    child: str
    argument: int | str


class Reader:
    """A child that is given the value: an FP8 layer, or a module that passes it to `readers`."""

    def __init__(self, read: Read, cls: Any, readers: "tuple[Reader, ...] | None" = None) -> None:
        self.read, self.cls, self.readers = read, cls, readers
        self.forward = getattr(cls, "forward", None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"forward": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """It may be loaded beside another release of the class."""
        vars(self).update(state)
        if self.readers is not None:
            reads = _reads_of_argument(self.cls, self.cls.forward, self.read.argument)
            if reads == tuple(each.read for each in self.readers):
                self.forward = self.cls.forward

    def why_needs_tensor(self, parent: nn.Module) -> str | None:
        name = self.read.child
        child = parent._modules.get(name)
        if type(child) is not self.cls:
            return f"its {name} was exchanged"
        if child is None:
            return None
        patch = patches_of(child).get("forward")
        if self.readers is None:
            if not (isinstance(patch, TakesCodes) and runs_only_our_forward(child)):
                return f"its {name} has a hook or a replaced forward"
            return patch.why_needs_tensor(child)
        is_own = "forward" not in child.__dict__
        is_ours = isinstance(patch, AttentionPatch) and has_our_forward(child)
        is_known = (is_own or is_ours) and type(child).forward is self.forward
        if not is_known or (has_hooks(child) and not self._passes_by_hooks(child)):
            return f"its {name} has a hook or a replaced forward"
        return why_needs_tensor(child, self.readers)

    def layers(self) -> list[str]:
        """The names of those that multiply."""
        if self.readers is None:
            return [] if self.cls is type(None) else [self.read.child]
        return [name for each in self.readers for name in each.layers()]

    def _passes_by_hooks(self, child: nn.Module) -> bool:
        """transformers leaves such hooks on attention for good, once it has recorded any output."""
        is_keyword = isinstance(self.read.argument, str)
        return is_keyword and not (child._forward_pre_hooks or child._forward_hooks_with_kwargs)


def why_needs_tensor(parent: nn.Module, readers: Sequence[Reader]) -> str | None:
    """Hooks and adapters come and go, so this is asked at every call."""
    for each in readers:
        if cause := each.why_needs_tensor(parent):
            return cause
    return None


def readers_of(
    module: nn.Module, reads: Sequence[Read] | None, context: Context
) -> tuple[Reader, ...] | None:
    """None unless every read ends in an FP8 layer."""
    found = [_reader(module, each, context) for each in reads or ()]
    return tuple(filter(None, found)) if found and all(found) else None


def _reader(parent: nn.Module, read: Read, context: Context) -> Reader | None:
    child: Any = getattr(parent, read.child, NotImplemented)
    if child is None:  # in a branch that this model does not take
        return Reader(read, type(None))
    if read.child not in parent._modules or type(child).__call__ is not nn.Module.__call__:
        return None
    if not is_unhooked(child):
        return None
    patch = context.patch_of(child)
    if isinstance(patch, TakesCodes):
        return Reader(read, type(child)) if read.argument == 0 else None
    if not (patch is None or isinstance(patch, AttentionPatch)) or not child._modules:
        return None
    cls: Any = type(child)
    readers = readers_of(child, _reads_of_argument(cls, cls.forward, read.argument), context)
    return None if readers is None else Reader(read, cls, readers)


@functools.cache
def _reads_of_argument(
    cls: type[nn.Module], forward: Callable[..., Any], argument: int | str
) -> tuple[Read, ...] | None:
    while hasattr(forward, "__wrapped__"):
        if not (inspect.isfunction(forward) and forward.__code__.co_qualname.startswith(_PASS_ON)):
            return None
        forward = vars(forward)["__wrapped__"]
    try:
        source = Source(cls)
    except Refusal:
        return None
    names = source.parameters[1:]
    name = dict(enumerate(names)).get(argument) if isinstance(argument, int) else argument
    return _reads(source, name, source.tree.body) if name in names else None


@functools.cache
def reads_of_result(cls: type[nn.Module], forward: object, child: str) -> tuple[Read, ...] | None:
    """Of what `self.child(x)` returns in `cls.forward`."""
    source = Source(cls)
    body = source.tree.body
    calls = [node for node in ast.walk(source.tree) if source.child_called(node) == child]
    if len(calls) != 1:
        return None
    for i, statement in enumerate(body):
        match statement:
            case ast.Assign([ast.Name(name)], value) if value is calls[0]:
                return _reads(source, name, body[i + 1 :])
    substitute(source.tree, calls[0], ast.Name(_RESULT, ast.Load()))
    return _reads(source, _RESULT, body)


def _reads(source: Source, name: str, block: Sequence[ast.stmt]) -> tuple[Read, ...] | None:
    """Of a variable, up to where it surely gets another value. None if it has any other use."""
    if name in source.function.__code__.co_cellvars:
        return None
    reads: list[Read] = []
    for statement in block:
        for node in ast.walk(statement):
            for part in ast.iter_child_nodes(node):
                found = _use(source, node, part, name)
                if found is None:
                    return None
                reads += found
        if isinstance(statement, ast.Assign) and name in _targets(statement):
            break
    return tuple(dict.fromkeys(reads))


def _use(source: Source, node: ast.AST, part: ast.AST, name: str) -> list[Read] | None:
    """What `node` does with its `part`. None if that needs the variable to be a tensor."""
    value = part.value if isinstance(part, ast.keyword) else part
    if not isinstance(value, ast.Name) or isinstance(node, ast.keyword):
        return []
    if value.id in ("locals", "vars", "eval", "exec"):
        return None
    if value.id != name:
        return []
    match node:
        case ast.Attribute(_, attribute, ast.Load()) if attribute in _METADATA:
            return []
        case ast.Call(ast.Attribute(ast.Name(owner), child), args) if owner == source.parameters[0]:
            if isinstance(part, ast.keyword):
                return None if part.arg is None else [Read(child, part.arg)]
            is_placed = not any(isinstance(each, ast.Starred) for each in args)
            return [Read(child, args.index(value))] if is_placed else None
    return [] if isinstance(value.ctx, ast.Store) and not isinstance(node, ast.AugAssign) else None


def _targets(statement: ast.Assign) -> set[str]:
    names = (node for target in statement.targets for node in ast.walk(target))
    return {n.id for n in names if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}

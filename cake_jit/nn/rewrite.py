"""Makes a private copy of a class's `forward` with some statements exchanged.

Attention calls RoPE as a function of its file, and a layer adds its residual with `+`. Neither is a
module that could be patched, and changing the file's function would change every model. So the
method's syntax tree is edited and compiled again. The copy keeps the file's globals, its decorators
and its line numbers, and reaches its module's patch as the variable `PATCH`.
"""

import ast
import contextlib
import functools
import inspect
import linecache
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from cake_jit.errors import Refusal
from cake_jit.nn.base import Patch
from cake_jit.nn.install import PATCHES, has_hub_kernel
from cake_jit.nn.isolation import in_own_thread
from cake_jit.nn.probe import expect_own

PATCH = "_cake_jit"


class Source:
    """The syntax tree of a class's `forward`, to be edited in place."""

    def __init__(self, cls: type[nn.Module]) -> None:
        self._method, self.function = cls.forward, inspect.unwrap(cls.forward)
        self._code = self.function.__code__
        text = "".join(linecache.getlines(self._code.co_filename, self.function.__globals__))
        try:
            self._file = ast.parse(text)
        except SyntaxError:
            self._file = ast.parse("")
        if self._compiled() != self._code:
            raise Refusal("the source of its forward is missing, or is not what runs")
        self.tree = next(
            node
            for node in ast.walk(self._file)
            if isinstance(node, ast.FunctionDef)
            and (node.decorator_list[0] if node.decorator_list else node).lineno
            == self._code.co_firstlineno
        )
        self.parameters = [each.arg for each in self.tree.args.posonlyargs + self.tree.args.args]
        if not self.parameters:
            raise Refusal("its forward has no name for the module")

    def blocks(self) -> Iterator[list[ast.stmt]]:
        """Each list of statements that run one after another, outside any inner function."""
        pending = [self.tree.body]
        for block in pending:
            yield block
            for statement in block:
                if isinstance(statement, ast.If | ast.For | ast.While):
                    pending += statement.body, statement.orelse

    def child_called(self, node: ast.AST) -> str | None:
        """NAME, if the node is `self.NAME(x)`."""
        match node:
            case ast.Call(ast.Attribute(ast.Name(owner), name), [argument], []):
                is_plain = owner == self.parameters[0] and not isinstance(argument, ast.Starred)
                return name if is_plain else None
        return None

    def rewritten(self) -> Callable[..., Any]:
        module = self.parameters[0]
        (prologue,) = statements(f"{PATCH} = {module}.{PATCHES}['forward']", like=self.tree.body[0])
        self.tree.body.insert(0, prologue)
        code = self._compiled()
        assert code is not None
        return _with_code(self._method, code)

    def _compiled(self) -> CodeType | None:
        """The whole file is compiled, since the method's bytecode depends on what surrounds it."""
        place = self._code.co_qualname, self._code.co_firstlineno
        pending = [compile(self._file, self._code.co_filename, "exec", dont_inherit=True)]
        for code in pending:
            if (code.co_qualname, code.co_firstlineno) == place:
                return code
            pending += [each for each in code.co_consts if isinstance(each, CodeType)]
        return None


def statements(text: str, like: ast.stmt, **parts: ast.expr) -> list[ast.stmt]:
    """Parses `text`, with the position of `like`, and with `parts` in place of those names."""
    tree = ast.parse(text)
    for node in ast.walk(tree):
        ast.copy_location(node, like)
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.Name) and node.id in parts:
            substitute(tree, node, parts[node.id])
    return tree.body


def substitute(tree: ast.AST, old: ast.AST, new: ast.AST) -> None:
    class Substitution(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            return new if node is old else self.generic_visit(node)

    Substitution().visit(tree)


def mentions(tree: ast.AST, name: str) -> bool:
    return any(isinstance(node, ast.Name) and node.id == name for node in ast.walk(tree))


def assigned_name(statement: ast.stmt) -> str | None:
    match statement:
        case ast.Assign([ast.Name(name)]):
            return name
    return None


def names_used(module: nn.Module) -> tuple[str, ...]:
    """The globals and attributes that its `forward` mentions, without reading any source."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return () if code is None else code.co_names


def owner_of_forward(module: nn.Module) -> type[nn.Module]:
    expect_own(module, "forward")
    if has_hub_kernel(module):
        raise Refusal("a kernel from the hub has its forward")
    return next(cls for cls in type(module).__mro__ if "forward" in vars(cls))


def _with_code(function: Any, code: CodeType) -> FunctionType:
    """A copy of a function with other code, inside copies of its decorators."""
    closure = function.__closure__
    if hasattr(function, "__wrapped__"):
        cells = closure if isinstance(function, FunctionType) else None
        holds = [cell.cell_contents is function.__wrapped__ for cell in cells or ()]
        if not any(holds):
            raise Refusal("its forward has a decorator that cannot be copied")
        inner = CellType(_with_code(function.__wrapped__, code))
        closure = tuple(inner if held else cell for held, cell in zip(holds, closure, strict=True))
        code = function.__code__
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class RewrittenPatch(Patch):
    """Runs `rewrite(cls, *settings)`, which is the same for all the layers of a model."""

    forward: Callable[..., Any] | None

    def __init__(self, cls: type[nn.Module], *settings: Any) -> None:
        super().__init__()
        self.cls: Any = cls
        self.settings = settings
        self._rewrite()

    @staticmethod
    def edit(source: Source, *settings: Any) -> Any:
        """Edits the tree. Returns what the patch needs to know, or None if nothing changed."""
        raise NotImplementedError

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if type(module).forward is not self.replaced and not torch.compiler.is_compiling():
            self._follow(type(module))
        if self.forward is None or type(module).forward is not self.replaced:
            self.fall_back("its class has another forward than the one that was patched")
            return self.original(module, *args, **kwargs)
        return self.forward(module, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(("replaced", "forward", "found"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with contextlib.suppress(Refusal):  # it is loaded beside another release of the class
            in_own_thread(self._rewrite)

    def _follow(self, cls: type[nn.Module]) -> None:
        """FSDP2 gives a layer a subclass, in which transformers decorates `forward` once more."""
        if self.forward and inspect.unwrap(cls.forward) is inspect.unwrap(self.replaced):
            self.cls, self.forward = cls, None
            with contextlib.suppress(Refusal):
                in_own_thread(self._rewrite)

    def _rewrite(self) -> None:
        self.replaced = self.cls.forward
        self.forward, self.found = _rewritten(self.edit, self.cls, self.replaced, self.settings)


@functools.cache
def _rewritten(
    edit: Callable[..., Any], cls: type[nn.Module], method: object, settings: tuple[Any, ...]
) -> tuple[Callable[..., Any] | None, Any]:
    source = Source(cls)
    found = edit(source, *settings)
    return None if found is None else source.rewritten(), found

"""Recognizes an RMSNorm: its trace suggests the numbers, and its values in each dtype decide."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from cake_jit.errors import Refusal
from cake_jit.nn import other_norms
from cake_jit.nn.base import Plan
from cake_jit.nn.context import Context
from cake_jit.nn.fit import SUMS, constants, expect_steps
from cake_jit.nn.isolation import isolated
from cake_jit.nn.modules import LayerNorm, RMSNorm
from cake_jit.nn.norm_patch import Anatomy, Fits, NormPatch
from cake_jit.nn.normalizing import Normalizing
from cake_jit.nn.probe import (
    expect_one_argument,
    expect_own,
    parameters,
    stand_in,
    step_name,
    trace,
)
from cake_jit.nn.released import released
from cake_jit.ops.arguments import FLOATS

# Steps with ordinary gradients. None regroups columns or clamps, which a probe could miss.
_STEPS = SUMS | {"mul", "imul", "truediv", "pow", "square", "mean", "sqrt", "rsqrt", "rms_norm"}
_STEPS |= {"to", "float", "type", "type_as", "contiguous", "dtype"}

FusedNorm = released(NormPatch)  # pickles name it, and `Anatomy`, in this module


def recognize(module: nn.Module, context: Context) -> Plan | None:
    """None if the module does not even look like a norm."""
    shapes = context.shapes.of(module)
    if not _has_the_shape(module, shapes, context):
        return None
    context.shapes.expect_known(module)
    if isinstance(module, RMSNorm):
        raise Refusal("it is a cake_jit.nn.RMSNorm, which keeps its own settings")
    weight = next(iter(shapes), None)
    shape = shapes[weight] if weight else getattr(module, "normalized_shape", None)
    if isinstance(shape, tuple | list) and (len(shape) != 1 or shape[0] < 1):
        raise Refusal(f"it normalizes over {list(shape)}, not one dimension")
    width = shape[0] if isinstance(shape, tuple | list) else None
    try:
        return _recognize_plain(module, context, weight, width)
    except Refusal as refusal:
        try:
            return other_norms.recognize(module, context, width)
        except Refusal:
            is_other = "bias" in shapes or len(parameters(module)) == 2
            if is_other or isinstance(module, LayerNorm):
                raise
            raise refusal from None


def _recognize_plain(
    module: nn.Module, context: Context, weight: str | None, width: int | None
) -> Plan:
    expect_own(module, "forward")
    expect_one_argument(module)
    if others := list(context.shapes.of(module))[1:] + list(module._modules):
        raise Refusal(f"it has {others[0]}, which an RMSNorm does not")
    graph = trace(module, "forward", tensors=(weight,) if weight else ())
    expect_steps(graph, _STEPS)

    key = type(module), str(graph), width
    if key not in context.fits:
        context.fits[key] = _dissect(module, graph, weight, width)
    anatomy = context.fits[key]
    return Plan(other_norms.describe(anatomy), ((module, NormPatch(module, anatomy)),))


def _has_the_shape(module: nn.Module, shapes: dict[str, torch.Size], context: Context) -> bool:
    """No layers inside, and an epsilon or just a vector of weights."""
    if type(module).forward is nn.Module.forward:
        return False
    has_eps = any("eps" in name.replace("steps", "") for name in vars(module))
    has_eps = has_eps or "normalized_shape" in vars(module)
    if not has_eps and {name: len(shape) for name, shape in shapes.items()} != {"weight": 1}:
        return False
    return not any(context.shapes.of(each) for each in module.modules() if each is not module)


def _dissect(module: nn.Module, graph: fx.Graph, weight: str | None, width: int | None) -> Anatomy:
    def fits(autocast: bool) -> Fits:
        found: Fits = {}
        for dtype, weight_dtype in itertools.product(FLOATS, FLOATS if weight else [None]):
            x, values = _samples(width or 24, dtype, weight_dtype)
            double = stand_in(module, True, **({weight: values} if weight else {}))
            with isolated(double), _InFp32(autocast):
                result = _result(double, x)
            if result is not None and (normalizing := _fit(graph, x, values, result)):
                found[dtype, weight_dtype] = normalizing
        return found

    by_dtypes = fits(autocast=False)
    if (torch.float32, torch.float32 if weight else None) not in by_dtypes:
        raise Refusal("its values are not an RMSNorm's")
    is_autocast = any(step_name(node) == "rms_norm" for node in graph.nodes)
    return Anatomy(weight, width, by_dtypes, is_autocast, fits(True) if is_autocast else None)


class _InFp32(TorchFunctionMode):
    """Runs `F.rms_norm` as autocast would, or on mixed dtypes as PyTorch does after a warning."""

    def __init__(self, autocast: bool) -> None:
        self.autocast = autocast

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        dtypes = [each.dtype for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        is_norm = getattr(function, "__name__", None) == "rms_norm"
        if not (is_norm and (self.autocast or len(set(dtypes)) > 1)):
            return function(*args, **kwargs)
        args, kwargs = torch.utils._pytree.tree_map_only(Tensor, Tensor.float, (args, kwargs))
        return function(*args, **kwargs).to(torch.float32 if self.autocast else dtypes[0])


def _result(double: Any, x: Tensor) -> Tensor | None:
    """With two ranks, since `mean(1)` is over the last dimension of only one."""
    given = x.clone()
    flat, batched = double.forward(given), double.forward(x.clone()[None, None])
    is_rowwise = flat.shape == x.shape and batched.shape == (1, 1, *x.shape)
    return flat if is_rowwise and given.equal(x) and _agrees(batched[0, 0], flat, x.dtype) else None


def _fit(graph: fx.Graph, x: Tensor, weight: Tensor | None, result: Tensor) -> Normalizing | None:
    if result.dtype not in (x.dtype, torch.float32):
        return None
    for each in _candidates(graph, x.dtype, weight is not None, widens=result.dtype != x.dtype):
        if _agrees(result, each.in_pytorch(x, weight), x.dtype):
            return each
    return None


def _samples(
    width: int, dtype: torch.dtype, weight_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor | None]:
    """Rows from those that eps drowns to those in which it is lost, and not centered."""
    generator, rows = torch.Generator().manual_seed(0), max(16, 2048 // width)
    values = torch.randn(rows + 1, width, generator=generator, dtype=torch.float32)
    decades = (-4, 3) if dtype == torch.float16 else (-12, 12)
    sizes = torch.logspace(*decades, rows, dtype=torch.float32)
    x = ((values[1:] + 0.5) * sizes[:, None]).to(dtype)
    return x, None if weight_dtype is None else values[0].to(weight_dtype)


def _candidates(
    graph: fx.Graph, dtype: torch.dtype, has_weight: bool, widens: bool
) -> Iterator[Normalizing]:
    """Every norm that the graph's own numbers make, or PyTorch's default eps."""
    numbers = constants(graph.nodes, SUMS | {"rms_norm"})
    defaults = [0.0, torch.finfo(torch.float32).eps, torch.finfo(dtype).eps]
    epsilons = [each for each in numbers if each >= 0] + defaults
    offsets, roundings = ([0.0, *numbers], (False, True)) if has_weight else ([0.0], (False,))
    return itertools.starmap(Normalizing, itertools.product(epsilons, offsets, roundings, [widens]))


def _agrees(found: Tensor, expected: Tensor, coarsest: torch.dtype) -> bool:
    """FP32's own errors flip few 16-bit roundings. A rounding more or less flips a quarter."""
    tiny, fine = torch.finfo(found.dtype).tiny, 16 * torch.finfo(torch.float32).eps
    differs = ~torch.isclose(found.float(), expected.float(), rtol=fine, atol=0)
    if coarsest == torch.float32:
        return torch.allclose(found, expected, rtol=fine, atol=tiny)
    limits = torch.finfo(coarsest)
    is_near = torch.allclose(found, expected, rtol=2 * limits.eps, atol=limits.tiny)
    return is_near and int(differs.sum()) <= found.numel() // 100

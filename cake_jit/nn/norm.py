"""Recognizes an RMSNorm: its trace suggests the numbers, and its values in each dtype decide."""

import itertools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from cake_jit.nn.fit import SUMS, constants, expect_steps
from cake_jit.nn.install import Plan, TensorForward, is_replaced
from cake_jit.nn.modules import RMSNorm
from cake_jit.nn.normalizing import Normalizing, suits_norm
from cake_jit.nn.options import Options
from cake_jit.nn.probe import Refusal, expect_one_argument, isolated, stand_in, step_name, trace
from cake_jit.ops.arguments import FLOATS

# Steps with ordinary gradients. None regroups columns or clamps, which a probe could miss.
_STEPS = SUMS | {"mul", "imul", "truediv", "pow", "square", "mean", "sqrt", "rsqrt", "rms_norm"}
_STEPS |= {"to", "float", "type", "type_as", "contiguous", "dtype"}

Dtypes = tuple[torch.dtype, torch.dtype | None]  # of the input and of the weight


@dataclass(frozen=True)
class Anatomy:
    weight: str | None
    width: int | None  # None if it takes any
    by_dtypes: dict[Dtypes, Normalizing]  # only those in which the kernel gives the same
    is_autocast: bool  # `F.rms_norm` is, on some devices


class FusedNorm(TensorForward):
    def __init__(self, module: nn.Module, anatomy: Anatomy) -> None:
        super().__init__(module)
        self.anatomy = anatomy

    def run(self, x: Tensor) -> Tensor | None:
        anatomy = self.anatomy
        weight = None if anatomy.weight is None else getattr(self.module, anatomy.weight)
        if not suits_norm(x, weight) or anatomy.width not in (None, x.shape[-1]):
            return None
        is_narrow = x.dtype != torch.float32
        if anatomy.is_autocast and is_narrow and torch.is_autocast_enabled(x.device.type):
            return None
        normalizing = anatomy.by_dtypes.get((x.dtype, None if weight is None else weight.dtype))
        return None if normalizing is None else normalizing(x, weight)


def recognize(module: nn.Module, options: Options) -> Plan | None:
    """None if the module does not even look like a norm."""
    if not _has_the_shape(module):
        return None
    weight = _check_parts(module)
    shape = getattr(module, weight).shape if weight else getattr(module, "normalized_shape", None)
    if isinstance(shape, tuple | list) and (len(shape) != 1 or shape[0] < 1):
        raise Refusal(f"it normalizes over {list(shape)}, not one dimension")
    width = shape[0] if isinstance(shape, tuple | list) else None
    graph = trace(module, "forward", tensors=(weight,) if weight else ())
    expect_steps(graph, _STEPS)

    by_dtypes = {
        dtypes: normalizing
        for dtypes in _every_dtypes(weight)
        if (normalizing := _fit(module, graph, weight, width or 24, dtypes))
    }
    if not any(dtype == torch.float32 for dtype, _ in by_dtypes):
        raise Refusal("its values are not an RMSNorm's")
    is_autocast = any(step_name(node) == "rms_norm" for node in graph.nodes)
    anatomy = Anatomy(weight, width, by_dtypes, is_autocast)
    return Plan(_describe(anatomy), (FusedNorm(module, anatomy),))


def _has_the_shape(module: nn.Module) -> bool:
    """No layers inside, and an epsilon or just a vector of weights."""
    if type(module).forward is nn.Module.forward:
        return False
    ranks = {name: each.dim() for name, each in module.named_parameters()}
    has_eps = any("eps" in name.replace("steps", "") for name in vars(module))
    return not any("." in name for name in ranks) and (has_eps or ranks == {"weight": 1})


def _check_parts(module: nn.Module) -> str | None:
    """Returns the name of the weight."""
    if isinstance(module, RMSNorm):
        raise Refusal("it is a cake_jit.nn.RMSNorm, which keeps its own settings")
    if is_replaced(module, "forward"):
        raise Refusal("its forward was already replaced")
    expect_one_argument(module)
    weights = [name for name, _ in module.named_parameters()]
    others = weights[1:] + [name for name, _ in (*module.named_buffers(), *module.named_children())]
    if others:
        raise Refusal(f"it has {others[0]}, which an RMSNorm does not")
    return weights[0] if weights else None


def _every_dtypes(weight: str | None) -> Iterator[Dtypes]:
    for dtype in FLOATS:
        for weight_dtype in dict.fromkeys([dtype, torch.float32] if weight else [None]):
            yield dtype, weight_dtype


def _fit(
    module: nn.Module, graph: fx.Graph, name: str | None, width: int, dtypes: Dtypes
) -> Normalizing | None:
    x, weight = _samples(width, *dtypes)
    attributes: dict[str, Any] = {name: weight} if name else {}
    double = stand_in(module, True, **attributes)
    with isolated(double), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch's own norm warns of mixed dtypes
        # With two ranks, since `mean(1)` is over the last dimension of only one.
        given = x.clone()
        flat, batched = double.forward(given), double.forward(x.clone()[None, None])
    if flat.dtype != x.dtype or flat.shape != x.shape or not given.equal(x):
        return None
    if batched.shape != (1, 1, *x.shape) or not _agrees(batched[0, 0], flat):
        return None
    candidates = _candidates(graph, x.dtype, weight is not None)
    return next((each for each in candidates if _agrees(flat, each.in_pytorch(x, weight))), None)


def _samples(
    width: int, dtype: torch.dtype, weight_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor | None]:
    """Rows from those that eps drowns to those in which it is lost, and not centered."""
    generator, rows = torch.Generator().manual_seed(0), max(16, 2048 // width)
    values = torch.randn(rows + 1, width, generator=generator, dtype=torch.float32, device="cpu")
    decades = (-4, 3) if dtype == torch.float16 else (-12, 12)
    sizes = torch.logspace(*decades, rows, dtype=torch.float32, device="cpu")
    x = ((values[1:] + 0.5) * sizes[:, None]).to(dtype)
    return x, None if weight_dtype is None else values[0].to(weight_dtype)


def _candidates(graph: fx.Graph, dtype: torch.dtype, has_weight: bool) -> Iterator[Normalizing]:
    """Every norm that the graph's own numbers make, or PyTorch's default eps."""
    numbers = constants(graph.nodes, SUMS | {"rms_norm"})
    defaults = [0.0, torch.finfo(torch.float32).eps, torch.finfo(dtype).eps]
    epsilons = [each for each in numbers if each >= 0] + defaults
    offsets, roundings = ([0.0, *numbers], (False, True)) if has_weight else ([0.0], (False,))
    return itertools.starmap(Normalizing, itertools.product(epsilons, offsets, roundings))


def _agrees(found: Tensor, expected: Tensor) -> bool:
    """FP32's own errors flip few 16-bit results. A rounding more or less flips a quarter."""
    limits = torch.finfo(found.dtype)
    if found.dtype == torch.float32:
        return torch.allclose(found, expected, rtol=16 * limits.eps, atol=limits.tiny)
    is_near = torch.allclose(found, expected, rtol=2 * limits.eps, atol=limits.tiny)
    return is_near and int((found != expected).sum()) <= found.numel() // 100


def _describe(anatomy: Anatomy) -> str:
    uniform = {x: each for (x, w), each in anatomy.by_dtypes.items() if w in (x, None)}
    shown = uniform.get(torch.bfloat16, uniform[torch.float32])
    how = f"rms_norm, {shown}" + ", no weight" * (anatomy.weight is None)
    if missing := [name for dtype, name in FLOATS.items() if dtype not in uniform]:
        how += f"; not in {' or '.join(missing)}, where it rounds differently"
    return how

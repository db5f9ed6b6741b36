"""Recognizes LayerNorm, and RMSNorm with a gate or groups, by their values and gradients.

Their code branches and reshapes, so unlike a plain RMSNorm's it cannot be traced. The numbers to
try come from the module's attributes.
"""

import contextlib
import inspect
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cake_jit.errors import Refusal
from cake_jit.nn.base import Patch, Plan
from cake_jit.nn.context import Context
from cake_jit.nn.isolation import isolated
from cake_jit.nn.modules import LayerNorm
from cake_jit.nn.norm_patch import Anatomy, Fits, GatedNormPatch, NormPatch, autocast_widens
from cake_jit.nn.normalizing import Normalizing
from cake_jit.nn.probe import expect_own, parameters, stand_in
from cake_jit.ops.arguments import FLOATS

_USUAL_EPS = (1e-5, 1e-6)  # for a module that has it in its code
_SOME_WIDTH = 24


def recognize(module: nn.Module, context: Context, width: int | None) -> Plan:
    """`width` is None if the module takes any."""
    if isinstance(module, LayerNorm):
        raise Refusal("it is a cake_jit.nn.LayerNorm, which keeps its own settings")
    expect_own(module, "forward")
    shapes, names = context.shapes.of(module), parameters(module)
    others = [name for name in [*shapes, *module._modules] if name not in ("weight", "bias")]
    if others or any(shape != (width,) for shape in shapes.values()):
        raise Refusal(f"it has {(others or ['bias'])[0]}, which the kernels' norms do not")
    if len(names) not in (1, 2):
        raise Refusal(f"its forward takes ({', '.join(names)}), not a tensor and at most a gate")
    gate = inspect.signature(type(module).forward).parameters[names[-1]]
    gate_is_optional = len(names) == 2 and gate.default is None

    plain = (int, float, str, tuple, type(None))
    settings = {name: each for name, each in vars(module).items() if isinstance(each, plain)}
    key = type(module), repr(settings), tuple(shapes), width
    if key not in context.fits:
        gates = [True, False] if gate_is_optional else [len(names) == 2]
        context.fits[key] = _Probe(module, list(shapes), width, gates).dissect()
    anatomy: Anatomy = context.fits[key]
    patch: Patch = (
        NormPatch(module, anatomy)
        if len(names) == 1
        else GatedNormPatch(anatomy, names, gate_is_optional)
    )
    return Plan(describe(anatomy, is_gated=len(names) == 2), ((module, patch),))


def describe(anatomy: Anatomy, is_gated: bool = False) -> str:
    uniform = {x: each for (x, w), each in anatomy.by_dtypes.items() if w in (x, None)}
    usual = uniform.get(torch.bfloat16, uniform[torch.float32])
    how = f"{'layer_norm' if usual.centers else 'rms_norm'}, {usual}"
    if is_gated:
        how += ", with a gate"
    if anatomy.weight is None:
        how += ", no weight"
    if missing := [name for dtype, name in FLOATS.items() if dtype not in uniform]:
        how += f"; not in {' or '.join(missing)}, where it rounds differently"
    return how


class _Probe:
    """`gates` says whether the module is called with a gate, without one, or both."""

    def __init__(
        self, module: nn.Module, vectors: list[str], width: int | None, gates: list[bool]
    ) -> None:
        self._module, self._vectors, self._width, self._gates = module, vectors, width, gates

    def dissect(self) -> Anatomy:
        candidates = list(self._candidates())
        for is_gated, (rank, training) in itertools.product(self._gates, [(2, True), (3, False)]):
            case = self._with_gradients(is_gated, rank, training)
            candidates = [each for each in candidates if _explains(each, *case)]
            if not candidates:
                raise Refusal("its values are not those of a norm that the kernels compute")
        found = candidates[0]
        weight, bias = (name if name in self._vectors else None for name in ("weight", "bias"))
        by_autocast = {kind: self._fits(found, kind) for kind in ("cpu", "cuda")}
        return Anatomy(weight, self._width, self._fits(found, None), False, None, bias, by_autocast)

    def _candidates(self) -> Iterator[Normalizing]:
        settings, width = vars(self._module), self._width or _SOME_WIDTH
        epsilons = [e for name, e in settings.items() if "eps" in name and isinstance(e, float)]
        counts = [n for name, n in settings.items() if "group" in name and type(n) is int and n > 0]
        sizes = [size for n in counts if width % n == 0 for size in (n, width // n) if size < width]
        offsets = (0.0, 1.0) if "weight" in self._vectors else (0.0,)
        for eps, offset in itertools.product([*epsilons, *_USUAL_EPS], offsets):
            if self._gates == [False]:
                yield Normalizing(eps, offset, centers=True)
            firsts = (False, True) if True in self._gates else (False,)
            for size, first in itertools.product([None, *sizes], firsts):
                if "bias" not in self._vectors and (size or True in self._gates):
                    yield Normalizing(eps, offset, gate_first=first, group_size=size)

    def _samples(
        self, dtype: torch.dtype, weight_dtype: torch.dtype | None, is_gated: bool
    ) -> dict[str, Any]:
        """Rows from those that eps drowns to those in which it is lost, and not centered."""
        width = self._width or _SOME_WIDTH
        generator, rows = torch.Generator().manual_seed(0), max(16, 2048 // width)
        values = torch.randn(2 * rows + 2, width, generator=generator, dtype=torch.float32)
        sizes = torch.logspace(-4, 3 if dtype == torch.float16 else 9, rows, dtype=torch.float32)
        vectors = dict(zip(("weight", "bias"), values.to(weight_dtype or dtype), strict=False))
        return {
            "x": ((values[2 : rows + 2] + 0.5) * sizes[:, None]).to(dtype),
            "gate": (3 * values[rows + 2 :]).to(dtype) if is_gated else None,
            **{name: each if name in self._vectors else None for name, each in vectors.items()},
        }

    def _run(self, inputs: dict[str, Any], training: bool = True) -> Any:
        double = stand_in(self._module, training, **{name: inputs[name] for name in self._vectors})
        given = [inputs[name].clone() for name in ("x", "gate") if inputs[name] is not None]
        with isolated(double):
            result = double.forward(*given)
        if not isinstance(result, Tensor) or result.shape != given[0].shape:
            raise Refusal("it does not return one tensor like its input")
        if any(each._version for each in given):
            raise Refusal("it changes its input")
        return result

    def _with_gradients(
        self, is_gated: bool, rank: int, training: bool
    ) -> tuple[dict[str, Any], list[Tensor]]:
        inputs = self._samples(torch.float32, torch.float32, is_gated)
        for name, each in inputs.items():
            if each is not None:
                is_batched = rank == 3 and name in ("x", "gate")
                inputs[name] = (
                    (each.unflatten(0, (-1, 1)) if is_batched else each).clone().requires_grad_()
                )
        with torch.enable_grad():
            return inputs, _and_gradients(self._run(inputs, training), inputs)

    def _fits(self, found: Normalizing, autocast: str | None) -> Fits:
        fits: Fits = {}
        weight_dtypes = FLOATS if "weight" in self._vectors else [None]
        for dtype, weight_dtype in itertools.product(FLOATS, weight_dtypes):
            inputs = self._samples(dtype, weight_dtype, self._gates[0])
            with contextlib.suppress(Refusal), _as_under_autocast(autocast):
                result = self._run(inputs)
                if closest := _closest(found, inputs, result):
                    fits[dtype, weight_dtype] = closest
        return fits


def _and_gradients(result: Tensor, inputs: dict[str, Any]) -> list[Tensor]:
    if not result.requires_grad:
        return [result]
    leaves = [each for each in inputs.values() if each is not None]
    upstream = torch.arange(result.numel()).view_as(result).to(result).sin()
    return [result, *torch.autograd.grad(result, leaves, upstream, materialize_grads=True)]


def _explains(candidate: Normalizing, inputs: dict[str, Any], found: list[Tensor]) -> bool:
    """`found` is the module's result, and then its gradients."""
    with torch.enable_grad():
        expected = _and_gradients(candidate.in_pytorch(**inputs), inputs)
    if len(found) != len(expected):
        return False
    of_values, *of_gradients = map(_error, found, expected)
    return of_values <= 1e-5 and max(of_gradients) <= 1e-4


def _closest(found: Normalizing, inputs: dict[str, Any], result: Tensor) -> Normalizing | None:
    """These modules round in more places than the kernel does, so no setting has their bits."""
    x, weight = inputs["x"], inputs["weight"]
    if result.dtype not in (x.dtype, torch.float32):
        return None
    widens = result.dtype != x.dtype
    rounds_last = inputs["gate"] is None or found.gate_first or not widens
    roundings = (
        (False, True) if weight is not None and not found.centers and rounds_last else (False,)
    )
    options = [replace(found, round_before_weight=each, widens=widens) for each in roundings]
    with torch.autocast("cpu", enabled=False):
        errors = [_error(result, each.in_pytorch(**inputs)) for each in options]
    coarsest = max(torch.finfo(each.dtype).eps for each in (x, weight) if each is not None)
    return options[errors.index(min(errors))] if min(errors) <= max(2 * coarsest, 1e-5) else None


def _error(found: Tensor, expected: Tensor) -> float:
    """That of the worst row, by norm."""
    found, expected = found.detach().double(), expected.detach().double()
    errors = (found - expected).norm(dim=-1) / (expected.norm(dim=-1) + 1e-30)
    return float(errors.nan_to_num(torch.inf).max())


@contextlib.contextmanager
def _as_under_autocast(kind: str | None) -> Iterator[None]:
    """The CPU's autocast stands in for that of any kind of device."""
    widens = kind in autocast_widens("layer_norm")
    with torch.autocast("cpu", enabled=kind is not None), _WideningLayerNorm(widens):
        yield


class _WideningLayerNorm(TorchFunctionMode):
    def __init__(self, widens: bool) -> None:
        self.widens = widens

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_norm = getattr(function, "__name__", None) == "layer_norm"
        if is_norm and self.widens and torch.is_autocast_enabled("cpu"):
            args, kwargs = torch.utils._pytree.tree_map_only(Tensor, Tensor.float, (args, kwargs))
        return function(*args, **(kwargs or {}))

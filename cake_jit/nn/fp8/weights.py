"""A module's FP8 weights, as transformers holds them: codes, and `NAME_scale_inv` beside them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from cake_jit.errors import Refusal
from cake_jit.families.fp8_gemm.blocks import dequantized
from cake_jit.families.fp8_gemm.call import BLOCK, Pair, Weight
from cake_jit.formats import E4M3, ceil_div
from cake_jit.nn.context import Context
from cake_jit.nn.plain import parameter, why_no_kernels, why_subclass, why_unsupported
from cake_jit.nn.prebuilt import why_not_prebuilt
from cake_jit.ops.arguments import FLOATS
from cake_jit.routing.usage import Use

SCALES = "_scale_inv"
_SCALE_DTYPES = (*FLOATS, torch.float8_e8m0fnu)  # all of which float32 holds exactly


class Obstacle(NamedTuple):
    """Why the kernels cannot take a call.

    The module's own code needs a GPU and a kernel from the hub, so it runs only where that kernel
    may be the better one. Elsewhere the weights are dequantized.
    """

    cause: str
    runs_own_code: bool = False

    @property
    def instead(self) -> str:
        return "its own code runs" if self.runs_own_code else "its weights are dequantized"


def has_scales(module: nn.Module, name: str, context: Context) -> bool:
    return context.shapes.of(module).keys() >= {name, name + SCALES}


def expect_blocks(module: nn.Module, name: str, context: Context) -> None:
    """Refuses any other quantization than the one that the kernels read."""
    shapes, block = context.shapes.of(module), getattr(module, "block_size", None)
    codes, scales = parameter(module, name), parameter(module, name + SCALES)
    if codes.dtype in FLOATS:
        raise Refusal(f"its {name} was left in {codes.dtype}, not quantized")
    if codes.dtype != E4M3:
        kind = "packed FP4" if codes.dtype == torch.int8 else codes.dtype
        raise Refusal(f"its {name} is {kind}, not E4M3")
    if getattr(module, "activation_scheme", "dynamic") != "dynamic":
        raise Refusal("its activations have static scales")
    if block is None:
        raise Refusal("it has one scale for a whole matrix")
    if tuple(block) != (BLOCK, BLOCK):
        raise Refusal(f"its blocks are {' x '.join(map(str, block))}, not 128 x 128")
    *experts, rows, columns = shapes[name]
    if shapes[name + SCALES] != (*experts, ceil_div(rows, BLOCK), ceil_div(columns, BLOCK)):
        raise Refusal(f"its {name + SCALES} does not have one scale for each block")
    if scales.dtype not in _SCALE_DTYPES:
        raise Refusal(f"its {name + SCALES} is {scales.dtype}")


def pair(module: nn.Module, name: str) -> Pair:
    """transformers' parameters require grad, though it gives them none either."""
    codes, scales = parameter(module, name), parameter(module, name + SCALES)
    if torch.is_grad_enabled():
        codes, scales = codes.detach(), scales.detach()
    return codes, scales if scales.dtype == torch.float32 else scales.float()


def why_not_fp8(module: nn.Module, name: str) -> str | None:
    """Casts and sharding may come after `patch`."""
    codes = parameter(module, name)
    if codes.dtype != E4M3:  # and its scales may be gone
        return f"its {name} is now {codes.dtype}"
    scales = parameter(module, name + SCALES)
    return why_subclass(codes, name) or why_subclass(scales, name + SCALES)


def obstacle(module: nn.Module, names: Sequence[str], x: Tensor) -> Obstacle | None:
    cause = why_subclass(x, "input")
    for name in names:
        cause = cause or why_not_fp8(module, name)
    if cause is None and not (x.is_cpu or x.is_meta):
        cause = why_unsupported(x.device)
    if cause is not None:
        return Obstacle(cause, runs_own_code=True)
    cause = why_no_kernels(x)
    return None if cause is None else Obstacle(cause)


def not_prebuilt(x: Tensor, uses: Sequence[Use]) -> Obstacle | None:
    """A deployment with an older cache goes on with the kernels that it ran before."""
    cause = why_not_prebuilt(x.device, uses)
    return None if cause is None else Obstacle(cause, runs_own_code=x.is_cuda)


def dequantized_linear(x: Tensor, weight: Pair, bias: Tensor | None = None) -> Tensor:
    """In PyTorch, for what the kernels do not take, such as float64. `x` is not quantized."""
    return nn.functional.linear(x, dequantized(Weight(*weight), x.dtype), bias)

"""Softmax, its logarithm, and sparsemax. See docs/other-layers.md."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from cake_jit.ops import arguments as check
from cake_jit.ops.arguments import FLOATS
from cake_jit.ops.launch import Launch, like
from cake_jit.ops.op import Op
from cake_jit.scalars import as_builtin

_MAX_SCALE = 1e38  # FP32 still holds it in base 2


class Settings(NamedTuple):
    scale: float = 1.0
    causal: bool = False


def softmax(x: Tensor, dim: int = -1, *, scale: float = 1.0, causal: bool = False) -> Tensor:
    """The softmax of `scale * x` along `dim`, with a gradient.

    Args:
        x: BF16, FP16 or FP32, of any width. The result has its dtype.
        dim: It is dense in the result. If it is not dense in `x`, that is copied first.
        scale: Any finite number.
        causal: `x` is `[..., queries, keys]`. The last query sees every key, and each earlier one
            sees one fewer. Masked columns are not read, and their results and gradients are 0.
    """
    return _along(SOFTMAX.forward, x, dim, Settings(scale, causal))


def log_softmax(x: Tensor, dim: int = -1, *, scale: float = 1.0, causal: bool = False) -> Tensor:
    """The logarithm of `softmax`, which has the same arguments. Masked columns are `-inf`."""
    return _along(LOG_SOFTMAX.forward, x, dim, Settings(scale, causal))


def sparsemax(x: Tensor, dim: int = -1) -> Tensor:
    """The probabilities along `dim` that are nearest to `x`, with a gradient.

    They are `max(x - threshold, 0)`, with the threshold at which they add up to 1. The arguments
    are as for `softmax`.
    """
    return _along(SPARSEMAX.forward, x, dim, Settings())


def _along(op: Op, x: Tensor, dim: int, settings: Settings) -> Tensor:
    if type(dim) is int and dim == -1:
        return op(x, settings)[0]
    check.expect_rows("x", x)
    dim, rank = as_builtin(dim), x.dim()
    if isinstance(dim, bool) or not isinstance(dim, int):
        raise TypeError(f"dim must be an integer, got {type(dim).__name__}")
    if not -rank <= dim < rank:
        raise ValueError(f"dim must be from {-rank} to {rank - 1}, got {dim}")
    if dim % rank == rank - 1:
        return op(x, settings)[0]
    check.expect_flags(causal=settings.causal)
    if settings.causal:
        raise ValueError(f"dim must be the last dimension if causal is True, got {dim}")
    return op(x.movedim(dim, -1), settings)[0].movedim(-1, dim)


def _launch(form: str, x: Tensor, settings: Settings, output: str) -> Launch:
    check.expect_rows("x", x, min_rank=2 if settings.causal else 1)
    if settings.causal and x.shape[-2] > x.shape[-1]:
        raise check.refuse_shape("x", x, "no more queries than keys if causal is True")
    scale = check.expect_number("scale", settings.scale, -_MAX_SCALE, _MAX_SCALE)
    options = {"dtype": FLOATS[x.dtype]}
    return Launch(form, x.shape[-1], options, (scale, settings.causal), [like(output, x)])


class Passes(NamedTuple):
    forward: Op
    backward: Op


def _define(name: str, prefix: str) -> Passes:
    """`prefix` starts the names of its two forms."""

    def plan(x: Tensor, settings: Settings) -> Launch:
        return _launch(f"softmax.{prefix}fwd", x, settings, "out")

    def plan_backward(y: Tensor, y_grad: Tensor, settings: Settings) -> Launch:
        check.expect_like("y_grad", y_grad, y, y.shape)
        return _launch(f"softmax.{prefix}bwd", y, settings, "x_grad")

    def save(ctx: Any, args: Sequence[Any], results: Sequence[Any]) -> None:
        ctx.settings = args[1]
        ctx.save_for_backward(results[0])

    def gradient(ctx: Any, y_grad: Tensor) -> dict[str, Tensor]:
        return {"x": backward(*ctx.saved_tensors, y_grad, ctx.settings)[0]}

    backward = Op(f"{name}_backward", plan_backward, strided={"y": 1, "y_grad": 1})
    return Passes(Op(name, plan, save=save, backward=gradient, strided={"x": 1}), backward)


SOFTMAX = _define("softmax", "")
LOG_SOFTMAX = _define("log_softmax", "log_")
SPARSEMAX = _define("sparsemax", "sparse_")

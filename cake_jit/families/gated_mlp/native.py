"""The MLP in the tensors' own dtype, on a matrix of tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cake_jit.families.gated_act import op as gated_act
from cake_jit.families.gated_mlp import kernels
from cake_jit.families.gated_mlp.call import Needs, Settings, Weights
from cake_jit.ops.gemm import linear_into

_WORTH_PADDING = 2**23


def new_projected(x: Tensor, weights: Weights, tokens: int) -> Tensor:
    """A buffer for gate and up, in which each weight's projection is contiguous."""
    rows = weights.gate_weight.shape[0]
    return x.new_empty((tokens, rows) if weights.up_weight is None else (2, tokens, rows))


def forward(
    x: Tensor, weights: Weights, settings: Settings, out: Tensor, projected: Tensor | None
) -> None:
    """Fills `out`, and `projected` if it is given."""
    hidden = kernels.gate_up(x, weights, settings, projected)
    if hidden is None:
        hidden = _activate(settings, _project(x, weights, projected))
    if not kernels.down(hidden, weights.down_weight, weights.down_bias, out):
        linear_into(out, hidden, weights.down_weight, weights.down_bias)


def backward(
    x: Tensor,
    weights: Weights,
    settings: Settings,
    projected: Tensor | None,
    grad: Tensor,
    needs: Needs,
) -> dict[str, Tensor]:
    """The gradients that are needed, by name."""
    found = {"down_bias": grad.sum(0)} if needs.down_bias else {}
    if projected is None and (needs.projections or needs.down_weight):
        projected = _project(x, weights, None)
    if projected is None:
        return found
    if not needs.projections:
        if needs.down_weight:
            found["down_weight"] = _weight_grad(grad, _activate(settings, projected))
        return found

    parts, hidden = _gates_grad(grad, weights.down_weight, settings, projected, needs.down_weight)
    # With few tokens these GEMMs read the weights, and the later ones write as much. Taken in
    # turns they are 5% slower, since each read then waits for the L2 to write back.
    if needs.x:
        found["x"] = parts[0] @ weights.gate_weight
        if weights.up_weight is not None:
            found["x"].addmm_(parts[1], weights.up_weight)
    if hidden is not None:
        found["down_weight"] = _weight_grad(grad, hidden)
    del hidden, projected

    for name, part in zip(("gate", "up"), parts, strict=False):
        if getattr(needs, f"{name}_weight"):
            found[f"{name}_weight"] = _weight_grad(part, x)
        if getattr(needs, f"{name}_bias"):
            found[f"{name}_bias"] = part.sum(0)
    return found


def _weight_grad(grad: Tensor, x: Tensor) -> Tensor:
    # cuBLAS takes twice as long over one token as over two, which repays padding a large weight's.
    if x.shape[0] == 1 and x.is_cuda and grad.numel() * x.numel() >= _WORTH_PADDING:
        grad, x = (torch.cat([each, torch.zeros_like(each)]) for each in (grad, x))
    return grad.t() @ x


def _gates_grad(
    grad: Tensor, down_weight: Tensor, settings: Settings, projected: Tensor, recompute: bool
) -> tuple[Sequence[Tensor], Tensor | None]:
    """The gradient of each weight's projection, and the activation again if it is asked for."""
    if fused := kernels.gates_grad(grad, down_weight, settings, projected, recompute):
        return fused[0].unbind() if projected.dim() == 3 else fused[:1], fused[1]
    op = gated_act.RECOMPUTE if recompute else gated_act.BACKWARD
    gate_grad, up_grad, hidden, *_ = op.run(
        _gated_act_args(projected, grad @ down_weight, settings)
    )
    return [gate_grad] if up_grad is None else [gate_grad, up_grad], hidden


def _project(x: Tensor, weights: Weights, projected: Tensor | None) -> Tensor:
    projected = new_projected(x, weights, x.shape[0]) if projected is None else projected
    if weights.up_weight is None:
        linear_into(projected, x, weights.gate_weight, weights.gate_bias)
    else:
        linear_into(projected[0], x, weights.gate_weight, weights.gate_bias)
        linear_into(projected[1], x, weights.up_weight, weights.up_bias)
    return projected


def _activate(settings: Settings, projected: Tensor) -> Tensor:
    hidden: Tensor = gated_act.ACTIVATE.run(_gated_act_args(projected, None, settings))[0]
    return hidden


def _gated_act_args(
    projected: Tensor, grad: Tensor | None, settings: Settings
) -> tuple[object, ...]:
    x, up = projected.unbind() if projected.dim() == 3 else (projected, None)
    return x, up, grad, None, None, None, None, settings.gating()

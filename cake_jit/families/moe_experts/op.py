"""A layer of experts, forward and backward. See docs/experts.md."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from cake_jit.activation import Activation, as_activation
from cake_jit.errors import unknown
from cake_jit.families.moe_experts import passes, steps
from cake_jit.families.moe_experts.call import Needs, Settings, Stacks, check
from cake_jit.families.moe_rows.op import Order
from cake_jit.ops.arguments import any_requires_grad, autocast, expect_flags, without_autocast
from cake_jit.ops.composite import CompositeOp
from cake_jit.ops.views import as_matrix


def moe_experts(
    x: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: Activation | str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gated: bool = True,
    interleaved: bool = False,
    match_eager: bool = False,
    precision: str = "native",
) -> Tensor:
    """For each token, the sum over its choices of `weights` times that expert's MLP.

    Args:
        x: BF16, FP16 or FP32 `[..., hidden]`. Under autocast, it and the experts are cast first.
        gate_up_weight: `[experts, 2 * intermediate, hidden]`: gate's rows, then up's. A stack that
            is stored as `[experts, in, out]` is read in place when given as `stack.mT`.
        down_weight: `[experts, hidden, intermediate]`, likewise.
        ids: int32 or int64 `[..., top_k]`. One that is not an expert's adds nothing.
        weights: `[..., top_k]`.
        activation: An `Activation`, or the name of its kind.
        gate_up_bias: `[experts, 2 * intermediate]`.
        down_bias: `[experts, hidden]`.
        gated: If not, `gate_up_weight` has `intermediate` rows, and their result is activated.
        interleaved: Whether the gate is at the even rows and up at the odd ones.
        match_eager: Round inside the activation wherever eager PyTorch would.
        precision: Only `"native"`.
    """
    if precision != "native":
        raise ValueError(unknown("precision", precision, ["native"], list_all=True))
    expect_flags(gated=gated, interleaved=interleaved, match_eager=match_eager)
    settings = Settings(
        as_activation(activation), bool(gated), bool(interleaved), bool(match_eager)
    )
    x, *tensors = autocast((x, gate_up_weight, down_weight, gate_up_bias, down_bias))
    stacks = Stacks(*tensors)
    check(x, stacks, ids, weights, settings)

    tokens, (_, hidden, width) = as_matrix(x), stacks.down_weight.shape
    if hidden % 8 or width % 8:
        tokens, stacks = pad(tokens, (0, -hidden % 8)), _padded(stacks, settings)
    keep = any_requires_grad(x, *stacks, weights)
    choices = as_matrix(weights).float(), as_matrix(ids)
    result: Tensor = _FORWARD(tokens, *stacks, *choices, settings, keep)[0]
    if hidden % 8:
        result = result[:, :hidden].contiguous()
    return result if x.dim() == 2 else result.view(x.shape)


def _padded(stacks: Stacks, settings: Settings) -> Stacks:
    """With zeros up to multiples of 8, which grouped GEMMs need. Autograd takes them off again."""
    gate_up_weight, down_weight, gate_up_bias, down_bias = stacks
    _, hidden, width = down_weight.shape
    parts = (2, width) if settings.gated and not settings.interleaved else (1, -1)
    more = -width % 8 * (2 if settings.interleaved else 1)
    return Stacks(
        pad(gate_up_weight.unflatten(1, parts), (0, -hidden % 8, 0, more)).flatten(1, 2),
        pad(down_weight, (0, -width % 8, 0, -hidden % 8)),
        None
        if gate_up_bias is None
        else pad(gate_up_bias.unflatten(1, parts), (0, more)).flatten(1),
        None if down_bias is None else pad(down_bias, (0, -hidden % 8)),
    )


def _forward(
    x: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    weights: Tensor,
    ids: Tensor,
    settings: Settings,
    keep: bool,
) -> tuple[Tensor, Tensor | None, Tensor, Tensor, Tensor]:
    stacks = Stacks(gate_up_weight, down_weight, gate_up_bias, down_bias)
    with without_autocast(x):
        result, projected, order = passes.forward(x, stacks, weights, ids, settings, keep)
    return result, projected, *order


def _forward_fake(x: Tensor, gate_up_weight: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    (*_, ids, _, keep), (experts, width, _) = rest, gate_up_weight.shape
    projected = x.new_empty(ids.numel(), width) if keep else None
    order = [x.new_empty(each, dtype=torch.int32) for each in (experts + 1, ids.numel(), ids.shape)]
    return x.new_empty(x.shape), projected, *order


def _gradients(
    x: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    weights: Tensor,
    projected: Tensor,
    bounds: Tensor,
    slots: Tensor,
    rows: Tensor,
    grad: Tensor,
    settings: Settings,
    needs: list[bool],
) -> list[Tensor]:
    stacks, wanted = Stacks(gate_up_weight, down_weight, gate_up_bias, down_bias), Needs(*needs)
    if weights.numel() == 0:
        return [each.zero_() for each in _gradients_fake(x, *stacks, weights, needs)]
    order = Order(bounds, slots, rows)
    with without_autocast(x):
        found = passes.backward(x, stacks, weights, projected, order, grad, settings, wanted)
    return [found[name] for name in wanted.names()]


def _gradients_fake(*args: Any) -> list[Tensor]:
    wanted = [each for each, is_needed in zip(args, args[-1], strict=False) if is_needed]
    return [steps.new_stack(t) if t.dim() == 3 else t.new_empty(t.shape) for t in wanted]


def _save(ctx: Any, args: Sequence[Any], results: Sequence[Any]) -> None:
    (*tensors, _, ctx.settings, _), (_, projected, *order) = args, results
    if projected is not None:
        ctx.mark_non_differentiable(projected)
    ctx.save_for_backward(*tensors, projected, *order)


def _backward(ctx: Any, grad: Tensor, *unused: None) -> dict[str, Tensor]:
    needs = Needs(*ctx.needs_input_grad[: len(Needs._fields)])
    found = _GRADIENTS(*ctx.saved_tensors, grad, ctx.settings, needs)
    return dict(zip(needs.names(), found, strict=True))


_FORWARD = CompositeOp("moe_experts", _forward, _forward_fake, save=_save, backward=_backward)
_GRADIENTS = CompositeOp("moe_experts_backward", _gradients, _gradients_fake)

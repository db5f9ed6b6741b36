"""A layer of experts, forward and backward. See docs/experts.md."""

from torch import Tensor
from torch.nn.functional import pad

from cake_jit.activation import Activation, as_activation
from cake_jit.families.fp8_gemm.call import Pair, checked_weight, is_fp8
from cake_jit.families.gated_mlp.call import check_precision
from cake_jit.families.moe_experts import fp8_ops, passes
from cake_jit.families.moe_experts.call import Needs, Settings, Stacks, check
from cake_jit.families.moe_experts.gradient import differentiable
from cake_jit.families.moe_rows.op import Order
from cake_jit.ops.arguments import (
    any_requires_grad,
    autocast,
    expect_device,
    expect_flags,
    expect_rows,
    expect_tensor,
    refuse_shape,
    without_autocast,
)
from cake_jit.ops.views import as_matrix


def moe_experts(
    x: Tensor,
    gate_up_weight: Tensor | Pair,
    down_weight: Tensor | Pair,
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

    Both stacks may be pairs of FP8 codes and scales, with each expert's as `fp8_linear` takes them.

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
        precision: `"native"`, or `"fp8"` for every GEMM but those of the weights' gradients.
    """
    check_precision(precision)
    expect_flags(gated=gated, interleaved=interleaved, match_eager=match_eager)
    settings = Settings(
        as_activation(activation), bool(gated), bool(interleaved), bool(match_eager)
    )
    x, gate_up, down, *biases = autocast((x, gate_up_weight, down_weight, gate_up_bias, down_bias))
    expect_rows("x", x)
    if is_fp8(gate_up) or is_fp8(down):
        gate_up, gate_up_scales = checked_weight("gate_up_weight", gate_up, 3, x.device)
        down, down_scales = checked_weight("down_weight", down, 3, x.device)
        op, scales = fp8_ops.FROZEN, [gate_up_scales, down_scales]
    else:
        for name, stack in ("gate_up_weight", gate_up), ("down_weight", down):
            expect_device(name, expect_tensor(name, stack, x.dtype), x.device)
        op, scales = fp8_ops.TRAINING if precision == "fp8" else _NATIVE, []
    stacks = Stacks(gate_up, down, *biases)
    check(x, stacks, ids, weights, settings)

    tokens, (_, hidden, width) = as_matrix(x), stacks.down_weight.shape
    if hidden % 8 or width % 8:
        if scales:  # padding would move up's rows into other blocks
            raise refuse_shape("down_weight", stacks.down_weight, "widths that 8 divides, in FP8")
        tokens, stacks = pad(tokens, (0, -hidden % 8)), _padded(stacks, settings)
    keep = any_requires_grad(x, *stacks, weights)
    inputs = tokens, *stacks, as_matrix(weights).float(), *scales, as_matrix(ids)
    result: Tensor = op(*inputs, settings, keep)[0]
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
    stacks = Stacks(gate_up_weight, down_weight, gate_up_bias, down_bias)
    order = Order(bounds, slots, rows)
    return passes.backward(x, stacks, weights, projected, order, grad, settings, Needs(*needs))


_NATIVE = differentiable("moe_experts", _forward, passes.new_results, _gradients)

"""A router's choice of experts. See docs/experts.md."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cake_jit.errors import unknown
from cake_jit.families.gated_act.op import as_float32
from cake_jit.ops import arguments as check
from cake_jit.ops.arguments import FLOATS
from cake_jit.ops.launch import Launch, Output, like
from cake_jit.ops.op import Op
from cake_jit.ops.views import rows_of

MAX_EXPERTS = 4096
SCORINGS = ("softmax", "sigmoid")


class Settings(NamedTuple):
    top_k: int
    scoring: str = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1


def moe_route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Each token's float32 weights and int32 ids, `[..., top_k]`, with a gradient for `logits`.

    The best choice comes first, and a tie goes to the lower id.

    Args:
        logits: BF16, FP16 or FP32 `[..., experts]`.
        top_k: How many experts each token gets.
        scoring: `"softmax"` or `"sigmoid"`.
        renormalize: Divide the chosen scores by their sum.
        bias: `[experts]`. Is added to the scores for the choice, and not for the weights.
        groups: Of neighbouring experts. A group's score is the sum of its best two.
        top_groups: How many groups a token may choose from.
        scale: Multiplies the weights last.
    """
    settings = Settings(top_k, scoring, renormalize, scale, groups, top_groups)
    weights, ids = ROUTE(logits, as_float32(bias), settings)
    return weights, ids


def _plan(logits: Tensor, bias: Tensor | None, settings: Settings) -> Launch:
    launch = _plan_padded(logits, bias, None, settings)
    return launch._replace(scalars=(None, *launch.scalars))


def _plan_padded(
    logits: Tensor, bias: Tensor | None, padding: Tensor | None, settings: Settings
) -> Launch:
    """A token that the bools of `padding` mark gets the id -1, so that no expert is read for it."""
    scoring, experts = _checked_scoring(logits, settings), logits.shape[-1]
    if bias is not None:
        check.expect_device("bias", check.expect_tensor("bias", bias, torch.float32), logits.device)
        if bias.shape != (experts,):
            raise check.refuse_shape("bias", bias, f"shape [{experts}]")
    top_k, groups, top_groups = settings.top_k, settings.groups, settings.top_groups
    _expect_count("groups", groups, experts)
    if experts % groups:
        raise ValueError(f"groups must divide the {experts} experts, got {groups}")
    _expect_count("top_groups", top_groups, groups)
    _expect_count("top_k", top_k, experts // groups * top_groups)
    shape = (*logits.shape[:-1], top_k)
    outputs = [Output("weights", shape, torch.float32), Output("ids", shape, torch.int32)]
    options, scalars = {"dtype": FLOATS[logits.dtype]}, (*scoring, groups, top_groups)
    return Launch("moe_route.fwd", rows_of(logits), options, scalars, outputs)


def _plan_backward(logits: Tensor, ids: Tensor, weights_grad: Tensor, settings: Settings) -> Launch:
    scoring, options = _checked_scoring(logits, settings), {"dtype": FLOATS[logits.dtype]}
    return Launch("moe_route.bwd", rows_of(logits), options, scoring, [like("logits_grad", logits)])


def _checked_scoring(logits: Tensor, settings: Settings) -> tuple[bool, bool, float]:
    check.expect_rows("logits", logits)
    if not 1 <= logits.shape[-1] <= MAX_EXPERTS:
        raise check.refuse_shape("logits", logits, f"1 to {MAX_EXPERTS} experts")
    if settings.scoring not in SCORINGS:
        raise ValueError(unknown("scoring", settings.scoring, SCORINGS, list_all=True))
    largest = torch.finfo(torch.float32).max
    scale = check.expect_number("scale", settings.scale, -largest, largest)
    return settings.scoring == "sigmoid", settings.renormalize, scale


def _expect_count(name: str, value: object, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if not 1 <= value <= most:
        raise ValueError(f"{name} must be from 1 to {most}, got {value}")


def _save(ctx: Any, args: Sequence[Any], results: Sequence[Any]) -> None:
    logits, _, ctx.settings = args
    ctx.save_for_backward(logits, results[1])


def _backward(ctx: Any, weights_grad: Tensor, _: None) -> dict[str, Tensor]:
    logits, ids = ctx.saved_tensors
    return {"logits": BACKWARD(logits, ids, weights_grad, ctx.settings)[0]}


BACKWARD = Op("moe_route_backward", _plan_backward)
PADDED = Op("_moe_route_padded", _plan_padded)
ROUTE = Op("moe_route", _plan, save=_save, backward=_backward)

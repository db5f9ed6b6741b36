"""`token_log_probs`'s forward and backward."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from cake_jit.families.log_probs.call import Settings, mark_constants, new_results, stats_in
from cake_jit.families.log_probs.kernels import Kernels, Upstream
from cake_jit.ops.composite import CompositeOp
from cake_jit.ops.views import as_matrix, as_rows


def _forward(logits: Tensor, target: Tensor, settings: Settings) -> list[Tensor]:
    kernels, results = Kernels(settings, target), new_results(target, settings)
    partials = kernels.new_partials(1)
    kernels.stats(as_matrix(as_rows(logits)), partials[0])
    kernels.finish(partials, logits.shape[-1], results)
    return results


def _gradient(
    logits: Tensor,
    target: Tensor,
    softmax: Tensor,
    log_probs_grad: Tensor | None,
    entropy_grad: Tensor | None,
    settings: Settings,
) -> Tensor:
    out, upstream = logits.new_empty(logits.shape), Upstream.of(log_probs_grad, entropy_grad)
    Kernels(settings, target).grad(as_matrix(as_rows(logits)), softmax, upstream, as_matrix(out))
    return out


def _save(ctx: Any, args: Sequence[Any], results: Sequence[Tensor]) -> None:
    logits, target, ctx.settings = args
    mark_constants(ctx, results, ctx.settings)
    ctx.save_for_backward(logits, target, results[0])


def _backward(ctx: Any, *grads: Tensor | None) -> dict[str, Tensor]:
    upstream = stats_in(grads, ctx.settings)
    gradient = _GRADIENT(*ctx.saved_tensors, upstream.log_probs, upstream.entropy, ctx.settings)
    return {"logits": gradient}


OP = CompositeOp(
    "token_log_probs",
    _forward,
    lambda logits, target, settings: new_results(target, settings),
    save=_save,
    backward=_backward,
)
_GRADIENT = CompositeOp(
    "token_log_probs_backward", _gradient, lambda logits, *_: logits.new_empty(logits.shape)
)

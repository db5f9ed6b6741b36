"""The mean of `linear_divergence` plus the student's cross-entropy, from one set of logits.

Forward adds the two gradients of each chunk's logits, so the cross-entropy costs no GEMM.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cake_jit.families.cross_entropy import call as cross_entropy
from cake_jit.families.cross_entropy.kernels import Kernels, new_finished
from cake_jit.families.divergence import from_logits, linear
from cake_jit.families.divergence.call import Settings
from cake_jit.ops.arguments import without_autocast
from cake_jit.ops.composite import CompositeOp
from cake_jit.ops.gemm import scaled_sum


def _forward(
    student_hidden: Tensor,
    student_weight: Tensor,
    student_bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    target: Tensor,
    needs: list[bool],
    ignore_index: int,
    nll_weight: float,
    settings: Settings,
) -> list[Tensor]:
    """The loss, the factor that the sums still lack, and the sums that `needs` asks for."""
    student = linear.Layer(student_hidden, student_weight, student_bias)
    teacher = linear.Layer(teacher_hidden, teacher_weight, teacher_bias)
    scale, softcap = settings.student_logit_scale, settings.student_softcap
    of_labels = cross_entropy.Settings(ignore_index, "sum", 0.0, scale, softcap, 0.0, None, 0)
    mask, whole = target != ignore_index, Kernels(of_labels, target, None)
    if target.is_cpu:
        whole.check_targets(len(student_weight))

    chunks = linear.Chunks(student, teacher, mask, needs)
    labels, stats = chunks.head.by_row(target.flatten()), whole.new_stats()
    divergences, entropy, summary, _ = linear.new_results(chunks.head.hidden, "none")
    lift = min(linear.lift(settings), 64 / (nll_weight * scale))
    lifts = divergences.new_full(divergences.shape, lift)
    with without_autocast(student_hidden):
        for rows, logits, *rest in chunks:
            out = [each[rows] for each in (divergences, entropy, summary)]
            kernels = Kernels(of_labels, labels[rows], None)
            if not chunks.sums:
                from_logits.FORWARD.run((logits, *rest, settings), out)
                kernels.stats(logits, stats[rows])
                continue
            gradient = logits.new_empty(logits.shape)
            from_logits.FUSED.run((logits, *rest, lifts[rows], settings), [*out, gradient])
            kernels.fused(logits, None, stats.new_full((), lift * nll_weight), stats[rows])
            chunks.add_gradient(rows, logits.add_(gradient))
            del gradient  # before the next chunk's is made

    chunks.head.to_tokens(stats)
    whole.finish(stats, len(student_weight), nll := new_finished(target, "sum"))
    counted = mask.sum()
    loss = (divergences.sum() + nll_weight * nll.loss) / counted
    return [loss, 1 / (lift * counted.clamp(min=1).float()), *chunks.sums]


def _forward_fake(*args: Any) -> list[Tensor]:
    scalars = [args[0].new_empty((), dtype=torch.float32) for _ in range(2)]
    return [*scalars, *linear.sums_fake(*args)]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, ctx.summed, ctx.rest, ctx.dtype = inputs[:7], inputs[7], inputs[8:], inputs[0].dtype
    ctx.has_sums = linear.has_sums(tensors[:3], ctx.summed)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*(output[1:] if ctx.has_sums else tensors))


def _backward(ctx: Any, grad: Tensor, *_: None) -> dict[str, Tensor]:
    summed, saved = ctx.summed, ctx.saved_tensors
    if not ctx.has_sums:
        summed = list(ctx.needs_input_grad[:3])
        saved = LOSS(*saved, summed, *ctx.rest)[1:]
    factor, *sums = saved
    names = [name for name, each in zip(linear.STUDENT, summed, strict=True) if each]
    pairs = zip(names, sums, strict=True)
    return {name: scaled_sum(each, grad * factor, ctx.dtype) for name, each in pairs}


LOSS = CompositeOp("_linear_distillation", _forward, _forward_fake, save=_save, backward=_backward)

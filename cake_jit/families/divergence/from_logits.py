"""`divergence`'s forward and backward, each one launch, or both in one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cake_jit.families.divergence.call import Settings
from cake_jit.ops.arguments import FLOATS
from cake_jit.ops.launch import Launch, Output, like
from cake_jit.ops.op import Op
from cake_jit.ops.views import rows_of

SUMMARY_WIDTH = 5  # the floats of `Summary` in problem.h


def _results(student: Tensor) -> list[Output]:
    tokens = student.shape[:-1]
    return [
        Output("divergence", tokens, torch.float32),
        Output("entropy", tokens, torch.float32),
        Output("summary", (*tokens, SUMMARY_WIDTH), torch.float32),
    ]


def _plan(student: Tensor, teacher: Tensor, mask: Tensor | None, settings: Settings) -> Launch:
    return _launch("divergence.fwd", student, teacher, settings, _results(student))


def _plan_fused(
    student: Tensor, teacher: Tensor, mask: Tensor | None, upstream: Tensor, settings: Settings
) -> Launch:
    outputs = [*_results(student), like("grad", student)]
    return _launch("divergence.fused", student, teacher, settings, outputs)


def _plan_backward(
    student: Tensor,
    teacher: Tensor,
    mask: Tensor | None,
    summary: Tensor,
    upstream: Tensor,
    settings: Settings,
) -> Launch:
    return _launch("divergence.bwd", student, teacher, settings, [like("grad", student)])


def _launch(
    form: str,
    student: Tensor,
    teacher: Tensor,
    settings: Settings,
    outputs: Sequence[Output | None],
) -> Launch:
    options: dict[str, str | bool] = {
        "kind": settings.kind,
        "dtype": FLOATS[student.dtype],
        "teacher_dtype": "same" if teacher.dtype == student.dtype else FLOATS[teacher.dtype],
        "capped": settings.student_softcap is not None or settings.teacher_softcap is not None,
    }
    if form != "divergence.bwd":
        options["entropy"] = settings.return_entropy
    return Launch(form, student.shape[-1], options, settings[1:-1], outputs, rows=rows_of(student))


def _save(ctx: Any, args: Sequence[Any], results: Sequence[Tensor]) -> None:
    student, teacher, mask, ctx.settings = args
    _, entropy, summary = results
    ctx.mark_non_differentiable(entropy, summary)
    ctx.save_for_backward(student, teacher, mask, summary)


def _backward(ctx: Any, grad: Tensor, *_: None) -> dict[str, Tensor]:
    return {"student": BACKWARD(*ctx.saved_tensors, grad, ctx.settings)[0]}


_STRIDED = {"student": 1, "teacher": 1}
FORWARD = Op("divergence", _plan, save=_save, backward=_backward, strided=_STRIDED)
BACKWARD = Op("divergence_backward", _plan_backward, strided=_STRIDED)
FUSED = Op("_divergence_fused", _plan_fused, strided=_STRIDED)

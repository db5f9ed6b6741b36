"""Workloads and candidates of the `rms_norm` family. A shape is rows x width."""

from typing import Any

import torch
from torch import Tensor

from cake_jit import reference
from cake_jit.jit.family import Value
from cake_jit.ops.arguments import FLOATS
from cake_jit.ops.outputs import NO_BUFFERS, shared_empties
from cake_jit.ops.rms_norm.call import Settings, outputs_of
from cake_jit.ops.rms_norm.eager import workspace_shape
from cake_jit.routing.table import current_table
from cake_jit.tuning.workload import Shape, Workload, every_combination, spell_shape

_EPS = 1e-6


def shapes(form: str, device: torch.device) -> list[Shape]:
    return [(4096, width) for width in ((4096, 8192, 16384) if device.type == "cuda" else (4096,))]


def tuning_shapes(form: str, device: torch.device) -> list[Shape]:
    return [(131072, 128), (16384, 1024), *shapes(form, device)]


def workload(form: str, shape: Shape, device: torch.device, **options: Value) -> Workload:
    if len(shape) != 2:
        raise ValueError(f"shape must be rows x width, got {spell_shape(shape)}")
    family = current_table().family_of(form)
    given: dict[str, Any] = {**family.forms[form], **family.options.complete(options)}
    dtype = next(each for each, name in FLOATS.items() if name == given["dtype"])
    generator = torch.Generator(device).manual_seed(0)

    def normal(*size: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(size, dtype=dtype, device=device, generator=generator)

    x, residual = normal(*shape), normal(*shape) if given["adds"] else None
    weight_dtype = torch.float32 if given["weight"] == "fp32" else dtype
    weight = None if given["weight"] == "none" else normal(shape[1], dtype=weight_dtype)
    if given["backward"]:
        return _backward(x, residual, weight, normal(*shape))
    return _forward(x, residual, weight, given)


def _forward(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, given: dict[str, Any]
) -> Workload:
    format, nothing = given["format"], x.new_empty(0)
    scale = torch.tensor(0.03, device=x.device) if format == "fp8_tensor" else None
    written: tuple[Tensor, ...] = (torch.empty_like(x), nothing)
    if format != "none":
        outputs = outputs_of(Settings(_EPS, 0, False, format=format), x)
        written = outputs.complete(NO_BUFFERS, *shared_empties(x.device, outputs.scale_dtype))[::2]

    def expected() -> list[Tensor]:
        rounding = {"round_before_weight": given["round_before_weight"]}
        if residual is None:
            result, total = reference.rms_norm(x, weight, **rounding), nothing
        else:
            result, total = reference.add_rms_norm(
                x, residual, weight, round_sum=given["round_sum"], **rounding
            )
        if format == "none":
            return [result, nothing, total]
        return [*reference.quantize(result, format=format, scale=scale)[::2], total]

    inputs = (x, residual, weight, scale, _EPS, 0.0, None, None, None)
    total = nothing if residual is None else torch.empty_like(x)
    return Workload(x.shape[1], inputs, (*written, total), expected)


class _Backward(Workload):
    @property
    def bytes_moved(self) -> int:
        """The workspace is our cost, and no part of the floor."""
        workspace = self.inputs[-1]
        return super().bytes_moved - (0 if workspace is None else int(workspace.nbytes))


def _backward(x: Tensor, of_sum: Tensor | None, weight: Tensor | None, grad: Tensor) -> Workload:
    workspace = None if weight is None else torch.empty(workspace_shape(x), device=x.device)
    outputs = [torch.empty_like(x), x.new_empty(0) if weight is None else torch.empty_like(weight)]

    def expected() -> list[Tensor]:
        leaves = [each.double().requires_grad_() for each in (x, weight) if each is not None]
        result = torch.nn.functional.rms_norm(
            leaves[0], [x.shape[1]], None if weight is None else leaves[1], _EPS
        )
        of_x, *of_weight = torch.autograd.grad(result, leaves, grad.double())
        exact = [of_x if of_sum is None else of_x + of_sum, *(of_weight or outputs[1:])]
        return [each.to(like.dtype) for each, like in zip(exact, outputs, strict=True)]

    inputs = (x, of_sum, weight, grad, _EPS, 0.0, workspace)
    tolerance = max(torch.finfo(x.dtype).eps, 1e-5)
    return _Backward(x.shape[1], inputs, outputs, expected, tolerance)


def hard_cases(form: str, device: torch.device, **options: Value) -> list[Workload]:
    return [
        workload(form, shape, device, **options) for shape in [(301, 24), (131, 431), (3, 40008)]
    ]


def candidates(form: str, device: torch.device, size: int) -> list[dict[str, Value]]:
    if device.type == "cpu":
        return [{}]
    held = [1] if size <= 256 else [1, 2, 4, 8]
    shares = every_combination(
        row_threads=[256, 512, 1024], chunks_per_thread=held, resident_threads=[512, 1024]
    )
    hints = every_combination(evict_first_mib=[32, 64], row_ahead=[False, True])
    return [share | hint for share in shares for hint in hints]

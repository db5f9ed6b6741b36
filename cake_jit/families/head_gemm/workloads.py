"""Workloads and candidates of `head_gemm`. A shape is tokens x hidden x classes."""

from collections.abc import Callable

import torch
from torch import Tensor

from cake_jit.families.head_gemm.head import PARTIAL_CLASSES, PARTIAL_WORDS
from cake_jit.families.log_probs.workloads import partial_of
from cake_jit.formats import ceil_div
from cake_jit.jit.family import Value
from cake_jit.ops.arguments import dtype_named
from cake_jit.ops.gemm import multiply_into
from cake_jit.ops.workload import Shape, Workload, every_combination, expect_sizes, normals

_FIRST = 24  # of a call's rows in its batch


def shapes(form: str, device: torch.device) -> list[Shape]:
    return [(4096, 4096, 128256), (8192, 1024, 151936)] if device.type == "cuda" else [(16, 8, 64)]


def workload(form: str, shape: Shape, device: torch.device, **options: Value) -> Workload:
    return _Call(shape, shape[0], device, options).of(form, is_plain=True)


def hard_cases(form: str, device: torch.device, **options: Value) -> list[Workload]:
    """All rows count, some, or none."""
    cases = [((1, 8, 8), 1), ((700, 328, 1032), 700), ((700, 200, 520), 291), ((130, 64, 72), -3)]
    calls = [_Call(shape, counted, device, options) for shape, counted in cases]
    return [call.of(form, is_plain) for call in calls for is_plain in (True, False)]


def candidates(form: str, device: torch.device, size: int) -> list[dict[str, Value]]:
    names = ["consumer_rows", "tile_cols", "ping_pong", "stages"]
    tiles = [(64, 256, False, 4), (128, 128, False, 4), (128, 192, True, 5), (128, 128, True, 6)]
    rest = every_combination(band=[4, 8, 16], store_boxes=[0, 1, 2])
    return [dict(zip(names, tile, strict=True)) | each for tile in tiles for each in rest]


class _Call:
    def __init__(
        self, shape: Shape, counted: int, device: torch.device, options: dict[str, Value]
    ) -> None:
        self.tokens, self.width, self.classes = expect_sizes(shape, "tokens x hidden x classes")
        self.normal = normals(device, dtype_named(options.get("dtype", "bf16")))
        self.hidden: Tensor = self.normal(self.tokens, self.width)
        self.weight: Tensor = self.normal(self.classes, self.width) * self.width**-0.5
        self.options, self.live = options, max(counted, 0)
        self.counted = torch.tensor([_FIRST + counted], dtype=torch.int32, device=device), _FIRST

    def of(self, form: str, is_plain: bool) -> Workload:
        """One that is not plain has a bias, or adds to its result."""
        found: Workload = getattr(self, form.partition(".")[2])(is_plain)
        return found

    def logits(self, is_plain: bool) -> Workload:
        bias = None if is_plain else self.normal(self.classes)
        inputs = (self.hidden, self.weight, *self.counted, bias)
        out = self.normal(self.tokens, self.classes)
        rest = out[self.live :].clone()

        def expected() -> Tensor:
            return torch.cat([self._logits(bias), rest])

        return self._workload(inputs, out, expected, self._multiply, rest.numel() > 0)

    def partials(self, is_plain: bool) -> Workload:
        """Its factors have so few bits that no order of a sum changes a logit."""
        self.hidden, self.weight = self.hidden.round(), (self.weight * 64).round() / 64
        bias, start = (None, 0) if is_plain else (self.normal(self.classes).round(), 1000)
        softcap = 2.0 if self.options.get("capped") else None
        target = torch.arange(self.tokens, device=self.hidden.device) * 37 % (self.classes + 9)
        parts = ceil_div(self.classes, PARTIAL_CLASSES)
        out = self.normal(parts, self.tokens, PARTIAL_WORDS, dtype=torch.float32)
        rest, all_extras = out[:, self.live :].clone(), bool(self.options.get("all_extras"))

        def expected() -> Tensor:
            found = [
                partial_of(
                    part,
                    target[: self.live] + start,
                    softcap,
                    all_extras,
                    start + i * PARTIAL_CLASSES,
                )
                for i, part in enumerate(self._logits(bias).split(PARTIAL_CLASSES, 1))
            ]
            return torch.cat([torch.stack(found), rest], 1)

        inputs = (self.hidden, self.weight, *self.counted, bias, target + start, start)
        return self._workload(
            (*inputs, 1.0, softcap, 1.0), out, expected, self._multiply, rest.numel() > 0
        )

    def hidden_grad(self, is_plain: bool) -> Workload:
        gradient, out = self._gradient(), self.normal(self.tokens, self.width, dtype=torch.float32)
        before = out.clone()
        tokens = torch.arange(self.tokens, device=out.device)
        tokens[: self.live] = tokens[: self.live].flip(0)

        return self._workload(
            (gradient, self.weight, *self.counted, tokens),
            out,
            lambda: before + gradient[tokens].float() @ self.weight.float(),
            lambda: multiply_into(out, gradient, self.weight, add=False),
            reads_out=True,
        )

    def weight_grad(self, is_plain: bool) -> Workload:
        gradient = self._gradient()
        factor = gradient.new_full((), 0.3, dtype=torch.float32) if is_plain else None
        out = self.normal(*self.weight.shape, dtype=gradient.dtype if is_plain else torch.float32)
        before = None if is_plain else out.clone()

        def expected() -> Tensor:
            total = gradient.float().T @ self.hidden.float()
            return total * 0.3 if before is None else total + before

        inputs = (gradient, self.hidden, *self.counted, factor, not is_plain)
        return self._workload(inputs, out, expected, lambda: gradient.T @ self.hidden, not is_plain)

    def _logits(self, bias: Tensor | None) -> Tensor:
        """Of the rows that count. The others keep what they had."""
        exact = self.hidden[: self.live].float() @ self.weight.float().T
        return (exact if bias is None else exact + bias).to(self.hidden.dtype)

    def _multiply(self) -> Tensor:
        return self.hidden @ self.weight.T

    def _gradient(self) -> Tensor:
        gradient: Tensor = self.normal(self.tokens, self.classes)
        gradient[self.live :] = 0
        return gradient

    def _workload(
        self,
        inputs: tuple[object, ...],
        out: Tensor,
        expected: Callable[[], Tensor],
        general: Callable[[], object],
        reads_out: bool,
    ) -> Workload:
        return Workload(
            self.tokens,
            inputs,
            [out],
            lambda: [expected().to(out.dtype)],
            max(torch.finfo(out.dtype).eps / 4, 5e-4),  # tensor cores truncate their long sums
            general,
            flops=2 * self.live * self.width * self.classes,
            in_place=[out] if reads_out else [],
            rows=self.width,
        )

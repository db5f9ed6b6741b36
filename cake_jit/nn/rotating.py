"""What a model's function for RoPE computes, and how that is found out from its values."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from cake_jit.errors import Refusal
from cake_jit.families.rope import reference
from cake_jit.families.rope.plan import Settings
from cake_jit.nn.isolation import isolated
from cake_jit.ops.arguments import FLOATS

# `rotate(heads, cos, sin)` is the kernel, or its formula. The angles broadcast against the heads.
Rotate = Callable[[Sequence[Tensor], Tensor, Tensor], Sequence[Tensor]]

_SIZES, _WIDTH, _PART = (2, 3, 5), 16, 8  # of the samples, and the columns of a partial rotation
# The ranks of the heads and of the angles, and where the angles may lack the heads' dimension.
_LAYOUTS = {(4, 3): (1, 2), (3, 2): (1, 0), (4, 4): (None,), (4, 2): (None,)}
_DTYPES = list(itertools.product(FLOATS, FLOATS))


@dataclass(frozen=True)
class Rotating:
    """How to get a function's results from the `rope` family.

    Attributes:
        pairing: "halves", "interleaved", or "split" if it takes the latter and returns the former.
        angles: "per column", "per pair", "first half" of a value for each column, or "complex".
        part: Which columns it rotates if it has fewer angles: "leading", "trailing" or None.
        layouts: By the ranks of the heads and the angles, the dimension that the angles lack.
            With None they broadcast as they are.
        widened: The dtypes of heads and angles for which a 16-bit input gives an FP32 result.
    """

    pairing: str
    angles: str
    part: str | None = None
    layouts: tuple[tuple[tuple[int, int], int | None], ...] = ()
    widened: frozenset[tuple[torch.dtype, torch.dtype]] = frozenset()

    @property
    def settings(self) -> Settings:
        return Settings(self.pairing == "interleaved", self.angles == "per column")

    @property
    def keeps_columns(self) -> bool:
        """Whether the kernel sees whole heads as they are, and so can normalize them."""
        return self.pairing != "split" and self.part != "trailing"

    def cos_and_sin(self, x: Tensor, angles: Sequence[Tensor]) -> tuple[Tensor, Tensor] | None:
        """As the kernel takes them beside `x`. None for ranks or widths that were not confirmed."""
        cos, sin = (angles[0].real, angles[0].imag) if self.angles == "complex" else angles
        if self.angles == "first half":
            cos, sin = cos[..., : cos.shape[-1] // 2], sin[..., : sin.shape[-1] // 2]
        rotated = self._rotated(cos)
        if rotated % 2 or rotated > x.shape[-1] or (rotated < x.shape[-1] and self.part is None):
            return None
        for ranks, dim in self.layouts:
            if ranks == (x.dim(), cos.dim()):
                while cos.dim() < x.dim():
                    cos, sin = cos.unsqueeze(dim or 0), sin.unsqueeze(dim or 0)
                return cos, sin
        return None

    def apply(
        self, heads: Sequence[Tensor], cos: Tensor, sin: Tensor, rotate: Rotate
    ) -> list[Tensor]:
        kept = heads[0].shape[-1] - self._rotated(cos)
        if self.part == "trailing" and kept:
            turned = self.apply([x[..., kept:] for x in heads], cos, sin, rotate)
            return [torch.cat([x[..., :kept], y], -1) for x, y in zip(heads, turned, strict=True)]
        if self.pairing == "split":
            heads = [x.unflatten(-1, (-1, 2)).mT.flatten(-2) for x in heads]
        return list(rotate(heads, cos, sin))

    def _rotated(self, cos: Tensor) -> int:
        return cos.shape[-1] * (1 if self.angles == "per column" else 2)

    def __str__(self) -> str:
        words = {"halves": [], "interleaved": ["interleaved"], "split": ["after splitting pairs"]}
        return ", ".join(["rope", *words[self.pairing]])


def fit(function: Callable[..., Any], tensors: int, is_complex: bool) -> Rotating:
    """`function` takes that many tensors of heads, then cos and sin or else complex angles."""
    kinds = ["complex"] if is_complex else ["per column", "per pair", "first half"]
    with torch.enable_grad():
        for pairing, angles in itertools.product(("halves", "interleaved", "split"), kinds):
            probe = _Probe(function, tensors, Rotating(pairing, angles))
            if layouts := probe.layouts():
                found = replace(probe.rotating, layouts=layouts)
                probe = _Probe(function, tensors, found)
                return replace(found, part=probe.part(), widened=probe.widened())
    raise Refusal("its rotation is none that rope computes")


@dataclass(frozen=True)
class _Probe:
    function: Callable[..., Any]
    tensors: int
    rotating: Rotating

    def layouts(self) -> tuple[tuple[tuple[int, int], int | None], ...]:
        found = {}
        for ranks, dims in _LAYOUTS.items():
            for dim in dims:
                if self._agrees(replace(self.rotating, layouts=((ranks, dim),)), _WIDTH):
                    found[ranks] = dim
        return tuple(found.items())

    def part(self) -> str | None:
        parts = ("leading", "trailing") if self.rotating.pairing != "split" else ()
        return next((p for p in parts if self._agrees(replace(self.rotating, part=p), _PART)), None)

    def widened(self) -> frozenset[tuple[torch.dtype, torch.dtype]]:
        """Raises if a result has neither the input's dtype nor FP32."""
        found = set()
        for dtype, angle_dtype in _DTYPES:
            heads, angles = self._samples(self.rotating, _WIDTH)
            angles = [each if each.is_complex() else each.to(angle_dtype) for each in angles]
            results = self._call([each.to(dtype) for each in heads], angles)
            dtypes = {each.dtype for each in results or heads}
            if dtypes not in ({dtype}, {torch.float32}):
                raise Refusal("its rotation returns a dtype of its own")
            if dtypes != {dtype}:
                found.add((dtype, angle_dtype))
        return frozenset(found)

    def _samples(self, rotating: Rotating, rotated: int) -> tuple[list[Tensor], list[Tensor]]:
        """Heads from tiny to huge, and angles of which no two are alike."""
        ((rank, angle_rank), dim), generator = rotating.layouts[0], torch.Generator().manual_seed(0)
        leading, heads_at = _SIZES[4 - rank :], 1 if dim is None else dim
        sizes = torch.logspace(-6, 9, math.prod(leading), dtype=torch.float32).view(*leading, 1)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32)

        heads = [normal(*leading, _WIDTH) * sizes for _ in range(self.tensors)]
        columns = rotated if rotating.angles in ("per column", "first half") else rotated // 2
        shape = [*leading[:heads_at], *([1] if dim is None else []), *leading[heads_at + 1 :]]
        cos, sin = (normal(*shape[1 - angle_rank :], columns) for _ in range(2))
        return heads, [torch.complex(cos, sin)] if rotating.angles == "complex" else [cos, sin]

    def _call(self, heads: list[Tensor], angles: list[Tensor]) -> list[Tensor] | None:
        """None if the function does not take these shapes."""
        with isolated(nn.Module()):
            try:
                results = self.function(*heads, *angles)
            except (RuntimeError, IndexError, ValueError, AssertionError):
                return None
        results = [results] if self.tensors == 1 else results
        is_alike = isinstance(results, list | tuple) and len(results) == self.tensors
        return list(results) if is_alike and all(map(torch.is_tensor, results)) else None

    def _agrees(self, rotating: Rotating, rotated: int) -> bool:
        """In values and in gradients, with its inputs left as they were."""

        def formula(heads: Sequence[Tensor], cos: Tensor, sin: Tensor) -> list[Tensor]:
            interleaved, per_column, _ = rotating.settings
            if not per_column:
                cos, sin = (reference.per_column(each, interleaved) for each in (cos, sin))
            parts = [x.tensor_split([rotated], -1) for x in heads]
            turned = [
                (x * cos + reference.partners(x, interleaved) * sin, rest) for x, rest in parts
            ]
            return [torch.cat(each, -1) for each in turned]

        heads, angles = self._samples(rotating, rotated)
        given = [each.requires_grad_().clone() for each in heads]
        found, cos_and_sin = self._call(given, angles), rotating.cos_and_sin(heads[0], angles)
        if found is None or cos_and_sin is None or any(each._version for each in given):
            return False
        expected = rotating.apply(heads, *cos_and_sin, formula)
        if not all(
            _is_close(a, b) and a.requires_grad for a, b in zip(found, expected, strict=True)
        ):
            return False
        upstream = [each.detach().sin() for each in expected]
        grads = (torch.autograd.grad(each, heads, upstream) for each in (found, expected))
        return all(map(_is_close, *grads))


def _is_close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    return bool(((found - expected).abs() <= 1e-5 * expected.abs().amax(-1, keepdim=True)).all())

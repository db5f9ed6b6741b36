"""Seeded cases of `reproducible_linear`, with the SHA-256 of what the reference gives for each.

Their inputs come from SHAKE-128 by integer arithmetic, so no generator or library can change them.
"""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_MANTISSA_BITS = {"bf16": 7, "fp16": 10, "fp32": 23}


class Case(NamedTuple):
    tokens: int
    features: int
    depth: int
    dtype: str
    weight_dtype: str
    bias_dtype: str | None
    values: str  # "usual", "tiny" (with subnormal inputs and sums) or "special"

    def __str__(self) -> str:
        bias = f" + {self.bias_dtype}" if self.bias_dtype else ""
        shape = f"{self.tokens}x{self.features}x{self.depth}"
        return f"{shape} {self.dtype} * {self.weight_dtype}{bias}, {self.values}"

    def digest(self, linear: Callable[..., Tensor], device: torch.device) -> str:
        x = self._seeded("x", self.dtype, self.tokens, self.depth)
        weight = self._seeded("weight", self.weight_dtype, self.features, self.depth)
        bias = (
            self._seeded("bias", self.bias_dtype, 1, self.features)[0] if self.bias_dtype else None
        )
        result = linear(x.to(device), weight.to(device), None if bias is None else bias.to(device))
        return hashlib.sha256(bytes(result.cpu().view(torch.uint8).flatten().tolist())).hexdigest()[
            :32
        ]

    def _seeded(self, name: str, dtype: str, rows: int, cols: int) -> Tensor:
        stream = hashlib.shake_128(f"{self} {name}".encode()).digest(4 * rows * cols)
        words = torch.frombuffer(bytearray(stream), dtype=torch.int32).view(rows, cols).long()
        mantissa, width = _MANTISSA_BITS[dtype], 8 * _DTYPES[dtype].itemsize
        one = 2 ** (width - mantissa - 2) - 1  # the exponent of 1
        exponent = one - (words >> 24 & 7)
        if self.values == "tiny":
            exponent = exponent - (one - 7 if name != "weight" else 7)
        if self.values == "special":  # in a few rows, an infinity or a NaN, and huge values
            exponent[1::5, cols // 2], exponent[2::7, ::3] = 2 * one + 1, 2 * one
            words[1::10, cols // 2] = 0
        bits = (words >> 31 << width - 1) | exponent << mantissa | words & 2**mantissa - 1
        packed: Tensor = bits.to(torch.int32 if width == 32 else torch.int16)
        return packed.view(_DTYPES[dtype])


# The numbers of tokens reach every shipped route. These never change.
DIGESTS: dict[Case, str] = {
    Case(1, 67, 4096, "bf16", "bf16", None, "usual"): "580c3710b1cc68e0b7f56bb8bc90fe50",
    Case(2, 33, 14336, "bf16", "bf16", "bf16", "usual"): "31c9a766439d040d403885a98d58f2e7",
    Case(4, 70, 431, "fp32", "fp16", "fp32", "tiny"): "56ad4e739932aec4c5588fffc6fea57d",
    Case(7, 40, 4360, "fp16", "fp16", "fp16", "special"): "4ffdd4df73ee219eafa46a93a046d9b9",
    Case(16, 48, 8200, "bf16", "bf16", None, "tiny"): "5d90d877a539f9857bf0a8baf32029c3",
    Case(29, 65, 896, "fp32", "bf16", "bf16", "special"): "dec0d4ac978467457f432ad9a8a6962d",
    Case(64, 72, 4113, "fp16", "bf16", None, "usual"): "52e32752c1831e410fc2e608556517eb",
    Case(200, 36, 1000, "bf16", "fp16", "fp32", "special"): "cecfc5435189b79a53f37f90d02cbeb0",
    Case(1100, 130, 272, "bf16", "bf16", "fp16", "usual"): "42583d3060acab8fc98cad839862d224",
}

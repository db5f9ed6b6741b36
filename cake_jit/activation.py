"""Which function gates."""

from dataclasses import KW_ONLY, dataclass

from cake_jit.errors import unknown
from cake_jit.scalars import as_number

# Each spelling, transformers' too, and the kind that it means.
_KINDS = {
    "silu": "silu",
    "swish": "silu",
    "gelu_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu": "gelu",
    "relu": "relu",
    "relu2": "relu2",
}
ADJUSTMENTS = ("gate_scale", "alpha", "limit", "up_offset")
_LARGEST_FLOAT32 = 3.4028234663852886e38


@dataclass(frozen=True)
class Activation:
    """f(g) * (up + `up_offset`), where g = gate * `gate_scale`.

    Args:
        kind: `"silu"`, `"gelu_tanh"`, `"gelu"` (with erf), `"relu"` or `"relu2"` (its square).
        gate_scale: Multiplies the gate first.
        alpha: For `"silu"` only: f(g) = g * sigmoid(`alpha` * g).
        limit: Clamps g from above, and up from both sides before its offset.
        up_offset: Is added to up.
    """

    kind: str = "silu"
    _: KW_ONLY
    gate_scale: float = 1.0
    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.kind, str):
            raise TypeError(f"kind must be a string, got {type(self.kind).__name__}")
        if self.kind not in _KINDS:
            raise ValueError(unknown("activation", self.kind, _KINDS, list_all=True))
        object.__setattr__(self, "kind", _KINDS[self.kind])
        for name in ADJUSTMENTS:
            value = getattr(self, name)
            if value is not None or name != "limit":
                object.__setattr__(self, name, _finite(name, value))
        if self.limit is not None and self.limit <= 0:
            raise ValueError(f"limit must be positive, or None for no clamp, got {self.limit}")
        if self.alpha != 1 and self.kind != "silu":
            raise ValueError(f"alpha is offered with 'silu' only, got it with {self.kind!r}")


def _finite(name: str, value: object) -> float:
    number = as_number(name, value)
    if not -_LARGEST_FLOAT32 <= number <= _LARGEST_FLOAT32:
        raise ValueError(f"{name} must be finite in float32, got {number}")
    return number + 0.0  # never -0, since activations that are equal must give the same bits


def as_activation(activation: Activation | str) -> Activation:
    if isinstance(activation, str):
        return Activation(activation)
    if not isinstance(activation, Activation):
        got = type(activation).__name__
        raise TypeError(f"activation must be a name or a cake_jit.Activation, got {got}")
    return activation


def is_adjusted(by: Activation) -> bool:
    return by.gate_scale != 1 or by.alpha != 1 or by.limit is not None or by.up_offset != 0


def adjustments(by: Activation) -> tuple[float | None, ...]:
    """As a binding takes them."""
    return (by.gate_scale, by.alpha, by.limit, by.up_offset) if is_adjusted(by) else (None,) * 4


def activation_options(by: Activation, match_eager: bool, itemsize: int) -> dict[str, str | bool]:
    """A program's, for values of `itemsize` bytes. FP32 has no rounding to match."""
    rounds = match_eager and itemsize < 4
    return {"activation": by.kind, "adjusted": is_adjusted(by), "match_eager": rounds}

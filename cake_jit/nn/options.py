"""The settings that `patch` and the modules share, and their checks."""

from dataclasses import dataclass

from cake_jit.families.gated_mlp.call import check_precision
from cake_jit.ops.arguments import expect_flags


@dataclass(frozen=True)
class Options:
    precision: str
    recompute: bool
    match_eager: bool

    def __post_init__(self) -> None:
        if not isinstance(self.precision, str):
            raise TypeError(f"precision must be a string, got {type(self.precision).__name__}")
        check_precision(self.precision)
        expect_flags(recompute=self.recompute, match_eager=self.match_eager)

    def fused_mlp_settings(self) -> list[str]:
        """The chosen settings that only `gated_mlp` has, as the report names them."""
        chosen = [] if self.precision == "native" else [self.precision]
        return [*chosen, "recompute"] if self.recompute else chosen


def expect_sizes(**sizes: object) -> None:
    for name, value in sizes.items():
        if isinstance(value, bool) or not isinstance(value, int):
            raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
        if value < 1:
            raise ValueError(f"{name} must be positive, got {value}")

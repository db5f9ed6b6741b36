"""Multi-token attention: a convolution over causal probabilities. See docs/other-layers.md."""

from torch import Tensor
from torch.nn.functional import conv2d

from cake_jit.families.softmax.op import SOFTMAX, SPARSEMAX, Settings
from cake_jit.ops import arguments as check
from cake_jit.scalars import as_builtin


def multi_token_attention(
    scores: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    groups: int = 1,
    sparse: bool = False,
) -> Tensor:
    """Takes the causal softmax of `scores`, convolves it, and zeroes the upper triangle again.

    The convolution is PyTorch's, with "same" padding. The result is `[batch, out_heads, L, L]`.

    Args:
        scores: BF16, FP16 or FP32 `[batch, heads, L, L]`. The upper triangle is not read.
        weight: `[out_heads, heads / groups, height, width]`, with the dtype of `scores`.
        bias: `[out_heads]`.
        groups: Of heads, which the convolution mixes only among themselves.
        sparse: Take the sparsemax instead.
    """
    check.expect_flags(sparse=sparse)
    check.expect_rows("scores", scores)
    scores, weight, bias = check.autocast((scores, weight, bias))
    groups = as_builtin(groups)
    _check(scores, weight, bias, groups)
    (probabilities,) = (SPARSEMAX if sparse else SOFTMAX).forward(scores, Settings(causal=True))
    return conv2d(probabilities, weight, bias, padding="same", groups=groups).tril_()


def _check(scores: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> None:
    if scores.dim() != 4 or scores.shape[2] != scores.shape[3] or 0 in scores.shape[1:]:
        raise check.refuse_shape("scores", scores, "shape [batch, heads, L, L], with heads, L > 0")
    heads = scores.shape[1]
    if isinstance(groups, bool) or not isinstance(groups, int):
        raise TypeError(f"groups must be an integer, got {type(groups).__name__}")
    if groups < 1 or heads % groups:
        raise ValueError(f"groups must divide the {heads} heads, got {groups}")
    check.expect_device(
        "weight", check.expect_tensor("weight", weight, scores.dtype), scores.device
    )
    if weight.dim() != 4 or weight.shape[1] != heads // groups or 0 in weight.shape:
        raise check.refuse_shape(
            "weight", weight, f"shape [out_heads, {heads // groups}, height, width]"
        )
    if weight.shape[0] % groups:
        raise ValueError(f"groups must divide the {weight.shape[0]} output heads, got {groups}")
    if bias is not None:
        check.expect_like("bias", bias, scores, weight.shape[:1])

"""Rotary embeddings, softmax and sparsemax, and the two kinds of attention."""

import math

import torch
from torch.nn import functional as F

import cake_jit
from cake_jit.families.rope import peers as rope_peers
from cake_jit.ops.benchmark import external
from liger_kernels.kernel import CONTEXT, HEAD_DIM, HEADS, HIDDEN, KV_HEADS, Kernel, functional

WINDOW = 7
_ROPE_SHAPE = (CONTEXT, HEADS, KV_HEADS, HEAD_DIM)
_liger_llama4_rope = external("liger_kernel.ops.llama4_rope:LigerLlama4RopeFunction.apply")


def _heads(normal, tokens, heads, kv_heads, width):
    """The angles are true ones, so that heads which are rotated in place keep their size."""
    angles = normal(tokens, 1, width // 2)
    q, k = normal(tokens, heads, width), normal(tokens, kv_heads, width)
    return {"q": q, "k": k, "cos": angles.cos(), "sin": angles.sin()}


def _llama4_heads(normal, tokens, heads, kv_heads, width):
    """Llama 4 keeps its angles in FP32."""
    angles = normal(tokens, 1, width // 2, dtype=torch.float32)
    q, k = normal(1, tokens, heads, width), normal(1, tokens, kv_heads, width)
    return {"q": q, "k": k, "cos": angles.cos(), "sin": angles.sin()}


def _our_rope(interleaved):
    """Liger always rotates in place. We may only where there is no gradient."""
    return lambda q, *rest: cake_jit.rope(
        q, *rest, interleaved=interleaved, inplace=not q.requires_grad
    )


def _eager_llama4_rope(q, k, cos, sin):
    pairs = [x.unflatten(-1, (-1, 2)).unbind(-1) for x in (q, k)]
    turned = [torch.stack([a * cos - b * sin, b * cos + a * sin], -1) for a, b in pairs]
    return [each.flatten(-2).to(q.dtype) for each in turned]


def _eager_sparsemax(x):
    ordered = x.float().sort(descending=True).values
    counts = torch.arange(1, x.shape[-1] + 1, device=x.device)
    thresholds = (ordered.cumsum(-1) - 1) / counts
    support = (ordered > thresholds).sum(-1, keepdim=True)
    return (x - thresholds.gather(-1, support - 1)).relu().to(x.dtype)


def _eager_neighborhood_attention(q, k, v):
    """Linear in the length, like ours: each place in the window is one shifted view."""
    length, reach = q.shape[2], WINDOW // 2
    k, v = (F.pad(each, (0, 0, reach, reach)) for each in (k, v))
    exists = F.pad(q.new_ones(length), (reach, reach)).unfold(0, WINDOW, 1) > 0
    shifts = [slice(i, i + length) for i in range(WINDOW)]
    scores = torch.stack([(q * k[:, :, each]).sum(-1) for each in shifts], -1)
    weights = (scores * q.shape[-1] ** -0.5).where(exists, -math.inf).softmax(-1)
    return sum(weights[..., i, None] * v[:, :, each] for i, each in enumerate(shifts))


def _scores(normal, batch, heads, length):
    """Liger pads both extra rows above, and we one on each side.

    So our filter's last row is zero, and Liger gets it rolled by a row, for the same result.
    """
    weight = normal(heads, heads, 3, 3)
    weight[:, :, -1] = 0
    # A larger bias would hide the rest of the result, which is about 1 / length.
    bias = normal(heads) / length
    return {"scores": normal(batch, heads, length, length), "weight": weight, "bias": bias}


def _eager_multi_token_attention(scores, weight, bias):
    is_past = scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril()
    probs = scores.where(is_past, -math.inf).softmax(-1)
    return F.conv2d(probs, weight, bias, padding=1).tril()


KERNELS = {
    "rope": Kernel(
        _heads,
        _ROPE_SHAPE,
        (8, 4, 2, 32),
        ours=_our_rope(interleaved=False),
        eager=rope_peers._eager,
        liger=rope_peers.ROPE["Liger"],
        constants=["cos", "sin"],
    ),
    "llama4_rope": Kernel(
        _llama4_heads,
        _ROPE_SHAPE,
        (8, 4, 2, 32),
        ours=_our_rope(interleaved=True),
        eager=_eager_llama4_rope,
        liger=lambda q, k, turns: _liger_llama4_rope(q, k, turns),
        constants=["cos", "sin"],
        for_liger=lambda q, k, cos, sin: {"q": q, "k": k, "turns": torch.complex(cos, sin)},
    ),
    "softmax": Kernel(
        lambda normal, *shape: {"x": normal(*shape)},
        (CONTEXT, HIDDEN),
        (8, 64),
        ours=lambda x: cake_jit.softmax(x),
        eager=lambda x: x.softmax(-1),
        liger=functional("softmax"),
    ),
    "sparsemax": Kernel(
        lambda normal, *shape: {"x": normal(*shape)},
        (2048, 32768),
        (8, 64),
        ours=lambda x: cake_jit.sparsemax(x),
        eager=_eager_sparsemax,
        liger=functional("sparsemax"),
        dtype=torch.float32,
        rounds=10,
    ),
    "fused_neighborhood_attention": Kernel(
        lambda normal, *shape: {name: normal(*shape) for name in "qkv"},
        (2, 8, 4096, 64),
        (1, 2, 16, 32),
        ours=lambda q, k, v: cake_jit.neighborhood_attention(q, k, v, window=WINDOW),
        eager=_eager_neighborhood_attention,
        liger=lambda q, k, v: functional("fused_neighborhood_attention")(q, k, v, WINDOW),
        rounds=10,
    ),
    "multi_token_attention": Kernel(
        _scores,
        (2, 4, 2048),
        (1, 2, 16),
        ours=lambda scores, weight, bias: cake_jit.multi_token_attention(scores, weight, bias),
        eager=_eager_multi_token_attention,
        liger=lambda *inputs: functional("multi_token_attention")(*inputs, padding=1),
        for_liger=lambda **inputs: inputs | {"weight": inputs["weight"].roll(1, 2)},
        unchecked=["weight"],
        rounds=10,
    ),
}

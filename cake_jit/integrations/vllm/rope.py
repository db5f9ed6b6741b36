"""QK-norm, RoPE and the write of K and V into the paged cache, in one launch."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import attention as vllm_attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.utils import torch_utils

from cake_jit.errors import Refusal
from cake_jit.families.gated_act.op import quantize
from cake_jit.families.rope import op
from cake_jit.families.rope.plan import NormSettings
from cake_jit.integrations.vllm.host import (
    Change,
    Host,
    expect_class,
    expect_methods,
    has_children,
    override,
)
from cake_jit.integrations.vllm.norms import expect_plain_norm
from cake_jit.integrations.vllm.parts import rope_forms
from cake_jit.integrations.vllm.wiring import TOKENS, Opaque, blank, expect_wiring

_BACKENDS = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN")
_FP8_CACHES = ("fp8", "fp8_e4m3")


def is_candidate(module: Any) -> bool:
    return has_children(module, "qkv_proj", "attn")


def plan(module: Any, host: Host) -> Change:
    expect_class(module.attn, vllm_attention.Attention)
    if not has_children(module, "rotary_emb", "o_proj"):
        raise Refusal(f"{type(module).__name__} does not use vLLM's rotary embedding")
    _expect_usual_wiring(module)
    rotary, attn, normed = module.rotary_emb, module.attn, _has_norms(module)
    if normed:
        for norm in module.q_norm, module.k_norm:
            expect_plain_norm(norm, host)
            expect_methods(norm, RMSNorm, "forward")
        if module.q_norm.variance_epsilon != module.k_norm.variance_epsilon:
            raise Refusal("the norms of Q and K differ in epsilon")
    expect_methods(rotary, RotaryEmbedding, "forward", "forward_native", "forward_cuda")
    if rotary.head_size != attn.head_size or rotary.cos_sin_cache.dtype != attn.dtype:
        raise Refusal("its table of angles is for other heads or in another dtype")
    if host.config.parallel_config.prefill_context_parallel_size > 1:
        raise Refusal("prefill context parallelism is on")
    _expect_known_cache(attn, host)
    splitting_ops = host.config.compilation_config.splitting_ops or []

    def apply() -> None:
        override(module, "forward", _forward)
        if "vllm::unified_attention_with_output" in splitting_ops and _OP not in splitting_ops:
            splitting_ops.append(_OP)

    fp8_cache = attn.kv_cache_dtype in _FP8_CACHES
    return Change(rope_forms(host.dtype, normed, not rotary.is_neox_style, fp8_cache), [apply])


def _has_norms(module: Any) -> bool:
    return has_children(module, "q_norm", "k_norm")


def _head_counts(attn: Any) -> list[int]:
    """Of Q, K and V."""
    return [attn.num_heads, attn.num_kv_heads, attn.num_kv_heads]


def _expect_usual_wiring(module: Any) -> None:
    size, counts, normed = module.attn.head_size, _head_counts(module.attn), _has_norms(module)

    def usual(self: Any, positions: Tensor, hidden_states: Tensor) -> Any:
        qkv, _ = self.qkv_proj(hidden_states)
        q, k, v = qkv.split([count * size for count in counts], -1)
        if normed:
            q = self.q_norm(q.view(TOKENS, -1, size)).view(TOKENS, -1)
            k = self.k_norm(k.view(TOKENS, -1, size)).view(TOKENS, -1)
        q, k = self.rotary_emb(positions, q, k)
        return self.o_proj(self.attn(q, k, v))[0]

    q_heads, k_heads = (blank(TOKENS, count, size) for count in counts[:2])
    results = {
        "qkv_proj": (blank(TOKENS, sum(counts) * size), None),
        **({"q_norm": q_heads, "k_norm": k_heads} if normed else {}),
        "rotary_emb": tuple(blank(TOKENS, count * size) for count in counts[:2]),
        "attn": Opaque(),
        "o_proj": (Opaque(), None),
    }
    expect_wiring(module, usual, (blank(TOKENS), Opaque()), results)


def _expect_known_cache(attn: Any, host: Host) -> None:
    backend = attn.attn_backend
    if backend.get_name() not in _BACKENDS or backend.forward_includes_kv_cache_update:
        raise Refusal(f"the attention backend is {backend.get_name()}")
    if attn.attn_type != "decoder" or attn.kv_sharing_target_layer_name is not None:
        raise Refusal("the layer writes no cache of its own")
    if attn.head_size_v != attn.head_size:
        raise Refusal("V's heads are not the size of K's")
    if attn.kv_cache_torch_dtype != attn.dtype and attn.kv_cache_dtype not in _FP8_CACHES:
        raise Refusal(f"the cache's dtype is {attn.kv_cache_dtype}")

    # The layout of the cache has changed between releases, so see where vLLM writes a token.
    heads, size, device = attn.num_kv_heads, attn.head_size, host.device
    cache = torch.zeros(2, heads, 16, 2 * size, dtype=attn.kv_cache_torch_dtype, device=device)
    k, v = (torch.arange(2 * heads * size, device=device) % 13).to(attn.dtype).view(2, 1, heads, -1)
    attn.impl.do_kv_cache_update(attn, k, v, cache, torch.tensor([16 + 3], device=device))
    written = cache.view(torch.float8_e4m3fn) if cache.dtype == torch.uint8 else cache
    for values, half in zip((k, v), _halves(written.to(attn.dtype)), strict=True):
        if not torch.equal(half[1, 3], values[0]):
            raise Refusal("this vLLM lays out its cache in another way")


def _halves(cache: Tensor) -> tuple[Tensor, ...]:
    """K's and V's `[blocks, block size, heads, D]`, of `[blocks, heads, block size, 2 * D]`."""
    return cache.transpose(1, 2).chunk(2, -1)


def _forward(self: Any, positions: Tensor, hidden_states: Any) -> Any:
    qkv, _ = self.qkv_proj(hidden_states)
    attn, rotary = self.attn, self.rotary_emb
    norms: tuple[Any, ...] = (None, None, 0.0)
    if _has_norms(self):
        norms = self.q_norm.weight, self.k_norm.weight, self.q_norm.variance_epsilon
    output = qkv.new_empty(qkv.shape[0], attn.num_heads * attn.head_size)
    name = torch_utils._encode_layer_name(attn.layer_name)
    angles = positions, rotary.cos_sin_cache, not rotary.is_neox_style
    torch.ops.vllm.cake_jit_attention(qkv, *norms, *angles, output, name)
    return self.o_proj(output)[0]


def _attend(
    qkv: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    positions: Tensor,
    cos_sin: Tensor,
    interleaved: bool,
    output: Tensor,
    layer_name: torch_utils.LayerNameType,
) -> None:
    """One op with vLLM's attention, so that the compiled graph is split once a layer, as before."""
    name = torch_utils._resolve_layer_name(layer_name)
    _, attn, cache, slots = vllm_attention.get_attention_context(name)
    tokens, counts = qkv.shape[0], _head_counts(attn)
    q, k, v = qkv.view(tokens, sum(counts), attn.head_size).split_with_sizes(counts, 1)
    if slots is not None:  # a run that only measures memory has none, and attends to nothing
        live = q, k, v, positions
        if (count := slots.shape[0]) < tokens:  # the rest is padding
            live = q[:count], k[:count], v[:count], positions[:count]
        scales = (attn._k_scale, attn._v_scale) if cache.itemsize == 1 else (None, None)
        k_cache, v_cache = _halves(cache)
        inputs = (*live[:2], *cos_sin.chunk(2, 1), live[3], q_weight, k_weight, live[2], slots)
        settings = NormSettings(interleaved, eps=eps)
        arguments = (*inputs, *scales, settings, *op.described(k_cache), q_weight is not None)
        op.CACHE.run(arguments, (*live[:2], k_cache, v_cache))
    if attn.query_quant is not None and attn.impl.supports_quant_query_input:
        q = quantize(q.flatten(1), format="fp8_tensor", scale=attn._q_scale)[0].view(q.shape)
    vllm_attention.unified_attention_with_output(q, k, v, output.view(q.shape), name)


_OP = "vllm::cake_jit_attention"
torch_utils.direct_register_custom_op("cake_jit_attention", _attend, ["qkv", "output"])

"""Causal attention over a paged cache, with the layout and the separate write of FlashAttention."""

import itertools

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    MultipleOf,
)


class Backend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supports_kv_cache_update_bypass = True

    @staticmethod
    def get_name():
        return "FLASH_ATTN"

    @staticmethod
    def get_impl_cls():
        return Impl

    @staticmethod
    def get_builder_cls():
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec=None):
        return [MultipleOf(16)]

    @classmethod
    def supports_batch_invariance(cls):
        return True


class Builder(AttentionMetadataBuilder):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)

    def build(self, common_prefix_len, common_attn_metadata, fast_build=False):
        return common_attn_metadata


class Impl(AttentionImpl):
    def __init__(
        self,
        num_heads,
        head_size,
        scale,
        num_kv_heads,
        alibi_slopes,
        sliding_window,
        kv_cache_dtype,
        logits_soft_cap,
        attn_type,
        kv_sharing_target_layer_name,
    ):
        assert not (alibi_slopes or sliding_window or logits_soft_cap), "only plain attention"
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.attn_type = scale, kv_cache_dtype, attn_type

    def _keys_and_values(self, kv_cache):
        """Each is [blocks, block size, heads, head size]."""
        return kv_cache.transpose(1, 2).split(self.head_size, -1)

    def do_kv_cache_update(self, layer, key, value, kv_cache, slot_mapping):
        (tokens,) = torch.where(slot_mapping >= 0)
        slots = slot_mapping[tokens]
        for cache, new in zip(self._keys_and_values(kv_cache), (key, value), strict=True):
            cache[slots // cache.size(1), slots % cache.size(1)] = new[tokens]

    def forward(self, layer, query, key, value, kv_cache, attn_metadata, output, **output_scales):
        output.zero_()
        if attn_metadata is None:  # a run that only profiles
            return output
        spans = itertools.pairwise(attn_metadata.query_start_loc.tolist())
        lengths, tables = attn_metadata.seq_lens.tolist(), attn_metadata.block_table_tensor
        for (start, end), length, table in zip(spans, lengths, tables, strict=False):
            blocks = table[: -(-length // kv_cache.size(2))]
            past = [each[blocks].flatten(0, 1)[:length] for each in self._keys_and_values(kv_cache)]
            q, k, v = (each.transpose(0, 1).float() for each in (query[start:end], *past))
            seen = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
            mixed = scaled_dot_product_attention(q, k, v, seen, scale=self.scale, enable_gqa=True)
            output[start:end] = mixed.transpose(0, 1)
        return output

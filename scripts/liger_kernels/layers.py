"""Norms, activations, MLPs and the embedding."""

import functools
import os

import torch
from torch.nn import functional as F

import cake_jit
from cake_jit.families.gated_act import peers as gated_act_peers
from cake_jit.families.gated_mlp import workloads as mlp_workloads
from cake_jit.families.moe_experts import peers as moe_peers
from cake_jit.families.moe_experts import workloads as moe_workloads
from cake_jit.ops.benchmark import external
from liger_kernels.kernel import (
    CLASSES,
    CONTEXT,
    HIDDEN,
    INTERMEDIATE,
    Kernel,
    functional,
    inputs_of,
)

EPS = 1e-6
GROUP = 4  # channels


def _x(normal, *shape):
    return {"x": normal(*shape)}


def _with_weight(normal, *shape):
    return {"x": normal(*shape), "weight": normal(shape[-1])}


def _with_residual(normal, *shape):
    return {"x": normal(*shape), "residual": normal(*shape), "weight": normal(shape[-1])}


def _with_bias(normal, *shape):
    """The channels are the second dimension."""
    return {"x": normal(*shape), "weight": normal(shape[1]), "bias": normal(shape[1])}


def _eager_rms_norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, EPS)


def _eager_add_rms_norm(x, residual, weight):
    total = x + residual
    return _eager_rms_norm(total, weight), total


def _rms_norm(shape, tiny, in_place):
    return Kernel(
        _with_weight,
        shape,
        tiny,
        ours=lambda x, weight: cake_jit.rms_norm(x, weight, EPS),
        eager=_eager_rms_norm,
        liger=functools.partial(functional("rms_norm"), eps=EPS, in_place=in_place),
    )


def _eager_swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def _mlp(activation, eager, liger):
    def with_cublas(gated):
        return lambda x, gate, up, down: F.linear(gated(F.linear(x, gate), F.linear(x, up)), down)

    return Kernel(
        inputs_of(mlp_workloads, cake_jit.gated_mlp),
        (CONTEXT, HIDDEN, INTERMEDIATE),
        (8, 64, 128),
        ours=functools.partial(cake_jit.gated_mlp, activation=activation),
        eager=with_cublas(lambda gate, up: eager(gate) * up),
        liger=with_cublas(liger),
        rounds=10,
    )


def _routed(normal, *shape):
    inputs = moe_workloads.LAYER.inputs(normal, *shape)
    return inputs | {"weights": inputs["weights"].to(inputs["x"].dtype)}


def _experts():
    is_tuned = os.environ.get("LIGER_FUSED_MOE_AUTOTUNE", "1").lower() not in ("0", "false", "no")
    return Kernel(
        _routed,
        (8192, *moe_workloads.QWEN3, 8),
        (8, 64, 32, 4, 2),
        ours=cake_jit.moe_experts,
        eager=moe_peers._grouped_mm,
        liger=external("liger_kernel.ops.fused_moe:LigerFusedMoEFunction.apply"),
        note="" if is_tuned else "Liger's autotuning was off.",
        rounds=10,
    )


def _lookup(normal, tokens, width, classes):
    weight = normal(classes, width)
    return {"ids": torch.randint(classes, (tokens,), device=weight.device), "weight": weight}


_liger_embedding = external("liger_kernel.ops.experimental.embedding:LigerEmbeddingFunction.apply")

KERNELS = {
    "rms_norm": _rms_norm((CONTEXT, HIDDEN), (8, 64), in_place=True),
    "megatron_rms_norm": _rms_norm((4096, 1, 16384), (4, 2, 64), in_place=False),
    "fused_add_rms_norm": Kernel(
        _with_residual,
        (CONTEXT, HIDDEN),
        (8, 64),
        ours=functools.partial(cake_jit.add_rms_norm, eps=EPS),
        eager=_eager_add_rms_norm,
        liger=functools.partial(functional("fused_add_rms_norm"), eps=EPS),
    ),
    "layer_norm": Kernel(
        _with_bias,
        (CONTEXT, HIDDEN),
        (8, 64),
        ours=functools.partial(cake_jit.layer_norm, eps=EPS),
        eager=lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias, EPS),
        liger=functools.partial(functional("layer_norm"), eps=EPS),
    ),
    "group_norm": Kernel(
        _with_bias,
        (CONTEXT // 512, HIDDEN, 512),
        (2, 8, 16),
        ours=lambda x, weight, bias: cake_jit.group_norm(x, len(bias) // GROUP, weight, bias, EPS),
        eager=lambda x, weight, bias: F.group_norm(x, len(bias) // GROUP, weight, bias, EPS),
        liger=lambda x, weight, bias: functional("group_norm")(
            x, weight, bias, len(bias), len(bias) // GROUP, EPS
        ),
    ),
    "megatron_swiglu": Kernel(
        lambda normal, tokens, width: _x(normal, tokens, 2 * width),
        (8192, 32768),
        (8, 64),
        ours=cake_jit.gated_act,
        eager=_eager_swiglu,
        liger=gated_act_peers.liger,
        rounds=20,
    ),
    "relu_squared": Kernel(
        _x,
        (CONTEXT, HIDDEN),
        (8, 64),
        ours=functools.partial(cake_jit.act, activation="relu2"),
        eager=gated_act_peers.ungated("relu2")["eager"],
        liger=functional("relu_squared"),
    ),
    "swiglu": _mlp("silu", F.silu, functional("swiglu")),
    "geglu": _mlp("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"), functional("geglu")),
    "fused_moe": _experts(),
    "embedding": Kernel(
        _lookup,
        (CONTEXT, HIDDEN, CLASSES),
        (8, 64, 16),
        ours=lambda ids, weight: cake_jit.embedding(ids, weight),
        eager=lambda ids, weight: F.embedding(ids, weight),
        liger=lambda ids, weight: _liger_embedding(weight, ids),
    ),
}

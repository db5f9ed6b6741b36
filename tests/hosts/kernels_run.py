"""Counts the kernels that a step runs, as the profiler sees them."""

import collections
import contextlib

import torch

OPS = ("gated_mlp", "gated_act", "rms_norm", "linear_cross_entropy", "cross_entropy")
OPS += ("moe_experts", "moe_route", "fp8_linear", "fp8_gated_mlp", "fp8_moe_experts")
OPS += ("linear_log_probs", "linear_divergence", "embedding")
# One forward of a Llama of two layers, with nothing in the way.
ALL_FUSED = {"gated_mlp": 2, "rms_norm": 5, "linear_cross_entropy": 1}


@contextlib.contextmanager
def kernels_run():
    """Yields a counter that is filled at the end. An op within another does not count."""
    counts = collections.Counter()
    with torch.autograd.profiler.profile() as profile:
        yield counts
    for event in profile.function_events:
        namespace, _, name = event.name.partition("::")
        if namespace == "cake_jit" and name in OPS and not _is_within_an_op(event):
            counts[name] += 1


def _is_within_an_op(event):
    parent = event.cpu_parent
    return parent is not None and (parent.name.startswith("cake_jit::") or _is_within_an_op(parent))

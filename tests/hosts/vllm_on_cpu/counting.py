"""Counts the kernels that a worker runs, cake_jit's and vLLM's. It does not import cake_jit."""

import collections
import sys
import types

from vllm.compilation.counter import compilation_counter

from vllm_on_cpu import attention, kernels

_counts, _loaded = collections.Counter(), set()


def start(model):
    _count(attention.Impl, "forward", "attention")
    _count(attention.Impl, "do_kv_cache_update", "vllm.cache_write")
    _count(kernels, "_quantized", "vllm.quantize")
    _count(kernels, "_gated", "vllm.activation")
    _count(kernels, "_block_scaled_mm", "vllm.fp8_gemm")
    _loaded.update(_programs())
    if eager := sys.modules.get("cake_jit.ops.eager"):
        load, eager._plans = eager.load, {}
        eager.load = lambda form, *args, **keywords: _counted(load(form, *args, **keywords), form)
    if linear := sys.modules.get("cake_jit.integrations.vllm.linear"):
        down, head = linear.kernels.down, model.lm_head.weight.data_ptr()

        def counted_down(x, weight, *rest):  # on the CPU it declines, and torch multiplies
            _counts["head" if weight.data_ptr() == head else "linear"] += 1
            return down(x, weight, *rest)

        linear.kernels = types.SimpleNamespace(down=counted_down)


def result(model):
    """Launches are those of one forward pass."""
    layers = model.config.num_hidden_layers
    passes = _counts.pop("attention") / layers
    return {
        "heads": _counts.pop("head", 0),
        "launches": {name: count / passes for name, count in _counts.items()},
        "loaded_late": len(_programs() - _loaded),
        "modules": sorted(name for name in sys.modules if name.partition(".")[0] == "cake_jit"),
        "pieces": compilation_counter.num_piecewise_graphs_seen,
        "compiled": compilation_counter.num_inductor_compiles,
    }


def _programs():
    return set(getattr(sys.modules.get("cake_jit.routing.dispatch"), "_bindings", ()))


def _count(owner, attribute, name):
    setattr(owner, attribute, _counted(getattr(owner, attribute), name))


def _counted(function, name):
    def counted(*args, **keywords):
        _counts[name] += 1
        return function(*args, **keywords)

    return counted

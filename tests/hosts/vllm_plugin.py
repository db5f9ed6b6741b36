"""What the tests of the vLLM plugin on the CPU share."""

import json
import re
import shutil

import pytest
from hosts import vllm_runs
from processes import cli

from cake_jit.jit import folders

MARKS = [
    pytest.mark.hosts,
    pytest.mark.skipif(not vllm_runs.ON_CPU, reason="this Python has a vLLM of its own"),
]
STOCK = {"CAKE_JIT_VLLM": None}
COMPILED = {"enforce_eager": False, "compilation_config": {"backend": "inductor"}}
# vLLM has its own code for this one. It serves Llama with that of transformers.
MISTRAL = {"architectures": ["MistralForCausalLM"], "sliding_window": None}


def prewarmed(model):
    """Variables that turn the plugin on, with no kernel but those that `prewarm --vllm` names."""
    found = json.loads(cli("prewarm", "--vllm", model, "--arch=cpu", "--json").stdout)
    shared, kernels = folders.writable_cache(), model / "kernels"
    for entry in found["built"] + found["cached"]:
        shutil.copytree(shared / entry, kernels / entry)
    return {"CAKE_JIT_VLLM": 1, "CAKE_JIT_NO_COMPILE": 1, "CAKE_JIT_CACHE_DIR": kernels}


def counted(model, env, prompts=vllm_runs.PROMPTS, **keywords):
    """`inspected` is what `vllm_on_cpu.counting` found in each worker."""
    watch = "from vllm_on_cpu import counting; counting.start(model)"
    inspect = "result = counting.result(model)"
    return vllm_runs.generate(model, prompts, env=env, watch=watch, inspect=inspect, **keywords)


def said(log):
    """The plugin's lines."""
    return re.findall(r"(?m)(?:^|\.py:\d+\] )(cake_jit\b.*)", log)


def forms_in(record):
    return set(re.findall(r"(?m)^\w+\.\w+", record.read_text()))

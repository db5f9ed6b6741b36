"""Run by torchrun: a step of a model whose experts are split, against the whole model's.

Rank 0 prints, as JSON, each rank's error and kernels in each case.
"""

import json
import sys

import torch
import torch.distributed as dist
from hosts.kernels_run import kernels_run
from nn.models import batches, outcome, transformers
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor

import cake_jit
from cake_jit.integrations.transformers import register


def load(folder, **keywords):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **keywords).train()


def expert_parallel(folder, implementation):
    from transformers.distributed import DistributedConfig

    ranks = dist.get_world_size()
    split = DistributedConfig(
        tp_size=ranks, tp_plan={}, ep_size=ranks, ep_implementation=implementation
    )
    model = load(folder, distributed_config=split, experts_implementation="cake_jit")
    assert model.model.layers[0].mlp.experts.num_experts == 4 // ranks
    return model, cake_jit.patch(model, strict=True)


def fsdp2(folder):
    model = load(folder)
    report = cake_jit.patch(model, strict=True)
    for each in (*model.model.layers, model):
        fsdp.fully_shard(each, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    return model, report


def compare(folder, way):
    model, report = fsdp2(folder) if way == "fsdp2" else expert_parallel(folder, way)
    (tokens,) = batches("cpu")
    with kernels_run() as counts:
        found = outcome(model, tokens)
    expected, errors = outcome(load(folder), tokens), []
    for name, value in expected.items():
        whole = found[name].full_tensor() if isinstance(found[name], DTensor) else found[name]
        errors.append(((whole - value).norm() / value.norm()).item())
    kernels = [counts["moe_route"], counts["moe_experts"]]
    seen = [None] * dist.get_world_size()
    dist.all_gather_object(
        seen, {"error": max(errors), "kernels": kernels, "skipped": report.skipped}
    )
    return seen


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    register()
    results = [compare(*case) for case in json.loads(sys.argv[1])]
    if dist.get_rank() == 0:
        print(json.dumps(results))
    dist.destroy_process_group()

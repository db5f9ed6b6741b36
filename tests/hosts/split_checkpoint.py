"""Run by torchrun: an FP8 checkpoint that is split over the ranks, against the whole model.

Rank 0 prints, as JSON, each rank's errors and kernels in each case.
"""

import json
import sys
from unittest import mock

import torch
import torch.distributed as dist
from hosts.kernels_run import kernels_run
from nn.fp8_models import finegrained_fp8, script
from nn.models import batches, transformers
from torch.distributed import fsdp
from transformers.distributed import DistributedConfig

import cake_jit
from cake_jit.integrations.transformers import register

SPLITS = {
    "tensor": {"tp_size": 2},
    "all_reduce": {"tp_size": 2, "tp_plan": {}, "ep_size": 2, "ep_implementation": "all_reduce"},
    "all_to_all": {"tp_size": 2, "tp_plan": {}, "ep_size": 2, "ep_implementation": "all_to_all"},
}


def load(folder, way=None):
    keywords = {"distributed_config": DistributedConfig(**SPLITS[way])} if way in SPLITS else {}
    with script["any_shape_on_any_device"]():
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="cake_jit", **keywords
        ).requires_grad_(False)
    if way == "fsdp2":
        for each in (*model.model.layers, model):
            fsdp.fully_shard(each, mesh=dist.init_device_mesh("cpu", (2,)))
    return model


def detach_routers(model):
    """`all_to_all` applies the routing weights itself, so theirs is another gradient.

    It comes from the quantized activation, and that of `moe_experts` from the unquantized one.
    """
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_pre_hook(lambda _, args: args[0].detach())


def logits_and_gradient(model):
    torch.manual_seed(0)
    x = torch.randn(*batches("cpu")[0].shape, model.config.hidden_size, requires_grad=True)
    logits = model(inputs_embeds=x).logits
    logits.square().sum().backward()
    return logits.detach(), x.grad


def asks_the_hub(model):
    try:
        logits_and_gradient(model)
    except ConnectionError:
        return True
    return False


def compare(folder, way):
    whole, model = load(folder), load(folder, way)
    if way == "all_to_all":
        for each in (whole, model):
            detach_routers(each)
    for each in (whole, model, model):  # a second call must find the layers again
        report = cake_jit.patch(each)
    with torch.no_grad(), kernels_run() as counts:
        model(batches("cpu")[0])
    pairs = zip(logits_and_gradient(model), logits_and_gradient(whole), strict=True)
    error = max(((found - expected).norm() / expected.norm()).item() for found, expected in pairs)
    cake_jit.unpatch(model)
    outcome = {"kernels": dict(counts), "skipped": report.skipped, "restored": asks_the_hub(model)}
    seen = [None, None]
    dist.all_gather_object(seen, outcome | {"error": error})
    return seen


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    register()
    no_hub = mock.Mock(side_effect=ConnectionError)
    with mock.patch.multiple(
        finegrained_fp8, fp8_linear=no_hub, load_finegrained_fp8_kernel=no_hub
    ):
        results = [compare(*case) for case in json.loads(sys.argv[1])]
    if dist.get_rank() == 0:
        print(json.dumps(results))
    dist.destroy_process_group()

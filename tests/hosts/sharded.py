"""Run by torchrun: a patched model's training under a sharding library, against one process's.

Rank 0 prints, as JSON, what was reported and which kernels ran in each case.
"""

import json
import sys
import tempfile
from functools import partial

import torch
import torch.distributed as dist
from hosts.kernels_run import kernels_run
from nn.models import batches, build, loss_of
from torch.distributed import fsdp

import cake_jit
from cake_jit.nn import embedding

RATE = 0.3
ZERO3 = {
    "train_micro_batch_size_per_gpu": 2,
    "zero_allow_untested_optimizer": True,
    "gradient_clipping": 0,
    "zero_optimization": {
        "stage": 3,
        "stage3_param_persistence_threshold": 0,
        "reduce_bucket_size": 1000,
    },
}


def llama():
    return build(num_hidden_layers=2, use_cache=False)


def sgd_step(model):
    optimizer = torch.optim.SGD(model.parameters(), RATE)

    def step(tokens):
        loss = loss_of(model, tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def zero3(when, patch):
    import deepspeed
    from transformers.integrations import deepspeed as integration

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which it would compile
    model = llama()
    if when == "after zero.Init":
        with tempfile.TemporaryDirectory() as folder:
            model.config.save_pretrained(folder)
            torch.save(model.state_dict(), f"{folder}/pytorch_model.bin")
            alive = integration.HfDeepSpeedConfig(ZERO3)
            model = type(model).from_pretrained(folder).train()
            del alive
        assert model.model.norm.weight.numel() == 0
    if when != "after":
        patch(model)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=ZERO3)
    if when == "after":
        patch(model)

    def step(tokens):
        loss = loss_of(engine, tokens)
        engine.backward(loss)
        engine.step()
        return loss

    return step


def fsdp1(when, patch, use_orig_params):
    model = llama()
    if when == "before":
        patch(model)
    model = fsdp.FullyShardedDataParallel(
        model,
        auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy([type(model.model.layers[0])]),
        device_id=torch.device("cpu"),
        use_orig_params=use_orig_params,
    )
    if when == "after":
        patch(model)
    return sgd_step(model)


def fsdp2(when, patch):
    model = llama()
    if when == "before":
        patch(model)
    for each in (*model.model.layers, model):
        fsdp.fully_shard(each, mesh=dist.init_device_mesh("cpu", (2,)))
    if when == "after":
        patch(model)
    return sgd_step(model)


LIBRARIES = {
    "zero3": zero3,
    "fsdp1": partial(fsdp1, use_orig_params=False),
    "fsdp1 with original parameters": partial(fsdp1, use_orig_params=True),
    "fsdp2": fsdp2,
}


def losses_in_one_process(**settings):
    model = llama()
    if settings.get("precision") == "fp8":  # which changes the values
        cake_jit.patch(model, **settings)
    return torch.stack(list(map(sgd_step(model), batches("cpu", 3)))).detach()


def train(library, when, settings):
    reports = []
    step = LIBRARIES[library](when, lambda m: reports.append(cake_jit.patch(m, **settings)))
    shares = [tokens.chunk(2)[dist.get_rank()] for tokens in batches("cpu", 3)]
    losses = [step(tokens) for tokens in shares[:-1]]
    with kernels_run() as counts:
        losses.append(step(shares[-1]))
    losses = torch.stack(losses).detach() / 2
    dist.all_reduce(losses)

    (report,), seen = reports, [None, None]
    hows = {name.replace("_fsdp_wrapped_module", "").replace("..", ".").strip("."): how
            for name, how in report.patched.items()}  # fmt: skip
    outcome = {"patched": hows, "skipped": report.skipped, "fallbacks": report.fallbacks}
    dist.all_gather_object(seen, outcome | {"kernels": dict(counts)})
    expected = losses_in_one_process(**settings)
    return {"ranks": seen, "error": (losses - expected).abs().max().item()}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    embedding.FASTER_ON, embedding.FEW_IDS = ("cpu",), 0
    results = [train(*case) for case in json.loads(sys.argv[1])]
    if dist.get_rank() == 0:
        print(json.dumps(results))
    dist.destroy_process_group()

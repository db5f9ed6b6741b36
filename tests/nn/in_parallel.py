"""Run by torchrun: a patched model's step under each kind of parallelism, against one process's."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import cake_jit


class Mlp(nn.Module):
    """Llama's, without the seconds that each rank would take to import transformers."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def build():
    torch.manual_seed(0)
    return nn.Sequential(Mlp(), nn.RMSNorm(8, 1e-6), Mlp())


def ddp(model, mesh):
    return nn.parallel.DistributedDataParallel(model)


def fsdp2(model, mesh):
    for each in (*model, model):
        fully_shard(each, mesh=mesh)
    return model


def fsdp2_by_layer(model, mesh):
    for block in model[::2]:
        fully_shard(block.up, mesh=mesh)
    return fsdp2(model, mesh)


def tensor_parallel(model, mesh, local=True):
    columns = ColwiseParallel(use_local_output=local)
    for block in model[::2]:
        parallelize_module(block, mesh, {"gate": columns, "up": columns, "down": RowwiseParallel()})
    return model


def with_dtensors(model, mesh):
    return tensor_parallel(model, mesh, local=False)


def sequence_parallel(model, mesh):
    """The norm's input and weight are DTensors."""
    first, norm, last = model
    for block, before, after in ((first, Replicate(), Shard(0)), (last, Shard(0), Replicate())):
        columns, rows = ColwiseParallel(input_layouts=before), RowwiseParallel(output_layouts=after)
        parallelize_module(block, mesh, {"gate": columns, "up": columns, "down": rows})
    parallelize_module(norm, mesh, SequenceParallel(sequence_dim=0, use_local_output=True))
    return model


def gradients(model, x):
    model(x).square().mean().backward()
    grads = [each.grad for each in model.parameters()]
    return [each.full_tensor() if isinstance(each, DTensor) else each for each in grads]


def main():
    dist.init_process_group("gloo")
    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
    reference, x = build(), 4 * torch.randn(6, 8)
    expected = gradients(reference, x)
    for spread in (ddp, fsdp2, fsdp2_by_layer, tensor_parallel, with_dtensors, sequence_parallel):
        share = x.chunk(2)[rank] if spread in (ddp, fsdp2, fsdp2_by_layer) else x
        for patch_first in (True, False):
            model = build() if patch_first else spread(build(), mesh)
            assert len(cake_jit.patch(model).patched) == 3
            model = spread(model, mesh) if patch_first else model
            with torch.autograd.profiler.profile() as profile:
                torch.testing.assert_close(gradients(model, share), expected)
        names = {event.name for event in profile.function_events}
        ops = [op for op in ("gated_mlp", "gated_act") if f"cake_jit::{op}" in names][:1]
        ops += ["rms_norm"] * any(name.startswith("cake_jit::rms_norm") for name in names)
        if rank == 0:
            print(f"{spread.__name__}: {' '.join(ops)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

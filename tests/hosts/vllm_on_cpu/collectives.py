import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class Communicator(CpuCommunicator):
    """Over gloo. As on CUDA, no collective writes to its input."""

    def all_reduce(self, input_):
        return super().all_reduce(input_.clone())

    def all_gatherv(self, input_, dim=0, sizes=None):
        if not isinstance(input_, torch.Tensor):
            return [self.all_gatherv(each, dim, sizes) for each in input_]
        assert dim == 0
        sizes = sizes or [len(input_)] * self.world_size
        parts = [input_.new_empty(size, *input_.shape[1:]) for size in sizes]
        parts[self.rank_in_group].copy_(input_)
        for rank, part in zip(self.ranks, parts, strict=True):
            torch.distributed.broadcast(part.view(torch.uint8), rank, self.device_group)
        return torch.cat(parts)

    def reduce_scatterv(self, input_, dim=-1, sizes=None):
        sizes = sizes or input_.size(dim) // self.world_size
        return self.all_reduce(input_).split(sizes, dim)[self.rank_in_group].contiguous()

"""A copy kernel that takes part in programmatic dependent launch on both sides."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait, globaltimer


@triton.jit
def _copy(source, target, count, delay, BLOCK: tl.constexpr):
    gdc_launch_dependents()  # a successor that starts now and does not wait will read stale bytes
    gdc_wait()
    deadline = globaltimer() + delay
    while globaltimer() < deadline:
        pass
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + index, tl.load(source + index, index < count), index < count)


def copy(source, target, delay):
    """Copies the memory of tensors that are laid out alike, after `delay` nanoseconds."""
    if not source.numel():
        return
    span = 1 + sum((n - 1) * s for n, s in zip(source.shape, source.stride(), strict=True))
    source, target = (t.as_strided([span], [1]).view(torch.uint8) for t in (source, target))
    grid = [triton.cdiv(len(source), 8192)]
    _copy[grid](source, target, len(source), delay, BLOCK=8192, launch_pdl=True)

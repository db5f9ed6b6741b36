"""Mixtures of experts: `counts`, `expert_ends` and `row_weights`."""

import pytest
import torch
from support import Guarded, as_bits, as_bytes, assert_same, normals

from cake_jit import (
    dequantize,
    gated_act,
    gated_act_quantize,
    gated_act_quantize_backward,
    reference,
)

COUNTS = [37, 0, 160, 129]


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def stacked(device):
    """Padding holds NaN, which would show if it were read."""
    x, grad = (t.view(4, 160, -1) for t in normals(4 * 160, 256, device))
    for expert, count in enumerate(COUNTS):
        x[expert, count:] = grad[expert, count:] = torch.nan
    return x, grad, int32(COUNTS, device)


def test_padding_is_not_written_and_has_no_gradient(device):
    x, grad, counts = stacked(device)
    weights = torch.rand(4, 160, device=device, requires_grad=True)
    out = torch.full_like(grad, 7)
    gated_act(x, counts=counts, row_weights=weights.detach(), out=out)
    gated_act(x.requires_grad_(), counts=counts, row_weights=weights).backward(grad)
    for expert, count in enumerate(COUNTS):
        alone = [t[expert, :count].detach().requires_grad_() for t in (x, weights)]
        result = gated_act(alone[0], row_weights=alone[1])
        result.backward(grad[expert, :count])
        assert torch.equal(out[expert, :count], result)
        assert (out[expert, count:] == 7).all()
        for whole, part in zip((x, weights), alone, strict=True):
            assert torch.equal(whole.grad[expert, :count], part.grad)
            assert not whole.grad[expert, count:].any()


@pytest.mark.parametrize("format", ["mxfp8", "fp8_block", "fp8_block_2d"])
def test_each_expert_is_laid_out_as_a_matrix_of_its_own(device, format):
    x, grad, counts = stacked(device)
    keywords = {"format": format, "colwise": True}
    q = gated_act_quantize_backward(x, grad_output=grad, counts=counts, **keywords)
    alone = gated_act_quantize_backward(x[2], grad_output=grad[2], **keywords)
    assert_same([t[2] for t in q], alone)
    assert [t[2].stride() for t in q] == [t.stride() for t in alone]
    assert not any(as_bits(t[1]).any() for t in q)
    for colwise in (False, True):
        values = dequantize(*q[colwise::2], format=format, colwise=colwise)
        assert torch.equal(
            values[2], dequantize(*alone[colwise::2], format=format, colwise=colwise)
        )
        assert values[0, :37].any(1).all() and not values[0, 37:].any()


def test_sorted_rows(device):
    x, _ = normals(80, 128, device)
    experts = {"expert_ends": int32([5, 16, 32, 49], device), "expert_alignment": 16}
    live = torch.zeros(80, dtype=torch.bool, device=device)
    live[:5] = live[16:49] = True  # the second expert has no rows
    dense = gated_act_quantize(x, format="fp8_block")
    buffers = Guarded(dense)
    q = gated_act_quantize(
        x.masked_fill(~live[:, None], torch.nan), format="fp8_block", out=buffers.out, **experts
    )
    assert torch.equal(
        as_bytes(q.row_output), as_bytes(dense.row_output).where(live[:, None], 0xFF)
    )
    assert torch.equal(q.row_scales, dense.row_scales.where(live[:, None], 0))


def test_the_quantized_backward_gives_autograds_gradient_of_row_weights(device):
    x, grad = normals(33, 4224, device)
    weights = torch.rand(33, device=device, requires_grad=True)
    gated_act(x, row_weights=weights).backward(grad)
    buffer = torch.empty_like(weights)
    keywords = {"grad_output": grad, "row_weights": weights, "format": "fp8_block"}
    q = gated_act_quantize_backward(x, row_weights_grad=buffer, **keywords)
    assert torch.equal(buffer, weights.grad)
    assert_same(gated_act_quantize_backward(x, **keywords), q)


@pytest.mark.gpu
def test_a_graph_replays_with_new_counts():
    x, grad = (t.view(4, 160, -1) for t in normals(4 * 160, 256, "cuda"))
    counts, weights = int32(COUNTS, "cuda"), torch.rand(4, 160, device="cuda")
    keywords = {
        "grad_output": grad,
        "counts": counts,
        "row_weights": weights,
        "format": "fp8_block",
    }
    buffers = [torch.empty_like(weights) for _ in range(2)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # in which any synchronisation would fail
        q = gated_act_quantize_backward(x, colwise=True, row_weights_grad=buffers[0], **keywords)
    for values in (COUNTS, [160, 1, 0, 64]):
        counts.copy_(int32(values, "cuda"))
        graph.replay()
        assert_same(
            q,
            reference.gated_act_quantize_backward(
                x, colwise=True, row_weights_grad=buffers[1], **keywords
            ),
        )
        assert torch.equal(*buffers)

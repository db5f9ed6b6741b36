"""What is particular to `embedding`. tests/contract has what every op promises."""

import pytest
import torch
from support import assert_same_values, relative_error
from torch.nn import functional

from cake_jit import embedding

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def draw(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(dtype)


def zipf_ids(tokens, rows):
    """As in text, the most frequent id has about a tenth of the tokens."""
    uniform = torch.rand(tokens, generator=torch.Generator().manual_seed(0))
    return (rows**uniform).long() - 1


def gradient(ids, rows, upstream, function=embedding, **keywords):
    weight = upstream.new_zeros(rows, upstream.shape[-1]).requires_grad_()
    return torch.autograd.grad(function(ids, weight, **keywords), weight, upstream)[0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("id_dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("width", [1, 7, 520])
def test_the_lookup_is_exact_and_the_gradient_is_rounded_once(dtype, id_dtype, width, device):
    ids = zipf_ids(3000, 700).view(3, 1000).to(device, id_dtype)
    weight, upstream = (draw(*rows, width, dtype=dtype).to(device) for rows in [[700], ids.shape])
    assert_same_values(embedding(ids, weight), weight[ids])
    exact = gradient(ids, 700, upstream.double(), functional.embedding)
    rounding = relative_error(exact.to(dtype), exact)
    assert relative_error(gradient(ids, 700, upstream), exact) <= rounding * 1.001 + 1e-6


@pytest.mark.parametrize("tokens", [31, 32, 1000, 4096 + 16, 140000])
def test_one_id_for_every_token_loses_no_term(tokens, device):
    """Sums of small integers are exact in FP32, in any order."""
    upstream = (draw(tokens, 12, dtype=torch.float32) * 4).round().to(device)
    found = gradient(torch.full((tokens,), 2, device=device), 4, upstream)
    assert torch.equal(found[2], upstream.sum(0)) and not found[[0, 1, 3]].any()


def test_a_rows_gradient_depends_only_on_its_own_tokens(device):
    ids, upstream = zipf_ids(9000, 50).to(device), draw(9000, 8, dtype=torch.float32).to(device)
    whole = gradient(ids, 50, upstream)
    for row in (0, 3, 40):
        alone = gradient(ids[ids == row] + 600, 999, upstream[ids == row])
        assert_same_values(alone[row + 600], whole[row])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape", [(20000, 3, 264), (16384, 128256, 64), (70001, 5000, 35), (2**21 + 5000, 300000, 2)]
)
def test_a_gpu_gives_the_bits_of_the_cpu_on_every_run(dtype, shape):
    tokens, rows, width = shape
    ids, upstream = zipf_ids(tokens, rows), draw(tokens, width, dtype=dtype)
    expected = gradient(ids, rows, upstream, padding_idx=2).cuda()
    ids, upstream = ids.cuda(), upstream.cuda()
    for _ in range(10):
        assert_same_values(gradient(ids, rows, upstream, padding_idx=2), expected)


@pytest.mark.gpu
def test_a_table_of_more_than_4_gib():
    rows, width = 2**19 + 3, 4096
    weight = torch.empty(rows, width, dtype=torch.bfloat16, device="cuda")
    weight[-2:] = values = draw(2, width).cuda()
    found = embedding(torch.tensor([rows - 2, rows - 1], device="cuda"), weight.requires_grad_())
    assert_same_values(found, values)
    found.backward(values)
    assert_same_values(weight.grad[-2:], values)
    assert not torch.linalg.vector_norm(weight.grad[:-2], torch.inf)


@pytest.mark.parametrize("padding_idx", [0, 4, -1, -9])
def test_padding_is_looked_up_but_has_no_gradient(padding_idx, device):
    ids, weight = torch.arange(90, device=device) % 9, draw(9, 16).to(device)
    assert_same_values(embedding(ids, weight, padding_idx=padding_idx), weight[ids])
    upstream = torch.ones(90, 16, dtype=weight.dtype, device=device)
    upstream[ids == padding_idx % 9] = torch.nan
    expected = torch.full_like(weight, 10)
    expected[padding_idx] = 0
    assert_same_values(gradient(ids, 9, upstream, padding_idx=padding_idx), expected)


@pytest.mark.parametrize("columns", [slice(8, 24), slice(1, 17), slice(0, 32, 2)])
def test_views_of_the_weight_and_of_the_gradient(columns, device):
    ids, wide = zipf_ids(50, 50).to(device), draw(50, 40).to(device)
    view = wide[:, columns]
    assert_same_values(embedding(ids, view), view[ids])
    assert_same_values(gradient(ids, 50, view), gradient(ids, 50, view.contiguous()))


def test_a_single_id_and_a_width_of_zero(device):
    one, weight = torch.tensor(3, device=device), draw(5, 8).to(device).requires_grad_()
    assert_same_values(embedding(one, weight), weight[3])
    embedding(one, weight).sum().backward()
    assert weight.grad.sum(1).tolist() == [0, 0, 0, 8, 0]
    assert gradient(one[None], 5, weight.new_zeros(1, 0)).shape == (5, 0)


BAD_IDS = [-1, 9, 2**31, 2**32 + 1, -(2**63)]


@pytest.mark.parametrize("bad", BAD_IDS)
def test_an_id_out_of_range_is_an_error_on_the_cpu(bad):
    ids, message = torch.tensor([0, bad, 8]), rf"ids must be in \[0, 9\).*got {bad}"
    with pytest.raises(ValueError, match=message):
        embedding(ids, draw(9, 8))
    with pytest.raises(ValueError, match=message):
        torch.ops.cake_jit.embedding_backward(ids, draw(3, 8), 9, None)


@pytest.mark.gpu
@pytest.mark.parametrize("bad", BAD_IDS)
@pytest.mark.parametrize("dtype, width", [(torch.float16, 7), (torch.float32, 8)])
def test_an_id_out_of_range_gives_nan_on_a_gpu(bad, dtype, width):
    ids = torch.tensor([0, bad, 8], device="cuda")
    weight = draw(9, width, dtype=dtype).cuda().requires_grad_()
    found = embedding(ids, weight)
    assert found[1].isnan().all() and torch.equal(found[::2], weight[::8])
    found.backward(torch.ones_like(found))
    assert weight.grad.isnan().all()


@pytest.mark.parametrize(
    "padding_idx, error", [(9, ValueError), (-10, ValueError), (1.0, TypeError), (True, TypeError)]
)
def test_a_bad_padding_idx_is_named(padding_idx, error):
    ids, weight = torch.tensor([0]), draw(9, 8)
    embedding(ids, weight, padding_idx=1)
    with pytest.raises(error, match="padding_idx must"):
        embedding(ids, weight, padding_idx=padding_idx)


def test_backward_keeps_only_the_ids():
    """So a sharded or offloaded table need not be gathered again."""
    ids, saved = torch.tensor([0, 1]), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        embedding(ids, draw(9, 8).requires_grad_())
    assert len(saved) == 1 and saved[0] is ids

"""What is particular to `divergence` and `linear_divergence`."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import relative_error

from cake_jit import divergence, linear_divergence, reference
from cake_jit.families.divergence import from_logits, linear
from cake_jit.families.divergence.call import KINDS

over_kinds = pytest.mark.parametrize("kind", KINDS)
SHAPING = {
    "temperature": 0.7,
    "student_logit_scale": 1.5,
    "student_softcap": 5.0,
    "teacher_logit_scale": 0.5,
}


def normals(*shapes, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def with_gradient(function, student, teacher, **keywords):
    """Under an upstream gradient that differs by token."""
    student = student.detach().requires_grad_()
    result = function(student, teacher, **keywords)
    upstream = torch.arange(result.numel(), device=result.device).cos().view_as(result)
    return result, torch.autograd.grad(result, student, upstream.to(result.dtype))[0]


def check(student, teacher, **keywords):
    value, grad = with_gradient(divergence, student, teacher, **keywords)
    exact, exact_grad = with_gradient(reference.divergence, student.double(), teacher, **keywords)
    assert value.dtype == torch.float32 and grad.dtype == student.dtype
    assert relative_error(value, exact) <= 1e-5
    assert relative_error(grad, exact_grad) <= max(torch.finfo(grad.dtype).eps / 2, 1e-5)
    return value, grad


@over_kinds
@pytest.mark.parametrize("classes", [3, 1027, 50257])
def test_values_and_gradients(kind, classes, device):
    student, teacher = normals((2, 3, classes), (2, 3, classes), device=device)
    check(3 * student, 2 * teacher + student, kind=kind, beta=0.3, temperature=1.5)


@pytest.mark.gpu
@over_kinds
@pytest.mark.parametrize("classes", [32000, 128256, 262147])
def test_wide_rows_that_are_aligned_apart(kind, classes):
    student, teacher = normals((9, classes), (9, classes + 3), device="cuda", dtype=torch.bfloat16)
    mask = torch.arange(9, device="cuda") % 4 != 1
    check(3 * student, teacher[:, 3:], kind=kind, mask=mask)
    check(3 * student, teacher[:, 3:], kind=kind, mask=mask, reduction="mean")


@pytest.mark.gpu
@over_kinds
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("classes", [8, 4104, 128256, 262144])
def test_aligned_rows_up_to_those_that_are_too_wide_to_hold(kind, dtype, classes):
    student, teacher = normals((9, classes), (9, classes), device="cuda", dtype=dtype)
    mask = torch.arange(9, device="cuda") % 4 != 1
    check(3 * student, teacher, kind=kind, mask=mask)
    check(3 * student, teacher, kind=kind, mask=mask, reduction="sum")


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [24, 4104, 50257])
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("narrow", [[], [0], [1]])
def test_a_cap_leaves_out_what_lies_past_a_row_of_either_width(classes, reduction, narrow):
    pair = normals((5, classes), (5, classes), device="cuda")
    pair = [each.bfloat16() if i in narrow else each for i, each in enumerate(pair)]
    check(*pair, kind="jsd", reduction=reduction, student_softcap=1.0, teacher_softcap=2.0)


def test_the_reference_is_the_textbook_formula():
    student, teacher = normals((4, 9), (4, 9), dtype=torch.float64)
    q, p = (torch.distributions.Categorical(logits=each / 2) for each in (student, teacher))
    m, kl = (
        torch.distributions.Categorical(0.3 * p.probs + 0.7 * q.probs),
        torch.distributions.kl_divergence,
    )
    expected = {
        "kl": kl(p, q),
        "reverse_kl": kl(q, p),
        "jsd": 0.3 * kl(p, m) + 0.7 * kl(q, m),
        "tvd": torch.linalg.vector_norm(p.probs - q.probs, 1, -1) / 2,
        "cosine": 1 - torch.linalg.vecdot(F.normalize(student), F.normalize(teacher)),
    }
    for kind, value in expected.items():
        found = reference.divergence(student, teacher, kind=kind, beta=0.3, temperature=2.0)
        torch.testing.assert_close(found, value)


def test_scales_a_cap_and_dtypes_that_differ(device):
    student, teacher = normals((5, 2051), (5, 2051), device=device)
    check(2 * student.half(), 4 * teacher, kind="jsd", **SHAPING)
    check(2 * student.half(), 4 * teacher, kind="jsd", teacher_softcap=2.0)


@pytest.mark.parametrize(("beta", "kind"), [(0, "kl"), (1.0, "reverse_kl")])
def test_jsd_ends_in_the_two_kls(beta, kind):
    pair = normals((4, 33), (4, 33))
    assert torch.equal(divergence(*pair, kind="jsd", beta=beta), divergence(*pair, kind=kind))


@over_kinds
def test_a_class_that_is_masked_in_both_adds_nothing(kind, device):
    student, teacher = normals((4, 5000), (4, 5000), device=device)
    expected, _ = check(student[:, 4100:-3], teacher[:, 4100:-3], kind=kind)
    for fill in [-math.inf] if kind == "cosine" else [-math.inf, torch.finfo(torch.float32).min]:
        for each in (student, teacher):
            each[:, :4100] = each[:, -3:] = fill
        value, grad = check(student, teacher, kind=kind)
        torch.testing.assert_close(value, expected)
        assert not grad[:, :4100].any()


@pytest.mark.parametrize("kind", ["kl", "reverse_kl", "jsd", "tvd"])
@pytest.mark.parametrize("model", ["student", "teacher"])
def test_a_class_that_is_masked_in_one(kind, model, device):
    pair = dict(
        zip(("student", "teacher"), normals((4, 3000), (4, 3000), device=device), strict=True)
    )
    pair[model][:, :1500] = -math.inf
    if (kind, model) in [("kl", "student"), ("reverse_kl", "teacher")]:
        assert divergence(**pair, kind=kind).isposinf().all()
    else:
        check(**pair, kind=kind)


@over_kinds
def test_masked_tokens_are_zero_whatever_they_hold_and_others_keep_a_nan(kind, device):
    student, teacher = normals((4, 70), (4, 70), device=device)
    student[1], teacher[1] = math.nan, math.nan
    mask = torch.tensor([True, False, True, True], device=device)
    value, grad = check(student, teacher, kind=kind, mask=mask)
    assert value[1] == 0 and not grad[1].any()
    student[2, 5], teacher[3, 69] = math.nan, math.nan
    found = divergence(student, teacher, kind=kind, mask=mask)
    assert found.isnan().tolist() == [False, False, True, True]


@pytest.mark.parametrize("kind", ["kl", "reverse_kl", "jsd", "tvd"])
def test_equal_rows_give_exactly_zero(kind, device):
    (logits,) = normals((3, 4099), device=device)
    value, grad = with_gradient(divergence, 4 * logits, 4 * logits, kind=kind, beta=0.3)
    assert not value.any() and not grad.any()


@pytest.mark.parametrize("kind", ["kl", "reverse_kl", "jsd", "tvd"])
def test_rows_far_from_zero_and_the_students_entropy(kind, device):
    student, teacher = normals((3, 2500), (3, 2500), device=device)
    student, teacher = 3 * student + 5000, teacher - 9000
    check(student, teacher, kind=kind)
    student[:, ::7] = -math.inf
    keywords = {"kind": kind, "mask": torch.tensor([1, 0, 1], device=device), "temperature": 2.0}
    _, entropy = divergence(student.requires_grad_(), teacher, **keywords, return_entropy=True)
    _, exact = reference.divergence(student, teacher, **keywords, return_entropy=True)
    assert relative_error(entropy, exact) <= 1e-5 and not entropy.requires_grad


def test_a_row_of_zeros_has_a_cosine_of_zero():
    value, grad = with_gradient(divergence, torch.zeros(2, 9), torch.ones(2, 9), kind="cosine")
    assert value.tolist() == [1, 1] and not grad.any()


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("masked", [False, True])
def test_a_reduction_writes_the_gradient_in_forward(reduction, masked, device, monkeypatch):
    student, teacher = normals((2, 3, 1027), (2, 3, 1027), device=device)
    mask = torch.tensor([[1, 0, 1], [1, 1, 0]], device=device) if masked else None
    keywords = {"kind": "jsd", "reduction": reduction, "mask": mask}
    exact = reference.divergence(student.requires_grad_(), teacher, **keywords)
    (exact_grad,) = torch.autograd.grad(exact, student)
    with torch.no_grad():
        assert relative_error(divergence(student, teacher, **keywords), exact) <= 1e-5
    monkeypatch.delattr(from_logits, "FORWARD")
    monkeypatch.delattr(from_logits, "BACKWARD")
    loss = divergence(student, teacher, **keywords)
    assert relative_error(loss, exact) <= 1e-5
    upstreams = [-0.3, 1, 2]
    grads = [torch.autograd.grad(loss * x, student, retain_graph=x != 2)[0] for x in upstreams]
    for grad, upstream in zip(grads, upstreams, strict=True):
        assert relative_error(grad, exact_grad * upstream) <= 1e-5


def test_the_gradient_that_forward_wrote_is_not_copied(device):
    student, teacher = normals((4, 70), (4, 70), device=device)
    loss = divergence(student.requires_grad_(), teacher, reduction="mean")
    written = loss.grad_fn.saved_tensors[0].data_ptr()
    (loss * 3).backward()
    assert student.grad.data_ptr() == written


def test_a_mean_in_fp16_waits_for_its_loss_scale(device):
    student, teacher = normals((512, 2051), (512, 2051), device=device)
    student, keywords = student.half().requires_grad_(), {"kind": "jsd", **SHAPING}
    exact = student.detach().double().requires_grad_()
    (divergence(student, teacher, reduction="mean", **keywords) * 2**16).backward()
    (reference.divergence(exact, teacher, reduction="mean", **keywords) * 2**16).backward()
    assert relative_error(student.grad, exact.grad) <= 2**-11


def test_a_mean_of_no_tokens_is_nan_with_a_gradient_of_zero(device):
    student, teacher = normals((3, 70), (3, 70), device=device)
    mask = torch.zeros(3, dtype=torch.bool, device=device)
    value, grad = with_gradient(divergence, student, teacher, mask=mask, reduction="mean")
    assert value.isnan() and not grad.any()
    value, grad = with_gradient(divergence, student[:0], teacher[:0], reduction="mean")
    assert value.isnan() and grad.shape == (0, 70)


def heads(device="cpu", dtype=torch.float32, teacher_dtype=None):
    names = ("hidden", "weight", "bias")
    student = normals((3, 7, 16), (203, 16), (203,), device=device, dtype=dtype)
    teacher = normals((3, 7, 24), (203, 24), (203,), device=device, dtype=teacher_dtype or dtype)
    return {
        f"{model}_{name}": (tensor / 2).requires_grad_()
        for model, tensors in [("student", student), ("teacher", teacher)]
        for name, tensor in zip(names, tensors, strict=True)
    }


def check_linear(inputs, tolerance, loss_scale=1.0, **keywords):
    exact = {
        name: t.detach().double().requires_grad_(t.requires_grad) for name, t in inputs.items()
    }
    results = (
        linear_divergence(**inputs, **keywords),
        reference.linear_divergence(**exact, **keywords),
    )
    for each in results:
        weights = torch.arange(each.numel(), device=each.device).cos().view_as(each)
        (each * weights).sum().mul(loss_scale).backward()
    assert relative_error(*results) <= tolerance
    for name, tensor in inputs.items():
        if name.startswith("student") and tensor.requires_grad:
            assert relative_error(tensor.grad, exact[name].grad) <= tolerance, name
        else:
            assert tensor.grad is None, name


@pytest.mark.parametrize("kind", ["kl", "jsd", "cosine"])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_linear_in_ragged_chunks(kind, reduction, device, monkeypatch):
    monkeypatch.setattr(linear, "CHUNK_BYTES", 5 * 203 * 8)
    mask = torch.arange(21, device=device).view(3, 7) % 4 != 0
    check_linear(
        heads(device), 1e-5, -3.0, kind=kind, reduction=reduction, mask=mask, temperature=2.0
    )


@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("frozen", ["student_hidden", "student_weight"])
def test_linear_with_a_frozen_tensor(frozen, reduction):
    inputs = heads()
    inputs[frozen].requires_grad_(False)
    check_linear(inputs, 1e-5, reduction=reduction)


@pytest.mark.parametrize(("reduction", "loss_scale"), [("none", 2.0**12), ("mean", 2.0**17)])
def test_linear_in_fp16_under_a_loss_scale(reduction, loss_scale, device):
    inputs = heads(device, torch.float16, torch.float32)
    check_linear(inputs, 2**-9, loss_scale, kind="jsd", reduction=reduction, **SHAPING)


@pytest.mark.parametrize(("reduction", "gemms"), [("none", 6), ("mean", 4)])
def test_linear_holds_a_chunk_of_logits_and_a_reduction_saves_two_gemms(
    reduction, gemms, monkeypatch
):
    monkeypatch.setattr(linear, "CHUNK_BYTES", 7 * 203 * 8)
    with torch.profiler.profile(record_shapes=True, acc_events=True) as profile:
        linear_divergence(**heads(), reduction=reduction).sum().backward()
    events = profile.events()
    assert sum(each.name in ("aten::addmm", "aten::addmm_") for each in events) == 3 * gemms
    shapes = [shape for each in events for shape in each.input_shapes]
    assert [7, 203] in shapes and [21, 203] not in shapes


def test_linear_with_every_token_masked(device):
    inputs, mask = heads(device), torch.zeros(3, 7, dtype=torch.bool, device=device)
    assert linear_divergence(**inputs, mask=mask, reduction="sum") == 0
    mean = linear_divergence(**inputs, mask=mask, reduction="mean")
    (mean + linear_divergence(**inputs, mask=mask).sum() / mask.sum()).backward()
    assert mean.isnan()
    assert not any(inputs[f"student_{each}"].grad.any() for each in ("hidden", "weight", "bias"))


def test_linear_follows_autocast_and_gives_each_tokens_entropy(device):
    inputs, keywords = heads(device), {"reduction": "mean", "return_entropy": True}
    with torch.autocast(device.type, torch.bfloat16):
        loss, entropy = linear_divergence(**inputs, **keywords)
        loss.backward()
    rounded = {name: each.bfloat16() for name, each in inputs.items()}
    assert torch.equal(loss, linear_divergence(**rounded, reduction="mean"))
    assert relative_error(entropy, reference.linear_divergence(**rounded, **keywords)[1]) <= 2**-8
    assert inputs["student_weight"].grad.dtype == torch.float32


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"kind": "js"}, ValueError, "kind 'js'"),
        ({"temperature": 0}, ValueError, "temperature must"),
        ({"temperature": -1.0}, ValueError, "temperature must"),
        ({"temperature": math.nan}, ValueError, "temperature must"),
        ({"temperature": "1"}, TypeError, "temperature must"),
        ({"reduction": "batchmean"}, ValueError, "reduction 'batchmean'"),
        ({"beta": 1.5}, ValueError, "beta must"),
        ({"teacher_softcap": 0.0}, ValueError, "teacher_softcap must"),
        ({"student_logit_scale": -1}, ValueError, "student_logit_scale must"),
        ({"mask": torch.ones(3, 7)}, TypeError, "mask must"),
        ({"kind": "cosine", "return_entropy": True}, ValueError, "return_entropy must"),
    ],
)
def test_bad_settings_are_named(keywords, error, message):
    with pytest.raises(error, match=message):
        divergence(*normals((3, 7, 5), (3, 7, 5)), **keywords)
    with pytest.raises(error, match=message):
        linear_divergence(**heads(), **keywords)


def test_vocabularies_that_differ_are_named():
    with pytest.raises(ValueError, match=r"teacher must .* vocabulary"):
        divergence(*normals((3, 5), (3, 6)))
    with pytest.raises(ValueError, match=r"teacher_weight must .* vocabulary, 203"):
        linear_divergence(**heads() | {"teacher_weight": torch.ones(200, 24)})

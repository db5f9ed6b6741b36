"""`cross_entropy`, and what `linear_cross_entropy` has in common with it."""

import functools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from losses import EVERYTHING, OPTIONS, far_from_zero, problem, results
from support import SHIPPED, bind_all, relative_error
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from cake_jit import cross_entropy, linear_cross_entropy, reference
from cake_jit.families.cross_entropy.workloads import workload
from cake_jit.jit.program import Program
from cake_jit.tuning.race import Judge
from cake_jit.tuning.subject import Subject


@pytest.mark.parametrize("keywords", OPTIONS, ids=str)
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_against_float64(device, keywords, inplace, dtype):
    for shape in [(5,), (2, 9, 431), (6, 4096), (5, 50257), (3, 262144)]:
        logits, target = problem(device, shape, dtype, keywords.get("ignore_index", -100))
        target = target.clamp(max=2) if len(shape) == 1 else target
        for upstream in (1, 4096) if dtype != torch.float16 else (4096,):
            ours = results(
                functools.partial(cross_entropy, inplace=inplace),
                [logits],
                target,
                upstream,
                **keywords,
            )
            exact = results(
                reference.cross_entropy, [logits.double()], target, upstream, **keywords
            )
            assert [t.dtype for t in ours] == [torch.float32, dtype]
            assert relative_error(ours[0], exact[0]) < 1e-5
            assert relative_error(ours[1], exact[1]) < max(torch.finfo(dtype).eps / 2, 1e-5)


@pytest.mark.parametrize("inplace", [False, True])
def test_each_row_may_have_its_own_upstream_gradient(device, inplace):
    logits, target = problem(device, (7, 100))
    ours = results(
        functools.partial(cross_entropy, inplace=inplace), [logits], target, reduction="none"
    )
    exact = results(reference.cross_entropy, [logits.double()], target, reduction="none")
    assert max(map(relative_error, ours, exact)) < 1e-5


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    "case", ["masked", "masked target", "masked row", "huge", "ignored", "empty"]
)
@pytest.mark.parametrize("keywords", [{}, {"reduction": "sum"}, {"label_smoothing": 0.1}], ids=str)
def test_edge_cases_are_as_in_pytorch(device, inplace, case, keywords):
    logits, target = problem(device, (0 if case == "empty" else 6, 9000))
    target = target.clamp(max=99)
    if case.startswith("masked"):
        logits[:, 100:] = -torch.inf
        logits[
            2, {"masked": slice(0), "masked target": target[2], "masked row": slice(None)}[case]
        ] = -torch.inf
    logits = logits * 1e4 + 1e6 if case == "huge" else logits
    target = torch.full_like(target, -100) if case == "ignored" else target
    ours = results(
        functools.partial(cross_entropy, inplace=inplace), [logits], target, 1, **keywords
    )
    theirs = results(F.cross_entropy, [logits.double()], target, 1, **keywords)
    torch.testing.assert_close(
        ours, [t.float() for t in theirs], rtol=1e-5, atol=1e-6, equal_nan=True
    )


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("classes", [4, 1001, 50257])
def test_smoothing_of_rows_far_from_zero(device, inplace, dtype, classes):
    """Their sum overflows, or cancels against their maximum."""
    logits, target = far_from_zero(device, classes, dtype)
    keywords = {"label_smoothing": 0.1, "reduction": "none"}
    ours = results(cross_entropy, [logits], target, 1, inplace=inplace, **keywords)
    exact = results(F.cross_entropy, [logits.double()], target, 1, **keywords)
    assert ours[0][0].item() == pytest.approx(math.log(classes))
    torch.testing.assert_close(ours[0], exact[0].float(), rtol=1e-5, atol=0)
    assert relative_error(ours[1], exact[1]) < max(torch.finfo(dtype).eps / 2, 1e-5)


@pytest.mark.parametrize("inplace", [False, True])
def test_a_certain_row_has_no_loss_under_a_cap(device, inplace):
    """The target's capped logit must be the very one that was the row's maximum."""
    torch.manual_seed(0)
    logits = (torch.randn(431, 431, device=device) * 10 - 80).bfloat16()
    logits[::3, ::5] = -torch.inf
    logits.diagonal().uniform_(15, 60)
    call = functools.partial(cross_entropy, inplace=inplace, softcap=30, reduction="none")
    loss, gradient = results(call, [logits], torch.arange(431, device=device), 1)
    assert not loss.any()
    assert gradient.abs().max() < 1e-12


@pytest.mark.gpu
@pytest.mark.parametrize("cluster", [1, 8])
def test_finish_takes_any_number_of_rows(cluster):
    form, device = "cross_entropy.finish", torch.device("cuda", 0)
    if cluster > 1 and torch.cuda.get_device_capability(device) < (9, 0):
        pytest.skip("needs clusters")
    program = Program(SHIPPED.family_of(form), form, "cuda", {}, {"cluster": cluster})
    for rows in (1, 1025, 8193, 40001):
        case = workload(form, (rows, 16), device)
        assert Judge(case, case.reference()).accepts(program, device)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("wrong", [-1, 50, 2**40, -(2**63)])
def test_a_target_out_of_range_is_never_silent(device, inplace, wrong):
    logits, target = problem(device, (4, 50))
    target[2] = wrong
    call = functools.partial(
        results, cross_entropy, [logits], target, 1, inplace=inplace, reduction="none"
    )
    if device.type == "cpu":
        with pytest.raises(
            ValueError, match=f"target must be from 0 to 49, or ignore_index, got {wrong}"
        ):
            call()
    else:
        loss, gradient = call()
        assert (
            loss.isnan().tolist() == gradient.isnan().all(1).tolist() == [False, False, True, False]
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_in_place_takes_no_memory_and_one_backward(device, dtype):
    logits, target = problem(device, (8, 1000), dtype)
    before = logits.clone()
    cross_entropy(logits.requires_grad_(), target).backward()
    with torch.no_grad():
        cross_entropy(logits, target, inplace=True)
    assert torch.equal(logits, before)

    expected, logits.grad = logits.grad, None
    loss = cross_entropy(logits, target, inplace=True)
    loss.backward(retain_graph=True)
    assert logits.grad.data_ptr() == logits.data_ptr()
    assert relative_error(logits.grad, expected.double()) < 1e-3
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_in_place_is_noticed_by_whoever_else_kept_the_logits(device):
    logits, target = problem(device, (8, 100))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        cross_entropy(logits.requires_grad_().tanh(), target, inplace=True).backward()


@pytest.mark.parametrize("inplace", [False, True])
def test_checkpointing_with_an_op_that_keeps_the_logits(device, inplace):
    def loss(x, target, inplace=False):
        return cross_entropy(x.tanh(), target, inplace=inplace)

    logits, target = problem(device, (8, 100))
    again = functools.partial(checkpoint, loss, inplace=inplace, use_reentrant=False)
    assert all(map(torch.equal, results(again, [logits], target), results(loss, [logits], target)))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[..., 3:],
        lambda t: t[:, :-1],
        lambda t: t[..., ::2],
        lambda t: t[:1].expand(t.shape),
    ],
)
def test_views(device, inplace, view):
    logits, target = problem(device, (3, 5, 300))
    target = view(target[..., None].expand(logits.shape))[..., 0].clamp(max=140).int()
    ours = results(
        lambda t, target: cross_entropy(view(t), target, inplace=inplace), [logits], target
    )
    exact = results(
        lambda t, target: reference.cross_entropy(view(t), target), [logits.double()], target
    )
    assert max(map(relative_error, ours, exact)) < 1e-5


def test_one_compiled_graph_serves_every_batch(device):
    def model(hidden, weight, target):
        first = cross_entropy(hidden * 2, target, inplace=True, **EVERYTHING)
        each = linear_cross_entropy(hidden, weight, target, reduction="none", ignore_index=3)
        return first + linear_cross_entropy(hidden, weight, target, **EVERYTHING) + each.sum()

    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for rows in (5, 50, 130):
        hidden, target = problem(device, (rows, 64), ignore_index=3)
        leaves, found = (
            [hidden.requires_grad_(), torch.randn(80, 64, device=device).requires_grad_()],
            [],
        )
        for each in (hidden, target):
            torch._dynamo.mark_dynamic(each, 0)
        for function in (compiled, model):
            loss = function(*leaves, target)
            found.append([loss, *torch.autograd.grad(loss, leaves)])
        assert max(relative_error(a, b.double()) for a, b in zip(*found, strict=True)) < 1e-6
    assert counter.frame_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("stage", ["stats", "grad", "fused", "rescale"])
def test_seeded_params(stage):
    form, generator, device = (
        f"cross_entropy.{stage}",
        random.Random(stage),
        torch.device("cuda", 0),
    )
    family = SHIPPED.family_of(form)
    for _ in range(6):
        options, params = (
            {name: generator.choice(choice.values) for name, choice in choices.by_name.items()}
            for choices in (family.options_of(form), family.backends["cuda"].params)
        )
        params["wide"] &= torch.cuda.get_device_capability(device) >= (9, 0)
        program, subject = (
            Program(family, form, "cuda", options, params),
            Subject(family, form, device, options),
        )
        bind_all([program], device)
        assert all(
            Judge(case, case.reference()).accepts(program, device) for case in subject.hard_cases()
        )


@pytest.mark.gpu
@pytest.mark.parametrize("inplace", [False, True])
def test_past_2_to_the_31_logits(inplace):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of GPU memory")
    logits = torch.randn(16400, 131072, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    target = torch.randint(131072, (16400,), device="cuda")
    exact = results(
        reference.cross_entropy, [logits[-4:].double()], target[-4:], 2, reduction="none"
    )
    loss = cross_entropy(logits, target, reduction="none", inplace=inplace)
    (2 * loss).sum().backward()
    assert relative_error(loss[-4:], exact[0]) < 1e-5
    assert relative_error(logits.grad[-4:], exact[1]) < 2**-8


@pytest.mark.gpu
def test_a_graph_replays_forward_and_backward():
    hidden, target = problem("cuda", (40, 64), torch.bfloat16)
    leaves = [
        hidden.requires_grad_(),
        torch.randn(300, 64, device="cuda").bfloat16().requires_grad_(),
    ]

    def step():
        loss = cross_entropy(hidden * 1, target, inplace=True) + linear_cross_entropy(
            *leaves, target
        )
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # in which any synchronisation would fail
        replayed = step()
    target.copy_(target.flip(0).clamp(min=0))
    graph.replay()
    assert all(map(torch.equal, replayed, step()))


LOGITS, TARGET = torch.zeros(4, 10), torch.zeros(4, dtype=torch.int64)


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"logits": LOGITS.double()}, TypeError, "logits must have dtype"),
        ({"target": LOGITS}, TypeError, "target must have dtype int64 or int32"),
        ({"target": TARGET[1:]}, ValueError, r"target must have shape \[4\]"),
        ({"reduction": "avg"}, ValueError, "unknown reduction 'avg'.*mean, sum, none"),
        ({"label_smoothing": 2}, ValueError, "label_smoothing must be a number from 0 to 1"),
        ({"softcap": 0}, ValueError, "softcap must be"),
        ({"logit_scale": "1"}, TypeError, "logit_scale must be a number"),
        ({"ignore_index": None}, TypeError, "ignore_index must be an integer"),
        ({"vocab_start": 5}, ValueError, "vocab_start needs group="),
        ({"group": 0}, TypeError, "group must be a torch.distributed process group"),
    ],
)
def test_bad_arguments(keywords, error, words):
    with pytest.raises(error, match=words):
        cross_entropy(**{"logits": LOGITS, "target": TARGET} | keywords)


def test_bad_arguments_of_linear():
    with pytest.raises(ValueError, match=r"weight must have shape \[7, 10\]"):
        linear_cross_entropy(LOGITS, torch.zeros(7, 9), TARGET)
    with pytest.raises(ValueError, match=r"bias must have shape \[7\]"):
        linear_cross_entropy(LOGITS, torch.zeros(7, 10), TARGET, bias=torch.zeros(6))

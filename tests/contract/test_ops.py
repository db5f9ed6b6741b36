"""What every public op promises, whatever its family."""

import contextlib
import inspect
import re

import pytest
import torch
from contract.cases import Tensors, examples, tensors_of
from support import Guarded, assert_same_values, relative_error
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import cake_jit
from cake_jit import reference
from cake_jit.formats import E4M3

EXAMPLES = examples()
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def over_examples(where=lambda example: True):
    chosen = {name: example for name, example in EXAMPLES.items() if where(example)}
    return pytest.mark.parametrize("example", chosen.values(), ids=chosen)


def takes_out(example):
    return "out" in inspect.signature(getattr(cake_jit, example.function)).parameters


@pytest.fixture(params=["eager", "dispatcher"])
def path(request):
    mode = torch.overrides.BaseTorchFunctionMode
    with mode() if request.param == "dispatcher" else contextlib.nullcontext():
        yield


def tensors_in(arguments):
    return {name: value for name, value in arguments.items() if torch.is_tensor(value)}


def every_tensor(arguments):
    """With those in pairs of codes and scales."""
    return [each for each in tree_leaves(arguments) if torch.is_tensor(each)]


def leaves_of(example, arguments):
    """Makes every tensor that can have a gradient require one."""
    given = [each for name, each in tensors_in(arguments).items() if name not in example.constants]
    floats = [each for each in given if each.is_floating_point()]
    return [each.requires_grad_() for each in floats] if example.differentiable else []


def with_gradients(example, arguments, call=None):
    leaves = leaves_of(example, arguments)
    results = (call or example)(arguments)
    floats = [each for each in results if each.requires_grad]
    upstream = [each.detach().sin() for each in floats]
    return [*results, *(torch.autograd.grad(floats, leaves, upstream) if leaves else [])]


def assert_agree(actual, expected, tolerance=0):
    for i, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert ours.shape == theirs.shape, f"result {i}"
        if tolerance and theirs.any():
            assert relative_error(ours, theirs.double()) <= tolerance, f"result {i}"
        elif tolerance:
            assert not ours.any(), f"result {i}"
        else:
            assert_same_values(ours, theirs, f"in result {i}")


def test_every_op_has_an_example():
    public = {name: getattr(cake_jit, name).__module__ for name in cake_jit.__all__}
    ops = {
        name
        for name, module in public.items()
        if re.search(r"\.families\.\w+\.(op|ungated|layer_norm|multi_token)$", module)
    }
    assert {example.function for example in EXAMPLES.values()} == ops


@over_examples()
@pytest.mark.parametrize("tokens", [0, 1, 37])
def test_it_gives_the_references_results_and_leaves_its_inputs(example, tokens, device, path):
    arguments, untouched = (example.arguments(Tensors(device, tokens)) for _ in range(2))
    assert_agree(example(arguments), example(untouched, reference), example.tolerance)
    assert_agree(every_tensor(arguments), every_tensor(untouched))


@over_examples(lambda example: example.differentiable)
def test_no_tokens_give_gradients_of_zero(example, device, path):
    arguments = example.arguments(Tensors(device, tokens=0))
    leaves = leaves_of(example, arguments)
    gradients = with_gradients(example, arguments)[-len(leaves) :]
    assert_agree(gradients, list(map(torch.zeros_like, leaves)), tolerance=1)


VIEWS = {
    "every other row": lambda t: t.repeat_interleave(2, 0)[::2],
    "every other column": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "unaligned": lambda t: torch.nn.functional.pad(t, (1, 2))[..., 1:-2],
    "negated": lambda t: t.neg()._neg_view(),
}


@over_examples()
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_gives_what_a_copy_does(example, view, device):
    of_view = with_gradients(example, example.arguments(Tensors(device, view=VIEWS[view])))
    of_copy = with_gradients(example, example.arguments(Tensors(device)))
    assert_agree(of_view, of_copy, example.tolerance)


@over_examples(takes_out)
def test_out_is_filled_and_nothing_around_it(example, device, path):
    arguments = example.arguments(Tensors(device))
    expected = example(arguments)
    count = 4 if len(expected) >= 4 else 1  # a `Quantized`, or a tensor
    buffers = Guarded(expected[:count])
    results = example(arguments | {"out": buffers.out if count == 4 else buffers.out[0]})
    assert_agree(results, expected)
    assert_agree(buffers.out, expected[:count])
    buffers.assert_nothing_else_written()


@over_examples()
@pytest.mark.parametrize("warm", [False, True])
def test_a_bad_argument_is_named(example, warm, device, monkeypatch):
    arguments = example.arguments(Tensors(device))
    monkeypatch.setattr("cake_jit.ops.eager._plans", {})
    if warm:
        example(arguments)
    tensors = tensors_in(arguments)
    bad = [(name, "no", TypeError) for name, value in arguments.items() if type(value) is bool]
    for i, (name, tensor) in enumerate(tensors.items()):
        bad += [(name, [1.0], TypeError), (name, tensor.double(), TypeError)]
        if i:  # the first one decides these
            bad += [(name, tensor.to("meta"), ValueError)]
            bad += [(name, tensor.new_zeros(7, 7, 7, 7), ValueError)]
    for name, value, error in bad:
        with pytest.raises(error, match=rf"\b{name} must"):
            example(arguments | {name: value})


@over_examples(lambda example: example.differentiable)
def test_a_second_derivative_is_refused(example, path):
    arguments = example.arguments(Tensors("cpu"))
    leaves = leaves_of(example, arguments)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(example(arguments)[0].sum(), leaves, create_graph=True)


@over_examples(lambda example: example.differentiable)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_a_tangent_is_refused(example):
    arguments = example.arguments(Tensors("cpu"))
    name, x = next(pair for pair in tensors_in(arguments).items() if pair[1].is_floating_point())
    with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: example(arguments | {name: x}), (x,), (x,))
    with forward_ad.dual_level():
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            example(arguments | {name: forward_ad.make_dual(x, x)})
        constant = example(arguments)
    assert_agree(constant, example(arguments))


class Recorder(TorchDispatchMode):
    """Keeps each call of an op of ours."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "cake_jit":
            self.calls.append((op, args, kwargs))
        return op(*args, **(kwargs or {}))


@over_examples()
def test_its_torch_ops_pass_opcheck(example, device, monkeypatch):
    allclose = torch.allclose  # with which it looks for mutations, but which takes no FP8

    def widened(*pair, **keywords):
        return allclose(*(t.float() if t.dtype == E4M3 else t for t in pair), **keywords)

    monkeypatch.setattr(torch, "allclose", widened)
    arguments = example.arguments(Tensors(device))
    with Recorder() as recorder:
        with_gradients(example, arguments)
    assert recorder.calls
    for i, (op, args, kwargs) in enumerate(recorder.calls):
        is_forward = i == 0  # the others have no gradient of their own
        args = tree_map_only(
            torch.Tensor,
            lambda t: t.detach().requires_grad_(is_forward and t.requires_grad),  # noqa: B023
            args,
        )
        assert set(torch.library.opcheck(op, args, kwargs).values()) == {"SUCCESS"}


@over_examples()
def test_one_compiled_graph_serves_every_batch(example, device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor" if device.type == "cuda" else "aot_eager")
    function = getattr(cake_jit, example.function)
    compiled = torch.compile(function, fullgraph=True, backend=counter)
    # Inductor itself guards on whether a pitch that is padded to a multiple of 4 has padding.
    for tokens in (5, 129, 302 if device.type == "cuda" else 300):
        tensors = Tensors(device, tokens)
        arguments = example.arguments(tensors)
        for each in tensors.by_token:
            torch._dynamo.mark_dynamic(each, 0)
        found = with_gradients(example, arguments, lambda given: tensors_of(compiled(**given)))
        expected = with_gradients(example, arguments)
        assert_agree(found, expected)
        assert [t.stride() for t in found if t.numel()] == [
            t.stride() for t in expected if t.numel()
        ]
    assert counter.frame_count == 1


@pytest.mark.gpu
@over_examples()
def test_a_cuda_graph_replays_on_new_values(example):
    """A capture also fails on any wait for the GPU."""
    arguments, graph = example.arguments(Tensors("cuda")), torch.cuda.CUDAGraph()
    with_gradients(example, example.arguments(Tensors("cuda")))
    with torch.cuda.graph(graph):
        results = with_gradients(example, arguments)
    for seed in (1, 2):
        fresh = example.arguments(Tensors("cuda", seed=seed))
        for tensor, values in zip(every_tensor(arguments), every_tensor(fresh), strict=True):
            tensor.data.copy_(values)
        graph.replay()
        assert_agree(results, with_gradients(example, fresh))


@pytest.mark.gpu
@over_examples()
def test_between_kernels_with_programmatic_dependent_launch(example):
    """Those before let it start at once, and write its inputs late."""
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs Hopper or later")
    from dependent_launch import copy

    arguments, staged, *draws = (example.arguments(Tensors("cuda", seed=i)) for i in range(4))
    expected = [example(each) for each in draws]
    copies = [each.new_empty_strided(each.shape, each.stride()) for each in expected[0]]

    def chain():
        pairs = zip(every_tensor(staged), every_tensor(arguments), strict=True)
        for source, tensor in reversed(list(pairs)):
            copy(source, tensor, delay=20000)
        for result, target in zip(example(arguments), copies, strict=True):
            copy(result, target, delay=0)

    chain()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        chain()
    for i in range(40):
        for tensor, values in zip(every_tensor(staged), every_tensor(draws[i % 2]), strict=True):
            tensor.copy_(values)
        graph.replay() if i % 4 < 2 else chain()
        assert_agree(copies, expected[i % 2])

"""RMSNorm: the reference's bits forward, float64's values backward, and how it is called."""

import importlib.util
import random

import pytest
import torch
import torch.nn.functional as F
from calls import DTYPES, SPECIALS
from support import (
    SHIPPED,
    Guarded,
    as_bits,
    assert_same,
    assert_same_values,
    bind_all,
    needs,
    relative_error,
)
from torch._dynamo.testing import CompileCounterWithBackend

import cake_jit
from cake_jit import add_rms_norm, add_rms_norm_quantize, reference, rms_norm, rms_norm_quantize
from cake_jit.families.rms_norm.call import workspace
from cake_jit.families.rms_norm.workloads import workload
from cake_jit.formats import FORMATS
from cake_jit.jit.program import Program

FAMILY = SHIPPED.family_of("rms_norm.fwd")
RMS_FORMS = [form for form, constants in FAMILY.forms.items() if constants["kind"] == "rms"]
WIDTHS = [1, 7, 24, 128, 250, 256, 264, 431, 512, 1040, 2880, 8208, 40001, 70000]


def normals(device, *shape, dtype=torch.bfloat16, count=1):
    torch.manual_seed(sum(shape))
    return torch.randn(count, *shape, device=device).to(dtype).unbind()


def seeded_programs(generator, form, device):
    arch = "cpu" if device.type == "cpu" else "sm_90a"
    programs = SHIPPED.programs(form, arch, {}) * (arch != "cpu")
    count = len(programs) + (4 if device.type == "cuda" else 2)
    while len(programs) < count:
        options, params = (
            {name: generator.choice(choice.values) for name, choice in choices.by_name.items()}
            for choices in (FAMILY.options_of(form), FAMILY.backends[device.type].params)
        )
        if not FAMILY.broken_rule(form, device.type, options | params):
            programs.append(Program(FAMILY, form, device.type, options, params))
    return zip(programs, bind_all(programs, device), strict=True)


def seeded_inputs(generator, given, width, device, special):
    """x, a residual and a gradient, as views that may be unaligned; and a weight."""
    rows, dtype = (
        generator.choice([1, 3] if width > 9000 else [1, 5, 131, 700]),
        DTYPES[given["dtype"]],
    )
    torch.manual_seed(generator.getrandbits(32))
    before, after = generator.choice([(0, 0), (0, 0), (8, 8), (1, 2)])
    wide = torch.randn(3, rows, before + width + after, device=device) * generator.choice(
        [0.01, 1, 30]
    )
    for value in SPECIALS if special and rows > 100 else ():
        wide.view(-1)[generator.randrange(wide.numel())] = value
    x, residual, grad = wide.to(dtype)[..., before : before + width]
    weight = torch.randn(width, device=device).to(
        torch.float32 if given["weight"] == "fp32" else dtype
    )
    return (
        x,
        residual if given["adds"] else None,
        None if given["weight"] == "none" else weight,
        grad,
    )


@pytest.mark.parametrize("form", [form for form in RMS_FORMS if form.endswith("fwd")])
def test_forward_gives_the_references_bits(form, device):
    generator = random.Random(form)
    for program, binding in seeded_programs(generator, form, device):
        given, format = program.constants, program.constants["format"]
        for width in WIDTHS:
            width += -width % FORMATS[format].block if "fp4" in format else 0
            x, residual, weight, _ = seeded_inputs(generator, given, width, device, special=True)
            offset = 0 if weight is None else generator.choice([0.0, 1.0])
            norm = {"weight_offset": offset, "round_before_weight": given["round_before_weight"]}
            if residual is None:
                result, total = reference.rms_norm(x, weight, 1e-5, **norm), x.new_empty(0)
            else:
                result, total = reference.add_rms_norm(
                    x, residual, weight, 1e-5, round_sum=given["round_sum"], **norm
                )
            expected, layout, scale = [result, x.new_empty(0), total], None, None
            if format != "none":
                layout = generator.choice(FORMATS[format].layouts)
                value = {"fp8_tensor": 0.02, "nvfp4": generator.choice([None, 300.0])}.get(format)
                scale = value and torch.tensor(value, device=device)
                scaling = {
                    "scale_layout": layout,
                    "pow2_scales": layout == "packed",
                    "scale": scale,
                }
                expected[:2] = reference.quantize(result, format=format, **scaling)[::2]
            buffers = Guarded(expected, generator.choice([256, 256, 257]))
            binding(
                x,
                residual,
                weight,
                scale,
                1e-5,
                offset,
                layout,
                None,
                layout == "packed",
                *buffers.out,
            )
            for i, pair in enumerate(zip(buffers.out, expected, strict=True)):
                pair = map(as_bits, pair) if format != "none" and i < 2 else pair
                assert_same_values(*pair, f"in output {i} at {x.shape} with {given}")
            buffers.assert_nothing_else_written()


@pytest.mark.parametrize("form", ["rms_norm.bwd", "rms_norm.add_bwd"])
def test_backward_is_float64s_but_for_one_rounding(form, device):
    generator = random.Random(form)
    for program, binding in seeded_programs(generator, form, device):
        given = program.constants
        for width in WIDTHS[1:]:
            x, of_sum, weight, grad = seeded_inputs(generator, given, width, device, special=False)
            leaves = [t.double().requires_grad_() for t in (x, weight) if t is not None]
            result = F.rms_norm(leaves[0], [width], None if weight is None else leaves[1] + 1, 1e-5)
            exact = list(torch.autograd.grad(result, leaves, grad.double()))
            exact[0] = exact[0] + (0 if of_sum is None else of_sum)
            buffers = Guarded([x.contiguous(), x.new_empty(0) if weight is None else weight])
            parts = Guarded([workspace(x, True).new(x)])
            binding(x, of_sum, weight, grad, 1e-5, 1.0, *parts.out, *buffers.out)
            for actual, wanted in zip(buffers.out, exact, strict=False):
                rounded = x.dtype if given["round_before_weight"] else actual.dtype
                assert relative_error(actual, wanted) < max(torch.finfo(rounded).eps, 1e-5), (
                    x.shape,
                    given,
                )
            buffers.assert_nothing_else_written()
            parts.assert_nothing_else_written()


@pytest.fixture(params=["eager", "op"])
def way(request):
    """Any torch function mode sends calls through the dispatcher."""
    with torch.overrides.BaseTorchFunctionMode() if request.param == "op" else torch.enable_grad():
        yield


@pytest.mark.parametrize("shape", [(431,), (2, 3, 100000), (0, 8), (3, 0)])
@pytest.mark.parametrize("used", ["result", "sum", "both"])
def test_fp32_values_and_gradients_are_within_1e_5_of_float64(device, way, shape, used):
    x, residual, *grads = normals(device, *shape, dtype=torch.float32, count=4)
    inputs, found = (x, residual, normals(device, shape[-1], dtype=torch.float32)[0]), []
    for dtype in (torch.float32, torch.float64):
        x, residual, weight = leaves = [t.to(dtype).detach().requires_grad_() for t in inputs]
        total = x + residual
        results = (
            add_rms_norm(*leaves)
            if dtype == torch.float32
            else (F.rms_norm(total, shape[-1:], weight, 1e-6), total)
        )
        chosen = {"result": [0], "sum": [1], "both": [0, 1]}[used]
        sum((results[i] * grads[i]).sum() for i in chosen).backward()
        found.append(
            [*results, *(torch.zeros_like(t) if t.grad is None else t.grad for t in leaves)]
        )
    for actual, exact in zip(*found, strict=True):
        assert (actual - exact).norm() <= 1e-5 * exact.norm()


def test_a_row_does_not_depend_on_its_batch_nor_a_gradient_on_the_run(device):
    x, grad = normals(device, 3000, 896, count=2)
    (weight,) = normals(device, 896)

    def run(rows):
        leaves = [x[rows].requires_grad_(), weight.requires_grad_()]
        result = rms_norm(*leaves)
        return result, *torch.autograd.grad(result, leaves, grad[rows])

    whole, alone = run(slice(None)), run(slice(1777, 1778))
    assert all(torch.equal(a, b[1777:1778]) for a, b in zip(alone[:2], whole, strict=False))
    threads = torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert all(map(torch.equal, run(slice(None)), whole))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t,
        lambda t: t[..., :128],
        lambda t: t[:, :2],
        lambda t: t.transpose(0, 1),
        lambda t: t[:, :2].unflatten(2, (3, 128))[:, :, :2],
    ],
    ids=["dense", "even", "nested", "transposed", "three levels"],
)
def test_in_place(device, way, view):
    whole = [t.clone() for t in normals(device, 5, 4, 384, count=2)]
    (x, residual), before = map(view, whole), [t.clone() for t in whole]
    (weight,) = normals(device, x.shape[-1])
    expected = reference.add_rms_norm(x, residual, weight)
    results = add_rms_norm(x, residual, weight, inplace=True)
    assert results[0] is x and results[1] is residual and x._version > 0
    for tensor, original, wanted in zip(whole, before, expected, strict=True):
        view(original).copy_(wanted)
        assert torch.equal(tensor, original)

    expected = reference.rms_norm(x, weight)
    assert rms_norm(x, weight, out=x) is x
    assert torch.equal(x, expected)


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[..., :896].unflatten(2, (7, 128)),
        lambda t: t[0, :, 3:753].unflatten(1, (3, 250)),
        lambda t: t.transpose(0, 1),
        lambda t: t[0, :, None].expand(-1, 5, -1),
    ],
    ids=["heads", "unaligned", "transposed", "expanded"],
)
def test_rows_with_two_levels_of_stride_give_the_bits_of_a_copy(device, way, view):
    def run(x, residual, grad):
        weight = normals(device, x.shape[-1])[0]
        leaves = [t.detach().requires_grad_() for t in (x, residual, weight)]
        results = [rms_norm(leaves[0], leaves[2]), *add_rms_norm(*leaves)]
        results += torch.autograd.grad(results, leaves, [grad] * 3)
        results += rms_norm_quantize(x, weight)
        results += add_rms_norm_quantize(x, residual, weight, format="fp8_row")[0]
        return map(as_bits, results)

    x, residual, grad = map(view, normals(device, 3, 37, 1152, count=3))
    expected = list(run(x.contiguous(), residual.contiguous(), grad.contiguous()))
    assert all(map(torch.equal, run(x, residual, grad), expected))
    assert all(map(torch.equal, run(x, residual.contiguous(), grad), expected))


def test_in_place_on_heads_that_interleave_in_one_buffer(device):
    (both,) = normals(device, 9, 2, 4, 128)
    expected = reference.add_rms_norm(*both.unbind(1), None)
    add_rms_norm(both[:, 0], both[:, 1], None, inplace=True)
    assert torch.equal(both, torch.stack(expected, 1))


def test_a_binding_refuses_nested_rows_that_it_cannot_take():
    x, binding = torch.zeros(3, 3, 3, 8).bfloat16(), cake_jit.load("rms_norm.fwd", "cpu", 8)

    def call(x, out):
        binding(x, None, x.new_ones(8), None, 1e-6, 0.0, None, None, None, out, None, None)

    with pytest.raises(ValueError, match="x must have dense rows, with at most two levels"):
        call(x[:, :2, :2], x[:, :2, :2].clone())
    with pytest.raises(ValueError, match="out must have rows that do not overlap"):
        call(x[0], x[1].as_strided((3, 3, 8), (16, 8, 1)))
    with pytest.raises(ValueError, match="out must not overlap x"):
        call(x[:2, 0, :2], x[::2, 0, :2])


@pytest.mark.parametrize("format", ["mxfp8", "fp8_block", "fp8_row", "fp8_tensor"])
@pytest.mark.parametrize("rows", [0, 131])
def test_fused_and_unfused_give_the_same_bytes(device, way, format, rows):
    (x, residual), (weight,) = normals(device, rows, 640, count=2), normals(device, 640)
    scaling = {
        "format": format,
        "scale": torch.ones(1, device=device) if format == "fp8_tensor" else None,
    }
    assert_same(
        rms_norm_quantize(x, weight, **scaling), cake_jit.quantize(rms_norm(x, weight), **scaling)
    )
    result, total = add_rms_norm(x, residual, weight)
    q, same = add_rms_norm_quantize(x, residual, weight, inplace=True, **scaling)
    assert_same(q, cake_jit.quantize(result, **scaling))
    assert same is residual and torch.equal(residual, total)


@pytest.mark.parametrize(
    ("model", "name", "keywords"),
    [
        ("llama", "LlamaRMSNorm", {"round_before_weight": True}),
        ("gemma2", "Gemma2RMSNorm", {"weight_offset": 1}),
        ("olmo2", "Olmo2RMSNorm", {}),
    ],
)
def test_transformers_roundings(device, model, name, keywords):
    needs(importlib.util.find_spec("transformers"), "transformers")
    module = getattr(
        importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name
    )(512)
    module.weight.data = normals(device, 512)[0]
    (x,) = normals(device, 256, 512)
    assert (rms_norm(x, module.weight, **keywords) != module(x)).float().mean() < 2e-3


def test_one_compiled_graph_serves_every_batch(device):
    def model(x, residual, weight, kept):
        first, total = add_rms_norm(x, residual, weight, weight_offset=1)
        with torch.no_grad():
            q = rms_norm_quantize(x, weight, format="fp8_block")
            add_rms_norm(*kept, weight, inplace=True)
        return rms_norm(first, None) * total, q

    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for rows in (5, 130):
        found = []
        for function in (compiled, model):
            x, residual, *kept = (
                t.clone() for t in normals(device, rows, 256, dtype=torch.float32, count=4)
            )
            leaves = [
                t.requires_grad_()
                for t in (x, residual, normals(device, 256, dtype=torch.float32)[0])
            ]
            for each in (x, residual, *kept):
                torch._dynamo.mark_dynamic(each, 0)
            result, q = function(*leaves, kept)
            found.append(
                [result, *torch.autograd.grad(result.sum(), leaves), *kept, *map(as_bits, q)]
            )
        assert all(map(torch.equal, *found))
    assert counter.frame_count == 1


@pytest.mark.gpu
def test_a_graph_replays_forward_and_backward():
    x, grad = normals("cuda", 300, 4096, count=2)
    leaves = [x.clone().requires_grad_(), normals("cuda", 4096)[0].requires_grad_()]

    def step():
        result = rms_norm(*leaves)
        return result.detach(), *torch.autograd.grad(result, leaves, grad)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    leaves[0].data.normal_()
    graph.replay()
    assert all(map(torch.equal, replayed, step()))


X, WEIGHT = torch.zeros(4, 64, dtype=torch.bfloat16), torch.ones(64)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: rms_norm(X, WEIGHT[1:]), ValueError, r"weight must have shape \[64\]"),
        (
            lambda: rms_norm(X, WEIGHT.half()),
            TypeError,
            "weight must have dtype bfloat16 or float32",
        ),
        (lambda: rms_norm(X, 1e-6), TypeError, "weight must be a tensor, got float"),
        (lambda: rms_norm(X, WEIGHT, -1), ValueError, "eps must be a number from 0"),
        (lambda: rms_norm(X, None, weight_offset=1), ValueError, "weight_offset needs a weight"),
        (lambda: rms_norm(X, WEIGHT, out=X[:2]), ValueError, r"out must have shape \[4, 64\]"),
        (lambda: rms_norm(X[1:], WEIGHT, out=X[:3]), ValueError, "out must not overlap x"),
        (
            lambda: rms_norm(X, WEIGHT, out=X[:1].clone().expand(4, 64)),
            ValueError,
            "do not overlap",
        ),
        (lambda: rms_norm(X, WEIGHT.clone().requires_grad_(), out=X), ValueError, "requires grad"),
        (lambda: add_rms_norm(X, None, WEIGHT), TypeError, "residual must not be None"),
        (
            lambda: add_rms_norm(X, X.float(), WEIGHT),
            TypeError,
            "residual must have dtype bfloat16",
        ),
        (lambda: add_rms_norm(X, X, WEIGHT, inplace=True), ValueError, "must not overlap"),
        (lambda: rms_norm_quantize(X, WEIGHT, format="fp8_block_2d"), ValueError, "within a row"),
        (lambda: rms_norm_quantize(X, WEIGHT, format="fp8_tensor"), ValueError, "needs scale="),
    ],
)
def test_bad_arguments(call, error, words):
    rms_norm(X, WEIGHT)
    with pytest.raises(error, match=words):
        call()


def test_a_binding_refuses_a_residual_that_it_would_not_add():
    arguments = workload("rms_norm.add_fwd", (2, 8), torch.device("cpu")).arguments
    with pytest.raises(TypeError, match="residual must be None"):
        cake_jit.load("rms_norm.fwd", "cpu", 8)(*arguments)

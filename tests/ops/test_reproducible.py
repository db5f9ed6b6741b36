"""`reproducible_linear` gives its contract's bits, whatever the batch, shard, route or device."""

import importlib.util
import json
import os
import random
import re
import runpy
import subprocess
from fractions import Fraction

import pytest
import torch
from calls import DTYPES, SPECIALS
from real_layers import real_layers
from support import ROOT, SHIPPED, Guarded, as_bits, bind_all, needs, relative_error
from torch._dynamo.testing import CompileCounterWithBackend

from cake_jit import reference, reproducible_linear
from cake_jit.cli import main
from cake_jit.families.reproducible_linear.digests import DIGESTS
from cake_jit.jit import cache
from cake_jit.jit.program import Program

FORM = "reproducible_linear.tiled"
FAMILY = SHIPPED.family_of(FORM)


def assert_same_bits(actual, expected, context=""):
    assert torch.equal(as_bits(actual).cpu(), as_bits(expected).cpu()), context


def factors(device, tokens, features, depth, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(depth)
    x, weight = (torch.randn(rows, depth, generator=generator) for rows in (tokens, features))
    return x.to(device, dtype), weight.to(device, torch.bfloat16)


def rounded(exact):
    """To the nearest FP32 value, for results that are normal."""
    scale = Fraction(2) ** (
        23 - torch.tensor(float(exact), dtype=torch.float64).frexp()[1].item() + 1
    )
    return round(exact * scale) / scale


def test_the_reference_is_the_contract_as_the_docs_state_it():
    x, weight = (t[0].tolist() for t in factors("cpu", 1, 1, 4700, torch.float32))
    chains = {}
    for k, (a, b) in enumerate(zip(x, weight, strict=True)):
        chain = k // 4096 * 16 + k // 16 % 16
        chains[chain] = rounded(Fraction(a) * Fraction(b) + chains.get(chain, 0))
    total = 0
    for chain in sorted(chains):
        total = rounded(total + chains[chain])
    result = reference.reproducible_linear(
        torch.tensor(x), torch.tensor([weight]).bfloat16(), torch.tensor([0.3])
    )
    assert result.item() == rounded(total + Fraction(torch.tensor(0.3).item()))


def test_the_reference_gives_the_checked_in_digests():
    cpu = torch.device("cpu")
    assert {case: case.digest(reference.reproducible_linear, cpu) for case in DIGESTS} == DIGESTS


def test_the_command_checks_the_digests(device, capsys, monkeypatch):
    assert main(["reproduce", "--device", str(device)]) == 0
    assert f"{len(DIGESTS)} of {len(DIGESTS)} cases" in capsys.readouterr().out
    monkeypatch.setitem(DIGESTS, next(iter(DIGESTS)), "0")
    assert main(["reproduce", "--device", str(device), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["differing"] == 1


def test_the_digests_reach_every_route():
    spans = SHIPPED.spans(FORM, "sm_90a", {})
    assert {spans.at(case.tokens).program.hash for case in DIGESTS} == {
        r.program.hash for r in spans.routes
    }


def test_no_route_or_params_change_a_bit(device):
    generator, arch = random.Random(0), "cpu" if device.type == "cpu" else "sm_90a"
    programs = [route.program for route in SHIPPED.spans(FORM, arch, {}).routes]
    while len(programs) < (32 if device.type == "cuda" else 4):
        form = generator.choice(list(FAMILY.forms))
        options, params = (
            {name: generator.choice(choice.values) for name, choice in choices.by_name.items()}
            for choices in (FAMILY.options, FAMILY.backends[device.type].params)
        )
        if not FAMILY.broken_rule(form, device.type, options | params):
            programs.append(Program(FAMILY, form, device.type, options, params))
    for program, binding in zip(programs, bind_all(programs, device), strict=True):
        for depth in (0, 1, 24, 431, 4096, 4104, 9000):
            tokens, features = generator.choice([(1, 300), (5, 1), (9, 37), (130, 12)])
            skip = generator.choice([0, 0, 8, 3])
            x, weight = (
                t.float() * generator.choice([1, 1e-20])
                for t in factors(device, tokens, features, skip + depth)
            )
            for value in SPECIALS if depth and tokens > 100 else ():
                x[generator.randrange(tokens), generator.randrange(depth)] = value
            x, weight = (
                t.to(DTYPES[program.options[n]])[:, skip:]
                for t, n in ((x, "dtype"), (weight, "weight_dtype"))
            )
            bias = generator.choice(
                [None, *(torch.randn(features).to(device, each) for each in DTYPES.values())]
            )
            expected = reference.reproducible_linear(x, weight, bias)
            buffers = Guarded([expected], generator.choice([256, 257]))
            binding(x, weight, bias, *buffers.out)
            assert_same_bits(*buffers.out, expected, (x.shape, features, program.constants))
            buffers.assert_nothing_else_written()


def check_batches_and_shards(x, weight):
    whole = reproducible_linear(x, weight)
    assert_same_bits(whole, reproducible_linear(x.cpu(), weight.cpu()))
    for count in (1, 2, 3, 7, 16, 30, 64, 100):
        assert_same_bits(reproducible_linear(x[-count:], weight), whole[-count:])
    assert_same_bits(
        torch.cat([reproducible_linear(x, shard) for shard in weight.tensor_split(5)], 1), whole
    )
    return whole


def test_any_batch_shard_device_and_number_of_threads(device):
    x, weight = factors(device, 1100, 150, 1544)
    whole, threads = check_batches_and_shards(x, weight), torch.get_num_threads()
    torch.set_flush_denormal(True)
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert_same_bits(reproducible_linear(x.cpu(), weight.cpu()), whole)
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(False)


def test_a_real_models_layers(device):
    needs(
        os.environ.get("TEST_LAYER_TENSORS") or importlib.util.find_spec("transformers"),
        "transformers",
    )
    try:
        layers = real_layers()
    except OSError:
        needs(False, "the model")
    assert len(layers) == 7
    for x, weight in layers:
        whole = check_batches_and_shards(x.to(device), weight.to(device))
        assert_same_bits(whole[:2], reference.reproducible_linear(x[:2], weight))
        assert relative_error(whole.cpu(), x.double() @ weight.double().t()) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 512])
@pytest.mark.parametrize("depth", [4096, 14336])
def test_the_error_is_within_twice_that_of_cublas(tokens, depth):
    x, weight = factors("cuda", tokens, 4096, depth)
    exact, baseline = x.double() @ weight.double().t(), x.float() @ weight.float().t()
    assert relative_error(reproducible_linear(x, weight), exact) <= 2 * relative_error(
        baseline, exact
    )


@pytest.mark.gpu
def test_only_the_result_is_allocated_and_a_graph_replays():
    x, weight = factors("cuda", 3, 512, 1024)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    reproducible_linear(x, weight)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = reproducible_linear(x, weight)
    x.normal_()
    graph.replay()
    assert_same_bits(out, reference.reproducible_linear(x, weight))


def test_leading_dimensions_views_and_one_compiled_graph(device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(reproducible_linear, fullgraph=True, backend=counter)
    for tokens in (6, 70):
        x, weight = factors(device, tokens, 9, 40)
        x, weight = x.view(2, -1, 40), weight.t().contiguous().t()
        torch._dynamo.mark_dynamic(x, 1)
        assert_same_bits(compiled(x, weight), reference.reproducible_linear(x, weight))
    assert counter.frame_count == 1
    assert reproducible_linear(x[0, 0], weight).shape == (9,)
    assert reproducible_linear(x[:0], weight).shape == (0, 35, 9)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"weight": torch.zeros(3, 8)}, TypeError, "weight must have dtype bfloat16 or float16"),
        ({"x": torch.zeros(2, 9)}, ValueError, r"weight must have shape \[N, 9\]"),
        ({"bias": torch.zeros(4)}, ValueError, r"bias must have shape \[3\]"),
        ({"x": torch.zeros(2, 8, requires_grad=True)}, ValueError, r"has no gradient.*no_grad\(\)"),
    ],
)
def test_bad_arguments(changes, error, words):
    with pytest.raises(error, match=words):
        reproducible_linear(
            **{"x": torch.zeros(2, 8), "weight": torch.zeros(3, 8).half()} | changes
        )


# With no suffix, these round to nearest and keep subnormals. The others compare, select or widen.
ALLOWED = re.compile(r"FFMA2?|FADD2?|FSETP\.\S+|FSEL|HADD2\.F32")
FLOATING = re.compile(r"U?[FHD](?!LO|EPBAR|ENCE)\w|I2F|MUFU|\w*MMA|ATOM|RED")
CONSTANT = re.compile(r"HFMA2\S* R\d+, -RZ, RZ, ")  # is how ptxas sometimes writes a move


@pytest.mark.compilers
@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90a", "sm_100a", "sm_103a", "sm_120a"])
def test_only_the_contracts_instructions_are_compiled(arch):
    nvdisasm = runpy.run_path(str(ROOT / "scripts/count_instructions.py"))["find_nvdisasm"]()
    needs(nvdisasm, "nvdisasm")
    options = {"dtype": "fp32", "weight_dtype": "fp16"} if arch in ("sm_89", "sm_120a") else {}
    for entry in cache.obtain(
        [r.program.units(arch)[1] for r in SHIPPED.spans(FORM, arch, options).routes]
    ):
        text = subprocess.check_output([nvdisasm, "-c", entry.binary], text=True)
        lines = re.findall(r"/\*\w{4,}\*/\s+(?:@\S+ )?([^;]+);", text)
        opcodes = {
            line.split()[0] for line in lines if FLOATING.match(line) and not CONSTANT.match(line)
        }
        assert {"FFMA", "FFMA2"} & opcodes
        assert not [each for each in opcodes if not ALLOWED.fullmatch(each)]

"""Any call of the `gated_act` family, made up from a seed and checked against the reference."""

import random
from dataclasses import dataclass, field

import torch
from support import SHIPPED, Guarded, as_bits, assert_same_values, bind_all
from torch.nn.functional import pad

import cake_jit
from cake_jit import Activation, reference
from cake_jit.families.gated_act.reference import live_rows
from cake_jit.families.gated_act.workloads import function_of, planned
from cake_jit.formats import FORMATS
from cake_jit.jit.program import Program
from cake_jit.ops.arguments import FLOATS
from cake_jit.ops.workload import Workload

FAMILY = SHIPPED.family_of("gated_act.fwd")
DTYPES = {name: dtype for dtype, name in FLOATS.items()}
GPT_OSS = Activation(alpha=1.702, limit=7, up_offset=1)
EXPERT_KEYWORDS = ("counts", "expert_ends", "expert_alignment")
SPECIALS = [0.0, -0.0, 1e-38, 6e-8, 6e4, -88.0, -100.0, 3e38, torch.inf, -torch.inf, torch.nan]


@dataclass
class Case:
    function: str
    x: torch.Tensor
    keywords: dict = field(default_factory=dict)

    def __str__(self):
        shown = {k: list(v.shape) if torch.is_tensor(v) else v for k, v in self.keywords.items()}
        return f"{self.function}({self.x.dtype} {list(self.x.shape)}, {shown})"

    def workload(self):
        """With exact-size buffers, and no reference."""
        return Workload.of(*planned(self.function, self.x, self.keywords), reference=list)

    def live(self):
        return live_rows(self.x, **{k: v for k, v in self.keywords.items() if k in EXPERT_KEYWORDS})

    def expected(self):
        """The binding's five outputs, with 0xFF where it must write nothing."""
        nothing, is_backward = self.x.new_empty(0), "grad_output" in self.keywords
        weights = self.keywords.get("row_weights") if is_backward else None
        summed = {} if weights is None else {"row_weights_grad": torch.empty_like(weights)}
        function = self.function.replace("recompute", "backward")
        result = getattr(reference, function)(self.x, **self.keywords, **summed)
        if "quantize" not in self.function:
            apart = is_backward and "up" in self.keywords
            parts = result.tensor_split(2, -1) if apart else [result, nothing]
            result = [*(part.contiguous() for part in parts), nothing, nothing]
        if "recompute" in self.function:
            gating = {k: v for k, v in self.keywords.items() if k != "grad_output"}
            result[2] = reference.gated_act(self.x, **gating)
        if not is_backward and result[0].numel():
            as_bits(result[0]).masked_fill_(~self.live(), -1)
        if not is_backward and result[1].numel():
            as_bits(result[1]).masked_fill_(~self._written_in_columns(result[1]), -1)
        return [*result, summed.get("row_weights_grad", nothing)]

    def _written_in_columns(self, codes):
        """Bytes with a live row, or one that `pad_to` adds."""
        live = self.live().reshape(*codes.shape[:-2], -1)
        written = pad(live, (0, -live.shape[-1] % self.keywords.get("pad_to", 1)), value=True)
        return written.unflatten(-1, (codes.shape[-2], -1)).any(-1, keepdim=True)

    def check(self, binding=None, guard=256, context=""):
        if binding is None:
            op, args = planned(self.function, self.x, self.keywords)
            launch = op.plan(args)
            binding = cake_jit.load(launch.form, self.x.device, launch.size, **launch.options)
        expected = self.expected()
        buffers = Guarded(expected, guard)
        binding(*self.workload().inputs, *buffers.out)
        for i, (actual, wanted) in enumerate(zip(buffers.out, expected, strict=True)):
            if "quantize" in self.function and i < 4:
                actual, wanted = as_bits(actual), as_bits(wanted)
            assert_same_values(actual, wanted, f"in output {i} of {self} {context}")
        buffers.assert_nothing_else_written(f"by {self} {context}")


def random_options(generator, form):
    choices = FAMILY.options_of(form).by_name
    return {name: generator.choice(choice.values) for name, choice in choices.items()}


def random_program(generator, form, options, device):
    choices = FAMILY.backends[device.type].params.by_name
    while True:
        params = {name: generator.choice(choice.values) for name, choice in choices.items()}
        if not FAMILY.broken_rule(form, device.type, params):
            return Program(FAMILY, form, device.type, options, params)


def random_case(generator, program, device, whole=False):
    """A call that `program` serves. If `whole`, no tile of it crosses an edge."""
    given, pick = program.constants, generator.choice
    stage, format, dtype = given["stage"], given["format"], DTYPES[given["dtype"]]
    has_up = given["gated"] and stage != "quantize"
    block = FORMATS[format].block if format != "none" else None
    rows = pick([1, 3, 16, 33, 128, 144, 259, 272])
    k = pick([1, 7, 8, 40, 128, 264, 431, 512, 1160])
    if whole:
        rows = max(128, given["tile_rows"] * given.get("band_tiles", 1))
        k = max(256, given["tile_cols"])
    elif "fp4" in format or (stage == "bwd" and block and has_up and not given["interleaved"]):
        k = block * pick([1, 2, 3, 5])
    leading, keywords = (rows,), {}
    if given["skip_padding"]:
        leading, keywords = _random_experts(generator, rows, device)
    elif rows % 4 == 0 and generator.random() < 0.3:
        leading = (2, 2, rows // 4)

    torch.manual_seed(generator.getrandbits(32))
    special = generator.random() < 0.3

    def values(width):
        before, after = (0, 0) if whole else pick([(0, 0), (0, 0), (8, 8), (1, 0), (3, 2)])
        wide = torch.randn(*leading, before + width + after, device=device) * pick([0.01, 1, 6])
        for value in SPECIALS if special else ():
            wide.view(-1)[generator.randrange(wide.numel())] = value
        return wide.to(dtype)[..., before : before + width]

    apart = has_up and not given["interleaved"] and pick([False, True])
    x = values(k if apart or not has_up else 2 * k)
    if stage != "quantize":
        keywords["match_eager"] = given["match_eager"]
        keywords["activation"] = _random_activation(generator, given)
    keywords |= {"interleaved": given["interleaved"]} if has_up else {}
    keywords |= {"up": values(k)} if apart else {}
    keywords |= {"grad_output": values(k)} if stage in ("bwd", "recompute") else {}
    if given["weighted"]:
        keywords["row_weights"] = torch.randn(leading + pick([(), (1,)]), device=device)
    if format != "none":
        keywords |= {name: given[name] for name in ("format", "rowwise", "colwise")}
        experts = leading[0] if "counts" in keywords else 1
        keywords |= _random_scaling(generator, format, experts, device, whole)
        if given["colwise"]:
            keywords["pad_to"] = pick([32, 64, 128] + ([] if "fp4" in format else [1, 1, 1, 16]))
    return Case(function_of(stage, format != "none", given["gated"]), x, keywords)


def _random_activation(generator, given):
    kind, pick = given["activation"], generator.choice
    if not given["adjusted"]:
        return Activation(kind)
    alpha = pick([1, 1.702]) if kind == "silu" else 1
    limit, offset = pick([(None, 1), (2, 0), (0.3, -0.7), (7, 1)])
    if not given["gated"]:
        return Activation(kind, gate_scale=pick([0.37, -2]), alpha=alpha)
    return Activation(
        kind, gate_scale=pick([1, 0.37, -2]), alpha=alpha, limit=limit, up_offset=offset
    )


def _random_experts(generator, rows, device):
    experts = generator.randint(1, 5)
    if generator.random() < 0.5:
        counts = [
            generator.choice([0, rows, rows + 5, -1, *[generator.randint(0, rows)] * 4])
            for _ in range(experts)
        ]
        return (experts, rows), {"counts": torch.tensor(counts, dtype=torch.int32, device=device)}
    alignment, ends = generator.choice([1, 3, 16, 128]), [0]
    for _ in range(experts):
        start = -(-ends[-1] // alignment) * alignment
        ends.append(start + generator.choice([0, generator.randint(0, rows // 2 + 1)]))
    ends = torch.tensor(ends[1:], dtype=torch.int32, device=device)
    return (rows,), {"expert_ends": ends, "expert_alignment": alignment}


def _random_scaling(generator, format, experts, device, default_layout):
    layout = None if default_layout else generator.choice(FORMATS[format].layouts)
    if format == "fp8_tensor":
        return {"scale": torch.rand(generator.choice([1, experts]), device=device) * 0.1 + 1e-3}
    if format == "nvfp4" and generator.random() < 0.8:
        scale = torch.rand(generator.choice([1, experts]), device=device) * 400 + 1e-3
        return {"scale_layout": layout, "scale": scale}
    if FORMATS[format].scales != torch.float32:
        return {"scale_layout": layout}
    pow2 = layout == "packed" or generator.random() < 0.3
    return {
        "scale_layout": layout,
        "pow2_scales": pow2,
        "amax_floor": generator.choice([1e-10, 1e-4]),
    }


def seeded_programs(form, device, count):
    """The routed programs with default options, then some with random options and params."""
    generator = random.Random(form)
    arch = "cpu" if device.type == "cpu" else "sm_90a"
    routed = SHIPPED.programs(form, arch, {})
    others = [
        random_program(generator, form, random_options(generator, form), device)
        for _ in range(count)
    ]
    programs = list({each.hash: each for each in routed + others}.values())
    return zip(programs, bind_all(programs, device), strict=True)

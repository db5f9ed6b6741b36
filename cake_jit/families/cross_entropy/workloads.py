"""Workloads and candidates of the `cross_entropy` family. A shape is rows x classes."""

import torch
from torch import Tensor

from cake_jit.families.cross_entropy import peers
from cake_jit.families.cross_entropy.op import cross_entropy, linear_cross_entropy
from cake_jit.jit.family import Value
from cake_jit.ops.arguments import dtype_named
from cake_jit.ops.benchmark import BOTH, FORWARD, Benchmark
from cake_jit.ops.shapes import VOCABULARIES, Draw
from cake_jit.ops.workload import Function, Shape, Workload, every_combination, expect_sizes

_SOFTCAP = 30.0
_REFERENCE_ROWS = 256  # at a time, since they are float64


def shapes(form: str, device: torch.device) -> list[Shape]:
    if device.type == "cpu" or form.endswith("finish"):
        return [(8192, 4096)]
    return [(8192, classes) for classes in (4096, 16384, 32768, 65536, 131072, 262144)]


def drawn_shapes(form: str, draw: Draw) -> list[Shape]:
    return [] if form.endswith("finish") else draw.by_width(VOCABULARIES)


def workload(form: str, shape: Shape, device: torch.device, **options: Value) -> Workload:
    """The gradient goes to a buffer of its own, so that every call has the same input."""
    (rows, classes), stage = expect_sizes(shape, "rows x classes"), form.partition(".")[2]
    dtype = dtype_named(options.get("dtype", "bf16"))
    softcap = _SOFTCAP if options.get("capped") else None
    generator = torch.Generator(device).manual_seed(0)
    logits = torch.randn(shape, dtype=dtype, device=device, generator=generator)
    target = torch.randint(classes, (rows,), device=device, generator=generator)
    first: tuple[object, ...] = (target, -100, 0, 1.0, softcap, 0.0, 0.0)
    weights = torch.ones(classes, device=device)
    if options.get("weighted"):
        first += (weights.uniform_(generator=generator), None)
    totals = torch.tensor([1.0, classes], device=device)
    pieces = list(zip(logits.split(_REFERENCE_ROWS), target.split(_REFERENCE_ROWS), strict=True))

    def stats() -> Tensor:
        return torch.cat([_stats(*piece, softcap) for piece in pieces])

    def gradient() -> Tensor:
        return torch.cat([_gradient(*piece, softcap, weights).to(dtype) for piece in pieces])

    def made(inputs: tuple[object, ...], outputs: list[Tensor], *expected: object) -> Workload:
        def reference() -> list[Tensor]:
            return [each() if callable(each) else each for each in expected]  # type: ignore[misc]

        tolerance = max(torch.finfo(dtype).eps, 1e-5) if stage not in ("stats", "finish") else 1e-5
        stated = None if stage == "finish" else rows
        return Workload(classes, (*first, *inputs), outputs, reference, tolerance, rows=stated)

    of_rows = torch.empty(rows, 4, device=device)
    if stage == "stats":
        return made((logits,), [of_rows], stats)
    if stage == "fused":
        return made((logits, None, None), [of_rows, torch.empty_like(logits)], stats, gradient)
    if stage == "rescale":
        return made(
            (logits, torch.tensor(0.5, device=device)),
            [torch.empty_like(logits)],
            lambda: logits / 2,
        )
    known = stats().float()
    softmax = known[:, :2].contiguous()
    if stage == "grad":
        return made((logits, softmax, totals, None), [torch.empty_like(logits)], gradient)
    loss = ((known[:, 0] + known[:, 1].log() - known[:, 2]).double() * weights[target]).sum()
    outputs = [torch.empty_like(softmax), torch.empty_like(totals), totals.new_empty(())]
    return made((known, classes, "sum"), outputs, softmax, totals, loss)


def _capped(logits: Tensor, softcap: float | None) -> Tensor:
    return logits.double() if softcap is None else softcap * (logits.double() / softcap).tanh()


def _stats(logits: Tensor, target: Tensor, softcap: float | None) -> Tensor:
    z = _capped(logits, softcap)
    largest = z.amax(1, keepdim=True)
    exp_sum = (z - largest).exp().sum(1, keepdim=True)
    return torch.cat([largest, exp_sum, z.gather(1, target[:, None]), z.sum(1, keepdim=True)], 1)


def _gradient(logits: Tensor, target: Tensor, softcap: float | None, weights: Tensor) -> Tensor:
    z = _capped(logits, softcap)
    gradient = z.softmax(1).scatter_add_(1, target[:, None], -torch.ones_like(z[:, :1]))
    gradient *= weights[target, None]
    return gradient if softcap is None else gradient * (1 - (z / softcap).square())


def hard_cases(form: str, device: torch.device, **options: Value) -> list[Workload]:
    return [
        workload(form, shape, device, **options) for shape in [(37, 5), (19, 50257), (3, 150001)]
    ]


def candidates(form: str, device: torch.device, size: int) -> list[dict[str, Value]]:
    if device.type == "cpu":
        return [{}]
    has_clusters = torch.cuda.get_device_capability(device) >= (9, 0)
    if form.endswith("finish"):
        return every_combination(cluster=[1, 8] if has_clusters else [1])
    found = every_combination(
        threads=[128, 256, 512, 1024], loads=[2, 4], resident_threads=[1024, 2048]
    )
    kept = [72, 110, 224] if form.endswith("fused") and size > 32768 else [224]
    found = [each | {"kept_kib": kib} for each in found for kib in kept]
    if form.endswith("fused") and has_clusters and size > 16384:
        found += every_combination(
            wide=[True], cluster=[1, 2, 4, 8], threads=[256, 512], loads=[2, 4]
        )
    return found


def _logits(normal: Function, rows: int, classes: int) -> dict[str, Tensor]:
    logits = normal(rows, classes)
    return {"logits": logits, "target": torch.randint(classes, (rows,), device=logits.device)}


def _projection(normal: Function, rows: int, width: int, classes: int) -> dict[str, Tensor]:
    hidden, weight = normal(rows, width), normal(classes, width) * width**-0.5
    target = torch.randint(classes, (rows,), device=hidden.device)
    return {"hidden": hidden, "weight": weight, "target": target}


_SHAPES = [(8192, 2**power) for power in range(12, 19)]
BENCHMARKS = [
    Benchmark(cross_entropy, _logits, _SHAPES, [BOTH]),
    Benchmark(cross_entropy, _logits, _SHAPES, [BOTH], {"inplace": True}, peers.IN_PLACE),
    Benchmark(cross_entropy, _logits, _SHAPES, [BOTH], {"softcap": _SOFTCAP}),
    Benchmark(
        linear_cross_entropy,
        _projection,
        [(8192, 896, 32000), (8192, 4096, 128256)],
        [FORWARD, BOTH],
        peers=peers.LINEAR,
        flops=lambda rows, width, classes: 2 * rows * width * classes,
    ),
]

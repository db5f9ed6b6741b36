"""Workloads and candidates of the `divergence` family. A shape is rows x classes."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from cake_jit.families.divergence import from_logits, peers, reference
from cake_jit.families.divergence.call import Settings
from cake_jit.families.divergence.op import divergence, linear_divergence
from cake_jit.jit.family import Value
from cake_jit.ops.arguments import dtype_named
from cake_jit.ops.benchmark import BOTH, Benchmark
from cake_jit.ops.shapes import VOCABULARIES, Draw
from cake_jit.ops.workload import (
    Function,
    Shape,
    Workload,
    every_combination,
    expect_sizes,
    gradients_in_float64,
    normals,
)

_REFERENCE_ROWS = 128  # at a time, since they are float64


def shapes(form: str, device: torch.device) -> list[Shape]:
    if device.type == "cpu":
        return [(1024, 4096)]
    return [(8192, classes) for classes in (4096, 32768, 128256)]


def drawn_shapes(form: str, draw: Draw) -> list[Shape]:
    return draw.by_width(VOCABULARIES)


def workload(form: str, shape: Shape, device: torch.device, **options: Value) -> Workload:
    rows, classes = expect_sizes(shape, "rows x classes")
    dtype, named = dtype_named(options.get("dtype", "bf16")), options.get("teacher_dtype", "same")
    normal, softcap = normals(device, dtype), 30.0 if options.get("capped") else None
    student = normal(rows, classes)
    teacher = normal(rows, classes, dtype=dtype if named == "same" else dtype_named(named))
    kind, entropy = str(options.get("kind", "kl")), bool(options.get("entropy"))
    settings = Settings(kind, 0.5, 1.0, 1.0, softcap, 1.0, softcap, entropy)

    def pieces() -> Iterator[tuple[Tensor, Tensor]]:
        return zip(student.split(_REFERENCE_ROWS), teacher.split(_REFERENCE_ROWS), strict=True)

    def results() -> list[Tensor]:
        found = [_results(*piece, settings) for piece in pieces()]
        return [torch.cat(each) for each in zip(*found, strict=True)]

    def gradient() -> list[Tensor]:
        return [torch.cat([_gradient(*piece, settings).to(dtype) for piece in pieces()])]

    inputs, upstream = (student, teacher, None), torch.ones(rows, device=device)
    if form.endswith("fwd"):
        return Workload.of(from_logits.FORWARD, (*inputs, settings), results, tolerance=1e-5)
    tolerance = max(torch.finfo(dtype).eps, 1e-5)
    if form.endswith("bwd"):
        args = (*inputs, results()[-1].float(), upstream, settings)
        return Workload.of(from_logits.BACKWARD, args, gradient, tolerance=tolerance)
    return Workload.of(
        from_logits.FUSED,
        (*inputs, upstream, settings),
        lambda: results() + gradient(),
        tolerance=tolerance,
    )


def _results(student: Tensor, teacher: Tensor, settings: Settings) -> list[Tensor]:
    """The divergence, the entropy, and the summary that problem.h and formulas.h describe."""
    keywords = settings._replace(return_entropy=True)._asdict()
    value, entropy = reference.divergence(student, teacher, **keywords)
    if settings.kind == "cosine" or not settings.return_entropy:
        entropy = torch.zeros_like(entropy)
    cap = settings.student_softcap
    scores = torch.stack([student.double(), teacher.double()], 1)
    scores = scores if cap is None else (scores / cap).tanh()
    if settings.kind == "cosine":
        top = torch.zeros_like(scores[..., 0])
        norm, mean = 1 / scores.norm(dim=-1), 1 - value
    else:
        top = scores.amax(-1)
        exps = ((scores - top[..., None]) * (cap or 1)).exp()
        norm, (q, p) = exps.sum(-1).log2(), (exps / exps.sum(-1, keepdim=True)).unbind(1)
        mean = (q * _centred_term(settings.kind, q, p)).sum(-1)
    return [value, entropy, torch.cat([top, norm, mean[:, None]], 1)]


def _centred_term(kind: str, q: Tensor, p: Tensor) -> Tensor:
    if kind == "kl":
        return torch.zeros_like(q)
    if kind == "tvd":
        return (q - p).sign()
    return (q / (p if kind == "reverse_kl" else (p + q) / 2)).log2()


def _gradient(student: Tensor, teacher: Tensor, settings: Settings) -> Tensor:
    keywords = settings._replace(return_entropy=False)._asdict()
    function = functools.partial(reference.divergence, teacher=teacher, **keywords)
    return gradients_in_float64(function, [student], [student.new_ones(len(student))])[0]


def hard_cases(form: str, device: torch.device, **options: Value) -> list[Workload]:
    return [
        workload(form, shape, device, **options) for shape in [(37, 5), (9, 50257), (3, 150001)]
    ]


def candidates(form: str, device: torch.device, size: int) -> list[dict[str, Value]]:
    if device.type == "cpu":
        return [{}]
    has_clusters = torch.cuda.get_device_capability(device) >= (9, 0)
    common = {"max_cluster": [16 if has_clusters else 1], "prefetch_mib": [0, 4]}
    return [
        *every_combination(**common, shared_threads=[128], kept_kib=[24]),
        *every_combination(**common, kept_kib=[48, 72], in_registers=[False, True]),
    ]


def _logits(normal: Function, rows: int, classes: int) -> dict[str, Tensor]:
    """Log-probabilities, since the peers take no others."""
    return {name: normal(rows, classes).log_softmax(-1) for name in ("student", "teacher")}


def _heads(normal: Function, rows: int, width: int, classes: int) -> dict[str, Tensor]:
    inputs = {}
    for model in ("student", "teacher"):
        inputs[f"{model}_hidden"] = normal(rows, width)
        inputs[f"{model}_weight"] = normal(classes, width) * width**-0.5
    return inputs


BENCHMARKS = [
    Benchmark(
        divergence,
        _logits,
        [(8192, 32000), (8192, 128256)],
        [BOTH],
        {"kind": kind, "reduction": reduction},
        peers.OF_LOGITS.get(kind, {}) if reduction == "mean" else {},
        constants=["teacher"],
    )
    for kind in ("kl", "jsd", "tvd", "cosine")
    for reduction in ("mean", "none")
] + [
    Benchmark(
        linear_divergence,
        _heads,
        [(8192, 896, 32000), (8192, 4096, 128256)],
        [BOTH],
        {"kind": kind, "reduction": reduction},
        peers.OF_HEADS[kind] if reduction == "mean" else {},
        constants=["teacher_hidden", "teacher_weight"],
    )
    for kind, reduction in [("kl", "mean"), ("jsd", "mean"), ("cosine", "mean"), ("jsd", "none")]
]

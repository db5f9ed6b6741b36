"""Finds the `Gating` that some code computes: its trace suggests, and its values decide."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, fx

from cake_jit.activation import Activation
from cake_jit.errors import Refusal
from cake_jit.nn.gating import Gating
from cake_jit.nn.probe import step_name

# Steps that mix no tokens and have ordinary gradients, so that equal values prove equal training.
_PRODUCTS = {"mul", "imul"}
SUMS = {"add", "iadd"}
_CLAMPS = {"clamp", "clip", "clamp_max", "clamp_min"}
_CURVES = {"silu", "gelu", "sigmoid", "tanh", "erf", "exp", "pow", "neg", "sub", "truediv"}
_CURVES |= {"relu", "square"}
_KINDS = ("silu", "gelu_tanh", "gelu", "relu", "relu2")
_STEPS = _PRODUCTS | SUMS | _CLAMPS | _CURVES | {"chunk", "split", "getitem", "contiguous"}

# Dense where the curves bend, and out to the end of FP32, where any clamp has shown.
_MAGNITUDES = (1e-4, 0.03, 0.3, 0.7, 1.1, 1.9, 2.7, 4.3, 6.1, 9.7, 17.0, 130.0, 1e5, 3.4e38)
_VALUES = (0.0, *_MAGNITUDES, *(-each for each in _MAGNITUDES))
_POINTS = len(_VALUES) ** 2
_TOLERANCE = 1e-9  # in float64. The two GELUs differ by 5e-4.


def fit_merged(graph: fx.Graph, width: int, run: Callable[[Tensor], Tensor]) -> Gating:
    """`run` takes `[..., 2 * width]`."""
    for interleaved in (False, True):

        def merged(gate: Tensor, up: Tensor, side: int = -1 if interleaved else -2) -> Tensor:
            return run(torch.stack([gate, up], side).flatten(-2))

        if found := _fit(graph, width, merged):
            activation, swapped = found
            if swapped:
                raise Refusal("its up half comes before its gate")
            return Gating(activation, interleaved)
    raise Refusal("its activation is none that Activation describes")


def fit_pair(
    graph: fx.Graph, width: int, run: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Gating, bool]:
    """`run` takes two of `[..., width]`. Also returns whether the gate is the second."""
    if found := _fit(graph, width, run):
        return Gating(found[0]), found[1]
    raise Refusal("its activation is none that Activation describes")


def scalar_factor(node: fx.Node) -> float | None:
    """The number by which a step multiplies, if that is what it does."""
    return next(iter(constants([node], _PRODUCTS)), None)


def expect_steps(graph: fx.Graph, known: set[str]) -> None:
    for node in graph.nodes:
        name = node.args[1] if node.target is getattr else step_name(node)
        if node.op in ("call_function", "call_method") and name not in known:
            raise Refusal(f"it uses {name}, which the kernels do not")


def _fit(
    graph: fx.Graph, width: int, run: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Activation, bool] | None:
    expect_steps(graph, _STEPS)
    first, second = _grid(width)
    # With two ranks, since `chunk(2, dim=1)` splits the last dimension of only one.
    flat, batched = (
        run(first.clone(), second.clone()),
        run(first[None].clone(), second[None].clone()),
    )
    if flat.shape != first.shape or not flat[None].equal(batched):
        return None
    for activation in _candidates(graph):
        for swapped in (False, True):
            gate, up = (second, first) if swapped else (first, second)
            few = (each.flatten()[:_POINTS] for each in (gate, up, flat))
            if _agrees(activation, *few) and _agrees(activation, gate, up, flat):
                return activation, swapped
    return None


def _grid(width: int) -> tuple[Tensor, Tensor]:
    """Every pair of values, repeated to fill whole rows."""
    values = torch.tensor(_VALUES, dtype=torch.float64)
    rows = -(-_POINTS // width)
    pairs = torch.cartesian_prod(values, values).repeat(-(-rows * width // _POINTS), 1)
    first, second = pairs[: rows * width].T.reshape(2, rows, width)
    return first, second


def _agrees(activation: Activation, gate: Tensor, up: Tensor, found: Tensor) -> bool:
    expected = Gating(activation).in_pytorch(gate, up)
    # 1 + tanh(g) cancels in the tail, so the error there is relative to up and not to the result.
    allowed = _TOLERANCE * (expected.abs() + up.abs().clamp(min=1))
    return bool(((found - expected).abs() <= allowed).all())


def _candidates(graph: fx.Graph) -> Iterator[Activation]:
    """Every activation that the graph's own numbers make, the plainest first."""
    factors = [1.0, *constants(graph.nodes, _PRODUCTS)]
    limits = [None, *(each for each in constants(graph.nodes, _CLAMPS) if each > 0)]
    offsets = [0.0, *constants(graph.nodes, SUMS)]
    for scale, alpha, limit, offset in itertools.product(factors, factors, limits, offsets):
        for kind in _KINDS if alpha == 1 else ("silu",):
            yield Activation(kind, gate_scale=scale, alpha=alpha, limit=limit, up_offset=offset)


def constants(nodes: Iterable[fx.Node], steps: set[str]) -> list[float]:
    arguments = (
        argument
        for node in nodes
        if node.op != "call_module" and step_name(node) in steps
        for argument in (*node.args, *node.kwargs.values())
    )
    numbers = (float(each) for each in arguments if isinstance(each, int | float))
    return sorted({each for each in numbers if abs(each) <= _MAGNITUDES[-1]})

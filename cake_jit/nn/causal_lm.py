"""Recognizes a causal language model, and learns what happens between its head and its loss."""

import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cake_jit.errors import Refusal
from cake_jit.nn.base import Dropped, Patch, Plan
from cake_jit.nn.context import Context
from cake_jit.nn.install import is_replaced
from cake_jit.nn.isolation import isolated
from cake_jit.nn.loss import WITH_LOGITS, Anatomy, BodyPatch, LossPatch, causal_loss
from cake_jit.nn.plain import why_called
from cake_jit.nn.probe import expect_own, parameters

# Powers of two, from where a soft cap is still linear to where any cap or clamp has shown.
_MAGNITUDES = tuple(2.0**each for each in (-40, -6, -2, 0, 1, 2, 3, 4, 5, 6, 8, 12, 20, 100))
_TOLERANCE = 1e-6  # some models cast their logits to FP32


def is_candidate(module: nn.Module) -> bool:
    """Whether it takes labels, and has a `loss_function` to give them to."""
    return hasattr(type(module), "loss_function") and "labels" in parameters(module)


def recognize(model: Any, context: Context) -> Plan | None:
    if not is_candidate(model):
        return None
    expect_own(model, "forward")
    head = _name_of(getattr(model, "get_output_embeddings", lambda: None)(), model)
    if head is None:
        raise Refusal("none of its children is a head that get_output_embeddings returns")
    if any(_takes_the_logits(each, model) for each in context.model.modules()):
        raise Refusal("the model around it keeps the labels, and computes the loss from its logits")
    generator = torch.Generator().manual_seed(0)
    logits = 4 * torch.randn(2, 6, 5, generator=generator, dtype=torch.float32)
    labels = torch.randint(5, (2, 6), generator=generator)
    with isolated(nn.Module()):
        scale, softcap = _fit(*_follow_logits(model, head))
        _confirm_loss_function(model.loss_function, logits.requires_grad_(), labels)

    body = _name_of(getattr(model, "base_model", None), model)
    if body is not None and is_replaced(getattr(model, body), "forward"):
        body = None
    patch = LossPatch(model, Anatomy(head, scale, softcap, model.loss_function, body))
    patches: tuple[tuple[nn.Module, Patch], ...] = ((model, patch),)
    if body is not None:
        patches += ((getattr(model, body), BodyPatch()),)
    if cause := why_called(getattr(model, head), head, ahead=True):
        how = f"cross_entropy; its {head} is still called"
        return Plan(how, patches, Dropped(cause, WITH_LOGITS))
    how = "linear_cross_entropy" if scale == 1 else f"linear_cross_entropy, logit_scale={scale:g}"
    return Plan(how if softcap is None else f"{how}, softcap={softcap:g}", patches)


def _name_of(child: object, model: nn.Module) -> str | None:
    return next((name for name, each in model.named_children() if each is child), None)


def _takes_the_logits(outer: nn.Module, model: nn.Module) -> bool:
    """As a multimodal model may, which gives its language model no labels."""
    if outer is model or not is_candidate(outer) or model not in outer.modules():
        return False
    return "loss_function" in inspect.unwrap(type(outer).forward).__code__.co_names


class _Outputs:
    """What a model's body returns: hidden states, and None for all that is optional."""

    def __init__(self) -> None:
        self.last_hidden_state = torch.zeros(2, len(_MAGNITUDES), 1)

    def __getitem__(self, index: object) -> Any:
        return self.last_hidden_state if index == 0 else ()

    def __getattr__(self, name: str) -> None:
        return None


class _Hollow:
    """Has a module's settings. Its tensors have no values, and its children compute nothing."""

    def __init__(self, module: nn.Module, run: Callable[..., Any] | None = None) -> None:
        self._module, self._run, self.training = module, run, True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _Outputs() if self._run is None else self._run(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        if isinstance(value, nn.Module):
            return _Hollow(value)
        if isinstance(value, Tensor):
            return torch.empty(value.shape, dtype=value.dtype, device="meta")
        if isinstance(value, MethodType) and value.__self__ is self._module:
            raise Refusal(f"its forward calls its method {name}, which cannot be followed")
        return value


def _follow_logits(model: nn.Module, head: str) -> tuple[Tensor, Tensor]:
    """What the head returns, and what then reaches the loss function."""
    sizes = torch.tensor(_MAGNITUDES, dtype=torch.float64)
    grid = torch.stack([sizes, -sizes])
    given = torch.stack([grid, grid.flip(0, 1), grid.roll(3, 1)], -1).requires_grad_()
    projected: list[object] = []
    received: list[Tensor] = []

    def project(hidden: object) -> Tensor:
        projected.append(hidden)
        return given.clone()

    def loss_function(logits: Tensor, *_: object, **__: object) -> Tensor:
        received.append(logits)
        return torch.ones(())

    double: Any = _Hollow(model)
    vars(double).update({head: _Hollow(getattr(model, head), project)}, loss_function=loss_function)
    attributes = dict(vars(double))
    tokens = torch.zeros(grid.shape, dtype=torch.int64)
    # The hollow body has no routers, and their loss does not depend on the logits.
    unasked = dict.fromkeys({"output_router_logits"} & set(parameters(model)), False)
    output = type(model).forward(double, input_ids=tokens, labels=tokens, **unasked)
    if vars(double) != attributes:
        raise Refusal("it keeps state between calls")
    if len(projected) != 1 or len(received) != 1:
        raise Refusal("it does not call its head and its loss_function once each")
    for name, value in enumerate(output) if isinstance(output, tuple) else output.items():
        is_logits = name in ("logits", 1) and getattr(value, "shape", None) == given.shape
        if getattr(value, "requires_grad", False) and not is_logits:
            raise Refusal("it uses its logits outside of its loss_function")
    return given, received[0]


def _fit(given: Tensor, found: Tensor) -> tuple[float, float | None]:
    """The scale is the slope at zero, and the cap is where the values end."""
    if isinstance(found, Tensor) and found.shape == given.shape and found.requires_grad:
        least, *_, most = found[0, :, 0].tolist()
        scale = float(f"{least / _MAGNITUDES[0]:.12g}")
        scaled, is_increasing = given * scale, scale > 0 and most > 0
        for softcap in (None, most):
            expected = scaled if softcap is None else softcap * (scaled / softcap).tanh()
            if is_increasing and _agrees(found, expected, given, scale):
                return scale, softcap
    raise Refusal("it does more than scale and cap its logits")


def _confirm_loss_function(theirs: Callable[..., Tensor], logits: Tensor, labels: Tensor) -> None:
    known = inspect.signature(causal_loss).parameters
    for name, each in inspect.signature(theirs).parameters.items():
        if name not in known and each.kind is not each.VAR_KEYWORD:
            raise Refusal(f"its loss_function takes {name}")
    padded = labels.index_fill(1, torch.tensor(2), -100)
    cases: list[dict[str, Any]] = [
        {"labels": padded},
        {"labels": padded, "num_items_in_batch": torch.tensor(17)},
        {"labels": labels, "shift_labels": padded},
        {"labels": labels, "ignore_index": 3},
    ]
    for case in cases:
        expected = causal_loss(F.cross_entropy, logits, **case)
        if not _agrees(theirs(logits, vocab_size=5, **case), expected, logits):
            raise Refusal("its loss_function is not the cross-entropy of the next token")


def _agrees(found: Tensor, expected: Tensor, x: Tensor, steepest: float = 1.0) -> bool:
    """In their values, and in their gradients for `x`."""
    if not torch.allclose(found.to(x.dtype), expected, rtol=_TOLERANCE, atol=0):
        return False
    theirs, ours = (
        torch.autograd.grad(y.sum(), x, retain_graph=True)[0] for y in (found, expected)
    )
    return torch.allclose(theirs, ours, rtol=0, atol=_TOLERANCE * steepest)

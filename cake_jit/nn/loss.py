"""Runs a causal language model's own forward, with another head and another loss function.

The head only notes its input and returns logits of no classes, on which the model's scale or cap
costs nothing. The loss function then does the work of both. All else, such as an auxiliary loss,
stays the model's code.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cake_jit.families.cross_entropy.op import cross_entropy, linear_cross_entropy
from cake_jit.nn import sharding
from cake_jit.nn.base import Expected, Patch
from cake_jit.nn.install import patches_through_wrappers
from cake_jit.nn.plain import why_called, why_not_plain, why_watched
from cake_jit.nn.recomputation import as_in_forward
from cake_jit.nn.released import released
from cake_jit.ops.arguments import FLOATS
from cake_jit.routing.usage import Use

WITH_LOGITS = "it makes all its logits"
_BY_THE_MODEL = "_cake_jit_by_the_model"  # a keyword that the body's patch takes off again


@dataclass(frozen=True)
class Anatomy:
    head: str
    logit_scale: float
    softcap: float | None
    loss_function: Callable[..., Tensor]  # the one that was confirmed
    body: str | None = None


def causal_loss(
    criterion: Callable[..., Tensor],
    /,
    logits: Tensor,
    labels: Tensor,
    vocab_size: int | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: object,
) -> Tensor:
    """transformers' convention for a `loss_function`, around any cross-entropy."""
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    rows, target = logits.flatten(0, -2), shift_labels.flatten().to(logits.device)
    if num_items_in_batch is None:
        return criterion(rows, target, ignore_index=ignore_index, reduction="mean")
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(logits.device)
    return criterion(rows, target, ignore_index=ignore_index, reduction="sum") / num_items_in_batch


class Overlay:
    """`module` with some attributes exchanged, for one call. No other thread sees them."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class DeferredHead(Overlay):
    def __init__(self, head: nn.Module, patch: "LossPatch") -> None:
        super().__init__(head)
        self.patch = patch
        self.hidden: Tensor | None = None

    def __call__(self, hidden: Tensor) -> Any:
        head: Any = self._module
        cause = why_not_plain(hidden) or why_called(head, self.patch.anatomy.head) or why_watched()
        cause = as_in_forward(head, cause)
        if cause is None:
            self.hidden = hidden
            return hidden.new_empty((*hidden.shape[:-1], 0))
        if not hidden.is_meta:
            self.patch.fall_back(cause, WITH_LOGITS)
        return head(hidden)

    def loss_function(self, logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        def fused(hidden: Tensor) -> Tensor:
            return causal_loss(self._from_hidden, hidden, *args, **kwargs)

        if self.hidden is not None:
            return sharding.call_gathered(self._module, fused, self.hidden)
        if why_not_plain(logits) is None:  # the model has scaled and capped them
            return causal_loss(cross_entropy, logits, *args, **kwargs)
        return self.patch.anatomy.loss_function(logits, *args, **kwargs)

    def _from_hidden(self, hidden: Tensor, target: Tensor, **settings: Any) -> Tensor:
        return linear_cross_entropy(
            hidden,
            self.weight,
            target,
            bias=self.bias,
            logit_scale=self.patch.anatomy.logit_scale,
            softcap=self.patch.anatomy.softcap,
            **settings,
        )


class LossPatch(Patch):
    is_transient = True

    def __init__(self, model: nn.Module, anatomy: Anatomy) -> None:
        super().__init__()
        self.anatomy = anatomy
        self.labels_at = list(inspect.signature(type(model).forward).parameters).index("labels") - 1

    def uses(self, model: nn.Module, plan: Expected) -> list[Use]:
        dtype = {"dtype": FLOATS[plan.dtypes[-1]]}
        reading: dict[str, str | bool] = {**dtype, "capped": self.anatomy.softcap is not None}
        found = [Use("cross_entropy.stats", reading), Use("cross_entropy.finish", {})]
        training = [Use("cross_entropy.fused", reading), Use("cross_entropy.rescale", dtype)]
        return found + training if plan.backward else found

    def call(
        self, model: Any, /, *args: Any, skip_logits: bool | None = None, **kwargs: Any
    ) -> Any:
        anatomy = self.anatomy
        labels = args[self.labels_at] if len(args) > self.labels_at else kwargs.get("labels")
        is_wanted = model.training if skip_logits is None else skip_logits
        if not (is_wanted or model.training):
            return self.original(model, *args, **kwargs)

        overlay: Any = Overlay(model)
        if anatomy.body is not None:
            setattr(overlay, anatomy.body, _as_by_the_model(getattr(model, anatomy.body)))
        head = DeferredHead(getattr(model, anatomy.head), self)
        if is_wanted and labels is None:
            if model.training and torch.is_grad_enabled():
                self.fall_back("it is trained without being given labels", WITH_LOGITS)
        elif is_wanted and model.loss_function is not anatomy.loss_function:
            self.fall_back("its loss_function was exchanged", WITH_LOGITS)
        elif is_wanted:
            setattr(overlay, anatomy.head, head)
            overlay.loss_function = head.loss_function
        output = type(model).forward(overlay, *args, **kwargs)
        return output if head.hidden is None else _without_logits(output)


FusedLoss = released(LossPatch)


class BodyPatch(Patch):
    """Notices a trainer that runs the body itself, and then its own head and loss."""

    is_transient = True

    def call(self, body: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.pop(_BY_THE_MODEL, False) and body.training and torch.is_grad_enabled():
            cause = "its body is trained without its forward (with TRL, patch the trainer)"
            self.fall_back(cause, "the loss is not cake_jit's")
        return self.original(body, *args, **kwargs)


class _ByTheModel(Overlay):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        body: Any = self._module
        return body(*args, **kwargs, **{_BY_THE_MODEL: True})


def _as_by_the_model(body: nn.Module) -> object:
    is_watched = isinstance(patches_through_wrappers(body).get("forward"), BodyPatch)
    return _ByTheModel(body) if is_watched else body


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(None if _is_placeholder(each) else each for each in output)
    return type(output)(**{name: each for name, each in output.items() if name != "logits"})


def _is_placeholder(value: object) -> bool:
    return isinstance(value, Tensor) and value.shape[-1:] == (0,)

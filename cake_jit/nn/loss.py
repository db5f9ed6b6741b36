"""Runs a causal language model's own forward, with another head and another loss function.

The head only notes its input and returns logits of no classes, on which the model's scale or cap
costs nothing. The loss function then does the work of both. All else, such as an auxiliary loss,
stays the model's code.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from cake_jit.nn.install import Replacement, installed
from cake_jit.nn.plain import has_global_hooks, is_plain_linear, is_plain_tensor
from cake_jit.ops.cross_entropy import cross_entropy, linear_cross_entropy


@dataclass(frozen=True)
class Anatomy:
    head: str
    logit_scale: float
    softcap: float | None
    loss_function: Callable[..., Tensor]  # the one that was confirmed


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

    def __init__(self, module: object) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class DeferredHead(Overlay):
    def __init__(self, head: nn.Module, anatomy: Anatomy) -> None:
        super().__init__(head)
        self.anatomy = anatomy
        self.hidden: Tensor | None = None

    def __call__(self, hidden: Tensor) -> Any:
        head: Any = self._module
        if not (is_plain_tensor(hidden) and is_plain_linear(head)) or has_global_hooks():
            return head(hidden)
        self.hidden = hidden
        return hidden.new_empty((*hidden.shape[:-1], 0))

    def loss_function(self, logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.hidden is not None:
            return causal_loss(self._of_hidden, self.hidden, *args, **kwargs)
        if is_plain_tensor(logits):  # which the model has scaled and capped
            return causal_loss(cross_entropy, logits, *args, **kwargs)
        return self.anatomy.loss_function(logits, *args, **kwargs)

    def _of_hidden(self, hidden: Tensor, target: Tensor, **settings: Any) -> Tensor:
        return linear_cross_entropy(
            hidden,
            self.weight,
            target,
            bias=self.bias,
            logit_scale=self.anatomy.logit_scale,
            softcap=self.anatomy.softcap,
            **settings,
        )


class FusedLoss(Replacement):
    def __init__(self, module: nn.Module, anatomy: Anatomy) -> None:
        super().__init__(module)
        self.anatomy = anatomy
        self.labels_at = list(self.__signature__.parameters).index("labels")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, anatomy = self.module, self.anatomy
        labels = args[self.labels_at] if len(args) > self.labels_at else kwargs.get("labels")
        if not (
            self.active
            and model.training
            and labels is not None
            and model.loss_function is anatomy.loss_function
        ):
            return self.original(*args, **kwargs)
        head = DeferredHead(getattr(model, anatomy.head), anatomy)
        overlay: Any = Overlay(model)
        setattr(overlay, anatomy.head, head)
        overlay.loss_function = head.loss_function
        output = type(model).forward(overlay, *args, **kwargs)
        return output if head.hidden is None else _without_logits(output)

    @property
    def __func__(self) -> Callable[..., Any]:
        """As of a bound method. accelerate wraps this for mixed precision, and binds it again."""

        def forward(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            (method,) = installed(model) or (partial(type(model).forward, model),)
            return method(*args, **kwargs)

        vars(forward)["__signature__"] = inspect.signature(type(self.module).forward)
        return forward


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(None if _is_placeholder(each) else each for each in output)
    return type(output)(**{name: each for name, each in output.items() if name != "logits"})


def _is_placeholder(value: object) -> bool:
    return isinstance(value, Tensor) and value.shape[-1:] == (0,)

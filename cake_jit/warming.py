"""`warmup`, of some forms on a device, or of all that a patched model will run."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cake_jit.routing import usage
from cake_jit.routing.devices import Device
from cake_jit.routing.prewarm import load_all
from cake_jit.routing.selection import File, Forms, Records, select, with_needs
from cake_jit.routing.table import current_table

if TYPE_CHECKING:
    import torch


def warmup(
    device: "Device | torch.nn.Module", forms: Forms = "*", record: Records = None, **options: Any
) -> None:
    """Registers the ops, and builds and loads every route of the chosen forms for a device.

    After it, no call of those forms on `device` compiles or loads anything. The other arguments are
    those of `prewarm`.

    Given a patched model, it takes the forms that the model will run on its own devices and in its
    own dtypes, of any size. The model is not called. The keywords are then these:

        save_record: A file to add them to, as a usage record for `prewarm`. For a model on the
            `meta` device, that is all that is done.
        autocast: The dtype of the autocast that it will run under, if any.
        backward: Whether it will be trained. By default, whether a weight requires grad.
    """
    torch = sys.modules.get("torch")  # which is imported if this is a model
    if torch is None or not isinstance(device, torch.nn.Module):
        load_all(device, select(forms, record, options))  # type: ignore[arg-type]
    elif record is not None:
        raise ValueError("record must be None for a model; save_record= writes one")
    else:
        _warm_model(device, forms, **options)


def _warm_model(
    model: "torch.nn.Module",
    forms: Forms,
    save_record: File | None = None,
    autocast: "torch.dtype | str | None" = None,
    backward: bool | None = None,
    **others: object,
) -> None:
    from cake_jit.nn.needs import uses_by_device

    if others:
        known = "save_record, autocast and backward"
        raise TypeError(f"warmup of a model takes {known}, got {', '.join(others)}")
    chosen = current_table().matching(forms)
    for device, uses in uses_by_device(model, autocast, backward).items():
        uses = [use for use in uses if use.form in chosen]
        if save_record is not None:
            usage.save(Path(save_record), uses, current_table())
        elif device.type == "meta":
            raise ValueError("model must be on the device that it will run on, or give save_record")
        if uses and device.type != "meta":
            load_all(device, with_needs(uses))

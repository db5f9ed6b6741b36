"""Keeps a deployment running whose cache was built before `patch` fused as much as it does now.

Its usage record names none of the new forms, and `CAKE_JIT_NO_COMPILE` forbids building them.
"""

import functools
from collections.abc import Sequence

import torch

from cake_jit import settings
from cake_jit.jit import cache
from cake_jit.jit.family import Value
from cake_jit.routing.devices import gpu_name, target_of
from cake_jit.routing.selection import units_of, with_needs
from cake_jit.routing.usage import Use

_Frozen = tuple[str, tuple[tuple[str, Value], ...]]


def forbids_compiling() -> bool:
    return settings.flag("CAKE_JIT_NO_COMPILE")


def why_not_prebuilt(device: torch.device, uses: Sequence[Use]) -> str | None:
    """Ask only if `forbids_compiling()`, so that other calls need not work out their uses."""
    return _why_missing(device, tuple([(form, tuple(options.items())) for form, options in uses]))


def _why_missing(device: torch.device, uses: tuple[_Frozen, ...]) -> str | None:
    caches = settings.variable("CAKE_JIT_PREBUILT"), settings.variable("CAKE_JIT_CACHE_DIR")
    return _look_up(device, uses, caches)


@functools.cache
def _look_up(device: torch.device, uses: tuple[_Frozen, ...], caches: object) -> str | None:
    target = target_of(device)
    for form, options in uses:
        selection = with_needs([Use(form, dict(options))])
        if cache.survey(units_of(selection, [target.arch], gpu_name(target)))[1]:
            return f"{form} is not prebuilt, and CAKE_JIT_NO_COMPILE is set"
    return None


# As `torch.compiler.assume_constant_result`, which would take seconds to import Dynamo.
for _function in (forbids_compiling, _why_missing):
    vars(_function)["_dynamo_marked_constant"] = True

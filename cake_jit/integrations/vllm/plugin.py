"""Hooks vLLM's model loader, which is the first moment at which a worker has its device.

A model is taken over once it is built and before its weights are loaded, because vLLM then
rearranges them for whichever kernels will read them.
"""

import functools
from collections.abc import Callable
from typing import Any

from cake_jit.integrations.vllm.parts import chosen_parts, untested
from cake_jit.integrations.vllm.report import explain, log


def hook_loader() -> None:
    try:
        if parts := chosen_parts():
            from vllm.model_executor.model_loader.base_loader import BaseModelLoader

            if not hasattr(BaseModelLoader, "create_model"):
                raise AttributeError("its loader has no create_model")
            BaseModelLoader.load_model = _with_takeover(BaseModelLoader.load_model, parts)
    except ValueError as error:
        log.error("cake_jit is off, and vLLM's own kernels serve: %s", error)
    except Exception as error:
        log.warning("cake_jit is off, and vLLM's own kernels serve: %s", explain(error))


def _with_takeover(load_model: Callable[..., Any], parts: list[str]) -> Callable[..., Any]:
    """vLLM's weight cache calls `create_model` too, for engines that will not be taken over."""

    @functools.wraps(load_model)
    def wrapper(loader: Any, *args: Any, **keywords: Any) -> Any:
        create_model = loader.create_model

        def create_and_take_over(*args: Any, **keywords: Any) -> Any:
            model = create_model(*args, **keywords)
            _take_over(model, parts, *args, **keywords)
            return model

        loader.create_model = create_and_take_over
        try:
            return load_model(loader, *args, **keywords)
        finally:
            del loader.create_model

    return wrapper


def _take_over(model: Any, parts: list[str], *args: Any, **keywords: Any) -> None:
    try:
        import vllm

        from cake_jit.integrations.vllm.takeover import take_over

        report = take_over(model, parts, *args, **keywords)
        report.log(type(model).__name__)
        if remark := untested(vllm.__version__):
            log.warning("cake_jit: %s", remark)
    except Exception as error:
        log.warning("cake_jit leaves %s to vLLM: %s", type(model).__name__, explain(error))

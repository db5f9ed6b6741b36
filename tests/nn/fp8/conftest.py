"""Tests of models whose layers are transformers' FP8Linear and FP8Experts."""

import pytest
from nn.conftest import count_calls

from cake_jit.nn import stacks
from cake_jit.nn.fp8 import linear, mlp


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    def refuse(*_, **__):
        raise ImportError("the hub was asked")

    for name in ("fp8_linear", "load_finegrained_fp8_kernel"):
        monkeypatch.setattr(f"transformers.integrations.finegrained_fp8.{name}", refuse)


@pytest.fixture
def ops(monkeypatch):
    return count_calls(monkeypatch, fp8_linear=linear, gated_mlp=mlp, moe_experts=stacks)

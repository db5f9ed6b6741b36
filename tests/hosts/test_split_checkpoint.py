"""FP8 checkpoints split over two ranks, as transformers and FSDP2 split them."""

import json
import os
import sys

import pytest
import torch
from nn.fp8_models import SIZES, script
from nn.models import build
from processes import on_ranks
from support import ROOT

pytestmark = pytest.mark.hosts
# Each rank's share is whole blocks.
WIDTHS = {"hidden_size": 128, "head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
CASES = {
    ("qwen3", "tensor"): {"fp8_linear": 14, "gated_act": 2},
    ("qwen3", "fsdp2"): {"fp8_linear": 8, "fp8_gated_mlp": 2},
} | {
    ("qwen3_moe", way): {"fp8_linear": 8, "fp8_moe_experts": 2}
    for way in ("tensor", "all_reduce", "all_to_all", "fsdp2")
}


def test_every_rank_runs_our_gemms_and_gets_the_whole_models_results(tmp_path):
    for family in ("qwen3", "qwen3_moe"):
        build(family, **SIZES | WIDTHS, moe_intermediate_size=256).save_pretrained(
            tmp_path / "full"
        )
        script["load"](tmp_path / "full", True, torch.float32).save_pretrained(tmp_path / family)
    cases = json.dumps([(str(tmp_path / family), way) for family, way in CASES])
    env = {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = on_ranks(ROOT / "tests/hosts/split_checkpoint.py", cases, env=env).stdout
    (results,) = (json.loads(line) for line in output.splitlines() if line.startswith("[["))
    for (case, kernels), ranks in zip(CASES.items(), results, strict=True):
        for seen in ranks:
            assert seen["kernels"].items() >= kernels.items(), case
            skipped = seen["skipped"].keys() - {"model.embed_tokens"}  # which may be split
            assert (skipped, seen["restored"]) == (set(), True), case
            assert seen["error"] < 1e-5, case

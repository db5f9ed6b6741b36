"""Experts split over ranks, as transformers and FSDP2 split them."""

import json
import os
import sys

import pytest
from nn.models import build
from processes import on_ranks
from support import ROOT

pytestmark = pytest.mark.hosts


@pytest.mark.parametrize("ranks", [2, 4])
def test_every_rank_runs_our_kernels_and_gets_the_whole_models_step(ranks, tmp_path):
    cases = []
    for family in ("qwen3_moe", "gpt_oss"):
        build(family, use_cache=False).save_pretrained(tmp_path / family)
        cases += [(str(tmp_path / family), way) for way in ("all_reduce", "all_to_all", "fsdp2")]
    script, env = ROOT / "tests/hosts/split_experts.py", {"PYTHONPATH": os.pathsep.join(sys.path)}
    output = on_ranks(script, json.dumps(cases), env=env, ranks=ranks).stdout
    (results,) = (json.loads(line) for line in output.splitlines() if line.startswith("[["))
    for case, seen in zip(cases, results, strict=True):
        assert [(each["kernels"], each["skipped"]) for each in seen] == [([1, 1], {})] * ranks, case
        assert max(each["error"] for each in seen) < 1e-5, case

"""DeepSpeed's ZeRO-3, FSDP1 and FSDP2, each on two ranks."""

import json
import os
import sys

import pytest
from hosts.kernels_run import ALL_FUSED
from hosts.sharded import llama
from processes import on_ranks
from support import ROOT

import cake_jit

pytestmark = pytest.mark.hosts
NATIVE, FP8 = {"loss": True, "recompute": True}, {"loss": True, "precision": "fp8"}
CASES = {
    "deepspeed": [
        *(("zero3", when, NATIVE) for when in ("before", "after zero.Init", "after")),
        ("zero3", "after zero.Init", FP8),
    ],
    "fsdp": [
        (library, when, NATIVE)
        for library in ("fsdp1", "fsdp1 with original parameters", "fsdp2")
        for when in ("before", "after")
    ],
}


@pytest.mark.parametrize("cases", CASES.values(), ids=CASES)
def test_every_rank_runs_all_that_an_unsharded_model_does(cases):
    env = {"DS_ACCELERATOR": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    output = on_ranks(ROOT / "tests/hosts/sharded.py", json.dumps(cases), env=env).stdout
    (results,) = (json.loads(line) for line in output.splitlines() if line.startswith("[{"))
    for case, result in zip(cases, results, strict=True):
        settings = case[-1]
        patched = cake_jit.patch(llama(), **settings).patched
        if case[0].startswith("fsdp1") and case[1] == "after":
            del patched["model"]  # it hands nothing on between wrappers
        kernels = ALL_FUSED | {"embedding": 1}
        expected = {"patched": patched, "skipped": {}, "fallbacks": {}, "kernels": kernels}
        assert result["ranks"] == [expected] * 2, case
        # A colwise FP8 block spans tokens, so its scale depends on how the batch is split.
        assert result["error"] < (2e-2 if settings is FP8 else 1e-5), case

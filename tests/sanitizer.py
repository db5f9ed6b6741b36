"""Runs a script under compute-sanitizer."""

import os
import re
import shutil
import sys

from processes import run
from support import ROOT, needs


def assert_sanitized(tool, prefix, *script):
    """Only kernels whose names have `prefix` are checked. The script says how many it launched."""
    needs(shutil.which("compute-sanitizer"), "compute-sanitizer")
    path = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    result = run(
        *("compute-sanitizer", f"--tool={tool}", "--error-exitcode=9"),
        # A new thread has no context, and finding that out is no fault.
        *("--report-api-errors=no", f"--kernel-name=kns={prefix}"),
        *(sys.executable, *script),
        env={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": path},
    )
    assert re.search(r"launched [1-9]", result.stdout)
    assert "0 errors" in result.stdout

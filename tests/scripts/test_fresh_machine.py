"""The demo, where torch is all that is installed."""

import sys

from processes import run
from support import ROOT


def test_the_demo_does_not_miss_numpy():
    hide_numpy = "import runpy, sys; sys.modules['numpy'] = None; "
    assert "NumPy" in run(sys.executable, "-c", hide_numpy + "import torch").stderr
    demo = f"runpy.run_path('{ROOT}/scripts/demo.py', run_name='__main__')"
    result = run(sys.executable, "-c", hide_numpy + demo, "--device=cpu", "--load-only=1")
    assert result.stderr == ""

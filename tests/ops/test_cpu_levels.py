"""The CPU kernels' AVX2 and AVX-512 loops, and the integer path of the MXFP8 encoder."""

import pytest
import torch
from processes import python, run
from support import FWD_ROW, assert_same

import cake_jit
from cake_jit import reference
from cake_jit.jit import cache, host

DIGESTS = """
import hashlib, torch
from cake_jit.routing.table import current_table
from cake_jit.tuning import bench, race
from cake_jit.tuning.subject import Subject

torch.randn = lambda size, dtype, **_: torch.randint(-999, 999, size).div(256).to(dtype)
cpu, table = torch.device("cpu"), current_table()
for form in ["gated_act.mxfp8_bwd_both", "rms_norm.add_bwd", "cross_entropy.fused"]:
    torch.manual_seed(0)
    subject = Subject(table.family_of(form), form, cpu)
    workload = subject.workload((131, 4128))
    race.call_of(bench.routed(table, subject, workload.size, None).program, workload, cpu)()
    for each in workload.outputs:
        print(hashlib.sha256(bytes(each.flatten().view(torch.uint8).tolist())).hexdigest())
"""


@pytest.mark.skipif(host.cpu_level() != "x86-64-v3", reason="no AVX2")
def test_a_build_for_avx2_holds_loops_for_avx512():
    (entry,) = cache.obtain(FWD_ROW.program("cpu").units("cpu")[1:])
    assert "%zmm" in run("objdump", "-d", entry.binary).stdout


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="no AVX-512")
def test_avx512_changes_no_bit():
    """The inputs are integers over 256, since torch's own normals differ between the levels."""
    narrow, wide = (
        python(DIGESTS, env={"ATEN_CPU_CAPABILITY": level}).stdout for level in ("avx2", "avx512")
    )
    assert narrow == wide != ""


def test_every_value_under_every_mx_scale():
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    for exponent in range(-127, 128):
        amax = torch.tensor(1.75 * 2.0**exponent).bfloat16()
        below = values[(values.abs() <= amax) & (values.abs() >= amax * 2.0**-20)]
        blocks = torch.nn.functional.pad(below, (0, -len(below) % 31)).view(-1, 31)
        x = torch.cat([blocks, amax.expand(len(blocks), 1)], 1)
        assert_same(cake_jit.quantize(x), reference.quantize(x), f"at 2^{exponent}")

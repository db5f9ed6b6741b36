"""What every form's programs promise: the reference's results, and no byte touched elsewhere."""

import dataclasses

import pytest
import torch
from contract.cases import FAMILIES, launches
from sanitizer import assert_sanitized
from support import ROOT, SHIPPED, Guarded, bind_all

from cake_jit.tuning.race import Judge

over_families = pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)


def guarded(workload):
    """With its outputs and its workspace among guard bytes."""
    written = [*workload.outputs, *([] if workload.workspace is None else [workload.workspace])]
    buffers = Guarded(written)
    moved = {id(old): new.copy_(old) for old, new in zip(written, buffers.out, strict=True)}
    inputs = [moved.get(id(each), each) for each in workload.inputs]
    outputs = [moved[id(each)] for each in workload.outputs]
    in_place = [moved[id(each)] for each in workload.in_place]
    changes = {"inputs": inputs, "outputs": outputs, "in_place": in_place, "workspace": None}
    return dataclasses.replace(workload, **changes), buffers


@pytest.mark.parametrize("form", SHIPPED.forms())
def test_routed_programs_write_the_reference_and_nothing_else(form, device):
    programs, cases = launches(form, device)
    if not programs:
        pytest.skip("it is routed elsewhere on this device")
    assert cases, "the family's `hard_cases` must have a small one"
    bind_all(programs, device)
    for case in cases:
        workload, buffers = guarded(case)
        judge = Judge(workload, case.reference())
        for program in programs:
            assert judge.accepts(program, device), (program.params, case.size)
        buffers.assert_nothing_else_written(f"at size {case.size}")


@pytest.mark.gpu
@over_families
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer(family, tool):
    device = torch.device("cuda", 0)
    programs = [program for form in family.forms for program in launches(form, device)[0]]
    if not programs:
        pytest.skip("it has no kernel for this GPU")
    bind_all(programs, device)
    assert_sanitized(tool, family.name, ROOT / "tests/contract/launch_family.py", family.name)

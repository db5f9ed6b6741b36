"""What the tests ask of a compiled kernel."""

import re
import runpy

from processes import run
from support import ROOT, needs

import cake_jit
from cake_jit.jit import compilers
from cake_jit.jit.entry import LOG
from cake_jit.jit.resources import read_resources


def need_compiler(arch):
    try:
        return compilers.find_cuda_compiler(arch)
    except cake_jit.ToolchainError as error:
        needs(False, f"a compiler: {error}")


def disassemble(entry):
    nvdisasm = runpy.run_path(str(ROOT / "scripts/count_instructions.py"))["find_nvdisasm"]()
    needs(nvdisasm, "nvdisasm")
    return run(nvdisasm, "-c", entry.binary).stdout


def check_cubin(entry):
    log = entry.read(LOG).decode()
    what = [entry.manifest[key] for key in ("name", "options", "params")]
    assert entry.read("kernel.cubin").startswith(b"\x7fELF")
    assert "spill stores" in log
    used = {(each.stack_bytes, each.spill_bytes) for each in read_resources(log)}
    assert used == {(0, 0)}, what
    assert "warning" not in log, what
    # ptxas files these under "info", as in "(C7515) Potential Performance Loss: ... serialized".
    assert not re.findall(r"(?im)^.*(?:\(C\d{4}\)|performance loss).*", log), what

"""The loss's last kernel, where a cluster of 8 does not fit."""

import ctypes

import pytest
import torch
from losses import problem
from processes import python, run
from support import FIXTURES, needs

from cake_jit import cross_entropy
from cake_jit.jit import compilers

LAUNCHES = """
    import ctypes, os, torch, tvm_ffi, cake_jit

    torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
    torch.cuda.get_device_capability = lambda _: (9, 0)
    torch.cuda.get_device_name = lambda _: "a GPU"

    def on_gpu(tensor):
        capsule = torch.utils.dlpack.to_dlpack(tensor)
        pointer = ctypes.pythonapi.PyCapsule_GetPointer
        pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
        ctypes.c_int.from_address(pointer(capsule, b"dltensor") + 8).value = 2
        return tvm_ffi.from_dlpack(capsule)

    finish, driver = cake_jit.load("cross_entropy.finish", 0, 0), ctypes.CDLL("libcuda.so.1")
    target, totals = on_gpu(torch.arange(4)), on_gpu(torch.empty(2))
    for context in (1, 3, 1, 3, 5):
        if context == 5:
            os.environ["MOCK_REFUSE_CLUSTERS"] = "1"
        driver.cuCtxPushCurrent_v2(ctypes.c_long(context))
        finish(target, -100, 0, 1.0, None, 0.0, 0.0, None, 0, "mean", None, totals, None)
"""


def test_each_context_is_asked_once_whether_a_cluster_fits(tmp_path):
    needs(list(compilers.cuda_candidates()), "a CUDA compiler")
    source, library = FIXTURES / "mock_driver.cc", tmp_path / "libcuda.so.1"
    run("g++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library)
    printed = python(LAUNCHES, env={"LD_LIBRARY_PATH": tmp_path, "MOCK_CUDA_VERSION": 99000}).stdout
    cluster, one_cta = (f"cross_entropy_{name} on device 0" for name in ("cluster", "kernel"))
    assert printed.splitlines() == [
        *("occupancy in context 1", cluster),
        *("occupancy in context 3", one_cta),
        *(cluster, one_cta),
        *("occupancy in context 5", one_cta),
    ]


@pytest.fixture
def stream_of_two_sms():
    """PyTorch's own green contexts have at least 8 SMs on Hopper, so the driver makes this one."""
    driver, byref = ctypes.CDLL("libcuda.so.1"), ctypes.byref
    if torch.cuda.get_device_capability() != (9, 0) or not hasattr(driver, "cuGreenCtxCreate"):
        pytest.skip("needs Hopper and green contexts")
    torch.zeros(1, device="cuda")
    device, of_sms, ignore_coscheduling = torch.cuda.current_device(), 1, 1
    whole, part = ((ctypes.c_uint64 * 128)() for _ in range(2))  # room for a CUdevResource
    descriptor, context, stream = (ctypes.c_void_p() for _ in range(3))
    assert not driver.cuDeviceGetDevResource(device, whole, of_sms)
    groups = ctypes.c_uint(1)
    assert not driver.cuDevSmResourceSplitByCount(
        part, byref(groups), whole, None, ignore_coscheduling, 2
    )
    assert not driver.cuDevResourceGenerateDesc(byref(descriptor), part, 1)
    assert not driver.cuGreenCtxCreate(byref(context), descriptor, device, 1)
    assert not driver.cuGreenCtxStreamCreate(byref(stream), context, 1, 0)
    # Neither is destroyed, since PyTorch's allocator keeps blocks for the stream.
    return torch.cuda.ExternalStream(stream.value)


@pytest.mark.gpu
def test_a_green_context_of_two_sms_gives_the_same_bits(stream_of_two_sms):
    for rows in (1, 1025, 40001):
        logits, target = problem("cuda", (rows, 16))
        expected = cross_entropy(logits, target).item()
        with torch.cuda.stream(stream_of_two_sms):
            assert cross_entropy(logits, target).item() == expected

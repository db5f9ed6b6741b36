"""The loss's kernels that run as clusters, and what takes their place where those do not fit."""

import pytest
import torch
from losses import far_from_zero, problem, results
from processes import python, run
from support import FIXTURES, SHIPPED, needs, relative_error

from cake_jit import cross_entropy, reference
from cake_jit.jit import compilers
from cake_jit.jit.program import Program
from cake_jit.routing.devices import target_of
from cake_jit.routing.dispatch import bind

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

    del os.environ["MOCK_REFUSE_CLUSTERS"]
    fused, stats = cake_jit.load("cross_entropy.fused", 0, 2**18), on_gpu(torch.empty(4, 4))
    for context, classes in (1, 2**18), (1, 2**20), (3, 2**18):
        driver.cuCtxPushCurrent_v2(ctypes.c_long(context))
        logits = on_gpu(torch.empty(4, classes, dtype=torch.bfloat16))
        fused(target, -100, 0, 1.0, None, 0.0, 0.0, logits, None, None, stats, logits)
        driver.cuCtxPopCurrent_v2(None)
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
        *("occupancy in context 1", cluster),
        one_cta,  # the row is too wide for a cluster to hold
        *("occupancy in context 3", one_cta),
    ]


@pytest.mark.gpu
def test_a_green_context_of_two_sms_gives_the_same_bits(stream_of_two_sms):
    for rows in (1, 1025, 40001):
        logits, target = problem("cuda", (rows, 16))
        expected = cross_entropy(logits, target).item()
        with torch.cuda.stream(stream_of_two_sms):
            assert cross_entropy(logits, target).item() == expected


@pytest.mark.gpu
def test_a_green_context_of_two_sms_takes_a_wide_row(stream_of_two_sms):
    logits, target = problem("cuda", (5, 262144), torch.bfloat16)
    exact = results(reference.cross_entropy, [logits.double()], target, 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream_of_two_sms):
        ours = results(cross_entropy, [logits], target, 1, inplace=True)
        assert relative_error(ours[0], exact[0]) < 1e-5
        assert relative_error(ours[1], exact[1]) < 2**-8


@pytest.mark.gpu
@pytest.mark.parametrize("cluster", [1, 2, 4, 8])
def test_a_cluster_agrees_with_one_cta_at_any_width(cluster):
    """Its slices may be empty, end in registers or in any chunk, and start at any alignment."""
    form, device = "cross_entropy.fused", torch.device("cuda", 0)
    if torch.cuda.get_device_capability(device) < (9, 0):
        pytest.skip("needs clusters")
    kernels = [
        bind(Program(SHIPPED.family_of(form), form, "cuda", {}, params), target_of(device))
        for params in ({"wide": True, "cluster": cluster}, {})
    ]
    for classes in (5, 77, 8192 * cluster, 8192 * cluster + 9, 50257, 100003):
        logits, target = far_from_zero(device, classes, torch.bfloat16)
        target[6] = classes // 2
        found = []
        for fused in kernels:
            gradient, stats = logits.clone(), torch.empty(len(logits), 4, device=device)
            fused(target, -100, 0, 1.0, None, 0.1, 0.0, gradient, None, None, stats, gradient)
            found.append((stats, gradient))
        torch.testing.assert_close(found[0][0], found[1][0], rtol=1e-4, atol=1e-2)
        torch.testing.assert_close(found[0][1], found[1][1], rtol=2**-7, atol=1e-5 / classes)

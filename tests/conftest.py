import ctypes
import os
import shutil

import pytest
import torch

from cake_jit import settings
from cake_jit.jit import cache
from cake_jit.jit.jobs import job_limit

pytest.register_assert_rewrite("support", "processes", "calls", "cubins", "sanitizer")
from processes import SpiedCompiler  # noqa: E402
from support import FWD_ROW  # noqa: E402


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """No workers for tests named one by one, or beside a GPU, which some tests fill or time."""
    if torch.cuda.is_available() or all("::" in each for each in config.args):
        return 0
    return min(job_limit(), 8)


def pytest_configure(config):
    """Workers inherit these. Two threads still split a CPU kernel's work, and neither spins."""
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "2")
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def pytest_ignore_collect(collection_path, config):
    return (collection_path.name == "hosts" and "hosts" not in config.option.markexpr) or None


def pytest_collection_modifyitems(config, items):
    if "compilers" not in config.option.markexpr:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("compilers")])
        items[:] = [item for item in items if not item.get_closest_marker("compilers")]
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One cache for the run, and none of the user's settings but the toolchain's.

    `TEST_CACHE_DIR` names one that outlasts the run.
    """
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    folder = settings.path("TEST_CACHE_DIR") or folder
    with pytest.MonkeyPatch.context() as patch:
        for name in ("PREBUILT", "NO_COMPILE", "RECORD", "ROUTES", "LOG"):
            patch.delenv(f"CAKE_JIT_{name}", raising=False)
        patch.setenv("CAKE_JIT_CACHE_DIR", str(folder))
        patch.setenv("CAKE_JIT_LEDGER", str(base / "ledger.jsonl"))
        yield folder


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """An empty cache, in a process that has forgotten what it loaded."""
    monkeypatch.setenv("CAKE_JIT_CACHE_DIR", str(tmp_path / "cache"))
    for memo in ("jit.load._binders", "routing.dispatch._bindings", "ops.eager._plans"):
        monkeypatch.setattr(f"cake_jit.{memo}", {})
    return tmp_path / "cache"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.empty(0, device=request.param).device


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


@pytest.fixture(scope="session")
def only_the_binding(shared_cache, tmp_path_factory):
    """A prebuilt cache that spares a test the slowest step."""
    (entry,) = cache.obtain(FWD_ROW.program("cpu").units("cpu")[:1])
    root = tmp_path_factory.mktemp("binding")
    shutil.copytree(entry.folder, root.joinpath(*entry.folder.parts[-3:]))
    return root


@pytest.fixture
def quick_cache(empty_cache, only_the_binding, monkeypatch):
    """An empty cache that needs only kernels."""
    monkeypatch.setenv("CAKE_JIT_PREBUILT", str(only_the_binding))
    return empty_cache


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    spy = SpiedCompiler(tmp_path / "spy")
    monkeypatch.setenv("CXX", spy.command)
    yield spy
    spy.release()

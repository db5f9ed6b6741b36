import os
import shutil

import pytest
import torch

from cake_jit.jit import cache

pytest.register_assert_rewrite("support", "processes", "calls")
from processes import SpiedCompiler  # noqa: E402
from support import FWD_ROW  # noqa: E402


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One cache for the run, and none of the user's settings but the toolchain's."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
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
    for memo in ("jit.load._binders", "routing.dispatch._bindings", "ops.gated_act.eager._plans"):
        monkeypatch.setattr(f"cake_jit.{memo}", {})
    return tmp_path / "cache"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.empty(0, device=request.param).device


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

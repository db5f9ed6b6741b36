"""Finding compilers, and saying what is wrong with them or the driver."""

import json
import os
import re
import shutil
import sys

import pytest
from processes import OLD_NVRTC, PREWARM_ONE, cli, entries, python, run, script
from support import FIXTURES, ROOT, needs

from cake_jit import ToolchainError
from cake_jit.jit import compilers, host
from cake_jit.jit.jobs import job_limit

PREWARM_GPU = ("prewarm", "--arch=8.9", "--form=mxfp8_fwd_row")


@pytest.fixture(scope="module")
def mock_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source, library = FIXTURES / "mock_driver.cc", folder / "libcuda.so.1"
    run("g++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library)
    return {"LD_LIBRARY_PATH": folder, "MOCK_CUDA_VERSION": 99000}


@pytest.fixture
def nvrtc():
    found = [path for name, path in compilers.cuda_candidates() if name == "nvrtc"]
    needs(found, "NVRTC")
    return found[0]


def test_prewarming_needs_no_torch_no_gpu_and_no_activated_environment(
    quick_cache, mock_driver, nvrtc
):
    python(
        """
        import sys, cake_jit
        assert cake_jit.prewarm("8.9", "mxfp8_fwd_row").built
        assert not {"torch", "tvm_ffi"} & set(sys.modules)
        """,
        env={**mock_driver, "MOCK_FORBID_INIT": 1, "PATH": "/missing", "CUDA_HOME": None},
    )


@pytest.mark.parametrize(
    ("variable", "folder"),
    [("CONDA_PREFIX", "lib"), ("CUDA_HOME", "lib64"), ("CAKE_JIT_NVRTC", "nvidia/cu13/lib")],
)
def test_nvrtc_is_found_in_each_layout(tmp_path, monkeypatch, nvrtc, variable, folder):
    root = tmp_path / "with space$"
    (root / folder).parent.mkdir(parents=True)
    (root / folder).symlink_to(nvrtc.parent)
    monkeypatch.setattr(
        sys, "path", [each for each in sys.path if not os.path.isdir(f"{each}/nvidia")]
    )
    for name in ("CAKE_JIT_NVRTC", "CUDA_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(root))
    assert compilers.find_cuda_compiler("sm_90a").path == root / folder / nvrtc.name


@pytest.mark.parametrize("site", [".", "lib/python3.11/site-packages"])
def test_ninja_is_found_in_the_environment_that_its_module_is_in(tmp_path, monkeypatch, site):
    program = script(tmp_path / "bin/ninja", "")
    monkeypatch.setattr("ninja.BIN_DIR", "")
    monkeypatch.setattr("ninja.__file__", str(tmp_path / site / "ninja/__init__.py"))
    assert compilers.find_ninja() == str(program)


def test_nvcc_takes_over_from_an_nvrtc_that_does_not_run(tmp_path, monkeypatch):
    needs(any(name == "nvcc" for name, _ in compilers.cuda_candidates()), "nvcc")
    (tmp_path / "libnvrtc.so.13").write_text("not a library")
    monkeypatch.setattr("cake_jit.jit.toolkits.nvrtc_libraries", lambda: [*tmp_path.iterdir()])
    assert compilers.find_cuda_compiler("sm_90a").name == "nvcc"


@pytest.mark.parametrize(
    ("arch", "driver", "wanted", "advice"),
    [
        ("sm_100a", None, "", "'nvidia-cuda-nvrtc>=13.0,<14'` and set CAKE_JIT_NVRTC=DIR"),
        ("sm_100a", (12, 8), "", "'nvidia-cuda-nvrtc-cu12>=12.8,<13'"),
        ("sm_101a", (13, 0), "", "'nvidia-cuda-nvrtc-cu12>=12.8,<13'"),
        ("sm_107a", (13, 0), "", "'nvidia-cuda-nvrtc>=13.4,<14'"),
        ("sm_107a", (12, 8), "", "Upgrade the driver: sm_107a needs one for CUDA 13"),
        ("sm_103a", (12, 8), "nvcc", "Set CUDA_HOME to a CUDA 12 toolkit, 12.9 or later"),
    ],
)
def test_a_compiler_that_is_too_old(tmp_path, monkeypatch, arch, driver, wanted, advice):
    old = script(
        tmp_path / "nvcc", "echo Cuda compilation tools, release 12.4, V12.4.131 compute_90"
    )
    monkeypatch.setattr(compilers, "cuda_candidates", lambda: [("nvcc", old)])
    monkeypatch.setattr(host, "driver_version", lambda: driver)
    monkeypatch.setenv("CAKE_JIT_COMPILER", wanted)
    words = rf"nvcc 12.4 at .* too old: {arch} needs CUDA [\d.]+ or later\n.*{re.escape(advice)}"
    with pytest.raises(ToolchainError, match=words):
        compilers.find_cuda_compiler(arch)


@pytest.fixture
def old_nvrtc():
    """The variables that name 12.8, on a host whose own NVRTC is 13 or later."""
    needs(OLD_NVRTC.is_dir(), "NVRTC 12.8")
    needs(compilers.find_cuda_compiler("sm_89").version >= (13, 0), "NVRTC 13")
    return {"CAKE_JIT_NVRTC": OLD_NVRTC}


@pytest.mark.parametrize(("driver", "major"), [(None, 13), ((13, 0), 13), ((12, 9), 12)])
def test_the_newest_nvrtc_that_the_driver_can_run_is_chosen(old_nvrtc, monkeypatch, driver, major):
    monkeypatch.syspath_prepend(OLD_NVRTC)
    monkeypatch.setattr(host, "driver_version", lambda: driver)
    chosen = compilers.find_cuda_compiler("sm_90a")
    assert (chosen.name, chosen.version[0]) == ("nvrtc", major)


# Prints the major release of the cubin that a call would load, and whether it started a process.
OBTAIN = """
import sys, cake_jit
from cake_jit.jit import cache
started = []
sys.addaudithook(lambda event, _: event.startswith(("subprocess.", "fcntl.")) and started.append(1))
program = cake_jit.route("gated_act.mxfp8_fwd_row", "sm_89", 0).program
print(cache.obtain(program.units("sm_89")[1:])[0].cuda_release[0], bool(started))
"""


def test_a_newer_nvrtc_supersedes_the_old_ones_cubin(quick_cache, old_nvrtc, mock_driver, tmp_path):
    def obtain(**env):
        return python(OBTAIN, env=mock_driver | env).stdout.strip()

    assert obtain(**old_nvrtc) == "12 True"
    shutil.copytree(quick_cache, tmp_path / "prebuilt")
    assert obtain(CAKE_JIT_PREBUILT=tmp_path / "prebuilt") == "12 False"
    assert obtain(CAKE_JIT_NO_COMPILE=1) == "12 False"
    assert obtain(MOCK_CUDA_VERSION=12080, **old_nvrtc) == "12 False"
    assert obtain() == "13 True"
    assert obtain() == "13 False"
    assert obtain(MOCK_CUDA_VERSION=12080, CAKE_JIT_NO_COMPILE=1) == "12 False"

    older, newer = sorted(entries(quick_cache), key=compiler_of)
    for name in ("0" * 12, "f" * 12):  # whichever way the folders sort
        older = older.rename(older.with_name(name))
        assert obtain(CAKE_JIT_NO_COMPILE=1) == "13 False"

    shutil.rmtree(newer)
    broken = tmp_path / "broken/libnvrtc.so.13.9"
    script(broken, "")
    result = python(OBTAIN, env={"CAKE_JIT_NVRTC": broken})
    assert result.stdout.startswith("12")
    assert "keeping an older build" in result.stderr


def compiler_of(folder):
    return json.loads((folder / "manifest.json").read_text())["compiler"]


@pytest.mark.parametrize("old_first", [False, True])
@pytest.mark.slow
def test_a_mixed_fleet_gets_code_for_both_drivers(quick_cache, old_nvrtc, mock_driver, old_first):
    for env in (old_nvrtc, {}) if old_first else ({}, old_nvrtc):
        cli(*PREWARM_GPU, env=mock_driver | env)
    majors = [compiler_of(folder).partition(".")[0] for folder in entries(quick_cache)]
    assert majors.count("nvrtc 12") == majors.count("nvrtc 13") == len(majors) / 2 > 0
    image = {"CAKE_JIT_NO_COMPILE": 1, "CAKE_JIT_NVRTC": "/missing", "MOCK_CUDA_VERSION": 12020}
    cli(*PREWARM_GPU, "--check", env=mock_driver | image)


def test_a_named_tool_is_never_replaced_by_another_or_by_the_cache(quick_cache, nvrtc, tmp_path):
    (tmp_path / "libnvrtc.so.12").write_text("not a library")
    cli(*PREWARM_GPU)
    for env, words in [
        ({"CAKE_JIT_NVRTC": "/missing"}, "CAKE_JIT_NVRTC=/missing is not"),
        ({"CAKE_JIT_NVRTC": tmp_path}, f"with CAKE_JIT_NVRTC={tmp_path}:\n.* does not run"),
        ({"CAKE_JIT_COMPILER": "clang"}, "must be nvrtc or nvcc"),
        ({"CAKE_JIT_COMPILER": "nvcc", "CUDA_HOME": tmp_path}, "CUDA_HOME=.* has no bin/nvcc"),
    ]:
        assert re.search(words, cli(*PREWARM_GPU, env=env, status=1).stderr)
    call = python(OBTAIN, env={"CAKE_JIT_NVRTC": "/missing"}, status=1)
    assert "ToolchainError: CAKE_JIT_NVRTC=/missing is not" in call.stderr


@pytest.mark.parametrize(
    ("arguments", "env", "words"),
    [
        (PREWARM_ONE, {"PATH": "/missing"}, "no C\\+\\+17 compiler was found; install g"),
        (PREWARM_ONE, {"CXX": "/missing/g++ -O2"}, "CXX=.* names no program"),
        (PREWARM_ONE, {"CXX": "false"}, "does not run"),
        (PREWARM_ONE, {"CXX": "g++ 'x"}, "cannot be split"),
        (PREWARM_ONE, {"MAX_JOBS": "many"}, "MAX_JOBS must be a positive integer"),
        (PREWARM_GPU, {"CAKE_JIT_COMPILER": "clang"}, "must be nvrtc or nvcc, got 'clang'"),
        (PREWARM_GPU, {"CAKE_JIT_NVRTC": "/missing"}, "CAKE_JIT_NVRTC=/missing is not"),
    ],
)
def test_a_bad_toolchain_is_named(quick_cache, arguments, env, words):
    assert re.search(words, cli(*arguments, env=env, status=1).stderr)


def test_a_driver_too_old_for_the_binary(quick_cache, mock_driver, nvrtc):
    cli(*PREWARM_GPU)
    major = json.loads((entries(quick_cache)[0] / "manifest.json").read_text())["needs"]["cuda"]
    old = {**mock_driver, "MOCK_CUDA_VERSION": 11080}
    passed_over = f"it needs a driver for CUDA {major}, and this one is for 11.8"
    assert passed_over in cli(*PREWARM_GPU, "--check", env=old, status=1).stderr
    message = python(
        "import cake_jit; cake_jit.prewarm('8.9', 'mxfp8_fwd_row')", env=old, status=1
    ).stderr
    assert re.search("(?s)ToolchainError.* this one is for 11.8\nUpgrade the driver", message)


def test_naming_an_older_compiler_adds_builds_for_older_drivers(quick_cache, tmp_path):
    real = [path for name, path in compilers.cuda_candidates() if name == "nvcc"]
    needs(real, "nvcc")
    script(
        tmp_path / "bin/nvcc",
        f'[ "$1" != --version ] || exec echo release 12.8; exec {real[0]} "$@"',
    )
    cli(*PREWARM_GPU)
    before = len(entries(quick_cache))
    if '"cuda": "12"' in (entries(quick_cache)[0] / "manifest.json").read_text():
        pytest.skip("the default compiler is already CUDA 12")
    cli(*PREWARM_GPU, env={"CUDA_HOME": tmp_path, "CAKE_JIT_COMPILER": "nvcc"})
    assert len(entries(quick_cache)) == 2 * before


def test_each_tensors_device_gets_its_own_architecture_and_context(quick_cache, mock_driver, nvrtc):
    """Two different GPUs, behind a mock driver."""
    code = """
        import ctypes, os, pytest, torch, tvm_ffi, cake_jit
        from support import FWD_ROW

        torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 2
        torch.cuda.get_device_capability = [(8, 0), (9, 0)].__getitem__
        torch.cuda.get_device_name = lambda _: "a GPU"

        def on(index, tensor):
            capsule = torch.utils.dlpack.to_dlpack(tensor)
            pointer = ctypes.pythonapi.PyCapsule_GetPointer
            pointer.restype, pointer.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
            (ctypes.c_int * 2).from_address(pointer(capsule, b"dltensor") + 8)[:] = 2, index
            return tvm_ffi.from_dlpack(capsule)

        def arguments(x_index, out_index):
            return FWD_ROW.arguments(on(x_index, x), None, *(on(out_index, each) for each in out))

        x = torch.ones(128, 512).bfloat16()
        out = FWD_ROW.expected(x, None)
        driver, current = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        driver.cuCtxPushCurrent_v2(ctypes.c_long(1))  # device 0
        for index in (0, 1):
            binding = cake_jit.load("gated_act.mxfp8_fwd_row", index, 1)
            binding(*arguments(index, index))
        with pytest.raises(ValueError, match="^x must be on cuda:1, got cuda:0"):
            binding(*arguments(0, 1))
        os.environ["MOCK_FAIL_LAUNCH"] = "1"
        with pytest.raises(cake_jit.CakeJitError, match="cuLaunchKernelEx .* 700: a mock failure"):
            binding(*arguments(1, 1))
        assert driver.cuCtxGetDevice(ctypes.byref(current)) == 0 and current.value == 0
    """
    launches = python(code, env=mock_driver, cwd=ROOT / "tests").stdout.splitlines()
    assert launches == [f"gated_act_whole on device {index}" for index in (0, 1, 1)]
    assert {folder.parts[-3] for folder in entries(quick_cache)} == {"sm_80", "sm_90a"}


GIB = 1 << 30


@pytest.mark.parametrize(
    ("files", "jobs"),
    [
        ({}, 64),
        ({"proc/meminfo": "MemTotal: 99999999 kB\nMemAvailable: 2097152 kB"}, 4),
        ({"pod/app/cpu.max": "250000 100000"}, 3),
        ({"pod/app/cpu.max": "max 100000", "pod/cpu.max": "500000 100000"}, 5),
        ({"memory.max": 4 * GIB, "memory.stat": f"anon {GIB}\nfile {3 * GIB}"}, 6),
        ({"memory.max": 1000}, 1),
        ({"cpu,cpuacct/cpu.cfs_quota_us": 200000, "cpu,cpuacct/cpu.cfs_period_us": 100000}, 2),
        ({"cpu,cpuacct/cpu.cfs_quota_us": -1, "cpu,cpuacct/cpu.cfs_period_us": 100000}, 64),
        ({"memory/old/memory.limit_in_bytes": GIB}, 2),
    ],
)
def test_jobs_are_bounded_by_cgroups_and_memory(tmp_path, monkeypatch, files, jobs):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setenv("MAX_JOBS", "100")
    files = files | {"proc/self/cgroup": "4:cpu,cpuacct:/old\n3:memory:/old\n0::/pod/app\n"}
    for name, text in files.items():
        file = tmp_path / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(str(text))
    assert job_limit(tmp_path) == jobs

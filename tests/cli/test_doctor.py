"""What `doctor`, `is_supported` and a call say of a GPU, a torch or a vLLM that falls short."""

import json

import pytest
import torch

import cake_jit
from cake_jit import cli
from cake_jit.families.gated_mlp import recipes
from cake_jit.integrations.vllm.parts import PARTS, TESTED_VERSIONS
from cake_jit.routing import devices

GPU = torch.device("cuda", 0)


@pytest.fixture
def pretend(monkeypatch):
    """One GPU, and a build of torch."""

    def pretend(capability, cuda="13.0", hip=None, built_for=("sm_80", "sm_90", "sm_100")):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        answers = {
            "is_available": True,
            "device_count": 1,
            "get_device_capability": capability,
            "get_device_name": "a GPU",
            "get_arch_list": list(built_for),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        devices._gpu.cache_clear()

    import tvm_ffi  # noqa: F401  # its import asks torch about the GPUs

    yield pretend
    devices._name.cache_clear()
    devices._gpu.cache_clear()


@pytest.fixture
def doctor(capsys, monkeypatch):
    def doctor(status=0):
        assert cli.main(["doctor", "--json"]) == status
        return json.loads(capsys.readouterr().out)

    monkeypatch.setattr("signal.signal", lambda *_: None)
    return doctor


def test_fp8_on_an_old_cublas(pretend, doctor):
    pretend((9, 0), cuda="12.8")
    with pytest.raises(
        cake_jit.ToolchainError, match=r"cuBLAS 12\.9 .* CUDA 12\.8; .*cu130"
    ) as call:
        recipes.recipe_for(GPU)
    assert cake_jit.is_supported(GPU, "gated_mlp.*", precision="fp8").reason == str(call.value)
    assert cake_jit.is_supported(GPU, "gated_mlp.*", precision="native")
    report = doctor()
    assert str(call.value) in report["warnings"]
    assert report["torch"] == {"build": "CUDA 12.8", "FP8 MLP on sm_90a": "no: cuBLAS is too old"}


@pytest.mark.parametrize(
    ("capability", "cuda", "recipe"),
    [
        ((9, 0), "12.9", recipes.BLOCKS),
        ((9, 0), "12.10", recipes.BLOCKS),
        ((10, 0), "12.8", recipes.MXFP8),
    ],
)
def test_fp8_on_a_cublas_that_has_it(pretend, capability, cuda, recipe):
    pretend(capability, cuda)
    assert recipes.recipe_for(GPU) is recipe
    assert cake_jit.is_supported(GPU, "gated_mlp.gate_up", precision="fp8", dtype="fp16")


def test_is_supported_checks_precision(pretend):
    pretend((8, 9))
    assert "needs Hopper" in cake_jit.is_supported(GPU, "gated_mlp.*", precision="fp8").reason
    assert "precision 'fp4'" in cake_jit.is_supported("cpu", precision="fp4").reason
    assert "unknown option" in cake_jit.is_supported("cpu", "rms_norm.*", precision="fp8").reason


@pytest.mark.parametrize(
    ("gpu", "words"),
    [
        ({"capability": (7, 5)}, "cuda:0 is sm_75; sm_80 or later is needed"),
        ({"capability": (13, 0)}, "cuda:0 is sm_130, .* no kernels for; upgrade cake_jit"),
        ({"capability": (9, 4), "cuda": None, "hip": "7.0"}, "ROCm is not supported"),
    ],
)
def test_a_gpu_with_no_kernels_is_refused(pretend, doctor, gpu, words):
    pretend(**gpu)
    with pytest.raises((ValueError, cake_jit.CakeJitError), match=words) as call:
        devices.target_of(GPU)
    assert cake_jit.is_supported(GPU).reason == str(call.value)
    assert doctor(status=1)["problems"] == [str(call.value)]


@pytest.mark.parametrize(
    ("built_for", "warns"),
    [(["sm_80", "sm_90"], True), (["sm_90", "compute_90"], False), (["sm_120"], False)],
)
def test_a_torch_with_no_kernels_for_the_gpu(pretend, doctor, built_for, warns):
    pretend((12, 1), built_for=built_for)
    assert (
        any("no kernels of its own for sm_121a" in each for each in doctor()["warnings"]) == warns
    )


def test_variables_that_name_no_tool(doctor, monkeypatch, tmp_path):
    (tmp_path / "libnvrtc.so.12").write_text("not a library")
    monkeypatch.setenv("CAKE_JIT_NVRTC", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", "/missing")
    report = doctor(status=1)
    assert f"no CUDA compiler runs with CAKE_JIT_NVRTC={tmp_path}" in report["problems"][0]
    assert "CUDA_HOME names /missing, which is not a folder" in report["warnings"]


@pytest.fixture
def vllm(monkeypatch, tmp_path):
    """Installs the metadata of a vLLM, and sets variables."""

    def vllm(version, **variables):
        folder = tmp_path / f"vllm-{version}.dist-info"
        folder.mkdir(exist_ok=True)
        (folder / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    for name in ("CAKE_JIT_VLLM", "VLLM_PLUGINS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("cake_jit.cli.doctor._devices", lambda report: None)  # the slow section
    return vllm


def test_the_plugin_is_off_by_default(vllm, doctor):
    vllm("0.1.0", VLLM_PLUGINS="")
    report = doctor()
    assert report["vllm"] == {"version": "0.1.0", "plugin": "off; CAKE_JIT_VLLM=1 turns it on"}
    assert not [each for each in report["warnings"] if "vLLM" in each]


@pytest.mark.parametrize(("value", "parts"), [("1", PARTS), ("MLP, norms", ["norms", "mlp"])])
def test_the_plugins_parts(vllm, doctor, value, parts):
    vllm(f"{TESTED_VERSIONS[0]}+cu130", CAKE_JIT_VLLM=value, VLLM_PLUGINS="other,cake_jit")
    report = doctor()
    assert report["vllm"]["plugin"] == ", ".join(parts)
    assert not [each for each in report["warnings"] if "vllm" in each.lower()]


def test_an_untested_vllm(vllm, doctor):
    vllm("9.0.0", CAKE_JIT_VLLM="1")
    assert any(each.endswith("and this is 9.0.0") for each in doctor()["warnings"])


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"CAKE_JIT_VLLM": "norms,expert"}, "CAKE_JIT_VLLM: unknown part 'expert'"),
        ({"CAKE_JIT_VLLM": "1", "VLLM_PLUGINS": "other"}, "VLLM_PLUGINS keeps the plugin out"),
        ({"CAKE_JIT_VLLM": "1", "VLLM_PLUGINS": ""}, "VLLM_PLUGINS keeps the plugin out"),
    ],
)
def test_variables_that_keep_the_plugin_off(vllm, doctor, variables, words):
    vllm(TESTED_VERSIONS[0], **variables)
    (problem,) = doctor(status=1)["problems"]
    assert words in problem


def test_a_checkout_that_is_not_installed(vllm, doctor, monkeypatch):
    vllm(TESTED_VERSIONS[0], CAKE_JIT_VLLM="1")
    monkeypatch.setattr("importlib.metadata.entry_points", lambda **_: ())
    (problem,) = doctor(status=1)["problems"]
    assert "vLLM cannot find the plugin" in problem


def test_the_plugin_without_vllm(vllm, doctor, monkeypatch):
    monkeypatch.setenv("CAKE_JIT_VLLM", "rope")
    monkeypatch.setattr("importlib.metadata.distributions", lambda **_: iter(()))
    assert doctor()["vllm"] == {"version": "not installed", "plugin": "rope"}

"""`cake-jit prewarm --vllm`. That its forms suffice is tested with vLLM, in tests/hosts."""

import json
import sys
import types

import pytest
from processes import python

from cake_jit import cli
from cake_jit.cli import prewarm as command
from cake_jit.routing.prewarm import Prewarmed
from cake_jit.textfile import MAX_BYTES, MAX_NESTING

DENSE = {"model_type": "qwen3", "dtype": "bfloat16", "hidden_act": "silu"}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
FP8, MOE = {"quantization_config": BLOCKS}, {"num_experts": 128}
FOR_ALL = {"rms_norm.fwd", "rms_norm.add_fwd", "rope.cache_fwd", "rope.plain_cache_fwd"}
FOR_ALL |= {"gated_mlp.gate_up", "gated_mlp.down"}
FOR_FP8 = {"rms_norm.add_fp8_block_fwd", "fp8_decode.linear", "fp8_gemm.linear", "fp8_gemm.gate_up"}
FOR_MOE = {"moe_route.fwd", "moe_experts.gate_up", "moe_experts.down"}
FOR_BOTH = {"fp8_decode.experts_gate_up", "fp8_gemm.experts_linear"}


@pytest.fixture
def prewarm(monkeypatch, capsys):
    """Gives the kernels that it would build for Hopper, or with `status` its message."""
    asked = []

    def note(units, *_):
        asked[:] = [unit for unit in units if unit.arch == "sm_90a"]
        return Prewarmed((), ())

    def prewarm(model, *arguments, status=0):
        found = cli.main(["prewarm", "--arch=9.0", "--vllm", str(model), *arguments])
        message = capsys.readouterr().err
        assert found == status, message
        return message if status else list(asked)

    monkeypatch.setattr(command, "prewarm_units", note)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return prewarm


@pytest.fixture
def saved(tmp_path):
    def saved(config, encoding="utf-8"):
        text = config if isinstance(config, str) else json.dumps(config, indent=2)
        (tmp_path / "config.json").write_text(text, encoding)
        return tmp_path / "config.json"

    return saved


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """The files that a mock of the hub has, by the model's name."""
    files = {}

    def hf_hub_download(name, file):
        if (name, file) not in files:
            raise OSError("404 Client Error")
        return str(files[name, file])

    module = types.SimpleNamespace(hf_hub_download=hf_hub_download)
    monkeypatch.setitem(sys.modules, "huggingface_hub", module)
    return files


def values(units, option):
    return {unit.options[option] for unit in units if option in unit.options}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, set()),
        ({"num_experts": 0, "quantization_config": None}, set()),
        (FP8, FOR_FP8),
        (MOE, FOR_MOE),
        ({"num_local_experts": 8}, FOR_MOE),
        ({"n_routed_experts": 256}, FOR_MOE),
        (FP8 | MOE, FOR_FP8 | FOR_MOE | FOR_BOTH),
        (FP8 | {"text_config": MOE, "vision_config": {}}, FOR_FP8 | FOR_MOE | FOR_BOTH),
    ],
)
def test_the_forms_follow_the_config(prewarm, saved, changes, expected):
    names = {unit.name for unit in prewarm(saved(DENSE | changes))}
    assert names & (FOR_ALL | FOR_FP8 | FOR_MOE | FOR_BOTH) == FOR_ALL | expected


def test_what_the_config_does_not_say_is_taken_both_ways(prewarm, saved):
    ropes = [unit for unit in prewarm(saved(DENSE)) if unit.name.startswith("rope.")]
    kinds = {(each.name, each.options["interleaved"], each.options["cache"]) for each in ropes}
    assert len(kinds) == 8


@pytest.mark.parametrize(
    ("config", "arguments", "expected"),
    [
        ({}, [], {"bf16"}),
        ({"dtype": "float32"}, [], {"bf16"}),
        ({"dtype": "float16"}, [], {"fp16"}),
        ({"torch_dtype": "float16"}, [], {"fp16"}),
        ({"text_config": {"dtype": "float16"}}, [], {"fp16"}),
        ({"dtype": "bfloat16"}, ["--option=dtype=fp16"], {"fp16"}),
        ({"dtype": "float16"}, ["--option=dtype=bf16,fp16"], {"bf16", "fp16"}),
    ],
)
def test_the_dtype(prewarm, saved, config, arguments, expected):
    units = prewarm(saved({"architectures": ["Qwen3ForCausalLM"]} | config), *arguments)
    assert values(units, "dtype") == expected


def test_gelu_is_built_only_for_a_model_that_names_it(prewarm, saved):
    assert values(prewarm(saved(DENSE)), "activation") == {"silu"}
    gemma = {"model_type": "gemma3", "text_config": {"hidden_activation": "gelu_pytorch_tanh"}}
    assert values(prewarm(saved(gemma)), "activation") == {"silu", "gelu", "gelu_tanh"}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_any_editors_encoding(prewarm, saved, encoding):
    assert prewarm(saved(DENSE | MOE, encoding)) == prewarm(saved(DENSE | MOE))


def test_a_file_its_folder_or_its_name_on_the_hub(prewarm, saved, hub):
    file = hub["owner/model", "config.json"] = saved(DENSE | MOE)
    assert prewarm(file) == prewarm(file.parent) == prewarm("owner/model")
    message = prewarm("owner/other", status=1)
    assert "owner/other is no file or folder" in message
    assert "404 Client Error" in message


def test_a_name_without_the_hubs_library(prewarm, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "huggingface_hub gave no config.json" in prewarm("owner/model", status=1)


def test_a_missing_file(prewarm, tmp_path):
    for model in (tmp_path, tmp_path / "config.json"):
        message = prewarm(model, status=1)
        assert str(tmp_path / "config.json") in message
        assert "cannot be read" in message


BAD_FILES = {
    "empty": ("", "is not JSON"),
    "YAML": ("model_type: qwen3", "is not JSON"),
    "a list": ("[]", "must hold a JSON object"),
    "a tokenizer's": ('{"bos_token": "<s>"}', "is not a model's config.json"),
    "deep": ('{"a":' * (MAX_NESTING + 1) + "1" + "}" * (MAX_NESTING + 1), "nests deeper"),
    "deeper than the stack": ("[" * 100_000, "nests deeper"),
    "large": (json.dumps(DENSE) + " " * MAX_BYTES, "is larger than the limit"),
}


@pytest.mark.parametrize(("text", "words"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_file_that_is_no_config(prewarm, saved, text, words):
    file = saved(text)
    message = prewarm(file, status=1)
    assert str(file) in message
    assert words in message


@pytest.mark.parametrize(
    "quantization",
    [
        {"quant_method": "awq", "bits": 4},
        {"quant_method": "fp8"},
        BLOCKS | {"weight_block_size": [1, 32]},
        BLOCKS | {"weight_block_size": 128},
        BLOCKS | {"quant_method": ["fp8"]},
    ],
)
def test_another_quantization(prewarm, saved, quantization):
    message = prewarm(saved(DENSE | {"quantization_config": quantization}), status=1)
    assert f"quantization, {quantization['quant_method']}, is not FP8 in blocks" in message


@pytest.mark.parametrize("value", [None, 0, "", [], {}, [[]]])
def test_values_of_the_wrong_type_count_as_absent(prewarm, saved, value):
    keys = ["dtype", "hidden_act", "text_config"] + ([] if value else ["num_experts"])
    assert prewarm(saved(DENSE | dict.fromkeys(keys, value))) == prewarm(saved(DENSE))


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("--form=rms_norm.*", "--vllm chooses the forms itself"),
        ("--from=usage.txt", "--vllm chooses the forms itself"),
        ("--option=interleaved=true", "--vllm chooses the forms itself"),
        ("--option=dtype=fp32", "choose bf16 or fp16"),
    ],
)
def test_flags_that_conflict(prewarm, saved, argument, words):
    assert words in prewarm(saved(DENSE), argument, status=1)


def test_check_names_what_is_missing_and_imports_no_torch(saved, empty_cache):
    code = """
        import sys
        from cake_jit import cli
        assert cli.main(sys.argv[1:]) == 1
        assert not {"torch", "vllm", "transformers"} & sys.modules.keys()
    """
    result = python(code, "prewarm", "--check", "--arch=9.0", "--vllm", saved(DENSE | FP8 | MOE))
    assert "--form fp8_decode.experts_gate_up" in result.stderr

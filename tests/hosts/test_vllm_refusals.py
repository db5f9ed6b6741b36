"""What the plugin leaves to vLLM: it says why, once, and the engine answers as it would have."""

import functools

import pytest
from hosts import vllm_runs
from hosts.vllm_plugin import MARKS, STOCK, counted, prewarmed, said

pytestmark = MARKS

NO_CREATE_MODEL = """
    from vllm.model_executor.model_loader import BaseModelLoader, DefaultModelLoader
    DefaultModelLoader.create_model = BaseModelLoader.create_model
    del BaseModelLoader.create_model
"""
REMOVED_NAME = """
    from vllm.model_executor.layers.fused_moe.oracle import fp8
    from vllm.model_executor.layers.quantization import get_quantization_config
    get_quantization_config("fp8")  # vLLM's own users of the name import it here
    del fp8.Fp8MoeBackend
"""
CHANGED_SIGNATURE = """
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
    old = FusedTopKRouter._compute_routing
    def compute(self, hidden_states, router_logits, indices_type, *, input_ids=None, bias=None):
        return old(self, hidden_states, router_logits, indices_type, input_ids=input_ids)
    FusedTopKRouter._compute_routing = compute
"""
VALUES_BEFORE_KEYS = """
    from vllm_on_cpu.attention import Impl
    old = Impl._keys_and_values
    Impl._keys_and_values = lambda self, cache: old(self, cache)[::-1]
"""
AMPERE = """
    from cake_jit.routing import devices
    devices.target_of = lambda device: devices.Target("sm_80", 0)
"""
SCALED_ATTENTION = """
    from vllm.model_executor.models.qwen3 import Qwen3Attention
    old = Qwen3Attention.forward
    def forward(self, positions, hidden_states):
        return old(self, positions, hidden_states) * 0.5
    Qwen3Attention.forward = forward
"""
CLAMPED_MLP = """
    from vllm.model_executor.models.qwen3 import Qwen3MLP
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_up_proj(x)[0].clamp(max=1)))[0]
    Qwen3MLP.forward = forward
"""
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [64, 64]}
SMALL_BLOCKS = {"hf_overrides": {"quantization_config": BLOCKS}, "load_format": "dummy"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """By family, a checkpoint and the variables that turn the plugin on."""

    @functools.cache
    def model(family):
        folder = vllm_runs.write_checkpoint(tmp_path_factory.mktemp(family), family)
        return folder, prewarmed(folder)

    return model


@functools.cache
def stock(folder, before="", **engine):
    return counted(folder, STOCK, before=before, **engine)


def assert_as_stock(found, expected):
    assert found.inspected[0]["launches"] == expected.inspected[0]["launches"]
    assert found.ids == expected.ids
    assert (found.prompt_logprobs, found.logprobs) == (expected.prompt_logprobs, expected.logprobs)


def test_without_the_variable_nothing_more_is_imported(model):
    found = stock(model("qwen3")[0])
    entry_point = ["cake_jit", "cake_jit.integrations", "cake_jit.integrations.vllm"]
    assert found.inspected[0]["modules"] == entry_point
    assert "cake_jit" not in found.log


def test_a_list_takes_only_its_parts(model):
    folder, env = model("qwen3")
    found = counted(folder, env | {"CAKE_JIT_VLLM": "mlp, Rope"})
    assert said(found.log) == ["cake_jit takes over in Qwen3ForCausalLM: rope (2), mlp (2)."]
    assert found.inspected[0]["launches"] == {"rope.cache_fwd": 2, "gated_act.fwd": 2}


# The family, the variable, what changes vLLM but not its results, and the plugin's words.
SAME_RESULTS = {
    "misspelt": ("qwen3", "norms,rop", "", "unknown part 'rop'"),
    "Ampere": ("qwen3", "1", AMPERE, "this GPU is sm_80"),
    "no hook": ("qwen3", "1", NO_CREATE_MODEL, "hooks differ (AttributeError: its loader has no"),
    "removed name": ("qwen3_moe", "experts", REMOVED_NAME, "hooks differ (ImportError"),
    "signature": ("qwen3_moe", "routing", CHANGED_SIGNATURE, "indices_type, input_ids, bias"),
    "cache layout": ("qwen3", "rope", VALUES_BEFORE_KEYS, "lays out its cache in another way"),
}


@pytest.mark.parametrize(
    ("family", "parts", "before", "words"), SAME_RESULTS.values(), ids=SAME_RESULTS
)
def test_a_host_that_it_does_not_know(model, family, parts, before, words):
    folder, env = model(family)
    found = counted(folder, env | {"CAKE_JIT_VLLM": parts}, before=before)
    (line,) = said(found.log)
    assert line.count(words) == 1
    assert_as_stock(found, stock(folder))


def test_the_other_parts_go_on_without_one(model):
    folder, env = model("qwen3_moe")
    found = counted(folder, env, before=REMOVED_NAME)
    (line,) = said(found.log)
    assert "norms (9), rope (2), linear (5), routing (2). It leaves experts to vLLM" in line
    launches = found.inspected[0]["launches"]
    assert (launches["moe_route.fwd"], launches.get("moe_rows.sort")) == (2, None)


def test_modules_that_compute_something_more(model):
    (folder, env), before = model("qwen3"), SCALED_ATTENTION + CLAMPED_MLP
    found = counted(folder, env | {"CAKE_JIT_VLLM": "rope,mlp"}, before=before)
    (line,) = said(found.log)
    assert "leaves rope (2) to vLLM: Qwen3Attention does more than" in line
    assert "leaves mlp (2) to vLLM: Qwen3MLP does more than" in line
    assert_as_stock(found, stock(folder, before))


def test_kernels_that_were_not_prebuilt(model, tmp_path):
    folder, env = model("qwen3")
    found = counted(folder, env | {"CAKE_JIT_CACHE_DIR": tmp_path})
    (line,) = said(found.log)
    assert "Qwen3ForCausalLM: nothing" in line
    assert "cake-jit prewarm" in found.log
    assert_as_stock(found, stock(folder))


@pytest.mark.parametrize(
    ("engine", "variables", "words"),
    [
        ({"enable_lora": True}, {}, "LoRA is on"),
        (SMALL_BLOCKS, {}, "is not FP8 in blocks of 128 x 128"),
        ({}, {"VLLM_BATCH_INVARIANT": 1}, "the batch-invariant mode is on"),
        ({"dtype": "float32"}, {}, "its dtype is torch.float32"),
    ],
    ids=["LoRA", "quantization", "batch-invariant", "FP32"],
)
def test_a_mode_that_it_does_not_serve(model, engine, variables, words):
    folder, env = model("qwen3")
    expected = counted(folder, STOCK | variables, **engine)
    found = counted(folder, env | variables, **engine)
    (line,) = said(found.log)
    assert line.startswith("cake_jit leaves Qwen3ForCausalLM to vLLM")
    assert words in line
    assert_as_stock(found, expected)

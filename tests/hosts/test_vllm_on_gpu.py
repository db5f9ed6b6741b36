"""vLLM's engine on a GPU, with and without the plugin, against transformers in FP32.

It needs vLLM in this Python. Qwen3's models have their real widths, and two layers.
"""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from hosts import vllm_runs

pytestmark = [pytest.mark.hosts, pytest.mark.gpu]

QWEN3_8B = {"hidden_size": 4096, "intermediate_size": 12288}
QWEN3_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
QWEN3_30B = {"hidden_size": 2048, "moe_intermediate_size": 768}
QWEN3_30B |= {"num_attention_heads": 32, "num_key_value_heads": 4}
QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8}
MISTRAL = {"architectures": ["MistralForCausalLM"], "sliding_window": None}

# All but one prompt end at the limit in turn, so the batch shrinks from 20 to 1.
LIMIT, NEW_TOKENS = 128, 80
LENGTHS = [5, *range(LIMIT - 76, LIMIT, 4)]
COMPILED = {"enforce_eager": False, "max_model_len": LIMIT, "max_num_seqs": 32}
COMPILED |= {"max_num_batched_tokens": 2048, "gpu_memory_utilization": 0.03}
COMPILED |= {"kv_cache_memory_bytes": 128 << 20}

ROPE, EXPERTS = "rope.cache_fwd", "moe_route.fwd"
FP8_NORM, FP8_MLP = "rms_norm.add_fp8_block_fwd", "fp8_decode.gate_up"
# The family, its changes, whether it is in FP8, the engine's arguments, and forms that must run.
CASES = {
    "8B FP8": ("qwen3", QWEN3_8B, True, {}, [ROPE, FP8_NORM, FP8_MLP, "fp8_decode.linear"]),
    "30B BF16": ("qwen3_moe", QWEN3_30B, False, {}, [ROPE, EXPERTS, "moe_experts.gate_up"]),
    "30B FP8": ("qwen3_moe", QWEN3_30B, True, {}, [EXPERTS, "fp8_decode.experts_gate_up"]),
    "Llama FP8": ("llama", {}, True, {}, [FP8_NORM, FP8_MLP]),
    "FP8 cache": ("qwen3", {}, False, {"kv_cache_dtype": "fp8"}, [ROPE, "gated_mlp.gate_up"]),
    "eager Mistral": (
        "llama",
        MISTRAL,
        False,
        {"enforce_eager": True, "attention_backend": "TRITON_ATTN"},
        ["rope.plain_cache_fwd", "rms_norm.add_fwd"],
    ),
}


@torch.no_grad()
def errors(reference, prompts, generated):
    """How far the log-probabilities are from the reference's, in prefill and in decode."""
    of_prompts, of_answers = [], []
    for i, prompt in enumerate(prompts):
        ids = torch.tensor(prompt + generated.ids[i], device="cuda")
        exact = reference(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        found = torch.tensor(generated.prompt_logprobs[i] + generated.logprobs[i])
        distance = (found - exact.cpu()).abs()
        of_prompts.append(distance[: len(prompt) - 1])
        of_answers.append(distance[len(prompt) - 1 :])
    return torch.cat(of_prompts), torch.cat(of_answers)


@pytest.mark.parametrize(("family", "changes", "fp8", "engine", "forms"), CASES.values(), ids=CASES)
def test_log_probabilities_are_as_close_as_vllms(tmp_path, family, changes, fp8, engine, forms):
    pytest.importorskip("vllm")
    draws = torch.Generator().manual_seed(0)
    prompts = [torch.randint(vllm_runs.VOCABULARY, [n], generator=draws).tolist() for n in LENGTHS]
    served = vllm_runs.write_checkpoint(tmp_path / "served", family, fp8=fp8, **changes)
    record = tmp_path / "usage.txt"

    def generate(parts):
        env = {"CAKE_JIT_VLLM": parts, "CAKE_JIT_RECORD": record}
        return vllm_runs.generate(served, prompts, tokens=NEW_TOKENS, env=env, **COMPILED | engine)

    with ThreadPoolExecutor() as pool:
        runs = pool.map(generate, [None, "1"])
        exact = vllm_runs.write_checkpoint(tmp_path / "exact", family, **changes) if fp8 else served
        reference = transformers.AutoModelForCausalLM.from_pretrained(exact).cuda().float()
        stock, ours = runs
    ran = re.findall(r"(?m)^\w+\.\w+", record.read_text())
    shutil.rmtree(tmp_path)

    assert "cake_jit takes over" not in stock.log
    assert set(forms) <= set(ran), ours.log
    theirs, found = (errors(reference, prompts, each) for each in (stock, ours))
    # There are about 1700 tokens of prefill and 800 of decode. The few that a router nearly sends
    # to another expert rule a mean, so that is the noisier figure.
    for average, bound in (torch.median, 1.15), (torch.mean, 1.3):
        for phase, vllms, own in zip(("prefill", "decode"), theirs, found, strict=True):
            print(
                f"{phase} {average.__name__}: {average(own):.4f}, and vLLM's {average(vllms):.4f}"
            )
            assert average(own) <= bound * average(vllms) < 0.5

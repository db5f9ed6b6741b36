"""Small models in vLLM's engine, with and without the plugin, against transformers in FP32.

Compiling is forbidden throughout, and the cache holds only what `prewarm --vllm` built.
"""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from hosts import vllm_runs
from hosts.vllm_plugin import COMPILED, MARKS, MISTRAL, STOCK, counted, forms_in, prewarmed, said

pytestmark = MARKS

_draws = torch.Generator().manual_seed(0)
PROMPTS = [
    torch.randint(vllm_runs.VOCABULARY, [length], generator=_draws).tolist()
    for length in (5, 128, 150, 177, 192, 201, 215, 224)
]
NEW_TOKENS = 32
TP = {"tensor_parallel_size": 2}
EP = {"enable_expert_parallel": True}

# The launches of one pass through two layers. On the CPU, torch multiplies between them.
NORM, ADD_NORM = "rms_norm.fwd", "rms_norm.add_fwd"
FP8_NORM, FP8_ADD_NORM = "rms_norm.fp8_block_fwd", "rms_norm.add_fp8_block_fwd"
QUANTIZE = "gated_act.fp8_block_quantize_row"
NORMS = {NORM: 1, ADD_NORM: 4}
ROPE, PLAIN_ROPE = {"rope.cache_fwd": 2}, {"rope.plain_cache_fwd": 2}
VLLMS_ROPE = {"vllm.cache_write": 2}
BF16 = {"linear": 4, "gated_act.fwd": 2}
FP8 = {QUANTIZE: 2, "gated_act.fp8_block_fwd_row": 2}  # the quantizer is that of o_proj
QUANTIZING_NORMS = {FP8_NORM: 1, FP8_ADD_NORM: 3, ADD_NORM: 1}
QUANTIZERS = {QUANTIZE: 4}  # of qkv_proj and gate_up_proj, where no norm does it
EXPERTS = {"linear": 2, "moe_route.fwd": 2}
EXPERTS |= {"moe_rows.sort": 2, "moe_rows.gather": 2, "moe_rows.combine": 2}
# The router reads the second norm's result in 16 bits.
NORMS_OF_FP8_EXPERTS = {FP8_NORM: 1, FP8_ADD_NORM: 1, ADD_NORM: 3, QUANTIZE: 2}

# The family, whether it is in FP8, the engine's arguments, and the launches.
CASES = {
    "Qwen3": ("qwen3", False, {}, [NORMS, ROPE, BF16]),
    "Qwen3 FP8 compiled": ("qwen3", True, COMPILED, [QUANTIZING_NORMS, ROPE, FP8]),
    "Qwen3 FP8 TP": ("qwen3", True, TP, [NORMS, QUANTIZERS, ROPE, FP8]),
    "MoE compiled": ("qwen3_moe", False, COMPILED, [ROPE, BF16, EXPERTS]),
    "MoE TP": ("qwen3_moe", False, TP, [NORMS, ROPE, BF16, EXPERTS]),
    "MoE FP8 compiled EP": (
        "qwen3_moe",
        True,
        COMPILED | TP | EP,
        [NORMS_OF_FP8_EXPERTS, ROPE, FP8, EXPERTS],
    ),
    "Mistral TP": ("mistral", False, TP, [NORMS, PLAIN_ROPE, BF16]),
    "Mistral FP8": ("mistral", True, {}, [NORMS, QUANTIZERS, PLAIN_ROPE, FP8]),
    "Llama": ("llama", False, {}, [{NORM: 5}, VLLMS_ROPE, BF16]),
    "Llama FP8 compiled": ("llama", True, COMPILED, [QUANTIZING_NORMS, VLLMS_ROPE, FP8]),
}


def checkpoint(folder, family, fp8=False):
    if family == "mistral":
        return vllm_runs.write_checkpoint(folder, "llama", fp8=fp8, **MISTRAL)
    return vllm_runs.write_checkpoint(folder, family, fp8=fp8)


@torch.no_grad()
def errors(reference, generated):
    """The mean distance of the log-probabilities from the reference's, in prefill and in decode.

    Tokens that a router nearly sends to another expert are left out: a few would rule the mean.
    """
    of_prompts, of_answers = [], []
    for i, prompt in enumerate(PROMPTS):
        ids = torch.tensor(prompt + generated.ids[i])
        routed = {"output_router_logits": True} if hasattr(reference.config, "num_experts") else {}
        output = reference(ids[None], **routed)
        exact = output.logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        found = torch.tensor(generated.prompt_logprobs[i] + generated.logprobs[i])
        distance = (found - exact).abs()
        for logits in output.get("router_logits", ()):
            best = logits[:-1].topk(reference.config.num_experts_per_tok + 1).values
            distance[best[:, -2] - best[:, -1] < 0.1] = torch.nan
        of_prompts.append(distance[: len(prompt) - 1])
        of_answers.append(distance[len(prompt) - 1 :])
    return [torch.cat(each).nanmean().item() for each in (of_prompts, of_answers)]


def assert_as_close(folder, family, ours, stock):
    exact = checkpoint(folder / "exact", family)
    reference = transformers.AutoModelForCausalLM.from_pretrained(exact, dtype=torch.float32)
    found, theirs = errors(reference, ours), errors(reference, stock)
    print(f"mean errors of vLLM {theirs}, and with the plugin {found}")
    assert max(theirs) < 0.5  # else the reference is of another model
    # Each mean has sampling noise: there are 1284 tokens of prefill, and 256 of decode.
    assert found[0] <= 1.1 * theirs[0]
    assert found[1] <= 1.3 * theirs[1]


@pytest.mark.parametrize(("family", "fp8", "engine", "launches"), CASES.values(), ids=CASES)
def test_our_kernels_run_and_are_as_close_as_vllms(tmp_path, family, fp8, engine, launches):
    model = checkpoint(tmp_path / "served", family, fp8)
    graphs = {"VLLM_CACHE_ROOT": tmp_path / "graphs"}  # which vLLM alone then must not take
    ours, stock = (
        counted(model, env | graphs, PROMPTS, tokens=NEW_TOKENS, **engine)
        for env in (prewarmed(model), STOCK)
    )
    assert len(said(ours.log)) == len(ours.inspected) == engine.get("tensor_parallel_size", 1)
    for worker, plain in zip(ours.inspected, stock.inspected, strict=True):
        assert worker["launches"] == sum(map(Counter, launches), Counter()), said(ours.log)
        assert worker["heads"] >= NEW_TOKENS
        assert not worker["loaded_late"]
        assert {name.partition(".")[0] for name in plain["launches"]} == {"vllm"}
        assert worker["pieces"] == plain["pieces"] == (5 if "compilation_config" in engine else 0)
        assert bool(worker["compiled"]) == bool(plain["compiled"]) == bool(plain["pieces"])
    assert_as_close(tmp_path, family, ours, stock)


def test_the_plugin_and_its_parts_are_in_the_compile_caches_key(tmp_path):
    model = vllm_runs.write_checkpoint(tmp_path / "model", num_hidden_layers=1)
    plugin, graphs = prewarmed(model), {"VLLM_CACHE_ROOT": tmp_path / "graphs"}
    stock, cold, warm, fewer = (
        counted(model, env | graphs, **COMPILED)
        for env in (STOCK, plugin, plugin, plugin | {"CAKE_JIT_VLLM": "mlp"})
    )
    workers = [each.inspected[0] for each in (stock, cold, warm, fewer)]
    assert [bool(each["compiled"]) for each in workers] == [True, True, False, True]
    expected = {"rope.cache_fwd": 1, "linear": 2, "gated_act.fwd": 1}
    assert workers[1]["launches"] == workers[2]["launches"] == expected
    assert workers[3]["launches"] == {"vllm.cache_write": 1, "gated_act.fwd": 1}
    assert (warm.ids, warm.logprobs) == (cold.ids, cold.logprobs)


def answers_of(url):
    def answer(prompt):
        body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True}
        body |= {"logprobs": 0, "prompt_logprobs": 0}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        (choice,) = vllm_runs.ask(f"{url}/v1/completions", body)["choices"]
        steps = zip(prompt[1:], choice["prompt_logprobs"][1:], strict=True)
        of_prompt = [step[str(token)]["logprob"] for token, step in steps]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"], of_prompt

    with ThreadPoolExecutor(len(PROMPTS)) as pool:  # at once, so that both ranks get some
        return vllm_runs.Generated(*zip(*pool.map(answer, PROMPTS), strict=True), None, "")


def test_data_and_expert_parallelism(tmp_path):
    model, record = checkpoint(tmp_path / "served", "qwen3_moe", fp8=True), tmp_path / "usage.txt"
    env, engine = prewarmed(model) | {"CAKE_JIT_RECORD": record}, EP | {"data_parallel_size": 2}
    with vllm_runs.serve(model, "--skip-tokenizer-init", env=env, **engine) as (url, log):
        ours = answers_of(url)
    first, second = said(log.read_text())
    assert first == second
    assert first.endswith("routing (2), experts (2).")
    assert {"moe_route.fwd", "moe_rows.sort", "moe_rows.combine"} <= forms_in(record)
    stock = vllm_runs.generate(model, PROMPTS, tokens=NEW_TOKENS, env=STOCK)
    assert_as_close(tmp_path, "qwen3_moe", ours, stock)

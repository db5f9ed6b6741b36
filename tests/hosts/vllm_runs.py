"""Runs the real vLLM in other processes, and writes small checkpoints for it.

Where this Python has no vLLM, it is that of `scripts/setup-vllm`, on the platform `vllm_on_cpu`.
`TEST_VLLM_VERSION` names another version that the script has installed.
"""

import atexit
import contextlib
import dataclasses
import functools
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
import urllib.request
from pathlib import Path

import torch
from safetensors.torch import save_file

HERE = Path(__file__).resolve().parent
ON_CPU = importlib.util.find_spec("vllm") is None
INSTALLED = HERE.parents[1] / f".venv/vllm-{os.environ.get('TEST_VLLM_VERSION', '0.35.0')}"
PYTHON = str(INSTALLED / "bin/python") if ON_CPU else sys.executable
COMMAND = (PYTHON, "-P", str(HERE / "vllm_process.py"))
TIMEOUT = 600

VOCABULARY = 512
# Of lengths that end within a block of the cache, at its end, and in a later one.
PROMPTS = [[(7 * i * i + 31 * i + n) % VOCABULARY for i in range(n)] for n in (5, 16, 43)]
ENGINE = {
    "enforce_eager": True,
    "max_model_len": 256,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 256,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.2,
}
_READ_ON_IMPORT = ("PYTHON", "OMP_", "TORCH_LOGS", "VLLM_LOGGING", "VLLM_CONFIGURE_LOGGING")
_forking = threading.Lock()


def environment(changes=None):
    """For `PYTHON`: this process's, kept on loopback. A variable that is None is removed."""
    ours = {
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_CACHE_ROOT": _scratch() / "cache",
        "VLLM_RPC_BASE_PATH": _scratch(),
        "PYTHONUNBUFFERED": "1",
    }
    if ON_CPU:  # OpenMP's threads do not survive a fork
        ours |= {"OMP_NUM_THREADS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
        ours["PYTHONDONTWRITEBYTECODE"] = None  # only what is imported is ever compiled
    merged = {**os.environ, **ours, **(changes or {})}
    return {name: str(value) for name, value in merged.items() if value is not None}


@dataclasses.dataclass
class Generated:
    """A list for each prompt. Log-probabilities are of its tokens, less the prompt's first."""

    ids: list
    logprobs: list
    prompt_logprobs: list
    inspected: list | None
    log: str = dataclasses.field(repr=False)


def generate(
    model,
    prompts=PROMPTS,
    *,
    tokens=8,
    env=None,
    before="",
    watch="",
    inspect="",
    fresh=False,
    **engine,
):
    """Greedy answers of `vllm.LLM(model, **engine)`. Fails with the log if there are none.

    `before` is code that runs before the engine starts. Each worker runs `watch` before the prompts
    and `inspect` after them. Those two share their names, see `model` and `worker`, and the second
    sets `result`.
    """
    request = {
        "engine": {"model": str(model), "skip_tokenizer_init": True, **ENGINE, **engine},
        "prompts": prompts,
        "sampling": {"max_tokens": tokens, "temperature": 0, "logprobs": 0, "prompt_logprobs": 0},
        "before": textwrap.dedent(before),
        "watch": textwrap.dedent(watch),
        "inspect": textwrap.dedent(inspect),
    }
    request["sampling"] |= {"ignore_eos": True, "detokenize": False}
    folder = Path(tempfile.mkdtemp(dir=_scratch()))
    asked, result = folder / "request.json", folder / "result.json"
    asked.write_text(json.dumps(request))
    ours = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
    command = [*COMMAND, "generate", asked, result]
    with _started(command, ours | (env or {}), fresh, result.exists) as log:
        return Generated(**json.loads(result.read_text()), log=log.read_text())


def serve(model, *arguments, env=None, fresh=False, **engine):
    """A context that gives the URL of a healthy `vllm serve`, and the path of its log."""
    return served_by([*COMMAND, "serve", model, *arguments], env=env, fresh=fresh, **engine)


@contextlib.contextmanager
def served_by(command, *, env=None, fresh=False, **engine):
    """As `serve`, for any command that takes the flags of `vllm serve`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    engine = {"api_server_count": 1, **ENGINE, **engine}  # each further one imports vLLM anew
    flags = [_flag(name, value) for name, value in engine.items()]
    command = [*command, "--host=127.0.0.1", f"--port={port}", *flags]
    with _started(command, env or {}, fresh, lambda: _is_healthy(url)) as log:
        yield url, log


def ask(url, body=None):
    """The JSON that a GET returns, or with a body a POST."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=TIMEOUT) as response:
        return json.loads(response.read() or "null")


def _is_healthy(url):
    try:
        ask(f"{url}/health")
    except OSError:
        return False
    return True


def _flag(name, value):
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"


@contextlib.contextmanager
def _started(command, changes, fresh, is_ready):
    """Unless `fresh`, a process on the CPU is forked from one that has imported vLLM."""
    command, env = tuple(map(str, command)), environment(changes)
    fresh = fresh or command[: len(COMMAND)] != COMMAND
    log = Path(tempfile.mkdtemp(dir=_scratch()), "vllm.log")
    with log.open("a") as file:
        if fresh or not ON_CPU or any(name.startswith(_READ_ON_IMPORT) for name in changes):
            process = subprocess.Popen(
                command, env=env, stdout=file, stderr=file, start_new_session=True
            )
            pid = process.pid
        else:
            process, pid = None, _fork(command[len(COMMAND) :], env, log)
    try:
        deadline = time.monotonic() + TIMEOUT
        while not is_ready():
            ended = process.poll() is not None if process else not Path(f"/proc/{pid}").exists()
            if (ended and not is_ready()) or time.monotonic() > deadline:
                raise RuntimeError(f"vLLM {'ended' if ended else 'timed out'}:\n{log.read_text()}")
            time.sleep(0.05)
        yield log
    finally:
        _kill_group(pid)
        if process:
            process.wait()


def _kill_group(leader):
    """Spares multiprocessing's tracker, which frees the shared memory of the rest and then ends."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGSTOP)
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.getpgid(int(folder.name)) == leader:
                    spared = b"resource_tracker" in (folder / "cmdline").read_bytes()
                    os.kill(int(folder.name), signal.SIGCONT if spared else signal.SIGKILL)


def _fork(arguments, env, log):
    with _forking:
        parent = _fork_server()
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([arguments, env, str(log)]), file=parent.stdin, flush=True)
        answer = parent.stdout.readline()
    assert answer, (_scratch() / "fork.log").read_text()
    return int(answer)


@functools.cache
def _fork_server():
    assert Path(PYTHON).exists(), "vLLM is not installed; run scripts/setup-vllm"
    env, pipes = environment(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (_scratch() / "fork.log").open("w") as log:
        process = subprocess.Popen([*COMMAND, "fork"], env=env, stderr=log, text=True, **pipes)
    print(json.dumps(env), file=process.stdin, flush=True)
    atexit.register(process.communicate)
    return process


@functools.cache
def _scratch():
    folder = tempfile.TemporaryDirectory(prefix="vllm-", ignore_cleanup_errors=True)
    atexit.register(folder.cleanup)
    return Path(folder.name)


def write_checkpoint(folder, family="qwen3", *, fp8=False, **changes):
    """Random weights of a "qwen3", "qwen3_moe" or "llama", with `changes` to its config.

    With `fp8`, the same weights in blocks of 128 by 128, as Qwen's FP8 checkpoints hold them.
    """
    name = {"qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe", "llama": "Llama"}[family]
    config = {
        "architectures": [f"{name}ForCausalLM"],
        "model_type": family,
        "dtype": "bfloat16",
        "vocab_size": VOCABULARY,
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 2048,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
        "tie_word_embeddings": False,
    }
    if family == "qwen3_moe":
        config |= {"num_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True}
        config |= {"moe_intermediate_size": 256}
    config |= changes
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, shape in _shapes(config):
        weight = _random(name, shape, generator).bfloat16()
        if fp8 and name.endswith("_proj"):
            weight, tensors[f"{name}.weight_scale_inv"] = _in_fp8_blocks(weight)
        tensors[f"{name}.weight"] = weight
    if fp8:
        config["quantization_config"] = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": [
                name for name, _ in _shapes(config) if name.endswith(("lm_head", ".gate"))
            ],
        }
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def _shapes(config):
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = (config[f"num_{kind}_heads"] * head for kind in ("attention", "key_value"))
    layer = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    layer |= {"self_attn.q_proj": (queries, hidden), "self_attn.o_proj": (hidden, queries)}
    layer |= {"self_attn.k_proj": (keys, hidden), "self_attn.v_proj": (keys, hidden)}
    if config["model_type"] != "llama":
        layer |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    mlps, width = ["mlp"], config["intermediate_size"]
    if experts := config.get("num_experts"):
        mlps, width = [f"mlp.experts.{i}" for i in range(experts)], config["moe_intermediate_size"]
        layer["mlp.gate"] = (experts, hidden)
    for mlp in mlps:
        layer |= {f"{mlp}.gate_proj": (width, hidden), f"{mlp}.up_proj": (width, hidden)}
        layer[f"{mlp}.down_proj"] = (hidden, width)

    yield "model.embed_tokens", (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        yield from ((f"model.layers.{index}.{name}", shape) for name, shape in layer.items())
    yield "model.norm", (hidden,)
    if not config["tie_word_embeddings"]:
        yield "lm_head", (config["vocab_size"], hidden)


def _random(name, shape, generator):
    if len(shape) == 1:
        return 0.5 + torch.rand(shape, generator=generator)
    weight = torch.randn(shape, generator=generator)
    if name.endswith("embed_tokens"):
        return weight
    if name.endswith("_proj"):  # blocks of unlike sizes, so that a misplaced scale shows
        sizes = 0.5 + torch.rand([-(-each // 128) for each in shape], generator=generator)
        weight *= sizes.repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]
    return weight * shape[1] ** -0.5 * (1 if name.endswith("_proj") else 2)


def _in_fp8_blocks(weight):
    blocks = weight.float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    return (blocks / scales).view(weight.shape).to(torch.float8_e4m3fn), scales[:, 0, :, 0]

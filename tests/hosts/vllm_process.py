"""What `vllm_runs` starts in vLLM's Python.

usage: vllm_process.py generate REQUEST RESULT | serve ARGUMENT... | fork
"""

import gc
import importlib
import json
import os
import runpy
import signal
import sys
from pathlib import Path

PRELOADED = (
    "vllm_on_cpu.worker",
    "vllm.entrypoints.llm",
    "vllm.entrypoints.cli.serve",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.models.qwen3",
    "vllm.model_executor.models.qwen3_moe",
    "vllm.v1.worker.cpu.standalone_model_runner",
    "vllm.compilation.backends",
    "torch._inductor.compile_fx",
)


def generate(request, result):
    from vllm import LLM, SamplingParams

    request = json.loads(Path(request).read_text())
    exec(request["before"], {})
    llm = LLM(**request["engine"])
    if request["watch"]:
        llm.collective_rpc(_inspector(request["watch"]))
    prompts = [{"prompt_token_ids": each} for each in request["prompts"]]
    outputs = llm.generate(prompts, SamplingParams(**request["sampling"]), use_tqdm=False)
    answers = [each.outputs[0] for each in outputs]
    found = {
        "ids": [list(each.token_ids) for each in answers],
        "logprobs": [_chosen(each.token_ids, each.logprobs) for each in answers],
        "prompt_logprobs": [_chosen(o.prompt_token_ids, o.prompt_logprobs) for o in outputs],
        "inspected": None,
    }
    if request["inspect"]:
        found["inspected"] = llm.collective_rpc(_inspector(request["inspect"]))
    Path(f"{result}.part").write_text(json.dumps(found))
    os.rename(f"{result}.part", result)


def _chosen(ids, steps):
    return [step[token].logprob for token, step in zip(ids, steps or [], strict=False) if step]


def _inspector(code):
    def inspect(worker):
        names = vars(worker).setdefault("test_names", {"worker": worker})
        names["model"] = worker.get_model()
        exec(code, names)
        return names.get("result")

    return inspect


def serve(*arguments):
    sys.argv = ["vllm", "serve", *arguments]
    runpy.run_module("vllm.entrypoints.cli.main", run_name="__main__")


def fork():
    """Imports vLLM once, then forks for each line of the input and answers with the child's id."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    assert "cake_jit" not in sys.modules
    # vLLM would import everything again, in a new Python, to read a model class's attributes.
    sys.modules["vllm.model_executor.models.registry"]._run_in_subprocess = lambda read: read()
    added = dict(os.environ.items() - json.loads(input()).items())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        sys.stdout.flush()
        if child := os.fork():
            print(child, file=answers)
            continue
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        answers.close()
        arguments, env, log = json.loads(line)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for descriptor in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
        os.environ.clear()
        os.environ.update(added | env)
        return main(*arguments)
    return os._exit(0)


def main(command, *arguments):
    {"generate": generate, "serve": serve, "fork": fork}[command](*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])

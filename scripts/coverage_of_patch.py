"""Patches a small copy of every causal model of transformers, and prints what is left to PyTorch.

Each is built on the `meta` device with two layers. `--run` also shrinks it, and compares a training
step on the CPU with the unpatched model's.
"""

import argparse
import collections
import copy
import fnmatch
import inspect
import logging
import re
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import cake_jit

MOST_WEIGHTS = 30e6  # of a model that is run
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "vocab_size": 128,
    "pad_token_id": 0,
    "num_experts": 8,
    "num_local_experts": 8,
    "n_routed_experts": 8,
    "n_group": 1,
    "topk_group": 1,
    "chunk_size": 8,
    "mamba_chunk_size": 8,
}
KINDS = {
    "RoPE": lambda module: re.search(r"rotary_(pos_)?emb|_rope\b", " ".join(names_in(module))),
    "gated norm": lambda module: re.search("Norm.*Gated|Gated.*Norm", type(module).__name__),
    "LayerNorm": lambda module: type(module).__name__.endswith(("LayerNorm", "LayerNorm1P")),
    "RMSNorm": lambda module: "RMSNorm" in type(module).__name__,
    "MLP": lambda module: re.search("(MLP|Mlp|FeedForward|FFN)$", type(module).__name__),
    "experts": lambda module: type(module).__name__.endswith("Experts"),
    "router": lambda module: re.search("Top[kK]Router$", type(module).__name__),
}


def names_in(module):
    """What attention's `forward` mentions."""
    if "Attention" not in type(module).__name__ or "Rotary" in type(module).__name__:
        return ()
    return inspect.unwrap(type(module).forward).__code__.co_names


def build(name, sizes, device):
    default = transformers.AutoConfig.for_model(name)
    text = default.get_text_config()
    has_list = any(isinstance(each, list) and len(each) > 4 for each in vars(text).values())
    sizes = sizes if has_list else sizes | {"num_hidden_layers": 2}
    changes = {
        key: size for key, size in sizes.items() if key in vars(text) or key in text.attribute_map
    }
    if text is default:
        config = transformers.AutoConfig.for_model(name, **changes)
    else:
        config = default
        text.update(changes)
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config)


def left_in(model, report):
    """For each kind of module that was not patched, nor a child of it, one example's reason."""
    left = {}
    for name, module in model.named_modules():
        kind = next((kind for kind, is_one in KINDS.items() if is_one(module)), None)
        children = [f"{name}.{child}" for child, _ in module.named_children()]
        covering = [name] if kind == "RoPE" else [name, *children]
        if "moe_experts" in report.patched.get(name.rpartition(".")[0], ""):
            continue  # the block around it does its work
        if kind and not any(each in report.patched for each in covering):
            reasons = (report.skipped[each] for each in covering if each in report.skipped)
            left.setdefault(kind, f"{type(module).__name__}: {next(reasons, 'not a candidate')}")
    return left


def step(model):
    tokens = torch.arange(3, 35).view(2, 16)
    torch.manual_seed(0)
    logits = model(input_ids=tokens, use_cache=False).logits
    logits.square().mean().backward()
    grads = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    return logits.detach(), torch.cat(grads)


def error(found, expected):
    """The larger of the logits' and the gradients'."""
    return max(float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True))


def agrees(name):
    """None if it cannot be run small."""
    try:
        if build(name, SMALL, "meta").num_parameters() > MOST_WEIGHTS:
            return None
        eager = build(name, SMALL, "cpu").float()
        patched = copy.deepcopy(eager)
        expected = step(eager)
    except Exception:  # not every configuration can be shrunk this way
        return None
    cake_jit.patch(patched)
    found = step(patched)
    if error(found, expected) <= 1e-4:
        return True
    eager.zero_grad()
    exact = step(eager.double())  # the unpatched model may be that sensitive to rounding too
    return error(found, exact) <= 2 * error(expected, exact)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["*"], metavar="GLOB", help="of model types")
    parser.add_argument("--run", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    counts, wrong = collections.Counter(), []
    for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        if not any(fnmatch.fnmatch(name, each) for each in args.models):
            continue
        try:
            model = build(name, {}, "meta")
        except Exception:  # its default configuration is incomplete, or it needs another package
            counts["could not be built"] += 1
            continue
        report = cake_jit.patch(model)
        left = left_in(model, report)
        counts.update(["tried", *(f"keep some {kind}" for kind in left)])
        counts["get nothing"] += not report.patched
        for kind, reason in left.items():
            print(f"{name}: {kind}, {reason}")
        if args.run and (is_right := agrees(name)) is not None:
            counts["were run"] += 1
            if not is_right:
                wrong.append(name)
    print(
        ", ".join(
            f"{count} {what}" for what, count in sorted(counts.items(), key=lambda each: -each[1])
        )
    )
    parser.exit(
        bool(wrong), f"differ from the unpatched model: {', '.join(wrong)}\n" if wrong else ""
    )


if __name__ == "__main__":
    main()

"""Writes an FP8 checkpoint with transformers' quantizer, patches it, and compares perplexities."""

import argparse
import contextlib
import csv
import platform
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import torch
import torch.nn.functional as F
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import cake_jit


@contextlib.contextmanager
def any_shape_on_any_device():
    """transformers keeps FP8 weights only beside a GPU, and quantizes only whole blocks.

    So its quantizer is given each matrix with zeros up to whole blocks, which change no scale.
    """
    quantize = Fp8Quantize._quantize_one

    def padded(self, key, matrix):
        if matrix.dim() < 2:
            return quantize(self, key, matrix)
        rows, columns = matrix.shape[-2:]
        found = quantize(self, key, F.pad(matrix, (0, -columns % 128, 0, -rows % 128)))
        return found | {key: found[key][..., :rows, :columns].contiguous()}

    with (
        mock.patch.object(Fp8Quantize, "_quantize_one", padded),
        mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"),
    ):
        yield


def load(name, quantize=False, dtype=torch.bfloat16):
    settings = {"quantization_config": transformers.FineGrainedFP8Config()} if quantize else {}
    with any_shape_on_any_device():
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **settings)


def through_checkpoint(name):
    with tempfile.TemporaryDirectory() as folder:
        load(name, quantize=True).save_pretrained(folder)
        return load(folder)


def python_reference():
    """The pages of Python's language reference that `help` shows."""
    return "\n".join(topics[name] for name in sorted(topics))


def windows_of(tokens, count, length):
    """Spread evenly over the text."""
    starts = torch.linspace(0, len(tokens) - length, count).long()
    return torch.tensor(tokens)[starts[:, None] + torch.arange(length)]


@torch.no_grad()
def perplexity(model, windows):
    losses = [model(each, labels=each, use_cache=False).loss for each in windows.split(1)]
    return torch.stack(losses).mean().exp().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--table", type=Path, help="write the results to this CSV file")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = args.text.read_text() if args.text else python_reference()
    tokens = transformers.AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids
    if len(tokens) < args.length:
        parser.error(f"the text has {len(tokens)} tokens, which is fewer than --length")
    windows = windows_of(tokens, args.windows, args.length).to(device)

    fp8 = through_checkpoint(args.model).to(device)
    print(cake_jit.patch(fp8, strict=True))
    print(f"{windows.numel()} tokens, on {device}, with Python {platform.python_version()}")
    rows = [["Model", "Perplexity"]]
    for name, model in ("BF16", load(args.model).to(device)), ("FP8 checkpoint, patched", fp8):
        rows.append([name, f"{perplexity(model, windows):.2f}"])
    csv.writer(sys.stdout, delimiter="\t").writerows(rows)
    if args.table:
        with args.table.open("w") as file:
            csv.writer(file, lineterminator="\n").writerows(rows)


if __name__ == "__main__":
    main()

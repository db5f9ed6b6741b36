"""The inputs and weights of one block's linear layers in a real model. `FILE` saves them."""

import os
import sys

import torch

MODEL, BLOCK = "HuggingFaceTB/SmolLM2-135M-Instruct", 3


def real_layers():
    """With no network, name a saved file in TEST_LAYER_TENSORS."""
    if saved := os.environ.get("TEST_LAYER_TENSORS"):
        return torch.load(saved)
    from transformers import AutoModel, AutoTokenizer

    model, found = AutoModel.from_pretrained(MODEL, dtype=torch.float32), []
    del model.layers[BLOCK + 1 :]

    def keep(layer, inputs):
        found.append((inputs[0][0].bfloat16(), layer.weight.detach().bfloat16()))

    for layer in model.layers[BLOCK].modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(keep)
    with torch.no_grad():
        model(**AutoTokenizer.from_pretrained(MODEL)(sys.copyright, return_tensors="pt"))
    return found


if __name__ == "__main__":
    torch.save(real_layers(), sys.argv[1])

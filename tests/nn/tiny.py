"""A language model with every kind of module that `patch` takes, and no need of transformers.

`fixtures/patched_model_v1.pt` refers to these classes by name.
"""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

import cake_jit
import cake_jit.nn

TOKENS = torch.arange(12).view(2, 6)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)
        self.act = nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_experts, self.config = 2, SimpleNamespace(_experts_implementation="eager")
        self.gate_up_proj = nn.Parameter(torch.randn(2, 8, 8))
        self.down_proj = nn.Parameter(torch.randn(2, 8, 4))

    def _apply_gate(self, gate_up):
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate) * up

    def forward(self, x, chosen, weights):
        gate, up = torch.einsum("th,tkih->tki", x, self.gate_up_proj[chosen]).chunk(2, -1)
        return torch.einsum("tki,tkhi,tk->th", F.silu(gate) * up, self.down_proj[chosen], weights)


def next_token_loss(
    logits, labels, vocab_size, num_items_in_batch=None, ignore_index=-100, shift_labels=None
):
    if shift_labels is None:
        shift_labels = F.pad(labels[:, 1:], (0, 1), value=ignore_index)
    target = shift_labels.flatten()
    total = F.cross_entropy(
        logits.flatten(0, 1), target, ignore_index=ignore_index, reduction="sum"
    )
    return total / (num_items_in_batch or (target != ignore_index).sum())


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(16, 8), nn.RMSNorm(8, 1e-6)
        self.mlp, self.experts = Mlp(), Experts()
        self.ours = nn.Sequential(cake_jit.nn.GatedMLP(8, 12), cake_jit.nn.RMSNorm(8))

    def forward(self, tokens):
        x = self.mlp(self.norm(self.embedding(tokens))).flatten(0, 1)
        x = self.experts(x, tokens.view(-1, 1) % 2, torch.ones_like(x[:, :1]))
        return (self.ours(x).view(*tokens.shape, -1),)


class LanguageModel(nn.Module):
    loss_function = staticmethod(next_token_loss)

    def __init__(self):
        super().__init__()
        self.body, self.head = Body(), nn.Linear(8, 16)

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, labels=None):
        logits = self.head(self.body(input_ids)[0])
        return {"loss": self.loss_function(logits, labels, 16), "logits": logits}


def every_patch():
    torch.manual_seed(0)
    models = {"loss": LanguageModel(), "reproducible": LanguageModel().bfloat16()}
    return models, [cake_jit.patch(model, **{name: True}) for name, model in models.items()]

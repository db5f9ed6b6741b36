"""The smallest model of each family of transformers, and a way to train it."""

import copy
from typing import NamedTuple

import pytest
import torch

import cake_jit

transformers = pytest.importorskip("transformers")

VOCABULARY = 32
WIDTHS = {"hidden_size": 32, "intermediate_size": 48}
TEXT = WIDTHS | {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.1,  # so that the activations leave their linear part
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MAMBA = {"mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 8}
PATCHES = WIDTHS | {"patch_size": 2, "initializer_range": 0.1}


class Family(NamedTuple):
    how: str  # as the report says it
    settings: dict = {}  # noqa: RUF012


SILU, GELU, ROUTED = "gated_mlp, silu", "gated_mlp, gelu_tanh", "moe_experts, silu"
FAMILIES = {
    "llama": Family(SILU, {"mlp_bias": True}),
    "llama4_text": Family(SILU, EXPERTS | {"intermediate_size_mlp": 48}),
    "mistral": Family(SILU),
    "qwen2": Family(SILU),
    "qwen3": Family(SILU),
    "gemma": Family(GELU),
    "gemma2": Family(GELU),
    "gemma3_text": Family(GELU),
    "phi3": Family(SILU),
    "granite": Family(SILU),
    "olmo2": Family(SILU),
    "exaone4": Family(SILU),
    "falcon_h1": Family(
        f"{SILU}(gate_scale=0.44), times 0.13", MAMBA | {"mlp_multipliers": [0.44, 0.13]}
    ),
    "mixtral": Family(ROUTED, EXPERTS),
    "qwen3_moe": Family(ROUTED, EXPERTS | {"moe_intermediate_size": 48}),
    "gpt_oss": Family(f"{ROUTED}(alpha=1.702, limit=7, up_offset=1), interleaved", EXPERTS),
    "pixtral": Family(SILU),
    "qwen2_5_vl": Family(SILU),
    "qwen2_vl": Family(SILU),
    "qwen3_vl": Family(SILU),
}


class Vision(torch.nn.Module):
    """Gives a model of images, or of images and text, a loss on what `batches` yields."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, labels):
        pixels = (input_ids.flatten()[:, None] * torch.arange(24, device=labels.device)).sin()
        pixels = pixels.to(self.model.dtype)
        if self.model.config.model_type == "pixtral":
            images = pixels.view(1, 3, -1, 8)
            states = self.model(images, image_sizes=[images.shape[2:]]).last_hidden_state
        else:
            grid = torch.tensor([[1, 4, len(pixels) // 4]], device=pixels.device)
            seen = self.model.visual(pixels, grid).pooler_output
            embeddings = self.model.get_input_embeddings()(input_ids) + seen.mean(0)
            states = self.model(inputs_embeds=embeddings).last_hidden_state
        logits = states.flatten(0, -2)[: labels.numel()].float()
        return (torch.nn.functional.cross_entropy(logits, labels.flatten()),)


def build(family="llama", device="cpu", dtype=torch.float32, seed=0, **settings):
    torch.manual_seed(seed)
    configure = transformers.AutoConfig.for_model
    if family == "pixtral":
        sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 64}
        config = configure(family, **PATCHES, **sizes, hidden_act="silu")
        model = Vision(transformers.AutoModel.from_config(config))
    elif family.endswith("_vl"):
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
        sizes = {"depth": 1, "num_heads": 2, "embed_dim": 32, "out_hidden_size": 32}
        config = configure(
            family,
            text_config=TEXT | {"rope_parameters": rope},
            vision_config=PATCHES | sizes | {"deepstack_visual_indexes": []},
        )
        model = Vision(transformers.AutoModel.from_config(config))
    else:
        extra = FAMILIES[family].settings if family in FAMILIES else {}
        config = configure(family, **TEXT | extra | settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
    return model.to(device, dtype)


def batches(device, steps=1, seed=0):
    """Sequences that count upwards from random starts, which 32 steps begin to learn."""
    starts = torch.randint(VOCABULARY, (steps, 4, 1), generator=torch.Generator().manual_seed(seed))
    return ((starts + torch.arange(8)) % VOCABULARY).to(device)


def loss_of(model, tokens):
    return model(input_ids=tokens, labels=tokens)[0]


def train(model, steps=32, seed=0):
    """The loss at each step. The optimizer has FP32 copies, lest lost updates hide other errors."""
    weights = [each for each in model.parameters() if each.requires_grad]
    masters = [each.detach().float().clone() for each in weights]
    optimizer, losses = torch.optim.AdamW(masters, lr=3e-3, fused=True), []
    model.train()
    for tokens in batches(weights[0].device, steps, seed):
        loss = loss_of(model, tokens)
        grads = torch.autograd.grad(loss, weights, materialize_grads=True)
        for master, grad in zip(masters, grads, strict=True):
            master.grad = grad.float().contiguous()
        optimizer.step()
        with torch.no_grad():
            torch._foreach_copy_(weights, masters)
        losses.append(loss.detach())
    return torch.stack(losses).double().cpu()


def outcome(model, tokens):
    """The loss and every gradient, by name."""
    model.zero_grad()
    loss = loss_of(model, tokens)
    loss.backward()
    grads = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return {"loss": loss.detach(), **grads}


def pair(*arguments, **keywords):
    """A model, and a patched copy."""
    eager = build(*arguments, **keywords)
    patched = copy.deepcopy(eager)
    assert cake_jit.patch(patched).patched
    return eager, patched


def attributes(model):
    return [(type(each), dict(vars(each))) for each in model.modules()]


def assert_near(found, expected, share):
    for name in expected:
        assert (found[name] - expected[name]).norm() <= share * expected[name].norm(), name


def assert_same_step(patched, eager, **tolerances):
    (tokens,), outcomes = batches(next(eager.parameters()).device), []
    for model in (patched, eager):
        torch.manual_seed(0)
        outcomes.append(outcome(model, tokens))
    torch.testing.assert_close(*outcomes, **tolerances)

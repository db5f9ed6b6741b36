"""The ops with which vLLM's CPU runner builds a batch and samples. The CUDA wheel lacks them.

`requests` holds each row's place in the runner's state, and `starts` where its tokens begin.
"""

import torch
from vllm import _cpu_ops


def install():
    for name, function in globals().items():
        if name.endswith("_cpu"):
            setattr(_cpu_ops, name, function)


def _rows(requests, starts):
    bounds = starts.tolist()
    return zip(requests.tolist(), bounds, bounds[1:], strict=False)


def gather_block_table_cpu(table, output, requests, lengths, padded):
    for row, request in enumerate(requests):
        output[row, : lengths[request]] = table[request, : lengths[request]]


def compute_slot_mapping_cpu(table, slots, requests, starts, positions, size, enabled, padding):
    slots.fill_(padding)
    for request, start, end in _rows(requests, starts) if enabled else ():
        places = positions[start:end]
        slots[start:end] = table[request, places // size] * size + places % size


def prepare_prefill_inputs_cpu(inputs, following, requests, starts, tokens, prefills, computed):
    for request, start, end in _rows(requests, starts):
        prompt = tokens[request, computed[request] : prefills[request]]
        if len(prompt):
            inputs[start:end] = prompt[: end - start]
            following[..., request] = prompt[end - start] if len(prompt) > end - start else 0


def prepare_pos_seq_lens_cpu(requests, starts, computed, positions, lengths):
    lengths.zero_()
    for row, (request, start, end) in enumerate(_rows(requests, starts)):
        positions[start:end] = computed[request] + torch.arange(end - start)
        lengths[row] = computed[request] + end - start


def combine_sampled_and_draft_tokens_cpu(inputs, requests, last, starts, lengths, prefills, *_):
    for row, (request, _, end) in enumerate(_rows(requests, starts)):
        if lengths[row] > prefills[request]:
            inputs[end - 1] = last[request].item()
    return starts[1 : len(requests) + 1].long() - 1


def get_prompt_logprobs_token_ids_cpu(count, starts, requests, computed, tokens):
    targets = torch.zeros(count, dtype=torch.long)
    for request, start, end in _rows(requests, starts):
        following = tokens[request, computed[request] + 1 :][: end - start]
        targets[start : start + len(following)] = following
    return targets


def gumbel_sample_cpu(logits, requests, temperatures, seeds, positions, divide, *_):
    scores = logits.float().clone()
    for row, request, position in zip(scores, requests, positions.tolist(), strict=True):
        if temperatures[request]:
            noise = torch.Generator().manual_seed(hash((seeds[request].item(), position)))
            row /= temperatures[request] if divide else 1
            row -= torch.empty_like(row).exponential_(generator=noise).log()
    return scores.argmax(-1)


def apply_logit_bias_cpu(logits, requests, positions, *state):
    allowed, _, biased, biased_ids, biases, shortest, stops, _, stop_ids, _ = state
    for row, request, position in zip(logits, requests, positions, strict=True):
        assert not allowed[request], "allowed_token_ids has no stand-in"
        row[biased_ids[request, : biased[request]]] += biases[request, : biased[request]]
        if position + 1 < shortest[request]:
            row[stop_ids[request, : stops[request]]] = -torch.inf


def post_update_cpu(
    requests, computed, last, counts, sampled, kept, rejected, starts, tokens, totals
):
    for row, request in enumerate(requests.tolist()):
        if request < 0:
            continue
        for token in sampled[row, : kept[row]].tolist():
            last[request] = tokens[request, totals[request]] = token
            totals[request] += 1
            if counts is not None:
                counts[request, token] += 1
        computed[request] += (0 if starts is None else starts[row + 1] - starts[row]) - rejected[
            row
        ]

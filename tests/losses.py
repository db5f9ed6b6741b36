"""The cases and inputs that the tests of the losses share."""

import torch

EVERYTHING = {
    "label_smoothing": 0.1,
    "logit_scale": 0.7,
    "softcap": 5.0,
    "z_loss": 0.01,
    "ignore_index": 3,
}
OPTIONS = [
    {},
    {"reduction": "sum", "z_loss": 1e-4},
    {"reduction": "none", "label_smoothing": 0.2},
    EVERYTHING,
]


def problem(device, shape, dtype=torch.float32, ignore_index=-100):
    torch.manual_seed(0)
    target = torch.randint(shape[-1], shape[:-1], device=device)
    target.view(-1)[1::4] = ignore_index
    return (torch.randn(shape, device=device) * 3).to(dtype), target


def far_from_zero(device, classes, dtype=torch.float32):
    """Rows that are all masked with the lowest value, half masked, or shifted; and a usual one."""
    logits, target = problem(device, (7, classes), dtype)
    limits = torch.finfo(dtype)
    logits[:2], logits[2], logits[3, : classes // 2] = limits.min, limits.max, limits.min
    logits[4] += 30000
    return logits, target.where(target < 0, classes - 1)


def results(function, tensors, target, upstream=None, **keywords):
    """The loss and each tensor's gradient. The function gets copies, which it may overwrite."""
    leaves = [each.detach().clone().requires_grad_() for each in tensors]
    loss = function(*(each.clone() for each in leaves), target, **keywords)
    if upstream is None:
        upstream = torch.linspace(-1, 2, loss.numel(), device=loss.device).view(loss.shape)
    return [loss.detach(), *torch.autograd.grad((loss * upstream).sum(), leaves)]

"""FP8 weights as a checkpoint stores them, and what layers of them give in float64."""

import torch
import torch.nn.functional as F

from cake_jit import Activation, dequantize, reference
from cake_jit.nn.gating import Gating

# Errors by norm. One GEMM's 16-bit result and operands round by 2^-9 each.
ONE_GEMM = 2**-7
# That much error moves one code of the activation in twelve to its neighbour, 9% away.
TWO_GEMMS = 2**-5
# Beside unquantized weights. A product of two E4M3 factors errs by 3.7%, and there are three.
IN_FP8 = 0.08


def pair_of(weight):
    """Of a matrix or a stack, with blocks of different sizes so that a wrong scale shows."""
    if weight.dim() == 3:
        codes, scales = zip(*map(pair_of, weight), strict=True)
        stack = torch.stack([each.view(torch.uint8) for each in codes])
        return stack.view(codes[0].dtype), torch.stack(scales)
    q = reference.quantize(weight, format="fp8_block_2d")
    factors = torch.arange(q.row_scales.numel(), device=weight.device).view_as(q.row_scales)
    return q.row_output, q.row_scales * (0.5 + factors * 0.37 % 1)


class Draw:
    def __init__(self, device, dtype=torch.bfloat16):
        self.device, self.dtype, self._generator = device, dtype, torch.Generator().manual_seed(0)

    def normal(self, *shape):
        return torch.randn(shape, generator=self._generator).to(self.device, self.dtype)

    def weight(self, *shape):
        return self.normal(*shape) * shape[-1] ** -0.5

    def pair(self, *shape):
        return pair_of(self.weight(*shape))

    def linear(self, tokens, depth, width, bias=True):
        weight = self.pair(width, depth)
        bias = self.normal(width) if bias else None
        return {"x": self.normal(tokens, depth), "weight": weight, "bias": bias}

    def mlp(self, tokens, hidden, width, merged=False, bias=True):
        gates = 2 * width if merged else width
        arguments = {
            "x": self.normal(tokens, hidden),
            "gate_weight": self.pair(gates, hidden),
            "up_weight": None if merged else self.pair(width, hidden),
            "down_weight": self.pair(hidden, width),
        }
        sizes = {"gate_bias": gates, "down_bias": hidden} | ({} if merged else {"up_bias": width})
        return arguments | {name: self.normal(size) for name, size in sizes.items() if bias}

    def experts(self, tokens, hidden, width, frozen=True, bias=True, experts=6, **keywords):
        """Expert 2 is never chosen, and some ids are out of range on either side."""
        gates, stack = (
            width * (1 + keywords.get("gated", True)),
            self.pair if frozen else self.weight,
        )
        ids = torch.randint(-1, experts + 1, (tokens, 3), generator=self._generator)
        ids[:, 0] = ids[:, 0].clamp(0, experts - 1)
        return keywords | {
            "x": self.normal(tokens, hidden),
            "gate_up_weight": stack(experts, gates, hidden),
            "down_weight": stack(experts, hidden, width),
            "ids": ids.where(ids != 2, 3).to(self.device),
            "weights": self.normal(tokens, 3).float().softmax(-1),
            "gate_up_bias": self.normal(experts, gates) if bias else None,
            "down_bias": self.normal(experts, hidden) if bias else None,
        }


def exact_linear(x, weight, bias=None, *, rounded):
    """Gradients pass straight through the quantizer, which reads x in the dtype `rounded`."""
    if not torch.is_tensor(weight):
        q = reference.quantize(x.detach().to(rounded), format="fp8_block")
        x = x - x.detach() + dequantize(q.row_output, q.row_scales, format="fp8_block")
        weight = dequantize(*weight, format="fp8_block_2d").double()
    result = F.linear(x, weight, bias)
    return result + (result.to(rounded) - result).detach()


def exact_mlp(x, gate_weight, up_weight, down_weight, *, rounded, **keywords):
    biases = [keywords.get(f"{name}_bias") for name in ("gate", "up", "down")]
    gate = exact_linear(x, gate_weight, biases[0], rounded=rounded)
    up = None if up_weight is None else exact_linear(x, up_weight, biases[1], rounded=rounded)
    up = up if keywords.get("gated", True) else torch.ones_like(gate)
    gating = Gating(keywords.get("activation", Activation()), keywords.get("interleaved", False))
    return exact_linear(gating.in_pytorch(gate, up), down_weight, biases[2], rounded=rounded)


def exact_experts(x, gate_up_weight, down_weight, ids, weights, gate_up_bias, down_bias, **rest):
    def of(stack, e):
        if isinstance(stack, tuple):
            return stack[0][e], stack[1][e]
        return None if stack is None else stack[e]

    result = torch.zeros_like(x)
    for e in range(len(down_weight[0] if isinstance(down_weight, tuple) else down_weight)):
        tokens, choices = torch.where(ids == e)
        biases = {"gate_bias": of(gate_up_bias, e), "down_bias": of(down_bias, e)}
        y = exact_mlp(x[tokens], of(gate_up_weight, e), None, of(down_weight, e), **biases, **rest)
        result = result.index_add(0, tokens, y * weights[tokens, choices, None])
    return result


def outcome(function, arguments, dtype=None, **keywords):
    """The result and the gradient of every float tensor, by name."""
    leaves = {
        name: each.detach().to(dtype or each.dtype).requires_grad_()
        for name, each in arguments.items()
        if torch.is_tensor(each) and each.is_floating_point()
    }
    result = function(**arguments | leaves, **keywords)
    upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    gradients = torch.autograd.grad(result, list(leaves.values()), upstream.to(result))
    return {"result": result.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_near(function, exact, arguments, tolerance, **keywords):
    found = outcome(function, arguments, **keywords)
    expected = outcome(exact, arguments, torch.float64, rounded=arguments["x"].dtype)
    for name, each in expected.items():
        assert found[name].shape == each.shape, name
        assert (found[name].double() - each).norm() <= tolerance * each.norm(), name
    return found

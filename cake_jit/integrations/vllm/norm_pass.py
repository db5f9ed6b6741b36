"""Puts our norms into an FP8 model's graph, once vLLM's own fusions have taken theirs.

A norm that only our FP8 GEMMs read also quantizes for them. Any other is taken if it adds a
residual, and Inductor would have had nothing more to fuse it with.
"""

import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node
from vllm import ir
from vllm.compilation.passes.inductor_pass import InductorPass

from cake_jit.families.rms_norm.op import Settings
from cake_jit.integrations.vllm.report import explain, log

_aten, _ours = torch.ops.aten, torch.ops.cake_jit
_NORM, _ADD_NORM = ir.ops.rms_norm.torch_op, ir.ops.fused_add_rms_norm.torch_op
_FP8_GEMMS = ("cake_jit::_vllm_fp8_linear", "cake_jit::_vllm_fp8_mlp")
_VIEWS = (_aten.view.default, _aten.reshape.default, _aten.unsqueeze.default)
_GEMMS = (_aten.mm.default, _aten.addmm.default)


class NormPass(InductorPass):  # type: ignore[misc]
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def uuid(self) -> Any:
        return self.hash_source(Path(__file__).read_text(), str(self.dtype))

    def __call__(self, graph: Graph) -> None:
        for node in list(graph.nodes):
            if node.target not in (_NORM, _ADD_NORM):
                continue
            try:
                norm = _Norm(node)
                if norm.is_plain(self.dtype) and (norm.feeds_fp8() or norm.stands_alone()):
                    norm.replace()
            except Exception as error:  # the new nodes are then dead, and vLLM removes them
                log.warning("cake_jit leaves a norm to vLLM: %s", explain(error))


class _Norm:
    """`result` and `total`, the residual's sum, are None where nothing reads them."""

    result: Any
    total: Any

    def __init__(self, node: Any) -> None:
        self.first, self.residual, self.total = node, None, None
        if node.target is _ADD_NORM:
            self.x, self.residual, self.weight, self.eps, *self.part = node.args
            results = {user.args[1]: user for user in node.users}
            self.result, self.total = results.get(0), results.get(1)
        else:
            self.x, self.weight, self.eps, *self.part = node.args
            self.result = node
            if _is_residual_sum(self.x):  # as transformers' models write it
                self.first = self.total = self.x
                self.x, self.residual = self.total.args
        self.part += node.kwargs.values()

    def is_plain(self, dtype: torch.dtype) -> bool:
        if self.result is None or self.weight is None or any(self.part):
            return False
        tensors = [each for each in (self.x, self.residual, self.weight) if each is not None]
        is_whole = _value(self.weight).shape == _value(self.x).shape[-1:]
        is_alike = all(_value(each).dtype == dtype for each in tensors)
        return bool(self.weight.op == "placeholder" and is_whole and is_alike)

    def feeds_fp8(self) -> bool:
        width, readers = _value(self.weight).shape, list(_readers(self.result))
        return all(
            getattr(each.target, "_name", None) in _FP8_GEMMS
            and _source(each.args[0]) is self.result
            and _value(each.args[0]).shape[1:] == width
            for each in readers
        )

    def stands_alone(self) -> bool:
        if self.residual is None:
            return False
        neighbours = [_source(self.x), _source(self.residual), *_readers(self.result)]
        return not any(map(_is_fusible, neighbours))

    def replace(self) -> None:
        """As in vLLM, the sum is normalized before it is rounded."""
        graph, quantizes = self.first.graph, self.feeds_fp8()
        op = _ours.rms_norm_quantize.default if quantizes else _ours.rms_norm.default
        scaling = ("fp8_block", "column_major_aligned") if quantizes else (None, None)
        settings = Settings(self.eps, 0.0, False, False, *scaling)
        with graph.inserting_before(self.first):
            call = _call(graph, op, self.x, self.residual, self.weight, None, *settings)
            results = [_call(graph, operator.getitem, call, i) for i in range(len(_value(call)))]
            if quantizes:
                width = _value(self.weight).shape[0]
                results[0] = _call(graph, _aten.reshape.default, results[0], [-1, width])
        if self.total is not None:
            self.total.replace_all_uses_with(results[-1])
        if not quantizes:
            self.result.replace_all_uses_with(results[0])
            return
        for gemm in list(_readers(self.result)):
            gemm.args = (*results[:2], *gemm.args[2:])
            gemm.meta.pop("eager_input_vals", None)  # Inductor would hold it to the old ones


def _value(node: Any) -> Any:
    return node.meta["val"]


def _call(graph: Graph, target: Any, *args: Any) -> Node:
    node = graph.call_function(target, args)
    node.meta["val"] = target(*torch.fx.map_arg(args, _value))
    return node


def _is_residual_sum(node: Any) -> bool:
    if node.target is not _aten.add.Tensor or node.kwargs:
        return False
    values = [_value(each) for each in node.args if isinstance(each, Node)]
    kinds = {(str(each.shape), each.dtype) for each in (*values, _value(node))}
    return len(values) == 2 and len(kinds) == 1


def _is_fusible(node: Any) -> bool:
    """Whether Inductor writes its code, and so could put it in one kernel with a norm."""
    return (
        getattr(node.target, "namespace", None) in ("aten", "prims") and node.target not in _GEMMS
    )


def _source(node: Any) -> Any:
    return _source(node.args[0]) if node.target in _VIEWS else node


def _readers(node: Any) -> Iterator[Any]:
    for user in node.users:
        yield from _readers(user) if user.target in _VIEWS else [user]

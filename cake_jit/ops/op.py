"""An op of one launch. Its family states the call once, as a plan, and all else follows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from cake_jit.ops.arguments import any_requires_grad
from cake_jit.ops.autograd import Backward, Gradient, Save, refuse_tangents
from cake_jit.ops.eager import Eager
from cake_jit.ops.launch import Buffers, Launch, Planner
from cake_jit.ops.library import is_direct
from cake_jit.ops.traced import Functional, Mutating, Schema


class Op:
    """Is called like its plan, and returns a result for each of the launch's outputs.

    Args:
        name: Its name in `torch.ops.cake_jit`.
        plan: Checks a call and returns its `Launch`. It takes the binding's input tensors, then any
            named tuple of settings, then any other scalars, all annotated. It runs once for each
            kind of call and whenever a call is traced, so it reads no strides and no data.
        save: With `backward`, gives the op a gradient. See autograd.py.
        out: Names the first outputs, for which a caller may give buffers. They make the torch op
            `NAME_out`. A name ends with `?` if some calls have no such output.
        in_place: For a buffer's name, the input that it may be.
        strided: For an input or a buffer, the levels of stride that the kernel takes; see views.py.
            Other inputs are made contiguous, and other buffers are left to the binding's checks.
        schema: Where the torch ops must differ from what the plan implies.
    """

    def __init__(
        self,
        name: str,
        plan: Callable[..., Launch],
        *,
        save: Save | None = None,
        backward: Backward | None = None,
        out: Sequence[str] = (),
        in_place: Mapping[str, str] = {},
        strided: Mapping[str, int] = {},
        schema: Schema = Schema(),  # noqa: B008
    ) -> None:
        self.name, self.plan = name, Planner(plan)
        signature, buffers = self.plan.signature, [each.removesuffix("?") for each in out]
        self._tensor_count = len(signature.tensors)
        self._eager = Eager(self.plan, strided, buffers)
        self.run = self._eager.run

        gradient = self._apply = None
        if save and backward:
            gradient = Gradient(name, save, backward)
            self._apply = gradient.eager(signature.names)
        self.arguments = schema.arguments or signature.schema(optional=in_place.values())
        schema = schema._replace(arguments=self.arguments)
        self._functional = Functional(name, schema, self.plan, self.run, gradient)
        if out:
            self._mutating = Mutating(f"{name}_out", schema, self.plan, self.run, out, in_place)

    def __call__(self, *args: Any, out: Buffers = (), option: str = "out") -> Sequence[Tensor]:
        """Entries of `out` that are None are allocated. `option` is how the user asked for it.

        The result for an output that the call does not have is None.
        """
        tensors = (*args[: self._tensor_count], *out)
        direct = is_direct(tensors)
        if self._apply is not None:
            refuse_tangents(self.name, tensors)
            if any_requires_grad(*tensors):
                if out:
                    raise ValueError(
                        f"{option} cannot be used when a tensor requires grad; use torch.no_grad()"
                    )
                if direct:
                    return self._apply(*args, self.run)
        if direct:
            return self.run(args, out)
        return self._mutating(args, out) if out else self._functional(args)

    def prepare(self, *args: Any) -> Callable[..., Sequence[Tensor]]:
        """This call as a function of its tensors alone, for others of their `kind_of`."""
        run, apply = self._eager.prepare(args), self._apply
        settings = args[self._tensor_count :]
        if apply is not None and any_requires_grad(*args[: self._tensor_count]):
            return lambda *tensors: apply(*tensors, *settings, run)
        return lambda *tensors: run(tensors + settings)

"""A planned op as `torch.ops.cake_jit`, for tracers, modes and tensor subclasses."""

import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from cake_jit.formats import E8M0
from cake_jit.ops import library
from cake_jit.ops.autograd import Gradient
from cake_jit.ops.launch import Buffers, Planner
from cake_jit.ops.signature import names_in

Run = Callable[..., list[Any]]


class Schema(NamedTuple):
    """A schema never changes once it is released, though its plan may.

    Attributes:
        arguments: By default the plan's. They are matched with its parameters by name.
        returns: How the outputs that a call has are returned.
        out_arguments: Those of `NAME_out` before its buffers, if they differ.
        implied: Gives, from the buffers, the settings that `out_arguments` leaves out.
    """

    arguments: str = ""
    returns: str = "Tensor[]"
    out_arguments: str = ""
    implied: Callable[[Buffers], dict[str, Any]] = lambda _: {}


class Functional:
    """The op that allocates its results."""

    def __init__(
        self, name: str, schema: Schema, plan: Planner, run: Run, gradient: Gradient | None
    ) -> None:
        self._plan, self._run = plan, run
        self._names, self._returns = names_in(schema.arguments), schema.returns
        text = f"{name}({schema.arguments}) -> {schema.returns}"
        self._op = library.define(text, self._kernel, self._fake, gradient is not None)
        if gradient is not None:
            self._set_gradient(gradient)

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        launch, named = self._plan.with_names(args)
        return self._padded(launch.outputs, self._op(*[named.get(name) for name in self._names]))

    def _kernel(self, *arguments: Any) -> Any:
        return self._returned(self._run(self._args_of(arguments)))

    def _fake(self, *arguments: Any) -> Any:
        args = self._args_of(arguments)
        return self._returned([each and each.new(args[0]) for each in self._plan(args).outputs])

    def _set_gradient(self, gradient: Gradient) -> None:
        def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            args = self._args_of(inputs)
            ctx.outputs = self._plan(args).outputs
            gradient.save(ctx, args, self._padded(ctx.outputs, output))

        def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            padded = self._padded(ctx.outputs, grads if len(grads) > 1 else grads[0])
            return gradient.backward(ctx, padded, self._names)

        library.set_gradient(self._op, save, backward)

    def _args_of(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        return self._plan.signature.from_names(dict(zip(self._names, arguments, strict=True)))

    def _returned(self, results: list[Any]) -> Any:
        found = [each for each in results if each is not None]
        if self._returns == "Tensor":
            return found[0]
        return found if self._returns == "Tensor[]" else tuple(found)

    def _padded(self, outputs: Sequence[object], returned: Any) -> list[Any]:
        """Undoes `_returned`."""
        found = iter([returned] if self._returns == "Tensor" else returned)
        return [None if each is None else next(found) for each in outputs]


class Mutating:
    """The op that fills buffers. Its arguments may not alias, so an input that is one is None."""

    def __init__(
        self,
        name: str,
        schema: Schema,
        plan: Planner,
        run: Run,
        out: Sequence[str],
        in_place: Mapping[str, str],
    ) -> None:
        self._plan, self._run, self._implied = plan, run, schema.implied
        arguments = schema.out_arguments or schema.arguments
        buffers = [each.removesuffix("?") for each in out]
        self._names, self._buffer_count = names_in(arguments), len(out)
        self._in_place = [(buffers.index(buffer), input) for buffer, input in in_place.items()]
        for alias, buffer, declared in zip(string.ascii_lowercase, buffers, out, strict=False):
            arguments += f", Tensor({alias}!){declared.removeprefix(buffer)} {buffer}"
        self._op = library.define(f"{name}({arguments}) -> ()", self._kernel, self._fake)

    def __call__(self, args: Sequence[Any], out: Buffers) -> list[Any]:
        launch, named = self._plan.with_names(args, out)
        given = [*out, *[None] * (len(launch.outputs) - len(out))]
        results: list[Any] = []
        written = []
        for output, buffer in zip(launch.outputs, given, strict=True):
            if buffer is None and output is not None:
                # Inductor cannot mutate an E8M0 tensor, so one that is made here starts as bytes.
                buffer = output.new(args[0], torch.uint8 if output.dtype == E8M0 else None)
            results.append(buffer)
            written.append(buffer if output is not None and output.is_written else None)
        for i, input in self._in_place:
            if named[input] is given[i]:
                named[input] = None
        self._op(*[named.get(name) for name in self._names], *written[: self._buffer_count])
        for i, output in enumerate(launch.outputs):
            if given[i] is None and output is not None and output.dtype == E8M0:
                results[i] = results[i].view(E8M0)
        return results

    def _kernel(self, *arguments: Any) -> None:
        self._run(*self._call_of(arguments))

    def _fake(self, *arguments: Any) -> None:
        self._plan(*self._call_of(arguments))

    def _call_of(self, arguments: Sequence[Any]) -> tuple[tuple[Any, ...], Buffers]:
        out = arguments[len(self._names) :]
        named = dict(zip(self._names, arguments, strict=False)) | self._implied(out)
        for i, input in self._in_place:
            if named[input] is None:
                named[input] = out[i]
        return self._plan.signature.from_names(named), out

"""A planned op as `torch.ops.cake_jit`, for tracers, modes and tensor subclasses."""

import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from cake_jit.formats import BYTES_WILL_DO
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
        keywords: Integers that came after its release, with the defaults that older calls get.
    """

    arguments: str = ""
    returns: str = "Tensor[]"
    out_arguments: str = ""
    implied: Callable[[Buffers], dict[str, Any]] = lambda _: {}
    keywords: Mapping[str, int] = {}

    def with_keywords(self, arguments: str) -> str:
        added = [f"int {name}={default}" for name, default in self.keywords.items()]
        return ", ".join([arguments, "*", *added]) if added else arguments


class Functional:
    """The op that allocates its results."""

    def __init__(
        self, name: str, schema: Schema, plan: Planner, run: Run, gradient: Gradient | None
    ) -> None:
        self._plan, self._run, self._keywords = plan, run, tuple(schema.keywords)
        self._names, self._returns = names_in(schema.arguments), schema.returns
        self._flatten = plan.signature.flattener([*self._keywords, *self._names])
        self._args_of = plan.signature.unflattener(self._names, schema.keywords)
        text = f"{name}({schema.with_keywords(schema.arguments)}) -> {schema.returns}"
        self._op = library.define(text, self._kernel, self._fake, gradient is not None)
        if gradient is not None:
            self._set_gradient(gradient)

    def __call__(self, args: Sequence[Any]) -> list[Any]:
        args = self._plan.signature.checked(*args)
        launch, flat = self._plan.of_checked(args), self._flatten(*args)
        keywords = dict(zip(self._keywords, flat, strict=False))
        returned = self._op(*flat[len(keywords) :], **keywords)
        return self._padded(launch.outputs, returned)

    def _kernel(self, *arguments: Any, **keywords: int) -> Any:
        return self._returned(self._run(self._args_of(*arguments, **keywords)))

    def _fake(self, *arguments: Any, **keywords: int) -> Any:
        args = self._args_of(*arguments, **keywords)
        return self._returned([each and each.new(args[0]) for each in self._plan(args).outputs])

    def _set_gradient(self, gradient: Gradient) -> None:
        def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            args = self._args_of(*inputs)
            ctx.outputs = self._plan(args).outputs
            gradient.save(ctx, args, self._padded(ctx.outputs, output))

        def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
            padded = self._padded(ctx.outputs, grads if len(grads) > 1 else grads[0])
            return gradient.backward(ctx, padded, self._names)

        library.set_gradient(self._op, save, backward)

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
        self._keywords = tuple(schema.keywords)
        arguments = schema.out_arguments or schema.arguments
        buffers = [each.removesuffix("?") for each in out]
        self._names, self._buffer_count = names_in(arguments), len(out)
        self._flatten = plan.signature.flattener([*self._names, *self._keywords])
        self._args_of = plan.signature.unflattener(self._names, schema.keywords)
        self._in_place = [
            (buffers.index(buffer), self._names.index(input)) for buffer, input in in_place.items()
        ]
        for alias, buffer, declared in zip(string.ascii_lowercase, buffers, out, strict=False):
            arguments += f", Tensor({alias}!){declared.removeprefix(buffer)} {buffer}"
        text = f"{name}({schema.with_keywords(arguments)}) -> ()"
        self._op = library.define(text, self._kernel, self._fake)

    def __call__(self, args: Sequence[Any], out: Buffers) -> list[Any]:
        args = self._plan.signature.checked(*args)
        launch, flat = self._plan.of_checked(args, out), list(self._flatten(*args))
        given = [*out, *[None] * (len(launch.outputs) - len(out))]
        results: list[Any] = []
        written = []
        for output, buffer in zip(launch.outputs, given, strict=True):
            if buffer is None and output is not None:
                buffer = output.new(args[0], torch.uint8 if output.dtype in BYTES_WILL_DO else None)
            results.append(buffer)
            written.append(buffer if output is not None and output.is_written else None)
        for i, input in self._in_place:
            if flat[input] is given[i]:
                flat[input] = None
        count = len(self._names)
        keywords = dict(zip(self._keywords, flat[count:], strict=True))
        self._op(*flat[:count], *written[: self._buffer_count], **keywords)
        for i, output in enumerate(launch.outputs):
            if given[i] is None and output is not None and output.dtype in BYTES_WILL_DO:
                results[i] = results[i].view(output.dtype)
        return results

    def _kernel(self, *arguments: Any, **keywords: int) -> None:
        self._run(*self._call_of(arguments, **keywords))

    def _fake(self, *arguments: Any, **keywords: int) -> None:
        self._plan(*self._call_of(arguments, **keywords))

    def _call_of(
        self, arguments: Sequence[Any], **keywords: int
    ) -> tuple[tuple[Any, ...], Buffers]:
        flat, out = list(arguments[: len(self._names)]), arguments[len(self._names) :]
        for i, input in self._in_place:
            if flat[input] is None:
                flat[input] = out[i]
        return self._args_of(*flat, **self._implied(out), **keywords), out

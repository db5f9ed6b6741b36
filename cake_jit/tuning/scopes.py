"""Which GPU model and which rows the records of a tuning run are for."""

from collections.abc import Collection, Mapping, Sequence

from cake_jit.ops.shapes import DECODE_ROWS
from cake_jit.ops.workload import Shape
from cake_jit.routing import gpu_names
from cake_jit.routing.devices import gpu_name, target_of
from cake_jit.routing.editor import Draft
from cake_jit.routing.record import Scope
from cake_jit.tuning.subject import Subject, is_out_of_memory

Shapes = Mapping[Subject, Sequence[Shape]]


def split(shapes: Shapes, draft: Draft, device: str | None) -> dict[Scope, Shapes]:
    """Prefill comes first, so that decode gets records only where it beats prefill's winner.

    `device` is by default that of the records that now serve this GPU, which would outrank others.
    """
    target = target_of(next(iter(shapes)).device)
    present = {r.scope for subject in shapes for r in draft.layer(subject.form, target.arch)}
    if device is None:
        devices = {each.device for each in present}
        matching = [each for each in devices if gpu_names.matches(each, gpu_name(target))]
        device = min(matching, key=gpu_names.rank, default="")
    general, decode = Scope(device), Scope(device, max_rows=DECODE_ROWS)
    parts: dict[Scope, dict[Subject, list[Shape]]] = {general: {}}
    for subject in shapes:
        layers = draft.table.layers(subject.form, target.arch)
        multiples = {record.scope.rows_multiple for layer in layers for record in layer}
        by_multiples = any(r.scope.rows_multiple > 1 for r in draft.table.records(subject.form))
        for shape in shapes[subject]:
            scope = _scope_of(subject, shape, multiples, by_multiples)._replace(device=device)
            parts.setdefault(scope, {}).setdefault(subject, []).append(shape)
    if not parts[general] and decode in parts and decode not in present:
        return {general: shapes}
    return {scope: part for scope, part in parts.items() if part}


def _scope_of(
    subject: Subject, shape: Shape, multiples: Collection[int], by_multiples: bool
) -> Scope:
    """`multiples` are those of the rows that the form's records tell apart on this architecture.

    `by_multiples` says that its rows are for that on some, and so not for telling decode apart.
    """
    try:
        workload = subject.workload(shape)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return Scope()  # the tuner reports it
    if (rows := workload.rows) is None:
        return Scope()
    if rows <= DECODE_ROWS and not by_multiples:
        return Scope(max_rows=DECODE_ROWS)
    return Scope(rows_multiple=max((each for each in multiples if rows % each == 0), default=1))

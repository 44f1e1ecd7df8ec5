"""Choosing the steps of a tape that its graph needs."""

from collections.abc import Sequence

from graphsdk.formats.torch.distributed.operator_facts import facts_of
from graphsdk.formats.torch.distributed.steps import CallStart, Handle, Operation, PythonRead, Replacement, Step


def before_call(steps: Sequence[Step], number: int | None) -> list[Step]:
    """Return the steps that come before the start of a call, or all of them if there is no such call."""
    starts = (index for index, step in enumerate(steps) if isinstance(step, CallStart) and step.number == number)
    return list(steps[: next(starts, None)])


def needed_steps(steps: Sequence[Step], outputs: Sequence[Handle], *, is_script: bool) -> list[Step]:
    """Leave out the steps that nothing needs, such as most of a script's loading of data.

    The results of a function are its outputs and its state. Any value of a script may be a result, if it comes from the
    model or from a collective.
    """

    def is_result(root: Handle) -> bool:
        return root.is_derived if is_script else root.source is not None and root.source.is_state

    needed = {*outputs, *(own.root for own in outputs)}
    kept: list[Step] = []
    for step in reversed(steps):
        used: Sequence[Handle] = ()
        if isinstance(step, Operation):
            if facts_of(step.op).is_view:
                is_needed = not needed.isdisjoint(step.makes)
            else:
                is_needed = any(own.root in needed or is_result(own.root) for own in (*step.writes, *step.makes))
            if not is_needed:
                continue
            used = step.reads
        elif isinstance(step, CallStart):
            used = [*step.inputs, *step.outputs]
        elif isinstance(step, Replacement):
            used = [step.handle]
        elif isinstance(step, PythonRead):
            if not is_script or step.context.site.part_of_torch or step.context.optimizer:
                continue
            used = step.handles
        needed.update(used, (own.root for own in used))
        kept.append(step)
    return kept[::-1]


def unread_results(steps: Sequence[Step]) -> list[Handle]:
    """Return the roots that come from the model or a collective, and whose last values no step reads."""
    unread: dict[Handle, None] = {}
    for step in steps:
        read: Sequence[Handle] = ()
        written: Sequence[Handle] = ()
        if isinstance(step, Operation) and not facts_of(step.op).is_view:
            read = step.reads if facts_of(step.op).reads_elements else ()
            written = [*step.writes, *step.makes[:1]]  # Any further results are statistics for the backward pass.
        elif isinstance(step, CallStart):
            read, written = step.inputs, step.outputs
        elif isinstance(step, PythonRead):
            read = step.handles
        for handle in read:
            unread.pop(handle.root, None)
        unread.update(dict.fromkeys(own.root for own in written if own.root.is_derived))
    return list(unread)

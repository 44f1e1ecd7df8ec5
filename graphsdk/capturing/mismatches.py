"""How the sides of one collective disagree. The comparison is the checker's, so the codes are those of `gs.check`."""

import math
from collections.abc import Mapping, Sequence

from graphsdk.analysis.communication import Event
from graphsdk.checker.deadlock import count_mismatches, mismatches
from graphsdk.checker.findings import Finding
from graphsdk.formats.torch.distributed.messages import RecordedCall, RecordedGroup


def disagreements(calls: Mapping[int, RecordedCall], group: RecordedGroup) -> list[Finding]:
    """Return the findings for one call of each rank, which are given in the order of the group."""
    shapes = [call.shape for call in calls.values()]
    compares_shapes = None not in shapes and not _hold_same_elements([shape or () for shape in shapes])
    events = {rank: _event_of(call, group, with_shape=compares_shapes) for rank, call in calls.items()}
    return mismatches(events) or (count_mismatches(events, group.ranks) if None in shapes else [])


def _hold_same_elements(shapes: Sequence[Sequence[int]]) -> bool:
    """The backends see only a number of elements, so one side may have flattened or unsqueezed its tensor."""
    squeezed = {tuple(size for size in shape if size != 1) for shape in shapes}
    return len(set(map(math.prod, squeezed))) == 1 and sum(len(shape) > 1 for shape in squeezed) <= 1


def _event_of(call: RecordedCall, group: RecordedGroup, *, with_shape: bool) -> Event:
    return Event(
        name=call.function,
        label=call.label,
        op=call.kind,
        group=group.name,
        dtypes=(call.dtype,),
        shapes=(tuple(call.shape or ()) if with_shape else None,),
        is_static=True,
        reduction=call.reduction,
        root=None if call.root is None else group.ranks[call.root],
        rank_size=None,
        equal_blocks=False,
        direction=call.kind if call.is_point_to_point else None,
        peer=call.peer,
        tag=call.tag,
        has_counts=call.send_counts is not None,
        send_counts=tuple(call.send_counts or ()) or None,
        recv_counts=tuple(call.recv_counts or ()) or None,
        tied_variable=None,
    )

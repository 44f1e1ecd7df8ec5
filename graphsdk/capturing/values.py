"""The results of collectives, computed on the ranks' flat arrays."""

import itertools
from collections.abc import Sequence

import numpy as np

from graphsdk.formats.torch.distributed.messages import RecordedCall
from graphsdk.ir.dtypes import Array

_REDUCTIONS = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def results_of(calls: Sequence[RecordedCall], arrays: Sequence[Array | None]) -> list[Array | None]:
    """Return what each side of a collective receives, in the order of the group. A send comes before its receive."""
    first, count = calls[0], len(calls)
    given = [array for array in arrays if array is not None]
    if not given:  # It is a barrier, or only shapes are recorded.
        return [None] * count
    match first.kind:
        case "send":
            return [None, given[0]]
        case "broadcast":
            return [None if place == first.root else given[0] for place in range(count)]
        case "scatter":
            return list(_blocks(given[0], calls[first.root or 0]))
        case "reduce_scatter":
            return list(_blocks(_reduced(given, first), first))
        case "all_to_all":
            blocks_by_sender = [_blocks(array, call) for array, call in zip(given, calls, strict=True)]
            return [np.concatenate(blocks) for blocks in zip(*blocks_by_sender, strict=True)]
    whole = _reduced(given, first) if first.reduction else np.concatenate(given)
    return [whole if first.root in (None, place) else None for place in range(count)]


def _reduced(arrays: Sequence[Array], call: RecordedCall) -> Array:
    """The result takes the place of the first array, since new memory costs more than the arithmetic."""
    total, *others = arrays
    with np.errstate(all="ignore"):
        for other in others:
            _REDUCTIONS[call.reduction or ""](total, other, out=total)
        return (total / len(arrays)).astype(total.dtype) if call.reduction == "avg" else total


def _blocks(array: Array, call: RecordedCall) -> list[Array]:
    """Cut an array into what a rank sends to each. An element may take several entries, as a complex one does."""
    counts = call.send_counts or ()
    width = array.size // max(sum(counts), 1)
    return np.split(array, [end * width for end in itertools.accumulate(counts[:-1])])

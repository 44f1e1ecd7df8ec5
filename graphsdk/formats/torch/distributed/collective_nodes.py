"""torch's collectives as Hcom nodes. Those that HCCL lacks, such as a barrier or a scatter, are made of others."""

import functools
import itertools
import math
from collections.abc import Sequence

from graphsdk import ops
from graphsdk.builder import GraphDraft
from graphsdk.formats.torch.distributed.messages import CallSlot, RecordedCall
from graphsdk.formats.torch.distributed.snapshots import type_in_graph
from graphsdk.formats.torch.distributed.steps import CallStart
from graphsdk.ir import dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import as_dtype

Shape = Sequence[int]
_BITWISE = {"band": ops.BitwiseAnd, "bor": ops.BitwiseOr, "bxor": ops.BitwiseXor}


class CollectiveNodes:
    """Adds the nodes of one call. Each kind of call has a method of its name, which returns all that the rank gets."""

    def __init__(
        self, draft: GraphDraft, start: CallStart, slot: CallSlot | None, group: str, place: int, size: int
    ) -> None:
        """`slot` is None for a call that found no other side. `place` is the rank's in a group of `size` ranks."""
        self._draft = draft
        self._start = start
        self._group = group
        self._place = place
        self._size = size
        self._call: RecordedCall = start.call if slot is None else start.call._replace(shape=slot.shape, peer=slot.peer)
        geometries = [own.geometry for own in (*start.inputs, *start.outputs)]
        self._dtype = type_in_graph(geometries[0])[0] if geometries else dtypes.INT32
        # A complex number is a last dimension of size 2.
        self._parts = [2] if geometries and geometries[0].dtype.is_complex else []
        self._shape = [*(self._call.shape or ()), *self._parts]
        # HCCL moves no bools, and reduces no unsigned integers.
        is_taken = self._dtype in (dtypes.FLOATS | dtypes.SIGNED if self._call.reduction else dtypes.NUMBERS)
        self._dtype_sent = self._dtype if is_taken else dtypes.INT32

    def add(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Add the nodes, and return the value of each of the call's outputs."""
        if self._start.factor is not None:
            inputs = [own * self._start.factor for own in inputs]
        result = getattr(self, f"_{self._call.kind}")([as_dtype(own, self._dtype_sent) for own in inputs])
        shapes = [type_in_graph(own.geometry)[1] for own in self._start.outputs]
        return [as_dtype(own, self._dtype) for own in _cut(result, shapes)] if shapes else []

    def _zeros(self, shape: Shape) -> Tensor:
        zero = self._draft.constant(0, self._dtype_sent)
        return ops.Fill(list(shape), zero) if shape else zero

    def _counts(self, counts: Sequence[int] | None) -> list[int]:
        return [count * math.prod(self._parts) for count in counts or ()]

    def _stacked_shape(self) -> list[int]:
        """Return the shape of all ranks' blocks, joined along dimension 0."""
        rows, *others = self._shape or [1]
        return [self._size * rows, *others]

    def _finished(self, total: Tensor) -> Tensor:
        return total / self._size if self._call.reduction == "avg" else total

    @property
    def _reduction(self) -> ops.hcom.Reduction:
        return {"prod": "prod", "min": "min", "max": "max"}.get(self._call.reduction or "", "sum")  # type: ignore[return-value]

    def _all_reduce(self, inputs: Sequence[Tensor]) -> Tensor:
        return self._reduced_everywhere(_joined(inputs, self._shape))

    def _reduced_everywhere(self, x: Tensor) -> Tensor:
        if self._call.reduction not in _BITWISE:
            return self._finished(ops.HcomAllReduce(x, self._reduction, self._group))
        gathered = ops.HcomAllGather(ops.Reshape(x, [1, -1]), self._size, self._group)
        return functools.reduce(_BITWISE[self._call.reduction], (gathered[place] for place in range(self._size)))

    def _reduce(self, inputs: Sequence[Tensor]) -> Tensor:
        if self._call.reduction in _BITWISE:
            return self._all_reduce(inputs)
        x = _joined(inputs, self._shape)
        return self._finished(ops.HcomReduce(x, self._call.root or 0, self._reduction, self._group))

    def _barrier(self, inputs: Sequence[Tensor]) -> Tensor:
        return ops.HcomAllReduce(self._zeros([]), "max", self._group, fusion=0)

    def _from_root(self, inputs: Sequence[Tensor], shape: Shape) -> Tensor:
        x = _joined(inputs, shape) if inputs else self._zeros(shape)
        return ops.HcomBroadcast([x], 1, self._call.root or 0, self._group)[0]

    def _broadcast(self, inputs: Sequence[Tensor]) -> Tensor:
        return self._from_root(inputs, self._shape)

    def _scatter(self, inputs: Sequence[Tensor]) -> Tensor:
        rows = (self._shape or [1])[0]
        return self._from_root(inputs, self._stacked_shape())[self._place * rows : (self._place + 1) * rows]

    def _all_gather(self, inputs: Sequence[Tensor]) -> Tensor:
        if self._call.shape is None:
            return self._exchanged(inputs, send_starts=[0] * self._size)
        return ops.HcomAllGather(_joined(inputs, self._shape or [1]), self._size, self._group)

    _gather = _all_gather

    def _reduce_scatter(self, inputs: Sequence[Tensor]) -> Tensor:
        if self._call.shape is not None and self._call.reduction not in _BITWISE:
            x = _joined(inputs, self._stacked_shape())
            return self._finished(ops.HcomReduceScatter(x, self._reduction, self._group, self._size))
        counts = self._counts(self._call.send_counts)
        start = sum(counts[: self._place])
        return self._reduced_everywhere(_joined(inputs, [sum(counts)]))[start : start + counts[self._place]]

    def _all_to_all(self, inputs: Sequence[Tensor]) -> Tensor:
        if self._call.shape is not None:
            return ops.HcomAllToAll(_joined(inputs, self._shape), self._group)
        return self._exchanged(inputs, send_starts=_starts(self._counts(self._call.send_counts)))

    def _exchanged(self, inputs: Sequence[Tensor], send_starts: Sequence[int]) -> Tensor:
        sent, received = self._counts(self._call.send_counts), self._counts(self._call.recv_counts)
        flat = _joined(inputs, [sum(map(_element_count, inputs))])
        return ops.HcomAllToAllV(flat, sent, list(send_starts), received, _starts(received), self._group)

    def _send(self, inputs: Sequence[Tensor]) -> Tensor:
        return ops.HcomSend(_joined(inputs, self._shape), self._group, self._call.tag or 0, self._call.peer or 0)

    def _receive(self, inputs: Sequence[Tensor]) -> Tensor:
        # A receive from any rank that nothing was sent to is shown as one from the next.
        peer = (self._place + 1) % self._size if self._call.peer is None else self._call.peer
        attrs = {"group": self._group, "sr_tag": self._call.tag or 0, "src_rank": peer}
        return self._draft.add(ops.HcomReceive, (), attrs | {"shape": self._shape, "dtype": self._dtype_sent})[0]


def _starts(counts: Sequence[int]) -> list[int]:
    return list(itertools.accumulate(counts[:-1], initial=0))


def _element_count(x: Tensor) -> int:
    return math.prod(map(int, x.shape or ()))


def _in_shape(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == tuple(shape) else ops.Reshape(x, list(shape))


def _joined(parts: Sequence[Tensor], shape: Shape) -> Tensor:
    """Return the elements of all parts in one tensor. They keep their other dimensions if they can."""
    if len(parts) > 1:
        have_rows = all(part.shape and part.shape[1:] == tuple(shape[1:]) for part in parts)
        parts = [ops.ConcatV2([part if have_rows else _in_shape(part, [_element_count(part)]) for part in parts], 0)]
    return _in_shape(parts[0], shape)


def _cut(x: Tensor, shapes: Sequence[Shape]) -> list[Tensor]:
    """Return a tensor's elements as tensors of these shapes."""
    count = len(shapes)
    if count == 1:
        return [_in_shape(x, shapes[0])]
    sizes = list(map(math.prod, shapes))
    if len(set(sizes)) == 1 and x.shape and int(x.shape[0]) % count == 0:
        parts = ops.Split(0, x, count, num_split=count)
    else:
        parts = ops.SplitV(_in_shape(x, [sum(sizes)]), sizes, 0, count, num_split=count)
    return list(map(_in_shape, parts, shapes))

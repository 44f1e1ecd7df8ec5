"""Passing a value from one stage of a pipeline to another."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from graphsdk import ops
from graphsdk.builder import TensorHolder, node_of
from graphsdk.errors import GraphError
from graphsdk.ir import Value, dims, dtypes
from graphsdk.ir.plan import Cause, Reason
from graphsdk.ops.hcom import HcomReceiveSized
from graphsdk.ops.rules.tensors import as_dtype
from graphsdk.transforms.shard.schemes.schedule import Task
from graphsdk.transforms.shard.schemes.stage import Stage

PIPELINE_GROUP = "pp"
TENSOR_GROUP = "tp"
# For less than this, the all-gather's latency would cost more than the slices save.
MIN_SLICED_BYTES = 4 << 20


class TensorRanks(NamedTuple):
    """The tensor-parallel ranks of a stage, as one of them sees them."""

    rank_count: int = 1
    position: int = 0
    equal_values: Collection[Value] = ()  # the values of the template that they all have

    def send_in_slices(self, value: Value) -> bool:
        """Whether each sends only a slice. Links between stages are slower than those over which it is gathered."""
        is_large = value in self.equal_values and value.type.is_static and value.type.nbytes >= MIN_SLICED_BYTES
        return is_large and math.prod(value.type.sizes) % self.rank_count == 0


class TransferWriter:
    """Adds both sides of the transfers between the stages of one pipeline, each with a tag of its own."""

    def __init__(self, tensor_ranks: TensorRanks) -> None:
        self._tensor_ranks = tensor_ranks
        self._count = 0

    def add(self, value: Value, task: Task, source: Stage, destination: Stage, reason: Reason) -> None:
        """Give the destination a value that the source has."""
        if value.type.shape is None:
            raise GraphError(
                f"{value.node.label} would cross between two stages, but its number of dimensions is unknown; give the "
                "inputs shapes, or choose other cuts="
            )
        with source.replay.at(value.node), destination.replay.at(value.node):
            sent = source.tensor(value, task)
            sizes: list[dims.Dim | TensorHolder] = list(value.type.shape)
            if dims.UNKNOWN in value.type.shape:  # Only the sender can tell such a size.
                actual = self._move(ops.Shape(sent, dtype=dtypes.INT64), [len(sizes)], source, destination, reason)
                sizes = [actual[dim] if size == dims.UNKNOWN else size for dim, size in enumerate(value.type.shape)]
            payload = as_dtype(sent, dtypes.UINT8) if sent.data_type is dtypes.BOOL else sent
            if self._tensor_ranks.send_in_slices(value):
                received = ops.Reshape(
                    self._move_in_slices(payload, value, source, destination, reason), value.type.sizes
                )
            else:
                received = self._move(payload, sizes, source, destination, reason)
            destination.set(value, task, as_dtype(received, value.type.dtype))

    def _move_in_slices(
        self, sent: TensorHolder, value: Value, source: Stage, destination: Stage, reason: Reason
    ) -> TensorHolder:
        """Return the value's elements on the destination, as a vector."""
        rank_count, position, _ = self._tensor_ranks
        length = math.prod(value.type.sizes) // rank_count
        own_slice = ops.Slice(ops.Reshape(sent, [-1]), [position * length], [length])
        received = self._move(own_slice, [length], source, destination, reason)
        gathered = ops.HcomAllGather(received, rank_count, TENSOR_GROUP)
        destination.reasons[node_of(gathered).name] = Reason(Cause.IN_SLICES, value.node.name)
        return gathered

    def _move(
        self,
        sent: TensorHolder,
        sizes: Sequence[dims.Dim | TensorHolder],
        source: Stage,
        destination: Stage,
        reason: Reason,
    ) -> TensorHolder:
        tag = self._count
        self._count += 1
        send = ops.HcomSend(sent, PIPELINE_GROUP, tag, destination.index)
        source.reasons[node_of(send).name] = reason
        attrs = {"group": PIPELINE_GROUP, "sr_tag": tag, "src_rank": source.index, "dtype": sent.data_type}
        draft = destination.replay.draft
        known = [size for size in sizes if not isinstance(size, TensorHolder)]
        if all(isinstance(size, int) for size in sizes):
            (received,) = draft.add(ops.HcomReceive, (), {**attrs, "shape": sizes})
        else:
            shape = destination.replay.sizes(known) if len(known) == len(sizes) else sizes
            (received,) = draft.add(HcomReceiveSized, [shape], attrs)
        destination.reasons[node_of(received).name] = reason
        return received

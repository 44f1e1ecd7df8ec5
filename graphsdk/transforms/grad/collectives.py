"""Gradients of collectives.

Where a collective leaves the same value on all ranks, each has that value's whole gradient; `mesh.py` sees to it.
So the way back needs no sum, only this rank's part.
"""

from graphsdk import ops
from graphsdk.builder.call import Call
from graphsdk.errors import require
from graphsdk.ops.shape import count_of, count_up_to, shape_of, size_of
from graphsdk.transforms.grad.rules import Gradients, Tensor, or_zero, or_zeros, rule


def _check_is_sum(call: Call) -> None:
    require(call.attrs["reduction"] == "sum", f"the reduction {call.attrs['reduction']!r} has none; only 'sum' has")


@rule("HcomAllReduce")
def _all_reduce(call: Call, dy: Tensor) -> Gradients:
    _check_is_sum(call)
    return [dy]


@rule("HcomReduce")
def _reduce(call: Call, dy: Tensor) -> Gradients:
    _check_is_sum(call)
    return ops.HcomBroadcast([dy], 1, call.attrs["root_rank"], call.attrs["group"])


@rule("HcomReduceScatter")
def _reduce_scatter(call: Call, dy: Tensor) -> Gradients:
    _check_is_sum(call)
    return [ops.HcomAllGather(dy, call.attrs["rank_size"], call.attrs["group"])]


@rule("HcomAllGather")
def _all_gather(call: Call, dy: Tensor) -> Gradients:
    blocks = ops.Reshape(dy, [call.attrs["rank_size"], -1], axis=0, num_axes=1)
    return [ops.GatherV2(blocks, ops.HcomRankId(call.builder, call.attrs["group"]), 0)]


@rule("HcomBroadcast")
def _broadcast(call: Call, *dys: Tensor | None) -> Gradients:
    is_root = ops.Equal(ops.HcomRankId(call.builder, call.attrs["group"]), call.attrs["root_rank"])
    return [ops.SelectV2(is_root, dy, 0) for dy in or_zeros(call, dys)]


@rule("HcomAllToAll")
def _all_to_all(call: Call, dy: Tensor) -> Gradients:
    return call.again(dy)


@rule("HcomAllToAllV")
def _all_to_all_v(call: Call, dy: Tensor) -> Gradients:
    """Blocks that were sent may overlap, and those to receive may not; so they come back packed, and are added."""
    x, counts, starts, *received = call.inputs
    places = count_up_to(x, ops.ReduceSum(counts, [0]))
    ranks = count_up_to(x, size_of(counts, 0))
    ends = ops.ReduceSum(ops.SelectV2(ranks[:, None] >= ranks, counts, 0), [1])
    (packed,) = call.again(dy, *received, counts, ends - counts)
    sender = ops.ReduceSum(ops.Cast(places[:, None] >= ends, dst_type=ranks.data_type), [1])
    sources = places + ops.GatherV2(starts - ends + counts, sender, 0)
    return [ops.Reshape(ops.UnsortedSegmentSum(packed, sources, count_of(x)), shape_of(x))]


@rule("HcomSend")
def _send(call: Call) -> Gradients:
    x, attrs = call.inputs[0], call.attrs
    require(x._value.type.is_static, "its gradient is received, which needs a fixed shape; Reshape x to one")
    return [ops.HcomReceive(call.builder, attrs["group"], attrs["sr_tag"], attrs["dest_rank"], x.shape, x.data_type)]


@rule("HcomReceive")
def _receive(call: Call, dy: Tensor | None) -> Gradients:
    ops.HcomSend(or_zero(dy, call.outputs[0]), call.attrs["group"], call.attrs["sr_tag"], call.attrs["src_rank"])
    return []

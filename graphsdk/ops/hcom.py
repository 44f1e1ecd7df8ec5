"""Collectives, which communicate between ranks.

`group` is "hccl_world_group" or a name from `create_group`, and ranks count within the group. `fusion` and `fusion_id`
are hints about which messages may travel together, and change no result.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from graphsdk import ops
from graphsdk.builder import GraphBuilder, draft_of, type_of
from graphsdk.builder.draft import MAX_GROUP_NAME
from graphsdk.errors import require
from graphsdk.ir import TensorType, dims, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.traits import Collective
from graphsdk.ops.define import (
    Operand,
    OutputCount,
    Static,
    Tensor,
    check_output_count,
    emit,
    emit_all,
    operator,
)
from graphsdk.ops.rules import checks
from graphsdk.ops.rules.gradients import Gradients, OutputGradients, or_zero, or_zeros
from graphsdk.ops.rules.tensors import count_up_to, element_count, shape_of, size_of

Reduction = Literal["sum", "max", "min", "prod"]
Fusion = Literal[0, 1, 2]
Attributes = Mapping[str, Any]

_REDUCIBLE = dtypes.FLOATS | dtypes.SIGNED

# About the gradients here: where a collective leaves the same value on all ranks, `grad` gives each rank that value's
# whole gradient. So the way back needs no sum, only this rank's part.


def check_attributes(attrs: Attributes) -> None:
    """Check the attributes that several collectives have."""
    require(0 < len(attrs["group"]) <= MAX_GROUP_NAME, f"group must have 1 to {MAX_GROUP_NAME} characters")
    require(attrs.get("rank_size", 1) > 0, "rank_size must be at least 1")
    for name in ("root_rank", "dest_rank", "src_rank", "sr_tag"):
        require(attrs.get(name, 0) >= 0, f"{name} cannot be negative")


def _check_has_rows(x: TensorType, allowed: frozenset[DataType]) -> None:
    require(x.shape != (), "x cannot be a scalar; Reshape it to [1]")
    checks.check_dtype(allowed, x=x)


def _check_is_sum(reduction: Reduction) -> None:
    require(reduction == "sum", f"its reduction is {reduction!r}, and only 'sum' can be differentiated")


def _own_rank(beside: Tensor, group: str) -> Tensor:
    return draft_of(beside).add(HcomRankId, (), {"group": group})[0]


def own_block(x: Tensor, rank_size: int, group: str) -> Tensor:
    """Return the block of dimension 0 that this rank would bring to an all-gather of x."""
    blocks = ops.Reshape(x, [rank_size, -1], axis=0, num_axes=1)
    return ops.GatherV2(blocks, _own_rank(x, group), 0)


def _reduced_type(x: TensorType, attrs: Attributes) -> TensorType:
    check_attributes(attrs)
    checks.check_dtype(_REDUCIBLE, x=x)
    return x


@operator(_reduced_type, collective=Collective(same_result=True, all_reduces=True, can_batch=True), fresh_output=True)
def HcomAllReduce(x: Operand, reduction: Reduction, group: str, fusion: Fusion = 1, fusion_id: int = -1) -> Tensor:
    """Gives the element-wise `reduction` of x over the `group`, with the same bits on every rank.

    Small all-reduces that do not depend on each other travel together. With `fusion=0` this one never does, with 1 it
    does wherever it can, and with 2 only beside those of the same `fusion_id`. The results are the same either way.
    """
    return emit(HcomAllReduce, locals())


@HcomAllReduce.gradient
def _all_reduce_gradient(dy: Tensor, reduction: Reduction) -> Gradients:
    _check_is_sum(reduction)
    return {"x": dy}


@operator(_reduced_type, collective=Collective())
def HcomReduce(
    x: Operand, root_rank: int, reduction: Reduction, group: str, fusion: Fusion = 0, fusion_id: int = -1
) -> Tensor:
    """Gives the element-wise `reduction` of x over the `group` on `root_rank`, and zeros on the other ranks.

    `fusion` and `fusion_id` change nothing here.
    """
    return emit(HcomReduce, locals())


@HcomReduce.gradient
def _reduce_gradient(dy: Tensor, root_rank: int, reduction: Reduction, group: str) -> Gradients:
    _check_is_sum(reduction)
    return {"x": HcomBroadcast([dy], 1, root_rank, group)[0]}


def _all_gather_type(x: TensorType, rank_size: int, attrs: Attributes) -> TensorType:
    check_attributes(attrs)
    _check_has_rows(x, dtypes.NUMBERS)
    return x.with_shape(x.shape and (dims.product((x.shape[0], rank_size)), *x.shape[1:]))


@operator(_all_gather_type, collective=Collective(same_result=True, gathers=True), same_in_fixed_point=True)
def HcomAllGather(x: Operand, rank_size: int, group: str, fusion: Fusion = 0, fusion_id: int = -1) -> Tensor:
    """Gives the x of every rank of the `group`, joined along dimension 0 in rank order.

    `rank_size` is the number of ranks in the group. `fusion` and `fusion_id` change nothing here.
    """
    return emit(HcomAllGather, locals())


@HcomAllGather.gradient
def _all_gather_gradient(dy: Tensor, rank_size: int, group: str) -> Gradients:
    return {"x": own_block(dy, rank_size, group)}


def _reduce_scatter_type(x: TensorType, rank_size: int, attrs: Attributes) -> TensorType:
    check_attributes(attrs)
    _check_has_rows(x, _REDUCIBLE)
    return x.with_shape(x.shape and (dims.divide(x.shape[0], rank_size, "dimension 0"), *x.shape[1:]))


@operator(_reduce_scatter_type, collective=Collective(scatters=True))
def HcomReduceScatter(
    x: Operand, reduction: Reduction, group: str, rank_size: int, fusion: Fusion = 0, fusion_id: int = -1
) -> Tensor:
    """Takes the element-wise `reduction` of x over the `group`, and gives rank r block r of its dimension 0.

    `rank_size` is the number of ranks in the group. `fusion` and `fusion_id` change nothing here.
    """
    return emit(HcomReduceScatter, locals())


@HcomReduceScatter.gradient
def _reduce_scatter_gradient(dy: Tensor, reduction: Reduction, group: str, rank_size: int) -> Gradients:
    _check_is_sum(reduction)
    return {"x": HcomAllGather(dy, rank_size, group)}


def _broadcast_type(x: list[TensorType], attrs: Attributes) -> list[TensorType]:
    check_attributes(attrs)
    require(x, "x must hold at least one tensor")
    for tensor in x:
        checks.check_dtype(dtypes.NUMBERS, x=tensor)
    return list(x)


@operator(_broadcast_type, collective=Collective(same_result=True), same_in_fixed_point=True)
def HcomBroadcast(
    x: Sequence[Operand], y_num: OutputCount, root_rank: int, group: str, fusion: Fusion = 0, fusion_id: int = -1
) -> list[Tensor]:
    """Gives every rank of the `group` the list of tensors x that `root_rank` has.

    y_num is the list's length. `fusion` and `fusion_id` change nothing here.
    """
    if isinstance(x, list | tuple):
        check_output_count(y_num, len(x), "the number of tensors")
    return emit_all(HcomBroadcast, locals())


@HcomBroadcast.gradient
def _broadcast_gradient(dys: OutputGradients, ys: list[Tensor], root_rank: int, group: str) -> Gradients:
    is_root = ops.Equal(_own_rank(ys[0], group), root_rank)
    return {"x": [ops.SelectV2(is_root, dy, 0) for dy in or_zeros(dys, ys)]}


def _all_to_all_type(x: TensorType, attrs: Attributes) -> TensorType:
    check_attributes(attrs)
    _check_has_rows(x, dtypes.NUMBERS)
    return x


@operator(_all_to_all_type, collective=Collective(equal_blocks=True), same_in_fixed_point=True)
def HcomAllToAll(x: Operand, group: str) -> Tensor:
    """Splits the elements of x into one block for each rank of the `group`, and exchanges them.

    Block j of rank i becomes block i of rank j.
    """
    return emit(HcomAllToAll, locals())


@HcomAllToAll.gradient
def _all_to_all_gradient(dy: Tensor, group: str) -> Gradients:
    return {"x": HcomAllToAll(dy, group)}


def _all_to_all_v_type(send_data: TensorType, inputs: Mapping[str, Any], attrs: Attributes) -> TensorType:
    check_attributes(attrs)
    checks.check_dtype(dtypes.NUMBERS, send_data=send_data)
    ports = ("send_counts", "send_displacements", "recv_counts", "recv_displacements")
    lists = {port: checks.static_ints(port, inputs[port]) for port in ports}
    for port, numbers in lists.items():
        checks.check_shape(checks.shape_with_rank("send_counts", inputs["send_counts"], 1), **{port: inputs[port]})
        require(min(numbers or [0]) >= 0, f"{port} cannot hold a negative number")

    if send_data.is_static:
        sent = _blocks(lists["send_displacements"], lists["send_counts"])
        end = max((stop for start, stop in sent if start < stop), default=0)
        held = int(dims.product(send_data.sizes))
        require(end <= held, f"the blocks to send reach element {end}, but send_data holds {held}")
    received = _blocks(lists["recv_displacements"], lists["recv_counts"])
    if not received:
        return send_data.with_shape((dims.UNKNOWN,))
    filled = sorted((start, stop) for start, stop in received if start < stop)
    are_apart = all(earlier_stop <= start for (_, earlier_stop), (start, _) in itertools.pairwise(filled))
    require(are_apart, "the blocks to receive overlap")
    return send_data.with_shape((max(stop for _, stop in received),))


def _blocks(starts: Sequence[int] | None, counts: Sequence[int] | None) -> list[tuple[int, int]]:
    """Return the start and the stop of each block, or nothing if they are known only in the run."""
    if starts is None or counts is None:
        return []
    return [(start, start + count) for start, count in zip(starts, counts, strict=True)]


@operator(
    _all_to_all_v_type, collective=Collective(count_ports=("send_counts", "recv_counts")), same_in_fixed_point=True
)
def HcomAllToAllV(
    send_data: Operand,
    send_counts: Static,
    send_displacements: Static,
    recv_counts: Static,
    recv_displacements: Static,
    group: str,
) -> Tensor:
    """Exchanges blocks of uneven sizes between the ranks of the `group`. The output is flat, with zeros in any gaps.

    Args:
        send_counts: For each rank, the number of elements of `send_data` to send to it.
        send_displacements: Where each of those blocks starts.
        recv_counts: For each rank, the number of elements to receive from it.
        recv_displacements: Where each of those blocks starts in the output.
    """
    return emit(HcomAllToAllV, locals())


@HcomAllToAllV.gradient
def _all_to_all_v_gradient(
    dy: Tensor,
    send_data: Tensor,
    send_counts: Tensor,
    send_displacements: Tensor,
    recv_counts: Tensor,
    recv_displacements: Tensor,
    group: str,
) -> Gradients:
    """Blocks that were sent may overlap, and those to receive may not. So they come back packed, and are added."""
    packed_places = count_up_to(dy, ops.ReduceSum(send_counts, [0]))
    ranks = count_up_to(dy, size_of(send_counts, 0))
    packed_ends = ops.ReduceSum(ops.SelectV2(ranks[:, None] >= ranks, send_counts, 0), [1])
    packed = HcomAllToAllV(dy, recv_counts, recv_displacements, send_counts, packed_ends - send_counts, group)
    rank_of_place = ops.ReduceSum(ops.Cast(packed_places[:, None] >= packed_ends, dst_type=ranks.data_type), [1])
    sources = packed_places + ops.GatherV2(send_displacements - packed_ends + send_counts, rank_of_place, 0)
    flat = ops.UnsortedSegmentSum(packed, sources, element_count(send_data))
    return {"send_data": ops.Reshape(flat, shape_of(send_data))}


def _no_output_type(x: TensorType, attrs: Attributes) -> list[TensorType]:
    check_attributes(attrs)
    checks.check_dtype(dtypes.NUMBERS, x=x)
    return []


@operator(_no_output_type, collective=Collective(direction="send"), same_in_fixed_point=True)
def HcomSend(x: Operand, group: str, sr_tag: int, dest_rank: int) -> Tensor:
    """Sends x to `dest_rank` of the `group`, and waits for the HcomReceive with the same `sr_tag`.

    It has no output. The handle that it gives serves for control edges, and for `grad` in a pipeline.
    """
    return emit(HcomSend, locals())


@HcomSend.gradient
def _send_gradient(x: Tensor, group: str, sr_tag: int, dest_rank: int) -> Gradients:
    require(type_of(x).is_static, "its gradient is received, which needs a fixed shape; Reshape x to one")
    attrs = {"group": group, "sr_tag": sr_tag, "src_rank": dest_rank, "shape": x.shape, "dtype": x.data_type}
    return {"x": draft_of(x).add(HcomReceive, (), attrs)[0]}


def _receive_type(shape: tuple[int, ...], dtype: DataType, attrs: Attributes) -> TensorType:
    check_attributes(attrs)
    require(min(shape, default=0) >= 0, "shape must give every size")
    require(dtype in dtypes.NUMBERS, "dtype cannot be bool")
    return TensorType(dtype, shape)


@operator(_receive_type, collective=Collective(direction="receive", payload="outputs"))
def HcomReceive(
    builder: GraphBuilder, group: str, sr_tag: int, src_rank: int, shape: Sequence[int], dtype: DataType
) -> Tensor:
    """Gives what the HcomSend with the same `sr_tag` sends from `src_rank` of the `group`.

    It has no input, so it takes the `builder`. The `shape` and the `dtype` must be the sender's.
    """
    return emit(HcomReceive, locals())


@HcomReceive.gradient
def _receive_gradient(dy: Tensor | None, y: Tensor, group: str, sr_tag: int, src_rank: int) -> Gradients:
    HcomSend(or_zero(dy, y), group, sr_tag, src_rank)
    return {}


def _sized_receive_type(shape: TensorType, dtype: DataType, attrs: Attributes) -> TensorType:
    return _receive_type((), dtype, attrs).with_shape(checks.static_shape("shape", shape))


@operator(
    _sized_receive_type,
    collective=Collective(direction="receive", payload="outputs"),
    internal=True,
    no_gradient="`shard` added it; differentiate the graph before it is split",
)
def HcomReceiveSized(shape: Static, *, group: str, sr_tag: int, src_rank: int, dtype: DataType) -> Tensor:
    """Is an HcomReceive whose shape is an input, so that it can hold named sizes."""
    return emit(HcomReceiveSized, locals())


def _number_type(attrs: Attributes) -> TensorType:
    check_attributes(attrs)
    return TensorType(dtypes.INT64, ())


@operator(_number_type, collective=Collective(tells="rank"))
def HcomRankId(builder: GraphBuilder, group: str) -> Tensor:
    """Gives this rank's place in the `group`, as an int64 scalar of the `builder`.

    It sends nothing, but all members must have the node. This is graphsdk's own operator, and GE has none like it.
    """
    return emit(HcomRankId, locals())


@operator(_number_type, collective=Collective(same_result=True, tells="size"))
def HcomRankSize(builder: GraphBuilder, group: str) -> Tensor:
    """Gives the number of ranks in the `group`, as an int64 scalar of the `builder`.

    It sends nothing, but all members must have the node. This is graphsdk's own operator, and GE has none like it.
    """
    return emit(HcomRankSize, locals())


@operator(_no_output_type, collective=Collective(), internal=True, stops_gradient=True, same_in_fixed_point=True)
def HcomCheckLoss(x: Operand, group: str) -> Tensor:
    """Fails the run unless all ranks of the group have the same x, as the backward pass takes for granted."""
    return emit(HcomCheckLoss, locals())

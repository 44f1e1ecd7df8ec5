"""Collectives. `group` is "hccl_world_group" or a name from `create_group`; ranks count within the group."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

from graphsdk.builder import GraphBuilder
from graphsdk.builder.builder import MAX_GROUP_NAME
from graphsdk.errors import require
from graphsdk.ir import Effect, TensorType, dims, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.opdef import TypeRule
from graphsdk.ops import linalg, rules
from graphsdk.ops.define import Auxiliary, Operand, OutputCount, Static, Tensor, check_count, emit, emit_all, operator

Reduction = Literal["sum", "max", "min", "prod"]
Fusion = Literal[0, 1, 2]
_REDUCIBLE = dtypes.FLOATS | dtypes.SIGNED


def _collective(infer: TypeRule) -> TypeRule:
    def checked(*operands: Any, **attrs: Any) -> TensorType | list[TensorType]:
        require(0 < len(attrs["group"]) <= MAX_GROUP_NAME, f"group must have 1 to {MAX_GROUP_NAME} characters")
        require(attrs.get("rank_size", 1) > 0, "rank_size must be at least 1")
        for name in ("root_rank", "dest_rank", "src_rank", "sr_tag"):
            require(attrs.get(name, 0) >= 0, f"{name} cannot be negative")
        return infer(*operands, **attrs)

    return checked


def _moved(x: TensorType, allowed: frozenset[DataType] = dtypes.NUMBERS) -> TensorType:
    rules.check_dtype(allowed, x=x)
    return x.with_shape(x.shape)  # What this rank knows of the elements says nothing of the result.


def _blocks(x: TensorType, allowed: frozenset[DataType] = dtypes.NUMBERS) -> TensorType:
    require(x.shape != (), "x cannot be a scalar; Reshape it to [1]")
    return _moved(x, allowed)


@_collective
def _reduced(x: TensorType, **_: Any) -> TensorType:
    return _moved(x, _REDUCIBLE)


@operator(_reduced, Effect.COMMUNICATION)
def HcomAllReduce(x: Operand, reduction: Reduction, group: str, fusion: Fusion = 1, fusion_id: int = -1) -> Tensor:
    """The element-wise reduction over the group, with the same bits on every rank.

    Small all-reduces that do not depend on each other travel together: never with fusion=0, wherever
    they can with 1, and only among equal `fusion_id`s with 2. Results are the same either way.
    """
    return emit(HcomAllReduce, locals())


@operator(_reduced, Effect.COMMUNICATION)
def HcomReduce(
    x: Operand, root_rank: int, reduction: Reduction, group: str, fusion: Fusion = 0, fusion_id: int = -1
) -> Tensor:
    """The element-wise reduction on the root, and zeros on the other ranks."""
    return emit(HcomReduce, locals())


@_collective
def _all_gather(x: TensorType, *, rank_size: int, **_: Any) -> TensorType:
    shape = _blocks(x).shape
    return x.with_shape(shape and (dims.product((shape[0], rank_size)), *shape[1:]))


@operator(_all_gather, Effect.COMMUNICATION)
def HcomAllGather(x: Operand, rank_size: int, group: str, fusion: Fusion = 0, fusion_id: int = -1) -> Tensor:
    """Every rank's x, joined along dimension 0 in rank order."""
    return emit(HcomAllGather, locals())


@_collective
def _reduce_scatter(x: TensorType, *, rank_size: int, **_: Any) -> TensorType:
    shape = _blocks(x, _REDUCIBLE).shape
    return x.with_shape(shape and (dims.divide(shape[0], rank_size, "dimension 0"), *shape[1:]))


@operator(_reduce_scatter, Effect.COMMUNICATION)
def HcomReduceScatter(
    x: Operand, reduction: Reduction, group: str, rank_size: int, fusion: Fusion = 0, fusion_id: int = -1
) -> Tensor:
    """Reduces over the group; rank r keeps block r of dimension 0."""
    return emit(HcomReduceScatter, locals())


@_collective
def _broadcast(x: list[TensorType], **_: Any) -> list[TensorType]:
    require(x, "x must hold at least one tensor")
    return list(map(_moved, x))


@operator(_broadcast, Effect.COMMUNICATION)
def HcomBroadcast(
    x: Sequence[Operand], y_num: OutputCount, root_rank: int, group: str, fusion: Fusion = 0, fusion_id: int = -1
) -> list[Tensor]:
    """The root's list of tensors, on every rank."""
    if isinstance(x, list | tuple):
        check_count(HcomBroadcast, y_num, len(x), "the number of tensors")
    return emit_all(HcomBroadcast, locals())


@operator(_collective(lambda x, **_: _blocks(x)), Effect.COMMUNICATION)
def HcomAllToAll(x: Operand, group: str) -> Tensor:
    """Cuts x's elements into one block for each rank. Block j of rank i becomes block i of rank j."""
    return emit(HcomAllToAll, locals())


@_collective
def _all_to_all_v(send_data: TensorType, *lists: TensorType, **_: Any) -> TensorType:
    rules.check_dtype(dtypes.NUMBERS, send_data=send_data)
    names = ("send_counts", "send_displacements", "recv_counts", "recv_displacements")
    values = [rules.ints(name, operand) for name, operand in zip(names, lists, strict=True)]
    for name, operand, numbers in zip(names, lists, values, strict=True):
        rules.check_shape(rules.shape_of(names[0], lists[0], 1), **{name: operand})
        require(min(numbers or [0]) >= 0, f"{name} cannot hold a negative number")
    send_counts, send_starts, counts, starts = values
    if send_counts and send_starts and send_data.is_static:
        end = max(count and start + count for start, count in zip(send_starts, send_counts, strict=True))
        held = int(dims.product(send_data.sizes))
        require(end <= held, f"the blocks to send reach element {end}, but send_data holds {held}")
    if not counts or not starts:
        return send_data.with_shape((dims.UNKNOWN,))
    spans = [(start, start + count) for start, count in zip(starts, counts, strict=True)]
    filled = sorted(span for span in spans if span[0] < span[1])
    require(all(a[1] <= b[0] for a, b in itertools.pairwise(filled)), "the blocks to receive overlap")
    return send_data.with_shape((max(end for _, end in spans),))


@operator(_all_to_all_v, Effect.COMMUNICATION)
def HcomAllToAllV(
    send_data: Operand,
    send_counts: Static,
    send_displacements: Static,
    recv_counts: Static,
    recv_displacements: Static,
    group: str,
) -> Tensor:
    """An all-to-all of uneven blocks, counted in elements. The output is flat, with zeros in any gaps."""
    return emit(HcomAllToAllV, locals())


@_collective
def sent_type(x: TensorType, **_: Any) -> list[TensorType]:
    _moved(x)
    return []


@operator(sent_type, Effect.COMMUNICATION)
def HcomSend(x: Operand, group: str, sr_tag: int, dest_rank: int) -> Tensor:
    """Sends x, and waits for the HcomReceive with the same tag. The handle serves only for control edges."""
    return emit(HcomSend, locals())


@_collective
def _receive(*, shape: tuple[int, ...], dtype: DataType, **_: Any) -> TensorType:
    require(min(shape, default=0) >= 0, "shape must give every size")
    require(dtype in dtypes.NUMBERS, "dtype cannot be bool")
    return TensorType(dtype, shape)


@operator(_receive, Effect.COMMUNICATION)
def HcomReceive(
    builder: GraphBuilder, group: str, sr_tag: int, src_rank: int, shape: Sequence[int], dtype: DataType
) -> Tensor:
    """What the HcomSend with the same tag sends. The shape and dtype must be the sender's."""
    return emit(HcomReceive, locals())


_number = _collective(lambda **_: TensorType(dtypes.INT64, ()))


@operator(_number, Effect.COMMUNICATION)
def HcomRankId(builder: GraphBuilder, group: str) -> Tensor:
    """This rank's place in the group, as an int64 scalar. It sends nothing, but all members must have the node.

    This is graphsdk's own operator; GE has none like it.
    """
    return emit(HcomRankId, locals())


@operator(_number, Effect.COMMUNICATION)
def HcomRankSize(builder: GraphBuilder, group: str) -> Tensor:
    """The number of ranks in the group, as an int64 scalar. All members must have the node.

    This is graphsdk's own operator; GE has none like it.
    """
    return emit(HcomRankSize, locals())


@_collective
def _matmul_all_reduce(*operands: Any, **attrs: Any) -> TensorType:
    x1, x2, bias, x3, antiquant_scale, antiquant_offset, dequant, per_token, comm_scale_1, comm_scale_2 = operands
    rules.refuse(
        "is not implemented",
        antiquant_scale=antiquant_scale,
        antiquant_offset=antiquant_offset,
        comm_quant_scale_1=comm_scale_1,
        comm_quant_scale_2=comm_scale_2,
    )
    rules.check_dtype(dtypes.FLOATS | {dtypes.INT8}, x1=x1)
    rules.check_dtype(frozenset({x1.dtype}), x2=x2)
    shape = linalg.product_shape(x1, x2.with_shape(rules.shape_of("x2", x2, 2)), attrs)
    dtype = x1.dtype
    if dtype is dtypes.INT8:
        require(dequant is not None, "int8 operands need dequant_scale")
        rules.check_dtype(dtypes.FLOATS, dequant_scale=dequant, pertoken_scale=per_token)
        rules.check_dtype(frozenset({dtypes.INT32}), bias=bias)
        rules.check_broadcasts_to(shape and (1, shape[-1]), dequant_scale=dequant)
        rules.check_shape(shape and (dims.product(shape[:-1]),), pertoken_scale=per_token)
        dtype = dtypes.BF16 if dtypes.BF16 in (dequant.dtype, x3 and x3.dtype) else dtypes.FP16
    else:
        rules.refuse("is for int8 operands", dequant_scale=dequant, pertoken_scale=per_token)
        rules.check_dtype(dtypes.FLOATS, bias=bias)
    rules.check_dtype(dtypes.FLOATS, x3=x3)
    rules.check_shape(shape and shape[-1:], bias=bias)
    rules.check_shape(shape, x3=x3)
    return TensorType(dtype, shape)


@operator(_matmul_all_reduce, Effect.COMMUNICATION)
def MatmulAllReduce(
    x1: Operand,
    x2: Operand,
    bias: Auxiliary | None = None,
    x3: Auxiliary | None = None,
    antiquant_scale: Auxiliary | None = None,
    antiquant_offset: Auxiliary | None = None,
    dequant_scale: Auxiliary | None = None,
    pertoken_scale: Auxiliary | None = None,
    comm_quant_scale_1: Auxiliary | None = None,
    comm_quant_scale_2: Auxiliary | None = None,
    *,
    group: str,
    reduce_op: Literal["sum"] = "sum",
    is_trans_a: bool = False,
    is_trans_b: bool = False,
    comm_turn: int = 0,
    antiquant_group_size: Literal[0] = 0,
) -> Tensor:
    """allreduce(x1 x2 + bias + x3), so bias and x3 count once for each rank.

    With int8 operands it is allreduce(dequant_scale * pertoken_scale * (x1 x2 + bias) + x3), in fp16, or
    in bf16 if dequant_scale or x3 is. The antiquant and comm_quant inputs are not implemented.
    """
    return emit(MatmulAllReduce, locals())

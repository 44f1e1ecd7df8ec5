"""Matrix products that are fused with a collective, as tensor and sequence parallelism use them.

x2 is a matrix, and x1 has two dimensions or more. Sequence parallelism splits dimension 0, so a batch of sequences has
the shape [sequence, batch, hidden].

The shapes of MatmulReduceScatter and AllGatherMatmul depend on `rank_size`, the number of ranks in the group. Its
default of 0 takes that number from `create_group`. A builder does not know the size of "hccl_world_group", so there
0 is refused.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from graphsdk.errors import require
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ir.traits import Collective
from graphsdk.ops import linalg
from graphsdk.ops.define import Auxiliary, Operand, Tensor, draft_among, emit, emit_all, operator
from graphsdk.ops.hcom import Attributes, HcomAllGather, check_attributes
from graphsdk.ops.rules import checks
from graphsdk.ops.rules.gradients import Call, Gradients

_TRANSPOSE_FLAGS = ("is_trans_a", "is_trans_b")


def _matmul_all_reduce_type(
    x1: TensorType,
    x2: TensorType,
    bias: TensorType | None,
    x3: TensorType | None,
    dequant_scale: TensorType | None,
    pertoken_scale: TensorType | None,
    inputs: Mapping[str, Any],
    attrs: Attributes,
) -> TensorType:
    check_attributes(attrs)
    unimplemented = ("antiquant_scale", "antiquant_offset", "comm_quant_scale_1", "comm_quant_scale_2")
    checks.check_absent("is not implemented", **{port: inputs[port] for port in unimplemented})
    checks.check_dtype(dtypes.FLOATS | {dtypes.INT8}, x1=x1)
    checks.check_same_dtype(x1, x2=x2)
    matrix = x2.with_shape(checks.shape_with_rank("x2", x2, 2))
    sizes = linalg.product_shape(x1, matrix, attrs["is_trans_a"], attrs["is_trans_b"])
    if x1.dtype is dtypes.INT8:
        require(dequant_scale is not None, "int8 operands need dequant_scale")
        checks.check_dtype(dtypes.FLOATS, dequant_scale=dequant_scale, pertoken_scale=pertoken_scale)
        checks.check_dtype(frozenset({dtypes.INT32}), bias=bias)
        checks.check_broadcasts_to(sizes and (1, sizes[-1]), dequant_scale=dequant_scale)
        checks.check_shape(sizes and (dims.product(sizes[:-1]),), pertoken_scale=pertoken_scale)
        has_bf16 = any(operand is not None and operand.dtype is dtypes.BF16 for operand in (dequant_scale, x3))
        dtype = dtypes.BF16 if has_bf16 else dtypes.FP16
    else:
        checks.check_absent("is for int8 operands", dequant_scale=dequant_scale, pertoken_scale=pertoken_scale)
        checks.check_dtype(dtypes.FLOATS, bias=bias)
        dtype = x1.dtype
    checks.check_dtype(dtypes.FLOATS, x3=x3)
    checks.check_shape(sizes and sizes[-1:], bias=bias)
    checks.check_shape(sizes, x3=x3)
    return TensorType(dtype, sizes)


def _refuse_int8_operands(node: Node) -> str | None:
    return "it works in int8; train in floats" if node.input("x1").type.dtype is dtypes.INT8 else None


@operator(
    _matmul_all_reduce_type,
    collective=Collective(payload="outputs", same_result=True, all_reduces=True),
    transpose_flags=_TRANSPOSE_FLAGS,
    addends={0: ("bias", "x3")},
    no_gradient=_refuse_int8_operands,
)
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
    """Gives the sum of x1 x2 + bias + x3 over the `group`. So bias and x3 count once for each rank.

    With int8 operands, it sums dequant_scale * pertoken_scale * (x1 x2 + bias) + x3. The result is then fp16, or bf16
    if dequant_scale or x3 is.

    Args:
        antiquant_scale: It is not implemented, and neither are `antiquant_offset`, `antiquant_group_size`,
            `comm_quant_scale_1` and `comm_quant_scale_2`.
        reduce_op: It must be "sum".
        is_trans_a: Whether x1 is transposed first. `is_trans_b` says so of x2.
        comm_turn: A scheduling hint for a card, which changes no result.
    """
    return emit(MatmulAllReduce, locals())


MatmulAllReduce.gradient(linalg.matmul_gradient)


def _given_or_declared_size(rank_size: int, group: str, *operands: Operand) -> int:
    """Replace a `rank_size` of 0 by the size of the declared group, if all its sets of ranks have one size."""
    draft = draft_among(operands)
    if rank_size != 0 or draft is None or not isinstance(group, str):
        return rank_size
    sizes = {len(ranks) for ranks in draft.groups.get(group, ())}
    return sizes.pop() if len(sizes) == 1 else rank_size


def _local_product_type(x1: TensorType, x2: TensorType, bias: TensorType | None, attrs: Attributes) -> TensorType:
    """Return the type of x1 x2 + bias on one rank, for an operator that gathers or scatters."""
    require(
        attrs["rank_size"] != 0,
        f"rank_size is 0, but the result's shape depends on it, and no create_group gives {attrs['group']!r} one size; "
        "pass the number of ranks in the group as rank_size",
    )
    check_attributes(attrs)
    checks.check_dtype(dtypes.FLOATS, x1=x1, bias=bias)
    checks.check_same_dtype(x1, x2=x2)
    matrix = checks.shape_with_rank("x2", x2, 2)
    sizes = linalg.product_shape(x1, x2.with_shape(matrix), attrs["is_trans_a"], attrs["is_trans_b"])
    _, columns = linalg.matrix_sizes(matrix, attrs["is_trans_b"])
    checks.check_shape((columns,), bias=bias)
    return TensorType(x1.dtype, sizes)


def _matmul_reduce_scatter_type(
    x1: TensorType, x2: TensorType, bias: TensorType | None, rank_size: int, attrs: Attributes
) -> TensorType:
    product = _local_product_type(x1, x2, bias, attrs)
    if product.shape is None:
        return product
    rows = dims.divide(product.shape[0], rank_size, "dimension 0 of the product")
    return product.with_shape((rows, *product.shape[1:]))


@operator(
    _matmul_reduce_scatter_type,
    collective=Collective(payload="outputs", scatters=True),
    transpose_flags=_TRANSPOSE_FLAGS,
    addends={0: ("bias",)},
)
def MatmulReduceScatter(
    x1: Operand,
    x2: Operand,
    bias: Auxiliary | None = None,
    *,
    group: str,
    reduce_op: Literal["sum"] = "sum",
    is_trans_a: bool = False,
    is_trans_b: bool = False,
    comm_turn: int = 0,
    rank_size: int = 0,
) -> Tensor:
    """Sums x1 x2 + bias over the `group`, and gives rank r block r of dimension 0. So bias counts once for each rank.

    Args:
        reduce_op: It must be "sum".
        is_trans_a: Whether x1 is transposed first. `is_trans_b` says so of x2.
        comm_turn: A scheduling hint for a card, which changes no result.
        rank_size: The number of ranks in the group, or 0 for the size that `create_group` gave it.
    """
    rank_size = _given_or_declared_size(rank_size, group, x1, x2)
    return emit(MatmulReduceScatter, locals())


@MatmulReduceScatter.gradient
def _matmul_reduce_scatter_gradient(
    dy: Tensor, x1: Tensor, x2: Tensor, group: str, rank_size: int, call: Call
) -> Gradients:
    return linalg.matmul_gradient(HcomAllGather(dy, rank_size, group), x1, x2, call)


class AllGatherMatmulOutput(NamedTuple):
    y: Tensor
    gather_out: Tensor


def _all_gather_matmul_type(
    x1: TensorType, x2: TensorType, bias: TensorType | None, rank_size: int, attrs: Attributes
) -> list[TensorType]:
    require(attrs["gather_index"] == 0, "gather_index must be 0, which gathers x1; to gather x2, use HcomAllGather")
    require(not attrs["is_trans_a"], "is_trans_a is not implemented; Transpose x1 first, or use HcomAllGather")
    gathered = x1.with_shape(x1.shape and (dims.product((x1.shape[0], rank_size)), *x1.shape[1:]))
    product = _local_product_type(gathered, x2, bias, attrs)
    return [product, gathered if attrs["is_gather_out"] else x1.with_shape((0,))]


@operator(
    _all_gather_matmul_type,
    collective=Collective(payload="first input", gathers_x1=True),
    transpose_flags=_TRANSPOSE_FLAGS,
    addends={0: ("bias",)},
)
def AllGatherMatmul(
    x1: Operand,
    x2: Operand,
    bias: Auxiliary | None = None,
    *,
    group: str,
    is_trans_a: bool = False,
    is_trans_b: bool = False,
    gather_index: int = 0,
    comm_turn: int = 0,
    rank_size: int = 0,
    is_gather_out: bool = True,
) -> AllGatherMatmulOutput:
    """Joins the x1 of every rank of the `group` along dimension 0, as gather_out, and gives y = gather_out x2 + bias.

    x2 and bias are each rank's own, and may have another number of columns on each.

    Args:
        is_trans_a: It must be false.
        is_trans_b: Whether x2 is transposed first.
        gather_index: Which operand is gathered. It must be 0, for x1.
        comm_turn: A scheduling hint for a card, which changes no result.
        rank_size: The number of ranks in the group, or 0 for the size that `create_group` gave it.
        is_gather_out: If it is false, gather_out is empty, with the shape [0]. The gradient of x2 then gathers x1
            again, which saves memory and costs one more all-gather.
    """
    rank_size = _given_or_declared_size(rank_size, group, x1, x2)
    return AllGatherMatmulOutput(*emit_all(AllGatherMatmul, locals()))


# Because of the trait `gathers_x1`, the rule gets the gathered x1, and `grad` takes its gradient back to the ranks.
AllGatherMatmul.gradient(linalg.matmul_gradient)

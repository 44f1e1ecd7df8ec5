"""Mixture of experts."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from graphsdk.errors import require
from graphsdk.ir import TensorType, dims, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ops import rules
from graphsdk.ops.define import Auxiliary, Operand, Tensor, emit, emit_all, operator


class DynamicQuantOutput(NamedTuple):
    y: Tensor
    scale: Tensor


def _dynamic_quant(
    x: TensorType, smooth_scales: TensorType | None, group_index: TensorType | None, *, dst_type: DataType
) -> list[TensorType]:
    require(dst_type is dtypes.INT8, f"dst_type = {dst_type} is not implemented; use int8")
    rules.check_dtype(dtypes.FLOATS, x=x, smooth_scales=smooth_scales)
    rules.check_dtype(dtypes.INDICES, group_index=group_index)
    require(x.shape is None or len(x.shape) >= 2, "x must have at least 2 dimensions")
    width = x.shape[-1] if x.shape else dims.UNKNOWN
    require(width != 0, "x's last dimension is empty")
    require(group_index is None or smooth_scales is not None, "group_index needs smooth_scales")
    groups = () if group_index is None else rules.shape_of("group_index", group_index, 1)
    rules.check_shape((*groups, width), smooth_scales=smooth_scales)
    return [x.with_dtype(dtypes.INT8), TensorType(dtypes.FP32, x.shape and x.shape[:-1])]


@operator(_dynamic_quant)
def DynamicQuant(
    x: Operand,
    smooth_scales: Operand | None = None,
    group_index: Auxiliary | None = None,
    *,
    dst_type: DataType = DataType.DT_INT8,
) -> DynamicQuantOutput:
    """With t = x * smooth_scales: scale = max|t| / 127 for each row, and y = round(t / scale).

    A row of zeros gives scale 0 and y 0. `group_index` holds running totals of rows, the last being all
    of them; group e uses row e of smooth_scales.
    """
    return DynamicQuantOutput(*emit_all(DynamicQuant, locals()))


class GatingOutput(NamedTuple):
    y: Tensor
    expert_idx: Tensor
    row_idx: Tensor


def _gating(x: TensorType, finished: TensorType | None, *, k: int) -> list[TensorType]:
    rules.check_dtype(dtypes.FLOATS, x=x)
    rules.check_dtype(frozenset({dtypes.BOOL}), finished=finished)
    require(x.shape is None or len(x.shape) in (2, 3), "x must have 2 or 3 dimensions")
    limit = min(int(x.shape[-1]), 1024) if x.shape and dims.is_static(x.shape[-1]) else 1024
    require(1 <= k <= limit, f"k must be from 1 to {limit}; got {k}")
    rules.check_shape(x.shape and x.shape[:-1], finished=finished)
    shape = x.shape and (*x.shape[:-1], k)
    return [x.with_shape(shape), TensorType(dtypes.INT32, shape), TensorType(dtypes.INT32, shape)]


@operator(_gating)
def MoeGatingTopKSoftmax(x: Operand, finished: Auxiliary | None = None, *, k: int) -> GatingOutput:
    """The top k of softmax(x) over the E experts, not renormalised; of equal ones, the lower expert first.

    A finished row gets expert_idx = E. With T rows, row_idx[t, j] = j T + t.
    """
    return GatingOutput(*emit_all(MoeGatingTopKSoftmax, locals()))


def _finalize_routing(*operands: Any, dtype: DataType, output_bs: int, **attrs: Any) -> TensorType:
    x, w, scale, bias, per_token, group_list, shared, logit, row_index, offset = operands
    require(dtype is dtypes.FP32, f"dtype = {dtype} is not implemented; use float32")
    rules.refuse("is for int4 weights, which are not implemented", offset=offset)
    rules.check_dtype(frozenset({dtypes.INT8}), x=x, w=w)
    rules.check_dtype(dtypes.FLOATS, scale=scale, bias=bias, pertoken_scale=per_token, shared_input=shared, logit=logit)
    rules.check_dtype(dtypes.INDICES, group_list=group_list, row_index=row_index)
    rows, inner = rules.shape_of("x", x, 2)[:: -1 if attrs["transpose_x"] else 1]
    experts, *matrix = rules.shape_of("w", w, 3)
    depth, columns = matrix[:: -1 if attrs["transpose_w"] else 1]
    dims.merge(inner, depth, "the contracted dimensions")
    rules.check_shape((experts, columns), scale=scale, bias=bias)
    rules.check_shape((rows,), pertoken_scale=per_token, logit=logit, row_index=row_index)
    rules.check_shape((experts,), group_list=group_list)
    require(group_list is not None or not dims.differ(experts, 1), "several experts need a group_list")
    require(
        output_bs >= 0 and attrs["shared_input_offset"] >= 0, "output_bs and shared_input_offset cannot be negative"
    )
    height = output_bs or rows
    if shared is not None:
        rules.check_shape((dims.UNKNOWN, columns), shared_input=shared)
        if shared.is_static and dims.is_static(height):
            end = attrs["shared_input_offset"] + shared.sizes[0]
            require(end <= int(height), f"shared_input reaches row {end}, but the output has {height}")
    return TensorType(dtypes.FP32, (height, columns))


@operator(_finalize_routing)
def GroupedMatmulFinalizeRouting(
    x: Operand,
    w: Operand,
    scale: Auxiliary | None = None,
    bias: Auxiliary | None = None,
    pertoken_scale: Auxiliary | None = None,
    group_list: Auxiliary | None = None,
    shared_input: Auxiliary | None = None,
    logit: Auxiliary | None = None,
    row_index: Auxiliary | None = None,
    offset: Auxiliary | None = None,
    *,
    dtype: DataType = DataType.DT_FLOAT,
    shared_input_weight: float = 1.0,
    shared_input_offset: int = 0,
    transpose_x: bool = False,
    transpose_w: bool = False,
    output_bs: int = 0,
    group_list_type: Literal[0, 1] = 1,
    tuning_config: Sequence[int] = (0,),
) -> Tensor:
    """Each expert's int8 product, weighted and added into the row of its token.

    Runs of x's rows belong to experts 0, 1, ...; group_list holds their lengths (type 1) or running
    totals (type 0), and rows after the last run are left out. y has `output_bs` rows (0: as many as x)
    and starts as shared_input_weight * shared_input from row shared_input_offset on. For row i of
    expert e: y[row_index[i]] += logit[i] * ((x[i] w[e]) * scale[e] * pertoken_scale[i] + bias[e]).
    """
    return emit(GroupedMatmulFinalizeRouting, locals())

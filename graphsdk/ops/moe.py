"""A mixture of experts: choosing the experts, routing and quantizing their inputs, and their product in int8."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from graphsdk import ops
from graphsdk.builder import node_of, value_of
from graphsdk.errors import require
from graphsdk.ir import TensorType, dims, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ops.define import Auxiliary, Operand, Tensor, emit, emit_all, operator
from graphsdk.ops.linalg import matrix_sizes
from graphsdk.ops.rules import checks, elements
from graphsdk.ops.rules.gradients import Gradients, OutputGradients
from graphsdk.ops.rules.labels import never_split
from graphsdk.ops.rules.tensors import at_least_fp32, count_up_to, element_count, shape_of, size_of
from graphsdk.ops.rules.work import Work, count_elements

MAX_CHOSEN_EXPERTS = 1024
_WORKS_IN_INT8 = "it works in int8; train in floats"


class DynamicQuantOutput(NamedTuple):
    y: Tensor
    scale: Tensor


def _dynamic_quant_type(
    x: TensorType, smooth_scales: TensorType | None, group_index: TensorType | None, dst_type: DataType
) -> list[TensorType]:
    require(dst_type is dtypes.INT8, f"dst_type = {dst_type} is not implemented; use int8")
    checks.check_dtype(dtypes.FLOATS, x=x, smooth_scales=smooth_scales)
    checks.check_dtype(dtypes.INDICES, group_index=group_index)
    require(x.shape is None or len(x.shape) >= 2, "x must have at least 2 dimensions")
    width = x.shape[-1] if x.shape else dims.UNKNOWN
    require(width != 0, "x's last dimension is empty")
    require(group_index is None or smooth_scales is not None, "group_index needs smooth_scales")
    groups = () if group_index is None else checks.shape_with_rank("group_index", group_index, 1)
    checks.check_shape((*groups, width), smooth_scales=smooth_scales)
    return [x.with_dtype(dtypes.INT8), TensorType(dtypes.FP32, x.shape and x.shape[:-1])]


@operator(_dynamic_quant_type, no_gradient=_WORKS_IN_INT8)
def DynamicQuant(
    x: Operand,
    smooth_scales: Operand | None = None,
    group_index: Auxiliary | None = None,
    *,
    dst_type: DataType = DataType.DT_INT8,
) -> DynamicQuantOutput:
    """Quantizes each row of x to int8, with a scale of its own.

    With t = x * smooth_scales, it gives scale = max|t| / 127 and y = round(t / scale). A row of zeros gives 0 for both.

    Args:
        group_index: The running totals of the rows of some groups, of which the last is the number of all rows. Group
            e uses row e of smooth_scales.
        dst_type: It must be int8.
    """
    return DynamicQuantOutput(*emit_all(DynamicQuant, locals()))


class GatingOutput(NamedTuple):
    y: Tensor
    expert_idx: Tensor
    row_idx: Tensor


_ROW_IDX = GatingOutput._fields.index("row_idx")


def _gating_type(x: TensorType, finished: TensorType | None, k: int) -> list[TensorType]:
    checks.check_dtype(dtypes.FLOATS, x=x)
    checks.check_dtype(checks.ONLY_BOOL, finished=finished)
    require(x.shape is None or len(x.shape) in (2, 3), "x must have 2 or 3 dimensions")
    limit = MAX_CHOSEN_EXPERTS
    if x.shape and dims.is_static(x.shape[-1]):
        limit = min(limit, int(x.shape[-1]))
    require(1 <= k <= limit, f"k must be from 1 to {limit}; got {k}")
    checks.check_shape(x.shape and x.shape[:-1], finished=finished)
    sizes = x.shape and (*x.shape[:-1], k)
    return [x.with_shape(sizes), TensorType(dtypes.INT32, sizes), TensorType(dtypes.INT32, sizes)]


@operator(_gating_type, routes_rows=True)
def MoeGatingTopKSoftmax(x: Operand, finished: Auxiliary | None = None, *, k: int) -> GatingOutput:
    """Gives the k largest of softmax(x) over the E experts, which are not renormalised, and those experts' indices.

    Of equal weights, the lower expert comes first. A row that is `finished` gets expert_idx = E. With T rows,
    row_idx[t, j] = j T + t.
    """
    return GatingOutput(*emit_all(MoeGatingTopKSoftmax, locals()))


MoeGatingTopKSoftmax.sharding(never_split)  # row_idx counts all the rows.


@MoeGatingTopKSoftmax.decomposition
def _gating_decomposition(x: Tensor, finished: Tensor | None, k: int) -> GatingOutput:
    weights, experts = ops.TopKV2(ops.SoftmaxV2(at_least_fp32(x)), k)
    if finished is not None:
        experts = ops.SelectV2(ops.Unsqueeze(finished, axes=[-1]), size_of(x, -1), experts)
    by_choice = ops.Reshape(count_up_to(x, element_count(weights)), [k, -1])
    rows = ops.Reshape(ops.Transpose(by_choice, [1, 0]), shape_of(weights))
    return GatingOutput(weights, experts, rows)


class RoutingOutput(NamedTuple):
    expanded_x: Tensor
    expanded_row_idx: Tensor
    expanded_expert_idx: Tensor


def _init_routing_type(x: TensorType, row_idx: TensorType, expert_idx: TensorType, active_num: int) -> list[TensorType]:
    checks.check_dtype(dtypes.NUMBERS, x=x)
    checks.check_dtype(dtypes.INDICES, row_idx=row_idx, expert_idx=expert_idx)
    require(active_num >= 0, f"active_num cannot be negative; got {active_num}")
    tokens, width = checks.shape_with_rank("x", x, 2)
    _, k = checks.shape_with_rank("expert_idx", expert_idx, 2)
    checks.check_shape((tokens, k), expert_idx=expert_idx, row_idx=row_idx)
    active_tokens = dims.from_element(elements.smaller(dims.to_element(tokens), active_num)) if active_num else tokens
    indices = TensorType(dtypes.INT32, (dims.product((tokens, k)),))
    return [x.with_shape((dims.product((active_tokens, k)), width)), indices, indices]


@operator(_init_routing_type, routes_rows=True)
def MoeInitRouting(x: Operand, row_idx: Auxiliary, expert_idx: Auxiliary, *, active_num: int) -> RoutingOutput:
    """Copies each of the T rows of x once for each of its k experts, and sorts the copies by expert.

    expanded_x holds the copies, and expanded_expert_idx the expert of each. Those of one expert keep the order that
    they have in expert_idx. The copy that row_idx numbers i is row expanded_row_idx[i] of expanded_x.

    Args:
        row_idx: A number for each copy, of the shape [T, k]. MoeGatingTopKSoftmax gives it: row_idx[t, j] = j T + t.
        expert_idx: The expert of each copy, of the shape [T, k].
        active_num: expanded_x keeps only its first active_num * k rows. 0 keeps them all.
    """
    return RoutingOutput(*emit_all(MoeInitRouting, locals()))


@MoeInitRouting.gradient
def _init_routing_gradient(
    dys: OutputGradients, ys: list[Tensor], x: Tensor, row_idx: Tensor, active_num: int
) -> Gradients | None:
    """Add up the k copies of each row. Unlike the decomposition, this sorts nothing again."""
    numbers_each_copy = node_of(row_idx).traits.routes_rows and value_of(row_idx).index == _ROW_IDX
    if active_num or not numbers_each_copy or dys[0] is None:
        return None
    copies = ops.GatherV2(dys[0], RoutingOutput(*ys).expanded_row_idx, 0)
    by_choice = ops.Reshape(at_least_fp32(copies), [size_of(row_idx, 1), size_of(x, 0), size_of(x, 1)])
    return {"x": ops.ReduceSum(by_choice, [0])}


@MoeInitRouting.decomposition
def _init_routing_decomposition(x: Tensor, row_idx: Tensor, expert_idx: Tensor, active_num: int) -> RoutingOutput:
    experts, order = ops.Sort(ops.Reshape(expert_idx, [-1]))
    numbers = ops.GatherV2(ops.Reshape(row_idx, [-1]), order, 0)
    positions = count_up_to(x, element_count(numbers))
    position_of_each_number = ops.ScatterElements(positions, numbers, positions)
    token_count = ops.Shape(x, dtype=dtypes.INT64)[0]
    if active_num:
        numbers = ops.Slice(numbers, [0], [ops.Minimum(token_count, active_num) * size_of(expert_idx, 1)])
    tokens = ops.FloorMod(numbers, ops.Maximum(token_count, 1))
    return RoutingOutput(ops.GatherV2(x, tokens, 0), position_of_each_number, experts)


def _finalize_routing_type(
    x: TensorType, w: TensorType, inputs: Mapping[str, Any], attrs: Mapping[str, Any]
) -> TensorType:
    def given(*ports: str) -> dict[str, TensorType | None]:
        return {port: inputs[port] for port in ports}

    require(attrs["dtype"] is dtypes.FP32, f"dtype = {attrs['dtype']} is not implemented; use float32")
    checks.check_absent("is for int4 weights, which are not implemented", **given("offset"))
    checks.check_dtype(frozenset({dtypes.INT8}), x=x, w=w)
    checks.check_dtype(dtypes.FLOATS, **given("scale", "bias", "pertoken_scale", "shared_input", "logit"))
    checks.check_dtype(dtypes.INDICES, **given("group_list", "row_index"))

    rows, x_depth = matrix_sizes(checks.shape_with_rank("x", x, 2), attrs["transpose_x"])
    w_shape = checks.shape_with_rank("w", w, 3)
    experts = w_shape[0]
    w_depth, columns = matrix_sizes(w_shape, attrs["transpose_w"])
    dims.merge(x_depth, w_depth, "the contracted dimensions")
    checks.check_shape((experts, columns), **given("scale", "bias"))
    checks.check_shape((rows,), **given("pertoken_scale", "logit", "row_index"))
    checks.check_shape((experts,), **given("group_list"))
    require(inputs["group_list"] is not None or not dims.differ(experts, 1), "several experts need a group_list")

    shared, shared_offset = inputs["shared_input"], attrs["shared_input_offset"]
    require(attrs["output_bs"] >= 0 and shared_offset >= 0, "output_bs and shared_input_offset cannot be negative")
    output_rows = attrs["output_bs"] or rows
    checks.check_shape((dims.UNKNOWN, columns), shared_input=shared)
    if shared is not None and shared.is_static and dims.is_static(output_rows):
        end = shared_offset + shared.sizes[0]
        require(end <= int(output_rows), f"shared_input reaches row {end}, but the output has {output_rows}")
    return TensorType(dtypes.FP32, (output_rows, columns))


@operator(_finalize_routing_type, no_gradient=_WORKS_IN_INT8)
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
    """Computes each expert's int8 product, weights it, and adds it into the row of its token.

    The output y starts as shared_input_weight * shared_input, from the row shared_input_offset on. Then, for row i of x
    and its expert e, y[row_index[i]] += logit[i] * ((x[i] w[e]) * scale[e] * pertoken_scale[i] + bias[e]).

    Args:
        group_list: Consecutive rows of x belong to the experts 0, 1, ... It holds the number of rows of each, or with
            `group_list_type=0` their running totals. Rows after the last expert's are left out.
        offset: It is for int4 weights, which are not implemented.
        dtype: It must be float32.
        transpose_x: Whether x is stored transposed. `transpose_w` says so of each expert's matrix.
        output_bs: The number of rows of y. 0 stands for as many as x has.
        tuning_config: A scheduling hint for a card, which changes no result.
    """
    return emit(GroupedMatmulFinalizeRouting, locals())


@GroupedMatmulFinalizeRouting.work
def _finalize_routing_work(x: TensorType, y: TensorType) -> Work:
    return Work(count_elements(x) * y.sizes[1])

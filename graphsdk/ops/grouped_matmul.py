"""Matrix products in which each run of rows has a weight of its own, as each expert of a mixture has."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final, Literal

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.ir import TensorType, dims, dtypes
from graphsdk.ir.traits import linear_in
from graphsdk.ops.define import Auxiliary, Operand, Tensor, emit, emit_all, operator
from graphsdk.ops.linalg import matrix_sizes
from graphsdk.ops.rules import checks
from graphsdk.ops.rules.gradients import Gradients
from graphsdk.ops.rules.labels import Label, NodePart, shape
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32, scalar_like, size_of
from graphsdk.ops.rules.work import Work, count_elements

GroupListType = Literal[0, 1]

_QUANTIZATION_LISTS = ("scale", "offset", "antiquant_scale", "antiquant_offset")
_FOR_INTEGERS = "is for integer weights, which are not implemented"
# The values of group_type.
_NO_GROUPS: Final = -1
_GROUPS_OF_ROWS: Final = 0
_ONE_OUTPUT = (2, 3)  # values of split_item


def _check_group_list(group_list: TensorType, groups: dims.Dim) -> dims.Dim:
    """Return the number of groups."""
    checks.check_dtype(dtypes.INDICES, group_list=group_list)
    (listed,) = checks.shape_with_rank("group_list", group_list, 1)
    return dims.merge(groups, listed, "the number of weights and the length of group_list")


def _grouped_matmul_type(
    x: list[TensorType],
    weight: list[TensorType],
    bias: list[TensorType | None],
    group_list: TensorType | None,
    inputs: Mapping[str, Any],
    attrs: Mapping[str, Any],
) -> list[TensorType]:
    require(len(x) == 1, "with group_type=0, x and weight must each hold one tensor; stack the groups' weights")
    require(attrs["group_type"] == _GROUPS_OF_ROWS, "a GroupedMatmul node must have group_type=0")
    require(attrs["split_item"] in _ONE_OUTPUT, "with group_type=0, split_item must be 2 or 3, for a single output")
    quantization = {port: inputs[port][0] for port in _QUANTIZATION_LISTS}
    checks.check_absent(_FOR_INTEGERS, **quantization, per_token_scale=inputs["per_token_scale"])
    require(group_list is not None, "with group_type=0 it needs a group_list")
    assert group_list is not None
    checks.check_dtype(dtypes.FLOATS, x=x[0])
    checks.check_dtype(dtypes.FLOATS, weight=weight[0], bias=bias[0])

    rows, x_depth = matrix_sizes(checks.shape_with_rank("x", x[0], 2), attrs["transpose_x"])
    weight_shape = checks.shape_with_rank("weight", weight[0], 3)
    weight_depth, columns = matrix_sizes(weight_shape, attrs["transpose_weight"])
    dims.merge(x_depth, weight_depth, "the contracted dimensions")
    checks.check_shape((_check_group_list(group_list, weight_shape[0]), columns), bias=bias[0])
    return [TensorType(dtypes.promote(x[0].dtype, weight[0].dtype), (rows, columns))]


@operator(
    _grouped_matmul_type,
    weight_ports=("weight",),
    grouped=True,
    fresh_output=True,
    linear_ports=linear_in(("x", "bias"), ("weight", "bias")),
)
def GroupedMatmul(
    x: Sequence[Operand],
    weight: Sequence[Operand],
    bias: Sequence[Operand | None] = (),
    scale: Sequence[Auxiliary | None] = (),
    offset: Sequence[Auxiliary | None] = (),
    antiquant_scale: Sequence[Auxiliary | None] = (),
    antiquant_offset: Sequence[Auxiliary | None] = (),
    group_list: Auxiliary | None = None,
    per_token_scale: Auxiliary | None = None,
    *,
    split_item: Literal[0, 1, 2, 3] = 0,
    dtype: Literal[0] = 0,
    transpose_weight: bool = False,
    transpose_x: bool = False,
    group_type: Literal[-1, 0] = -1,
    group_list_type: GroupListType = 0,
    act_type: Literal[0] = 0,
    tuning_config: Sequence[int] = (0,),
) -> list[Tensor]:
    """Multiplies groups of rows of floats, each by its own weight, and adds its own bias. It gives a list of tensors.

    With `group_type=0`, each list holds one tensor: x is [rows, k], weight is [groups, k, n] and bias is [groups, n].
    Consecutive rows belong to the groups 0, 1, ..., and rows after the last group's give 0.

    With `group_type=-1`, entry i of each list belongs to group i, and the call adds a MatMul for each group.

    Args:
        bias: The list may be empty.
        scale: It is for integer weights, which are not implemented. So are `offset`, `antiquant_scale`,
            `antiquant_offset`, `per_token_scale` and `dtype`.
        group_list: The running totals of the groups' rows, or with `group_list_type=1` the number of rows of each.
        split_item: With 2 or 3, one output has the rows of all groups, which `group_type=0` needs. With 0 or 1, each
            group has an output.
        transpose_x: Whether x is stored transposed. `transpose_weight` says so of each group's matrix.
        act_type: It must be 0, for no activation.
        tuning_config: A scheduling hint for a card, which changes no result.
    """
    arguments = dict(locals())
    for port in ("x", "weight", "bias", *_QUANTIZATION_LISTS):
        require(isinstance(arguments[port], list | tuple), f"{port} must be a list of tensors")
        arguments[port] = arguments[port] or [None] * len(x)  # A node's lists all have one length.
    require(x and len(x) == len(weight), "x and weight must hold the same number of tensors, at least one")
    return _separate_products(arguments) if group_type == _NO_GROUPS else emit_all(GroupedMatmul, arguments)


def _separate_products(arguments: Mapping[str, Any]) -> list[Tensor]:
    """Add the MatMuls that a GroupedMatmul with group_type=-1 stands for."""
    attrs = GroupedMatmul.convert_attributes({name: arguments[name] for name in GroupedMatmul.attributes})
    require(arguments["group_list"] is None, "a group_list needs group_type=0")
    checks.check_absent(_FOR_INTEGERS, per_token_scale=arguments["per_token_scale"])
    for port in _QUANTIZATION_LISTS:
        require(all(entry is None for entry in arguments[port]), f"the input {port} {_FOR_INTEGERS}; leave it out")
    require(len(arguments["bias"]) == len(arguments["x"]), "bias must be empty, or hold a tensor for each group")
    products = [
        ops.MatMul(x, weight, bias, transpose_x1=attrs["transpose_x"], transpose_x2=attrs["transpose_weight"])
        for x, weight, bias in zip(arguments["x"], arguments["weight"], arguments["bias"], strict=True)
    ]
    return [ops.ConcatV2(products, 0)] if attrs["split_item"] in _ONE_OUTPUT else products


def _product(x: Tensor, weight: Tensor, group_list: Tensor, **attrs: Any) -> Tensor:
    return GroupedMatmul([x], [weight], group_list=group_list, split_item=3, group_type=_GROUPS_OF_ROWS, **attrs)[0]


@GroupedMatmul.gradient
def _grouped_matmul_gradient(
    dy: Tensor,
    x: list[Tensor],
    weight: list[Tensor],
    bias: list[Tensor | None],
    group_list: Tensor,
    transpose_x: bool,
    transpose_weight: bool,
    group_list_type: GroupListType,
) -> Gradients:
    def outer_products(x1: Tensor, x2: Tensor) -> Tensor:
        return GroupedOuterProduct(x1, x2, group_list, group_list_type=group_list_type)

    rows = as_dtype(ops.Transpose(x[0], [1, 0]) if transpose_x else x[0], dy.data_type)
    drows = _product(dy, weight[0], group_list, transpose_weight=not transpose_weight, group_list_type=group_list_type)
    gradients = {
        "x": [ops.Transpose(drows, [1, 0]) if transpose_x else drows],
        "weight": [outer_products(dy, rows) if transpose_weight else outer_products(rows, dy)],
    }
    if bias[0] is not None:
        dsums = at_least_fp32(dy)
        ones = ops.Fill([size_of(dy, 0), 1], scalar_like(dsums, 1))
        gradients["bias"] = [ops.Squeeze(outer_products(ones, dsums), axis=[1])]
    return gradients


@GroupedMatmul.sharding
def _grouped_matmul_sharding(weight: list[TensorType], transpose_x: bool, transpose_weight: bool) -> Iterator[Label]:
    """The rows stay whole, because group_list counts all of them."""
    depth_dim, column_dim = (2, 1) if transpose_weight else (1, 2)
    sizes = shape(weight[0])
    yield Label({"weight": column_dim, "bias": 1}, {0: 1}, sizes[column_dim])
    yield Label({"x": 0 if transpose_x else 1, "weight": depth_dim}, {}, sizes[depth_dim], "sum")


@GroupedMatmul.local_node
def _grouped_matmul_part(part: NodePart, bias: list[Tensor | None]) -> list[Tensor]:
    """Only the first partial product has the bias."""
    is_first = all(interval.start == 0 for _, interval in part.reduced_cuts)
    return part.add(bias=bias if is_first else [None])


def _outer_product_type(x1: TensorType, x2: TensorType, group_list: TensorType) -> TensorType:
    checks.check_dtype(dtypes.FLOATS, x1=x1)
    checks.check_same_dtype(x1, x2=x2)
    x1_rows, height = checks.shape_with_rank("x1", x1, 2)
    x2_rows, width = checks.shape_with_rank("x2", x2, 2)
    dims.merge(x1_rows, x2_rows, "the numbers of rows of x1 and x2")
    return x1.with_shape((_check_group_list(group_list, dims.UNKNOWN), height, width))


@operator(_outer_product_type, internal=True, grouped=True, fresh_output=True, linear_ports=linear_in("x1", "x2"))
def GroupedOuterProduct(x1: Operand, x2: Operand, group_list: Auxiliary, *, group_list_type: GroupListType) -> Tensor:
    """Gives x1[rows]^T x2[rows] for the rows of each group. It is the gradient of a GroupedMatmul's weight."""
    return emit(GroupedOuterProduct, locals())


@GroupedOuterProduct.gradient
def _outer_product_gradient(
    dy: Tensor, x1: Tensor, x2: Tensor, group_list: Tensor, group_list_type: GroupListType
) -> Gradients:
    return {
        "x1": _product(x2, dy, group_list, transpose_weight=True, group_list_type=group_list_type),
        "x2": _product(x1, dy, group_list, group_list_type=group_list_type),
    }


@GroupedOuterProduct.sharding
def _outer_product_sharding(y: TensorType) -> Iterator[Label]:
    yield Label({"x1": 1}, {0: 1}, shape(y)[1])
    yield Label({"x2": 1}, {0: 2}, shape(y)[2])


@GroupedMatmul.work
def _grouped_matmul_work(x: list[TensorType], y: TensorType) -> Work:
    return Work(count_elements(x[0]) * y.sizes[1])


@GroupedOuterProduct.work
def _outer_product_work(x1: TensorType, x2: TensorType) -> Work:
    return Work(count_elements(x1) * x2.sizes[1])

"""Matrix products.

Mixed floats are promoted, int8 beside a float becomes that float, and two int8 operands give int32. x2 may be a matrix
in a [block format](quantization.md), and the result then has x1's dtype.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.ir import REGISTRY, Node, TensorType, Value, dims, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ops.define import Auxiliary, Operand, Tensor, emit, operator
from graphsdk.ops.rules import checks
from graphsdk.ops.rules.gradients import Call, Gradients, unbroadcast
from graphsdk.ops.rules.labels import Label, passing_through, shape, unless_broadcast
from graphsdk.ops.rules.tensors import as_dtype, known_shape

Activation = Literal["relu", "squared_relu", "gelu", "gelu_tanh"]
InputTypes = Mapping[str, Any]

ADJOINT_FLAGS = ("adj_x1", "adj_x2")
_TRANSPOSE_FLAGS = ("transpose_x1", "transpose_x2")
_MATMUL: Mapping[str, Any] = {"matmul": True, "packed_port": "x2", "fresh_output": True}
_PLUS_BIAS = {0: ("bias",)}


def transposes(node: Node) -> tuple[bool, bool]:
    """Return whether a node with a matrix product in it transposes x1, and whether it transposes x2."""
    assert node.traits.transpose_flags is not None
    first, second = node.traits.transpose_flags
    return node.attrs[first], node.attrs[second]


def bias_of(node: Node) -> Value | None:
    """Return the bias of a matrix product. BatchMatMul has no port for one."""
    return node.optional_input("bias") if "bias" in node.op.port_numbers else None


def product_shape(x1: TensorType, x2: TensorType, transpose_x1: bool, transpose_x2: bool) -> dims.Shape | None:
    """Return the shape of the product over the last two dimensions. The others broadcast."""
    for name, operand in (("x1", x1), ("x2", x2)):
        require(operand.shape is None or len(operand.shape) >= 2, f"{name} must have at least 2 dimensions")
    if x1.shape is None or x2.shape is None:
        return None
    rows, depth1 = matrix_sizes(x1.shape, transpose_x1)
    depth2, columns = matrix_sizes(x2.shape, transpose_x2)
    dims.merge(depth1, depth2, "the contracted dimensions")
    return (*(dims.broadcast(x1.shape[:-2], x2.shape[:-2]) or ()), rows, columns)


def matrix_sizes(sizes: dims.Shape, is_transposed: bool) -> tuple[dims.Dim, dims.Dim]:
    """Return the rows and the columns of the last two dimensions."""
    return (sizes[-1], sizes[-2]) if is_transposed else (sizes[-2], sizes[-1])


def _product_dtype(x1: TensorType, x2: TensorType) -> DataType:
    if x2.dtype in dtypes.BLOCKS:
        checks.check_dtype(dtypes.FLOATS, x1=x1)
        checks.shape_with_rank(f"in {x2.dtype}, x2", x2, 2)
        return x1.dtype
    checks.check_dtype(dtypes.FLOATS | {dtypes.INT32, dtypes.INT8}, x1=x1, x2=x2)
    dtype = dtypes.promote(x1.dtype, x2.dtype)
    if dtype in dtypes.FLOATS:
        require(dtypes.INT32 not in (x1.dtype, x2.dtype), "int32 cannot be multiplied with a float; Cast it first")
        return dtype
    return dtypes.INT32


def _batch_matmul_type(x1: TensorType, x2: TensorType, adj_x1: bool, adj_x2: bool, inputs: InputTypes) -> TensorType:
    checks.check_absent("is not implemented", offset_w=inputs.get("offset_w"))
    result = TensorType(_product_dtype(x1, x2), product_shape(x1, x2, adj_x1, adj_x2))
    bias = inputs.get("bias")
    checks.check_dtype(dtypes.FLOATS if result.dtype in dtypes.FLOATS else frozenset({dtypes.INT32}), bias=bias)
    checks.check_shape(result.shape[-1:] if result.shape else (dims.UNKNOWN,), bias=bias)
    return result


def _as_matrix(name: str, operand: TensorType) -> TensorType:
    rank = 2 if operand.shape is None else len(operand.shape)
    remedy = "; use BatchMatMul" if rank > 2 else ""
    require(rank == 2, f"{name} must have 2 dimensions, not {rank}{remedy}")
    return operand.with_shape(checks.shape_with_rank(name, operand, 2))


def _matmul_type(
    x1: TensorType, x2: TensorType, transpose_x1: bool, transpose_x2: bool, inputs: InputTypes
) -> TensorType:
    return _batch_matmul_type(_as_matrix("x1", x1), _as_matrix("x2", x2), transpose_x1, transpose_x2, inputs)


@operator(_matmul_type, transpose_flags=_TRANSPOSE_FLAGS, addends=_PLUS_BIAS, **_MATMUL)
def MatMul(
    x1: Operand, x2: Operand, bias: Operand | None = None, *, transpose_x1: bool = False, transpose_x2: bool = False
) -> Tensor:
    """Computes the product of the matrices x1 and x2, plus a `bias` with one element for each column.

    `transpose_x1` and `transpose_x2` transpose an operand first.
    """
    return emit(MatMul, locals())


@operator(_matmul_type, transpose_flags=_TRANSPOSE_FLAGS, addends=_PLUS_BIAS, **_MATMUL)
def MatMulV2(
    x1: Operand,
    x2: Operand,
    bias: Auxiliary | None = None,
    offset_w: Auxiliary | None = None,
    *,
    transpose_x1: bool = False,
    transpose_x2: bool = False,
    offset_x: Literal[0] = 0,
) -> Tensor:
    """Computes what MatMul does from x1, x2, `bias`, `transpose_x1` and `transpose_x2`.

    `offset_w` and `offset_x` are not implemented.
    """
    return emit(MatMulV2, locals())


@operator(_batch_matmul_type, transpose_flags=ADJOINT_FLAGS, **_MATMUL)
def BatchMatMul(x1: Operand, x2: Operand, *, adj_x1: bool = False, adj_x2: bool = False) -> Tensor:
    """Computes the product of x1 and x2 over their last two dimensions. The others broadcast.

    `adj_x1` and `adj_x2` swap an operand's last two dimensions first.
    """
    return emit(BatchMatMul, locals())


@operator(_batch_matmul_type, transpose_flags=ADJOINT_FLAGS, addends=_PLUS_BIAS, **_MATMUL)
def BatchMatMulV2(
    x1: Operand,
    x2: Operand,
    bias: Auxiliary | None = None,
    offset_w: Auxiliary | None = None,
    *,
    adj_x1: bool = False,
    adj_x2: bool = False,
    offset_x: Literal[0] = 0,
) -> Tensor:
    """Computes what BatchMatMul does from x1, x2, `adj_x1` and `adj_x2`, plus a `bias` with an element for each column.

    `offset_w` and `offset_x` are not implemented.
    """
    return emit(BatchMatMulV2, locals())


MATMULS = tuple(op for op in REGISTRY.values() if op.traits.matmul)


def _product(x1: Tensor, x2: Tensor, *, transpose_x1: bool, transpose_x2: bool) -> Tensor:
    if len(x1.shape or ()) == len(x2.shape or ()) == 2:
        return MatMul(x1, x2, transpose_x1=transpose_x1, transpose_x2=transpose_x2)
    return BatchMatMul(x1, x2, adj_x1=transpose_x1, adj_x2=transpose_x2)


def _as_rows(x: Tensor) -> Tensor:
    leading = known_shape(x)[:-1]
    return ops.Reshape(x, [dims.product(leading)], axis=0, num_axes=len(leading)) if len(leading) > 1 else x


@MatMul.gradient
@MatMulV2.gradient
@BatchMatMul.gradient
@BatchMatMulV2.gradient
def matmul_gradient(dy: Tensor, x1: Tensor, x2: Tensor, call: Call) -> Gradients:
    x1_is_transposed, x2_is_transposed = transposes(call.node)
    if x1_is_transposed:
        left = as_dtype(x2, dy.data_type) if x2.data_type in dtypes.BLOCKS else x2  # Only x2 can be in blocks.
        dx1 = _product(left, dy, transpose_x1=x2_is_transposed, transpose_x2=True)
    else:
        dx1 = _product(dy, x2, transpose_x1=False, transpose_x2=not x2_is_transposed)

    x1_rows, dy_rows = x1, dy
    if len(x2.shape or ()) == 2 and x1.shape and dy.shape and not x1_is_transposed:
        x1_rows, dy_rows = _as_rows(x1), _as_rows(dy)  # This makes one product, not one for each batch and then a sum.
    if x2_is_transposed:
        dx2 = _product(dy_rows, x1_rows, transpose_x1=True, transpose_x2=x1_is_transposed)
    else:
        dx2 = _product(x1_rows, dy_rows, transpose_x1=not x1_is_transposed, transpose_x2=False)

    addends = dict.fromkeys(call.node.traits.addends.get(0, ()), dy)
    return unbroadcast({"x1": dx1, "x2": dx2, **addends}, call.inputs)


@MatMul.sharding
@MatMulV2.sharding
@BatchMatMul.sharding
@BatchMatMulV2.sharding
def _matmul_sharding(node: Node, x1: TensorType, x2: TensorType, y: TensorType) -> Iterator[Label]:
    x1_is_transposed, x2_is_transposed = transposes(node)
    rows, x1_depth = _matrix_dims(x1, x1_is_transposed)
    x2_depth, columns = _matrix_dims(x2, x2_is_transposed)
    rank = len(shape(y))
    yield from unless_broadcast(node, passing_through(node, range(rank - 2), ports=["x1", "x2"]))
    yield Label({"x1": rows}, {0: rank - 2}, shape(y)[-2])
    yield Label({"x2": columns, "bias": 0} if bias_of(node) else {"x2": columns}, {0: rank - 1}, shape(y)[-1])
    yield Label({"x1": x1_depth, "x2": x2_depth}, {}, shape(x2)[x2_depth], "sum")


def _matrix_dims(operand: TensorType, is_transposed: bool) -> tuple[int, int]:
    """Return which dimension of an operand has the matrix's rows, and which its columns."""
    last = len(shape(operand)) - 1
    return (last, last - 1) if is_transposed else (last - 1, last)


@operator(
    _batch_matmul_type,
    internal=True,
    transpose_flags=ADJOINT_FLAGS,
    packed_port="x2",
    fresh_output=True,
    no_gradient="use the graph from before compilation",
)
def FusedMatMul(
    x1: Operand, x2: Operand, bias: Operand | None = None, *, adj_x1: bool, adj_x2: bool, activation: Activation
) -> Tensor:
    """Computes activation(x1 x2 + bias). Only a pass adds it."""
    return emit(FusedMatMul, locals())


def activation_of(node: Node) -> Activation:
    """Return what FusedMatMul calls a Relu, a Gelu or a GeluV2."""
    if node.op is ops.Relu:
        return "relu"
    return "gelu" if node.attrs.get("approximate") == "none" else "gelu_tanh"

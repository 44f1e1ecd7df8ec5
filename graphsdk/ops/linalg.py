"""Matrix products. Mixed floats are promoted, int8 beside a float becomes that float, and int8 gives int32.

x2 may be a matrix in a [block format](quantization.md); the result then has x1's dtype.
"""

from typing import Any, Literal

from graphsdk.errors import require
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ops import rules
from graphsdk.ops.define import Auxiliary, Operand, Tensor, emit, operator

MATMULS = ("MatMul", "MatMulV2", "BatchMatMul", "BatchMatMulV2")
_FLAGS = (("transpose_x1", "transpose_x2"), ("adj_x1", "adj_x2"), ("is_trans_a", "is_trans_b"))


def transpose_flags(attrs: Any) -> tuple[str, str]:
    """The names that this operator has for them."""
    return next(names for names in _FLAGS if names[0] in attrs)


def transposes(attrs: Any) -> tuple[bool, bool]:
    first, second = transpose_flags(attrs)
    return attrs[first], attrs[second]


def bias_of(node: Node) -> Any:
    return node.inputs[2] if len(node.inputs) > 2 else None


def product_shape(x1: TensorType, x2: TensorType, attrs: Any) -> dims.Shape | None:
    for name, operand in (("x1", x1), ("x2", x2)):
        require(operand.shape is None or len(operand.shape) >= 2, f"{name} must have at least 2 dimensions")
    if x1.shape is None or x2.shape is None:
        return None
    flip1, flip2 = transposes(attrs)
    rows, inner1 = x1.shape[-2:][:: -1 if flip1 else 1]
    inner2, columns = x2.shape[-2:][:: -1 if flip2 else 1]
    dims.merge(inner1, inner2, "the contracted dimensions")
    return (*(dims.broadcast(x1.shape[:-2], x2.shape[:-2]) or ()), rows, columns)


def _product_dtype(x1: TensorType, x2: TensorType) -> DataType:
    if x2.dtype in dtypes.BLOCKS:
        rules.check_dtype(dtypes.FLOATS, x1=x1)
        rules.shape_of(f"in {x2.dtype}, x2", x2, 2)
        return x1.dtype
    rules.check_dtype(dtypes.FLOATS | {dtypes.INT32, dtypes.INT8}, x1=x1, x2=x2)
    dtype = dtypes.promote(x1.dtype, x2.dtype)
    if dtype in dtypes.FLOATS:
        require(dtypes.INT32 not in (x1.dtype, x2.dtype), "int32 cannot be multiplied with a float; Cast it first")
        return dtype
    return dtypes.INT32


def batch_matmul_type(
    x1: TensorType, x2: TensorType, bias: TensorType | None = None, offset_w: TensorType | None = None, **attrs: Any
) -> TensorType:
    rules.refuse("is not implemented", offset_w=offset_w)
    result = TensorType(_product_dtype(x1, x2), product_shape(x1, x2, attrs))
    rules.check_dtype(dtypes.FLOATS if result.dtype in dtypes.FLOATS else frozenset({dtypes.INT32}), bias=bias)
    rules.check_shape(result.shape[-1:] if result.shape else (dims.UNKNOWN,), bias=bias)
    return result


def _matmul(x1: TensorType, x2: TensorType, *others: TensorType | None, **attrs: Any) -> TensorType:
    for name, operand in (("x1", x1), ("x2", x2)):
        rank = 2 if operand.shape is None else len(operand.shape)
        require(rank == 2, f"{name} must have 2 dimensions, not {rank}" + "; use BatchMatMul" * (rank > 2))
    x1, x2 = (operand.with_shape(rules.shape_of("", operand, 2)) for operand in (x1, x2))
    return batch_matmul_type(x1, x2, *others, **attrs)


@operator(_matmul, packed="x2")
def MatMul(
    x1: Operand, x2: Operand, bias: Operand | None = None, *, transpose_x1: bool = False, transpose_x2: bool = False
) -> Tensor:
    """The product of two matrices, plus a bias of shape [N]."""
    return emit(MatMul, locals())


@operator(_matmul, packed="x2")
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
    """The same as MatMul. The offsets are not implemented."""
    return emit(MatMulV2, locals())


@operator(batch_matmul_type, packed="x2")
def BatchMatMul(x1: Operand, x2: Operand, *, adj_x1: bool = False, adj_x2: bool = False) -> Tensor:
    """The product over the last two dimensions; the others broadcast. `adj` swaps an operand's last two."""
    return emit(BatchMatMul, locals())


@operator(batch_matmul_type, packed="x2")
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
    """BatchMatMul plus a bias of shape [N]. The offsets are not implemented."""
    return emit(BatchMatMulV2, locals())

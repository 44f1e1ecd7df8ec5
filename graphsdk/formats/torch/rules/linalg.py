"""Matrix products, including the grouped ones of a mixture of experts, and distances."""

from typing import Any

import numpy as np

from graphsdk import ops
from graphsdk.builder import draft_of, node_of
from graphsdk.errors import require
from graphsdk.formats.torch.rules.call import TorchCall, fixed, is_number, rank, rule
from graphsdk.formats.torch.rules.elementwise import scaled
from graphsdk.formats.torch.rules.reductions import norm
from graphsdk.formats.torch.sizes import Number
from graphsdk.ir import dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import as_dtype, known_shape

# GroupedMatmul's settings for one tensor of rows, which group_list divides, and one tensor of all groups' weights.
_ROWS_IN_GROUPS: dict[str, Any] = {"split_item": 3, "group_type": 0}


def _product(x1: Tensor, x2: Tensor, bias: Tensor | None = None, *, is_x2_transposed: bool = False) -> Tensor:
    if rank(x1) == rank(x2) == 2:
        return ops.MatMul(x1, x2, bias, transpose_x2=is_x2_transposed)
    if bias is None:
        return ops.BatchMatMul(x1, x2, adj_x2=is_x2_transposed)
    return ops.BatchMatMulV2(x1, x2, bias, adj_x2=is_x2_transposed)


@rule("matmul", "mm", "bmm", "mv", "dot")
def _matmul(call: TorchCall, x1: Tensor, x2: Tensor) -> Tensor:
    x1 = x1 if rank(x1) > 1 else x1[None]
    x2 = x2 if rank(x2) > 1 else x2[:, None]
    if call.dtype in dtypes.FLOATS or call.dtype is dtypes.INT32:
        return call.reshape(_product(x1, x2), call.sizes())
    # The matrix products take no other integers.
    terms = as_dtype(x1[..., None], dtypes.INT64) * x2[..., None, :, :]
    return call.reshape(ops.ReduceSum(terms, [-2]), call.sizes())


def _is_bias_of_columns(call: TorchCall, bias: Tensor) -> bool:
    return call.dtype in dtypes.FLOATS and known_shape(bias) == tuple(call.sizes()[-1:]) and rank(bias) == 1


@rule("linear")
def _linear(call: TorchCall, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if rank(x) == 1 or rank(weight) == 1 or call.dtype not in dtypes.FLOATS:
        product = _matmul(call, x, weight if rank(weight) == 1 else ops.Transpose(weight, [1, 0]))
    elif bias is None or _is_bias_of_columns(call, bias):
        return _product(x, weight, bias, is_x2_transposed=True)
    else:
        product = _product(x, weight, is_x2_transposed=True)
    return product if bias is None else product + bias


@rule("addmm", "baddbmm", "addmv")
def _addmm(call: TorchCall, addend: Tensor, x1: Tensor, x2: Tensor, beta: Number, alpha: Number) -> Tensor:
    if is_number(beta, 1) and is_number(alpha, 1) and rank(x2) > 1 and _is_bias_of_columns(call, addend):
        return _product(x1, x2, addend)
    return _added(call, addend, _matmul(call, x1, x2), beta, alpha)


@rule("addbmm")
def _addbmm(call: TorchCall, addend: Tensor, x1: Tensor, x2: Tensor, beta: Number, alpha: Number) -> Tensor:
    batch, rows, inner = call.sizes_of(x1)
    side_by_side = call.reshape(ops.Transpose(x1, [1, 0, 2]), [rows, batch * inner])
    stacked = call.reshape(x2, [batch * inner, call.sizes()[1]])
    return _added(call, addend, _matmul(call, side_by_side, stacked), beta, alpha)


def _added(call: TorchCall, addend: Tensor, product: Tensor, beta: Number, alpha: Number) -> Tensor:
    product = scaled(call, product, alpha)
    return product if is_number(beta, 0) else product + scaled(call, addend, beta)  # With 0, a NaN is left out too.


@rule("bilinear")
def _bilinear(call: TorchCall, x1: Tensor, x2: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    *leading, outputs = call.sizes()
    width = call.sizes_of(x1)[-1] * call.sizes_of(x2)[-1]
    pairs = call.reshape(x1[..., None] * x2[..., None, :], [*leading, width])
    return _linear(call, pairs, call.reshape(weight, [outputs, width]), bias)


@rule("_trilinear")
def _trilinear(call: TorchCall, *arguments: Any) -> Tensor:
    """Multiply three tensors, each with some dimensions added, and sum. torch decomposes `bilinear` into this."""
    *tensors, added1, added2, added3, summed, _unrolled = arguments
    x1, x2, x3 = (ops.Unsqueeze(x, axes=axes) for x, axes in zip(tensors, (added1, added2, added3), strict=True))
    return ops.ReduceSum(x1 * x2 * x3, summed)


@rule("transformers.grouped_mm_fallback")
def _grouped_product(call: TorchCall, x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    source = node_of(weight)
    is_transposed = source.op is ops.Transpose and source.static_ints("perm") == (0, 2, 1)
    if is_transposed:  # The weights are then read as they are stored.
        weight = draft_of(weight).tensor(source.input("x"))
    return ops.GroupedMatmul([x], [weight], group_list=ends, transpose_weight=is_transposed, **_ROWS_IN_GROUPS)[0]


@rule("_grouped_mm")
def _grouped_mm(
    call: TorchCall, x: Tensor, weight: Tensor, ends: Tensor | None, bias: Tensor | None, out_dtype: object
) -> Tensor:
    require(bias is None, "a bias is not implemented; add it afterwards")
    if ends is None:
        return _product(x, weight)
    require(rank(x) == 2 and rank(weight) == 3, "only the rows of its first operand can be in groups")
    return _grouped_product(call, x, weight, ends)


@rule("_cdist_forward")
def _cdist(call: TorchCall, x1: Tensor, x2: Tensor, p: float, compute_mode: int | None) -> Tensor:
    return norm(x1[..., None, :] - x2[..., None, :, :], p, [-1])


@rule("_pdist_forward")
def _pdist(call: TorchCall, x: Tensor, p: float) -> Tensor:
    (count,) = fixed("the number of rows", call.sizes_of(x)[:1])
    first, second = np.triu_indices(count, 1)
    return norm(ops.GatherV2(x, first, 0) - ops.GatherV2(x, second, 0), p, [-1])

"""The rules of matrix products, those of a mixture of experts among them."""

from collections.abc import Mapping
from typing import Any

from graphsdk import ops
from graphsdk.formats.torch.writer.code import call, number_text
from graphsdk.formats.torch.writer.operands import Argument
from graphsdk.formats.torch.writer.rules.registry import rule
from graphsdk.ir import Node, TensorType, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ops.grouped_matmul import GroupedOuterProduct
from graphsdk.ops.linalg import MATMULS, FusedMatMul, transposes

Inputs = Mapping[str, Any]

_ACTIVATIONS = {
    "relu": "torch.relu({})",
    "squared_relu": "torch.relu({}).square()",
    "gelu": "F.gelu({})",
    "gelu_tanh": 'F.gelu({}, approximate="tanh")',
}


def _transposed_if(is_transposed: bool, x: Argument) -> str:
    return f"{x}.mT" if is_transposed else str(x)


def product(node: Node, x1: Argument, x2: Argument, bias: Argument | None, dtype: DataType) -> str:
    """Return the product of a node that has the trait `transpose_flags`, plus a bias, in this dtype."""
    transpose_x1, transpose_x2 = transposes(node)
    are_both_int8 = x1.dtype is x2.dtype is dtypes.INT8 and dtype not in dtypes.FLOATS
    if not are_both_int8:
        x1, x2 = x1.to(dtype), x2.to(dtype)
    left, right = _transposed_if(transpose_x1, x1), _transposed_if(transpose_x2, x2)
    biases = [] if bias is None else [bias.to(dtype)]
    is_matrix = x2.shape is not None and x2.rank == 2
    has_plain_bias = bias is None or (bias.shape is not None and bias.rank == 1)
    if dtype in dtypes.FLOATS and is_matrix and has_plain_bias and (transpose_x2 or biases):
        return call("F.linear", left, _transposed_if(not transpose_x2, x2), *biases)
    result = f"{left} @ {right}" if dtype in dtypes.FLOATS else f"operators.integer_product({left}, {right})"
    return " + ".join([result, *map(str, biases)])


@rule(*(op for op in MATMULS if not op.traits.internal))
def matmul(x1: Argument, x2: Argument, inputs: Inputs, node: Node, y: TensorType) -> str:
    return product(node, x1, x2, inputs.get("bias"), y.dtype)


@rule(FusedMatMul)
def fused_matmul(x1: Argument, x2: Argument, bias: Argument | None, activation: str, node: Node) -> str:
    return _ACTIVATIONS[activation].format(product(node, x1, x2, bias, node.type.dtype))


@rule(ops.GroupedMatmul)
def grouped_matmul(inputs: Inputs, attrs: Inputs, y: TensorType) -> str:
    (x,), (weight,), (bias,) = inputs["x"], inputs["weight"], inputs["bias"]
    rows = _transposed_if(attrs["transpose_x"], x.to(y.dtype))
    matrices = _transposed_if(attrs["transpose_weight"], weight)
    are_counts = bool(attrs["group_list_type"])
    return call("experts.grouped_matmul", rows, matrices, bias, inputs["group_list"], are_counts=are_counts)


@rule(GroupedOuterProduct)
def grouped_outer_product(x1: Argument, x2: Argument, group_list: Argument, group_list_type: int) -> str:
    return call("experts.grouped_outer_product", x1, x2, group_list, are_counts=bool(group_list_type))


@rule(ops.DynamicQuant)
def dynamic_quant(x: Argument, smooth_scales: Argument | None, group_index: Argument | None) -> str:
    return call("experts.dynamic_quant", x, smooth_scales, group_index)


@rule(ops.GroupedMatmulFinalizeRouting)
def finalize_routing(x: Argument, w: Argument, inputs: Inputs, attrs: Inputs) -> str:
    rows = _transposed_if(attrs["transpose_x"], x)
    return call(
        "experts.finalize_routing",
        rows,
        _transposed_if(attrs["transpose_w"], w),
        **{port: own for port, own in inputs.items() if port not in ("x", "w")},
        are_counts=bool(attrs["group_list_type"]),
        shared_input_weight=number_text(attrs["shared_input_weight"]),
        shared_input_offset=attrs["shared_input_offset"],
        row_count=attrs["output_bs"] or f"len({rows})",
    )

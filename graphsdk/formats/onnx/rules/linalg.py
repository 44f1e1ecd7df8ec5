"""Matrix products in standard ONNX."""

from graphsdk.formats.onnx.emitter import Emitter, compute_dtype, onnx_rule, rank_of
from graphsdk.formats.onnx.rules.activations import activate
from graphsdk.ir import Node
from graphsdk.ops.linalg import MATMULS, FusedMatMul, bias_of, transposes


@onnx_rule(*MATMULS)
def _matmul(emitter: Emitter, node: Node) -> str:
    return add_bias(emitter, node, product(emitter, node))


@onnx_rule(FusedMatMul)
def _fused_matmul(emitter: Emitter, node: Node) -> str:
    return activate(emitter, add_bias(emitter, node, product(emitter, node)), node.attrs["activation"])


def product(emitter: Emitter, node: Node) -> str:
    """Return the matrix product of x1 and x2, without the bias."""
    dtype = compute_dtype(node.type.dtype)

    def factor(port: str, is_transposed: bool) -> str:
        value = node.input(port)
        x = emitter.get(value, dtype)
        return emitter.transpose_matrices(x, rank_of(value)) if is_transposed else x

    x1_is_transposed, x2_is_transposed = transposes(node)
    return emitter.op("MatMul", factor("x1", x1_is_transposed), factor("x2", x2_is_transposed))


def add_bias(emitter: Emitter, node: Node, y: str) -> str:
    """Add the node's bias to its product y, if it has one."""
    bias = bias_of(node)
    if bias is None:
        return y
    return emitter.op("Add", y, emitter.arithmetic_operand(bias, emitter.dtypes[y]))

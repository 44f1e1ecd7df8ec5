"""The small graphs with which `measuring.py` times this machine. Each is mostly one kind of work."""

import numpy as np

from graphsdk import ops, training
from graphsdk.builder import GraphBuilder, TensorHolder
from graphsdk.ir import Graph
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.node import WORLD_GROUP
from graphsdk.ops.rules.attention_types import causal_mask
from graphsdk.ops.rules.tensors import sum_all
from graphsdk.transforms.grad import grad

# The sizes of a model that one would train on a CPU.
_BATCH, _LENGTH, _WIDTH, _HEADS = 4, 256, 384, 6
_LAYERS = 4


def _variable(builder: GraphBuilder, *shape: int, dtype: DataType = DataType.DT_FLOAT) -> TensorHolder:
    """Constants would be folded away. The values are small, so that a chain of products stays finite."""
    values = np.random.default_rng(0).standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)
    return builder.create_variable(values.astype(dtype.numpy))


def tiny_operators() -> Graph:
    builder = GraphBuilder("tiny_operators")
    x, w = _variable(builder, 4, 4), _variable(builder, 4, 4)
    for _ in range(100):
        x = ops.Tanh(x @ w + x) * w
    return builder.build_and_reset([x])


def products(dtype: DataType) -> Graph:
    """The three products of a forward and a backward pass, for the two weights of an MLP."""
    builder = GraphBuilder("products")
    x = _variable(builder, _BATCH * _LENGTH, _WIDTH, dtype=dtype)
    up, down = (_variable(builder, *shape, dtype=dtype) for shape in ((_WIDTH, 4 * _WIDTH), (4 * _WIDTH, _WIDTH)))
    hidden = x @ up
    y = hidden @ down
    hidden_gradient = ops.MatMul(y, down, transpose_x2=True)
    gradients = [
        ops.MatMul(hidden, y, transpose_x1=True),
        ops.MatMul(x, hidden_gradient, transpose_x1=True),
        ops.MatMul(hidden_gradient, up, transpose_x2=True),
    ]
    return builder.build_and_reset([gradient[0, 0] for gradient in gradients])


def attention() -> Graph:
    builder = GraphBuilder("attention")
    x = first = _variable(builder, _BATCH, _LENGTH, _WIDTH)
    for _ in range(_LAYERS):
        x = ops.PromptFlashAttention(
            x, x, x, atten_mask=causal_mask(), num_heads=_HEADS, scale_value=0.1, sparse_mode=3
        )
    (gradient,) = grad(sum_all(x * x), [first])
    return builder.build_and_reset([gradient[0, 0, 0]])


def other_operators() -> Graph:
    """A training step of layers without their products: norms, activations, residuals and the update."""
    builder = GraphBuilder("other_operators")
    x = _variable(builder, _BATCH * _LENGTH, _WIDTH)
    for activation in (ops.Swish, ops.Gelu) * (_LAYERS // 2):
        normed = ops.RmsNorm(x, _variable(builder, _WIDTH)).y
        x = x + activation(normed) * _variable(builder, _BATCH * _LENGTH, _WIDTH)
    loss = sum_all(x * x)
    training.minimize(loss, training.AdamW(1e-4), clip_norm=1.0)
    return builder.build_and_reset([loss])


def all_reduces(count: int, element_count: int) -> Graph:
    builder = GraphBuilder("all_reduces")
    x = _variable(builder, element_count)
    for _ in range(count):
        x = ops.HcomAllReduce(x, "max", WORLD_GROUP, fusion=0)
    return builder.build_and_reset([x[0]])

"""The part of an encoder's graph that turns a text's hidden states into one vector."""

import math
from collections.abc import Callable

from graphsdk import ops
from graphsdk.builder import GraphBuilder
from graphsdk.ir import Weight
from graphsdk.ir.dtypes import DataType
from graphsdk.models.checkpoint import Checkpoint, Pooling
from graphsdk.models.decoder import Tensor
from graphsdk.models.precision import Precision
from graphsdk.models.text import SentenceTokenizer
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32

# The activations of a dense layer, under the names of their classes in torch.nn.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Identity": ops.Identity,
    "Tanh": ops.Tanh,
    "ReLU": ops.Relu,
    "GELU": ops.GeluV2,
    "SiLU": ops.Swish,
    "Sigmoid": ops.Sigmoid,
}


def sentence_embeddings(
    checkpoint: Checkpoint, builder: GraphBuilder, hidden: Tensor, is_padding: Tensor, precision: Precision
) -> Tensor:
    """Pool `hidden` [batch, length, width] into [batch, outputs]. `is_padding` is [batch, length]."""
    settings = checkpoint.sentence_settings()
    ordinals = ops.Cast(ops.Range(builder.create_const(0), "length", 1), dst_type=DataType.DT_FLOAT) + 1
    is_excluded = is_padding
    if settings.prompt and not settings.include_prompt:
        is_prompt = ops.LessEqual(ordinals, SentenceTokenizer(checkpoint).prompt_length())
        is_excluded = ops.LogicalOr(is_padding, is_prompt)
    hidden = at_least_fp32(hidden)  # A half type can hold neither the count of the tokens nor the sum of the squares.
    parts = [_pool(mode, hidden, is_excluded, ordinals) for mode in settings.pooling]
    x = ops.ConcatV2(parts, 1) if len(parts) > 1 else parts[0]

    def constant(name: str, weight: Weight) -> Tensor:
        return builder.create_const(precision.convert(weight, name), name=name)

    for layer in settings.dense:
        weight = constant(f"{layer.name}.weight", layer.weight)
        bias = None if layer.bias is None else constant(f"{layer.name}.bias", layer.bias)
        product = ops.BatchMatMulV2(as_dtype(x, precision.floats), weight, bias, adj_x2=True)
        x = at_least_fp32(ACTIVATIONS[layer.activation](product))
    if settings.normalize:
        norm = ops.Sqrt(ops.ReduceSum(x * x, [1], keep_dims=True))
        x = x / ops.Maximum(norm, 1e-12)
    x = as_dtype(x, precision.floats)
    return x if settings.truncate_dim is None else x[:, : settings.truncate_dim]


def _pool(mode: Pooling, hidden: Tensor, is_excluded: Tensor, ordinals: Tensor) -> Tensor:
    """Pool the tokens that are not excluded. `ordinals` numbers the tokens from 1."""
    if mode == "max":
        return ops.ReduceMax(ops.MaskedFill(hidden, is_excluded[..., None], -math.inf), [1])
    # Every other mode is a weighted sum.
    weights = ops.Cast(ops.LogicalNot(is_excluded), dst_type=DataType.DT_FLOAT)
    if mode == "weightedmean":
        weights = weights * ordinals
    elif mode in ("cls", "lasttoken"):
        # The score is highest at the first token that is not excluded, or at the last.
        scores = weights / ordinals if mode == "cls" else weights * ordinals
        is_chosen = ops.Equal(scores, ops.ReduceMax(scores, [1], keep_dims=True))
        weights = weights * ops.Cast(is_chosen, dst_type=DataType.DT_FLOAT)
    total = ops.ReduceSum(ops.MaskedFill(hidden, is_excluded[..., None], 0) * weights[..., None], [1])
    count = ops.Maximum(ops.ReduceSum(weights, [1], keep_dims=True), 1)
    return total / (ops.Sqrt(count) if mode == "mean_sqrt_len_tokens" else count)

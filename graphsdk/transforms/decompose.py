"""Large operators spelled out in small ones, for whoever has no rule of their own for them: gradients and export."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from graphsdk import ops
from graphsdk.builder import Replay, TensorHolder
from graphsdk.builder.call import Call, shape_known
from graphsdk.errors import GraphError, RuleError
from graphsdk.ir import Node, dtypes
from graphsdk.ir.graph import Graph
from graphsdk.ops.attention import SOFT_MASK_WEIGHT, is_present, window
from graphsdk.ops.elementwise import as_dtype, widened
from graphsdk.ops.fused import GELU_CUBIC, GELU_FLAT_BEYOND, GELU_LINEAR
from graphsdk.ops.optimizers import ADAM_SCALARS, ADAM_W_SCALARS, ADAMS
from graphsdk.ops.shape import count_up_to, positions_in, shape_of, size_of
from graphsdk.transforms.optimize.basic import rewrite

Tensor = TensorHolder
Decomposition = Callable[[Call], Sequence[Tensor]]  # The results may be in a wider dtype.
DECOMPOSITIONS: dict[str, Decomposition] = {}


def decomposes(*op_names: str) -> Callable[[Decomposition], Decomposition]:
    def register(function: Decomposition) -> Decomposition:
        DECOMPOSITIONS.update(dict.fromkeys(op_names, function))
        return function

    return register


def spelled_out(call: Call) -> list[Tensor]:
    results = DECOMPOSITIONS[call.node.op.name](call)
    return [as_dtype(y, type.dtype) for y, type in zip(results, call.node.types, strict=False)]


def decompose(graph: Graph, kept: Collection[str]) -> Graph:
    """The graph with each operator spelled out that can be, except for those that are `kept`."""

    def is_chosen(node: Node) -> bool:
        return node.op.name in DECOMPOSITIONS and node.op.name not in kept

    def change(replay: Replay, node: Node) -> None:
        if node.subgraphs:
            replay.copy(node, attrs={name: decompose(branch, kept) for name, branch in node.attrs.items()})
            return
        try:
            replay.replace(node, [y._value for y in spelled_out(Call(replay.builder, node, replay.inputs(node)))])
        except RuleError as error:
            raise GraphError(node.explain(error)) from None

    while any(map(is_chosen, graph.walk())):
        graph = rewrite(graph, {node for node in graph.nodes if node.subgraphs or is_chosen(node)}, change)
    return graph


@decomposes("GeluGrad")
def _gelu_grad(call: Call) -> list[Tensor]:
    dy, x = map(widened, call.inputs)
    x = ops.Minimum(ops.Maximum(x, -GELU_FLAT_BEYOND), GELU_FLAT_BEYOND)
    if call.attrs["approximate"] == "none":
        return [dy * (0.5 + 0.5 * ops.Erf(x * 0.5**0.5) + x * ops.Exp(x * x * -0.5) / math.sqrt(2 * math.pi))]
    logit = x * (GELU_LINEAR + GELU_CUBIC * x * x)
    logit_slope = GELU_LINEAR + 3 * GELU_CUBIC * x * x
    return [dy * (ops.Sigmoid(logit) * (1 + x * ops.Sigmoid(-logit) * logit_slope))]


@decomposes("SumOfSquares")
def _sum_of_squares(call: Call) -> list[Tensor]:
    return [ops.ReduceSum(call.inputs[0] * call.inputs[0], [], noop_with_empty_axes=False)]


@decomposes("ApplyDropout")
def _apply_dropout(call: Call) -> list[Tensor]:
    x, keep = call.inputs
    return [widened(x) * keep / (1 - call.attrs["p"])]


@decomposes("SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(call: Call) -> list[Tensor]:
    x, index = widened(call.inputs[0]), ops.Unsqueeze(call.inputs[1], axes=[-1])
    shifted = x - ops.StopGradient(ops.ReduceMax(x, [-1], keep_dims=True))
    picked = ops.GatherElements(shifted, index, dim=-1)
    # The other classes are summed apart from the label's, so that a loss near 0 keeps its digits.
    weights = ops.ScatterElements(ops.Exp(shifted), index, ops.ZerosLike(picked), axis=-1)
    others = ops.ReduceSum(weights, [-1], keep_dims=True)
    loss = _log_of_one_plus(others + (ops.Exp(picked) - 1)) - picked
    backprop = ops.ScatterElements(weights, index, -others, axis=-1) / (others + ops.Exp(picked))
    return [ops.Squeeze(loss, axis=[-1]), backprop]


def _log_of_one_plus(x: Tensor) -> Tensor:
    """log(1 + x), corrected by what the rounding of 1 + x lost."""
    rounded = 1 + x
    return ops.Log(rounded) + (x - (rounded - 1)) / rounded


@decomposes("UnsortedSegmentSum")
def _segment_sum(call: Call) -> list[Tensor]:
    x, ids, count = call.inputs
    rows = ops.Reshape(widened(x), [-1], axis=0, num_axes=len(shape_known(ids)))
    inner = [size_of(rows, dim) for dim in range(1, len(shape_known(rows)))]
    zeros = ops.Fill([count, *inner], call.builder.create_const(0, data_type=rows.data_type))
    index = ops.BroadcastTo(ops.Reshape(ids, [-1] + [1] * len(inner)), shape_of(rows))
    return [ops.ScatterElements(zeros, index, rows, reduction="add")]


@decomposes("StridedSliceGrad")
def _strided_slice_grad(call: Call) -> list[Tensor]:
    dy, *bounds, shape = call.inputs
    zeros = ops.Fill(shape, call.builder.create_const(0, data_type=dy.data_type))
    places = ops.Reshape(ops.StridedSlice(positions_in(zeros), *bounds, **call.attrs), [-1])
    return [ops.Reshape(ops.ScatterElements(ops.Reshape(zeros, [-1]), places, ops.Reshape(dy, [-1])), shape)]


@decomposes("MoeGatingTopKSoftmax")
def _gating(call: Call) -> list[Tensor]:
    """Only the weights: the indices have no gradient."""
    return [ops.TopKV2(ops.SoftmaxV2(widened(call.inputs[0])), call.attrs["k"]).values]


@decomposes(*ADAMS)
def _adam(call: Call) -> list[Tensor]:
    var, m, v, *scalars, grad = (widened(x) for x in call.inputs if x is not None)
    is_w = call.node.op.name == "ApplyAdamW"
    names = ADAM_W_SCALARS if is_w else ADAM_SCALARS
    given = {name: ops.Reshape(x, []) for name, x in zip(names, scalars, strict=True)}
    beta1, beta2, lr, grad = given["beta1"], given["beta2"], given["lr"], -grad if call.attrs.get("maximize") else grad
    m, v = beta1 * m + (1 - beta1) * grad, beta2 * v + (1 - beta2) * grad * grad
    if is_w:
        root = ops.Sqrt(v / (1 - given["beta2_power"] * beta2)) + given["epsilon"]
        return [var * (1 - lr * given["weight_decay"]) - lr / (1 - given["beta1_power"] * beta1) * m / root, m, v]
    ahead = beta1 * m + (1 - beta1) * grad if call.attrs["use_nesterov"] else m
    rate = lr * ops.Sqrt(1 - given["beta2_power"]) / (1 - given["beta1_power"])
    return [var - rate * ahead / (ops.Sqrt(v) + given["epsilon"]), m, v]


class _Attention:
    """The steps of attention, in [batch, KV heads, heads of each, positions, size]. All scores are held at once."""

    def __init__(self, attrs: Any) -> None:
        self.attrs, self.layout, self.heads = attrs, attrs["input_layout"], attrs["num_heads"]
        self.kv_heads = attrs["num_key_value_heads"] or self.heads

    def grouped(self, x: Tensor, heads: int, layout: str | None = None) -> Tensor:
        layout = layout or self.layout[:4]
        x = ops.Reshape(x, [heads, -1], axis=2, num_axes=1) if layout == "BSH" else x
        x = x if layout == "BNSD" else ops.Transpose(x, [0, 2, 1, 3])
        return ops.Reshape(widened(x), [self.kv_heads, heads // self.kv_heads], axis=1, num_axes=1)

    def ungrouped(self, x: Tensor, layout: str) -> Tensor:
        x = ops.Reshape(x, [-1], axis=1, num_axes=2)
        x = x if layout == "BNSD" else ops.Transpose(x, [0, 2, 1, 3])
        return ops.Reshape(x, [-1], axis=2, num_axes=2) if layout == "BSH" else x

    def operands(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        return [self.grouped(query, self.heads), self.grouped(key, self.kv_heads), self.grouped(value, self.kv_heads)]

    def weights(
        self, q: Tensor, k: Tensor, shift: Any, mask: Any, lengths: Any = None, kv_lengths: Any = None
    ) -> Tensor:
        queries, keys = size_of(q, 3), size_of(k, 3)
        i, j = count_up_to(q, queries)[:, None], count_up_to(q, keys)
        scores = ops.BatchMatMul(q, k, adj_x2=True) * self.attrs["scale_value"]
        if shift is not None:
            scores += self.grouped(ops.Slice(shift, [0] * 4, [-1, -1, queries, keys]), self.heads, "BNSD")
        own_queries = queries if lengths is None else _per_batch(lengths, q)
        own_keys = keys if kv_lengths is None else _per_batch(kv_lengths, q)
        hidden = ops.LogicalOr(i >= own_queries, j >= own_keys)
        is_faint = hidden
        if mask is not None and is_present(mask._value.type):
            mode = self.attrs.get("sparse_mode", 1)
            distance = j - i - own_keys + own_queries if mode >= 3 else j - i
            back, ahead = window(mode, self.attrs)
            hidden = hidden if back == math.inf else ops.LogicalOr(hidden, distance < -back)
            is_faint = hidden = hidden if ahead == math.inf else ops.LogicalOr(hidden, distance > ahead)
            if mode < 2:
                mask = ops.Unsqueeze(mask, axes={2: [0, 1, 2], 3: [1, 2], 4: [2]}[len(shape_known(mask))])
                mask = ops.Slice(mask, [0] * 5, [-1, -1, -1, queries, keys])
                if mask.data_type is dtypes.FP16:
                    scores += as_dtype(ops.StopGradient(mask), scores.data_type) * SOFT_MASK_WEIGHT
                    is_faint = ops.LogicalOr(hidden, mask >= 1)
                else:
                    is_faint = hidden = ops.LogicalOr(hidden, as_dtype(mask, dtypes.BOOL))
        is_blind = ops.ReduceSum(as_dtype(ops.LogicalNot(is_faint), dtypes.FP32), [-1], keep_dims=True) < 1
        hidden = ops.LogicalAnd(hidden, ops.LogicalNot(is_blind))  # A row of -inf would give NaN.
        return ops.MaskedFill(ops.SoftmaxV2(ops.MaskedFill(scores, hidden, -math.inf)), is_blind, 0)

    def dropped(self, weights: Tensor, keep: Tensor | None) -> Tensor:
        return weights if keep is None else weights * self.grouped(keep, self.heads, "BNSD") / (1 - self.attrs["p"])

    def output(self, weights: Tensor, v: Tensor) -> Tensor:
        return self.ungrouped(ops.BatchMatMul(weights, v), self.layout[-4:])


def _per_batch(lengths: Tensor, q: Tensor) -> Tensor:
    flat = ops.StridedSlice(ops.Reshape(lengths, [-1]), [0], [size_of(q, 0)], [1])
    return ops.Reshape(flat, [-1, 1, 1, 1, 1])


@decomposes("PromptFlashAttention")
def _prompt_attention(call: Call) -> list[Tensor]:
    steps = _Attention(call.attrs)
    q, k, v = steps.operands(*call.inputs[:3])
    return [steps.output(steps.weights(q, k, *call.inputs[3:7]), v)]


@decomposes("IncreFlashAttention")
def _incremental_attention(call: Call) -> list[Tensor]:
    ports: Any = call.node.op.by_port(call.inputs)
    query, keys, values, shift, mask, lengths = ports[:6]
    mask = mask[:, None] if mask is not None and len(shape_known(mask)) == 2 else mask
    steps, results = _Attention(call.attrs), []

    def own(x: Tensor | None, at: int) -> Any:
        if x is None or len(keys) == 1 or not shape_known(x) or not is_present(x._value.type):
            return x
        return ops.GatherV2(x, ops.Minimum(ops.Shape(x)[:1] - 1, at), 0)  # One entry serves all batches.

    for at, pair in enumerate(zip(keys, values, strict=True)):
        q, k, v = steps.operands(own(query, at), *pair)
        results.append(steps.output(steps.weights(q, k, own(shift, at), own(mask, at), None, own(lengths, at)), v))
    return [ops.ConcatV2(results, 0)]


@decomposes("AttentionWithDropout")
def _attention_with_dropout(call: Call) -> list[Tensor]:
    steps, (keep, mask) = _Attention(call.attrs), call.inputs[3:]
    q, k, v = steps.operands(*call.inputs[:3])
    return [steps.output(steps.dropped(steps.weights(q, k, None, mask), keep), v)]


@decomposes("AttentionGrad")
def _attention_grad(call: Call) -> list[Tensor]:
    steps, (keep, mask, dy) = _Attention(call.attrs), call.inputs[3:]
    q, k, v = steps.operands(*call.inputs[:3])
    weights, dy = steps.weights(q, k, None, mask), steps.grouped(dy, steps.heads, steps.layout[-4:])
    dweights = steps.dropped(ops.BatchMatMul(dy, v, adj_x2=True), keep)
    dscores = weights * (dweights - ops.ReduceSum(dweights * weights, [-1], keep_dims=True)) * call.attrs["scale_value"]
    shared = ops.BatchMatMul(dscores, q, adj_x1=True), ops.BatchMatMul(steps.dropped(weights, keep), dy, adj_x1=True)
    grads = [ops.BatchMatMul(dscores, k), *(ops.ReduceSum(x, [2], keep_dims=True) for x in shared)]
    return [steps.ungrouped(x, steps.layout[:4]) for x in grads]

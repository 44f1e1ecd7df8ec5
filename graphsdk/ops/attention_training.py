"""Attention with dropout on its weights, and the operator that computes the gradients of attention."""

from collections.abc import Iterator
from typing import Any

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.ir import Node, TensorType, dims
from graphsdk.ir.traits import linear_in
from graphsdk.ops.define import Auxiliary, Operand, Tensor, emit, emit_all, operator, shorthand
from graphsdk.ops.dropout import check_rate, keep_mask
from graphsdk.ops.nn import softmax_backward
from graphsdk.ops.rules import attention_types, checks
from graphsdk.ops.rules.attention_steps import AttentionSteps
from graphsdk.ops.rules.attention_types import WHOLE_PAST, AttentionLayout, Attributes, SparseMode
from graphsdk.ops.rules.gradients import Gradients
from graphsdk.ops.rules.labels import Label, shape
from graphsdk.ops.rules.tensors import sum_along


@shorthand
def DropoutAttention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seed: Auxiliary,
    atten_mask: Auxiliary | None = None,
    *,
    p: float,
    num_heads: int,
    scale_value: float = 1.0,
    pre_tokens: int = WHOLE_PAST,
    next_tokens: int = 0,
    input_layout: AttentionLayout = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: SparseMode = 0,
    stream: int | None = None,
) -> Tensor:
    """Computes PromptFlashAttention with Dropout on the attention weights. It holds one byte for each weight.

    `seed`, `p` and `stream` are as in Dropout. `query`, `key`, `value`, `atten_mask`, `num_heads`, `scale_value`,
    `pre_tokens`, `next_tokens`, `input_layout`, `num_key_value_heads` and `sparse_mode` are as in PromptFlashAttention.
    This is graphsdk's own operator, and GE has none like it.
    """
    attrs: dict[str, Any] = {
        "num_heads": num_heads,
        "scale_value": scale_value,
        "pre_tokens": pre_tokens,
        "next_tokens": next_tokens,
        "input_layout": input_layout,
        "num_key_value_heads": num_key_value_heads,
        "sparse_mode": sparse_mode,
    }
    check_rate(p)
    if not p:
        return ops.PromptFlashAttention(query, key, value, atten_mask=atten_mask, **attrs)
    require(isinstance(key, Tensor), "key must be a tensor")
    sequence_dim = 2 if str(input_layout).startswith("BNSD") else 1
    batch = ops.Shape(query)[0]
    queries, keys = ops.Shape(query)[sequence_dim], ops.Shape(key)[sequence_dim]
    keep = keep_mask(query, [batch, num_heads, queries, keys], seed, p, stream)
    return AttentionWithDropout(query, key, value, keep, atten_mask, p=p, **attrs)


def _attention_type(
    query: TensorType,
    key: TensorType,
    value: TensorType,
    keep: TensorType | None,
    atten_mask: TensorType | None,
    attrs: Attributes,
) -> TensorType:
    check_rate(attrs["p"])
    checks.check_dtype(checks.ONLY_BOOL, keep=keep)
    checks.check_shape((dims.UNKNOWN, attrs["num_heads"], dims.UNKNOWN, dims.UNKNOWN), keep=keep)
    sizes = attention_types.check_operands(query, key, value, attrs)
    attention_types.check_mask(atten_mask, query, sizes, attrs)
    return attention_types.output_type(query, sizes, attrs)


@operator(_attention_type, internal=True, whole_ports=("key",), attention=True)
def AttentionWithDropout(
    query: Operand,
    key: Operand,
    value: Operand,
    keep: Auxiliary,
    atten_mask: Auxiliary | None = None,
    *,
    p: float,
    num_heads: int,
    scale_value: float,
    pre_tokens: int,
    next_tokens: int,
    input_layout: AttentionLayout,
    num_key_value_heads: int,
    sparse_mode: SparseMode,
) -> Tensor:
    """Computes PromptFlashAttention with ApplyDropout on its weights. keep is [batch, heads, queries, keys]."""
    return emit(AttentionWithDropout, locals())


@AttentionWithDropout.decomposition
def _attention_decomposition(
    query: Tensor, key: Tensor, value: Tensor, keep: Tensor, atten_mask: Tensor | None, attrs: Attributes
) -> Tensor:
    steps = AttentionSteps(attrs)
    query, key, value = steps.grouped_operands(query, key, value)
    return steps.output(steps.with_dropout(steps.weights(query, key, mask=atten_mask), keep), value)


@AttentionWithDropout.gradient
def _attention_gradient(
    dy: Tensor, query: Tensor, key: Tensor, value: Tensor, keep: Tensor, atten_mask: Tensor | None, attrs: Attributes
) -> Gradients:
    dquery, dkey, dvalue = AttentionGrad(query, key, value, keep, atten_mask, dy, **attrs)
    return {"query": dquery, "key": dkey, "value": dvalue}


def _labels(node: Node, other_inputs: dict[str, int], head_dim_of_outputs: int) -> Iterator[Label]:
    """Label the heads and the batch. `other_inputs` gives the head dimension of any further inputs.

    Only whole groups of heads are split, because ranks that shared a KV head would each have a part of its gradient.
    """
    attrs, outputs = node.attrs, range(len(node.types))
    head_dim = attention_types.head_dimension(attention_types.input_layout_of(attrs["input_layout"]))
    with_heads = {"query": head_dim, "key": head_dim, "value": head_dim, "keep": 1, **other_inputs}
    counts = {name: attrs[name] for name in ("num_heads", "num_key_value_heads")}
    kv_heads = attention_types.kv_head_count(attrs)
    yield Label(with_heads, dict.fromkeys(outputs, head_dim_of_outputs), kv_heads, counts=counts)

    batch = shape(node.input("query").type)[0]
    mask = node.optional_input("atten_mask")
    mask_shape = shape(mask.type) if mask else ()
    if len(mask_shape) <= 2 or mask_shape[0] == 1:
        yield Label(dict.fromkeys(with_heads, 0), dict.fromkeys(outputs, 0), batch)
    elif mask_shape[0] == batch:
        yield Label(dict.fromkeys([*with_heads, "atten_mask"], 0), dict.fromkeys(outputs, 0), batch)


@AttentionWithDropout.sharding
def _attention_sharding(node: Node, input_layout: str) -> Iterator[Label]:
    return _labels(node, {}, attention_types.head_dimension(attention_types.output_layout_of(input_layout)))


def _attention_grad_type(
    query: TensorType,
    key: TensorType,
    value: TensorType,
    keep: TensorType | None,
    atten_mask: TensorType | None,
    output_grad: TensorType,
    attrs: Attributes,
) -> list[TensorType]:
    output = _attention_type(query, key, value, keep, atten_mask, attrs)
    checks.check_same_dtype(output, output_grad=output_grad)
    checks.check_shape(output.shape, output_grad=output_grad)
    return [query, key, value]


@operator(_attention_grad_type, internal=True, linear_ports=linear_in("output_grad"))
def AttentionGrad(
    query: Operand,
    key: Operand,
    value: Operand,
    keep: Auxiliary | None,
    atten_mask: Auxiliary | None,
    output_grad: Operand,
    *,
    p: float,
    num_heads: int,
    scale_value: float,
    pre_tokens: int,
    next_tokens: int,
    input_layout: AttentionLayout,
    num_key_value_heads: int,
    sparse_mode: SparseMode,
) -> list[Tensor]:
    """Gives the gradients of query, key and value. Its kernel computes the weights again, a block at a time."""
    return emit_all(AttentionGrad, locals())


@AttentionGrad.decomposition
def _attention_grad_decomposition(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keep: Tensor | None,
    atten_mask: Tensor | None,
    output_grad: Tensor,
    attrs: Attributes,
) -> list[Tensor]:
    steps = AttentionSteps(attrs)
    query, key, value = steps.grouped_operands(query, key, value)
    weights = steps.weights(query, key, mask=atten_mask)
    dy = steps.grouped(output_grad, steps.heads, steps.output_layout)
    dweights = steps.with_dropout(ops.BatchMatMul(dy, value, adj_x2=True), keep)
    dscores = softmax_backward(weights, dweights, [-1]) * attrs["scale_value"]
    dquery = ops.BatchMatMul(dscores, key)
    # The query heads that share a KV head each add to its gradient.
    dkey = sum_along(ops.BatchMatMul(dscores, query, adj_x1=True), [2])
    dvalue = sum_along(ops.BatchMatMul(steps.with_dropout(weights, keep), dy, adj_x1=True), [2])
    return [steps.ungrouped(gradient, steps.input_layout) for gradient in (dquery, dkey, dvalue)]


@AttentionGrad.sharding
def _attention_grad_sharding(node: Node, input_layout: str) -> Iterator[Label]:
    in_output_grad = attention_types.head_dimension(attention_types.output_layout_of(input_layout))
    in_gradients = attention_types.head_dimension(attention_types.input_layout_of(input_layout))
    return _labels(node, {"output_grad": in_output_grad}, in_gradients)


AttentionWithDropout.work(attention_types.forward_work)
AttentionGrad.work(attention_types.backward_work)

"""Dropout. What is dropped depends only on the seed, the stream and the place in the whole tensor.

So a backward pass, a resumed run and the ranks of `gs.shard` all drop the same elements. Feed a new seed in each
step, such as the step's number. Each call in a builder gets the next `stream`, unless it names one. The calls in an
If's branches get theirs from the builder of the If.
"""

import collections
from collections.abc import Sequence
from typing import Any, Literal

from graphsdk.builder import GraphBuilder, Replay, scopes
from graphsdk.builder.attributes import to_float
from graphsdk.errors import RuleError, require
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ir.graph import Graph
from graphsdk.ir.marks import CHOSEN_STREAM_MARK
from graphsdk.ops import attention, rules
from graphsdk.ops.define import Auxiliary, Operand, Static, Tensor, composite, emit, operator, plain_signature
from graphsdk.ops.shape import Shape, shape_of

Layout = Literal["BSH", "BSND", "BNSD", "BNSD_BSND"]
SparseMode = Literal[0, 1, 2, 3, 4]


def _check_rate(p: float) -> None:
    require(0 <= to_float(p) < 1, f"p is the share to drop, from 0 to below 1; got {p}")


def _mask(shape: TensorType, seed: TensorType, *, p: float, stream: int) -> TensorType:
    _check_rate(p)
    rules.check_dtype(dtypes.INDICES, seed=seed)
    require(len(seed.shape or ()) <= 1, "seed must be a number or a flat list")
    require(stream >= 0, "stream cannot be negative")
    return TensorType(dtypes.BOOL, rules.sizes("shape", shape))


@operator(_mask)
def DropoutMask(shape: Static, seed: Auxiliary, *, p: float, stream: int) -> Tensor:
    """True for the elements to keep."""
    return emit(DropoutMask, locals())


def _apply(x: TensorType, keep: TensorType, *, p: float) -> TensorType:
    _check_rate(p)
    rules.check_dtype(dtypes.FLOATS, x=x)
    rules.check_dtype(frozenset({dtypes.BOOL}), keep=keep)
    rules.check_shape(x.shape, keep=keep)
    return x


@operator(_apply)
def ApplyDropout(x: Operand, keep: Auxiliary, *, p: float) -> Tensor:
    """x * keep / (1 - p)."""
    return emit(ApplyDropout, locals())


def _keep(like: Tensor, shape: Static, seed: Auxiliary, p: float, stream: int | None) -> Tensor:
    builder = like._builder
    seed = seed if isinstance(seed, Tensor) else builder.create_const(seed)
    if stream is None:
        return DropoutMask(shape, seed, p=p, stream=next(builder._streams))
    with scopes.marked({CHOSEN_STREAM_MARK: True}):
        return DropoutMask(shape, seed, p=p, stream=stream)


def with_new_streams(branches: Sequence[Graph], builder: GraphBuilder) -> list[Graph]:
    """An If's branches, with their dropout masks on streams that `builder` has not used.

    A branch comes from a builder of its own, which also counted its streams from 0. Only one of the branches runs, so
    they can share their new streams.
    """
    new_streams: dict[int, int] = collections.defaultdict(lambda: next(builder._streams))

    def renumbered(graph: Graph) -> Graph:
        if not any(map(_has_automatic_stream, graph.walk())):
            return graph
        replay = Replay(graph)
        for node in graph.nodes:
            attrs = {**node.attrs, **{name: renumbered(node.attrs[name]) for name in node.subgraphs}}
            if _has_automatic_stream(node):
                attrs["stream"] = new_streams[attrs["stream"]]
            replay.copy(node, attrs=attrs)
        return replay.finish()

    return [renumbered(branch) for branch in branches]


def _has_automatic_stream(node: Node) -> bool:
    return node.op.name == "DropoutMask" and CHOSEN_STREAM_MARK not in node.annotations


@composite
def Dropout(
    x: Tensor, seed: Auxiliary, *, p: float | None = None, stream: int | None = None, dropout_ratio: float | None = None
) -> Tensor:
    """Zeroes each element with probability p, and divides the rest by 1 - p. seed is an integer or a list of them.

    `dropout_ratio` is GE's name for p. Give one of the two.
    """
    require(p is None or dropout_ratio is None, "p and dropout_ratio are two names for one setting; give only one")
    p = dropout_ratio if p is None else p
    if p is None:
        raise RuleError(f"give p, the share to drop\n  the call is {plain_signature(Dropout)}")
    _check_rate(p)
    return ApplyDropout(x, _keep(x, shape_of(x), seed, p, stream), p=p) if p else x


def attention_type(
    query: TensorType,
    key: TensorType,
    value: TensorType,
    keep: TensorType | None,
    mask: TensorType | None,
    **attrs: Any,
) -> TensorType:
    _check_rate(attrs["p"])
    rules.check_dtype(frozenset({dtypes.BOOL}), keep=keep)
    rules.check_shape((dims.UNKNOWN, attrs["num_heads"], dims.UNKNOWN, dims.UNKNOWN), keep=keep)
    return attention.prompt_attention_type(query, key, value, None, mask, *[None] * 7, inner_precise=1, **attrs)


@operator(attention_type)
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
    input_layout: Layout,
    num_key_value_heads: int,
    sparse_mode: SparseMode,
) -> Tensor:
    """PromptFlashAttention with ApplyDropout on its weights. keep is [batch, heads, queries, keys]."""
    return emit(AttentionWithDropout, locals())


@composite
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
    pre_tokens: int = attention.WHOLE_PAST,
    next_tokens: int = 0,
    input_layout: Layout = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: SparseMode = 0,
    stream: int | None = None,
) -> Tensor:
    """PromptFlashAttention with Dropout on the attention weights. It holds one byte for each weight.

    This is graphsdk's own operator; GE has none like it.
    """
    attrs: dict[str, Any] = {"num_heads": num_heads, "scale_value": scale_value, "input_layout": input_layout}
    attrs |= {"pre_tokens": pre_tokens, "next_tokens": next_tokens, "sparse_mode": sparse_mode}
    attrs |= {"num_key_value_heads": num_key_value_heads}
    _check_rate(p)
    if not p:
        return attention.PromptFlashAttention(query, key, value, atten_mask=atten_mask, **attrs)
    require(isinstance(key, Tensor), "key must be a tensor")
    along = 2 if str(input_layout).startswith("BNSD") else 1
    sizes: list[int | Tensor] = [Shape(query)[0], num_heads, Shape(query)[along], Shape(key)[along]]
    return AttentionWithDropout(query, key, value, _keep(query, sizes, seed, p, stream), atten_mask, p=p, **attrs)

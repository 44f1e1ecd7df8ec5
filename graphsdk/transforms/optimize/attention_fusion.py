"""The pass that joins causal attention and the update of its KV cache into one CachedAttention.

It looks for what every decoder has, where the query and each `new` hold `count` tokens:

    cache = Assign(variable, Scatter(variable, position, new, axis=2))    # once for keys, and once for values
    PromptFlashAttention(query, key cache, value cache, causal mask, actual_seq_lengths_kv=position + count)
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from graphsdk import ops
from graphsdk.builder import Replay, rewrite, value_of
from graphsdk.ir import Node, Value, Weight
from graphsdk.ir.dims import Dim
from graphsdk.ir.graph import Graph
from graphsdk.ops.attention import CachedAttention
from graphsdk.ops.rules import attention_types
from graphsdk.transforms.optimize.patterns import can_absorb, nodes_without_controls

# The attention must have these inputs, and no others.
_PORTS = {"query", "key", "value", "atten_mask", "actual_seq_lengths_kv"}
_SEQUENCE_AXIS = 2


class _CacheUpdate(NamedTuple):
    """The writing of new keys or values into a cache."""

    assign: Node
    variable: Value
    position: Value
    new_tokens: Value


def fuse_cached_attention(graph: Graph) -> Graph:
    """Fuse each causal attention over two caches that were just extended by its own tokens."""
    is_causal_mask = functools.cache(attention_types.is_causal_mask)  # All layers share one mask of 4 MB.
    matches: dict[Node, tuple[_CacheUpdate, _CacheUpdate]] = {}
    for node in nodes_without_controls(graph):
        if node.op is ops.PromptFlashAttention and (updates := _match(graph, node, is_causal_mask)):
            matches[node] = updates
    assigns = {update.assign for updates in matches.values() for update in updates}

    def fuse(replay: Replay, node: Node) -> None:
        if node in assigns:  # They are added again after the attention, which now gives their values.
            return
        keys, values = matches[node]
        old_inputs = [
            node.input("query"),
            keys.new_tokens,
            values.new_tokens,
            keys.variable,
            values.variable,
            keys.position,
        ]
        inputs = [replay.values[value] for value in old_inputs]
        attrs = {"scale_value": node.attrs["scale_value"]}
        result, key_cache, value_cache = replay.copy(node, op=CachedAttention, inputs=inputs, attrs=attrs).outputs
        replay.copy(keys.assign, inputs=[replay.values[keys.variable], key_cache])
        replay.copy(values.assign, inputs=[replay.values[values.variable], value_cache])
        if node.attrs["input_layout"] == "BNSD":  # CachedAttention gives BSND.
            replay.replace(node, [value_of(ops.Transpose(replay.tensor(result), [0, 2, 1, 3]))])

    return rewrite(graph, {*matches, *assigns}, fuse)


def _match(
    graph: Graph, attention: Node, is_causal_mask: Callable[[Weight], bool]
) -> tuple[_CacheUpdate, _CacheUpdate] | None:
    """Return the updates of the key cache and of the value cache, or None if the attention cannot be fused."""
    attrs = attention.attrs
    has_fusable_attrs = (
        attrs["sparse_mode"] == 3 and attrs["scale_value"] > 0 and attrs["input_layout"] in ("BNSD", "BNSD_BSND")
    )
    connected_ports = {port.name for port in attention.op.ports if attention.optional_input(port.name)}
    if not has_fusable_attrs or connected_ports != _PORTS or attention.input("key") == attention.input("value"):
        return None
    keys = _cache_update(graph, attention, "key")
    values = _cache_update(graph, attention, "value")
    if keys is None or values is None or keys.position != values.position:
        return None
    mask = attention.input("atten_mask").node
    return (keys, values) if mask.is_constant and is_causal_mask(mask.attrs["value"]) else None


def _cache_update(graph: Graph, attention: Node, port: str) -> _CacheUpdate | None:
    """Return the update of the cache at a port, if it adds the query's tokens and ends at the keys' length."""
    cache = attention.input(port)
    assign = cache.node
    if not assign.is_assign or not can_absorb(graph, attention, cache):
        return None
    if any(assign in node.controls for node in graph.nodes):
        return None

    variable, updated = assign.input("ref"), assign.input("value")
    scatter = updated.node
    if scatter.op is not ops.Scatter or not can_absorb(graph, assign, updated):
        return None
    has_other_readers = len(graph.users[variable]) != 2  # beside the Scatter and the Assign
    if not variable.node.is_variable or has_other_readers or scatter.input("var") != variable:
        return None

    position, new_tokens = scatter.input("indices"), scatter.input("updates")
    is_along_sequence = scatter.attrs["axis"] in (_SEQUENCE_AXIS, _SEQUENCE_AXIS - 4)
    is_one_position = position.type.shape in ((), (1,))
    query_shape = attention.input("query").type.shape
    if not (is_along_sequence and is_one_position and query_shape and new_tokens.type.shape):
        return None
    count = new_tokens.type.shape[-2]
    key_length = attention.input("actual_seq_lengths_kv")
    if query_shape[_SEQUENCE_AXIS] != count or not _is_sum(key_length, position, count):
        return None
    return _CacheUpdate(assign, variable, position, new_tokens)


def _is_sum(total: Value, position: Value, count: Dim) -> bool:
    """Whether `total` is computed as position + count."""
    if total.node.op is not ops.Add or position not in total.node.operands:
        return False
    return any(value.type.known == (count,) for value in total.node.operands if value != position)

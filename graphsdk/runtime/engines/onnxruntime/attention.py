"""CachedAttention on onnxruntime's GroupQueryAttention, which updates the KV cache in place.

That operator takes and gives tensors in the layout BSH, with the heads joined. A model splits the heads before
attention and joins them after it, so the rules here look past those steps where they can.
"""

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Outputs, Unsupported, shape_of
from graphsdk.formats.onnx.rules import shape as shape_rules
from graphsdk.formats.onnx.rules.attention import SWAP_HEADS_AND_TOKENS
from graphsdk.ir import Node, TensorType, Value, dims, dtypes
from graphsdk.ops.attention import CachedAttention
from graphsdk.runtime.engines.onnxruntime.emitter import CONTRIB_DOMAIN, EngineEmitter

LAST_KEY_TYPE = TensorType(dtypes.INT32, (1,))


def is_cached_attention(node: Node) -> bool:
    return node.op is CachedAttention


def last_key_input(attention: Node) -> str:
    """Return the name of the session's input that has the index of the last key.

    It stands for the node's position. The engine fills it in before each run, after checking that the cache has room.
    """
    return f"last key of {attention.name}"


def values_read(node: Node) -> list[Value]:
    """Return the values that a session may read in order to compute the node. These are not always its operands."""
    if is_cached_attention(node):
        return [node.input(port) for port in ("query", "key", "value", "key_cache", "value_cache")]
    return [*node.operands, *_rotary_halves(node)]


def cached_attention(emitter: EngineEmitter, node: Node) -> list[str]:
    batch_size, head_count, _, head_size = shape_of(node.input("query"))
    key_cache = node.input("key_cache")
    has_fixed_sizes = dims.is_static(head_count) and dims.is_static(head_size) and key_cache.type.is_static
    if node.type.dtype is not dtypes.FP32 or batch_size != 1 or not has_fixed_sizes or int(head_size) % 8:
        raise Unsupported("GroupQueryAttention takes one fp32 sequence, with a fixed head size that 8 divides")
    if node.input("value_cache").type.shape != key_cache.type.shape:
        raise Unsupported("GroupQueryAttention takes keys and values of one shape")

    _, kv_head_count, capacity, _ = key_cache.type.sizes
    query, key, value = (_to_bsh(emitter, node.input(port)) for port in ("query", "key", "value"))
    caches = [emitter.get(key_cache), emitter.get(node.input("value_cache"))]
    total_length = emitter.const(capacity, dtypes.INT32)  # With a cache of fixed size, an upper bound is enough.
    result, *new_caches = emitter.multi_output_op(
        "GroupQueryAttention",
        [query, key, value, *caches, last_key_input(node), total_length],
        [dtypes.FP32] * 3,
        domain=CONTRIB_DOMAIN,
        num_heads=head_count,
        kv_num_heads=kv_head_count,
        scale=node.attrs["scale_value"],
    )
    # Given several tokens, it answers a query that holds NaN with zeros. Adding 0 * query lets the NaN through.
    result = emitter.op("Add", result, emitter.op("Mul", query, emitter.const(0, query)))
    result_in_heads = emitter.reshape(result, 0, 0, int(head_count), int(head_size))
    emitter.joined_heads[result_in_heads] = result
    return [result_in_heads, *new_caches]


def reshape(emitter: EngineEmitter, node: Node) -> Outputs:
    """Translate a Reshape. If it joins the heads that `cached_attention` has just split, it needs no node."""
    x = node.input("x")
    joined = emitter.joined_heads.get(emitter.get(x))
    if joined is not None:
        batch_size, length, *head_sizes = shape_of(x)
        if node.type.shape == (batch_size, length, dims.product(head_sizes)):
            return joined
    return shape_rules.reshape(emitter, node)


def _to_bsh(emitter: EngineEmitter, value: Value) -> str:
    """Return a value that is in BNSD as a tensor in BSH."""
    before_split = _before_split_into_heads(value)
    if before_split is not None and before_split in emitter.names:
        return emitter.get(before_split)

    node = value.node
    halves = _rotary_halves(node)
    if len(halves) == 2 and all(operand in emitter.names for operand in node.operands):
        _, head_count, length, head_size = shape_of(value)
        table_type = value.type.with_shape((length, head_size))
        if node.input("r1").type == table_type and node.input("r2").type == table_type:
            cos, sin = map(emitter.get, halves)
            x = _to_bsh(emitter, node.input("x"))
            first_position = emitter.ints(0)
            return emitter.op(
                "RotaryEmbedding", x, first_position, cos, sin, domain=CONTRIB_DOMAIN, num_heads=head_count
            )

    return emitter.reshape(emitter.op("Transpose", emitter.get(value), perm=SWAP_HEADS_AND_TOKENS), 0, 0, -1)


def _before_split_into_heads(value: Value) -> Value | None:
    """Return the value in BSH that a Reshape and a Transpose turned into this one in BNSD, if there is one."""
    transpose = value.node
    if transpose.op is not ops.Transpose or transpose.input("perm").type.ints != SWAP_HEADS_AND_TOKENS:
        return None
    split = transpose.input("x").node
    if split.op is not ops.Reshape:
        return None
    batch_size, head_count, length, head_size = shape_of(value)
    source = split.input("x")
    return source if source.type.shape == (batch_size, length, dims.product([head_count, head_size])) else None


def _rotary_halves(node: Node) -> list[Value]:
    """For a RotaryMul, return the half of each table that is one half repeated. RotaryEmbedding takes such halves."""
    if node.op is not ops.RotaryMul:
        return []
    halves = []
    for port in ("r1", "r2"):
        table = node.input(port).node
        if table.op is ops.ConcatV2 and table.input("concat_dim").type.ints in ((1,), (-1,)):
            parts = table.input_list("x")
            if len(parts) == 2 and parts[0] == parts[1]:
                halves.append(parts[0])
    return halves

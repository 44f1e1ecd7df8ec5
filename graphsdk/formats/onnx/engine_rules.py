"""The lowering as the onnxruntime engine uses it: with fused operators, and without what torch does better."""

from collections.abc import Sequence

from graphsdk import ops
from graphsdk.formats.onnx import arithmetic, layers, movement, packed, reductions  # noqa: F401  (they fill RULES)
from graphsdk.formats.onnx.emitter import MICROSOFT, RULES, Emitter, Rule, Unsupported, rank_of, shape_known
from graphsdk.ir import Node, OpTable, Value, dims, dtypes
from graphsdk.ops.attention import CachedAttention
from graphsdk.ops.linalg import MATMULS, FusedMatMul
from graphsdk.ops.reduce import SumToShape, is_long_sum

# These stay on torch. Its kernels refuse bad indices, lengths and divisors by name and attend in linear memory, which
# the standard lowerings do not, and they need no extra steps for NaN and for exact integers.
_ON_TORCH = {
    ops.GatherV2,
    ops.GatherElements,
    ops.ScatterElements,
    ops.Scatter,
    ops.If,
    ops.Shape,
    ops.Round,
    ops.Assign,
    SumToShape,
    ops.ReduceMax,
    ops.ReduceMin,
    ops.ArgMax,
    ops.ArgMaxV2,
    ops.TopKV2,
    ops.PromptFlashAttention,
    ops.IncreFlashAttention,
    ops.DynamicQuant,
    ops.MoeGatingTopKSoftmax,
    ops.GroupedMatmulFinalizeRouting,
}
FLOATS_ONLY = {ops.Div, ops.RealDiv, ops.Pow, ops.ReduceSum, ops.Maximum, ops.Minimum}
INEXACT_IN_DOUBLE = {ops.Sin, ops.Cos}  # Near their zeros, onnxruntime's have no correct digit.

_OWN_RULES: OpTable[Rule] = OpTable("rule for the onnxruntime engine")


@_OWN_RULES.register(*MATMULS, FusedMatMul)
def _matmul(e: Emitter, node: Node) -> str | Sequence[str | None]:
    if node.operands[1].type.dtype in dtypes.BLOCKS:
        return arithmetic.after_product(e, node, packed.product(e, node))
    return RULES[node.op](e, node)


@_OWN_RULES.register(ops.RmsNorm, ops.AddRmsNorm)
def _rms_norm(e: Emitter, node: Node) -> Sequence[str | None]:
    *addends, gamma = node.operands
    is_plain = (
        all(value.type == node.type for value in addends) and rank_of(gamma) == 1 and not e.is_used(node.outputs[1])
    )
    is_long = is_long_sum(shape_known(addends[0]), [-1])
    if not is_plain or node.type.dtype is not dtypes.FP32 or rank_of(addends[0]) not in (2, 3) or is_long:
        return layers.rms_norm(e, node)
    inputs, epsilon = [e.get(value, dtypes.FP32) for value in node.operands], node.attrs["epsilon"]
    if len(addends) == 1:
        return [e.op("SimplifiedLayerNormalization", *inputs, axis=-1, epsilon=epsilon)]
    results = [dtypes.FP32, None, None, dtypes.FP32]
    y, _, _, total = e.multi("SkipSimplifiedLayerNormalization", inputs, results, domain=MICROSOFT, epsilon=epsilon)
    return [y, None, total]


def last_key_input(attention: Node) -> str:
    """The session's input with the index of the last key. The engine fills it in as it checks the position."""
    return f"last key of {attention.name}"


@_OWN_RULES.register(CachedAttention)
def _cached_attention(e: Emitter, node: Node) -> list[str]:
    query, key, value, key_cache, value_cache, _ = node.operands
    batch, heads, _, size = query.type.shape or ()
    if (
        node.type.dtype is not dtypes.FP32
        or batch != 1
        or not dims.is_static(heads)
        or not dims.is_static(size)
        or int(size) % 8
    ):
        raise Unsupported("GroupQueryAttention takes one fp32 sequence, with heads of a multiple of 8")
    q, k, v = (_tokens_first(e, x) for x in (query, key, value))
    inputs = [
        q,
        k,
        v,
        e.get(key_cache),
        e.get(value_cache),
        last_key_input(node),
        e.const(key_cache.type.sizes[2], dtypes.INT32),  # With a cache of fixed size, an upper bound serves.
    ]
    attrs = {"num_heads": heads, "kv_num_heads": key_cache.type.sizes[1], "scale": node.attrs["scale_value"]}
    out, *caches = e.multi("GroupQueryAttention", inputs, [dtypes.FP32] * 3, domain=MICROSOFT, **attrs)
    # Given several tokens, it answers a query that holds NaN with zeros. Adding 0 q lets the NaN through.
    out = e.op("Add", out, e.op("Mul", q, e.const(0, q)))
    e.flat[split := e.reshape(out, 0, 0, int(heads), int(size))] = out
    return [split, *caches]


@_OWN_RULES.register(ops.Reshape)
def _reshape(e: Emitter, node: Node) -> str | Sequence[str | None]:
    """Joining heads that were only just split gives what they were split from."""
    x, shape = node.operands[0], node.operands[0].type.shape or ()
    if (flat := e.flat.get(e.get(x))) and node.type.shape == (*shape[:2], dims.product(shape[2:])):
        return flat
    return RULES[node.op](e, node)


def _tokens_first(e: Emitter, value: Value) -> str:
    """A BNSD value in BSH, from before it was split into heads where that was in this same session."""
    node, shape = value.node, value.type.shape or ()
    if node.op.name == "Transpose" and node.operands[1].type.ints == (0, 2, 1, 3):
        split = node.operands[0].node
        flat = split.operands[0] if split.op.name == "Reshape" else None
        if flat and flat in e.names and flat.type.shape == (shape[0], shape[2], dims.product(shape[1::2])):
            return e.get(flat)
    if node.op.name == "RotaryMul" and all(x in e.names for x in node.operands):
        x, *tables = node.operands
        if all(is_doubled(table.node) and table.type == value.type.with_shape(shape[2:]) for table in tables):
            halves = [e.get(table.node.operands[0]) for table in tables]
            return e.op(
                "RotaryEmbedding", _tokens_first(e, x), e.ints(0), *halves, domain=MICROSOFT, num_heads=shape[1]
            )
    return e.reshape(e.op("Transpose", e.get(value), perm=[0, 2, 1, 3]), 0, 0, -1)


def values_read(node: Node) -> list[Value]:
    """What a node's rule may read: not always its operands."""
    if node.op.name == "RotaryMul":
        return node.operands + [table.node.operands[0] for table in node.operands[1:] if is_doubled(table.node)]
    return node.operands[:-1] if node.op.name == "CachedAttention" else node.operands


def is_doubled(node: Node) -> bool:
    """Whether it gives one half twice, which is all that onnxruntime's rotary operator can do."""
    return (
        node.op.name == "ConcatV2"
        and len(node.inputs) == 3
        and node.inputs[0] == node.inputs[1]
        and node.operands[2].type.ints in ((1,), (-1,))
    )


ENGINE_RULES = {op: rule for op, rule in RULES.items() if op not in _ON_TORCH} | dict(_OWN_RULES)

"""The lowering as the onnxruntime engine uses it: with fused operators, and without what torch does better."""

from collections.abc import Sequence

from graphsdk import dims, dtypes
from graphsdk.export import arithmetic, movement  # noqa: F401  (they fill RULES)
from graphsdk.export.emitter import RULES, Emitter, Rule, Unsupported, lowers, rank_of
from graphsdk.ir import Node, Value

# These stay on torch. Its kernels refuse bad indices, lengths and divisors by name, keep NaN in a maximum, round
# integers exactly, and attend in linear memory; the standard lowerings do not.
_ON_TORCH = {"GatherV2", "GatherElements", "ScatterElements", "Scatter", "If", "Shape", "Round", "Assign", "SumToShape"}
_ON_TORCH |= {"ReduceMax", "ReduceMin", "ArgMax", "TopKV2", "PromptFlashAttention", "IncreFlashAttention"}
_ON_TORCH |= {"DynamicQuant", "MoeGatingTopKSoftmax", "GroupedMatmulFinalizeRouting"}
FLOATS_ONLY = {"Div", "RealDiv", "Pow", "ReduceSum", "Maximum", "Minimum"}
_MICROSOFT = "com.microsoft"

ENGINE_RULES: dict[str, Rule] = {name: rule for name, rule in RULES.items() if name not in _ON_TORCH}


@lowers("RmsNorm", "AddRmsNorm", into=ENGINE_RULES)
def _rms_norm(e: Emitter, node: Node) -> Sequence[str | None]:
    *addends, gamma = node.operands
    is_plain = (
        all(value.type == node.type for value in addends) and rank_of(gamma) == 1 and not e.is_used(node.outputs[1])
    )
    if not is_plain or node.type.dtype is not dtypes.FP32 or rank_of(addends[0]) not in (2, 3):
        return arithmetic.rms_norm(e, node)
    inputs, epsilon = [e.get(value, dtypes.FP32) for value in node.operands], node.attrs["epsilon"]
    if len(addends) == 1:
        return [e.op("SimplifiedLayerNormalization", *inputs, axis=-1, epsilon=epsilon)]
    results = [dtypes.FP32, None, None, dtypes.FP32]
    y, _, _, total = e.multi("SkipSimplifiedLayerNormalization", inputs, results, domain=_MICROSOFT, epsilon=epsilon)
    return [y, None, total]


@lowers("CachedAttention", into=ENGINE_RULES)
def _cached_attention(e: Emitter, node: Node) -> list[str]:
    query, key, value, key_cache, value_cache, position = node.operands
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
    total = e.cast(e.op("Add", e.vector(position), e.size(q, 1)), dtypes.INT32)
    inputs = [
        q,
        k,
        v,
        e.get(key_cache),
        e.get(value_cache),
        e.op("Sub", total, e.const(1, total)),
        e.op("Squeeze", total),
    ]
    attrs = {"num_heads": heads, "kv_num_heads": key_cache.type.sizes[1], "scale": node.attrs["scale_value"]}
    out, *caches = e.multi("GroupQueryAttention", inputs, [dtypes.FP32] * 3, domain=_MICROSOFT, **attrs)
    return [e.reshape(out, 0, 0, int(heads), int(size)), *caches]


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
        if all(_is_doubled(table) and table.type == value.type.with_shape(shape[2:]) for table in tables):
            halves = [e.op("Slice", e.get(table), e.ints(0), e.ints(int(shape[3]) // 2), e.ints(1)) for table in tables]
            return e.op(
                "RotaryEmbedding", _tokens_first(e, x), e.ints(0), *halves, domain=_MICROSOFT, num_heads=shape[1]
            )
    return e.reshape(e.op("Transpose", e.get(value), perm=[0, 2, 1, 3]), 0, 0, -1)


def _is_doubled(table: Value) -> bool:
    """Whether it is one half twice, which is all that onnxruntime's rotary operator can do."""
    node = table.node
    return (
        node.op.name == "ConcatV2"
        and len(node.inputs) == 3
        and node.inputs[0] == node.inputs[1]
        and node.operands[2].type.ints in ((1,), (-1,))
    )

"""Attention.

A layout names an operand's dimensions: B is the batch, S the sequence, N the heads, D the size of a head, and H is N
and D together. With "BNSD_BSND", the inputs are BNSD and the output is BSND.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from graphsdk import ops
from graphsdk.builder import type_of
from graphsdk.errors import require
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ops.attention_training import AttentionGrad
from graphsdk.ops.define import Auxiliary, Operand, Tensor, emit, emit_all, operator
from graphsdk.ops.rules import attention_types, checks
from graphsdk.ops.rules.attention_steps import AttentionSteps
from graphsdk.ops.rules.attention_types import WHOLE_PAST, AttentionLayout, Attributes, SparseMode, is_present
from graphsdk.ops.rules.gradients import Gradients
from graphsdk.ops.rules.labels import Label, shape
from graphsdk.ops.rules.tensors import known_shape
from graphsdk.ops.rules.work import Work

Inputs = Mapping[str, Any]


def _refuse_int8_output(node: Node) -> str | None:
    return "it works in int8; train in floats" if node.type.dtype is dtypes.INT8 else None


def _check_absent(reason: str, inputs: Inputs, *ports: str) -> None:
    checks.check_absent(reason, **{port: inputs[port] for port in ports})


def _output_type(
    query: TensorType, sizes: attention_types.AttentionSizes, inputs: Inputs, attrs: Attributes
) -> TensorType:
    output = attention_types.output_type(query, sizes, attrs)
    channels = dims.product((attrs["num_heads"], sizes.value_head_size))
    return attention_types.quantized_type(output, inputs["quant_scale2"], inputs["quant_offset2"], channels)


def _prompt_type(
    query: TensorType, key: TensorType, value: TensorType, inputs: Inputs, attrs: Attributes
) -> TensorType:
    sizes = attention_types.check_operands(query, key, value, attrs)
    _check_absent("is for int8 inputs", inputs, "deq_scale1", "quant_scale1", "deq_scale2")
    attention_types.check_mask(inputs["atten_mask"], query, sizes, attrs)
    attention_types.check_shift(inputs["pse_shift"], query, sizes, attrs["num_heads"])
    for port, limit in (("actual_seq_lengths", sizes.queries), ("actual_seq_lengths_kv", sizes.keys)):
        attention_types.check_lengths(port, inputs[port], sizes.batch, limit)
    return _output_type(query, sizes, inputs, attrs)


@operator(_prompt_type, no_gradient=_refuse_int8_output, whole_ports=("key",), attention=True)
def PromptFlashAttention(
    query: Operand,
    key: Operand,
    value: Operand,
    pse_shift: Operand | None = None,
    atten_mask: Auxiliary | None = None,
    actual_seq_lengths: Auxiliary | None = None,
    actual_seq_lengths_kv: Auxiliary | None = None,
    deq_scale1: Auxiliary | None = None,
    quant_scale1: Auxiliary | None = None,
    deq_scale2: Auxiliary | None = None,
    quant_scale2: Auxiliary | None = None,
    quant_offset2: Auxiliary | None = None,
    *,
    num_heads: int,
    scale_value: float = 1.0,
    pre_tokens: int = WHOLE_PAST,
    next_tokens: int = 0,
    input_layout: AttentionLayout = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: SparseMode = 0,
    inner_precise: Literal[0, 1, 2, 3] = 1,
) -> Tensor:
    """Computes softmax(mask(scale_value * query key^T + pse_shift)) value, in memory that is linear in the length.

    With i the query's position, j the key's, and d the key length less the query length, these keys are visible:

    | sparse_mode | atten_mask | Visible |
    |---|---|---|
    | 0 | none | all |
    | 0 | given | mask is 0, and i - pre_tokens <= j <= i + next_tokens |
    | 1 | needed | mask is 0 |
    | 2 | the triangle | j <= i |
    | 3 | the triangle | j <= i + d |
    | 4 | the triangle | i + d - pre_tokens <= j <= i + d + next_tokens |

    So a mask in mode 0 is causal unless next_tokens is raised. For a padding mask, use mode 1. The triangle is
    `np.triu(np.ones((2048, 2048), bool), 1)` for any length, and in its modes any other mask is refused. A row with no
    visible key gives 0.

    Args:
        value: Its heads may have another size than those of query and key, and the output's heads have that size.
        pse_shift: A bias on the scores, of the shape [1 or batch, 1 or heads, queries, keys]. It may hold -inf.
            With it, the gradient holds all the scores at once.
        atten_mask: True or 1 hides a key. A float16 mask adds -10000 times itself to the score.
        actual_seq_lengths: The number of queries in each batch. The rows past it give 0.
        actual_seq_lengths_kv: The number of keys in each batch.
        deq_scale1: It is for int8 inputs, which are not implemented. So are `quant_scale1` and `deq_scale2`.
        quant_scale2: With it, the output is int8: round(output * quant_scale2 + `quant_offset2`), with ties to even,
            saturated. It holds one number, or one for each element of each head.
        num_heads: The number of query heads.
        scale_value: The factor on the scores. There is no implicit 1/sqrt(D).
        input_layout: The order of the dimensions. GE's TND is not implemented.
        num_key_value_heads: The number of key and value heads, which divides num_heads. 0 stands for num_heads.
        inner_precise: It changes no result, because the arithmetic is always fp32 or better.
    """
    return emit(PromptFlashAttention, locals())


@PromptFlashAttention.decomposition
def _prompt_decomposition(query: Tensor, key: Tensor, value: Tensor, inputs: Inputs, attrs: Attributes) -> Tensor:
    steps = AttentionSteps(attrs)
    key_lengths = inputs["actual_seq_lengths_kv"]
    query, key, value = steps.grouped_operands(query, key, value, key_lengths)
    weights = steps.weights(
        query,
        key,
        mask=inputs["atten_mask"],
        shift=inputs["pse_shift"],
        query_lengths=inputs["actual_seq_lengths"],
        key_lengths=key_lengths,
    )
    return steps.output(weights, value, inputs["quant_scale2"], inputs["quant_offset2"])


@PromptFlashAttention.gradient
def _prompt_gradient(
    dy: Tensor, query: Tensor, key: Tensor, value: Tensor, atten_mask: Tensor | None, inputs: Inputs, attrs: Attributes
) -> Gradients | None:
    if any(inputs[port] is not None for port in ("pse_shift", "actual_seq_lengths", "actual_seq_lengths_kv")):
        return None  # AttentionGrad does not take these, so the decomposition serves.
    settings = {name: setting for name, setting in attrs.items() if name != "inner_precise"}
    dquery, dkey, dvalue = AttentionGrad(query, key, value, None, atten_mask, dy, p=0.0, **settings)
    return {"query": dquery, "key": dkey, "value": dvalue}


def _head_labels(inputs: Inputs, attrs: Attributes) -> Iterator[Label]:
    if dims.product(shape(inputs["quant_scale2"])) != 1:  # A scale for each channel would have to be split too.
        return
    in_inputs = attention_types.head_dimension(attention_types.input_layout_of(attrs["input_layout"]))
    in_output = attention_types.head_dimension(attention_types.output_layout_of(attrs["input_layout"]))
    heads, kv_heads = attrs["num_heads"], attention_types.kv_head_count(attrs)
    shift_heads = 1 if inputs["pse_shift"] is None else shape(inputs["pse_shift"])[1]
    if not dims.is_static(shift_heads):  # Only a feed tells whether all heads share the shift.
        return
    with_heads = {"query": in_inputs} if shift_heads == 1 else {"query": in_inputs, "pse_shift": 1}
    yield Label(with_heads, {0: in_output}, heads, counts={"num_heads": heads})
    yield Label(
        {"key": in_inputs, "value": in_inputs}, {}, kv_heads, follows=0, counts={"num_key_value_heads": kv_heads}
    )


def _batch_label(inputs: Inputs, ports_with_batch: Sequence[str]) -> Iterator[Label]:
    batch = shape(inputs["query"])[0]
    not_shared = [port for port in ports_with_batch if shape(inputs[port])[:1] not in ((), (1,))]
    if all(shape(inputs[port])[0] == batch for port in not_shared):
        yield Label(dict.fromkeys(["query", "key", "value", *not_shared], 0), {0: 0}, batch)


@PromptFlashAttention.sharding
def _prompt_sharding(inputs: Inputs, attrs: Attributes) -> Iterator[Label]:
    yield from _head_labels(inputs, attrs)
    mask = ["atten_mask"] if len(shape(inputs["atten_mask"])) > 2 else []
    yield from _batch_label(inputs, [*mask, "pse_shift", "actual_seq_lengths", "actual_seq_lengths_kv"])


def _incremental_type(
    query: TensorType, key: list[TensorType], value: list[TensorType], inputs: Inputs, attrs: Attributes
) -> TensorType:
    _check_absent("is for int8 inputs", inputs, "dequant_scale1", "quant_scale1", "dequant_scale2")
    _check_absent("is not implemented", inputs, "antiquant_scale", "antiquant_offset", "block_table", "kv_padding_size")
    require(key, "key and value must hold at least one tensor")
    query_shape = checks.shape_with_rank("query", query, 3 if attrs["input_layout"] == "BSH" else 4)
    batch, query_of_pair = query_shape[0], query
    has_key_for_each_batch = len(key) > 1
    if has_key_for_each_batch:
        batch = dims.merge(batch, len(key), "the batch size and the number of keys")
        query_of_pair = query.with_shape((1, *query_shape[1:]))
    mask = inputs["atten_mask"]
    for own_key, own_value in zip(key, value, strict=True):
        sizes = attention_types.check_operands(query_of_pair, own_key, own_value, attrs)
        sizes = sizes._replace(batch=batch, queries=dims.merge(sizes.queries, 1, "the query's length and 1"))
        attention_types.check_shift(inputs["pse_shift"], query, sizes, attrs["num_heads"])
        if is_present(mask):
            checks.check_dtype(attention_types.HARD_MASK_DTYPES, atten_mask=mask)
            lacks_query_dim = len(mask.shape or ()) == 2
            with_query_dim = mask.with_shape((mask.shape[0], 1, mask.shape[1])) if lacks_query_dim else mask
            attention_types.check_mask_shape(with_query_dim, sizes, sparse_mode=1)
    longest = dims.UNKNOWN if has_key_for_each_batch else sizes.keys
    attention_types.check_lengths("actual_seq_lengths", inputs["actual_seq_lengths"], batch, longest)
    return _output_type(query, sizes, inputs, attrs)


@operator(_incremental_type, no_gradient=_refuse_int8_output, whole_ports=("key",), attention=True)
def IncreFlashAttention(
    query: Operand,
    key: Sequence[Operand],
    value: Sequence[Operand],
    pse_shift: Operand | None = None,
    atten_mask: Auxiliary | None = None,
    actual_seq_lengths: Auxiliary | None = None,
    dequant_scale1: Auxiliary | None = None,
    quant_scale1: Auxiliary | None = None,
    dequant_scale2: Auxiliary | None = None,
    quant_scale2: Auxiliary | None = None,
    quant_offset2: Auxiliary | None = None,
    antiquant_scale: Auxiliary | None = None,
    antiquant_offset: Auxiliary | None = None,
    block_table: Auxiliary | None = None,
    kv_padding_size: Auxiliary | None = None,
    *,
    num_heads: int,
    scale_value: float = 1.0,
    input_layout: Literal["BSH", "BSND", "BNSD"] = "BSH",
    num_key_value_heads: int = 0,
    block_size: Literal[0] = 0,
    inner_precise: Literal[0, 1, 2, 3] = 1,
) -> Tensor:
    """Computes PromptFlashAttention for one query in each batch, with no window.

    `pse_shift`, `quant_scale2`, `quant_offset2`, `num_heads`, `scale_value`, `input_layout`, `num_key_value_heads` and
    `inner_precise` are as in that operator.

    Args:
        key: A list, as `value` is. It has one tensor for the whole batch, or one for each batch, of any length.
        atten_mask: Its shape is [batch, keys], [batch, 1, keys] or [batch, 1, 1, keys].
        actual_seq_lengths: The number of keys in each batch.
        dequant_scale1: It is for int8 inputs, which are not implemented. So are `quant_scale1` and `dequant_scale2`.
        antiquant_scale: It is for an int8 cache, which is not implemented. So is `antiquant_offset`.
        block_table: It is for a paged cache, which is not implemented. So are `kv_padding_size` and `block_size`.
    """
    return emit(IncreFlashAttention, locals())


@IncreFlashAttention.decomposition
def _incremental_decomposition(
    query: Tensor, key: list[Tensor], value: list[Tensor], atten_mask: Tensor | None, inputs: Inputs, attrs: Attributes
) -> Tensor:
    if atten_mask is not None and len(known_shape(atten_mask)) == 2:
        atten_mask = atten_mask[:, None]

    def for_batch(x: Any, batch: int) -> Any:
        """Pick what goes with the key and the value at this place in their lists."""
        if x is None or len(key) == 1 or not known_shape(x) or not is_present(type_of(x)):
            return x
        return ops.GatherV2(x, ops.Minimum(ops.Shape(x)[:1] - 1, batch), 0)  # One entry may serve all batches.

    steps = AttentionSteps(attrs)
    outputs = []
    for batch in range(len(key)):
        key_lengths = for_batch(inputs["actual_seq_lengths"], batch)
        own_query, own_key, own_value = steps.grouped_operands(
            for_batch(query, batch), key[batch], value[batch], key_lengths
        )
        weights = steps.weights(
            own_query,
            own_key,
            mask=for_batch(atten_mask, batch),
            shift=for_batch(inputs["pse_shift"], batch),
            key_lengths=key_lengths,
        )
        outputs.append(steps.output(weights, own_value, inputs["quant_scale2"], inputs["quant_offset2"]))
    return ops.ConcatV2(outputs, 0)


@IncreFlashAttention.sharding
def _incremental_sharding(key: list[TensorType], inputs: Inputs, attrs: Attributes) -> Iterator[Label]:
    yield from _head_labels(inputs, attrs)
    if len(key) == 1:
        yield from _batch_label(inputs, ["atten_mask", "pse_shift", "actual_seq_lengths"])


def _cached_attention_type(
    query: TensorType,
    key: TensorType,
    value: TensorType,
    key_cache: TensorType,
    value_cache: TensorType,
    position: TensorType,
) -> list[TensorType]:
    checks.check_dtype(dtypes.INDICES, position=position)
    checks.check_scalar(position=position)
    batch, heads, length, head_size = checks.shape_with_rank("query", query, 4)
    kv_heads = checks.shape_with_rank("key_cache", key_cache, 4)[1]
    value_head_size = checks.shape_with_rank("value_cache", value_cache, 4)[3]
    checks.check_shape((batch, kv_heads, length, head_size), key=key)
    checks.check_shape((batch, kv_heads, length, value_head_size), value=value)
    return [query.with_shape((batch, length, heads, value_head_size)), key_cache, value_cache]


@operator(
    _cached_attention_type,
    internal=True,
    updated_ports={1: "key_cache", 2: "value_cache"},
    no_gradient="use the graph from before compilation",
)
def CachedAttention(
    query: Operand,
    key: Operand,
    value: Operand,
    key_cache: Operand,
    value_cache: Operand,
    position: Auxiliary,
    *,
    scale_value: float,
) -> list[Tensor]:
    """Writes key and value into the caches at `position`, and attends causally. Only a pass adds it.

    The inputs are BNSD. The outputs are the result in BSND, and the two caches.
    """
    return emit_all(CachedAttention, locals())


PromptFlashAttention.work(attention_types.forward_work)


@IncreFlashAttention.work
def _incremental_work(query: TensorType, key: list[TensorType], value: list[TensorType], attrs: Attributes) -> Work:
    query_of_pair = query.with_shape((1, *query.sizes[1:])) if len(key) > 1 else query
    works = [attention_types.forward_work(query_of_pair, *pair, attrs) for pair in zip(key, value, strict=True)]
    return Work(sum(work.multiply_adds for work in works), visible_share=1)

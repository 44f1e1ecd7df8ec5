"""Finding attention, and adding it as one PromptFlashAttention with each key and value head only once."""

import functools
import math
from typing import Final, NamedTuple

import numpy as np

from graphsdk import ops
from graphsdk.builder import draft_of, value_of
from graphsdk.errors import GraphError
from graphsdk.ir import ArrayWeight, Graph, Value, dims, dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.linalg import MATMULS, bias_of, transposes
from graphsdk.ops.rules.attention_types import causal_mask
from graphsdk.ops.rules.tensors import known_shape, scalar_like, size_of
from graphsdk.transforms.recognize.matching import (
    Lookup,
    Replacement,
    argument_of,
    has_one_reader,
    in_either_order,
    number_in,
    producer,
    without_precision_casts,
    without_scale,
)

_HEADS, _POSITIONS = 1, 2  # dimensions of [batch, heads, positions, size]
_MASKED_MODE: Final = 1
_CAUSAL_MODE: Final = 2
_MAX_BIASES = 2  # one for positions, and a mask
_MAX_BIAS_DEPTH = 12  # the operators that are followed back to prove that a bias is finite
_MAX_BIAS_BYTES = 1 << 24  # A larger constant is not read for that.


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    hidden: Tensor | None = None,
    bias: Tensor | None = None,
    is_causal: bool = False,
) -> Tensor | None:
    """Add softmax(scale * query key^T + bias) value, in which a row that sees no key gives 0.

    The operands are [batch, heads, positions, size]. `hidden` and `bias` broadcast to the scores. With `is_causal`,
    query i sees the keys up to i, and there is no `hidden`. The result is None if the operator cannot take all this.
    """
    single_key, single_value = _before_repeating_heads(key), _before_repeating_heads(value)
    if known_shape(single_key)[_HEADS] == known_shape(single_value)[_HEADS]:
        key, value = single_key, single_value
    batch, heads, _, _ = known_shape(query)
    kv_heads = known_shape(key)[_HEADS]
    has_one_batch = batch == known_shape(key)[0] == known_shape(value)[0]
    if not has_one_batch or not dims.is_static(heads) or not dims.is_static(kv_heads) or not kv_heads:
        return None
    if bias is not None and bias.data_type is not query.data_type:
        return None
    try:
        hidden, bias = (None if x is None else _in_shape_of_scores(x, query, key) for x in (hidden, bias))
        if hidden is not None and known_shape(hidden)[_HEADS] != 1:  # The heads share the mask, but not the bias.
            bias = ops.SelectV2(hidden, scalar_like(query, -math.inf), 0 if bias is None else bias)
            hidden = None
        return ops.PromptFlashAttention(
            query,
            key,
            value,
            pse_shift=bias,
            atten_mask=_causal_mask_beside(query) if is_causal else hidden,
            num_heads=int(heads),
            num_key_value_heads=int(kv_heads),
            scale_value=scale,
            input_layout="BNSD",
            sparse_mode=_CAUSAL_MODE if is_causal else 0 if hidden is None else _MASKED_MODE,
        )
    except GraphError:  # The operator has the limits of GE's, such as on the size of a head.
        return None


def _before_repeating_heads(x: Tensor) -> Tensor:
    """Undo [batch, heads, 1, positions, size], broadcast to some repeats and reshaped to four dimensions."""
    repeated = argument_of(value_of(x), ops.Reshape)
    with_gap = argument_of(repeated, ops.BroadcastTo) if repeated else None
    source = argument_of(with_gap, ops.Reshape, ops.Unsqueeze, ops.StridedSlice) if with_gap else None
    if repeated is None or with_gap is None or source is None or len(repeated.type.shape or ()) != 5:
        return x
    batch, heads, repeats, positions, size = repeated.type.shape or ()
    expected = {
        source: (batch, heads, positions, size),
        with_gap: (batch, heads, 1, positions, size),
        value_of(x): (batch, dims.product((heads, repeats)), positions, size),
    }
    fits = all(value.type.shape == shape and dims.UNKNOWN not in shape for value, shape in expected.items())
    is_reordered = producer(with_gap, ops.StridedSlice) and min(with_gap.node.input("strides").type.ints or [-1]) < 0
    return draft_of(x).tensor(source) if fits and not is_reordered else x


def _in_shape_of_scores(x: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Return a mask or a bias in four dimensions, with a row for each query and a column for each key."""
    if missing_count := 4 - len(known_shape(x)):
        x = ops.Unsqueeze(x, axes=range(missing_count))
    lengths = (known_shape(query)[_POSITIONS], known_shape(key)[_POSITIONS])
    if known_shape(x)[2:] == lengths and dims.UNKNOWN not in lengths:
        return x
    return ops.BroadcastTo(x, [size_of(x, 0), size_of(x, 1), size_of(query, _POSITIONS), size_of(key, _POSITIONS)])


@functools.cache
def _causal_weight() -> ArrayWeight:
    return ArrayWeight(causal_mask())


def _causal_mask_beside(x: Tensor) -> Tensor:
    """Return the triangle as a constant of x's graph. All layers share one."""
    draft = draft_of(x)
    for node in draft.nodes:
        if node.is_constant and node.attrs["value"] is _causal_weight():
            return draft.tensor(node.outputs[0])
    return draft.constant(_causal_weight())


class _Scores(NamedTuple):
    query: Value
    key: Value
    is_key_transposed: bool  # whether `key` is [batch, heads, size, positions]
    scale: float
    biases: tuple[Value, ...] = ()
    hidden: Value | None = None
    visible: Value | None = None


def find_attention(graph: Graph, result: Value) -> Replacement | None:
    """Match softmax(scores) @ values in four dimensions."""
    product = producer(result, *MATMULS)
    if product is None or bias_of(product) or any(transposes(product)) or result.type.dtype not in dtypes.FLOATS:
        return None
    values = product.input("x2")
    guarded, zeroed_rows = _without_zeroed_rows(product.input("x1"))
    weights = _without_zeros_for_nan(guarded)
    gives_zeros = weights != guarded
    softmax = producer(without_precision_casts(weights), ops.SoftmaxV2)
    if softmax is None or softmax.attrs["axes"] not in ((-1,), (3,)) or not has_one_reader(graph, product.input("x1")):
        return None
    scores = _masked_scores(without_precision_casts(softmax.input("x")))
    operands = () if scores is None else (scores.query, scores.key, values, result)
    if scores is None or any(len(x.type.shape or ()) != 4 or x.type.dtype is not result.type.dtype for x in operands):
        return None
    if (scores.query.type.shape or ())[:3] != (result.type.shape or ())[:3]:  # Something broadcasts the queries.
        return None

    def replace(new: Lookup) -> Tensor | None:
        key = _with_last_two_swapped(scores.key, new) if scores.is_key_transposed else new(scores.key)
        bias = functools.reduce(ops.Add, map(new, scores.biases)) if scores.biases else None
        hidden = None if scores.hidden is None else new(scores.hidden)
        if scores.visible is not None:
            hidden = ops.LogicalNot(new(scores.visible))
        fused = fused_attention(new(scores.query), key, new(values), scale=scores.scale, hidden=hidden, bias=bias)
        if fused is None:
            return None
        if not gives_zeros:
            fused = _with_nan_for_empty_rows(fused, hidden, bias)
        return fused if zeroed_rows is None else ops.SelectV2(new(zeroed_rows), scalar_like(fused, 0), fused)

    return replace


def _with_nan_for_empty_rows(fused: Tensor, hidden: Tensor | None, bias: Tensor | None) -> Tensor:
    """Give NaN for a row that sees no key, as a softmax does. The operator gives 0 there."""
    if bias is not None and not _is_finite(value_of(bias)):
        is_infinite = ops.Equal(bias, -math.inf)
        hidden = is_infinite if hidden is None else ops.LogicalOr(hidden, is_infinite)
    if hidden is None:
        return fused
    sees_nothing = ops.ReduceAll(hidden, [-1], keep_dims=True) if hidden.shape else hidden
    return ops.SelectV2(sees_nothing, scalar_like(fused, math.nan), fused)


def _without_zeroed_rows(weights: Value) -> tuple[Value, Value | None]:
    """Return x and the condition, if the weights are where(condition, 0, x) with one condition for each row."""
    select = producer(weights, ops.SelectV2)
    if select is None or number_in(select.input("then")) != 0:
        return weights, None
    condition, x = select.input("condition"), select.input("else_")
    is_for_rows = (condition.type.shape or ())[-1:] == (1,) and x.type == weights.type
    return (x, condition) if is_for_rows else (weights, None)


def _without_zeros_for_nan(weights: Value) -> Value:
    """Skip where(isnan(x), 0, x), with which torch's ONNX export handles a row that sees no key."""
    select = producer(weights, ops.SelectV2)
    if select is None or number_in(select.input("then")) != 0:
        return weights
    x = select.input("else_")
    return x if argument_of(select.input("condition"), ops.IsNan) == x else weights


def _masked_scores(value: Value) -> _Scores | None:
    """Match scores with -inf selected where a mask says so. A finite filler is no mask: a full row of it is uniform."""
    select = producer(value, ops.SelectV2)
    if select is None:
        return _biased_scores(value)
    condition, if_true, if_false = (select.input(port) for port in ("condition", "then", "else_"))
    if number_in(if_true) == -math.inf and (scores := _biased_scores(if_false)):
        return scores._replace(hidden=condition)
    if number_in(if_false) == -math.inf and (scores := _biased_scores(if_true)):
        return scores._replace(visible=condition)
    return None


def _biased_scores(value: Value, bias_count: int = _MAX_BIASES) -> _Scores | None:
    for rest, bias in in_either_order(value, ops.Add) if bias_count else ():
        if bias.type.shape is not None and (scores := _biased_scores(rest, bias_count - 1)):
            return scores._replace(biases=(*scores.biases, bias))
    return _scaled_scores(value)


def _scaled_scores(value: Value) -> _Scores | None:
    unscaled, scale = without_scale(value)
    product = producer(unscaled, *MATMULS)
    if product is None or bias_of(product) or transposes(product)[0]:
        return None
    (query, query_scale), (key, key_scale) = (without_scale(product.input(port)) for port in ("x1", "x2"))
    scale *= query_scale * key_scale
    return _Scores(query, key, not transposes(product)[1], scale) if math.isfinite(scale) else None


def _with_last_two_swapped(value: Value, new: Lookup) -> Tensor:
    """Return the transposed matrices. If the value is a Transpose itself, the two become one."""
    transpose = producer(value, ops.Transpose)
    order = transpose.input("perm").type.ints if transpose else None
    if transpose is None or order is None:
        return ops.Transpose(new(value), [0, 1, 3, 2])
    source, swapped = new(transpose.input("x")), [order[0], order[1], order[3], order[2]]
    return source if swapped == [0, 1, 2, 3] else ops.Transpose(source, swapped)


def _is_finite(value: Value, depth: int = _MAX_BIAS_DEPTH) -> bool:
    """Whether a value is made of integers and finite constants alone, as a padding mask of -10000 is."""
    node = value.node
    if value.type.dtype not in dtypes.FLOATS:
        return value.type.dtype not in dtypes.BLOCKS
    if node.is_constant:
        weight = node.attrs["value"]
        return not weight.is_missing and weight.nbytes <= _MAX_BIAS_BYTES and bool(np.isfinite(weight.read()).all())
    source = argument_of(value, ops.Cast)
    if source and source.type.dtype in dtypes.FLOATS and source.type.dtype.itemsize >= value.type.dtype.itemsize:
        return False  # The lowest float32 is -inf as a half.
    keeps_finite = node.traits.copies_input or producer(value, ops.SelectV2, ops.Add, ops.Sub, ops.Mul, ops.Fill)
    return bool(depth and keeps_finite) and all(_is_finite(operand, depth - 1) for operand in node.operands)

"""Formulas that become one operator, and near misses that must stay. The graph as it was written is the reference."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import assert_close, feed_of, graph_of

import graphsdk as gs
from graphsdk import ops
from graphsdk.transforms.recognize import recognize

FP32, BF16 = gs.DataType.DT_FLOAT, gs.DataType.DT_BF16
FUSED = {"RmsNorm", "LayerNorm", "GeluV2", "Swish", "RotaryMul", "PromptFlashAttention"}
RNG = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return RNG.normal(size=shape).astype(dtype)


def recognized(function, *arrays):
    """Return the graph after `recognize`, having checked that it gives what it gave before, NaN included."""
    graph = graph_of(function, arrays)
    result = recognize(graph)
    assert [value.type for value in result.outputs] == [value.type for value in graph.outputs]
    for got, want in zip(*(gs.simulate(own, feed_of(arrays))[0] for own in (result, graph)), strict=True):
        assert_close(got, want.astype(np.float64))
    return result


def fused_in(graph):
    return [node.op.name for node in graph.nodes if node.op.name in FUSED]


def mean(x, axis=-1):
    return ops.ReduceMean(x, [axis], keep_dims=True)


def rms(x):
    return x * ops.Rsqrt(mean(x**2) + 1e-3)


def standardized(x):
    centred = x - mean(x)
    return centred / ops.Sqrt(mean(centred**2) + 1e-3)


TANH_SLOPE = math.sqrt(2 / math.pi)
FORMULAS = {
    "rms": (lambda x, g: g * rms(x), "RmsNorm"),
    "rms with no weight": (lambda x, g: x / ops.Sqrt(1e-3 + mean(x * x)), "RmsNorm"),
    "rms by reciprocal": (lambda x, g: ops.Reciprocal(ops.Sqrt(mean(x**2) + 0.1)) * x * (1 + g), "RmsNorm"),
    "rms by power": (lambda x, g: x * (mean(x**2) + 0.1) ** -0.5 * g + g, "RmsNorm"),
    "rms times a matrix": (lambda x, g: rms(x) * x, "RmsNorm"),
    "layer norm": (lambda x, g: standardized(x) * g + g * 2, "LayerNorm"),
    "layer norm with no bias": (lambda x, g: g * standardized(x), "LayerNorm"),
    "gelu": (lambda x, g: x * (ops.Erf(x / math.sqrt(2)) + 1) * 0.5, "GeluV2"),
    "gelu of a product": (lambda x, g: (lambda y: 0.5 * y * (1 + ops.Erf(y * 0.5**0.5)) * x)(x * g), "GeluV2"),
    "tanh gelu": (lambda x, g: 0.5 * x * (1 + ops.Tanh(TANH_SLOPE * (x + 0.044715 * x**3))), "GeluV2"),
    "fast gelu": (lambda x, g: x / 2 * (1 + ops.Tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), "GeluV2"),
    "silu": (lambda x, g: ops.Sigmoid(x) * x, "Swish"),
    "quick gelu": (lambda x, g: x * ops.Sigmoid(1.702 * x), "Swish"),
    "rms of another axis": (lambda x, g: x * ops.Rsqrt(mean(x**2, 1) + 1e-3), None),
    "rms of another tensor": (lambda x, g: (x + g) * ops.Rsqrt(mean(x**2) + 1e-3), None),
    "epsilon outside the root": (lambda x, g: x / (ops.Sqrt(mean(x**2)) + 0.1), None),
    "fourth power": (lambda x, g: x * ops.Rsqrt(mean(x**4) + 1e-3), None),
    "gelu with a rough constant": (lambda x, g: x * 0.5 * (1 + ops.Erf(x / 1.41)), None),
    "twice gelu": (lambda x, g: x * (1 + ops.Erf(x / math.sqrt(2))), None),
    "shifted gate": (lambda x, g: x * ops.Sigmoid(x + 1), None),
    "gate of another tensor": (lambda x, g: x * ops.Sigmoid(g), None),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_norms_and_activations(name):
    function, operator = FORMULAS[name]
    assert fused_in(recognized(function, normal(2, 8, 8), normal(8))) == ([operator] if operator else [])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, g: g * ops.Cast(rms(ops.Cast(x, dst_type=FP32)), dst_type=BF16),
        lambda x, g: g * ops.Cast(x * ops.Rsqrt(mean(ops.Cast(x, dst_type=FP32) ** 2) + 1e-3), dst_type=BF16),
    ],
)
def test_a_norm_of_halves_needs_no_casts(function):
    graph = recognized(function, normal(3, 8, dtype=bfloat16), normal(8, dtype=bfloat16))
    assert [node.op.name for node in graph.nodes if node.inputs] == ["RmsNorm"]


@pytest.mark.parametrize(
    ("rotated", "is_found"),
    [
        (lambda x: ops.ConcatV2([-x[..., 4:], x[..., :4]], -1), True),
        (lambda x: (lambda low, high: ops.ConcatV2([-high, low], 2))(*ops.Split(2, x, 2, num_split=2)), True),
        (lambda x: ops.ConcatV2([x[..., 4:], -x[..., :4]], -1), False),
        (lambda x: ops.ConcatV2([-x[..., :4], x[..., 4:]], -1), False),
        (lambda x: ops.ConcatV2([-x[..., 5:], x[..., :5]], -1), False),
        (lambda x: ops.ConcatV2([-x[..., 1::2], x[..., ::2]], -1), False),
        (lambda x: ops.ConcatV2([-x[:, 4:], x[:, :4]], 1), False),
    ],
)
def test_rotary_positions(rotated, is_found):
    graph = recognized(lambda x, cos, sin: x * cos + rotated(x) * sin, normal(2, 8, 8), normal(8, 8), normal(8, 8))
    assert fused_in(graph) == ["RotaryMul"] * is_found


def test_a_slice_that_undoes_a_concatenation_is_dropped():
    graph = recognized(lambda x, y: ops.ConcatV2([x, y], 1)[:, 3:] + 1, normal(2, 3), normal(2, 4))
    assert [node.op.name for node in graph.nodes if node.inputs] == ["Add"]
    recognized(lambda x, y: ops.ConcatV2([x, y], 1)[:, 2:6], normal(2, 3), normal(2, 4))


def scores_of(query, key):
    return query @ ops.Transpose(key, [0, 1, 3, 2]) / 2


def as_bias(mask, value):
    return ops.SelectV2(mask, np.float32(value), np.float32(0))


def zeros_for_nan(weights):
    return ops.SelectV2(ops.IsNan(weights), 0, weights)


WEIGHTS = {
    "plain": (lambda scores, mask: ops.SoftmaxV2(scores), True),
    "hidden": (lambda scores, mask: ops.SoftmaxV2(ops.SelectV2(mask, -math.inf, scores)), True),
    "visible": (lambda scores, mask: ops.SoftmaxV2(ops.SelectV2(mask, scores, -math.inf)), True),
    "infinite bias": (lambda scores, mask: ops.SoftmaxV2(scores + as_bias(mask, -math.inf)), True),
    "lowest bias": (lambda scores, mask: ops.SoftmaxV2(as_bias(mask, np.finfo(np.float32).min) + scores), True),
    "zeros for NaN": (lambda scores, mask: zeros_for_nan(ops.SoftmaxV2(scores + as_bias(mask, -math.inf))), True),
    "zeroed rows": (lambda scores, mask: ops.SelectV2(mask[..., :1], 0, ops.SoftmaxV2(scores)), True),
    "zeroed keys": (lambda scores, mask: ops.SelectV2(mask, 0, ops.SoftmaxV2(scores)), False),
    "finite filler": (lambda scores, mask: ops.SoftmaxV2(ops.SelectV2(mask, -1e9, scores)), False),
    "capped": (lambda scores, mask: ops.SoftmaxV2(ops.Tanh(scores)), False),
    "over queries": (lambda scores, mask: ops.SoftmaxV2(scores, axes=[2]), False),
}


@pytest.mark.parametrize("mask_shape", [(2, 1, 3, 5), (2, 4, 1, 5), (3, 5)])
@pytest.mark.parametrize("name", WEIGHTS)
def test_attention_also_where_a_row_sees_all_keys_or_none(name, mask_shape):
    weights, is_found = WEIGHTS[name]
    mask = RNG.random(mask_shape) < 0.4
    mask.reshape(-1, 5)[:2] = [[True], [False]]
    operands = normal(2, 4, 3, 6), normal(2, 4, 5, 6), normal(2, 4, 5, 2), mask
    graph = recognized(lambda q, k, v, mask: weights(scores_of(q, k), mask) @ v, *operands)
    assert fused_in(graph) == ["PromptFlashAttention"] * is_found


@pytest.mark.parametrize(("axis", "kv_heads"), [(2, 2), (1, 6)])
def test_heads_are_shared_only_if_each_was_repeated_in_place(axis, kv_heads):
    def repeated(x):
        shape = [2, 2, 3, 5, 4] if axis == 2 else [2, 3, 2, 5, 4]
        return ops.Reshape(ops.BroadcastTo(ops.Unsqueeze(x, axes=[axis]), shape), [2, 6, 5, 4])

    operands = normal(2, 6, 3, 4), normal(2, 2, 5, 4), normal(2, 2, 5, 4)
    graph = recognized(lambda q, k, v: ops.SoftmaxV2(scores_of(q, repeated(k))) @ repeated(v), *operands)
    assert graph.outputs[0].node.attrs["num_key_value_heads"] == kv_heads


@pytest.mark.parametrize(
    ("query", "key", "value"),
    [
        ((2, 2, 3, 4), (1, 2, 5, 4), (1, 2, 5, 4)),
        ((2, 1, 3, 4), (2, 2, 5, 4), (2, 2, 5, 4)),
        ((2, 2, 3, 4), (2, 1, 5, 4), (2, 2, 5, 4)),
        ((1, 1, 3, 600), (1, 1, 5, 600), (1, 1, 5, 4)),
    ],
)
def test_attention_that_the_operator_cannot_take_stays(query, key, value):
    graph = recognized(lambda q, k, v: ops.SoftmaxV2(scores_of(q, k)) @ v, normal(*query), normal(*key), normal(*value))
    assert fused_in(graph) == []


@pytest.mark.parametrize("is_capped", [False, True])
def test_heads_that_are_merged_with_the_batch_are_taken_apart_and_split(is_capped):
    weights = [normal(24, 24) / 5 for _ in range(4)]

    def attention(x, slopes, mask):
        def heads(weight):
            return ops.Reshape(ops.Transpose(ops.Reshape(x @ weight, [2, 5, 6, 4]), [0, 2, 1, 3]), [12, 5, 4])

        scores = heads(weights[0]) @ ops.Transpose(heads(weights[1]), [0, 2, 1]) * 0.5 + slopes
        scores = (ops.Tanh(scores) if is_capped else scores) + mask
        result = ops.Reshape(ops.SoftmaxV2(scores) @ heads(weights[2]), [2, 6, 5, 4])
        return ops.Reshape(ops.Transpose(result, [0, 2, 1, 3]), [2, 5, 24]) @ weights[3]

    graph = recognized(attention, normal(2, 5, 24), normal(12, 1, 5), normal(1, 5, 5))
    assert fused_in(graph) == ([] if is_capped else ["PromptFlashAttention"])
    rank_graph = gs.shard(graph, nproc=3).graphs[0]
    assert [node.op for node in rank_graph.nodes if node.traits.collective] == [ops.HcomAllReduce]

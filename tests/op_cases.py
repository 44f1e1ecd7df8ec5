"""Each compute operator beside a numpy reference, which gets the same inputs in float64."""

import math

import numpy as np
from op_case import ANY, NUMBERS, Case, between, fixed, indices, of
from op_cases_arranging import ARRANGING_CASES
from op_cases_elementwise import ELEMENTWISE_CASES
from op_cases_spatial import SPATIAL_CASES
from support import FLOATS, SIGNED, bfloat16

from graphsdk import DataType, ops


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return e / e.sum(axis, keepdims=True)


def gelu_tanh(x):
    """(1 + tanh(u)) / 2 is sigmoid(2 u), in which nothing cancels."""
    return x / (1 + np.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


erf = np.vectorize(math.erf, otypes=[float])


def rms_norm(x, gamma, epsilon=1e-6):
    rstd = ((x**2).mean(tuple(range(-gamma.ndim, 0)), keepdims=True) + epsilon) ** -0.5
    return x * rstd * gamma, rstd


def layer_norm(x, gamma, beta, start, epsilon):
    axes = tuple(range(start % x.ndim, x.ndim))
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    return gamma * (x - mean) / np.sqrt(variance + epsilon) + beta, mean, variance


def exclusive_cumsum(x, axis):
    sums = np.roll(x.cumsum(axis), 1, axis)
    np.moveaxis(sums, axis, 0)[:1] = 0
    return sums


def top_k(x, k, axis, largest=True):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)  # exact for any integer, and NaN comes last
    order = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(k), axis)
    return np.take_along_axis(x, order, axis), order


def scatter(data, index, updates, combine):
    result = data.copy()
    places = np.arange(len(index))[:, None], index
    if combine:
        combine.at(result, places, updates)
    else:
        result[places] = updates
    return result


def write_at(var, starts, updates):
    result = var.copy()
    for batch, start in enumerate(np.broadcast_to(starts, len(var))):
        result[batch, :, start : start + updates.shape[2]] = updates[batch]
    return result


def dynamic_quant(t):
    scale = np.abs(t).max(-1) / 127
    return np.nan_to_num(np.round(t / np.where(scale == 0, 1, scale)[..., None])), scale


def gating(x, finished):
    weights, experts = top_k(softmax(x), 2, -1)
    rows = np.array([[j * finished.size + t for j in range(2)] for t in range(finished.size)]).reshape(experts.shape)
    return weights, np.where(finished[..., None], x.shape[-1], experts), rows


def routing(x, w, scale, bias, per_token, counts, shared, logit, rows):
    y = np.zeros((4, w.shape[-1]))
    y[1:][: len(shared)] = 0.5 * shared
    for i, e in enumerate(np.repeat(range(len(counts)), counts)):
        y[rows[i]] += logit[i] * ((x[i].astype(float) @ w[e]) * scale[e] * per_token[i] + bias[e])
    return y


def segment_sum(x, ids):
    return np.stack([x[ids == segment].sum(0) for segment in range(5)])


def cross_entropy(x, labels):
    shifted = x - x.max(-1, keepdims=True, initial=-np.inf)
    picked = np.take_along_axis(shifted, labels[..., None], -1)[..., 0]
    return np.log(np.exp(shifted).sum(-1)) - picked, softmax(x) - (np.arange(x.shape[-1]) == labels[..., None])


def rotary(x, cos, sin):
    first, second = np.split(x, 2, -1)
    return x * cos + np.concatenate([-second, first], -1) * sin


def wide(x):
    return x if x.dtype.kind in "fO" else x.astype(np.int64)


def divide(a, b):
    return a / b if a.dtype.kind == "f" else abs(a) // abs(b) * np.sign(a) * np.sign(b)


PAIR, ONE, POSITIVE = [(3, 1, 4), (2, 4)], [(2, 3, 4)], [between(0.1, 4, 2, 3, 4)]
PRODUCTS = [*FLOATS, np.int32, np.int8]
ROUTING = [(6, 8), (3, 8, 5), *(of(np.float32, *s) for s in [(3, 5), (3, 5), (6,)]), fixed([2, 0, 4])]
ROUTING += [of(bfloat16, 2, 5), of(np.float32, 6), indices(0, 4, 6)]
PLACED = {"shared_input_weight": 0.5, "shared_input_offset": 1, "output_bs": 4}
# Whole numbers up to a largest of 127 stay clear of ties, where fp32 and float64 could round apart.
ROWS = fixed([[127, 5, -3, 0], [0, 0, 0, 0], [-254, 8, 100, 2]], np.float32)

CASES = [
    Case("Add", ops.Add, np.add, PAIR, ANY),
    Case("Sub", ops.Sub, np.subtract, PAIR, NUMBERS),
    Case("Sub of bools", ops.Sub, np.logical_xor, PAIR, [bool]),
    Case("Mul", ops.Mul, np.multiply, PAIR, ANY),
    Case("Div", ops.Div, divide, [(3, 4), between(1, 5, 4)], NUMBERS),
    Case("RealDiv", ops.RealDiv, divide, [(3, 4), between(-5, -1, 4)], FLOATS + SIGNED),
    Case("Div by another dtype", ops.Div, np.divide, [(3, 4), between(1, 5, 4, dtype=np.int64)]),
    Case("Pow", ops.Pow, np.power, [between(1, 4, 3, 4), between(0, 3, 4)], NUMBERS),
    Case("Maximum", ops.Maximum, np.maximum, PAIR, NUMBERS),
    Case("Minimum", ops.Minimum, np.minimum, PAIR, NUMBERS),
    Case("Equal", ops.Equal, np.equal, PAIR, ANY),
    Case("NotEqual", ops.NotEqual, np.not_equal, PAIR, ANY),
    Case("Less", ops.Less, np.less, PAIR, NUMBERS),
    Case("LessEqual", ops.LessEqual, np.less_equal, PAIR, NUMBERS),
    Case("Greater", ops.Greater, np.greater, PAIR, NUMBERS),
    Case("GreaterEqual", ops.GreaterEqual, np.greater_equal, PAIR, NUMBERS),
    Case("LogicalAnd", ops.LogicalAnd, np.logical_and, PAIR, [bool]),
    Case("LogicalOr", ops.LogicalOr, np.logical_or, PAIR, [bool]),
    Case("LogicalNot", ops.LogicalNot, np.logical_not, ONE, [bool]),
    Case("Neg", ops.Neg, np.negative, ONE, FLOATS + SIGNED),
    Case("Abs", ops.Abs, np.abs, ONE, NUMBERS),
    Case("Relu", ops.Relu, lambda x: np.maximum(x, 0), ONE, NUMBERS),
    Case("Exp", ops.Exp, np.exp, ONE),
    Case("Log", ops.Log, np.log, POSITIVE),
    Case("Exp to a base", lambda x: ops.Exp(x, base=2, scale=0.5, shift=-1), lambda x: 2 ** (0.5 * x - 1), ONE),
    Case("Log to a base", lambda x: ops.Log(x, base=10, scale=0.5, shift=3), lambda x: np.log10(0.5 * x + 3), POSITIVE),
    Case(
        "Range that is closed",
        lambda x: (
            [ops.Range(0, ops.Shape(x)[0], step, is_closed=True) for step in (1, 4)]
            + [ops.Range(ops.Shape(x)[0], 0, -2, is_closed=True)]
        ),
        lambda x: [np.arange(0, len(x) + 1), np.arange(0, len(x) + 1, 4), np.arange(len(x), -1, -2)],
        [(6,)],
    ),
    Case("Sqrt", ops.Sqrt, np.sqrt, POSITIVE),
    Case("Rsqrt", ops.Rsqrt, lambda x: 1 / np.sqrt(x), POSITIVE),
    Case("Sin", ops.Sin, np.sin, ONE),
    Case("Cos", ops.Cos, np.cos, ONE),
    Case("Tanh", ops.Tanh, np.tanh, ONE),
    Case("Erf", ops.Erf, erf, ONE),
    Case("StopGradient", ops.StopGradient, lambda x: x, ONE, ANY),
    Case("Range", lambda x: ops.Range(1, ops.Shape(x)[0], 2), lambda x: np.arange(1, len(x), 2), [(6,)]),
    Case("UnsortedSegmentSum", lambda *x: ops.UnsortedSegmentSum(*x, 5), segment_sum, [*ONE, indices(0, 5, 2, 3)]),
    Case("Cross-entropy", ops.SparseSoftmaxCrossEntropyWithLogits, cross_entropy, [*ONE, indices(0, 4, 2, 3)]),
    Case("MseLoss", ops.MseLoss, lambda a, b: ((a - b) ** 2).mean(), ONE * 2),
    Case("MseLoss summed", lambda *x: ops.MseLoss(*x, reduction="sum"), lambda a, b: ((a - b) ** 2).sum(), ONE * 2),
    Case("Sigmoid", ops.Sigmoid, lambda x: 1 / (1 + np.exp(-x)), ONE),
    Case("Gelu", ops.Gelu, gelu_tanh, ONE),
    Case("GeluV2", ops.GeluV2, lambda x: 0.5 * x * (1 + erf(x / math.sqrt(2))), ONE),
    Case("GeluV2 tanh", lambda x: ops.GeluV2(x, approximate="tanh"), gelu_tanh, ONE),
    Case("Swish", ops.Swish, lambda x: x / (1 + np.exp(-x)), ONE),
    Case("Swish scaled", lambda x: ops.Swish(x, scale=1.7), lambda x: x / (1 + np.exp(-1.7 * x)), ONE),
    Case("Softplus", ops.Softplus, lambda x: np.logaddexp(0, x), ONE),
    Case("Mish", ops.Mish, lambda x: x * np.tanh(np.logaddexp(0, x)), ONE),
    Case("Round", ops.Round, np.round, [lambda rng, dtype: (rng.integers(-9, 9, 30) / 2).astype(dtype)]),
    Case("Round to places", lambda x: ops.Round(x, decimals=1), lambda x: np.round(x, 1), ONE),
    Case("Round to tens", lambda x: ops.Round(x * 5, decimals=-1), lambda x: np.round(x * 5, -1), ONE, SIGNED[2:]),
    Case("ZerosLike", ops.ZerosLike, np.zeros_like, ONE, ANY),
    Case("Identity", ops.Identity, lambda x: x, ONE, ANY),
    Case("Cast to int", lambda x: ops.Cast(x, dst_type=DataType.DT_INT32), lambda x: x.astype(np.int32), ONE, ANY),
    Case("Cast to half", lambda x: ops.Cast(x, dst_type=DataType.DT_FLOAT16), lambda x: x, ONE, ANY),
    Case("Cast to bool", lambda x: ops.Cast(x, dst_type=DataType.DT_BOOL), lambda x: x != 0, ONE, ANY),
    Case("Select", ops.Select, np.where, [of(bool, 1, 2, 1), *PAIR], ANY),
    Case("SelectV2", ops.SelectV2, np.where, [of(bool, 2, 1), *PAIR], ANY),
    Case("MaskedFill", lambda x, m: ops.MaskedFill(x, m, -3), lambda x, m: np.where(m, -3, x), [*ONE, of(bool, 3, 1)]),
    Case("Shape", ops.Shape, lambda x: np.array(x.shape), ONE, [np.float32, bool]),
    Case("Fill", lambda v: ops.Fill([2, 3], v), lambda v: np.full((2, 3), v), [()], ANY),
    Case("Fill by a fed shape", ops.Fill, np.full, [fixed([2, 3]), ()]),
    Case("Reshape", lambda x: ops.Reshape(x, [-1, 6]), lambda x: x.reshape(-1, 6), ONE, ANY),
    Case("Reshape by a fed shape", ops.Reshape, np.reshape, [*ONE, fixed([4, -1])]),
    Case(
        "Reshape a run",
        lambda x: ops.Reshape(x, [2, -1], axis=2, num_axes=1),
        lambda x: x.reshape(*x.shape[:2], 2, x.shape[2] // 2),
        ONE,
    ),
    Case("Transpose", lambda x: ops.Transpose(x, [2, 0, 1]), lambda x: x.transpose(2, 0, 1), ONE, ANY),
    Case("Unsqueeze", lambda x: ops.Unsqueeze(x, axes=[0, -2]), lambda x: np.expand_dims(x, (0, -2)), ONE),
    Case("Squeeze", ops.Squeeze, np.squeeze, [(1, 3, 1)]),
    Case("Squeeze one", lambda x: ops.Squeeze(x, axis=[-1]), lambda x: x[..., 0], [(1, 3, 1)]),
    Case(
        "BroadcastTo", lambda x: ops.BroadcastTo(x, [2, 3, 4]), lambda x: np.broadcast_to(x, (2, 3, 4)), [(3, 1)], ANY
    ),
    Case("ConcatV2", lambda *x: ops.ConcatV2(x, -2, N=2), lambda *x: np.concatenate(x, 1), [*ONE, (2, 1, 4)], ANY),
    Case("Split", lambda x: ops.Split(2, x, 2, num_split=2), lambda x: np.split(x, 2, 2), ONE, ANY),
    Case(
        "SplitV",
        lambda x: ops.SplitV(x, [1, -1, 0], -1, 3, num_split=3),
        lambda x: np.split(x, [1, x.shape[-1]], -1),
        ONE,
    ),
    Case("Slice", lambda x: ops.Slice(x, [0, 1, 1], [2, -1, 2]), lambda x: x[:2, 1:, 1:3], ONE, ANY),
    Case(
        "Slice at fed offsets", lambda x, o: ops.Slice(x, o, [2]), lambda x, o: x[o[0] :][:2], [(6,), indices(0, 5, 1)]
    ),
    Case("StridedSlice", lambda x: x[-1, None, ..., ::-2], lambda x: x[-1, None, ..., ::-2], ONE, ANY),
    Case("GatherV2", lambda x, i: ops.GatherV2(x, i, 1), lambda x, i: x.take(i, 1), [*ONE, indices(0, 3, 5, 2)], ANY),
    Case(
        "GatherV2 in batches",
        lambda x, i: ops.GatherV2(x, i, 2, batch_dims=1, negative_index_support=True),
        lambda x, i: np.take_along_axis(x, i[:, None], 2),
        [*ONE, indices(-4, 4, 2, 5)],
    ),
    Case(
        "GatherElements",
        lambda x, i: ops.GatherElements(x, i, dim=1),
        lambda x, i: np.take_along_axis(x, i, 1),
        [*ONE, indices(-3, 3, 2, 5, 4)],
        ANY,
    ),
    *(
        Case(
            f"ScatterElements {name}",
            lambda *x, name=name: ops.ScatterElements(*x, axis=1, reduction=name),
            lambda *x, combine=combine: scatter(*x, combine),
            [between(1, 4, 2, 5), fixed(places), between(1, 4, 2, 3)],
            NUMBERS,
        )
        for name, combine, places in [
            ("none", None, [[0, 4, 2], [-1, 1, 0]]),
            ("add", np.add, [[0, 0, 2], [1, 1, 1]]),
            ("mul", np.multiply, [[0, 0, 2], [1, 1, 3]]),
            ("min", np.minimum, [[0, 0, 2], [1, 1, 3]]),
        ]
    ),
    Case("ReduceSum", lambda x: ops.ReduceSum(x, [0, -1]), lambda x: x.sum((0, -1)), ONE, NUMBERS),
    Case("ReduceSum of no axes", lambda x: ops.ReduceSum(x, []), lambda x: x, ONE),
    Case("ReduceSum of all", lambda x: ops.ReduceSum(x, [], noop_with_empty_axes=False), np.sum, ONE),
    Case("ReduceMean", lambda x: ops.ReduceMean(x, 1, keep_dims=True), lambda x: x.mean(1, keepdims=True), ONE),
    Case("ReduceMax", lambda x: ops.ReduceMax(x, [1, 2]), lambda x: x.max((1, 2)), ONE, NUMBERS),
    Case("ReduceMin", lambda x: ops.ReduceMin(x, [0]), lambda x: x.min(0), ONE, NUMBERS),
    Case("Cumsum", lambda x: ops.Cumsum(x, -1), lambda x: x.cumsum(-1), ONE, NUMBERS),
    Case(
        "Cumsum exclusive", lambda x: ops.Cumsum(x, 1, exclusive=True), lambda x: exclusive_cumsum(x, 1), ONE, NUMBERS
    ),
    Case(
        "Cumsum reverse",
        lambda x: ops.Cumsum(x, 0, reverse=True),
        lambda x: np.flip(np.flip(x).cumsum(0)),
        ONE,
        NUMBERS,
    ),
    Case(
        "Cumsum exclusive reverse",
        lambda x: ops.Cumsum(x, -2, exclusive=True, reverse=True),
        lambda x: np.flip(exclusive_cumsum(np.flip(x), -2)),
        ONE,
        NUMBERS,
    ),
    Case("ArgMaxV2", lambda x: ops.ArgMaxV2(x, 1), lambda x: x.argmax(1), [(3, 20, 2)], NUMBERS),
    Case("ArgMax", lambda x: ops.ArgMax(x, -2), lambda x: x.argmax(-2), [(3, 20, 2)], NUMBERS),
    Case("TopKV2", lambda x: ops.TopKV2(x, 3), lambda x: top_k(x, 3, -1), [(4, 30)], NUMBERS),
    Case(
        "TopKV2 smallest", lambda x: ops.TopKV2(x, 2, dim=0, largest=False), lambda x: top_k(x, 2, 0, False), [(9, 3)]
    ),
    Case("SoftmaxV2", ops.SoftmaxV2, softmax, ONE),
    Case("SoftmaxV2 over two axes", lambda x: ops.SoftmaxV2(x, axes=[2, 0]), lambda x: softmax(x, (0, 2)), ONE),
    Case("SoftmaxV2 to float", lambda x: ops.SoftmaxV2(x, half_to_float=True), softmax, ONE, [np.float16]),
    Case("MatMul", ops.MatMul, lambda a, b: wide(a) @ b, [(3, 40), (40, 5)], PRODUCTS),
    Case(
        "MatMul transposed with bias",
        lambda *x: ops.MatMul(*x, transpose_x1=True, transpose_x2=True),
        lambda a, b, bias: a.T @ b.T + bias,
        [(4, 3), (5, 4), (5,)],
        [*FLOATS, np.int32],
    ),
    Case("MatMulV2", ops.MatMulV2, lambda a, b, c: wide(a) @ b + c, [(3, 40), (40, 5), of(np.int32, 5)], [np.int8]),
    Case("BatchMatMul", ops.BatchMatMul, lambda a, b: wide(a) @ b, [(2, 1, 3, 4), (3, 4, 5)], PRODUCTS),
    Case("BatchMatMul of int8 and float", ops.BatchMatMul, np.matmul, [of(np.int8, 2, 3, 4), (2, 4, 5)]),
    Case(
        "BatchMatMulV2",
        lambda *x: ops.BatchMatMulV2(*x, adj_x2=True),
        lambda a, b, bias: a @ b.T + bias,
        [(2, 3, 4), (5, 4), (5,)],
    ),
    Case("RmsNorm", ops.RmsNorm, rms_norm, [*ONE, (4,)]),
    Case("RmsNorm over two", lambda *x: ops.RmsNorm(*x, epsilon=0.1), lambda *x: rms_norm(*x, 0.1), [*ONE, (3, 4)]),
    Case(
        "AddRmsNorm",
        ops.AddRmsNorm,
        lambda a, b, gamma: (*rms_norm(a + b, gamma), a + b),
        # Quarters add exactly, so that rstd can be held to fp32's tolerance.
        [*[lambda rng, dtype: (rng.integers(-20, 20, (2, 3, 4)) / 4).astype(dtype)] * 2, (4,)],
    ),
    Case("LayerNorm", ops.LayerNorm, lambda *x: layer_norm(*x, 0, 1e-7), [(3, 4)] * 3),
    Case(
        "LayerNorm of rows",
        lambda *x: ops.LayerNorm(*x, begin_norm_axis=-1, begin_params_axis=-1, epsilon=1e-5),
        lambda *x: layer_norm(*x, -1, 1e-5),
        [*ONE, (4,), (4,)],
    ),
    Case(
        "LayerNorm with narrow parameters",
        lambda *x: ops.LayerNorm(*x, begin_norm_axis=1, begin_params_axis=2),
        lambda *x: layer_norm(*x, 1, 1e-7),
        [*ONE, (4,), (4,)],
    ),
    Case(
        "RotaryMul",
        ops.RotaryMul,
        rotary,
        [*ONE, (3, 4), (3, 4)],
    ),
    Case("Scatter", lambda *x: ops.Scatter(*x, axis=-2), write_at, [(2, 3, 6, 4), indices(0, 5, 2), (2, 3, 2, 4)], ANY),
    Case("Scatter at one index", lambda *x: ops.Scatter(*x, axis=2), write_at, [(2, 3, 6, 4), fixed(4), (2, 3, 2, 4)]),
    Case("DynamicQuant", ops.DynamicQuant, dynamic_quant, [(2, 3, 8)], [np.float32, np.float64]),
    Case("DynamicQuant with a zero row", ops.DynamicQuant, dynamic_quant, [lambda *a: ROWS().astype(a[1])]),
    Case("DynamicQuant smoothed", ops.DynamicQuant, lambda x, s: dynamic_quant(x * s), [(3, 8), (8,)]),
    Case(
        "DynamicQuant in groups",
        ops.DynamicQuant,
        lambda x, s, totals: dynamic_quant(x * s.repeat(np.diff(totals, prepend=0), 0)),
        [(3, 8), (3, 8), fixed([1, 1, 3], np.int32)],
    ),
    Case("MoeGatingTopKSoftmax", lambda *x: ops.MoeGatingTopKSoftmax(*x, k=2), gating, [(2, 3, 5), of(bool, 2, 3)]),
    Case(
        "GroupedMatmulFinalizeRouting",
        lambda *x: ops.GroupedMatmulFinalizeRouting(*x, **PLACED),
        routing,
        ROUTING,
        [np.int8],
    ),
    Case(
        "GroupedMatmulFinalizeRouting by totals",
        lambda *x: ops.GroupedMatmulFinalizeRouting(*x, **PLACED, group_list_type=0, transpose_w=True),
        lambda x, w, *rest: routing(x, w.swapaxes(1, 2), *rest[:3], np.diff(rest[3], prepend=0), *rest[4:]),
        [(6, 8), (3, 5, 8), *ROUTING[2:5], fixed([2, 2, 6]), *ROUTING[6:]],
        [np.int8],
    ),
    *ELEMENTWISE_CASES,
    *ARRANGING_CASES,
    *SPATIAL_CASES,
]

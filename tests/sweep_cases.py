"""The cases of op_cases.py, and one for each operator that has none there, for the sweep in ops/test_extremes.py."""

import itertools
import math

import numpy as np
from op_case import NUMBERS, Case, between, fixed, indices, of
from op_cases import CASES, erf, gelu_tanh, layer_norm, rms_norm, softmax
from op_cases_elementwise import SOME_INTEGERS, SOME_NUMBERS
from op_cases_spatial import INTERNAL_SPATIAL_CASES
from support import SIGNED, UNSIGNED

import graphsdk as gs
from graphsdk import ops
from graphsdk.builder import draft_of
from graphsdk.ops.activations import GeluGrad
from graphsdk.ops.attention import CachedAttention
from graphsdk.ops.attention_training import AttentionGrad, AttentionWithDropout
from graphsdk.ops.creation import DivideSize, RequireSize
from graphsdk.ops.define import emit_all
from graphsdk.ops.dropout import ApplyDropout, DropoutMask, DropoutMaskRows
from graphsdk.ops.grouped_matmul import GroupedOuterProduct
from graphsdk.ops.indexing_nd import RavelIndices
from graphsdk.ops.linalg import FusedMatMul
from graphsdk.ops.nn import AddLayerNorm
from graphsdk.ops.products import LinearRecurrence
from graphsdk.ops.reduce import SumOfSquares, SumToShape
from graphsdk.ops.slicing import StridedSliceGrad

FULL = [np.float32, np.float64]
SCALE, RATE = 0.5, 0.25
HEADS = {"num_heads": 2, "input_layout": "BNSD", "scale_value": SCALE}
TRAINED_HEADS = HEADS | {"p": RATE, "pre_tokens": 0, "next_tokens": 0, "num_key_value_heads": 0, "sparse_mode": 0}
QUERY, KEY, KEEP = (3, 2, 5, 8), (3, 2, 7, 8), of(bool, 3, 2, 5, 7)
ADAM = {"beta1_power": 0.5, "beta2_power": 0.75, "lr": 0.125, "beta1": 0.5, "beta2": 0.75, "epsilon": 0.0625}
MOMENTS = [(3, 4), (3, 4), between(0.1, 2, 3, 4), (3, 4)]


def attention_weights(q, k):
    return softmax(q @ k.mT * SCALE)


def attention(q, k, v):
    return attention_weights(q, k) @ v


def attention_gradients(q, k, v, keep, dy):
    weights, factors = attention_weights(q, k), keep / (1 - RATE)
    dweights = dy @ v.mT * factors
    dscores = weights * (dweights - (dweights * weights).sum(-1, keepdims=True)) * SCALE
    return dscores @ k, dscores.mT @ q, (weights * factors).mT @ dy


def cached_attention(q, k, v, keys, values):
    """One token, in the last place of the caches."""
    keys, values = np.concatenate([keys[:, :, :-1], k], 2), np.concatenate([values[:, :, :-1], v], 2)
    return attention(q, keys, values).swapaxes(1, 2), keys, values


def gelu_slope(x, approximate):
    x = x.clip(-100, 100)
    if approximate == "none":
        return (1 + erf(x / math.sqrt(2))) / 2 + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    inner, inner_slope = math.sqrt(2 / math.pi) * np.array([x + 0.044715 * x**3, 1 + 3 * 0.044715 * x**2])
    return (1 + np.tanh(inner)) / 2 + x * inner_slope / np.cosh(inner) ** 2 / 2


def adam_node(operator, **settings):
    """The bare node, on inputs in place of variables."""

    def function(var, m, v, grad):
        scalars = {name: draft_of(var).constant(x, var.data_type) for name, x in ADAM.items()}
        return emit_all(operator, {"var": var, "m": m, "v": v, "grad": grad, **scalars, **settings})

    return function


def adam(var, m, v, grad):
    m, v = 0.5 * m + 0.5 * grad, 0.75 * v + 0.25 * grad**2
    return var - 0.125 * math.sqrt(1 - 0.75) / (1 - 0.5) * m / (np.sqrt(v) + 0.0625), m, v


def adam_w(var, m, v, grad):
    m, v = 0.5 * m + 0.5 * grad, 0.75 * v + 0.25 * grad**2
    return var * (1 - 0.125 * 0.5) - 0.125 / (1 - 0.5**2) * m / (np.sqrt(v / (1 - 0.75**2)) + 0.0625), m, v


def negated_if(cond, x):
    b = gs.GraphBuilder()
    branches = [b.build_and_reset([f(b.create_input(0, data_type=x.data_type))]) for f in (ops.Neg, ops.Identity)]
    return ops.If(cond, [x], 1, *branches)


def in_odd_columns(dy, x):
    dx = np.zeros_like(x)
    dx[:, 1::2] = dy[:, 1::2]
    return dx


def recurrence(factors, terms):
    y = np.zeros_like(terms)
    for i in range(1, len(y)):
        y[i] = terms[i - 1] + (factors[i - 1] * y[i - 1] if i > 1 else 0)
    return y


def outer_products(x1, ends, x2):
    products = [x1[start:stop].T @ x2[start:stop] for start, stop in itertools.pairwise([0, *ends])]
    return np.reshape(products, (len(ends), x1.shape[1], x2.shape[1]))


def wrapping_power(base, exponent):
    if base.dtype.kind == "f":
        return base**exponent
    return np.frompyfunc(lambda a, b: pow(a, b, 2**64), 2, 1)(base, exponent)


def rounded(decimals):
    """Python's round is exact, for floats and for integers."""
    return np.frompyfunc(lambda x: round(x, decimals), 1, 1)


_REPLACED = {
    "Pow": {"reference": wrapping_power},
    "Round to tens": {"function": lambda x: ops.Round(x, decimals=-1), "reference": rounded(-1)},
    "Round to places": {"reference": lambda x: rounded(1)(x).astype(float)},
    # The sum is rounded to the inputs' dtype before it is normalised, which the reference leaves out.
    "AddRmsNorm": {"dtypes": FULL},
    "Cast to int": {"reference": lambda x: np.trunc(x) if x.dtype.kind == "f" else x},
}


def for_the_sweep(case):
    """A row in the form that the sweep takes, which may have more dtypes and a more exact reference."""
    if case.dtypes is SOME_NUMBERS:
        case = case._replace(dtypes=NUMBERS)
    elif case.dtypes is SOME_INTEGERS:
        case = case._replace(dtypes=SIGNED + UNSIGNED)
    return case._replace(**_REPLACED.get(case.name, {}))


SWEPT = [
    *map(for_the_sweep, CASES),
    *INTERNAL_SPATIAL_CASES,
    Case("ReduceSum of columns", lambda x: ops.ReduceSum(x, [0]), lambda x: x.sum(0), [(3, 4)]),
    # Without their statistics, the norms take other kernels.
    Case("RmsNorm alone", lambda *x: ops.RmsNorm(*x).y, lambda *x: rms_norm(*x)[0], [(2, 3, 4), (4,)]),
    Case(
        "AddRmsNorm alone",
        lambda *x: ops.AddRmsNorm(*x).y,
        lambda a, b, gamma: rms_norm(a + b, gamma)[0],
        [(2, 3, 4), (2, 3, 4), (4,)],
        FULL,
    ),
    Case(
        "LayerNorm alone",
        lambda *x: ops.LayerNorm(*x, begin_norm_axis=-1, begin_params_axis=-1).y,
        lambda *x: layer_norm(*x, -1, 1e-7)[0],
        [(2, 3, 4), (4,), (4,)],
    ),
    Case(
        "DivideSize",
        lambda x: DivideSize(ops.Shape(x)[0] * 3, parts=3),
        lambda x: np.array(len(x)),
        [(3, 4)],
    ),
    Case(
        "RequireSize",
        lambda x: RequireSize(ops.Shape(x)[0], minimum=2, message="x needs two rows"),
        lambda x: np.array(len(x)),
        [(3, 4)],
    ),
    Case("If", negated_if, lambda _, x: -x, [fixed(1), (3, 4)]),
    Case("PromptFlashAttention", lambda *x: ops.PromptFlashAttention(*x, **HEADS), attention, [QUERY, KEY, KEY]),
    Case(
        "PromptFlashAttention in BSH",
        lambda *x: ops.PromptFlashAttention(*x, num_heads=1, scale_value=SCALE),
        attention,
        [(3, 5, 8), (3, 7, 8), (3, 7, 8)],
    ),
    Case(
        "IncreFlashAttention",
        lambda q, k, v: ops.IncreFlashAttention(q, [k], [v], **HEADS),
        attention,
        [(3, 2, 1, 8), KEY, KEY],
    ),
    Case(
        "AttentionWithDropout",
        lambda *x: AttentionWithDropout(*x, **TRAINED_HEADS),
        lambda q, k, v, keep: attention_weights(q, k) * keep / (1 - RATE) @ v,
        [QUERY, KEY, KEY, KEEP],
    ),
    Case(
        "AttentionGrad",
        lambda q, k, v, keep, dy: AttentionGrad(q, k, v, keep, None, dy, **TRAINED_HEADS),
        attention_gradients,
        [QUERY, KEY, KEY, KEEP, QUERY],
    ),
    Case(
        "CachedAttention",
        lambda *x: CachedAttention(*x, ops.Shape(x[3])[2] - 1, scale_value=SCALE),
        cached_attention,
        [*[(3, 2, 1, 8)] * 3, KEY, KEY],
    ),
    Case(
        "ApplyDropout",
        lambda *x: ApplyDropout(*x, p=RATE),
        lambda x, keep: x * keep / (1 - RATE),
        [(3, 4), of(bool, 3, 4)],
    ),
    Case(
        "DropoutMask that keeps all",
        lambda x: DropoutMask(ops.Shape(x), np.iinfo(np.int64).min, p=0.0, stream=0),
        lambda x: np.ones(x.shape, bool),
        [(3, 4)],
    ),
    Case(
        "DropoutMaskRows that keeps all",
        lambda x: DropoutMaskRows(np.array([2, 0]), ops.Shape(x), np.iinfo(np.int64).min, p=0.0, stream=0),
        lambda x: np.ones((2, x.shape[1]), bool),
        [(3, 4)],
    ),
    *(
        Case(
            f"FusedMatMul {name}",
            lambda *x, name=name: FusedMatMul(*x, adj_x1=False, adj_x2=True, activation=name),
            lambda a, b, bias, activate=activate: activate(a @ b.T + bias),
            [(3, 4), (5, 4), (5,)],
            FULL,
        )
        for name, activate in [("relu", lambda y: np.maximum(y, 0)), ("gelu_tanh", gelu_tanh)]
    ),
    Case(
        "AddLayerNorm",
        lambda *x: AddLayerNorm(*x, epsilon=1e-5),
        lambda a, b, *parameters: (layer_norm(a + b, *parameters, -1, 1e-5)[0], a + b),
        [(2, 3, 4), (2, 3, 4), (4,), (4,)],
        FULL,
    ),
    Case("SumOfSquares", SumOfSquares, lambda x: (x * x).sum(), [(3, 4)], FULL),
    *(
        Case(
            f"GeluGrad {form}",
            lambda *x, form=form: GeluGrad(*x, approximate=form),
            lambda dy, x, form=form: dy * gelu_slope(x, form),
            [(3, 4), (3, 4)],
        )
        for form in ("none", "tanh")
    ),
    Case(
        "SumToShape",
        lambda x, like: SumToShape(x, ops.Shape(like)),
        lambda x, _: x.sum((0, 2))[:, None],
        [(2, 3, 4), (3, 1)],
    ),
    Case(
        "StridedSliceGrad",
        lambda dy, x: StridedSliceGrad(dy[:, 1::2], [0, 1], [0, 0], [1, 2], ops.Shape(x), end_mask=3),
        in_odd_columns,
        [(3, 4), (3, 4)],
    ),
    Case(
        "LinearRecurrence",
        lambda *x: LinearRecurrence(*x, axis=0, reverse=False),
        recurrence,
        [between(-0.9, 0.9, 5, 3), (5, 3)],
        FULL,
    ),
    Case(
        "GroupedOuterProduct",
        lambda x1, ends, x2: GroupedOuterProduct(x1, x2, ends, group_list_type=0),
        outer_products,
        [(7, 4), fixed([2, 2, 6]), (7, 5)],
    ),
    Case(
        "RavelIndices",
        lambda x, i: RavelIndices(i, ops.Shape(x), allow_negative=True),
        lambda x, i: np.ravel_multi_index(i.T, x.shape, mode="wrap") if len(i) else np.zeros(0),
        [(3, 4), indices(-3, 3, 5, 2)],
        FULL[:1],
    ),
    Case("ApplyAdam", adam_node(ops.ApplyAdam, use_locking=False, use_nesterov=False), adam, MOMENTS, FULL),
    Case(
        "ApplyAdamW",
        adam_node(ops.ApplyAdamW, weight_decay=0.5, max_grad_norm=None, amsgrad=False, maximize=False),
        adam_w,
        MOMENTS,
        FULL,
    ),
]

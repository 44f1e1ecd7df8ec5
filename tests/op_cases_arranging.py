"""Rows for operators that sort, pick, repeat, route or multiply along dimensions, beside references in numpy."""

import numpy as np
from op_case import Case, fixed, indices
from op_cases_elementwise import SOME_NUMBERS
from support import bfloat16

from graphsdk import ops

ONE = [(2, 3, 4)]
# A composite gets its dtypes from its steps, which have rows of their own.
FEW_FLOATS = [np.float32, bfloat16, np.float64]
FEW_NUMBERS = [*FEW_FLOATS, np.int32, np.uint16]
FEW_DTYPES = [*FEW_NUMBERS, bool]
PLACES = fixed([[1, 0], [0, -1], [1, 0], [-2, 1], [1, 0]])


def log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def swi_glu(x):
    gate, linear = np.split(x, 2, -1)
    return gate / (1 + np.exp(-gate)) * linear


def products_of_later_elements(x):
    return np.concatenate([np.ones_like(x[:, :1]), x[:, :0:-1]], 1).cumprod(1, x.dtype)[:, ::-1]


def near_one(rng, dtype):
    """Factors whose product stays in range, even if they are repeated many times."""
    if np.issubdtype(dtype, np.integer):
        return rng.integers(1, 4, (2, 3, 4)).astype(dtype)
    return rng.choice([-1, -0.75, -0.5, 0.5, 0.75, 1], (2, 3, 4)).astype(dtype)


def sort(x, axis, descending=False):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)  # exact for any integer, and NaN comes last
    order = np.argsort(-ranks if descending else ranks, axis, kind="stable")
    return np.take_along_axis(x, order, axis), order


def as_pairs(indices, rank):
    """A gradient needs to know how many dimensions are indexed, even where a test leaves all sizes open."""
    return ops.Reshape(indices, [2], axis=rank - 1)


def scatter_nd(x, places, updates, combine):
    result = x.copy()
    if combine:
        combine.at(result, tuple(places.T), updates)
    else:
        for place, update in zip(places, updates, strict=True):
            result[tuple(place)] = update
    return result


def one_hot(x, on_value, off_value):
    return np.where(x[:, None] == np.arange(4)[:, None], on_value, off_value)


def init_routing(x, experts, active_num):
    order = np.argsort(experts, None, kind="stable")
    tokens, choices = np.divmod(order, 2)
    return x[tokens][: active_num * 2], np.argsort(choices * len(x) + tokens), experts.ravel()[order]


def routed(x, experts, active_num):
    tokens = ops.Shape(x)[0]
    row_idx = ops.Range(0, tokens, 1)[:, None] + tokens * np.arange(2)
    return ops.MoeInitRouting(x, row_idx, experts, active_num=active_num)


def grouped_product(x, weight, bias, counts):
    y = np.zeros((len(x), weight.shape[-1]))
    for row, group in enumerate(np.repeat(range(len(counts)), counts)):
        y[row] = x[row] @ weight[group] + (0 if bias is None else bias[group])
    return y


def grouped(x, weight, bias, group_list, **attrs):
    biases = [] if bias is None else [bias]
    return ops.GroupedMatmul([x], [weight], biases, group_list=group_list, split_item=3, group_type=0, **attrs)


ARRANGING_CASES = [
    Case("SwiGlu", ops.SwiGlu, swi_glu, ONE, FEW_FLOATS),
    Case("LogSoftmaxV2", ops.LogSoftmaxV2, lambda x: log_softmax(x, -1), ONE),
    Case(
        "LogSoftmaxV2 over two axes",
        lambda x: ops.LogSoftmaxV2(x, axes=[2, 0]),
        lambda x: log_softmax(x, (0, 2)),
        ONE,
        FEW_FLOATS,
    ),
    Case(
        "ReduceProd", lambda x: ops.ReduceProd(x, [0, -1]), lambda x: x.prod((0, -1), x.dtype), [near_one], SOME_NUMBERS
    ),
    Case("ReduceAny", lambda x: ops.ReduceAny(x, [0]), lambda x: x.any(0), ONE, [bool]),
    Case("ReduceAll", lambda x: ops.ReduceAll(x, [-2], keep_dims=True), lambda x: x.all(1, keepdims=True), ONE, [bool]),
    Case("Cumprod", lambda x: ops.Cumprod(x, -1), lambda x: x.cumprod(-1, x.dtype), [near_one], SOME_NUMBERS),
    Case(
        "Cumprod exclusive reverse",
        lambda x: ops.Cumprod(x, 1, exclusive=True, reverse=True),
        products_of_later_elements,
        [near_one],
        FEW_NUMBERS,
    ),
    Case("ArgMin", lambda x: ops.ArgMin(x, 1), lambda x: x.argmin(1), [(3, 20, 2)], FEW_NUMBERS),
    Case("Sort", ops.Sort, lambda x: sort(x, -1), [(4, 30)], SOME_NUMBERS),
    Case(
        "Sort descending",
        lambda x: ops.Sort(x, axis=0, descending=True),
        lambda x: sort(x, 0, True),
        [(9, 3)],
        FEW_NUMBERS,
    ),
    Case("NonZero", lambda x: ops.NonZero(ops.Relu(x)), lambda x: np.argwhere(~(x <= 0)), ONE, FEW_NUMBERS),
    Case(
        "GatherNd",
        lambda x, i: ops.GatherNd(x, as_pairs(i, 3), negative_index_support=True),
        lambda x, i: x[i[..., 0], i[..., 1]],
        [(3, 5, 4), indices(-3, 3, 6, 1, 2)],
        FEW_DTYPES,
    ),
    *(
        Case(
            f"ScatterNdUpdate {name}",
            lambda x, i, updates, name=name: ops.ScatterNdUpdate(x, as_pairs(i, 2), updates, reduction=name),
            lambda *x, combine=combine: scatter_nd(*x, combine),
            [(6, 3, 4), PLACES, (5, 4)],
            dtypes,
        )
        for name, combine, dtypes in [("none", None, FEW_DTYPES), ("add", np.add, FEW_FLOATS)]
    ),
    Case(
        "OneHot",
        lambda x, on, off: ops.OneHot(x, 4, on, off, axis=1),
        one_hot,
        [indices(-1, 6, 2, 3), (), ()],
        FEW_DTYPES,
    ),
    Case("Tile", lambda x: ops.Tile(x, [2, 1, 3]), lambda x: np.tile(x, (2, 1, 3)), ONE, FEW_DTYPES),
    Case("Tril", lambda x: ops.Tril(x, diagonal=1), lambda x: np.tril(x, 1), ONE, FEW_DTYPES),
    Case("Triu", lambda x: ops.Triu(x, diagonal=-1), lambda x: np.triu(x, -1), ONE, [np.float32, np.float64]),
    Case(
        "MoeInitRouting",
        lambda *x: routed(*x, active_num=4),
        lambda *x: init_routing(*x, active_num=4),
        [(5, 4), indices(0, 3, 5, 2)],
        FEW_FLOATS,
    ),
    Case(
        "GroupedMatmul",
        lambda x, ends, weight, bias: grouped(x, weight, bias, ends),
        lambda x, ends, weight, bias: grouped_product(x, weight, bias, np.diff(ends, prepend=0)),
        [(7, 4), fixed([2, 2, 6], np.int32), (3, 4, 5), (3, 5)],
    ),
    Case(
        "GroupedMatmul transposed, by counts",
        lambda x, counts, weight: grouped(
            x, weight, None, counts, transpose_x=True, transpose_weight=True, group_list_type=1
        ),
        lambda x, counts, weight: grouped_product(x.T, weight.mT, None, counts),
        [(4, 7), fixed([3, 0, 4]), (3, 5, 4)],
        FEW_FLOATS,
    ),
]

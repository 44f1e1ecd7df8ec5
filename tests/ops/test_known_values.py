"""Arithmetic on shapes folds to numbers and to expressions in named sizes, and never to a wrong one."""

import itertools
import math

import numpy as np
import pytest

import graphsdk as gs
from graphsdk import DataType, ops
from graphsdk.builder import type_of
from graphsdk.ir import dims

EXPRESSIONS = [-7, -2, 0, 1, 3, "n", "4*n+3", "6*n*m-5", "-2*n", "n-3", "n+m", "n+1"]
IN_PYTHON = {
    ops.FloorDiv: lambda a, b: a // b,
    ops.FloorMod: lambda a, b: a % b,
    ops.Mod: lambda a, b: int(math.fmod(a, b)),
    ops.Maximum: max,
    ops.Minimum: min,
}


def sizes():
    b = gs.GraphBuilder()
    return ops.Shape(b.create_input(0, name="x", shape=["n", "m", 6]), dtype=DataType.DT_INT64)


def value_at(element, **named):
    return sum(factor * math.prod(named[name] for name in names) for names, factor in dims.terms(element).items())


def tensor_for(element, shape):
    named = {"n": shape[0], "m": shape[1]}
    terms = (int(factor) * math.prod(named[name] for name in names) for names, factor in dims.terms(element).items())
    return sum(terms, shape[2] * 0)


@pytest.mark.parametrize("operator", IN_PYTHON, ids=lambda operator: operator.name)
def test_what_is_known_holds_for_every_feed(operator):
    shape = sizes()
    tensors = {element: tensor_for(element, shape) for element in EXPRESSIONS}
    for a, b in itertools.product(EXPRESSIONS, repeat=2):
        (known,) = type_of(operator(tensors[a], tensors[b])).known
        if known is None:
            assert isinstance(a, str) or isinstance(b, str) or b == 0
            continue
        for n, m in itertools.product([0, 1, 2, 5], repeat=2):
            assert value_at(known, n=n, m=m) == IN_PYTHON[operator](value_at(a, n=n, m=m), value_at(b, n=n, m=m)), (
                a,
                b,
            )


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda s: ops.FloorDiv(s * 4 + 3, 2), ("2*n+1", "2*m+1", 13)),
        (lambda s: ops.FloorDiv(s, 2), (None, None, 3)),
        (lambda s: ops.FloorMod(s * 4 - 1, 2), (1, 1, 1)),
        (lambda s: ops.Maximum(s, 0), ("n", "m", 6)),
        (lambda s: ops.Maximum(s, 1), (None, None, 6)),
        (lambda s: ops.Minimum(s, s + 1), ("n", "m", 6)),
        (lambda s: ops.ClipByValue(s, 0, 4), (None, None, 4)),
        (lambda s: ops.Abs(-s), ("n", "m", 6)),
        (lambda s: ops.Abs(s - 7), (None, None, 1)),
        (lambda s: ops.Floor(ops.Ceil(s)), ("n", "m", 6)),
        (lambda s: ops.ReduceProd(s, [0]), ("6*m*n",)),
        (lambda s: ops.ReduceProd(s[:0], [0], keep_dims=True), (1,)),
        (lambda s: ops.ReduceProd(s, []), None),
        (lambda s: ops.ReduceSum(s, [-1]), ("m+n+6",)),
        (lambda s: ops.ReduceMax(s, [0]), (None,)),
        (lambda s: ops.ReduceMin(s[:1] * np.array([2, 1]), [0]), ("n",)),
        (lambda s: ops.GatherV2(s, [-1, 0], 0, negative_index_support=True), (6, "n")),
        (lambda s: ops.GatherV2(s, [-1, 0], 0), None),
        (lambda s: ops.Tile(s[1:], [2]), ("m", 6, "m", 6)),
    ],
)
def test_what_folds(function, expected):
    assert type_of(function(sizes())).known == expected


def test_a_result_that_would_wrap_around_is_left_to_the_run():
    lowest = gs.GraphBuilder().create_const(np.int32([-(2**31)]))
    assert [type_of(y).known for y in (ops.Abs(lowest), -lowest, ops.FloorDiv(lowest, -1))] == [None] * 3

"""Arithmetic on named sizes: what the types claim and the passes fold must hold for every feed."""

import operator
import random
from fractions import Fraction

import numpy as np
import pytest
from support import ENGINES, graph_of, in_stock_onnxruntime

import graphsdk as gs
from graphsdk import DataType, ops

FEEDS = [{"n": n, "m": m} for n, m in [(0, 1), (1, 0), (2, 7), (5, 3), (8, 8), (13, 4)]]
# Each as it is written for tensors, and for Python's integers.
OPERATIONS = {
    "+": (operator.add, operator.add),
    "-": (operator.sub, operator.sub),
    "*": (operator.mul, operator.mul),
    "/": (operator.truediv, lambda a, b: int(Fraction(a, b))),
    "round down": (lambda a, b: a / b * b, lambda a, b: int(Fraction(a, b)) * b),
    "remainder": (lambda a, b: a - a / b * b, lambda a, b: a - int(Fraction(a, b)) * b),
    "max": (ops.Maximum, max),
    "range": (lambda a, b: ops.Shape(ops.Range(0, a - b, 1))[0], lambda a, b: len(range(a - b))),
}


def random_expression(rng, depth):
    """A name, or an operation with its two operands. The right one may be a number."""
    if depth == 0 or rng.random() < 0.15:
        return rng.choice("nnm")
    left, choice = random_expression(rng, depth - 1), rng.random()
    right = left if choice < 0.1 else rng.choice([-3, 1, 2, 2, 3, 8]) if choice < 0.7 else random_expression(rng, 1)
    return rng.choice(list(OPERATIONS)), left, right


def evaluate(expression, sizes, in_python):
    if not isinstance(expression, tuple):
        return sizes.get(expression, expression)
    name, left, right = expression
    return OPERATIONS[name][in_python](evaluate(left, sizes, in_python), evaluate(right, sizes, in_python))


def arrays_of(sizes):
    return {"x": np.ones((sizes["n"], sizes["m"]), np.float32)}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("seed", range(40))
def test_integer_expressions_agree_with_python(seed, engine):
    rng, b = random.Random(seed), gs.GraphBuilder()
    shape = ops.Shape(
        b.create_input(0, name="x", shape=["n", "m"]), dtype=rng.choice([DataType.DT_INT32, DataType.DT_INT64])
    )
    expression = random_expression(rng, 3)
    value = evaluate(expression, {"n": shape[0], "m": shape[1]}, in_python=False)
    counted = ops.Range(0, value, 1)
    (typed_length,) = counted.shape
    graph = b.build_and_reset([value, counted, ops.Shape(counted)[0] - value])
    with gs.Session(engine=engine) as session:
        for sizes in FEEDS:
            try:
                expected = evaluate(expression, sizes, in_python=True)
            except ZeroDivisionError:
                with pytest.raises(gs.RunError, match="zero"):
                    session.run(graph, arrays_of(sizes))
                continue
            length = max(expected, 0)
            results = [result.tolist() for result in session.run(graph, arrays_of(sizes))]
            assert results == [expected, list(range(length)), length - expected], (expression, sizes)
            assert typed_length == -1 or eval(str(typed_length), dict(sizes)) == length


def test_padding_to_a_multiple_works_for_every_length_also_in_an_export():
    def build(x):
        n = ops.Shape(x)[0]
        return [n - n / 2 * 2, ops.ConcatV2([x, ops.Fill([(n + 7) / 8 * 8 - n], 0.0)], 0)]

    graph = graph_of(build, [np.float32([1])], lambda *_: ["n"])
    for n, padded_length in [(5, 8), (8, 8), (10, 16)]:
        feeds = {"x0": np.ones(n, np.float32)}
        for parity, padded in (gs.simulate(graph, feeds)[0], in_stock_onnxruntime(graph, feeds)):
            assert (parity, len(padded)) == (n % 2, padded_length)


@pytest.mark.parametrize(
    ("function", "length"),
    [
        (lambda x: ops.Range(0, ops.Shape(x)[0] - 3, 1), 0),
        (lambda x: ops.Slice(x, [0], ["n-3"]), 2),
        (lambda x: ops.Reshape(x, ["3-2*n"]), 2),
        (lambda x: ops.SplitV(x, ["n-3", "n-1"], 0, 2, num_split=2)[0], 1),
        (lambda x: ops.Fill(["3*n/4"], x[0]), 1),
    ],
    ids=["Range", "Slice", "Reshape", "SplitV", "Fill"],
)
def test_a_size_that_is_not_what_its_expression_says_is_typed_as_unknown(function, length):
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=["n"])
    y = function(x)
    assert y.shape == (-1,)
    graph = b.build_and_reset([ops.Shape(y)[0] - ops.Shape(x)[0]])
    assert gs.simulate(graph, {"x": np.ones(2)}) == [[length - 2]]


def test_sizes_keep_their_names_where_every_feed_that_runs_makes_them_exact():
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=["batch", "n"])
    pairs = ops.Reshape(x, ["batch", "n/2", 2])
    assert pairs.shape == ("batch", "n/2", 2)
    assert ops.Slice(x, [0, 1], [-1, "n-1"]).shape == ("batch", "n-1")
    assert ops.Fill([ops.Shape(x)[1] * 6 / 3], 0).shape == ("2*n",)
    graph = b.build_and_reset([pairs])
    assert gs.load(graph.save("g.pbtxt")).outputs[0].type.shape == ("batch", "n/2", 2)
    feeds = {"x": np.ones((3, 4), np.float32)}
    assert gs.simulate(graph, feeds)[0][0].shape == in_stock_onnxruntime(graph, feeds)[0].shape == (3, 2, 2)
    with pytest.raises(gs.FeedError, match="must divide by 2, but it is 5"):
        gs.simulate(graph, {"x": np.ones((0, 5))})


def test_a_split_size_that_does_not_divide_is_refused_even_if_no_input_is_cut():
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=["n"])
    graph = b.build_and_reset([ops.ReduceSum(ops.Fill(["n"], x[0]).named("ones"), [0])])
    program = gs.shard(graph, nproc=2, hints={"ones": 0})
    assert gs.simulate(program, {"x": np.ones(4)}) == [[4], [4]]
    with pytest.raises(gs.FeedError, match="must divide by 2, but it is 5"):
        gs.simulate(program, {"x": np.ones(5)})


def test_a_branchs_names_for_sizes_do_not_leak_out():
    branch, b = graph_of(ops.Identity, [np.float32([1])], lambda *_: ["n"]), gs.GraphBuilder()
    x, unranked = b.create_input(0, name="x", shape=["n"]), b.create_input(1, name="unranked")
    (y,) = ops.If(True, [unranked], 1, branch, branch)
    graph = b.build_and_reset([ops.Shape(y)[0] - ops.Shape(x)[0]])
    assert gs.simulate(graph, {"x": np.ones(2), "unranked": np.ones(5)}) == [[3]]


def test_an_exact_division_of_a_size_that_depends_on_data():
    branch = graph_of(lambda x: ops.Reshape(x, ["n/2", 2]), [np.int64(1)], lambda *_: ["n"])
    b = gs.GraphBuilder()
    count = b.create_input(0, name="count", data_type=DataType.DT_INT64, shape=[])
    graph = b.build_and_reset(ops.If(True, [ops.Range(0, count, 1)], 1, branch, branch))
    assert gs.simulate(graph, {"count": 4})[0][0].tolist() == [[0, 1], [2, 3]]
    with pytest.raises(gs.RunError, match="must divide by 2, but it is 5"):
        gs.simulate(graph, {"count": 5})

import numpy as np
import pytest
from random_graphs import transformer
from support import WORLD

import graphsdk as gs
from graphsdk import DataType, ops

rng = np.random.default_rng(0)
UP, DOWN, BIAS = (np.float32(rng.standard_normal(shape) / 8) for shape in [(64, 96), (96, 64), (64,)])
FEEDS = {"x": rng.standard_normal((8, 64))}


def mlp(up, down, finish, dtype=DataType.DT_FLOAT):
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=["batch", 64])
    weights = [b.create_const(array, name=name) for name, array in (("up", up), ("down", down), ("bias", BIAS))]
    x, up, down, bias = (ops.Cast(value, dst_type=dtype) for value in (x, *weights))
    y = finish((ops.Gelu(x @ up) @ down).named("partial"), bias)
    return b.build_and_reset([ops.RmsNorm((x + y).named("residual"), np.ones(64, np.float32)).y])


def total(x):
    return ops.HcomAllReduce(x, "sum", WORLD)


def split(finish, dtype, order=(0, 1, 2)):
    return [
        mlp(np.split(UP, 3, 1)[order[r]], np.split(DOWN, 3)[r], lambda *x, r=r: finish(*x, r), dtype) for r in range(3)
    ]


def reference(dtype):
    return mlp(UP, DOWN, lambda y, bias: y + bias, dtype)


each_dtype = pytest.mark.parametrize("dtype", [DataType.DT_FLOAT, DataType.DT_FLOAT16, DataType.DT_BF16])


@each_dtype
@pytest.mark.parametrize(
    "finish",
    [lambda y, b, r: total(y) + b, lambda y, b, r: total(y + b / 3), lambda y, b, r: total(y + b if r == 0 else y)],
)
def test_a_correct_split_passes_whatever_it_rounds(dtype, finish):
    report = gs.compare(reference(dtype), split(finish, dtype), FEEDS)
    assert report.ok, report
    assert "output_0: whole" in str(report)


@each_dtype
@pytest.mark.parametrize(
    ("finish", "order", "node", "words"),
    [
        (lambda y, b, r: (y + b).named("bug"), (0, 1, 2), "bug", "an all-reduce is missing"),
        (lambda y, b, r: total(total(y)).named("bug") + b, (0, 1, 2), "bug", "exactly 3 times the reference's"),
        (lambda y, b, r: total((y + b).named("bug")), (0, 1, 2), "bug", "bias counted 3 times, not once"),
        (lambda y, b, r: total(y) + b, (1, 0, 2), "up", "shards are swapped"),
        (lambda y, b, r: (total(y + b if r == 1 else y) * 1.2).named("bug"), (0, 1, 2), "bug", "exactly 1.2 times"),
        (lambda y, b, r: ops.Tanh(total(y) * 8 + b).named("bug"), (0, 1, 2), "Mul_0", "exactly 8 times"),
        (lambda y, b, r: ops.Cos(total(y) + b).named("bug"), (0, 1, 2), "bug", "is nearest to"),
    ],
    ids=["missing", "double", "bias on every rank", "swapped", "scaled", "scaled and more", "other"],
)
def test_a_planted_bug_is_found_at_its_node(dtype, finish, order, node, words):
    report = gs.compare(reference(dtype), split(finish, dtype, order), FEEDS)
    assert (report.ok, report.node) == (False, node), report
    assert words in str(report)
    assert f"{node} ({__file__}:" in str(report)


def test_fed_shards_and_outputs_that_are_parts():
    b = gs.GraphBuilder()
    graph = b.build_and_reset([b.create_input(0, name="x") @ b.create_input(1, name="w")])
    feeds, x = FEEDS | {"w": UP}, FEEDS["x"]
    by_rows = [{"x": part, "w": UP} for part in np.split(x, 2)]
    assert "concatenated" in str(gs.compare(graph, graph, feeds, by_rows))
    assert "swapped" in str(gs.compare(graph, graph, feeds, by_rows[::-1]))
    report = gs.compare(graph, graph, feeds, [{"x": x[:, r::2], "w": UP[r::2]} for r in range(2)])
    assert not report.ok and "an all-reduce is missing" in str(report)


def test_an_overflow_that_only_the_ranks_have_is_told_from_a_bug():
    def detour(y, bias, rank):
        return total((y * 6e4).named("big") * 10) / 6e4 / 10 + bias

    report = gs.compare(reference(DataType.DT_FLOAT16), split(detour, DataType.DT_FLOAT16), FEEDS)
    assert not report.ok and "in float64 the two agree" in str(report)


def test_programs_pass_and_ranks_that_would_hang_are_reported():
    graph, feeds = transformer(9, 3)
    assert gs.compare(graph, gs.shard(graph, nproc=2), feeds).ok
    report = gs.compare(reference(0), split(lambda y, b, r: total(y) if r else y, 0), FEEDS)
    assert not report.ok and "missing-collective" in str(report)


def test_quantized_graphs_are_compared_too():
    rng = np.random.default_rng(0)
    up, down = rng.standard_normal((32, 64), np.float32), rng.standard_normal((64, 32), np.float32)

    def quantized(factor):
        b = gs.GraphBuilder()
        y = ops.Relu(b.create_input(0, name="x", shape=[2, 32]) @ up) @ down
        return gs.quantize(b.build_and_reset([(y * factor).named("scaled")]), "q8_0")

    feeds = {"x": rng.standard_normal((2, 32))}
    assert gs.compare(quantized(1.0), gs.shard(quantized(1.0), nproc=2), feeds).ok
    report = gs.compare(quantized(1.0), quantized(2.0), feeds, nproc=2)
    assert (report.ok, report.node) == (False, "scaled") and "exactly 2 times" in str(report)

"""The keywords work together with hints, `like` and other transforms, and what cannot work is refused by name."""

import functools

import numpy as np
import pytest
from random_graphs import RandomGraph, transformer
from scheme_models import BATCH, LENGTH, Decoder, assert_same_outputs, batch, collectives

import graphsdk as gs
from graphsdk import ops, training


@functools.cache
def step():
    return Decoder(shape=(BATCH, LENGTH)).step()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tp": 0}, "tp must be a whole number of at least 1; got 0"),
        ({"dp": 2.0}, "dp must be a whole number"),
        ({"microbatches": True}, "microbatches must be a whole number"),
        ({"zero": 4}, "zero must be 0, 1, 2 or 3"),
        ({"sequence_parallel": "yes"}, "sequence_parallel must be True or False"),
        ({"recompute": "selective"}, "recompute must be 'full', 'attention' or None"),
        ({"nproc": 2, "zero": 1}, r"nproc is 2, but tp \* pp \* dp \* ep is 1"),
        ({"mesh": {"dp": 2}, "zero": 1}, "mesh cannot be combined"),
        ({"chunks": 2}, "give a pp above 1"),
        ({"pp": 2, "chunks": 2, "microbatches": 3}, "microbatches must be a multiple of 2"),
        ({"pp": 2, "cuts": "layer0"}, "cuts must be a list"),
        ({"pp": 3, "cuts": ["layer0"]}, "needs 2 cuts, but got 1"),
        ({"pp": 2, "cuts": ["layr0"]}, "cannot cut after 'layr0'.*did you mean 'layer0'"),
        ({"pp": 2, "cuts": ["table"]}, "cannot cut after 'table'.*\n  the layers end at .*'layer0'"),
        ({"pp": 2, "hints": {"0.q": 0}}, "the hint for '0.q' cannot be followed: only tp, dp"),
        ({"pp": 3, "cuts": ["layer1", "layer0"]}, "leave a chunk empty"),
        ({"pp": 40}, "at most 14 chunks"),
        ({"ep": 2}, "ep=2 spreads experts over the ranks, but the graph has none"),
        ({"microbatches": 3}, "microbatches=3 does not divide the batch of 16"),
        ({"microbatches": 8, "dp": 4}, "dp=4 needs a row for each of 4 ranks, but a micro-batch has 2"),
        ({"tp": 8, "sequence_parallel": True}, "with a length of at least 8"),
        ({"dp": 2, "hints": {"0.q": 0}}, "the hint for '0.q' cannot be followed along 'dp'"),
        ({"dp": 2, "tp": 2, "hints": {"0.q": 0}}, "must name its axis"),
        ({"pp": 2, "tp": 2, "hints": {"0.q": {"pp": 0}}}, "names the axis 'pp'"),
        ({"dp": 2, "hints": {"tokens": "replicated", "targets": "replicated"}}, "no input has one"),
    ],
    ids=str,
)
def test_refusals(keywords, message):
    with pytest.raises(gs.GraphSDKError, match=message):
        gs.shard(step(), **keywords)


def test_the_defaults_give_one_rank():
    program = gs.shard(step())
    assert len(program.graphs) == 1
    assert_same_outputs(program, step(), batch(0))


def test_a_batch_that_does_not_divide_is_explained():
    program = gs.shard(Decoder().inference(), dp=2, microbatches=2)
    with pytest.raises(gs.FeedError, match="a named batch size must divide by microbatches=2 times dp=2"):
        gs.simulate(program, batch(0, rows=6))


def test_hints_choose_the_tensor_split_and_keep_a_weight_from_zero():
    hints = {"0.o": {"tp": "replicated"}, "norm": "replicated"}
    program = gs.shard(step(), tp=2, dp=2, zero=3, hints=hints)
    shapes = {node.name: node.type.shape for node in program.graphs[0].nodes if node.is_variable}
    assert (shapes["0.o"], shapes["1.o"], shapes["norm"], shapes["0.norm1"]) == ((8, 16), (8, 8), (16,), (8,))
    assert_same_outputs(program, step(), batch(0))


@pytest.mark.parametrize("keywords", [{"dp": 2}, {"microbatches": 2}, {"dp": 2, "microbatches": 2}], ids=str)
def test_a_hint_names_a_batch_that_is_not_the_first_dimension(keywords):
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[3, "batch", 5])
    w = b.create_variable(np.random.default_rng(0).standard_normal((5, 5), np.float32), name="w")
    graph = b.build_and_reset(gs.grad(ops.Sin(ops.Cumsum(x @ w, 0)), [w]))
    program = gs.shard(graph, hints={"x": 1}, **keywords)
    assert set(collectives(program.graphs[0])) <= {"AllReduce"}
    assert_same_outputs(program, graph, {"x": np.random.default_rng(1).standard_normal((3, 4, 5))})


def test_like_refuses_what_would_move_a_variable():
    program = gs.shard(step(), pp=2, cuts=["layer0"])
    with pytest.raises(gs.ConfigError, match="like has pp=2, not 4"):
        gs.shard(step(), pp=4, like=program)
    with pytest.raises(gs.GraphError, match="rank 0 would need a part of the variable '1"):
        gs.shard(step(), cuts=["layer1"], like=program)
    with pytest.raises(gs.ConfigError, match="like was split by nproc or mesh, so zero cannot be added"):
        gs.shard(step(), zero=1, like=gs.shard(step(), 2))


def test_zero_3_splits_constants_but_not_quantized_ones():
    graph, feeds = transformer(size=8)
    program = gs.shard(graph, dp=2, zero=3)
    assert {node.type.shape for node in program.graphs[1].nodes if node.name.startswith("table")} == {(32, 32)}
    assert_same_outputs(program, graph, feeds)
    b = gs.GraphBuilder()
    y = b.create_input(0, name="x", shape=[2, 32]) @ b.create_const(np.eye(32, dtype=np.float32), name="w")
    with pytest.raises(gs.GraphError, match=r"zero=3 .* w .* is quantized"):
        gs.shard(gs.quantize(b.build_and_reset([y]), "q8_0"), dp=2, zero=3)


@pytest.mark.parametrize(
    "keywords",
    [
        {"tp": 2},
        {"tp": 2, "sequence_parallel": True},
        {"tp": 2, "dp": 2, "sequence_parallel": True, "zero": 3},
        {"pp": 2, "recompute": "full"},
    ],
    ids=str,
)
def test_fixed_point_has_the_bits_of_one_device(keywords):
    rng, b = np.random.default_rng(0), gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=["batch", 4, 8])
    weights = []
    for _ in range(2):
        shapes = [(8, 32), (8, 32), (8, 32), (32, 8), (8,)]
        first, second, third, down, gain = (b.create_variable(rng.normal(0, 0.3, own).astype("f")) for own in shapes)
        weights += [first, second, third, down, gain]
        scaled = x * gain
        x = x + (ops.Tanh(scaled @ first) * (scaled @ second) + scaled @ third) @ down
    graph = b.build_and_reset(training.minimize(ops.ReduceMean(x * x, [0, 1, 2]), training.SGD(0.1), weights).gradients)
    program = gs.shard(graph, **keywords)
    assert "pp" in keywords or any(node.provenance.adds_parts for node in program.graphs[0].nodes)
    feeds = {"x": rng.standard_normal((4, 4, 8))}
    assert_same_outputs(gs.fixed_point(program), gs.fixed_point(graph), feeds, tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 60, 20))
def test_random_graphs_are_right_or_refused(first):
    accepted = 0
    for seed in range(first, first + 20):
        case, rng = RandomGraph(seed, with_gradients=seed % 2 == 1), np.random.default_rng(seed)
        keywords = {
            "tp": rng.choice([1, 1, 2, 3]),
            "pp": rng.choice([1, 2]),
            "dp": rng.choice([1, 2, 3]),
            "microbatches": rng.choice([1, 2]),
            "sequence_parallel": bool(rng.integers(2)),
            "zero": rng.choice([0, 3]),
            "recompute": [None, "full", "attention"][rng.integers(3)],
        }
        try:
            program = gs.shard(case.graph, **keywords)
        except gs.GraphError as error:
            assert str(error).startswith(("the graph can be cut", "microbatches=2", "sequence_parallel", "dp=")), seed
            continue
        assert gs.check(program) == [], seed
        assert_same_outputs(program, case.graph, case.feeds, 1e-9)
        accepted += 1
    assert accepted >= 12

"""A hint is followed or refused, and a sum of which each rank needs only a slice is a reduce-scatter."""

import collections
import random

import numpy as np
import pytest
from support import assert_same_bits

import graphsdk as gs
from graphsdk import ops, training

SHAPES = {"gamma": (32,), "up": (32, 64), "down": (64, 32), "bias": (32,)}
MEGATRON = {"up": 1, "down": 0}


def block(x_shape, optimizer=None, dtype=np.float64):
    """A scale, an MLP and a residual, with constants or else with variables that the optimiser trains."""
    rng, b = np.random.default_rng(0), gs.GraphBuilder("block")
    create = b.create_variable if optimizer else b.create_const
    gamma, up, down, bias = (create(dtype(rng.normal(size=size) / 4), name=name) for name, size in SHAPES.items())
    x = b.create_input(0, name="x", data_type=dtype, shape=x_shape)
    hidden = ops.Tanh((x * gamma) @ up)
    y = (x + (ops.MatMul(hidden, down, bias) if len(x_shape) == 2 else hidden @ down + bias)).named("y")
    if optimizer:
        y = ops.MseLoss(y, x * 0.5)
        training.minimize(y, optimizer, clip_norm=0.1)
    sizes = [6 if isinstance(size, str) else size for size in x_shape]
    return b.build_and_reset([y]), {"x": dtype(rng.normal(size=sizes))}


def collectives(program):
    return collections.Counter(node.op.name for node in program.graphs[0].nodes if node.traits.collective)


def stored_dims(program, name):
    """The dimensions along which the ranks' graphs split each copy that they have of a weight."""
    weights = (node for graph in program.graphs for node in graph.nodes if node.is_constant or node.is_variable)
    copies = [node for node in weights if node.name.split("_")[0] == name]
    return {tuple(split.dim for split in node.placement.splits) if node.placement else () for node in copies}


def assert_agrees(graph, program, feeds):
    assert gs.check(program) == []
    (expected,) = gs.simulate(graph, feeds)[0]
    for (result,) in gs.simulate(program, feeds):
        np.testing.assert_allclose(result, expected, atol=1e-10)


@pytest.mark.parametrize(
    ("x_shape", "dim", "nproc"),
    [((6, 32), 0, 2), ((7, 32), 0, 3), ((2, 32), 0, 3), ((2, 6, 32), 1, 3), ((2, 5, 32), 1, 4), ((2, "seq", 32), 1, 2)],
)
def test_sequence_parallelism_from_hints(x_shape, dim, nproc):
    graph, feeds = block(x_shape)
    program = gs.shard(graph, nproc=nproc, hints={"x": dim, "y": dim, **MEGATRON})
    assert collectives(program) == {"HcomReduceScatter": 1, "HcomAllGather": 2}  # The second is for the output.
    assert (stored_dims(program, "up"), stored_dims(program, "down")) == ({(1,)}, {(0,)})
    assert "each rank needs only a slice" in str(program)
    assert_agrees(graph, program, feeds)


def test_a_bias_is_added_once_to_scattered_columns():
    graph, feeds = block((6, 32))
    (product,) = [node.name for node in graph.nodes if node.traits.matmul and node.optional_input("bias")]
    program = gs.shard(graph, nproc=3, hints={product: 1, "y": 1, **MEGATRON})
    assert collectives(program)["HcomAllReduce"] == 0
    assert_agrees(graph, program, feeds)


def test_a_reduce_scatter_within_one_axis_of_a_mesh():
    graph, feeds = block((4, 6, 32))
    hints = {"x": {"dp": 0, "tp": 1}, "up": {"tp": 1}, "down": {"tp": 0}}
    program = gs.shard(graph, mesh={"dp": 2, "tp": 2}, hints=hints)
    (scatter,) = [node for node in program.graphs[0].nodes if node.op is ops.HcomReduceScatter]
    assert (scatter.attrs["group"], scatter.type.shape) == ("tp", (2, 3, 32))
    assert_agrees(graph, program, feeds)


@pytest.mark.parametrize(("x_shape", "dim"), [((6, 32), 0), ((7, 32), 0), ((2, 6, 32), 1), ((2, 5, 32), 1)])
def test_a_reduce_scatter_keeps_the_bits_of_fixed_point_and_can_be_saved(x_shape, dim):
    graph, feeds = block(x_shape, dtype=np.float32)
    program = gs.shard(graph, nproc=3, hints={"x": dim, **MEGATRON})
    assert collectives(program)["HcomReduceScatter"] == 1
    loaded = list(map(gs.load, program.save("ranks")))
    (expected,) = gs.simulate(gs.fixed_point(graph, 16), feeds)
    for results in gs.simulate(gs.fixed_point(loaded, 16), feeds):
        assert_same_bits(results, expected)


def test_a_quantized_weight_that_would_have_to_move_is_refused():
    graph = gs.quantize(block((6, 32), dtype=np.float32)[0], "q8_0")
    with pytest.raises(gs.GraphError, match=r"the hint for 'down' cannot be followed: .* quantized"):
        gs.shard(graph, nproc=2, hints={"up": 0, "down": "replicated"})


def test_moments_can_be_split_while_their_weights_stay_whole():
    graph, feeds = block(("batch", 32), training.AdamW(0.01))
    hints = dict.fromkeys(SHAPES, "replicated") | {f"{name}/{slot}": 0 for name in SHAPES for slot in "mv"}
    program = gs.shard(graph, nproc=2, hints={"x": 0, **hints})
    assert (stored_dims(program, "up"), stored_dims(program, "up/m")) == ({()}, {(0,)})
    # As in ZeRO's first stage. The all-reduces are of the loss and of each gradient's norm.
    assert collectives(program)["HcomReduceScatter"] == collectives(program)["HcomAllGather"] == len(SHAPES)
    assert all(node.type.shape == () for node in program.graphs[0].nodes if node.op is ops.HcomAllReduce)
    assert gs.check(program) == []
    with gs.Session() as session, gs.Executor(nproc=2, timeout=60) as executor:
        for _ in range(3):
            np.testing.assert_allclose(executor.run(program, feeds)[1], session.run(graph, feeds), atol=1e-10)
        expected = training.read_variables(session, graph)
        for name, value in training.read_variables(executor, program).items():
            np.testing.assert_allclose(value, expected[name], atol=1e-10)


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_any_hints_on_weights_are_followed(seed, is_trained):
    choose = random.Random(seed).choice
    graph, feeds = block((6, 32), training.AdamW(0.01) if is_trained else None)
    shapes = SHAPES | ({f"{name}/m": size for name, size in SHAPES.items()} if is_trained else {})
    choices = {name: choose([None, "replicated", *range(len(size))]) for name, size in shapes.items()}
    hints = {name: hint for name, hint in choices.items() if hint is not None}
    program = gs.shard(graph, nproc=choose([2, 3]), hints=hints | choose([{}, {"x": 0}, {"x": 1}, {"y": 0}]))
    for name, hint in hints.items():
        assert stored_dims(program, name) == {() if hint == "replicated" else (hint,)}, name
    assert_agrees(graph, program, feeds)

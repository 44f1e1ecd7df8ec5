import collections
from pathlib import Path

import numpy as np
import pytest
from op_cases import CASES
from random_graphs import RandomGraph, transformer
from support import ENGINES, WORLD, assert_close, assert_same_bits, bfloat16, feed_of, graph_of, widened

import graphsdk as gs
from graphsdk import ops
from graphsdk.cli import main


def count(graph):
    return collections.Counter(node.op.name for node in graph.nodes)


def shapes(program, name):
    return [graph.values_by_name[name].type.shape for graph in program.graphs]


def assert_agrees(graph, program, feeds, runner=gs.simulate, tolerance=1e-9):
    assert gs.check(program) == []
    (expected,) = gs.simulate(graph, feeds)
    for results in runner(program, feeds):
        for got, want in zip(results, expected, strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            np.testing.assert_allclose(widened(got), widened(want), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "vocabulary", "own_heads"),
    [
        (4, 4, 64, [(2, 2)] * 2),
        (9, 3, 50257, [(6, 2), (3, 1)]),
        (28, 4, 301, [(4, 1), (3, 1)] * 4),
        (6, 1, 64, [(2, 1)] * 3),
        (2, 2, 64, [(1, 1)] * 3),
        (6, 2, 64, [(2, 1), (1, 1), (3, 1)]),
    ],
)
def test_a_transformer_needs_no_hints(heads, kv_heads, vocabulary, own_heads, is_fused):
    graph, feeds = transformer(heads, kv_heads, vocabulary, is_fused=is_fused)
    program = gs.shard(graph, nproc=len(own_heads))
    for own, expected in zip(program.graphs, own_heads, strict=True):
        assert (count(own)["HcomAllReduce"], count(own)["HcomAllGather"]) == (2 * 2 + 1, 1)  # and the vocabulary's
        attrs = own.values_by_name["PromptFlashAttention_1"].node.attrs
        assert (attrs["num_heads"], attrs["num_key_value_heads"]) == expected
    assert sum(rows for rows, _ in shapes(program, "table")) == vocabulary
    assert (
        sum(columns for _, columns in shapes(program, "up0"))
        == sum(rows for rows, _ in shapes(program, "down0"))
        == 12 * heads
    )
    assert_agrees(graph, program, feeds)


def test_a_token_that_no_rank_holds_is_still_an_error():
    program = gs.shard(transformer()[0], nproc=3)
    for token in (-1, 64):
        with pytest.raises(gs.RunError, match="outside the range"):
            gs.simulate(program, {"tokens": np.full((1, 5), token)})


def test_a_chain_alternates_columns_and_rows_and_equal_weights_raise_no_alarm():
    def chain(x):
        for _ in range(6):
            x = ops.Relu(x @ np.full((16, 16), 0.1))
        return x

    graph = graph_of(chain, [np.ones((2, 16))])
    program = gs.shard(graph, nproc=2)
    assert (count(program.graphs[0])["HcomAllReduce"], count(program.graphs[0])["HcomAllGather"]) == (3, 0)
    assert_agrees(graph, program, {"x0": np.arange(32.0).reshape(2, 16)})


def test_hints_give_data_parallelism_and_a_mesh(world):
    graph, feeds = transformer()
    replicas = gs.shard(graph, nproc=2, hints={"tokens": 0})
    assert shapes(replicas, "up0") == [(16, 48)] * 2
    assert (count(replicas.graphs[0])["HcomAllReduce"], count(replicas.graphs[0])["HcomAllGather"]) == (0, 1)
    assert_agrees(graph, replicas, feeds, world(2).run)
    with pytest.raises(gs.FeedError, match="must divide by 2, but it is 3"):
        world(2).run(replicas, {"tokens": feeds["tokens"][:3]})

    mesh = gs.shard(graph, mesh={"dp": 2, "tp": 2}, hints={"tokens": {"dp": 0}})
    assert dict(mesh.graphs[0].groups) == {"dp": ((0, 2), (1, 3)), "tp": ((0, 1), (2, 3))}
    assert shapes(mesh, "Gelu_0") == [("batch/2", 5, 24)] * 4
    assert_agrees(graph, mesh, feeds, world(4).run)


def test_hints_pin_weights():
    graph, feeds = transformer()
    program = gs.shard(graph, nproc=2, hints={"table": "replicated", "up1": 0})
    assert (shapes(program, "table"), shapes(program, "up1")) == ([(64, 16)] * 2, [(8, 48)] * 2)
    assert_agrees(graph, program, feeds)


def test_the_plan_tells_splits_bytes_memory_and_what_is_gathered():
    function = lambda x: ops.DynamicQuant(ops.Relu(x @ np.ones((64, 64), np.float32)).named("h")).scale  # noqa: E731
    plan = " ".join(str(gs.shard(graph_of(function, [np.ones((2, 64), "f4")]), nproc=3)).split())
    assert "Const_0 float32[64, 64] split on dimension 1: 0:22, 22:43, 43:64" in plan
    assert "HcomAllGather_0 float32[2, 22] 176 B gathers h: DynamicQuant has no rule for splitting" in plan
    assert "rank 0 5.5 KiB of weights 0 B of variables 34% of one device's" in plan


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"nproc": 0}, "nproc must be"),
        ({"nproc": 2, "hints": {"token": 0}}, "did you mean 'tokens'"),
        ({"nproc": 2, "hints": {"tokens": 2}}, r"a dimension of int64\[batch, 5\]"),
        ({"nproc": 2, "hints": {"q0": 1}}, "without cutting a head"),
        ({"nproc": 3, "mesh": {"dp": 2}}, "has 2 ranks, but nproc is 3"),
        ({"mesh": {"dp": 2, "tp": 2}, "hints": {"tokens": 0}}, "must name its axis"),
        ({"mesh": {"dp": 2, "tp": 2}, "hints": {"tokens": {"dp": 0, "tp": 0}}}, "two axes"),
        ({"mesh": {WORLD: 2, "dp": 2}}, "has all 4; give the axis another name"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(gs.GraphSDKError, match=message):
        gs.shard(transformer(heads=1, kv_heads=1)[0], **arguments)


def test_the_plan_says_when_an_unknown_rank_prevents_a_split():
    graph = graph_of(lambda x: x @ np.ones((8, 8)), [np.ones(1)], lambda *_: None)
    assert "not split: what depends on the input 'x0'" in str(gs.shard(graph, nproc=2))


def test_only_single_device_graphs_are_sharded_and_a_program_knows_its_size(world):
    with pytest.raises(gs.GraphError, match="already communicates"):
        gs.shard(graph_of(lambda x: ops.HcomAllReduce(x, "sum", WORLD), [np.ones(2)]), nproc=2)
    with pytest.raises(gs.GraphError, match="for 3 ranks, not 2"):
        world(2).run(gs.shard(transformer()[0], nproc=3))


def test_the_command_writes_graphs_that_check_and_run(world, capsys):
    graph, feeds = transformer(vocabulary=5000)
    assert (
        main(["shard", str(graph.save("g.pbtxt")), "--mesh", "dp=2,tp=2", "--hint", "tokens=dp:0", "--out", "out"]) == 0
    )
    assert "split on dimension 0 over tp: 0:2500, 2500:5000" in capsys.readouterr().out
    assert_agrees(graph, [gs.load(f"out/rank{rank}.pbtxt") for rank in range(4)], feeds, world(4).run)
    assert len(list(Path("out").iterdir())) == 4 + 2


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_operator_with_every_dimension_of_every_input_split(case):
    arrays = case.arrays(0, case.dtypes[0])
    graph, expected = graph_of(case.function, arrays), case.reference(*map(widened, arrays))
    for name, array in feed_of(arrays).items():
        for dim in (dim for dim, size in enumerate(array.shape) if size > 1):
            program = gs.shard(graph, nproc=3, hints={name: dim})
            assert gs.check(program) == []
            for results in gs.simulate(program, feed_of(arrays)):
                for got, want in zip(
                    results, expected if isinstance(expected, tuple | list) else [expected], strict=True
                ):
                    assert_close(got, want)


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.slow
def test_random_graphs(world, size):
    reduced = 0
    for seed in range(100 * size, 100 * size + 100):
        made = RandomGraph(seed)
        hints = made.pick(
            {}, {}, {"x": 0}, {"x": made.pick(1, 2)}, {made.graph.outputs[0].node.name: made.pick(0, "replicated")}
        )
        world_shape = {"nproc": size, "hints": hints}
        if size == 4 and seed % 2:
            world_shape = {"mesh": {"a": 2, "b": 2}, "hints": {name: {"a": hint} for name, hint in hints.items()}}
        try:
            program = gs.shard(made.graph, **world_shape)
        except gs.GraphError as error:
            assert hints and "cannot be followed" in str(error), seed
            continue
        reduced += count(program.graphs[0])["HcomAllReduce"] > 0
        assert_agrees(made.graph, program, made.feeds, world(size).run if seed % 5 == 0 else gs.simulate)
    assert reduced > 30


def test_programs_that_share_variables_must_split_them_alike(world, own_name):
    def graph(function):
        b = gs.GraphBuilder()
        return b.build_and_reset([function(b.create_variable(np.arange(16.0).reshape(4, 4), name=own_name("w")))])

    def on_mesh(axis):
        return gs.shard(graph(lambda w: ops.Assign(w, w * 2)), mesh={"a": 2, "b": 2}, hints={own_name("w"): {axis: 0}})

    world(4).run(doubling := on_mesh("a"))
    for (got,) in world(4).run(gs.shard(graph(ops.Neg), like=doubling)):
        assert_close(got, np.arange(16.0).reshape(4, 4) * -2)
    b = gs.GraphBuilder()
    own_rows = world(4).run(b.build_and_reset([b.create_variable(np.zeros((2, 4)), name=own_name("w"))]))
    assert [rows[0, 0] for (rows,) in own_rows] == [0, 0, 16, 16]
    with pytest.raises(gs.GraphError, match="held as another graph split it .* like="):
        world(4).run(on_mesh("b"))  # Its parts have the same shapes.
    with pytest.raises(gs.ConfigError, match="as shard gave it"):
        gs.shard(graph(ops.Neg), like=gs.Program(doubling.graphs))


def test_an_axis_that_is_the_whole_world_may_have_its_name():
    graph, feeds = transformer()
    assert_agrees(graph, gs.shard(graph, mesh={WORLD: 2, "dp": 1}), feeds)


SPLIT_SUMS = {
    "ReduceSum": (lambda x: ops.ReduceSum(x, [0]), 1),
    "ReduceMean": (lambda x: ops.ReduceMean(x, [0]), 1 / 4),
    "UnsortedSegmentSum": (lambda x: ops.UnsortedSegmentSum(x, [0, 0, 0, 0], 1)[0], 1),
    "MatMul": (lambda x: ops.MatMul(x[None], np.ones((4, 1), np.float16), np.zeros(1, np.float16))[0, 0], 1),
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", SPLIT_SUMS)
def test_the_parts_of_a_half_precision_sum_neither_overflow_nor_round(name, engine):
    function, factor = SPLIT_SUMS[name]
    overflowing, cancelling = np.float16([60000, 60000, -60000, -59008]), np.array([256, 1, -256, 1], bfloat16)
    for x, total in [(overflowing, 992), (cancelling, 2)][: 1 if name == "MatMul" else 2]:
        program = gs.shard(graph_of(function, [x]), nproc=2, hints={"x0": 0})
        for results in gs.simulate(program, {"x0": x}, engine=engine):
            assert_same_bits(results, [np.array(total * factor, x.dtype)])


@pytest.mark.parametrize("name", SPLIT_SUMS)
def test_a_split_half_precision_sum_has_the_same_bits_in_fixed_point(name):
    x = np.float16([0.3, -1.7, 2.1, 0.011])
    graph = graph_of(lambda x: SPLIT_SUMS[name][0](x * x * 0.37), [x])
    split = gs.fixed_point(gs.shard(graph, nproc=2, hints={"x0": 0}), 8)
    assert_same_bits(gs.simulate(split, {"x0": x})[0], gs.simulate(gs.fixed_point(graph, 8), {"x0": x})[0])


UP, DOWN = np.arange(32.0).reshape(4, 8), np.arange(16.0).reshape(8, 2)


@pytest.mark.parametrize("size", ["k", -1])
@pytest.mark.parametrize("hints", [None, {"x0": 0}])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, one: (x @ UP * ops.Sigmoid(one)[None]) @ DOWN,
        lambda x, one: (x @ UP * one[:, None]) @ DOWN,
        lambda x, one: (x @ UP * ops.BroadcastTo(one, [8])) @ DOWN,
        lambda x, one: x[:, None] @ (one[:, None, None] * UP),
        lambda x, one: ops.Scatter(x, ops.Cast(one, dst_type=gs.DataType.DT_INT64), x[:, :2] * 3, axis=1),
    ],
    ids=["columns", "rows", "BroadcastTo", "batch of a product", "Scatter's one index"],
)
def test_a_size_that_may_only_broadcast_is_not_cut(function, hints, size):
    arrays = [np.arange(8.0).reshape(2, 4), np.array([2.0])]
    graph = graph_of(function, arrays, lambda index, _: [["n", 4], [size]][index])
    assert_agrees(graph, gs.shard(graph, nproc=2, hints=hints), feed_of(arrays))


def test_saving_fewer_ranks_over_more_leaves_no_stale_rank():
    graph = graph_of(lambda x: x @ np.ones((8, 32)), [np.ones((2, 8))])
    gs.shard(graph, nproc=11).save("ranks")
    graph.save("ranks/rank_whole.pbtxt")
    gs.shard(graph, nproc=2).save("ranks")
    assert sorted(path.name for path in Path("ranks").iterdir()) == ["rank0.pbtxt", "rank1.pbtxt", "rank_whole.pbtxt"]


def test_layers_share_the_nodes_that_compute_their_sizes():
    def shape_nodes(layer_count):
        b = gs.GraphBuilder()
        x = b.create_input(0, name="x", shape=["batch", 32])
        for _ in range(layer_count):
            hidden = ops.Reshape(x @ b.create_const(np.ones((32, 64), np.float32)), ["batch", 1, 64])
            x = ops.Squeeze(hidden @ b.create_const(np.ones((64, 32), np.float32)), axis=[1])
        return sum(node.op is ops.Shape for node in gs.shard(b.build_and_reset([x]), nproc=2).graphs[0].nodes)

    assert shape_nodes(3) == shape_nodes(1) > 0


def test_a_bias_that_layers_share_does_not_bind_their_splits():
    rng = np.random.default_rng(0)
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[2, 32])
    bias = b.create_const(rng.standard_normal(32, np.float32))
    for _ in range(4):
        x = ops.Tanh(ops.MatMul(x, rng.standard_normal((32, 32), np.float32) / 6, bias))
    graph = b.build_and_reset([x])
    program = gs.shard(graph, nproc=2)
    assert [node.op for node in program.graphs[0].nodes if node.traits.collective] == [ops.HcomAllReduce] * 2
    feeds = {"x": rng.standard_normal((2, 32))}
    np.testing.assert_allclose(gs.simulate(program, feeds)[1][0], gs.simulate(graph, feeds)[0][0], atol=1e-5)


@pytest.mark.parametrize("step_count", [None, *range(8, 14)])
def test_two_partial_sums_are_never_multiplied(step_count):
    """An all-reduce may wait for linear steps that shrink its input. With None, one partial sum is squared."""
    rng = np.random.default_rng(0)
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[1, 4, 3, 3])
    filters = [b.create_const(rng.standard_normal((4, 4, 1, 1), np.float32), name=name) for name in ("v", "w")]
    first, second = (ops.Conv2D(x, own, strides=[1] * 4, pads=[0] * 4, data_format="NCHW") for own in filters)
    for _ in range(step_count or 0):
        first = -first
    products = [first * first, second * second] if step_count is None else [first * second]
    graph = b.build_and_reset([ops.ReduceSum(ops.ReduceSum(product, [3]), [2]) for product in products])
    program = gs.shard(graph, nproc=2, hints={"v": 1, "w": 1})
    assert gs.compare(graph, program, {"x": rng.standard_normal((1, 4, 3, 3))})


def test_a_partial_sum_is_joined_before_a_cast_in_which_it_would_overflow():
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[1, 2, 2, 2])
    filter = b.create_const(np.float32([1e5, 1 - 1e5]).reshape(1, 2, 1, 1), name="w")
    y = ops.Conv2D(x, filter, strides=[1] * 4, pads=[0] * 4, data_format="NCHW")
    graph = b.build_and_reset([ops.ReduceSum(ops.Cast(y, dst_type=gs.DataType.DT_FLOAT16), [2, 3])])
    for (total,) in gs.simulate(gs.shard(graph, nproc=2, hints={"w": 1}), {"x": np.ones((1, 2, 2, 2))}):
        assert total.tolist() == [[4]]

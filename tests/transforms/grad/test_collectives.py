"""Through collectives, the gradient is that of the single-device program, which torch differentiates here."""

import numpy as np
import pytest
import torch
from random_graphs import RandomGraph
from support import WORLD, assert_close, feed_of, gradients_of, graph_of

import graphsdk as gs
from graphsdk import DataType, ops, training
from graphsdk.builder import draft_of

each_size = pytest.mark.parametrize("size", [2, 3])
pytestmark = pytest.mark.filterwarnings("error::graphsdk.CheckWarning")


def normal(seed, *shapes):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape) for shape in shapes]


def by_torch(function, arrays):
    inputs = [torch.tensor(array, requires_grad=True) for array in arrays]
    return [dx.numpy() for dx in torch.autograd.grad(function(*inputs), inputs, materialize_grads=True)]


def inputs_of(b, arrays, replicated):
    return [
        b.create_input(at, name=f"x{at}", data_type=DataType.DT_DOUBLE, shape=array.shape, replicated=promise)
        for at, (array, promise) in enumerate(zip(arrays, replicated, strict=True))
    ]


def total(x):
    return ops.ReduceSum(x, [], noop_with_empty_axes=False)


def assert_parts(results, expected):
    for own, wanted in zip(results, expected, strict=True):
        for got, want in zip(own, wanted, strict=True):
            assert_close(got, want, 100)


MLP = normal(0, (6, 4), (4, 6), (6, 4), (4,), (6, 4))  # x, up, down, bias, target


def mlp_in_torch(x, up, down, bias, target):
    for _ in range(2):
        x = x + torch.tanh(x @ up) @ down + bias
    return (x - target).square().mean()


def mlp(x, up, down, bias, target, group=None, is_fused=False):
    for _ in range(2):
        hidden = ops.Tanh(x @ up)
        if is_fused:
            x = x + ops.MatmulAllReduce(hidden, down, group=group) + bias
        else:
            x = x + (ops.HcomAllReduce(hidden @ down, "sum", group) if group else hidden @ down) + bias
    return ops.MseLoss(x, target)


def parts_of(arrays, tp=(0, 1), dp=(0, 1)):
    """Of the MLP's arrays, what a rank has that is at this place among this many, on each axis."""
    x, up, down, bias, target = arrays
    x, target = (np.split(rows, dp[1])[dp[0]] for rows in (x, target))
    return [x, np.split(up, tp[1], 1)[tp[0]], np.split(down, tp[1])[tp[0]], bias, target]


@each_size
@pytest.mark.parametrize("is_declared", [True, False])
@pytest.mark.parametrize("is_fused", [True, False])
def test_tensor_parallelism(world, size, is_declared, is_fused):
    b, own = gs.GraphBuilder(), [parts_of(MLP, tp=(rank, size)) for rank in range(size)]
    xs = inputs_of(b, own[0], [is_declared, False, False, is_declared, is_declared])
    graph = b.build_and_reset(gs.grad(mlp(*xs, WORLD, is_fused), xs))
    expected = [parts_of(by_torch(mlp_in_torch, MLP), tp=(rank, size)) for rank in range(size)]
    assert_parts(world(size).run(graph, list(map(feed_of, own))), expected)
    assert sum(node.op.name.endswith("AllReduce") for node in graph.nodes) == 4  # one for each layer and direction


@each_size
@pytest.mark.parametrize("is_reduced", [True, False])
def test_data_parallelism(world, size, is_reduced):
    b, own = gs.GraphBuilder(), [parts_of(MLP, dp=(rank, size)) for rank in range(size)]
    xs = inputs_of(b, own[0], [False, True, True, True, False])
    loss = mlp(*xs) / ops.HcomRankSize(b, WORLD)
    grads = gs.grad(ops.HcomAllReduce(loss, "sum", WORLD), xs) if is_reduced else gs.grad(loss, xs, sum_over=WORLD)
    expected = [parts_of(by_torch(mlp_in_torch, MLP), dp=(rank, size)) for rank in range(size)]
    assert_parts(world(size).run(b.build_and_reset(grads), list(map(feed_of, own))), expected)


@pytest.mark.parametrize("over", ["dp", WORLD])
def test_both_at_once(world, over):
    b, places = gs.GraphBuilder(), [{"tp": (rank % 2, 2), "dp": (rank // 2, 2)} for rank in range(4)]
    tp, dp = b.create_group("tp", [[0, 1], [2, 3]]), b.create_group("dp", [[0, 2], [1, 3]])
    xs = inputs_of(b, parts_of(MLP, **places[0]), [tp, dp, dp, True, tp])
    loss = ops.HcomAllReduce(mlp(*xs, tp) * (0.5 if over == dp else 0.25), "sum", over)
    graph = b.build_and_reset(gs.grad(loss, xs))
    results = world(4).run(gs.load(graph.save("g.pbtxt")), [feed_of(parts_of(MLP, **place)) for place in places])
    assert_parts(results, [parts_of(by_torch(mlp_in_torch, MLP), **place) for place in places])


def uneven_exchange(x, rank, size):
    """Rank r gets the first r + 1 elements of everybody's, so the blocks that are sent overlap."""
    starts = [at * (rank + 1) for at in range(size)]
    return ops.HcomAllToAllV(x, range(1, size + 1), [0] * size, [rank + 1] * size, starts, WORLD)


# Each beside what it gives on one rank, from the list of all ranks' inputs.
COLLECTIVES = {
    "AllReduce": (lambda x, r, n: ops.HcomAllReduce(x, "sum", WORLD), lambda xs, r: sum(xs)),
    "AllGather": (lambda x, r, n: ops.HcomAllGather(x, n, WORLD), lambda xs, r: torch.cat(xs)),
    "ReduceScatter": (
        lambda x, r, n: ops.HcomReduceScatter(x, "sum", WORLD, n),
        lambda xs, r: sum(xs).chunk(len(xs))[r],
    ),
    "Broadcast": (lambda x, r, n: ops.HcomBroadcast([x + 1, x * 2], 2, 1, WORLD)[1], lambda xs, r: xs[1] * 2),
    "Reduce": (lambda x, r, n: ops.HcomReduce(x, 1, "sum", WORLD), lambda xs, r: sum(xs) * (r == 1)),
    "AllToAll": (
        lambda x, r, n: ops.HcomAllToAll(x, WORLD),
        lambda xs, r: torch.cat([x.chunk(len(xs))[r] for x in xs]),
    ),
    "AllToAllV": (uneven_exchange, lambda xs, r: torch.cat([x.flatten()[: r + 1] for x in xs])),
    "own slice": (lambda x, r, n: ops.HcomAllReduce(x, "sum", WORLD)[r : r + 1], lambda xs, r: sum(xs)[r : r + 1]),
}


@each_size
@pytest.mark.parametrize("name", COLLECTIVES)
def test_each_collective_to_second_order(world, size, name):
    (ours, theirs), arrays = COLLECTIVES[name], normal(1, *[(6, 2)] * size)

    def build(x, rank):
        (first,) = gs.grad(ops.HcomAllReduce(total(ops.Sin(ours(x * x, rank, size) * (rank + 1))), "sum", WORLD), [x])
        return [first, *gs.grad(first * first, [x], sum_over=WORLD)]

    xs = [torch.tensor(array, requires_grad=True) for array in arrays]
    loss = sum(torch.sin(theirs([x * x for x in xs], rank) * (rank + 1)).sum() for rank in range(size))
    first = torch.autograd.grad(loss, xs, create_graph=True, materialize_grads=True)
    second = torch.autograd.grad(sum((dx * dx).sum() for dx in first), xs, materialize_grads=True)
    graphs = [graph_of(lambda x, rank=rank: build(x, rank), arrays[:1]) for rank in range(size)]
    results = world(size).run(graphs, [{"x0": array} for array in arrays])
    assert_parts(results, [[a.detach().numpy(), b.numpy()] for a, b in zip(first, second, strict=True)])


def test_a_gathered_value_with_a_shared_loss(world):
    arrays = normal(2, (2, 3), (2, 3))
    graph = graph_of(gradients_of(lambda x: ops.HcomAllGather(x, 2, WORLD)), arrays[:1], lambda *_: ["rows", 3])
    assert_parts(world(2).run(graph, [{"x0": x} for x in arrays]), [[np.cos(x)] for x in arrays])


def test_a_value_whose_shape_alone_reaches_y_is_not_taken_for_replicated():
    def build(x):
        return gs.grad(ops.HcomAllReduce(x * x, "sum", WORLD) / ops.Shape(x)[0] + ops.ZerosLike(x), [x])

    assert_parts(gs.simulate(graph_of(build, [np.ones(2)]), [{"x0": [1, 2]}, {"x0": [3, 4]}]), [[[1, 2]], [[3, 4]]])


def test_a_pipeline_of_stages_that_are_tensor_parallel(world):
    x, up, down, bias, target = MLP
    graphs = []
    for rank in range(4):
        b = gs.GraphBuilder()
        tp, own = b.create_group("tp", [[0, 1], [2, 3]]), parts_of(MLP, tp=(rank % 2, 2))
        weights = [
            b.create_variable(array, name=f"pipeline {at}", replicated=tp if at == 3 else False)
            for at, array in enumerate(own[1:4], 1)
        ]
        h = b.create_const(x) if rank < 2 else ops.HcomReceive(b, WORLD, 0, rank - 2, x.shape, DataType.DT_DOUBLE)
        h = h + ops.HcomAllReduce(ops.Tanh(h @ weights[0]) @ weights[1], "sum", tp) + weights[2]
        end = ops.HcomSend(h, WORLD, 0, rank + 2) if rank < 2 else ops.MseLoss(h, target)
        step = training.minimize(end, training.SGD(0.0), clip_norm=1e9)
        graphs.append(b.build_and_reset([*step.gradients, step.grad_norm]))

    def stages(*weights):
        h = torch.tensor(x)
        for own_up, own_down, own_bias in (weights[:3], weights[3:]):
            h = h + torch.tanh(h @ own_up) @ own_down + own_bias
        return (h - torch.tensor(target)).square().mean()

    grads = by_torch(stages, [up, down, bias] * 2)
    norm = np.sqrt(sum(np.square(dx).sum() for dx in grads))
    expected = [[*parts_of([x, *grads[rank // 2 * 3 :][:3], x], (rank % 2, 2))[1:4], norm] for rank in range(4)]
    assert_parts(world(4).run(graphs), expected)


def test_a_loss_that_cannot_be_shared_is_refused_at_once():
    x = gs.GraphBuilder().create_input(0, shape=[4])
    with pytest.raises(gs.GraphError, match="y differs .* because of HcomReduceScatter_0.*sum_over="):
        gs.grad(ops.HcomReduceScatter(x, "sum", WORLD, 2), [x])


@pytest.mark.parametrize("is_communicating", [True, False])
def test_a_loss_that_turns_out_to_differ_fails_the_run(is_communicating):
    b = gs.GraphBuilder()
    x, w = b.create_input(0, name="x", shape=[]), b.create_input(1, name="w", shape=[], replicated=not is_communicating)
    graph = b.build_and_reset(gs.grad((ops.HcomAllReduce(w, "sum", WORLD) if is_communicating else w) * x, [w]))
    assert gs.simulate(graph, {"x": 3, "w": 1}, nproc=2) == [[3], [3]]
    with pytest.raises(
        gs.RunError, match=r"theirs differ: [36], [48]\. Join them with HcomAllReduce first, or pass sum_"
    ):
        gs.simulate(graph, [{"x": 3, "w": 1}, {"x": 4, "w": 1}])


def test_groups_must_form_a_grid_and_be_declared():
    b = gs.GraphBuilder()
    x = y = b.create_input(0)
    for name, ranks in (("a", [0, 1, 2]), ("b", [1, 2, 3])):
        y = ops.HcomAllReduce(y, "sum", b.create_group(name, ranks))
    with pytest.raises(gs.GraphError, match="form a grid"):
        gs.grad(y, [x])
    with pytest.raises(gs.GraphError, match="there is no group 'c'"):
        b.create_input(1, replicated="c")


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow
def test_sharding_random_graphs_with_gradients(seed):
    made = RandomGraph(seed, with_gradients=True)
    (expected,) = gs.simulate(made.graph, made.feeds)
    for size, hints in ((2, None), (3, None), (2 + seed % 2, {"x": 0})):
        assert_parts(gs.simulate(gs.shard(made.graph, nproc=size, hints=hints), made.feeds), [expected] * size)


@each_size
@pytest.mark.parametrize("hints", [None, {"x0": 0}], ids=["tp", "dp"])
def test_sharding_a_graph_with_gradients(world, size, hints):
    def build(x, target):
        weights = [draft_of(x).constant(array) for array in MLP[1:4]]
        return gs.grad(mlp(x, *weights, target), [x, *weights, target])

    arrays = [MLP[0], MLP[4]]
    program = gs.shard(graph_of(build, arrays, lambda *_: ["batch", 4]), nproc=size, hints=hints)
    assert any(node.op.name == "HcomAllReduce" for node in program.graphs[0].nodes)
    assert_parts(world(size).run(program, feed_of(arrays)), [by_torch(mlp_in_torch, MLP)] * size)


def sums_in_backward_pass(graph):
    sums = (node for node in graph.nodes if node.op in (ops.HcomAllReduce, ops.HcomReduceScatter))
    return [node for node in sums if node.provenance.gradient_of and node.type.shape]


def side_by_side(gathered, size):
    return ops.ConcatV2(ops.Split(0, gathered, size, num_split=size), -1)


@each_size
@pytest.mark.parametrize(
    ("arrange", "dim"),
    [(lambda whole, size: whole, 0), (side_by_side, 1), (lambda whole, size: ops.Reshape(whole, [6, 6]), 0)],
    ids=["rows", "columns", "reshaped"],
)
@pytest.mark.parametrize("has_penalty", [False, True])
def test_the_partial_gradient_of_a_gathered_weight_is_reduce_scattered(size, arrange, dim, has_penalty):
    x, w = normal(0, (6, 6), (6, 6))
    parts = list(zip(np.split(x, size), np.split(w, size, dim), strict=True))
    b = gs.GraphBuilder()
    own_x, own_w = inputs_of(b, parts[0], [False, False])
    whole = arrange(ops.HcomAllGather(own_w, size, WORLD), size)
    loss = ops.HcomAllReduce(total(ops.Tanh(own_x @ whole)), "sum", WORLD)
    graph = b.build_and_reset(gs.grad(loss + total(ops.Sin(whole)) if has_penalty else loss, [own_w]))

    assert [node.op for node in sums_in_backward_pass(graph)] == [ops.HcomReduceScatter]
    _, expected = by_torch(lambda x, w: torch.tanh(x @ w).sum() + has_penalty * w.sin().sum(), [x, w])
    assert_parts(gs.simulate(graph, list(map(feed_of, parts))), [[own] for own in np.split(expected, size, dim)])


def test_the_gradient_of_a_gathered_value_itself_is_whole():
    x, w = normal(0, (4, 4), (4, 4))
    parts = list(zip(np.split(x, 2), np.split(w, 2), strict=True))
    b = gs.GraphBuilder()
    own_x, own_w = inputs_of(b, parts[0], [False, False])
    whole = ops.HcomAllGather(own_w, 2, WORLD)
    graph = b.build_and_reset(gs.grad(ops.Tanh(own_x @ whole), [whole, own_w], sum_over=WORLD))
    _, expected = by_torch(lambda x, w: torch.tanh(x @ w).sum(), [x, w])
    assert_parts(gs.simulate(graph, list(map(feed_of, parts))), [[expected, own] for own in np.split(expected, 2)])


def test_a_weight_that_is_gathered_within_one_axis_of_a_mesh():
    x, w = normal(0, (8, 4), (4, 4))
    parts = [(np.split(x, 4)[rank], np.split(w, 2)[rank % 2]) for rank in range(4)]
    b = gs.GraphBuilder()
    b.create_group("shards", [[0, 1], [2, 3]])
    b.create_group("replicas", [[0, 2], [1, 3]])
    own_x, own_w = inputs_of(b, parts[0], [False, "replicas"])
    y = ops.Tanh(own_x @ ops.HcomAllGather(own_w, 2, "shards"))
    graph = b.build_and_reset(gs.grad(y, [own_w], sum_over=["shards", "replicas"]))

    summing = sums_in_backward_pass(graph)
    assert [(node.op, node.type.shape) for node in summing] == [
        (ops.HcomReduceScatter, (2, 4)),
        (ops.HcomAllReduce, (2, 4)),
    ]
    _, expected = by_torch(lambda x, w: torch.tanh(x @ w).sum(), [x, w])
    assert_parts(gs.simulate(graph, list(map(feed_of, parts))), [[own] for own in np.split(expected, 2)] * 2)

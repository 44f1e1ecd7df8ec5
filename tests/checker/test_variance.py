"""What the analysis calls equal across ranks is equal in a run, for the checker and for `grad`."""

import itertools
import random

import numpy as np
import pytest
from support import WORLD

import graphsdk as gs
from graphsdk import DataType, ops
from graphsdk.analysis.partitions import lowest_connected_rank
from graphsdk.analysis.value_numbers import WorldVariance
from graphsdk.transforms.grad.mesh import Mesh
from graphsdk.transforms.grad.sharing import Sharing

pytestmark = pytest.mark.filterwarnings("ignore::graphsdk.CheckWarning")

GRID = {"tp": [[0, 1], [2, 3]], "dp": [[0, 2], [1, 3]]}
NO_GRID = {"tp": [[0, 1], [3, 2]], "dp": [[0, 2], [1, 3]]}  # Ranks 0 and 2 have different places in "tp".
DECLARATIONS = [False, True, "tp", "dp", ["tp", "dp"]]
SIZE = 4


def builder_with(groups):
    b = gs.GraphBuilder()
    for name, rank_sets in groups.items():
        b.create_group(name, rank_sets)
    return b


def branch(function):
    b = gs.GraphBuilder()
    return b.build_and_reset([function(b.create_input(0, shape=[SIZE]))])


def random_graph(seed, groups, rank):
    """Every rank takes the same random steps. Some of the steps use a constant that depends on `rank`."""
    rng, b = random.Random(seed), builder_with(groups)
    values = [
        b.create_input(index, name=f"x{index}", shape=[SIZE], replicated=declaration)
        for index, declaration in enumerate(DECLARATIONS)
    ]
    for _ in range(14):
        x, other = rng.choice(values), rng.choice(values)
        group = rng.choice(["tp", "dp", "tp", "dp", WORLD])
        own = rng.choice([0, rank % 2, rank // 2])
        values.append(random_step(rng.randrange(13), b, x, other, group, own))
    return b.build_and_reset(values)


def random_step(kind, b, x, other, group, own):
    size = 4 if group == WORLD else 2
    steps = [
        lambda: ops.Sin(x) + other,
        lambda: x * np.float32(own + 2),
        lambda: ops.HcomAllReduce(x, "sum", group),
        lambda: ops.HcomAllReduce(x, "max", group),
        lambda: ops.ReduceSum(ops.Reshape(ops.HcomAllGather(x, size, group), [SIZE, size]), [1]),
        lambda: ops.HcomBroadcast([x], 1, 1, group)[0],
        lambda: ops.HcomReduce(x, 1, "sum", group),
        lambda: ops.HcomAllToAll(x, group),
        lambda: x + ops.Cast(ops.HcomRankId(b, group), dst_type=DataType.DT_FLOAT),
        lambda: ops.BroadcastTo(x[own : own + 1], [SIZE]),
        lambda: ops.BroadcastTo(ops.GatherV2(x, ops.Range(b.create_const(own), own + 1, 1), 0), [SIZE]),
        lambda: ops.If(ops.Cast(ops.ArgMaxV2(other, 0), dst_type=DataType.DT_BOOL), [x], 1, sine, negative)[0],
        lambda: ops.If(other, [x], 1, branch(lambda x: x * np.float32(own + 2)), sine)[0],
    ]
    sine, negative = branch(ops.Sin), branch(ops.Neg)
    return steps[kind]()


def feeds_for(seed):
    """Different data on each rank, except where an input is declared replicated."""
    rng = np.random.default_rng(seed)
    sources = [[0, 1, 2, 3], [0, 0, 0, 0], [0, 0, 2, 2], [0, 1, 0, 1], [0, 0, 0, 0]]
    arrays = rng.standard_normal((len(sources), 4, SIZE), np.float32)
    return [{f"x{index}": arrays[index, source[rank]] for index, source in enumerate(sources)} for rank in range(4)]


def pairs_equal_for_checker(graphs, index):
    world = WorldVariance(graphs, [graph.groups for graph in graphs])
    values = [graph.outputs[index] for graph in graphs]
    return {
        pair
        for pair in itertools.combinations(range(4), 2)
        if len({world.by_rank[rank].number_of[values[rank]] for rank in pair}) == 1
        and all(world.by_rank[rank].equal_among[values[rank]].unites(pair) for rank in pair)
    }


def pairs_equal_for_grad(graph, index):
    axes = Sharing(Mesh(["tp", "dp", WORLD], graph.groups), graph.nodes).of_value[graph.outputs[index]]
    return {
        pair
        for pair in itertools.combinations(range(4), 2)
        if len({lowest_connected_rank(graph.groups, sorted(axes), rank) for rank in pair}) == 1
    }


@pytest.mark.parametrize("has_one_graph", [True, False], ids=["one graph", "a graph for each rank"])
@pytest.mark.parametrize("groups", [GRID, NO_GRID], ids=["grid", "no grid"])
def test_what_the_analysis_calls_equal_is_equal(groups, has_one_graph):
    claims = 0
    for seed in range(10):
        graphs = [random_graph(seed, groups, rank) for rank in range(4)]
        if has_one_graph:
            graphs = graphs[-1:] * 4
        results = gs.simulate(graphs, feeds_for(seed))
        for index in range(len(DECLARATIONS), len(graphs[0].outputs)):
            pairs = pairs_equal_for_checker(graphs, index)
            if groups is GRID:
                for_grad = pairs_equal_for_grad(graphs[0], index)
                assert for_grad <= pairs or not has_one_graph  # The checker knows all that `grad` does.
                pairs |= for_grad
            for first, second in pairs:
                assert np.array_equal(results[first][index], results[second][index]), (seed, index, first, second)
            claims += len(pairs)
    assert claims > 150  # It would be easy to be right by calling nothing equal.


def codes(graph):
    return [finding.code for finding in gs.check(graph, 4)]


def all_reduce_if(condition, x, group):
    return ops.If(condition, [x], 1, branch(lambda x: ops.HcomAllReduce(x, "sum", group)), branch(ops.Neg))


@pytest.mark.parametrize("declaration", [["tp", "dp"], ["dp", "tp"]])
def test_a_value_is_equal_in_every_group_that_it_is_declared_for(declaration):
    for group in ("tp", "dp", WORLD):
        b = builder_with(GRID)
        x, bias = b.create_input(0, shape=[SIZE]), b.create_input(1, shape=[SIZE], replicated=declaration)
        assert set(codes(b.build_and_reset([ops.HcomAllReduce(x + bias, "sum", group)]))) == {"counted-n-times"}


def test_a_condition_that_is_reduced_along_each_axis_is_equal_everywhere():
    def reduced_over(*groups):
        b = builder_with(GRID)
        condition = b.create_input(1, shape=[])
        for group in groups:
            condition = ops.HcomAllReduce(condition, "max", group)
        return codes(b.build_and_reset(all_reduce_if(condition, b.create_input(0, shape=[SIZE]), WORLD)))

    assert reduced_over("tp", "dp") == []
    assert reduced_over("tp") == reduced_over("dp", "dp") == ["divergent-condition"]


def test_groups_connect_ranks_whatever_their_numbers():
    groups = {"tp": ((0, 3), (1, 2)), "dp": ((0, 2), (3, 1))}
    assert [lowest_connected_rank(groups, ["tp", "dp"], rank) for rank in range(5)] == [0, 0, 0, 0, 4]
    assert [lowest_connected_rank(groups, ["tp"], rank) for rank in range(5)] == [0, 1, 1, 0, 4]


def own_rows(b, w, rank):
    return ops.GatherV2(w, ops.Range(b.create_const(2 * rank), 2 * rank + 2, 1), 0)


def scaled_in_a_branch(b, w, rank):
    return ops.If(w, [w], 1, branch(lambda x: x * np.float32(rank + 1)), branch(ops.Neg))[0]


@pytest.mark.parametrize(
    ("own_part", "feeds", "expected"),
    [
        (own_rows, [[1, 2], [30, 40]], [1, 2, 30, 40]),
        (scaled_in_a_branch, [[1, 2, 3, 4], [10, 20, 30, 40]], [21, 42, 63, 84]),
    ],
)
def test_the_gradient_of_a_replicated_weight_that_each_rank_uses_in_its_own_way(own_part, feeds, expected):
    graphs = []
    for rank in range(2):
        b = gs.GraphBuilder()
        x = b.create_input(0, name="x", shape=[len(feeds[0])])
        w = b.create_variable(np.ones(SIZE, np.float32), replicated=True)
        graphs.append(b.build_and_reset(gs.grad(own_part(b, w, rank) * x, [w], sum_over=WORLD)))
    results = gs.simulate(graphs, [{"x": x} for x in feeds])
    assert [dw.tolist() for (dw,) in results] == [expected] * 2

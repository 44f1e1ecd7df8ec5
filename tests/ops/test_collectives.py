import numpy as np
import pytest
from support import (
    BACKENDS_BY_NAME,
    ENGINES,
    FLOATS,
    SIGNED,
    UNSIGNED,
    WORLD,
    assert_close,
    assert_same_bits,
    bfloat16,
    feed_of,
    graph_of,
    random_array,
    widened,
)

import graphsdk as gs
from graphsdk import DataType, ops

REDUCTIONS = {"sum": np.sum, "max": np.max, "min": np.min, "prod": np.prod}


@pytest.fixture(params=BACKENDS_BY_NAME)
def world(request, shared_executors):
    """Every test here runs on both transports, and in the native engine."""
    return lambda size: shared_executors(size, **BACKENDS_BY_NAME[request.param])


@pytest.fixture(params=[1, 2, 3, 4])
def ranks(request, world):
    return world(request.param)


def arrays_for(ranks, shape, dtype):
    return [random_array(np.random.default_rng(rank), shape, dtype) for rank in range(ranks.world_size)]


def run_both_ways(ranks, graphs, feeds):
    results = ranks.run(graphs, feeds)
    for real, simulated in zip(results, gs.simulate(graphs, feeds, ranks.world_size), strict=True):
        assert_same_bits(real, simulated)
    return results


def run_function(ranks, function, arrays):
    return run_both_ways(ranks, graph_of(function, arrays[:1]), [{"x0": array} for array in arrays])


@pytest.mark.parametrize("dtype", FLOATS + SIGNED)
@pytest.mark.parametrize("width", [5, 0, 20011], ids=["small", "empty", "large"])
def test_reductions(ranks, dtype, width):
    size = ranks.world_size
    arrays = arrays_for(ranks, (2 * size, width), dtype)

    def reduce_every_way(x):
        return [
            result
            for how in REDUCTIONS
            for result in (
                ops.HcomAllReduce(x, how, WORLD),
                ops.HcomReduceScatter(x, how, WORLD, size),
                ops.HcomReduce(x, size - 1, how, WORLD),
            )
        ]

    results = run_function(ranks, reduce_every_way, arrays)
    for at, function in enumerate(REDUCTIONS.values()):
        whole = function(
            list(map(widened, arrays)), 0, **({"dtype": dtype} if dtype in SIGNED and at in (0, 3) else {})
        )
        for rank, own in enumerate(results):
            everywhere, block, on_root = own[3 * at : 3 * at + 3]
            assert everywhere.dtype == block.dtype == on_root.dtype == dtype
            assert_close(everywhere, whole)
            assert_same_bits([everywhere, block], [results[0][3 * at], everywhere[2 * rank : 2 * rank + 2]])
            assert_same_bits([on_root], [everywhere if rank == size - 1 else np.zeros_like(everywhere)])


@pytest.mark.parametrize("dtype", FLOATS + SIGNED + UNSIGNED)
@pytest.mark.parametrize("width", [3, 0])
def test_moves(ranks, dtype, width):
    size = ranks.world_size
    arrays = arrays_for(ranks, (size, width), dtype)

    def move(x):
        copies = ops.HcomBroadcast([x, x[0]], 2, size - 1, WORLD)
        return [ops.HcomAllGather(x, size, WORLD), *copies, ops.HcomAllToAll(x, WORLD)]

    for rank, results in enumerate(run_function(ranks, move, arrays)):
        assert_same_bits(results, [np.concatenate(arrays), arrays[-1], arrays[-1][0], np.stack(arrays)[:, rank]])


@pytest.mark.slow
def test_payloads_of_many_chunks_and_results_that_outlive_later_runs(ranks):
    size = ranks.world_size
    arrays = arrays_for(ranks, (size, 700_001), np.int32)

    def move(x):
        first = ops.HcomAllReduce(x, "sum", WORLD)
        return [
            first,
            ops.HcomAllReduce(x + 1, "max", WORLD),
            *ops.HcomBroadcast([x, -x], 2, 0, WORLD),
            ops.HcomAllToAll(x, WORLD),
        ]

    for rank, results in enumerate(run_function(ranks, move, arrays)):
        assert_same_bits(
            results, [sum(arrays), np.max(arrays, 0) + 1, arrays[0], -arrays[0], np.stack(arrays)[:, rank]]
        )


def test_a_view_is_reduced_as_its_elements(ranks):
    arrays = arrays_for(ranks, (4, 6), np.float32)
    function = lambda x: [ops.HcomAllReduce(v, "sum", WORLD, 0) for v in (x[:, 1:3], x[0, 0])] + [x]  # noqa: E731
    for own, (columns, scalar, after) in zip(arrays, run_function(ranks, function, arrays), strict=True):
        assert_close(columns, np.sum(arrays, 0)[:, 1:3])
        assert_close(scalar, np.sum(arrays, 0)[0, 0])
        assert_same_bits([after], [own])


def test_max_and_min_pass_nan_on_from_any_rank(world):
    arrays = [np.float32([np.nan, 1]), np.float32([2, np.nan])]
    results = run_function(world(2), lambda x: [ops.HcomAllReduce(x, how, WORLD) for how in ("max", "min")], arrays)
    assert np.isnan(results).all()


def test_half_sums_are_rounded_once(world):
    arrays = [np.float16([value]) for value in (60000, 60000, -60000)]
    assert np.unique(run_function(world(3), lambda x: ops.HcomAllReduce(x, "sum", WORLD), arrays)).tolist() == [60000]


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.uint16])
def test_all_to_all_v_with_gaps_and_empty_blocks(ranks, dtype):
    size = ranks.world_size
    counts = np.random.default_rng(size).integers(0, 4, (size, size))
    counts[:, -1] *= size == 1
    data, starts = arrays_for(ranks, (size, 4), dtype), np.arange(size) * 4
    lists = [[data[r], counts[r], starts, counts[:, r], starts[::-1]] for r in range(size)]
    graph = graph_of(lambda *x: ops.HcomAllToAllV(*x, WORLD), lists[0])
    for rank, (got,) in enumerate(run_both_ways(ranks, graph, list(map(feed_of, lists)))):
        want = np.zeros(starts[-1] + counts[0, rank], dtype)
        for source, start in enumerate(starts[::-1]):
            want[start : start + counts[source, rank]] = data[source][rank, : counts[source, rank]]
        assert_same_bits([got], [want])


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.int16, np.uint64])
@pytest.mark.parametrize("shape", [(2, 3), (0,), ()])
def test_a_ring_of_sends(world, dtype, shape):
    arrays, graphs = arrays_for(world(3), shape, dtype), []
    for rank in range(3):
        b = gs.GraphBuilder()
        x = b.create_input(0, name="x0", data_type=dtype, shape=shape)
        sent = rank == 0 and ops.HcomSend(x, WORLD, 7, 1)
        with gs.control_dependency_scope([sent] if rank == 0 else []):
            y = ops.HcomReceive(b, WORLD, 7, (rank - 1) % 3, shape, x.data_type)
        if rank:
            ops.HcomSend(x, WORLD, 7, (rank + 1) % 3)
        graphs.append(b.build_and_reset([y]))
    for rank, results in enumerate(run_both_ways(world(3), graphs, [{"x0": array} for array in arrays])):
        assert_same_bits(results, [arrays[rank - 1]])


def test_ranks_count_within_their_group_which_a_dump_keeps(world):
    b = gs.GraphBuilder()
    group, x = b.create_group("pairs", [[3, 0], [1, 2]]), b.create_input(0, name="x", shape=[1])
    outputs = [ops.HcomAllGather(x, 2, group), *ops.HcomBroadcast([x], 1, 0, group), ops.HcomAllReduce(x, "sum", group)]
    graph = gs.load(b.build_and_reset(outputs).save("g.pbtxt"))
    results = run_both_ways(world(4), graph, [{"x": [10.0**rank]} for rank in range(4)])
    outer, inner = [[1000, 1], [1000], [1001]], [[10, 100], [10], [110]]
    assert [[a.tolist() for a in own] for own in results] == [outer, inner, inner, outer]


def test_a_rank_outside_every_group_goes_its_own_way(world):
    b = gs.GraphBuilder()
    paired = b.build_and_reset([ops.HcomAllReduce(b.create_input(0, name="x"), "sum", b.create_group("pair", [0, 2]))])
    alone = b.build_and_reset([-b.create_input(0, name="x")])
    results = run_both_ways(world(3), [paired, alone, paired], [{"x": value} for value in (1.0, 2.0, 4.0)])
    assert np.ravel(results).tolist() == [5, -2, 5]


@pytest.mark.parametrize("dtype", [np.float16, bfloat16, np.float32])
def test_matmul_all_reduce_counts_bias_on_each_rank(world, dtype):
    rng = np.random.default_rng(0)
    lists = [[random_array(rng, s, dtype) for s in [(2, 3, 8), (5, 8), (5,), (2, 3, 5)]] for _ in range(2)]
    graph = graph_of(lambda *x: ops.MatmulAllReduce(*x, group=WORLD, is_trans_b=True), lists[0])
    want = sum(a @ w.T + bias + x3 for a, w, bias, x3 in (map(widened, own) for own in lists))
    for (got,) in run_both_ways(world(2), graph, list(map(feed_of, lists))):
        assert_close(got, want, scale=4)  # Each rank's part is rounded too.


def test_matmul_all_reduce_in_int8(world):
    rng = np.random.default_rng(0)
    specs = [((3, 8), np.int8), ((8, 5), np.int8), ((5,), np.int32), ((5,), np.float32), ((3,), np.float32)]
    lists = [[np.abs(random_array(rng, *spec)) for spec in specs] for _ in range(2)]
    graph = graph_of(
        lambda a, w, c, s, t: ops.MatmulAllReduce(a, w, c, dequant_scale=s, pertoken_scale=t, group=WORLD), lists[0]
    )
    want = sum((a.astype(float) @ w + bias) * scale * per_token[:, None] for a, w, bias, scale, per_token in lists)
    for (got,) in run_both_ways(world(2), graph, list(map(feed_of, lists))):
        assert got.dtype == np.float16
        assert_close(got, want)


def messages(executor, graphs, feeds):
    profile = gs.Profile()
    results = executor.run(graphs, feeds, profile=profile)
    counts = [sum(s.op == "HcomAllReduce" for s in profile._spans if s.rank == r) for r in range(executor.world_size)]
    assert len(set(counts)) == 1
    return counts[0], results


@pytest.mark.parametrize(
    ("hints", "count"),
    [([(1, -1)] * 6, 1), ([(0, -1)] * 6, 6), ([(2, 0), (2, 1)] * 3, 2), ([(1, -1), (1, -1), (0, -1)] * 2, 4)],
)
def test_fusion_batches_and_changes_no_bit(world, hints, count):
    feeds = [{"x0": array} for array in arrays_for(world(3), (6, 7), np.float16)]

    def graph(hints):
        function = lambda x: [ops.HcomAllReduce(x[i, : i + 1], "sum", WORLD, *h) * 3 for i, h in enumerate(hints)]  # noqa: E731
        return graph_of(function, [feeds[0]["x0"]])

    sent, results = messages(world(3), graph(hints), feeds)
    assert sent == count
    for own, plain in zip(results, world(3).run(graph([(0, -1)] * 6), feeds), strict=True):
        assert_same_bits(own, plain)


def test_ranks_batch_alike_even_when_only_one_has_a_dependency(world):
    def graph(is_chained):
        b = gs.GraphBuilder()
        x = b.create_input(0, name="x", shape=[2])
        first = ops.HcomAllReduce(x, "sum", WORLD)
        second = ops.HcomAllReduce(first * x if is_chained else x, "sum", WORLD)
        return b.build_and_reset([first, second, ops.HcomAllReduce(x * x, "sum", WORLD)])

    sent, results = messages(world(2), [graph(True), graph(False)], [{"x": [1, 2]}, {"x": [10, 20]}])
    assert sent == 2
    assert np.array(results).tolist() == [[[11, 22], [21, 64], [101, 404]]] * 2


def branch(function, **input):
    b = gs.GraphBuilder("branch")
    return b.build_and_reset(function(b.create_input(0, **input)))


@pytest.mark.parametrize(
    ("cond", "is_true"), [(np.array(True), True), (np.array(0.0), False), (np.array([0]), True), (np.zeros(0), False)]
)
def test_if_follows_ges_rule_for_truth(cond, is_true):
    function = lambda c, x: ops.If(c, [x], 1, branch(lambda x: x * 2), branch(ops.Neg, shape=["n"]))  # noqa: E731
    graph = gs.load(graph_of(function, [cond, np.float32([3])]).save("g.pbtxt"))
    assert gs.simulate(graph, {"x0": cond, "x1": [3.0]})[0][0].tolist() == [6 if is_true else -3]


def test_collectives_under_a_condition(world):
    b = gs.GraphBuilder()
    cond = b.create_input(0, name="cond", data_type=DataType.DT_BOOL, shape=[], replicated=True)
    x = b.create_input(1, name="x", shape=[1])
    reduces = [branch(lambda x, how=how: ops.HcomAllReduce(x, how, WORLD)) for how in ("sum", "max")]
    graph = b.build_and_reset(ops.If(cond, [x], 1, *reduces))
    for value, want in ((True, 3), (False, 2)):
        feeds = [{"cond": value, "x": [rank + 1.0]} for rank in range(2)]
        assert np.ravel(run_both_ways(world(2), graph, feeds)).tolist() == [want, want]
    with pytest.raises(gs.CheckError, match="divergent-condition"):  # The promise of replicated=True is broken.
        world(2).run(graph, [{"cond": value, "x": [1.0]} for value in (True, False)])


def test_shapes_that_depend_on_data_are_compared_when_they_are_known(world):
    graph = graph_of(lambda n: ops.HcomAllReduce(ops.Fill(n, 1.0), "sum", WORLD), [np.array([1])])
    assert world(2).run(graph, {"x0": [3]})[1][0].tolist() == [2, 2, 2]
    with pytest.raises(gs.CheckError, match=r"float32\[3\] on rank 0 against float32\[4\] on rank 1"):
        world(2).run(graph, [{"x0": [3]}, {"x0": [4]}])


def test_fed_counts_that_do_not_fit_name_both_sides():
    lists = [[np.ones(4), np.array(c), np.array([0, 2]), np.array([1, 1]), np.array([0, 1])] for c in ([1, 2], [1, 1])]
    with pytest.raises(gs.CheckError, match="rank 0 sends 2 elements to rank 1, which expects 1"):
        gs.simulate(graph_of(lambda *x: ops.HcomAllToAllV(*x, WORLD), lists[0]), list(map(feed_of, lists)))


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.slow
def test_a_small_sum_within_a_graph_has_gloos_bits(shared_executors, size, engine, capfd):
    def function(x):
        total = ops.HcomAllReduce(x * 2, "sum", WORLD)
        return [total[0], ops.HcomAllReduce(total[:, ::2] * x[:, :2], "sum", WORLD) + 1]

    runs = np.random.default_rng(0).standard_normal((3, size, 2, 4), np.float32)
    runs[1, :, 0, 0] = 1.6e38
    graph = graph_of(function, [runs[0, 0]])
    on_shm, on_gloo = (
        [shared_executors(size, how, engine).run(graph, [{"x0": x} for x in run]) for run in runs]
        for how in ("shm", "gloo")
    )
    for got, want, run in zip(on_shm, on_gloo, runs, strict=True):
        assert_same_bits(got[-1], want[0])
        np.testing.assert_allclose(got[0][0][1:], 2 * run.sum(0, where=run < 1e9)[0, 1:], rtol=1e-5)
    assert np.isinf(on_shm[1][0][0][0]) and "Warning" not in capfd.readouterr().err

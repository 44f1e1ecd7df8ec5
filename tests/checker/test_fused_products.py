"""`check` and `compare` see in MatmulReduceScatter and AllGatherMatmul what they see in the separate operators."""

import numpy as np
import pytest
from support import WORLD

import graphsdk as gs
from graphsdk import ops, training

rng = np.random.default_rng(0)
X, UP, UP_BIAS, DOWN, BIAS = (rng.standard_normal(own, np.float32) for own in [(6, 4), (4, 8), 8, (8, 4), 4])
TWO_RANKS = {"group": WORLD, "rank_size": 2}


def codes(build):
    graphs = []
    for rank in range(2):
        b = gs.GraphBuilder()
        graphs.append(b.build_and_reset([build(b, rank)]))
    return [finding.code for finding in gs.check(graphs)]


def gathered(b, rows=2, columns=4, **options):
    x = b.create_input(0, name="x", shape=[rows, 4])
    return ops.AllGatherMatmul(x, b.create_input(1, shape=[4, columns]), **{**TWO_RANKS, **options})


def scattered(b, rows=2, depth=4, **options):
    x, w = b.create_input(0, shape=[rows, depth]), b.create_input(1, shape=[depth, 4])
    return ops.MatmulReduceScatter(x, w, **{**TWO_RANKS, **options})


def in_opposite_orders(b, rank):
    first, second = [b.create_group(name, [0, 1]) for name in "ab"][:: 1 - 2 * rank]
    return ops.MatmulReduceScatter(gathered(b, group=first).y, UP[:, :4], group=second)


def sum_under_a_condition(b, output):
    inner = gs.GraphBuilder()
    summed = inner.build_and_reset([ops.HcomAllReduce(inner.create_input(0), "max", WORLD)])
    kept = inner.build_and_reset([inner.create_input(0)])
    return ops.If(ops.Greater(output[0, 0], 0), [b.create_const(1.0)], 1, summed, kept)[0]


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda b, r: gathered(b, columns=3 + r, is_gather_out=bool(r)).y, []),
        (lambda b, r: scattered(b, depth=3 + r), []),
        (lambda b, r: gathered(b, rows=2 + r).y, ["shape-mismatch"]),
        (lambda b, r: scattered(b, rows=2 + 2 * r), ["shape-mismatch"]),
        (lambda b, r: gathered(b, rank_size=3).y, ["wrong-rank-size"]),
        (lambda b, r: scattered(b, rank_size=1), ["wrong-rank-size"]),
        (lambda b, r: scattered(b) if r else gathered(b).y, ["operator-mismatch"]),
        (lambda b, r: scattered(b) if r else b.create_const(0.0), ["missing-collective"]),
        (in_opposite_orders, ["wait-cycle"]),
        (lambda b, r: sum_under_a_condition(b, gathered(b).gather_out), []),
        (lambda b, r: sum_under_a_condition(b, gathered(b).y), ["divergent-condition"]),
    ],
)
def test_communication(build, expected):
    assert codes(build) == expected


def mlp(rank, variant):
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[3, 4])
    up, up_bias = b.create_variable(np.split(UP, 2, 1)[rank], name="up"), np.split(UP_BIAS, 2)[rank]
    down = b.create_const(np.split(DOWN, 2)[1 - rank if variant == "swapped" else rank], name="down")
    hidden = ops.AllGatherMatmul(x, up, up_bias, **TWO_RANKS).y
    hidden = ops.SoftmaxV2(hidden) if variant == "softmax" else ops.Tanh(hidden)
    bias = b.create_const(BIAS, name="bias")
    inner_bias = {"bias on each rank": bias, "bias on one rank": BIAS * (rank == 0), "halved bias": bias / 2}
    y = ops.MatmulReduceScatter(hidden, down, inner_bias.get(variant), **TWO_RANKS)
    if variant == "summed again":
        y = ops.HcomAllReduce(y, "sum", WORLD)
    if variant not in inner_bias:
        y = y + bias
    if variant == "trained":
        training.minimize(y * y, training.SGD(0.0), sum_over=WORLD)
    return b.build_and_reset([x + y])


@pytest.mark.filterwarnings("ignore::graphsdk.CheckWarning")
@pytest.mark.parametrize(
    ("variant", "found", "cause"),
    [
        ("plain", [], None),
        ("trained", [], None),
        ("bias on one rank", [], None),
        ("halved bias", [], None),
        ("bias on each rank", ["counted-n-times"], "counted-n-times"),
        ("softmax", ["split-dimension"], "split-dimension"),
        ("summed again", ["split-summed"], "split-summed"),
        ("swapped", [], "swapped-shards"),
    ],
)
def test_a_sequence_parallel_mlp(variant, found, cause):
    graphs = [mlp(rank, variant) for rank in range(2)]
    assert [finding.code for finding in gs.check(graphs)] == found
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[6, 4])
    reference = b.build_and_reset([x + (ops.Tanh(x @ UP + UP_BIAS) @ DOWN + BIAS)])
    comparison = gs.compare(reference, graphs, {"x": X}, [{"x": rows} for rows in np.split(X, 2)])
    assert (comparison.ok, comparison.code) == (cause is None, cause)


def test_layouts():
    layouts = gs.infer_layouts([mlp(rank, "plain") for rank in range(2)])
    assert [layouts[name][WORLD] for name in ("x", "AllGatherMatmul_0", "MatmulReduceScatter_0")] == [0, 1, 0]


def test_a_replicated_variable_that_only_a_fused_product_reads_must_be_equal():
    graphs = []
    for rank in range(2):
        b = gs.GraphBuilder()
        w = b.create_variable(UP + rank, name="w", replicated=True)
        graphs.append(b.build_and_reset([ops.AllGatherMatmul(X, w, **TWO_RANKS).y]))
    with pytest.raises(gs.CheckError, match="replicas-differ"):
        gs.simulate(graphs)

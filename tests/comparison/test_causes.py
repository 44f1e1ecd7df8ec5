"""`compare` names the cause of a difference, and draws nothing from a coincidence."""

import numpy as np
import pytest
from hand_written import FEEDS, MISTAKES, Layer, place_of, with_mistake
from support import WORLD, bfloat16

import graphsdk as gs
from graphsdk import DataType, ops

rng = np.random.default_rng(0)
X, WQ, WK, WV, FUSED = (
    rng.standard_normal(shape, np.float32) / 2 for shape in [(2, 6, 8), (8, 16), (8, 8), (8, 8), (8, 24)]
)


def compared(function, count=2, feeds=None, rank_feeds=None):
    """`function` gets an input, the rank and the number of ranks. With one rank it builds the reference."""
    feeds = feeds or {"x": X}

    def build(rank, ranks):
        b = gs.GraphBuilder()
        inputs = [b.create_input(i, name=name, data_type=own.dtype) for i, (name, own) in enumerate(feeds.items())]
        return b.build_and_reset([function(*inputs, rank, ranks)])

    return gs.compare(build(0, 1), [build(rank, count) for rank in range(count)], feeds, rank_feeds)


def total(x, ranks):
    return ops.HcomAllReduce(x, "sum", WORLD) if ranks > 1 else x


@pytest.mark.parametrize("fault", MISTAKES)
def test_a_mistake_in_a_layer_is_named_at_its_line(fault):
    report = gs.compare(Layer().graph, with_mistake(fault), FEEDS)
    assert (report.ok, report.code) == (False, MISTAKES[fault][1]), report
    assert place_of(fault) in str(report).splitlines()[0]
    assert str(report).endswith(f"fix: {report.remedy}")
    assert ("is missing" in str(report)) == (
        fault in ("no embedding sum", "no sum", "local mean", "local max", "slice for scatter")
    )


def test_a_cause_is_named_where_the_graphs_alone_cannot_show_it():
    b = gs.GraphBuilder()
    x, w = b.create_input(0, name="x"), b.create_input(1, name="w")
    graph = b.build_and_reset([ops.SoftmaxV2(x @ w)])
    assert gs.check(graph, 2) == []
    by_columns = gs.compare(graph, graph, {"x": X, "w": WQ}, [{"x": X, "w": part} for part in np.split(WQ, 2, 1)])
    parts = zip(np.split(X, 2, 2), np.split(WQ, 2), strict=True)
    by_rows = gs.compare(graph, graph, {"x": X, "w": WQ}, [{"x": x, "w": w} for x, w in parts])
    assert [(own.node, own.code) for own in (by_columns, by_rows)] == [
        ("SoftmaxV2_0", "split-dimension"),
        ("SoftmaxV2_0", "partial-nonlinear"),
    ]
    assert by_rows.remedy == f"all-reduce BatchMatMul_0 over '{WORLD}'"


def test_a_silenced_warning_is_still_a_cause():
    def function(x, rank, ranks):
        with gs.ignore_findings("split-dimension"):
            return ops.SoftmaxV2(x @ np.split(WQ, ranks, 1)[rank])

    assert compared(function).code == "split-dimension"


@pytest.mark.parametrize("form", ["slices", "reshape", "separate weights in the reference"])
def test_a_fused_weight_that_is_cut_across_its_parts(form):
    def function(x, rank, ranks):
        fused = x @ np.split(FUSED, ranks, 1)[rank]
        width = 8 // ranks
        if form == "reshape":
            parts = ops.Reshape(fused, [2, 6, 3, width])
            q, k, v = (parts[:, :, index] for index in range(3))
        elif form == "slices" or ranks > 1:
            q, k, v = (fused[..., start : start + width] for start in range(0, 3 * width, width))
        else:
            q, k, v = (x @ own for own in np.split(FUSED, 3, 1))
        return ops.PromptFlashAttention(q, k, v, num_heads=4 // ranks)

    assert compared(function).code == "fused-weight"


def heads_of(x, size=2):
    return ops.Transpose(ops.Reshape(x, [2, 6, -1, size]), [0, 2, 1, 3])


def test_kv_heads_that_are_repeated_in_the_wrong_order_by_hand():
    def function(x, rank, ranks):
        q, k = (heads_of(x @ np.split(w, ranks, 1)[rank]) for w in (WQ, WK))
        repeated = ops.Tile(k, [1, 2, 1, 1]) if ranks > 1 else ops.GatherV2(k, np.arange(8) // 2, 1)
        return ops.BatchMatMul(q, repeated, adj_x2=True).named("scores")

    report = compared(function)
    assert (report.code, report.node) == ("wrong-kv-head", "scores"), report
    assert "on rank 0, query head 1 meets" in str(report)


@pytest.mark.parametrize(
    ("kv_head_of", "code"), [(lambda rank: rank // 2, None), (lambda rank: rank % 2, "wrong-kv-head")]
)
def test_ranks_that_share_a_kv_head(kv_head_of, code):
    def function(x, rank, ranks):
        k, v = (x @ (w if ranks == 1 else np.split(w, 2, 1)[kv_head_of(rank)]) for w in (WK, WV))
        q = x @ np.split(WQ, ranks, 1)[rank]
        return ops.PromptFlashAttention(q, k, v, num_heads=4 // ranks, num_key_value_heads=2 if ranks == 1 else 1)

    assert compared(function, 4).code == code


def test_a_mean_of_means_over_uneven_rows():
    def function(x, rank, ranks):
        return total(ops.ReduceMean(ops.Sin(x), [0, 1]).named("mean"), ranks) / ranks

    report = compared(function, rank_feeds=[{"x": X[:, :4]}, {"x": X[:, 4:]}])
    assert (report.code, report.node) == ("mean-of-means", "mean") and "over 8, 4 elements" in str(report), report
    assert compared(function, rank_feeds=[{"x": X[:, :3]}, {"x": X[:, 3:]}]).ok


def test_a_mean_of_means_over_masked_tokens():
    def function(x, mask, rank, ranks):
        mean = ops.ReduceSum(ops.Sin(x) * mask, [0, 1]) / ops.ReduceSum(mask, [0, 1])
        return total(mean.named("mean"), ranks) / ranks

    feeds = {"x": X[..., 0], "mask": np.float32(np.arange(6) < np.array([[2], [5]]))}
    report = compared(
        function, feeds=feeds, rank_feeds=[{name: own[[r]] for name, own in feeds.items()} for r in range(2)]
    )
    assert (report.code, report.node) == ("mean-of-means", "mean") and "over 2, 5 elements" in str(report), report


def test_a_sum_of_means_is_too_large_by_the_number_of_ranks():
    halves = [{"x": half} for half in np.split(X, 2)]
    report = compared(lambda x, _, ranks: total(ops.ReduceMean(ops.Sin(x), [0, 1, 2]), ranks), rank_feeds=halves)
    assert (report.code, report.node) == ("wrong-factor", "HcomAllReduce_0") and "exactly 2 times" in str(report)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda y, ranks: ops.Tanh(y * (16 // ranks) ** -0.5), "its input x2 is 0.353553, but that of the reference's"),
        (lambda y, ranks: ops.LeakyRelu(y, negative_slope=0.1 * ranks), "its attribute negative_slope is 0.2, but"),
        (lambda y, ranks: ops.SoftmaxV2(y, axes=[ranks - 1]), "its attribute axes is"),
    ],
)
def test_a_different_attribute(function, words):
    report = compared(lambda x, rank, ranks: function(x @ np.split(WQ, ranks, 1)[rank], ranks))
    assert report.code == "different-attribute" and words in str(report), report


def test_a_different_operator():
    report = compared(lambda x, rank, ranks: (ops.Relu if ranks > 1 else ops.Gelu)(x @ np.split(WQ, ranks, 1)[rank]))
    assert (report.code, report.node) == ("different-operator", "Relu_0") and "to Gelu_0" in str(report)


def test_dropout_masks_that_are_right_but_not_the_references():
    report = compared(
        lambda x, rank, ranks: ops.Dropout(x, 7 + rank, p=0.5), rank_feeds=[{"x": own} for own in np.split(X, 2)]
    )
    assert (report.code, report.node) == ("dropout-masks", "ApplyDropout_0")


def test_a_near_tie_that_changes_the_routing():
    # Rank 0's term, 1 + 2^-8, rounds down to 1. On one device the second expert's score is 1 + 2^-7, and wins.
    tokens = np.array([[1, 2**-8, 2**-8, 0], [0.25, 0, 0.5, 0.125]], bfloat16)
    router = np.array([[1, 1], [0, 1], [0, 1], [0, -1]], bfloat16)

    def function(x, rank, ranks):
        own = slice(4 * rank // ranks, 4 * (rank + 1) // ranks)
        chosen = ops.MoeGatingTopKSoftmax(total(x[:, own] @ router[own], ranks), k=1).expert_idx
        return ops.GatherV2(X[0, :2], chosen, 0)

    report = compared(function, feeds={"x": tokens})
    assert (report.ok, report.code, report.node) == (False, "near-tie", "MoeGatingTopKSoftmax_0"), report
    assert "in 1 of 2 rows" in str(report) and "the ranks choose 0, and the reference 1" in str(report)


@pytest.mark.parametrize(
    "bystander",
    [
        lambda x, mask, ranks: ops.ReduceSum(mask, [0, 1]) * (2 // ranks),
        lambda x, mask, ranks: mask * (2.0 // ranks),
        lambda x, mask, ranks: ops.Cast(
            ops.Cast(mask, dst_type=DataType.DT_INT64) * (2 // ranks), dst_type=x.data_type
        ),
    ],
    ids=["scalar", "mask", "integers"],
)
def test_nothing_is_concluded_from_values_that_add_up_by_chance(bystander):
    def function(x, mask, rank, ranks):
        return ops.Sin(x + bystander(x, mask, ranks))

    report = compared(function, feeds={"x": X[0], "mask": np.float32(X[1] > 0)})
    assert not report.ok and "partial" not in str(report) and "all-reduce" not in str(report), report


def test_an_error_of_the_checker_gives_its_code():
    report = compared(lambda x, rank, ranks: total(x, ranks) if rank else x)
    assert (report.ok, report.code, report.node) == (False, "missing-collective", None)


def test_a_rank_with_the_wrong_part_of_a_weight():
    report = compared(lambda x, rank, ranks: ops.Tanh(x @ np.split(WQ, ranks, 1)[0]))
    assert (report.code, report.node) == ("wrong-weight", "BatchMatMul_0"), report


def test_blocks_that_are_joined_in_another_order():
    def function(x, rank, ranks):
        y = x @ np.split(WQ, ranks, 1)[rank]
        if ranks > 1:
            y = ops.ConcatV2(ops.Split(0, ops.HcomAllGather(y, 2, WORLD), 2, num_split=2)[::-1], 2)
        return ops.Cumsum(y, 2)

    report = compared(function)
    assert (report.code, report.node) == ("wrong-dimension", "HcomAllGather_0"), report


@pytest.mark.parametrize("faulty_stage", [0, 1, 2])
def test_a_fault_is_followed_back_through_the_stages_of_a_pipeline(faulty_stage):
    def layer(x, stage, slope=0.1):
        return ops.LeakyRelu(x @ (WK + stage), negative_slope=slope).named(f"activation{stage}")

    def stage_graph(stage):
        b = gs.GraphBuilder()
        x = b.create_input(0, name="x", shape=X.shape)
        x = ops.HcomReceive(b, WORLD, 0, stage - 1, X.shape, x.data_type) if stage else x
        y = layer(x, stage, 0.3 if stage == faulty_stage else 0.1)
        if stage < 2:
            ops.HcomSend(y, WORLD, 0, stage + 1)
        return b.build_and_reset([y] if stage == 2 else [])

    b = gs.GraphBuilder()
    reference = b.build_and_reset([layer(layer(layer(b.create_input(0, name="x"), 0), 1), 2)])
    report = gs.compare(reference, [stage_graph(stage) for stage in range(3)], {"x": X})
    assert (report.code, report.node) == ("different-attribute", f"activation{faulty_stage}"), report


def hidden_part(x, rank, ranks):
    return ops.Tanh(x @ np.split(WQ, ranks, 1)[rank])


def mlp_term(x, rank, ranks):
    return hidden_part(x, rank, ranks) @ np.split(WQ.T, ranks)[rank]


def test_a_mean_where_a_sum_was_due_is_no_missing_all_reduce():
    """The ranks' equal values do add up to the reference's, but they are no terms of it."""

    def mean(x, rank, ranks):
        summed = total(mlp_term(x, rank, ranks), ranks)
        return (summed / ranks).named("mean") if ranks > 1 else summed

    for finish in (lambda x, y: x + y, lambda x, y: ops.Tanh(y), lambda x, y: y):
        report = compared(lambda x, rank, ranks, finish=finish: finish(x, mean(x, rank, ranks)))
        assert (report.node, report.code) == ("mean", "wrong-factor"), report
        assert "exactly 0.5 times" in str(report) and "missing" not in str(report)


def test_a_second_all_reduce_before_a_division_is_named():
    def function(x, rank, ranks):
        mean = total(ops.ReduceMean(hidden_part(x, rank, ranks), [-1]), ranks)
        return ops.Tanh((total(mean, ranks).named("second") if ranks > 1 else mean) / ranks)

    report = compared(function)
    assert report.code in ("already-reduced", "wrong-factor") and "exactly 2 times" in str(report), report


def test_a_bias_of_which_every_rank_loads_the_first_part():
    def function(x, rank, ranks):
        bias = np.split(FUSED[0, :16], ranks)[0]
        return total(ops.Tanh(x @ np.split(WQ, ranks, 1)[rank] + bias) @ np.split(WQ.T, ranks)[rank], ranks)

    report = compared(function)
    assert (report.code, report.remedy) == ("wrong-weight", "check which part of 'Const_1' each rank loads"), report


def test_a_vocabulary_parallel_embedding_with_no_mask():
    def function(tokens, rank, ranks):
        table = np.split(WQ.T, ranks)[rank]
        own = ops.ClipByValue(tokens - rank * len(table), 0, len(table) - 1) if ranks > 1 else tokens
        return ops.Tanh(total(ops.GatherV2(table, own, 0).named("rows"), ranks))

    report = compared(function, feeds={"tokens": np.arange(12).reshape(2, 6) + 2})
    assert (report.node, report.code) == ("rows", "unmasked-lookup"), report


def test_a_fused_weight_that_an_operator_takes_apart():
    def function(x, rank, ranks):
        gated = ops.SwiGlu(x @ np.split(WQ, ranks, 1)[rank]).named("gated")
        return total(gated @ np.split(WK, ranks)[rank], ranks)

    report = compared(function)
    assert (report.node, report.code) == ("gated", "fused-weight"), report

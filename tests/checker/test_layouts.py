"""Mistakes that give wrong numbers and no hang, which the checker finds by inferring layouts."""

import warnings
import weakref

import numpy as np
import pytest
from hand_written import FEEDS, MISTAKES, place_of, with_mistake
from support import WORLD

import graphsdk as gs
from graphsdk import DataType, ops, training
from graphsdk.support.garbage import collector_paused

rng = np.random.default_rng(0)
X, UP, DOWN, GAMMA = (rng.standard_normal(shape, np.float32) for shape in [(4, 6, 8), (8, 16), (16, 8), 8])
VISIBLE = {fault: code for fault, (code, _) in MISTAKES.items() if code}


def per_rank(function, count=2, **declared):
    """`function` gets a builder, an input and the rank, which on a mesh is the place within "tp"."""
    graphs = []
    for rank in range(count):
        b = gs.GraphBuilder()
        if count == 4:
            b.create_group("tp", [[0, 1], [2, 3]])
            b.create_group("dp", [[0, 2], [1, 3]])
        result = function(b, b.create_input(0, name="x", shape=X.shape, **declared), rank % 2)
        graphs.append(b.build_and_reset() if result is None else b.build_and_reset([result]))
    return graphs


def codes(graphs, nproc=None):
    return [finding.code for finding in gs.check(graphs, nproc)]


def total(x, group=WORLD):
    return ops.HcomAllReduce(x, "sum", group)


def hidden(x, rank):
    return (x @ np.split(UP, 2, 1)[rank]).named("hidden")


def partial(x, rank):
    return (ops.Relu(hidden(x, rank)) @ np.split(DOWN, 2)[rank]).named("partial")


def own_tokens(x, rank):
    return x[:, 3 * rank : 3 * rank + 3]


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("fault", VISIBLE)
def test_a_mistake_in_a_layer_is_found_at_its_line(fault, count):
    findings = gs.check(with_mistake(fault, count))
    assert {(own.code, own.severity, *own.ranks) for own in findings} == {(VISIBLE[fault], "warning", *range(count))}
    assert place_of(fault) in findings[0].places[0]
    assert len(findings[0].evidence) <= 3


def test_a_finding_has_its_evidence_and_a_remedy():
    (finding,) = gs.check(per_rank(lambda b, x, r: total(ops.Tanh(partial(x, r)))))
    assert finding.message == f"Tanh_0 needs the whole of partial, which is only a partial sum over '{WORLD}'"
    first, second = finding.evidence
    assert first.startswith(f"BatchMatMul hidden ({__file__}:") and first.endswith("so it is split along dimension 2")
    assert second.startswith("BatchMatMul partial (") and "contracts the split dimension" in second
    assert finding.remedy == "move HcomAllReduce_0 up, so that it reduces partial"
    assert f"\n  why: {first}\n       {second}\n  fix: move" in str(finding)
    assert "contracts the split dimension" in finding._repr_html_()


@pytest.mark.parametrize(
    ("function", "code"),
    [
        (lambda b, x, r: partial(x, r), "partial-output"),
        (lambda b, x, r: ops.Reshape(partial(x, r) * 2, [-1]) / 3, "partial-output"),
        (lambda b, x, r: ops.BatchMatMulV2(ops.Relu(hidden(x, r)), np.split(DOWN, 2)[r], GAMMA), "partial-plus-whole"),
        (lambda b, x, r: (y := partial(x, r)) * y, "partial-nonlinear"),
        (lambda b, x, r: partial(x, r) @ np.split(UP, 2, 1)[r], "partial-nonlinear"),
        (lambda b, x, r: ops.Tanh(ops.HcomAllGather(partial(x, r), 2, WORLD)), "partial-nonlinear"),
        (lambda b, x, r: ops.HcomBroadcast([partial(x, r)], 1, 0, WORLD)[0], "partial-nonlinear"),
        (lambda b, x, r: total(ops.Dropout(partial(x, r), r, p=0.5)), "dropout-differs"),
        (lambda b, x, r: total(partial(ops.Dropout(x, r, p=0.5), r)), "dropout-differs"),
        (lambda b, x, r: ops.LogSoftmaxV2(hidden(x, r)), "split-dimension"),
        (
            lambda b, x, r: (
                ops.LayerNorm(hidden(x, r), np.ones(8), np.zeros(8), begin_norm_axis=-1, begin_params_axis=-1).y
            ),
            "split-dimension",
        ),
        (lambda b, x, r: ops.ArgMax(hidden(x, r), -1), "split-dimension"),
        (lambda b, x, r: ops.HcomAllGather(ops.ArgMax(hidden(x, r), -1), 2, WORLD), "split-dimension"),
        (lambda b, x, r: ops.TopKV2(hidden(x, r), 2).values, "split-dimension"),
        (lambda b, x, r: ops.ReduceMax(hidden(x, r), [-1]), "split-dimension"),
        (lambda b, x, r: ops.ReduceMean(own_tokens(x, r), [1]), "split-dimension"),
        (lambda b, x, r: ops.MoeGatingTopKSoftmax(hidden(x, r), k=2).y, "split-dimension"),
        (
            lambda b, x, r: ops.SparseSoftmaxCrossEntropyWithLogits(hidden(x, r), np.zeros((4, 6), int)).loss,
            "split-dimension",
        ),
        (lambda b, x, r: ops.PromptFlashAttention(*[own_tokens(x, r)] * 3, num_heads=2), "split-dimension"),
        (lambda b, x, r: total(ops.ReduceMax(hidden(x, r), [-1])), "partial-nonlinear"),
        (lambda b, x, r: total(own_tokens(x, r)), "split-summed"),
        (lambda b, x, r: total(total(x) @ np.split(UP, 2, 1)[r]), "split-summed"),
        (lambda b, x, r: ops.HcomReduceScatter(hidden(total(x), r), "sum", WORLD, 2), "split-summed"),
        (lambda b, x, r: ops.MatmulAllReduce(total(x), np.split(UP, 2, 1)[r], group=WORLD), "split-summed"),
        (lambda b, x, r: ops.HcomAllGather(hidden(ops.RmsNorm(x, GAMMA).y, r), 2, WORLD), "wrong-dimension"),
        (
            lambda b, x, r: ops.ConcatV2(
                ops.Split(0, ops.HcomAllGather(x[2 * r : 2 * r + 2], 2, WORLD), 2, num_split=2), 2
            ),
            "wrong-dimension",
        ),
        (lambda b, x, r: ops.Reshape(own_tokens(x, r), [3, 4, 8]), "wrong-dimension"),
        (
            lambda b, x, r: ops.Reshape(ops.HcomReduceScatter(partial(x, r), "sum", WORLD, 2), [4, 3, 8]),
            "wrong-dimension",
        ),
        (
            lambda b, x, r: ops.SoftmaxV2(
                ops.Transpose(ops.HcomAllGather(ops.Transpose(own_tokens(x, r), [2, 1, 0]), 2, WORLD), [2, 1, 0])
            ),
            "wrong-dimension",
        ),
        (lambda b, x, r: own_tokens(x, r) @ np.split(UP, 2, 1)[r], "split-mismatch"),
    ],
)
def test_each_kind_of_mistake(function, code):
    assert codes(per_rank(function)) == [code]


def scattered(y, dim):
    return ops.HcomReduceScatter(ops.ConcatV2(ops.Split(dim, y, 2, num_split=2), 0), "sum", WORLD, 2)


def test_a_reduce_scatter_of_concatenated_blocks_splits_the_dimension_that_they_came_from():
    assert gs.infer_layouts(per_rank(lambda b, x, r: scattered(partial(x, r), 1).named("own")))["own"] == {WORLD: 1}
    assert codes(per_rank(lambda b, x, r: ops.SoftmaxV2(scattered(partial(x, r), 1)))) == []
    assert codes(per_rank(lambda b, x, r: ops.SoftmaxV2(scattered(partial(x, r), 2)))) == ["split-dimension"]


def own_label(x, rank, mask):
    """The logit of class 11 on the rank that has it, and zero on the other."""
    index = ops.Cast(x[..., :1] * 0 + 11, dst_type=DataType.DT_INT64) - 8 * rank
    is_foreign = ops.LogicalOr(index < 0, index >= 8)
    return mask(ops.GatherElements(ops.Tanh(hidden(x, rank)), ops.SelectV2(is_foreign, 0, index), dim=-1), is_foreign)


def own_row(x, rank, mask):
    index = ops.Cast(x * x, dst_type=DataType.DT_INT64) - 8 * rank
    is_foreign = ops.LogicalOr(index < 0, index >= 8)
    return mask(ops.GatherV2(np.split(DOWN, 2)[rank], ops.SelectV2(is_foreign, 0, index), 0), is_foreign[..., None])


@pytest.mark.parametrize("lookup", [own_label, own_row])
@pytest.mark.parametrize(
    "mask",
    [
        lambda y, is_foreign: ops.SelectV2(is_foreign, 0, y),
        lambda y, is_foreign: ops.MaskedFill(y, is_foreign, 0),
        lambda y, is_foreign: y * (1 - ops.Cast(is_foreign, dst_type=y.data_type)),
    ],
)
def test_a_masked_lookup_in_each_ranks_own_vocabulary_is_partial(lookup, mask):
    assert codes(per_rank(lambda b, x, r: ops.Tanh(lookup(x, r, mask)))) == ["partial-nonlinear"]
    assert codes(per_rank(lambda b, x, r: ops.Tanh(total(lookup(x, r, mask))))) == []


def test_heads_with_a_part_that_they_all_share():
    def function(b, x, r):
        own = ops.Reshape(hidden(x, r), [4, 6, 2, 4])
        shared = ops.Tile(ops.Reshape(x @ UP[:, :4], [4, 6, 1, 4]), [1, 1, 2, 1])
        return ops.Reshape(ops.Tanh(ops.ConcatV2([own, shared], 3)), [4, 6, 16]) @ (DOWN + r)

    assert codes(per_rank(function)) == ["partial-output"]
    assert codes(per_rank(lambda b, x, r: total(function(b, x, r)))) == []


def test_the_remedy_for_a_variance_names_the_mean_that_is_not_reduced():
    def function(b, x, r):
        own = ops.Tanh(hidden(x, r))
        mean = total(ops.ReduceMean(own, [-1], keep_dims=True)) / 2
        squares = (ops.ReduceMean(own * own, [-1], keep_dims=True) / 2).named("squares")
        return (own - mean) * ops.Rsqrt(squares - mean * mean)

    (finding,) = gs.check(per_rank(function))
    assert finding.remedy == f"all-reduce squares over '{WORLD}'"


@pytest.mark.parametrize(
    ("finish", "expected"),
    [
        (lambda y: ops.RmsNorm(y, GAMMA).y, []),
        (lambda y: ops.ReduceMean(y, [1]), []),
        (lambda y: ops.ReduceMean(y, [0]), ["split-dimension"]),
        (total, ["split-summed"]),
    ],
)
def test_sequence_parallelism_with_tokens_that_are_fed_split(finish, expected):
    def function(b, x, r):
        whole = ops.HcomAllGather(ops.RmsNorm(x, GAMMA).y, 2, WORLD)
        heads = ops.Transpose(hidden(whole, r), [1, 0, 2])
        attended = ops.Transpose(ops.PromptFlashAttention(heads, heads, heads, num_heads=2), [1, 0, 2])
        return finish(x + ops.HcomReduceScatter(attended @ np.split(DOWN, 2)[r], "sum", WORLD, 2))

    assert codes(per_rank(function)) == expected


def test_a_reshape_of_the_heads_where_a_transpose_was_due():
    def function(b, x, r):
        heads = ops.Reshape(hidden(x[:, :4], r), [4, 2, 4, 4]).named("heads")
        return ops.PromptFlashAttention(heads, heads, heads, num_heads=2, input_layout="BNSD")

    (finding,) = gs.check(per_rank(function))
    assert (finding.code, finding.message.split()[0]) == ("wrong-dimension", "heads")


def test_no_all_reduce_is_said_to_be_missing_before_a_reduce_scatter():
    (finding,) = gs.check(per_rank(lambda b, x, r: ops.HcomReduceScatter(ops.Tanh(partial(x, r)), "sum", WORLD, 2)))
    assert "missing" not in str(finding) and finding.remedy.startswith("move HcomReduceScatter_0 up")


def test_two_mistakes_give_two_findings_in_order():
    def function(b, x, r):
        return ops.SoftmaxV2(ops.Tanh(partial(x, r)) @ np.split(UP, 2, 1)[r])

    assert codes(per_rank(function)) == ["partial-nonlinear", "split-dimension"]


def test_a_mistake_in_every_layer_is_reported_once():
    def function(b, x, r):
        for _ in range(5):
            x = ops.Tanh(ops.Relu(x @ np.split(UP, 2, 1)[r]) @ np.split(DOWN, 2)[r])
        return x

    (finding,) = gs.check(per_rank(function))
    assert finding.places[-1] == "and at 4 more nodes from that line"


def test_one_graph_for_all_ranks_that_slices_by_the_rank():
    b = gs.GraphBuilder()
    x, rank = b.create_input(0, name="x", shape=X.shape), ops.HcomRankId(b, WORLD)
    up, down = (ops.GatherV2(np.stack(parts), rank, 0) for parts in (np.split(UP, 2, 1), np.split(DOWN, 2)))
    assert codes(b.build_and_reset([ops.Relu(x @ up) @ down]), 2) == ["partial-output"]


@pytest.mark.parametrize(("group", "expected"), [("tp", []), ("dp", ["wrong-group"]), (WORLD, ["wrong-group"])])
def test_the_group_of_an_all_reduce(group, expected):
    findings = gs.check(per_rank(lambda b, x, r: ops.Tanh(total(partial(x, r), group)), 4, layout={"dp": 0}))
    assert [own.code for own in findings] == expected
    assert all((own.ranks, own.remedy) == ([0, 1, 2, 3], "give HcomAllReduce_0 the group 'tp'") for own in findings)


def test_a_run_warns_once_and_goes_on_and_a_fetch_may_be_partial(world):
    with pytest.warns(gs.CheckWarning, match="partial-plus-whole") as caught:
        assert len(gs.simulate(with_mistake("no sum"), FEEDS)) == 2
    assert [own.filename for own in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        gs.simulate(per_rank(lambda b, x, r: total(partial(x, r))[0]), {"x": X}, fetch=["partial"])


def test_the_inferred_layouts_are_shown():
    def function(b, x, r):
        heads = ops.Transpose(ops.Reshape(ops.Relu(hidden(x, r)), [4, 6, 2, 4]), [0, 2, 1, 3]).named("heads")
        joined = ops.Reshape(ops.Transpose(ops.SoftmaxV2(heads), [0, 2, 1, 3]), [4, 6, 8])
        y = (joined @ b.create_const(np.split(DOWN, 2)[r], name="down")).named("y")
        return ops.HcomAllToAll(ops.HcomReduceScatter(y, "sum", "tp", 2).named("block"), "tp").named("exchanged")

    layouts = gs.infer_layouts(per_rank(function, 4, layout={"dp": 1}), rank=3)
    assert {name: layouts[name] for name in ("x", "hidden", "heads", "down", "y", "block", "exchanged")} == {
        "x": {"tp": "replicated", "dp": 1},
        "hidden": {"tp": 2, "dp": 1},
        "heads": {"tp": 1, "dp": 2},
        "down": {"tp": 0, "dp": "replicated"},
        "y": {"tp": "partial", "dp": 1},
        "block": {"tp": 0, "dp": 1},
        "exchanged": {"tp": "unknown", "dp": "unknown"},
    }
    with pytest.raises(gs.ConfigError, match="rank must be from 0 to 1; got 2"):
        gs.infer_layouts(per_rank(lambda b, x, r: x), rank=2)
    with pytest.raises(gs.CheckError, match="missing-collective"):
        gs.infer_layouts(per_rank(lambda b, x, r: total(x) if r else x))


def sequence_parallel_step(update, **declared):
    def function(b, x, r):
        scale = b.create_variable(np.ones(8, np.float32), name="scale", **declared)
        loss = total(ops.ReduceSum(ops.Sin(own_tokens(x, r) * scale + 1), [0, 1, 2]))
        return update(loss, scale)

    return per_rank(function, replicated=True)


@pytest.mark.parametrize(
    "update",
    [
        lambda loss, w: training.minimize(loss, training.SGD(0.1)).gradients[0],
        lambda loss, w: training.minimize(loss, training.SGD(0.1, momentum=0.9)) and loss,
        lambda loss, w: training.minimize(loss, training.AdamW(0.1), clip_norm=1.0) and loss,
        lambda loss, w: ops.Assign(w, w - 0.1 * gs.grad(loss, [w])[0]),
        lambda loss, w: gs.grad(loss, [w])[0],
    ],
)
def test_a_replicated_weight_whose_gradient_is_not_summed(update):
    (finding,) = gs.check(sequence_parallel_step(update))
    assert finding.code == "unsummed-gradient" and finding.message.startswith("'scale' ")
    assert codes(sequence_parallel_step(update, replicated=True)) == []
    assert codes(sequence_parallel_step(update, layout="replicated")) == []


def test_a_gradient_that_is_summed_by_hand():
    assert codes(sequence_parallel_step(lambda loss, w: ops.Assign(w, w - total(gs.grad(loss, [w])[0])))) == []


@pytest.mark.parametrize(
    ("seed_of", "expected"),
    [
        (lambda b, seed: seed + ops.HcomRankId(b, "dp"), []),
        (lambda b, seed: seed * 7 + ops.HcomRankId(b, WORLD) / 2, []),
        (lambda b, seed: b.create_input(2, name="own", data_type=DataType.DT_INT64, shape=[]), []),
        (lambda b, seed: seed, ["dropout-repeats"]),
        (lambda b, seed: 5, ["dropout-repeats"]),
        (lambda b, seed: seed + ops.HcomRankId(b, WORLD), ["dropout-differs"]),
        (lambda b, seed: seed + ops.HcomRankId(b, "tp"), ["dropout-differs", "dropout-repeats"]),
    ],
)
@pytest.mark.parametrize("declared", [{"replicated": "tp"}, {"layout": {"dp": 0}}])
def test_dropout_masks_on_a_mesh(seed_of, expected, declared):
    def function(b, x, r):
        seed = b.create_input(1, name="seed", data_type=DataType.DT_INT64, shape=[], replicated=True)
        return ops.Dropout(total(partial(x, r), "tp"), seed_of(b, seed), p=0.5)

    assert sorted(codes(per_rank(function, 4, **declared))) == expected


@pytest.mark.parametrize("has_own_seed", [False, True])
def test_dropout_of_a_ranks_own_features_may_have_any_seed_and_hides_nothing(has_own_seed):
    def function(b, x, r):
        return ops.Dropout(ops.Relu(hidden(x, r)), r * has_own_seed, p=0.5) @ np.split(DOWN, 2)[r]

    assert codes(per_rank(function)) == ["partial-output"]
    assert codes(per_rank(lambda b, x, r: total(function(b, x, r)))) == []


@pytest.mark.parametrize(("has_own_seed", "expected"), [(True, []), (False, ["dropout-repeats"])])
def test_dropout_in_data_parallel_training(has_own_seed, expected):
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=X.shape) @ b.create_variable(UP, name="up", replicated=True)
    seed = b.create_input(1, name="step", data_type=DataType.DT_INT64, shape=[], replicated=True)
    seed = seed * 2 + ops.HcomRankId(b, WORLD) if has_own_seed else seed
    y = ops.Dropout(ops.SoftmaxV2(ops.BatchMatMul(x, x, adj_x2=True)), seed, p=0.1) @ x
    loss = ops.ReduceMean(y, [0, 1, 2])
    training.minimize(loss, training.SGD(0.1), sum_over=WORLD)
    assert codes(b.build_and_reset([loss]), 2) == expected


def test_each_ranks_own_loss_may_leave_the_graph():
    def function(b, x, r):
        loss = ops.ReduceMean(ops.Sin(own_tokens(x, r)), [0, 1, 2])
        b.set_graph_output(loss, 0)
        b.set_graph_output(gs.grad(loss, [x], sum_over=WORLD)[0], 1)

    assert codes(per_rank(function, replicated=True)) == []


def test_a_checked_graph_frees_its_weights_without_the_garbage_collector():
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[4, 8])
    graph = b.build_and_reset([ops.HcomAllReduce(x @ b.create_const(UP, name="up"), "sum", WORLD)])
    weight = weakref.ref(next(node for node in graph.nodes if node.name == "up").attrs["value"])
    with collector_paused():
        gs.check(graph, nproc=2)
        del b, x, graph
        assert weight() is None

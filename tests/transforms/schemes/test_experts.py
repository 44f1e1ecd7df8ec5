"""Tokens reach their experts on other ranks, and routing that cannot be split is never split."""

import numpy as np
import pytest
from scheme_models import EXPERTS, LENGTH, Decoder, assert_same_outputs, batch, collectives, trained
from support import ENGINES

import graphsdk as gs
from graphsdk import DataType, ops

WIDTH = 3


def routed_by_feed(seen=(), prefix="", shape=("tokens",), group_count=4, between=lambda rows: rows):
    """The feed `experts` names each token's expert. `seen` names inner values that are outputs too."""
    rng, b = np.random.default_rng(0), gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[*shape, WIDTH])
    keys = b.create_input(1, name="experts", data_type=DataType.DT_INT64, shape=list(shape))
    up = b.create_variable(rng.standard_normal((group_count, WIDTH, 6), np.float32), name=f"{prefix}up")
    bias = b.create_variable(rng.standard_normal((group_count, 6), np.float32), name=f"{prefix}bias")
    down = b.create_variable(rng.standard_normal((group_count, 6, WIDTH), np.float32), name=f"{prefix}down")
    order = ops.Sort(keys).y2
    counts = ops.ReduceSum(ops.Cast(ops.Equal(keys[:, None], np.arange(group_count)), dst_type=DataType.DT_INT64), [0])
    grouping = {"group_list": counts, "group_list_type": 1, "group_type": 0, "split_item": 3}
    (hidden,) = ops.GroupedMatmul(
        [ops.GatherNd(x @ rng.standard_normal((WIDTH, WIDTH), np.float32), order[:, None])], [up], [bias], **grouping
    )
    hidden = between(ops.Sigmoid(hidden))
    (rows,) = ops.GroupedMatmul([hidden], [down], **grouping)
    y = ops.ScatterNdUpdate(ops.ZerosLike(x), order[:, None], rows)
    gradients = gs.grad(ops.Sin(y), [x, up, bias, down])
    inner = {"rows": rows, "counts": counts, "order": order, "hidden": ops.GatherV2(hidden, ops.Sort(order).y2, 0)}
    return b.build_and_reset([y, *gradients, *(inner[name] for name in seen)])


def feeds(experts):
    return {"x": np.random.default_rng(1).standard_normal((len(experts), WIDTH)), "experts": experts}


@pytest.mark.parametrize("ep", [2, 4])
@pytest.mark.parametrize(
    "experts",
    [[3, 0, 2, 1, 1, 3, 0, 0], [0] * 8, [3, 2, 3, 3, 2, 2, 3, 2], [4, 1, 4, 4, 2, 0, 4, 4], [4] * 8],
    ids=["mixed", "one expert", "none for rank 0", "some for no expert", "none for any"],
)
def test_any_assignment_of_tokens(ep, experts):
    graph = routed_by_feed()
    program = gs.shard(graph, ep=ep)
    assert [node.type.shape[0] for node in program.graphs[-1].nodes if node.is_variable] == [4 // ep] * 3
    assert_same_outputs(program, graph, feeds(experts))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_real_rank_may_get_no_tokens(world, own_name, engine):
    graph = routed_by_feed(prefix=own_name(""))
    program = gs.shard(graph, ep=2)
    for experts in ([0, 1, 1, 0], [3, 2, 0, 3], [2, 2, 2, 2]):
        _, outputs = world(2, "gloo", engine).run(program, feeds(experts))
        for got, want in zip(outputs, gs.simulate(graph, feeds(experts))[0], strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5)


def test_the_nodes_between_the_products_work_on_the_rows_that_arrived():
    def between(rows):
        pairs = ops.Reshape(rows, [-1, 3, 2])
        return ops.ConcatV2([pairs[:, :, 1], pairs[:, :, 0] * 2], 1)

    graph = routed_by_feed(between=between, shape=(7,))
    program = gs.shard(graph, ep=2)
    assert collectives(program.graphs[0])["AllToAllV"] == 5  # The fifth is for the gradient of the bias.
    assert_same_outputs(program, graph, feeds([3, 0, 2, 1, 1, 3, 3]))


@pytest.mark.parametrize("seen", ["rows", "counts", "order"])
def test_routing_that_is_seen_from_outside_is_not_split(seen):
    graph = routed_by_feed([seen])
    assert_same_outputs(gs.shard(graph, dp=2), graph, feeds([3, 0, 2, 1, 1, 3, 0, 0]))
    with pytest.raises(gs.GraphError, match=r"ep=2 cannot send tokens to GroupedMatmul_0 .* needs the rows of all"):
        gs.shard(graph, ep=2)


def test_what_lies_between_the_products_is_right_for_rows_that_no_expert_gets():
    graph = routed_by_feed(["hidden"])
    assert_same_outputs(gs.shard(graph, ep=2), graph, feeds([4, 1, 4, 4, 2, 0, 4, 4]))


def test_experts_must_divide_evenly():
    with pytest.raises(gs.GraphError, match="ep=2 does not divide the 3 experts of GroupedMatmul_0"):
        gs.shard(routed_by_feed(group_count=3), ep=2)


@pytest.mark.parametrize("mlp", ["sorted_mixture", "routed_mixture"])
def test_an_uneven_batch_with_a_named_length(mlp):
    graph = Decoder(mlp, layers=1, shape=(3, "length")).step()
    program = gs.shard(graph, ep=2)
    assert "AllGather" not in collectives(program.graphs[0])
    np.testing.assert_allclose(trained(program, 2, rows=3)[:, :1], trained(graph, 2, rows=3), atol=1e-5)


def test_a_loss_on_the_whole_batch_s_routing_is_followed_by_ep_and_refused_by_micro_batches():
    decoder = Decoder("sorted_mixture", layers=1)
    load = ops.ReduceMean(ops.SoftmaxV2(decoder.logits[:, :, :EXPERTS]), [0, 1])
    decoder.loss = decoder.loss + ops.ReduceSum(load * load, [0])
    graph = decoder.step()
    assert_same_outputs(gs.shard(graph, ep=2), graph, batch(0, length=LENGTH))
    with pytest.raises(gs.GraphError, match=r"microbatches=2 cannot be used: ReduceMean_\d .* needs the whole batch"):
        gs.shard(graph, microbatches=2)

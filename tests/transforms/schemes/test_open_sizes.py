"""Ordinary models whose types leave sizes open, or whose batch is not obvious, are split without gathers."""

import numpy as np
import pytest
import torch
from scheme_models import assert_same_outputs, collectives

import graphsdk as gs
from graphsdk import DataType, ops, training

RNG = np.random.default_rng(0)
BATCH_SCHEMES = [{"dp": 2}, {"microbatches": 2}, {"dp": 2, "pp": 2, "microbatches": 2}]


def weight(b, name, *shape):
    return b.create_variable(RNG.normal(0, 0.3, shape).astype(np.float32), name=name)


def with_gradients(b, loss):
    return b.build_and_reset([loss, *training.minimize(loss, training.SGD(0.1)).gradients])


def assert_splits_batch(graph, feeds, keywords):
    program = gs.shard(graph, **keywords)
    assert gs.check(program) == []
    assert not any("AllGather" in collectives(own) for own in program.graphs)
    assert_same_outputs(program, graph, feeds)


@pytest.mark.parametrize("keywords", BATCH_SCHEMES, ids=str)
def test_a_batch_of_minus_one_trains(keywords):
    b = gs.GraphBuilder()
    x, y = (b.create_input(index, name=name, shape=[-1, 6]) for index, name in enumerate("xy"))
    graph = with_gradients(b, ops.MseLoss(x + ops.Tanh(x @ weight(b, "up", 6, 8)) @ weight(b, "down", 8, 6), y))
    assert_splits_batch(graph, {"x": RNG.normal(size=(8, 6)), "y": RNG.normal(size=(8, 6))}, keywords)


class NextToken(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Embedding(30, 16), torch.nn.Linear(16, 30))

    def forward(self, ids):
        return torch.nn.functional.cross_entropy(self.layers(ids)[:, :-1].reshape(-1, 30), ids[:, 1:].reshape(-1))


@pytest.mark.parametrize("keywords", BATCH_SCHEMES, ids=str)
@pytest.mark.parametrize("source", ["builder", pytest.param("torch", marks=pytest.mark.slow)])
def test_a_loss_on_the_next_token_of_a_named_length(source, keywords):
    b, feeds = gs.GraphBuilder(), {"ids": RNG.integers(0, 30, (8, 5))}
    ids = b.create_input(0, name="ids", data_type=DataType.DT_INT64, shape=["batch", "length"])
    if source == "torch":
        model = gs.from_torch(NextToken(), (torch.tensor(feeds["ids"]),), dynamic_shapes=(["batch", "length"],))
        (loss,) = b.inline(model, [ids], trainable=True)
    else:
        logits = ops.GatherV2(weight(b, "table", 30, 16), ids, 0) @ weight(b, "head", 16, 30)
        loss = ops.CrossEntropyLoss(logits[:, :-1], ids[:, 1:])
    assert_splits_batch(with_gradients(b, loss), feeds, keywords)


@pytest.mark.parametrize("key", [np.s_[:, 1:], np.s_[:, None, 2:-1], np.s_[..., :-2, 0], np.s_[:, -2:], np.s_[:, ::2]])
def test_each_kind_of_slice_keeps_its_elements(key):
    b = gs.GraphBuilder()
    graph = b.build_and_reset([(b.create_input(0, name="x", shape=["batch", "length", 4]) @ weight(b, "w", 4, 4))[key]])
    assert_same_outputs(gs.shard(graph, dp=2), graph, {"x": RNG.normal(size=(4, 5, 4))})


def test_a_named_length_is_not_taken_for_the_batch():
    b = gs.GraphBuilder()
    x, positions = b.create_input(0, name="x", shape=[8, "length", 6]), b.create_input(1, name="p", shape=["length", 6])
    graph = b.build_and_reset([ops.ReduceSum((x + positions) @ weight(b, "w", 6, 8), [0])])
    assert_splits_batch(graph, {"x": RNG.normal(size=(8, 5, 6)), "p": RNG.normal(size=(5, 6))}, {"dp": 2})


def test_a_hint_keeps_an_input_of_minus_one_out_of_the_batch():
    b = gs.GraphBuilder()
    w = weight(b, "w", 6, 8)
    graph = b.build_and_reset([b.create_input(index, name=name, shape=[-1, 6]) @ w for index, name in enumerate("xz")])
    program = gs.shard(graph, dp=2, hints={"z": "replicated"})
    assert_same_outputs(program, graph, {"x": RNG.normal(size=(8, 6)), "z": RNG.normal(size=(3, 6))})


def test_sequence_parallelism_splits_a_residual_stream_that_is_flat():
    b = gs.GraphBuilder()
    ids = b.create_input(0, name="ids", data_type=DataType.DT_INT64, shape=[4, 6])
    x = ops.Reshape(ops.GatherV2(weight(b, "table", 64, 16), ids, 0), [24, 16])
    for layer in range(2):
        x = x + ops.Gelu(x @ weight(b, f"up{layer}", 16, 64)) @ weight(b, f"down{layer}", 64, 16)
    graph = b.build_and_reset([ops.Tanh(x)])
    program = gs.shard(graph, tp=2, sequence_parallel=True)
    assert collectives(program.graphs[0])["ReduceScatter"] == 2
    assert_same_outputs(program, graph, {"ids": RNG.integers(0, 64, (4, 6))})


def test_statistics_that_are_assigned_at_the_end_stay_on_their_layer_s_stage():
    b = gs.GraphBuilder()
    hidden = (b.create_input(0, name="x", shape=[4, 6]) @ weight(b, "first", 6, 6)).named("hidden")
    running_mean = weight(b, "running_mean", 6)
    next_mean = (running_mean * 0.9 + ops.ReduceMean(hidden, [0]) * 0.1).named("next_mean")
    y = hidden @ weight(b, "second", 6, 6)
    ops.Assign(running_mean, next_mean)
    graph = b.build_and_reset([y])
    first, second = (program := gs.shard(graph, pp=2, cuts=["next_mean"])).graphs
    assert any(node.is_assign for node in first.nodes) and not any(node.is_assign for node in second.nodes)
    assert_same_outputs(program, graph, {"x": RNG.normal(size=(4, 6))})


def test_a_value_of_each_micro_batch_cannot_be_fetched():
    b = gs.GraphBuilder()
    hidden = (b.create_input(0, name="x", shape=[4, 6]) @ weight(b, "w", 6, 6)).named("hidden")
    program = gs.shard(b.build_and_reset([ops.Tanh(hidden)]), microbatches=2)
    with pytest.raises(gs.GraphError, match="computed once for each micro-batch; make it an output"):
        gs.simulate(program, {"x": np.ones((4, 6))}, fetch=["hidden"])

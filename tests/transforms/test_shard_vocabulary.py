"""A cross-entropy over a vocabulary that is split."""

import numpy as np
import pytest
import torch

import graphsdk as gs
from graphsdk import ops, training

WIDTH = 8


def head(class_count, scale=1.0):
    """The graph of each token's loss and of the weight's gradient, its feeds, and the weight."""
    rng, b = np.random.default_rng(0), gs.GraphBuilder()
    x = b.create_input(0, name="x", data_type=np.float64, shape=["batch", 5, WIDTH])
    labels = b.create_input(1, name="labels", data_type=np.int64, shape=["batch", 5])
    weight = rng.normal(size=(WIDTH, class_count)) * scale
    variable = b.create_variable(weight, name="head")
    loss = ops.SparseSoftmaxCrossEntropyWithLogits(x @ variable, labels).loss
    step = training.minimize(ops.ReduceMean(loss, [0, 1]), training.SGD(0.0))
    feeds = {"x": rng.normal(size=(4, 5, WIDTH)), "labels": np.arange(20).reshape(4, 5) * 7 % class_count}
    return b.build_and_reset([loss, *step.gradients]), feeds, weight


@pytest.mark.parametrize(
    ("class_count", "scale", "options"),
    [
        (64, 1, {"nproc": 2}),
        (50, 1, {"nproc": 3}),
        (64, 1000, {"nproc": 4}),
        (2, 1, {"nproc": 3, "hints": {"head": 1}}),
        (50, 1, {"mesh": {"dp": 2, "tp": 2}, "hints": {"x": {"dp": 0}}}),
    ],
)
def test_the_logits_are_not_gathered(class_count, scale, options):
    graph, feeds, weight = head(class_count, scale=scale)
    program = gs.shard(graph, **options)
    assert gs.check(program) == []
    sent = [node.input("x").type.shape for node in program.graphs[0].nodes if node.traits.collective]
    assert [shape[-1] for shape in sent if len(shape) == 3] == [1, 1, 1]

    in_torch = torch.tensor(weight, requires_grad=True)
    logits = (torch.tensor(feeds["x"]) @ in_torch).transpose(1, 2)
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(feeds["labels"]), reduction="none")
    expected.mean().backward()
    for loss, gradient in gs.simulate(program, feeds):
        np.testing.assert_allclose(loss, expected.detach(), atol=1e-9)
        np.testing.assert_allclose(gradient, in_torch.grad, atol=1e-9)


@pytest.mark.parametrize("label", [-1, 64])
def test_a_label_that_no_rank_holds_is_still_an_error(label):
    graph, feeds, _ = head(64)
    feeds["labels"][1, 2] = label
    with pytest.raises(gs.RunError, match=str(label)):
        gs.simulate(gs.shard(graph, nproc=2), feeds)


def test_data_parallelism_keeps_the_fused_operator():
    program = gs.shard(head(64)[0], nproc=2, hints={"x": 0})
    assert ops.SparseSoftmaxCrossEntropyWithLogits in {node.op for node in program.graphs[0].nodes}


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_ignored_tokens_and_label_smoothing_on_a_mesh(reduction, smoothing):
    _, feeds, weight = head(50)
    feeds["labels"][0, 1:] = feeds["labels"][1, 3:] = -1  # The replicas have different numbers of tokens.
    settings = {"reduction": reduction, "ignore_index": -1, "label_smoothing": smoothing}
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", data_type=np.float64, shape=["batch", 5, WIDTH])
    labels = b.create_input(1, name="labels", data_type=np.int32, shape=["batch", 5])
    variable = b.create_variable(weight, name="head")
    loss = ops.CrossEntropyLoss(x @ variable, labels, **settings)
    graph = b.build_and_reset([loss, *gs.grad(loss, [variable])])
    program = gs.shard(graph, mesh={"dp": 2, "tp": 2}, hints={"x": {"dp": 0}, "labels": {"dp": 0}})
    assert gs.check(program) == []
    sent = [node.input("x").type.shape for node in program.graphs[0].nodes if node.traits.collective]
    assert all(shape[-1] == 1 for shape in sent if len(shape) == 3)

    in_torch = torch.tensor(weight, requires_grad=True)
    logits = (torch.tensor(feeds["x"]) @ in_torch).transpose(1, 2)
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(feeds["labels"]), **settings)
    expected.sum().backward()
    for loss, gradient in [*gs.simulate(graph, feeds), *gs.simulate(program, feeds)]:
        np.testing.assert_allclose(loss, expected.detach(), atol=1e-9)
        np.testing.assert_allclose(gradient, in_torch.grad, atol=1e-9)

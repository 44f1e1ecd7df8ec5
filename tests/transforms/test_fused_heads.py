"""A fused projection that is reshaped into heads before Q, K and V are taken is split by heads."""

import collections
import functools

import numpy as np
import pytest
import torch
from torch import nn

import graphsdk as gs
from graphsdk import ops, training

BATCH, TOKENS, WIDTH, HEADS = 4, 5, 24, 4
HEAD_SIZE = WIDTH // HEADS
X = np.random.default_rng(1).normal(size=(BATCH, TOKENS, WIDTH))
SEGMENTS_ON_TWO_RANKS = [((0, 12), (24, 36), (48, 60)), ((12, 24), (36, 48), (60, 72))]


def stacked(qkv):
    return qkv.view(*qkv.shape[:2], 3, HEADS, HEAD_SIZE)


def heads_first(pieces):
    return [piece.transpose(1, 2) for piece in pieces]


def indexed(qkv):
    heads = stacked(qkv).permute(2, 0, 3, 1, 4)
    return heads[2], heads[0], heads[1]


FORMS = {
    "permute and unbind": lambda qkv: stacked(qkv).permute(2, 0, 3, 1, 4).unbind(0),
    "index": indexed,
    "unbind": lambda qkv: heads_first(stacked(qkv).unbind(2)),
    "split the heads": lambda qkv: heads_first(qkv.unflatten(2, (3 * HEADS, HEAD_SIZE)).split(HEADS, 2)),
}


class Attention(nn.Module):
    def __init__(self, take_heads):
        super().__init__()
        self.take_heads = take_heads
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        mixed = nn.functional.scaled_dot_product_attention(*self.take_heads(self.qkv(x)))
        return self.out(mixed.transpose(1, 2).flatten(2))


class TorchAttention(nn.Module):
    """By default it spells the attention out on [batch * heads, ...], in order to return the weights too."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x, attn_mask=torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1))[0]


MODULES = {name: functools.partial(Attention, form) for name, form in FORMS.items()} | {
    "MultiheadAttention": TorchAttention,
    "TransformerEncoderLayer": lambda: nn.TransformerEncoderLayer(WIDTH, HEADS, 2 * WIDTH, 0.0, batch_first=True),
}


@functools.cache
def imported(name, has_named_sizes=False):
    torch.manual_seed(0)
    module = MODULES[name]().double().eval()
    dynamic_shapes = ({0: "batch", 1: "tokens"},) if has_named_sizes else None
    return module, gs.from_torch(module, (torch.from_numpy(X),), dynamic_shapes=dynamic_shapes)


def training_step(model, gives_gradients=True):
    """A trained scale comes first, so that the backward pass goes all the way through the model."""
    b = gs.GraphBuilder("step")
    x = b.create_input(0, name="x", data_type=np.float64, shape=model.inputs[0].type.shape)
    (y,) = b.inline(model, [x * b.create_variable(np.ones(WIDTH), name="scale")], trainable=True)
    loss = ops.MseLoss(y, x * 0.5)
    step = training.minimize(loss, training.AdamW(0.01, epsilon=1e-3))
    return b.build_and_reset([loss, *(step.gradients if gives_gradients else ())])


def exchanges(program):
    nodes = (node for node in program.graphs[0].nodes if node.traits.collective)
    return collections.Counter(node.op.name for node in nodes)


def segments(program, ending):
    (name,) = (node.name for node in program.graphs[0].nodes if node.is_variable and node.name.endswith(ending))
    return [graph.values_by_name[name].node.placement.splits[0].segments for graph in program.graphs]


def assert_agrees(graph, program):
    assert gs.check(program) == []
    (expected,) = gs.simulate(graph, {"x": X})
    for results in gs.simulate(program, {"x": X}):
        for got, want in zip(results, expected, strict=True):
            np.testing.assert_allclose(got, want, atol=1e-10)


@pytest.mark.parametrize("has_named_sizes", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", MODULES)
def test_training_has_an_all_reduce_for_each_block_and_pass(name, has_named_sizes):
    _, model = imported(name, has_named_sizes)
    program = gs.shard(training_step(model, gives_gradients=False), tp=2)
    block_count = 2 if name == "TransformerEncoderLayer" else 1
    assert exchanges(program) == {"HcomAllReduce": 2 * block_count}
    weight = "qkv.weight" if name in FORMS else "in_proj_weight"
    assert segments(program, weight) == segments(program, f"{weight}/m") == SEGMENTS_ON_TWO_RANKS
    graph = training_step(model)
    assert_agrees(graph, gs.shard(graph, tp=2))


@pytest.mark.parametrize("has_named_sizes", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "block_count"), [("MultiheadAttention", 1), ("TransformerEncoderLayer", 2)])
def test_inference_with_the_layers_of_torch(name, block_count, has_named_sizes):
    module, graph = imported(name, has_named_sizes)
    program = gs.shard(graph, nproc=2)
    assert exchanges(program) == {"HcomAllReduce": block_count}
    assert gs.check(program) == []
    for (result,) in gs.simulate(program, {graph.inputs[0].name: X}):
        np.testing.assert_allclose(result, module(torch.from_numpy(X)).detach(), atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"tp": 3},
        {"tp": 2, "sequence_parallel": True},
        {"tp": 2, "dp": 2, "zero": 1, "recompute": "attention"},
        {"tp": 2, "pp": 2, "microbatches": 2},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["permute and unbind", "TransformerEncoderLayer"])
def test_with_other_schemes(name, options):
    graph = training_step(imported(name)[1])
    assert_agrees(graph, gs.shard(graph, **options))


@pytest.mark.slow
def test_an_optimizer_step_and_a_checkpoint_are_those_of_one_device(tmp_path):
    graph = training_step(imported("permute and unbind")[1])
    program = gs.shard(graph, nproc=2)
    assert gs.compare(graph, program, {"x": X})
    with gs.Session() as session, gs.Session() as resumed, gs.Executor(nproc=2, timeout=60) as executor:
        session.run(graph, {"x": X})
        executor.run(program, {"x": X})
        checkpoint = training.save_checkpoint(executor, program, tmp_path / "step.safetensors")
        training.load_checkpoint(resumed, graph, checkpoint)
        got, expected = training.read_variables(resumed, graph), training.read_variables(session, graph)
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(got[name], value, atol=1e-10)


def built_step(*, gives_heads=False, trains_values=True):
    rng, b = np.random.default_rng(0), gs.GraphBuilder()
    x = b.create_input(0, name="x", data_type=np.float64, shape=["batch", TOKENS, WIDTH])
    qkv, bias, out = (
        b.create_variable(rng.normal(size=size) / 4, name=name)
        for name, size in {"qkv": (WIDTH, 3 * WIDTH), "bias": (3 * WIDTH,), "out": (WIDTH, WIDTH)}.items()
    )
    fused = ops.Reshape(x, [-1, WIDTH]) @ qkv + bias
    heads = ops.Transpose(ops.Reshape(fused, [-1, TOKENS, 3, HEADS, HEAD_SIZE]), [2, 0, 3, 1, 4]).named("heads")
    scores = ops.SoftmaxV2(heads[0] @ ops.Transpose(heads[1], [0, 1, 3, 2]))
    mixed = scores @ (heads[2] if trains_values else ops.StopGradient(heads[2]))
    loss = ops.MseLoss(ops.Reshape(ops.Transpose(mixed, [0, 2, 1, 3]), [-1, TOKENS, WIDTH]) @ out, x)
    step = training.minimize(loss, training.SGD(0.1))
    return b.build_and_reset([loss, *step.gradients, *[heads] * gives_heads])


def test_a_built_graph_with_flat_rows():
    graph = built_step()
    program = gs.shard(graph, nproc=2)
    assert segments(program, "qkv") == segments(program, "bias") == SEGMENTS_ON_TWO_RANKS
    assert_agrees(graph, program)


@pytest.mark.parametrize(
    ("settings", "hints"), [({"gives_heads": True}, {}), ({"trains_values": False}, {}), ({}, {"heads": 2})], ids=str
)
def test_heads_that_are_needed_whole_or_have_no_gradient(settings, hints):
    graph = built_step(**settings)
    assert_agrees(graph, gs.shard(graph, nproc=2, hints=hints))

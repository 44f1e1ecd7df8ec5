"""A fused variable is split by its segments, and trains as on one device."""

import collections
import random
import re

import numpy as np
import pytest
import torch
import transformers
from support import assert_same_bits

import graphsdk as gs
from graphsdk import ops, training

WIDTH, HEAD_SIZE, HIDDEN = 16, 4, 20
FEEDS = {"x": np.random.default_rng(1).normal(size=(2, 5, WIDTH))}


def layer(heads=4, kv_heads=4, *, optimizer=None, gives_gradients=False):
    """Attention and a gated MLP, each with one fused projection."""
    rng, b = np.random.default_rng(0), gs.GraphBuilder("layer")

    def variable(name, *shape):
        return b.create_variable(rng.normal(size=shape) / 4, name=name)

    x = b.create_input(0, name="x", data_type=np.float64, shape=["batch", 5, WIDTH])
    sizes = [count * HEAD_SIZE for count in (heads, kv_heads, kv_heads)]
    scaled = x * variable("gamma", WIDTH)
    fused = scaled @ variable("qkv", WIDTH, sum(sizes)) + variable("qkv_bias", sum(sizes))
    pieces = ops.SplitV(fused, sizes, -1, 3, num_split=3)
    mixed = ops.PromptFlashAttention(*pieces, num_heads=heads, num_key_value_heads=kv_heads)
    h = x + mixed @ variable("out", sizes[0], WIDTH)
    gate, up = ops.Split(2, h @ variable("gate_up", WIDTH, 2 * HIDDEN), 2, num_split=2)
    y = h + (ops.Swish(gate) * up) @ variable("down", HIDDEN, WIDTH)
    if optimizer is None:
        return b.build_and_reset([y])
    loss = ops.MseLoss(y, x * 0.5)
    step = training.minimize(loss, optimizer, clip_norm=0.1)
    return b.build_and_reset([loss, *(step.gradients if gives_gradients else ())])


def segments(program, name):
    nodes = [graph.values_by_name[name].node for graph in program.graphs]
    return [node.placement.split_of(1).segments for node in nodes]


def exchanged_tensors(program):
    nodes = (node for node in program.graphs[0].nodes if node.traits.collective and node.type.shape)
    return collections.Counter(node.op.name for node in nodes)


def assert_agrees(graph, program):
    assert gs.check(program) == []
    (expected,) = gs.simulate(graph, FEEDS)
    for results in gs.simulate(program, FEEDS):
        for got, want in zip(results, expected, strict=True):
            np.testing.assert_allclose(got, want, atol=1e-10)


def test_a_trained_layer_has_the_collectives_of_megatron():
    program = gs.shard(layer(optimizer=training.AdamW(0.01)), nproc=2)
    assert segments(program, "qkv") == [((0, 8), (16, 24), (32, 40)), ((8, 16), (24, 32), (40, 48))]
    assert segments(program, "gate_up") == segments(program, "gate_up/m") == [((0, 10), (20, 30)), ((10, 20), (30, 40))]
    assert exchanged_tensors(program) == {"HcomAllReduce": 4}  # two in each pass
    assert "0:10 and 20:30, 10:20 and 30:40" in str(program)


@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "nproc"), [(4, 4, 2), (4, 4, 3), (6, 3, 2), (8, 2, 4), (4, 1, 2), (2, 2, 3)]
)
def test_outputs_and_gradients_are_those_of_one_device(heads, kv_heads, nproc, is_trained):
    graph = layer(heads, kv_heads, optimizer=training.SGD(0.1) if is_trained else None, gives_gradients=True)
    program = gs.shard(graph, nproc=nproc)
    if kv_heads > 1 or not is_trained:  # In training, ranks cannot share the only KV head.
        assert [{len(own) for own in segments(program, name)} for name in ("qkv", "gate_up")] == [{3}, {2}]
    assert_agrees(graph, program)
    assert gs.compare(graph, program, FEEDS)


def test_a_shared_kv_head_counts_once_in_the_plan_and_in_a_checkpoint():
    graph = layer(4, 1)
    program = gs.shard(graph, nproc=2)
    whole, own = (
        sum(node.type.nbytes for node in each.nodes if node.is_variable) for each in (graph, program.graphs[0])
    )
    assert f"{own / whole:.0%} of one device's" in str(program)
    with gs.Session() as session, gs.Executor(nproc=2, timeout=60) as executor:
        np.testing.assert_equal(training.read_variables(executor, program), training.read_variables(session, graph))


def test_a_fused_constant_with_a_trained_adapter_can_be_quantized():
    rng, b = np.random.default_rng(0), gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[3, 64])
    fused, down = (b.create_const(np.float32(rng.normal(size=size) / 8)) for size in [(64, 128), (64, 64)])
    first, second = (b.create_variable(np.float32(rng.normal(size=size) / 8)) for size in [(64, 4), (4, 128)])
    gate, up = ops.Split(1, x @ fused + x @ first @ second, 2, num_split=2)
    graph = b.build_and_reset([(ops.Swish(gate) * up) @ down])
    program = gs.shard(graph, nproc=2)
    assert (
        segments(program, fused.name) == segments(program, second.name) == [((0, 32), (64, 96)), ((32, 64), (96, 128))]
    )
    feeds = {"x": rng.normal(size=(3, 64))}
    expected = gs.simulate(gs.quantize(graph, "q8_0"), feeds)[0]
    for results in gs.simulate(gs.quantize(program, "q8_0"), feeds):
        np.testing.assert_allclose(results, expected, atol=1e-4)


def test_on_a_mesh():
    graph = layer(optimizer=training.AdamW(0.01), gives_gradients=True)
    program = gs.shard(graph, mesh={"dp": 2, "tp": 2}, hints={"x": {"dp": 0}, "gate_up/m": {"dp": 0}})
    assert segments(program, "gate_up/m") == [((0, 10), (20, 30)), ((10, 20), (30, 40))] * 2
    assert_agrees(graph, program)


def test_a_hint_on_the_fused_dimension_gives_plain_slices():
    graph = layer(optimizer=training.SGD(0.1), gives_gradients=True)
    program = gs.shard(graph, nproc=2, hints={"gate_up": 1})
    assert segments(program, "gate_up") == [((0, 20),), ((20, 40),)]
    assert_agrees(graph, program)


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 60))])
def test_hints_on_any_values(seed):
    choose = random.Random(seed).choice
    graph = layer(*choose([(4, 4), (6, 3), (4, 2)]), optimizer=choose([None, training.AdamW(0.01)]))
    values = [value for node in graph.nodes for value in node.outputs[:1] if value.type.shape and not value.type.known]
    mesh = choose([{"a": 2}, {"a": 3}, {"a": 2, "b": 2}])
    hints = {}
    for value in (choose(values) for _ in range(choose([1, 2, 3]))):
        dims = [dim for dim, size in enumerate(value.type.shape) if isinstance(size, int) or mesh["a"] == 2]
        hints[value.node.name] = {choose(list(mesh)): choose(["replicated", *dims])}
    try:
        program = gs.shard(graph, mesh=mesh, hints=hints)
    except gs.GraphError as error:
        assert re.match("the hint for .* (cannot be followed|along two axes)", str(error))
        return
    assert_agrees(graph, program)


def test_a_segment_that_is_fused_again():
    rng, b = np.random.default_rng(0), gs.GraphBuilder()
    x = b.create_input(0, name="x", data_type=np.float64, shape=[2, 5, WIDTH])
    outer, inner, down = (b.create_variable(rng.normal(size=size)) for size in [(WIDTH, 48), (WIDTH, 32), (16, WIDTH)])
    pair, third = ops.SplitV(x @ outer, [32, 16], 2, 2, num_split=2)
    first, second = ops.Split(2, pair + x @ inner, 2, num_split=2)
    graph = b.build_and_reset([(ops.Tanh(first) * ops.Tanh(second) * ops.Tanh(third)) @ down])
    assert_agrees(graph, gs.shard(graph, nproc=2))


@pytest.mark.slow
def test_training_moves_between_ranks_through_a_checkpoint():
    graph = layer(6, 3, optimizer=training.AdamW(0.01))
    evaluation = layer(6, 3)
    on_two, on_three = gs.shard(graph, nproc=2), gs.shard(graph, nproc=3)
    with gs.Session() as session, gs.Executor(nproc=2, timeout=60) as two, gs.Executor(nproc=3, timeout=60) as three:
        expected = [session.run(graph, FEEDS)[0] for _ in range(5)]
        losses = [two.run(on_two, FEEDS)[1][0] for _ in range(3)]
        training.load_checkpoint(three, on_three, training.save_checkpoint(two, on_two, "c.safetensors"))
        losses += [three.run(on_three, FEEDS)[2][0] for _ in range(2)]
        np.testing.assert_allclose(losses, expected, atol=1e-10)
        results = three.run(gs.shard(evaluation, like=on_three), FEEDS)[0]
        np.testing.assert_allclose(results, session.run(evaluation, FEEDS), atol=1e-8)


def test_fixed_point_has_the_same_bits_and_the_ranks_can_be_saved():
    rng, b = np.random.default_rng(0), gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[2, 5, WIDTH])
    fused, down = (b.create_variable(np.float32(rng.normal(size=size) / 4)) for size in [(WIDTH, 40), (20, WIDTH)])
    gate, up = ops.Split(2, x @ fused, 2, num_split=2)
    graph = b.build_and_reset(gs.grad((ops.Tanh(gate) * up) @ down, [x, fused]))
    program = gs.shard(graph, nproc=3)
    assert len(program.graphs[0].values_by_name[fused.name].node.placement.splits[0].segments) == 2
    (expected,) = gs.simulate(gs.fixed_point(graph, 16), FEEDS)
    for results in gs.simulate(gs.fixed_point(list(map(gs.load, program.save("ranks"))), 16), FEEDS):
        assert_same_bits(results, expected)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_an_imported_gpt2(device):
    config = transformers.GPT2Config(n_embd=32, n_head=4, n_layer=1, vocab_size=40, bos_token_id=0, eos_token_id=0)
    with torch.device(device):
        model = transformers.GPT2LMHeadModel(config).eval()
        imported = gs.from_torch(model, (), {"input_ids": torch.zeros(2, 6, dtype=torch.int64), "use_cache": False})
    b = gs.GraphBuilder()
    tokens = b.create_input(0, name="input_ids", data_type=np.int64, shape=[2, 6])
    (logits,) = b.inline(imported, [tokens], trainable=True)
    loss = ops.MseLoss(logits, logits * 0)
    step = training.minimize(loss, training.AdamW(0.01), clip_norm=1.0)
    graph = b.build_and_reset([loss, step.grad_norm])
    program = gs.shard(graph, nproc=2)
    assert {len(own) for own in segments(program, "transformer.h.0.attn.c_attn.weight")} == {3}
    assert gs.check(program) == []
    assert device == "meta" or gs.compare(graph, program, {"input_ids": np.arange(12).reshape(2, 6)})

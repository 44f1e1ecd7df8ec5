"""The schemes find layers, sequences and experts in models from transformers."""

import functools

import pytest
from scheme_models import assert_same_outputs, collectives
from torch_models import ARCHITECTURES, dynamic_shapes_for, inputs_for, settings_for, tiny_model

import graphsdk as gs
from graphsdk import ops, training

pytestmark = pytest.mark.slow


@functools.cache
def training_step(name):
    architecture = ARCHITECTURES[name]
    inputs, settings = inputs_for(architecture, 4, 6), settings_for(architecture)
    dynamic_shapes = dynamic_shapes_for(inputs) | dict.fromkeys(settings)
    model = gs.from_torch(tiny_model(architecture), (), inputs | settings, dynamic_shapes=dynamic_shapes)
    b = gs.GraphBuilder(name)
    fed = [
        b.create_input(index, name=node.name, data_type=node.type.dtype, shape=node.type.shape)
        for index, node in enumerate(model.inputs)
    ]
    loss = ops.ReduceMean(ops.Sin(b.inline(model, fed, trainable=True)[0]), [], noop_with_empty_axes=False)
    step = training.minimize(loss, training.AdamW(1e-3), clip_norm=1.0)
    return b.build_and_reset([loss, step.grad_norm]), {key: tensor.numpy() for key, tensor in inputs.items()}


@pytest.mark.parametrize("name", ["qwen2", "gpt_neox", "bert", "t5", "resnet", "mixtral", "deepseek_v3"])
def test_all_schemes_at_once(name):
    graph, feeds = training_step(name)
    batch_axis = "ep" if name in ("mixtral", "deepseek_v3") else "dp"
    options = {"sequence_parallel": name != "resnet", "zero": 1, "microbatches": 2, "recompute": "full"}
    program = gs.shard(graph, tp=2, pp=2, **{batch_axis: 2}, **options)
    assert gs.check(program) == []
    assert_same_outputs(program, graph, feeds, 1e-4)


@pytest.mark.parametrize("name", ["qwen2", "bert", "t5", "resnet", "mixtral", "deepseek_v3"])
def test_data_parallelism_gathers_nothing(name):
    graph, _ = training_step(name)
    assert set(collectives(gs.shard(graph, dp=2).graphs[0])) == {"AllReduce"}


@pytest.mark.parametrize("name", ["phi3", "mixtral"])
def test_fused_weights_that_are_indexed_or_stacked_are_split_by_segments(name):
    graph, feeds = training_step(name)
    program = gs.shard(graph, tp=3)
    assert set(collectives(program.graphs[0])) == {"AllReduce"}
    assert_same_outputs(program, graph, feeds, 1e-4)

"""Whole transformers models through from_torch, against eager torch."""

import collections

import numpy as np
import pytest
import torch
import transformers
from torch_models import (
    ARCHITECTURES,
    DENSE_DECODERS,
    LAYERS,
    dynamic_shapes_for,
    inputs_for,
    settings_for,
    tiny_model,
)

import graphsdk as gs
from graphsdk import ops

QUICK = ("llama", "resnet")


def cases(names):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in names]


def imported(model, example):
    return gs.from_torch(model, (), example, dynamic_shapes_for(example))


def as_feeds(inputs):
    return {name: tensor.numpy() for name, tensor in inputs.items()}


def eager(model, inputs, **settings):
    with torch.no_grad():
        return [tensor.numpy() for tensor in model(**inputs, **settings).to_tuple()]


def assert_match(outputs, expected):
    for got, want in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4, strict=True)


def operator_counts(graph):
    return collections.Counter(node.op.name for node in graph.nodes)


def layer_of(node):
    """Return the number of the layer that a node came from, or None."""
    path = node.annotations.get("module", "").split(".")
    return int(path[path.index("layers") + 1]) if "layers" in path else None


@pytest.mark.parametrize("name", cases(ARCHITECTURES))
def test_a_model_matches_torch_at_other_sizes(name, world):
    architecture = ARCHITECTURES[name]
    model = tiny_model(architecture)
    graph = imported(model, inputs_for(architecture, batch=2, length=12))
    inputs = inputs_for(architecture, batch=3, length=17, seed=1)
    feeds, expected = as_feeds(inputs), eager(model, inputs, **settings_for(architecture))

    loaded = gs.load(graph.save("model.pbtxt"))
    for engine, own in (("torch", loaded), ("onnxruntime", graph)):
        with gs.Session(engine=engine) as session:
            assert_match(session.run(own, feeds), expected)
    single = inputs_for(architecture, batch=1, length=1, seed=2)
    assert_match(gs.simulate(graph, as_feeds(single))[0], eager(model, single, **settings_for(architecture)))

    for size in (2, 3):
        program = gs.shard(loaded, nproc=size)
        assert gs.check(program) == []
        for outputs in world(size).run(program, feeds):
            assert_match(outputs, expected)
        if name in (*DENSE_DECODERS, "mixtral", "qwen3_moe"):
            collectives = [node for node in program.graphs[0].nodes if node.traits.collective]
            in_layers = [(layer_of(node), node.op) for node in collectives if layer_of(node) is not None]
            per_layer = 1 if name == "gpt_neox" else 2  # Its attention and MLP run side by side, and share one.
            assert in_layers == [(layer, ops.HcomAllReduce) for layer in range(LAYERS) for _ in range(per_layer)]


def test_a_decoder_reads_as_its_operators():
    architecture = ARCHITECTURES["llama"]
    graph = imported(tiny_model(architecture), inputs_for(architecture, batch=2, length=12))
    counts = operator_counts(graph)
    assert (counts["RmsNorm"], counts["RotaryMul"], counts["Rsqrt"], counts["Neg"]) == (
        2 * LAYERS + 1,
        2 * LAYERS,
        0,
        0,
    )
    attentions = [node for node in graph.nodes if node.op is ops.PromptFlashAttention]
    assert [node.input("key").type.shape for node in attentions] == [("batch", 3, "seq", 8)] * LAYERS
    assert [node.annotations["module"] for node in attentions] == [f"model.layers.{n}.self_attn" for n in range(LAYERS)]
    assert graph.output_names == ("logits",)
    assert all("transformers" in node.source.file for node in graph.nodes if node.traits.matmul)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_attention_that_transformers_spells_out_is_found(name):
    architecture = ARCHITECTURES[name]
    model = tiny_model(architecture, attn_implementation="eager")
    graph = imported(model, inputs_for(architecture, batch=2, length=12))
    counts = operator_counts(graph)
    assert (counts["PromptFlashAttention"], counts["SoftmaxV2"]) == (LAYERS, 0)
    inputs = inputs_for(architecture, batch=3, length=17, seed=1)
    assert_match(gs.simulate(graph, as_feeds(inputs))[0], eager(model, inputs, **settings_for(architecture)))


@pytest.mark.parametrize("name", cases(["llama", "qwen2", "bert", "t5", "mixtral", "deepseek_v3", "resnet"]))
def test_gradients_match_autograd(name):
    architecture = ARCHITECTURES[name]
    model = tiny_model(architecture)
    inputs = inputs_for(architecture, batch=3, length=9)
    for ids in (tensor for key, tensor in inputs.items() if key.endswith("ids")):
        ids[1, 2] = 0  # The padding's row of the embedding gets no gradient.
    results = model(**inputs, **settings_for(architecture)).to_tuple()
    cotangents = [torch.randn_like(result) for result in results]
    sum((result * own).sum() for result, own in zip(results, cotangents, strict=True)).backward()

    b = gs.GraphBuilder()
    outputs = b.inline(gs.from_torch(model, (), inputs), as_feeds(inputs), trainable=True)
    terms = [ops.Reshape(output * own.numpy(), [-1]) for output, own in zip(outputs, cotangents, strict=True)]
    variables = b.variables
    gradients = gs.grad(ops.ReduceSum(ops.ConcatV2(terms, 0), [0]), list(variables.values()))
    (values,) = gs.simulate(b.build_and_reset(gradients), {})

    expected = {name: own.grad.numpy() for name, own in model.named_parameters() if own.grad is not None}
    assert variables.keys() == expected.keys()
    for name, value in zip(variables, values, strict=True):
        np.testing.assert_allclose(value, expected[name], atol=1e-4 * max(1, abs(expected[name]).max()), err_msg=name)


def real_inputs(kind, batch, length):
    generator = torch.Generator().manual_seed(batch)
    if kind == "image":
        return {"pixel_values": torch.randn(batch, 3, 224, 224, generator=generator)}
    if kind == "audio":
        return {"input_features": torch.randn(batch, 80, 3000, generator=generator) * 0.3}
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, length // 2 :] = 0
    return {"input_ids": torch.randint(50257, (batch, length), generator=generator), "attention_mask": mask}


def results_on_one_and_two_ranks(model, kind):
    graph = imported(model, real_inputs(kind, batch=2, length=8))
    inputs = real_inputs(kind, batch=1, length=13)
    return inputs, [gs.simulate(own, as_feeds(inputs))[-1][0] for own in (graph, gs.shard(graph, nproc=2))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("repository", "class_name", "kind"),
    [
        ("distilbert/distilgpt2", "AutoModelForCausalLM", "text"),
        ("google/vit-base-patch16-224", "AutoModelForImageClassification", "image"),
        ("microsoft/resnet-50", "AutoModelForImageClassification", "image"),
    ],
)
def test_real_weights(repository, class_name, kind):
    model = getattr(transformers, class_name).from_pretrained(repository).eval()
    inputs, results = results_on_one_and_two_ranks(model, kind)
    (expected,) = eager(model, inputs, **({"use_cache": False} if kind == "text" else {}))
    for result in results:
        # GPT-2's logits reach -100, where the last digit of a float32 is 1e-5.
        np.testing.assert_allclose(result, expected, rtol=2e-6, atol=1e-4)


@pytest.mark.slow
def test_real_whisper_is_as_near_to_float64_as_torch_is():
    """This encoder magnifies rounding: torch's own float32 is up to 2e-3 from its float64 in a few elements."""
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").eval().encoder
    inputs, results = results_on_one_and_two_ranks(model, "audio")
    (in_torch,) = eager(model, inputs)
    (exact,) = eager(model.double(), {name: tensor.double() for name, tensor in inputs.items()})
    for result in results:
        assert abs(result - exact).mean() < 2 * abs(in_torch - exact).mean()
        assert np.quantile(abs(result - in_torch), 0.99) < 1e-4
        assert abs(result - exact).max() < 1e-2

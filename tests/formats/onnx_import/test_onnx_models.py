"""Whole models: those that torch exports, and a real one."""

import collections
import warnings

import numpy as np
import onnxruntime
import pytest
import torch
from torch_models import ARCHITECTURES, DENSE_DECODERS, LAYERS, inputs_for, settings_for, tiny_model

import graphsdk as gs
from graphsdk import ops

TEXT_AXES = {"input_ids": "seq", "attention_mask": "seq", "decoder_input_ids": "new"}


class FirstOutput(torch.nn.Module):
    def __init__(self, model, names, settings):
        super().__init__()
        self.model, self.names, self.settings = model, names, settings

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True)), **self.settings)[0]


def exported(name, opset=20):
    """A tiny model, and the path of its ONNX file, in which the batch and the lengths have names."""
    architecture = ARCHITECTURES[name]
    has_experts = "num_experts_per_tok" in architecture.config
    model = tiny_model(architecture, **({"experts_implementation": "batched_mm"} if has_experts else {}))
    inputs = inputs_for(architecture, batch=2, length=7)
    module = FirstOutput(model, list(inputs), settings_for(architecture)).eval()
    axes = {key: {0: "batch"} | ({1: TEXT_AXES[key]} if key in TEXT_AXES else {}) for key in inputs}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            f"{name}.onnx",
            dynamo=False,
            opset_version=opset,
            input_names=list(inputs),
            output_names=["y"],
            dynamic_axes=axes,
        )
    return module, f"{name}.onnx"


def op_counts(graph):
    return collections.Counter(node.op.name for node in graph.nodes)


def head_counts(graph):
    return [node.attrs["num_heads"] for node in graph.nodes if node.op is ops.PromptFlashAttention]


def assert_splits_by_heads(program, heads, layers):
    """Each layer has two all-reduces. The embedding may have one more."""
    assert set(head_counts(program.graphs[0])) <= {heads}
    assert op_counts(program.graphs[0])["HcomAllReduce"] in (2 * layers, 2 * layers + 1)


def check_exported(name, opset):
    module, path = exported(name, opset)
    graph = gs.import_onnx(path)
    inputs = inputs_for(ARCHITECTURES[name], batch=3, length=11, seed=1)
    with torch.no_grad():
        expected = module(*inputs.values()).numpy()
    feeds = {key: tensor.numpy() for key, tensor in inputs.items()}
    assert graph.input_names == tuple(feeds) and graph.output_names == ("y",)
    program = gs.shard(graph, nproc=3)
    for (result,) in [*gs.simulate(gs.load(graph.save("saved.pbtxt")), feeds), *gs.simulate(program, feeds)]:
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)
    if name == "gpt_neox":
        # Attention and the MLP run side by side, so they share an all-reduce. The embedding has one more.
        assert head_counts(program.graphs[0]) == [2] * LAYERS
        assert op_counts(program.graphs[0])["HcomAllReduce"] == LAYERS + 1
    elif name in DENSE_DECODERS or name == "bert":
        assert_splits_by_heads(program, heads=2, layers=LAYERS)
    return graph


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "llama"])
def test_a_model_from_torch_matches_at_other_sizes_and_splits(name):
    check_exported(name, opset=20)


@pytest.mark.parametrize("opset", [14, 20])
def test_a_llama_gets_its_fused_operators_back(opset):
    counts = op_counts(check_exported("llama", opset))
    assert [counts[name] for name in ("PromptFlashAttention", "RotaryMul", "RmsNorm")] == [LAYERS, 2 * LAYERS, 5]


@pytest.mark.slow
def test_the_gradients_of_an_imported_model_are_autograds():
    module, path = exported("bert")
    inputs = inputs_for(ARCHITECTURES["bert"], batch=3, length=9)
    inputs["input_ids"].clamp_(min=1)  # torch gives the padding token no gradient, which its file does not record.
    slopes = torch.randn(3, 9, 48, generator=torch.Generator().manual_seed(0))
    (module(*inputs.values()) * slopes).sum().backward()

    b = gs.GraphBuilder()
    (y,) = b.inline(gs.load(path), {key: tensor.numpy() for key, tensor in inputs.items()}, trainable=True)
    # torch stores a Linear's matrix transposed and under another name.
    parameters = {name: own for name, own in module.named_parameters() if name in b.variables}
    assert len(parameters) > 20
    gradients = gs.grad(ops.ReduceSum(y * slopes.numpy(), [0, 1, 2]), [b.variables[name] for name in parameters])
    for result, parameter in zip(gs.simulate(b.build_and_reset(gradients))[0], parameters.values(), strict=True):
        np.testing.assert_allclose(result, parameter.grad.numpy(), rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_minilm_matches_onnxruntime_and_splits_by_heads(world):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 30000, (3, 17))
    mask = (np.arange(17) < np.array([[17], [9], [4]])).astype(np.int64)
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
    (expected,) = onnxruntime.InferenceSession(path).run(None, feeds)

    graph = gs.import_onnx(path)
    assert [op_counts(graph)[name] for name in ("PromptFlashAttention", "LayerNorm", "GeluV2")] == [6, 13, 6]
    program = gs.shard(graph, nproc=2)
    assert_splits_by_heads(program, heads=6, layers=6)
    results = [
        *gs.simulate(graph, feeds),
        *gs.simulate(graph, feeds, engine="onnxruntime"),
        *world(2).run(program, feeds),
    ]
    for (result,) in results:
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-4)

"""A model's graph in a half type or a block format."""

import numpy as np
import pytest
import torch
from tiny_models import CONFIGS, FAMILY_CONFIGS, model_for_gguf, reference

import graphsdk as gs
from graphsdk.ir import FileWeight, dtypes

TOKENS = np.random.default_rng(0).integers(3, 259, (1, 12))
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
QUICK = [("llama3", "bf16"), ("gpt2", "fp16"), ("deepseek_v3", "fp16")]
CASES = [
    pytest.param(name, dtype, marks=() if (name, dtype) in QUICK else pytest.mark.slow)
    for name in CONFIGS | FAMILY_CONFIGS
    for dtype in HALVES
]


def logits_of(graph):
    with gs.Session(engine="torch") as session:
        (prompt,) = session.run(graph, {"tokens": TOKENS[:, :-1], "position": 0})
        (step,) = session.run(graph, {"tokens": TOKENS[:, -1:], "position": 11})
    return np.concatenate([prompt, step], 1).astype(np.float32)


def typical_error(got, want):
    """The median over the tokens, because rounding may give a few of them other experts."""
    return np.median(np.abs(got - want).max(-1))


def matrix_types(graph):
    return {node.name: node.type for node in graph.nodes if node.is_constant and node.type.dtype in dtypes.BLOCKS}


@pytest.mark.parametrize(("name", "dtype"), CASES)
@torch.no_grad()
def test_a_half_type_rounds_about_as_much_as_in_transformers(tiny, name, dtype):
    model = reference(tiny(name))
    want = model(torch.tensor(TOKENS)).logits.numpy()
    model = type(model).from_pretrained(tiny(name), dtype=HALVES[dtype], experts_implementation="eager")
    theirs = model(torch.tensor(TOKENS)).logits.float().numpy()
    got = logits_of(gs.models.build_graph(tiny(name), dtype=dtype))
    assert typical_error(got, want) < 2 * typical_error(theirs, want)


@pytest.mark.parametrize("name", ["llama3", "gpt2", "mixtral"])
def test_nothing_large_is_promoted_and_no_weight_is_read(tiny, name):
    before = FileWeight.bytes_read
    graph = gs.models.build_graph(tiny(name), dtype="bf16")
    rank = gs.shard(graph, tp=2).graphs[0]
    assert FileWeight.bytes_read == before
    large = [node for node in rank.nodes if node.is_variable or node.traits.matmul or node.traits.attention]
    collectives = [node for node in rank.nodes if node.op.name.startswith("Hcom")]
    assert {node.type.dtype for node in large + collectives} == {dtypes.BF16}


@pytest.mark.parametrize("name", ["llama3", "gpt2"])
def test_a_block_format_has_the_matrices_that_quantize_converts(tiny, name):
    graph = gs.models.build_graph(tiny(name), dtype="q8_0")
    quantized = gs.quantize(gs.models.build_graph(tiny(name)), "q8_0")
    assert matrix_types(graph) == matrix_types(quantized) != {}
    assert {node.type.dtype for node in graph.nodes if node.is_variable or node.traits.matmul} == {dtypes.FP16}
    np.testing.assert_allclose(logits_of(graph), logits_of(quantized), atol=0.05)


@pytest.mark.parametrize("dtype", ["bf16", "q8_0"])
def test_bert(tmp_path_factory, dtype):
    folder = model_for_gguf("bert", tmp_path_factory.getbasetemp())
    feeds = {"tokens": [[5, 6, 7, 0]], "mask": [[1, 1, 1, 0]]}
    with gs.Session(engine="torch") as session:
        got, want = (session.run(gs.models.build_graph(folder, dtype=own), feeds)[0] for own in (dtype, None))
    assert got.itemsize == 2
    np.testing.assert_allclose(got.astype(np.float32), want, atol=0.01)


@pytest.mark.parametrize("dtype", ["bf16", "BFloat16", gs.DataType.DT_BF16])
def test_the_spellings_of_a_dtype(tiny, dtype):
    assert gs.models.build_graph(tiny("gpt2"), dtype=dtype).outputs[0].type.dtype is dtypes.BF16


@pytest.mark.parametrize("dtype", ["fp8", gs.DataType.DT_INT8, 1, ["bf16"]])
def test_another_dtype_is_refused(tiny, dtype):
    with pytest.raises(gs.ConfigError, match="dtype must be one of fp32, bf16, fp16, q4_0"):
        gs.models.build_graph(tiny("gpt2"), dtype=dtype)


def test_experts_in_a_block_format_are_refused_by_name(tiny):
    with pytest.raises(gs.ModelError, match=r"model\.layers\.0\.block_sparse_moe\.experts cannot be q8_0"):
        gs.models.build_graph(tiny("mixtral"), dtype="q8_0")

"""Finding the layers of single-device graphs and of ranks' graphs."""

import collections
import functools
import re

import numpy as np
import pytest
from scheme_models import Decoder
from weightless_llama import TINY, llama, rank_of

import graphsdk as gs
from graphsdk import ops
from graphsdk.transforms.excerpts.layers import GraphLayers

WEIGHTS_OF_A_LAYER = 9


@functools.cache
def tiny(trains=False):
    return llama(**TINY, trains=trains)


def layers_of(graph):
    layers = GraphLayers(graph)
    return [layers.nodes_of(number) for number in range(layers.count)]


def weights(nodes):
    return {value.node.name for node in nodes for value in node.operands if not value.node.inputs}


def owners(graph, pattern=r"layers\.(\d+)\."):
    """For each layer that is found, how many weights it reads of each of the model's layers."""

    def count(nodes):
        return collections.Counter(int(match[1]) for name in weights(nodes) if (match := re.search(pattern, name)))

    return list(map(count, layers_of(graph)))


def whole(*numbers, count=WEIGHTS_OF_A_LAYER):
    return [{number: count} for number in numbers]


def operators(nodes):
    computing = (node for node in nodes if not node.is_constant and not (node.types and node.type.known))
    return collections.Counter(node.op.name for node in computing)


@pytest.mark.parametrize("scheme", [{"tp": 2}, {"tp": 2, "sequence_parallel": True}], ids=str)
def test_a_rank_has_the_layers_of_its_model_without_the_embedding_and_the_head(scheme):
    graph = rank_of(tiny(), **scheme)
    assert owners(tiny()) == owners(graph) == whole(0, 1, 2, 3)
    for nodes in layers_of(graph):
        assert weights(nodes).isdisjoint({"embed_tokens.weight", "norm.weight", "lm_head.weight"})
        assert operators(nodes)["HcomAllReduce"] + operators(nodes)["HcomReduceScatter"] == 2


def test_a_layer_comes_with_its_backward_pass_and_without_the_optimiser():
    layers = layers_of(tiny(trains=True))
    assert owners(tiny(trains=True)) == whole(0, 1, 2, 3)
    for nodes in layers:
        names = {node.name for node in nodes}
        assert {node for node in tiny(trains=True).nodes if node.provenance.gradient_of in names} <= set(nodes)
        assert operators(nodes) == operators(layers[0]) and operators(nodes)["AttentionGrad"] == 1
        assert not any(node.provenance.update_of for node in nodes)


def test_a_stage_shows_one_microbatch_with_its_transfers():
    graph = rank_of(tiny(trains=True), 1, pp=4, microbatches=4)
    (nodes,) = layers_of(graph)
    assert owners(graph) == whole(1)
    counts = operators(nodes)
    assert [counts[name] for name in ("PromptFlashAttention", "AttentionGrad")] == [1, 1]
    assert [counts[name] for name in ("HcomReceive", "HcomSend")] == [2, 2]


def test_half_a_layer_at_the_start_of_a_stage_is_its_layer_0():
    assert owners(rank_of(tiny(), 1, pp=2, cuts=("Add_2",))) == [{1: 4}, *whole(2, 3)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "rank", "numbers"),
    [
        ({"pp": 2, "chunks": 2}, 1, (1, 3)),
        ({"tp": 2, "pp": 2, "dp": 2, "zero": 3, "sequence_parallel": True, "recompute": "full"}, 4, (2, 3)),
    ],
)
def test_schemes_combine(scheme, rank, numbers):
    assert owners(rank_of(tiny(trains=True), rank, microbatches=4, **scheme)) == whole(*numbers)


@pytest.mark.slow
@pytest.mark.parametrize(("mlp", "scheme"), [("dense", {"tp": 2}), ("routed_mixture", {"ep": 2})])
def test_equal_layers_have_equal_nodes_with_named_sizes_and_with_experts(mlp, scheme):
    first, second, last = map(operators, layers_of(rank_of(Decoder(mlp, layers=3).step(), **scheme)))
    assert first == second == last


@pytest.mark.slow
def test_a_layer_of_bert_ends_with_its_own_norm():
    import torch
    import transformers
    from tiny_models import BERT

    model = transformers.BertForMaskedLM(transformers.BertConfig(**BERT)).eval()
    graph = gs.from_torch(model, (torch.zeros(2, 6, dtype=torch.int64),), dynamic_shapes=(["batch", "seq"],))
    assert owners(graph, r"layer\.(\d+)\.") == whole(0, 1, count=16)
    assert not any("cls" in name or "embeddings" in name for nodes in layers_of(graph) for name in weights(nodes))


def test_attention_may_be_spelled_out():
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[2, 4, 8])

    def linear(x, name):
        return x @ b.create_const(np.ones((8, 8), np.float32), name=name)

    for layer in ("layers.0", "layers.1"):
        query, key, value = (linear(x, f"{layer}.{name}") for name in "qkv")
        x = x + ops.SoftmaxV2(ops.BatchMatMul(query, key, adj_x2=True)) @ value
        x = x + ops.Relu(linear(x, f"{layer}.mlp"))
    assert owners(b.build_and_reset([linear(x, "head")])) == whole(0, 1, count=4)


def test_a_model_with_no_attention_is_cut_as_shard_cuts_it():
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[2, 8])
    for layer in range(3):
        up = b.create_const(np.ones((8, 32), np.float32), name=f"layers.{layer}.up")
        down = b.create_const(np.ones((32, 8), np.float32), name=f"layers.{layer}.down")
        x = x + ops.Relu(x @ up) @ down
    graph = b.build_and_reset([x])
    assert owners(graph) == whole(0, 1, 2, count=2)
    assert owners(rank_of(graph, 1, pp=3, microbatches=2)) == whole(1, count=2)

"""The graphs for training: their variables, their dropout, and the attention that stores its scores."""

import json
from pathlib import Path

import numpy as np
import pytest

import graphsdk as gs
from graphsdk import ops
from graphsdk.ir import dtypes
from graphsdk.models.catalog import build_from, open_checkpoint

BATCH, LENGTH, HEADS = 8, 12, 8
SIZES = {"vocab_size": 320, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": HEADS}
LLAMA = SIZES | {"intermediate_size": 256, "num_key_value_heads": 4, "attention_dropout": 0.1}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
EXPERTS = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SETTINGS = {
    "gpt2": SIZES,
    "llama": LLAMA,
    "mistral": LLAMA | {"sliding_window": 4},
    "mixtral": LLAMA,
    "deepseek_v3": LLAMA | LATENT | EXPERTS | {"num_key_value_heads": HEADS, "first_k_dense_replace": 1},
}
SCHEMES = [
    {"tp": 4},
    {"tp": 2, "sequence_parallel": True},
    {"pp": 2, "microbatches": 2},
    {"dp": 2},
    {"tp": 2, "pp": 2, "dp": 2, "microbatches": 2, "recompute": "attention"},
]
FEEDS = {"tokens": np.random.default_rng(0).integers(3, 259, (2, LENGTH))}


def for_training(family, changes=None, **options):
    Path("config.json").write_text(json.dumps({"model_type": family} | SETTINGS[family] | (changes or {})))
    checkpoint = open_checkpoint("config.json", weights=False)
    return build_from(checkpoint, LENGTH, kv_cache=False, training=True, **options)


def step_of(graph):
    """A step of plain gradient descent, which leaves each gradient on the ranks that have its variable."""
    b = gs.GraphBuilder("step")
    tokens = b.create_input(0, name="tokens", data_type=dtypes.INT64, shape=[BATCH, LENGTH])
    targets = b.create_input(1, name="targets", data_type=dtypes.INT64, shape=[BATCH, LENGTH])
    seed = b.create_input(2, name="seed", data_type=dtypes.INT64, shape=[])
    (logits,) = b.inline(graph, [tokens, seed], trainable=True)
    loss = ops.CrossEntropyLoss(logits, targets)
    variables = list(b.variables.values())
    for variable, gradient in zip(variables, gs.grad(loss, variables), strict=True):
        ops.Assign(variable, variable - gradient * 0.1)
    return b.build_and_reset([loss])


def operators(graph):
    return [node.op.name for node in graph.nodes]


def dropout_rates(graph):
    return [node.attrs["p"] for node in graph.nodes if node.traits.random]


@pytest.mark.parametrize(("family", "dtype"), [("gpt2", dtypes.FP16), ("deepseek_v3", dtypes.BF16)])
def test_exactly_the_parameters_are_variables_of_the_dtype(family, dtype):
    graph = for_training(family, dtype=dtype, stores_scores=True)
    variables = {node.name: node.type.dtype for node in step_of(graph).nodes if node.is_variable}
    names = [node.name for node in graph.nodes if node.name.endswith((".weight", ".bias"))]
    assert variables == dict.fromkeys(names, dtype)


def test_the_dropout_is_what_the_settings_ask_for():
    assert dropout_rates(for_training("gpt2")) == [0.1] * 7
    rates = {"embd_pdrop": 0.5, "attn_pdrop": 0, "resid_pdrop": 0.25}
    assert dropout_rates(for_training("gpt2", rates)) == [0.5, *[0.25] * 4]
    assert dropout_rates(for_training("llama", stores_scores=True)) == [0.1] * 2
    without = for_training("llama", {"attention_dropout": None})
    assert not dropout_rates(without) and without.input_names == ("tokens", "seed")


def test_what_cannot_be_trained_is_refused():
    with pytest.raises(gs.ModelError, match=r"attn_pdrop in config\.json must be a number from 0 to below 1"):
        for_training("gpt2", {"attn_pdrop": 1})
    with pytest.raises(gs.ConfigError, match="q8_0 cannot be trained"):
        for_training("gpt2", dtype="q8_0")
    with pytest.raises(gs.ConfigError, match="kv_cache=False"):
        build_from(open_checkpoint("config.json", weights=False), stores_scores=True)


@pytest.mark.parametrize("name", ["gpt2", "mistral", pytest.param("deepseek_v3", marks=pytest.mark.slow)])
def test_stored_scores_give_the_same_logits_and_drop_the_same(tiny, name):
    checkpoint = open_checkpoint(tiny(name))
    checkpoint.config["attention_dropout"] = 0.2
    fused, stored = (build_from(checkpoint, kv_cache=False, training=True, stores_scores=own) for own in (False, True))
    with gs.Session(engine="torch") as session:
        (want,) = session.run(fused, FEEDS | {"seed": 1})
        (got,) = session.run(stored, FEEDS | {"seed": 1})
        (other,) = session.run(stored, FEEDS | {"seed": 2})
    np.testing.assert_allclose(got, want, atol=1e-4)
    assert np.abs(other - want).max() > 0.01


def test_stored_scores_are_split_by_heads_and_can_be_recomputed():
    step = step_of(for_training("mistral", dtype="bf16", stores_scores=True))
    rank = gs.shard(step, tp=4, recompute="attention").graphs[0]
    softmaxes = [node for node in rank.nodes if node.op.name == "SoftmaxV2" and len(node.type.sizes) == 4]
    assert [(node.type.dtype, node.type.sizes) for node in softmaxes] == [(dtypes.BF16, (BATCH, 2, LENGTH, LENGTH))] * 4
    assert "HcomAllGather" not in operators(rank)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dtype", "stores_scores"),
    [
        ("gpt2", "fp16", True),
        ("llama", "bf16", False),
        ("mistral", "bf16", True),
        ("mixtral", "fp16", False),
        ("deepseek_v3", "bf16", True),
    ],
)
def test_a_step_is_split_checked_saved_and_loaded(family, dtype, stores_scores):
    step = step_of(for_training(family, dtype=dtype, stores_scores=stores_scores))
    has_experts = family in ("mixtral", "deepseek_v3")
    for scheme in [*SCHEMES, {"ep": 2}, {"ep": 2, "tp": 2}] if has_experts else SCHEMES:
        program = gs.shard(step, **scheme)
        assert not gs.check(program), scheme
    program.graphs[-1].save("rank.pbtxt")
    assert operators(gs.load("rank.pbtxt")) == operators(program.graphs[-1])

"""Sliding windows, YaRN, latent attention and mixtures of experts give the numbers that transformers gives."""

import functools
import itertools

import numpy as np
import pytest
import torch
import transformers
from tiny_models import BACKENDS, FAMILY_CONFIGS, greedy, reference

import graphsdk as gs
from graphsdk import ops
from graphsdk.models.catalog import build_from, open_checkpoint

TOKENS = np.random.default_rng(0).integers(3, 259, (3, 24))
MIXTURES = ["mixtral", "qwen3_moe", "stacked qwen3_moe", "deepseek_v3", "stacked deepseek_v3"]


def cases(names, *axes, quick):
    """Every combination. Those that are not listed as quick are slow."""
    return [
        pytest.param(*case, marks=() if case in quick else pytest.mark.slow) for case in itertools.product(names, *axes)
    ]


@functools.cache
def reference_logits(folder):
    return reference(folder)(torch.tensor(TOKENS)).logits.detach().numpy()


def assert_close(logits, want):
    np.testing.assert_allclose(logits, want, atol=1e-4)


def assert_decodes(run, want):
    """A prompt that is shorter than the window, single steps past it, a chunk that is longer, and one more step."""
    bounds = [0, 3, 4, 5, 6, 7, 8, 9, 23, 24]
    logits = [run({"tokens": TOKENS[:1, start:stop], "position": start}) for start, stop in itertools.pairwise(bounds)]
    assert_close(np.concatenate(logits, 1), want[:1])


@pytest.mark.parametrize(
    ("name", "engine"),
    cases(FAMILY_CONFIGS, BACKENDS, quick=[*((name, "torch") for name in FAMILY_CONFIGS), ("qwen3", "onnxruntime")]),
)
def test_cached_decoding(tiny, name, engine):
    graph = gs.models.build_graph(tiny(name))
    with gs.Session(engine=engine) as session:
        assert_decodes(lambda feed: session.run(graph, feed)[0], reference_logits(tiny(name)))


@pytest.mark.parametrize(("name", "engine"), cases(FAMILY_CONFIGS, BACKENDS, quick=[("deepseek_v3", "onnxruntime")]))
def test_whole_texts_without_a_cache(tiny, name, engine):
    with gs.Session(engine=engine) as session:
        (logits,) = session.run(gs.models.build_graph(tiny(name), kv_cache=False), {"tokens": TOKENS})
    assert_close(logits, reference_logits(tiny(name)))


@pytest.mark.parametrize(("name", "engine"), cases(FAMILY_CONFIGS, BACKENDS, quick=[("mixtral", "torch")]))
def test_a_batch_whose_rows_are_at_different_positions(tiny, name, engine):
    graph, want = build_from(open_checkpoint(tiny(name)), batch_size=3), reference_logits(tiny(name))
    rows, lengths = np.arange(3), np.array([2, 11, 6])
    padded = np.where(np.arange(11) < lengths[:, None], TOKENS[:, :11], 0)
    with gs.Session(engine=engine) as session:
        (logits,) = session.run(graph, {"tokens": padded, "position": [0, 0, 0]})
        assert_close(logits[rows, lengths - 1], want[rows, lengths - 1])
        for positions in lengths + np.arange(6)[:, None]:
            (logits,) = session.run(graph, {"tokens": TOKENS[rows, positions, None], "position": positions})
            assert_close(logits[:, 0], want[rows, positions])


SPLITS = [(2, "onnxruntime"), (3, "torch")]


@pytest.mark.parametrize(("name", "split"), cases(FAMILY_CONFIGS, SPLITS, quick=[("deepseek_v3", (3, "torch"))]))
def test_ranks_split_the_weights_and_give_the_same_logits(world, tiny, name, split):
    size, engine = split
    executor, want = world(size, BACKENDS[engine], engine), reference_logits(tiny(name))
    read_before = gs.ir.FileWeight.bytes_read
    graph = gs.models.build_graph(tiny(name))
    program = gs.shard(graph, nproc=size)
    assert gs.check(program) == []
    assert_decodes(lambda feed: executor.run(program, feed)[-1][0], want)
    uncached = gs.shard(gs.models.build_graph(tiny(name), kv_cache=False), nproc=size)
    assert_close(executor.run(uncached, {"tokens": TOKENS})[0][0], want)
    assert gs.ir.FileWeight.bytes_read == read_before  # Only the ranks read.

    for kind in ("o_proj.weight", ".experts."):
        whole, *parts = (
            sum(node.type.nbytes for node in own.nodes if kind in node.name and node.is_constant)
            for own in (graph, *program.graphs)
        )
        assert max(parts) <= 0.67 * whole


@pytest.mark.parametrize(("name", "split"), cases(FAMILY_CONFIGS, [(1, "torch"), (2, "onnxruntime")], quick=[]))
def test_greedy_generation(shared_ranks, tiny, name, split):
    nproc, engine = split
    prompts = ["héllo wörld", "a"][:nproc]
    model, tokenizer = reference(tiny(name)), transformers.AutoTokenizer.from_pretrained(tiny(name))
    results = gs.models.generate(tiny(name), prompts, max_new_tokens=12, nproc=nproc, engine=engine)
    want = [greedy(model, tokenizer(prompt)["input_ids"], 12)[0] for prompt in prompts]
    assert [result.token_ids for result in results] == want


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("qwen3", {"pp": 2}),
        ("mixtral", {"ep": 2}),
        ("deepseek_v3", {"pp": 2, "ep": 2}),
        ("mistral", {"tp": 2, "pp": 2}),
    ],
    ids=str,
)
def test_greedy_generation_with_each_scheme(shared_ranks, tiny, name, keywords):
    prompts = ["héllo wörld", "a", "bc"]  # Three do not divide by ep.
    model, tokenizer = reference(tiny(name)), transformers.AutoTokenizer.from_pretrained(tiny(name))
    results = gs.models.generate(tiny(name), prompts, max_new_tokens=8, **keywords)
    want = [greedy(model, tokenizer(prompt)["input_ids"], 8)[0] for prompt in prompts]
    assert [result.token_ids for result in results] == want


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"ep": 2}, "ep=2"), ({"tp": 2, "nproc": 3}, "is 2, but there are 3 ranks"), ({"pp": 0}, "pp must be")],
    ids=str,
)
def test_generation_refuses_a_scheme_before_any_rank_starts(tiny, keywords, message):
    with pytest.raises(gs.GraphSDKError, match=message):
        gs.models.generate(tiny("qwen3"), "a", **keywords)


def reference_gradients(folder, targets):
    """The gradients of transformers' parameters, under the names of graphsdk's constants."""
    model = reference(folder)
    (model(torch.tensor(TOKENS)).logits * torch.tensor(targets)).mean().backward()
    gradients = {}
    for name, parameter in model.named_parameters():
        if model.config.model_type == "mixtral":
            name = name.replace(".mlp.", ".block_sparse_moe.")
        if name.endswith("gate_up_proj"):
            for own, half in zip(("gate", "up"), parameter.grad.chunk(2, 1), strict=True):
                gradients[name.replace("gate_up", own) + ".weight"] = half.numpy()
        else:
            gradients[name + ".weight" if name.endswith("down_proj") else name] = parameter.grad.numpy()
    return gradients


@pytest.mark.parametrize(("name", "size"), cases([*MIXTURES, "qwen3"], [1, 2], quick=[("deepseek_v3", 1)]))
def test_exactly_the_parameters_are_trained_and_get_their_gradients(tiny, name, size):
    targets = np.random.default_rng(1).standard_normal((*TOKENS.shape, 259), np.float32)
    b = gs.GraphBuilder()
    tokens = b.create_input(0, name="tokens", shape=["batch", "length"], data_type=gs.DataType.DT_INT64)
    (logits,) = b.inline(gs.models.build_graph(tiny(name), kv_cache=False), [tokens], trainable=True)
    variables, want = dict(b.variables), reference_gradients(tiny(name), targets)
    assert sorted(variables) == sorted(want)  # So e_score_correction_bias and YaRN's tables are not among them.
    graph = b.build_and_reset(gs.grad(ops.ReduceMean(logits * targets, [0, 1, 2]), list(variables.values())))
    gradients = gs.simulate(gs.shard(graph, nproc=size), {"tokens": TOKENS})[-1]
    for own, gradient in zip(variables, gradients, strict=True):
        np.testing.assert_allclose(gradient, want[own], atol=1e-4 * np.abs(want[own]).max(), err_msg=own)


@pytest.mark.parametrize(("capacity", "attention"), [(4, "CachedAttention"), (5, "PromptFlashAttention")])
def test_a_window_that_covers_the_cache_costs_nothing(tiny, capacity, attention):
    graph, profile = gs.models.build_graph(tiny("mistral"), capacity=capacity), gs.Profile()
    with gs.Session(engine="torch") as session:
        (logits,) = session.run(graph, {"tokens": TOKENS[:1, :capacity], "position": 0}, profile=profile)
    assert_close(logits, reference_logits(tiny("mistral"))[:1, :capacity])
    assert {span.op for span in profile._spans if "Attention" in span.op} == {attention}

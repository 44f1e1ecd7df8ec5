"""gs.models.generate, and the command around it, with batches of prompts."""

import json
import re

import numpy as np
import pytest
import transformers
from support import eventually, is_alive
from tiny_models import BACKENDS, SMOL, downloaded, edit_json, generate_in, greedy, model_for_gguf, reference

import graphsdk as gs
from graphsdk.cli import main
from graphsdk.cli.common import printable
from graphsdk.models import generation
from graphsdk.models.sampling import Sampling

# The tiny models have a token for each byte and take 64, so the last prompt leaves room for only 6.
PROMPTS = ["héllo wörld", "a", "The quick brown fox jumps", "z" * 29 + "y" * 29]
QUICK_CASES = [("llama", 2, "native"), ("llama", 2, "onnxruntime"), ("gpt2", 1, "torch")]
CASES = [
    pytest.param(name, nproc, engine, marks=() if (name, nproc, engine) in QUICK_CASES else pytest.mark.slow)
    for name in ("llama", "llama3", "qwen2", "gpt2")
    for nproc in (1, 2)
    for engine in BACKENDS
]


def from_transformers(folder, prompts, count, limit=64):
    """The new tokens for each prompt on its own."""
    model, tokenizer = reference(folder), transformers.AutoTokenizer.from_pretrained(folder)
    encoded = [tokenizer(prompt)["input_ids"] for prompt in prompts]
    return [greedy(model, tokens, min(count, limit - len(tokens)))[0] for tokens in encoded]


def tokens_of(results):
    return [result.token_ids for result in results]


@pytest.mark.parametrize(("name", "nproc", "engine"), CASES)
def test_each_prompt_of_a_batch_gives_what_transformers_gives_for_it_alone(shared_ranks, copy_of, name, nproc, engine):
    folder = copy_of(name)
    edit_json(folder / "generation_config.json", repetition_penalty=1.3, no_repeat_ngram_size=2, eos_token_id=None)
    first, *others = from_transformers(folder, PROMPTS, 14)
    end_token = next(token for token in first[2:] if not any(token in tokens for tokens in others))
    edit_json(folder / "generation_config.json", eos_token_id=end_token, min_new_tokens=2)
    results = gs.models.generate(folder, PROMPTS, max_new_tokens=14, nproc=nproc, engine=engine)
    assert tokens_of(results) == from_transformers(folder, PROMPTS, 14)
    reasons = [result.finish_reason for result in results]
    assert reasons == ["end_token", "max_new_tokens", "max_new_tokens", "context_limit"]


@pytest.mark.parametrize(("name", "nproc", "engine"), CASES)
def test_a_seed_gives_each_prompt_the_sample_that_it_gives_alone(shared_ranks, copy_of, name, nproc, engine):
    folder = copy_of(name)
    options = {"max_new_tokens": 10, "temperature": 1.5, "top_k": 200, "seed": 7, "nproc": nproc, "engine": engine}
    batch = gs.models.generate(folder, PROMPTS[1:], **options)
    assert tokens_of(batch) == tokens_of(gs.models.generate(folder, prompt, **options) for prompt in PROMPTS[1:])
    assert tokens_of(batch) != from_transformers(folder, PROMPTS[1:], 10)


@pytest.mark.slow
@pytest.mark.parametrize("engine", BACKENDS)
@pytest.mark.parametrize("nproc", [1, 2])
def test_a_quantized_batch_gives_what_its_prompts_give_alone(shared_ranks, tmp_path_factory, nproc, engine):
    folder = model_for_gguf("llama", tmp_path_factory.getbasetemp())
    options = {"max_new_tokens": 8, "nproc": nproc, "engine": engine}
    batch = gs.models.generate(folder, PROMPTS[:3], quantize="q4_0", **options)
    alone = [gs.models.generate(folder, prompt, quantize="q4_0", **options) for prompt in PROMPTS[:3]]
    assert tokens_of(batch) == tokens_of(alone)
    assert tokens_of(batch) != tokens_of(gs.models.generate(folder, PROMPTS[:3], **options))


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_real_model_follows_transformers_in_a_batch():
    prompts = ["The capital of France is", "Once upon a time, in a village at the foot of a high mountain,", "1, 2,"]
    results = gs.models.generate(downloaded(SMOL), prompts, max_new_tokens=16, nproc=2)
    assert tokens_of(results) == from_transformers(SMOL, prompts, 16)
    assert "Paris" in str(results[0])


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_real_model_in_four_bits_gives_each_prompt_what_it_gives_alone():
    prompts = ["Once upon a time, in a village at the foot of a high mountain,", "My favourite colour is"]
    options = {"max_new_tokens": 24, "quantize": "q4_0", "engine": "onnxruntime"}
    _, second = gs.models.generate(downloaded(SMOL), prompts, **options)
    assert second.token_ids == gs.models.generate(downloaded(SMOL), prompts[1], **options).token_ids


@pytest.mark.parametrize(("prompts", "attention"), [(["ab"], "CachedAttention"), (PROMPTS, "PromptFlashAttention")])
def test_a_step_is_one_run_for_all_prompts_and_one_prompt_is_fused(copy_of, monkeypatch, prompts, attention):
    profile, shapes = gs.Profile(), []

    class Recording(gs.Session):
        def run(self, graph, feeds=None):
            if feeds:
                shapes.append(feeds["tokens"].shape)
            return super().run(graph, feeds, profile=profile)

    encoded = [list(prompt.encode()) for prompt in prompts]
    with Recording() as session:
        generate_in(session, copy_of("llama"), encoded, 3)
    assert shapes == [(len(prompts), length) for length in (max(map(len, encoded)), 1, 1)]
    assert {span.op for span in profile._spans if "Attention" in span.op} == {attention}


def test_a_string_gives_one_result_and_a_list_gives_a_list_and_nothing_is_printed(shared_ranks, copy_of, capsys):
    folder, reports = copy_of("llama"), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    capsys.readouterr()
    options = {"max_new_tokens": np.int64(5), "engine": "torch"}
    one = gs.models.generate(folder, "hi", progress=lambda *report: reports.append(report), **options)
    (listed,) = gs.models.generate(folder, ["hi"], **options)
    assert tuple(capsys.readouterr()) == ("", "")
    assert isinstance(one, gs.models.Generation) and one.token_ids == listed.token_ids
    assert str(one) == one.text == tokenizer.decode(one.token_ids)
    assert one.prompt_token_ids == tokenizer("hi")["input_ids"]
    assert one.prefill_seconds > 0 and one.decode_tokens_per_second > 0
    assert reports[-1][0] == 0 and reports[-1][1] == reports[-1][2] > 0
    assert gs.models.generate(folder, []) == [] == list(gs.models.generate(folder, (), stream=True))


def test_without_a_seed_equal_prompts_are_sampled_independently(shared_ranks, copy_of):
    options = {"temperature": 100, "max_new_tokens": 12, "nproc": 2, "engine": "torch"}
    first, second = gs.models.generate(copy_of("llama"), ["a", "a"], **options)
    assert first.token_ids != second.token_ids


def test_the_pieces_of_a_stream_add_up_to_the_results(shared_ranks, copy_of):
    folder, options = copy_of("llama"), {"max_new_tokens": 30, "engine": "torch"}
    pieces = list(gs.models.generate(folder, PROMPTS, stream=True, **options))
    for index, whole in enumerate(gs.models.generate(folder, PROMPTS, **options)):
        *earlier, last = own = [piece for piece in pieces if piece.index == index]
        assert "".join(map(str, own)) == last.result.text == whole.text
        assert [token for piece in own for token in piece.token_ids] == last.result.token_ids == whole.token_ids
        assert earlier and all(piece.result is None for piece in earlier)


@pytest.mark.slow
def test_leaving_a_stream_early_ends_the_ranks(copy_of, monkeypatch):
    pids = []

    class Recording(generation.PendingExecutor):
        def start(self, preloads):
            super().start(preloads)
            assert eventually(lambda: self.pids)
            pids.extend(self.pids)

    monkeypatch.setattr(generation, "PendingExecutor", Recording)
    for _ in gs.models.generate(copy_of("llama"), PROMPTS, stream=True, nproc=2, timeout=30):
        assert len(pids) == 2 and all(map(is_alive, pids))
        break
    assert not any(map(is_alive, pids))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": None}, "prompts must be a string or a list"),
        ({"prompts": ["a", 1]}, "prompts must be a string or a list"),
        ({"prompts": ["a", ""]}, "prompt 2 of 2: the prompt is empty"),
        ({"prompts": ["a" * 64, "a"]}, "prompt 1 of 2: the prompt has 64 tokens"),
        ({"model": 5}, "path"),
        ({"max_new_tokens": 0}, "max_new_tokens must be a whole number"),
        ({"max_new_tokens": 2.5}, "max_new_tokens must be a whole number"),
        ({"top_k": True}, "top_k must be a whole number"),
        ({"top_p": "1"}, "top-p must be"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"seed": 1.5}, "seed must be"),
        ({"chat": "no"}, "chat must be True or False"),
        ({"quantize": "q3"}, "no type 'q3'"),
        ({"revision": "main"}, "local path"),
        ({"nproc": 0}, "nproc|ranks"),
        ({"nproc": 2, "rank_table": "table.json"}, "not both"),
        ({"server_id": "elsewhere"}, "elsewhere"),
        ({"engine": "jax"}, "no engine 'jax'"),
        ({"transport": "mpi"}, "no transport 'mpi'"),
        ({"timeout": -1}, "timeout must be"),
        ({"progress": True}, "progress must be a function"),
    ],
)
def test_bad_arguments_are_refused_by_the_call_itself(copy_of, arguments, message):
    with pytest.raises(gs.GraphSDKError, match=message):
        gs.models.generate(**{"model": copy_of("llama"), "prompts": "a", "stream": True} | arguments)


def test_a_sliding_window_must_hold_the_longest_text_of_a_batch(copy_of):
    folder = copy_of("llama")
    edit_json(folder / "config.json", sliding_window=20)
    with pytest.raises(gs.ModelError, match="sliding_window = 20 .* 30 were asked for"):
        gs.models.generate(folder, PROMPTS[:3], max_new_tokens=5)


def test_rounding_in_unlikely_logits_does_not_change_a_top_k_sample():
    sampling, noise = Sampling(3.0, top_k=200), np.random.default_rng(0)
    for seed in range(30):
        logits = noise.normal(size=50_000)
        rounded = np.where(logits < 2, logits + noise.normal(size=50_000) * 1e-3, logits)
        assert len({sampling.choose(each, np.random.default_rng(seed)) for each in (logits, rounded)}) == 1


def test_the_command_prints_several_prompts_as_it_prints_each(shared_ranks, copy_of, capsys):
    folder = copy_of("gpt2")
    prompts = [PROMPTS[0], PROMPTS[3], PROMPTS[1]]
    command = ["generate", str(folder), "--max-new-tokens", "9", "--engine", "torch"]
    command += [word for prompt in prompts for word in ("--prompt", prompt)]
    want = from_transformers(folder, prompts, 9)
    capsys.readouterr()
    assert main([*command, "--json"]) == 0
    objects = json.loads(capsys.readouterr().out)
    assert [each["token_ids"] for each in objects] == want
    assert list(objects[0]) == ["text", "token_ids", "prefill_seconds", "decode_tokens_per_second"]
    assert main(command) == 0
    out, err = capsys.readouterr()
    assert out == "".join(printable(each["text"]) + "\n" for each in objects)
    assert re.findall(r"(\d+) prompt tokens", err) == ["13", "58", "1"]
    assert err.count("stopped at 64 tokens") == err.count("of weights in rank 0") == 1

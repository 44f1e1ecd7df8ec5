import functools
import json
import re
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import transformers
from support import ENGINES, GRAPHSDK, bfloat16, in_stock_onnxruntime, run
from tiny_models import CONFIGS, DISTIL, SMOL, downloaded, greedy, reference

import graphsdk as gs
from graphsdk.cli import main
from graphsdk.ir.weights import base as weights
from graphsdk.models.sampling import Sampling

each_backend = pytest.mark.parametrize("backend", [("gloo", "torch"), ("shm", "onnxruntime")], ids="-".join)


def decode(executor, graph, prompt, count):
    program, tokens, position, logits = gs.shard(graph, nproc=executor.world_size), list(prompt), 0, []
    assert gs.check(program) == []
    for _ in range(count):
        logits.append(executor.run(program, {"tokens": [tokens[position:]], "position": position})[-1][0])
        position = len(tokens)
        tokens.append(int(logits[-1][0, -1].argmax()))
    return tokens[len(prompt) :], np.concatenate(logits, 1)


@pytest.mark.parametrize("size", [1, 2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CONFIGS)
@each_backend
def test_tiny_models_follow_transformers(world, tiny, name, size, backend):
    prompt = [5, 258, 17, 100, 3]
    want_tokens, want_logits = greedy(reference(tiny(name)), prompt, 40)
    tokens, logits = decode(world(size, *backend), gs.models.build_graph(tiny(name)), prompt, len(want_tokens))
    np.testing.assert_allclose(logits, want_logits, atol=1e-4)
    assert tokens == want_tokens


@functools.cache
def real_reference(name):
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The history of the city of Paris begins")["input_ids"]
    return prompt, *greedy(reference(name), prompt, 32)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("name", [SMOL, DISTIL])
@each_backend
def test_real_models_follow_transformers(world, name, size, backend):
    prompt, want_tokens, want_logits = real_reference(downloaded(name))
    graph = gs.models.build_graph(name, capacity=64)
    tokens, logits = decode(world(size, *backend), graph, prompt, 32)
    assert np.abs(logits - want_logits).max() < 1e-3
    assert tokens == want_tokens
    if size == 2:
        whole, *parts = (
            sum(n.type.nbytes for n in g.nodes if n.op.name == "Const") for g in (graph, *gs.shard(graph, 2).graphs)
        )
        assert max(parts) <= 0.65 * whole


@pytest.mark.parametrize("engine", ENGINES)
def test_the_cache_restarts_continues_in_chunks_and_stops_at_its_capacity(tiny, engine):
    graph, tokens = gs.load(gs.models.build_graph(tiny("llama"), capacity=8).save("g.pbtxt")), np.arange(10, 18)[None]
    with gs.Session(engine=engine) as session:
        (whole,) = session.run(graph, {"tokens": tokens, "position": 0})
        session.run(graph, {"tokens": tokens[:, ::-1], "position": 0})
        parts = [session.run(graph, {"tokens": tokens[:, a:b], "position": a})[0] for a, b in [(0, 3), (3, 8)]]
        np.testing.assert_allclose(np.concatenate(parts, 1), whole, atol=1e-5)
        writer = "Scatter_0" if engine == "native" else "PromptFlashAttention_0"  # The others fuse the two.
        with pytest.raises(gs.RunError, match=writer + r" \(decoder.py:\d+\): .* capacity of 8"):
            session.run(graph, {"tokens": [[1]], "position": 8})


def test_an_exported_model_decodes_with_its_cache_fed_back(tiny):
    graph, tokens = gs.models.build_graph(tiny("llama"), capacity=8), np.arange(10, 16)[None]
    _, *caches = in_stock_onnxruntime(graph, {"tokens": tokens[:, :5], "position": np.array(0)})
    state = {f"Variable_{index}": cache for index, cache in enumerate(caches)}
    logits, *_ = in_stock_onnxruntime(graph, {"tokens": tokens[:, 5:], "position": np.array(5)} | state)
    np.testing.assert_allclose(logits, gs.simulate(graph, {"tokens": tokens, "position": 0})[0][0][:, 5:], atol=1e-4)


def test_onnxruntime_runs_a_decoder_as_one_session_between_collectives(world, tiny):
    program, profile = gs.shard(gs.models.build_graph(tiny("llama")), nproc=2), gs.Profile()
    world(2, "shm", "onnxruntime").run(program, {"tokens": [[1, 2]], "position": 0}, profile=profile)
    steps = [span.op for span in profile._spans if span.rank == 0]
    layers = steps[steps.index("HcomAllReduce") : steps.index("HcomAllGather")]
    assert layers[::2] == ["HcomAllReduce"] * 5 and len(layers) == 10


def test_building_and_sharding_read_no_weights_and_a_rank_reads_only_its_own(tiny):
    before = gs.ir.FileWeight.bytes_read
    program = gs.shard(gs.models.build_graph(tiny("gpt2")), nproc=2)
    assert gs.check(program) == []
    assert gs.ir.FileWeight.bytes_read == before
    program.graphs[0].save("g.pbtxt")
    assert gs.ir.FileWeight.bytes_read - before < 1.3 * (tiny("gpt2") / "model.safetensors").stat().st_size


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.int16, bool])
def test_blocks_of_safetensors_are_read_through_a_small_buffer(monkeypatch, dtype):
    monkeypatch.setattr(weights, "_BUFFER_BYTES", 100)
    arrays = {
        "cube": np.arange(210).reshape(7, 6, 5).astype(dtype),
        "scalar": np.array(3, dtype),
        "none": np.ones((0, 2), dtype),
    }
    safetensors.numpy.save_file(arrays, "w.safetensors", {"note": "text"})
    loaded = gs.load_safetensors("w.safetensors")
    assert {name: weight.read().tolist() for name, weight in loaded.items()} == {
        name: a.tolist() for name, a in arrays.items()
    }
    assert (
        loaded["cube"].part(0, 1, 7).part(2, 2, 4).part(0, 1, 5).read().tolist() == arrays["cube"][2:6, :, 2:4].tolist()
    )
    Path("w.safetensors").write_bytes(Path("w.safetensors").read_bytes()[:-1])
    with pytest.raises(gs.FileError, match="cut short"):
        gs.load_safetensors("w.safetensors")


def generate(capsys, model, *flags):
    assert main(["generate", str(model), "--json", *map(str, flags)]) == 0
    return json.loads(capsys.readouterr().out)


def test_generate_chats_as_transformers_does_and_stops_at_the_end_token(tiny, capsys):
    folder = Path(shutil.copytree(tiny("llama"), "model"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "héllo"}], add_generation_prompt=True)[
        "input_ids"
    ]
    tokens, _ = greedy(reference(folder), prompt, 20)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, tokens[12]]}))
    tokens = tokens[: tokens.index(tokens[12]) + 1]
    result = generate(capsys, folder, "--prompt", "héllo", "--chat", "--nproc", 2, "--max-new-tokens", 20)
    assert result["token_ids"] == tokens
    assert result["text"] == tokenizer.decode(tokens[:-1], skip_special_tokens=True)
    assert result["prefill_seconds"] > 0 and result["decode_tokens_per_second"] > 0


@pytest.mark.slow
def test_sampling_repeats_with_a_seed_streams_the_same_text_and_stops_at_the_limit(tiny, capsys):
    flags = ["--prompt", "a" * 40, "--top-k", "50", "--top-p", "0.9", "--max-new-tokens", "100", "--seed"]
    first, other = (generate(capsys, tiny("gpt2"), *flags, seed) for seed in (1, 2))
    assert first["token_ids"] != other["token_ids"]
    assert main(["generate", str(tiny("gpt2")), *flags, "1", "--nproc", "2"]) == 0
    out, err = capsys.readouterr()
    assert out == gs.cli.common.printable(first["text"]) + "\n"
    assert len(first["token_ids"]) == 24 and "stopped at 64 tokens" in err


@pytest.mark.parametrize(
    ("sampling", "odds"),
    [
        (Sampling(), [0, 1, 0, 0]),
        (Sampling(1), [1, 4, 3, 2]),
        (Sampling(0.5), [1, 16, 9, 4]),
        (Sampling(1, top_k=2), [0, 4, 3, 0]),
        (Sampling(1, top_p=0.75), [0, 4, 3, 2]),
        (Sampling(1, top_k=3, top_p=0.75), [0, 4, 3, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_odds(sampling, odds):
    rng = np.random.default_rng(0)
    drawn = np.bincount([sampling.choose(np.log([1, 4, 3, 2]), rng) for _ in range(4000)], minlength=4)
    np.testing.assert_allclose(drawn / 4000, np.array(odds) / sum(odds), atol=0.025)
    assert ((drawn == 0) == (np.array(odds) == 0)).all()


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({"model_type": "t5"}, [], "model_type = 't5' in config.json is not implemented"),
        ({"architectures": ["LlamaForSequenceClassification"]}, [], "only causal language models"),
        ({"rope_scaling": {"type": "dynamic", "factor": 4}}, [], "rope_scaling = .*dynamic.* not implemented"),
        ({"use_sliding_window": True}, [], "use_sliding_window"),
        ({"quantization_config": {"bits": 4}}, [], "quantization_config"),
        ({"hidden_act": "mish"}, [], "hidden_act = 'mish'"),
        ({"hidden_size": "48"}, [], "hidden_size in config.json must be a whole number"),
        ({"num_hidden_layers": 3}, [], "lacks the tensor model.layers.2"),
        ({"tie_word_embeddings": False}, [], "lacks the tensor lm_head.weight"),
        ({"intermediate_size": 71}, [], r"gate_proj.weight is float32\[70, 48\], but config.json calls for \[71, 48\]"),
        ({}, ["--prompt", ""], "prompt is empty"),
        ({}, ["--prompt", "a" * 64], "64 tokens, and model takes 1 to 63"),
        ({}, ["--temperature", "-1"], "temperature must be"),
        ({}, ["--top-p", "2"], "top-p must be"),
    ],
)
def test_what_cannot_be_done_right_is_refused(tiny, capsys, config, flags, message):
    path = Path(shutil.copytree(tiny("llama"), "model"), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    assert main(["generate", "model", "--prompt", "hi", *flags]) == 1
    out, err = capsys.readouterr()
    assert out == "" and re.search(message, err), err


def test_missing_files_and_no_network_are_named(tiny, capsys):
    shutil.copytree(tiny("gpt2"), "model", ignore=shutil.ignore_patterns("*.safetensors"))
    for model, flags, message in [
        ("model", [], "no model.safetensors"),
        ("model", ["--chat"], "no chat template"),
        ("./x", [], "neither"),
    ]:
        assert main(["generate", model, "--prompt", "hi", *flags]) == 1
        assert message in capsys.readouterr().err
    with socket.socket() as deaf:  # It is bound but does not listen, so connections are refused.
        deaf.bind(("127.0.0.1", 0))
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "HF_HOME": "cache",
            "NO_PROXY": "127.0.0.1",
        }
        result = run(*GRAPHSDK, "generate", "some/model", "--prompt", "hi", **variables)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "cannot get some/model: it is not in the cache, and the download failed" in result.stderr

"""`graphsdk plan` and `graphsdk hardware`."""

import json
import shlex
from pathlib import Path

import pytest
from scheme_models import Decoder

import graphsdk as gs
from graphsdk.cli import main
from graphsdk.models.catalog import open_checkpoint
from graphsdk.planning import measuring
from graphsdk.planning.entry import figures_of_scheme
from graphsdk.planning.hardware import parse_hardware, read_hardware, shipped_text
from graphsdk.planning.jobs import ModelRun, job_of_model
from graphsdk.planning.screening import Screen
from graphsdk.planning.short_models import shortened
from graphsdk.transforms.shard.schemes.settings import Scheme

WIDTH, INNER, VOCABULARY = 4096, 14336, 32000
LAYER_WEIGHTS = WIDTH * (2 * WIDTH + 2 * WIDTH // 4 + 3 * INNER + 2)


def llama(layers=2, **changes):
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "vocab_size": VOCABULARY, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    Path("config.json").write_text(
        json.dumps({"model_type": "llama", "dtype": "bfloat16", **sizes, **heads, **changes})
    )
    return "config.json"


def plan(capsys, flags):
    assert main(["plan", *shlex.split(flags), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_prefill_has_the_figures_of_the_closed_forms(capsys):
    result = plan(capsys, f"{llama()} --tp 4 --batch 2 --length 1024")
    assert result["seconds"] is None and len(result["ranks"]) == 4
    rank, tokens = result["ranks"][3], 2 * 1024
    assert rank["weights_bytes"] == pytest.approx(2 * (2 * LAYER_WEIGHTS + 2 * VOCABULARY * WIDTH) / 4, rel=0.02)
    assert rank["state_bytes"] == 2 * 2 * 2 * tokens * 8 * 128 // 4
    assert rank["sent_by_group"]["tp"]["all-reduce"] == 5 * 1.5 * 2 * tokens * WIDTH
    assert rank["flops"] == pytest.approx(2 * (2 * tokens * LAYER_WEIGHTS + 4 * tokens * 1024 * WIDTH) / 4, rel=0.01)


def test_decoding_takes_as_long_as_reading_the_weights(capsys):
    Path("ideal.toml").write_text(shipped_text("a100-80g").replace("operator_us = 5", "operator_us = 0"))
    result = plan(capsys, f"{llama()} --decode --length 16 --dtype q8_0 --hardware ideal.toml")
    read_bytes = (2 * LAYER_WEIGHTS + VOCABULARY * WIDTH) * 34 / 32
    bandwidth = 2040e9 * read_hardware("a100-80g").efficiency.memory
    assert result["seconds"] == pytest.approx(read_bytes / bandwidth, rel=0.03)


@pytest.mark.parametrize(("dtype", "held"), [("bf16", (2, 6)), pytest.param("fp32", (4, 4), marks=pytest.mark.slow)])
def test_a_training_step_holds_what_zero_promises(capsys, dtype, held):
    rank = plan(capsys, f"{llama(layers=1)} --train --dtype {dtype} --dp 2 --zero 1")["ranks"][0]
    count = LAYER_WEIGHTS + 2 * VOCABULARY * WIDTH
    assert (rank["weights_bytes"] / count, rank["state_bytes"] / count) == pytest.approx(held, rel=0.01)


def test_the_text_fits_a_screen_and_says_what_is_lacking(capsys):
    Path("small.toml").write_text(shipped_text("a100-80g").replace("memory_gib = 80", "memory_gib = 0.0625"))
    flags = "--tp 2 --pp 6 --hardware small.toml --trace trace.json --chart chart.svg"
    assert main(["plan", llama(layers=6), *flags.split()]) == 0
    text = capsys.readouterr().out
    assert len(text.splitlines()) < 40 and max(map(len, text.splitlines())) <= 120
    assert "it does not fit: rank" in text and "layers.py:" in text and "total" in text
    assert json.loads(Path("trace.json").read_text())["traceEvents"] and Path("chart.svg").exists()


def test_graph_files_are_planned_as_they_are_or_split_and_trained(capsys):
    graph = Decoder(layers=1).inference()
    graph.save("whole.pbtxt", weights=False)
    paths = " ".join(map(str, gs.shard(graph, tp=2).save("parts")))
    want = gs.estimate(graph, {"batch": 4, "length": 6}, split={"tp": 2}).to_dict()
    assert plan(capsys, f"{paths} --batch 4 --size length=6") == want
    assert plan(capsys, "whole.pbtxt --tp 2 --batch 4 --length 6")["ranks"][0]["flops"] == want["ranks"][0]["flops"]
    trained = plan(capsys, "whole.pbtxt --train --batch 4 --length 6")["ranks"][0]
    assert trained["state_bytes"] == pytest.approx(2 * trained["weights_bytes"], rel=0.02)


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({"hidden_size": "4096"}, "", "hidden_size"),
        ({"intermediate_size": None}, "", "intermediate_size"),
        ({"num_key_value_heads": 5}, "", "a divisor of num_attention_heads"),
        ({}, "--train --batch 6 --dp 4", "--batch is 6, which does not divide"),
        ({}, "--length 9000", "at most 8192 tokens"),
        ({}, "--dtype fp8", "dtype must be one of"),
        ({}, "--train --dtype q4_0", "cannot be trained"),
        ({}, "--train --decode", "--decode is for"),
        ({}, "--size batch=2", "--size is for graph files"),
        ({}, "--cards 8", "--cards needs times"),
        ({}, "--cards 8 --tp 3 --hardware a100-80g", "no split uses 8 cards"),
        ({}, "--ep 2", "the graph has none"),
    ],
)
def test_a_mistake_gets_one_message(capsys, changes, flags, message):
    assert main(["plan", llama(layers=1, **changes), *flags.split()]) == 1
    printed = capsys.readouterr()
    assert message in printed.err and printed.err.count("error:") == 1 and not printed.out


def test_a_search_for_a_prefill_prefers_tensor_parallelism(capsys):
    result = plan(capsys, f"{llama()} --cards 2 --hardware a100-80g")
    assert [split["flags"] for split in result["splits"]] == ["--tp 2", "--pp 2"]
    assert "slower: it spends" in result["splits"][1]["reason"]
    assert result["seconds"] == plan(capsys, "config.json --tp 2 --hardware a100-80g")["seconds"]


@pytest.mark.slow
def test_a_search_finds_what_fits_or_else_the_nearest(capsys):
    job = f"{llama(layers=6)} --train --batch 8 --cards 4 --hardware small.toml"
    Path("small.toml").write_text(shipped_text("a100-80g").replace("memory_gib = 80", "memory_gib = 9"))
    result = plan(capsys, job)
    assert all(split["fits"] and split["memory_bytes"] <= 9 * 2**30 for split in result["splits"])
    again = plan(capsys, job.replace("--cards 4", result["splits"][0]["flags"]))
    assert (again["seconds"], again["ranks"]) == (result["seconds"], result["ranks"])

    Path("small.toml").write_text(shipped_text("a100-80g").replace("memory_gib = 80", "memory_gib = 2"))
    assert main(["plan", *job.split(), "--pp", "1"]) == 0
    printed = capsys.readouterr()
    assert "none fits. The nearest is" in printed.out and "it lacks" in printed.out and "--pp" not in printed.out
    assert "trying mesh 1 of 3" in printed.err


@pytest.mark.slow
@pytest.mark.parametrize(
    "split",
    [
        {"dp": 4, "zero": 3},
        {"tp": 4, "sequence_parallel": True, "microbatches": 4, "recompute": "full"},
        {"pp": 2, "dp": 2, "zero": 1, "microbatches": 4},
        {"pp": 2, "tp": 2, "microbatches": 8, "chunks": 2},
    ],
    ids=str,
)
def test_the_guess_from_the_short_model_is_near_the_full_estimate(split):
    job = job_of_model(open_checkpoint(llama(layers=12), weights=False), ModelRun(batch=8, is_trained=True))
    short, hardware = shortened(job.forward), read_hardware("a100-80g")
    assert short.repeats == [1, 12, 1]
    guess = Screen(job, short, hardware).score(Scheme(**split))
    full = figures_of_scheme(job.graph(), Scheme(**split), {}, hardware, None)
    assert guess == pytest.approx((full.seconds, full.memory_bytes), rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "flags", "seconds"),
    [
        ((6144, 64, 48), "--batch 4 --recompute full", 1.42),
        ((6144, 64, 48), "--batch 4 --recompute attention --sequence-parallel", 1.10),
    ],
)
def test_the_steps_that_korthikanti_et_al_measured(capsys, sizes, flags, seconds):
    settings = dict(zip(("n_embd", "n_head", "n_layer"), sizes, strict=True))
    Path("gpt.json").write_text(
        json.dumps({"model_type": "gpt2", "n_positions": 2048, "vocab_size": 51200, **settings})
    )
    result = plan(capsys, f"gpt.json --train --dtype fp16 --tp 8 --hardware a100-80g {flags}")
    assert result["fits"] and result["seconds"] == pytest.approx(seconds, rel=0.1)


def test_hardware_files_are_printed(capsys):
    assert main(["hardware", "show", "a100-80g"]) == 0
    assert parse_hardware(capsys.readouterr().out, "the output", "") == read_hardware("a100-80g")
    assert main(["hardware", "template"]) == 0 and "# memory_gib =" in capsys.readouterr().out
    assert main(["hardware", "measure", "--nproc", "1"]) == 1 and "at least 2" in capsys.readouterr().err


@pytest.mark.slow
def test_this_machine_is_measured_into_a_valid_file():
    hardware = parse_hardware(measuring.measure(2, "gloo", print, rounds=1), "the measurement", "")
    assert hardware.cards_per_server == 2 and len(hardware.flops_per_second) == 3


@pytest.mark.parametrize(
    ("config", "repeats"),
    [
        # The first layer of GPT-2 also has the dropout of the embedding.
        ({"model_type": "gpt2", "n_embd": 64, "n_head": 2, "n_layer": 3, "n_positions": 16}, [1, 1, 2, 1]),
        ({"model_type": "mixtral", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3}, [1, 3, 1]),
    ],
    ids=["dropout", "experts"],
)
def test_layers_that_read_shapes_are_found_to_repeat(config, repeats):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2} if "hidden_size" in config else {}
    Path("config.json").write_text(json.dumps({"vocab_size": 64, **heads, **config}))
    job = job_of_model(open_checkpoint("config.json", weights=False), ModelRun(batch=2, length=16, is_trained=True))
    assert shortened(job.forward).repeats == repeats

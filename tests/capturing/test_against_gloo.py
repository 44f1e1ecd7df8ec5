"""A recording gives the values that real gloo gives, and so do its graphs, also on other inputs."""

import functools
import os
import sys

import distributed_programs as programs
import numpy as np
import pytest
import torch
import transformers
from distributed_programs import PROGRAMS, RANKS
from support import run

import graphsdk as gs

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tiny_llama(tmp_path_factory):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 8, "num_key_value_heads": 4}
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("llama")
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, vocab_size=32, **sizes))
    model.save_pretrained(folder)
    os.environ["TINY_LLAMA"] = str(folder)
    yield
    del os.environ["TINY_LLAMA"]


def results_of(command, folder, seed_count):
    result = run(sys.executable, "-m", *command, folder, seed_count)
    assert result.returncode == 0, result.stdout + result.stderr[-4000:]
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


@pytest.fixture(scope="module")
def with_gloo(tiny_llama, tmp_path_factory):
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", RANKS]
    return results_of([*torchrun, programs.__file__], tmp_path_factory.mktemp("gloo"), 2)


def test_a_checked_script_computes_what_it_does_with_gloo(with_gloo, tmp_path):
    checked = results_of(["graphsdk", "check", programs.__file__, "--nproc", RANKS, "--"], tmp_path, 1)
    assert {name for name, _ in checked[0]} == PROGRAMS.keys()
    for rank in range(RANKS):
        expected = {key: with_gloo[rank][key] for key in checked[rank]}
        torch.testing.assert_close(checked[rank], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", PROGRAMS)
def test_captured_graphs_compute_what_gloo_does(name, with_gloo):
    captured = gs.capture(functools.partial(programs.build, name), nproc=RANKS, timeout=120)
    assert (captured.findings, captured.opaque) == ([], [])
    assert [finding for finding in gs.check(captured.graphs) if finding.severity == "error"] == []
    other_feeds = [
        dict(zip(feed, results[name, 1][0], strict=True))
        for feed, results in zip(captured.feeds, with_gloo, strict=True)
    ]
    for seed, feeds in enumerate([captured.feeds, other_feeds]):
        for outputs, results in zip(gs.simulate(captured.graphs, feeds), with_gloo, strict=True):
            for output, expected in zip(outputs, results[name, seed][1], strict=True):
                assert (str(output.dtype), output.shape) == (str(expected.dtype).removeprefix("torch."), expected.shape)
                np.testing.assert_allclose(output.astype(np.float64), expected.double(), rtol=1e-3, atol=1e-4)

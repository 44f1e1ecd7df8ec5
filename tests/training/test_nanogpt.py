"""The sample's model, against the same in torch."""

import argparse
import re
from pathlib import Path

import nanogpt
import numpy as np
import pytest
import torch
from support import ROOT, assert_same_bits, run
from torch_gpt import TorchGPT, stepper

import graphsdk as gs
from graphsdk import training

SHAPE = nanogpt.Shape(vocabulary=23, context=16, width=32, heads=4, layers=2)
WEIGHTS = nanogpt.first_weights(SHAPE)
TOKENS = np.arange(3000) ** 2 // 7 % 23
OPTIONS = argparse.Namespace(seed=1, batch=4, lr=3e-2, steps=20)
pytestmark = pytest.mark.filterwarnings("error::graphsdk.CheckWarning")


def losses_of(executor, program, steps):
    return [executor.run(program, nanogpt.feeds_of(step, TOKENS, SHAPE, OPTIONS))[-1][0] for step in steps]


@pytest.mark.parametrize(
    ("nproc", "parallel", "engine"),
    [
        (1, "tp", "torch"),
        (2, "tp", "torch"),
        (2, "dp", "torch"),
        pytest.param(2, "tp", "onnxruntime", marks=pytest.mark.slow),
    ],
)
def test_twenty_steps_follow_torch(nproc, parallel, engine):
    step, feeds = stepper(TorchGPT(SHAPE, WEIGHTS)), [nanogpt.feeds_of(at, TOKENS, SHAPE, OPTIONS) for at in range(20)]
    expected = [step(feed["window"], feed["lr"]) for feed in feeds]
    program = nanogpt.split(nanogpt.training_graph(SHAPE, WEIGHTS), nproc, parallel)
    with gs.Executor(nproc=nproc, engine=engine, timeout=30) as executor:
        np.testing.assert_allclose(losses_of(executor, program, range(20)), expected, rtol=0, atol=1e-4)
    assert expected[-1] < expected[0] - 0.1


def test_tensor_parallelism_splits_the_layers_with_their_state_and_data_parallelism_only_the_batch():
    graph = nanogpt.training_graph(SHAPE, WEIGHTS, dropout=0.1)
    tp, dp = (nanogpt.split(graph, 2, parallel).graphs[0] for parallel in ("tp", "dp"))
    shapes = [tp.values_by_name[name].type.shape for name in ("0.query", "0.out/m", "1.up/v", "1.down")]
    assert shapes == [(32, 16), (16, 32), (32, 64), (64, 32)]
    assert dp.values_by_name["AttentionGrad_0"].type.shape == ("batch/2", 16, 4, 8)
    assert not any(node.op.name == "HcomAllGather" for node in dp.nodes)


@pytest.mark.slow
def test_resuming_repeats_the_run_bit_for_bit_and_works_on_other_numbers_of_ranks():
    graph = nanogpt.training_graph(SHAPE, WEIGHTS, dropout=0.2)

    def resumed(nproc, parallel="tp"):
        program = nanogpt.split(graph, nproc, parallel)
        with gs.Executor(nproc=nproc, timeout=30) as executor:
            if not Path("c.safetensors").exists():
                losses_of(executor, program, range(5))
                training.save_checkpoint(executor, program, "c.safetensors")
            else:
                training.load_checkpoint(executor, program, "c.safetensors")
            before = list(training.read_variables(executor, program).values())
            return (
                before,
                losses_of(executor, program, range(5, 10)),
                training.read_variables(executor, program).values(),
            )

    unbroken = resumed(2)
    for got, want in zip(resumed(2), unbroken, strict=True):
        assert_same_bits(got, want)
    for other in (resumed(1), resumed(4), resumed(2, "dp")):
        assert_same_bits(other[0], unbroken[0])
        np.testing.assert_allclose(other[1], unbroken[1], atol=1e-5)


def test_the_cache_slides_like_a_window_over_the_whole_text():
    weights = {name: array * 8 if array.ndim == 2 else array for name, array in WEIGHTS.items()}
    graph, behind = nanogpt.decoding_graph(SHAPE, weights), torch.arange(40)[:, None] - torch.arange(40)
    with gs.Session() as session:
        got = [session.run(graph, {"token": [[token]], "position": at})[0] for at, token in enumerate(TOKENS[:40])]
    expected = TorchGPT(SHAPE, weights).logits(
        torch.tensor(TOKENS[None, :40]), (behind >= 0) & (behind < SHAPE.context)
    )
    np.testing.assert_allclose(got, expected.detach()[0], atol=1e-4)


def sample(*arguments):
    return run("bash", ROOT / "run_sample.sh", "-t", "nanogpt", "--", *arguments)


@pytest.mark.slow
def test_the_sample_learns_a_users_text_and_resumes():
    Path("my text.txt").write_text("the quick brown føx\r\n" * 40, "utf-16")
    first = sample("my text.txt", "--steps", 10, "--nproc", 2, "--fp16", "--generate", 5, "--batch", 4)
    assert "10/10" in first.stderr
    result = sample("my text.txt", "--steps", 120, "--resume", "--generate", 100, "--batch", 4)
    assert "the quick brown føx\nthe quick" in result.stdout, result.stderr
    assert len({re.search(r"\[Success\] the loss went from (\S+)", own.stdout)[1] for own in (first, result)}) == 1
    assert Path("nanogpt_loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("content", "message"), [(b"short", "needs more than 64"), (b"caf\xe9" * 99, "is not UTF-8")])
def test_the_sample_names_what_is_wrong_with_a_text(content, message):
    Path("text").write_bytes(content)
    result = sample("text")
    assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (1, True, False)

"""Programs of the schemes as files: from the command, through a save, and as a stored sample."""

import numpy as np
import pytest
from scheme_models import Decoder, assert_same_outputs, batch, saved_and_loaded
from support import DATA

import graphsdk as gs
from graphsdk import ops, training
from graphsdk.cli import main

SAMPLE = DATA / "format_3_pipeline"


def grid(*shape):
    return (np.arange(np.prod(shape), dtype=np.float32).reshape(shape) % 7 - 3) / 8


def regression():
    """A step with a mean loss. tests/data/format_3_pipeline holds it for tp=2, pp=2, cut after "hidden"."""
    b = gs.GraphBuilder("regression")
    x = b.create_input(0, name="x", shape=["batch", 4])
    hidden = ops.Tanh(x @ b.create_variable(grid(4, 4), name="first")).named("hidden")
    gate, up = (hidden @ b.create_variable(grid(4, 16) + offset, name=f"w{offset}") for offset in (0, 1))
    y = (gate * up) @ b.create_variable(grid(16, 4), name="down")
    loss = ops.ReduceMean(y * y, [0, 1])
    training.minimize(loss, training.SGD(0.5), name="sgd")
    return b.build_and_reset([loss])


@pytest.mark.parametrize("keywords", [{"dp": 2}, {"tp": 2, "pp": 2}, {"dp": 2, "pp": 2, "zero": 3}], ids=str)
def test_a_mean_over_micro_batches_survives_a_save_and_fixed_point(keywords):
    graph, feeds = regression(), {"x": grid(8, 4)}
    program = saved_and_loaded(gs.shard(graph, microbatches=2, **keywords))
    assert_same_outputs(program, graph, feeds)
    assert_same_outputs(saved_and_loaded(gs.fixed_point(program)), graph, feeds)


def test_the_stored_pipeline_opens_whole():
    program = gs.Program([gs.load(path) for path in sorted(SAMPLE.glob("rank*.pbtxt"))])
    last_stage = program.graphs[-1].nodes
    assert any(node.provenance.adds_parts for node in last_stage)
    assert any(node.op.name == "HcomReceiveSized" for node in last_stage)
    hidden = np.tanh(np.float64(grid(6, 4)) @ grid(4, 4))
    y = (hidden @ grid(4, 16)) * (hidden @ (grid(4, 16) + 1)) @ grid(16, 4)
    for (loss,) in gs.simulate(program, {"x": grid(6, 4)}):
        np.testing.assert_allclose(loss, (y * y).mean(), rtol=1e-5)


def test_the_command_takes_the_keywords_as_flags(capsys):
    graph = Decoder().step()
    graph.save("step.pbtxt")
    flags = "--tp 2 --pp 2 --sequence-parallel --microbatches 2 --recompute full --cut layer0 --out parts"
    assert main(["shard", "step.pbtxt", *flags.split()]) == 0
    keywords = {"sequence_parallel": True, "microbatches": 2, "recompute": "full", "cuts": ["layer0"]}
    assert str(gs.shard(graph, tp=2, pp=2, **keywords)) in capsys.readouterr().out
    assert_same_outputs([gs.load(f"parts/rank{rank}.pbtxt") for rank in range(4)], graph, batch(0))


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--ep 2", "ep=2"), ("--tp 2 --nproc 4", "nproc is 4"), ("--pp 2 --cut nowhere", "'nowhere'")],
)
def test_the_command_refuses_by_name(flags, message, capsys):
    Decoder().inference().save("graph.pbtxt")
    assert main(["shard", "graph.pbtxt", *flags.split(), "--out", "parts"]) == 1
    assert message in capsys.readouterr().err

"""Seeded combinations of all schemes train as one device does, pass the checker, and share their checkpoints."""

import functools
import itertools

import numpy as np
import pytest
from scheme_models import BATCH, LENGTH, Decoder, batch, saved_and_loaded, trained

import graphsdk as gs
from graphsdk import training

MLPS = ["dense", "sorted_mixture", "routed_mixture"]


def drawn_keywords(seed, mlp, most_ranks=8):
    rng = np.random.default_rng([seed, MLPS.index(mlp)])
    meshes = itertools.product([1, 2, 3, 4], [1, 2, 3, 4], [1, 2, 4], [1] if mlp == "dense" else [1, 2, 4])
    tp, pp, dp, ep = rng.choice([mesh for mesh in meshes if 1 < np.prod(mesh) <= most_ranks]).tolist()
    microbatches = int(rng.choice([count for count in (1, 2, 4) if count * dp * ep <= BATCH]))
    return {
        "tp": tp,
        "pp": pp,
        "dp": dp,
        "ep": ep,
        "sequence_parallel": bool(rng.integers(2)) and LENGTH % tp == 0,
        "zero": int(rng.integers(4)),
        "microbatches": microbatches,
        "recompute": [None, "full", "attention"][rng.integers(3)],
        "chunks": int(rng.integers(1, 3)) if pp == 2 and microbatches > 1 else 1,
    }


@functools.cache
def one_device(mlp):
    return trained(Decoder(mlp).step())


@pytest.mark.parametrize("mlp", MLPS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_five_steps_follow_one_device(mlp, seed):
    shape = ("batch", "length") if seed % 2 else (BATCH, LENGTH)
    keywords = drawn_keywords(seed, mlp, most_ranks=8 if seed else 4)
    program = saved_and_loaded(gs.shard(Decoder(mlp, shape=shape).step(), **keywords))
    assert gs.check(program) == [], keywords
    assert (one_device(mlp)[..., 1] > 0.5).all()  # Each step is clipped.
    assert np.abs(trained(program) - one_device(mlp)).max() < 1e-4, keywords


@pytest.mark.slow
@pytest.mark.parametrize("mlp", MLPS[:2])
def test_a_checkpoint_moves_from_each_combination_to_the_next_on_gloo_ranks(mlp):
    graph = Decoder(mlp).step()
    with gs.Session() as session:
        want = [session.run(graph, batch(step)) for step in range(5)]
        want_variables = training.read_variables(session, graph)
    for step in range(5):
        program = gs.shard(graph, **drawn_keywords(100 + step, mlp))
        with gs.Executor(nproc=len(program.graphs), timeout=120) as executor:
            if step:
                training.load_checkpoint(executor, program, f"step{step - 1}.safetensors")
            np.testing.assert_allclose(executor.run(program, batch(step))[-1], want[step], atol=1e-4)
            training.save_checkpoint(executor, program, f"step{step}.safetensors")
            variables = training.read_variables(executor, program)
    assert variables.keys() == want_variables.keys()
    for name, values in variables.items():
        np.testing.assert_allclose(values, want_variables[name], atol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("keywords", "transport", "engine"),
    [
        ({"pp": 2, "microbatches": 2}, "gloo", "torch"),
        ({"ep": 2, "zero": 3}, "gloo", "torch"),
        pytest.param({"pp": 2, "microbatches": 4, "chunks": 2}, "shm", "onnxruntime", marks=pytest.mark.slow),
        pytest.param({"ep": 2, "zero": 2, "microbatches": 2}, "shm", "onnxruntime", marks=pytest.mark.slow),
    ],
)
def test_an_evaluation_shares_the_variables_of_a_step(world, own_name, keywords, transport, engine):
    def decoder():
        return Decoder("sorted_mixture", layers=2, prefix=own_name(""))

    step, evaluation = decoder().step(), decoder().inference()
    with gs.Session() as session:
        session.run(step, batch(0))
        want = session.run(evaluation, batch(1))
    program, executor = gs.shard(step, **keywords), world(2, transport, engine)
    executor.run(program, batch(0))
    for loss, logits in executor.run(gs.shard(evaluation, like=program), batch(1)):
        np.testing.assert_allclose(loss, want[0], atol=1e-4)
        np.testing.assert_allclose(logits, want[1], atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": training.SGD(0.1)},
        {"optimizer": training.SGD(0.1, momentum=0.9, weight_decay=0.1), "clip_value": 0.01},
        {"optimizer": training.Adam(0.01, epsilon=1e-5), "loss_scale": training.LossScale(interval=2)},
    ],
    ids=["plain", "momentum", "loss scale"],
)
@pytest.mark.parametrize(
    "keywords",
    [
        {"pp": 2, "ep": 2, "zero": 1},
        pytest.param({"pp": 2, "dp": 2, "ep": 2, "zero": 3, "microbatches": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_other_optimisers(options, keywords):
    graph = Decoder("sorted_mixture", layers=1, shape=(BATCH, LENGTH)).step(**options)
    program = gs.shard(graph, **keywords)
    assert gs.check(program) == []
    assert np.abs(trained(program, steps=3) - trained(graph, steps=3)).max() < 1e-4

"""A two-stage pipeline: rank 0 runs the first layer on each micro-batch, while rank 1 runs the second on the last."""

import numpy as np

import graphsdk as gs
from graphsdk import DataType, ops

WORLD = "hccl_world_group"
MICRO_BATCHES, ROWS, WIDTH, HIDDEN = 4, 8, 32, 64

rng = np.random.default_rng(0)
w1 = rng.standard_normal((WIDTH, HIDDEN), np.float32) / WIDTH**0.5
w2 = rng.standard_normal((HIDDEN, WIDTH), np.float32) / HIDDEN**0.5
x = rng.standard_normal((MICRO_BATCHES * ROWS, WIDTH), np.float32)


def first_stage() -> gs.Graph:
    b = gs.GraphBuilder("stage_0")
    batch, weight = b.create_input(0, name="x", shape=x.shape), b.create_const(w1)
    for tag, rows in enumerate(ops.Split(0, batch, MICRO_BATCHES, num_split=MICRO_BATCHES)):
        ops.HcomSend(ops.Relu(rows @ weight), WORLD, sr_tag=tag, dest_rank=1)
    return b.build_and_reset()


def second_stage() -> gs.Graph:
    b = gs.GraphBuilder("stage_1")
    weight = b.create_const(w2)
    results = [
        ops.HcomReceive(b, WORLD, sr_tag=tag, src_rank=0, shape=[ROWS, HIDDEN], dtype=DataType.DT_FLOAT) @ weight
        for tag in range(MICRO_BATCHES)
    ]
    return b.build_and_reset([ops.ConcatV2(results, 0)])


with gs.Executor(nproc=2) as executor:
    _, (y,) = executor.run([first_stage(), second_stage()], [{"x": x}, {}])

expected = np.maximum(x.astype(np.float64) @ w1, 0) @ w2
np.testing.assert_allclose(y, expected, atol=1e-5)
print(f"[Success] {MICRO_BATCHES} micro-batches are within {np.abs(y - expected).max():.1e} of one device's result")

"""Train a gated recurrent classifier in fp32 and in fixed point, where any number of ranks gives the same bits."""

import hashlib
import sys

import numpy as np

import graphsdk as gs
from graphsdk import ops, training

LENGTH, CLASSES, HIDDEN, BATCH, STEPS = 10, 3, 16, 32, 250


def waves(count, seed):
    """Return sequences and their labels. A sequence is noisy points that go round a circle at one of three speeds."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASSES, size=count)
    angles = rng.uniform(0, 2 * np.pi, (count, 1)) + np.outer(0.3 + 0.4 * labels, np.arange(LENGTH))
    return np.stack([np.cos(angles), np.sin(angles)], -1) + rng.normal(0, 0.6, (count, LENGTH, 2)), labels


def build(is_training):
    """Return the graph that trains, or the one that predicts. They share their variables by name."""
    b = gs.GraphBuilder("gru")
    rng = np.random.default_rng(0)
    weights = {}

    def weight(name, *shape):
        if name not in weights:
            weights[name] = b.create_variable(rng.uniform(-0.3, 0.3, shape).astype(np.float32), name=name)
        return weights[name]

    def linear(name, x, width):
        return x @ weight(f"{name}.weight", x.shape[1], width) + weight(f"{name}.bias", width)

    x = b.create_input(0, name="x", shape=["batch", LENGTH, 2])
    h = ops.Fill(["batch", HIDDEN], b.create_const(0.0))
    for t in range(LENGTH):
        both = ops.ConcatV2([x[:, t], h], 1)
        update, reset = ops.Sigmoid(linear("update", both, HIDDEN)), ops.Sigmoid(linear("reset", both, HIDDEN))
        h = h + update * (ops.Tanh(linear("new", ops.ConcatV2([x[:, t], reset * h], 1), HIDDEN)) - h)
    scores = ops.Sigmoid(linear("out", h, CLASSES))
    if not is_training:
        return b.build_and_reset([ops.ArgMaxV2(scores, 1)])
    loss = ops.MseLoss(scores, b.create_input(1, name="target", shape=["batch", CLASSES]))
    training.minimize(loss, training.Adam(0.01))
    return b.build_and_reset([loss])


def train(nproc, convert, overflows=None):
    """Train, and return the accuracy on new data and a hash of all the variables."""
    program = gs.shard(build(is_training=True), nproc, hints={"x": 0})
    step = convert(program)
    predict = convert(gs.shard(build(is_training=False), hints={"x": 0}, like=program))
    with gs.Executor(nproc=nproc, transport="shm" if sys.platform == "linux" else "gloo") as executor:
        for number in range(STEPS):
            x, labels = waves(BATCH, seed=number + 1)
            executor.run(step, {"x": x, "target": np.eye(CLASSES)[labels]}, overflows=overflows)
        x, labels = waves(2000, seed=0)
        accuracy = 100 * (executor.run(predict, {"x": x}, overflows=overflows)[0][0] == labels).mean()
        variables = training.read_variables(executor, step)
    return accuracy, hashlib.sha256(b"".join(variables[name].tobytes() for name in sorted(variables))).hexdigest()[:16]


report = gs.OverflowReport()
results = []
for title, nproc, convert in [
    ("fp32, 1 rank", 1, lambda program: program),
    ("fixed point, 1 rank", 1, gs.fixed_point),
    ("fixed point, 2 ranks", 2, gs.fixed_point),
]:
    results.append(train(nproc, convert, report))
    print(f"{title:<22}accuracy {results[-1][0]:.2f}%   weights {results[-1][1]}", flush=True)
print(report)
(in_floats, _), on_one, on_two = results
if on_one != on_two or abs(on_one[0] - in_floats) > 2:
    sys.exit("[Failure] the hashes differ, or the accuracies differ by more than 2 points")
print("[Success] fixed point learns as fp32 does, with the same bits on 1 and 2 ranks")

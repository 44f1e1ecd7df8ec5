"""TP x DP on four ranks: ranks 0-1 and 2-3 each take half the batch, and split an MLP's weights between them."""

import numpy as np

import graphsdk as gs
from graphsdk import ops

TP, DP, BATCH, WIDTH, HIDDEN = 2, 2, 16, 32, 64

rng = np.random.default_rng(0)
x, target = rng.normal(size=(2, BATCH, WIDTH))
up, down = rng.normal(size=(WIDTH, HIDDEN)) / WIDTH**0.5, rng.normal(size=(HIDDEN, WIDTH)) / HIDDEN**0.5
bias = rng.standard_normal(WIDTH, np.float32)

b = gs.GraphBuilder("tp_dp")
tp = b.create_group("tp", [[0, 1], [2, 3]])  # Each rank uses the list that holds it.
dp = b.create_group("dp", [[0, 2], [1, 3]])
own_x = b.create_input(0, name="x", shape=["batch", WIDTH])
own_target = b.create_input(1, name="target", shape=["batch", WIDTH])
own_up = b.create_input(2, name="up", shape=[WIDTH, HIDDEN // TP])
own_down = b.create_input(3, name="down", shape=[HIDDEN // TP, WIDTH])
y = ops.HcomAllReduce(ops.Relu(own_x @ own_up) @ own_down, "sum", tp) + bias  # after the sum, so it counts once
loss = ops.HcomAllReduce(ops.ReduceMean((y - own_target) ** 2, [0, 1]), "sum", dp) / DP
graph = b.build_and_reset([ops.HcomAllGather(y, DP, dp), loss])

feeds = [
    {
        "x": np.split(x, DP)[replica],
        "target": np.split(target, DP)[replica],
        "up": np.split(up, TP, axis=1)[part],
        "down": np.split(down, TP)[part],
    }
    for replica in range(DP)
    for part in range(TP)
]
with gs.Executor(nproc=TP * DP) as executor:
    results = executor.run(graph, feeds)

expected = np.maximum(x @ up, 0) @ down + bias
for rank, (whole_y, mean_loss) in enumerate(results):
    np.testing.assert_allclose(whole_y, expected, atol=1e-5)
    np.testing.assert_allclose(mean_loss, ((expected - target) ** 2).mean(), rtol=1e-5)
    print(f"rank {rank}: loss {mean_loss:.6f}, largest error {np.abs(whole_y - expected).max():.1e}")
print("[Success] all four ranks have one device's result")

import numpy as np

import graphsdk as gs
from graphsdk import ops

# Each rank multiplies its half of x with its half of w; the all-reduce adds the halves.
b = gs.GraphBuilder("row_parallel")
x = b.create_input(0, name="x", shape=["batch", 4])
w = b.create_input(1, name="w", shape=[4, 3])
y = ops.HcomAllReduce(x @ w, "sum", "hccl_world_group")
graph = b.build_and_reset([y])

rng = np.random.default_rng(0)
whole_x, whole_w = rng.normal(size=(2, 8)), rng.normal(size=(8, 3))
feeds = [{"x": whole_x[:, 4 * r : 4 * r + 4], "w": whole_w[4 * r : 4 * r + 4]} for r in range(2)]

with gs.Executor(nproc=2) as executor:  # one process for each rank
    for rank, (result,) in enumerate(executor.run(graph, feeds)):
        np.testing.assert_allclose(result, whole_x @ whole_w, atol=1e-5)
        print(f"rank {rank} has the whole product: {result[0]}")

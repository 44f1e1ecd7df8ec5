"""One transformer layer, written for one device and split automatically. Dumps it before and after."""

import sys

import numpy as np

import graphsdk as gs
from graphsdk import ops

WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD_SIZE = 144, 384, 9, 3, 16

rng = np.random.default_rng(0)
b = gs.GraphBuilder("layer")


def linear(x, name, width):
    return x @ b.create_const(rng.standard_normal((x.shape[-1], width), np.float32) / x.shape[-1] ** 0.5, name=name)


def norm(x, name):
    return ops.RmsNorm(x, b.create_const(np.ones(WIDTH, np.float32), name=name)).y


x = b.create_input(0, name="x", shape=["batch", "length", WIDTH])
h = norm(x, "attention_norm")
q, k, v = (linear(h, name, heads * HEAD_SIZE) for name, heads in (("wq", HEADS), ("wk", KV_HEADS), ("wv", KV_HEADS)))
h = ops.PromptFlashAttention(q, k, v, num_heads=HEADS, num_key_value_heads=KV_HEADS, scale_value=HEAD_SIZE**-0.5)
x = x + linear(h, "wo", WIDTH)
x = x + linear(ops.Gelu(linear(norm(x, "mlp_norm"), "up", HIDDEN)), "down", WIDTH)
graph = b.build_and_reset([x])

program = gs.shard(graph, nproc=2)
print(program)
report = gs.compare(graph, program, {"x": rng.standard_normal((2, 10, WIDTH))})
print(report)
if not report.ok:
    sys.exit("[Failed] the sharded layer differs")
paths = [graph.dump_to_file()]
paths += [rank_graph.dump_to_file(f"layer_rank{rank}") for rank, rank_graph in enumerate(program.graphs)]
print(f"[Success] dumped {', '.join(map(str, paths))}")

"""Peak memory of a run above the process's base, on Linux. Feeds and results count."""

import numpy as np
from common import megabytes, reset_peak

import graphsdk as gs
from graphsdk import ops


def peak(function, shape):
    base = reset_peak()
    b = gs.GraphBuilder()
    graph = b.build_and_reset([function(b.create_input(0, name="x", shape=shape))])
    session.run(graph, {"x": np.ones(shape, np.float32)})
    return megabytes("VmHWM") - base


def chain(x):
    for _ in range(50):
        x = ops.Relu(x + 1)
    return x


def attention(**window):
    mask = np.triu(np.ones((2048, 2048), bool), 1)
    return lambda x: ops.PromptFlashAttention(x, x * 2, x * 3, atten_mask=mask, num_heads=8, **window)


session = gs.Session()
print(f"100 operators on tensors of 64 MB: {peak(chain, [16_000_000]) / 64:.1f} tensors")
for title, window in (("causal", {"sparse_mode": 2}), ("window of 4,096", {"sparse_mode": 4, "pre_tokens": 4096})):
    for length in (8192, 16384):
        print(
            f"attention, {title}, 8 heads of 64, {length} tokens: {peak(attention(**window), [1, length, 512]):.0f} MB"
        )


def weights_held(size, engine, kind="f32"):
    """The most that any rank grows by when it first runs SmolLM2-135M."""
    graph = gs.models.build_graph("HuggingFaceTB/SmolLM2-135M-Instruct", capacity=16)
    program = gs.shard(gs.quantize(graph, kind), nproc=size)
    with gs.Executor(nproc=size, engine=engine) as executor:
        before = [megabytes("RssAnon", pid) for pid in executor.pids]
        executor.run(program, {"tokens": [[1]], "position": 0})
        return max(megabytes("RssAnon", pid) - base for pid, base in zip(executor.pids, before, strict=True))


for engine in ("native", "torch", "onnxruntime"):
    one, two = weights_held(1, engine), weights_held(2, engine)
    print(f"SmolLM2-135M on {engine}: {one:.0f} MB on one rank, {two:.0f} MB on the larger of two: {two / one:.2f}")
    print(
        "  on one rank:",
        ", ".join(f"{kind} {weights_held(1, engine, kind):.0f} MB" for kind in ("q8_0", "q5_1", "q4_0")),
    )

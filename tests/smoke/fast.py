"""With the extra `fast`: the onnxruntime engine, with cached attention, and an export in onnxruntime."""

import resource
import sys

import numpy as np
from common import assert_extras, onnxruntime_operators

import graphsdk as gs
from graphsdk import DataType, ops

HEADS, HEAD_SIZE, CAPACITY = 4, 16, 4096
rng = np.random.default_rng(0)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def cached_attention_graph():
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[1, HEADS, "length", HEAD_SIZE])
    position = b.create_input(1, name="position", data_type=DataType.DT_INT64, shape=[])
    caches = []
    for new in (x * 0.5, x * 3):
        cache = b.create_variable(np.zeros((1, HEADS, CAPACITY, HEAD_SIZE), np.float32))
        caches.append(ops.Assign(cache, ops.Scatter(cache, position, new, axis=2)))
    attended = ops.PromptFlashAttention(
        x,
        *caches,
        atten_mask=np.triu(np.ones((2048, 2048), bool), 1),
        actual_seq_lengths_kv=position + ops.Shape(x)[2],
        num_heads=HEADS,
        scale_value=0.25,
        input_layout="BNSD_BSND",
        sparse_mode=3,
    )
    return b.build_and_reset([attended])


def attend_in_linear_memory():
    x = rng.standard_normal((1, HEADS, CAPACITY, HEAD_SIZE), np.float32)
    graph = cached_attention_graph()
    with onnxruntime_operators() as loaded_operators, gs.Session(engine="onnxruntime") as session:
        session.run(graph, {"x": x[:, :, :2], "position": 0})
        before = peak_megabytes()
        session.run(graph, {"x": x[:, :, :-1], "position": 0})
        growth = peak_megabytes() - before
        (last,) = session.run(graph, {"x": x[:, :, -1:], "position": CAPACITY - 1})
    assert "GroupQueryAttention" in loaded_operators
    assert growth < 100, f"attention took {growth:.0f} MB; all its scores at once are 268 MB"

    wide = x[0].astype(np.float64)
    weights = np.exp(0.25 * wide[:, -1:] @ (0.5 * wide).swapaxes(1, 2))
    expected = weights / weights.sum(-1, keepdims=True) @ (3 * wide)
    np.testing.assert_allclose(last[0, 0], expected[:, 0], atol=1e-4)


def run_on_two_ranks():
    x, up, down = (rng.standard_normal(shape, np.float32) for shape in [(3, 64), (64, 256), (256, 8)])
    b = gs.GraphBuilder()
    normed, _ = ops.RmsNorm(b.create_input(0, name="x", shape=["batch", 64]), np.ones(64, np.float32), epsilon=0.0)
    program = gs.shard(b.build_and_reset([ops.Relu(normed @ up) @ down]), nproc=2)
    expected = np.maximum(x / np.sqrt(np.mean(x.astype(np.float64) ** 2, -1, keepdims=True)) @ up, 0) @ down
    with gs.Executor(nproc=2, engine="onnxruntime") as executor:
        for (y,) in executor.run(program, {"x": x}):
            np.testing.assert_allclose(y, expected, atol=1e-2)


def run_an_export():
    import onnxruntime  # after graphsdk, which turns its telemetry off

    b = gs.GraphBuilder()
    graph = b.build_and_reset([ops.Tanh(b.create_input(0, name="x", data_type=DataType.DT_DOUBLE, shape=[5]))])
    x = rng.standard_normal(5)
    (y,) = onnxruntime.InferenceSession(str(gs.export_onnx(graph, "g.onnx"))).run(None, {"x": x})
    np.testing.assert_allclose(y, np.tanh(x), rtol=1e-12)


assert_extras("fast")
attend_in_linear_memory()
run_on_two_ranks()
run_an_export()

import collections
from pathlib import Path

import numpy as np
import pytest
from random_graphs import RandomGraph
from support import assert_same_bits, compute, feed_of, graph_of, widened

import graphsdk as gs
from graphsdk import DataType, ops
from graphsdk.builder import draft_of
from graphsdk.transforms.optimize import PASS_NAMES, general_passes

rng = np.random.default_rng(0)
X, W, V, ROW = (rng.standard_normal(shape, np.float32) for shape in [(3, 4), (4, 4), (4, 2), (4,)])
LAST = {"begin_norm_axis": -1, "begin_params_axis": -1}


def casts(x, *names):
    for name in names:
        x = ops.Cast(x, dst_type=DataType[f"DT_{name}"])
    return x


def stage(name, graph, feeds, monkeypatch, **options):
    monkeypatch.setenv("DUMP_GE_GRAPH", "1")
    monkeypatch.setenv("DUMP_GRAPH_LEVEL", name)
    results = gs.simulate(graph, feeds, **options)[0]
    monkeypatch.delenv("DUMP_GE_GRAPH")
    dumped = [gs.load(path) for path in Path().glob(f"*{name}.pbtxt")]
    for path in Path().glob("*.pbtxt"):
        path.unlink()
    return dumped, results


@pytest.mark.parametrize(
    ("name", "function", "left"),
    [
        ("MergeCommonSubexpressions", lambda x: ops.Exp(x + 1) * ops.Exp(x + 1), "Add Exp Mul"),
        ("MergeCommonSubexpressions", lambda x: [x * 0.0, x * -0.0], "Mul Mul"),
        ("SimplifyCasts", lambda x: -casts(x, "DOUBLE", "FLOAT", "FLOAT"), "Neg"),
        ("SimplifyCasts", lambda x: casts(x, "FLOAT16", "FLOAT", "DOUBLE"), "Cast Cast"),
        ("SimplifyCasts", lambda x: casts(x * 99, "INT32", "INT8", "INT64", "FLOAT"), "Mul Cast Cast Cast"),
        (
            "FoldTransposes",
            lambda x: ops.Transpose(x, [1, 0]) @ ops.Transpose(x[:, :3], [-1, 0]),
            "StridedSlice MatMul",
        ),
        ("FoldConstants", lambda x: x @ ops.Exp(draft_of(x).constant(W)), "MatMul"),
        ("FuseBias", lambda x: ROW + x @ W, "BatchMatMulV2"),
        ("FuseBias", lambda x: [(y := x @ W) + ROW, y], "MatMul Add"),
        ("MergeMatmuls", lambda x: [x @ W + ROW, x @ V + ROW[:2] * 2, x @ (W * 2)], "BatchMatMulV2 SplitV MatMul"),
        ("FuseActivation", lambda x: ops.Gelu(x @ W + ROW), "FusedMatMul"),
        ("FuseActivation", lambda x: ops.GeluV2(ops.Relu(x @ W) @ V), "FusedMatMul FusedMatMul"),
        (
            "FuseActivation",
            lambda x: [(r := ops.Relu(x @ W)) * r, ops.Relu(-x @ V) ** 2],
            "FusedMatMul Neg FusedMatMul",
        ),
        ("FuseAddNorm", lambda x: ops.RmsNorm(s := x + -x * x, ROW).y + s, "Neg Mul AddRmsNorm Add"),
        ("FuseAddNorm", lambda x: ops.LayerNorm(x + ops.Exp(x), ROW, -ROW, **LAST).y, "Exp AddLayerNorm"),
        ("FuseAddNorm", lambda x: ops.LayerNorm(x + ops.Exp(x), ROW, -ROW, **LAST), "Exp Add LayerNorm"),
    ],
)
def test_what_each_pass_leaves(monkeypatch, name, function, left):
    graph = graph_of(function, [X])
    (after,), results = stage(f"After{name}", graph, {"x0": X}, monkeypatch)
    assert " ".join(node.op.name for node in after.nodes if node.inputs) == left
    assert stage(f"After{name}", graph, {"x0": X}, monkeypatch, disable_passes=[name])[0] == []
    for other in (
        gs.simulate(graph, {"x0": X}, disable_passes=["all"])[0],
        gs.simulate(after, {"x0": X}, engine="onnxruntime")[0],
    ):
        for got, want in zip(results, other, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)
            assert (np.signbit(got) == np.signbit(want))[np.abs(want) > 1e-5].all()


def test_only_buffers_that_nobody_else_sees_are_reused(monkeypatch):
    def function(x):
        shared = ops.Exp(x)
        return [ops.Tanh(shared[0]), shared + 1, 2 - ops.Relu(-x), ops.Neg(ops.Identity(x))]

    graph, feed = graph_of(function, [X]), X.copy()
    (after,), results = stage("AfterReuseBuffers", graph, {"x0": feed}, monkeypatch)
    assert {n.name: n.provenance.reuses_input for n in after.nodes if n.provenance.reuses_input is not None} == {
        "Relu_0": 0,
        "Sub_0": 1,
    }
    assert_same_bits([*results, feed], [*compute(function, X, disable_passes=["ReuseBuffers"]), X])


@pytest.mark.parametrize("extra", [0, 1])
@pytest.mark.parametrize("layout", ["BNSD", "BNSD_BSND"])
def test_attention_is_fused_with_its_cache_only_where_that_is_the_same(monkeypatch, extra, layout):
    def function(q, k, at):
        caches = [draft_of(q).variable(np.ones((1, 1, 9, 8), np.float32)) for _ in "kv"]
        keys, values = (ops.Assign(c, ops.Scatter(c, at, new, axis=2)) for c, new in zip(caches, (k, -k), strict=True))
        mask, length = np.triu(np.ones((2048, 2048), bool), 1), at + (ops.Shape(q)[2] + extra)
        attrs = {"num_heads": 2, "num_key_value_heads": 1, "sparse_mode": 3, "input_layout": layout, "scale_value": 0.3}
        return ops.PromptFlashAttention(q, keys, values, None, mask, None, length, **attrs)

    steps = [
        [*(rng.standard_normal((1, n, count, 8), np.float32) for n in (2, 1)), np.array(at)]
        for at, count in [(0, 3), (3, 1), (4, 2)]
    ]
    graph = graph_of(function, steps[0], lambda i, a: [1, a.shape[1], "n", 8] if a.ndim else [])
    (after,), _ = stage("AfterFuseCachedAttention", graph, feed_of(steps[0]), monkeypatch)
    assert any(node.op.name == "CachedAttention" for node in after.nodes) == (extra == 0)
    with gs.Session(disable_passes=["all"]) as plain, gs.Session() as fused, gs.Session(engine="onnxruntime") as other:
        for feeds in map(feed_of, steps):
            want = plain.run(graph, feeds)[0]
            for session in (fused, other):
                np.testing.assert_allclose(session.run(graph, feeds)[0], want, atol=1e-5)


@pytest.mark.parametrize(
    "name", [*PASS_NAMES, *(pytest.param(name, marks=pytest.mark.slow) for name in ("all of them", "onnxruntime"))]
)
def test_random_graphs_keep_their_results(name):
    skipped = [other for other in PASS_NAMES if name in PASS_NAMES and other != name]
    for seed in range(60 if name in PASS_NAMES else 200):
        dtype = (
            np.float16 if name == "WidenMatmuls" else np.float32 if name == "onnxruntime" and seed % 2 else np.float64
        )
        made, tolerance = RandomGraph(seed, dtype), {np.float16: 3e-2, np.float32: 1e-3, np.float64: 1e-10}[dtype]
        got = gs.simulate(
            made.graph, made.feeds, disable_passes=skipped, engine=name if name == "onnxruntime" else "torch"
        )
        for own, plain in zip(got[0], gs.simulate(made.graph, made.feeds, disable_passes=["all"])[0], strict=True):
            np.testing.assert_allclose(widened(own), widened(plain), rtol=tolerance, atol=tolerance, err_msg=str(seed))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-3), (np.float16, 3e-2)])
@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 200), marks=pytest.mark.slow)], ids=str)
def test_random_graphs_keep_their_results_on_the_native_engine(dtype, tolerance, seeds):
    for seed in seeds:
        made = RandomGraph(seed, dtype)
        (got,), (want,) = (gs.simulate(made.graph, made.feeds, engine=engine) for engine in ("native", "torch"))
        for own, plain in zip(got, want, strict=True):
            np.testing.assert_allclose(widened(own), widened(plain), rtol=tolerance, atol=tolerance, err_msg=str(seed))


def test_a_sum_of_squares_is_fused_only_where_nothing_else_needs_them():
    def function(x):
        kept = x * x
        return [ops.ReduceSum((x + 1) ** 2, [], noop_with_empty_axes=False), ops.ReduceSum(kept, [0, 1]), kept]

    graph = graph_of(function, [X])
    assert [node.op.name for node in general_passes(None, ())["FuseSquares"](graph).nodes].count("SumOfSquares") == 1
    for got, want in zip(gs.simulate(graph, {"x0": X})[0], [((X + 1) ** 2).sum(), (X * X).sum(), X * X], strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6)


def test_the_random_graphs_give_the_fusing_passes_work():
    changed = collections.Counter()
    for seed in range(60):
        graph = RandomGraph(seed).graph
        passes = general_passes(None, ())
        del passes["FoldConstants"]
        changed.update(name for name, run in passes.items() if run(graph) is not graph)
    with_own_tests = {"WidenMatmuls", "FuseCachedAttention", "FuseSquares", "FuseConvolution"}
    assert set(changed) == set(passes) - with_own_tests


def test_results_of_onnxruntime_outlive_later_runs():
    graph = graph_of(lambda x: [y := ops.Exp(x), ops.GatherV2(y, [0], 0), y[0]], [X])
    with gs.Session(engine="onnxruntime") as session:
        first = session.run(graph, {"x0": X})
        kept = [array.copy() for array in first]
        session.run(graph, {"x0": -X})
    assert_same_bits(first, kept)


def test_unknown_choices_are_named(monkeypatch):
    with pytest.raises(gs.ConfigError, match="no engine 'ort'; use 'torch', 'onnxruntime' or 'native'"):
        gs.Session(engine="ort")
    monkeypatch.setenv("GRAPHSDK_DISABLE_PASSES", "FuseBias, MergeMatmul")
    with pytest.raises(gs.ConfigError, match="did you mean 'MergeMatmuls'"):
        gs.Executor(nproc=1)

"""The right value, on both engines and in an exported model, where a library's own operator gives another."""

import math
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from support import ENGINES, TARGETS, bfloat16, compiled_for, compute, compute_on, graph_of, run, stock_session, widened

import graphsdk as gs
from graphsdk import ops, training
from graphsdk.builder import draft_of
from graphsdk.ops.attention import CachedAttention

each_target = pytest.mark.parametrize("target", TARGETS)
NAN, INF = math.nan, math.inf


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def named_rows(_, array):
    return ["rows", *array.shape[1:]]


def assert_equal(results, expected):
    for got, want in zip(results, expected, strict=True):
        np.testing.assert_array_equal(got, np.array(want, got.dtype), strict=True)


def assert_relative(results, expected, tolerance=2e-5):
    for got, want in zip(results, expected, strict=True):
        np.testing.assert_allclose(widened(got), want, rtol=tolerance)


@each_target
def test_tails_keep_their_digits(target):
    def function(x):
        slopes = [gs.grad(y, [x])[0] for y in (ops.Sigmoid(-ops.Abs(x)), ops.Log(ops.Sigmoid(-ops.Abs(x))))]
        return [ops.Sigmoid(x), ops.Swish(x), ops.Gelu(x / 4), *slopes]

    x = np.array([-32.0, -20, -17, 9, 17, 32])
    gelu = x / 4 * sigmoid(math.sqrt(8 / math.pi) * (x / 4 + 0.044715 * (x / 4) ** 3))
    expected = [sigmoid(x), x * sigmoid(x), gelu]
    expected += [-np.sign(x) * 0.25 / np.cosh(x / 2) ** 2, -np.sign(x) * sigmoid(abs(x))]
    assert_relative(compute_on(target, function, np.float32(x)), expected)


@pytest.mark.parametrize("repeats", [1, 10_000])
def test_the_erf_form_of_gelu_keeps_its_tail_on_torch(repeats):
    x = [-4, -5, -8, -11]
    expected = [each * math.erfc(-each / math.sqrt(2)) / 2 for each in x]
    assert_relative(compute(ops.GeluV2, np.float32(x * repeats)), [expected * repeats])


@each_target
def test_the_loss_of_a_confident_row_keeps_its_digits(target):
    got = compute_on(target, ops.SparseSoftmaxCrossEntropyWithLogits, np.float32([[30, 0]]), [0])
    assert_relative(got, [[math.exp(-30)], [[-math.exp(-30), math.exp(-30)]]])


@each_target
def test_far_from_zero(target):
    def function(x, tiny):
        return [ops.GeluV2(x), ops.Round(x, decimals=2), *gs.grad(ops.Gelu(x), [x]), ops.Erf(tiny) > 0]

    x = np.float32([1e30, INF] * 20)
    assert_equal(compute_on(target, function, x, np.full(40, 1e-9, bfloat16)), [x, x, [1] * 40, [True] * 40])
    assert_equal(compute_on(target, lambda x: ops.Round(x, decimals=2), [1e308]), [[1e308]])


@each_target
def test_integers_are_exact_and_wrap_around(target):
    def function(small, large, exponent):
        sums = [ops.ReduceSum(small, [0]), ops.ReduceSum(large, [0])]
        return [*sums, large**3, 3**exponent, (1 / small) * (small + 1), small / -1, ops.Round(large, decimals=-1)]

    small, large = [2**31 - 2, 2**31 - 2, 6, -(2**31)], [300001, 2**53 + 13, -25]
    cubes = [(x**3 + 2**63) % 2**64 - 2**63 for x in large]
    quotients = [2 - 2**31, 2 - 2**31, -6, -(2**31)]
    expected = [2 - 2**31, sum(large), cubes, [3**39], [0] * 4, quotients, [round(x, -1) for x in large]]
    assert_equal(compute_on(target, function, np.int32(small), np.int64(large), np.int64([39])), expected)


@each_target
def test_int64_keeps_its_order_beyond_32_bits(target):
    def function(x):
        return [ops.ReduceMax(x, [0]), ops.ReduceMin(x, [0]), ops.Maximum(x, x[::-1]), ops.Minimum(x, x[::-1])]

    got = compute_on(target, function, [1] * 8 + [2**31] * 8)
    assert_equal(got, [2**31, 1, [2**31] * 16, [1] * 16])


@each_target
def test_nan_is_the_largest_and_spreads(target):
    def function(x):
        searches = [ops.ArgMax(x, 0), ops.TopKV2(x, 4).indices, ops.TopKV2(x, 4, largest=False).indices]
        return [ops.ReduceMax(x, [0]), ops.ReduceMin(x, [0]), *searches, *ops.DynamicQuant(x[None])]

    got = compute_on(target, function, np.float32([1, INF, NAN, -INF, NAN]))
    assert_equal(got, [NAN, NAN, 2, [2, 4, 1, 0], [3, 0, 1, 2], [[0] * 5], [NAN]])


@each_target
def test_attention_to_a_few_keys_does_not_hide_nan(target):
    query, key = np.float32([[[NAN, 1], [1, 1]]]), np.ones((1, 3, 2), np.float32)
    got = compute_on(target, lambda q, k: ops.PromptFlashAttention(q, k, k, num_heads=1), query, key)
    assert_relative(got, [[[[NAN, NAN], [1, 1]]]])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("count", [1, 3])
def test_attention_with_a_cache_does_not_hide_nan(engine, count):
    def function(q, k):
        caches = [draft_of(q).variable(np.zeros((1, 1, 9, 8), np.float32)) for _ in "kv"]
        out, *updated = CachedAttention(q, k, k, *caches, ops.Shape(q)[0] - 1, scale_value=1.0)
        for cache, new in zip(caches, updated, strict=True):
            ops.Assign(cache, new)
        return out

    query, key = np.ones((1, 2, count, 8), np.float32), np.ones((1, 1, count, 8), np.float32)
    query[0, 0] = NAN
    assert_relative(compute(function, query, key, engine=engine), [np.tile([[NAN], [1]], (1, count, 1, 8))])


@each_target
def test_a_chosen_zero_keeps_its_sign(target):
    def function(condition, x):
        return [1 / ops.Select(condition, *choices) for choices in ((x, -x), (x, 1), (-0.0, 1 + x))]

    got = compute_on(target, function, [True, False], np.float32([-0.0, 0.0]))
    assert_equal(got, [[-INF, -INF], [-INF, 1], [-INF, 1]])


@each_target
def test_no_rows(target):
    def function(x, counts):
        reduced = [ops.ReduceMean(x, [0]), ops.ReduceMax(x, [-1]), ops.ReduceSum(counts, [0])]
        return [*reduced, ops.Reshape(x, [2, -1], axis=1), *ops.Split(0, x, 2, num_split=2)]

    arrays = [np.zeros((0, 4), np.float32), np.zeros(0, np.int32)]
    with compiled_for(target, function, arrays, named_rows) as run:
        assert_equal(run(*arrays), [[NAN] * 4, [], 0, np.zeros((0, 2, 2)), arrays[0], arrays[0]])
    assert_equal(compute_on(target, lambda x: -ops.BroadcastTo(x, [2, 0]), np.ones((2, 1))), [np.zeros((2, 0))])


@each_target
def test_long_sums_keep_their_digits(target):
    def function(x, ids):
        flat = ops.Reshape(x, [-1])
        sums = [ops.ReduceSum(x * x, [0, 1, 2]), ops.ReduceSum(x, [0, 2]), ops.ReduceMean(x, [0])]
        scattered = ops.ScatterElements(flat[:1] * 0, ids, flat, reduction="add")
        layers = [ops.RmsNorm(flat, flat, epsilon=0).rstd, ops.SoftmaxV2(flat + ops.Sin(flat * 0))[0]]
        return [*sums, ops.UnsortedSegmentSum(x, ids, 1), scattered, *layers]

    rows, tenth = 200_000, float(np.float32(0.1))
    got = compute_on(target, function, np.full((rows, 3, 4), tenth, np.float32), np.zeros(rows, np.int32))
    column = rows * tenth
    assert_relative(got, [12 * column * tenth, 4 * column, tenth, column, column, 1 / tenth, 1 / (12 * rows)], 2e-6)


@each_target
def test_many_small_classes_count_beside_a_large_one(target):
    def function(x):
        return [ops.SoftmaxV2(x)[0, 0], ops.SparseSoftmaxCrossEntropyWithLogits(x, [1]).loss]

    x = np.float32([[0] + [-17] * 150_000])
    total = 1 + 150_000 * math.exp(-17)
    assert_relative(compute_on(target, function, x), [1 / total, 17 + math.log(total)], 2e-6)


@each_target
def test_onnxruntimes_optimiser_changes_nothing(target):
    def in_double(x, w):
        return [-(x + 1e-60), -(x * (1 + 1e-10)), (x * 0.1) @ w]

    x = np.array([[0.0, 1.0]])
    assert_equal(compute_on(target, in_double, x, np.eye(2)), [-(x + 1e-60), -(x * (1 + 1e-10)), x * 0.1])

    def in_fp32(x, w):
        last_first = ops.GatherV2(x, ops.Range(ops.Shape(x)[0] - 1, -1, -1), 0)
        return [(x * 1e-30) @ w, -last_first, ops.MatMul(ops.Transpose(w, [0, 1]), w, np.zeros(2, np.float32))]

    arrays = [np.float32([[1e30, 0], [0, 2e30]]), np.float32([[1e15, 1e15], [0, 1]])]
    x, w = map(widened, arrays)
    with compiled_for(target, in_fp32, arrays, named_rows) as run:
        assert_relative(run(*arrays), [x * 1e-30 @ w, -x[::-1], w @ w])


@each_target
def test_a_norm_of_a_sum_with_a_large_mean(target):
    def function(x, y, gamma):
        return ops.LayerNorm(x + y, gamma, gamma - 1, begin_norm_axis=-1, begin_params_axis=-1).y

    signs = np.tile(np.float32([1, -1]), (1, 3, 32))
    got = compute_on(target, function, np.full_like(signs, 10_000), signs, np.ones(64, np.float32))
    assert_relative(got, [signs], 2e-3)


def test_an_mlp_in_torchs_layout_trains_on_onnxruntime_and_as_an_export():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 4))
    x = torch.randn(5, 4)

    def linear(x, layer):
        weight, bias = (draft_of(x).variable(p.detach().numpy().copy()) for p in layer.parameters())
        return ops.MatMul(x, weight, bias, transpose_x2=True)

    def step(x):
        hidden = ops.Tanh(linear(x, model[0]))
        loss = ops.MseLoss(linear(hidden, model[2]), x)
        training.minimize(loss, training.AdamW(0.1, weight_decay=0.0))
        return [loss, hidden]

    graph = graph_of(step, [x.numpy()], named_rows)
    exported, state = stock_session(graph), {}
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.0)
    with gs.Session(engine="onnxruntime") as session:
        for _ in range(3):
            hidden = model[:2](x)
            loss = torch.nn.functional.mse_loss(model[2](hidden), x)
            results = exported.run(None, {"x0": x.numpy(), **state})
            names = [output.name.removesuffix(".next") for output in exported.get_outputs()]
            state = dict(zip(names[2:], results[2:], strict=True))
            for got in (session.run(graph, {"x0": x.numpy()}), results):
                np.testing.assert_allclose(got[0], loss.item(), rtol=1e-4)
                np.testing.assert_allclose(got[1], hidden.detach(), atol=1e-4)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


@pytest.mark.parametrize("loads_unoptimised", [True, False])
def test_a_model_that_onnxruntime_refuses(monkeypatch, loads_unoptimised):
    real = onnxruntime.InferenceSession

    def load(model, options, *others, **settings):
        is_optimised = options.graph_optimization_level != onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if b"Exp" in model and b"Neg" in model and (is_optimised or not loads_unoptimised):
            model = b"not a model"
        return real(model, options, *others, **settings)

    monkeypatch.setattr(onnxruntime, "InferenceSession", load)
    if loads_unoptimised:
        assert_equal(compute(lambda x: -ops.Exp(x), [0.0], engine="onnxruntime"), [[-1]])
    else:
        with pytest.raises(gs.RunError, match=r"cannot load the nodes from Exp_0 .* use the engine 'torch'"):
            compute(lambda x: -ops.Exp(x), [0.0], engine="onnxruntime")


@pytest.mark.slow
@pytest.mark.parametrize(("choice", "is_stopped"), [("", True), ("0", False)])
def test_telemetry_is_stopped_if_onnxruntime_was_imported_first(choice, is_stopped):
    """The variable is 1 while onnxruntime starts, so that the test itself sends nothing."""
    script = f"""
import os, onnxruntime
os.environ["ORT_DISABLE_TELEMETRY"] = "{choice}"
calls = []
onnxruntime.disable_telemetry_events = lambda: calls.append(1)
import graphsdk.runtime.engines.onnxruntime.engine
print(bool(calls))
"""
    result = run(sys.executable, "-c", script, ORT_DISABLE_TELEMETRY=1)
    assert result.stdout == f"{is_stopped}\n", result.stderr

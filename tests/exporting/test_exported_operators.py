"""What the exported module computes, on one rank in this process."""

import re

import numpy as np
import pytest
from exported_models import export, loaded, outputs_of, source_of
from random_graphs import RandomGraph
from support import TRIANGLE, assert_close, feed_of, graph_of, random_array, widened
from sweep_cases import SWEPT

import graphsdk as gs
from graphsdk import DataType, ops, training
from graphsdk.formats.torch.writer import has_torch_form
from graphsdk.ir import REGISTRY
from graphsdk.runtime.simulation import Simulator

SHAPES = {
    "static": lambda _, array: array.shape,
    "named": lambda _, array: [f"n{size}" for size in array.shape],
    "unknown": lambda _, array: [-1] * array.ndim,
}


def assert_same_as_simulated(graph, *feeds, scale=1):
    """Run the steps in a row, so that variables carry over."""
    rank, simulator = loaded(export(graph)), Simulator(1)
    results = [outputs_of(rank, feed) for feed in feeds]  # A later step must not change an earlier result.
    for got, feed in zip(results, feeds, strict=True):
        for own, want in zip(got, simulator.run(graph, feed)[0], strict=True):
            assert own.dtype == want.dtype
            assert_close(own, widened(want), scale)
    return rank


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


@pytest.mark.parametrize("case", SWEPT, ids=lambda case: case.name)
def test_the_operator_table_against_numpy(case):
    """One graph holds the operator in each dtype, and with each kind of shape."""
    variants = [(dtype, "static") for dtype in case.dtypes if dtype is not np.uint64]
    variants += [(case.dtypes[0], "named"), (case.dtypes[0], "unknown")]
    b = gs.GraphBuilder()
    feed, outputs, expected = {}, [], []
    for seed, (dtype, kind) in enumerate(variants):
        arrays, inputs = case.arrays(seed, dtype), []
        for array in arrays:
            name = f"x{len(feed)}"
            inputs.append(b.create_input(len(feed), name=name, data_type=array.dtype, shape=SHAPES[kind](0, array)))
            feed[name] = array
        outputs += as_list(case.function(*inputs))
        expected += as_list(case.reference(*map(widened, arrays)))
    graph = b.build_and_reset(outputs)
    for value, got, want in zip(graph.outputs, outputs_of(loaded(export(graph)), feed), expected, strict=True):
        assert got.dtype == value.type.dtype.numpy
        assert_close(got, want, scale=2)


def test_only_an_unknown_operator_has_no_form():
    assert [name for name, op in REGISTRY.items() if not has_torch_form(op)] == ["Opaque"]


@pytest.mark.parametrize("with_gradients", [False, True])
def test_random_graphs(with_gradients):
    for seed in range(25):
        made = RandomGraph(seed, with_gradients=with_gradients)
        assert_same_as_simulated(made.graph, made.feeds, scale=100)


def test_uint64_is_moved_but_its_arithmetic_is_refused_by_name():
    x = np.array([2**64 - 1, 5, 2**63], np.uint64)
    assert_same_as_simulated(graph_of(lambda x: [x[::-1], ops.GatherV2(x, [2, 0], 0)], [x]), {"x0": x})
    with pytest.raises(gs.GraphError, match=r"cannot export Add_0 \(.*\.py:\d+\) to torch.*uint64; Cast"):
        export(graph_of(lambda x: [x + x], [x]))


def test_an_operator_that_needs_a_rank_says_so():
    graph = graph_of(lambda x: [ops.Unsqueeze(x, axes=[0, -1])], [np.ones(2)], lambda *_: None)
    with pytest.raises(gs.GraphError, match="cannot export Unsqueeze_0.*give the graph's inputs shapes"):
        export(graph)


def test_sizes_stay_in_python():
    def function(x):
        rows = ops.Shape(x)[0]
        half = ops.FloorDiv(rows + 1, 2)
        return [x[:half], ops.Range(0, ops.Minimum(rows, 3), 1), ops.Reshape(x, ["2*n", 2]), ops.Shape(x[1:])]

    graph = graph_of(function, [np.ones((5, 4))], lambda *_: ["n", 4])
    rank = assert_same_as_simulated(graph, *({"x0": np.arange(4.0 * n).reshape(n, 4)} for n in (5, 2, 1)))
    assert not re.search(r"tolist|\bint\(", source_of(rank.folder))


@pytest.mark.parametrize(
    ("function", "feed", "message"),
    [
        (lambda x: ops.Reshape(x, ["n/2", 2]), [1, 2, 3], "must divide by 2"),
        (lambda x: ops.Split(0, x, 2, num_split=2), [1, 2, 3], "split"),
        (lambda x: ops.Squeeze(x, axis=[0]), [1, 2], "must have size 1"),
        (lambda x: ops.GatherV2(x, x, 0), [0, -1], "out of range"),
        (lambda x: ops.GatherNd(ops.Reshape(x, [2, 2]), ops.Reshape(x, [2, 2])), [0, 2, 0, 0], "out of range"),
        (lambda x: ops.Pow(x, x), [-1], "negative power"),
        (lambda x: x / x, [0], "ZeroDivision"),
        (lambda x: ops.Slice(x, x[:1], [1]), [-1, 0], "cannot be negative"),
    ],
)
def test_what_a_run_refuses_is_refused(function, feed, message):
    graph = graph_of(lambda x: as_list(function(x)), [np.array(feed)], lambda *_: ["n"])
    with pytest.raises(gs.GraphSDKError):
        gs.simulate(graph, {"x0": feed})
    with pytest.raises(Exception, match=message):
        outputs_of(loaded(export(graph)), {"x0": feed})


RNG = np.random.default_rng(0)
PADDING = RNG.random((2, 5, 7)) < 0.5
PADDING[0, 1] = True  # This query sees nothing.
ATTENTIONS = {
    "plain": {},
    "causal": {"atten_mask": TRIANGLE, "sparse_mode": 2},
    "causal with a negative scale": {"atten_mask": TRIANGLE, "sparse_mode": 2, "scale_value": -0.5},
    "from the end": {"atten_mask": TRIANGLE, "sparse_mode": 3},
    "window": {"atten_mask": TRIANGLE, "sparse_mode": 4, "pre_tokens": 1, "next_tokens": 1},
    "mask": {"atten_mask": PADDING, "sparse_mode": 1},
    "mask and window": {"atten_mask": PADDING[0].astype(np.int8), "pre_tokens": 2},
    "soft mask": {"atten_mask": PADDING[:, None] * np.float16([1, 1, 1e-4, 1, 1, 1, 1]), "sparse_mode": 1},
    "lengths": {
        "atten_mask": TRIANGLE,
        "sparse_mode": 3,
        "actual_seq_lengths": [5, 3],
        "actual_seq_lengths_kv": [2, 6],
    },
    "bias": {"pse_shift": np.where(PADDING[:, None], -np.inf, RNG.standard_normal((2, 4, 5, 7)))},
}


@pytest.mark.parametrize("settings", ATTENTIONS.values(), ids=ATTENTIONS)
def test_attention_is_torchs_own_and_has_the_right_gradients(settings):
    def function(*inputs):
        y = ops.PromptFlashAttention(*inputs, num_heads=4, num_key_value_heads=2, **{"scale_value": 0.5} | settings)
        return [y, *gs.grad(ops.Sin(y), list(inputs))]

    arrays = [random_array(RNG, shape, np.float64) for shape in [(2, 5, 16), (2, 7, 8), (2, 7, 8)]]
    rank = assert_same_as_simulated(graph_of(function, arrays), feed_of(arrays), scale=100)
    assert "F.scaled_dot_product_attention(" in source_of(rank.folder)
    assert all(tensor.numel() < TRIANGLE.size for tensor in rank.tensors.values())


def test_a_mask_that_is_not_the_triangle_is_refused():
    def function(x):
        return [ops.PromptFlashAttention(x, x, x, atten_mask=~TRIANGLE, num_heads=1, sparse_mode=2)]

    with pytest.raises(gs.GraphError, match="must be the triangle"):
        export(graph_of(function, [np.ones((1, 2, 2))]))


def test_a_cache_is_written_in_place_and_may_hold_anything_past_its_length():
    b = gs.GraphBuilder()
    x, position = (
        b.create_input(0, name="x", shape=[2, 1, 4]),
        b.create_input(1, name="at", data_type=np.int64, shape=[2]),
    )
    cache = b.create_variable(np.full((2, 3, 4), np.nan, np.float32), name="cache")
    filled = ops.Assign(cache, ops.Scatter(cache, position, x, axis=1))
    y = ops.IncreFlashAttention(x, [filled], [filled], actual_seq_lengths=position + 1, num_heads=2)
    feeds = [{"x": random_array(RNG, (2, 1, 4)), "at": at} for at in ([0, 0], [1, 0], [2, 1])]
    rank = assert_same_as_simulated(b.build_and_reset([y]), *feeds)
    assert "clone" not in source_of(rank.folder)
    with pytest.raises(RuntimeError, match="out of bounds"):
        rank.run(feeds[0] | {"at": [3, 0]})


def test_a_variable_reads_as_its_old_value_for_the_whole_run():
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", shape=[2, 2])
    first, second, own, twice, cache, early = (b.create_variable(random_array(RNG, (2, 2))) for _ in range(6))
    view = early[0]
    ops.Assign(early, x)
    ops.Assign(first, second)
    ops.Assign(second, first)
    ops.Assign(own, ops.Transpose(own, [1, 0]))
    ops.Assign(ops.Assign(twice, twice + x), twice * 2)
    written = ops.Assign(cache, ops.Scatter(cache, 0, x[:, :1], axis=1))
    graph = b.build_and_reset([first, second + 0, own, twice, written, cache * 1, view * x])
    assert_same_as_simulated(graph, *({"x": random_array(RNG, (2, 2))} for _ in range(3)))


@pytest.mark.parametrize(
    ("optimizer", "dtype", "options"),
    [
        (training.SGD(0.1, momentum=0.9), np.float32, {}),
        (training.Adam(0.1), np.float32, {"clip_norm": 0.1}),
        (training.AdamW(0.1), np.float64, {}),
        (training.AdamW(0.1), np.float16, {"loss_scale": training.LossScale(), "master_weights": True}),
    ],
)
def test_training_steps(optimizer, dtype, options):
    b = gs.GraphBuilder()
    x = b.create_input(0, name="x", data_type=dtype, shape=["batch", 4])
    w = b.create_variable(random_array(RNG, (4, 3), dtype), name="w")
    loss = ops.ReduceMean(ops.Tanh(ops.Dropout(x, 7, p=0.2) @ w), [0, 1])
    training.minimize(loss, optimizer, **options)
    feeds = ({"x": random_array(RNG, (5, 4), dtype)} for _ in range(4))
    assert_same_as_simulated(b.build_and_reset([loss, w]), *feeds)


def test_only_the_branch_that_is_taken_runs():
    def branch(function):
        b = gs.GraphBuilder()
        x, index = b.create_input(0, shape=["n"]), b.create_input(1, data_type=np.int64, shape=[])
        return b.build_and_reset(function(x, index))

    picks = branch(lambda x, index: [x * ops.GatherV2(np.float32([2, 3]), index, 0), x])
    keeps = branch(lambda x, _: [x, -x])
    nested = branch(lambda x, index: ops.If(index < 2, [x, index], 2, picks, keeps))
    arrays = [np.float32([1, 2]), np.array(0)]
    graph = graph_of(
        lambda x, index: ops.If(x[1:], [x, index], 2, nested, keeps)[:1], arrays, lambda i, _: [["m"], []][i]
    )
    feeds = [{"x0": np.float32(x), "x1": index} for x, index in [([1, 2], 1), ([1, 2], 9), ([5], 1)]]
    assert "if " in source_of(assert_same_as_simulated(graph, *feeds).folder)


def test_quantized_weights_and_fixed_point():
    def function(x):
        return [ops.Tanh(ops.MatMul(x, np.random.default_rng(0).standard_normal((64, 64), np.float32) / 8))]

    arrays = [random_array(RNG, (3, 64))]
    graph = graph_of(function, arrays)
    assert_same_as_simulated(gs.quantize(graph, DataType.DT_Q8_0), feed_of(arrays))
    assert_same_as_simulated(gs.fixed_point(graph), feed_of(arrays), scale=0)

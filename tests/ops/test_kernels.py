import warnings

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from op_cases import CASES
from support import ENGINES, assert_close, assert_same_bits, bfloat16, compute, feed_of, graph_of, widened

import graphsdk as gs
from graphsdk import DataType, ops
from graphsdk.ir import REGISTRY, Effect, dims

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


def check(case, graph, arrays, results):
    expected = case.reference(*map(widened, arrays))
    expected = expected if isinstance(expected, tuple | list) else [expected]
    for value, got, want in zip(graph.outputs, results, expected, strict=True):
        assert got.dtype == value.type.dtype.numpy
        assert not dims.shapes_differ(value.type.shape, got.shape)
        assert_close(got, want)


each_engine = pytest.mark.parametrize("engine", ENGINES)


@each_case
@each_engine
def test_matches_numpy_on_two_ranks(case, world, engine):
    for dtype in case.dtypes:
        arrays = [case.arrays(rank, dtype) for rank in range(2)]
        graph = graph_of(case.function, arrays[0])
        for own, results in zip(arrays, world(2, engine=engine).run(graph, list(map(feed_of, arrays))), strict=True):
            check(case, graph, own, results)


@each_case
@pytest.mark.parametrize(
    "shape_of",
    [lambda i, a: None, lambda i, a: [-1] * a.ndim, lambda i, a: [f"n{size}" for size in a.shape]],
    ids=["unknown rank", "unknown sizes", "named sizes"],
)
@each_engine
def test_works_with_open_shapes(case, shape_of, engine):
    arrays = case.arrays(2, case.dtypes[0])
    graph = graph_of(case.function, arrays, shape_of)
    check(case, graph, arrays, gs.simulate(graph, feed_of(arrays), engine=engine)[0])


@each_case
def test_folds_and_survives_a_dump(case):
    arrays = case.arrays(3, case.dtypes[-1])
    b = gs.GraphBuilder()
    graph = b.build_and_reset(case.function(*map(b.create_const, arrays)))
    path = graph.save("g.pbtxt")
    onnx.checker.check_model(onnx.load(path))
    results = gs.simulate(graph)[0]
    check(case, graph, arrays, results)
    assert_same_bits(gs.simulate(gs.load(path))[0], results)
    assert gs.load(path).save("again.pbtxt").read_bytes() == path.read_bytes()


def test_every_compute_operator_has_a_case():
    covered = {node.op.name for c in CASES for node in graph_of(c.function, c.arrays(0, c.dtypes[0])).nodes}
    with_own_tests = {"If", "PromptFlashAttention", "IncreFlashAttention", "ApplyAdam", "ApplyAdamW"}
    public = {name for name, op in REGISTRY.items() if op.effect is Effect.NONE and not op.traits.internal}
    assert public - covered - with_own_tests == set(), "give each of these a row in tests/op_cases.py"


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        (np.float32, np.int64, np.float32),
        (np.float16, bfloat16, np.float32),
        (np.float16, np.int32, np.float16),
        (np.float16, np.float64, np.float64),
        (np.int8, np.uint8, np.int16),
        (np.uint16, np.uint32, np.uint32),
        (bool, np.int8, np.int8),
    ],
)
def test_mixed_dtypes_are_promoted_either_way_round(left, right, result):
    vector, scalar = np.ones(2, left), np.array(3, right)
    for got in compute(lambda a, b: [a + b, b + a], vector, scalar):
        assert got.dtype == result
        assert got.tolist() == [4, 4]


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_unsigned_values_above_the_signed_range_keep_their_order(dtype):
    x = np.array([1, np.iinfo(dtype).max, np.iinfo(dtype).max // 2 + 1], dtype)
    got = compute(
        lambda x: [ops.ReduceMax(x, 0), ops.Greater(x, 2), ops.ArgMax(x, 0), x / 2, ops.TopKV2(x, 3).values], x
    )
    assert [a.tolist() for a in got] == [a.tolist() for a in (x.max(), x > 2, x.argmax(), x // 2, np.sort(x)[::-1])]


def test_long_int8_products_are_exact():
    a = np.full((1, 5001), 127, np.int8)
    assert compute(ops.MatMulV2, a, a.T)[0].item() == 5001 * 127 * 127


def test_the_lowest_integer_over_minus_one_wraps_instead_of_crashing():
    assert compute(ops.Div, np.int32([-(2**31), 7]), np.int32([-1, -1]))[0].tolist() == [-(2**31), -7]


@each_engine
def test_half_arithmetic_rounds_where_the_graph_says(engine):
    def through_half(x):
        half = ops.Cast(x, dst_type=DataType.DT_FLOAT16)
        return ops.Cast(half @ half, dst_type=DataType.DT_FLOAT)

    assert (
        compute(through_half, np.float32([[47.01]]), engine=engine)[0].item()
        == float(np.float16(47) * np.float16(47))
        == 2208
    )


@each_case
@pytest.mark.parametrize("engine", ["onnxruntime", "native"])
def test_the_engines_treat_nan_and_inf_alike(case, engine):
    arrays = case.arrays(4, case.dtypes[0])
    if arrays[0].dtype == np.float32 and arrays[0].size > 3:
        arrays[0].flat[1:4] = np.nan, np.inf, -np.inf
    for got, want in zip(*(compute(case.function, *arrays, engine=e) for e in (engine, "torch")), strict=True):
        np.testing.assert_array_equal(np.isfinite(got), np.isfinite(want))


@pytest.mark.parametrize(
    "shapes", [[(70, 64), (64, 50), (50,)], [(3, 70, 64), (3, 64, 50), (50,)], [(2, 3, 70, 64), (64, 50), (50,)]]
)
@pytest.mark.parametrize("flips", [(False, False), (True, True)])
def test_products_that_are_large_enough_for_another_library(shapes, flips):
    a, b, bias = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes)
    operands = [x.swapaxes(-1, -2) if flips[0] else x for x in (a, b)]
    (got,) = compute(lambda *x: ops.BatchMatMulV2(*x, adj_x1=flips[0], adj_x2=flips[1]), *operands, bias)
    assert_close(got, widened(a) @ b + bias)


@pytest.mark.parametrize(
    ("function", "second", "message"),
    [
        (lambda x, i: ops.GatherV2(x, i, 0), [3], "indices holds 3, outside the range 0 to 2"),
        (lambda x, i: ops.GatherV2(x, i, 0), [-1], "negative_index_support"),
        (ops.GatherElements, [-4], "index holds -4"),
        (lambda x, i: ops.ScatterElements(x, i, x), [7], "indices holds 7"),
        (ops.Div, [0], "divided by zero"),
        (ops.Pow, [-1], "negative power"),
        (ops.Reshape, [2], "3 elements do not fill"),
    ],
)
@each_engine
def test_bad_values_name_the_node_and_line(function, second, message, engine):
    with pytest.raises(gs.RunError, match=rf"rank 0: \w+_0 \(.*\.py:\d+\): .*{message}"):
        compute(function, [1, 2, 3], second, engine=engine)


bounds = st.none() | st.integers(-6, 6)
items = st.integers(-3, 2) | st.none() | st.builds(slice, bounds, bounds, st.sampled_from([None, 1, 2, -1, -2, 7]))


@given(st.lists(items, max_size=3), st.none() | st.integers(0, 3))
def test_indexing_is_numpys(key, ellipsis_at):
    key = tuple(key if ellipsis_at is None else [*key[:ellipsis_at], ..., *key[ellipsis_at:]])
    x = np.arange(60).reshape(3, 4, 5)
    graph = graph_of(lambda x: x[key], [x])
    assert graph.outputs[0].type.shape == x[key].shape
    for engine in ENGINES:
        assert_close(gs.simulate(graph, {"x0": x}, engine=engine)[0][0], x[key])


def test_pythons_comparisons():
    got = compute(lambda x: [x < 2, x <= 2, x > 2, x >= 2, np.full(3, 2) > x], [1, 2, 3])
    assert np.array(got, int).tolist() == [[1, 0, 0], [1, 1, 0], [0, 0, 1], [0, 1, 1], [1, 0, 0]]


@pytest.mark.filterwarnings("error")
def test_a_batch_of_no_rows():
    row, last = np.ones(3, np.float32), {"begin_norm_axis": 1, "begin_params_axis": 1}
    got = compute(
        lambda x: [ops.SoftmaxV2(x), *ops.RmsNorm(x, row), *ops.LayerNorm(x, row, row, **last)], np.ones((0, 3), "f4")
    )
    assert [array.shape[1] for array in got] == [3, 3, 1, 3, 1, 1]


def test_select_warns_where_a_card_would_pick_other_elements():
    b, x = gs.GraphBuilder(), np.arange(4.0).reshape(2, 2)
    columns, whole = b.create_const([True, False]), b.create_const(x)
    with pytest.warns(UserWarning, match=r"condition \[2\] up with the last .* use SelectV2") as caught:
        picked = ops.Select(columns, whole, -x)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        others = [ops.SelectV2(columns, whole, -x), ops.Select(x > 1, whole, -x), ops.Select(True, whole, -x)]
        graph = b.build_and_reset([picked, *others, *gs.grad(picked, [whole])])
        results = gs.simulate(gs.load(graph.save("g.pbtxt")))[0]
    assert results[0].tolist() == results[1].tolist() == [[0, -1], [2, -3]]
    assert [(finding.code, finding.ranks) for finding in gs.check(graph, 2)] == [("select-alignment", [0, 1])]


def test_exp_with_a_base_is_right_where_it_could_overwrite_its_input():
    x = np.float32([0, 1, 2])
    assert_close(compute(lambda x: ops.Log(ops.Exp(x + 1, base=2), base=4), x)[0], [0.5, 1, 1.5])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: ops.Exp(x, base=0), "base must be above 0, or -1"),
        (lambda x: ops.Log(x, base=1), "no logarithm to the base 1"),
        (lambda x: ops.UnsortedSegmentSum(x, [0], 1, is_preprocessed=True), "is_preprocessed=True is not implemented"),
    ],
)
def test_attributes_with_no_meaning_here_are_refused(function, message):
    with pytest.raises(gs.GraphError, match=message):
        graph_of(function, [np.ones(1)])

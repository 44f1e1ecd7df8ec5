"""Fixed-point arithmetic, against Python's exact integers."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import WORLD, feed_of, graph_of

import graphsdk as gs
from graphsdk import ops
from graphsdk.builder import draft_of
from graphsdk.formats.torch.standalone import integers

LARGEST = 2**31 - 1


def rounded(wide, bits, rounding="stochastic"):
    """Of an int or a Fraction with twice the bits, and before saturation."""
    if rounding == "nearest":
        return round(Fraction(wide) / 2**bits)
    whole, fraction = divmod(math.floor(abs(wide)), 2**bits)
    upper, lower = divmod(fraction, 2 ** (bits // 2))
    return (whole + (upper > lower)) * (-1 if wide < 0 else 1)


def raw_results(function, raws, bits=24, nproc=None, **options):
    """The results as integers, and the report. With `nproc`, the ranks get the raw arrays' first dimension."""
    arrays = [np.asarray(np.array(raw, float) / 2**bits) for raw in raws]
    feeds = [feed_of(parts) for parts in zip(*arrays, strict=True)] if nproc else [feed_of(arrays)]
    graph, report = graph_of(function, [np.float32(x) for x in feeds[0].values()]), gs.OverflowReport()
    results = gs.simulate(gs.fixed_point(graph, bits, **options), feeds, overflows=report)[0]
    assert {result.dtype for result in results} == {np.dtype(float)}
    return [result * 2**bits for result in results], report


@pytest.mark.parametrize(
    ("a", "b", "product"),
    [
        (1677722, 5033165, 503317),
        (-1677722, 5033165, -503317),
        (25165824, -37748736, -56623104),
        (52707134, 45605171, 143272749),
        (1678, 16777, 1),
        (1677721600, 33554432, LARGEST),
    ],
)
def test_known_products(a, b, product):
    for function in (ops.Mul, ops.MatMul, lambda a, b: ops.ReduceSum(a * b, [0], keep_dims=True)):
        (got,), report = raw_results(function, [[[a]], [[b]]])
        assert (got.tolist(), [overflow.count for overflow in report]) == ([[product]], [1] * (product == LARGEST))


def test_floats_round_to_even_as_feeds_constants_and_variables():
    raw = [0.5, 1.5, 2.5, -0.5, -1.5, 2.5001, LARGEST + 0.25]

    def function(x):
        return [x, draft_of(x).constant(np.array(raw) / 2**24), draft_of(x).variable(np.array(raw) / 2**24)]

    results, report = raw_results(function, [raw])
    assert ([got.tolist() for got in results], len(report)) == ([[0, 2, 2, 0, -2, 3, LARGEST]] * 3, 0)


def numbers(rng, *shape):
    """Of every size, with the extremes and with round ones, which make ties."""
    raw = rng.integers(-LARGEST, LARGEST, shape, endpoint=True) >> rng.integers(0, 31)
    raw = raw >> (zeros := rng.choice([0, 0, 11, 15])) << zeros
    return np.where(
        rng.random(shape) < rng.choice([0, 0.3]), rng.choice([LARGEST, -LARGEST, 0], shape), raw.clip(-LARGEST)
    ).astype(object)


# Each beside its exact result with twice the fraction bits; `one` is 1.0 as a raw value.
EXACT = {
    "Add": (ops.Add, lambda a, b, one: (a + b) * one),
    "Sub": (lambda a, b: a - b[0], lambda a, b, one: (a - b[0]) * one),
    "Mul": (ops.Mul, lambda a, b, one: a * b),
    "square": (lambda a, b: a**2, lambda a, b, one: a * a),
    "MatMul": (lambda a, b: ops.MatMul(a, b, transpose_x2=True), lambda a, b, one: a @ b.T),
    "BatchMatMul": (
        lambda a, b: ops.BatchMatMul(a[:, None, None], b[None, :, :, None])[..., 0, 0],
        lambda a, b, one: a @ b.T,
    ),
    "sum": (lambda a, b: ops.ReduceSum(a, [-1]), lambda a, b, one: a.sum(1) * one),
    "sum of products": (lambda a, b: ops.ReduceSum(a * b, [1]), lambda a, b, one: (a * b).sum(1)),
    "mean": (lambda a, b: ops.ReduceMean(a, [0]), lambda a, b, one: a.sum(0) * Fraction(one, len(a))),
    "mean of products": (
        lambda a, b: ops.ReduceMean(a * b, [], keep_dims=True, noop_with_empty_axes=False),
        lambda a, b, one: np.array([[Fraction((a * b).sum(), a.size)]]),
    ),
    "a whole divisor": (lambda a, b: a / -1000, lambda a, b, one: a * Fraction(one, -1000)),
}
formats = st.tuples(st.sampled_from([2, 8, 16, 24, 24, 30]), st.sampled_from(["stochastic", "nearest"]))


def assert_exact(got, report, wide, bits, rounding):
    want = np.vectorize(rounded, [object])(wide, bits, rounding)
    assert got.tolist() == want.clip(-LARGEST, LARGEST).tolist()
    beyond = [abs(value) for value in want.flat if abs(value) > LARGEST]
    expected = [(len(beyond), pytest.approx(max(beyond) / 2**bits))] if beyond else []
    assert [(overflow.count, overflow.magnitude) for overflow in report if overflow.rank == 0] == expected


@pytest.mark.parametrize("name", EXACT)
@settings(max_examples=80)
@given(st.integers(0, 2**32), formats)
def test_matches_exact_integers(name, seed, format):
    rng, (function, exact), (bits, rounding) = np.random.default_rng(seed), EXACT[name], format
    shape = rng.integers(1, 5), rng.integers(1, 30)
    a, b = numbers(rng, *shape), numbers(rng, *shape)
    (got,), report = raw_results(function, [a, b], bits, rounding=rounding)
    assert_exact(got, report, exact(a, b, 2**bits), bits, rounding)


@given(st.integers(0, 2**32), formats, st.sampled_from(["matmul", "fused", "reshaped", "plain"]))
def test_a_sum_over_ranks_is_rounded_once(seed, format, how):
    rng, (bits, rounding) = np.random.default_rng(seed), format
    a, b = numbers(rng, 3, 2, 5), numbers(rng, 3, 5, 2)
    functions = {
        "matmul": lambda a, b: ops.HcomAllReduce(a @ b, "sum", WORLD),
        "fused": lambda a, b: ops.MatmulAllReduce(a, b, group=WORLD),
        "reshaped": lambda a, b: ops.Reshape(ops.HcomAllReduce(ops.Reshape(a @ b, [-1]), "sum", WORLD), [2, 2]),
        "plain": lambda a, b: ops.HcomAllReduce(a, "sum", WORLD),
    }
    (got,), report = raw_results(functions[how], [a, b], bits, 3, rounding=rounding)
    assert_exact(got, report, a.sum(0) * 2**bits if how == "plain" else sum(map(np.matmul, a, b)), bits, rounding)


def test_an_accumulator_passes_64_bits_and_comes_back(monkeypatch):
    monkeypatch.setattr(integers, "_EXACT_TERMS", 64)
    a, b = [[LARGEST] * 100 + [-LARGEST] * 100 + [3 << 24]], [[LARGEST]] * 200 + [[5 << 24]]
    (got,), report = raw_results(ops.MatMul, [a, b])
    assert (got.item(), len(report)) == (15 << 24, 0)
    (got,), (overflow,) = raw_results(lambda a, b: a[:, :100] @ b[:100], [a, b])
    assert (got.item(), overflow.magnitude) == (LARGEST, pytest.approx(100 * 128**2))


def test_the_longest_product_that_doubles_hold_is_exact():
    a = np.full((1, 2**20 + 7), 2**16 - 1)
    assert raw_results(ops.MatMul, [a, a.T], 30)[0][0].item() == rounded(a.size * (2**16 - 1) ** 2, 30)


def everywhere(bits):
    """Densely, near each end of a piece, and out to the extremes."""
    ends = (np.arange(-80, 81)[:, None] * 2 ** (bits - 2) + np.arange(-2, 3)).ravel()
    sizes = np.rint(np.geomspace(1, LARGEST, 200_000))
    return np.concatenate([np.linspace(-20, 20, 200_001) * 2**bits // 1, ends, sizes, -sizes]).clip(-LARGEST, LARGEST)


@pytest.mark.parametrize("bits", [16, 24, 30])
@pytest.mark.parametrize("is_exact", [False, True])
def test_sigmoid_and_tanh(bits, is_exact):
    x = everywhere(bits)
    got, report = raw_results(lambda x: [ops.Sigmoid(x), ops.Tanh(x)], [x], bits, exact_functions=is_exact)
    wanted = np.exp(-np.logaddexp(0, -x / 2**bits)), np.tanh(x / 2**bits)
    for own, want, low in zip(got, wanted, (0, -1), strict=True):
        assert np.abs(own / 2**bits - want).max() < (0.5001 / 2**bits if is_exact else 1e-4)
        assert (own[x == 0] == want[x == 0] * 2**bits).all() and low * 2**bits <= own.min() <= own.max() <= 2**bits
    assert not report


@pytest.mark.parametrize(("bits", "low"), [(20, 1e-4), (24, 1e-4), (30, 0.26)])
@pytest.mark.parametrize("is_exact", [False, True])
def test_rsqrt(bits, low, is_exact):
    x = np.concatenate([everywhere(bits), *(4.0 ** np.arange(16) + by for by in (-1, 0, 1))])
    x = x[x >= math.floor(low * 2**bits)]
    (got,), report = raw_results(ops.Rsqrt, [x], bits, exact_functions=is_exact)
    want = (x / 2**bits) ** -0.5 * 2**bits
    assert np.abs(got - want).max() < 0.5001 if is_exact else np.abs(got / want - 1).max() < 2e-4
    assert not report


def test_rsqrt_of_what_is_too_small_saturates_and_of_a_negative_is_an_error():
    (got,), (overflow,) = raw_results(ops.Rsqrt, [[0, 1, 1023]])
    assert (got.tolist(), overflow.count, overflow.frac_bits) == ([LARGEST] * 3, 3, None)
    with pytest.raises(gs.RunError, match=r"Rsqrt_0 \(.*\): it takes the root of a negative number"):
        raw_results(ops.Rsqrt, [[-1]])


@pytest.mark.parametrize("bits", range(2, 31, 2))
def test_log_over_the_whole_range(bits):
    """The error is at most half a step plus 2^-28, and only a result that does not fit saturates."""
    powers = 2.0 ** np.arange(31)
    x = np.concatenate([np.rint(np.geomspace(1, LARGEST, 20_000)), powers, powers + 1, powers * 2 - 1])
    (got,), report = raw_results(ops.Log, [x], bits)
    want = np.log(x / 2**bits) * 2**bits
    assert np.abs(got - want.clip(-LARGEST, LARGEST)).max() <= 0.5 + 2.0 ** (bits - 28)
    assert bool(report) == (want.min() < -LARGEST) == (bits >= 28)
    assert not got[x == 2**bits].any()


def test_log_of_zero_saturates_and_of_a_negative_is_an_error():
    (got,), (overflow,) = raw_results(ops.Log, [[0, 2**24]])
    assert (got.tolist(), overflow.count, overflow.frac_bits) == ([-LARGEST, 0], 1, None)
    with pytest.raises(gs.RunError, match=r"Log_0 \(.*\): it takes the logarithm of a negative number"):
        raw_results(ops.Log, [[-1]])


def test_dropout_converts_through_its_decomposition():
    x = np.arange(1, 65) * 2**20

    def function(x):
        return ops.Dropout(x, 5, p=0.5)

    (got,), _ = raw_results(function, [x])
    (want,) = gs.simulate(graph_of(function, [np.float32(x)]), feed_of([np.float32(x)]))[0]
    assert 0 < np.count_nonzero(want) < 64
    np.testing.assert_array_equal(got, want)

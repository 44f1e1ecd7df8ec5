"""The core's kernels at the sizes where their tiles, panels and blocks end, against numpy in float64 and gguf."""

import gguf
import numpy as np
import pytest
import torch
from support import TRIANGLE, assert_close, assert_same_bits, bfloat16, feed_of, graph_of, random_array, widened

import graphsdk as gs
from graphsdk import DataType, ops
from graphsdk.builder import draft_of
from graphsdk.ir import ArrayWeight, dtypes
from graphsdk.ir.weights.derived import Decoded, Interleaved, Packed

FLOAT_TYPES = [np.float32, np.float16, bfloat16]
BLOCK_TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q6_K"]
# Where a block has its fp16 numbers. All its other bytes may be anything.
HALVES_AT = {"Q4_1": [0, 2], "Q5_1": [0, 2], "Q4_K": [0, 2], "Q6_K": [208]}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def natively(function, *arrays, threads=1):
    """The results of a graph that must run in the core from end to end."""
    profile = gs.Profile()
    torch.set_num_threads(threads)
    try:
        (results,) = gs.simulate(graph_of(function, arrays), feed_of(arrays), engine="native", profile=profile)
    finally:
        torch.set_num_threads(1)
    assert {span.engine for span in profile._spans} == {"native"}
    return results


def constant(like, weight):
    return draft_of(like).constant(weight)


def random_blocks(rng, kind, rows, depth):
    """A weight with every possible code, and its values as the gguf package decodes them."""
    ggml_type = gguf.GGMLQuantizationType[kind]
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    blocks = rng.integers(0, 256, (rows * depth // block_size, block_bytes), np.uint8)
    for at in HALVES_AT.get(kind, [0]):
        blocks[:, at : at + 2] = rng.normal(0, 0.01, (len(blocks), 1)).astype(np.float16).view(np.uint8)
    stored = ArrayWeight(blocks.reshape(rows, -1))
    dtype = dtypes.BLOCKS_BY_NAME.get(kind.lower())
    weight = Decoded(stored, kind, 0, depth) if dtype is None else Packed(stored, dtype)
    return weight, gguf.dequantize(stored.read(), ggml_type)


def exact_in_int8(rng, rows, depth):
    """Activations that survive their rounding, wherever a block starts."""
    x = rng.integers(-127, 128, (rows, depth)).astype(np.float32)
    x[:, ::4] = rng.choice([-127, 127], x[:, ::4].shape)
    return x / 64


def assert_is_product(got, x, weight, bias=0, tolerance=2e-6):
    x, weight = widened(x), widened(weight)
    assert (abs(widened(got) - (x @ weight.mT + bias)) <= tolerance * (abs(x) @ abs(weight.mT) + abs(bias))).all()


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("rows", [1, 2, 9, 23, 24, 131])
@pytest.mark.parametrize(("columns", "depth"), [(1, 1), (16, 7), (17, 64), (67, 33), (50, 2100)])
def test_products_with_float_weights(rng, dtype, rows, columns, depth):
    x, weight, bias = (
        random_array(rng, (rows, depth)),
        random_array(rng, (columns, depth), dtype),
        rng.random(columns, "f"),
    )

    def function(x, fed):
        return [
            ops.MatMulV2(x, constant(x, weight), bias, transpose_x2=True),
            ops.MatMulV2(x, constant(x, weight.T), bias),
            ops.MatMulV2(x, fed, bias, transpose_x2=True),
        ]

    for got in natively(function, x, weight, threads=2):
        assert_is_product(got, x, weight, bias)


@pytest.mark.parametrize(
    ("left", "right"), [((3, 1), (4,)), ((2, 3), ()), ((), (3,)), ((2, 3), (2, 3)), ((3,), (1, 1))]
)
@pytest.mark.parametrize("is_constant", [False, True])
def test_batches_of_matrices_broadcast(rng, left, right, is_constant):
    x, weight = random_array(rng, (*left, 9, 5)), random_array(rng, (*right, 18, 9))

    def function(x, fed):
        return ops.BatchMatMul(x, constant(x, weight) if is_constant else fed, adj_x1=True, adj_x2=True)

    assert_is_product(natively(function, x, weight)[0], x.mT, weight)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 40), (4, 16), (15, 33), (24, 32), (37, 83)])
def test_products_with_block_weights(rng, kind, rows, columns):
    depth = 768 if kind.endswith("K") else 608
    (weight, values), x, bias = (
        random_blocks(rng, kind, columns, depth),
        exact_in_int8(rng, rows, depth),
        rng.random(columns, "f"),
    )
    (got,) = natively(lambda x: ops.MatMulV2(x, constant(x, weight), bias, transpose_x2=True), x, threads=2)
    assert_is_product(got, x, values, bias)


def test_a_product_with_more_rows_than_one_band(rng):
    (weight, values), x = random_blocks(rng, "Q8_0", 40, 4096), exact_in_int8(rng, 150, 4096)
    assert_is_product(natively(lambda x: ops.MatMul(x, constant(x, weight), transpose_x2=True), x)[0], x, values)


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K"])
@pytest.mark.parametrize(("first", "last"), [(0, 384), (384, 768), (100, 612), (260, 268)])
def test_a_part_that_cuts_blocks_stays_packed(rng, kind, first, last):
    weight, values = random_blocks(rng, kind, 24, 768)
    weight, values = Interleaved(weight, 6, 2), values.reshape(4, 2, 3, -1).swapaxes(1, 2).reshape(24, -1)
    part, x, indices = weight.part(1, first, last), exact_in_int8(rng, 3, last - first), np.array([23, 0, 17])

    def function(x, indices):
        table = constant(x, part)
        return [ops.MatMul(x, table, transpose_x2=True), ops.GatherV2(table, indices, 0)]

    product, rows = natively(function, x, indices)
    assert_is_product(product, x, values[:, first:last])
    np.testing.assert_array_equal(rows, values[indices, first:last])
    rounded = natively(function, x + np.float32(1e-3), indices)[0]
    assert not np.allclose(rounded, (x + 1e-3) @ values[:, first:last].T, rtol=1e-6, atol=0), "it was unpacked"


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_rows_of_a_packed_table_are_exact(rng, kind):
    (weight, values), indices = random_blocks(rng, kind, 37, 512), rng.permutation(37) - 5
    (got,) = natively(lambda i: ops.GatherV2(constant(i, weight), i, 0, negative_index_support=True), indices)
    np.testing.assert_array_equal(got, values[indices])


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_a_tied_table_of_floats_serves_both_readers(rng, dtype):
    table, indices = random_array(rng, (37, 20), dtype), rng.permutation(37)

    def function(indices):
        weight = constant(indices, table)
        rows = ops.GatherV2(weight, indices, 0)
        return [rows, ops.MatMul(rows, weight, transpose_x2=True)]

    rows, product = natively(function, indices)
    assert_same_bits([rows], [table[indices]])
    assert_close(product, widened(table[indices]) @ widened(table).T)


@pytest.mark.parametrize("kind", ["Q4_1", "Q8_0", "Q6_K"])
def test_rounding_activations_costs_under_a_percent_and_hides_no_nan(rng, kind):
    (weight, values), x = random_blocks(rng, kind, 64, 512), random_array(rng, (6, 512))
    x[0, 3], x[1, 500], x[2], x[3] = np.nan, -np.inf, 0, 1e-42
    (got,) = natively(lambda x: ops.MatMul(x, constant(x, weight), transpose_x2=True), x)
    assert not np.isfinite(got[:2]).any() and (abs(got[2:4]) < 1e-36).all()
    want = widened(x[4:]) @ values.T
    assert np.linalg.norm(got[4:] - want) < 0.01 * np.linalg.norm(want)


@pytest.mark.parametrize("kind", ["float", *BLOCK_TYPES])
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_threads(rng, kind):
    weight = random_array(rng, (75, 1280)) if kind == "float" else random_blocks(rng, kind, 75, 1280)[0]
    x = random_array(rng, (43, 1280))

    def function(x):
        normed = ops.RmsNorm(ops.Swish(x) * x, np.ones(1280, "f")).y
        return ops.SoftmaxV2(ops.MatMul(normed, constant(x, weight), transpose_x2=True) / 100)

    (together,) = natively(function, x, threads=3)
    for rows in (slice(0, 1), slice(42, 43), slice(5, 12)):
        assert_same_bits(natively(function, x[rows]), [together[rows]])


def attention_by_definition(q, k, v, scale, is_hidden):
    q, k, v = widened(q), *(widened(x).repeat(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = np.where(is_hidden, -np.inf, q @ k.mT * scale)
    weights = np.exp(scores - np.maximum(scores.max(-1, keepdims=True), -1e30))
    return weights @ v / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 64), (1, 203), (33, 33), (70, 203)])
@pytest.mark.parametrize(("heads", "kv_heads", "size", "value_size"), [(6, 2, 64, 64), (11, 1, 16, 80), (2, 2, 13, 7)])
@pytest.mark.parametrize("window", [None, 70])
def test_attention_over_a_cache(rng, dtype, queries, keys, heads, kv_heads, size, value_size, window):
    q = random_array(rng, (2, heads, queries, size), dtype)
    k, v = (random_array(rng, (2, kv_heads, keys + 5, own), dtype) for own in (size, value_size))
    lengths = np.array([keys, max(queries, keys // 2)])
    distances = (np.arange(queries) - queries + lengths[:, None])[:, None, :, None] - np.arange(keys + 5)
    want = attention_by_definition(q, k, v, 0.5, (distances < 0) | (distances > (window or np.inf)))
    for batch, length in enumerate(lengths):
        k[batch, :, length:] = v[batch, :, length:] = np.nan  # What lies past the length may be anything.
    settings = {"num_heads": heads, "num_key_value_heads": kv_heads, "scale_value": 0.5, "input_layout": "BNSD"}
    settings |= {"sparse_mode": 3} if window is None else {"sparse_mode": 4, "pre_tokens": window}

    def function(q, k, v, lengths):
        return ops.PromptFlashAttention(q, k, v, atten_mask=TRIANGLE, actual_seq_lengths_kv=lengths, **settings)

    assert_close(natively(function, q, k, v, lengths, threads=2)[0], want)


@pytest.mark.parametrize("mask_dtype", [bool, np.float16])
@pytest.mark.parametrize("queries", [1, 45])
def test_attention_with_a_mask_over_several_blocks(rng, mask_dtype, queries):
    q, k, v = (random_array(rng, (2, 2, length, 512)) for length in (queries, 150, 150))
    mask = rng.random((2, 1, queries, 150)) < 0.5
    mask[0, :, :, :100] = mask[1, :, -1] = True  # A whole block is hidden, and so is a whole row.

    def function(q, k, v, mask):
        settings = {"num_heads": 2, "scale_value": 0.1, "input_layout": "BNSD", "sparse_mode": 1}
        return ops.PromptFlashAttention(q, k, v, atten_mask=mask, **settings)

    assert_close(natively(function, q, k, v, mask.astype(mask_dtype))[0], attention_by_definition(q, k, v, 0.1, mask))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("dtype", "data_type"), [(np.float16, DataType.DT_FLOAT16), (bfloat16, DataType.DT_BF16)])
def test_every_half_converts_exactly_and_every_tie_rounds_to_even(dtype, data_type):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    floats = halves.astype(np.float32)
    ties = (floats[:-1] / 2 + floats[1:] / 2).astype(np.float32)
    x = np.concatenate(
        [floats, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), [65520, 3.4e38]], dtype="f"
    )
    wide, narrow = natively(
        lambda h, x: [ops.Cast(h, dst_type=DataType.DT_FLOAT), ops.Cast(x, dst_type=data_type)], halves, x
    )
    np.testing.assert_array_equal(wide, floats)
    np.testing.assert_array_equal(narrow.astype(np.float32), x.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("name", ["Exp", "Sigmoid", "Swish", "Tanh", "Erfc", "Gelu", "GeluV2"])
def test_functions_keep_their_relative_accuracy(name):
    x = torch.cat([torch.linspace(-85, 85, 20001), torch.linspace(-9, 9, 20001), torch.logspace(-30, 0, 500)]).double()
    want = {
        "Exp": x.exp(),
        "Sigmoid": x.sigmoid(),
        "Swish": x * x.sigmoid(),
        "Tanh": x.tanh(),
        "Erfc": x.erfc(),
        "Gelu": x * (2 * (2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)).sigmoid(),
        "GeluV2": x * (-x / 2**0.5).erfc() / 2,
    }[name]
    has_squares = name in ("Erfc", "Gelu", "GeluV2")  # Rounding those moves the exponent of a far tail.
    (got,) = natively(getattr(ops, name), x.float().numpy())
    np.testing.assert_allclose(got, want, rtol=2e-5 if has_squares else 5e-7, atol=1e-36)


@pytest.mark.parametrize(("function", "reference"), [(ops.Sin, np.sin), (ops.Cos, np.cos)])
def test_sines_keep_their_relative_accuracy_at_every_zero(rng, function, reference):
    quarter_turns = np.arange(-100_000, 100_000) * np.pi / 2
    x = np.concatenate([quarter_turns, rng.uniform(-2e5, 2e5, 50_000), np.logspace(-30, 38, 5000)], dtype="f")
    np.testing.assert_allclose(natively(function, x)[0], reference(widened(x)), rtol=3e-7)


@pytest.mark.parametrize(("length", "most_passes"), [(6, 1), (200, 100)])
@pytest.mark.parametrize("is_deep", [False, True])
def test_a_chain_is_one_pass_and_a_long_or_deep_one_is_several(rng, length, most_passes, is_deep):
    arrays = random_array(rng, (3, 700)), random_array(rng, (3, 1))

    def chain(x, y, tanh=ops.Tanh):
        total = x
        for _ in range(length // 2):  # A left operand waits on the stack while the right one is computed.
            total = x * (y - tanh(total)) / 8 if is_deep else (tanh(total) - y) * x / 8
        return total

    profile = gs.Profile()
    ((got,),) = gs.simulate(graph_of(chain, arrays), feed_of(arrays), engine="native", profile=profile)
    assert len(profile._spans) <= most_passes + is_deep
    assert_close(got, chain(*map(widened, arrays), np.tanh))

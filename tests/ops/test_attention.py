import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    TRIANGLE,
    WORLD,
    assert_close,
    bfloat16,
    compute,
    feed_of,
    graph_of,
    in_stock_onnxruntime,
    random_array,
    run,
    widened,
    write_script,
)

import graphsdk as gs
from graphsdk import DataType, ops
from graphsdk.runtime.engines.kernels import attention_flash


def reference(q, k, v, *, scale, mode=0, mask=None, shift=None, lengths=None, kv_lengths=None, pre=10**9, following=0):
    """One query at a time, in BNSD and float64."""
    q, k, v = map(widened, (q, k, v))
    out = np.zeros(q.shape)
    for b, h, i in np.ndindex(q.shape[:3]):
        queries = q.shape[2] if lengths is None else lengths[b % len(lengths)]
        j = np.arange(k.shape[2] if kv_lengths is None else kv_lengths[b % len(kv_lengths)])
        d = len(j) - queries
        own = h // (q.shape[1] // k.shape[1])
        scores = k[b, own, j] @ q[b, h, i] * scale
        if shift is not None:
            scores += widened(shift)[b % len(shift), h, i, j]
        visible = np.ones(len(j), bool)
        if mask is not None:
            visible = [(i - pre <= j) & (j <= i + following), visible, j <= i, j <= i + d][mode % 4]
            if mode == 4:
                visible = (i + d - pre <= j) & (j <= i + d + following)
            if mode < 2:
                planes = mask.reshape(-1, *mask.shape[-2:])
                visible = visible & (planes[b % len(planes), i, j] == 0)
        if i < queries and visible.any():
            weights = np.exp(scores[visible] - scores[visible].max())
            out[b, h, i] = weights / weights.sum() @ v[b, own, j[visible]]
    return out


def in_layout(x, layout):
    if layout == "BNSD":
        return x
    x = x.transpose(0, 2, 1, 3)
    return x if layout == "BSND" else x.reshape(*x.shape[:2], -1)


@pytest.mark.slow
@pytest.mark.parametrize("engines", [("torch", "onnxruntime"), ("native",)], ids=" or ".join)
@settings(max_examples=400)
@given(st.integers(0, 2**32))
def test_matches_the_reference_in_every_combination(world, engines, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    batch, (heads, kv_heads), queries, keys = pick(1, 3), pick((2, 2), (4, 2), (3, 1)), pick(1, 5, 9), pick(1, 5, 9)
    layout, dtype, mode = (
        pick("BSH", "BSND", "BNSD", "BNSD_BSND"),
        pick(np.float32, np.float16, bfloat16),
        pick(*range(5)),
    )
    mask_dtype = pick(bool, np.int8, np.uint8, *[np.float16] * (mode < 2 and dtype is not bfloat16))
    mask_shape = (*pick((), (1,), (batch,), (batch, 1)), queries + pick(0, 2), keys + pick(0, 3))
    pre = pick(214748647, 2, 0, *[-1] * (keys > 1))
    following = pick(1, 3, *[0] * (pre >= 0), *[-1] * (pre > 0 and queries > 1))
    has_mask, has_shift, scale = mode > 0 or pick(True, False), pick(True, False), pick(0.3, 1.0, -0.5)
    lengths, kv_lengths = (pick(None, None, rng.integers(0, size + 1, pick(1, batch))) for size in (queries, keys))
    feeds, expected = [], []
    for _ in range(2):
        q, k, v = (random_array(rng, (batch, n, s, 4), dtype) for n, s in [(heads, queries), *[(kv_heads, keys)] * 2])
        extra = {"mask": (rng.random(mask_shape) < 0.4).astype(mask_dtype)} if has_mask and mode < 2 else {}
        if has_shift:
            extra["shift"] = random_array(rng, (batch if seed % 2 else 1, heads, queries + 1, keys), dtype)
        feeds.append({name: in_layout(x, layout[:4]) for name, x in zip("qkv", (q, k, v), strict=True)} | extra)
        settings = {"mode": mode, "lengths": lengths, "kv_lengths": kv_lengths, "pre": pre, "following": following}
        expected.append(reference(q, k, v, scale=scale, **settings, **{"mask": TRIANGLE if mode > 1 else None} | extra))

    b = gs.GraphBuilder()
    x = {n: b.create_input(i, name=n, data_type=a.dtype, shape=a.shape) for i, (n, a) in enumerate(feeds[0].items())}
    y = ops.PromptFlashAttention(
        *(x["q"], x["k"], x["v"], x.get("shift"), x.get("mask", TRIANGLE if mode > 1 else None), lengths, kv_lengths),
        num_heads=heads,
        num_key_value_heads=kv_heads,
        input_layout=layout,
        scale_value=scale,
        sparse_mode=mode,
        pre_tokens=pre,
        next_tokens=following,
    )
    graph = b.build_and_reset([y])
    for (got,), want in zip(world(2, engine=pick(*engines)).run(graph, feeds), expected, strict=True):
        assert got.dtype == dtype
        assert_close(got, in_layout(want, layout[-4:]))
    if dtype is not bfloat16 and seed % 3 == 0:  # numpy cannot hand bfloat16 to onnxruntime.
        contiguous = {name: np.ascontiguousarray(array) for name, array in feeds[0].items()}
        assert_close(in_stock_onnxruntime(graph, contiguous)[0], in_layout(expected[0], layout[-4:]))


@pytest.mark.parametrize(("mode", "pre", "following"), [(0, 20, 3), (1, 0, 0), (3, 0, 0), (4, 5, -2), (4, -3, 9)])
@pytest.mark.parametrize("keys", [30, 90])
def test_blocks_of_queries_join_up(monkeypatch, mode, pre, following, keys):
    monkeypatch.setattr(attention_flash, "_MASK_ELEMENTS", 1)
    rng = np.random.default_rng(mode)
    q, k, v = (random_array(rng, (1, 2, length, 4)) for length in (70, keys, keys))
    mask = TRIANGLE if mode > 1 else rng.random((70, keys)) < 0.3
    attrs = {"num_heads": 2, "input_layout": "BNSD", "sparse_mode": mode, "pre_tokens": pre, "next_tokens": following}
    (got,) = compute(lambda *x: ops.PromptFlashAttention(*x, atten_mask=mask, **attrs), q, k, v)
    assert_close(got, reference(q, k, v, scale=1, mode=mode, mask=mask, pre=pre, following=following))


@pytest.mark.parametrize("shape", [(1,), (8,), (2, 4)])
def test_int8_output_rounds_and_saturates(shape):
    rng = np.random.default_rng(0)
    q, k, v = (random_array(rng, (2, 2, 5, 4)) for _ in range(3))
    scale, offset = np.float32(rng.uniform(100, 150, shape)), np.float32(rng.uniform(-9, 9, shape))
    function = lambda *x: ops.PromptFlashAttention(*x, quant_scale2=scale, quant_offset2=offset, num_heads=2)  # noqa: E731
    (got,) = compute(function, *(in_layout(x, "BSH") for x in (q, k, v)))
    want = np.round(in_layout(reference(q, k, v, scale=1), "BSH") * scale.ravel() + offset.ravel())
    assert got.dtype == np.int8
    assert np.abs(want).max() > 128
    np.testing.assert_array_equal(got, want.clip(-128, 127))
    arrays = [in_layout(x, "BSH") for x in (q, k, v)]
    np.testing.assert_array_equal(in_stock_onnxruntime(graph_of(function, arrays), feed_of(arrays))[0], got)


@pytest.mark.parametrize("layout", ["BSH", "BSND", "BNSD"])
@pytest.mark.parametrize("mask_shape", [(2, 7), (2, 1, 7), (2, 1, 1, 7)])
@pytest.mark.parametrize("is_listed", [False, True])
def test_incremental_attention(layout, mask_shape, is_listed):
    rng = np.random.default_rng(0)
    q, k, v = (random_array(rng, (2, heads, length, 4), np.float16) for heads, length in [(4, 1), (2, 7), (2, 7)])
    mask, shift, lengths = rng.random(mask_shape) < 0.3, random_array(rng, (1, 4, 1, 7), np.float16), [7, 4]
    keys, values = ([x[:1], x[1:, :, :4]] if is_listed else [x] for x in (k, v))
    attrs = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": layout, "scale_value": 0.5}

    def function(q, *lists):
        keys, values = lists[: len(lists) // 2], lists[len(lists) // 2 :]
        return ops.IncreFlashAttention(q, keys, values, shift, mask, None if is_listed else lengths, **attrs)

    arrays = [np.ascontiguousarray(in_layout(x, layout)) for x in (q, *keys, *values)]
    want = reference(q, k, v, scale=0.5, mode=1, mask=mask.reshape(2, 1, 7), shift=shift, kv_lengths=lengths)
    for (got,) in (compute(function, *arrays), in_stock_onnxruntime(graph_of(function, arrays), feed_of(arrays))):
        assert_close(got, in_layout(want, layout))


@pytest.mark.parametrize(
    ("length", "arguments", "message"),
    [
        (2, {}, "query's length"),
        (1, {"block_table": [[0]]}, "block_table is not"),
        (1, {"block_size": 16}, "block_size = 16"),
    ],
)
def test_incremental_refusals(length, arguments, message):
    with pytest.raises(gs.GraphError, match=message):
        graph_of(lambda x: ops.IncreFlashAttention(x, [x], [x], num_heads=2, **arguments), [np.ones((1, length, 8))])


def test_a_float16_mask_is_a_weight_and_not_a_switch():
    q, v = np.zeros((1, 1, 1), np.float32), np.float32([[[0], [1]]])
    mask = np.float16([[0, 1e-4]])
    (got,) = compute(lambda q, v: ops.PromptFlashAttention(q, v, v, atten_mask=mask, num_heads=1, sparse_mode=1), q, v)
    assert_close(got, [[[1 / (1 + np.exp(10000 * float(mask[0, 1])))]]])


def test_keys_past_the_length_may_hold_anything():
    q, k = np.ones((1, 2, 4), np.float32), np.float32([[[1] * 4, [np.nan] * 4]])
    (got,) = compute(lambda q, k: ops.PromptFlashAttention(q, k, k, actual_seq_lengths_kv=[1], num_heads=1), q, k)
    assert (got == 1).all()


def test_the_known_case_on_two_ranks(world):
    b = gs.GraphBuilder()

    def half(value):
        return ops.Cast(value, dst_type=DataType.DT_FLOAT16)

    def const(value, *shape):
        return half(b.create_const(np.full(shape, value, np.float32)))

    q, k, v = (half(b.create_input(i, name=name, shape=[2, 128, 512])) for i, name in enumerate("qkv"))
    scales = {"quant_scale2": const(1, 1), "quant_offset2": const(0, 1)}
    attended = ops.PromptFlashAttention(q, k, v, atten_mask=const(0, 128, 128), num_heads=8, **scales)
    product = ops.BatchMatMul(ops.Reshape(attended, [2, 128, 512]), const(1, 2, 512, 512))
    total = ops.HcomAllReduce(product, "sum", WORLD)
    norm = ops.AddRmsNorm(total, const(1, 2, 128, 512), const(1, 512))
    assert (attended.data_type, product.data_type) == (DataType.DT_INT8, DataType.DT_FLOAT16)
    feeds = dict.fromkeys("qkv", np.ones((2, 128, 512), np.float32))
    for results in world(2).run(b.build_and_reset([product, total, norm.y]), feeds):
        assert [np.unique(result).tolist() for result in results] == [[512], [1024], [1]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_layout": "TND"}, "input_layout = 'TND' is not implemented"),
        ({"sparse_mode": 5}, "sparse_mode = 5 is not implemented"),
        ({"inner_precise": 4}, "inner_precise = 4 is not implemented"),
        ({"sparse_mode": 2}, "needs an atten_mask"),
        ({"sparse_mode": 2, "atten_mask": np.zeros((6, 6), bool)}, r"\[2048, 2048\]"),
        ({"atten_mask": np.zeros((6, 6), np.float32)}, "atten_mask must be"),
        ({"atten_mask": np.zeros((5, 6), bool)}, "must cover 6 queries by 6 keys"),
        ({"atten_mask": np.zeros((2, 2, 6, 6), bool)}, "all heads share"),
        ({"atten_mask": np.zeros((6, 6), bool), "pre_tokens": 1, "next_tokens": -2}, "window would be empty"),
        ({"atten_mask": np.zeros((6, 6), np.float16), "inner_precise": 0}, "inner_precise=1"),
        ({"num_heads": 3}, "must divide by 3"),
        ({"num_key_value_heads": 3}, "must divide num_heads"),
        ({"actual_seq_lengths": [7]}, "lengths run from 0 to 6"),
        ({"deq_scale1": 1.0}, "deq_scale1 is for int8 inputs"),
        ({"quant_offset2": 1.0}, "needs quant_scale2"),
        ({"quant_scale2": [1.0, 2.0]}, "must hold 1 or 8 elements"),
        ({"pse_shift": np.zeros((1, 3, 6, 6), np.float16)}, "pse_shift must be"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(gs.GraphError, match=message):
        graph_of(
            lambda x: ops.PromptFlashAttention(x, x, x, **{"num_heads": 2} | arguments), [np.ones((2, 6, 8), "f2")]
        )


def test_a_causal_mode_refuses_a_mask_that_it_would_ignore():
    x = np.ones((1, 2, 4), np.float32)
    with pytest.raises(gs.RunError, match="1 strictly above the diagonal"):
        compute(lambda x, m: ops.PromptFlashAttention(x, x, x, None, m, num_heads=1, sparse_mode=2), x, ~TRIANGLE)


@pytest.mark.slow
def test_a_long_sequence_fits_where_its_scores_would_not():
    """The 2 GB of scores cannot be allocated under this limit. benchmarks/memory.py measures the peak."""
    if sys.platform != "linux":
        pytest.skip("needs Linux's limit on address space")
    script = write_script("""
        import resource
        b = gs.GraphBuilder()
        x = b.create_input(0, name="x", shape=[1, "length", 64])
        mask = np.triu(np.ones((2048, 2048), bool), 1)
        attrs = {"num_heads": 8, "pre_tokens": 4000}
        ys = [ops.PromptFlashAttention(x, x, x, None, mask, sparse_mode=mode, **attrs) for mode in (2, 4)]
        graph, session = b.build_and_reset(ys), gs.Session()
        session.run(graph, {"x": np.ones((1, 512, 64))})
        limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (400 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        print(np.allclose(session.run(graph, {"x": np.ones((1, 8192, 64))}), 1))
    """)
    result = run(sys.executable, script)
    assert result.stdout == "True\n", result.stderr

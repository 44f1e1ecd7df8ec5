"""Attention as imported models call it, beside torch's own: with masks, with shifts, and with heads of two sizes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import ENGINES, TARGETS, TRIANGLE, assert_close, compiled_for, compute, feed_of, graph_of, slope_along
from torch.nn.attention import SDPBackend, sdpa_kernel

import graphsdk as gs
from graphsdk import ops
from graphsdk.builder import draft_of
from graphsdk.ops.attention import CachedAttention
from graphsdk.runtime.engines.kernels import attention_flash
from graphsdk.transforms.optimize.attention_fusion import fuse_cached_attention

BATCH, HEADS, KV_HEADS, LENGTH, KEY_SIZE, SCALE = 2, 4, 2, 17, 6, 0.4
SETTINGS = {"num_heads": HEADS, "num_key_value_heads": KV_HEADS, "input_layout": "BNSD", "scale_value": SCALE}


def operands(value_size, length=LENGTH):
    rng = np.random.default_rng(0)
    sizes = [(HEADS, KEY_SIZE), (KV_HEADS, KEY_SIZE), (KV_HEADS, value_size)]
    return [rng.standard_normal((BATCH, heads, length, size)) for heads, size in sizes]


def modifier(kind):
    """A mask or a shift, in which the first query sees no key."""
    rng = np.random.default_rng(1)
    is_hidden = rng.random((BATCH, 1, LENGTH, LENGTH)) < 0.3
    is_hidden[:, :, 0] = True
    shifts = rng.standard_normal((1, HEADS, LENGTH, LENGTH))
    return {
        "nothing": [],
        "mask": [is_hidden],
        "shift for each head": [np.where(is_hidden[:1], -np.inf, shifts)],
        "shared shift": [np.where(is_hidden, np.finfo(np.float64).min, shifts[:, :1])],
    }[kind]


def attention(q, k, v, extra=None):
    if extra is not None and extra.data_type is gs.DataType.DT_BOOL:
        return ops.PromptFlashAttention(q, k, v, atten_mask=extra, sparse_mode=1, **SETTINGS)
    return ops.PromptFlashAttention(q, k, v, extra, **SETTINGS)


def with_gradients(*inputs):
    y = attention(*inputs)
    return [y, *gs.grad(ops.Sin(y), [x for x in inputs if x.data_type is not gs.DataType.DT_BOOL])]


def in_torch(arrays):
    tensors = [torch.tensor(~a) if a.dtype == bool else torch.tensor(a, requires_grad=True) for a in arrays]
    with sdpa_kernel(SDPBackend.MATH):
        y = F.scaled_dot_product_attention(*tensors, scale=SCALE, enable_gqa=True)
    gradients = torch.autograd.grad(y.sin().sum(), [x for x in tensors if x.requires_grad])
    return [x.detach().numpy() for x in (y, *gradients)]


def named_sizes(_, array):
    return [
        {LENGTH: "length"}.get(size, size) if dim else "batch" if size > 1 else 1
        for dim, size in enumerate(array.shape)
    ]


def assert_all_close(results, expected):
    for got, want in zip(results, expected, strict=True):
        assert_close(got, want)


each_form = pytest.mark.parametrize(
    ("kind", "value_size"),
    [("nothing", 4), ("nothing", 9), ("mask", 4), ("shift for each head", 9), ("shared shift", 4)],
)


@each_form
@pytest.mark.parametrize("target", TARGETS)
def test_values_and_gradients(kind, value_size, target):
    arrays = [*operands(value_size), *modifier(kind)]
    with compiled_for(target, with_gradients, arrays, named_sizes) as run:
        assert_all_close(run(*arrays), in_torch(arrays))


@pytest.mark.parametrize("kind", ["mask", "shift for each head"])
def test_second_derivatives(kind):
    """A row of the lowest float is left out, because it swallows the steps of the finite differences."""
    arrays = [*operands(4), *modifier(kind)]
    exact, estimate = slope_along(lambda *inputs: with_gradients(*inputs)[1:], arrays)
    assert exact == pytest.approx(estimate, rel=1e-5)


@each_form
def test_heads_are_split_with_no_exchange_but_of_the_results(kind, value_size):
    arrays = [*operands(value_size), *modifier(kind)]
    program = gs.shard(graph_of(with_gradients, arrays, named_sizes), nproc=2, hints={"x0": 1})
    for graph in program.graphs:
        (node,) = (node for node in graph.nodes if node.op is ops.PromptFlashAttention)
        assert (node.attrs["num_heads"], node.attrs["num_key_value_heads"]) == (2, 1)
        assert sum(bool(node.traits.collective) for node in graph.nodes) == len(graph.outputs)
    for results in gs.simulate(program, feed_of(arrays)):
        assert_all_close(results, in_torch(arrays))


def test_a_shift_whose_heads_only_the_feed_tells():
    arrays = [*operands(4), *modifier("shared shift")]
    graph = graph_of(with_gradients, arrays, lambda index, array: [-1] * 4 if index == 3 else array.shape)
    assert_all_close(gs.simulate(gs.shard(graph, nproc=2, hints={"x0": 1}), feed_of(arrays))[1], in_torch(arrays))


@pytest.mark.parametrize("layout", ["BSH", "BSND", "BNSD_BSND"])
def test_narrow_values_in_other_layouts_and_in_a_causal_mode(layout):
    def arranged(x, layout):
        x = x if layout == "BNSD" else x.swapaxes(1, 2)
        return x.reshape(BATCH, LENGTH, -1) if layout == "BSH" else x

    def function(*inputs):
        y = ops.PromptFlashAttention(*inputs, None, TRIANGLE, sparse_mode=2, **SETTINGS | {"input_layout": layout})
        return [y, *gs.grad(ops.Sin(y), inputs)]

    y, *gradients = in_torch([*operands(4), TRIANGLE[:LENGTH, :LENGTH]])
    expected = [arranged(y, layout[-4:]), *(arranged(dx, layout[:4]) for dx in gradients)]
    assert_all_close(compute(function, *(arranged(x, layout[:4]) for x in operands(4))), expected)


@pytest.mark.parametrize("target", ["torch", "export"])
def test_narrow_values_for_one_query_and_with_lengths(target):
    def function(q, k, v):
        last = ops.IncreFlashAttention(q[:, :, -1:], [k], [v], actual_seq_lengths=[9], **SETTINGS)
        return [last, ops.PromptFlashAttention(q, k, v, None, None, [LENGTH, 0], [9], **SETTINGS)]

    q, k, v = arrays = operands(4)
    want = in_torch([q, k[:, :, :9], v[:, :, :9]])[0]
    with compiled_for(target, function, arrays) as run:
        assert_all_close(run(*arrays), [want[:, :, -1:], want * np.reshape([1, 0], (2, 1, 1, 1))])


@pytest.mark.parametrize("engine", ENGINES)
def test_narrow_values_in_a_cache(engine):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, heads, 20, size), np.float32) for heads, size in [(4, 16), (2, 16), (2, 8)])

    def step(q, k, v, position):
        caches = [draft_of(q).variable(np.zeros((1, 2, 20, size), np.float32)) for size in (16, 8)]
        keys, values = (
            ops.Assign(old, ops.Scatter(old, position, new, axis=2)) for old, new in zip(caches, (k, v), strict=True)
        )
        length = position + ops.Shape(q, dtype=gs.DataType.DT_INT64)[2]
        return ops.PromptFlashAttention(q, keys, values, None, TRIANGLE, None, length, sparse_mode=3, **SETTINGS)

    graph = graph_of(step, [q, k, v, np.array(0)], lambda _, array: ["n" if n == 20 else n for n in array.shape])
    assert CachedAttention in {node.op for node in fuse_cached_attention(graph).nodes}
    with gs.Session(engine=engine) as session:
        parts = [
            session.run(graph, feed_of([*(x[:, :, start:stop] for x in (q, k, v)), start]))[0]
            for start, stop in [(0, 17), (17, 19), (19, 20)]
        ]
    assert_close(np.concatenate(parts, 2), in_torch([q, k, v, TRIANGLE[:20, :20]])[0])


@pytest.mark.parametrize("form", ["empty", "causal", "nearly causal", "causal in one batch", "padding"])
def test_a_mask_is_replaced_by_a_window_only_if_they_are_equal(monkeypatch, form):
    monkeypatch.setattr(attention_flash, "_MIN_INSPECTED_KEYS", 1)
    mask = np.tile(TRIANGLE[:LENGTH, :LENGTH] & (form != "empty"), (BATCH, 1, 1, 1))
    if form == "nearly causal":
        mask[1, 0, 5, 2] = True
    elif form == "causal in one batch":
        mask[1] = False
    elif form == "padding":  # Its rows are one row in memory.
        mask = mask[:, :, 9:10]

    def function(q, k, v, mask):
        return with_gradients(q, k, v, ops.BroadcastTo(mask, [BATCH, 1, LENGTH, LENGTH]))

    arrays = [*operands(KEY_SIZE), mask]
    assert_all_close(compute(function, *arrays), in_torch(arrays))


def test_values_must_go_with_the_keys():
    q, k, v = operands(4)
    with pytest.raises(gs.GraphError, match=r"value must have the shape \[2, 2, 17, -1\]"):
        graph_of(attention, [q, k, v[:, :, 1:]])

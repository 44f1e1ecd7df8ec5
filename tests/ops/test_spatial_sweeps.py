"""The operators on images with seeded random settings: against torch, and against ONNX's reference implementation."""

import contextlib
import math

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx.reference import ReferenceEvaluator
from spatial_samples import MAKERS, like_interpolate, pair, pick
from support import TARGETS, assert_close, compiled_for, compute, compute_on, feed_of, gradients_of, graph_of

import graphsdk as gs
from graphsdk import ops

each_maker = pytest.mark.parametrize("make", MAKERS, ids=lambda make: make.__name__)
SHAPES = [
    lambda index, array: array.shape,
    lambda index, array: [f"n{size}" for size in array.shape],
    lambda index, array: [-1] * array.ndim,
]


def with_unknown_batch(index, array):
    return [-1, *array.shape[1:]] if index == 0 else array.shape


@contextlib.contextmanager
def noting(*details):
    try:
        yield
    except Exception as error:
        error.add_note(str(details))
        raise


def samples(make, count, dtype):
    for seed in range(count):
        rng = np.random.default_rng(seed)
        sample = make(rng)
        yield seed, sample, [rng.standard_normal(shape).astype(dtype) for shape in sample.shapes]


def in_torch(sample, arrays):
    return sample.in_torch(*(torch.from_numpy(array).double() for array in arrays)).numpy()


@each_maker
def test_the_kernels_match_torch(make):
    """x is fed and the other inputs are constants, as in a model."""
    for seed, sample, arrays in samples(make, 25, np.float32):
        with noting(seed, sample.settings, sample.shapes):
            b = gs.GraphBuilder()
            y = sample.function(b.create_input(0, name="x", shape=arrays[0].shape), *map(b.create_const, arrays[1:]))
            want = in_torch(sample, arrays)
            assert y.shape == want.shape
            assert_close(gs.simulate(b.build_and_reset([y]), {"x": arrays[0]})[0][0], want)


@pytest.mark.slow
@each_maker
@pytest.mark.parametrize("target", TARGETS)
def test_open_shapes_and_other_dtypes_match_torch(make, target):
    for seed, sample, arrays in samples(make, 9, np.float64):
        dtype = [np.float32, np.float64, np.float16][seed // 3 % 3]
        arrays = [array.astype(dtype) for array in arrays]
        with (
            noting(seed, sample.settings, sample.shapes),
            compiled_for(target, sample.function, arrays, SHAPES[seed % 3]) as run,
        ):
            assert_close(run(*arrays)[0], in_torch(sample, arrays))


@pytest.mark.slow
@each_maker
@pytest.mark.parametrize("target", ["torch", "export"])
def test_two_orders_of_gradients_match_autograd(make, target):
    def slopes(function):
        def of_sines(*inputs):
            results = function(*inputs)
            loss = sum(torch.sin(y + at).sum() for at, y in enumerate(results if type(results) is tuple else [results]))
            return torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)

        return of_sines

    for seed, sample, arrays in samples(make, 12 if target == "torch" else 3, np.float64):
        function, reference = gradients_of(sample.function), slopes(sample.in_torch)
        if seed % 2:
            function, reference = gradients_of(function), slopes(reference)
        wanted = reference(*(torch.tensor(array, requires_grad=True) for array in arrays))
        with (
            noting(seed, sample.settings, sample.shapes),
            compiled_for(target, function, arrays, SHAPES[seed % 3]) as run,
        ):
            for got, want in zip(run(*arrays), wanted, strict=True):
                assert_close(got, want.detach().numpy(), 1000)


@pytest.mark.slow
@each_maker
def test_any_split_gives_the_same_results_and_gradients(make):
    for seed, sample, arrays in samples(make, 6, np.float64):
        rng = np.random.default_rng(seed)

        def function(*inputs, sample=sample):
            return [sample.function(*inputs), *gradients_of(sample.function)(*inputs)]

        splittable = [(f"x{at}", dim) for at, x in enumerate(arrays) for dim, size in enumerate(x.shape) if size > 1]
        if not splittable or sample.settings.get("num_groups") == 1:  # A hint cannot cut a group.
            continue
        name, dim = pick(rng, *splittable)
        shape_of = with_unknown_batch if seed % 2 and dim > 0 else SHAPES[0]
        with noting(seed, sample.settings, sample.shapes, name, dim):
            program = gs.shard(graph_of(function, arrays, shape_of), nproc=pick(rng, 2, 3), hints={name: dim})
            wanted = compute(function, *arrays)
            for results in gs.simulate(program, feed_of(arrays)):
                for got, want in zip(results, wanted, strict=True):
                    assert_close(got, want, 100)


def in_onnx_reference(op_type, inputs, **attributes):
    feeds = {f"x{at}": array for at, array in enumerate(inputs) if array is not None}
    names = ["" if array is None else f"x{at}" for at, array in enumerate(inputs)]
    return ReferenceEvaluator(onnx.helper.make_node(op_type, names, ["y"], **attributes)).run(None, feeds)[0]


def assert_all_targets_give(want, function, x, seed):
    with compiled_for(TARGETS[seed % 4], function, [x], SHAPES[seed // 4 % 3]) as run:
        assert_close(run(x)[0], want)


def pooled_by_hand(x, reduce, windows, strides, pads, ceil_mode, dilations):
    """ONNX's definition, one window at a time. `reduce` gets the window's elements and its size within the padding."""
    ranges = []
    for length, window, stride, before, after, dilation in zip(
        x.shape[2:], windows, strides, pads[::2], pads[1::2], dilations, strict=True
    ):
        extent = (window - 1) * dilation + 1
        count = (math.ceil if ceil_mode else math.floor)((length + before + after - extent) / stride) + 1
        starts = [start for start in np.arange(count) * stride - before if start < length]
        ranges.append([range(start, min(start + extent, length + after), dilation) for start in starts])

    def inside(positions, dim):
        return [at for at in positions if 0 <= at < x.shape[dim]]

    rows = [
        [reduce(x[:, :, inside(ys, 2)][..., inside(xs, 3)], len(ys) * len(xs)) for xs in ranges[1]] for ys in ranges[0]
    ]
    return np.array(rows).transpose(2, 3, 0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["max", "exclusive", "inclusive"])
def test_pooling_with_uneven_and_computed_padding(kind):
    reduce = {
        "max": lambda window, size: window.max((2, 3)),
        "exclusive": lambda window, size: window.mean((2, 3)),
        "inclusive": lambda window, size: window.sum((2, 3)) / size,
    }[kind]
    for seed in range(18):
        rng = np.random.default_rng(seed)
        windows, strides = pair(rng, 1, 4), pair(rng, 1, 3)
        dilations = pair(rng, 1, 2) if kind == "max" else [1, 1]
        extents = (np.array(windows) - 1) * dilations + 1
        x = rng.standard_normal((1, 2, *(extents + pair(rng, 1, 5))), np.float32)
        settings = {"ksize": [1, 1, *windows], "strides": [1, 1, *strides]}
        if rng.random() < 0.4:
            lengths = np.array(x.shape[2:])
            totals = np.maximum((-(-lengths // strides) - 1) * strides + extents - lengths, 0)
            pads = np.stack([totals // 2, totals - totals // 2], 1).ravel().tolist()
            settings["padding_mode"] = "SAME"
        else:
            pads = rng.integers(extents.repeat(2)).tolist()
            settings |= {"pads": pads, "ceil_mode": pick(rng, False, True)}
        settings |= {"dilations": [1, 1, *dilations]} if kind == "max" else {"exclusive": kind == "exclusive"}
        pool = ops.MaxPoolV3 if kind == "max" else ops.AvgPoolV2
        want = pooled_by_hand(x, reduce, windows, strides, pads, settings.get("ceil_mode"), dilations)
        with noting(seed, settings, x.shape):
            assert_all_targets_give(want, lambda x, pool=pool, own=settings: pool(x, **own), x, seed)
            if kind == "max":  # Each maximum's gradient goes to where it came from.
                (dx,) = compute(lambda x, own=settings: gs.grad(ops.MaxPoolV3(x, **own), [x]), x)
                assert_close(dx, (x[..., None] == want.ravel()).sum(-1))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_matches_onnx(mode):
    transformations = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
    for seed in range(15):
        rng = np.random.default_rng(seed)
        x = rng.standard_normal(pick(rng, [4], [8], [4, 8], [2, 4, 2]), np.float32)
        scales = np.float32([pick(rng, 0.5, 0.625, 1, 1.125, 2, 2.75) for _ in x.shape])
        sizes = (scales * x.shape).astype(np.int64)
        settings = {
            "mode": mode,
            "coordinate_transformation_mode": transformations[seed % 5],
            "nearest_mode": pick(rng, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
            "cubic_coeff_a": pick(rng, -0.75, -0.5),
            "exclude_outside": mode != "nearest" and pick(rng, False, True),
        }
        if rng.random() < 0.5:
            want = in_onnx_reference("Resize", [x, None, None, sizes], **settings)
        else:
            want = in_onnx_reference("Resize", [x, None, scales], **settings)
            settings["scales"] = scales.tolist()
        with noting(seed, settings, x.shape, sizes):
            assert_all_targets_give(want, lambda x, own=settings, sizes=sizes: ops.Resize(x, sizes, **own), x, seed)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "circular"])
def test_padding_that_is_longer_than_x_matches_numpy(mode):
    for seed in range(9):
        rng = np.random.default_rng(seed)
        x = rng.integers(1, 99, rng.integers(1, 4, rng.integers(1, 4)))
        pads = rng.integers(0, 8, (x.ndim, 2))
        want = np.pad(x, pads, "wrap" if mode == "circular" else mode)
        with noting(seed, x.shape, pads):
            assert_all_targets_give(want, lambda x, pads=pads: ops.PadV3(x, pads.ravel(), mode=mode), x, seed)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("target", ["torch", "export"])
def test_fp32_positions_pick_the_elements_that_torch_picks(mode, target):
    """At some of these sizes, torch's rounding picks the element before the exact one."""
    inexact_count = 0
    for old, new in [(2, 82), (14, 46), (26, 22), (26, 11), (14, 23), (7, 20)]:
        x = np.arange(old, dtype=np.float32)[None, None]
        settings = like_interpolate(mode, None, None, [old], [new])

        def both_ways(x, new=new, settings=settings):
            return [ops.Resize(x, [1, 1, new], **settings, fp32_positions=in_fp32) for in_fp32 in (False, True)]

        exact, rounded = compute_on(target, both_ways, x)
        assert rounded.tolist() == F.interpolate(torch.from_numpy(x), new, mode=mode).tolist()
        assert exact.ravel().tolist() == [(2 * i + (mode != "nearest")) * old // (2 * new) for i in range(new)]
        inexact_count += exact.tolist() != rounded.tolist()
    assert inexact_count

"""The operators on images: their sizes and errors, and a ResNet block that is fused, split and exported."""

import collections
import gc
from unittest.mock import Mock

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from support import ENGINES, TARGETS, assert_close, compiled_for, compute, compute_on, feed_of, graph_of

import graphsdk as gs
from graphsdk import ops
from graphsdk.runtime.engines import torch_internals
from graphsdk.runtime.engines.kernels import convolution_fused
from graphsdk.transforms.optimize.convolution_fusion import fuse_convolution

ONES, NO_PADS, COMPUTED = [1] * 4, [0] * 4, [0] * 4
PLAIN = {"strides": ONES, "pads": NO_PADS, "data_format": "NCHW"}
HALVING = {"ksize": [1, 1, 2, 2], "strides": [1, 1, 2, 2]}
needs_onednn = pytest.mark.skipif(torch_internals.onednn_convolution() is None, reason="this torch has no oneDNN")


def ones(*shape):
    return np.ones(shape, np.float32)


def convolve(x, filter, *bias, **changes):
    return ops.Conv2D(x, filter, *bias, **PLAIN | changes)


def convolve_transposed(input_size, x, **changes):
    return ops.Conv2DTranspose(input_size, x, ones(4, 2, 3, 3), **PLAIN | {"strides": [1, 1, 2, 2]} | changes)


def operator_counts(graph):
    return collections.Counter(node.op.name for node in graph.nodes)


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (lambda x: convolve(x, ones(2, 4, 3, 3), pads=[1, 1, 0, 0]), ("h", "w-2")),
        (lambda x: convolve(x, ones(2, 4, 3, 1), strides=[1, 1, 2, 1]), (-1, "w")),
        (lambda x: convolve_transposed(COMPUTED, x, pads=ONES), ("2*h-1", "2*w-1")),
        (lambda x: ops.MaxPoolV3(convolve_transposed(COMPUTED, x), **HALVING, ceil_mode=True), ("h+1", "w+1")),
        (lambda x: ops.AvgPoolV2(x, ksize=[1, 1, 3, 3], strides=[1, 1, 1, 2], padding_mode="SAME"), ("h", -1)),
        (lambda x: ops.PadV3(x, [0, 0, 0, 0, ops.Shape(x)[3], 1, -1, 0]), ("h+w+1", "w-1")),
        (lambda x: ops.Resize(x, [ops.Shape(x)[0], 4, 2 * ops.Shape(x)[2], 5]), ("2*h", 5)),
    ],
)
def test_named_sizes_stay_named_where_that_is_right_for_every_feed(function, sizes):
    graph = graph_of(function, [ones(1)], lambda *_: ["n", 4, "h", "w"])
    shape = graph.outputs[0].type.shape
    assert (shape[0], shape[2:]) == ("n", sizes)
    for h, w in [(4, 7), (5, 6)]:
        x = np.random.default_rng(0).standard_normal((2, 4, h, w), np.float32)
        (y,) = gs.simulate(graph, {"x0": x})[0]
        assert_close(y, compute(function, x)[0])
        assert all(own == -1 or eval(str(own), {"h": h, "w": w}) == y.shape[dim] for dim, own in enumerate(sizes, 2))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: convolve(x, ones(2, 3, 1, 1)), "x has 4 channels, but with groups=1 the filter is for 3"),
        (lambda x: convolve(x, ones(3, 2, 1, 1), groups=2), "output channels must divide by 2"),
        (lambda x: convolve(x, ones(2, 4, 1, 1), groups=0), "groups must be at least 1"),
        (lambda x: convolve(x, ones(2, 4, 6, 1)), "a window of 6 .* does not fit into the height of 5"),
        (lambda x: convolve(x, ones(2, 4, 0, 1)), "height and width must be at least 1"),
        (lambda x: convolve(x, ones(2, 4, 1, 1), ones(4)), r"bias must have the shape \[2\]"),
        (lambda x: convolve(x, ones(2, 4, 1, 1), None, ones(2)), "offset_w is not implemented"),
        (lambda x: convolve(x, ones(2, 4, 1, 1), strides=[2, 2]), "strides must hold 4 numbers, in the order NCHW"),
        (lambda x: convolve(x, ones(2, 4, 1, 1), strides=[1, 2, 2, 1]), "1 for the batch and the channels"),
        (lambda x: convolve(x, ones(2, 4, 1, 1), dilations=[1, 1, 0, 1]), "dilations must be at least 1"),
        (lambda x: convolve(x, ones(2, 4, 1, 1), pads=[-1] * 4), "pads cannot be negative.* use PadV3"),
        (lambda x: convolve(x[0], ones(2, 4, 1, 1)), "x must have 4 dimensions"),
        (lambda x: convolve_transposed([1, 2, 14, 13], x), "input_size must be from 11 to 12, not 14"),
        (lambda x: convolve_transposed([1, 3, 11, 13], x), "output channels and those in input_size must be equal"),
        (lambda x: convolve_transposed(COMPUTED, x, output_padding=[0, 0, 2, 0]), "less than the stride"),
        (lambda x: convolve_transposed(COMPUTED, x, pads=[9, 9, 0, 0]), "pads are larger than the output's height"),
        (lambda x: ops.MaxPoolV3(x, **HALVING, pads=[2, 0, 0, 0]), "must be smaller than its window"),
        (lambda x: ops.MaxPoolV3(x, **HALVING, pads=ONES, padding_mode="SAME"), "pads must be zeros"),
        (lambda x: ops.MaxPoolV3(x, **HALVING, ceil_mode=True, padding_mode="VALID"), "ceil_mode has no meaning"),
        (lambda x: ops.MaxPoolV3(x, **HALVING, pads=ONES, dilations=[1, 1, 6, 1]), "skips the whole height"),
        (lambda x: ops.AvgPoolV2(x, **HALVING, divisor_override=-1), "divisor_override must be from 0"),
        (lambda x: ops.AdaptiveAvgPool2d(x, output_size=[2]), "must be a height and a width"),
        (lambda x: ops.BNInfer(x, *[ones(5)] * 4, epsilon=0), r"scale must have the shape \[4\]"),
        (lambda x: ops.GroupNorm(x, ones(4), ones(4), num_groups=3), "channels must divide by 3"),
        (lambda x: ops.PadV3(x, [1, 1]), "for 2 paddings, x must have 1 dimensions"),
        (lambda x: ops.PadV3(x, [0] * 7 + [-7]), "take more than dimension 3 has"),
        (lambda x: ops.PadV3(x, [0] * 6 + [1, -6], mode="edge"), "no element that the mode 'edge' can repeat"),
        (lambda x: ops.PadV3(x, [0] * 8, 1, mode="reflect"), "constant_values has no meaning"),
        (lambda x: ops.Resize(x, [8, 8]), "for 2 sizes, x must have 2 dimensions"),
        (lambda x: ops.Resize(x, [1, 4, 8, 8], scales=[2, 2]), "a number for each dimension"),
        (lambda x: ops.Resize(x, [1, 4, 8, 8], scales=[1, 1, 2, 2]), "scale 2.0 does not turn the size 5 .* into 8"),
        (lambda x: ops.Resize(x[:0], [1, 4, 8, 8]), "dimension 0 is empty"),
        (lambda x: ops.Resize(x > 0, [1, 4, 8, 8], mode="linear"), "in the mode 'linear', x must be"),
    ],
)
def test_a_mistake_is_an_error_that_names_its_cause(function, message):
    with pytest.raises(gs.GraphError, match=message):
        graph_of(function, [ones(1, 4, 5, 6)])


def test_a_feed_that_is_too_small_is_refused_at_the_node():
    graph = graph_of(lambda x: convolve(x, ones(1, 1, 3, 3)), [ones(1)], lambda *_: [1, 1, "h", "w"])
    with pytest.raises(gs.GraphSDKError, match=r"Conv2D_0 \(.*does not fit into the width of 2"):
        gs.simulate(graph, {"x0": ones(1, 1, 3, 2)})


@pytest.mark.parametrize("target", TARGETS)
def test_padding_before_a_pooling_stays_part_of_x(target):
    """onnxruntime's optimiser likes to merge the two."""

    def pooled(x):
        pools = ops.MaxPoolV3, ops.AvgPoolV2
        return [
            pool(ops.PadV3(x + at, [0, 0, 0, 0, 1, 0, 0, 0]), **HALVING, pads=[0, 0, 1, 0])
            for at, pool in enumerate(pools)
        ]

    assert [y.item() for y in compute_on(target, pooled, ones(1, 1, 1, 1) * -3)] == [0, -1]


@pytest.mark.parametrize("target", TARGETS)
def test_resizing_an_unknown_batch_keeps_its_samples_apart(target):
    x = np.float32([[1, 3], [np.inf, np.nan]])
    with compiled_for(
        target, lambda x: ops.Resize(x, ops.Shape(x) * [1, 2], mode="linear"), [x], lambda *_: [-1, 2]
    ) as run:
        assert run(x)[0][0].tolist() == [1, 1.5, 2.5, 3]


def test_a_group_norm_keeps_its_variance_with_a_large_mean_and_the_channels_last():
    x = np.random.default_rng(0).standard_normal((1, 40, 40, 4), np.float32) + 300
    (y,) = compute(lambda x: ops.GroupNorm(ops.Transpose(x, [0, 3, 1, 2]), ones(4), ones(4), num_groups=2).y, x)
    assert_close(y, F.group_norm(torch.from_numpy(x).double().permute(0, 3, 1, 2), 2, eps=1e-4).numpy() + 1, 5)


@pytest.mark.parametrize(
    ("x_shape", "filter_shape", "strides", "pads", "dilations"),
    [
        ((2, 80, 18, 1), (80, 80, 5, 2), (3, 2), (0, 3), (3, 2)),
        ((2, 16, 1, 2), (32, 16, 1, 1), (3, 3), (0, 1), (1, 3)),
        ((1, 16, 21, 1), (16, 16, 3, 1), (1, 2), (2, 3), (1, 2)),
        ((1, 1, 21, 1), (2, 1, 5, 3), (1, 3), (3, 2), (1, 1)),
        ((2, 4, 5, 7), (1, 4, 5, 7), (1, 1), (0, 0), (1, 1)),
        ((1, 2, 1, 4), (2, 2, 1, 2), (5, 1), (2, 0), (1, 1)),
        ((2, 1, 10, 6), (2, 1, 1, 5), (1, 3), (0, 0), (1, 1)),
    ],
)
def test_narrow_images_on_which_onednn_crashes_or_errs(x_shape, filter_shape, strides, pads, dilations):
    rng = np.random.default_rng(0)
    x, filter = rng.standard_normal(x_shape, np.float32), rng.standard_normal(filter_shape, np.float32)
    settings = {"strides": [1, 1, *strides], "pads": np.repeat(pads, 2), "dilations": [1, 1, *dilations]}
    want = F.conv2d(torch.from_numpy(x).double(), torch.from_numpy(filter).double(), None, strides, pads, dilations)
    assert_close(compute(lambda x: convolve(x, filter, **settings), x)[0], want.numpy())


def test_the_first_of_equal_maxima_gets_the_gradient():
    (dx,) = compute(lambda x: gs.grad(ops.MaxPoolV3(x, **HALVING), [x]), np.float32([[[[0, 7], [7, 7]]]]))
    assert dx.ravel().tolist() == [0, 1, 0, 0]


def test_a_split_sum_in_fp16_adds_its_bias_once_and_does_not_overflow():
    arrays = [
        np.float16([6e4, 6e4, -6e4, -6e4]).reshape(1, 4, 1, 1),
        np.ones((1, 4, 1, 1), np.float16),
        np.float16([2]),
    ]
    program = gs.shard(graph_of(convolve, arrays), nproc=2, hints={"x0": 1})
    assert operator_counts(program.graphs[0])["HcomAllReduce"] == 1
    assert [y.item() for (y,) in gs.simulate(program, feed_of(arrays))] == [2, 2]


class Bottlenecks:
    """A stem and two blocks of a ResNet with seeded weights, as a graph and in torch."""

    def __init__(self, width=12):
        rng = np.random.default_rng(0)
        shapes = [(4 * width, 3, 3), *[(width, 4 * width, 1), (width, width, 3), (4 * width, width, 1)] * 2]
        self.layers = [
            [
                rng.standard_normal((outs, ins, size, size), np.float32) / size / ins**0.5,
                *np.float32(rng.uniform(0.5, 1, (4, outs))),
            ]
            for outs, ins, size in shapes
        ]
        b = gs.GraphBuilder()
        x = b.create_input(0, name="x", shape=["batch", 3, 6, 6])
        self.graph = b.build_and_reset(
            [ops.AdaptiveAvgPool2d(self._forward(x, self._layer, ops.Relu), output_size=[2, 2])]
        )

    @staticmethod
    def _layer(x, filter, *norm):
        return ops.BNInfer(convolve(x, filter, pads=[filter.shape[2] // 2] * 4), *norm, epsilon=1e-5)

    @staticmethod
    def _torch_layer(x, *parameters):
        filter, scale, offset, mean, variance = (torch.from_numpy(array).double() for array in parameters)
        return F.batch_norm(F.conv2d(x, filter, padding="same"), mean, variance, scale, offset)

    def _forward(self, x, layer, relu):
        x = relu(layer(x, *self.layers[0]))
        for first, second, third in (self.layers[1:4], self.layers[4:]):
            x = relu(x + layer(relu(layer(relu(layer(x, *first)), *second)), *third))
        return x

    def check(self, run, batch=2):
        x = np.random.default_rng(batch).standard_normal((batch, 3, 6, 6), np.float32)
        features = self._forward(torch.from_numpy(x).double(), self._torch_layer, F.relu)
        assert_close(run({"x": x}), F.adaptive_avg_pool2d(features, 2).numpy())


@pytest.mark.parametrize("engine", ENGINES)
def test_a_resnet_runs_with_its_norms_and_additions_fused(engine):
    model = Bottlenecks()
    counts = operator_counts(fuse_convolution(model.graph))
    assert [counts[name] for name in ("FusedConv2D", "Conv2D", "BNInfer", "Add")] == [7, 0, 0, 0]
    with gs.Session(engine=engine) as session:
        for batch in (2, 2, 1, 0, 1):
            model.check(lambda feeds: session.run(model.graph, feeds)[0], batch)


def test_a_resnet_runs_without_onednn(monkeypatch):
    monkeypatch.setattr(torch_internals, "onednn_convolution", lambda: None)
    model = Bottlenecks()
    model.check(lambda feeds: gs.simulate(model.graph, feeds)[0][0])


@needs_onednn
def test_each_residual_is_added_in_place(monkeypatch):
    onednn = torch_internals.onednn_convolution()
    accumulate = Mock(wraps=onednn.accumulate)
    monkeypatch.setattr(torch_internals, "onednn_convolution", lambda: onednn._replace(accumulate=accumulate))
    model = Bottlenecks()
    model.check(lambda feeds: gs.simulate(model.graph, feeds)[0][0])
    assert accumulate.call_count == 2


@needs_onednn
def test_a_filter_has_one_packed_copy_for_all_shapes_and_none_after_the_session(monkeypatch):
    onednn, packed_for = torch_internals.onednn_convolution(), []

    def pack(filter, settings, shape):
        packed_for.append(shape[0])
        return onednn.pack(filter, settings, shape)

    monkeypatch.setattr(torch_internals, "onednn_convolution", lambda: onednn._replace(pack=pack))
    gc.collect()
    count_before = len(convolution_fused._PACKED_FILTERS)
    graph = graph_of(lambda x: convolve(x, ones(2, 3, 1, 1)), [ones(1)], lambda *_: ["n", 3, 2, 2])
    with gs.Session() as session:
        for batch in (1, 2, 1, 2, 1, 3, 3, 3):
            assert (session.run(graph, {"x0": ones(batch, 3, 2, 2)})[0] == 3).all()
        assert packed_for == [1, 3]
        assert len(convolution_fused._PACKED_FILTERS) == count_before + 1
    del session
    gc.collect()
    assert len(convolution_fused._PACKED_FILTERS) == count_before


@pytest.mark.parametrize(
    "function",
    [
        lambda h, conv: [h + conv(h)],
        lambda h, conv: [h + conv(h * 2), h],
        lambda h, conv: [conv(h) + conv(-h)],
        lambda h, conv: [(y := conv(h)) + y],
        lambda h, conv: [conv(h) + h[:, :1]],
        lambda h, conv: [y := conv(h), ops.BNInfer(y, *[ones(4)] * 4, epsilon=1)],
        lambda h, conv: [ops.BNInfer(conv(h), ones(4), ones(4), ones(4), h[0, :, 0, 0] ** 2, epsilon=1)],
        lambda h, conv: [ops.Relu(conv(h / 0 * 0))],
    ],
    ids=["own input", "kept addend", "two", "twice", "broadcast", "kept result", "computed variance", "NaN"],
)
def test_fusing_changes_no_result(function):
    rng = np.random.default_rng(0)
    x, filter, bias = (rng.standard_normal(shape, np.float32) for shape in [(2, 4, 5, 5), (4, 4, 3, 3), (4,)])

    def model(x):
        def conv(image):
            return convolve(image, filter / 6, bias, pads=ONES)

        return function(conv(x), conv)

    for got, want in zip(compute(model, x), compute(model, x, disable_passes=["all"]), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("nproc", [2, 3])
def test_a_resnet_splits_with_a_collective_for_the_stem_and_for_each_block(nproc):
    model = Bottlenecks()
    program = gs.shard(model.graph, nproc=nproc)
    counts = operator_counts(program.graphs[0])
    assert counts["HcomAllReduce"] >= 2 and counts["HcomAllReduce"] + counts["HcomAllGather"] <= 3

    def weight_bytes(graph):
        return sum(node.type.nbytes for node in graph.nodes if node.is_constant)

    assert weight_bytes(program.graphs[0]) < 0.8 * weight_bytes(model.graph)
    assert gs.check(program) == []
    model.check(lambda feeds: gs.simulate(program, feeds)[-1][0])


def test_channels_stay_split_through_groups_norms_pools_pads_and_resizing():
    rng = np.random.default_rng(0)
    widen, depthwise, narrow = (rng.standard_normal(shape) for shape in [(8, 2, 1, 1), (8, 1, 3, 3), (8, 2, 2, 2)])

    def model(x):
        h = convolve(ops.PadV3(convolve(x, widen), [0, 0, 0, 0, 1, 1, 1, 1], mode="edge"), depthwise, groups=8)
        h = ops.MaxPoolV3(ops.GroupNorm(h, *rng.standard_normal((2, 8)), num_groups=4).y, **HALVING)
        h = ops.AvgPoolV2(ops.Resize(h, ["n", 8, 6, 6], mode="cubic"), **HALVING)
        return ops.Conv2DTranspose(COMPUTED, ops.AdaptiveAvgPool2d(h, output_size=[2, 2]), narrow, [1, 2], **PLAIN)

    x = rng.standard_normal((2, 2, 6, 5))
    graph = graph_of(model, [x], lambda *_: ["n", 2, "h", "w"])
    program = gs.shard(graph, nproc=3, hints={"Conv2D_0": 1})
    assert [node.op.name for node in program.graphs[0].nodes if node.traits.collective] == ["HcomAllReduce"]
    assert_close(gs.simulate(program, {"x0": x})[2][0], gs.simulate(graph, {"x0": x})[0][0])


def test_an_export_uses_onnxs_own_operators():
    def model(x):
        h = ops.BNInfer(convolve_transposed(COMPUTED, convolve(x, ones(4, 1, 1, 1))), *[ones(2)] * 4, epsilon=1e-5)
        return ops.AvgPoolV2(ops.MaxPoolV3(ops.PadV3(h, [0] * 7 + [1]), **HALVING, ceil_mode=True), **HALVING)

    path = gs.export_onnx(graph_of(model, [ones(1)], lambda *_: ["n", 1, "h", "w"]), "model.onnx")
    written = {node.op_type for node in onnx.load(path).graph.node}
    assert written >= {"Conv", "ConvTranspose", "BatchNormalization", "Pad", "MaxPool", "AveragePool"}
    assert "Gather" not in written


def test_a_convolution_is_refused_in_fixed_point():
    for function in (lambda x: convolve(x, ones(1, 4, 1, 1)), lambda x: convolve_transposed(COMPUTED, x)):
        with pytest.raises(gs.GraphError, match=r"Conv2D\w* has no fixed-point form"):
            gs.fixed_point(graph_of(function, [ones(1, 4, 2, 2)]))

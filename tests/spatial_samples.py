"""Random calls of the operators on images, each beside the same computation in torch."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from graphsdk import DataType, ops


class Sample(NamedTuple):
    settings: dict  # for the message of a failure
    function: Callable
    in_torch: Callable
    shapes: list


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def pair(rng, low, high):
    return rng.integers(low, high + 1, 2).tolist()


def laid_out(layout, batch, channels, height, width):
    return [batch, channels, height, width] if layout == "NCHW" else [batch, height, width, channels]


def filter_shape(layout, first, second, height, width):
    return [first, second, height, width] if layout == "NCHW" else [height, width, second, first]


def on_nchw(layout, function):
    """A function of an image and perhaps a filter, made to take this layout."""
    if layout == "NCHW":
        return function

    def in_nhwc(x, *others):
        others = [other.permute(3, 2, 0, 1) if other.dim() == 4 else other for other in others]
        return function(x.permute(0, 3, 1, 2), *others).permute(0, 2, 3, 1)

    return in_nhwc


def convolution_settings(rng):
    layout, strides, dilations = pick(rng, "NCHW", "NCHW", "NHWC"), pair(rng, 1, 3), pair(rng, 1, 3)
    top, left = pair(rng, 0, 2)
    settings = {
        "strides": laid_out(layout, 1, 1, *strides),
        "dilations": laid_out(layout, 1, 1, *dilations),
        "pads": pick(rng, [top, top, left, left], [*pair(rng, 0, 3), *pair(rng, 0, 3)]),
        "groups": pick(rng, 1, 1, 2, 3),
        "data_format": layout,
    }
    return settings, strides, dilations


def convolution(rng):
    settings, strides, dilations = convolution_settings(rng)
    layout, groups, (top, bottom, left, right) = settings["data_format"], settings["groups"], settings["pads"]
    windows, (ins, outs) = pair(rng, 1, 3), pair(rng, 1, 3)
    shortest = np.maximum((np.array(windows) - 1) * dilations + 1 - [top + bottom, left + right], 1)
    lengths = (shortest + pair(rng, 0, 5)).tolist()
    shapes = [
        laid_out(layout, pick(rng, 1, 2), groups * ins, *lengths),
        filter_shape(layout, groups * outs, ins, *windows),
    ]

    def in_torch(x, w, bias=None):
        return F.conv2d(F.pad(x, [left, right, top, bottom]), w, bias, strides, 0, dilations, groups)

    shapes += pick(rng, [], [[groups * outs]])
    return Sample(settings, lambda *x: ops.Conv2D(*x, **settings), on_nchw(layout, in_torch), shapes)


def transposed_convolution(rng):
    settings, strides, dilations = convolution_settings(rng)
    layout, groups, (top, bottom, left, right) = settings["data_format"], settings["groups"], settings["pads"]
    windows, (ins, outs), batch = pair(rng, 1, 3), pair(rng, 1, 3), pick(rng, 1, 2)
    is_given = rng.random() < 0.3
    extras = rng.integers(strides if is_given else np.maximum(strides, dilations)).tolist()
    crops = np.array([top + bottom, left + right])
    counts = (-(-crops // strides) + pair(rng, 1, 3)).tolist()
    input_size = [0] * 4
    if is_given:
        lengths = (np.array(counts) - 1) * strides + (np.array(windows) - 1) * dilations + 1 - crops + extras
        input_size = laid_out(layout, batch, groups * outs, *lengths.tolist())
    else:
        settings["output_padding"] = laid_out(layout, 0, 0, *extras)

    def in_torch(x, w, bias=None):
        y = F.conv_transpose2d(x, w, bias, strides, 0, extras, groups, dilations)
        return F.pad(y, [-left, -right, -top, -bottom])

    def function(*inputs):
        return ops.Conv2DTranspose(input_size, *inputs, **settings)

    shapes = [laid_out(layout, batch, groups * ins, *counts), filter_shape(layout, groups * ins, outs, *windows)]
    shapes += pick(rng, [], [[groups * outs]])
    return Sample(settings | {"input_size": input_size}, function, on_nchw(layout, in_torch), shapes)


def pooling_settings(rng, dilations):
    """Settings with even padding, which is all that torch's poolings take, and the arguments for those."""
    layout, windows, strides = pick(rng, "NCHW", "NCHW", "NHWC"), pair(rng, 1, 4), pair(rng, 1, 3)
    top, left = (int(rng.integers(window // 2 + 1)) for window in windows)
    settings = {
        "ksize": laid_out(layout, 1, 1, *windows),
        "strides": laid_out(layout, 1, 1, *strides),
        "pads": [top, top, left, left],
        "ceil_mode": pick(rng, False, True),
        "data_format": layout,
    }
    lengths = np.maximum((np.array(windows) - 1) * dilations + 1 - [2 * top, 2 * left], dilations) + pair(rng, 0, 5)
    arguments = {"kernel_size": windows, "stride": strides, "padding": [top, left], "ceil_mode": settings["ceil_mode"]}
    if rng.random() < 0.1:
        settings |= {"global_pooling": True, "pads": [0] * 4}
        arguments = {"kernel_size": lengths.tolist()}
    return settings, arguments, [laid_out(layout, *pair(rng, 1, 3), *lengths.tolist())]


def max_pool(rng):
    dilations = pick(rng, [1, 1], pair(rng, 1, 3))
    settings, arguments, shapes = pooling_settings(rng, dilations)
    if "global_pooling" not in settings:
        settings["dilations"], arguments["dilation"] = laid_out(settings["data_format"], 1, 1, *dilations), dilations
    in_torch = on_nchw(settings["data_format"], lambda x: F.max_pool2d(x, **arguments))
    return Sample(settings, lambda x: ops.MaxPoolV3(x, **settings), in_torch, shapes)


def average_pool(rng):
    settings, arguments, shapes = pooling_settings(rng, [1, 1])
    settings |= {"exclusive": pick(rng, False, True), "divisor_override": pick(rng, 0, 0, 0, 5)}
    arguments |= {
        "count_include_pad": not settings["exclusive"],
        "divisor_override": settings["divisor_override"] or None,
    }
    in_torch = on_nchw(settings["data_format"], lambda x: F.avg_pool2d(x, **arguments))
    return Sample(settings, lambda x: ops.AvgPoolV2(x, **settings), in_torch, shapes)


def adaptive_pool(rng):
    sizes = pick(rng, [1, 1], pair(rng, 1, 7), pair(rng, 1, 7))
    return Sample(
        {"output_size": sizes},
        lambda x: ops.AdaptiveAvgPool2d(x, output_size=sizes),
        lambda x: F.adaptive_avg_pool2d(x, sizes),
        [[*pair(rng, 1, 3), *pair(rng, 1, 12)]],
    )


def batch_norm(rng):
    shape = rng.integers(1, 5, rng.integers(2, 6)).tolist()

    def in_torch(x, scale, offset, mean, deviation):  # F.batch_norm has no gradient for its statistics.
        scale, offset, mean, deviation = (p.view(-1, *[1] * (x.dim() - 2)) for p in (scale, offset, mean, deviation))
        return (x - mean) / (deviation**2 + 0.1).sqrt() * scale + offset

    return Sample({}, lambda *x: ops.BNInfer(*x[:4], x[4] * x[4], epsilon=0.1), in_torch, [shape, *[shape[1:2]] * 4])


def group_norm(rng):
    groups = pick(rng, 1, 2, 3)
    shape = [pick(rng, 1, 2), groups * pick(rng, 1, 2, 3), *rng.integers(1, 5, rng.integers(4)).tolist()]
    return Sample(
        {"num_groups": groups},
        lambda *x: ops.GroupNorm(*x, num_groups=groups, eps=0.1).y,
        lambda x, gamma, beta: torch.group_norm(x, groups, gamma, beta, 0.1),
        [shape, shape[1:2], shape[1:2]],
    )


def pad(rng):
    mode, lengths = pick(rng, "constant", "reflect", "edge", "circular"), pair(rng, 4, 6)
    top, bottom, left, right = rng.integers(pick(rng, 0, -1), 4, 4).tolist()
    if rng.random() < 0.5:
        settings, paddings = {"paddings_contiguous": False}, [0, 0, top, left, 0, 0, bottom, right]
    else:
        settings, paddings = {}, [0, 0, 0, 0, top, bottom, left, right]

    def in_torch(x, value=0):
        amounts = [left, right, top, bottom]
        if mode == "constant":
            return F.pad(x - value, amounts) + value
        return F.pad(x, amounts, "replicate" if mode == "edge" else mode)

    shapes = [[*pair(rng, 1, 3), *lengths], *([[]] if mode == "constant" and rng.random() < 0.5 else [])]
    settings["mode"] = mode
    return Sample(
        settings | {"paddings": paddings},
        lambda x, *value: ops.PadV3(x, paddings, *value, **settings),
        in_torch,
        shapes,
    )


def like_interpolate(mode, align_corners, factors, old_sizes, new_sizes):
    """The attributes with which Resize does what torch's interpolate does."""
    if mode.startswith("nearest"):
        is_exact = mode == "nearest-exact"
        settings = {
            "coordinate_transformation_mode": "half_pixel" if is_exact else "asymmetric",
            "nearest_mode": "round_prefer_ceil" if is_exact else "floor",
        }
    else:
        settings = {
            "mode": "cubic" if mode == "bicubic" else "linear",
            "coordinate_transformation_mode": "align_corners" if align_corners else "half_pixel",
        }
    if factors:
        if mode.endswith("linear"):  # These modes copy a dimension that keeps its size.
            factors = [1 if old == new else own for own, old, new in zip(factors, old_sizes, new_sizes, strict=True)]
        settings["scales"] = [1, 1, *factors]
    return settings


def resize(rng):
    mode = pick(rng, "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic")
    rank = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}.get(mode) or pick(rng, 1, 2, 3)
    align_corners = None if mode.startswith("nearest") else pick(rng, False, True)
    old_sizes, factors = rng.integers(2, 8, rank).tolist(), None
    if rng.random() < 0.5:
        factors = [pick(rng, 0.5, 0.75, 1.0, 1.5, 2.0, 2.5, 4.0) for _ in old_sizes]
        new_sizes = [math.floor(size * factor) for size, factor in zip(old_sizes, factors, strict=True)]
    else:
        new_sizes = rng.integers(1, 12, rank).tolist()
    settings = like_interpolate(mode, align_corners, factors, old_sizes, new_sizes)
    leading = pair(rng, 1, 3)

    def in_torch(x):
        return F.interpolate(x, None if factors else new_sizes, factors, mode, align_corners)

    def function(x):
        sizes = [ops.Shape(x)[0], ops.Shape(x)[1], *new_sizes]
        return ops.Resize(x, sizes, **settings, fp32_positions=x.data_type is DataType.DT_FLOAT)

    return Sample(settings | {"sizes": new_sizes}, function, in_torch, [leading + old_sizes])


MAKERS = [
    convolution,
    transposed_convolution,
    max_pool,
    average_pool,
    adaptive_pool,
    batch_norm,
    group_norm,
    pad,
    resize,
]

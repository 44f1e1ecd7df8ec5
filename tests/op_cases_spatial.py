"""The cases of convolution, pooling, channel norms, padding and resizing. op_cases.py includes them.

The references use only numpy. tests/ops/test_spatial.py compares many more settings with torch and with ONNX.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from op_case import ANY, Case, between
from support import FLOATS

from graphsdk import ops
from graphsdk.ops.convolution import Conv2DBackpropFilter, FusedConv2D
from graphsdk.ops.pooling import MaxPoolIndices


def windows(x, size, strides=(1, 1), pads=(0, 0, 0, 0), dilations=(1, 1), fill=0):
    """[batch, channels, rows, columns, the window's height, its width]"""
    x = np.pad(x.astype(float), [(0, 0), (0, 0), pads[:2], pads[2:]], constant_values=fill)
    extents = [(n - 1) * dilation + 1 for n, dilation in zip(size, dilations, strict=True)]
    return sliding_window_view(x, extents, (2, 3))[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]


def convolve(x, w, bias=None, groups=1, **settings):
    parts = zip(np.split(windows(x, w.shape[2:], **settings), groups, 1), np.split(w, groups), strict=True)
    y = np.concatenate([np.einsum("ncijhw,ochw->noij", *part) for part in parts], 1)
    return y if bias is None else y + bias[:, None, None]


def convolve_transposed(x, w, bias):
    """With the strides 2 and 1, without the first row, and with one more row at the end."""
    batch, _, height, width = x.shape
    y = np.zeros((batch, w.shape[1], 2 * height + w.shape[2] - 1, width + w.shape[3] - 1))
    for i, j in np.ndindex(w.shape[2:]):
        y[:, :, i : i + 2 * height : 2, j : j + width] += np.einsum("nchw,co->nohw", x, w[:, :, i, j])
    return y[:, :, 1:] + bias[:, None, None]


def to_nchw(x):
    return x.transpose(0, 3, 1, 2)


def to_nhwc(x):
    return x.transpose(0, 2, 3, 1)


def max_pool_windows(x):
    return windows(x, (3, 2), (2, 1), (1, 1, 0, 1), fill=-np.inf)


def max_pool_indices(x):
    rows, columns = np.divmod(windows(x, (2, 2)).reshape(*x.shape[:2], x.shape[2] - 1, x.shape[3] - 1, 4).argmax(-1), 2)
    return (rows + np.arange(x.shape[2] - 1)[:, None]) * x.shape[3] + columns + np.arange(x.shape[3] - 1)


def average_in_ceil_mode(x):
    def sums(x):
        return windows(x, (2, 3), (2, 1), (0, x.shape[2] % 2, 1, 1)).sum((-2, -1))

    return sums(x) / sums(np.ones_like(x))


def adaptive_average(x, sizes):
    for axis, count in zip((2, 3), sizes, strict=True):
        n = x.shape[axis]
        parts = [x.take(range(i * n // count, math.ceil((i + 1) * n / count)), axis) for i in range(count)]
        x = np.stack([part.mean(axis) for part in parts], axis)
    return x


def batch_norm(x, *parameters):
    scale, offset, mean, variance = (parameter[:, None] for parameter in parameters)
    return (x - mean) / np.sqrt(variance + 0.125) * scale + offset


def group_norm(x, gamma, beta):
    grouped = x.reshape(len(x), 2, math.prod(x.shape[1:]) // 2)
    mean, variance = grouped.mean(2), grouped.var(2)
    normalized = (grouped - mean[..., None]) / np.sqrt(variance[..., None] + 1e-4)
    return normalized.reshape(x.shape) * gamma[:, None] + beta[:, None], mean, variance


def doubled_linearly(x):
    """Along the last dimension, each new element lies a quarter of the way to a neighbour."""
    padded = np.concatenate([x[..., :1], x, x[..., -1:]], -1)
    halves = [0.75 * x + 0.25 * padded[..., :-2], 0.75 * x + 0.25 * padded[..., 2:]]
    return np.stack(halves, -1).reshape(*x.shape[:-1], 2 * x.shape[-1])


ONES, NO_PADS = [1, 1, 1, 1], [0, 0, 0, 0]
IMAGE = (2, 3, 5, 4)

SPATIAL_CASES = [
    Case(
        "Conv2D",
        lambda *x: ops.Conv2D(*x, strides=[1, 1, 2, 1], pads=[1, 0, 0, 1], dilations=[1, 1, 1, 2], data_format="NCHW"),
        lambda *x: convolve(*x, strides=(2, 1), pads=(1, 0, 0, 1), dilations=(1, 2)),
        [(6, 3, 5, 5), (4, 3, 2, 2), (4,)],
    ),
    Case(
        "Conv2D in groups and NHWC",
        lambda *x: ops.Conv2D(*x, strides=ONES, pads=NO_PADS, groups=2),
        lambda x, w: to_nhwc(convolve(to_nchw(x), w.transpose(3, 2, 0, 1), groups=2)),
        [(1, 3, 3, 4), (2, 1, 2, 6)],
    ),
    Case(
        "Conv2DTranspose",
        lambda *x: ops.Conv2DTranspose(
            [0] * 4, *x, strides=[1, 1, 2, 1], pads=[1, 0, 0, 0], output_padding=[0, 0, 1, 0], data_format="NCHW"
        ),
        convolve_transposed,
        [(2, 3, 5, 1), (3, 4, 2, 2), (4,)],
    ),
    Case(
        "MaxPoolV3",
        lambda x: ops.MaxPoolV3(x, ksize=[1, 1, 3, 2], strides=[1, 1, 2, 1], pads=[1, 1, 0, 1]),
        lambda x: max_pool_windows(x).max((-2, -1)),
        [IMAGE],
        [*FLOATS, np.int8, np.uint8, np.int16, np.int32],
    ),
    Case(
        "AvgPoolV2",
        lambda x: ops.AvgPoolV2(x, ksize=[1, 1, 2, 3], strides=[1, 1, 2, 1], pads=[0, 0, 1, 1], ceil_mode=True),
        average_in_ceil_mode,
        [IMAGE],
    ),
    Case(
        "AdaptiveAvgPool2d",
        lambda x: ops.AdaptiveAvgPool2d(x, output_size=[3, 2]),
        lambda x: adaptive_average(x, [3, 2]),
        [IMAGE],
    ),
    Case(
        "BNInfer",
        lambda *x: ops.BNInfer(*x, epsilon=0.125),
        batch_norm,
        [(2, 3, 4), (3,), (3,), (3,), between(0.5, 2, 3)],
    ),
    Case("GroupNorm", lambda *x: ops.GroupNorm(*x, num_groups=2), group_norm, [(3, 4, 5), (4,), (4,)]),
    Case(
        "PadV3",
        lambda x, value: ops.PadV3(x, [0, 0, 1, 0, 2, 1], value),
        lambda x, value: np.pad(x, [(0, 0), (1, 0), (2, 1)], constant_values=value),
        [(2, 3, 4), ()],
        ANY,
    ),
    Case(
        "PadV3 by reflection",
        lambda x: ops.PadV3(x, [0, -1, 2, 0, 0, 5], mode="reflect", paddings_contiguous=False),
        lambda x: np.pad(x[:, 1:], [(0, 0), (0, 0), (2, 5)], "reflect"),
        [(2, 3, 4)],
        ANY,
    ),
    Case(
        "Resize",
        lambda x: ops.Resize(x, ops.Shape(x) * [1, 2, 3]),
        lambda x: x.repeat(2, 1).repeat(3, 2),
        [(2, 3, 4)],
        ANY,
    ),
    Case(
        "Resize linearly",
        lambda x: ops.Resize(x, ops.Shape(x) * [1, 2], mode="linear"),
        doubled_linearly,
        [(3, 4)],
    ),
]

# The internal operators, for the sweep of extreme values.
INTERNAL_SPATIAL_CASES = [
    Case(
        "Conv2DBackpropFilter",
        lambda x, dy, like: Conv2DBackpropFilter(
            x, ops.Shape(like), dy, strides=ONES, pads=NO_PADS, dilations=ONES, groups=1, data_format="NCHW"
        ),
        lambda x, dy, like: np.einsum("ncijhw,noij->ochw", windows(x, like.shape[2:]), dy),
        [(2, 3, 5, 5), (2, 4, 5, 5), (4, 3, 1, 1)],
    ),
    Case(
        "FusedConv2D",
        lambda *x: FusedConv2D(*x, strides=ONES, pads=NO_PADS, dilations=ONES, groups=1, data_format="NCHW"),
        lambda addend, x, w, scale, bias: addend + convolve(x, w * scale[:, None, None, None], bias),
        [(2, 4, 5, 5), (2, 3, 5, 5), (4, 3, 1, 1), (4,), (4,)],
        [np.float32],
    ),
    Case(
        "MaxPoolIndices",
        lambda x: MaxPoolIndices(x, ksize=[1, 1, 2, 2], strides=ONES),
        max_pool_indices,
        [IMAGE],
        [np.int32],
    ),
]

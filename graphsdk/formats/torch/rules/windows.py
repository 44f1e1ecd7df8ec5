"""The settings that convolution and pooling share, from torch's form into graphsdk's."""

from collections.abc import Sequence

from graphsdk.formats.torch.rules.call import fixed

Ints = Sequence[int]


def for_each_dim(values: Ints, count: int) -> list[int]:
    """Return a setting for each spatial dimension. In torch, a single number serves them all."""
    return fixed("a kernel's size, stride and padding", list(values) * (count // len(values)))


def top_to_right(before: Ints, after: Ints) -> list[int]:
    """Return top, bottom, left and right. In one dimension, the first two are 0."""
    return [0, 0, *(size for pair in zip(before, after, strict=True) for size in pair)][-4:]


def per_nchw(values: Ints, neutral: int) -> list[int]:
    return [neutral] * (4 - len(values)) + list(values)

"""The kernels that take slices. They return views, except where a stride is negative."""

from graphsdk import ops
from graphsdk.formats.torch.standalone.operators import with_positive_steps
from graphsdk.ir import Node
from graphsdk.ops.slicing import StridedSliceGrad, key_of
from graphsdk.runtime.engines.kernels.conversions import with_unsigned
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, kernel


@kernel(ops.Slice)
def slice_(node: Node) -> Kernel:
    starts = node.static_ints("offsets")
    key = tuple(slice(start, start + size) for start, size in zip(starts, node.type.sizes, strict=True))
    return lambda x: x[key]


def _key_with_positive_steps(node: Node, sizes: tuple[int, ...]) -> tuple[tuple[int | slice | None, ...], list[int]]:
    key = key_of(node, len(sizes))
    assert key is not None
    return with_positive_steps(key, sizes)


@kernel(ops.StridedSlice)
def strided_slice(node: Node) -> Kernel:
    key, flipped_dims = _key_with_positive_steps(node, node.input("x").type.sizes)
    if flipped_dims:
        return with_unsigned(lambda x: x[key].flip(flipped_dims), node.type.dtype)
    return lambda x: x[key]


@kernel(StridedSliceGrad)
def strided_slice_grad(node: Node) -> Kernel:
    sizes = node.type.sizes
    key, flipped_dims = _key_with_positive_steps(node, sizes)

    def run(dy: Tensor) -> Tensor:
        dx = dy.new_zeros(sizes)
        dx[key] = dy.flip(flipped_dims) if flipped_dims else dy
        return dx

    return run

"""The kernel of FusedConv2D, which keeps a constant filter in oneDNN's own layout.

torch's conv2d reorders the filter and the image in every call. Here the filter is reordered once, and images stay with
their channels last in memory from one convolution to the next. Other kernels see only a tensor with other strides.
"""

import weakref
from collections.abc import Callable, Hashable

import torch

from graphsdk.ir import Node, dtypes
from graphsdk.ops.convolution import FusedConv2D
from graphsdk.ops.rules.images import FILTER_DIMS, IMAGE_DIMS, inverse
from graphsdk.runtime.engines import torch_internals
from graphsdk.runtime.engines.kernels.convolution import convolution, has_empty_tensor, torch_settings
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, kernel, overwriting_kernel
from graphsdk.runtime.engines.tensors import address_of


class _PackedFilter:
    """The one reordered copy of a filter, which the plans for all shapes of the feeds share.

    The best layout depends on the image's shape, and oneDNN converts any other in each call. So the copy is made anew
    when another shape comes twice in a row.
    """

    def __init__(self) -> None:
        self._tensor: Tensor | None = None
        self._packed_for: torch.Size | None = None
        self._last_shape: torch.Size | None = None

    def for_shape(self, shape: torch.Size, pack: Callable[[], Tensor]) -> Tensor:
        if self._tensor is None or self._packed_for != shape == self._last_shape:
            self._tensor, self._packed_for = pack(), shape
        self._last_shape = shape
        return self._tensor


# A copy lives for as long as some kernel uses it.
_PACKED_FILTERS: weakref.WeakValueDictionary[Hashable, _PackedFilter] = weakref.WeakValueDictionary()


def _shared_filter(node: Node) -> _PackedFilter:
    scales = tuple(scale.node.attrs["value"] for scale in node.input_list("scale"))
    key = node.input("filter").node.attrs["value"], scales, node.attrs["groups"], node.attrs["data_format"]
    return _PACKED_FILTERS.setdefault(key, _PackedFilter())


def _scaled(filter: Tensor, scale: Tensor | None, out_dim: int) -> Tensor:
    return filter if scale is None else filter * scale.view(-1, *[1] * (3 - out_dim))


def _with_torch(node: Node) -> Kernel:
    convolve = convolution(node)
    out_dim = FILTER_DIMS[node.attrs["data_format"]][0]

    def run(addend: Tensor | None, x: Tensor, filter: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
        y: Tensor = convolve(x, _scaled(filter, scale, out_dim), bias)
        return y if addend is None else y.add_(addend)

    return run


def _with_onednn(node: Node, onednn: torch_internals.OneDnnConvolution, *, may_overwrite_addend: bool) -> Kernel:
    own = torch_settings(node, node.input("filter").type)
    settings = own.padding, own.strides, own.dilations, own.groups
    image_dims, filter_dims = IMAGE_DIMS[node.attrs["data_format"]], FILTER_DIMS[node.attrs["data_format"]]
    result_dims = inverse(image_dims)
    shared_filter = _shared_filter(node)

    def run(addend: Tensor | None, x: Tensor, filter: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
        x = own.padded(x.permute(image_dims))
        packed = shared_filter.for_shape(
            x.shape, lambda: onednn.pack(_scaled(filter.permute(filter_dims), scale, 0), settings, x.shape)
        )
        bias = None if bias is None else bias.contiguous()
        if addend is None:
            return onednn.convolve(x, packed, bias, settings).permute(result_dims)
        total = addend.permute(image_dims)
        is_free = may_overwrite_addend and address_of(total) != address_of(x)
        if is_free and total.is_contiguous(memory_format=torch.channels_last):
            onednn.accumulate(total, x, packed, bias, settings)
            return addend
        return onednn.convolve(x, packed, bias, settings).add_(total).permute(result_dims)

    return run


def _suits_packing(node: Node) -> bool:
    filter = node.input("filter")
    is_constant = all(value.node.is_constant for value in (filter, *node.input_list("scale")))
    if not is_constant or node.type.dtype is not dtypes.FP32 or has_empty_tensor(node):
        return False
    # A packed filter with one output channel gives wrong sums where it covers the whole image.
    return filter.type.sizes[FILTER_DIMS[node.attrs["data_format"]][0]] > 1


def _fused_convolution(node: Node, *, may_overwrite_addend: bool) -> Kernel:
    onednn = torch_internals.onednn_convolution()
    if onednn is None or not _suits_packing(node):
        return _with_torch(node)
    return _with_onednn(node, onednn, may_overwrite_addend=may_overwrite_addend)


@kernel(FusedConv2D)
def fused_convolution(node: Node) -> Kernel:
    return _fused_convolution(node, may_overwrite_addend=False)


@overwriting_kernel(FusedConv2D)
def fused_convolution_overwriting(node: Node, index: int) -> Kernel:
    """Only the addend can take the result, since a convolution reads each element of x several times."""
    return _fused_convolution(node, may_overwrite_addend=index in node.input_indexes("addend"))

"""Reducing, scanning and sorting along dimensions. In torch, an empty list of dimensions stands for all of them."""

from collections.abc import Callable, Sequence
from typing import Any

from graphsdk import ops
from graphsdk.formats.torch.rules.call import Call, axis_of, rank, rule
from graphsdk.formats.torch.sizes import Size
from graphsdk.ir import dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32, mean_along

Dims = int | Sequence[int] | None
Reducer = Callable[..., Tensor]


def _axes(x: Tensor, dim: Dims) -> list[int]:
    listed = [dim] if isinstance(dim, int) else dim
    return [axis_of(x, own) for own in listed] if listed and rank(x) else list(range(rank(x)))


def _as_number(x: Tensor) -> Tensor:
    """Return bools as integers, which have an order."""
    return as_dtype(x, dtypes.UINT8) if x.data_type is dtypes.BOOL else x


def _reduction(reduce: Reducer) -> Callable[..., Tensor]:
    def translate(call: Call, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return reduce(_as_number(call.cast(x)), _axes(x, dim), keep_dims=keepdim)

    return translate


def _truth(reduce: Reducer) -> Callable[..., Tensor]:
    def translate(call: Call, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        axes = [] if dim == [] else _axes(x, dim)  # Here, an empty list reduces nothing.
        truths = as_dtype(x, dtypes.BOOL)
        return reduce(truths, axes, keep_dims=keepdim) if axes else truths

    return translate


rule("sum", "sum.dim_IntList")(_reduction(ops.ReduceSum))
rule("mean", "mean.dim")(_reduction(ops.ReduceMean))
rule("prod", "prod.dim_int")(_reduction(ops.ReduceProd))
rule("max", "amax")(_reduction(ops.ReduceMax))
rule("min", "amin")(_reduction(ops.ReduceMin))
rule("any", "any.dim", "any.dims")(_truth(ops.ReduceAny))
rule("all", "all.dim", "all.dims")(_truth(ops.ReduceAll))


def _position(search: Reducer) -> Callable[..., Tensor]:
    def translate(call: Call, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
        if dim is None or not rank(x):
            x, dim = ops.Reshape(x, [-1]), 0
        return call.reshape(search(_as_number(x), axis_of(x, dim)), call.sizes())

    return translate


def _extreme_and_position(search: Reducer) -> Callable[..., list[Tensor]]:
    def translate(call: Call, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
        x = x if rank(x) else x[None]
        # The value is read at the position, so that of equal ones only the first gets the gradient, as in torch.
        position = ops.Unsqueeze(search(_as_number(x), axis_of(x, dim)), axes=[axis_of(x, dim)])
        return [call.reshape(own, call.sizes()) for own in (ops.GatherElements(x, position, dim=dim), position)]

    return translate


rule("argmax")(_position(ops.ArgMaxV2))
rule("argmin")(_position(ops.ArgMin))
rule("max.dim")(_extreme_and_position(ops.ArgMaxV2))
rule("min.dim")(_extreme_and_position(ops.ArgMin))


@rule("var_mean.correction")
def _var_mean(call: Call, x: Tensor, dim: Dims, correction: float | None, keepdim: bool) -> list[Tensor]:
    axes = _axes(x, dim)
    count: Size = 1
    for axis in axes:
        count = count * call.sizes_of(x)[axis]
    x = at_least_fp32(x)
    mean = mean_along(x, axes)
    centred = x - mean
    degrees_of_freedom = ops.Maximum(call.cast(count, x.data_type) - (1 if correction is None else correction), 0)
    variance = ops.ReduceSum(centred * centred, axes, keep_dims=keepdim) / degrees_of_freedom
    return [variance, call.reshape(mean, call.sizes())]


@rule("var.correction")
def _var(call: Call, x: Tensor, dim: Dims, correction: float | None, keepdim: bool) -> Tensor:
    return _var_mean(call, x, dim, correction, keepdim)[0]


@rule("cumsum")
def _cumsum(call: Call, x: Tensor, dim: int) -> Tensor:
    return ops.Cumsum(call.cast(x), axis_of(x, dim)) if rank(x) else x


@rule("cumprod")
def _cumprod(call: Call, x: Tensor, dim: int) -> Tensor:
    return ops.Cumprod(call.cast(x), axis_of(x, dim)) if rank(x) else x


@rule("sort")
def _sort(call: Call, x: Tensor, dim: int, descending: bool) -> Sequence[Any]:
    if not rank(x):
        return [x, call.cast(0, dtypes.INT64)]
    return ops.Sort(_as_number(x), axis=dim, descending=descending, stable=True)


@rule("sort.stable")
def _stable_sort(call: Call, x: Tensor, stable: bool | None, dim: int, descending: bool) -> Sequence[Any]:
    return _sort(call, x, dim, descending)


@rule("topk")
def _topk(call: Call, x: Tensor, k: Size, dim: int, largest: bool, is_sorted: bool) -> Sequence[Any]:
    if not rank(x):
        return [x, call.cast(0, dtypes.INT64)]
    return ops.TopKV2(x, k, dim=dim, largest=largest, indices_dtype=dtypes.INT64)

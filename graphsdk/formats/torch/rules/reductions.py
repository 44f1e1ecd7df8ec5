"""Reducing and scanning along dimensions. In torch, an empty list of dimensions stands for all of them."""

import math
from collections.abc import Callable, Sequence

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.formats.torch.rules.call import TorchCall, as_number, axis_of, rank, rule
from graphsdk.formats.torch.sizes import doubling_steps, element_count
from graphsdk.ir import dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32, mean_along

Dims = int | Sequence[int] | None
Reducer = Callable[..., Tensor]


def _axes(x: Tensor, dim: Dims) -> list[int]:
    listed = [dim] if isinstance(dim, int) else dim
    return [axis_of(x, own) for own in listed] if listed and rank(x) else list(range(rank(x)))


def _reduction(reduce: Reducer) -> Callable[..., Tensor]:
    def translate(call: TorchCall, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        return reduce(as_number(call.cast(x)), _axes(x, dim), keep_dims=keepdim)

    return translate


def _truth(reduce: Reducer) -> Callable[..., Tensor]:
    def translate(call: TorchCall, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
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


@rule("var_mean.correction")
def _var_mean(call: TorchCall, x: Tensor, dim: Dims, correction: float | None, keepdim: bool) -> list[Tensor]:
    axes = _axes(x, dim)
    count = element_count([call.sizes_of(x)[axis] for axis in axes])
    x = at_least_fp32(x)
    mean = mean_along(x, axes)
    centred = x - mean
    degrees_of_freedom = ops.Maximum(call.cast(count, x.data_type) - (1 if correction is None else correction), 0)
    variance = ops.ReduceSum(centred * centred, axes, keep_dims=keepdim) / degrees_of_freedom
    return [variance, call.reshape(mean, call.sizes())]


@rule("var.correction")
def _var(call: TorchCall, x: Tensor, dim: Dims, correction: float | None, keepdim: bool) -> Tensor:
    return _var_mean(call, x, dim, correction, keepdim)[0]


@rule("cumsum")
def _cumsum(call: TorchCall, x: Tensor, dim: int) -> Tensor:
    return ops.Cumsum(call.cast(x), axis_of(x, dim)) if rank(x) else x


@rule("cumprod")
def _cumprod(call: TorchCall, x: Tensor, dim: int) -> Tensor:
    return ops.Cumprod(call.cast(x), axis_of(x, dim)) if rank(x) else x


@rule("logcumsumexp")
def _log_cumsum_exp(call: TorchCall, x: Tensor, dim: int) -> Tensor:
    """Each step doubles the stretch that is summed. One shift for the whole row would let early sums underflow."""
    if not rank(x):
        return x
    axis, sums = axis_of(x, dim), at_least_fp32(x)
    length = call.sizes()[axis]
    places = call.count_up_to(length)
    for step in range(doubling_steps(length)):
        has_earlier = call.reshape(places >= 2**step, [length, *[1] * (rank(x) - axis - 1)])
        earlier = ops.GatherV2(sums, ops.Maximum(places - 2**step, 0), axis)
        larger = ops.StopGradient(ops.Maximum(sums, earlier))
        shift = ops.MaskedFill(larger, ops.IsInf(larger), 0)
        sums = ops.SelectV2(has_earlier, ops.Log(ops.Exp(sums - shift) + ops.Exp(earlier - shift)) + shift, sums)
    return sums


def norm(x: Tensor, order: float, axes: Sequence[int]) -> Tensor:
    """Return a vector norm. Its gradient at 0 is 0, as in torch, and not NaN."""
    x = at_least_fp32(x)
    if order == 0:
        return ops.ReduceSum(as_dtype(ops.NotEqual(x, 0), x.data_type), axes)
    if math.isinf(order):
        return (ops.ReduceMax if order > 0 else ops.ReduceMin)(ops.Abs(x), axes)
    if order == 1:
        return ops.ReduceSum(ops.Abs(x), axes)
    if order == 2:
        return _with_flat_zero(ops.Sqrt, ops.ReduceSum(x * x, axes))
    powers = _with_flat_zero(lambda size: size**order, ops.Abs(x)) if order > 0 else ops.Abs(x) ** order
    total = ops.ReduceSum(powers, axes)
    return _with_flat_zero(lambda own: own ** (1 / order), total) if order > 0 else total ** (1 / order)


def _with_flat_zero(power: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return a positive power of x, with a slope of 0 where x is 0."""
    is_zero = ops.Equal(x, 0)
    return ops.MaskedFill(power(ops.MaskedFill(x, is_zero, 1)), is_zero, 0)


@rule("linalg_vector_norm")
def _vector_norm(call: TorchCall, x: Tensor, order: float, dim: Dims, keepdim: bool) -> Tensor:
    require(not isinstance(order, Tensor), "its order must be fixed, and here it depends on a size that varies")
    return call.reshape(norm(call.cast(x), order, _axes(x, dim)), call.sizes())


@rule("std_mean.correction")
def _std_mean(call: TorchCall, x: Tensor, dim: Dims, correction: float | None, keepdim: bool) -> list[Tensor]:
    variance, mean = _var_mean(call, x, dim, correction, keepdim)
    return [_with_flat_zero(ops.Sqrt, variance), mean]


@rule("std.correction")
def _std(call: TorchCall, x: Tensor, dim: Dims, correction: float | None, keepdim: bool) -> Tensor:
    return _std_mean(call, x, dim, correction, keepdim)[0]

"""Softmax and normalisation."""

from collections.abc import Sequence
from typing import Any

import torch

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.formats.torch.rules.call import TorchCall, rank, rule
from graphsdk.formats.torch.sizes import Size, element_count
from graphsdk.ir import dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32, mean_along

_CHANNELS = 1


@rule("softmax.int", "_softmax")
def _softmax(call: TorchCall, x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    return call.reshape(ops.SoftmaxV2(call.cast(x if rank(x) else x[None]), axes=[dim]), call.sizes())


@rule("log_softmax.int", "_log_softmax")
def _log_softmax(call: TorchCall, x: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    return call.reshape(ops.LogSoftmaxV2(call.cast(x if rank(x) else x[None]), axes=[dim]), call.sizes())


def _or_full(call: TorchCall, parameter: Tensor | None, value: float, sizes: Sequence[Size]) -> Tensor:
    return call.full(value, sizes) if parameter is None else parameter


def _layer_norm_outputs(
    call: TorchCall, x: Tensor, sizes: Sequence[Size], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Any:
    gamma, beta = _or_full(call, weight, 1, sizes), _or_full(call, bias, 0, sizes)
    return ops.LayerNorm(x, gamma, beta, begin_norm_axis=-len(sizes), begin_params_axis=-len(sizes), epsilon=eps)


@rule("layer_norm")
def _layer_norm(
    call: TorchCall,
    x: Tensor,
    sizes: Sequence[Size],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    cudnn: bool,
) -> Any:
    return _layer_norm_outputs(call, x, sizes, weight, bias, eps).y


@rule("native_layer_norm")
def _native_layer_norm(
    call: TorchCall, x: Tensor, sizes: Sequence[Size], weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Tensor]:
    y, mean, variance = _layer_norm_outputs(call, x, sizes, weight, bias, eps)
    return [y, mean, ops.Rsqrt(at_least_fp32(variance) + eps)]


@rule("rms_norm")
def _rms_norm(call: TorchCall, x: Tensor, sizes: Sequence[Size], weight: Tensor | None, eps: float | None) -> Tensor:
    default_eps = torch.finfo(torch.float64 if x.data_type is dtypes.FP64 else torch.float32).eps
    return ops.RmsNorm(x, _or_full(call, weight, 1, sizes), epsilon=default_eps if eps is None else eps).y


def _group_norm_outputs(
    call: TorchCall, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Any:
    channels = [call.sizes()[_CHANNELS]]
    gamma, beta = _or_full(call, weight, 1, channels), _or_full(call, bias, 0, channels)
    return ops.GroupNorm(x, gamma, beta, num_groups=groups, eps=eps)


@rule("group_norm")
def _group_norm(
    call: TorchCall, x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, cudnn: bool
) -> Any:
    return _group_norm_outputs(call, x, groups, weight, bias, eps).y


@rule("native_group_norm")
def _native_group_norm(
    call: TorchCall,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: Size,
    channels: Size,
    pixels: Size,
    groups: int,
    eps: float,
) -> list[Tensor]:
    y, mean, variance = _group_norm_outputs(call, x, groups, weight, bias, eps)
    rstd = ops.Rsqrt(at_least_fp32(variance) + eps)
    return [y, call.reshape(mean, call.sizes(1)), call.reshape(rstd, call.sizes(2))]


def _normalized_by(
    call: TorchCall, x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    channels = [call.sizes()[_CHANNELS]]
    scale, offset = _or_full(call, weight, 1, channels), _or_full(call, bias, 0, channels)
    return ops.BNInfer(x, scale, offset, mean, variance, epsilon=eps)


def _statistics(x: Tensor, first_axis: int) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance of each channel, over the other dimensions from `first_axis` on."""
    x = at_least_fp32(x)
    axes = [axis for axis in range(first_axis, rank(x)) if axis != _CHANNELS]
    mean = mean_along(x, axes)
    centred = x - mean
    return ops.Squeeze(mean, axis=axes), ops.ReduceMean(centred * centred, axes)


def _updated_statistics(
    call: TorchCall, x: Tensor, running: Sequence[Tensor], batch: Sequence[Tensor], momentum: float
) -> list[Tensor]:
    """Return the running mean and variance after a training step. The variance that goes into them is unbiased."""
    mean, variance = batch
    count = element_count([size for axis, size in enumerate(call.sizes_of(x)) if axis != _CHANNELS])
    samples = call.cast(count, variance.data_type)
    pairs = zip(running, (mean, variance * samples / (samples - 1)), strict=True)
    updated = [at_least_fp32(old) * (1 - momentum) + ops.StopGradient(new) * momentum for old, new in pairs]
    return [as_dtype(new, old.data_type) for old, new in zip(running, updated, strict=True)]


@rule("_native_batch_norm_legit_functional")
def _functional_batch_norm(
    call: TorchCall,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Any]:
    """Give the result, the batch's mean and reciprocal deviation, and the new running mean and variance."""
    require(rank(x) > _CHANNELS, "its input has no dimension of channels")
    running = [running_mean, running_var]
    if not training and running_mean is not None and running_var is not None:
        y = _normalized_by(call, x, weight, bias, running_mean, running_var, eps)
        return [y, call.full(0, [0]), call.full(0, [0]), *running]  # torch computes no statistics then.
    mean, variance = _statistics(x, first_axis=0)
    if running_mean is not None and running_var is not None:
        running = [*_updated_statistics(call, x, [running_mean, running_var], [mean, variance], momentum)]
    return [_normalized_by(call, x, weight, bias, mean, variance, eps), mean, ops.Rsqrt(variance + eps), *running]


@rule("native_batch_norm", "_native_batch_norm_legit")
def _native_batch_norm(call: TorchCall, *arguments: Any) -> list[Tensor]:
    """Give the first three outputs of the functional form, and write the other two into the running statistics."""
    y, mean, rstd, *updated = _functional_batch_norm(call, *arguments)
    for buffer, value in zip(call.arguments[3:5], updated, strict=True):
        if buffer is not None and value is not buffer.read():
            buffer.write(value)
    return [y, mean, rstd]


@rule("batch_norm")
def _batch_norm(call: TorchCall, *arguments: Any) -> Tensor:
    *arguments_of_native, _cudnn = arguments
    return _native_batch_norm(call, *arguments_of_native)[0]


@rule("_native_batch_norm_legit_no_training")
def _batch_norm_in_eval(
    call: TorchCall,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_var: Tensor,
    momentum: float,
    eps: float,
) -> list[Tensor]:
    return _functional_batch_norm(call, x, weight, bias, running_mean, running_var, False, momentum, eps)[:3]


@rule("_native_batch_norm_legit.no_stats")
def _batch_norm_with_no_running_statistics(
    call: TorchCall, x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: float, eps: float
) -> list[Tensor]:
    return _functional_batch_norm(call, x, weight, bias, None, None, training, momentum, eps)[:3]

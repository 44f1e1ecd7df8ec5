"""Every call that the engines make into torch's private interfaces, each with a public one to fall back on.

torch does not promise to keep these. They are used because they are faster, and a release that lacks one only costs
that speed. The one call into glibc, which other C libraries lack, is here too.
"""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

Tensor = torch.Tensor
Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def inference_mode() -> contextlib.AbstractContextManager[Any]:
    """Return the context of `torch.inference_mode()`. The public one costs several microseconds more in each run."""
    guard = getattr(torch._C, "_InferenceMode", None)
    return torch.inference_mode() if guard is None else guard(True)


def softmax_backward(output_grad: Tensor, output: Tensor) -> Tensor:
    """Return the gradient of the input of a softmax along the last dimension, in one pass if torch can."""
    if fused := getattr(torch, "_softmax_backward_data", None):
        gradient: Tensor = fused(output_grad, output, -1, output.dtype)
        return gradient
    return (output_grad - (output_grad * output).sum(-1, keepdim=True)) * output


def _registered_operator(namespace: str, name: str, overload: str = "default") -> Callable[..., Tensor] | None:
    """Return one overload of an operator in `torch.ops`, or None if this torch lacks it."""
    overloads = getattr(getattr(torch.ops, namespace, None), name, None)
    return getattr(overloads, overload, None)


def gelu_backward() -> Callable[[Tensor, Tensor], Tensor]:
    """Return a function of the output's gradient and of x that gives the gradient of GELU in its erf form."""

    def in_separate_steps(output_grad: Tensor, x: Tensor) -> Tensor:
        cumulative = (1 + torch.erf(x / math.sqrt(2))) / 2
        density = torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)
        return output_grad * (cumulative + x * density)

    return _registered_operator("aten", "gelu_backward") or in_separate_steps


def sigmoid_backward_in_place() -> Callable[[Tensor, Tensor], Tensor]:
    """Return a function that multiplies a gradient by y (1 - y) in place, where y is a sigmoid's output."""
    fused = _registered_operator("aten", "sigmoid_backward", "grad_input")
    if fused is None:
        return lambda gradient, y: gradient.mul_(1 - y).mul_(y)
    return lambda gradient, y: fused(gradient, y, grad_input=gradient)


def onednn_linear() -> Linear | None:
    """Return oneDNN's x weight^T + bias, or None if this torch lacks it. The caller then uses torch.matmul."""
    linear = _registered_operator("mkldnn", "_linear_pointwise")
    if linear is None:
        return None
    return lambda x, weight, bias: linear(x, weight, bias, "none", [], "")  # The last three ask for no activation.


class OneDnnConvolution(NamedTuple):
    """oneDNN's convolution by a packed filter. The `settings` are the pads, strides, dilations and groups."""

    pack: Callable[..., Tensor]  # (filter, settings, the shape of x)
    convolve: Callable[..., Tensor]  # (x, packed filter, bias, settings), which gives the channels last in memory
    accumulate: Callable[..., Tensor]  # (total, x, packed filter, bias, settings), which adds to the total in place


def onednn_convolution() -> OneDnnConvolution | None:
    """Return oneDNN's convolution, or None if this torch lacks it. The caller then uses torch.conv2d.

    It could apply a ReLU too, but that would turn NaN into 0.
    """
    pack = _registered_operator("mkldnn", "_reorder_convolution_weight")
    convolve = _registered_operator("mkldnn", "_convolution_pointwise")
    accumulate = _registered_operator("mkldnn", "_convolution_pointwise_", "binary")
    if pack is None or convolve is None or accumulate is None:
        return None
    return OneDnnConvolution(
        lambda filter, settings, shape: pack(filter, *settings, shape),
        lambda x, filter, bias, settings: convolve(x, filter, bias, *settings, "none", [], ""),
        lambda total, x, filter, bias, settings: accumulate(
            total, x, filter, bias, *settings, "add", None, None, [], None
        ),
    )


def fused_adamw() -> Callable[..., None] | None:
    """Return torch's AdamW step that passes over memory once, or None. The caller then uses separate operations."""
    return getattr(torch, "_fused_adamw_", None)


def cpu_capabilities() -> Mapping[str, Any]:
    """Return the processor's name and instruction sets. If torch cannot tell, it counts as having no special ones."""
    get_capabilities = getattr(torch.cpu, "get_capabilities", None)
    return {} if get_capabilities is None else dict(get_capabilities())

"""Every call that the engines make into torch's private interfaces, each with a public one to fall back on.

torch does not promise to keep these. They are used because they are faster, and a release that lacks one only costs
that speed.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

Tensor = torch.Tensor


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


def onednn_linear() -> Callable[[Tensor, Tensor, Tensor | None], Tensor] | None:
    """Return oneDNN's x weight^T + bias, or None if this torch lacks it. The caller then uses torch.matmul."""
    linear = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
    if linear is None:
        return None
    overload = linear.default
    return lambda x, weight, bias: overload(x, weight, bias, "none", [], "")


def fused_adamw() -> Callable[..., None] | None:
    """Return torch's AdamW step that passes over memory once, or None. The caller then uses separate operations."""
    return getattr(torch, "_fused_adamw_", None)

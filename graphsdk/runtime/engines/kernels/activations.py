"""The kernels of the activation functions. Those that have none run as their decompositions."""

import math

import torch
import torch.nn.functional as F

from graphsdk import ops
from graphsdk.ir import Node, dtypes
from graphsdk.ops.activations import GELU_CUBIC, GELU_FLAT_BEYOND, GELU_LINEAR, GeluGrad
from graphsdk.ops.reduce import is_long_sum
from graphsdk.runtime.engines import torch_internals
from graphsdk.runtime.engines.kernels.conversions import with_halves_in_fp32
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, identity, kernel, overwriting_kernel

_GELU_LINEAR = {dtype: torch.tensor(GELU_LINEAR, dtype=dtype) for dtype in (torch.float32, torch.float64)}
_LARGEST_SLOPE = torch.finfo(torch.float32).max


@kernel(ops.Relu)
def relu(node: Node) -> Kernel:
    return identity if node.type.dtype in dtypes.UNSIGNED else torch.relu


@overwriting_kernel(ops.Relu)
def relu_overwriting(node: Node, index: int) -> Kernel:
    return Tensor.relu_


@kernel(ops.LeakyRelu)
def leaky_relu(node: Node) -> Kernel:
    slope = node.attrs["negative_slope"]
    return with_halves_in_fp32(lambda x: F.leaky_relu(x, slope), node.type.dtype)


@kernel(ops.Sigmoid)
def sigmoid(node: Node) -> Kernel:
    return torch.sigmoid


@overwriting_kernel(ops.Sigmoid)
def sigmoid_overwriting(node: Node, index: int) -> Kernel:
    return Tensor.sigmoid_


@kernel(ops.Tanh)
def tanh(node: Node) -> Kernel:
    return torch.tanh


@overwriting_kernel(ops.Tanh)
def tanh_overwriting(node: Node, index: int) -> Kernel:
    return Tensor.tanh_


@kernel(ops.Swish)
def swish(node: Node) -> Kernel:
    scale = node.attrs["scale"]
    if scale == 1:
        return F.silu
    return with_halves_in_fp32(lambda x: x * torch.sigmoid(x * scale), node.type.dtype)


def _gelu_polynomial(x: Tensor, cubic: float = GELU_CUBIC) -> Tensor:
    """Return GELU_LINEAR x + cubic x^3. The tanh form of GELU is x times the sigmoid of this."""
    return torch.addcmul(_GELU_LINEAR[x.dtype], x, x, value=cubic).mul_(x)


def gelu_tanh(x: Tensor) -> Tensor:
    """Compute the tanh form of GELU in fp32 or double.

    torch's own kernel loses the negative tail, and takes twice as long on a large tensor.
    """
    return _gelu_polynomial(x).sigmoid_().mul_(x)


def gelu_erf(x: Tensor) -> Tensor:
    """Compute the erf form of GELU in fp32 or double.

    torch's own kernel is faster, but has no correct digit from x = -6 down, and gives NaN for infinity.
    """
    return torch.mul(x, -math.sqrt(0.5)).erfc_().mul_(0.5).mul_(x)


@kernel(ops.Gelu)
def gelu(node: Node) -> Kernel:
    return with_halves_in_fp32(gelu_tanh, node.type.dtype)


@kernel(ops.GeluV2)
def gelu_v2(node: Node) -> Kernel:
    return with_halves_in_fp32(gelu_erf if node.attrs["approximate"] == "none" else gelu_tanh, node.type.dtype)


@kernel(GeluGrad)
def gelu_grad(node: Node) -> Kernel:
    """Both forms clamp, because otherwise an overflow far from 0 would be multiplied by a zero and give NaN."""
    gelu_backward = torch_internals.gelu_backward()
    sigmoid_backward = torch_internals.sigmoid_backward_in_place()

    def erf_form(dy: Tensor, x: Tensor) -> Tensor:
        return gelu_backward(dy, x.clamp(-GELU_FLAT_BEYOND, GELU_FLAT_BEYOND))

    def tanh_form(dy: Tensor, x: Tensor) -> Tensor:
        gate = _gelu_polynomial(x).sigmoid_()
        x_times_slope = _gelu_polynomial(x, 3 * GELU_CUBIC).clamp_(-_LARGEST_SLOPE, _LARGEST_SLOPE)
        return sigmoid_backward(x_times_slope, gate).add_(gate).mul_(dy)

    return with_halves_in_fp32(erf_form if node.attrs["approximate"] == "none" else tanh_form, node.type.dtype)


@kernel(ops.LogSoftmaxV2)
def log_softmax(node: Node) -> Kernel:
    axes = node.attrs["axes"]
    if 0 in node.type.sizes:
        return torch.clone
    if len(axes) == 1 and not is_long_sum(node.type.sizes, axes):
        return with_halves_in_fp32(lambda x: torch.log_softmax(x, axes[0]), node.type.dtype)

    def with_pairwise_sums(x: Tensor) -> Tensor:
        """torch.log_softmax adds its terms one after another, and takes only one axis."""
        shifted = x - x.amax(axes, keepdim=True)
        total = shifted.exp()
        for axis in axes:
            total = total.sum(axis, keepdim=True)
        return shifted.sub_(total.log_())

    return with_halves_in_fp32(with_pairwise_sums, node.type.dtype)

"""The activations that have settings, and dropout. The others are in `elementwise`, or torch decomposes them."""

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.formats.torch.rules.call import TorchCall, rule
from graphsdk.ir import dtypes
from graphsdk.ops.activations import GeluForm
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import at_least_fp32

_IS_RANDOM = "torch's random numbers cannot be reproduced; call eval() on the module first"
DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")


@rule("gelu")
def _gelu(call: TorchCall, x: Tensor, approximate: GeluForm) -> Tensor:
    return ops.GeluV2(x, approximate=approximate)


@rule("leaky_relu")
def _leaky_relu(call: TorchCall, x: Tensor, negative_slope: float) -> Tensor:
    return ops.LeakyRelu(x, negative_slope=negative_slope)


@rule("rrelu")
def _random_leaky_relu(
    call: TorchCall, x: Tensor, lower: float, upper: float, training: bool, generator: object
) -> Tensor:
    require(not training, _IS_RANDOM)
    return ops.LeakyRelu(x, negative_slope=(lower + upper) / 2)


@rule("elu")
def _elu(call: TorchCall, x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    return ops.Elu(x, alpha=alpha, scale=scale, input_scale=input_scale)


@rule("softplus")
def _softplus(call: TorchCall, x: Tensor, beta: float, threshold: float) -> Tensor:
    if beta == 1:
        return ops.SelectV2(x > threshold, x, ops.Softplus(x))
    x = at_least_fp32(x)
    return ops.SelectV2(x * beta > threshold, x, ops.Softplus(x * beta) / beta)


@rule(*DROPOUTS)
def _dropout(call: TorchCall, x: Tensor, p: float, train: bool | None) -> Tensor:
    require(train is False or p == 0, _IS_RANDOM)
    return x


@rule("native_dropout")
def _native_dropout(call: TorchCall, x: Tensor, p: float, train: bool | None) -> list[Tensor]:
    return [_dropout(call, x, p, train), call.full(True, dtype=dtypes.BOOL)]

"""Gradients of softmax, norms, rotary positions, cross-entropy and attention."""

from typing import Any

from graphsdk import ops
from graphsdk.builder.call import Call, shape_known
from graphsdk.ops.backward import AttentionGrad
from graphsdk.ops.elementwise import widened
from graphsdk.ops.shape import count_of, size_of
from graphsdk.transforms.grad.rules import Gradients, Tensor, or_zero, rule, total


def _mean(x: Tensor, axes: Any) -> Tensor:
    return ops.ReduceMean(x, axes, keep_dims=True)


def _through_softmax(y: Tensor, dy: Tensor, axes: Any) -> Tensor:
    return (dy - ops.ReduceSum(dy * y, axes, keep_dims=True)) * y


@rule("SoftmaxV2")
def _softmax(call: Call, dy: Tensor) -> Gradients:
    return [_through_softmax(widened(call.outputs[0]), widened(dy), call.attrs["axes"])]


@rule("SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(call: Call, dloss: Tensor | None, dbackprop: Tensor | None) -> Gradients:
    first = None if dloss is None else call.outputs[1] * ops.Unsqueeze(dloss, axes=[-1])
    second = None if dbackprop is None else _through_softmax(ops.SoftmaxV2(widened(call.inputs[0])), dbackprop, [-1])
    return [total(first, second)]


@rule("RmsNorm", "AddRmsNorm", broadcasts=True)
def _rms_norm(call: Call, dy: Tensor | None, drstd: Tensor | None, *dsum: Tensor | None) -> Gradients:
    x, gamma, rstd = call.outputs[2] if dsum else call.inputs[0], call.inputs[-1], call.outputs[1]
    axes = list(range(-len(shape_known(gamma)), 0))
    dy = widened(or_zero(dy, x))
    normal = widened(x) * rstd
    dgamma = dy * normal
    along = _mean(dgamma * gamma, axes)  # what moves x along itself, which the norm takes out again
    along = along if drstd is None else along + drstd * rstd / count_of(gamma)
    dx = total((dy * gamma - normal * along) * rstd, *dsum)
    return [*[dx] * (len(call.inputs) - 1), dgamma]


@rule("LayerNorm", broadcasts=True)
def _layer_norm(call: Call, dy: Tensor | None, dmean: Tensor | None, dvariance: Tensor | None) -> Gradients:
    x, gamma, start = widened(call.inputs[0]), call.inputs[1], call.attrs["begin_norm_axis"]
    axes = list(range(start, 0 if start < 0 else len(shape_known(x))))
    dy = widened(or_zero(dy, x))
    mean = _mean(x, axes)  # The node's own statistics may be rounded to a half type.
    centred = x - mean
    rstd = ops.Rsqrt(_mean(centred * centred, axes) + call.attrs["epsilon"])
    normal, dnormal = centred * rstd, dy * gamma
    dx = (dnormal - _mean(dnormal, axes) - normal * _mean(dnormal * normal, axes)) * rstd
    if (of_statistics := total(dmean, None if dvariance is None else centred * dvariance * 2)) is not None:
        dx += widened(of_statistics) / (count_of(x) / ops.Maximum(count_of(mean), 1))
    return [dx, dy * normal, dy]


@rule("RotaryMul", broadcasts=True)
def _rotary(call: Call, dy: Tensor) -> Gradients:
    x, cos, sin = call.inputs
    zero = call.builder.create_const(0, data_type=sin.data_type)  # One sine may stand for a whole row.
    a, b = ops.Split(-1, x, 2, num_split=2)
    first, second = ops.Split(-1, sin + ops.Fill([size_of(x, -1)], zero), 2, num_split=2)
    return [ops.RotaryMul(dy, cos, -ops.ConcatV2([second, first], -1)), dy * x, dy * ops.ConcatV2([-b, a], -1)]


@rule("PromptFlashAttention", "AttentionWithDropout")
def _attention(call: Call, dy: Tensor) -> Gradients | None:
    """With a shift or lengths it declines, and the decomposition serves."""
    query, key, value, fourth, mask, *others = call.inputs
    if others and any(x is not None for x in (fourth, *others)):
        return None
    attrs: dict[str, Any] = {"p": 0.0} | {
        name: setting for name, setting in call.attrs.items() if name != "inner_precise"
    }
    return AttentionGrad(query, key, value, fourth, mask, dy, **attrs)

"""Activation functions in standard ONNX."""

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, onnx_rule, shape_of
from graphsdk.formats.onnx.rules.reduce import sum_along
from graphsdk.ir import Node, dtypes
from graphsdk.ops.activations import GELU_CUBIC, GELU_LINEAR
from graphsdk.ops.linalg import Activation, activation_of
from graphsdk.ops.reduce import is_long_sum


def _one_plus_exp(emitter: Emitter, x: str) -> str:
    """Return 1 / sigmoid(-x). onnxruntime's own Sigmoid is off by up to 1e-7, which is all of a small result."""
    return emitter.op("Add", emitter.op("Exp", x), emitter.const(1, x))


@onnx_rule(ops.Sigmoid)
def _sigmoid(emitter: Emitter, node: Node) -> str:
    negated = emitter.op("Neg", emitter.upcast(node.input("x")))
    return emitter.op("Reciprocal", _one_plus_exp(emitter, negated))


@onnx_rule(ops.Tanh)
def _tanh(emitter: Emitter, node: Node) -> str:
    return emitter.op("Tanh", emitter.upcast(node.input("x")))


@onnx_rule(ops.Swish)
def _swish(emitter: Emitter, node: Node) -> str:
    x = emitter.upcast(node.input("x"))
    exponent = emitter.op("Mul", x, emitter.const(-node.attrs["scale"], x))
    return emitter.op("Div", x, _one_plus_exp(emitter, exponent))


@onnx_rule(ops.LeakyRelu)
def _leaky_relu(emitter: Emitter, node: Node) -> str:
    x = emitter.upcast(node.input("x"))
    slope = node.attrs["negative_slope"]
    if emitter.dtypes[x] is dtypes.FP32:  # An attribute of ONNX has only that precision.
        return emitter.op("LeakyRelu", x, alpha=slope)
    scaled = emitter.op("Mul", x, emitter.hide_from_optimizer(emitter.const(slope, x)))
    return emitter.where(emitter.predicate("Greater", x, emitter.const(0, x)), x, scaled)


def _relu(emitter: Emitter, x: str) -> str:
    if emitter.dtypes[x] in dtypes.FLOATS:
        return emitter.op("Relu", x)
    is_negative = emitter.predicate("Less", x, emitter.const(0, x))
    return emitter.where(is_negative, emitter.const(0, x), x)


def _squared_relu(emitter: Emitter, x: str) -> str:
    y = _relu(emitter, x)
    return emitter.op("Mul", y, y)


def _gelu_erf(emitter: Emitter, x: str) -> str:
    return emitter.op("Gelu", x)


def _gelu_tanh(emitter: Emitter, x: str) -> str:
    """Return x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x^3), which equals the usual form with tanh."""
    square = emitter.op("Mul", x, x)
    cubic_factor = emitter.op("Mul", square, emitter.const(-GELU_CUBIC, x))
    factor = emitter.op("Sub", cubic_factor, emitter.const(GELU_LINEAR, x))
    return emitter.op("Div", x, _one_plus_exp(emitter, emitter.op("Mul", x, factor)))


_ACTIVATIONS = {"relu": _relu, "squared_relu": _squared_relu, "gelu": _gelu_erf, "gelu_tanh": _gelu_tanh}


def activate(emitter: Emitter, x: str, activation: Activation) -> str:
    """Apply one of the activations that a FusedMatMul can hold."""
    return _ACTIVATIONS[activation](emitter, x)


@onnx_rule(ops.Relu, ops.Gelu, ops.GeluV2)
def _activation(emitter: Emitter, node: Node) -> str:
    return activate(emitter, emitter.upcast(node.input("x")), activation_of(node))


@onnx_rule(ops.LogSoftmaxV2)
def _log_softmax(emitter: Emitter, node: Node) -> str:
    shape = shape_of(node.input("logits"))
    axes = [axis % len(shape) for axis in node.attrs["axes"]]
    x = emitter.upcast(node.input("logits"))
    # In double, onnxruntime's own operator does not let an infinity turn the whole row into NaN.
    if emitter.dtypes[x] is dtypes.FP32 and len(axes) == 1 and not is_long_sum(shape, axes):
        return emitter.op("LogSoftmax", x, axis=axes[0])
    shifted = emitter.op("Sub", x, emitter.op("ReduceMax", x, emitter.ints(*axes)))
    total = sum_along(emitter, emitter.op("Exp", shifted), shape, axes)
    return emitter.op("Sub", shifted, emitter.op("Log", total))

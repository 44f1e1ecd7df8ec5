"""Activation functions in standard ONNX."""

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, onnx_rule
from graphsdk.ir import Node, dtypes
from graphsdk.ops.activations import GELU_CUBIC, GELU_LINEAR
from graphsdk.ops.linalg import Activation, activation_of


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

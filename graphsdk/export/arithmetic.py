"""Element-wise operators, reductions, products and norms in standard ONNX."""

import math

from graphsdk import dtypes
from graphsdk.export.emitter import Emitter, ints_of, lowers, rank_of, wide
from graphsdk.ir import Node
from graphsdk.ops import linalg
from graphsdk.ops.fused import activation_of
from graphsdk.ops.reduce import reduced_axes

_BINARY = {
    "Add": "Add",
    "Sub": "Sub",
    "Mul": "Mul",
    "Div": "Div",
    "RealDiv": "Div",
    "Pow": "Pow",
    "Maximum": "Max",
    "Minimum": "Min",
}
_TESTS = {"Equal": "Equal", "NotEqual": "Equal", "Less": "Less", "Greater": "Greater"}
_TESTS |= {"LessEqual": "LessOrEqual", "GreaterEqual": "GreaterOrEqual"}


def _promoted(e: Emitter, node: Node) -> list[str]:
    x1, x2 = node.operands[-2:]
    return [e.get(value, wide(dtypes.promote(x1.type.dtype, x2.type.dtype))) for value in (x1, x2)]


@lowers(*_BINARY)
def _binary(e: Emitter, node: Node) -> str:
    return e.op(_BINARY[node.op.name], *_promoted(e, node))


@lowers(*_TESTS)
def _comparison(e: Emitter, node: Node) -> str:
    result = e.test(_TESTS[node.op.name], *_promoted(e, node))
    return e.op("Not", result) if node.op.name == "NotEqual" else result


@lowers("LogicalAnd", "LogicalOr", "LogicalNot")
def _logical(e: Emitter, node: Node) -> str:
    return e.op(node.op.name.removeprefix("Logical"), *map(e.get, node.operands))


@lowers("Neg", "Abs", "Exp", "Log", "Sqrt", "Sin", "Cos", "Tanh", "Erf")
def _unary(e: Emitter, node: Node) -> str:
    return e.op(node.op.name, e.widened(node.operands[0]))


@lowers("Identity", "StopGradient", "Cast", "Assign")
def _same(e: Emitter, node: Node) -> str:
    return e.get(node.operands[-1])


@lowers("Rsqrt")
def _rsqrt(e: Emitter, node: Node) -> str:
    return e.op("Reciprocal", e.op("Sqrt", e.widened(node.operands[0])))


@lowers("Sigmoid", "Swish")
def _sigmoid(e: Emitter, node: Node) -> str:
    x, scale = e.widened(node.operands[0]), node.attrs.get("scale", 1)
    sigmoid = e.op("Sigmoid", x if scale == 1 else e.op("Mul", x, e.const(scale, x)))
    return sigmoid if node.op.name == "Sigmoid" else e.op("Mul", x, sigmoid)


def activate(e: Emitter, x: str, activation: str) -> str:
    if activation == "gelu_tanh" and e.dtypes[x] is dtypes.FP64:  # onnxruntime's Gelu is for fp32 only.
        inner = e.op("Add", x, e.op("Mul", e.op("Mul", x, x), e.op("Mul", x, e.const(0.044715, x))))
        tanh = e.op("Tanh", e.op("Mul", inner, e.const(math.sqrt(2 / math.pi), x)))
        return e.op("Mul", e.op("Mul", x, e.const(0.5, x)), e.op("Add", tanh, e.const(1, x)))
    if activation.startswith("gelu"):
        return e.op("Gelu", x, approximate="tanh" if activation == "gelu_tanh" else "none")
    y = e.op("Relu", x) if e.dtypes[x] in dtypes.FLOATS else e.where(e.test("Less", x, e.const(0, x)), e.const(0, x), x)
    return e.op("Mul", y, y) if activation == "squared_relu" else y


@lowers("Relu", "Gelu", "GeluV2")
def _activation(e: Emitter, node: Node) -> str:
    return activate(e, e.widened(node.operands[0]), activation_of(node))


@lowers("Round")
def _round(e: Emitter, node: Node) -> str:
    x, decimals = node.operands[0], node.attrs["decimals"]
    if x.type.dtype in dtypes.INDICES and decimals >= 0:
        return e.get(x)
    if not decimals:
        return e.op("Round", e.widened(x))
    there, back = ("Mul", "Div") if decimals > 0 else ("Div", "Mul")
    unit = e.const(10 ** abs(decimals), dtypes.FP64)
    return e.op(back, e.op("Round", e.op(there, e.get(x, dtypes.FP64), unit)), unit)


@lowers("Select")
def _select(e: Emitter, node: Node) -> str:
    return e.where(e.get(node.operands[0]), *_promoted(e, node))


@lowers("MaskedFill")
def _masked_fill(e: Emitter, node: Node) -> str:
    x, mask, value = node.operands
    return e.where(e.get(mask), e.cast(e.get(value, x.type.dtype), wide(x.type.dtype)), e.widened(x))


@lowers("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin")
def _reduce(e: Emitter, node: Node) -> str:
    x, keep = node.operands[0], node.attrs["keep_dims"]
    axes = reduced_axes(rank_of(x), ints_of(node.operands[1]), node.attrs["noop_with_empty_axes"])
    return e.op(node.op.name, e.widened(x), e.ints(*axes), keepdims=keep) if axes else e.get(x)


@lowers("SumToShape")
def _sum_to_shape(e: Emitter, node: Node) -> str:
    x, target = node.operands[0], e.vector(node.operands[1])
    padded = e.op("Concat", e.ints(*[1] * (rank_of(x) - rank_of(node.outputs[0]))), target, axis=0)
    axes = e.reshape(e.op("NonZero", e.test("Equal", padded, e.ints(1)), dtype=dtypes.INT64), -1)
    return e.op("Reshape", e.op("ReduceSum", e.widened(x), axes, noop_with_empty_axes=1), target, allowzero=1)


@lowers("ArgMax")
def _arg_max(e: Emitter, node: Node) -> str:
    x, dim = node.operands
    return e.op("ArgMax", e.widened(x), axis=ints_of(dim)[0], keepdims=0, dtype=dtypes.INT64)


@lowers("TopKV2")
def _top_k(e: Emitter, node: Node) -> list[str]:
    inputs = e.widened(node.operands[0]), e.vector(node.operands[1])
    return e.multi(
        "TopK", inputs, [e.dtypes[inputs[0]], dtypes.INT64], axis=node.attrs["dim"], largest=node.attrs["largest"]
    )


@lowers(*linalg.MATMULS, "FusedMatMul")
def _matmul(e: Emitter, node: Node) -> str:
    dtype, flips = wide(node.type.dtype), linalg.transposes(node.attrs)
    pairs = zip(node.operands[:2], flips, strict=True)
    y = e.op("MatMul", *(e.swap_last(e.get(x, dtype), rank_of(x)) if flip else e.get(x, dtype) for x, flip in pairs))
    return after_product(e, node, y)


def after_product(e: Emitter, node: Node, y: str) -> str:
    if bias := linalg.bias_of(node):
        y = e.op("Add", y, e.get(bias, e.dtypes[y]))
    return activate(e, y, node.attrs["activation"]) if "activation" in node.attrs else y


@lowers("SoftmaxV2")
def _softmax(e: Emitter, node: Node) -> str:
    x, axes = e.widened(node.operands[0]), node.attrs["axes"]
    if len(axes) == 1:
        return e.op("Softmax", x, axis=axes[0])
    powers = e.op("Exp", e.op("Sub", x, e.op("ReduceMax", x, e.ints(*axes))))
    return e.op("Div", powers, e.op("ReduceSum", powers, e.ints(*axes)))


def summed(e: Emitter, node: Node) -> str:
    """The input of a norm: its first operand, or for an Add...Norm the rounded sum of the first two."""
    dtype = node.type.dtype
    if not node.op.name.startswith("Add"):
        return e.get(node.operands[0])
    common = wide(dtypes.promote(dtype, node.operands[1].type.dtype))
    return e.cast(e.op("Add", *(e.get(value, common) for value in node.operands[:2])), dtype)


@lowers("RmsNorm", "AddRmsNorm")
def rms_norm(e: Emitter, node: Node) -> list[str]:
    total, gamma = summed(e, node), node.operands[-1]
    x = e.cast(total, wide(node.type.dtype))
    mean_square = e.op("ReduceMean", e.op("Mul", x, x), e.ints(*range(-rank_of(gamma), 0)))
    rstd = e.op("Reciprocal", e.op("Sqrt", e.op("Add", mean_square, e.const(node.attrs["epsilon"], x))))
    return [e.op("Mul", e.op("Mul", x, rstd), e.get(gamma, e.dtypes[x])), rstd, total]


@lowers("LayerNorm", "AddLayerNorm")
def layer_norm(e: Emitter, node: Node) -> list[str | None]:
    total, rank, epsilon = summed(e, node), rank_of(node.operands[0]), node.attrs["epsilon"]
    x = e.cast(total, wide(node.type.dtype))
    gamma, beta = (e.get(value, e.dtypes[x]) for value in node.operands[-2:])
    start, spanned = (node.attrs.get(key, -1) % rank for key in ("begin_norm_axis", "begin_params_axis"))
    has_statistics = node.op.name == "LayerNorm" and any(map(e.is_used, node.outputs[1:]))
    rest: list[str | None] = [] if node.op.name == "LayerNorm" else [total]
    if start == spanned and not has_statistics and e.dtypes[x] is dtypes.FP32:
        return [e.op("LayerNormalization", x, gamma, beta, axis=start, epsilon=epsilon), *rest]
    axes = e.ints(*range(start, rank))
    centred = e.op("Sub", x, mean := e.op("ReduceMean", x, axes))
    variance = e.op("ReduceMean", e.op("Mul", centred, centred), axes)
    normal = e.op("Div", centred, e.op("Sqrt", e.op("Add", variance, e.const(epsilon, x))))
    return [e.op("Add", e.op("Mul", normal, gamma), beta), *(rest or [mean, variance])]


@lowers("RotaryMul")
def _rotary(e: Emitter, node: Node) -> str:
    x, cos, sin = (e.get(value, wide(node.type.dtype)) for value in node.operands)
    a, b = e.multi("Split", [x], [e.dtypes[x]] * 2, axis=-1, num_outputs=2)
    return e.op("Add", e.op("Mul", x, cos), e.op("Mul", e.op("Concat", e.op("Neg", b), a, axis=-1), sin))

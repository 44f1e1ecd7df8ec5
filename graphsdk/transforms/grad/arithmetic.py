"""Gradients of element-wise operators, reductions and products."""

import math
from collections.abc import Callable

from graphsdk import ops
from graphsdk.builder.call import Call, ints_known
from graphsdk.ir import dims, dtypes
from graphsdk.ops import linalg
from graphsdk.ops.backward import GeluGrad
from graphsdk.ops.elementwise import as_dtype, is_natural, log_of_base, widened
from graphsdk.ops.shape import count_of, shape_of
from graphsdk.transforms.grad.rules import Gradients, Tensor, rule, sum_to

# From dy, x and y. Where y serves, x can be freed or overwritten.
_UNARY: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "Neg": lambda dy, x, y: -dy,
    "Abs": lambda dy, x, y: ops.SelectV2(x > 0, dy, ops.SelectV2(x < 0, -dy, 0)),
    "Relu": lambda dy, x, y: ops.SelectV2(y <= 0, 0, dy),
    "Sqrt": lambda dy, x, y: dy * 0.5 / y,
    "Rsqrt": lambda dy, x, y: widened(dy) * -0.5 * y * y * y,
    "Sin": lambda dy, x, y: dy * ops.Cos(x),
    "Cos": lambda dy, x, y: -dy * ops.Sin(x),
    "Tanh": lambda dy, x, y: dy * (1 - widened(y) * y),
    "Erf": lambda dy, x, y: dy * ops.Exp(-widened(x) * x) * (2 / math.sqrt(math.pi)),
    "Sigmoid": lambda dy, x, y: dy * (y * (1 - y)),
}


@rule(*_UNARY)
def _unary(call: Call, dy: Tensor) -> Gradients:
    return [_UNARY[call.node.op.name](dy, call.inputs[0], call.outputs[0])]


@rule("Exp")
def _exp(call: Call, dy: Tensor) -> Gradients:
    y = call.outputs[0]
    if is_natural(call.attrs):
        return [dy * y]
    return [widened(dy) * y * (call.attrs["scale"] * log_of_base(call.attrs))]


@rule("Log")
def _log(call: Call, dy: Tensor) -> Gradients:
    x, scale = call.inputs[0], call.attrs["scale"]
    if is_natural(call.attrs):
        return [dy / x]
    return [widened(dy) * (scale / log_of_base(call.attrs)) / (widened(x) * scale + call.attrs["shift"])]


@rule("Identity", "Cast")
def _same(call: Call, dy: Tensor) -> Gradients:
    return [dy]


@rule("Assign")
def _assign(call: Call, dy: Tensor) -> Gradients:
    return [None, dy]


@rule("Gelu", "GeluV2")
def _gelu(call: Call, dy: Tensor) -> Gradients:
    return [GeluGrad(dy, call.inputs[0], approximate=call.attrs.get("approximate", "tanh"))]


@rule("Swish")
def _swish(call: Call, dy: Tensor) -> Gradients:
    x = widened(call.inputs[0]) * call.attrs["scale"]
    sigmoid = ops.Sigmoid(x)
    return [((1 - sigmoid) * x + 1) * sigmoid * dy]


@rule("ApplyDropout")
def _dropout(call: Call, dy: Tensor) -> Gradients:
    return call.again(dy, call.inputs[1])


@rule("Add", "Sub", broadcasts=True)
def _add(call: Call, dy: Tensor) -> Gradients:
    return [dy, dy if call.node.op.name == "Add" else -dy]


@rule("Mul", broadcasts=True)
def _mul(call: Call, dy: Tensor) -> Gradients:
    x1, x2 = call.inputs
    first = dy * x2
    return [first, first if x1._value == x2._value else dy * x1]


@rule("Div", "RealDiv", broadcasts=True)
def _div(call: Call, dy: Tensor) -> Gradients:
    first = dy / call.inputs[1]
    return [first, -(first * call.outputs[0])]


@rule("Pow", broadcasts=True)
def _pow(call: Call, dy: Tensor) -> Gradients:
    x, power = (as_dtype(operand, dy.data_type) for operand in call.inputs)
    of_power = dy * call.outputs[0] * ops.Log(ops.SelectV2(ops.Equal(x, 0), 1, x))
    source = call.inputs[1]._node
    if source.op.name == "Const" and source.type.shape == () and source.attrs["value"].read() == 2:
        return [dy * x * 2, of_power]
    # The slope of x^0 is 0 even at x = 0, where 0 x^-1 would be NaN.
    return [
        dy * power * x ** ops.SelectV2(ops.LogicalAnd(ops.Equal(power, 0), ops.Equal(x, 0)), 1, power - 1),
        of_power,
    ]


@rule("Maximum", "Minimum", broadcasts=True)
def _extreme(call: Call, dy: Tensor) -> Gradients:
    x1, x2 = call.inputs if call.node.op.name == "Maximum" else call.inputs[::-1]
    share = ops.SelectV2(ops.Equal(x1, x2), dy * 0.5, dy)
    return [ops.SelectV2(x1 < x2, 0, share), ops.SelectV2(x1 > x2, 0, share)]


@rule("Select", "SelectV2", broadcasts=True)
def _select(call: Call, dy: Tensor) -> Gradients:
    return [None, ops.SelectV2(call.inputs[0], dy, 0), ops.SelectV2(call.inputs[0], 0, dy)]


@rule("MaskedFill", broadcasts=True)
def _masked_fill(call: Call, dy: Tensor) -> Gradients:
    return [ops.SelectV2(call.inputs[1], 0, dy), None, ops.SelectV2(call.inputs[1], dy, 0)]


def _with_kept_dims(call: Call, y: Tensor) -> Tensor:
    """A reduction's result, in a shape that broadcasts to its input's."""
    return y if call.attrs["keep_dims"] or y.shape == () else ops.Unsqueeze(y, axes=ints_known(call.inputs[1]))


@rule("ReduceSum", "ReduceMean")
def _sum(call: Call, dy: Tensor) -> Gradients:
    x = call.inputs[0]
    if call.node.op.name == "ReduceMean":
        count = count_of(x) / ops.Maximum(count_of(call.outputs[0]), 1)
        dy = as_dtype(widened(dy) / count, x.data_type)
    return [ops.BroadcastTo(_with_kept_dims(call, dy), shape_of(x))]


@rule("ReduceMax", "ReduceMin")
def _reduced_extreme(call: Call, dy: Tensor) -> Gradients:
    """Ties share it."""
    x, axes = call.inputs
    is_extreme = ops.Equal(x, _with_kept_dims(call, call.outputs[0]))
    ties = ops.ReduceSum(as_dtype(is_extreme, dtypes.INT32), axes, **{**call.attrs, "keep_dims": True})
    return [ops.SelectV2(is_extreme, _with_kept_dims(call, dy) / ties, 0)]


def _product(x1: Tensor, x2: Tensor, flip1: bool, flip2: bool) -> Tensor:
    if len(x1.shape or ()) == len(x2.shape or ()) == 2:
        return ops.MatMul(x1, x2, transpose_x1=flip1, transpose_x2=flip2)
    return ops.BatchMatMul(x1, x2, adj_x1=flip1, adj_x2=flip2)


def _as_rows(x: Tensor) -> Tensor:
    assert x.shape is not None
    count = dims.product(x.shape[:-1])
    return ops.Reshape(x, [count], axis=0, num_axes=len(x.shape) - 1) if len(x.shape) > 2 else x


@rule(*linalg.MATMULS, "MatmulAllReduce", broadcasts=True)
def _matmul(call: Call, dy: Tensor) -> Gradients:
    (x1, x2), (flip1, flip2) = call.inputs[:2], linalg.transposes(call.attrs)
    x2 = as_dtype(x2, dy.data_type) if flip1 and x2.data_type in dtypes.BLOCKS else x2
    dx1 = _product(x2, dy, flip2, True) if flip1 else _product(dy, x2, False, not flip2)
    rows, dy_rows = x1, dy
    if len(x2.shape or ()) == 2 and x1.shape and dy.shape and not flip1:
        rows, dy_rows = _as_rows(x1), _as_rows(dy)  # One product, not one for each batch and then a sum.
    dx2 = _product(dy_rows, rows, True, flip1) if flip2 else _product(rows, dy_rows, not flip1, False)
    return [dx1, dx2, *(None if addend is None else dy for addend in call.inputs[2:4])]


@rule("SumToShape")
def _sum_to_shape(call: Call, dy: Tensor) -> Gradients:
    return [ops.BroadcastTo(dy, shape_of(call.inputs[0]))]


@rule("BroadcastTo")
def _broadcast_to(call: Call, dy: Tensor) -> Gradients:
    return [sum_to(dy, call.inputs[0])]

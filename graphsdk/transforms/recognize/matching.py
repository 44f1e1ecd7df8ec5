"""Taking formulas apart. A node with control edges never matches, because its edges would be lost."""

from collections.abc import Callable

from graphsdk import ops
from graphsdk.ir import Graph, Node, OpDef, Value, dtypes
from graphsdk.ops.define import Tensor

# Gives the tensor of the new graph that stands for a value of the old one.
Lookup = Callable[[Value], Tensor]
# Adds the nodes that replace a formula, and returns their result. With None, the formula stays after all.
Replacement = Callable[[Lookup], Tensor | None]

DIVISIONS = (ops.Div, ops.RealDiv)


def producer(value: Value, *operators: OpDef) -> Node | None:
    """Return the node that gives the value as its first output, if it has one of these operators."""
    node = value.node
    return node if node.op in operators and value.index == 0 and not node.controls else None


def argument_of(value: Value, *operators: OpDef) -> Value | None:
    """Return x, if the value is one of these operators of x."""
    node = producer(value, *operators)
    return node.input("x") if node else None


def operands_of(value: Value, *operators: OpDef) -> list[tuple[Value, Value]]:
    """Return a list with the pair x1, x2 if the value is one of these operators of them, and else an empty list."""
    node = producer(value, *operators)
    return [(node.input("x1"), node.input("x2"))] if node else []


def in_either_order(value: Value, operator: OpDef) -> list[tuple[Value, Value]]:
    """Return the operands of a sum or a product in both orders, or an empty list if the value is none."""
    return [pair for first, second in operands_of(value, operator) for pair in ((first, second), (second, first))]


def number_in(value: Value) -> float | None:
    """Return the number that a float constant of one element holds. A model's parameter does not count."""
    node = value.node
    if not node.is_constant or value.type.dtype not in dtypes.FLOATS or value.type.shape not in ((), (1,)):
        return None
    weight = node.attrs["value"]
    return None if weight.is_missing or node.provenance.is_parameter else float(weight.read().item())


def without_scale(value: Value) -> tuple[Value, float]:
    """Return x and c, where the value is c * x with all the constant factors and divisors in c."""
    for x, factor in in_either_order(value, ops.Mul):
        if (number := number_in(factor)) is not None and x.type.dtype in dtypes.FLOATS:
            inner, scale = without_scale(x)
            return inner, scale * number
    for x, divisor in operands_of(value, *DIVISIONS):
        if (number := number_in(divisor)) and x.type.dtype in dtypes.FLOATS:
            inner, scale = without_scale(x)
            return inner, scale / number
    return value, 1.0


def without_precision_casts(value: Value) -> Value:
    """Skip the casts between fp32 and a half type, with which models compute a few steps more precisely."""
    while (source := argument_of(value, ops.Cast, ops.Identity)) is not None:
        pair = {source.type.dtype, value.type.dtype}
        if len(pair) > 1 and not (dtypes.FP32 in pair and pair & dtypes.HALVES):
            break
        value = source
    return value


def has_one_reader(graph: Graph, value: Value) -> bool:
    return len(graph.users[value]) == 1

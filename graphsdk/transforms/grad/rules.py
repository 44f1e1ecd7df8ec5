"""The table of gradient rules, and what they share.

A rule gets the forward node and the gradient of each of its outputs, and gives the gradients of its first inputs,
in any float dtype. It need not ask which are wanted: nodes that nothing uses are taken out again.
"""

from collections.abc import Callable, Sequence
from typing import Any

from graphsdk import ops
from graphsdk.builder import TensorHolder
from graphsdk.builder.call import Call
from graphsdk.ir import dims
from graphsdk.ops.backward import SumToShape
from graphsdk.ops.shape import shape_of

Tensor = TensorHolder
Gradients = Sequence[Tensor | None]
Rule = Callable[..., Any]  # gives Gradients, or None to leave the node to its decomposition

RULES: dict[str, Rule] = {}
# Their results do not change with a small change of an input, so the gradient through them is zero.
FLAT = {"Shape", "Range", "ZerosLike", "Round", "StopGradient", "ArgMax", "DropoutMask", "HcomCheckLoss"}
FLAT |= {"ArgMaxV2", "DivideSize"}
FLAT |= {"Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual", "LogicalAnd", "LogicalOr", "LogicalNot"}
# For each of the rest, the remedy.
REFUSED = dict.fromkeys(("DynamicQuant", "GroupedMatmulFinalizeRouting"), "it works in int8; train in floats")
REFUSED |= dict.fromkeys(("ApplyAdam", "ApplyAdamW"), "use the variables' values from before the step")
REFUSED |= dict.fromkeys(
    ("FusedMatMul", "SumOfSquares", "AddLayerNorm", "CachedAttention"), "use the graph from before compilation"
)
REFUSED |= dict.fromkeys(("ToFixed", "FromFixed"), "take gradients before fixed_point")


def rule(*op_names: str, broadcasts: bool = False) -> Callable[[Rule], Rule]:
    """With `broadcasts`, the rule gives gradients of the output's shape, which are summed to their inputs'."""

    def register(function: Rule) -> Rule:
        def summed(call: Call, *dys: Tensor) -> Gradients:
            pairs = zip(function(call, *dys), call.inputs, strict=False)
            return [None if dx is None else sum_to(dx, x) for dx, x in pairs]

        RULES.update(dict.fromkeys(op_names, summed if broadcasts else function))
        return function

    return register


def sum_to(dx: Tensor, x: Tensor) -> Tensor:
    """Undo the broadcasting of x."""
    if x.shape == ():
        return dx if dx.shape == () else sum_all(dx)
    if x.shape is not None and dx.shape is not None:
        extra = len(dx.shape) - len(x.shape)
        pairs = list(zip(x.shape, dx.shape[extra:], strict=True))
        if all(dims.is_static(own) or own == other != dims.UNKNOWN for own, other in pairs):
            dx = ops.ReduceSum(dx, list(range(extra))) if extra else dx
            ones = [at for at, (own, other) in enumerate(pairs) if own == 1 != other]
            return ops.ReduceSum(dx, ones, keep_dims=True) if ones else dx
    return SumToShape(dx, shape_of(x))


def sum_all(x: Tensor) -> Tensor:
    return ops.ReduceSum(x, [], noop_with_empty_axes=False)


def filled_like(x: Tensor, value: float) -> Tensor:
    """Unlike ZerosLike, it does not keep x alive."""
    scalar = x._builder.create_const(value, data_type=x.data_type)
    return scalar if x.shape == () else ops.Fill(shape_of(x), scalar)


def or_zero(dy: Tensor | None, y: Tensor) -> Tensor:
    """A rule gets None for an output that y does not depend on."""
    return filled_like(y, 0) if dy is None else dy


def or_zeros(call: Call, dys: Gradients) -> list[Tensor]:
    return list(map(or_zero, dys, call.outputs))


def total(*terms: Tensor | None) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None

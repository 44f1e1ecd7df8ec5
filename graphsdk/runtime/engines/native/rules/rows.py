"""The operators that work on whole rows: norms, softmax, reductions and rotary positions."""

import math
from collections.abc import Sequence
from typing import Any

from graphsdk import ops
from graphsdk.ir import Node, OpDef
from graphsdk.ops.nn import AddLayerNorm
from graphsdk.ops.reduce import reduced_axes
from graphsdk.runtime.engines.native.assembler import Assembler
from graphsdk.runtime.engines.native.encoding import REDUCTIONS
from graphsdk.runtime.engines.native.rules.registry import Results, has_only_floats, rule
from graphsdk.runtime.engines.native.views import View, merge_dims

_ELEMENT_NANOSECONDS = 0.15
# Other axes than the last need a transposed copy, and short rows waste most of a vector. Beyond this, torch is faster.
_MAX_AWKWARD_ELEMENTS = 1 << 16
_MIN_ROW_WIDTH = 16
_REDUCTION_OF: dict[OpDef, str] = {
    ops.ReduceSum: "sum",
    ops.ReduceMean: "sum",
    ops.ReduceMax: "max",
    ops.ReduceMin: "min",
}


def _normalize(asm: Assembler, node: Node, x: View, **statistics: int) -> list[View | None]:
    """Return the outputs of a norm of x. `statistics` says which of the instruction's fields is which output."""
    x = asm.contiguous(x)
    gamma = asm.contiguous(asm.floats(node.input("gamma")))
    beta = asm.contiguous(asm.floats(node.input("beta"))) if "beta" in node.op.port_numbers else None
    result = asm.allocate(x.shape)
    outputs: list[View | None] = [result]
    fields: dict[str, Any] = dict.fromkeys(("mean", "variance", "inverse_deviation"))
    for field, index in statistics.items():
        fields[field] = asm.allocate(node.types[index].sizes) if asm.is_used(node.output(index)) else None
        outputs.append(fields[field])
    asm.emit(
        "Normalize",
        nanoseconds=x.size * _ELEMENT_NANOSECONDS,
        rows=x.size // gamma.size,
        width=gamma.size,
        epsilon=node.attrs["epsilon"],
        x=x,
        gamma=gamma,
        beta=beta,
        result=result,
        **fields,
    )
    return outputs


def _sum_of_operands(asm: Assembler, node: Node) -> View:
    """Return x1 + x2 as fp32, after rounding it to the node's dtype."""
    sizes = node.type.sizes
    total = asm.expression(node.input("x1"), sizes) + asm.expression(node.input("x2"), sizes)
    return asm.compute(total.cast(node.type.dtype), asm.allocate(sizes))


@rule(ops.RmsNorm, when=has_only_floats)
def rms_norm(asm: Assembler, node: Node) -> Results:
    return _normalize(asm, node, asm.floats(node.input("x")), inverse_deviation=1)


@rule(ops.AddRmsNorm, when=has_only_floats)
def add_rms_norm(asm: Assembler, node: Node) -> Results:
    total = _sum_of_operands(asm, node)
    return [*_normalize(asm, node, total, inverse_deviation=1), total]


def _scales_what_it_normalizes(node: Node) -> bool:
    return has_only_floats(node) and node.input("gamma").type.shape == node.type.sizes[node.attrs["begin_norm_axis"] :]


@rule(ops.LayerNorm, when=_scales_what_it_normalizes)
def layer_norm(asm: Assembler, node: Node) -> Results:
    return _normalize(asm, node, asm.floats(node.input("x")), mean=1, variance=2)


@rule(AddLayerNorm, when=has_only_floats)
def add_layer_norm(asm: Assembler, node: Node) -> Results:
    total = _sum_of_operands(asm, node)
    return [*_normalize(asm, node, total), total]


def _order_with_last(axes: Sequence[int], rank: int) -> list[int]:
    """Return the permutation that moves these axes to the end."""
    last = sorted(axis % rank for axis in axes)
    return [dim for dim in range(rank) if dim not in last] + last


def _suits_rows(node: Node, axes: Sequence[int]) -> bool:
    sizes = node.input("x").type.sizes
    if not has_only_floats(node) or not axes or not sizes:
        return False
    order = [dim for dim in _order_with_last(axes, len(sizes)) if sizes[dim] > 1]
    has_long_rows = order == sorted(order) and math.prod(sizes[axis] for axis in axes) >= _MIN_ROW_WIDTH
    return has_long_rows or math.prod(sizes) <= _MAX_AWKWARD_ELEMENTS


def _as_rows(asm: Assembler, node: Node, axes: Sequence[int]) -> tuple[View, int]:
    """Return the input x with these axes last and contiguous, and the number of elements that they have."""
    x = asm.floats(node.input("x"))
    return asm.contiguous(x.permuted(_order_with_last(axes, len(x.shape)))), math.prod(x.shape[axis] for axis in axes)


@rule(ops.SoftmaxV2, when=lambda node: _suits_rows(node, node.attrs["axes"]))
def softmax(asm: Assembler, node: Node) -> View:
    x, width = _as_rows(asm, node, node.attrs["axes"])
    result = asm.allocate(x.shape)
    asm.emit(
        "Softmax", nanoseconds=2 * x.size * _ELEMENT_NANOSECONDS, rows=x.size // width, width=width, x=x, result=result
    )
    order = _order_with_last(node.attrs["axes"], len(x.shape))
    return result.permuted([order.index(dim) for dim in range(len(order))])


def _axes_of(node: Node) -> tuple[int, ...]:
    return reduced_axes(len(node.input("x").type.sizes), node.static_ints("axes"), node.attrs)


@rule(*_REDUCTION_OF, when=lambda node: _suits_rows(node, _axes_of(node)))
def reduce(asm: Assembler, node: Node) -> View:
    x, width = _as_rows(asm, node, _axes_of(node))
    result = asm.allocate(node.type.sizes)
    asm.emit(
        "Reduce",
        nanoseconds=x.size * _ELEMENT_NANOSECONDS,
        rows=result.size,
        width=width,
        reduction=REDUCTIONS[_REDUCTION_OF[node.op]],
        divisor=width if node.traits.averages else 1,
        x=x,
        result=result,
    )
    return result


@rule(ops.RotaryMul, when=has_only_floats)
def rotary_mul(asm: Assembler, node: Node) -> View:
    sizes = node.type.sizes
    operands = [asm.with_contiguous_rows(asm.floats(value).broadcast_to(sizes)) for value in node.operands]
    result = asm.allocate(sizes)
    x, cos, sin, rows = merge_dims([*operands, result], keeps_rows=True)
    asm.emit("Rotate", nanoseconds=x.size * _ELEMENT_NANOSECONDS, loop=x.shape, x=x, cos=cos, sin=sin, result=rows)
    return result

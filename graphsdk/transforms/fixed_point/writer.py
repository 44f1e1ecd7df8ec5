"""The integer graph that is being written, with each float value in its fixed and its wide form."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from graphsdk import ops
from graphsdk.builder import Replay, TensorHolder
from graphsdk.builder.call import Call
from graphsdk.ir import Node, Value, dtypes
from graphsdk.ir.graph import Graph
from graphsdk.ir.marks import MOVE_MARK, SHARE_MARK
from graphsdk.ops import fixed, linalg
from graphsdk.ops.backward import SumToShape
from graphsdk.ops.elementwise import as_dtype
from graphsdk.ops.shape import count_of, shape_of
from graphsdk.transforms.optimize.fusion import squares

Tensor = TensorHolder
SUMS = ("ReduceSum", "ReduceMean", "SumToShape", "UnsortedSegmentSum")


@dataclasses.dataclass(frozen=True)
class Format:
    frac_bits: int
    rounding: fixed.Rounding
    exact_functions: bool


class Wide(NamedTuple):
    limbs: Tensor
    divisor: Tensor | None = None  # what a mean has yet to be divided by


def is_float(value: Value) -> bool:
    return dtypes.unpacked(value.type.dtype) in dtypes.FLOATS


class Writer:
    def __init__(self, graph: Graph, format: Format) -> None:
        self.replay, self.format, self.bits = Replay(graph), format, {"frac_bits": format.frac_bits}
        self.builder = self.replay.builder
        self.rounded: dict[str, Any] = {**self.bits, "rounding": format.rounding}
        self.summed: dict[Value, Wide] = {}  # the results of collectives that sum, before their rounding

    def plain(self, value: Value) -> Tensor:
        return self.replay.tensor(self.replay.values[value])

    def fixed(self, value: Value) -> Tensor:
        """An integer or a bool beside floats becomes a fixed value too."""
        return self.plain(value) if is_float(value) else fixed.ToFixed(self.plain(value), **self.bits)

    def widened(self, value: Value) -> Tensor:
        return fixed.Widen(self.fixed(value), **self.bits)

    def narrow(self, wide: Wide) -> Tensor:
        return fixed.Narrow(*wide, **self.rounded)

    def factors(self, node: Node) -> Sequence[Tensor]:
        return [self.fixed(node.operands[0])] * 2 if node.op.name == "Pow" else list(map(self.fixed, node.operands[:2]))

    def terms(self, value: Value) -> Tensor:
        """What a sum adds up: products before their rounding, even where `shard` has moved them between ranks."""
        node = value.node
        if not _is_product(value):
            return self.widened(value)
        if MOVE_MARK not in node.annotations:
            return fixed.WideMul(*self.factors(node))
        if node.op.name == "Cast":
            return self.terms(node.operands[0])
        if value not in self.summed:
            inputs = [self.terms(x) if is_float(x) else self.plain(x) for x in node.operands]
            results = Call(self.builder, node, ()).again(*inputs)
            self.summed.update(zip(node.outputs, map(Wide, results), strict=True))
        return self.summed[value].limbs

    def total(self, node: Node) -> Wide:
        """One of SUMS."""
        x, op = node.operands[0], node.op.name
        terms, given = self.terms(x), list(map(self.plain, node.operands[1:]))
        if op == "UnsortedSegmentSum":
            return Wide(ops.UnsortedSegmentSum(terms, *given))
        if op == "SumToShape":
            return Wide(SumToShape(terms, ops.ConcatV2([as_dtype(given[0], dtypes.INT64), [2]], 0)))
        axes, attrs = given[0], {**node.attrs, "noop_with_empty_axes": True}
        if (listed := axes._value.type.ints) == () and not node.attrs["noop_with_empty_axes"]:
            limbs = ops.ReduceSum(ops.Reshape(terms, [-1, 2]), [0])
            if node.attrs["keep_dims"]:
                limbs = ops.Reshape(limbs, ops.ConcatV2([ops.Shape(self.plain(x)) * 0 + 1, ops.Shape(limbs)], 0))
        else:  # An axis that counts from the end has one more dimension behind it.
            moved = ops.SelectV2(axes < 0, axes - 1, axes) if listed is None else [at - (at < 0) for at in listed]
            limbs = ops.ReduceSum(terms, moved, **attrs)
        return Wide(limbs, count_of(terms) / ops.Maximum(count_of(limbs), 1) if op == "ReduceMean" else None)

    def product(self, node: Node, addends: Sequence[Value | None] = ()) -> Tensor:
        flip1, flip2 = linalg.transposes(node.attrs)
        limbs = fixed.WideMatMul(*self.factors(node), adj_x1=flip1, adj_x2=flip2)
        return sum((self.widened(addend) for addend in addends if addend), limbs)

    def part(self, value: Value) -> Wide:
        """What a rank brings to a sum over ranks: its accumulator, wherever the value has one."""
        node, op = value.node, value.node.op.name
        if value in self.summed:
            return self.summed[value]
        if op in linalg.MATMULS and is_float(value):
            return Wide(self.product(node, [linalg.bias_of(node)]))
        if op == "Mul" and SHARE_MARK in node.annotations:
            return self._share(node)
        if op in SUMS and op != "ReduceMean":  # The ranks of a graph by hand may each divide by another count.
            return self.total(node)
        if op in ("Identity", "Cast", "ZerosLike", "Reshape") and is_float(node.operands[0]):
            limbs, divisor = self.part(node.operands[0])
            if op == "Reshape":
                limbs = ops.Reshape(limbs, shape_of(self.widened(value)))
            return Wide(ops.ZerosLike(limbs) if op == "ZerosLike" else limbs, divisor)
        return Wide(self.terms(value))

    def _share(self, node: Node) -> Wide:
        """`shard` weights a rank's mean by its share of the elements. Here that becomes a sum over all of them."""
        source, (own, whole) = node.operands[0].node, node.annotations[SHARE_MARK]
        limbs, count = self.total(source) if source.op.name == "ReduceMean" else self._share(source)
        assert count is not None
        return Wide(limbs, count * whole / own)


def _is_product(value: Value) -> bool:
    node = value.node
    if MOVE_MARK in node.annotations:
        return is_float(value) and any(map(_is_product, node.operands))
    return is_float(value) and (node.op.name == "Mul" or squares(node))

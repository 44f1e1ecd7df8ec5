"""The integer graph that is being written, with each float value in its fixed and its wide form."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from graphsdk import ops
from graphsdk.builder import Replay, TensorHolder, value_of
from graphsdk.ir import Node, Value, dtypes
from graphsdk.ir.graph import Graph
from graphsdk.ops import fixed, linalg
from graphsdk.ops.arithmetic import is_square
from graphsdk.ops.reduce import SumToShape
from graphsdk.ops.rules.tensors import as_dtype, element_count, shape_of

Tensor = TensorHolder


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
        self.draft = self.replay.draft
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
        if not node.provenance.only_moves:
            return fixed.WideMul(*self.factors(node))
        if node.op.name == "Cast":
            return self.terms(node.operands[0])
        if value not in self.summed:
            inputs = [self.terms(x) if is_float(x) else self.plain(x) for x in node.operands]
            results = self.draft.add(node.op, node.op.by_port(inputs), node.attrs)
            self.summed.update(zip(node.outputs, map(Wide, results), strict=True))
        return self.summed[value].limbs

    def total(self, node: Node) -> Wide:
        """Return the exact result of an operator that sums elements."""
        x, op = node.operands[0], node.op.name
        terms, given = self.terms(x), list(map(self.plain, node.operands[1:]))
        if op == "UnsortedSegmentSum":
            return Wide(ops.UnsortedSegmentSum(terms, *given))
        if op == "SumToShape":
            return Wide(SumToShape(terms, ops.ConcatV2([as_dtype(given[0], dtypes.INT64), [2]], 0)))
        axes, attrs = given[0], {**node.attrs, "noop_with_empty_axes": True}
        if (listed := value_of(axes).type.ints) == () and not node.attrs["noop_with_empty_axes"]:
            limbs = ops.ReduceSum(ops.Reshape(terms, [-1, 2]), [0])
            if node.attrs["keep_dims"]:
                limbs = ops.Reshape(limbs, ops.ConcatV2([ops.Shape(self.plain(x)) * 0 + 1, ops.Shape(limbs)], 0))
        else:  # An axis that counts from the end has one more dimension behind it.
            moved = ops.SelectV2(axes < 0, axes - 1, axes) if listed is None else [at - (at < 0) for at in listed]
            limbs = ops.ReduceSum(terms, moved, **attrs)
        return Wide(limbs, element_count(terms) / ops.Maximum(element_count(limbs), 1) if op == "ReduceMean" else None)

    def product(self, node: Node, addends: Sequence[Value | None] = ()) -> Tensor:
        flip1, flip2 = linalg.transposes(node)
        limbs = fixed.WideMatMul(*self.factors(node), adj_x1=flip1, adj_x2=flip2)
        return sum((self.widened(addend) for addend in addends if addend), limbs)

    def part(self, value: Value) -> Wide:
        """What a rank brings to a sum over ranks: its accumulator, wherever the value has one."""
        node, op = value.node, value.node.op.name
        if value in self.summed:
            return self.summed[value]
        if node.traits.matmul and is_float(value):
            return Wide(self.product(node, [linalg.bias_of(node)]))
        if node.provenance.mean_share:
            return self._share(node)
        if (
            node.traits.sums_elements and op != "ReduceMean"
        ):  # The ranks of a graph by hand may each divide by another count.
            return self.total(node)
        if op in ("Identity", "Cast", "ZerosLike", "Reshape") and is_float(node.operands[0]):
            limbs, divisor = self.part(node.operands[0])
            if op == "Reshape":
                limbs = ops.Reshape(limbs, shape_of(self.widened(value)))
            return Wide(ops.ZerosLike(limbs) if op == "ZerosLike" else limbs, divisor)
        return Wide(self.terms(value))

    def _share(self, node: Node) -> Wide:
        """`shard` weights a rank's mean by its share of the elements. Here that becomes a sum over all of them."""
        source, (own, whole) = node.operands[0].node, node.provenance.mean_share or (1, 1)
        limbs, count = self.total(source) if source.op.name == "ReduceMean" else self._share(source)
        assert count is not None
        return Wide(limbs, count * whole / own)


def _is_product(value: Value) -> bool:
    node = value.node
    if node.provenance.only_moves:
        return is_float(value) and any(map(_is_product, node.operands))
    return is_float(value) and (node.op.name == "Mul" or is_square(node))

"""The ONNX graph that is being written, and the table of rules that write it."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from graphsdk.errors import RuleError
from graphsdk.ir import ArrayWeight, Node, OpDef, OpTable, Value, Weight, dims, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.weights.derived import Dequantized

OPSET = 21
IR_VERSION = 10
MICROSOFT = "com.microsoft"  # the domain of onnxruntime's own operators
INT64_MAX = 2**63 - 1  # as the end of a Slice, the end of the dimension

# A rule gives the names of a node's outputs, in any dtype; they are cast to the right one afterwards.
Rule = Callable[["Emitter", Node], str | Sequence[str | None]]
RULES: OpTable[Rule] = OpTable("rule for ONNX")
lowers = RULES.register


class Unsupported(RuleError):
    """This node has no lowering."""


def wide(dtype: DataType) -> DataType:
    """What to compute in. Runtimes have few kernels for narrow types, and half types should round only once."""
    if dtype is dtypes.UINT64:
        raise Unsupported("ONNX runtimes have no arithmetic for uint64")
    return (
        dtypes.FP32
        if dtype in dtypes.HALVES
        else dtype
        if dtype in dtypes.FLOATS
        else dtypes.promote(dtype, dtypes.INT32)
    )


def shape_known(value: Value) -> dims.Shape:
    if value.type.shape is None:
        raise Unsupported(f"the rank of {value.name} is unknown; declare the inputs' shapes")
    return value.type.shape


def rank_of(value: Value) -> int:
    return len(shape_known(value))


def ints_of(value: Value) -> tuple[int, ...]:
    if value.type.ints is None:
        raise Unsupported(f"ONNX needs {value.name} to be constant")
    return value.type.ints


def _walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes, and those in their branches."""
    for node in nodes:
        yield node
        if node.op_type == "If":
            for branch in node.attribute:
                yield from _walk(branch.g.node)


class Emitter:
    def __init__(self, rules: Mapping[OpDef, Rule], is_used: Callable[[Value], bool] = lambda _: True) -> None:
        self.rules = rules
        self.is_used = is_used
        self.nodes: list[onnx.NodeProto] = []
        self.weights: dict[str, Weight] = {}
        self.names: dict[Value, str] = {}
        self.dtypes: dict[str, DataType] = {}
        self.flat: dict[str, str] = {}  # from a name in BSND to the same in BSH
        self._opaque_zero: str | None = None
        self._prefix = ""
        self._numbers = itertools.count()

    def lower(self, node: Node) -> None:
        if node.op not in self.rules:
            raise Unsupported("standard ONNX has no such operator")
        self._prefix = node.name
        if node.inputs and all(type.is_static and 0 in type.sizes for type in node.types):
            # onnxruntime's optimiser mistakes some empty shapes, as when it drops an Expand from 1 to 0.
            self.names |= {value: self.const(np.empty(value.type.sizes), value.type.dtype) for value in node.outputs}
            return
        results = self.rules[node.op](self, node)
        for value, name in zip(node.outputs, [results] if isinstance(results, str) else results, strict=False):
            if name is not None:
                self.names[value] = self.cast(name, value.type.dtype)

    def keep_only(self, outputs: Iterable[str]) -> set[str]:
        """Drop what these names do not need, and give the names that they do."""
        needed, kept = set(outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(filter(None, node.output)):
                needed.update(name for inner in _walk([node]) for name in inner.input)
                kept.append(node)
        self.nodes, self.weights = kept[::-1], {name: weight for name, weight in self.weights.items() if name in needed}
        return needed

    def as_outputs(self, names: Iterable[str]) -> list[str]:
        """For each name, one of its own that a node gives, as the outputs of an ONNX graph must be.

        An Identity is added only where there is no other way. When onnxruntime removes one it renames the value, and
        misses a reader that it has just fused, which leaves the model invalid.
        """
        free = {name for node in self.nodes for name in node.output}
        outputs = []
        for name in names:
            outputs.append(name if name in free else self.op("Identity", name))
            free.discard(name)
        return outputs

    def rename(self, new_names: Mapping[str, str]) -> None:
        for node in _walk(self.nodes):
            for names in (node.input, node.output):
                names[:] = [new_names.get(name, name) for name in names]

    def enable_opaque(self, source: str) -> None:
        """Make `opaque` take effect, with a zero that seems to depend on `source`: the sum of none of its elements."""
        nothing = self.op("Slice", self.reshape(source, -1), self.ints(0), self.ints(0))
        self._opaque_zero = self.op("ReduceSum", self.cast(nothing, dtypes.FP32), keepdims=0)

    def opaque(self, name: str) -> str:
        """The same floats, in a form that onnxruntime's optimiser cannot see through.

        It rounds constant scalars to fp32, drops those that then look like 0 or 1, and moves factors across products.
        The engine turns those rewrites off, but an exported model meets them.
        """
        if self._opaque_zero is None:
            return name
        return self.op("Sub", name, self.cast(self._opaque_zero, self.dtypes[name]))

    def operand(self, value: Value, dtype: DataType) -> str:
        """A value for an Add, Sub, Mul or Div. It is opaque if it is a float that may be constant and tiny."""
        name = self.get(value, dtype)
        is_tiny = value.type.is_static and math.prod(value.type.sizes) <= 1
        return self.opaque(name) if is_tiny and dtype in dtypes.FLOATS and not value.node.is_input else name

    def fresh(self, dtype: DataType) -> str:
        self.dtypes[name := f"{self._prefix}#{next(self._numbers)}"] = dtype
        return name

    def bind(self, value: Value, name: str) -> str:
        """Let a name from outside stand for a value."""
        self.names[value], self.dtypes[name] = name, value.type.dtype
        return name

    def get(self, value: Value | None, dtype: DataType | None = None) -> str:
        assert value is not None
        if value not in self.names:  # Constants are added on first use, so that shapes and axes leave none behind.
            self.names[value] = self.weight(value.node.attrs["value"])
        return self.names[value] if dtype is None else self.cast(self.names[value], dtype)

    def widened(self, value: Value) -> str:
        return self.get(value, wide(value.type.dtype))

    def vector(self, value: Value | None) -> str:
        """A shape, axes or lengths as int64 [n], even if it is a scalar."""
        if value is not None and value.type.ints is not None:
            return self.ints(*value.type.ints)
        return self.op("Reshape", self.get(value, dtypes.INT64), self.ints(-1))

    def weight(self, weight: Weight) -> str:
        weight = Dequantized(weight) if weight.dtype in dtypes.BLOCKS else weight
        self.weights[name := self.fresh(weight.dtype)] = weight
        return name

    def const(self, value: Any, like: str | DataType) -> str:
        return self.weight(
            ArrayWeight(np.array(value, (like if isinstance(like, DataType) else self.dtypes[like]).numpy))
        )

    def ints(self, *values: int) -> str:
        return self.const(values, dtypes.INT64)

    def cast(self, name: str, dtype: DataType) -> str:
        return name if self.dtypes[name] is dtype else self.op("Cast", name, to=dtypes.onnx_number(dtype), dtype=dtype)

    def op(self, kind: str, *inputs: str, dtype: DataType | None = None, **attrs: Any) -> str:
        """A node with one output, by default of its first input's dtype."""
        return self.multi(kind, inputs, [self.dtypes[inputs[0]] if dtype is None else dtype], **attrs)[0]

    def multi(self, kind: str, inputs: Sequence[str], results: Sequence[DataType | None], **attrs: Any) -> list[str]:
        outputs = ["" if dtype is None else self.fresh(dtype) for dtype in results]
        self.nodes.append(onnx.helper.make_node(kind, inputs, outputs, name=outputs[0], **attrs))
        return outputs

    def test(self, kind: str, *inputs: str) -> str:
        return self.op(kind, *inputs, dtype=dtypes.BOOL)

    def where(self, condition: str, a: str, b: str) -> str:
        """onnxruntime turns a -0 from `a` into 0. One from `b` keeps its sign."""
        return self.op("Where", condition, a, b, dtype=self.dtypes[a])

    def shape(self, name: str, start: int = 0, **end: int) -> str:
        return self.op("Shape", name, dtype=dtypes.INT64, start=start, **end)

    def size(self, name: str, dim: int) -> str:
        """One dimension, as int64 [1]."""
        return self.op("Gather", self.shape(name), self.ints(dim))

    def filled(self, value: float, like: str | DataType, shape: str) -> str:
        return self.op("Expand", self.const(value, like), shape)

    def equal_parts(self, name: str, count: int, axis: int) -> list[str]:
        """Split with explicit sizes, since onnxruntime's `num_outputs` refuses an empty dimension."""
        sizes = self.op("Div", self.size(name, axis), self.ints(*[count] * count))
        return self.multi("Split", [name, sizes], [self.dtypes[name]] * count, axis=axis)

    def count_up_to(self, size: str) -> str:
        """0, 1, ... below an int64 [1]."""
        return self.op("Range", self.const(0, size), self.op("Squeeze", size), self.const(1, size))

    def reshape(self, name: str, *sizes: int) -> str:
        """0 keeps the size at that position."""
        return self.op("Reshape", name, self.ints(*sizes))

    def swap_last(self, name: str, rank: int) -> str:
        return self.op("Transpose", name, perm=[*range(rank - 2), rank - 1, rank - 2])

"""The ONNX graph that is being written, and the table of rules that write it."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from graphsdk import dtypes
from graphsdk.dtypes import DataType
from graphsdk.errors import RuleError
from graphsdk.ir import ArrayWeight, Node, Value, Weight
from graphsdk.ir.derived import Dequantized

OPSET = 21
IR_VERSION = 10
MICROSOFT = "com.microsoft"  # the domain of onnxruntime's own operators

# A rule gives the names of a node's outputs, in any dtype; they are cast to the right one afterwards.
Rule = Callable[["Emitter", Node], str | Sequence[str | None]]
RULES: dict[str, Rule] = {}


class Unsupported(RuleError):
    """This node has no lowering."""


def lowers(*op_names: str, into: dict[str, Rule] = RULES) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        into.update(dict.fromkeys(op_names, rule))
        return rule

    return register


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


def rank_of(value: Value) -> int:
    if value.type.shape is None:
        raise Unsupported(f"the rank of {value.name} is unknown; declare the inputs' shapes")
    return len(value.type.shape)


def ints_of(value: Value) -> tuple[int, ...]:
    if value.type.ints is None:
        raise Unsupported(f"ONNX needs {value.name} to be constant")
    return value.type.ints


class Emitter:
    def __init__(self, rules: Mapping[str, Rule], is_used: Callable[[Value], bool] = lambda _: True) -> None:
        self.rules = rules
        self.is_used = is_used
        self.nodes: list[onnx.NodeProto] = []
        self.weights: dict[str, Weight] = {}
        self.names: dict[Value, str] = {}
        self.dtypes: dict[str, DataType] = {}
        self.flat: dict[str, str] = {}  # from a name in BSND to the same in BSH
        self._prefix = ""
        self._numbers = itertools.count()

    def lower(self, node: Node) -> None:
        if node.op.name not in self.rules:
            raise Unsupported("standard ONNX has no such operator")
        self._prefix = node.name
        results = self.rules[node.op.name](self, node)
        for value, name in zip(node.outputs, [results] if isinstance(results, str) else results, strict=False):
            if name is not None:
                self.names[value] = self.cast(name, value.type.dtype)

    def keep_only(self, outputs: Iterable[str]) -> set[str]:
        """Drop what these names do not need, and give the names that they do. For graphs without branches."""
        needed, kept = set(outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(filter(None, node.output)):
                needed.update(node.input)
                kept.append(node)
        self.nodes, self.weights = kept[::-1], {name: weight for name, weight in self.weights.items() if name in needed}
        return needed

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
        return self.op("Where", condition, a, b, dtype=self.dtypes[a])

    def shape(self, name: str, start: int = 0, **end: int) -> str:
        return self.op("Shape", name, dtype=dtypes.INT64, start=start, **end)

    def size(self, name: str, dim: int) -> str:
        """One dimension, as int64 [1]."""
        return self.op("Gather", self.shape(name), self.ints(dim))

    def count_up_to(self, size: str) -> str:
        """0, 1, ... below an int64 [1]."""
        return self.op("Range", self.const(0, size), self.op("Squeeze", size), self.const(1, size))

    def reshape(self, name: str, *sizes: int) -> str:
        """0 keeps the size at that position."""
        return self.op("Reshape", name, self.ints(*sizes))

    def swap_last(self, name: str, rank: int) -> str:
        return self.op("Transpose", name, perm=[*range(rank - 2), rank - 1, rank - 2])

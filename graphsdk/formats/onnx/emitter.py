"""The ONNX graph that is being written, and the table of the rules that write it.

ONNX refers to a tensor by its name. So every `str` that stands for a tensor, here and in the rules, is such a name.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from graphsdk.errors import RuleError
from graphsdk.formats.onnx import DEFAULT_OPSET
from graphsdk.ir import ArrayWeight, Node, OpDef, OpTable, Value, Weight, dims, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.weights.derived import Dequantized

INT64_MAX = 2**63 - 1  # As the end of a Slice, it stands for the end of the dimension.

# A rule adds the ONNX nodes for one node, and returns a tensor for each output. The tensors may have any dtype, since
# they are cast afterwards. An output that nothing uses may be None, or be left off the end.
Outputs = str | Sequence[str | None]
OnnxRule = Callable[["Emitter", Node], Outputs]
RULES: OpTable[OnnxRule] = OpTable("rule for ONNX")
onnx_rule = RULES.register


class Unsupported(RuleError):
    """A rule cannot translate this node. An export then fails, and the onnxruntime engine leaves the node to torch."""


def compute_dtype(dtype: DataType) -> DataType:
    """Return the dtype to compute in. Runtimes have few kernels for narrow types, and halves should round only once."""
    if dtype is dtypes.UINT64:
        raise Unsupported("ONNX runtimes have no arithmetic for uint64")
    if dtype in dtypes.HALVES:
        return dtypes.FP32
    if dtype in dtypes.FLOATS:
        return dtype
    return dtypes.promote(dtype, dtypes.INT32)


def shape_of(value: Value) -> dims.Shape:
    """Return the value's shape, whose sizes may be unknown. An unknown rank makes the node unsupported."""
    if value.type.shape is None:
        raise Unsupported(f"the rank of {value.name} is unknown; declare the inputs' shapes")
    return value.type.shape


def rank_of(value: Value) -> int:
    return len(shape_of(value))


def constant_ints(value: Value) -> tuple[int, ...]:
    """Return the elements of a shape or a list of axes. If only a run can tell them, the node is unsupported."""
    if value.type.ints is None:
        raise Unsupported(f"ONNX needs {value.name} to be constant")
    return value.type.ints


def _walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield these nodes, and those in their branches."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from _walk(attribute.g.node)


class Emitter:
    """Collects the nodes and the weights of one ONNX graph.

    Attributes:
        opset: The version of ONNX's operators that the nodes are valid in.
        is_used: Tells whether anything reads a value, so that a rule can leave out an output.
        nodes: The ONNX nodes so far, in order.
        weights: The constant tensors, by name.
        names: The tensor that stands for each value that has been translated.
        dtypes: The dtype of each tensor.
    """

    def __init__(
        self,
        rules: Mapping[OpDef, Callable[[Any, Node], Outputs]],
        is_used: Callable[[Value], bool],
        opset: int = DEFAULT_OPSET,
    ) -> None:
        self.opset = opset
        self.is_used = is_used
        self.nodes: list[onnx.NodeProto] = []
        self.weights: dict[str, Weight] = {}
        self.names: dict[Value, str] = {}
        self.dtypes: dict[str, DataType] = {}
        self._rules = rules
        self._hidden_zero: str | None = None
        self._name_prefix = ""
        self._name_numbers = itertools.count()

    # What the exporter and the engine call.

    def translate(self, node: Node) -> None:
        """Add the ONNX nodes that compute this node's outputs."""
        if node.op not in self._rules:
            raise Unsupported("standard ONNX has no such operator")
        self._name_prefix = node.name
        has_only_empty_outputs = all(type.is_static and 0 in type.sizes for type in node.types)
        if node.inputs and has_only_empty_outputs:
            # onnxruntime's optimiser gets some empty shapes wrong. For example, it drops an Expand from 1 to 0.
            for value in node.outputs:
                self.names[value] = self.const(np.empty(value.type.sizes), value.type.dtype)
            return
        results = self._rules[node.op](self, node)
        names = [results] if isinstance(results, str) else results
        for value, name in zip(node.outputs, names, strict=False):
            if name is not None:
                self.names[value] = self.cast(name, value.type.dtype)

    def bind(self, value: Value, name: str) -> str:
        """Let a tensor from outside, such as an input of the model, stand for a value."""
        self.names[value] = name
        self.dtypes[name] = value.type.dtype
        return name

    def as_outputs(self, names: Iterable[str]) -> list[str]:
        """Return tensors with the same contents that can be a graph's outputs: all distinct, and each made by a node.

        An Identity is added only where there is no other way. When onnxruntime removes one it renames the tensor, and
        misses a reader that it has just fused, which leaves the model invalid.
        """
        available = {name for node in self.nodes for name in node.output}
        outputs = []
        for name in names:
            outputs.append(name if name in available else self.op("Identity", name))
            available.discard(name)
        return outputs

    def remove_unused(self, outputs: Iterable[str]) -> set[str]:
        """Drop the nodes and weights that these tensors do not need, and return the tensors that they do need."""
        needed = set(outputs)
        kept = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(filter(None, node.output)):
                needed.update(name for inner in _walk([node]) for name in inner.input)
                kept.append(node)
        self.nodes = kept[::-1]
        self.weights = {name: weight for name, weight in self.weights.items() if name in needed}
        return needed

    def rename(self, new_names: Mapping[str, str]) -> None:
        """Rename tensors, wherever a node makes or reads them."""
        for node in _walk(self.nodes):
            for names in (node.input, node.output):
                names[:] = [new_names.get(name, name) for name in names]

    def enable_hiding(self, source: str) -> None:
        """Make `hide_from_optimizer` take effect.

        It needs a zero that seems to depend on an input. That zero is the sum of none of the elements of `source`.
        """
        no_elements = self.op("Slice", self.reshape(source, -1), self.ints(0), self.ints(0))
        self._hidden_zero = self.op("ReduceSum", self.cast(no_elements, dtypes.FP32), keepdims=0)

    # Reading a node's inputs.

    def get(self, value: Value, dtype: DataType | None = None) -> str:
        """Return the tensor that stands for a value, cast to `dtype` if one is given."""
        if value not in self.names:  # Constants are added on first use, so that shapes and axes leave none behind.
            self.names[value] = self.weight(value.node.attrs["value"])
        name = self.names[value]
        return name if dtype is None else self.cast(name, dtype)

    def upcast(self, value: Value) -> str:
        """Return the tensor that stands for a value, in its `compute_dtype`."""
        return self.get(value, compute_dtype(value.type.dtype))

    def movable(self, value: Value) -> str:
        """Return the tensor that stands for a value, in a dtype that runtimes can copy. That is any but bfloat16."""
        return self.upcast(value) if value.type.dtype is dtypes.BF16 else self.get(value)

    def arithmetic_operand(self, value: Value, dtype: DataType) -> str:
        """Return a value for an Add, Sub, Mul or Div. One float that may be constant is hidden from the optimiser."""
        name = self.get(value, dtype)
        is_one_number = value.type.is_static and math.prod(value.type.sizes) <= 1
        if is_one_number and dtype in dtypes.FLOATS and not value.node.is_input:
            return self.hide_from_optimizer(name)
        return name

    def int_vector(self, value: Value) -> str:
        """Return a shape, axes or lengths as a vector of int64, even if the value is a scalar."""
        if value.type.ints is not None:
            return self.ints(*value.type.ints)
        return self.reshape(self.get(value, dtypes.INT64), -1)

    # Adding constants.

    def weight(self, weight: Weight) -> str:
        """Add a constant tensor. One in a block format is unpacked."""
        if weight.dtype in dtypes.BLOCKS:
            weight = Dequantized(weight)
        name = self._new_name(weight.dtype)
        self.weights[name] = weight
        return name

    def const(self, elements: Any, like: str | DataType) -> str:
        """Add a number or an array as a constant. `like` is its dtype, or a tensor that has that dtype."""
        dtype = like if isinstance(like, DataType) else self.dtypes[like]
        return self.weight(ArrayWeight(np.array(elements, dtype.numpy)))

    def ints(self, *elements: int) -> str:
        """Add a constant vector of int64."""
        return self.const(elements, dtypes.INT64)

    # Adding nodes.

    def op(self, op_type: str, *inputs: str, dtype: DataType | None = None, **attrs: Any) -> str:
        """Add an ONNX node with one output. That has the first input's dtype, unless `dtype` is given."""
        output_dtype = self.dtypes[inputs[0]] if dtype is None else dtype
        return self.multi_output_op(op_type, inputs, [output_dtype], **attrs)[0]

    def multi_output_op(
        self, op_type: str, inputs: Sequence[str], output_dtypes: Sequence[DataType | None], **attrs: Any
    ) -> list[str]:
        """Add an ONNX node with an output for each dtype. None leaves out an optional output."""
        outputs = ["" if dtype is None else self._new_name(dtype) for dtype in output_dtypes]
        self.nodes.append(onnx.helper.make_node(op_type, inputs, outputs, name=outputs[0], **attrs))
        return outputs

    def predicate(self, op_type: str, *inputs: str) -> str:
        """Add an ONNX node whose output is bool, such as a comparison."""
        return self.op(op_type, *inputs, dtype=dtypes.BOOL)

    def cast(self, name: str, dtype: DataType) -> str:
        if self.dtypes[name] is dtype:
            return name
        return self.op("Cast", name, to=dtypes.onnx_number(dtype), dtype=dtype)

    def hide_from_optimizer(self, name: str) -> str:
        """Return the same floats, in a form that onnxruntime's optimiser cannot see through.

        It rounds constant scalars to fp32, drops those that then look like 0 or 1, and moves factors across products.
        The engine turns those rewrites off, but an exported model meets them.
        """
        if self._hidden_zero is None:
            return name
        return self.op("Sub", name, self.cast(self._hidden_zero, self.dtypes[name]))

    def where(self, condition: str, if_true: str, if_false: str) -> str:
        """Choose element by element. onnxruntime turns a -0 from `if_true` into 0, but not one from `if_false`."""
        return self.op("Where", condition, if_true, if_false, dtype=self.dtypes[if_true])

    def shape(self, name: str, start: int = 0, end: int | None = None) -> str:
        """Return the sizes of the dimensions from `start` up to `end`, as a vector of int64."""
        return self.op("Shape", name, dtype=dtypes.INT64, start=start, end=end)

    def size(self, name: str, dim: int) -> str:
        """Return the size of one dimension, as a vector of one int64."""
        return self.op("Gather", self.shape(name), self.ints(dim))

    def concat(self, *vectors: str) -> str:
        """Join vectors, such as the parts of a shape."""
        return self.op("Concat", *vectors, axis=0)

    def full(self, element: float, like: str | DataType, shape: str) -> str:
        """Return a tensor of this shape that is filled with one number. `like` is as for `const`."""
        return self.op("Expand", self.const(element, like), shape)

    def arange(self, size: str) -> str:
        """Return 0, 1, 2 and so on, below a size that is a vector of one int64."""
        return self.op("Range", self.const(0, size), self.op("Squeeze", size), self.const(1, size))

    def split_evenly(self, name: str, count: int, axis: int) -> list[str]:
        """Split into equal parts. The sizes are explicit, as onnxruntime's `num_outputs` refuses an empty dimension."""
        sizes = self.op("Div", self.size(name, axis), self.ints(*[count] * count))
        return self.multi_output_op("Split", [name, sizes], [self.dtypes[name]] * count, axis=axis)

    def reshape(self, name: str, *sizes: int) -> str:
        """Reshape to constant sizes. As in ONNX, a 0 keeps the size at its position, and a -1 takes what is left."""
        return self.op("Reshape", name, self.ints(*sizes))

    def reshape_to(self, name: str, shape: str) -> str:
        """Reshape to the sizes in a tensor, where a 0 is an empty dimension."""
        return self.op("Reshape", name, shape, allowzero=1)

    def transpose_matrices(self, name: str, rank: int) -> str:
        """Swap the last two dimensions."""
        return self.op("Transpose", name, perm=[*range(rank - 2), rank - 1, rank - 2])

    def _new_name(self, dtype: DataType) -> str:
        name = f"{self._name_prefix}#{next(self._name_numbers)}"
        self.dtypes[name] = dtype
        return name

"""What an ONNX name stands for during an import, and the graph that is being built.

Exporters compute shapes in the graph, with Shape, Gather, Concat and the like. The sharder can only split a Reshape
whose sizes it knows. So short tensors are kept as `Folded` arrays, whose elements can be expressions in named sizes,
and become nodes only when an operator reads them.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphsdk import ops
from graphsdk.builder import GraphDraft, draft_of, type_of, value_of
from graphsdk.builder.literals import size_scalar
from graphsdk.ir import REGISTRY, ArrayWeight, TensorType, Value, Weight, dims, dtypes
from graphsdk.ir.dtypes import Array, DataType
from graphsdk.ir.types import MAX_KNOWN_ELEMENTS
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import as_dtype


@dataclasses.dataclass(frozen=True, eq=False)
class RunElement:
    """An element that only the run can tell. `is_size` says that it cannot be negative."""

    scalar: Tensor
    is_size: bool = False


Element = int | str | RunElement  # A string is an expression in named sizes.


@dataclasses.dataclass(frozen=True, eq=False)
class Folded:
    """A short tensor whose elements are known. An initializer has a `name`.

    If some elements are no numbers, the array holds objects, each of which is an `Element`.
    """

    dtype: DataType
    array: Array
    name: str | None = None

    @classmethod
    def of(cls, dtype: DataType, elements: Any) -> "Folded":
        """Return the elements in this dtype, as plain numbers if they all are."""
        array = np.asarray(elements)
        is_symbolic = array.dtype == object and any(isinstance(item, str | RunElement) for item in array.flat)
        return cls(dtype, array if is_symbolic else array.astype(dtype.numpy))

    @property
    def is_symbolic(self) -> bool:
        return bool(self.array.dtype == object)

    @property
    def is_weight(self) -> bool:
        """Whether it is a model's parameter, such as a bias, which must stay a constant under its own name."""
        return self.name is not None and self.dtype in dtypes.FLOATS and self.array.size > 1


Imported = Tensor | Folded


class OnnxOrigin(NamedTuple):
    """The ONNX node that a tensor is the result of."""

    op_type: str
    inputs: Sequence[Any]
    attrs: Mapping[str, Any]


def type_of_imported(value: Imported) -> TensorType:
    return TensorType(value.dtype, value.array.shape) if isinstance(value, Folded) else type_of(value)


class TargetGraph:
    """The graph that nodes are added to: the main graph, or a branch of an If.

    ONNX lets a branch read any value around it, and graphsdk passes a branch all that it reads. `captured` lists those
    values of the `outer` graph, in the order of the branch's inputs. Both branches of an If share the list.

    Attributes:
        origins: For each value that is the only result of a rule, its ONNX node.
        literals: The short constants that are no initializers.
    """

    def __init__(self, name: str, outer: "TargetGraph | None" = None, captured: list[Tensor] | None = None) -> None:
        self.draft = GraphDraft(name)
        self.draft.source = outer.draft.source if outer else None
        self.origins: dict[Value, OnnxOrigin] = {}
        self.literals: set[Value] = set()
        self._outer = outer
        self._captured = [] if captured is None else captured
        self._inputs_for: dict[Value, Tensor] = {}
        self._made: dict[Hashable, Tensor] = {}

    def add_input(self, type: TensorType, name: str | None = None) -> Tensor:
        attrs = {"index": len(self.draft.inputs), "dtype": type.dtype, "shape": type.shape}
        return self.draft.add(REGISTRY["Data"], (), attrs, name=name)[0]

    def constant(self, weight: Weight, name: str | None = None) -> Imported:
        """Return a constant of the model. A short one is folded, and a long one is a Const from the start."""
        if weight.nbytes <= MAX_KNOWN_ELEMENTS * weight.dtype.itemsize:
            return Folded(weight.dtype, weight.read(), name)
        return self.named(self.draft.constant(weight), name)

    def named(self, tensor: Tensor, name: str | None) -> Tensor:
        """Give the tensor's node this name, with a number after it if the name is taken."""
        if name:
            tensor.named(self.draft.fresh_name(name) if self.draft.is_taken(name) else name)
        return tensor

    def tensor(self, value: Imported) -> Tensor:
        """Return a value as a tensor of this graph."""
        if not isinstance(value, Folded):
            return self._own(value)
        key = (value.dtype, value.array.shape, *value.array.flat) if value.is_symbolic else value
        if key not in self._made:
            if value.is_symbolic:
                self._made[key] = self._assemble(value)
            else:
                self._made[key] = self.named(self.draft.constant(ArrayWeight(value.array)), value.name)
                if value.name is None:
                    self.literals.add(value_of(self._made[key]))
        return self._made[key]

    def _own(self, tensor: Tensor) -> Tensor:
        if self._outer is None or draft_of(tensor) is self.draft:
            return tensor
        outer_tensor = self._outer.tensor(tensor)
        if value_of(outer_tensor) not in map(value_of, self._captured):
            self._captured.append(outer_tensor)
        for captured in self._captured[len(self._inputs_for) :]:  # The other branch may have added some.
            self._add_input_for(captured)
        return self._inputs_for[value_of(outer_tensor)]

    def _add_input_for(self, tensor: Tensor) -> None:
        shape = tensor.shape
        if shape is not None:  # An input's size can be a name, but not an expression.
            shape = tuple(size if isinstance(size, int) or size.isidentifier() else dims.UNKNOWN for size in shape)
        self._inputs_for[value_of(tensor)] = self.add_input(TensorType(tensor.data_type, shape))

    def _assemble(self, value: Folded) -> Tensor:
        scalars = [as_dtype(self._scalar(element, value.dtype), value.dtype) for element in value.array.flat]
        if value.array.ndim == 0:
            return scalars[0]
        vector = ops.ConcatV2([ops.Unsqueeze(scalar, axes=[0]) for scalar in scalars], 0)
        return vector if value.array.ndim == 1 else ops.Reshape(vector, value.array.shape)

    def _scalar(self, element: Element, dtype: DataType) -> Tensor:
        if isinstance(element, RunElement):
            return self._own(element.scalar)
        if not isinstance(element, str):
            return self.draft.constant(element, dtype)
        if element not in self._made:
            for names in dims.terms(element):
                for name in names:
                    self._input_with_size(name)
            self._made[element] = size_scalar(self.draft, element, is_exact=True)
        return self._made[element]

    def _input_with_size(self, name: str) -> Tensor:
        """Return an input that has this named size. A branch that has none captures one."""
        for node in self.draft.inputs.values():
            if name in (node.type.shape or ()):
                return self.draft.tensor(node.outputs[0])
        assert self._outer is not None
        return self._own(self._outer._input_with_size(name))

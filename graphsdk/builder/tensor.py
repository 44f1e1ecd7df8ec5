"""The handle that operators take and return."""

import numbers
from typing import TYPE_CHECKING, Any, NoReturn, Self

from graphsdk import dims
from graphsdk.dtypes import DataType
from graphsdk.errors import GraphError
from graphsdk.ir import REGISTRY, Node, Value

if TYPE_CHECKING:
    from graphsdk.builder.builder import GraphBuilder


class TensorHolder:
    """One output of a node in a graph that is being built."""

    __slots__ = ("_builder", "_epoch", "_index", "_node")
    __array_ufunc__ = None  # so that `array + tensor` comes to __radd__

    def __init__(self, builder: "GraphBuilder", node: Node, index: int = 0) -> None:
        self._builder = builder
        self._epoch = builder._epoch
        self._node = node
        self._index = index

    @property
    def _value(self) -> Value:
        if not self._node.types:
            raise GraphError(f"{self._node.label} has no output; its handle serves only for control edges")
        return Value(self._node, self._index, self._node.types[self._index])

    @property
    def shape(self) -> dims.Shape | None:
        """Ints, names and -1 for unknown; None if even the rank is unknown."""
        return self._value.type.shape

    @property
    def data_type(self) -> DataType:
        return self._value.type.dtype

    @property
    def name(self) -> str:
        """The edge's name in a dump, `<node>:<index>`, which `fetch` takes."""
        return self._value.name

    def named(self, name: str) -> Self:
        """Give the node that yields this tensor a name of your own."""
        self._builder._rename(self, name)
        return self

    def __repr__(self) -> str:
        return f"<TensorHolder {self.name} {self._value.type}>" if self._node.outputs else repr(self._node)

    def _apply(self, op: str, *operands: Any, **attrs: Any) -> "TensorHolder":
        # By name, because the operators are defined in terms of this class.
        return self._builder._call(REGISTRY[op], operands, attrs)[0]

    def __add__(self, other: Any) -> "TensorHolder":
        return self._apply("Add", self, other)

    def __radd__(self, other: Any) -> "TensorHolder":
        return self._apply("Add", other, self)

    def __sub__(self, other: Any) -> "TensorHolder":
        return self._apply("Sub", self, other)

    def __rsub__(self, other: Any) -> "TensorHolder":
        return self._apply("Sub", other, self)

    def __mul__(self, other: Any) -> "TensorHolder":
        return self._apply("Mul", self, other)

    def __rmul__(self, other: Any) -> "TensorHolder":
        return self._apply("Mul", other, self)

    def __truediv__(self, other: Any) -> "TensorHolder":
        return self._apply("Div", self, other)

    def __rtruediv__(self, other: Any) -> "TensorHolder":
        return self._apply("Div", other, self)

    def __pow__(self, other: Any) -> "TensorHolder":
        return self._apply("Pow", self, other)

    def __rpow__(self, other: Any) -> "TensorHolder":
        return self._apply("Pow", other, self)

    def __lt__(self, other: Any) -> "TensorHolder":
        return self._apply("Less", self, other)

    def __le__(self, other: Any) -> "TensorHolder":
        return self._apply("LessEqual", self, other)

    def __gt__(self, other: Any) -> "TensorHolder":
        return self._apply("Greater", self, other)

    def __ge__(self, other: Any) -> "TensorHolder":
        return self._apply("GreaterEqual", self, other)

    def __neg__(self) -> "TensorHolder":
        return self._apply("Neg", self)

    def __matmul__(self, other: Any) -> "TensorHolder":
        return self._matmul(self, other)

    def __rmatmul__(self, other: Any) -> "TensorHolder":
        return self._matmul(other, self)

    def _matmul(self, left: Any, right: Any) -> "TensorHolder":
        if all(len(getattr(operand, "shape", None) or ()) == 2 for operand in (left, right)):
            return self._apply("MatMul", left, right, None)
        return self._apply("BatchMatMul", left, right)

    def __getitem__(self, key: Any) -> "TensorHolder":
        begin, end, strides = [], [], []
        masks = dict.fromkeys(("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"), 0)
        for position, item in enumerate(key if isinstance(key, tuple) else (key,)):
            bit = 1 << position
            start, stop, step = None, None, None
            if isinstance(item, slice):
                start, stop, step = item.start, item.stop, item.step
                masks["begin_mask"] |= bit * (start is None)
                masks["end_mask"] |= bit * (stop is None)
            elif item is None or item is Ellipsis:
                masks["new_axis_mask" if item is None else "ellipsis_mask"] |= bit
            elif isinstance(item, numbers.Integral) and not isinstance(item, bool):
                start, stop = item, int(item) + 1
                masks["shrink_axis_mask"] |= bit
            else:
                raise GraphError(
                    f"a tensor is indexed with ints, slices, None and ...; got {item!r:.60}. "
                    "To pick by a list or a tensor, use ops.GatherV2"
                )
            begin.append(0 if start is None else start)
            end.append(0 if stop is None else stop)
            strides.append(1 if step is None else step)
        return self._apply("StridedSlice", self, begin, end, strides, **masks)

    def __bool__(self) -> NoReturn:
        raise GraphError("a tensor has no value until the graph runs; to choose by it, use ops.Select or ops.If")

    def __iter__(self) -> NoReturn:
        raise GraphError("a tensor cannot be unpacked or looped over; index it, or use ops.Split")

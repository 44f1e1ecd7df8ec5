"""The handle that operators take and return."""

import contextvars
import copy
import numbers
from typing import TYPE_CHECKING, Any, NoReturn, Self

from graphsdk.errors import GraphError, RuleError, caller
from graphsdk.ir import REGISTRY, Node, TensorType, Value, dims
from graphsdk.ir.dtypes import DataType

if TYPE_CHECKING:
    from graphsdk.builder.draft import GraphDraft


class TensorHolder:
    """One output of a node in a graph that is being built.

    Python's `+ - * / ** @`, unary minus, the comparisons and numpy's basic indexing each add a node.

    `==` and `!=` compare elements, like the other comparisons. Where Python needs a truth value from them, as in
    `x in tensors` or for a dict's keys, they say whether the two are the same object.
    """

    __slots__ = ("_draft", "_index", "_node")
    __array_ufunc__ = None  # so that `array + tensor` comes to __radd__

    def __init__(self, draft: "GraphDraft", node: Node, index: int = 0) -> None:
        self._draft = draft
        self._node = node
        self._index = index

    @property
    def _value(self) -> Value:
        if not self._node.types:
            raise GraphError(f"{self._node.label} has no output; its handle serves only for control edges")
        return self._node.output(self._index)

    @property
    def shape(self) -> dims.Shape | None:
        """For each dimension a size, a name, or -1 for unknown. It is None if their number is unknown."""
        return self._value.type.shape

    @property
    def data_type(self) -> DataType:
        """The type of the elements."""
        return self._value.type.dtype

    @property
    def name(self) -> str:
        """The edge's name in a dump, `<node>:<index>`, which `fetch` takes."""
        return self._value.name

    def named(self, name: str) -> Self:
        """Give the node that yields this tensor a name of your own.

        Args:
            name: A name that no other node of the graph has. `fetch`, hints and dumps use it.

        Returns:
            This tensor.
        """
        try:
            node = self._draft.check_own(self)._node
            if name != node.name:
                self._draft.rename(node, self._draft.check_unused(name))
        except RuleError as error:
            raise GraphError(f"named ({caller()}): {error}") from None
        return self

    def __repr__(self) -> str:
        return f"<TensorHolder {self.name} {self._value.type}>" if self._node.outputs else repr(self._node)

    def _apply(self, op: str, *operands: Any, **attrs: Any) -> "TensorHolder":
        return apply_operator(self._draft, op, *operands, **attrs)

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

    def __eq__(self, other: Any) -> "TensorHolder":  # type: ignore[override]
        return _EqualityTest("Equal", self, other) if _is_operand(other) else NotImplemented

    def __ne__(self, other: Any) -> "TensorHolder":  # type: ignore[override]
        return _EqualityTest("NotEqual", self, other) if _is_operand(other) else NotImplemented

    __hash__ = object.__hash__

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
                if start is None:
                    masks["begin_mask"] |= bit
                if stop is None:
                    masks["end_mask"] |= bit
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
        raise GraphError("a tensor has no value until the graph runs; to choose by it, use ops.SelectV2 or ops.If")

    def __iter__(self) -> NoReturn:
        raise GraphError("a tensor cannot be unpacked or looped over; index it, or use ops.Split")


def node_of(tensor: TensorHolder) -> Node:
    """Return the node that yields a tensor."""
    return tensor._node


def value_of(tensor: TensorHolder) -> Value:
    """Return the value of the graph that a tensor is the handle of."""
    return tensor._value


def type_of(tensor: TensorHolder) -> TensorType:
    """Return what is known of a tensor: its dtype, its shape, and perhaps its elements."""
    return tensor._value.type


def apply_operator(draft: "GraphDraft", op_name: str, *operands: Any, **attrs: Any) -> TensorHolder:
    """Add a node with one output. The operator is given by name, because `graphsdk.ops` is built on this package."""
    return draft.add(REGISTRY[op_name], operands, attrs)[0]


def _is_operand(value: Any) -> bool:
    return isinstance(value, TensorHolder | numbers.Number | list | tuple | range) or hasattr(value, "__array__")


class _EqualityTest(TensorHolder):
    """The result of `==` or `!=`. Its node is added only when it is used as a tensor.

    Python also calls `==` to search a list or a dict. That must leave the graph as it is, and must not fail on tensors
    whose shapes do not broadcast or whose builders differ.
    """

    __slots__ = ("_added", "_context", "_left", "_op_name", "_right", "_source")

    def __init__(self, op_name: str, left: TensorHolder, right: Any) -> None:
        self._draft = left._draft
        self._index = 0
        self._op_name = op_name
        self._left = left
        self._right = right if isinstance(right, TensorHolder) else copy.copy(right)  # The caller may change an array.
        # The node gets the line and the scopes of the comparison, not those of its first use.
        self._source = self._draft.source or caller()
        self._context = contextvars.copy_context()
        self._added: tuple[Node, int] | None = None  # the node, and its position in the builder

    @property
    def _node(self) -> Node:  # type: ignore[override]
        draft = self._draft
        if self._added is not None:
            node, position = self._added
            was_taken_back = draft.nodes[position : position + 1] != [node]  # by a call that was refused
            if draft.is_closed or not was_taken_back:
                return node
        with draft.located_at(self._source):
            node = self._context.run(self._apply, self._op_name, self._left, self._right)._node
        self._added = node, len(draft.nodes) - 1
        return node

    def __bool__(self) -> bool:  # type: ignore[override]
        is_same_object = self._left is self._right
        return is_same_object if self._op_name == "Equal" else not is_same_object

    def __repr__(self) -> str:
        return f"<TensorHolder {self._op_name}({self._left!r}, {self._right!r:.60})>"

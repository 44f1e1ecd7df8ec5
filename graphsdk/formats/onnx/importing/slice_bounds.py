"""Keeping the name of a size through a slice such as `positions[:, :seq]`.

ONNX cuts a slice short at the end of its tensor, so this one has the size min(seq, 512), which no type can say. But
models go on to add it to a tensor of the size `seq`, and fail if it is shorter. Then nothing is lost by demanding that
the slice is whole. So the import first assumes that of every such slice. If one turns out not to meet its size, the
import starts again, and leaves the size of that slice unknown.
"""

from collections.abc import Iterable

from graphsdk.builder import node_of
from graphsdk.ir import Node, Value, dims
from graphsdk.ops.define import Tensor


class SliceBounds:
    """The slices that are assumed to be whole. `unconfirmed` has the output names of those that may not be."""

    def __init__(self, unconfirmed: Iterable[str] = ()) -> None:
        self._unconfirmed = frozenset(unconfirmed)
        self._assumed: dict[Node, tuple[str, dims.Dim]] = {}

    def may_assume(self, output_name: str) -> bool:
        return output_name not in self._unconfirmed

    def assume(self, output_name: str, result: Tensor, size: dims.Dim) -> None:
        """Record a slice whose result has been given this size."""
        self._assumed[node_of(result)] = output_name, size

    def unconfirmed(self, nodes: Iterable[Node]) -> set[str]:
        """Return the names of the assumed slices that no element-wise node combines with a tensor of their size."""
        pending = set(self._assumed)
        if not pending:
            return set()
        sources: dict[Node, set[Node]] = {}  # the pending slices that each node is computed from
        for node in nodes:
            operands = [(value, sources[value.node] & pending) for value in node.operands]
            if node.traits.elementwise:
                independent = [value for value, slices in operands if not slices]
                for value, slices in operands:
                    pending -= {own for own in slices if _share_size(value, independent, self._assumed[own][1])}
            sources[node] = ({node} & pending).union(*(slices for _, slices in operands))
        return {self._assumed[node][0] for node in pending}


def _share_size(value: Value, others: Iterable[Value], size: dims.Dim) -> bool:
    """Whether broadcasting pairs a dimension of the value with one of another value, and both have this size."""
    for other in others:
        if (size, size) in zip(reversed(value.type.shape or ()), reversed(other.type.shape or ()), strict=False):
            return True
    return False

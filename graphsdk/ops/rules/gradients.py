"""What gradient rules share."""

from collections.abc import Mapping, Sequence
from typing import Any

from graphsdk import ops
from graphsdk.builder import GraphDraft
from graphsdk.ir import Node, dims
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import filled_like, shape_of, sum_all, sum_along

# By port name, in any float dtype, with a list for a dynamic port. A port that is left out gets no gradient.
Gradients = Mapping[str, Tensor | Sequence[Tensor] | None]
OutputGradients = Sequence[Tensor | None]


class Call:
    """The forward node, as a gradient rule sees it."""

    def __init__(self, draft: GraphDraft, node: Node) -> None:
        self.draft = draft
        self.node = node
        by_port = node.op.by_port([value and draft.tensor(value) for value in node.inputs])
        self.inputs: dict[str, Any] = dict(zip(node.op.port_numbers, by_port, strict=True))

    def again(self, **changes: Any) -> list[Tensor]:
        """Add the same operator once more, with these inputs and attributes changed, and return its outputs."""
        inputs = [changes.pop(port, tensor) for port, tensor in self.inputs.items()]
        return self.draft.add(self.node.op, inputs, {**self.node.attrs, **changes})


def sum_to(dx: Tensor, x: Tensor) -> Tensor:
    """Undo the broadcasting of x: sum a gradient of the broadcast shape down to x's shape."""
    total = sum_to_known_shape(dx, x.shape)
    return ops.reduce.SumToShape(dx, shape_of(x)) if total is None else total


def sum_to_known_shape(dx: Tensor, shape: dims.Shape | None) -> Tensor | None:
    """Sum dx down to a shape that broadcasts to its own, or return None if only the feeds tell what was repeated."""
    if shape == ():
        return dx if dx.shape == () else sum_all(dx)
    if shape is None or dx.shape is None:
        return None
    extra = len(dx.shape) - len(shape)
    pairs = list(zip(shape, dx.shape[extra:], strict=True))
    # A named size that differs from the result's may or may not turn out to be 1.
    if not all(dims.is_static(own) or own == broadcast != dims.UNKNOWN for own, broadcast in pairs):
        return None
    if extra:
        dx = ops.ReduceSum(dx, list(range(extra)))
    repeated = [dim for dim, (own, broadcast) in enumerate(pairs) if own == 1 and broadcast != 1]
    return sum_along(dx, repeated) if repeated else dx


def unbroadcast(gradients: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """Apply `sum_to` to the gradient of each input that is connected."""
    return {
        port: sum_to(gradients[port], x)
        for port, x in inputs.items()
        if x is not None and gradients.get(port) is not None
    }


def or_zero(dy: Tensor | None, y: Tensor) -> Tensor:
    """Return the gradient of an output, with zeros in place of None."""
    return filled_like(y, 0) if dy is None else dy


def or_zeros(dys: OutputGradients, ys: Sequence[Tensor]) -> list[Tensor]:
    return [or_zero(dy, y) for dy, y in zip(dys, ys, strict=True)]


def add_present(*terms: Tensor | None) -> Tensor | None:
    """Return the sum of the terms that are not None, or None if all are."""
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None

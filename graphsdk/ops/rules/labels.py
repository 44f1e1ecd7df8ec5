"""How sharding rules say where a node can be split. They label dimensions, as einsum does."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from graphsdk.builder import Replay, TensorHolder, value_of
from graphsdk.builder.literals import size_vector
from graphsdk.ir import Node, OpDef, TensorType, Value, dims
from graphsdk.ir.dims import Dim


class Label(NamedTuple):
    """One way to split a node: a dimension that runs through some of its inputs and outputs.

    A matrix product [m, k] x [k, n] has three labels: m, n, and k, whose parts must be summed.
    """

    # The dimension in each input that has it, by port. An absent input is ignored, and any other is needed whole.
    inputs: Mapping[str, int]
    # The dimension in each output, by index. With none, the ranks' results are partial, and `reduction` joins them.
    outputs: Mapping[int, int]
    # The number of pieces that cannot be split further, such as heads. For most labels it is the dimension's size.
    units: Dim
    reduction: Literal["sum", "max", "min"] | None = None
    # The position of an earlier label. This one is split exactly when that one is, as KV heads follow query heads.
    follows: int | None = None
    # Attributes that count along this dimension, with their whole counts. Each rank gets its share of them.
    counts: Mapping[str, int] = MappingProxyType({})


class Interval(NamedTuple):
    """A part of a dimension, in fractions of its size, so that it means the same for heads and for their columns."""

    start: Fraction
    stop: Fraction

    @property
    def share(self) -> Fraction:
        return self.stop - self.start

    def bounds(self, whole_size: Dim) -> tuple[int, int]:
        """Return where the part starts and stops in a dimension whose size is a number."""
        start, stop = (int(whole_size) * bound.numerator // bound.denominator for bound in self)
        return start, stop

    def size(self, whole_size: Dim) -> Dim:
        """Return the size of the part."""
        numerator, denominator = self.share.as_integer_ratio()
        return dims.from_element(dims.over(dims.times(dims.to_element(whole_size), numerator), denominator))


Cut = tuple[Label, Interval]  # a label that is split, and the part of it that one rank has
Slicing = tuple[int, Sequence[range]]  # a dimension, and the range of it that each output takes


class NodePart:
    """One rank's part of a node that is split. A `local_node` rule calls `add` to compute it."""

    def __init__(
        self,
        replay: Replay,
        add_like: Callable[..., Node],
        node: Node,
        inputs: Sequence[Value | None],
        cuts: Sequence[Cut],
        row_count: TensorHolder | None = None,
    ) -> None:
        """`add_like` is `replay.copy` or `replay.add_like`, and `inputs` are the rank's parts of the node's inputs.

        `row_count` is the size of the output's first dimension, if only the run can tell it.
        """
        self._row_count = row_count
        self.node = node
        self.cuts = cuts
        self._replay = replay
        self._add_like = add_like
        self.inputs = node.op.by_port([value and replay.tensor(value) for value in inputs])
        self.attrs = dict(node.attrs)
        for label, interval in cuts:
            self.attrs |= {name: interval.size(count) for name, count in label.counts.items()}

    @property
    def reduced_cuts(self) -> list[Cut]:
        """The cuts that make this rank's result partial."""
        return [(label, interval) for label, interval in self.cuts if label.reduction]

    def output_sizes(self) -> TensorHolder:
        """Add the shape of this rank's part of the first output, as a static input takes it."""
        sizes = list(shape(self.node.type))
        for label, interval in self.cuts:
            if 0 in label.outputs:
                dim = label.outputs[0]
                sizes[dim] = interval.size(sizes[dim])
        if self._row_count is None:
            return self._replay.sizes(sizes)
        return size_vector(self._replay.draft, [self._row_count, *sizes[1:]], is_exact=True)

    def add(self, **changes: Any) -> list[TensorHolder]:
        """Add the node on this rank's inputs, with these inputs and attributes changed, and return its outputs."""
        inputs = dict(zip(self.node.op.port_numbers, self.inputs, strict=True))
        return self.add_as(self.node.op, **{**inputs, **self.attrs, **changes})

    def add_as(self, op: OpDef, /, **arguments: Any) -> list[TensorHolder]:
        """Add a node of another operator in the node's place. Its inputs must all be given, as tensors."""
        tensors: list[TensorHolder | None] = []
        for port in op.ports:
            argument = arguments.pop(port.name)
            tensors += argument if port.dynamic else [argument]
        inputs = [None if tensor is None else value_of(tensor) for tensor in tensors]
        new = self._add_like(self.node, op=op, inputs=inputs, attrs=op.convert_attributes(arguments))
        return [self._replay.tensor(value) for value in new.outputs]


def shape(type: TensorType | None) -> dims.Shape:
    """Return the shape of a type that a sharding rule got. That of an absent input is empty."""
    return (type.shape or ()) if type else ()


def dims_except(type: TensorType, *axes: int) -> list[int]:
    """Return the dimensions of a type, without these axes."""
    rank = len(shape(type))
    left_out = {axis % rank for axis in axes}
    return [dim for dim in range(rank) if dim not in left_out]


def passing_through(node: Node, output_dims: Iterable[int], ports: Sequence[str] | None = None) -> Iterator[Label]:
    """Yield a label for each of these dimensions of the first output, which every output has in the same place.

    It also runs through the inputs at `ports`, by default all. Their dimensions line up with the output's from the
    end, and an input that has size 1 there is needed whole, since it broadcasts.
    """
    output_shape = shape(node.type)
    for dim in output_dims:
        from_end = len(output_shape) - dim
        inputs = {}
        for port in node.op.port_numbers if ports is None else ports:
            shapes = [shape(value.type) for value in node.input_list(port)]
            if shapes and all(len(own) >= from_end and own[-from_end] != 1 for own in shapes):
                inputs[port] = len(shapes[0]) - from_end
        yield Label(inputs, dict.fromkeys(range(len(node.types)), dim), output_shape[dim])


def unless_broadcast(node: Node, labels: Iterable[Label]) -> Iterator[Label]:
    """Yield the labels whose inputs all have the output's size. Any other size is a name that a feed may make 1."""
    for label in labels:
        size = shape(node.type)[label.outputs[0]]
        if all(shape(node.input(port).type)[dim] == size for port, dim in label.inputs.items()):
            yield label


def every_dimension(node: Node, y: TensorType) -> Iterator[Label]:
    """The sharding rule of an operator whose inputs are scalars or have the output's shape."""
    return passing_through(node, dims_except(y))


def never_split() -> Iterable[Label]:
    """The sharding rule of an operator that stays one whole node, although it has a decomposition."""
    return ()

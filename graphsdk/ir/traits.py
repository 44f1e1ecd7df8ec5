"""The facts that an operator declares about itself, so that no stage needs a list of operators' names."""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from graphsdk.ir.node import Node


class Role(enum.Enum):
    """The few operators that give a graph its structure have a role each. All the others compute."""

    COMPUTE = enum.auto()
    INPUT = enum.auto()
    CONSTANT = enum.auto()
    VARIABLE = enum.auto()
    ASSIGN = enum.auto()
    IF = enum.auto()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Collective:
    """How an operator communicates with the other ranks of the group that its attribute `group` names."""

    # Set for the two sides of a point-to-point transfer. Any other collective involves the whole group.
    direction: Literal["send", "receive"] | None = None
    # The values whose types must match on all ranks.
    payload: Literal["inputs", "first input", "outputs"] = "inputs"
    # Every rank of the group gets the same result.
    same_result: bool = False
    # That result is a reduction of what the ranks bring.
    all_reduces: bool = False
    # That result is what the ranks bring, joined along dimension 0.
    gathers: bool = False
    # It gathers the port x1 in that way, and multiplies the result by the rank's own x2. Its outputs are the product
    # and the gathered x1, which is empty unless the attribute `is_gather_out` is set.
    gathers_x1: bool = False
    # Each rank gets its own block of dimension 0 of a reduction.
    scatters: bool = False
    # It sends nothing, and gives the rank's place in the group or the group's size.
    tells: Literal["rank", "size"] | None = None
    # It does nothing but all-reduce its input, so several such nodes can share one message.
    can_batch: bool = False
    # The number of elements must divide by the number of ranks.
    equal_blocks: bool = False
    # The ports with the number of elements to send to each rank, and to receive from each.
    count_ports: tuple[str, str] | None = None


def linear_in(*port_sets: str | tuple[str, ...]) -> "Callable[[Node], Sequence[tuple[str, ...]]]":
    """Return the trait `linear_ports` of an operator whose sets of ports do not depend on the node's attributes."""
    as_tuples = [(ports,) if isinstance(ports, str) else ports for ports in port_sets]
    return lambda node: as_tuples


@dataclasses.dataclass(frozen=True, kw_only=True)
class Traits:
    """The keywords of `@operator`. Each default is the safe one: leaving a trait out never gives a wrong result."""

    # What it is.
    role: Role = Role.COMPUTE
    # Only graphsdk's transforms and builder add it, so `graphsdk.ops` does not export it.
    internal: bool = False
    collective: Collective | None = None
    # It draws random numbers from the stream that its attribute `stream` numbers.
    random: bool = False
    # Nothing is known of it but the types of its outputs, so it cannot run.
    opaque: bool = False

    # What it computes.
    # Each output element depends only on the elements at the same place in the inputs, which broadcast.
    elementwise: bool = False
    # Each output element is an element of the first input, perhaps in another dtype.
    copies_input: bool = False
    # It gives the elements of its first input in the same order, in another shape.
    reshapes: bool = False
    # The output is linear in the first input, and no other input holds data. `copies_input` implies this.
    linear: bool = False
    # Gives, for a node, the sets of ports in which its output is linear while the other inputs stay as they are.
    linear_ports: "Callable[[Node], Sequence[tuple[str, ...]]]" = lambda node: ()
    # For each output that is a sum, the ports whose values are terms of it, with either sign.
    addends: Mapping[int, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    # It cuts the port x into its outputs, along the dimension that this port names.
    cuts_along: str | None = None
    # It joins the values of the port x, along the dimension that this port names.
    joins_along: str | None = None
    # It is the cross-entropy of the ports features and labels, which `shard` can split by its classes.
    cross_entropy: bool = False
    # It adds up elements of its first input, and at most divides the sums by a count.
    sums_elements: bool = False
    # It does divide them, and so gives their mean.
    averages: bool = False
    # It looks up the entries of the port x that the port indices names, along the dimension that the port axis names.
    lookup: bool = False
    # The ports whose elements it normalizes or ranks, along each dimension that its sharding rule does not label. The
    # checker warns if such a dimension is split.
    whole_ports: tuple[str, ...] = ()
    # It is the matrix product of the ports x1 and x2, plus any `addends`.
    matmul: bool = False
    # It is the convolution of the port x by the port filter, plus any bias, with the attributes of Conv2D.
    convolution: bool = False
    # The attribute with its number of independent groups. With one group on each rank, that no longer shows a split.
    group_attribute: str | None = None
    # For any operator with a matrix product in it: the two attributes that transpose x1 and x2.
    transpose_flags: tuple[str, str] | None = None
    # For a product of another form, such as a convolution: the ports that hold weights. `shard` tries to split them.
    weight_ports: tuple[str, ...] = ()
    # Its port group_list assigns runs of rows to groups, such as experts, and each group has a matrix of its own.
    grouped: bool = False
    # It numbers or orders the rows of a batch for their experts. `shard` lets each rank do so with its own rows.
    routes_rows: bool = False
    # It is attention. `shard` finds a model's layers by it.
    attention: bool = False
    # It reads the shape of its input and none of its elements.
    reads_only_shape: bool = False
    # It gives the next values of a weight and of its two moments, which are its first three inputs.
    optimizer_step: bool = False

    # Gradients. An operator with none of these needs a gradient rule or a decomposition.
    # No gradient flows through it, as none does through an index or a comparison.
    stops_gradient: bool = False
    # It is a step function: a gradient flows through it, and is zero.
    zero_gradient: bool = False
    # `grad` refuses it, with this reason. A function gives the reason for one node, or None if that node is fine.
    no_gradient: "str | Callable[[Node], str | None] | None" = None

    # Number formats.
    # The port that can read a constant in a block format.
    packed_port: str | None = None
    # It only picks, compares, negates or moves its floats, so it works on fixed-point integers as they are.
    same_in_fixed_point: bool = False
    # It can saturate and must report that in every run, so it is never folded into a constant.
    saturates: bool = False

    # Memory.
    # On floats, its first output is new memory, never a view of an input.
    fresh_output: bool = False
    # It has a kernel that writes its output over one of its inputs.
    can_overwrite_input: bool = False
    # For each output that is the next value of some state, such as a KV cache, the port with the old value.
    updated_ports: Mapping[int, str] = dataclasses.field(default_factory=dict)

    @property
    def passes_gradient(self) -> bool:
        """Whether a small change of an input can change the output."""
        return not (self.stops_gradient or self.zero_gradient)

    @property
    def is_linear(self) -> bool:
        return self.linear or self.copies_input

    @property
    def named_ports(self) -> list[str]:
        """The ports that these traits mention, which the operator must have."""
        ports = [port for own in self.addends.values() for port in own]
        ports += self.updated_ports.values()
        ports += self.weight_ports
        ports += self.whole_ports
        if self.packed_port:
            ports.append(self.packed_port)
        if self.transpose_flags:
            ports += ["x1", "x2"]
        if self.collective and self.collective.count_ports:
            ports += self.collective.count_ports
        return ports

    @property
    def named_attributes(self) -> list[str]:
        """The attributes that these traits rely on, which the operator must have."""
        attributes = list(self.transpose_flags or ())
        if self.collective:
            attributes.append("group")
        if self.group_attribute:
            attributes.append(self.group_attribute)
        if self.random:
            attributes.append("stream")
        return attributes

"""Choosing the weights that a file leaves out, and the missing weights that stand for them.

The checker compares missing weights by their identities, which have the form `<family>[<member>]`. It takes two members
of one family to differ, and makes no guess about two families. So the weights whose contents have a known checksum form
one family, and those of each file without checksums form another.
"""

import hashlib
import math
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from graphsdk.formats import schema
from graphsdk.ir import ArrayWeight, FileWeight, Graph, MissingWeight, Node, Weight, dtypes
from graphsdk.ir.opdef import Effect, PortKind
from graphsdk.ir.weights.base import raw_bytes
from graphsdk.ir.weights.derived import Derived
from graphsdk.ir.weights.stacked import Stacked

_KNOWN_CONTENTS = "crc32"
_MAX_UNIFORM_BYTES = 64 << 10


class _Identity(NamedTuple):
    family: str
    member: object  # Its repr is the same in every process.


class OmittedWeights:
    """Finds the stand-ins for the weights of graphs that are saved together. It reads nothing from a weight's file."""

    def __init__(self) -> None:
        self._checksums: dict[Weight, int] = {}  # The ranks of a Program share many weights.

    def stand_ins(self, graph: Graph) -> dict[Node, MissingWeight]:
        """Return a missing weight for each constant and variable whose data is left out, also in branches."""
        return {node: self._stand_in(node) for node in _omitted_nodes(graph)}

    def _stand_in(self, node: Node) -> MissingWeight:
        weight = node.attrs["value"]
        if isinstance(weight, MissingWeight):
            return weight
        family, member = self._identity(node, weight)
        # The parts of a bias of zeros are equal, but must not look like copies of one weight.
        return MissingWeight(weight.dtype, weight.shape, f"{family}[{_digest((member, str(node.placement)))}]")

    def _identity(self, node: Node, weight: Weight) -> _Identity:
        if isinstance(weight, MissingWeight):
            return _Identity(weight.identity.partition("[")[0], weight.identity)
        if isinstance(weight, Derived):
            family, member = self._identity(node, weight.source)
            return _Identity(family, (type(weight).__name__, weight.settings, member))
        if isinstance(weight, Stacked):
            entries = [self._identity(node, entry) for entry in weight.entries]
            return _Identity(entries[0].family, entries)
        if isinstance(weight, FileWeight):
            return _identity_in_file(weight)
        # An optimiser's moments are zeros that take no memory until they are read.
        is_optimizer_state = node.is_variable and node.provenance.update_of is not None
        if isinstance(weight, ArrayWeight) and not is_optimizer_state:
            if weight not in self._checksums:  # `Weight.checksum` would be out of date for a torch parameter.
                self._checksums[weight] = zlib.crc32(raw_bytes(weight.read()))
            return _Identity(_KNOWN_CONTENTS, self._checksums[weight])
        # What remains, such as a rank's segments of a fused weight, is known by its name and its placement.
        return _Identity(_digest(node.name), None)


def _identity_in_file(weight: FileWeight) -> _Identity:
    stored = weight.stored
    if stored.crc32 is None:
        return _Identity(_digest(str(stored.path.absolute())), (stored.offset, weight.block))
    is_whole = weight.shape == stored.shape
    return _Identity(_KNOWN_CONTENTS, stored.crc32 if is_whole else (stored.crc32, weight.block))


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _omitted_nodes(graph: Graph) -> Iterator[Node]:
    is_split_by_hand = Effect.COMMUNICATION in graph.effect and not any(node.placement for node in graph.nodes)
    for node in graph.nodes:
        for branch in node.subgraphs.values():
            yield from _omitted_nodes(branch)
        is_weight = node.is_variable or (node.is_constant and _is_weight(graph, node))
        if is_weight and not (is_split_by_hand and _may_be_part_of_uniform_weight(node)):
            yield node


def _is_weight(graph: Graph, constant: Node) -> bool:
    """Tell a weight from a shape, a number, or a short table of indexes, flags or scales."""
    type = constant.type
    if type.known is not None:
        return False
    if constant.provenance.is_parameter or type.nbytes > schema.MAX_INLINE_BYTES or type.dtype in dtypes.BLOCKS:
        return True
    if math.prod(type.sizes) <= 1 or type.dtype is dtypes.BOOL:
        return False
    return any(_computes_with(reader, constant) for reader in graph.users[constant.outputs[0]])


def _computes_with(reader: Node | None, constant: Node) -> bool:
    """Return whether a reader takes a constant as data, and not as a setting. None stands for an output."""
    if reader is None or reader.is_if:
        return True
    traits = reader.traits
    data_ports = {*traits.weight_ports, *(port for ports in traits.addends.values() for port in ports)}
    ports = reader.op.port_of_each(len(reader.inputs))
    return any(
        value == constant.outputs[0] and (port.kind is PortKind.OPERAND or port.name in data_ports)
        for port, value in zip(ports, reader.inputs, strict=True)
    )


def _may_be_part_of_uniform_weight(node: Node) -> bool:
    """Return whether a node repeats one number, and nothing says whether the ranks hold copies of it or parts.

    Only the values tell the checker that the ranks' equal parts of a bias of zeros need not be copies.
    """
    weight = node.attrs["value"]
    is_declared = node.is_variable and (node.attrs["replicated"] or node.attrs["replicated_in"])
    is_small_array = isinstance(weight, ArrayWeight) and 0 < weight.nbytes <= _MAX_UNIFORM_BYTES
    if is_declared or not is_small_array or node.provenance.update_of is not None:
        return False
    array = weight.read()
    return array.size > 1 and bool((array == array.flat[0]).all())

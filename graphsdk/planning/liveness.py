"""Which memory each node of a graph takes and frees, if each tensor is freed at its last use.

A reshape, a transpose or a slice is a view of its input. An element-wise node writes over an input that nothing reads
afterwards. The next value of a variable takes the variable's own memory.
"""

import dataclasses
from collections.abc import Collection
from typing import NamedTuple

from graphsdk.analysis.linearity import first_input
from graphsdk.errors import SourceLocation
from graphsdk.ir import Graph, Node, Value
from graphsdk.planning.sizes import StaticTypes
from graphsdk.transforms.optimize.buffers import reusable_inputs, state_updated_in_place


class MemoryOrigin(NamedTuple):
    """What memory is counted under."""

    is_forward: bool
    op: str
    source: SourceLocation | None


class Change(NamedTuple):
    origin: MemoryOrigin
    nbytes: int  # negative if they are freed


@dataclasses.dataclass
class LiveBuffer:
    """The memory of one value and of its views."""

    nbytes: int
    owner: Node | None  # the node that allocates it; None for a weight or a variable
    last_reader: Node | None  # None if it lasts until the run ends

    def is_private_to(self, nodes: Collection[Node]) -> bool:
        return self.owner in nodes and self.last_reader in nodes


class Liveness:
    """The memory of a graph's inputs and computed values.

    Attributes:
        changes: What each node allocates and frees, in the order in which that happens.
        idle_nodes: The nodes that move no data, such as views and shapes.
        buffers: The memory behind each value.
    """

    def __init__(self, graph: Graph, types: StaticTypes) -> None:
        self.changes: dict[Node, list[Change]] = {node: [] for node in graph.nodes}
        self.idle_nodes: set[Node] = set()
        self._types = types
        self.buffers: dict[Value, LiveBuffer] = {}
        self._strided: set[Value] = set()  # the views whose elements do not lie in order
        self._updaters = set(state_updated_in_place(graph).values())
        for node in graph.nodes:
            self._visit(node)
        for value in (*graph.outputs, *(node.outputs[0] for node in graph.inputs)):
            self.buffers[value].last_reader = None
        self._note_changes(overwriting=set(reusable_inputs(graph)))

    def _visit(self, node: Node) -> None:
        is_known = bool(node.types) and node.type.known is not None
        if not (is_known or node.traits.reads_only_shape):
            for value in node.operands:
                self.buffers[value].last_reader = node
        only_holds_value = node.is_input or node.is_constant or node.is_variable or node.is_assign
        if is_known or only_holds_value or node.traits.reads_only_shape:
            self.idle_nodes.add(node)
        if self._is_view(node):
            self.idle_nodes.add(node)
            self._add_views(node)
            return
        for value in node.outputs:
            is_held_anyway = is_known or (only_holds_value and not node.is_input)
            updates_cache = node in self._updaters and value.index in node.traits.updated_ports
            owner = None if is_held_anyway or updates_cache or node.traits.optimizer_step else node
            self.buffers[value] = LiveBuffer(self._types[value].nbytes, owner, last_reader=node)

    def _is_view(self, node: Node) -> bool:
        traits = node.traits
        if traits.cuts_along:
            return True
        if not traits.copies_input or node.op.rules.decomposition:  # Tile, for one, writes its copies out.
            return False
        source = first_input(node)
        merges_dims = traits.reshapes and len(self._types[node.outputs[0]].sizes) < len(self._types[source].sizes)
        return source.type.dtype is node.type.dtype and not (merges_dims and source in self._strided)

    def _add_views(self, node: Node) -> None:
        source = node.input("x") if node.traits.cuts_along else first_input(node)
        for value in node.outputs:
            self.buffers[value] = self.buffers[source]
            takes_whole_rows = node.op.rules.slicing and self._types[value].sizes[1:] == self._types[source].sizes[1:]
            keeps_order = node.traits.reshapes or node.traits.elementwise or takes_whole_rows
            if source in self._strided or not keeps_order:
                self._strided.add(value)

    def _note_changes(self, overwriting: set[Node]) -> None:
        for buffer in {id(own): own for own in self.buffers.values()}.values():
            owner = buffer.owner
            if owner is None:
                continue
            origin = MemoryOrigin(owner.provenance.is_forward, owner.op.name, owner.source)
            self.changes[owner].append(Change(origin, buffer.nbytes))
            if buffer.last_reader is not None:
                self.changes[buffer.last_reader].append(Change(origin, -buffer.nbytes))
        for node, changes in self.changes.items():
            frees_first = node in overwriting
            changes.sort(key=lambda change: (change.nbytes < 0) != frees_first)

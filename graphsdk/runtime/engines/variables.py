"""The state that a rank keeps between runs."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from graphsdk.analysis.optimizers import THIS_GRAPH, state_owners
from graphsdk.errors import GraphError, RunError
from graphsdk.ir import Node, Placement, TensorType
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph
from graphsdk.runtime.engines.memory import aligned_copy
from graphsdk.runtime.first_values import ReleasableWeight

if TYPE_CHECKING:
    from torch import Tensor


class _VariableSlot:
    """Where one variable's value is kept."""

    def __init__(self) -> None:
        self.value: Array | Tensor | None = None  # None until the first read, and then as the last engine left it
        self.type: TensorType  # It is set with the first value.
        self.is_lost = False  # True after a run failed while it was updating the value in place
        self.split: Placement | None = None  # which part of the whole variable this is, according to `shard`


class Variables:
    """Holds the values of one rank's variables.

    A named variable is shared by all graphs, and an unnamed one belongs to its own graph. An optimiser's state is
    shared only by the graphs that have the same optimiser.
    """

    def __init__(self) -> None:
        self._shared: dict[Hashable, _VariableSlot] = {}
        self._first_owners: dict[str, str] = {}  # for each state variable's name, the first optimiser to use it
        self._slots: weakref.WeakKeyDictionary[Graph, dict[str, _VariableSlot]] = weakref.WeakKeyDictionary()
        # The nodes that were checked last, with their values. These stay valid until something is written.
        self._checked_nodes: Sequence[Node] | None = None
        self._checked_values: list[Array | Tensor] = []
        self._tensors: list[Tensor] | None = None
        self.addresses: set[int] = set()  # of the tensors that were read last
        self.write_count = 0  # While it stays the same, so does the memory of every variable.

    def _slots_of(self, graph: Graph) -> dict[str, _VariableSlot]:
        """Return the slot of each of the graph's variables, by node name."""
        if graph not in self._slots:
            owners = state_owners(graph)
            variables = (node for node in graph.nodes if node.is_variable)
            self._slots[graph] = {node.name: self._find_slot(node, owners.get(node.name)) for node in variables}
        return self._slots[graph]

    def _find_slot(self, node: Node, owner: str | None) -> _VariableSlot:
        name = node.attrs["shared_name"]
        if not name or owner == THIS_GRAPH:
            return _VariableSlot()
        # The first optimiser's state stays under its plain name, where a graph of the user's own can reach it.
        is_first = owner is None or self._first_owners.setdefault(name, owner) == owner
        return self._shared.setdefault(name if is_first else (name, owner), _VariableSlot())

    def check(self, graph: Graph, nodes: Sequence[Node]) -> None:
        """Give each variable its first value if it has none yet, and raise if one is not what its node declares."""
        if nodes is not self._checked_nodes:
            slots = self._slots_of(graph)
            self._checked_values = [_value_in(slots[node.name], node) for node in nodes]
            self._checked_nodes = nodes
            self._tensors = None

    def arrays(self, graph: Graph, nodes: Sequence[Node]) -> list[Array]:
        """Return the current values of these variables, as arrays that share their memory."""
        self.check(graph, nodes)
        return list(map(_as_array, self._checked_values))

    def tensors(self, graph: Graph, nodes: Sequence[Node]) -> list[Tensor]:
        """Return the current values of these variables, as tensors that share their memory."""
        self.check(graph, nodes)
        if self._tensors is None:
            from graphsdk.runtime.engines.tensors import address_of, to_tensor  # imports torch

            values = self._checked_values
            self._tensors = [to_tensor(value) if isinstance(value, np.ndarray) else value for value in values]
            self.addresses = set(map(address_of, self._tensors))
        return self._tensors

    def write(self, graph: Graph, node: Node, value: Array | Tensor | None) -> None:
        """Replace a variable's value by a contiguous one. None marks the variable as lost."""
        self.write_count += 1
        self._checked_nodes = self._tensors = None
        self._checked_values = []
        slot = self._slots_of(graph)[node.name]
        slot.value = value
        slot.is_lost = value is None


def _as_array(value: Array | Tensor) -> Array:
    if isinstance(value, np.ndarray):
        return value
    from graphsdk.runtime.engines.tensors import to_array  # imports torch, which has made this value

    return to_array(value)


def _value_in(slot: _VariableSlot, node: Node) -> Array | Tensor:
    """Return the slot's value, after checking that it is what this node declares."""
    if slot.is_lost:
        raise RunError(f"{node.label} was being updated in place when a run failed, so it is lost; make a new Session")
    first_value = node.attrs["value"]
    if slot.value is None:
        slot.value = aligned_copy(first_value.read())
        slot.type = node.type
    if isinstance(first_value, ReleasableWeight):  # A slot never goes back to its first value.
        first_value.release()
    held = slot.type
    _check_split(slot, node, is_same_shape=held.shape == node.type.shape)
    if held.shape != node.type.shape or held.dtype is not node.type.dtype:
        raise GraphError(
            f"{node.label} is {node.type}, but another graph made {node.attrs['shared_name']!r} {held}; rename one"
        )
    return slot.value


def _check_split(slot: _VariableSlot, node: Node, is_same_shape: bool) -> None:
    """Refuse a graph that splits the variable differently from the graph that made it.

    A graph that was not sharded is accepted if the shape fits, because it may be written for this rank's part.
    """
    own = node.placement
    held = slot.split
    are_both_split = bool(own and held)
    if own != held and (are_both_split or not is_same_shape):
        raise GraphError(
            f"{node.label} is held as another graph split it ({held or 'whole'}), not as this one does "
            f"({own or 'whole'}); shard this graph with like= the other Program, or rename one"
        )
    if own:
        slot.split = own

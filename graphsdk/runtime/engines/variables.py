"""The state that a rank keeps between runs."""

import weakref
from collections.abc import Hashable, Sequence

import torch

from graphsdk.analysis.optimizers import THIS_GRAPH, state_owners
from graphsdk.errors import GraphError, RunError
from graphsdk.ir import Node, Placement
from graphsdk.ir.graph import Graph
from graphsdk.runtime.engines.tensors import TORCH, address_of, to_tensor
from graphsdk.runtime.first_values import ReleasableWeight


class _VariableSlot:
    """Where one variable's value is kept."""

    def __init__(self) -> None:
        self.tensor: torch.Tensor | None = None  # None until the first read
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
        # The nodes and the result of the last read, which stay valid until something is written.
        self._last_read: tuple[Sequence[Node], list[torch.Tensor]] | None = None
        self.addresses: set[int] = set()  # of the tensors that were read last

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

    def read(self, graph: Graph, nodes: Sequence[Node]) -> list[torch.Tensor]:
        """Return the current values of these variables. The first read of a variable gives its initial value."""
        if self._last_read is not None and self._last_read[0] is nodes:
            return self._last_read[1]
        slots = self._slots_of(graph)
        tensors = [_value_in(slots[node.name], node) for node in nodes]
        self.addresses = set(map(address_of, tensors))
        self._last_read = nodes, tensors
        return tensors

    def write(self, graph: Graph, node: Node, tensor: torch.Tensor | None) -> None:
        """Replace a variable's value. None marks the variable as lost."""
        self._last_read = None
        slot = self._slots_of(graph)[node.name]
        slot.tensor = tensor
        slot.is_lost = tensor is None


def _value_in(slot: _VariableSlot, node: Node) -> torch.Tensor:
    """Return the slot's value, after checking that it is what this node declares."""
    if slot.is_lost:
        raise RunError(f"{node.label} was being updated in place when a run failed, so it is lost; make a new Session")
    first_value = node.attrs["value"]
    if slot.tensor is None:
        slot.tensor = to_tensor(first_value.read().copy())
    if isinstance(first_value, ReleasableWeight):  # A slot never goes back to its first value.
        first_value.release()
    tensor = slot.tensor
    _check_split(slot, node, is_same_shape=tensor.shape == node.type.shape)
    if tensor.shape != node.type.shape or tensor.dtype is not TORCH[node.type.dtype]:
        held = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
        raise GraphError(
            f"{node.label} is {node.type}, but another graph made {node.attrs['shared_name']!r} {held}; rename one"
        )
    return tensor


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

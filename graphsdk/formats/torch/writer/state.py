"""Deciding when each variable is overwritten.

In a graph, a variable reads as its old value for the whole run. The module keeps one tensor for it, and overwrites that
as early as nothing reads the old value any more, so that neither a KV cache nor an optimiser's state is ever copied.
"""

from collections.abc import Callable, Mapping

from graphsdk.ir import Graph, Node, Value
from graphsdk.ir.node import variable_of
from graphsdk.ops.optimizers import STATE_PORTS

_Aliases = dict[Value, frozenset[Node]]  # for each value, the variables whose memory it may share
_NONE: frozenset[Node] = frozenset()


def updated_ports(node: Node) -> Mapping[int, str]:
    """Return, for each output that is the next value of some state, the port with the old value."""
    return dict(enumerate(STATE_PORTS)) if node.traits.optimizer_step else node.traits.updated_ports


class StatePlan:
    """When the variables of a graph are overwritten.

    Attributes:
        in_place: The results, such as a Scatter's, that are written straight over their variable.
        at_once: The Assigns that copy their value where they stand.
        at_the_end: The Assigns that copy it when all else is done.
    """

    def __init__(self, graph: Graph) -> None:
        assigns: dict[Node, list[Node]] = {}
        for node in graph.nodes:
            if node.is_assign:
                assigns.setdefault(variable_of(node), []).append(node)
        self._old = _aliases(graph, assigns, lambda node: _gives_new_memory(node) or bool(updated_ports(node)))
        self._old_or_new = _aliases(graph, assigns, _gives_new_memory)
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._last_reads = {
            variable: position
            for position, values in enumerate([*map(_read_values, graph.nodes), graph.outputs])
            for value in values
            for variable in self._old.get(value, _NONE)
        }

        self.in_place: set[Value] = set()
        self.at_once: set[Node] = set()
        self.at_the_end: set[Node] = set()
        for variable, (*earlier, assign) in assigns.items():
            value = assign.input("value")
            port = updated_ports(value.node).get(value.index)
            updates_it = port is not None and value.node.input(port).node is variable
            if not earlier and updates_it and self._can_overwrite(variable, value.node, allowed_reads=1):
                self.in_place.add(value)
            elif self._can_overwrite(variable, assign, allowed_reads=0):
                self.at_once.add(assign)
            else:
                self.at_the_end.add(assign)

    def may_be_overwritten(self, value: Value) -> bool:
        """Whether a value may share the memory of a variable that this run or the next one changes."""
        return bool(self._old_or_new.get(value))

    def _can_overwrite(self, variable: Node, writer: Node, *, allowed_reads: int) -> bool:
        reads = sum(variable in self._old.get(value, _NONE) for value in _read_values(writer))
        return reads <= allowed_reads and self._last_reads.get(variable, 0) <= self._positions[writer]


def _read_values(node: Node) -> list[Value]:
    return [node.input("value")] if node.is_assign else list(node.operands)


def _gives_new_memory(node: Node) -> bool:
    traits = node.traits
    return traits.fresh_output or traits.lookup or traits.attention or traits.collective is not None


def _aliases(graph: Graph, variables: Mapping[Node, object], is_fresh: Callable[[Node], bool]) -> _Aliases:
    aliases: _Aliases = {}
    for node in graph.nodes:
        if node in variables:
            aliases[node.output(0)] = frozenset({node})
        elif not is_fresh(node):
            shared = _NONE.union(*(aliases.get(value, _NONE) for value in _read_values(node)))
            aliases.update(dict.fromkeys(node.outputs, shared))
    return aliases

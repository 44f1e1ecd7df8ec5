"""Which values are equal on all ranks of a group.

Values are numbered across all graphs, so that the same computation from the same sources gets the same
number. A value is equal within a group if every member has its number and nothing in it varies there.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from graphsdk.analysis.communication import communicates
from graphsdk.ir import Node, Value, Weight
from graphsdk.ir.graph import Graph
from graphsdk.ir.node import WORLD_GROUP
from graphsdk.ops.control import branches

SUMS = ("HcomAllReduce", "MatmulAllReduce")
SAME_ON_EVERY_MEMBER = (*SUMS, "HcomAllGather", "HcomBroadcast", "HcomRankSize")


class Fact(NamedTuple):
    number: int
    # The value is equal only among ranks that share all these groups. None: it can differ on every rank.
    scope: frozenset[str] | None
    reduction: Node | None = None  # an all-reduce that went into it


class Site(NamedTuple):
    """A communicating node, and the conditions that it runs under."""

    node: Node
    conditions: tuple[tuple[Node, Fact], ...]


class Variance:
    """The facts about one graph."""

    def __init__(self, graph: Graph, numbers: dict[Hashable, int], compare_weights: bool) -> None:
        self.facts: dict[Value, Fact] = {}
        self.sites: list[Site] = []  # in the order of the graph's trace
        self.users: dict[Value, list[Node | None]] = {}
        self.numbers: set[int] = set()
        self._numbers = numbers
        self._compare_weights = compare_weights
        self._collectives: dict[str, int] = {}
        self._visit(graph, None, ())

    def _fact(self, key: Hashable, parts: Sequence[Fact] = ()) -> Fact:
        number = self._numbers.setdefault((key, *(part.number for part in parts)), len(self._numbers))
        self.numbers.add(number)
        scope: frozenset[str] | None = frozenset()
        for part in parts:
            scope = None if scope is None or part.scope is None else scope | part.scope
        return Fact(number, scope, next((part.reduction for part in parts if part.reduction), None))

    def _visit(
        self, graph: Graph, arguments: list[Fact] | None, conditions: tuple[tuple[Node, Fact], ...]
    ) -> list[Fact]:
        for node in graph.nodes:
            for value, fact in zip(node.outputs, self._outputs(node, arguments, conditions), strict=False):
                self.facts[value] = fact if value.type.ints is None else self._fact(value.type)
        self.users.update(graph.users)
        return [self.facts[value] for value in graph.outputs]

    def _outputs(
        self, node: Node, arguments: list[Fact] | None, conditions: tuple[tuple[Node, Fact], ...]
    ) -> list[Fact]:
        op, inputs = node.op.name, [self.facts[value] for value in node.operands]
        if op == "Data" and arguments is not None:
            return [arguments[node.attrs["index"]]]
        if op in ("Data", "Variable"):
            fact = self._fact((op, node.name))
            groups = node.attrs.get("replicated_in")
            return [fact if node.attrs["replicated"] else fact._replace(scope=groups and frozenset(groups[:1]))]
        if node.subgraphs:
            type = node.operands[0].type
            condition = self._fact(("is empty", 0 in type.sizes)) if type.shape and type.is_static else inputs[0]
            inner = (*conditions, (node, condition))
            results = [self._visit(branch, inputs[1:], inner) for branch in branches(node).values()]
            return [self._fact(op, [condition, *pair]) for pair in zip(*results, strict=True)]
        if communicates(node):
            self.sites.append(Site(node, conditions))
            group = node.attrs["group"]
            count = self._collectives[group] = self._collectives.get(group, 0) + (op in SAME_ON_EVERY_MEMBER)
            scope = frozenset({group} - {WORLD_GROUP}) if op in SAME_ON_EVERY_MEMBER else None
            numbers = [self._fact((op, group, count, value.index)).number for value in node.outputs]
            return [Fact(number, scope, node if op in SUMS else None) for number in numbers]
        key = (
            op,
            node.placement,
            tuple(value is None for value in node.inputs),
            *map(self._attribute, node.attrs.values()),
        )
        return [self._fact((key, value.index), inputs) for value in node.outputs]

    def _attribute(self, value: Any) -> Hashable:
        if isinstance(value, Weight) and self._compare_weights:
            return value.fingerprint
        return value  # type: ignore[no-any-return]

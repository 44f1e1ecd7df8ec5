"""Which value of the reference each value of the ranks is, if any.

Values are matched by their numbers, so the two sides need not have the same names or nodes.
"""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from graphsdk.comparison.combinations import Combination, Combined, combinations
from graphsdk.comparison.expected import Expected
from graphsdk.comparison.stages import ranks_of_stage
from graphsdk.ir import Node, PortKind, Value
from graphsdk.ir.dtypes import BLOCKS, Array
from graphsdk.ir.graph import Graph
from graphsdk.ir.node import RankSets
from graphsdk.ops import linalg

Results = Mapping[Value, Array]  # of one rank's run


def readable(values: Iterable[Value]) -> list[Value]:
    """Return the values that a run can give, which are all but the weights in a block format."""
    return [value for value in values if value.type.dtype not in BLOCKS]


def data_inputs(node: Node) -> dict[int, Value]:
    """Return the inputs of a node that a run can give and that are no shapes or axes, by their positions."""
    pairs = enumerate(zip(node.op.port_of_each(len(node.inputs)), node.inputs, strict=True))
    data = {index: value for index, (port, value) in pairs if value and port.kind is not PortKind.STATIC}
    return {index: value for index, value in data.items() if value.type.dtype not in BLOCKS}


def computed_from_feeds(graph: Graph) -> set[Node]:
    nodes = set(graph.inputs)
    for node in graph.nodes:
        reads_feeds = any(value.node in nodes for value in node.operands) and not node.traits.reads_only_shape
        if reads_feeds or node.direction == "receive":
            nodes.add(node)
    return nodes


class Match(NamedTuple):
    """A combination of the ranks' arrays, and a value of the reference that it is or might be."""

    combination: Combination
    expected: Expected

    @property
    def how(self) -> Combined:
        return self.combination.how


class Matches:
    """Matches the values of one rank's graph, together with their counterparts on the other ranks.

    Attributes:
        graph: That rank's graph.
        reference: The single-device graph.
        expected: The reference's values.
        tolerance: How many times the reference's rounding error a match may be off.
        from_feeds: The graph's nodes whose values depend on the feeds.
    """

    def __init__(
        self,
        reference: Graph,
        expected: Mapping[Value, Expected],
        graphs: Sequence[Graph],
        results: Sequence[Results],
        *,
        rank: int,
        tolerance: float,
    ) -> None:
        self.graph = graphs[rank]
        self.reference = reference
        self.expected = expected
        self.tolerance = tolerance
        self.from_feeds = computed_from_feeds(self.graph)
        self._results = results
        self._groups: dict[str, RankSets] = {}
        for graph in graphs:  # Each rank may declare only its own set of a group.
            for name, rank_sets in graph.groups.items():
                self._groups[name] = tuple(dict.fromkeys((*self._groups.get(name, ()), *rank_sets)))
        self._counterparts = _counterparts(self.graph, {own: graphs[own] for own in ranks_of_stage(graphs, rank)})
        # The latest values come first, so that an addend which counts too often is measured against the value that
        # already holds it once.
        self._expected_by_shape: dict[tuple[int, ...], list[Expected]] = {}
        for own in reversed(list(_with_bare_products(expected))):
            self._expected_by_shape.setdefault(own.exact.shape, []).append(own)
        self._matches: dict[Value, list[Match]] = {}

    def arrays(self, value: Value) -> dict[int, Array]:
        """Return what each rank computed for a value."""
        nodes = self._counterparts[value.node]
        return {rank: self._results[rank][node.outputs[value.index]] for rank, node in nodes.items()}

    def nodes(self, node: Node) -> Mapping[int, Node]:
        """Return a node's counterpart on each rank that has one."""
        return self._counterparts[node]

    def group_sizes(self) -> set[int]:
        return {len(self._results), *(len(ranks) for rank_sets in self._groups.values() for ranks in rank_sets)}

    def candidates(self, value: Value) -> list[Match]:
        """Return each way to put a value together, with each value of the reference that has the same shape."""
        return [
            Match(combination, expected)
            for combination in combinations(self.arrays(value), self._groups)
            for expected in self._expected_by_shape.get(combination.shape, ())
        ]

    def all(self, value: Value) -> list[Match]:
        """Return the matches of a value. A copy in the reference makes a second one."""
        if value not in self._matches:
            candidates = [] if value.type.dtype in BLOCKS else self.candidates(value)
            found = [own for own in candidates if own.combination.matches(own.expected, self.tolerance)]
            self._matches[value] = [own for own in found if _is_no_coincidence(value, own)]
        return self._matches[value]

    def first(self, value: Value) -> Match | None:
        return next(iter(self.all(value)), None)

    def has_right_data(self, node: Node) -> bool:
        """Return whether a node reads a value that depends on the feeds and is the reference's."""
        return any(value.node in self.from_feeds and self.first(value) for value in data_inputs(node).values())

    def readers_in_reference(self, node: Node) -> list[Node]:
        """Return the reference's nodes that read the same data as this node does, at the same ports."""
        fed = {index: value for index, value in data_inputs(node).items() if value.node in self.from_feeds}
        matched = {index: {own.expected.value for own in self.all(value)} - {None} for index, value in fed.items()}
        first = next(iter(matched.values()), set())
        readers = {reader for value in first if value for reader in self.reference.users[value]}
        return [
            reader
            for reader in (self.reference.nodes if readers else ())
            if reader in readers and len(reader.inputs) == len(node.inputs)
            if all(reader.inputs[index] in values for index, values in matched.items())
        ]


def _is_no_coincidence(value: Value, match: Match) -> bool:
    """Integers, masks and round numbers are often equal by chance. They count only from the same operator."""
    if match.expected.is_distinctive():
        return True
    source = match.expected.value
    is_computed_alike = source is not None and (source.node.op is value.node.op or not value.node.inputs)
    is_moved = value.node.traits.copies_input or value.node.traits.collective or value.node.op.rules.slicing
    return not match.how.is_partial and (is_computed_alike or bool(is_moved and value.type.shape))


def _with_bare_products(expected: Mapping[Value, Expected]) -> Iterator[Expected]:
    """Yield the reference's values, and each product before its bias too, which ranks must add after their sum."""
    for value, own in expected.items():
        if value.node.traits.matmul and (bias := linalg.bias_of(value.node)):
            yield own._replace(
                label=f"{own.label} without its bias", exact=own.exact - expected[bias].exact, value=None
            )
        yield own


def _counterparts(searched: Graph, graphs: Mapping[int, Graph]) -> dict[Node, dict[int, Node]]:
    """Pair a graph's nodes with each rank's, by operator and source line. Names shift if a rank has an extra node."""

    def keys_of(graph: Graph) -> list[object]:
        return [(node.op, node.source, len(node.types)) for node in graph.nodes]

    searched_keys = keys_of(searched)
    counterparts: dict[Node, dict[int, Node]] = {}
    for rank, graph in graphs.items():
        keys = keys_of(graph)
        if keys == searched_keys:
            blocks = [difflib.Match(0, 0, len(keys))]
        else:
            blocks = difflib.SequenceMatcher(a=searched_keys, b=keys, autojunk=False).get_matching_blocks()
        for searched_start, start, length in blocks:
            for offset in range(length):
                counterparts.setdefault(searched.nodes[searched_start + offset], {})[rank] = graph.nodes[start + offset]
    return counterparts

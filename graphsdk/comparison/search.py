"""Walking back from a wrong output to the node where the ranks first went wrong, and saying how.

Values are matched with the reference's by their numbers, so the two sides need not have the same names or nodes.
"""

import difflib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graphsdk.comparison.matching import (
    Combination,
    Combined,
    Expected,
    combinations,
    describe_miscount,
    describe_swapped_shards,
    rms,
)
from graphsdk.errors import name_ranks
from graphsdk.ir import Node, Value
from graphsdk.ir.dtypes import BLOCKS, Array
from graphsdk.ir.graph import Graph
from graphsdk.ops import linalg

Results = Mapping[Value, Array]  # of one rank's run


def readable(values: Iterable[Value]) -> list[Value]:
    """Return the values that a run can give, which are all but the weights in a block format."""
    return [value for value in values if value.type.dtype not in BLOCKS]


class _PossibleMatch(NamedTuple):
    """A combination of the ranks' arrays, and a value of the reference that it might be."""

    combination: Combination
    expected: Expected


class FaultSearch:
    """One search, over all the values that the reference and the ranks have computed."""

    def __init__(
        self, expected: Mapping[Value, Expected], graphs: Sequence[Graph], results: Sequence[Results], tolerance: float
    ) -> None:
        self._graphs = graphs
        self._results = results
        self._tolerance = tolerance
        self._groups = list(dict.fromkeys(rank_sets for graph in graphs for rank_sets in graph.groups.values()))
        # The latest values come first, so that an addend which counts too often is measured against the value that
        # already holds it once.
        self._expected_by_shape: dict[tuple[int, ...], list[Expected]] = {}
        for own in reversed(list(_with_bare_products(expected))):
            self._expected_by_shape.setdefault(own.exact.shape, []).append(own)
        # The rest is about the graph that is searched, which is that of the first rank with a wrong output.
        self._counterparts: dict[Node, dict[int, Node]] = {}  # each node's counterpart on each rank that has one
        self._all_reduced: set[Value] = set()
        self._matches: dict[Value, _PossibleMatch | None] = {}

    def find(self, outputs: Mapping[int, Value], expected: Expected) -> tuple[Node, str]:
        """Return the node to blame for a wrong output, and the cause. `outputs` has that output for each rank."""
        arrays = {rank: self._results[rank][value].astype(np.float64) for rank, value in outputs.items()}
        rank = self._first_wrong_rank(arrays, expected)
        graph = self._graphs[rank]
        output = outputs[rank]
        match = self._first_match(arrays)
        if match is not None and match.combination.how is Combined.SUMMED:
            return output.node, _describe_partial_output(output, match.expected)

        self._counterparts = _counterparts(graph, self._graphs)
        self._all_reduced = _all_reduced_values(graph)
        suspects = self._suspects(output)
        from_feeds = _computed_from_feeds(graph)
        for node in graph.nodes:
            for value in node.outputs:
                if value not in suspects:
                    continue
                # Other nodes only prepare constants, such as a bias that is scaled on purpose, or run on some ranks
                # only. The reference need not have their values.
                is_on_all_ranks = len(self._counterparts[node]) == len(outputs)
                if is_on_all_ranks and any(own.node in from_feeds and self._match(own) for own in node.operands):
                    return node, self._describe(value)
                if swapped := self._describe_swapped_shards(value):
                    return node, swapped
        candidates = [_PossibleMatch(combination, expected) for combination in combinations(arrays)]
        return output.node, self._describe_nearest(output, candidates)

    def _first_wrong_rank(self, arrays: Mapping[int, Array], expected: Expected) -> int:
        for rank, array in arrays.items():
            if not Combination(Combined.WHOLE, [array]).matches(expected, self._tolerance):
                return rank
        return next(iter(arrays))

    def _suspects(self, output: Value) -> set[Value]:
        """Return the wrong values that lead to the output. One that leads only to right values is not to blame."""
        suspects = set()
        pending = [output]
        while pending:
            value = pending.pop()
            if value not in suspects and self._match(value) is None:
                suspects.add(value)
                pending += readable(value.node.operands)
        return suspects

    def _arrays(self, value: Value) -> dict[int, Array]:
        """Return what each rank computed for a value of the searched graph."""
        nodes = self._counterparts[value.node]
        return {rank: self._results[rank][node.outputs[value.index]] for rank, node in nodes.items()}

    def _candidates(self, arrays: Mapping[int, Array]) -> list[_PossibleMatch]:
        return [
            _PossibleMatch(combination, expected)
            for combination in combinations(arrays, self._groups)
            for expected in self._expected_by_shape.get(combination.shape, ())
        ]

    def _first_match(self, arrays: Mapping[int, Array]) -> _PossibleMatch | None:
        for candidate in self._candidates(arrays):
            if candidate.combination.matches(candidate.expected, self._tolerance):
                return candidate
        return None

    def _match(self, value: Value) -> _PossibleMatch | None:
        """Return which value of the reference this one is, and in what way, or None if it is none of them."""
        if value.type.dtype in BLOCKS:
            return None
        if value not in self._matches:
            self._matches[value] = self._first_match(self._arrays(value))
        return self._matches[value]

    def _describe(self, value: Value) -> str:
        """Say how a value is wrong, where its node has an input that is right."""
        addends = {}
        for operand in value.node.operands:
            match = self._match(operand)
            if match is None:
                continue
            if match.combination.how is Combined.SUMMED and value not in self._all_reduced:
                return (
                    f"its input {operand.node.label} is only a partial sum of the reference's "
                    f"{match.expected.label}; an all-reduce is missing before this node"
                )
            if match.combination.how is Combined.WHOLE:
                addends[_before_casts(operand).name] = match.combination.arrays[0]
        candidates = self._candidates(self._arrays(value))
        for combination, expected in candidates:
            swapped = describe_swapped_shards(combination, expected, self._tolerance)
            cause = swapped or describe_miscount(combination, expected, self._tolerance, addends)
            if cause:
                return cause
        return self._describe_nearest(value, candidates) + _describe_weights(value.node)

    def _describe_swapped_shards(self, value: Value) -> str | None:
        for combination, expected in self._candidates(self._arrays(value)):
            if cause := describe_swapped_shards(combination, expected, self._tolerance):
                return cause
        return None

    def _describe_nearest(self, value: Value, candidates: Sequence[_PossibleMatch]) -> str:
        """Say what can be said of a wrong value that fits no known mistake."""
        arrays = self._arrays(value)
        not_finite = [rank for rank, array in arrays.items() if not np.isfinite(array).all()]
        if not_finite:
            return f"it holds inf or NaN on {name_ranks(not_finite)}"
        fitting = [own for own in candidates if own.combination.shape == own.expected.exact.shape]
        if not fitting:
            shape = next(iter(arrays.values())).shape
            return f"its shape {list(shape)} fits no value of the reference"
        combination, expected = min(fitting, key=_relative_error)
        return (
            f"{combination.how.value}, it is nearest to the reference's {expected.label}, with an rms error "
            f"of {combination.rms_error(expected):.1e} where rounding explains {expected.rms_rounding:.1e}"
        )


def _with_bare_products(expected: Mapping[Value, Expected]) -> Iterator[Expected]:
    """Yield the reference's values, and each product before its bias too, which ranks must add after their sum."""
    for value, own in expected.items():
        bias = linalg.bias_of(value.node) if value.node.traits.matmul else None
        if bias is not None:
            yield own._replace(label=f"{own.label} without its bias", exact=own.exact - expected[bias].exact)
        yield own


def _relative_error(candidate: _PossibleMatch) -> float:
    return candidate.combination.rms_error(candidate.expected) / (rms(candidate.expected.exact) or 1)


def _describe_weights(node: Node) -> str:
    """Name the matrices that a node reads. In a deep model, only they tell in which layer the node is."""
    weights = [value.node for value in node.operands if value.node.is_constant or value.node.is_variable]
    names = [repr(weight.name) for weight in weights if len(weight.type.sizes) > 1]
    return f"; it reads {' and '.join(names)}" if names else ""


def _describe_partial_output(output: Value, expected: Expected) -> str:
    cause = f"it is only a partial sum of the reference's {expected.label}; an all-reduce is missing"
    if not output.node.provenance.is_forward:
        cause += ". If it is the gradient of a variable that the ranks share, create that with replicated=True"
    return cause


def _counterparts(searched: Graph, graphs: Sequence[Graph]) -> dict[Node, dict[int, Node]]:
    """Pair a graph's nodes with each rank's, by operator and source line. Names shift if a rank has an extra node."""

    def keys_of(graph: Graph) -> list[object]:
        return [(node.op, node.source, len(node.types)) for node in graph.nodes]

    searched_keys = keys_of(searched)
    counterparts: dict[Node, dict[int, Node]] = {}
    for rank, graph in enumerate(graphs):
        keys = keys_of(graph)
        if keys == searched_keys:
            blocks = [difflib.Match(0, 0, len(keys))]
        else:
            blocks = difflib.SequenceMatcher(a=searched_keys, b=keys, autojunk=False).get_matching_blocks()
        for searched_start, start, length in blocks:
            for offset in range(length):
                counterparts.setdefault(searched.nodes[searched_start + offset], {})[rank] = graph.nodes[start + offset]
    return counterparts


def _all_reduced_values(graph: Graph) -> set[Value]:
    """Return the values that go into an all-reduce, directly or after being copied, reshaped or added to."""
    values: set[Value] = set()
    for node in reversed(graph.nodes):
        traits = node.traits
        is_plain_all_reduce = traits.collective is not None and traits.collective.can_batch
        keeps_partial_sums = traits.copies_input or (traits.elementwise and bool(traits.addends))
        if is_plain_all_reduce or (keeps_partial_sums and node.outputs[0] in values):
            values.update(node.operands)
    return values


def _computed_from_feeds(graph: Graph) -> set[Node]:
    nodes = set(graph.inputs)
    for node in graph.nodes:
        if any(value.node in nodes for value in node.operands):
            nodes.add(node)
    return nodes


def _before_casts(value: Value) -> Node:
    """Return the node that made a value, looking through nodes such as Cast and Identity that only pass it on."""
    node = value.node
    while node.traits.elementwise and node.traits.copies_input:
        node = node.input(node.op.ports[0].name).node
    return node

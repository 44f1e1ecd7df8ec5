"""The causes that the checker can name once a run has shown how the inputs are split."""

from collections.abc import Mapping, Sequence

import numpy as np

from graphsdk.analysis.layouts.alignment import JointValue
from graphsdk.analysis.layouts.axes import Axis
from graphsdk.analysis.layouts.facts import ONLY_REPLICATED, any_split
from graphsdk.analysis.layouts.solver import Layouts
from graphsdk.checker.check import locate_findings
from graphsdk.comparison.causes import RootCause
from graphsdk.comparison.expected import Expected
from graphsdk.comparison.matches import Results
from graphsdk.ir import Node, Value
from graphsdk.ir.graph import Graph
from graphsdk.ir.layout import PARTIAL_SUM, UNKNOWN, split


class InferredCauses:
    """The checker's findings, those that the user silenced too, by the nodes that they concern."""

    def __init__(self, graphs: Sequence[Graph], results: Sequence[Results], expected: Mapping[Value, Expected]) -> None:
        self._sources_by_rank = [
            {node.name: own[node.outputs[0]] for node in graph.nodes if node.is_input or node.is_variable}
            for graph, own in zip(graphs, results, strict=True)
        ]
        self._whole_shapes = {
            value.node.name: own.exact.shape for value, own in expected.items() if not value.node.inputs
        }
        # The checker sees composite operators decomposed, with inner nodes such as "Mish_0/Tanh_0".
        self._nodes = {(node.name, node.source): node for graph in reversed(graphs) for node in graph.nodes}
        self._causes: dict[tuple[str, object], RootCause] = {}
        for found, nodes in locate_findings(graphs, observer=self._observe):
            own_nodes = [own for own in map(self._undecomposed, nodes) if own is not None]
            for node in own_nodes:
                cause = RootCause(found.code, own_nodes[0], found.message, found.remedy, found.evidence)
                self._causes.setdefault((node.name, node.source), cause)

    def at(self, node: Node) -> RootCause | None:
        return self._causes.get((node.name, node.source))

    def _undecomposed(self, node: Node) -> Node | None:
        name = node.name
        while name and (name, node.source) not in self._nodes:
            name = name.rpartition("/")[0]
        return self._nodes.get((name, node.source))

    def _observe(self, joint: JointValue, axis: Axis) -> Layouts | None:
        """Return the layouts that fit the ranks' arrays for an input or a variable, or None if they tell nothing."""
        node = joint.node
        if node.is_constant or any(node.name not in self._sources_by_rank[rank] for rank in axis.ranks):
            return None
        first, *others = (self._sources_by_rank[rank][node.name] for rank in axis.ranks)
        whole = self._whole_shapes.get(node.name)
        splits = any_split(joint)
        if whole is not None and len(whole) == first.ndim:
            splits = frozenset(split(dim) for dim, size in enumerate(whole) if size != first.shape[dim])
        if all(np.array_equal(first, other) for other in others):
            is_uniform = first.size > 0 and bool((first == first.flat[0]).all())  # Its parts would be equal too.
            return ONLY_REPLICATED | splits if is_uniform else ONLY_REPLICATED
        if node.is_variable:
            return None
        is_part_of_known_whole = bool(splits) and whole is not None and len(whole) == first.ndim
        return splits if is_part_of_known_whole else splits | {PARTIAL_SUM, UNKNOWN}

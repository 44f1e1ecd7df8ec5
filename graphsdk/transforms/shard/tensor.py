"""Preparing a graph to be split, and planning the axes along which the planner is free to choose."""

from collections.abc import Callable, Collection, Mapping, Sequence

from graphsdk.analysis.labels import NodeLabel, has_sharding_rule
from graphsdk.ir import Graph, Node, Value
from graphsdk.transforms.decompose import decompose
from graphsdk.transforms.shard.fused import Fusion, find_fusions
from graphsdk.transforms.shard.hints import AxisHints, Hints, hints_by_axis
from graphsdk.transforms.shard.indexed_segments import with_indexed_segments_as_splits
from graphsdk.transforms.shard.planner import Planner
from graphsdk.transforms.shard.splits import AxisPlan
from graphsdk.transforms.shard.unfuse import unfuse
from graphsdk.transforms.shard.vocabulary import labels_of_classes, labels_of_segments


def named_variables(graph: Graph) -> dict[str, Value]:
    variables = (node for node in graph.nodes if node.is_variable)
    return {node.attrs["shared_name"]: node.outputs[0] for node in variables if node.attrs["shared_name"]}


def prepared_for_splitting(
    graph: Graph,
    hints: Hints,
    sizes: Mapping[str, int],
    fused_names: Collection[str],
    is_kept: Callable[[Node], bool] | None = None,
) -> Graph:
    """Decompose the nodes that have no sharding rule, unless `is_kept` says so, and take fused constants apart."""
    if all(size == 1 for size in sizes.values()):
        return graph

    def is_decomposed(node: Node) -> bool:
        return _is_split_as_decomposition(node, hints) and not (is_kept and is_kept(node))

    graph = decompose(graph, is_decomposed, where_possible=True)
    graph = with_indexed_segments_as_splits(graph, _hinted_values(graph, hints))
    hinted = _hinted_values(graph, hints)
    of_variables = _fusions_of_variables(graph, hints_by_axis(graph, hints, sizes), fused_names)
    return unfuse(graph, _weight_nodes(graph), hinted | {fusion.fused for fusion in of_variables.values()})


def _hinted_values(graph: Graph, hints: Hints) -> set[Value]:
    return {graph.values_by_name[name] for name in hints if name in graph.values_by_name}


def plan_tensor_axes(
    graph: Graph,
    labels: Mapping[Node, list[NodeLabel]],
    sizes: Mapping[str, int],
    hints: Mapping[str, AxisHints],
    fused_names: Collection[str],
    other_plans: Sequence[AxisPlan] = (),
) -> dict[str, AxisPlan]:
    """Return the plan of each axis that has more than one rank. None splits what one of `other_plans` does."""
    all_labels = {node: labels[node] + labels_of_classes(node) + labels_of_segments(node) for node in graph.nodes}
    fusions = _fusions_of_variables(graph, hints, fused_names)
    for node, fusion in fusions.items():
        all_labels[node].append(fusion.label())
    weight_nodes = _weight_nodes(graph)
    plans: dict[str, AxisPlan] = {}
    for axis in sorted(sizes, key=lambda axis: not hints[axis]):  # Axes with hints choose first.
        if sizes[axis] > 1:
            planner = Planner(graph, all_labels, fusions, weight_nodes, sizes[axis], hints[axis])
            plans[axis] = planner.plan([*other_plans, *plans.values()])
    return plans


def _fusions_of_variables(
    graph: Graph, hints: Mapping[str, AxisHints], fused_names: Collection[str]
) -> dict[Node, Fusion]:
    """A hint asks for plain slices of a dimension, except that of a variable which `like` splits by segments."""
    fused = {value for name, value in named_variables(graph).items() if name in fused_names}
    hinted = {(value, dim) for own in hints.values() for value, dim in own.items() if dim is not None}
    return find_fusions(graph, kept_plain={(value, dim) for value, dim in hinted if value not in fused})


def _is_split_as_decomposition(node: Node, hints: Hints) -> bool:
    """Return whether a node is replaced by its decomposition in order to be split.

    A decomposition keeps the name of a single output only, so a node stays whole if a hint names one of several.
    """
    has_hint = node.name in hints or any(value.name in hints for value in node.outputs)
    return not has_sharding_rule(node) and (len(node.types) == 1 or not has_hint)


def _weight_nodes(graph: Graph) -> set[Node]:
    """Return the weights, and the nodes that compute from weights alone."""
    found: set[Node] = set()
    for node in graph.nodes:
        if not node.is_input and all(value.node in found for value in node.operands):
            found.add(node)
    return found

"""`shard`, which checks its arguments, prepares the graph, plans each axis, and writes each rank's graph."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from graphsdk.analysis.labels import has_sharding_rule, labels_of
from graphsdk.builder import remove_dead_nodes
from graphsdk.errors import ConfigError, GraphError, suggestion
from graphsdk.ir import Effect, Node, Value
from graphsdk.ir.graph import Graph, Program, plan_of
from graphsdk.ir.node import WORLD_GROUP, RankSets
from graphsdk.ir.placement import WHOLE
from graphsdk.ir.plan import ShardPlan
from graphsdk.topology.table import checked_nproc
from graphsdk.transforms.decompose import decompose
from graphsdk.transforms.shard.emit import RankWriter
from graphsdk.transforms.shard.fused import Fusion, find_fusions
from graphsdk.transforms.shard.mesh import MeshAxis
from graphsdk.transforms.shard.planner import Planner
from graphsdk.transforms.shard.splits import AxisPlan
from graphsdk.transforms.shard.unfuse import unfuse
from graphsdk.transforms.shard.vocabulary import labels_of_classes

Hint = int | Literal["replicated"]
Hints = Mapping[str, Hint | Mapping[str, Hint]]


def shard(
    graph: Graph,
    nproc: int | None = None,
    *,
    mesh: Mapping[str, int] | None = None,
    hints: Hints | None = None,
    like: Program | None = None,
) -> Program:
    """Split a single-device graph over ranks. Each rank takes the graph's feeds whole, and gives its outputs whole.

    Args:
        graph: A graph with no collectives.
        nproc: The number of ranks. It can be left out if `mesh` or `like` is given.
        mesh: The sizes of several axes by name, such as {"dp": 2, "tp": 4}. The last axis is on neighbouring ranks,
            and each axis becomes a group.
        hints: For some values by name, the dimension to split, or "replicated". On a mesh, a hint is a dict by axis,
            such as {"x": {"dp": 0}}.
        like: Another Program from `shard`. This one takes its mesh, and splits the variables of the same names in
            the same way, so that the two can share them.

    Returns:
        A Program with one graph for each rank. Print it to see what was split and why each collective is there.

    Raises:
        ConfigError: The number of ranks, the mesh, a hint or `like` is not valid.
        GraphError: The graph already communicates, or a hint cannot be followed.
    """
    _check_arguments(graph, hints)
    if like is not None:
        mesh, hints = _mesh_and_hints_like(like, graph, mesh, hints or {})
    sizes = _axis_sizes(nproc, mesh)
    prepared, axes = _plan_axes(graph, sizes, hints or {}, _fused_in(like))
    writers = [RankWriter(prepared, axes, rank) for rank in range(math.prod(sizes.values()))]
    first = writers[0]
    plan = ShardPlan(
        mesh=sizes,
        variable_dims=_variable_dims(prepared, axes, first),
        weight_sources=first.weight_sources,
        reasons=first.reasons,
    )
    return Program([writer.graph for writer in writers], plan)


def shard_for_rank(graph: Graph, nproc: int, rank: int) -> Graph:
    """Return `shard(graph, nproc).graphs[rank]`, without doing the work for the other ranks."""
    _check_arguments(graph, None)
    prepared, axes = _plan_axes(graph, _axis_sizes(nproc, None), {})
    return RankWriter(prepared, axes, rank).graph


def _check_arguments(graph: Graph, hints: Hints | None) -> None:
    if not isinstance(graph, Graph):
        raise GraphError(f"shard takes one Graph; got {graph!r:.60}")
    for node in graph.nodes:
        if Effect.COMMUNICATION in node.effect:
            raise GraphError(f"the graph already communicates, at {node.label}; shard takes a single-device graph")
    for node in graph.nodes:
        if node.provenance.declared_layouts:
            raise GraphError(
                f"{node.label} has a layout=, which describes a rank's graph; shard takes a single-device graph, so "
                "leave it out, and ask for a split with hints="
            )
    if not isinstance(hints or {}, Mapping):
        raise ConfigError(f"hints must be a dict by name, such as {{'x': 0}}; got {hints!r:.60}")
    for name in hints or {}:
        _hinted_value(graph, name)


def _named_variables(graph: Graph) -> dict[str, Value]:
    variables = (node for node in graph.nodes if node.is_variable)
    return {node.attrs["shared_name"]: node.outputs[0] for node in variables if node.attrs["shared_name"]}


def _variable_dims(graph: Graph, axes: Sequence[MeshAxis], writer: RankWriter) -> dict[str, dict[str, int | None]]:
    """Return the dimension of each named variable that each axis splits."""
    found: dict[str, dict[str, int | None]] = {}
    for name, value in _named_variables(graph).items():
        found[name] = dict.fromkeys(axis.group for axis in axes)
        for number, split in writer.layouts[value].items():
            found[name][axes[number].group] = split.dim
    return found


def _mesh_and_hints_like(
    like: Program, graph: Graph, mesh: Mapping[str, int] | None, hints: Hints
) -> tuple[Mapping[str, int], Hints]:
    """Return the mesh of `like`, and the hints with one added for each variable that the two share."""
    plan = plan_of(like) if isinstance(like, Program) else None
    if plan is None:
        raise ConfigError(f"like must be a Program as shard gave it; got {like!r:.60}")
    if mesh not in (None, plan.mesh):
        raise ConfigError(f"like has the mesh {plan.mesh}, not {mesh}; leave mesh out")
    all_hints = dict(hints)
    for name, value in _named_variables(remove_dead_nodes(graph)).items():
        if name in plan.variable_dims:
            by_axis = plan.variable_dims[name]
            all_hints[value.node.name] = {axis: "replicated" if dim is None else dim for axis, dim in by_axis.items()}
    return plan.mesh, all_hints


def _fused_in(program: Program | None) -> set[str]:
    """Return the names of the variables that a Program splits by segments."""
    variables = [node for node in program.graphs[0].nodes if node.is_variable and node.placement] if program else []
    return {
        node.attrs["shared_name"]
        for node in variables
        if any(len(split.segments) > 1 for split in (node.placement or WHOLE).splits)
    }


def _plan_axes(
    graph: Graph, sizes: Mapping[str, int], hints: Hints, fused_names: Collection[str] = ()
) -> tuple[Graph, list[MeshAxis]]:
    """Return the graph in the form that is split, and the plan of each axis that has more than one rank."""
    graph = remove_dead_nodes(graph)
    if math.prod(sizes.values()) > 1:
        graph = decompose(graph, lambda node: _is_split_as_decomposition(node, hints), where_possible=True)
        hinted = {graph.values_by_name[name] for name in hints if name in graph.values_by_name}
        of_variables = _fusions_of_variables(graph, _hints_by_axis(graph, hints, sizes), fused_names)
        graph = unfuse(graph, _weight_nodes(graph), hinted | {fusion.fused for fusion in of_variables.values()})
    hints_by_axis = _hints_by_axis(graph, hints, sizes)
    labels = {node: labels_of(node) + labels_of_classes(node) for node in graph.nodes}
    fusions = _fusions_of_variables(graph, hints_by_axis, fused_names)
    for node, fusion in fusions.items():
        labels[node].append(fusion.label())
    weight_nodes = _weight_nodes(graph)
    plans: dict[str, AxisPlan] = {}
    for axis in sorted(sizes, key=lambda axis: not hints_by_axis[axis]):  # Axes with hints choose first.
        if sizes[axis] > 1:
            planner = Planner(graph, labels, fusions, weight_nodes, sizes[axis], hints_by_axis[axis])
            plans[axis] = planner.plan(plans.values())
    return graph, [MeshAxis(axis, _ranks_along(axis, sizes), plans[axis]) for axis in sizes if axis in plans]


def _fusions_of_variables(
    graph: Graph, hints_by_axis: Mapping[str, Mapping[Value, int | None]], fused_names: Collection[str]
) -> dict[Node, Fusion]:
    """A hint asks for plain slices of a dimension, except that of a variable which `like` splits by segments."""
    fused = {value for name, value in _named_variables(graph).items() if name in fused_names}
    hinted = {(value, dim) for own in hints_by_axis.values() for value, dim in own.items() if dim is not None}
    return find_fusions(graph, kept_plain={(value, dim) for value, dim in hinted if value not in fused})


def _ranks_along(axis: str, sizes: Mapping[str, int]) -> RankSets:
    """Return the sets of ranks whose places in the mesh differ only along this axis."""
    grid = np.arange(math.prod(sizes.values())).reshape(list(sizes.values()))
    rows = np.moveaxis(grid, list(sizes).index(axis), -1).reshape(-1, sizes[axis])
    return tuple(map(tuple, rows.tolist()))


def _is_split_as_decomposition(node: Node, hints: Hints) -> bool:
    """Return whether a node is replaced by its decomposition in order to be split.

    A decomposition keeps the name of a single output only, so a node stays whole if a hint names one of several.
    """
    has_hint = node.name in hints or any(value.name in hints for value in node.outputs)
    return not has_sharding_rule(node) and (len(node.types) == 1 or not has_hint)


def _axis_sizes(nproc: int | None, mesh: Mapping[str, int] | None) -> dict[str, int]:
    """Return the checked mesh. Without one, all ranks lie along a single axis."""
    if mesh is None:
        if nproc is None:
            raise ConfigError("shard needs the number of ranks; pass nproc= or mesh=")
        return {WORLD_GROUP: checked_nproc(nproc)}
    has_sizes = isinstance(mesh, Mapping) and all(isinstance(size, int) and size > 0 for size in mesh.values())
    if not has_sizes or not mesh:
        raise ConfigError(f"mesh must map names to sizes, as {{'dp': 2, 'tp': 4}} does; got {mesh!r:.60}")
    total = checked_nproc(math.prod(mesh.values()))
    if nproc not in (None, total):
        raise ConfigError(f"the mesh {dict(mesh)} has {total} ranks, but nproc is {nproc}")
    if mesh.get(WORLD_GROUP, total) not in (1, total):
        raise ConfigError(
            f"the mesh's axis {WORLD_GROUP!r} has {mesh[WORLD_GROUP]} ranks, but the group of that name has all "
            f"{total}; give the axis another name, such as 'tp'"
        )
    return dict(mesh)


def _weight_nodes(graph: Graph) -> set[Node]:
    """Return the weights, and the nodes that compute from weights alone."""
    found: set[Node] = set()
    for node in graph.nodes:
        if not node.is_input and all(value.node in found for value in node.operands):
            found.add(node)
    return found


def _hinted_value(graph: Graph, name: str) -> Value:
    values = graph.values_by_name
    if name not in values:
        raise GraphError(
            f"there is a hint for {name!r}, but the graph has no such value in use{suggestion(name, values)}"
        )
    return values[name]


def _hints_by_axis(graph: Graph, hints: Hints, sizes: Mapping[str, int]) -> dict[str, dict[Value, int | None]]:
    """Check the hints, and return for each axis the dimension of each hinted value, or None for replicated."""
    by_axis: dict[str, dict[Value, int | None]] = {axis: {} for axis in sizes}
    for name, hint in hints.items():
        value = _hinted_value(graph, name)
        dim_count = len(value.type.shape or ())
        if not isinstance(hint, Mapping) and hint != "replicated" and len(sizes) > 1:
            raise ConfigError(
                f"on a mesh, the hint for {name!r} must name its axis, as {{{next(iter(sizes))!r}: {hint!r}}} does"
            )
        entries: Mapping[str, Any] = hint if isinstance(hint, Mapping) else dict.fromkeys(sizes, hint)
        for axis, dim in entries.items():
            if axis not in sizes:
                raise ConfigError(f"the hint for {name!r} names the axis {axis!r}, which the mesh lacks")
            is_dimension = type(dim) is int and -dim_count <= dim < dim_count
            if not is_dimension and dim != "replicated":
                raise ConfigError(f"the hint for {name!r} is {dim!r}; give 'replicated' or a dimension of {value.type}")
            by_axis[axis][value] = dim % dim_count if is_dimension else None
        split_dims = [own[value] for own in by_axis.values() if own.get(value) is not None]
        if len(set(split_dims)) < len(split_dims):
            raise ConfigError(f"the hint for {name!r} splits one dimension along two axes of the mesh; use one")
    return by_axis

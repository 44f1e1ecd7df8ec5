"""`shard`: checking what it is asked, and running its steps."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from graphsdk.analysis.communication import communicates
from graphsdk.builder import remove_dead_nodes
from graphsdk.errors import ConfigError, GraphError, suggestion
from graphsdk.ir import Node, Value
from graphsdk.ir.graph import Graph, Program
from graphsdk.ir.node import WORLD_GROUP
from graphsdk.topology.table import checked_nproc
from graphsdk.transforms.decompose import decompose
from graphsdk.transforms.shard.emit import Axis, RankWriter
from graphsdk.transforms.shard.labels import has_sharding_rule, labels_of
from graphsdk.transforms.shard.planner import AxisPlan, Planner
from graphsdk.transforms.shard.report import describe
from graphsdk.transforms.shard.unfuse import unfuse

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
    """Split a single-device graph over ranks. Each takes the graph's feeds whole, and gives its outputs whole.

    `hints` pins values by name, to "replicated" or to the dimension to split. `mesh` names several axes, as
    {"dp": 2, "tp": 4} does, with the last on neighbouring ranks; a hint is then a dict by axis. `like` is another
    Program, whose mesh and whose split of the variables of the same names this one takes, so that they can be shared.
    """
    if like is not None and isinstance(graph, Graph):
        mesh, hints = _following(like, graph, mesh, hints)
    prepared, axes, size = plan(graph, nproc, mesh, hints)
    writers = [RankWriter(prepared, axes, rank) for rank in range(size)]
    program, layouts = Program([writer.graph for writer in writers], describe(prepared, writers)), writers[0].layouts
    program._placement = (
        _mesh(nproc, mesh),
        {
            name: {axis.group: layouts[value].get(at, ["replicated"])[0] for at, axis in enumerate(axes)}
            for name, value in _named_variables(prepared).items()
        },
    )
    return program


def _named_variables(graph: Graph) -> dict[str, Value]:
    return {node.attrs["shared_name"]: node.outputs[0] for node in graph.nodes if node.attrs.get("shared_name")}


def _following(
    like: Program, graph: Graph, mesh: Mapping[str, int] | None, hints: Hints | None
) -> tuple[dict[str, int], Hints]:
    if not isinstance(like, Program) or like._placement is None:
        raise ConfigError(f"like must be a Program as shard gave it; got {like!r:.60}")
    sizes, placed = like._placement
    if mesh not in (None, sizes):
        raise ConfigError(f"like has the mesh {sizes}, not {mesh}; leave mesh out")
    shared = _named_variables(remove_dead_nodes(graph))
    pins: Hints = {value.node.name: placed[name] for name, value in shared.items() if name in placed}
    return sizes, {**hints, **pins} if isinstance(hints, Mapping) else hints or pins


def shard_for_rank(graph: Graph, nproc: int, rank: int) -> Graph:
    """`shard(graph, nproc).graphs[rank]`, without the work for the other ranks."""
    prepared, axes, _ = plan(graph, nproc, None, None)
    return RankWriter(prepared, axes, rank).graph


def plan(
    graph: Graph, nproc: int | None, mesh: Mapping[str, int] | None, hints: Hints | None
) -> tuple[Graph, list[Axis], int]:
    if not isinstance(graph, Graph):
        raise GraphError(f"shard takes one Graph; got {graph!r:.60}")
    if node := next(filter(communicates, graph.nodes), None):
        raise GraphError(f"the graph already communicates, at {node.label}; shard takes a single-device graph")
    sizes = _mesh(nproc, mesh)
    if not isinstance(hints or {}, Mapping):
        raise ConfigError(f"hints must be a dict by name, such as {{'x': 0}}; got {hints!r:.60}")
    for name in hints or {}:
        _value(graph, name)
    graph = remove_dead_nodes(graph)
    if math.prod(sizes.values()) > 1:
        graph = decompose(graph, lambda node: _is_split_as_decomposition(node, hints or {}), where_possible=True)
        pinned = {graph.values_by_name[name] for name in hints or {} if name in graph.values_by_name}
        graph = unfuse(graph, _constant_nodes(graph), pinned)
    by_axis = _hints_by_axis(graph, hints or {}, sizes)
    labels, constant = {node: labels_of(node) for node in graph.nodes}, _constant_nodes(graph)
    plans: dict[str, AxisPlan] = {}
    for name in sorted(sizes, key=lambda name: not by_axis[name]):  # Axes with hints choose first.
        if sizes[name] > 1:
            plans[name] = Planner(graph, labels, constant, sizes[name], by_axis[name]).plan(plans.values())
    grid = np.arange(math.prod(sizes.values())).reshape(list(sizes.values()))
    axes = [
        Axis(name, tuple(map(tuple, np.moveaxis(grid, at, -1).reshape(-1, sizes[name]).tolist())), plans[name])
        for at, name in enumerate(sizes)
        if name in plans
    ]
    return graph, axes, grid.size


def _is_split_as_decomposition(node: Node, hints: Hints) -> bool:
    """A decomposition keeps the name of a single output only, so a node stays whole if a hint names one of several."""
    has_hint = node.name in hints or any(value.name in hints for value in node.outputs)
    return not has_sharding_rule(node) and (len(node.types) == 1 or not has_hint)


def _mesh(nproc: int | None, mesh: Mapping[str, int] | None) -> dict[str, int]:
    if mesh is None:
        if nproc is None:
            raise ConfigError("say how many ranks, with nproc=")
        return {WORLD_GROUP: checked_nproc(nproc)}
    if not isinstance(mesh, Mapping) or not mesh or not all(isinstance(n, int) and n > 0 for n in mesh.values()):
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


def _constant_nodes(graph: Graph) -> set[Node]:
    """Weights, and what is computed from weights alone."""
    constant = set()
    for node in graph.nodes:
        if not node.is_input and all(value.node in constant for value in node.operands):
            constant.add(node)
    return constant


def _value(graph: Graph, name: str) -> Value:
    values = graph.values_by_name
    if name not in values:
        raise GraphError(
            f"there is a hint for {name!r}, but the graph has no such value in use{suggestion(name, values)}"
        )
    return values[name]


def _hints_by_axis(graph: Graph, hints: Hints, sizes: Mapping[str, int]) -> dict[str, dict[Value, int | None]]:
    by_axis: dict[str, dict[Value, int | None]] = {name: {} for name in sizes}
    for name, hint in hints.items():
        value = _value(graph, name)
        rank = len(value.type.shape or ())
        if not isinstance(hint, Mapping) and hint != "replicated" and len(sizes) > 1:
            raise ConfigError(
                f"on a mesh, the hint for {name!r} must name its axis, as {{{next(iter(sizes))!r}: {hint!r}}} does"
            )
        entries: Mapping[str, Any] = hint if isinstance(hint, Mapping) else dict.fromkeys(sizes, hint)
        for axis, dim in entries.items():
            if axis not in sizes:
                raise ConfigError(f"the hint for {name!r} names the axis {axis!r}, which the mesh lacks")
            if dim != "replicated" and not (type(dim) is int and -rank <= dim < rank):
                raise ConfigError(f"the hint for {name!r} is {dim!r}; give 'replicated' or a dimension of {value.type}")
            by_axis[axis][value] = None if dim == "replicated" else dim % rank
        split = [own[value] for own in by_axis.values() if own.get(value) is not None]
        if len(set(split)) < len(split):
            raise ConfigError(f"the hint for {name!r} splits one dimension along two axes of the mesh; use one")
    return by_axis

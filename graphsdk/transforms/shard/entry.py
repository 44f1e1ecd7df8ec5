"""`shard`, which checks its arguments, plans each axis, and writes each rank's graph."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from graphsdk.analysis.labels import labels_of
from graphsdk.builder import remove_dead_nodes
from graphsdk.errors import ConfigError, GraphError
from graphsdk.ir import Effect
from graphsdk.ir.graph import Graph, Program, plan_of
from graphsdk.ir.node import WORLD_GROUP
from graphsdk.ir.placement import WHOLE
from graphsdk.ir.plan import ShardPlan
from graphsdk.topology.table import checked_nproc
from graphsdk.transforms.shard.emit import RankWriter
from graphsdk.transforms.shard.hints import Hints, hinted_value, hints_by_axis
from graphsdk.transforms.shard.late_sums import delayed_values
from graphsdk.transforms.shard.mesh import MeshAxis, ranks_along
from graphsdk.transforms.shard.schemes.driver import SchemePlan
from graphsdk.transforms.shard.schemes.settings import Recompute, Scheme
from graphsdk.transforms.shard.tensor import named_variables, plan_tensor_axes, prepared_for_splitting

_DECIDE_WHERE_VARIABLES_LIE = ("tp", "pp", "dp", "ep", "zero", "chunks")


def shard(
    graph: Graph,
    nproc: int | None = None,
    *,
    tp: int = 1,
    pp: int = 1,
    dp: int = 1,
    ep: int = 1,
    sequence_parallel: bool = False,
    zero: int = 0,
    microbatches: int = 1,
    recompute: Recompute | None = None,
    chunks: int = 1,
    cuts: Sequence[str] | None = None,
    fp16_sums: bool = False,
    mesh: Mapping[str, int] | None = None,
    hints: Hints | None = None,
    like: Program | None = None,
) -> Program:
    """Split a single-device graph over ranks. Each rank takes the graph's feeds whole, and gives its outputs whole.

    Either name the schemes, which gives tp * pp * dp * ep ranks, or give `nproc` or `mesh` and let it choose.

    Args:
        graph: A graph with no collectives.
        nproc: The number of ranks. Alone, it splits the weights as `tp` does.
        tp: Tensor parallelism: the number of ranks over which each layer's weights are split.
        pp: Pipeline parallelism: the number of stages, each of which has some of the layers.
        dp: Data parallelism: the number of ranks over which dimension 0 of the batch is split.
        ep: Expert parallelism: the number of ranks over which the experts are spread. They split the batch too.
        sequence_parallel: Whether the `tp` ranks split norms, dropout and residuals by the sequence.
        zero: What the ranks that split the batch hold only a slice of: with 1 the optimiser's state, with 2 the
            gradients too, and with 3 the weights too.
        microbatches: The number of parts of the batch that run one after another. Their gradients are added up.
        recompute: What the backward pass computes again and does not keep: "full" for each layer, or "attention".
        chunks: The number of separate runs of layers on each stage. More than 1 interleaves the stages.
        cuts: The names of the nodes after which the pipeline is cut. By default, the work is balanced.
        fp16_sums: Whether the ranks' parts of an fp16 product are sent and added in fp16, as cluster frameworks do.
            By default they are in fp32, at twice the traffic, because a part can overflow where the whole does not.
        mesh: The sizes of several axes by name, such as {"dp": 2, "tp": 4}. The last axis is on neighbouring ranks,
            and each axis becomes a group.
        hints: For some values by name, the dimension to split, or "replicated". With several axes, a hint is a dict by
            axis, such as {"x": {"dp": 0}}.
        like: Another Program from `shard`. This one takes its ranks, and splits the variables of the same names in
            the same way, so that the two can share them.

    Returns:
        A Program with one graph for each rank. Print it to see what was split and why each collective is there.

    Raises:
        ConfigError: An argument is not valid, or two of them contradict each other.
        GraphError: The graph already communicates, or a scheme or a hint cannot be applied to it.
    """
    _check_arguments(graph, hints)
    graph = remove_dead_nodes(graph)
    sizes = {"tp": tp, "pp": pp, "dp": dp, "ep": ep, "zero": zero, "microbatches": microbatches, "chunks": chunks}
    options = {"sequence_parallel": sequence_parallel, "recompute": recompute, "cuts": cuts, "fp16_sums": fp16_sums}
    keywords: dict[str, Any] = {**sizes, **options}
    like_keywords = None if like is None else _plan_to_follow(like).keywords
    scheme = Scheme(**keywords if like_keywords is None else _keywords_like(like_keywords, keywords))
    if like_keywords is None and not scheme.keywords() and (nproc, mesh, like) != (None, None, None):
        return _shard_on_mesh(graph, nproc, mesh, hints or {}, like)
    if like_keywords is None and like is not None:
        raise ConfigError(f"like was split by nproc or mesh, so {next(iter(scheme.keywords()))} cannot be added to it")
    if mesh is not None:
        raise ConfigError("mesh cannot be combined with tp, pp, dp, ep or their options; leave mesh out")
    if nproc not in (None, scheme.rank_count):
        raise ConfigError(
            f"nproc is {nproc}, but tp * pp * dp * ep is {scheme.rank_count}; leave nproc out, and give those four"
        )
    return _shard_by_scheme(graph, scheme, hints or {}, like)


def shard_for_ranks(graph: Graph, scheme: Scheme, ranks: Sequence[int]) -> list[Graph]:
    """Return some ranks' graphs of what `shard` gives for a scheme, without writing the other pipelines."""
    pipeline_of = functools.cache(SchemePlan(single_device_graph(graph), scheme, {}).write)
    places = (divmod(rank, scheme.rank_count // scheme.pp) for rank in ranks)
    return [pipeline_of(first_rank).graphs[stage] for stage, first_rank in places]


def single_device_graph(graph: Graph) -> Graph:
    """Return the graph as a SchemePlan takes it, or raise the error that `shard` has for it."""
    _check_arguments(graph, None)
    return remove_dead_nodes(graph)


def _shard_by_scheme(graph: Graph, scheme: Scheme, hints: Hints, like: Program | None) -> Program:
    like_plan = None if like is None else _plan_to_follow(like)
    if like_plan is not None and scheme.tp > 1:
        hints = _hints_like(like_plan, graph, hints, ["tp"])
    planned = SchemePlan(graph, scheme, hints, _fused_in(like), like_plan.chunk_variables if like_plan else ())
    pipelines = [planned.write(first_rank) for first_rank in range(scheme.rank_count // scheme.pp)]
    first = pipelines[0]
    plan = ShardPlan(
        mesh={axis: size for axis, size in scheme.mesh.items() if size > 1},
        variable_dims=_variable_dims(planned.graph, planned.axes, first.writer),
        weight_sources=first.writer.weight_sources,
        reasons=first.reasons,
        keywords=scheme.keywords(),
        chunk_variables=planned.chunk_variables,
    )
    program = Program([pipeline.graphs[stage] for stage in range(scheme.pp) for pipeline in pipelines], plan)
    if like is not None:
        _check_same_variables(program, like)
    return program


def _shard_on_mesh(
    graph: Graph, nproc: int | None, mesh: Mapping[str, int] | None, hints: Hints, like: Program | None
) -> Program:
    if like is not None:
        like_plan = _plan_to_follow(like)
        if mesh not in (None, like_plan.mesh):
            raise ConfigError(f"like has the mesh {like_plan.mesh}, not {mesh}; leave mesh out")
        mesh, hints = like_plan.mesh, _hints_like(like_plan, graph, hints, like_plan.mesh)
    sizes = _axis_sizes(nproc, mesh)
    fused_names = _fused_in(like)
    graph = prepared_for_splitting(graph, hints, sizes, fused_names)
    labels = {node: labels_of(node) for node in graph.nodes}
    plans = plan_tensor_axes(graph, labels, sizes, hints_by_axis(graph, hints, sizes), fused_names)
    axes = [MeshAxis(axis, ranks_along([axis], sizes), plans[axis]) for axis in sizes if axis in plans]
    delayed = delayed_values(graph, axes, {})
    writers = [RankWriter(graph, axes, rank, delayed) for rank in range(math.prod(sizes.values()))]
    first = writers[0]
    plan = ShardPlan(
        mesh=sizes,
        variable_dims=_variable_dims(graph, axes, first),
        weight_sources=first.weight_sources,
        reasons=[first.reasons],
    )
    return Program([writer.graph for writer in writers], plan)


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
        hinted_value(graph, name)


def _variable_dims(graph: Graph, axes: Sequence[MeshAxis], writer: RankWriter) -> dict[str, dict[str, int | None]]:
    """Return the dimension of each named variable that each axis splits."""
    found: dict[str, dict[str, int | None]] = {}
    for name, value in named_variables(graph).items():
        found[name] = dict.fromkeys(axis.group for axis in axes)
        for number, split in writer.layouts[value].items():
            found[name][axes[number].group] = split.dim
    return found


def _plan_to_follow(like: Program) -> ShardPlan:
    plan = plan_of(like) if isinstance(like, Program) else None
    if plan is None:
        raise ConfigError(f"like must be a Program as shard gave it; got {like!r:.60}")
    return plan


def _keywords_like(other: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the given keywords, with those of another Program that decide where the variables lie."""
    keywords = dict(given)
    for name in _DECIDE_WHERE_VARIABLES_LIE:
        default = getattr(Scheme, name)
        keywords[name] = other.get(name, default)
        if given[name] not in (default, keywords[name]):
            raise ConfigError(f"like has {name}={keywords[name]}, not {given[name]}; leave {name} out")
    return keywords


def _hints_like(plan: ShardPlan, graph: Graph, hints: Hints, axes: Collection[str]) -> Hints:
    """Return the hints, with one added for each variable that the graph shares with a Program."""
    all_hints = dict(hints)
    for name, value in named_variables(graph).items():
        if name in plan.variable_dims:
            by_axis = {axis: dim for axis, dim in plan.variable_dims[name].items() if axis in axes}
            all_hints[value.node.name] = {axis: "replicated" if dim is None else dim for axis, dim in by_axis.items()}
    return all_hints


def _check_same_variables(program: Program, like: Program) -> None:
    """Refuse a Program in which a rank would read a part of a shared variable that it does not have in `like`."""
    shared = {name for graph in like.graphs for name in named_variables(graph)}
    for rank, (graph, other) in enumerate(zip(program.graphs, like.graphs, strict=True)):
        held = {name: set((value.node.placement or WHOLE).splits) for name, value in named_variables(other).items()}
        for name, value in named_variables(graph).items():
            if name in shared and set((value.node.placement or WHOLE).splits) != held.get(name):
                raise GraphError(
                    f"rank {rank} would need a part of the variable {name!r} that it does not hold in like; give both "
                    "Programs cuts= and hints= that place it alike"
                )


def _fused_in(program: Program | None) -> set[str]:
    """Return the names of the variables that a Program splits by segments."""
    graphs = program.graphs if program else []
    variables = [node for graph in graphs for node in graph.nodes if node.is_variable and node.placement]
    return {
        node.attrs["shared_name"]
        for node in variables
        if any(len(split.segments) > 1 for split in (node.placement or WHOLE).splits)
    }


def _axis_sizes(nproc: int | None, mesh: Mapping[str, int] | None) -> dict[str, int]:
    """Return the checked mesh. Without one, all ranks lie along a single axis."""
    if mesh is None:
        return {WORLD_GROUP: checked_nproc(1 if nproc is None else nproc)}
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

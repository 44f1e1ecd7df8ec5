"""`estimate`, which checks its arguments and chooses how the ranks' work is counted."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from graphsdk.checker.check import check_ranks
from graphsdk.checker.findings import raise_errors
from graphsdk.errors import ConfigError, GraphError, suggestion
from graphsdk.ir import Effect
from graphsdk.ir.graph import Graph, Graphs, Program, graph_per_rank, plan_of
from graphsdk.ir.plan_text import settings_text
from graphsdk.planning.estimates import Estimate
from graphsdk.planning.figures import Figures
from graphsdk.planning.hardware import Hardware, read_hardware
from graphsdk.planning.sizes import Sizes, checked_sizes, explaining_sizes, with_sizes
from graphsdk.planning.world import World
from graphsdk.support.files import PathLike
from graphsdk.support.garbage import collector_paused
from graphsdk.topology import choose_table
from graphsdk.topology.table import RankTable
from graphsdk.transforms.shard.entry import single_device_graph
from graphsdk.transforms.shard.schemes.settings import KEYWORDS, Scheme


def estimate(
    graphs: Graphs,
    sizes: Mapping[str, int] | None = None,
    hardware: PathLike | None = None,
    *,
    nproc: int | None = None,
    rank_table: PathLike | None = None,
    split: Mapping[str, Any] | None = None,
) -> Estimate:
    """Work out what each rank holds, computes and sends, and how long a run takes. No weight is read.

    Args:
        graphs: One Graph for all ranks, a list with one for each rank, or a Program.
        sizes: The value of each named size of the inputs, such as {"batch": 8}.
        hardware: "a100-80g", or the path of a hardware file. Without it there are no times.
        nproc: The number of ranks, if they all have one Graph. A Graph with collectives needs it, or a table.
        rank_table: The path of a rank table, which says which ranks share a server. By default, the ranks fill the
            hardware's servers in order.
        split: Keywords of `shard`, such as {"tp": 8, "pp": 2}, for a single-device Graph. The figures are those of
            `shard`'s Program, but ranks and micro-batches that are alike are not written out, which suits large jobs.

    Returns:
        An Estimate. Print it to see the plan.

    Raises:
        ConfigError: A named size has no value, or the hardware file or another argument is not valid.
        GraphError: The sizes do not suit the graphs, or `split` cannot be applied.
        CheckError: The ranks' collectives do not match.
    """
    cluster = None if hardware is None else read_hardware(hardware)
    table = None if (rank_table, nproc) == (None, None) else choose_table(rank_table, nproc)
    if split is None:
        figures = figures_of_graphs(graphs, sizes, cluster, table)
    else:
        figures = figures_of_scheme(graphs, _scheme_of(split), sizes, cluster, table)
    return Estimate(figures)


def figures_of_graphs(
    graphs: Graphs, sizes: Sizes | None, hardware: Hardware | None, table: RankTable | None
) -> Figures:
    per_rank = graph_per_rank(graphs, None if table is None else table.world_size)
    sizes = checked_sizes(per_rank, sizes)
    plan = plan_of(graphs) if isinstance(graphs, Program) else None
    if isinstance(graphs, Graph) and table is None and Effect.COMMUNICATION in graphs.effect:
        raise ConfigError("one graph with collectives can run on any number of ranks; give --nproc, or nproc=")
    if plan is None:  # What `shard` has made fits together.
        raise_errors(check_ranks(per_rank, with_layouts=False))
    keywords = (plan.keywords if plan else None) or {}
    with collector_paused(), explaining_sizes(sizes, keywords):
        world = World.of_graphs(per_rank, sizes)
        return Figures(_title(per_rank[0], len(per_rank), keywords), world, hardware, servers_of(table, hardware))


def figures_of_scheme(
    graph: Graphs, scheme: Scheme, sizes: Sizes | None, hardware: Hardware | None, table: RankTable | None
) -> Figures:
    if not isinstance(graph, Graph):
        raise GraphError("the ranks' graphs are split already; to choose a split, give the graph for a single device")
    if table is not None and table.world_size != scheme.rank_count:
        raise ConfigError(f"tp * pp * dp * ep is {scheme.rank_count}, but {table} has {table.world_size} ranks")
    sizes = checked_sizes([graph], sizes)
    with collector_paused():
        with_sizes(graph, sizes)  # An error that has nothing to do with the split names the user's own node.
        world = World.of_scheme(single_device_graph(graph), scheme, sizes)
        title = _title(graph, scheme.rank_count, scheme.keywords())
        return Figures(title, world, hardware, servers_of(table, hardware))


def servers_of(table: RankTable | None, hardware: Hardware | None) -> Sequence[str] | None:
    """Return the server of each rank, or None if there is no rank table to say so."""
    if table is None or table.path is None or hardware is None:
        return None
    servers = [card.server_id for card in table.cards]
    ((server, count),) = collections.Counter(servers).most_common(1)
    if count > hardware.cards_per_server:
        raise ConfigError(
            f"{table} has {count} ranks on the server {server!r}, but the hardware {hardware.name!r} has "
            f"server.cards = {hardware.cards_per_server}; change one of them"
        )
    return servers


def _scheme_of(split: Mapping[str, Any]) -> Scheme:
    if not isinstance(split, Mapping):
        raise ConfigError(f"split must be a dict of shard's keywords, such as {{'tp': 2}}; got {split!r:.60}")
    for name in split:
        if name not in KEYWORDS:
            raise ConfigError(
                f"split cannot have {name!r}{suggestion(name, KEYWORDS)}; it takes {', '.join(KEYWORDS)}. For others, "
                "pass the Program that shard gives"
            )
    return Scheme(**split)


def _title(graph: Graph, rank_count: int, keywords: Mapping[str, object]) -> str:
    ranks = "1 rank" if rank_count == 1 else f"{rank_count} ranks"
    return f"{graph.name} on {ranks}{settings_text(keywords)}"

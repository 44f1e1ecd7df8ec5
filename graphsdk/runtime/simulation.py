"""Running every rank in this process."""

import functools
from collections.abc import Sequence

from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph, Graphs, graph_per_rank
from graphsdk.runtime import request
from graphsdk.runtime.backend import Backend
from graphsdk.runtime.overflow import Listener, OverflowReport, check_report
from graphsdk.runtime.profile import Profile, spans_of
from graphsdk.runtime.request import Feeds, Preflight
from graphsdk.support import log
from graphsdk.support.files import PathLike
from graphsdk.topology import choose_table


def simulate(
    graphs: Graphs,
    feeds: Feeds = None,
    nproc: int | None = None,
    *,
    rank_table: PathLike | None = None,
    engine: str = "torch",
    disable_passes: Sequence[str] | None = None,
    fetch: Sequence[str] = (),
    check_finite: bool = False,
    profile: Profile | None = None,
    overflows: OverflowReport | None = None,
) -> list[list[Array]]:
    """What `Executor.run` gives, with no processes: `result[rank][output]`. Variables start afresh in each call.

    The world's size comes from `nproc`, from `rank_table`, or from the length of a list of graphs or feeds.
    """
    log.configure()
    check_report(overflows)
    backend = Backend.choose("gloo", engine, disable_passes)
    size = len(feeds) if isinstance(graphs, Graph) and isinstance(feeds, list | tuple) else None
    if nproc is not None or rank_table is not None:
        size = choose_table(rank_table, nproc).world_size
    per_rank, names, spans = graph_per_rank(graphs, size), request.fetch_names(fetch), spans_of(profile)
    arrays = Preflight().bind(per_rank, feeds, names)

    from graphsdk.runtime.engines.compiler import Compiler  # imports torch
    from graphsdk.runtime.engines.rank import Rank
    from graphsdk.runtime.transport.local import LocalWorld

    world, compiler = LocalWorld(len(per_rank)), Compiler(backend)
    ranks = [Rank(transport, compiler) for transport in world.transports]
    results = world.run(
        [
            functools.partial(rank.run, graph, own, names, check_finite, spans)
            for rank, graph, own in zip(ranks, per_rank, arrays, strict=True)
        ]
    )
    Listener().tell([overflow for rank in ranks for overflow in rank.overflows], overflows)
    return results

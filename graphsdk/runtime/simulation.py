"""Running every rank in this process."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph, Graphs, graph_per_rank
from graphsdk.runtime.backend import Backend
from graphsdk.runtime.feeds import Feeds
from graphsdk.runtime.overflow import OverflowReport
from graphsdk.runtime.profile import Profile
from graphsdk.runtime.request import RunRequest, RunResult
from graphsdk.runtime.runner import Runner
from graphsdk.support import log
from graphsdk.support.files import PathLike
from graphsdk.topology import choose_table

if TYPE_CHECKING:
    from graphsdk.runtime.engines.rank import Rank
    from graphsdk.runtime.transport.local import LocalWorld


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
    """Run every rank in this process, and return what `Executor.run` would. Variables start afresh in each call.

    Args:
        graphs: One Graph for all ranks, a list with one for each rank, or a Program.
        feeds: One dict from input names to arrays for all ranks, or a list with one dict for each rank.
        nproc: The number of ranks. By default it is the length of the list of graphs or feeds, or else 1.
        rank_table: The path of a rank table that gives the number of ranks, in place of `nproc`.
        engine: What computes the operators: "torch", "native" or "onnxruntime".
        disable_passes: The names of optimisation passes to leave out, or "all". By default,
            GRAPHSDK_DISABLE_PASSES decides.
        fetch: The names of further values to return, such as `tensor.name`.
        check_finite: Whether the first node that yields inf or NaN is an error.
        profile: A Profile to which the time of each step is added.
        overflows: An OverflowReport to which a fixed-point graph adds the nodes that saturated. Without one,
            saturation gives an OverflowWarning.

    Returns:
        `result[rank][index]`: each rank's outputs, followed by the values named in `fetch`.

    Raises:
        FeedError: The feeds do not fit the graphs' inputs.
        CheckError: The ranks' collectives would hang or mismatch.
        RunError: A node failed.
    """
    log.configure()
    backend = Backend.choose("gloo", engine, disable_passes)  # The transport is not used.
    simulator = Simulator(_world_size(graphs, feeds, nproc, rank_table), backend)
    results = simulator._run(
        graphs, feeds, fetch=fetch, check_finite=check_finite, profile=profile, overflows=overflows
    )
    return [result.outputs for result in results]


def _world_size(graphs: Graphs, feeds: Feeds, nproc: int | None, rank_table: PathLike | None) -> int:
    if nproc is not None or rank_table is not None:
        return choose_table(rank_table, nproc).world_size
    if isinstance(graphs, Graph) and isinstance(feeds, list | tuple) and feeds:
        return len(feeds)
    return len(graph_per_rank(graphs, None))


class Simulator(Runner):
    """Runs each rank in a thread of this process. The ranks keep their variables from run to run."""

    def __init__(self, world_size: int, backend: Backend | None = None) -> None:
        super().__init__(world_size)
        self._backend = backend or Backend.choose("gloo", "torch", None)

    def run(self, graphs: Graphs, feeds: Feeds = None) -> list[list[Array]]:
        """Return each rank's outputs."""
        return [result.outputs for result in self._run(graphs, feeds)]

    @functools.cached_property
    def _world_and_ranks(self) -> "tuple[LocalWorld, list[Rank]]":
        """They are made in the first run that has passed its checks, because that imports torch."""
        from graphsdk.runtime.engines.compiler import Compiler
        from graphsdk.runtime.engines.rank import Rank
        from graphsdk.runtime.transport.local import LocalWorld

        world = LocalWorld(self.world_size)
        compiler = Compiler(self._backend)  # Ranks that have the same graph compile it once.
        return world, [Rank(transport, compiler) for transport in world.transports]

    def _execute(self, requests: list[RunRequest]) -> list[RunResult]:
        world, ranks = self._world_and_ranks
        return world.run([functools.partial(rank.run, own) for rank, own in zip(ranks, requests, strict=True)])

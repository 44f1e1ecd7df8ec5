"""Running graphs in this process, as one rank of a world."""

import os
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from graphsdk.analysis.incomplete import refuse_incomplete
from graphsdk.errors import GraphSDKError, RunError
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph, Graphs, graph_per_rank
from graphsdk.runtime.backend import Backend
from graphsdk.runtime.feeds import Feeds, bind, feed_per_rank
from graphsdk.runtime.overflow import OverflowReport
from graphsdk.runtime.profile import Profile
from graphsdk.runtime.request import RunOptions, RunRequest, RunResult
from graphsdk.runtime.runner import Runner
from graphsdk.support import log
from graphsdk.topology.place import Timeouts, find_place

if TYPE_CHECKING:
    from graphsdk.runtime.transport.base import Transport


class Session(Runner):
    """Runs graphs in this process, which acts as one rank. Making a Session waits until all ranks have joined.

    The environment variables RANK_TABLE_FILE, RANK_ID and DEVICE_ID say which rank this is. Without a rank table,
    the world has one rank. A Session keeps variables and compiled graphs between runs.

    Args:
        options: Settings that replace the environment variables, under the keys `ge.exec.rankTableFile`,
            `ge.exec.rankId` and `ge.exec.deviceId`. The key `ge.graphRunMode` is accepted and changes nothing.
        transport: How ranks exchange data: "gloo" (sockets) or "shm" (shared memory, on Linux).
        engine: What computes the operators: "torch", "native" or "onnxruntime".
        timeout: How many seconds to wait for the other ranks, both to join and inside a collective. By default,
            HCCL_CONNECT_TIMEOUT and HCCL_EXEC_TIMEOUT decide.
        local: Whether all ranks of a table with several servers run on this machine.
        disable_passes: The names of optimisation passes to leave out, or "all". By default,
            GRAPHSDK_DISABLE_PASSES decides.

    Attributes:
        rank: This process's rank.
        world_size: The number of ranks.
        device_id: The device that the rank table gives this rank.

    Raises:
        ConfigError: An option, an environment variable or the rank table is wrong.
        RunError: Another rank did not join in time.
    """

    def __init__(
        self,
        options: Mapping[str, Any] | None = None,
        *,
        transport: str = "gloo",
        engine: str = "torch",
        timeout: float | None = None,
        local: bool = False,
        disable_passes: Sequence[str] | None = None,
    ) -> None:
        log.configure()
        backend = Backend.choose(transport, engine, disable_passes)
        timeouts = Timeouts.choose(timeout)
        place = find_place(options, local)
        fork_error = None
        if place.table.world_size > 1:
            fork_error = (
                f"this Session is rank {place.rank} in the process that made it, and this one was forked from that; "
                "run graphs only there"
            )
        super().__init__(place.table.world_size, fork_error=fork_error)
        self.rank = place.rank
        self.device_id = place.device_id

        from graphsdk.runtime.engines.rank import Rank  # It takes a while, and most programs run nothing.

        self._rank: Rank | None = Rank.join(place, timeouts, backend)
        log.set_rank(self.rank if place.table.path else None)
        self._finalizer = weakref.finalize(self, _close_transport, self._rank.transport, self._pid)
        log.logger.info("joined a world of %d as device %d", self.world_size, self.device_id)

    def run(
        self,
        graph: Graphs,
        feeds: Feeds = None,
        *,
        fetch: Sequence[str] = (),
        check_finite: bool = False,
        profile: Profile | None = None,
        overflows: OverflowReport | None = None,
    ) -> list[Array]:
        """Run a graph on this rank.

        Args:
            graph: A Graph. From a Program, or a list with one Graph for each rank, this rank takes its own.
            feeds: A dict from input names to numpy arrays, torch tensors or Python values. From a list with one
                dict for each rank, this rank takes its own.
            fetch: The names of further values to return, such as `tensor.name`.
            check_finite: Whether the first node that yields inf or NaN is an error. The graph then runs as it
                was written, without optimisation.
            profile: A Profile to which the time of each step is added.
            overflows: An OverflowReport to which a fixed-point graph adds the nodes that saturated. Without one,
                saturation gives an OverflowWarning.

        Returns:
            The graph's outputs as numpy arrays, followed by the values named in `fetch`.

        Raises:
            FeedError: The feeds do not fit the graph's inputs.
            CheckError: This rank's collectives do not match those of the other ranks.
            RunError: A node or another rank failed. If the run involves other ranks, this closes the Session.
        """
        results = self._run(graph, feeds, fetch=fetch, check_finite=check_finite, profile=profile, overflows=overflows)
        return results[0].outputs

    def prepare(self, graph: Graphs, feeds: Feeds = None) -> None:
        """Compile a graph and load its weights now, so that the first run need not. All ranks must call this.

        Args:
            graph: The graph, in any form that `run` takes.
            feeds: Feeds with the shapes that later runs will have. Nothing is computed from their values.
        """
        self._run(graph, feeds, prepare_only=True)

    def close(self) -> None:
        """Leave the world, and free the variables and compiled graphs. Closing again does nothing."""
        self._close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        self._close(None if is_clean_exit else error)

    def _bind(self, graphs: Graphs, feeds: Feeds, options: RunOptions) -> list[RunRequest]:
        """Return only this rank's request. The ranks compare their collectives themselves when they run."""
        if isinstance(graphs, Graph) and not graphs.missing_weights:  # This shortcut saves time in every run.
            graph = graphs
        else:
            rank_graphs = graph_per_rank(graphs, self.world_size)
            refuse_incomplete(rank_graphs, "run")
            graph = rank_graphs[self.rank]
        feed = feeds if type(feeds) is dict else feed_per_rank(feeds, self.world_size)[self.rank]
        return [RunRequest(graph, bind(graph, feed), options)]

    def _execute(self, requests: list[RunRequest]) -> list[RunResult]:
        rank = self._rank
        if rank is None:  # Another thread has just closed the Session.
            raise self._closed_error()
        try:
            return [rank.run(requests[0])]
        except BaseException as error:
            if not rank.transport.is_in_sync:
                self._close(error)
            raise

    def _return_free_memory(self) -> None:
        if self._rank is not None:
            self._rank.return_free_memory()

    def _close(self, error: BaseException | None) -> None:
        rank = self._rank
        if rank is None:
            return
        self._why_closed = "it was closed" if error is None else "a run failed"
        self._rank = None
        self._finalizer.detach()
        _close_transport(rank.transport, self._pid, None if error is None else self._describe_failure(error))
        log.set_rank(None)

    def _describe_failure(self, error: BaseException) -> str:
        """Return the text that the other ranks will report."""
        if isinstance(error, RunError):  # It names its rank already.
            return str(error)
        if isinstance(error, GraphSDKError):
            return f"rank {self.rank} failed: {error}"
        return f"rank {self.rank} failed: {type(error).__name__}: {error}"


def _close_transport(transport: "Transport", owner_pid: int, failure: str | None = None) -> None:
    if os.getpid() == owner_pid:  # A child that the user forked must not disconnect its parent.
        transport.close(failure)

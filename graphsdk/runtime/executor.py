"""Running graphs on one process for each rank."""

import contextlib
import dataclasses
import itertools
import os
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from graphsdk.errors import GraphSDKError
from graphsdk.formats import wire
from graphsdk.ir import Effect
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph, Graphs
from graphsdk.runtime import worker
from graphsdk.runtime.backend import Backend
from graphsdk.runtime.feeds import Feeds
from graphsdk.runtime.interrupts import RUN_GRACE_SECONDS, DeferredSignals
from graphsdk.runtime.launch.job import TORCH_PRELOAD, Job, function_name
from graphsdk.runtime.overflow import OverflowReport
from graphsdk.runtime.profile import Profile
from graphsdk.runtime.request import RunRequest, RunResult
from graphsdk.runtime.runner import Runner
from graphsdk.support import log
from graphsdk.support.files import PathLike
from graphsdk.topology import choose_table
from graphsdk.topology.place import Timeouts

_IMPORT_SECONDS = 120  # Importing torch from a cold disk is slow, and must not count against the time-out.
_CLOSE_SECONDS = 120  # how long `close` waits for the ranks on other servers
_FORK_ERROR = (
    "this Executor belongs to the process that made it, and this one was forked from that; make a new Executor here"
)


class _SentGraph(NamedTuple):
    key: int  # the number by which messages refer to the graph
    ranks: set[int]  # those that have received it


class Executor(Runner):
    """Starts one process for each rank, and runs graphs on them. They keep weights and variables between runs.

    Args:
        rank_table: The path of a rank table. By default, RANK_TABLE_FILE gives it.
        nproc: A number of ranks on this machine, in place of a rank table.
        transport: How ranks exchange data: "gloo" (sockets) or "shm" (shared memory, on Linux).
        engine: What computes the operators: "torch", "native" or "onnxruntime".
        timeout: How many seconds a rank waits for the others, both to join and inside a collective. By default,
            HCCL_CONNECT_TIMEOUT and HCCL_EXEC_TIMEOUT decide.
        local: Whether to run the ranks of all the table's servers on this machine. A table with several servers
            needs either this or `server_id`.
        server_id: The server whose ranks to start. Each other server must make its own Executor.
        disable_passes: The names of optimisation passes to leave out, or "all". By default,
            GRAPHSDK_DISABLE_PASSES decides.

    Attributes:
        world_size: The number of ranks, on all servers.
        device_ids: The device of each rank.

    Raises:
        ConfigError: An argument, an environment variable or the rank table is wrong.
        RunError: A rank could not start, or did not join in time.
    """

    _starts_at_once = True

    def __init__(
        self,
        rank_table: PathLike | None = None,
        *,
        nproc: int | None = None,
        transport: str = "gloo",
        engine: str = "torch",
        timeout: float | None = None,
        local: bool = False,
        server_id: str | None = None,
        disable_passes: Sequence[str] | None = None,
    ) -> None:
        log.configure()
        backend = Backend.choose(transport, engine, disable_passes)
        table = choose_table(rank_table, nproc)
        timeouts = Timeouts.choose(timeout)
        super().__init__(table.world_size, fork_error=_FORK_ERROR)
        self.device_ids = [card.device_id for card in table.cards]
        self._graph_keys = itertools.count()
        self._sent: weakref.WeakKeyDictionary[Graph, _SentGraph] = weakref.WeakKeyDictionary()
        self._dropped_keys: list[int] = []  # of graphs that were garbage-collected here, which the ranks can forget
        session_settings = dataclasses.asdict(backend) | {"timeout": None if timeout is None else float(timeout)}
        self._job = Job(table, worker.serve, [session_settings], local=local, server_id=server_id, timeouts=timeouts)
        self._start_seconds = timeouts.connect + _IMPORT_SECONDS
        if self._starts_at_once:
            self._start_ranks([TORCH_PRELOAD])

    def _start_ranks(self, preloads: Sequence[str]) -> None:
        """Return when all ranks have joined. The modules in `preloads` are imported once for them all."""
        with self._closing_on_failure():
            self._job.start(preloads).collect(self.ranks, self._start_seconds)

    @property
    def ranks(self) -> list[int]:
        """The ranks on this machine. These are all ranks, unless `server_id` was given."""
        return list(self._job.ranks)

    @property
    def pids(self) -> list[int]:
        """The process id of each of `ranks`."""
        return list(self._job.pids)

    @property
    def closed(self) -> bool:
        """Whether the ranks have ended, through `close` or through a failure."""
        return self._why_closed is not None

    def run(
        self,
        graphs: Graphs,
        feeds: Feeds = None,
        *,
        fetch: Sequence[str] = (),
        check_finite: bool = False,
        profile: Profile | None = None,
        overflows: OverflowReport | None = None,
    ) -> list[list[Array]]:
        """Run a graph on each rank.

        Args:
            graphs: One Graph for all ranks, a list with one for each rank, or a Program.
            feeds: One dict from input names to arrays for all ranks, or a list with one dict for each rank.
            fetch: The names of further values to return, such as `tensor.name`.
            check_finite: Whether the first node that yields inf or NaN is an error.
            profile: A Profile to which the time of each step is added.
            overflows: An OverflowReport to which a fixed-point graph adds the nodes that saturated. Without one,
                saturation gives an OverflowWarning.

        Returns:
            `result[rank][index]`: each rank's outputs, followed by the values named in `fetch`. The ranks of other
            servers have empty lists.

        Raises:
            FeedError: The feeds do not fit the graphs' inputs. The Executor stays open.
            CheckError: The ranks' collectives would hang or mismatch. If that is found before the run starts,
                the Executor stays open.
            RunError: A rank failed, died or stalled. This closes the Executor.
        """
        results = self._run(graphs, feeds, fetch=fetch, check_finite=check_finite, profile=profile, overflows=overflows)
        return [result.outputs for result in results]

    def prepare(self, graphs: Graphs, feeds: Feeds = None) -> None:
        """Send the graphs to the ranks, compile them and load their weights now, so that the first run need not.

        Args:
            graphs: The graphs, in any form that `run` takes.
            feeds: Feeds with the shapes that later runs will have. Nothing is computed from their values.
        """
        self._run(graphs, feeds, prepare_only=True)

    def close(self) -> None:
        """End the ranks, and return when their processes are gone. Closing again does nothing."""
        if self.closed:
            return
        self._why_closed = "it was closed"
        if os.getpid() != self._pid:  # This is a forked child, and the ranks belong to its parent.
            return
        try:
            # Other servers may still be reading what these ranks sent.
            if self.pids and len(self.ranks) < self.world_size:
                with contextlib.suppress(GraphSDKError):
                    for rank in self.ranks:
                        self._job.send(rank, {"command": worker.CLOSE})
                    self._job.wait(_CLOSE_SECONDS)
        finally:
            self._job.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call_on_ranks(
        self, function: worker.RankFunction, arguments_of: Callable[[int], Mapping[str, Any]]
    ) -> Generator[tuple[int, Any], None, None]:
        """Call `function(session, emit, **arguments_of(rank))` in each rank, and yield `(rank, item)` for each emit.

        This is for graphsdk's own loops that are too fast for a round trip to this process in each step. The
        function is sent by name, so it must stand at the top level of a module. The arguments and items must be
        JSON values or numpy arrays. Other runs wait until the iterator is exhausted, and leaving it early closes
        the Executor.
        """
        message = {"command": worker.CALL, "function": function_name(function)}
        with self._lock:
            if self.closed:
                raise self._closed_error()
            with self._closing_on_failure():
                for rank in self._job.ranks:
                    self._job.send(rank, message | {"arguments": arguments_of(rank)})
                busy_ranks = self.ranks
                while busy_ranks:
                    rank, reply = self._job.receive_any(busy_ranks)
                    if "item" in reply:
                        yield rank, reply["item"]
                    else:
                        busy_ranks.remove(rank)

    def _execute(self, requests: list[RunRequest]) -> list[RunResult]:
        # The garbage collector can add keys at any moment, so they are taken one at a time.
        dropped_keys = [self._dropped_keys.pop() for _ in range(len(self._dropped_keys))]
        common = {"command": worker.RUN, "forget": dropped_keys, "options": requests[0].options.to_message()}
        encoded: dict[Graph, dict[str, Any]] = {}
        # An interrupt during a run ends the ranks, so a run that changes variables is given time to finish.
        has_state = any(Effect.STATE in request.graph.effect for request in requests)
        signals = DeferredSignals(RUN_GRACE_SECONDS) if has_state else contextlib.nullcontext()
        with signals, self._closing_on_failure():
            for rank in self._job.ranks:
                request = requests[rank]
                graph_fields = self._graph_fields(rank, request.graph, encoded)
                self._job.send(rank, common | graph_fields | {"arrays": request.arrays})
            replies = self._job.collect(self._job.ranks)
        return [
            RunResult.from_message(replies[rank]) if rank in replies else RunResult(outputs=[])
            for rank in range(self.world_size)
        ]

    def _graph_fields(self, rank: int, graph: Graph, encoded: dict[Graph, dict[str, Any]]) -> dict[str, Any]:
        """Return the part of a message that names the graph. The graph itself goes to each rank only once."""
        if graph not in self._sent:
            self._sent[graph] = _SentGraph(key=next(self._graph_keys), ranks=set())
            weakref.finalize(graph, self._dropped_keys.append, self._sent[graph].key)
        sent = self._sent[graph]
        if rank in sent.ranks:
            return {"key": sent.key, "graph": None}
        sent.ranks.add(rank)
        if graph not in encoded:
            encoded[graph] = wire.encode(graph)
        return {"key": sent.key, "graph": encoded[graph]}

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if isinstance(error, Exception):
                first_line = str(error).partition("\n")[0]
                self._why_closed = f"a run failed ({first_line})"
            else:
                self._why_closed = "a run was interrupted"
            self._job.stop()
            raise


class PendingExecutor(Executor):
    """An Executor whose ranks wait for `start`. Until then their supervisor loads Python, beside the caller's work."""

    _starts_at_once = False

    def closing_on_failure(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that ends the supervisor if its block raises."""
        return self._closing_on_failure()

    def start(self, preloads: Sequence[str]) -> None:
        """Start the ranks, with these modules imported."""
        self._start_ranks(preloads)

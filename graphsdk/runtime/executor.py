"""Running graphs on one process for each rank."""

import contextlib
import dataclasses
import itertools
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Self

from graphsdk.errors import GraphSDKError, RunError
from graphsdk.formats import wire
from graphsdk.ir import Effect
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph, Graphs, graph_per_rank
from graphsdk.runtime import request
from graphsdk.runtime.backend import Backend
from graphsdk.runtime.interrupts import RUN_GRACE_SECONDS, DeferredSignals
from graphsdk.runtime.launch.job import Job
from graphsdk.runtime.overflow import Listener, Overflow, OverflowReport, check_report
from graphsdk.runtime.profile import Profile, Span, spans_of
from graphsdk.runtime.request import Feeds, Preflight
from graphsdk.support import log
from graphsdk.support.files import PathLike
from graphsdk.topology import choose_table
from graphsdk.topology.place import Timeouts

_IMPORT_SECONDS = 120  # Importing torch from a cold disk is no stall, whatever the time-out.


class Executor:
    """One process for each rank of a table, or for each of `nproc` ranks, kept alive between runs.

    A table with several servers needs `local=True`, which runs all its ranks here, or `server_id`, which
    runs that server's. `timeout` is how many seconds a rank waits for the others.
    """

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
        table, timeouts = choose_table(rank_table, nproc), Timeouts.choose(timeout)
        self.world_size = table.world_size
        self.device_ids = [card.device_id for card in table.cards]  # by rank
        self._preflight = Preflight()
        self._lock, self._listener = threading.Lock(), Listener()
        self._pid = os.getpid()
        self._why_closed: str | None = None
        self._keys = itertools.count()
        self._sent: weakref.WeakKeyDictionary[Graph, tuple[int, set[int]]] = weakref.WeakKeyDictionary()
        self._dropped: list[int] = []  # graphs that the user has let go of, which the ranks can forget
        settings = dataclasses.asdict(backend) | {"timeout": timeout and float(timeout)}
        self._job = Job(table, local, server_id, timeouts, "graphsdk.runtime.worker:serve", [settings])
        with self._closing_on_failure():
            self._job.collect(self.ranks, timeouts.connect + _IMPORT_SECONDS)

    @property
    def ranks(self) -> list[int]:
        """The ranks on this machine: all of them, unless `server_id` was given."""
        return list(self._job.ranks)

    @property
    def pids(self) -> list[int]:
        """The process id of each of `ranks`."""
        return list(self._job.pids)

    @property
    def closed(self) -> bool:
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
        """`result[rank][output]`, with the options of `Session.run`. Another server's ranks get empty lists.

        Feeds and graphs are checked first, and an error there leaves the Executor open. A failure in a rank
        closes it.
        """
        check_report(overflows)
        if os.getpid() != self._pid:  # before the lock, which a thread that the fork left behind may hold
            raise RunError(
                "this Executor belongs to the process that made it, and this one was forked from that; "
                "make a new Executor here"
            )
        with self._lock:
            if self.closed:
                raise RunError(f"this Executor is closed, because {self._why_closed}; make a new one")
            per_rank, names, spans = (
                graph_per_rank(graphs, self.world_size),
                request.fetch_names(fetch),
                spans_of(profile),
            )
            arrays = self._preflight.bind(per_rank, feeds, names)
            dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
            common = {
                "forget": dropped,
                "fetch": names,
                "check_finite": bool(check_finite),
                "profile": spans is not None,
            }
            encoded: dict[Graph, dict[str, Any]] = {}
            # An interrupt inside a run ends the ranks, so one that changes variables gets the time to finish.
            has_state = any(Effect.STATE in graph.effect for graph in per_rank)
            signals = DeferredSignals(RUN_GRACE_SECONDS) if has_state else contextlib.nullcontext()
            with signals, self._closing_on_failure():
                for rank in self._job.ranks:
                    self._job.send(
                        rank, common | self._graph_for(rank, per_rank[rank], encoded) | {"feed": arrays[rank]}
                    )
                replies = self._job.collect(self._job.ranks)
        if spans is not None:
            spans += [Span(*fields) for reply in replies.values() for fields in reply["spans"]]
        self._listener.tell(
            [Overflow(*fields) for reply in replies.values() for fields in reply["overflows"]], overflows
        )
        return [replies[rank]["outputs"] if rank in replies else [] for rank in range(self.world_size)]

    def _graph_for(self, rank: int, graph: Graph, encoded: dict[Graph, dict[str, Any]]) -> dict[str, Any]:
        if graph not in self._sent:
            self._sent[graph] = (next(self._keys), set())
            weakref.finalize(graph, self._dropped.append, self._sent[graph][0])
        key, holders = self._sent[graph]
        if rank in holders:
            return {"key": key, "graph": None}
        holders.add(rank)
        if graph not in encoded:
            encoded[graph] = wire.encode(graph)
        return {"key": key, "graph": encoded[graph]}

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            first_line = str(error).partition("\n")[0]
            self._why_closed = (
                f"a run failed ({first_line})" if isinstance(error, Exception) else "a run was interrupted"
            )
            self._job.stop()
            raise

    def close(self) -> None:
        """End the ranks, and return when their processes are gone."""
        if self.closed:
            return
        self._why_closed = "it was closed"
        if os.getpid() != self._pid:  # The ranks are the parent's.
            return
        try:
            if len(self.ranks) < self.world_size:  # Other servers may still be reading what these ranks sent.
                with contextlib.suppress(GraphSDKError):
                    for rank in self.ranks:
                        self._job.send(rank, {"close": True})
                    self._job.wait(_IMPORT_SECONDS)
        finally:
            self._job.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

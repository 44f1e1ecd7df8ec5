"""Running graphs in this process, as one rank of a world."""

import os
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from graphsdk.checker import CheckWarning
from graphsdk.errors import GraphSDKError, RunError
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph, Graphs, graph_per_rank
from graphsdk.runtime import request
from graphsdk.runtime.backend import Backend
from graphsdk.runtime.overflow import Listener, OverflowReport, check_report
from graphsdk.runtime.profile import Profile, spans_of
from graphsdk.runtime.request import Feeds
from graphsdk.support import log
from graphsdk.topology.place import Timeouts, find_place

if TYPE_CHECKING:
    from graphsdk.runtime.transport.base import Transport


class Session:
    """This process as one rank. Making it waits until all the ranks of the table have joined.

    RANK_TABLE_FILE, RANK_ID and DEVICE_ID say which rank, unless `options` do, under the keys
    ge.exec.rankTableFile, ge.exec.rankId and ge.exec.deviceId. With no table it is a world of one.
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
        timeouts, place = Timeouts.choose(timeout), find_place(options, local)
        self.rank = place.rank
        self.world_size = place.table.world_size
        self.device_id = place.device_id

        from graphsdk.runtime.engines.rank import Rank  # imports torch

        self._rank: Rank | None = Rank.join(place, timeouts, backend)
        log.set_rank(self.rank if place.table.path else None)
        self._why_closed, self._pid = "it was closed", os.getpid()
        self._lock, self._listener = threading.Lock(), Listener()
        self._leave = weakref.finalize(self, _leave, self._rank.transport, self._pid)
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
        """The graph's outputs, and after them the values named in `fetch`.

        Of a list of graphs or feeds, this rank takes its own. With `check_finite`, the first node that yields
        inf or NaN is an error. A fixed-point graph tells `overflows` where it saturated, or else warns.
        """
        check_report(overflows)
        return self._run(
            graph, feeds, overflows, request.fetch_names(fetch) if fetch else (), bool(check_finite), spans_of(profile)
        )

    def prepare(self, graph: Graphs, feeds: Feeds = None) -> None:
        """Compile for feeds of these shapes and load the weights now, not in the first run. All ranks must call it."""
        self._run(graph, feeds, None, (), False, None, True)

    def _run(self, graph: Graphs, feeds: Feeds, overflows: OverflowReport | None, *options: Any) -> list[Array]:
        own = graph if isinstance(graph, Graph) else graph_per_rank(graph, self.world_size)[self.rank]
        arrays = request.bind(
            own, feeds if type(feeds) is dict else request.feed_per_rank(feeds, self.world_size)[self.rank]
        )
        if self.world_size > 1 and os.getpid() != self._pid:
            raise RunError(
                f"this Session is rank {self.rank} in the process that made it, and this one was forked from that; "
                "run graphs only there"
            )
        with self._lock:
            if (rank := self._rank) is None:
                raise RunError(f"this Session is closed, because {self._why_closed}; make a new one")
            try:
                results = rank.run(own, arrays, *options)
            except BaseException as error:
                if not rank.is_in_step:
                    self._close(error)
                raise
            while rank.warnings:
                warnings.warn(str(rank.warnings.pop(0)), CheckWarning, stacklevel=3)
            if rank.overflows:
                self._listener.tell(rank.overflows, overflows, depth=4)
        return results

    def close(self) -> None:
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        rank, self._rank = self._rank, None
        if rank is None:
            return
        news = None
        if error is not None:
            self._why_closed = "a run failed"
            news = str(error) if isinstance(error, GraphSDKError) else f"{type(error).__name__}: {error}"
            news = news if isinstance(error, RunError) else f"rank {self.rank} failed: {news}"
        self._leave.detach()
        _leave(rank.transport, self._pid, news)
        log.set_rank(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(None if isinstance(error, SystemExit) and not error.code else error)


def _leave(transport: "Transport", pid: int, failure: str | None = None) -> None:
    if os.getpid() == pid:  # A child that the user forked does not speak for the rank.
        transport.close(failure)

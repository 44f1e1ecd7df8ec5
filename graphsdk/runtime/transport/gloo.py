"""The transport between processes that uses gloo's point-to-point transfers over TCP."""

import datetime
import time
from typing import Any

from graphsdk.errors import PeerError, name_ranks
from graphsdk.runtime.transport.base import Lane, Transfers, Transport
from graphsdk.runtime.transport.rendezvous import connect_ranks
from graphsdk.runtime.transport.watchdog import Wait, Watchdog, receive_stream, send_stream
from graphsdk.topology.place import Place, Timeouts

# The watchdog ends a wait, because it can say which rank is missing. But gloo does not wake a receive whose message has
# partly arrived, so its own time-out follows this much later.
_BACKSTOP_SECONDS = 5
_LONGEST_SECONDS = 3650 * 86_400
_MIN_SETUP_SECONDS = 5
_UNUSED_TAG = len(Lane)  # A transfer's tag is its lane.

_Pending = list[tuple[Wait, Any]]  # transfers that have started, each with gloo's handle for it


class GlooTransport(Transport):
    """Sends tensors through gloo, while a watchdog ends every wait that cannot finish."""

    def __init__(self, place: Place, timeouts: Timeouts, name: str = "gloo", *, needs_gloo: bool = True) -> None:
        """Connect to all other ranks. They must all give the same `name`, which says what transport they use.

        Without `needs_gloo`, there are only the control channels, and a subclass carries all messages.
        """
        super().__init__(place.rank, place.table.world_size)
        channels, host = connect_ranks(place, timeouts.connect, name)
        self._group: Any = None  # a GlooGroup while the transport is open
        self._watchdog = Watchdog(self, channels, timeouts.execute, self._abort)
        control = self._watchdog.control
        self._setup_seconds = min(max(timeouts.connect, _MIN_SETUP_SECONDS), _LONGEST_SECONDS)
        self._longest_wait = datetime.timedelta(seconds=min(timeouts.execute + _BACKSTOP_SECONDS, _LONGEST_SECONDS))
        if not needs_gloo:
            return
        try:
            from graphsdk.runtime.transport.gloo_internals import ControlStore, GlooGroup  # imports torch

            self._store = ControlStore(control, self._setup_seconds)
            self._group = GlooGroup(
                self._store, rank=self.rank, world_size=self.world_size, host=host, seconds=self._setup_seconds
            )
        except BaseException as error:
            cause = str(error)
            if control.failure:
                cause = str(control.failure)
            elif control.disconnected:
                cause = f"{name_ranks(control.disconnected)} ended"
            message = f"rank {self.rank} could not connect to the others: {cause}"
            self.close(message)
            if isinstance(error, RuntimeError):
                raise PeerError(message) from None
            raise

    def _exchange(self, sends: Transfers, receives: Transfers, lane: Lane) -> None:
        self._finish(self._start(sends, receives, lane))

    def _start(self, sends: Transfers, receives: Transfers, lane: Lane) -> _Pending:
        """Register the transfers with the watchdog and start them, the receives first."""
        watchdog = self._watchdog
        if watchdog.control.failure:
            raise watchdog.control.failure
        tag = int(lane)
        now = time.monotonic()
        incoming = receive_stream(tag)
        outgoing = send_stream(tag)
        waits = [watchdog.post(peer, incoming, now) for peer, _ in receives]
        waits += [watchdog.post(peer, outgoing, now) for peer, _ in sends]
        watchdog.exchange = waits
        pending = []
        for wait, (peer, tensor) in zip(waits, (*receives, *sends), strict=True):
            start_transfer = self._group.receive if wait.stream == incoming else self._group.send
            try:
                pending.append((wait, start_transfer([tensor], peer, tag)))
            except RuntimeError:
                raise watchdog.connection_error(peer) from None
        return pending

    def _finish(self, pending: _Pending) -> None:
        """Wait for the transfers one by one, and let the watchdog see which one this rank is waiting for."""
        watchdog = self._watchdog
        try:
            for wait, handle in pending:
                watchdog.wait = wait
                handle.wait(self._longest_wait)
        except RuntimeError:
            raise watchdog.connection_error(wait.peer) from None
        finally:
            watchdog.wait = None
            watchdog.exchange = []

    def _abort(self, peer: int) -> None:
        """Make the current wait for `peer` fail. The watchdog's thread calls this."""
        self._group.abort_transfers(peer, _UNUSED_TAG)

    def close(self, failure: str | None = None) -> None:
        try:
            if failure is None:
                self._watchdog.drain()
            else:
                self._watchdog.control.fail(PeerError(failure), failure)
        finally:
            self._watchdog.stop()
            self._watchdog.control.close()
            self._group = None

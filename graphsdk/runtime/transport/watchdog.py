"""A thread that ends waits that cannot finish, and reports which rank is the cause.

The transfers in one direction of one lane between two ranks form a stream. Both ranks count the transfers that they
have started (posted) in it. Comparing these counts tells a deadlock from a transfer that is only slow.
"""

import collections
import contextlib
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from graphsdk.errors import PeerError, RunError, name_ranks
from graphsdk.runtime.transport.base import Transport
from graphsdk.runtime.transport.control import Control, Status
from graphsdk.support.channel import Channel, wait_readable

_POLL_SECONDS = 0.1
_ANSWER_SECONDS = 1.0  # how long another rank may take to answer
_DEADLOCK_CHECK_SECONDS = 1.0  # the shortest time between two checks for a deadlock


def send_stream(lane: int) -> int:
    """Return the number of the stream in which a rank sends on this lane."""
    return 2 * lane


def receive_stream(lane: int) -> int:
    """Return the number of the stream in which a rank receives on this lane."""
    return 2 * lane + 1


def _is_receiving(stream: int) -> bool:
    return stream % 2 == 1


def _opposite(stream: int) -> int:
    """Return the number that the peer has for the same stream."""
    return stream ^ 1


class Wait(NamedTuple):
    """A transfer that a rank waits for. It can finish only when the peer has posted `number` transfers too."""

    peer: int
    stream: int
    number: int  # the transfer's position in its stream, counted from 1
    since: float


class Watchdog:
    """Watches one rank's transfers. The transport calls `post` for each of them, and sets `wait` while it waits."""

    def __init__(
        self, transport: Transport, channels: dict[int, Channel], timeout: float, abort: Callable[[int], None]
    ) -> None:
        """Start the thread. It calls `abort` with a rank to make the transport's wait for that rank fail."""
        self.wait: Wait | None = None
        self.exchange: list[Wait] = []  # all the transfers that were posted together with `wait`
        self.posted: collections.Counter[tuple[int, int]] = collections.Counter()  # by peer and stream
        # Shared memory keeps its own counts. This returns them as (peer, stream, count).
        self.shared_memory_counts: Callable[[], list[tuple[int, int, int]]] = list
        self._transport = transport
        self.control = Control(transport.rank, channels, self._status)
        self._timeout = timeout
        self._abort = abort
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._receives_signals = _forward_signals(self._wakeup_writer)
        self._thread = threading.Thread(target=self._watch, name="graphsdk watchdog", daemon=True)
        self._thread.start()

    def post(self, peer: int, stream: int, now: float) -> Wait:
        """Count a transfer that is about to start, and return its description."""
        number = self.posted[peer, stream] = self.posted[peer, stream] + 1
        return Wait(peer, stream, number, now)

    def stop(self) -> None:
        """End the thread, and stop forwarding signals to it."""
        self._wakeup_writer.shutdown(socket.SHUT_WR)
        self._thread.join()
        self._wakeup_reader.close()
        if self._receives_signals:
            try:
                previous = signal.set_wakeup_fd(-1)
            except ValueError:  # This is not the main thread. Python still writes to the descriptor, so it stays open.
                self._wakeup_writer.detach()
                return
            if previous != self._wakeup_writer.fileno():
                signal.set_wakeup_fd(previous)
        self._wakeup_writer.close()

    def connection_error(self, peer: int) -> RunError:
        """Return the error for a broken connection to `peer`. An earlier failure takes precedence."""
        control = self.control
        control.wait_until(lambda: control.failure or peer in control.disconnected, _ANSWER_SECONDS)
        what = "ended or closed its session" if peer in control.disconnected else "cannot be reached"
        error = PeerError(f"rank {peer} {what} while rank {control.rank} waited for it at {self._transport.position}")
        control.fail(error, str(error))
        return control.failure or error

    def drain(self) -> None:
        """Wait until no rank is still receiving from this one, because closing gloo drops what it has not sent."""
        receivers = {peer for peer, stream in self.posted if not _is_receiving(stream)}
        deadline = time.monotonic() + self._timeout
        while receivers and not self.control.failure and time.monotonic() < deadline:
            statuses = self.control.request_statuses(receivers, _ANSWER_SECONDS)
            finished = {peer for peer, status in statuses.items() if not self._is_still_receiving(peer, status)}
            receivers = receivers - finished - self.control.disconnected
            time.sleep(0.002 if receivers else 0)

    def _is_still_receiving(self, peer: int, status: Status) -> bool:
        """Return whether the peer's current exchange includes something that this rank has sent."""
        for source, stream, number, _ in status["exchange"]:
            is_from_this_rank = source == self.control.rank and _is_receiving(stream)
            if is_from_this_rank and number <= self.posted[peer, _opposite(stream)]:
                return True
        return False

    def _status(self) -> Status:
        """Return what this rank is waiting for. The counts are read last, so that they are not older than the wait."""
        status: Status = {"wait": self.wait, "exchange": self.exchange, "position": self._transport.position}
        posted = dict.copy(self.posted)  # The transport's thread may add to it meanwhile.
        counts = [(peer, stream, count) for (peer, stream), count in posted.items()]
        status["posted"] = counts + self.shared_memory_counts()
        return status

    def _watch(self) -> None:
        last_check = 0.0
        while True:
            signals = b""
            if wait_readable([self._wakeup_reader], _POLL_SECONDS):
                signals = self._wakeup_reader.recv(64)
                if not signals:  # `stop` has closed the other end.
                    return
            wait = self.wait
            if wait is None:
                continue
            if signal.SIGINT in signals and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                self.control.fail(RunError("interrupted"), f"rank {self.control.rank} was interrupted")

            now = time.monotonic()
            waited = now - wait.since
            has_timed_out = waited > self._timeout
            # The longer a wait has lasted, the less often it is checked.
            is_check_due = now - max(wait.since, last_check) > max(_DEADLOCK_CHECK_SECONDS, waited / 2)
            if not self.control.failure and (has_timed_out or is_check_due):
                self._check_wait(wait, has_timed_out)
                last_check = time.monotonic()
            if self.control.failure:
                self._abort(wait.peer)

    def _check_wait(self, wait: Wait, has_timed_out: bool) -> None:
        """Collect the status of all ranks, and fail the run if this wait is part of a deadlock or has timed out."""
        statuses = {self.control.rank: self._status()}
        statuses |= self.control.request_statuses(self.control.peers, _ANSWER_SECONDS)
        if self.wait is not wait:  # The transfer has finished meanwhile.
            return
        report = _deadlock_report(self.control.rank, statuses)
        if report is None and has_timed_out:
            report = self._timeout_report(statuses)
        if report is not None:
            self.control.fail(RunError(report), report)

    def _timeout_report(self, statuses: dict[int, Status]) -> str:
        """Name the rank at the end of this rank's chain of waits, and say what every rank is doing."""
        missing_rank = self.control.rank
        visited = set()
        while missing_rank not in visited:
            wait = _wait_of(missing_rank, statuses)
            if wait is None:
                break
            visited.add(missing_rank)
            missing_rank = wait.peer

        ranks_by_state: dict[str, list[int]] = {}
        for rank in sorted([self.control.rank, *self.control.peers]):
            if _wait_of(rank, statuses):
                state = _describe_wait(statuses[rank])
            elif rank in statuses:
                state = "alive, but not in a collective"
            elif rank in self.control.disconnected:
                state = "ended"
            else:
                state = "no answer, so it is stopped, frozen or cut off"
            ranks_by_state.setdefault(state, []).append(rank)
        lines = [f"timed out after {self._timeout:g} s: rank {missing_rank} is missing"]
        lines += [f"{name_ranks(ranks)}: {state}" for state, ranks in ranks_by_state.items()]
        lines.append("if that rank is only slow, raise HCCL_EXEC_TIMEOUT or timeout=")
        return "\n  ".join(lines)


def _wait_of(rank: int, statuses: dict[int, Status]) -> Wait | None:
    """Return what a rank is waiting for, or None if it is not waiting or has not answered."""
    fields = statuses.get(rank, {}).get("wait")
    return Wait(*fields) if fields else None


def _describe_wait(status: Status) -> str:
    return f"waiting at {status['position']} for rank {Wait(*status['wait']).peer}"


def _deadlock_report(first_rank: int, statuses: dict[int, Status]) -> str | None:
    """Describe the cycle of waits that goes through `first_rank`, or return None if there is none.

    The statuses were taken at different moments. A wait therefore counts only if the peer has not posted the matching
    transfer, since such a wait cannot have finished in the meantime.
    """
    cycle: list[int] = []
    rank = first_rank
    while rank not in cycle:
        wait = _wait_of(rank, statuses)
        if wait is None or wait.peer not in statuses:
            return None
        for peer, stream, count in statuses[wait.peer]["posted"]:
            if peer == rank and stream == _opposite(wait.stream) and count >= wait.number:
                return None
        cycle.append(rank)
        rank = wait.peer
    if rank != first_rank:  # The ranks of that other cycle report it themselves.
        return None
    arrows = " -> ".join(f"rank {waiter}" for waiter in [*cycle, first_rank])
    lines = [f"the ranks wait for each other: {arrows}"]
    lines += [f"rank {waiter}: {_describe_wait(statuses[waiter])}" for waiter in cycle]
    return "\n  ".join(lines)


def _forward_signals(writer: socket.socket) -> bool:
    """Have Python write the number of each signal to the socket, and return whether that was possible.

    Python cannot handle Ctrl-C while the main thread waits inside gloo, but in this way another thread learns of it.
    """
    writer.setblocking(False)
    with contextlib.suppress(ValueError):  # Only the main thread may do this.
        previous = signal.set_wakeup_fd(writer.fileno())
        if previous == -1:
            return True
        signal.set_wakeup_fd(previous)  # An event loop already uses this mechanism, and keeps it.
    return False

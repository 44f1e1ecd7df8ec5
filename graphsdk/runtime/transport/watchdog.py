"""Ending a wait that will not end by itself, and saying who is to blame."""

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
from graphsdk.runtime.transport.rendezvous import wait_readable
from graphsdk.support.channel import Channel

_TICK_SECONDS = 0.1
_ANSWER_SECONDS = 1.0
_PROBE_SECONDS = 1.0


class Wait(NamedTuple):
    peer: int
    stream: int  # twice the lane, plus 1 if this side receives
    number: int  # of this transfer in its stream; it ends only if the peer posts as many in the opposite one
    since: float


class Watchdog:
    """The transport calls `post` for each transfer and sets `wait`; a thread looks at them."""

    def __init__(
        self, transport: Transport, channels: dict[int, Channel], timeout: float, abort: Callable[[int], None]
    ) -> None:
        """`abort` is called from that thread, and makes the wait for the given rank fail."""
        self.wait: Wait | None = None
        self.exchange: list[Wait] = []  # all the transfers that are posted together with that one
        self.posted: collections.Counter[tuple[int, int]] = collections.Counter()  # by peer and stream
        self.other_posts: Callable[[], list[tuple[int, int, int]]] = list  # likewise, from shared memory
        self._transport = transport
        self.control = Control(transport.rank, channels, self._status)
        self._timeout = timeout
        self._abort = abort
        self._signals, self._alarm = socket.socketpair()
        self._hears_signals = _listen_for_signals(self._alarm)
        self._thread = threading.Thread(target=self._watch, name="graphsdk watchdog", daemon=True)
        self._thread.start()

    def post(self, peer: int, stream: int, now: float) -> Wait:
        number = self.posted[peer, stream] = self.posted[peer, stream] + 1
        return Wait(peer, stream, number, now)

    def stop(self) -> None:
        self._alarm.shutdown(socket.SHUT_WR)
        self._thread.join()
        self._signals.close()
        if self._hears_signals:
            try:
                previous = signal.set_wakeup_fd(-1)
            except ValueError:  # Off the main thread. Python still writes to the descriptor, so it must stay open.
                self._alarm.detach()
                return
            if previous != self._alarm.fileno():
                signal.set_wakeup_fd(previous)
        self._alarm.close()

    def explain_break(self, peer: int) -> RunError:
        """The error for a connection that broke."""
        control = self.control
        control.wait_until(lambda: control.failure or peer in control.gone, _ANSWER_SECONDS)
        what = "ended or closed its session" if peer in control.gone else "cannot be reached"
        error = PeerError(f"rank {peer} {what} while rank {control.rank} waited for it at {self._transport.position}")
        control.fail(error, str(error))
        return control.failure or error

    def drain(self) -> None:
        """Wait until nobody still reads from this rank: closing a gloo connection drops what it has not sent."""
        readers = {peer for peer, stream in self.posted if stream % 2 == 0}
        deadline = time.monotonic() + self._timeout
        while readers and not self.control.failure and time.monotonic() < deadline:
            answers = self.control.ask(readers, _ANSWER_SECONDS)
            readers = {p for p in readers - self.control.gone if p not in answers or self._reads(p, answers[p])}
            time.sleep(0.002 if readers else 0)

    def _reads(self, peer: int, status: Status) -> bool:
        return any(
            source == self.control.rank and stream % 2 and number <= self.posted[peer, stream - 1]
            for source, stream, number, _ in status["exchange"]
        )

    def _status(self) -> Status:
        status = {"wait": self.wait, "exchange": self.exchange, "position": self._transport.position}
        return status | {
            "posted": [(*key, count) for key, count in dict.copy(self.posted).items()] + self.other_posts()
        }

    def _watch(self) -> None:
        probed = 0.0
        while True:
            heard = self._signals.recv(64) if wait_readable([self._signals], _TICK_SECONDS) else None
            if heard == b"":
                return
            if (wait := self.wait) is None:
                continue
            rank, now = self.control.rank, time.monotonic()
            if heard and signal.SIGINT in heard and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                self.control.fail(RunError("interrupted"), f"rank {rank} was interrupted")
            is_late = now - wait.since > self._timeout
            if not self.control.failure and (
                is_late or now - max(wait.since, probed) > max(_PROBE_SECONDS, (now - wait.since) / 2)
            ):
                statuses = {rank: self._status()} | self.control.ask(self.control.peers, _ANSWER_SECONDS)
                probed = time.monotonic()
                if self.wait is wait and (report := _cycle(rank, statuses) or (is_late and self._stall(statuses))):
                    self.control.fail(RunError(report), report)
            if self.control.failure:
                self._abort(wait.peer)

    def _stall(self, statuses: dict[int, Status]) -> str:
        culprit, seen = self.control.rank, set()
        while culprit not in seen and statuses.get(culprit, {}).get("wait"):
            seen.add(culprit)
            culprit = statuses[culprit]["wait"][0]
        states: dict[str, list[int]] = {}
        for rank in sorted([self.control.rank, *self.control.peers]):
            if rank in statuses:
                state = _waiting(statuses[rank]) if statuses[rank]["wait"] else "alive, but not in a collective"
            else:
                state = "ended" if rank in self.control.gone else "no answer, so it is stopped, frozen or cut off"
            states.setdefault(state, []).append(rank)
        return "\n  ".join(
            [
                f"timed out after {self._timeout:g} s: rank {culprit} is missing",
                *(f"{name_ranks(ranks)}: {state}" for state, ranks in states.items()),
                "if it is only slow, raise HCCL_EXEC_TIMEOUT or timeout=",
            ]
        )


def _waiting(status: Status) -> str:
    return f"waiting at {status['position']} for rank {status['wait'][0]}"


def _cycle(rank: int, statuses: dict[int, Status]) -> str | None:
    """A deadlock through this rank. Each link needs a transfer that the next has not posted, so none can be stale."""
    path: list[int] = []
    while rank not in path and (wait := statuses.get(rank, {}).get("wait")) and wait[0] in statuses:
        peer, stream, number, _ = wait
        if any((to, side) == (rank, stream ^ 1) and count >= number for to, side, count in statuses[peer]["posted"]):
            return None
        path.append(rank)
        rank = peer
    if path[:1] != [rank]:
        return None
    arrows = " -> ".join(f"rank {waiter}" for waiter in [*path, rank])
    return "\n  ".join(
        [f"the ranks wait for each other: {arrows}", *(f"rank {r}: {_waiting(statuses[r])}" for r in path)]
    )


def _listen_for_signals(alarm: socket.socket) -> bool:
    """Python cannot handle Ctrl-C while the main thread waits inside gloo, but it can tell another thread."""
    alarm.setblocking(False)
    with contextlib.suppress(ValueError):  # not the main thread
        if (previous := signal.set_wakeup_fd(alarm.fileno())) == -1:
            return True
        signal.set_wakeup_fd(previous)  # An event loop has it.
    return False

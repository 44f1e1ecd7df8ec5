"""The control channels, on which ranks exchange set-up keys, failures and their status, but never tensors."""

import itertools
import socket
import threading
from collections.abc import Callable, Collection
from typing import Any

from graphsdk.errors import PeerError, RunError
from graphsdk.support.channel import Channel, ChannelClosed, wait_readable

Status = dict[str, Any]  # what a rank is waiting for; `Watchdog` defines the keys
_MAX_FAILURE_CHARACTERS = 10_000


class Control:
    """One rank's control channels to all the others. A background thread reads them."""

    def __init__(self, rank: int, channels: dict[int, Channel], status: Callable[[], Status]) -> None:
        """Start the reading thread. It calls `status` whenever another rank asks for this rank's status."""
        self.rank = rank
        self.peers = sorted(channels)
        self.failure: RunError | None = None  # the first failure on any rank
        self.disconnected: set[int] = set()  # the ranks whose channel has closed
        self._channels = channels
        self._status = status
        self._keys: dict[str, str] = {}
        self._answers: dict[int, dict[int, Status]] = {}
        self._questions = itertools.count()
        self._changed = threading.Condition()
        self._stop_sender, self._stop_receiver = socket.socketpair()
        self._reader = threading.Thread(target=self._read, name="graphsdk control", daemon=True)
        self._reader.start()

    def close(self) -> None:
        self._stop_sender.shutdown(socket.SHUT_WR)
        self._reader.join()
        self._stop_sender.close()
        self._stop_receiver.close()
        for channel in self._channels.values():
            channel.close()

    def wait_until(self, condition: Callable[[], object], seconds: float) -> bool:
        """Wait until a message makes the condition true, and return False if that takes longer than `seconds`."""
        with self._changed:
            return bool(self._changed.wait_for(condition, min(seconds, threading.TIMEOUT_MAX)))

    def fail(self, error: RunError, message_for_peers: str) -> None:
        """Record a failure and report it to all other ranks, unless an earlier failure is known."""
        with self._changed:
            is_first = self.failure is None
            self.failure = self.failure or error
            self._changed.notify_all()
        if is_first:
            self._send(self.peers, {"failed": message_for_peers[:_MAX_FAILURE_CHARACTERS]})

    def publish(self, key: str, value: bytes) -> None:
        """Make a value available to `lookup` on every rank."""
        self._keys[key] = value.hex()
        self._send(self.peers, {"key": key, "value": value.hex()})

    def lookup(self, key: str, seconds: float) -> bytes:
        """Return the value that some rank publishes under `key`. Like torch's stores, raise RuntimeError if none."""
        self.wait_until(lambda: key in self._keys or self.failure or self.disconnected, seconds)
        if key not in self._keys:
            # One rank may have finished and disconnected while another rank's key is still on its way.
            self.wait_until(lambda: key in self._keys, 0.5)
        if key not in self._keys:
            raise RuntimeError("a rank left or stalled before all were connected")
        return bytes.fromhex(self._keys[key])

    def request_statuses(self, ranks: Collection[int], seconds: float) -> dict[int, Status]:
        """Ask these ranks for their status, and return the answers that arrive within `seconds`."""
        question = next(self._questions)
        answers = self._answers[question] = {}
        self._send(ranks, {"question": question})
        self.wait_until(lambda: all(rank in answers or rank in self.disconnected for rank in ranks), seconds)
        return dict(self._answers.pop(question))

    def _send(self, ranks: Collection[int], message: dict[str, Any]) -> None:
        for rank in ranks:
            if rank not in self.disconnected:
                self._channels[rank].try_send(message)

    def _read(self) -> None:
        """Handle the messages of the other ranks until `close` is called."""
        rank_of = {channel: rank for rank, channel in self._channels.items()}
        while True:
            ready = wait_readable([self._stop_receiver, *rank_of], 60)
            if self._stop_receiver in ready:
                return
            for channel in ready:
                try:
                    message = channel.receive()
                except ChannelClosed:
                    message = {}
                if "question" in message:
                    channel.try_send({"answer": message["question"], "status": self._status()})
                    continue
                with self._changed:
                    if "key" in message:
                        self._keys[message["key"]] = message["value"]
                    elif "answer" in message:
                        answers = self._answers.get(message["answer"], {})  # An answer that is too late is dropped.
                        answers[rank_of[channel]] = message["status"]
                    elif "failed" in message:
                        self.failure = self.failure or PeerError(message["failed"])
                    else:
                        self.disconnected.add(rank_of.pop(channel))
                    self._changed.notify_all()

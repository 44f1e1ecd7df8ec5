"""What ranks tell each other beside payloads: set-up keys, failures, and where each of them is waiting."""

import itertools
import socket
import threading
from collections.abc import Callable, Collection
from typing import Any

from graphsdk.errors import PeerError, RunError
from graphsdk.runtime.transport.rendezvous import wait_readable
from graphsdk.support.channel import Channel, ChannelClosed

Status = dict[str, Any]


class Control:
    def __init__(self, rank: int, channels: dict[int, Channel], status: Callable[[], Status]) -> None:
        """`status` is called from another thread."""
        self.rank = rank
        self.peers = sorted(channels)
        self.failure: RunError | None = None
        self.gone: set[int] = set()
        self._channels = channels
        self._status = status
        self._keys: dict[str, str] = {}
        self._answers: dict[int, dict[int, Status]] = {}
        self._questions = itertools.count()
        self._changed = threading.Condition()
        self._stop, self._stopped = socket.socketpair()
        self._reader = threading.Thread(target=self._read, name="graphsdk control", daemon=True)
        self._reader.start()

    def close(self) -> None:
        self._stop.shutdown(socket.SHUT_WR)
        self._reader.join()
        self._stop.close()
        self._stopped.close()
        for channel in self._channels.values():
            channel.close()

    def wait_until(self, condition: Callable[[], object], seconds: float) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(condition, min(seconds, threading.TIMEOUT_MAX)))

    def fail(self, error: RunError, news: str) -> None:
        """Stop the world, unless something else already has."""
        with self._changed:
            is_first = self.failure is None
            self.failure = self.failure or error
            self._changed.notify_all()
        if is_first:
            self._tell(self.peers, {"failed": news[:10000]})

    def publish(self, key: str, value: bytes) -> None:
        self._keys[key] = value.hex()
        self._tell(self.peers, {"key": key, "value": value.hex()})

    def lookup(self, key: str, seconds: float) -> bytes:
        self.wait_until(lambda: key in self._keys or self.failure or self.gone, seconds)
        if key not in self._keys:
            self.wait_until(lambda: key in self._keys, 0.5)  # A rank that is done may have left before the rest speak.
        if key not in self._keys:
            raise RuntimeError("a rank left or stalled before all were connected")
        return bytes.fromhex(self._keys[key])

    def ask(self, ranks: Collection[int], seconds: float) -> dict[int, Status]:
        """The status of those ranks that answer in time."""
        question = next(self._questions)
        answers = self._answers[question] = {}
        self._tell(ranks, {"question": question})
        self.wait_until(lambda: all(rank in answers or rank in self.gone for rank in ranks), seconds)
        return dict(self._answers.pop(question))

    def _tell(self, ranks: Collection[int], message: dict[str, Any]) -> None:
        for rank in ranks:
            if rank not in self.gone:
                self._channels[rank].try_send(message)

    def _read(self) -> None:
        ranks = {channel: rank for rank, channel in self._channels.items()}
        while self._stopped not in (ready := wait_readable([self._stopped, *ranks], 60)):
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
                        self._answers.get(message["answer"], {})[ranks[channel]] = message["status"]
                    elif "failed" in message:
                        self.failure = self.failure or PeerError(message["failed"])
                    else:
                        self.gone.add(ranks.pop(channel))
                    self._changed.notify_all()

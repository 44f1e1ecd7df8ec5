"""Messages between processes, over a stream socket.

A message is a header, then JSON, then the bytes of the numpy arrays that it holds. Pickle is never used, because
loading a pickle can run code.
"""

import json
import select
import socket
import struct
import threading
from typing import Any

import numpy as np

_HEADER = struct.Struct("<4sI")
_MAGIC = b"gs01"  # The digits are the version of the protocol.
_ARRAY = "\0array"  # the JSON key under which an array's dtype and shape stand in for the array


class ChannelClosed(Exception):
    """The other end is gone, has stalled past the socket's time-out, or does not speak this protocol."""


class Channel:
    """One end of a connection that carries dicts. Several threads may send, but only one may receive."""

    def __init__(self, connection: socket.socket, max_text_bytes: int | None = None) -> None:
        """Wrap a socket. `max_text_bytes` is for an untrusted peer: it limits messages, and allows no arrays."""
        self.socket = connection
        self._limit = max_text_bytes
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self.socket.close()

    def send(self, message: dict[str, Any]) -> None:
        """Send a dict of JSON values and numpy arrays, or raise ChannelClosed."""
        buffers: list[Any] = []

        def describe(array: np.ndarray[Any, Any]) -> dict[str, Any]:
            buffers.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            # A dtype that numpy does not define itself, such as bfloat16, can be told only by its name.
            dtype = array.dtype.name if array.dtype.kind == "V" else array.dtype.str
            return {_ARRAY: [dtype, array.shape]}

        text = json.dumps(message, default=describe).encode()
        try:
            with self._sending:
                for part in (_HEADER.pack(_MAGIC, len(text)) + text, *buffers):
                    view = memoryview(part)
                    while view:  # Unlike sendall, this times out only when no byte at all can be sent.
                        sent = self.socket.send(view)
                        view = view[sent:]
        except OSError as error:
            raise ChannelClosed(str(error)) from None

    def try_send(self, message: dict[str, Any]) -> None:
        """Send, ignoring a closed peer."""
        try:
            self.send(message)
        except ChannelClosed:
            return

    def receive(self) -> dict[str, Any]:
        """Wait for the next message and return it, or raise ChannelClosed."""
        try:
            magic, size = _HEADER.unpack(self._receive_into(bytearray(_HEADER.size)))
            is_too_long = self._limit and size > self._limit
            if magic != _MAGIC or is_too_long:
                raise ChannelClosed("not a graphsdk message")
            message = json.loads(
                self._receive_into(bytearray(size)), object_hook=None if self._limit else self._read_array
            )
        except (OSError, ValueError, RecursionError) as error:
            raise ChannelClosed(str(error)) from None
        if not isinstance(message, dict):
            raise ChannelClosed("not a graphsdk message")
        return message

    def _read_array(self, entry: dict[str, Any]) -> Any:
        """Receive the array that a JSON object stands for. Any other object is returned as it is."""
        if not isinstance(entry.get(_ARRAY), list):
            return entry
        dtype, shape = entry[_ARRAY]
        if dtype == "bfloat16":
            import ml_dtypes  # noqa: F401  (The import registers the name with numpy.)
        array = np.empty(shape, dtype)
        self._receive_into(array.reshape(-1).view(np.uint8))
        return array

    def _receive_into(self, buffer: Any) -> Any:
        view = memoryview(buffer)
        while view:
            count = self.socket.recv_into(view)
            if not count:
                raise ChannelClosed("closed")
            view = view[count:]
        return buffer


def wait_readable(sources: list[Any], seconds: float) -> list[Any]:
    """Wait until some of these sockets or channels can be read, and return those. After `seconds`, return none.

    This uses poll, because select fails on descriptors above 1023.
    """
    poller = select.poll()
    for source in sources:
        poller.register(source, select.POLLIN)
    ready = dict(poller.poll(seconds * 1000))
    return [source for source in sources if source.fileno() in ready]

"""Messages between processes: JSON with numpy arrays beside it, over a stream socket. Never pickle."""

import json
import socket
import struct
import threading
from typing import Any

import numpy as np

_HEADER = struct.Struct("<4sI")
_MAGIC = b"gs01"  # with the version of all the messages
_ARRAY = "\0array"


class ChannelClosed(Exception):
    """The other end is gone, has stalled past the socket's time-out, or does not speak this protocol."""


class Channel:
    def __init__(self, connection: socket.socket, max_text_bytes: int | None = None) -> None:
        """With `max_text_bytes`, the other end is not trusted with memory, and may send no arrays."""
        self.socket = connection
        self._limit = max_text_bytes
        self._sending = threading.Lock()

    def fileno(self) -> int:
        return self.socket.fileno()

    def close(self) -> None:
        self.socket.close()

    def send(self, message: dict[str, Any]) -> None:
        buffers: list[Any] = []

        def describe(array: np.ndarray[Any, Any]) -> dict[str, Any]:
            buffers.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            return {_ARRAY: [array.dtype.str if array.dtype.kind != "V" else array.dtype.name, array.shape]}

        text = json.dumps(message, default=describe).encode()
        try:
            with self._sending:
                for part in (_HEADER.pack(_MAGIC, len(text)) + text, *buffers):
                    view = memoryview(part)
                    while view:  # Unlike sendall, this times out only when nothing moves.
                        view = view[self.socket.send(view) :]
        except OSError as error:
            raise ChannelClosed(str(error)) from None

    def try_send(self, message: dict[str, Any]) -> None:
        """For news that is of no use to a process that is gone."""
        try:
            self.send(message)
        except ChannelClosed:
            return

    def receive(self) -> dict[str, Any]:
        try:
            magic, size = _HEADER.unpack(self._fill(bytearray(_HEADER.size)))
            if magic != _MAGIC or size > (self._limit or size):
                raise ChannelClosed("not a graphsdk message")
            message = json.loads(self._fill(bytearray(size)), object_hook=None if self._limit else self._read_array)
        except (OSError, ValueError, RecursionError) as error:
            raise ChannelClosed(str(error)) from None
        if not isinstance(message, dict):
            raise ChannelClosed("not a graphsdk message")
        return message

    def _read_array(self, entry: dict[str, Any]) -> Any:
        if not isinstance(entry.get(_ARRAY), list):
            return entry
        dtype, shape = entry[_ARRAY]
        if dtype == "bfloat16":
            import ml_dtypes  # noqa: F401  (teaches numpy the name)
        array = np.empty(shape, dtype)
        self._fill(array.reshape(-1).view(np.uint8))
        return array

    def _fill(self, buffer: Any) -> Any:
        view = memoryview(buffer)
        while view:
            count = self.socket.recv_into(view)
            if not count:
                raise ChannelClosed("closed")
            view = view[count:]
        return buffer

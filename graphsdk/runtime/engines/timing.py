"""Making the spans of a profile."""

import contextlib
import os
import time
from collections.abc import Iterator

from graphsdk.ir import Node
from graphsdk.runtime.profile import TimedSpan
from graphsdk.runtime.transport.base import Transport


def source_of(node: Node) -> str:
    """Return the user's file and line, without the folder."""
    return os.path.basename(str(node.source or ""))


@contextlib.contextmanager
def timed(
    transport: Transport, spans: list[TimedSpan], name: str, *, op: str = "", source: str = "", engine: str = ""
) -> Iterator[None]:
    """Add a span for the `with` block, with the waiting and the bytes that the transport counts meanwhile."""
    waits = transport.waits = []
    transport.bytes_sent = 0
    start = time.monotonic()
    try:
        yield
    finally:
        transport.waits = None
    span = TimedSpan(
        rank=transport.rank,
        node=name,
        op=op,
        source=source,
        start=start,
        seconds=time.monotonic() - start,
        waits=waits,
        bytes_sent=transport.bytes_sent,
        engine=engine,
    )
    spans.append(span)

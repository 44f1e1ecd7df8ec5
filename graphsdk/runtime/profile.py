"""Where the time of a run went."""

import collections
import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from graphsdk.support import notebook
from graphsdk.support.files import PathLike, write_atomically
from graphsdk.support.text import format_bytes

_PRINTED_NODES = 10


class TimedSpan(NamedTuple):
    """The time that one step of a run took on one rank."""

    rank: int
    node: str
    op: str
    source: str  # the user's file and line
    start: float  # in seconds on the machine's monotonic clock, which all its processes share
    seconds: float
    waits: list[tuple[float, float]]  # the start and duration of each period spent waiting for other ranks
    bytes_sent: int
    engine: str  # "torch", "native" or "onnxruntime", or empty for a step that belongs to no node


@dataclasses.dataclass
class _Total:
    """The summed time of several spans."""

    compute_ms: float = 0.0
    waiting_ms: float = 0.0

    def add(self, span: TimedSpan) -> None:
        waiting_seconds = sum(seconds for _, seconds in span.waits)
        self.compute_ms += (span.seconds - waiting_seconds) * 1e3
        self.waiting_ms += waiting_seconds * 1e3

    def cells(self) -> tuple[str, str]:
        return f"{self.compute_ms:.3f}", f"{self.waiting_ms:.3f}"


class Profile:
    """Collects the time that each step of a run took on each rank, and which engine ran it.

    Pass one as `profile=` to any number of runs, and then print it or save it as a trace.
    """

    def __init__(self) -> None:
        self._spans: list[TimedSpan] = []

    @property
    def bytes_sent(self) -> dict[int, int]:
        """The number of payload bytes that each rank has sent, by rank."""
        totals: collections.Counter[int] = collections.Counter()
        for span in self._spans:
            totals[span.rank] += span.bytes_sent
        return dict(sorted(totals.items()))

    def save(self, path: PathLike) -> Path:
        """Write a Chrome trace, which Perfetto can show. Each rank has a lane, and waiting is nested in its node.

        Args:
            path: The JSON file to write.

        Returns:
            The path of the file.

        Raises:
            FileError: The file cannot be written.
        """
        events: list[dict[str, object]] = [
            {"ph": "M", "name": kind, "pid": rank, "tid": rank, "args": {"name": f"rank {rank}"}}
            for rank in self.bytes_sent
            for kind in ("process_name", "thread_name")
        ]
        origin = min((span.start for span in self._spans), default=0)
        for span in self._spans:
            events += _trace_events(span, origin)
        return write_atomically(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode())

    def __str__(self) -> str:
        rows = [("compute ms", "waiting ms", "top nodes, over all ranks")]
        for (node, engine), total in self._node_totals()[:_PRINTED_NODES]:
            rows.append((*total.cells(), f"{node} on {engine}" if engine else node))
        rows.append(("compute ms", "waiting ms", "ranks"))
        for rank, sent, total in self._rank_totals():
            rows.append((*total.cells(), f"rank {rank}, {sent} sent"))
        return "\n".join(f"{compute:>10}  {waiting:>10}  {label}" for compute, waiting, label in rows)

    def _repr_html_(self) -> str:
        if not self._spans:
            return notebook.paragraph("This profile is empty. Pass it to a run as profile=.")
        ranks = [(rank, *total.cells(), sent) for rank, sent, total in self._rank_totals()]
        nodes = [(node, engine, *total.cells()) for (node, engine), total in self._node_totals()]
        node_columns = ("node", "engine", "compute ms", "waiting ms")
        parts = [
            notebook.heading("Time by rank"),
            notebook.table(("rank", "compute ms", "waiting ms", "sent"), ranks),
            notebook.heading("Slowest nodes, over all ranks"),
            notebook.table(node_columns, nodes[:_PRINTED_NODES]),
        ]
        if len(nodes) > _PRINTED_NODES:
            others = nodes[_PRINTED_NODES:]
            parts.append(notebook.collapsed(f"{len(others)} more", notebook.table(node_columns, others)))
        return "".join(parts)

    def _add(self, spans: Iterable[TimedSpan]) -> None:
        self._spans.extend(spans)

    def _node_totals(self) -> list[tuple[tuple[str, str], _Total]]:
        """Return each node's label and engine with its time over all ranks, the slowest first."""
        totals: dict[tuple[str, str], _Total] = collections.defaultdict(_Total)
        for span in self._spans:
            label = f"{span.node} ({span.source})" if span.source else span.node
            totals[label, span.engine].add(span)
        return sorted(totals.items(), key=lambda item: item[1].compute_ms + item[1].waiting_ms, reverse=True)

    def _rank_totals(self) -> list[tuple[int, str, _Total]]:
        """Return each rank with the amount that it sent, as text, and its time."""
        totals: dict[int, _Total] = collections.defaultdict(_Total)
        for span in self._spans:
            totals[span.rank].add(span)
        return [(rank, format_bytes(sent), totals[rank]) for rank, sent in self.bytes_sent.items()]


def _trace_events(span: TimedSpan, origin: float) -> list[dict[str, object]]:
    """Return a Chrome trace event for the span, and one for each of its waits. Times count from `origin`."""

    def event(name: str, category: str, start: float, seconds: float) -> dict[str, object]:
        return {
            "ph": "X",
            "name": name,
            "cat": category,
            "pid": span.rank,
            "tid": span.rank,
            "args": {"op": span.op, "source": span.source, "bytes_sent": span.bytes_sent, "engine": span.engine},
            "ts": round((start - origin) * 1e6, 3),
            "dur": round(seconds * 1e6, 3),
        }

    category = "communication" if span.waits else "compute"
    waits = [event("waiting", "wait", start, seconds) for start, seconds in span.waits]
    return [event(span.node, category, span.start, span.seconds), *waits]

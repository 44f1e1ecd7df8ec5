"""Where the time of a run went."""

import collections
import json
from pathlib import Path
from typing import NamedTuple

from graphsdk.errors import ConfigError
from graphsdk.support.files import PathLike, write_atomically
from graphsdk.support.text import format_bytes


class Span(NamedTuple):
    rank: int
    node: str
    op: str
    source: str
    start: float  # seconds on the machine's monotonic clock, which its processes share
    seconds: float
    waits: list[tuple[float, float]]  # the start and length of each stretch spent on other ranks
    bytes_sent: int


class Profile:
    """Pass one as `profile=` to any number of runs, then print or save it."""

    def __init__(self) -> None:
        self._spans: list[Span] = []

    @property
    def bytes_sent(self) -> dict[int, int]:
        """Payload bytes, by rank."""
        totals: dict[int, int] = {}
        for span in sorted(self._spans):
            totals[span.rank] = totals.get(span.rank, 0) + span.bytes_sent
        return totals

    def save(self, path: PathLike) -> Path:
        """Write a Chrome trace, for Perfetto: one lane for each rank, with waiting nested in its node."""
        origin = min((span.start for span in self._spans), default=0)
        events: list[dict[str, object]] = [
            {"ph": "M", "name": kind, "pid": rank, "tid": rank, "args": {"name": f"rank {rank}"}}
            for rank in self.bytes_sent
            for kind in ("process_name", "thread_name")
        ]
        for span in self._spans:
            details = {"op": span.op, "source": span.source, "bytes_sent": span.bytes_sent}
            slices = [(span.node, "communication" if span.waits else "compute", span.start, span.seconds)]
            slices += [("waiting", "wait", start, seconds) for start, seconds in span.waits]
            events += [
                {"ph": "X", "name": name, "cat": category, "pid": span.rank, "tid": span.rank, "args": details}
                | {"ts": round((start - origin) * 1e6, 3), "dur": round(seconds * 1e6, 3)}
                for name, category, start, seconds in slices
            ]
        return write_atomically(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode())

    def __str__(self) -> str:
        totals: dict[object, list[float]] = collections.defaultdict(lambda: [0, 0])
        for span in self._spans:
            waiting = sum(seconds for _, seconds in span.waits)
            for key in (span.rank, f"{span.node} ({span.source})" if span.source else span.node):
                totals[key][0] += (span.seconds - waiting) * 1e3
                totals[key][1] += waiting * 1e3
        nodes = sorted((key for key in totals if isinstance(key, str)), key=lambda key: -sum(totals[key]))
        rows = [(node, node) for node in nodes[:10]]
        ranks = [(rank, f"rank {rank}, {format_bytes(sent)} sent") for rank, sent in self.bytes_sent.items()]
        lines = []
        for title, entries in (("top nodes, over all ranks", rows), ("ranks", ranks)):
            lines.append(f"{'compute ms':>10}  {'waiting ms':>10}  {title}")
            lines += [f"{totals[key][0]:10.3f}  {totals[key][1]:10.3f}  {text}" for key, text in entries]
        return "\n".join(lines)


def spans_of(profile: Profile | None) -> list[Span] | None:
    """The list that a run adds to."""
    if profile is not None and not isinstance(profile, Profile):
        raise ConfigError(f"profile takes a graphsdk.Profile(), which you then save or print; got {profile!r:.60}")
    return None if profile is None else profile._spans

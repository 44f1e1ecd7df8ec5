"""Writing played tracks as a Chrome trace, which Perfetto shows."""

import json
from collections.abc import Iterator, Sequence

from graphsdk.errors import name_ranks
from graphsdk.planning.timeline import WAITING, Track, kind_of

# Perfetto takes long to open more slices. Above this number, only passes and waits are drawn.
_MAX_OPERATIONS = 100_000

TraceEvent = dict[str, object]


def trace_bytes(tracks: Sequence[Track]) -> bytes:
    """Return a trace with one process for each track. Operators and waits are nested in their passes."""
    operation_count = sum(count for track in tracks for _, count in track.counted())
    events: list[TraceEvent] = []
    for track in tracks:
        name = {"name": name_ranks(track.ranks)}
        events.append({"ph": "M", "name": "process_name", "pid": track.ranks[0], "args": name})
        events.append(
            {"ph": "M", "name": "process_sort_index", "pid": track.ranks[0], "args": {"sort_index": track.ranks[0]}}
        )
        events += _slices(track, shows_operations=operation_count <= _MAX_OPERATIONS)
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}, separators=(",", ":")).encode()


def _slices(track: Track, *, shows_operations: bool) -> Iterator[TraceEvent]:
    def event(name: str, category: str, start: float, stop: float) -> TraceEvent:
        # Both ends are rounded to nanoseconds alike, since Perfetto drops slices that overlap without nesting.
        start_ns, stop_ns = round(start * 1e9), round(stop * 1e9)
        place = {"pid": track.ranks[0], "tid": track.ranks[0], "ts": start_ns / 1e3, "dur": (stop_ns - start_ns) / 1e3}
        return {"ph": "X", "name": name, "cat": category, **place}

    lengths = {section: track.seconds_in(section) for section in track.timed}
    has_meeting = {section: any(own.meeting for own in timed) for section, timed in track.timed.items()}
    waits, now = iter(track.waits), 0.0
    for occurrence in track.work.order:
        section, start = track.work.sections[occurrence.section], now
        inner: list[TraceEvent] = []
        if shows_operations or has_meeting[section]:
            for operation, computing, sending, meeting in track.timed[section]:
                wait = next(waits) if meeting else 0
                if wait:
                    inner.append(event(WAITING, "wait", now, now + wait))
                begin, now = now + wait, now + wait + computing + sending
                if shows_operations:
                    node = operation.node
                    category = "communication" if operation.message else kind_of(operation)
                    details = {"op": node.op.name, "source": str(node.source), "flops": operation.flops}
                    inner.append(event(node.name, category, begin, now) | {"args": details})
        else:
            now += lengths[section]
        if now > start:
            yield event(occurrence.label, "pass", start, now)
            yield from inner

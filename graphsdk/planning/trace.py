"""Writing played lanes as a Chrome trace, which Perfetto shows."""

import json
from collections.abc import Iterator, Sequence

from graphsdk.errors import name_ranks
from graphsdk.planning.timeline import WAITING, Lane, kind_of

# Perfetto takes long to open more slices. Above this number, only passes and waits are drawn.
_MAX_OPERATIONS = 100_000

TraceEvent = dict[str, object]


def trace_bytes(lanes: Sequence[Lane]) -> bytes:
    """Return a trace with a track for each lane. Operators and waits are nested in their passes."""
    operation_count = sum(count for lane in lanes for _, count in lane.counted())
    events: list[TraceEvent] = []
    for lane in lanes:
        name = {"name": name_ranks(lane.ranks)}
        events.append({"ph": "M", "name": "process_name", "pid": lane.ranks[0], "args": name})
        events.append(
            {"ph": "M", "name": "process_sort_index", "pid": lane.ranks[0], "args": {"sort_index": lane.ranks[0]}}
        )
        events += _slices(lane, shows_operations=operation_count <= _MAX_OPERATIONS)
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}, separators=(",", ":")).encode()


def _slices(lane: Lane, *, shows_operations: bool) -> Iterator[TraceEvent]:
    def event(name: str, category: str, start: float, stop: float) -> TraceEvent:
        # Both ends are rounded to nanoseconds alike, since Perfetto drops slices that overlap without nesting.
        start_ns, stop_ns = round(start * 1e9), round(stop * 1e9)
        place = {"pid": lane.ranks[0], "tid": lane.ranks[0], "ts": start_ns / 1e3, "dur": (stop_ns - start_ns) / 1e3}
        return {"ph": "X", "name": name, "cat": category, **place}

    lengths = {section: lane.seconds_in(section) for section in lane.timed}
    has_meeting = {section: any(own.meeting for own in timed) for section, timed in lane.timed.items()}
    waits, now = iter(lane.waits), 0.0
    for occurrence in lane.work.order:
        section, start = lane.work.sections[occurrence.section], now
        inner: list[TraceEvent] = []
        if shows_operations or has_meeting[section]:
            for operation, computing, sending, meeting in lane.timed[section]:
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

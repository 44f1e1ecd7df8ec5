"""The deadlock check: it runs all ranks' events as blocking calls, to see whether they match and finish."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from graphsdk.analysis.communication import UNKNOWN_DTYPE, CommunicationTrace, Event
from graphsdk.checker.cycles import wait_cycles
from graphsdk.checker.findings import REMEDIES, Finding, finding, ranks_by_value
from graphsdk.checker.groups import check_groups, check_ties
from graphsdk.errors import name_ranks
from graphsdk.ir import dims

_MAX_VARIANTS_SHOWN = 4
# By the direction of an event that would wait for ever: the finding's code, and what the other ranks lack.
UNMATCHED = {
    "send": ("unmatched-send", "no HcomReceive for it"),
    "receive": ("unmatched-receive", "no HcomSend for it"),
    None: ("missing-collective", "no further collective"),
}
# A user cannot add, remove or move the sends and receives that `grad` makes, so those have remedies of their own.
_UNMATCHED_GRADIENT_REMEDY = REMEDIES["gradient-mismatch"]
_GRADIENT_CYCLE_REMEDY = (
    "a send waits for its receive, so give neighbouring stages one order of forward and backward passes; if they have "
    "it, name the sends and receives of each call of grad with through="
)


def check_communication(traces: Mapping[int, CommunicationTrace], world_size: int) -> list[Finding]:
    """Return the errors in the communication among these ranks. Ranks with no trace are taken to do their part."""
    findings = check_groups(traces, world_size) or check_ties(traces, world_size)
    return findings or _DeadlockCheck(traces, world_size).run()


def mismatches(events: Mapping[int, Event]) -> list[Finding]:
    """Return how the ranks' events of one collective, or a send and its receive, disagree.

    `events` holds one event for each rank, in the order of the group.
    """
    first = next(iter(events.values()))
    distinct = list({id(event): event for event in events.values()}.values())

    def report(code: str, subject: str, show: Callable[[Event], object]) -> Finding:
        shown = {rank: str(show(event)) for rank, event in events.items()}
        variants = [f"{text} on {name_ranks(ranks)}" for text, ranks in ranks_by_value(shown).items()]
        listed = " against ".join(variants[:_MAX_VARIANTS_SHOWN])
        places = {rank: f"{event.label}, {shown[rank]}" for rank, event in events.items()}
        return finding(code, f"at {first.name} the ranks disagree on the {subject}: {listed}", places)

    def differ(field: str) -> bool:
        return len({getattr(event, field) for event in distinct} - {None}) > 1  # A dump may not tell a field.

    if first.direction is None and differ("op"):
        return [report("operator-mismatch", "operator", lambda event: event.op)]
    if differ("branch"):
        return [report("divergent-condition", "condition", lambda event: event.branch or "always")]
    if differ("gradient_of"):
        return [report("gradient-mismatch", "gradient", lambda event: f"that of their transfer {event.gradient_of}")]
    if differ("tag"):
        return [report("tag-mismatch", "tag", lambda event: f"sr_tag {event.tag}")]
    findings = []
    has_same_tensor_count = len({len(event.shapes) for event in distinct}) == 1
    shapes_by_tensor = zip(*(event.shapes for event in distinct), strict=True)
    if not has_same_tensor_count or any(map(_shapes_conflict, shapes_by_tensor)):
        findings.append(report("shape-mismatch", "shape", lambda event: event.payload))
    dtypes_by_tensor = zip(*(event.dtypes for event in distinct), strict=True)
    if has_same_tensor_count and any(len(set(dtypes) - {UNKNOWN_DTYPE}) > 1 for dtypes in dtypes_by_tensor):
        findings.append(report("dtype-mismatch", "dtype", lambda event: ", ".join(event.dtypes)))
    if differ("reduction"):
        findings.append(report("reduction-mismatch", "reduction", lambda event: event.reduction))
    if differ("root"):
        findings.append(report("root-mismatch", "root", lambda event: f"root_rank {event.root}"))
    return findings


def count_mismatches(events: Mapping[int, Event], members: Sequence[int]) -> list[Finding]:
    """Return a finding for the first pair of ranks whose counts in an HcomAllToAllV do not fit, if there is one."""
    present = [(place, rank, events[rank]) for place, rank in enumerate(members) if rank in events]
    for sender_place, sender, sending in present:
        if not sending.send_counts:
            continue
        for receiver_place, receiver, receiving in present:
            if not receiving.recv_counts:
                continue
            sent = sending.send_counts[receiver_place]
            expected = receiving.recv_counts[sender_place]
            if sent != expected:
                message = (
                    f"at {sending.name} rank {sender} sends {sent} elements to rank {receiver}, "
                    f"which expects {expected}"
                )
                return [finding("count-mismatch", message, {sender: sending.label, receiver: receiving.label})]
    return []


def _shapes_conflict(shapes: Sequence[dims.Shape | None]) -> bool:
    """Return whether some of these shapes differ whatever the feeds are."""
    known = {shape for shape in shapes if shape is not None}
    if len({len(shape) for shape in known}) > 1:
        return True
    for sizes in map(set, zip(*known, strict=True)):
        numbers = set(filter(dims.is_static, sizes))
        names = [size for size in sizes if isinstance(size, str)]
        if len(numbers) > 1 or any(dims.differ(names[0], name) for name in names[1:]):
            return True
    return False


class _GroupBarrier:
    """Counts the ranks of one group that have arrived at its next collective."""

    def __init__(self, members: Sequence[int], traces: Mapping[int, CommunicationTrace]) -> None:
        self.members = members
        self.expected = [rank for rank in members if rank in traces]
        self.arrived_count = 0
        self.has_one_trace = len({id(traces[rank]) for rank in self.expected}) == 1


class _DeadlockCheck:
    """Advances each rank through its events until none can go on, and explains why any rank is left waiting."""

    def __init__(self, traces: Mapping[int, CommunicationTrace], world_size: int) -> None:
        self._traces = traces
        self._world_size = world_size
        self._position = dict.fromkeys(traces, 0)  # the index of each rank's current event
        self._waiting_at: dict[int, Event] = {}
        self._findings: list[Finding] = []
        self._reported: set[int] = set()  # the ranks whose wait a finding already explains
        self._barriers: dict[tuple[str, Sequence[int]], _GroupBarrier] = {}
        self._barriers_by_rank: dict[int, dict[str, _GroupBarrier]] = {rank: {} for rank in traces}

    def run(self) -> list[Finding]:
        ready = list(self._traces)
        while ready:
            rank = ready.pop()
            events = self._traces[rank].events
            if self._position[rank] < len(events):
                event = self._waiting_at[rank] = events[self._position[rank]]
                for released in self._arrive(rank, event):
                    del self._waiting_at[released]
                    self._position[released] += 1
                    ready.append(released)
        self._report_unmatched_events()
        self._report_wait_cycles()
        return self._findings

    def _barrier(self, rank: int, group: str) -> _GroupBarrier:
        own_barriers = self._barriers_by_rank[rank]
        if group not in own_barriers:
            members = self._traces[rank].members(group, rank, self._world_size) or ()
            if (group, members) not in self._barriers:
                self._barriers[group, members] = _GroupBarrier(members, self._traces)
            own_barriers[group] = self._barriers[group, members]
        return own_barriers[group]

    def _arrive(self, rank: int, event: Event) -> Sequence[int]:
        """Let a rank arrive at an event, and return the ranks that can now go on."""
        barrier = self._barrier(rank, event.group)
        if event.peer is None:
            barrier.arrived_count += 1
            if barrier.arrived_count < len(barrier.expected):
                return ()
            barrier.arrived_count = 0
            ranks = barrier.expected
            if barrier.has_one_trace and not event.has_counts:
                return ranks  # They have all reached the very same event.
        else:
            peer = barrier.members[event.peer]
            if peer not in self._traces:
                return (rank,)
            if peer not in self._waiting_at or not self._is_counterpart(rank, event, peer, self._waiting_at[peer]):
                return ()
            ranks = sorted((rank, peer))

        events = {member: self._waiting_at[member] for member in ranks}
        findings = mismatches(events)
        if event.has_counts and not findings:
            findings = count_mismatches(events, barrier.members)
        if findings:  # Nobody can tell what these ranks would do after a mismatch, so they stop here.
            self._findings += findings
            self._reported.update(ranks)
            return ()
        return ranks

    def _is_counterpart(self, rank: int, event: Event, other_rank: int, other: Event) -> bool:
        """Return whether `other` is the kind of event that a rank at `event` needs `other_rank` to reach."""
        if other.group != event.group:
            return False
        if event.peer is None or other.peer is None:
            return event.peer is None and other.peer is None
        others_peer = self._barrier(other_rank, other.group).members[other.peer]
        return other.direction != event.direction and others_peer == rank

    def _waits(self) -> Iterator[tuple[list[int], list[int]]]:
        """Yield each set of ranks that wait together and are not yet reported, with the ranks that they wait for."""
        together: dict[_GroupBarrier | int, list[int]] = {}
        for rank, event in sorted(self._waiting_at.items()):
            if rank not in self._reported:
                key = self._barrier(rank, event.group) if event.peer is None else rank
                together.setdefault(key, []).append(rank)
        for ranks in together.values():
            event = self._waiting_at[ranks[0]]
            barrier = self._barrier(ranks[0], event.group)
            if event.peer is None:
                yield ranks, sorted(set(barrier.expected) - set(ranks))
            else:
                yield ranks, [barrier.members[event.peer]]

    def _has_counterpart_ahead(self, rank: int, other_rank: int) -> bool:
        event = self._waiting_at[rank]
        remaining = self._traces[other_rank].events[self._position[other_rank] :]
        return any(self._is_counterpart(rank, event, other_rank, other) for other in remaining)

    def _report_unmatched_events(self) -> None:
        """Report the ranks that wait for an event that another rank does not have at all."""
        for ranks, awaited in list(self._waits()):
            absent = [other for other in awaited if not self._has_counterpart_ahead(ranks[0], other)]
            if not absent:
                continue
            event = self._waiting_at[ranks[0]]
            code, lacking = UNMATCHED[event.direction]
            message = (
                f"{name_ranks(ranks)} would wait for ever at {event.name}: "
                f"there is {lacking} in the group {event.group!r} on {name_ranks(absent)}"
            )
            places = {rank: self._waiting_at[rank].label for rank in ranks}
            for other in absent:
                if other in self._waiting_at:
                    places[other] = f"is at {self._waiting_at[other].label}"
            remedy = _UNMATCHED_GRADIENT_REMEDY if event.gradient_of else None
            self._findings.append(finding(code, message, places, others=absent, remedy=remedy))
            self._reported.update(ranks)

    def _report_wait_cycles(self) -> None:
        for cycle in wait_cycles({rank: awaited[0] for ranks, awaited in self._waits() for rank in ranks}):
            self._report_cycle(cycle)

    def _report_cycle(self, cycle: Sequence[int]) -> None:
        closed = [*cycle, cycle[0]]
        places = {}
        for rank, awaited in zip(cycle, closed[1:], strict=True):
            event = self._waiting_at[rank]
            places[rank] = f"{event.label} in {event.group!r} waits for rank {awaited}"
        arrows = " -> ".join(f"rank {rank}" for rank in closed)
        remedy = _GRADIENT_CYCLE_REMEDY if any(self._waiting_at[rank].gradient_of for rank in cycle) else None
        self._findings.append(finding("wait-cycle", f"the ranks wait for each other: {arrows}", places, remedy=remedy))

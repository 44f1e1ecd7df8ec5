"""Playing all ranks' events as blocking calls, to see whether they match and finish."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from graphsdk.analysis.communication import RECEIVE, SEND, Event, Trace
from graphsdk.checker.findings import Finding, finding, ranks_by_value
from graphsdk.checker.groups import check_groups, check_ties
from graphsdk.errors import name_ranks
from graphsdk.ir import dims


def play(traces: Mapping[int, Trace], world_size: int) -> list[Finding]:
    """The errors among these ranks. Ranks that are left out are taken to do their part."""
    return check_groups(traces, world_size) or check_ties(traces, world_size) or _Game(traces, world_size).run()


def mismatches(events: Mapping[int, Event]) -> list[Finding]:
    """How the events that meet in one collective, or in a send and its receive, disagree. Keys are in group order."""
    first = next(iter(events.values()))
    distinct = list({id(event): event for event in events.values()}.values())

    def report(code: str, what: str, show: Callable[[Event], object]) -> Finding:
        values = {rank: str(show(event)) for rank, event in events.items()}
        sides = [f"{value} on {name_ranks(ranks)}" for value, ranks in ranks_by_value(values).items()]
        message = f"at {first.name} the ranks disagree on the {what}: {' against '.join(sides[:4])}"
        return finding(code, message, {rank: f"{event.label}, {values[rank]}" for rank, event in events.items()})

    def differ(field: str) -> bool:
        return len({getattr(event, field) for event in distinct}) > 1

    if differ("op") and first.peer is None:
        return [report("operator-mismatch", "operator", lambda event: event.op)]
    if differ("branch"):
        return [report("divergent-condition", "condition", lambda event: event.branch or "always")]
    if differ("tag"):
        return [report("tag-mismatch", "tag", lambda event: f"sr_tag {event.tag}")]
    found = []
    same_count = len({len(event.shapes) for event in distinct}) == 1
    if not same_count or any(map(_conflict, zip(*(event.shapes for event in distinct), strict=True))):
        found.append(report("shape-mismatch", "shape", lambda event: event.payload))
    if same_count and differ("dtypes"):
        found.append(report("dtype-mismatch", "dtype", lambda event: ", ".join(event.dtypes)))
    if differ("reduction"):
        found.append(report("reduction-mismatch", "reduction", lambda event: event.reduction))
    if differ("root"):
        found.append(report("root-mismatch", "root", lambda event: f"root_rank {event.root}"))
    return found


def count_mismatches(events: Mapping[int, Event], members: Sequence[int]) -> list[Finding]:
    """The first pair of ranks whose counts in an HcomAllToAllV do not fit."""
    known = [(at, rank, events[rank]) for at, rank in enumerate(members) if rank in events]
    for i, sender, sending in known:
        for j, receiver, receiving in known:
            if sending.send_counts and receiving.recv_counts and sending.send_counts[j] != receiving.recv_counts[i]:
                message = (
                    f"at {sending.name} rank {sender} sends {sending.send_counts[j]} elements to rank {receiver}, "
                    f"which expects {receiving.recv_counts[i]}"
                )
                return [finding("count-mismatch", message, {sender: sending.label, receiver: receiving.label})]
    return []


def _conflict(shapes: Sequence[dims.Shape | None]) -> bool:
    known = {shape for shape in shapes if shape is not None}
    if len({len(shape) for shape in known}) > 1:
        return True
    for sizes in map(set, zip(*known, strict=True)):
        numbers = set(filter(dims.is_static, sizes))
        names = [size for size in sizes if isinstance(size, str)]
        if len(numbers) > 1 or any(dims.differ(names[0], name) for name in names[1:]):
            return True
    return False


class _Meeting:
    """One group's next collective."""

    def __init__(self, members: Sequence[int], playing: Mapping[int, Trace]) -> None:
        self.members = members
        self.expected = [rank for rank in members if rank in playing]
        self.arrived = 0


class _Game:
    def __init__(self, traces: Mapping[int, Trace], world_size: int) -> None:
        self.traces = traces
        self.world_size = world_size
        self.position = dict.fromkeys(traces, 0)
        self.waiting: dict[int, Event] = {}
        self.findings: list[Finding] = []
        self.explained: set[int] = set()
        self.meetings: dict[tuple[str, Sequence[int]], _Meeting] = {}
        self.meetings_of: dict[int, dict[str, _Meeting]] = {rank: {} for rank in traces}

    def meeting(self, rank: int, group: str) -> _Meeting:
        if group not in self.meetings_of[rank]:
            members = self.traces[rank].members(group, rank, self.world_size) or ()
            if (group, members) not in self.meetings:
                self.meetings[group, members] = _Meeting(members, self.traces)
            self.meetings_of[rank][group] = self.meetings[group, members]
        return self.meetings_of[rank][group]

    def run(self) -> list[Finding]:
        ready = list(self.traces)
        while ready:
            rank = ready.pop()
            events = self.traces[rank].events
            if self.position[rank] < len(events):
                event = self.waiting[rank] = events[self.position[rank]]
                for released in self.arrive(rank, event):
                    del self.waiting[released]
                    self.position[released] += 1
                    ready.append(released)
        self.findings += self.never_reached()
        return self.findings + list(self.cycles())

    def arrive(self, rank: int, event: Event) -> Sequence[int]:
        """The ranks that go on because this one has come."""
        meeting = self.meeting(rank, event.group)
        if event.peer is None:
            meeting.arrived += 1
            if meeting.arrived < len(meeting.expected):
                return ()
            meeting.arrived, ranks = 0, meeting.expected
        elif (peer := meeting.members[event.peer]) not in self.traces:
            return (rank,)
        elif peer in self.waiting and self.pairs(rank, event, peer, self.waiting[peer]):
            ranks = sorted((rank, peer))
        else:
            return ()
        events = {rank: self.waiting[rank] for rank in ranks}
        found = mismatches(events) if any(other is not event for other in events.values()) else []
        if event.op == "HcomAllToAllV" and not found:
            found = count_mismatches(events, meeting.members)
        if found:  # What these ranks would do next is anybody's guess, so they stop here.
            self.findings += found
            self.explained.update(ranks)
            return ()
        return ranks

    def pairs(self, rank: int, event: Event, other_rank: int, other: Event) -> bool:
        """Whether `other` is what a rank at `event` needs of `other_rank`."""
        if other.group != event.group or (event.peer is None) != (other.peer is None):
            return False
        return other.peer is None or (
            other.op != event.op and self.meeting(other_rank, other.group).members[other.peer] == rank
        )

    def awaited(self) -> Iterator[tuple[list[int], list[int]]]:
        """Each set of ranks that wait together, and the ranks that they wait for."""
        together: dict[object, list[int]] = {}
        for rank, event in sorted(self.waiting.items()):
            if rank not in self.explained:
                together.setdefault(self.meeting(rank, event.group) if event.peer is None else rank, []).append(rank)
        for ranks in together.values():
            event = self.waiting[ranks[0]]
            meeting = self.meeting(ranks[0], event.group)
            yield (
                ranks,
                sorted(set(meeting.expected) - set(ranks)) if event.peer is None else [meeting.members[event.peer]],
            )

    def never_reached(self) -> list[Finding]:
        found = []
        for ranks, others in list(self.awaited()):
            event = self.waiting[ranks[0]]
            absent = [
                other
                for other in others
                if not any(
                    self.pairs(ranks[0], event, other, e) for e in self.traces[other].events[self.position[other] :]
                )
            ]
            if absent:
                code, lacking = {
                    SEND: ("unmatched-send", "no HcomReceive for it"),
                    RECEIVE: ("unmatched-receive", "no HcomSend for it"),
                }.get(event.op, ("missing-collective", "no further collective"))
                message = f"{name_ranks(ranks)} would wait for ever at {event.name}: there is {lacking} in the group "
                places = {rank: self.waiting[rank].label for rank in ranks}
                places |= {other: f"is at {self.waiting[other].label}" for other in absent if other in self.waiting}
                found.append(finding(code, f"{message}{event.group!r} on {name_ranks(absent)}", places, absent))
                self.explained.update(ranks)
        return found

    def cycles(self) -> Iterator[Finding]:
        follows = {rank: others[0] for ranks, others in self.awaited() for rank in ranks}
        while follows:
            rank, path = next(iter(follows)), []
            while rank in follows:
                path.append(rank)
                rank = follows.pop(rank)
            if rank in path:
                cycle = path[path.index(rank) :]
                places = {
                    waiter: f"{self.waiting[waiter].label} in {self.waiting[waiter].group!r} waits for rank {awaited}"
                    for waiter, awaited in zip(cycle, [*cycle[1:], rank], strict=True)
                }
                arrows = " -> ".join(f"rank {waiter}" for waiter in [*cycle, rank])
                yield finding("wait-cycle", f"the ranks wait for each other: {arrows}", places)

"""Playing the ranks' schedules against each other. A collective or a transfer starts when all its ranks have come."""

import collections
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from graphsdk.errors import GraphError
from graphsdk.planning.hardware import Hardware
from graphsdk.planning.operations import NodeCost
from graphsdk.planning.sections import RankWork, Section
from graphsdk.planning.timing import Network, Spread, compute_seconds
from graphsdk.planning.traffic import Message
from graphsdk.planning.world import World

PRODUCTS = "products"
ATTENTION = "attention"
OTHER_OPERATORS = "other operators"
WAITING = "waiting"


class Meeting(NamedTuple):
    """The tracks that must all have come before a message starts."""

    group: str
    leaders: tuple[int, ...]
    is_point_to_point: bool


class TimedNode(NamedTuple):
    operation: NodeCost
    compute_seconds: float
    message_seconds: float
    meeting: Meeting | None  # None if the track waits for no other


class _Stretch(NamedTuple):
    """The time up to the next meeting, and that meeting's message."""

    seconds: float
    end: TimedNode | None


class Track:
    """The time of one rank, and of those that it stands for.

    Attributes:
        ranks: All of them. The first is the leader.
        work: That of the one that computes the most.
        waits: The seconds that it waits at each of its meetings.
        seconds: When it has finished.
    """

    def __init__(self, world: World, ranks: Sequence[int], hardware: Hardware, network: Network) -> None:
        self.ranks = ranks
        self.work = max(dict.fromkeys(world.work[rank] for rank in ranks), key=_amount_of_work)
        self.waits: list[float] = []
        self.seconds = 0.0
        self._world = world
        self._hardware = hardware
        self._network = network
        self._routes: dict[Hashable, tuple[set[Spread], Meeting | None]] = {}
        self.timed = {section: list(map(self._time, section.operations)) for section in self.work.repeats}

    def _time(self, operation: NodeCost) -> TimedNode:
        seconds, message = compute_seconds(operation, self._hardware), operation.message
        if message is None:
            return TimedNode(operation, seconds, 0, None)
        key = message.group, message.pattern, message.place
        if key not in self._routes:
            self._routes[key] = self._route(message)
        spreads, meeting = self._routes[key]
        return TimedNode(operation, seconds, max(self._network.seconds(message, own) for own in spreads), meeting)

    def _route(self, message: Message) -> tuple[set[Spread], Meeting | None]:
        partners = {tuple(self._world.partners(message, rank)) for rank in self.ranks}
        own_partners = self._world.partners(message, self.ranks[0])
        leaders = tuple(dict.fromkeys(self._world.leaders[rank] for rank in own_partners))
        meeting = Meeting(message.group, leaders, message.is_point_to_point)
        return set(map(self._network.spread, partners)), meeting if len(leaders) > 1 else None

    def meetings(self) -> Iterator[TimedNode]:
        """Run up to each operation that must meet other tracks, and yield it. The caller moves the clock past it."""
        stretches = {section: list(_stretches(timed)) for section, timed in self.timed.items()}
        for occurrence in self.work.order:
            for seconds, end in stretches[self.work.sections[occurrence.section]]:
                self.seconds += seconds
                if end is not None:
                    yield end

    def seconds_in(self, section: Section) -> float:
        """Return the time of a section, without its waits."""
        return sum(own.compute_seconds + own.message_seconds for own in self.timed[section])

    def counted(self) -> Iterator[tuple[TimedNode, int]]:
        """Yield each operation, with the number of times that it runs."""
        for section, count in self.work.repeats.items():
            for timed in self.timed[section]:
                yield timed, count

    def seconds_by_part(self, total: float) -> dict[str, float]:
        """Divide a run of this length into kinds of computing, the messages of each group, and waiting."""
        parts: dict[str, float] = collections.defaultdict(
            float, dict.fromkeys((PRODUCTS, ATTENTION, OTHER_OPERATORS), 0)
        )
        for (operation, computing, sending, _), count in self.counted():
            if operation.message is not None:
                parts[f"messages in {operation.message.group}"] += sending * count
            parts[kind_of(operation)] += computing * count
        parts[WAITING] = total - sum(parts.values())
        return {part: seconds for part, seconds in parts.items() if seconds > total * 1e-9}


def _amount_of_work(work: RankWork) -> tuple[int, int]:
    return work.flops, sum(len(section.operations) * count for section, count in work.repeats.items())


def kind_of(operation: NodeCost) -> str:
    if not operation.flops:
        return OTHER_OPERATORS
    return PRODUCTS if operation.work.visible_share is None else ATTENTION


def _stretches(operations: Sequence[TimedNode]) -> Iterator[_Stretch]:
    seconds = 0.0
    for timed in operations:
        seconds += timed.compute_seconds
        if timed.meeting is None:
            seconds += timed.message_seconds
        else:
            yield _Stretch(seconds, timed)
            seconds = 0.0
    yield _Stretch(seconds, None)


def tracks_of(world: World, hardware: Hardware, servers: Sequence[Hashable]) -> dict[int, Track]:
    """Return a track for each leader, before it is played."""
    network = Network(hardware, servers)
    followers = collections.defaultdict(list)
    for rank, leader in enumerate(world.leaders):
        followers[leader].append(rank)
    return {leader: Track(world, ranks, hardware, network) for leader, ranks in followers.items()}


def play(tracks: dict[int, Track]) -> float:
    """Run all tracks to their ends, and return the time at which the last has finished."""
    positions = {leader: track.meetings() for leader, track in tracks.items()}
    arrived: dict[Meeting, dict[int, TimedNode]] = collections.defaultdict(dict)
    running = list(tracks)
    while running:
        leader = running.pop()
        timed = next(positions[leader], None)
        if timed is None:
            continue
        assert timed.meeting is not None
        present = arrived[timed.meeting]
        present[leader] = timed
        if len(present) == len(timed.meeting.leaders):
            start = max(tracks[own].seconds for own in present)
            for own, own_timed in arrived.pop(timed.meeting).items():
                tracks[own].waits.append(start - tracks[own].seconds)
                tracks[own].seconds = start + own_timed.message_seconds
                running.append(own)
    for present in arrived.values():
        rank, timed = next(iter(present.items()))
        raise GraphError(
            f"rank {rank} would wait for ever at {timed.operation.node.label} if each If took its costlier branch, so "
            "the time cannot be estimated; leave out the hardware"
        )
    return max(track.seconds for track in tracks.values())

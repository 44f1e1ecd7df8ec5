"""The figures of one job, as the reports, the charts and the search read them."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence

from graphsdk.planning.hardware import Hardware
from graphsdk.planning.timeline import Track, play, tracks_of
from graphsdk.planning.world import World

WEIGHTS = "weights"
STATE = "state"
ACTIVATIONS = "activations"
GRADIENTS = "gradients"


@dataclasses.dataclass(frozen=True)
class RankEstimate:
    """What one rank holds, computes and sends in one run. `Estimate.ranks` has one for each rank.

    Args:
        weights_bytes: Its constants, and its variables other than the state.
        state_bytes: Its KV cache, or its optimiser's state with any master weights.
        peak_activation_bytes: The most that its inputs and computed values, gradients included, take at one time.
        flops: Twice the multiply-adds of its products, convolutions and attention, masked scores included.
        sent_bytes: What it sends, if each group forms a ring.
        sent_by_group: The same by group, and then by kind of collective, such as "all-reduce".
    """

    weights_bytes: int
    state_bytes: int
    peak_activation_bytes: int
    flops: int
    sent_bytes: int
    sent_by_group: dict[str, dict[str, int]]

    @property
    def memory_bytes(self) -> int:
        """The memory that it needs: the sum of the first three figures."""
        return self.weights_bytes + self.state_bytes + self.peak_activation_bytes


class Figures:
    """Adds up a world's work, and plays it if there is hardware.

    Attributes:
        tracks: The played tracks, by their leaders. Without hardware there are none.
        seconds: The time of a run, or None without hardware.
    """

    def __init__(self, title: str, world: World, hardware: Hardware | None, servers: Sequence[Hashable] | None) -> None:
        """`servers` has the server of each rank. By default, the ranks fill the hardware's servers in order."""
        self.title = title
        self.world = world
        self.hardware = hardware
        self.ranks = [self._rank_estimate(rank) for rank in range(len(world.work))]
        self.tracks: dict[int, Track] = {}
        self.seconds: float | None = None
        self.server_count = 1
        if hardware is not None:
            servers = servers or servers_in_order(len(self.ranks), hardware)
            self.server_count = len(set(servers))
            self.tracks = tracks_of(world, hardware, servers)
            self.seconds = play(self.tracks)

    def _rank_estimate(self, rank: int) -> RankEstimate:
        work, traffic = self.world.work[rank], self.world.traffic(rank)
        by_group: dict[str, dict[str, int]] = {}
        for (group, pattern), nbytes in traffic.items():
            by_group.setdefault(group, {})[pattern.value] = nbytes
        return RankEstimate(
            weights_bytes=work.weights_bytes,
            state_bytes=work.state_bytes,
            peak_activation_bytes=work.peak_bytes,
            flops=work.flops,
            sent_bytes=sum(traffic.values()),
            sent_by_group=by_group,
        )

    @functools.cached_property
    def fullest_rank(self) -> int:
        return max(range(len(self.ranks)), key=lambda rank: self.ranks[rank].memory_bytes)

    @property
    def memory_bytes(self) -> int:
        """What the fullest rank needs."""
        return self.ranks[self.fullest_rank].memory_bytes

    @property
    def fits(self) -> bool | None:
        return None if self.hardware is None else self.memory_bytes <= self.hardware.memory_bytes

    @functools.cached_property
    def busiest_track(self) -> Track:
        """The track that waits least, and so decides the time."""
        return max(self.tracks.values(), key=lambda track: track.seconds - sum(track.waits))

    def memory_by_part(self) -> dict[str, int]:
        """Divide the fullest rank's peak. Whatever the backward pass and the update compute counts as gradients."""
        work = self.world.work[self.fullest_rank]
        forward = sum(nbytes for origin, nbytes in work.peak_by_origin.items() if origin.is_forward)
        parts = {
            WEIGHTS: work.weights_bytes,
            STATE: work.state_bytes,
            ACTIVATIONS: forward,
            GRADIENTS: work.peak_bytes - forward,
        }
        return {part: nbytes for part, nbytes in parts.items() if nbytes}

    def seconds_by_part(self) -> dict[str, float]:
        return {} if self.seconds is None else self.busiest_track.seconds_by_part(self.seconds)

    def notes(self) -> list[str]:
        """Return what had to be assumed about the graphs."""
        works = list(dict.fromkeys(self.world.work))
        nodes = [node for work in works for node in work.graph.walk()]
        notes = []
        if any(
            node.traits.collective and node.traits.collective.count_ports and not node.type.is_static for node in nodes
        ):
            notes.append("each rank is taken to get as many rows in an all-to-all as it sends")
        if guessed := [node for work in works for node in work.guessed]:
            notes.append(f"a size that depends on the data is taken at its largest, first at {guessed[0].label}")
        if branching := [node for node in nodes if node.is_if]:
            notes.append(f"each If counts as its costlier branch, first {branching[0].label}")
        if opaque := [node for node in nodes if node.traits.opaque]:
            notes.append(f"operators that graphsdk does not know count no FLOPs, first {opaque[0].label}")
        return notes


def servers_in_order(rank_count: int, hardware: Hardware) -> list[int]:
    return [rank // hardware.cards_per_server for rank in range(rank_count)]

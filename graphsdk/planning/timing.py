"""How long an operation takes on given hardware."""

import collections
import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from graphsdk.planning.hardware import Hardware, Links
from graphsdk.planning.operations import NodeCost
from graphsdk.planning.traffic import Message, Pattern


def compute_seconds(operation: NodeCost, hardware: Hardware) -> float:
    """Return the time of an operation without its message.

    That is the longer of its times for arithmetic and for memory, as in the roofline model.
    """
    efficiency = hardware.efficiency
    moved_bytes = operation.fused_bytes if hardware.fuses_operators else operation.moved_bytes
    if hardware.fuses_operators and not moved_bytes and operation.message is None:
        return 0
    memory_seconds = moved_bytes / (hardware.memory_bytes_per_second * efficiency.memory)
    return hardware.operator_seconds + max(memory_seconds, _arithmetic_seconds(operation, hardware))


def _arithmetic_seconds(operation: NodeCost, hardware: Hardware) -> float:
    if not operation.flops:
        return 0
    at_peak = operation.flops / hardware.peak_flops(operation.dtype)
    visible_share = operation.work.visible_share
    if visible_share is None:
        return at_peak / hardware.efficiency.products
    return at_peak * visible_share / hardware.efficiency.attention


class Spread(NamedTuple):
    """How the ranks that take part in a message lie on servers."""

    rank_count: int
    server_count: int
    fewest_on_a_server: int


class Network:
    """The links between the ranks. `servers` has the server of each rank."""

    def __init__(self, hardware: Hardware, servers: Sequence[Hashable]) -> None:
        self._hardware = hardware
        self._servers = servers
        self.seconds = functools.cache(self._seconds)

    def spread(self, ranks: Iterable[int]) -> Spread:
        counts = collections.Counter(self._servers[rank] for rank in ranks)
        return Spread(counts.total(), len(counts), min(counts.values()))

    def _seconds(self, message: Message, spread: Spread) -> float:
        links = self._links(message.pattern, spread)
        bandwidth = links.bytes_per_second * self._hardware.efficiency.links
        return (
            message.rounds(spread.rank_count) * links.latency + message.bytes_on_a_link(spread.rank_count) / bandwidth
        )

    def _links(self, pattern: Pattern, spread: Spread) -> Links:
        """Return the bandwidth and the mean latency that a message sees."""
        inside = self._hardware.inside
        if spread.server_count == 1:
            return inside
        between = self._hardware.links_between_servers()
        if pattern is Pattern.ALL_TO_ALL:
            leaving_share = (spread.rank_count - spread.fewest_on_a_server) / (spread.rank_count - 1)
            bandwidth, latency = between.bytes_per_second / leaving_share, between.latency
        else:
            # Several rings run side by side, and each leaves a server through another card.
            bandwidth = between.bytes_per_second * spread.fewest_on_a_server
            crossing_share = spread.server_count / spread.rank_count
            latency = crossing_share * between.latency + (1 - crossing_share) * inside.latency
        return Links(bandwidth if spread.fewest_on_a_server == 1 else min(bandwidth, inside.bytes_per_second), latency)

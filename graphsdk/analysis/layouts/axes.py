"""The sets of ranks along which layouts are inferred. On a TP x DP mesh, they are its rows and its columns."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from graphsdk.ir.graph import Graph
from graphsdk.ir.node import WORLD_GROUP

Ranks = tuple[int, ...]
Members = Mapping[int, Ranks]  # for each rank of a group, the set that it belongs to


class Reach(enum.Enum):
    """How a group lies to an axis."""

    SAME = enum.auto()  # It has exactly the ranks of the axis.
    WIDER = enum.auto()  # It has those and more, as the world has on a mesh.
    ACROSS = enum.auto()  # No two ranks of the axis are in one of its sets.
    OVERLAPPING = enum.auto()


class Axis:
    """One set of ranks that holds no smaller sets of a group.

    Attributes:
        name: The group that messages name for it.
        ranks: Its ranks, in the order of that group.
    """

    def __init__(self, name: str, ranks: Ranks, members: Mapping[str, Members]) -> None:
        self.name = name
        self.ranks = ranks
        self._members = members
        self.reaches = {group: self._reach_of(own) for group, own in members.items()}

    def _reach_of(self, members: Members) -> Reach:
        sets = [members.get(rank) for rank in self.ranks]
        first_ranks = {own[0] if own else -1 - rank for rank, own in zip(self.ranks, sets, strict=True)}
        if len(first_ranks) == 1:
            return Reach.SAME if len(sets[0] or ()) == len(self.ranks) else Reach.WIDER
        return Reach.ACROSS if len(first_ranks) == len(self.ranks) else Reach.OVERLAPPING

    def is_within(self, group: str) -> bool:
        """Return whether a collective of this group joins all the ranks of the axis."""
        return self.reaches.get(group) in (Reach.SAME, Reach.WIDER)

    def members(self, group: str, rank: int) -> Ranks:
        return self._members.get(group, {}).get(rank, (rank,))


class _RankSet(NamedTuple):
    group: str
    ranks: Ranks


def axes_of(graphs: Sequence[Graph]) -> list[Axis]:
    """Return the axes of a world. A group counts even if no collective uses it, since that may be the mistake."""
    distinct = list(dict.fromkeys(graphs))
    members = _members_by_group(distinct, len(graphs))
    used = {node.attrs["group"] for graph in distinct for node in graph.nodes if node.traits.collective}
    seen: dict[frozenset[int], _RankSet] = {}
    for group in sorted(members, key=lambda group: group not in used):
        for ranks in _distinct_sets(members[group]):
            seen.setdefault(frozenset(ranks), _RankSet(group, ranks))
    rank_sets = [own for whole in seen.values() for own in _smallest_sets(whole, members, whole.group in used)]
    return [Axis(group, ranks, members) for group, ranks in rank_sets if len(ranks) > 1]


def _members_by_group(graphs: Sequence[Graph], world_size: int) -> dict[str, dict[int, Ranks]]:
    members: dict[str, dict[int, Ranks]] = {}
    for group, rank_sets in dict.fromkeys(item for graph in graphs for item in graph.groups.items()):
        for ranks in rank_sets:
            if max(ranks) < world_size:
                members.setdefault(group, {}).update(dict.fromkeys(ranks, ranks))
    members[WORLD_GROUP] = dict.fromkeys(range(world_size), tuple(range(world_size)))
    return members


def _distinct_sets(members: Members) -> list[Ranks]:
    return list({ranks[0]: ranks for ranks in members.values()}.values())


def _smallest_sets(whole: _RankSet, members: Mapping[str, Members], is_used: bool) -> Iterator[_RankSet]:
    """Yield the set itself, unless smaller groups divide it. Those are axes in their own right.

    If they divide it in one way only, as "tp" does a world that declares no "dp", the other axis has no group of its
    own. Its sets are then yielded under the name of the whole.
    """
    inside = set(whole.ranks)
    smaller = {ranks for own in members.values() for ranks in _distinct_sets(own) if 1 < len(ranks) < len(inside)}
    parts = list({frozenset(ranks): ranks for ranks in sorted(smaller) if inside.issuperset(ranks)}.values())
    if {rank for ranks in parts for rank in ranks} != inside:
        yield whole
    elif is_used and len({len(ranks) for ranks in parts}) == 1 and sum(map(len, parts)) == len(inside):
        yield from (_RankSet(whole.group, column) for column in zip(*parts, strict=True))

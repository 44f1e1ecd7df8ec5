"""RankPartitions of the world into sets of ranks that hold equal values. Groups need not form a grid for these."""

import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence

from graphsdk.ir.node import WORLD_GROUP, RankSets


def lowest_connected_rank(declared: Mapping[str, RankSets], groups: Sequence[str], rank: int) -> int:
    """Return the lowest rank that these groups connect to `rank`. It serves as the name of that set of ranks."""
    if WORLD_GROUP in groups:
        return 0
    return _lowest_in_groups(tuple(declared.get(group, ()) for group in groups)).get(rank, rank)


@functools.lru_cache(maxsize=64)
def _lowest_in_groups(groups: tuple[RankSets, ...]) -> dict[int, int]:
    return _lowest_connected(ranks for rank_sets in groups for ranks in rank_sets)


def _lowest_connected(rank_sets: Iterable[Sequence[int]]) -> dict[int, int]:
    """Merge the sets that overlap, by union-find, and return the lowest rank in each rank's merged set."""
    parents: dict[int, int] = {}

    def root_of(rank: int) -> int:
        while parents.setdefault(rank, rank) != rank:
            parents[rank] = parents[parents[rank]]
            rank = parents[rank]
        return rank

    for ranks in rank_sets:
        roots = {root_of(rank) for rank in ranks}
        parents.update(dict.fromkeys(roots, min(roots, default=0)))
    return {rank: root_of(rank) for rank in parents}


class RankPartition:
    """Disjoint sets of ranks that cover the world. `RankPartitions` makes each once, so they compare by identity."""

    def __init__(self, lowest: tuple[int, ...]) -> None:
        self.lowest = lowest  # for each rank, the lowest rank of its set

    def unites(self, ranks: Iterable[int]) -> bool:
        """Return whether these ranks all lie in one set."""
        return len({self.lowest[rank] for rank in ranks}) <= 1


class RankPartitions:
    """The `Lattice` for a world whose ranks are all known. It remembers its results, as a world may be large."""

    def __init__(self, declared_by_rank: Sequence[Mapping[str, RankSets]], *, has_one_graph: bool) -> None:
        """Start from each rank's declarations of groups. `has_one_graph` says that all ranks run the same graph."""
        self._declared_by_rank = declared_by_rank
        self._has_one_graph = has_one_graph
        self._ranks = range(len(declared_by_rank))
        self._by_lowest: dict[tuple[int, ...], RankPartition] = {}
        self._within: dict[str, RankPartition] = {}
        self._meets: dict[tuple[RankPartition, RankPartition], RankPartition] = {}
        self._joins: dict[tuple[RankPartition, RankPartition], RankPartition] = {}
        self._across: dict[tuple[RankPartition, str], RankPartition] = {}
        self.everywhere = self._by_label(0 for _ in self._ranks)
        self.nowhere = self._by_label(self._ranks)

    def uniting(self, ranks: Sequence[int]) -> list[RankPartition]:
        """Return those of the partitions made so far in which these ranks all lie in one set."""
        return [partition for partition in self._by_lowest.values() if partition.unites(ranks)]

    def within(self, groups: Iterable[str]) -> RankPartition:
        result = self.nowhere
        for group in groups:
            if group not in self._within:
                self._within[group] = self._partition_of(group)
            result = self.join(result, self._within[group])
        return result

    def meet(self, first: RankPartition, second: RankPartition) -> RankPartition:
        if first is second or first is self.everywhere:
            return second
        if (first, second) not in self._meets:
            self._meets[first, second] = self._by_label(zip(first.lowest, second.lowest, strict=True))
        return self._meets[first, second]

    def join(self, first: RankPartition, second: RankPartition) -> RankPartition:
        if first is second or first is self.nowhere:
            return second
        if (first, second) not in self._joins:
            lowest = _lowest_connected(zip(self._ranks, first.lowest, second.lowest, strict=True))
            self._joins[first, second] = self._by_label(lowest[rank] for rank in self._ranks)
        return self._joins[first, second]

    def across(self, inputs: RankPartition, group: str) -> RankPartition:
        """Unite the ranks at the same place in sets whose members bring equal inputs, place by place.

        With several graphs nothing is kept, because `inputs` does not tell what the other members' graphs bring.
        """
        if not self._has_one_graph or group == WORLD_GROUP:
            return self.nowhere
        if (inputs, group) not in self._across:
            labels: dict[int, Hashable] = {}
            kinds: dict[tuple[int, ...], int] = {}  # a number for each distinct list of inputs
            for members in self._declared_by_rank[0].get(group, ()):
                brought = tuple(inputs.lowest[rank] for rank in members if rank in self._ranks)
                kind = kinds.setdefault(brought, len(kinds))
                labels.update({rank: (kind, place) for place, rank in enumerate(members)})
            self._across[inputs, group] = self._by_label(labels.get(rank, rank) for rank in self._ranks)
        return self._across[inputs, group]

    def _partition_of(self, group: str) -> RankPartition:
        """Put each rank in the set that its own graph declares for it, or else in one that another graph does."""
        if group == WORLD_GROUP:
            return self.everywhere
        numbers: dict[frozenset[int], int] = {}  # a number for each distinct set of ranks
        labels_by_declaration: dict[RankSets, dict[int, Hashable]] = {}
        labels: dict[int, Hashable] = {}
        for rank, declared in enumerate(self._declared_by_rank):
            rank_sets = declared.get(group, ())
            own_labels = labels_by_declaration.get(rank_sets)
            if own_labels is None:
                own_labels = labels_by_declaration[rank_sets] = {}
                for members in rank_sets:
                    label = (group, numbers.setdefault(frozenset(members), len(numbers)))
                    own_labels.update(dict.fromkeys(members, label))
                    for member in members:
                        labels.setdefault(member, label)
            if rank in own_labels:
                labels[rank] = own_labels[rank]
        return self._by_label(labels.get(rank, rank) for rank in self._ranks)

    def _by_label(self, labels: Iterable[Hashable]) -> RankPartition:
        """Return the partition that unites the ranks with equal labels. There is one label for each rank."""
        first_with_label: dict[Hashable, int] = {}
        lowest = tuple(first_with_label.setdefault(label, rank) for rank, label in enumerate(labels))
        return self._by_lowest.setdefault(lowest, RankPartition(lowest))

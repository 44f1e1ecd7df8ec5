"""The ranks of a job: what each does, and which ranks stand for others that are alike."""

import collections
from collections.abc import Sequence

from graphsdk.ir import Graph
from graphsdk.ir.node import WORLD_GROUP
from graphsdk.planning.sections import RankWork
from graphsdk.planning.sizes import Sizes, explaining_sizes
from graphsdk.planning.traffic import Message, Pattern
from graphsdk.transforms.shard.schemes.driver import SchemePlan
from graphsdk.transforms.shard.schemes.sample import FoldedStage
from graphsdk.transforms.shard.schemes.settings import Scheme

Traffic = dict[tuple[str, Pattern], int]  # by group and kind of collective


class World:
    """The work of all ranks.

    Attributes:
        work: That of each rank.
        leaders: For each rank, the rank whose time is played for it. The ranks of a stage that `shard` made keep in
            step, so one track stands for them all.
    """

    def __init__(self, work: Sequence[RankWork], leaders: Sequence[int]) -> None:
        self.work = work
        self.leaders = leaders
        self._members_by_rank: dict[tuple[RankWork, str], dict[int, Sequence[int]]] = {}

    @classmethod
    def of_graphs(cls, graphs: Sequence[Graph], sizes: Sizes) -> "World":
        """Return the world of one graph for each rank. Their collectives must fit together."""
        by_graph = {graph: RankWork(FoldedStage.of_whole(graph), sizes) for graph in dict.fromkeys(graphs)}
        return cls([by_graph[graph] for graph in graphs], range(len(graphs)))

    @classmethod
    def of_scheme(cls, graph: Graph, scheme: Scheme, sizes: Sizes, *, is_exact: bool = True) -> "World":
        """Return the world that `shard` would give. Unless `is_exact`, all ranks of a stage count as its first."""
        plan = SchemePlan(graph, scheme, hints={})
        stage_size = scheme.rank_count // scheme.pp
        first_ranks = plan.first_ranks_by_share() if is_exact else [0] * stage_size
        samples = {rank: plan.write_sample(rank) for rank in dict.fromkeys(first_ranks)}
        with explaining_sizes(sizes, scheme.keywords()):
            stages = {rank: [RankWork(stage, sizes) for stage in sample] for rank, sample in samples.items()}
        work = [stages[rank][stage] for stage in range(scheme.pp) for rank in first_ranks]
        return cls(work, [rank - rank % stage_size for rank in range(scheme.rank_count)])

    def members(self, group: str, rank: int) -> Sequence[int]:
        """Return the ranks that a group stands for on this rank."""
        if group == WORLD_GROUP:
            return range(len(self.work))
        key = self.work[rank], group
        if key not in self._members_by_rank:
            rank_sets = self.work[rank].communication.groups.get(group, ())
            self._members_by_rank[key] = {member: ranks for ranks in rank_sets for member in ranks}
        return self._members_by_rank[key][rank]

    def partners(self, message: Message, rank: int) -> Sequence[int]:
        """Return the ranks that take part in a message: its group, or its sender and its receiver."""
        members = self.members(message.group, rank)
        if message.place is None or not message.is_point_to_point:
            return members
        peer = members[message.place]
        return (rank, peer) if message.pattern is Pattern.SEND else (peer, rank)

    def traffic(self, rank: int) -> Traffic:
        """Return the bytes that a rank sends."""
        work = self.work[rank]
        sent: Traffic = collections.Counter()
        for message, count in work.messages.items():
            members = self.members(message.group, rank)
            if nbytes := message.bytes_sent(members.index(rank), len(members)):
                sent[message.group, message.pattern] += nbytes * count
        return dict(sent)

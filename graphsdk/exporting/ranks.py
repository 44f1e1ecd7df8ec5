"""Working out how many ranks an export is for, checking that they fit together, and listing their groups."""

import dataclasses

from graphsdk.analysis.communication import CommunicationTrace, trace_of
from graphsdk.checker.check import check_ranks
from graphsdk.checker.findings import CheckWarning, raise_errors
from graphsdk.ir import Graph
from graphsdk.ir.graph import Graphs, Program, graph_per_rank, plan_of
from graphsdk.ir.node import WORLD_GROUP
from graphsdk.runtime.feeds import Feeds
from graphsdk.support.user_warnings import warn_user
from graphsdk.topology.table import checked_nproc


@dataclasses.dataclass
class ExportedWorld:
    """The ranks of an export.

    Attributes:
        graphs: The graph of each rank.
        is_fixed: Whether only this number of ranks can run it. If not, they are the ranks of the sample.
        is_from_shard: Whether `shard` made the graphs.
    """

    graphs: list[Graph]
    is_fixed: bool
    is_from_shard: bool

    def __post_init__(self) -> None:
        self._traces = {graph: trace_of(graph) for graph in dict.fromkeys(self.graphs)}

    def groups_of(self, rank: int) -> dict[str, list[int] | None]:
        """Return the members of each group that a rank uses, with None for all ranks."""
        trace = self._traces[self.graphs[rank]]
        return {
            name: None if name == WORLD_GROUP else list(trace.members(name, rank, len(self.graphs)) or ())
            for name in dict.fromkeys(event.group for event in trace.events)
        }

    def all_groups(self) -> list[list[int]]:
        """Return each set of ranks that needs a process group, once."""
        of_each_rank = (self.groups_of(rank).values() for rank in range(len(self.graphs)))
        distinct = {tuple(sorted(members)) for groups in of_each_rank for members in groups if members is not None}
        return list(map(list, sorted(distinct)))


def checked_world(graphs: Graphs, nproc: int | None, feeds: Feeds) -> ExportedWorld:
    """Return the ranks that the arguments of `export_torch` stand for. It raises if they would hang or mismatch."""
    size = None if nproc is None else checked_nproc(nproc)
    is_fixed = True
    if isinstance(graphs, Graph) and size is None:
        trace = trace_of(graphs)
        size = _only_possible_size(trace)
        is_fixed = size is not None
        size = size or (len(feeds) if isinstance(feeds, list | tuple) else _smallest_telling_size(trace))
    is_from_shard = isinstance(graphs, Program) and plan_of(graphs) is not None
    world = ExportedWorld(graph_per_rank(graphs, size), is_fixed, is_from_shard)

    findings = check_ranks(world.graphs, with_layouts=not is_from_shard)
    raise_errors(findings)
    for finding in findings:
        warn_user(str(finding), CheckWarning)
    return world


def _only_possible_size(trace: CommunicationTrace) -> int | None:
    """Return the number of ranks that a graph's collectives are written for, if they tell one."""
    for event in trace.events:
        if event.group == WORLD_GROUP and (size := event.rank_size or len(event.send_counts or ())):
            return size
    used = {event.group for event in trace.events}
    members = [rank for name, sets in trace.groups.items() if name in used for ranks in sets for rank in ranks]
    return max(members) + 1 if members else None


def _smallest_telling_size(trace: CommunicationTrace) -> int:
    """Return the fewest ranks on which every collective really communicates."""
    return max((max(event.root or 0, 1) + 1 for event in trace.events), default=1)

"""What a rank does in one run, as a list of sections whose costs are worked out once, however often they repeat."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

from graphsdk.analysis.communication import CommunicationTrace, trace_of
from graphsdk.builder import specialize
from graphsdk.ir import Graph, Node
from graphsdk.ir.plan import weight_bytes
from graphsdk.planning.liveness import Change, Liveness, MemoryOrigin
from graphsdk.planning.operations import NodeCost, operations_of
from graphsdk.planning.sizes import Sizes, StaticTypes, with_sizes
from graphsdk.planning.traffic import Message
from graphsdk.transforms.shard.schemes.phases import Phases
from graphsdk.transforms.shard.schemes.sample import FoldedStage, Occurrence


@dataclasses.dataclass(eq=False)
class Section:
    """Nodes that run one after another, such as the forward pass of one micro-batch."""

    operations: list[NodeCost] = dataclasses.field(default_factory=list)
    changes: list[Change] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def _levels(self) -> list[int]:
        return list(itertools.accumulate((change.nbytes for change in self.changes), initial=0))

    @functools.cached_property
    def peak_bytes(self) -> int:
        """The most memory that it takes above what was in use at its start."""
        return max(self._levels)

    @property
    def kept_bytes(self) -> int:
        """The memory in use at its end, above that at its start. It is negative for a backward pass."""
        return self._levels[-1]

    @property
    def changes_up_to_peak(self) -> list[Change]:
        return self.changes[: self._levels.index(self.peak_bytes)]

    @functools.cached_property
    def flops(self) -> int:
        return sum(operation.flops for operation in self.operations)


class RankWork:
    """The costs of one rank's graph, whatever the hardware. Several ranks can share it.

    Attributes:
        order: The sections as they run.
        repeats: How often each section runs.
        communication: It knows the graph's groups.
        guessed: The nodes at which a size that depends on the data was guessed.
        peak_by_origin: What the inputs and the computed values take when they take the most.
    """

    def __init__(self, stage: FoldedStage, sizes: Sizes) -> None:
        self.graph = graph = with_sizes(stage.graph, sizes)
        self.communication: CommunicationTrace = trace_of(graph)
        self.guessed: list[Node] = []
        self.sections: Mapping[int, Section] = collections.defaultdict(Section)
        for node, operations, changes in self._costs(graph):
            section = self.sections[stage.sections[node.name]]
            section.operations += operations
            section.changes += changes
        self.order: Sequence[Occurrence] = stage.order
        self.repeats = collections.Counter(self.sections[own.section] for own in self.order)
        self.flops = sum(section.flops * count for section, count in self.repeats.items())
        self.state_bytes = weight_bytes(_state_variables(graph))
        self.weights_bytes = weight_bytes(graph.walk()) - self.state_bytes
        self.peak_by_origin = self._find_peak()
        self.peak_bytes = sum(self.peak_by_origin.values())

    @functools.cached_property
    def messages(self) -> collections.Counter[Message]:
        """How often each distinct message occurs."""
        counts: collections.Counter[Message] = collections.Counter()
        for section, count in self.repeats.items():
            for operation in section.operations:
                if operation.message is not None:
                    counts[operation.message] += count
        return counts

    def _costs(self, graph: Graph) -> Iterator[tuple[Node, list[NodeCost], list[Change]]]:
        types = StaticTypes(graph)
        liveness = Liveness(graph, types)
        self.guessed += types.guessed
        events = self.communication.events if graph is self.graph else ()
        batched = {event.name for event in events if event.joins_batch}
        operations = operations_of(graph, types, liveness, batched)
        for node in graph.nodes:
            changes = liveness.changes[node]
            if node.is_if:
                branch = self._costlier_branch(node, types)
                origin = MemoryOrigin(node.provenance.is_forward, node.op.name, node.source)
                inside = [Change(origin, branch.peak_bytes), Change(origin, -branch.peak_bytes)]
                yield node, branch.operations, inside + changes
            else:
                yield node, [operations[node]] if node in operations else [], changes

    def _costlier_branch(self, node: Node, types: StaticTypes) -> Section:
        """All ranks must take the same collectives, so the number of those decides first."""
        branches = []
        for graph in node.subgraphs.values():
            given = [types[value] for value in node.input_list("input")]
            branch = Section()
            for inner, operations, changes in self._costs(specialize(graph, given)):
                branch.operations += operations
                branch.changes += [] if inner.is_input else changes
            branches.append(branch)
        return max(branches, key=_weight_of_branch)

    def _find_peak(self) -> collections.Counter[MemoryOrigin]:
        sections = [self.sections[own.section] for own in self.order]
        starts = itertools.accumulate((section.kept_bytes for section in sections), initial=0)
        peaks = [start + section.peak_bytes for start, section in zip(starts, sections, strict=False)]
        at_peak = peaks.index(max(peaks))
        in_use: collections.Counter[MemoryOrigin] = collections.Counter()
        for section, count in collections.Counter(sections[:at_peak]).items():
            for origin, nbytes in section.changes:
                in_use[origin] += nbytes * count
        for origin, nbytes in sections[at_peak].changes_up_to_peak:
            in_use[origin] += nbytes
        return in_use


def _weight_of_branch(branch: Section) -> tuple[int, int, int]:
    operations = branch.operations
    return sum(own.message is not None for own in operations), branch.flops, sum(own.moved_bytes for own in operations)


def _state_variables(graph: Graph) -> Iterator[Node]:
    """Yield the variables that are no weights of the model: an optimiser's state, and what the forward pass assigns."""
    phases = Phases(graph)
    read_in_forward = {value.node for node in graph.nodes if phases.is_forward(node) for value in node.operands}
    for variable, assigns in phases.assigns.items():
        is_trained = variable in read_in_forward and not any(map(phases.is_forward, assigns))
        if variable.provenance.update_of is not None or not is_trained:
            yield variable

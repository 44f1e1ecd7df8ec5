"""Finding a model's layers from its structure, and cutting it into the chunks of a pipeline.

The forward pass is read as a row of products. Between each two lies a gap, in which the graph is cut at the place that
the fewest bytes cross. In a transformer, the narrowest gaps are those where only the residual stream crosses.
"""

import bisect
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from graphsdk.analysis.labels import labels_of
from graphsdk.analysis.linearity import is_product
from graphsdk.errors import GraphError, suggestion
from graphsdk.ir import Graph, Node
from graphsdk.transforms.shard.costs import element_count, multiply_adds
from graphsdk.transforms.shard.schemes.phases import Phases

# A cut through a wider gap is taken only if the narrow ones leave the slowest chunk this much slower.
_TOLERATED_IMBALANCE = 1.5
_NAMES_SHOWN = 8


class Gap(NamedTuple):
    """The best place for a cut between two products."""

    position: int  # the number of forward activations before it
    crossing_bytes: int
    work_before: int  # in multiply-adds


class _FirstChunks(NamedTuple):
    """The first chunks of a pipeline."""

    cost: int  # the sum of their squared work
    traffic: int
    ends: list[Gap]


class ForwardPass:
    """The activations of the forward pass, in order, and the gaps between its products."""

    def __init__(self, graph: Graph, phases: Phases) -> None:
        self._graph = graph
        self._phases = phases
        self.nodes = [node for node in graph.nodes if node in phases.activations and phases.is_forward(node)]
        self._position_of = {node: position for position, node in enumerate(self.nodes)}
        crossing = self._crossing_bytes()
        products = [position for position, node in enumerate(self.nodes) if phases.applies_weight(node)]
        work = list(itertools.accumulate(_work(self.nodes[position]) for position in products))
        self._total_work = work[-1] if work else 0
        self._gaps = []
        for (first, second), work_before in zip(itertools.pairwise(products), work, strict=False):
            position = min(range(first + 1, second + 1), key=crossing.__getitem__)
            self._gaps.append(Gap(position, crossing[position], work_before))

    def _crossing_bytes(self) -> list[int]:
        """Return, for each position, the size of the activations that are made before it and read from it on."""
        changes = [0] * (len(self.nodes) + 1)
        for position, node in enumerate(self.nodes):
            for value in node.outputs:
                readers = (self._position_of.get(reader, 0) for reader in self._graph.users[value] if reader)
                last_read = max(readers, default=0)
                if last_read > position:
                    size = element_count(value) * value.type.dtype.itemsize
                    changes[position + 1] += size
                    changes[last_read + 1] -= size
        return list(itertools.accumulate(changes))

    def layer_starts(self) -> list[int]:
        """Return the position at which each layer but the first starts. Attention and the MLP after it are one."""
        starts = [gap.position for gap in _narrowest(self._gaps)]
        blocks = itertools.pairwise([0, *starts, len(self.nodes)])
        attends = [any(map(self._attends, self.nodes[start:stop])) for start, stop in blocks]
        neighbours = zip(starts, itertools.pairwise(attends), strict=True)
        return [start for start, (before, after) in neighbours if after or not before or start == starts[-1]]

    def layers(self) -> list[list[Node]]:
        """Return the nodes of each layer."""
        bounds = itertools.pairwise([0, *self.layer_starts(), len(self.nodes)])
        return [self.nodes[start:stop] for start, stop in bounds]

    def _attends(self, node: Node) -> bool:
        return node.traits.attention or self._phases.multiplies_activations(node)

    def balanced_cuts(self, chunk_count: int) -> list[int]:
        """Return the positions that give the chunks about equal work, at gaps that are as narrow as that allows."""
        if len(self._gaps) < chunk_count - 1:
            raise GraphError(
                f"the graph can be cut into at most {len(self._gaps) + 1} chunks with a product each, but the pipeline "
                f"needs {chunk_count}; lower pp or chunks"
            )
        options = [
            self._best_partition(gaps, chunk_count)
            for gaps in (_narrowest(self._gaps), _local_minima(self._gaps), self._gaps)
            if len(gaps) >= chunk_count - 1
        ]
        least_work = min(work for work, _ in options)
        return next(cuts for work, cuts in options if work <= _TOLERATED_IMBALANCE * least_work)

    def _best_partition(self, gaps: Sequence[Gap], chunk_count: int) -> tuple[int, list[int]]:
        """Return the work of the slowest chunk, and the cuts. The sum of the chunks' squared work is the least."""
        ends = [*gaps, Gap(len(self.nodes), 0, self._total_work)]
        # For each end, the best way to fill the chunks so far up to it.
        best = {index: _FirstChunks(gap.work_before**2, gap.crossing_bytes, [gap]) for index, gap in enumerate(ends)}
        for chunk in range(1, chunk_count):
            best = dict(_with_one_more_chunk(best, ends, range(chunk, len(ends)), range(chunk - 1, len(ends))))
        chosen = best[len(gaps)].ends
        bounds = itertools.pairwise([0, *(gap.work_before for gap in chosen)])
        return max(stop - start for start, stop in bounds), [gap.position for gap in chosen[:-1]]

    def cuts_after(self, names: Iterable[str]) -> list[int]:
        """Return the positions just after the nodes that the user named."""
        cuts = []
        for name in names:
            value = self._graph.values_by_name.get(name)
            if value is None or value.node not in self._position_of:
                raise GraphError(f"cannot cut after {name!r}: {self._why_no_cut(name)}")
            cuts.append(self._position_of[value.node] + 1)
        if any(start >= stop for start, stop in itertools.pairwise([*cuts, len(self.nodes)])):
            raise GraphError(
                f"the cuts {list(names)} leave a chunk empty; name different nodes in the order in which they run, and "
                "not the last one"
            )
        return cuts

    def _why_no_cut(self, name: str) -> str:
        if name in self._graph.values_by_name:
            problem = "it is no activation of the forward pass"
        else:
            close_name = suggestion(name, [node.name for node in self.nodes])
            problem = f"the graph has no such node, or shard replaces it by its parts{close_name}"
        layer_ends = [self.nodes[start - 1].name for start in self.layer_starts()]
        if not layer_ends:
            return problem
        shown = ", ".join(map(repr, layer_ends[:_NAMES_SHOWN])) + (", ..." if len(layer_ends) > _NAMES_SHOWN else "")
        return f"{problem}\n  the layers end at {shown}"

    def cuts_before(self, first_variables: Iterable[Collection[str]]) -> list[int] | None:
        """Return cuts with which each chunk after the first starts with these variables, or None if there are none."""
        first_reads = self.first_reads()
        gap_positions = [gap.position for gap in self._gaps]
        cuts = []
        for names in first_variables:
            positions = [first_reads[name] for name in names if name in first_reads]
            index = bisect.bisect_right(gap_positions, min(positions, default=0)) - 1
            if index < 0:
                return None
            cuts.append(gap_positions[index])
        return cuts if len(set(cuts)) == len(cuts) else None

    def first_reads(self) -> dict[str, int]:
        """Return the position of the first activation that depends on each named variable."""
        positions = dict(self._position_of)
        for node in reversed(self._graph.nodes):
            for value in node.operands if node in positions else ():
                if value.node not in self._position_of:
                    positions[value.node] = min(positions[node], positions.get(value.node, len(self.nodes)))
        named = (node for node in positions if node.is_variable and node.attrs["shared_name"])
        return {node.attrs["shared_name"]: positions[node] for node in named}


def _with_one_more_chunk(
    best: Mapping[int, _FirstChunks], ends: Sequence[Gap], stops: range, starts: range
) -> Iterator[tuple[int, _FirstChunks]]:
    """Yield the best partition up to each of the `stops`, whose last chunk begins at one of the `starts`.

    Both are indexes into `ends`. The cost is convex, so a chunk that stops later never starts earlier. The start for
    the middle stop therefore bounds those on either side, which saves trying every pair.
    """
    if not stops:
        return
    stop = stops[len(stops) // 2]
    gap = ends[stop]
    cost, traffic, start = min(
        (best[own].cost + (gap.work_before - ends[own].work_before) ** 2, best[own].traffic + gap.crossing_bytes, own)
        for own in range(starts.start, min(starts.stop, stop))
    )
    yield stop, _FirstChunks(cost, traffic, [*best[start].ends, gap])
    yield from _with_one_more_chunk(best, ends, range(stops.start, stop), range(starts.start, start + 1))
    yield from _with_one_more_chunk(best, ends, range(stop + 1, stops.stop), range(start, starts.stop))


def _work(node: Node) -> int:
    labels = labels_of(node)
    if not is_product(node) or not labels:
        return 0
    return multiply_adds(node, labels, "x2" if node.traits.matmul else node.traits.weight_ports[0])


def _local_minima(gaps: Sequence[Gap]) -> list[Gap]:
    """Return the gaps that are no wider than their neighbours."""
    return [
        gap
        for index, gap in enumerate(gaps)
        if all(gap.crossing_bytes <= other.crossing_bytes for other in gaps[max(index - 1, 0) : index + 2])
    ]


def _narrowest(gaps: Sequence[Gap]) -> list[Gap]:
    """Return the local minima, without those that lie between two narrower ones, as some inside a layer do."""
    kept: list[Gap] = []
    for gap in _local_minima(gaps):
        while len(kept) > 1 and kept[-1].crossing_bytes > max(kept[-2].crossing_bytes, gap.crossing_bytes):
            kept.pop()
        kept.append(gap)
    return kept

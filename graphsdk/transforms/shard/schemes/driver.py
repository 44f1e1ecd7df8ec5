"""Applying the schemes in turn. docs/architecture.md describes the order and the reasons for it."""

import bisect
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from graphsdk.analysis.labels import labels_of, shape
from graphsdk.errors import GraphError
from graphsdk.ir import Graph, Value, dims
from graphsdk.ir.plan import Reason
from graphsdk.transforms.shard.emit import RankWriter
from graphsdk.transforms.shard.hints import Hints, hints_by_axis
from graphsdk.transforms.shard.late_sums import delayed_values
from graphsdk.transforms.shard.mesh import MeshAxis, ranks_along
from graphsdk.transforms.shard.schemes import zero
from graphsdk.transforms.shard.schemes.batch import BatchPlan, plan_batch
from graphsdk.transforms.shard.schemes.batch_inputs import batch_inputs, inputs_with_unnamed_batch, with_separable_rows
from graphsdk.transforms.shard.schemes.experts import EXPERT_GROUP, ExpertPlan, ExpertRankWriter, plan_experts
from graphsdk.transforms.shard.schemes.known_sizes import with_known_sizes
from graphsdk.transforms.shard.schemes.layers import ForwardPass
from graphsdk.transforms.shard.schemes.microbatches import Markers, TemplateWriter, batch_seeds
from graphsdk.transforms.shard.schemes.phases import Phases
from graphsdk.transforms.shard.schemes.pipeline import PipelineWriter
from graphsdk.transforms.shard.schemes.propagation import Labels, Propagation
from graphsdk.transforms.shard.schemes.recompute import with_recomputation
from graphsdk.transforms.shard.schemes.sample import FoldedStage, SampleWriter
from graphsdk.transforms.shard.schemes.schedule import Steps
from graphsdk.transforms.shard.schemes.sequence import split_sequence
from graphsdk.transforms.shard.schemes.settings import Scheme
from graphsdk.transforms.shard.schemes.steps import assign_steps, carry_steps, chunks_by_name
from graphsdk.transforms.shard.schemes.transfers import TENSOR_GROUP, TensorRanks
from graphsdk.transforms.shard.splits import AxisPlan, rank_intervals
from graphsdk.transforms.shard.tensor import plan_tensor_axes, prepared_for_splitting

WriterT = TypeVar("WriterT", bound=PipelineWriter)


class Pipeline(NamedTuple):
    """The graphs of the ranks that differ only in their stage."""

    graphs: list[Graph]
    reasons: list[dict[str, Reason]]  # for each stage
    writer: RankWriter  # It wrote their template.


class SchemePlan:
    """All decisions for a Scheme, from which the graphs of any pipeline of the mesh can be written.

    Attributes:
        graph: The single-device graph that the axes split. With micro-batches, it is their template.
        axes: The axes that split it. They can overlap: the batch is split over "dp" and "ep" together.
        chunk_variables: For each chunk of the pipeline, the named variables that it is the first to read.
    """

    def __init__(
        self,
        graph: Graph,
        scheme: Scheme,
        hints: Hints,
        fused_names: Collection[str] = (),
        chunk_variables: Sequence[Collection[str]] = (),
    ) -> None:
        """`fused_names` and `chunk_variables` are those of a Program whose variables this one shares."""
        self._scheme = scheme
        self._hints = hints
        self._steps = Steps(scheme.pp, scheme.chunk_count)
        self._markers = Markers()
        self._batch: BatchPlan | None = None
        self._experts: ExpertPlan | None = None
        self.axes: list[MeshAxis] = []

        self._refuse_hints_without_axis()
        splits_batch = scheme.batch_ranks * scheme.microbatches > 1
        if scheme.rank_count > 1 or splits_batch:
            graph = with_known_sizes(graph, inputs_with_unnamed_batch(graph, hints) if splits_batch else ())
        if splits_batch or scheme.pp > 1 or scheme.recompute:
            graph = with_separable_rows(graph, splits_batch=splits_batch)
        kept = (lambda node: node.traits.routes_rows) if splits_batch else None
        self.graph = prepared_for_splitting(graph, hints, self._hint_axes(), fused_names, kept)
        phases = self._cut_and_recompute(chunk_variables)
        if scheme.microbatches > 1:
            self._make_template(phases)
            phases = Phases(self.graph)
        self._plan_axes(phases, fused_names)

    def _hint_axes(self) -> dict[str, int]:
        scheme = self._scheme
        sizes = {"dp": scheme.batch_ranks * scheme.microbatches, "tp": scheme.tp}
        return {axis: size for axis, size in sizes.items() if size > 1} or {"tp": 1}

    def _refuse_hints_without_axis(self) -> None:
        if math.prod(self._hint_axes().values()) > 1:
            return
        for name, hint in self._hints.items():
            if hint not in ("replicated", {"tp": "replicated"}):
                raise GraphError(
                    f"the hint for {name!r} cannot be followed: only tp, dp, ep and microbatches split values, and all "
                    "of them are 1"
                )

    def _batch_hints(self) -> Mapping[Value, int | None]:
        return hints_by_axis(self.graph, self._hints, self._hint_axes()).get("dp", {})

    def _cut_and_recompute(self, like: Sequence[Collection[str]]) -> Phases:
        """Return the phases of the graph that results."""
        scheme = self._scheme
        phases = Phases(self.graph)
        forward = ForwardPass(self.graph, phases)
        if scheme.cuts is not None:
            cuts = forward.cuts_after(scheme.cuts)
        else:
            cuts = forward.cuts_before(like[1:]) or forward.balanced_cuts(scheme.chunk_count)
        self.chunk_variables: list[list[str]] = [[] for _ in range(scheme.chunk_count)]
        for name, position in forward.first_reads().items():
            self.chunk_variables[bisect.bisect_right(cuts, position)].append(name)
        chunks = chunks_by_name(forward.nodes, cuts)
        if scheme.recompute:
            self.graph = with_recomputation(self.graph, phases, forward, scheme.recompute, cuts)
            phases = Phases(self.graph)
        self._steps_by_name = assign_steps(self.graph, phases, chunks, self._steps, scheme.microbatches > 1)
        return phases

    def _make_template(self, phases: Phases) -> None:
        count = self._scheme.microbatches
        seeds = batch_inputs(self.graph, self._batch_hints(), f"microbatches={count}")
        size = _batch_size(seeds)
        if dims.is_static(size) and int(size) % count:
            raise GraphError(f"microbatches={count} does not divide the batch of {size}; choose a number that does")
        labels = {node: labels_of(node) for node in self.graph.nodes}
        intervals = rank_intervals(count, 1, count)
        batch = plan_batch(self.graph, phases, labels, seeds, intervals, splits_state=False)
        _check_splits_work(batch, f"microbatches={count}")
        batch.plan.sums_in_fp16 = self._scheme.fp16_sums
        writer = TemplateWriter(self.graph, batch.plan, count)
        self.graph, self._markers = writer.graph, writer.markers
        self._steps_by_name = carry_steps(self.graph, writer.origins, self._steps_by_name, self._markers, self._steps)

    def _plan_axes(self, phases: Phases, fused_names: Collection[str]) -> None:
        scheme, graph = self._scheme, self.graph
        labels = {node: labels_of(node) for node in graph.nodes}
        accumulations = dict.fromkeys(self._markers.totals, scheme.microbatches)
        if scheme.batch_ranks > 1:
            self._plan_batch(phases, labels)
        if scheme.tp > 1:
            tensor_hints = {"tp": hints_by_axis(graph, self._hints, self._hint_axes())["tp"]}
            other_plans = [axis.plan for axis in self.axes]
            plan = plan_tensor_axes(graph, labels, {"tp": scheme.tp}, tensor_hints, fused_names, other_plans)["tp"]
            self._add_axis(["tp"], plan)
            if scheme.sequence_parallel:
                delayed = delayed_values(graph, self.axes, accumulations)
                split_sequence(graph, phases, labels, plan, other_plans, delayed, scheme.tp)
        if scheme.zero and scheme.batch_ranks > 1:
            # From stage 2 on, each micro-batch's gradient is scattered, so that only slices are accumulated.
            scatters_each = scheme.zero > 1 and scheme.microbatches > 1
            self._plan_zero(phases, labels, set() if scatters_each else delayed_values(graph, self.axes, accumulations))
        self._delayed = delayed_values(graph, self.axes, accumulations)

    def _add_axis(self, names: Sequence[str], plan: AxisPlan) -> None:
        """Add the axis that runs along these axes of the mesh."""
        plan.sums_in_fp16 = self._scheme.fp16_sums
        self.axes.append(MeshAxis("_".join(names), ranks_along(names, self._scheme.mesh), plan))

    def _plan_batch(self, phases: Phases, labels: Labels) -> None:
        scheme, graph = self._scheme, self.graph
        count = scheme.batch_ranks
        names = [name for name in ("dp", "ep") if scheme.mesh[name] > 1]
        asked = " with ".join(f"{name}={scheme.mesh[name]}" for name in names)
        if scheme.microbatches > 1:
            seeds = batch_seeds(graph, self._markers)
        else:
            seeds = batch_inputs(graph, self._batch_hints(), asked)
        size = _batch_size(seeds)
        if dims.is_static(size) and int(size) < count:
            what = "a micro-batch" if scheme.microbatches > 1 else "the batch"
            raise GraphError(
                f"{asked} needs a row for each of {count} ranks, but {what} has {size}; use a larger batch"
            )
        intervals = rank_intervals(int(size) if dims.is_static(size) else count, 1, count)
        self._batch = plan_batch(graph, phases, labels, seeds, intervals, splits_state=True)
        if scheme.ep == 1:  # The experts have a more exact error.
            _check_splits_work(self._batch, asked)
        self._add_axis(names, self._batch.plan)
        if scheme.ep > 1:
            self._experts = plan_experts(graph, phases, labels, self._batch, scheme.ep, scheme.dp)
            self._add_axis([EXPERT_GROUP], self._experts.weights)
            if scheme.dp > 1:
                self._add_axis(["dp"], self._experts.replicas)
            for value in self._batch_hints():
                if value.node in self._experts.weights.node_splits:
                    raise GraphError(
                        f"the hint for {value.node.name!r} cannot be followed: ep={scheme.ep} splits it by expert"
                    )

    def _plan_zero(self, phases: Phases, labels: Labels, delayed: Collection[Value]) -> None:
        """An expert has replicas along "dp", and any other weight along all ranks that split the batch."""
        assert self._batch is not None
        scheme, replicated = self._scheme, self._batch_hints()
        weights = zero.weights_to_split(self.graph, phases, scheme.zero)
        weights = [node for node in weights if node.outputs[0] not in replicated]
        of_experts = self._experts.weights.node_splits if self._experts else {}
        groups = [(self._batch.plan, scheme.batch_ranks, [node for node in weights if node not in of_experts])]
        if self._experts and scheme.dp > 1:
            groups.append((self._experts.replicas, scheme.dp, [node for node in weights if node in of_experts]))
        for plan, rank_count, own in groups:
            other_plans = [axis.plan for axis in self.axes if axis.plan is not plan]
            propagation = Propagation(self.graph, labels, plan, other_plans)
            zero.split_weights(propagation, phases, own, delayed, stage=scheme.zero, rank_count=rank_count)

    def write(self, first_rank: int) -> Pipeline:
        """Write the graphs of the pipeline whose first stage is this rank."""
        writer = self._write_template(first_rank)
        if self._scheme.pp == 1 and self._scheme.microbatches == 1:
            return Pipeline([writer.graph], [writer.reasons], writer)
        stages = self._write_stages(PipelineWriter, writer, first_rank)
        return Pipeline(stages.graphs, [writer.reasons | own for own in stages.reasons], writer)

    def write_sample(self, first_rank: int) -> list[FoldedStage]:
        """Describe the stages that `write` gives, without repeating their nodes for every micro-batch."""
        writer = self._write_template(first_rank)
        if self._scheme.pp == 1 and self._scheme.microbatches == 1:
            return [FoldedStage.of_whole(writer.graph)]
        return self._write_stages(SampleWriter, writer, first_rank).folded_stages()

    def first_ranks_by_share(self) -> list[int]:
        """For each rank of the first stage, return the lowest rank whose parts are all as large as its own."""
        shares: list[list[Hashable]] = [[] for _ in range(self._scheme.rank_count // self._scheme.pp)]
        for axis in self.axes:
            by_position = axis.plan.shares_by_position(len(axis.ranks[0]))
            for ranks in axis.ranks:
                for rank, own in zip(ranks, by_position, strict=True):
                    if rank < len(shares):
                        shares[rank].append(own)
        first_ranks: dict[Hashable, int] = {}
        return [first_ranks.setdefault(tuple(own), rank) for rank, own in enumerate(shares)]

    def _write_template(self, rank: int) -> RankWriter:
        if self._experts is not None and self._batch is not None:
            return ExpertRankWriter(self.graph, self.axes, rank, self._delayed, self._experts, self._batch)
        return RankWriter(self.graph, self.axes, rank, self._delayed)

    def _write_stages(self, writer_type: type[WriterT], template: RankWriter, rank: int) -> WriterT:
        graph = template.graph
        steps_by_name = carry_steps(graph, template.origins, self._steps_by_name, self._markers, self._steps)
        pipelines = ranks_along(["pp"], self._scheme.mesh)
        tensor_ranks = TensorRanks()
        for number, axis in enumerate(self.axes):
            if axis.group == TENSOR_GROUP:
                tensor_ranks = TensorRanks(self._scheme.tp, rank % self._scheme.tp, template.values_equal_along(number))
        microbatches = self._scheme.microbatches
        return writer_type(graph, steps_by_name, self._markers, self._steps, microbatches, pipelines, tensor_ranks)


def _check_splits_work(batch: BatchPlan, asked: str) -> None:
    if not batch.plan.node_splits:
        raise GraphError(
            f"{asked} would split nothing: each node that reads the batch needs all of its rows. If the batch is not "
            "dimension 0 of the inputs, name its dimension in a hint along 'dp'"
        )


def _batch_size(seeds: Mapping[Value, int]) -> dims.Dim:
    value, dim = next(iter(seeds.items()))
    return shape(value)[dim]

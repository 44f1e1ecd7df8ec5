"""Writing the graphs of a pipeline's stages, from the template that one place in the mesh has."""

import collections
import functools
import operator
from collections.abc import Iterable, Mapping, Sequence

from graphsdk import ops
from graphsdk.builder import TensorHolder, node_of
from graphsdk.errors import GraphError
from graphsdk.ir import Graph, Node, Value
from graphsdk.ir.node import RankSets, variable_of
from graphsdk.ir.plan import Cause, Reason
from graphsdk.transforms.shard.schemes.final_step import FinalStep, Stages
from graphsdk.transforms.shard.schemes.microbatches import Markers
from graphsdk.transforms.shard.schemes.schedule import Event, Link, Steps, Task, schedule
from graphsdk.transforms.shard.schemes.stage import Lifetime, Stage
from graphsdk.transforms.shard.schemes.transfers import PIPELINE_GROUP, TensorRanks, TransferWriter


class PipelineWriter:
    """Repeats a template's nodes for each micro-batch, in the schedule's order, and puts each on its stage.

    Attributes:
        graphs: The graph of each stage.
        reasons: For each stage, why each transfer and each all-reduce between stages was added, by its name.
    """

    def __init__(
        self,
        template: Graph,
        steps_by_name: Mapping[str, int],
        markers: Markers,
        steps: Steps,
        microbatches: int,
        pipelines: RankSets,
        tensor_ranks: TensorRanks,
    ) -> None:
        """`pipelines` has the ranks of each pipeline of the mesh, in the order of their stages."""
        self._template = template
        self._steps = steps
        self._pipelines = pipelines
        self._step_of = {
            node: steps_by_name[node.name]
            for node in template.nodes
            if steps_by_name.get(node.name, steps.final) < steps.final
        }
        lifetimes = self._lifetimes(markers)
        self._final_task = Task(steps.final, microbatches - 1)
        positions = {node: position for position, node in enumerate(template.nodes)}
        self._stages = [
            Stage(template, index, markers, lifetimes, positions, self._final_task)
            for index in range(steps.stage_count)
        ]
        self._transfers = TransferWriter(tensor_ranks)
        if steps.stage_count > 1:
            self._declare_group(PIPELINE_GROUP, range(steps.stage_count))
        self._add_microbatches(microbatches)
        self._add_final_step()
        self.graphs = [stage.finish() for stage in self._stages]
        self.reasons = [stage.reasons for stage in self._stages]

    def _lifetimes(self, markers: Markers) -> dict[Node, Lifetime]:
        lifetimes = {}
        for node in self._template.nodes:
            if node in self._step_of:
                lifetimes[node] = Lifetime.MICROBATCH
            elif node.effect or (node.controls and node.inputs):
                lifetimes[node] = Lifetime.TASK
            else:
                own = Lifetime.MICROBATCH if node.name in markers.slices else Lifetime.RUN
                lifetimes[node] = max([own, *(lifetimes[value.node] for value in node.operands)])
        return lifetimes

    def _declare_group(self, name: str, stages: Sequence[int]) -> None:
        first, *others = (stage.replay.draft for stage in self._stages)
        first.declare_group(name, [[pipeline[stage] for stage in stages] for pipeline in self._pipelines])
        for draft in others:  # The ranks are checked only once, since there can be thousands.
            draft.groups[name] = first.groups[name]

    def _add_microbatches(self, microbatches: int) -> None:
        nodes_by_step = collections.defaultdict(list)
        for node, step in self._step_of.items():
            nodes_by_step[step].append(node)
        crossing = self._crossing_values()
        has_backward = any(map(self._steps.is_backward, nodes_by_step))
        for event in self._events(list(crossing), microbatches, has_backward):
            if isinstance(event, Task):
                for node in nodes_by_step[event.step]:
                    self._stage_of(event.step).add_with_sources(node, event)
                continue
            link = event.link
            source, destination = self._stage_of(link.source_step), self._stages[link.destination]
            for value in crossing[link]:
                self._transfer(value, Task(link.source_step, event.microbatch), source, destination)

    def _events(self, links: Sequence[Link], microbatches: int, has_backward: bool) -> Iterable[Event]:
        return schedule(self._steps, links, microbatches, has_backward)

    def _stage_of(self, step: int) -> Stage:
        return self._stages[self._steps.stage_of(step)]

    def _crossing_values(self) -> dict[Link, list[Value]]:
        """Return the values that each step makes for each other stage."""
        values: dict[tuple[int, int], dict[Value, None]] = collections.defaultdict(dict)
        first_readers: dict[tuple[int, int], int] = {}
        for node, step in self._step_of.items():
            for value in node.operands:
                source_step = self._step_of.get(value.node, step)
                if self._stage_of(source_step) is not self._stage_of(step):
                    key = source_step, self._steps.stage_of(step)
                    values[key][value] = None
                    first_readers[key] = min(step, first_readers.get(key, step))
        return {Link(*key, first_readers[key]): list(values[key]) for key in sorted(values)}

    def _transfer(self, value: Value, task: Task, source: Stage, destination: Stage) -> None:
        reason = Reason(Cause.BETWEEN_STAGES, value.node.name, f"from stage {source.index} to {destination.index}")
        self._transfers.add(value, task, source, destination, reason)

    def _add_final_step(self) -> None:
        task = self._final_task
        placed = self._placed_nodes()
        final = FinalStep(self._template, placed, len(self._stages))
        senders = {value.node for value in final.sent_to}
        shares: dict[tuple[Node, int], TensorHolder] = {}
        for node in self._template.nodes:
            if node in final.shares and node in final.runs_on:
                self._add_sum_over_stages(node, final, shares)
            elif node not in placed:
                for index in sorted(final.runs_on.get(node, ())):
                    if not self._stages[index].has(node.output(0), task):
                        self._stages[index].add(node, task)
            for value in node.outputs if node in senders else ():
                for index in sorted(final.sent_to.get(value, ())):
                    if not self._stages[index].has(value, task):
                        self._transfer(value, task, self._stages[final.source_of(value)], self._stages[index])

    def _placed_nodes(self) -> dict[Node, Stages]:
        """Return the stage of each node so far, and the stages that hold each variable."""
        placed = {node: frozenset({self._steps.stage_of(step)}) for node, step in self._step_of.items()}
        for stage in self._stages:
            for variable in stage.variables():
                placed[variable] = placed.get(variable, frozenset()) | {stage.index}
        for node in self._step_of:
            if node.is_assign and placed[node] != placed[variable_of(node)]:
                raise GraphError(
                    f"{node.label} assigns {variable_of(node).label} in the forward pass, but several stages read that "
                    "variable; choose cuts= that keep its readers in one stage"
                )
        return placed

    def _add_sum_over_stages(self, node: Node, final: FinalStep, shares: dict[tuple[Node, int], TensorHolder]) -> None:
        """Let each stage add up the terms that it has, and join those sums after the last Add."""
        for index in sorted(final.shares[node]):
            stage = self._stages[index]
            terms = [
                shares[value.node, index] if value.node in final.inner_sums else stage.tensor(value, self._final_task)
                for value in node.operands
                if index in final.stages_with_share(value)
            ]
            with stage.replay.at(node):
                shares[node, index] = functools.reduce(operator.add, terms)
        if node in final.inner_sums:
            return
        members = sorted(final.runs_on[node])
        group = PIPELINE_GROUP
        if len(members) < len(self._stages):
            group = "_".join([PIPELINE_GROUP, *map(str, members)])
            self._declare_group(group, members)
        for stage in (self._stages[index] for index in members):
            with stage.replay.at(node):
                share = shares.get((node, stage.index))
                if share is None:
                    share = stage.replay.draft.constant(0, node.type.dtype)
                total = ops.HcomAllReduce(share, "sum", group)
            stage.reasons[node_of(total).name] = Reason(Cause.OVER_STAGES, node.name)
            stage.set(node.outputs[0], self._final_task, total)

"""A pipeline with only three micro-batches written out, which stand for any number of them.

The first also computes what all of them share. The last finishes the totals, and is the last to read what they share.
All the others have the same nodes as the one in the middle.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from graphsdk.ir import Graph
from graphsdk.ir.node import RankSets
from graphsdk.transforms.shard.schemes.microbatches import Markers
from graphsdk.transforms.shard.schemes.pipeline import PipelineWriter
from graphsdk.transforms.shard.schemes.schedule import Event, Handover, Link, Steps, Task, schedule
from graphsdk.transforms.shard.schemes.transfers import TensorRanks

_SAMPLE_SIZE = 3


class Occurrence(NamedTuple):
    """One place in a stage's schedule."""

    section: int  # the section of the sample whose nodes run there
    label: str  # such as "forward 5"


class FoldedStage(NamedTuple):
    """A rank's graph, in which a section of nodes that repeats stands only once.

    Attributes:
        graph: The sample.
        sections: The number of each node's section, by the node's name. A section's nodes follow each other.
        order: The sections as the whole graph has them.
    """

    graph: Graph
    sections: Mapping[str, int]
    order: Sequence[Occurrence]

    @classmethod
    def of_whole(cls, graph: Graph) -> Self:
        """Return a graph that is not folded, as one section."""
        return cls(graph, dict.fromkeys((node.name for node in graph.nodes), 0), [Occurrence(0, "run")])


class SampleWriter(PipelineWriter):
    """Writes the sample. Its graphs are only for counting: they give wrong results, and their order is not 1F1B."""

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
        self._microbatches = microbatches
        self._whole_schedule: list[Event] = []
        self._section_of: dict[Event, int] = {}
        self._node_sections: list[dict[str, int]] = [{} for _ in range(steps.stage_count)]
        super().__init__(
            template, steps_by_name, markers, steps, min(microbatches, _SAMPLE_SIZE), pipelines, tensor_ranks
        )

    def _events(self, links: Sequence[Link], microbatches: int, has_backward: bool) -> Iterator[Event]:
        self._whole_schedule = schedule(self._steps, links, self._microbatches, has_backward)
        of_first = [event for event in self._whole_schedule if event.microbatch == 0]
        for microbatch in range(microbatches):
            for event in (own._replace(microbatch=microbatch) for own in of_first):
                section = self._section_of[event] = len(self._section_of)
                yield event
                for stage in self._stages_of(event):
                    self._end_section(stage, section)

    def _stages_of(self, event: Event) -> tuple[int, ...]:
        if isinstance(event, Task):
            return (self._steps.stage_of(event.step),)
        return self._steps.stage_of(event.link.source_step), event.link.destination

    def _end_section(self, stage: int, section: int) -> None:
        sections = self._node_sections[stage]
        sections.update((node.name, section) for node in self._stages[stage].replay.draft.nodes[len(sections) :])

    def folded_stages(self) -> list[FoldedStage]:
        orders: list[list[Occurrence]] = [[] for _ in self._stages]
        for event in self._whole_schedule:
            sampled = event._replace(microbatch=self._sampled(event.microbatch))
            occurrence = Occurrence(self._section_of[sampled], self._label(event))
            for stage in self._stages_of(event):
                orders[stage].append(occurrence)
        final = Occurrence(len(self._section_of), "after the micro-batches")
        for stage, order in enumerate(orders):
            self._end_section(stage, final.section)
            order.append(final)
        return list(map(FoldedStage, self.graphs, self._node_sections, orders))

    def _sampled(self, microbatch: int) -> int:
        """Return the micro-batch of the sample that stands for this one."""
        is_last = microbatch == self._microbatches - 1
        return self._final_task.microbatch if is_last else min(microbatch, 1)

    def _label(self, event: Event) -> str:
        if isinstance(event, Handover):
            return f"transfer {event.microbatch}"
        return f"{'backward' if self._steps.is_backward(event.step) else 'forward'} {event.microbatch}"

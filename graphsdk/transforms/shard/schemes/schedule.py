"""The order in which the stages of a pipeline compute and communicate.

Each stage runs one forward and one backward pass in turn, after enough forward passes to fill the pipeline. The
transfers are placed by playing that through in time. The result is one list for all stages, and each stage keeps to
its order. So no cycle of waits can form, even if every send blocks until it is received.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

_FORWARD_TIME = 1
_BACKWARD_TIME = 2


@dataclasses.dataclass(frozen=True)
class Steps:
    """Numbers the steps of one micro-batch: its forward pass through each chunk, and then its backward pass.

    The final step, which has the update, comes once, after all micro-batches.
    """

    stage_count: int
    chunk_count: int

    @property
    def final(self) -> int:
        return 2 * self.chunk_count

    def backward_of(self, chunk: int) -> int:
        return self.final - 1 - chunk

    def is_backward(self, step: int) -> bool:
        return self.chunk_count <= step < self.final

    def stage_of(self, step: int) -> int:
        return min(step, self.final - 1 - step) % self.stage_count


class Task(NamedTuple):
    step: int
    microbatch: int


class Link(NamedTuple):
    """One step has results that another stage reads."""

    source_step: int
    destination: int  # the stage
    first_reader: int  # the earliest of its steps that reads them


class Handover(NamedTuple):
    link: Link
    microbatch: int


Event = Task | Handover


def schedule(steps: Steps, links: Sequence[Link], microbatches: int, has_backward: bool) -> list[Event]:
    """Return the tasks and the transfers of all stages, in an order in which they can run."""
    stages = range(steps.stage_count)
    remaining = [_tasks_of(stage, steps, microbatches, has_backward)[::-1] for stage in stages]
    links_from = [[link for link in links if link.source_step == step] for step in range(steps.final)]
    links_to = [[link for link in links if link.first_reader == step] for step in range(steps.final)]
    busy_until = [0] * steps.stage_count
    is_interleaved = steps.chunk_count > steps.stage_count
    pending: dict[Handover, int] = {}  # the transfers that are still to do, in order, each with its sender
    unsent: list[set[Handover]] = [set() for _ in stages]  # the same, by sender
    done: set[Handover] = set()
    events: list[Event] = []

    def can_start(stage: int) -> bool:
        if not remaining[stage]:
            return False
        step, microbatch = remaining[stage][-1]
        if unsent[stage]:
            # With interleaved chunks, the stages meet only after each pair of a forward and a backward pass.
            has_unsent_gradient = any(steps.is_backward(own.link.source_step) for own in unsent[stage])
            if not is_interleaved or not steps.is_backward(step) or has_unsent_gradient:
                return False
        return all(Handover(link, microbatch) in done for link in links_to[step])

    time = 0
    while pending or any(remaining):
        idle = [stage for stage in stages if busy_until[stage] <= time]
        # A stage that could go on does not stop to receive, since a late sender would then hold it up.
        waiting = {stage for stage in idle if not can_start(stage)}
        ready = [own for own, sender in pending.items() if sender in waiting and own.link.destination in waiting]
        events += ready
        done.update(ready)
        for transfer in ready:
            unsent[pending.pop(transfer)].remove(transfer)
        for stage in filter(can_start, idle):
            task = remaining[stage].pop()
            events.append(task)
            busy_until[stage] = time + (_BACKWARD_TIME if steps.is_backward(task.step) else _FORWARD_TIME)
            results = [Handover(link, task.microbatch) for link in links_from[task.step]]
            pending.update(dict.fromkeys(results, stage))
            unsent[stage].update(results)
        time += 1
    return events


def _tasks_of(stage: int, steps: Steps, microbatches: int, has_backward: bool) -> list[Task]:
    """Return one stage's tasks in order. With several chunks, it takes as many micro-batches as there are stages
    through each chunk before it goes on to the next.
    """
    stage_count = steps.stage_count
    chunks = range(stage, steps.chunk_count, stage_count)
    groups = [range(start, min(start + stage_count, microbatches)) for start in range(0, microbatches, stage_count)]
    forward = [Task(chunk, own) for group in groups for chunk in chunks for own in group]
    if not has_backward:
        return forward
    backward = [Task(steps.backward_of(chunk), own) for group in groups for chunk in reversed(chunks) for own in group]
    later_stages = stage_count - 1 - stage
    warm_up = later_stages if len(chunks) == 1 else 2 * later_stages + (len(chunks) - 1) * stage_count
    in_turn = [task for pair in zip(forward[warm_up:], backward, strict=False) for task in pair]
    return forward[:warm_up] + in_turn + backward[len(in_turn) // 2 :]

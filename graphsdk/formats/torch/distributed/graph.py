"""Making the graph of a rank from its tape, and the message that takes it to the launcher."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from graphsdk import ops
from graphsdk.builder import GraphDraft, Replay, fresh_scope, node_of, value_of, with_provenance
from graphsdk.checker.findings import IGNORABLE
from graphsdk.formats import wire
from graphsdk.formats.torch.distributed import selection
from graphsdk.formats.torch.distributed.collective_nodes import CollectiveNodes
from graphsdk.formats.torch.distributed.messages import CallSlot, Checksum, RecordedGroup, Report
from graphsdk.formats.torch.distributed.source_nodes import SourceNodes
from graphsdk.formats.torch.distributed.step_nodes import StepNodes
from graphsdk.formats.torch.distributed.steps import (
    CallEnd,
    CallStart,
    Context,
    Handle,
    Operation,
    PythonRead,
    Replacement,
    Step,
)
from graphsdk.formats.torch.distributed.tape import Tape
from graphsdk.formats.torch.internals import name_of
from graphsdk.ir import Graph
from graphsdk.ir.node import WORLD_GROUP
from graphsdk.ir.provenance import CAPTURED_BACKWARD
from graphsdk.ops.define import Tensor
from graphsdk.transforms.recognize import recognize

_ALL_WARNINGS = tuple(sorted(IGNORABLE))
_OF_DROPOUT = ("dropout-differs", "dropout-repeats")


def message_with_graph(
    tape: Tape,
    groups: Sequence[RecordedGroup],
    outputs: Sequence[Handle],
    plan: Mapping[str, Any],
    report: Report,
    has_own_seeds: bool,
) -> dict[str, Any]:
    """Return the fields of the launcher's `RankGraph`."""
    steps = selection.before_call(tape.steps, plan["call_count"])
    is_whole = not tape.is_cut_short and len(steps) == len(tape.steps)
    with fresh_scope():
        maker = _GraphMaker(tape, steps, groups, plan, ignored=_OF_DROPOUT if has_own_seeds else ())
        graph = maker.make(outputs, is_whole=is_whole)
    names = maker.sources.names
    histories = tape.parameters.histories(has_finished=report.ending == "finished") if tape.is_of_script else {}
    sources = [own.source for own in tape.arguments if own.source and not own.source.weight.is_missing]
    return {
        "graph": wire.encode(graph),
        "feeds": {names[source]: source.weight.read() for source in sources},
        "checksums": {name: Checksum(own.checksum, own.is_uniform) for own, name in names.items() if own.checksum},
        "histories": {names[own]: history for own, history in histories.items() if own in names},
        "baked_in": _baked_in(tape, steps),
        "is_whole": is_whole,
    }


def _baked_in(tape: Tape, steps: Sequence[Step]) -> list[str]:
    """Return each place where the program took values as they were in this run. A script's own data are inputs."""
    reads = [own for own in steps if isinstance(own, PythonRead) and own.context.site.part_of_torch is None]
    if tape.is_of_script:
        reads = [own for own in reads if any(handle.root.is_derived for handle in own.handles)]
    places = [f"{own.how} at {own.context.site.line}" for own in reads]
    places += [] if tape.is_of_script else [f"random numbers at {site.line}" for site in tape.random_sites]
    return list(dict.fromkeys(places))


class _GraphMaker:
    def __init__(
        self,
        tape: Tape,
        steps: Sequence[Step],
        groups: Sequence[RecordedGroup],
        plan: Mapping[str, Any],
        ignored: Sequence[str],
    ) -> None:
        self._tape = tape
        self._steps = steps
        self._rank = int(os.environ["RANK"])
        self._draft = GraphDraft(f"rank{self._rank}")
        self.sources = SourceNodes(self._draft, steps, is_script=tape.is_of_script)
        self._nodes = StepNodes(self._draft, self.sources)
        self._slots = dict(enumerate(own and CallSlot(*own) for own in plan["slots"]))
        self._group_names: Mapping[str, str] = plan["group_names"]
        self._groups = {group.key: group for group in groups}
        self._ignored = tuple(ignored)
        self._open_calls: dict[int, tuple[CallStart, list[Tensor]]] = {}
        for key, name in self._group_names.items():
            if name != WORLD_GROUP:
                self._draft.declare_group(name, self._groups[key].ranks)

    def make(self, outputs: Sequence[Handle], *, is_whole: bool) -> Graph:
        is_script = self._tape.is_of_script
        steps = selection.needed_steps(self._steps, outputs, is_script=is_script)
        last_call = max((index for index, own in enumerate(steps) if isinstance(own, CallStart)), default=-1)
        for argument in self._tape.arguments:
            with self._draft.located_at(argument.source.site.line if argument.source else None):
                self._nodes.tensor(argument)
        results = []
        for index, step in enumerate(steps):
            if index == last_call + 1 and not is_whole:
                self._ignored = _ALL_WARNINGS  # The collective that these steps lead to is beyond the tape.
            results += self._add(step)
        self._add_calls_up_to(None)
        for root, variable in self.sources.variables.items():
            with self._draft.located_at(node_of(variable).source):
                if self._nodes.read(root) is not variable:
                    ops.Assign(variable, self._nodes.read(root))
        if not is_script:
            return self._graph_with(map(self._nodes.read, outputs))
        unread = [own for own in selection.unread_results(steps) if own not in self.sources.variables]
        results += [self._nodes.read(own) for own in unread if self._nodes.has_value(own)]
        return _without_unused_inputs(self._graph_with(dict.fromkeys(results)))

    def _graph_with(self, outputs: Iterable[Tensor]) -> Graph:
        return recognize(self._draft.to_graph(list(map(value_of, outputs))))

    def _add(self, step: Step) -> list[Tensor]:
        """Add a step's nodes, and return the values that it hands to Python."""
        if isinstance(step, CallEnd):
            if step.number in self._open_calls:
                self._add_calls_up_to(step.number)
            return []
        is_batch_norm = isinstance(step, Operation) and "batch_norm" in name_of(step.op)
        # It is usual for each rank to normalize over its own part of the batch.
        with self._at(step.context, ignored=("split-dimension",) if is_batch_norm else ()):
            if isinstance(step, Operation):
                self._nodes.add(step)
            elif isinstance(step, Replacement):
                self._nodes.replace(step)
            elif isinstance(step, CallStart):
                self._open_calls[step.number] = step, list(map(self._nodes.read, step.inputs))
            else:
                return [self._nodes.read(own) for own in step.handles if own.geometry.dtype.is_floating_point]
        return []

    @contextlib.contextmanager
    def _at(self, context: Context, ignored: Sequence[str] = ()) -> Iterator[None]:
        site = context.site
        # DTensor, DDP and FSDP place their collectives by rules of their own, which are taken to be right.
        codes = _ALL_WARNINGS if site.part_of_torch else {*context.ignored_findings, *ignored, *self._ignored}
        marks = with_provenance(
            gradient_of=CAPTURED_BACKWARD if site.is_backward else None,
            update_of=context.optimizer,
            ignored_findings=tuple(sorted(codes)),
        )
        with self._draft.located_at(site.line), marks:
            yield

    def _add_calls_up_to(self, number: int | None) -> None:
        """Add an open call, after those that come before it in the common order. With None, add them all."""
        last = None if number is None else self._slots.get(number)
        matched = {own: slot.order for own in self._open_calls if (slot := self._slots.get(own))}
        in_order = sorted(matched, key=matched.__getitem__)
        numbers = [own for own in in_order if last is None or matched[own] <= last.order]
        numbers += [own for own in self._open_calls if own not in matched and number in (own, None)]
        for own in numbers:
            start, inputs = self._open_calls.pop(own)
            members = self._groups[start.call.group].ranks
            # A group that was made after a hang has no name from the launcher.
            name = self._group_names.get(start.call.group) or self._declare_late(start.call.group)
            nodes = CollectiveNodes(
                self._draft, start, self._slots.get(own), name, members.index(self._rank), len(members)
            )
            with self._at(start.context):
                for handle, value in zip(start.outputs, nodes.add(inputs), strict=True):
                    self._nodes.write(handle, value)

    def _declare_late(self, key: str) -> str:
        name = f"group {key}"
        self._draft.declare_group(name, self._groups[key].ranks)
        return name


def _without_unused_inputs(graph: Graph) -> Graph:
    used = [node for node in graph.inputs if graph.users[node.outputs[0]]]
    if len(used) == len(graph.inputs):
        return graph
    indexes = {node: index for index, node in enumerate(used)}
    replay = Replay(graph)
    for node in graph.nodes:
        if not node.is_input:
            replay.copy(node)
        elif node in indexes:
            replay.copy(node, attrs={**node.attrs, "index": indexes[node]})
    return replay.finish()

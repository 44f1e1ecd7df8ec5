"""Turning a compiled graph into one rank's plan: choosing a kernel for each node and a slot for each value."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from graphsdk.analysis.agreement import Agreement
from graphsdk.analysis.communication import branch_events, communicates, event_of
from graphsdk.builder import remove_dead_nodes
from graphsdk.ir import Node, Value, Weight
from graphsdk.ir.graph import Graph
from graphsdk.ops.control import branches
from graphsdk.runtime.engines.compiler import Compiled
from graphsdk.runtime.engines.evaluation import make_kernel
from graphsdk.runtime.engines.handshake import guard
from graphsdk.runtime.engines.kernels.fixed import OverflowReporter, with_saturation
from graphsdk.runtime.engines.kernels.hcom import batched_all_reduce
from graphsdk.runtime.engines.kernels.optimizers import step_overwriting_moments
from graphsdk.runtime.engines.kernels.registry import (
    COLLECTIVE_KERNELS,
    FIRST_OUTPUT_KERNELS,
    IN_PLACE_KERNELS,
    OVERWRITING_KERNELS,
    Kernel,
)
from graphsdk.runtime.engines.nodes import is_resolved, kernel_inputs
from graphsdk.runtime.engines.partitions import Partitioner
from graphsdk.runtime.engines.plan import (
    KernelCall,
    Observer,
    Plan,
    actual_input_types,
    resolved,
)
from graphsdk.runtime.engines.schedule import Step, needs_no_call, scheduled
from graphsdk.runtime.engines.tensors import TORCH, address_of
from graphsdk.runtime.transport.base import Transport
from graphsdk.runtime.transport.group import Group
from graphsdk.support.lru_cache import LRUCache

_ABSENT_SLOT = 0  # It always holds None, which is what a kernel gets for an absent input.


class _CallOnValues(NamedTuple):
    """A kernel call whose inputs and outputs have no slots yet."""

    kernel: Kernel
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]
    nodes: tuple[Node, ...]
    engine: str
    timed_kernel: Kernel | None = None


class Lowering:
    """Makes one rank's plan for a compiled graph, and the plans of that graph's branches.

    Attributes:
        constant_addresses: Where the plans' constants lie. No result may share their memory.
    """

    def __init__(
        self,
        transport: Transport,
        compiled: Compiled,
        *,
        partitioner: Partitioner | None,
        tensor_of: Callable[[Weight], torch.Tensor],
        in_place: Collection[Node],
        overwriting_moments: Collection[Node],
        deferred: Collection[Node],
        branch_observer: Observer | None,
        report_overflow: OverflowReporter,
    ) -> None:
        """Prepare to lower a graph.

        Args:
            transport: This rank's connection to the others.
            compiled: The compiled graph.
            partitioner: Another engine, which takes the nodes that it can.
            tensor_of: Loads a weight.
            in_place: The nodes that overwrite the variables that they update, such as a KV cache.
            overwriting_moments: The optimiser steps that overwrite their moments, but not their weight.
            deferred: The nodes to leave out, because they run after the plan.
            branch_observer: The observer of the calls inside the branches of an If, if the run checks each result.
            report_overflow: Called when a fixed-point node saturates.
        """
        self._transport = transport
        self._compiled = compiled
        self._partitioner = partitioner
        self._tensor_of = tensor_of
        self._in_place = in_place
        self._overwriting_moments = overwriting_moments
        self._deferred = deferred
        self._branch_observer = branch_observer
        self._report_overflow = report_overflow
        self._scheduled: set[Node] = set()
        self.constant_addresses: set[int] = set()

    def plan(self, graph: Graph, inputs: Sequence[Node], outputs: Sequence[Value], agreement: Agreement | None) -> Plan:
        """Return the plan that computes `outputs` from `inputs`.

        The agreement says which all-reduces the ranks batch, and which collectives are guarded, that is, confirmed with
        the peers just before they run. A branch has no agreement, and all its collectives are guarded.
        """
        slots: list[torch.Tensor | None] = [None]
        slot_of: dict[Value | None, int] = {None: _ABSENT_SLOT}

        def new_slot(value: Value, tensor: torch.Tensor | None = None) -> int:
            slot_of[value] = len(slots)
            slots.append(tensor)
            return slot_of[value]

        def slot_to_read(value: Value | None) -> int:
            if value is None or value in slot_of:
                return slot_of[value]
            return new_slot(value, self._constant_tensor(value))

        input_slots = [new_slot(node.outputs[0]) for node in inputs]
        calls = [
            (call, tuple(map(slot_to_read, call.inputs)), tuple(map(new_slot, call.outputs)))
            for call in self._calls(graph, agreement)
        ]
        output_slots = list(map(slot_to_read, outputs))

        # Going backwards, the first call that is seen to touch a slot is the last one that needs it.
        needed_later = {_ABSENT_SLOT, *output_slots}
        backwards = []
        for call, sources, targets in reversed(calls):
            last_uses = tuple(slot for slot in {*sources, *targets} if slot not in needed_later and slots[slot] is None)
            needed_later.update(last_uses)
            output = targets[0] if len(targets) == 1 else targets
            backwards.append(
                KernelCall(call.kernel, sources, output, last_uses, call.nodes, call.engine, call.timed_kernel)
            )
        return Plan(slots, input_slots, backwards[::-1], output_slots)

    def _constant_tensor(self, value: Value) -> torch.Tensor:
        """Return a value that no call computes: a constant, or integers that are known from their type."""
        if value.node.is_constant:
            tensor = self._tensor_of(value.node.attrs["value"])
        else:
            tensor = torch.tensor(value.type.ints, dtype=TORCH[value.type.dtype]).view(value.type.sizes)
        self.constant_addresses.add(address_of(tensor))
        return tensor

    def _calls(self, graph: Graph, agreement: Agreement | None) -> Iterator[_CallOnValues]:
        """Yield the calls in order. Consecutive steps that another engine takes form a partition, which is one call."""
        engine = self._partitioner if agreement else None  # Branches always run on torch.
        partition: list[Step] = []

        def finish_partition() -> Iterator[_CallOnValues]:
            if engine and partition:
                made = engine.partition(partition)
                nodes = tuple(node for step in partition for node in step)
                yield _CallOnValues(made.kernel, made.inputs, made.outputs, nodes, engine.name, made.timed_kernel)
                partition.clear()

        for nodes in scheduled(graph, agreement.batches if agreement else ()):
            self._scheduled.update(nodes)
            node = nodes[0]
            if node in self._deferred or needs_no_call(graph, node, self._in_place):
                continue
            if engine and engine.takes(nodes, is_in_place=node in self._in_place, is_first=not partition):
                if not engine.can_extend(partition, node):
                    yield from finish_partition()
                partition.append(nodes)
                continue
            yield from finish_partition()
            if len(nodes) > 1:
                kernel, inputs = self._batch_kernel(nodes)
            else:
                is_guarded = agreement is None or node.name in agreement.guarded
                kernel, inputs = self._choose_kernel(node, is_guarded)
            outputs = [value for member in nodes for value in member.outputs]
            yield _CallOnValues(kernel, inputs, outputs, nodes, engine="torch")
        yield from finish_partition()

    def _members(self, group: str) -> Sequence[int]:
        """Return the ranks that share the named group with this one."""
        return self._compiled.trace.members(group, self._transport.rank, self._transport.world_size) or ()

    def _batch_kernel(self, all_reduces: Sequence[Node]) -> tuple[Kernel, Sequence[Value | None]]:
        """Return the kernel of all-reduces that share one message, and its inputs."""
        first = all_reduces[0]
        kernel = batched_all_reduce(all_reduces, Group(self._transport, self._members(first.attrs["group"])))
        return self._recording_position(first, kernel), [node.input("x") for node in all_reduces]

    def _choose_kernel(self, node: Node, is_guarded: bool) -> tuple[Kernel, Sequence[Value | None]]:
        """Return the fastest kernel that is safe for this node, and the inputs to call it with."""
        if node in self._in_place:
            return IN_PLACE_KERNELS[node.op](node), node.inputs
        if node in self._overwriting_moments:
            return step_overwriting_moments(node), node.inputs
        reusable_index = self._compiled.reusable_inputs.get(node)
        if reusable_index is not None and self._is_last_reader(node, reusable_index):
            return OVERWRITING_KERNELS[node.op](node, reusable_index), node.inputs
        if not is_resolved(node):
            return self._kernel_made_at_run_time(node, is_guarded), node.inputs
        if node.op in FIRST_OUTPUT_KERNELS and self._needs_only_first_output(node):
            return FIRST_OUTPUT_KERNELS[node.op](node), kernel_inputs(node, node.inputs)
        return self._kernel(node, is_guarded), kernel_inputs(node, node.inputs)

    def _is_last_reader(self, node: Node, index: int) -> bool:
        """Whether all readers of an input are scheduled. An earlier one may still wait for a batch of all-reduces."""
        value = node.inputs[index]
        assert value is not None
        return self._scheduled.issuperset(self._compiled.graph.users[value])

    def _needs_only_first_output(self, node: Node) -> bool:
        if self._branch_observer:  # The run checks every output of every node.
            return False
        users = self._compiled.graph.users  # It lacks the values inside branches, which therefore count as used.
        return all(value in users and not users[value] for value in node.outputs[1:])

    def _kernel_made_at_run_time(self, node: Node, is_guarded: bool) -> Kernel:
        """Return the kernel of a node whose shapes or static inputs depend on data. It takes all the node's inputs."""
        kernels: LRUCache[Kernel] = LRUCache()

        def run(*tensors: torch.Tensor | None) -> Any:
            input_types = actual_input_types(node, tensors)
            kernel = kernels.get(input_types, lambda: self._kernel(resolved(node, tensors), is_guarded))
            return kernel(*kernel_inputs(node, tensors))

        return run

    def _kernel(self, node: Node, is_guarded: bool) -> Kernel:
        """Return the ordinary kernel of a node whose shapes and static inputs are known."""
        if node.is_if:
            return self._if_kernel(node)
        if node.traits.saturates:
            return with_saturation(node, self._report_overflow)
        if communicates(node):
            return self._collective_kernel(node, is_guarded)
        return make_kernel(node)

    def _collective_kernel(self, node: Node, is_guarded: bool) -> Kernel:
        transport = self._transport
        members = self._members(node.attrs["group"])
        event = event_of(node)
        kernel = COLLECTIVE_KERNELS[node.op](node, Group(transport, members))

        def guarded(*tensors: torch.Tensor | None) -> Any:
            guard(transport, members, event)
            return kernel(*tensors)

        return guarded if is_guarded else self._recording_position(node, kernel)

    def _recording_position(self, node: Node, kernel: Kernel) -> Kernel:
        """Make a kernel first give the transport its node's label, so that a time-out can say where the rank is."""
        transport = self._transport
        label = node.label

        def run(*tensors: torch.Tensor | None) -> Any:
            transport.position = label
            return kernel(*tensors)

        return run

    def _if_kernel(self, node: Node) -> Kernel:
        graphs = list(map(remove_dead_nodes, branches(node).values()))  # The first is taken if the condition holds.
        plans = [self.plan(graph, graph.inputs, graph.outputs, agreement=None) for graph in graphs]
        events = [list(branch_events(graph, "")) for graph in graphs]

        def run(cond: torch.Tensor, *inputs: torch.Tensor) -> Any:
            holds = cond.item() if cond.dim() == 0 else cond.numel() > 0
            taken = 0 if holds else 1
            for index, plan in enumerate(plans):
                if index == taken:
                    results = plan.run(inputs, self._branch_observer)
                else:  # The peers learn of each collective that is skipped, in case one of them is about to run it.
                    for event in events[index]:
                        guard(self._transport, self._members(event.group), event, is_skipped=True)
            return results[0] if len(results) == 1 else results

        return run

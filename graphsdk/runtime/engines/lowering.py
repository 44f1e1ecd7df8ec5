"""Turning a compiled graph into one rank's plan."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from graphsdk.analysis.agreement import Agreement
from graphsdk.analysis.communication import branch_events, communicates, depends_on, event_of
from graphsdk.builder import remove_dead_nodes
from graphsdk.ir import Node, Value, Weight
from graphsdk.ir.graph import Graph
from graphsdk.ops.control import branches
from graphsdk.runtime.engines.compiler import Compiled
from graphsdk.runtime.engines.evaluation import make_kernel
from graphsdk.runtime.engines.handshake import guard
from graphsdk.runtime.engines.kernels import Kernel
from graphsdk.runtime.engines.kernels.elementwise import overwriting
from graphsdk.runtime.engines.kernels.fixed import Tell, saturating_kernel
from graphsdk.runtime.engines.kernels.hcom import COLLECTIVES, fused_all_reduce
from graphsdk.runtime.engines.kernels.registry import FIRST_OUTPUT_KERNELS, IN_PLACE_KERNELS
from graphsdk.runtime.engines.plan import Observer, Plan, Step, is_resolved, kernel_inputs, resolution_key, resolved
from graphsdk.runtime.engines.tensors import TORCH, address_of
from graphsdk.runtime.transport.base import Transport
from graphsdk.runtime.transport.group import Group
from graphsdk.support.lru_cache import LRUCache

_ABSENT = 0  # the slot that stays None
_MAX_KEPT_SUM_BYTES = 32 << 10  # Up to here an all-reduce keeps its result's memory from run to run.


_Call = tuple[Kernel, Sequence[Value | None], Sequence[Value], tuple[Node, ...], str]  # inputs, outputs, nodes, engine


class Lowering:
    def __init__(
        self,
        transport: Transport,
        compiled: Compiled,
        tensor_of: Callable[[Weight], torch.Tensor],
        in_place: Collection[Node],
        postponed: Collection[Node],
        in_branches: Observer | None,
        tell_overflow: Tell,
    ) -> None:
        self._transport = transport
        self._compiled = compiled
        self._tensor_of = tensor_of
        self._in_place = in_place
        self._postponed = postponed
        self._in_branches = in_branches
        self._tell_overflow = tell_overflow
        self._scheduled: set[Node] = set()
        self.lasting: set[int] = set()  # addresses of memory that outlives a run, which no result may share

    def plan(self, graph: Graph, inputs: Sequence[Node], outputs: Sequence[Value], agreement: Agreement | None) -> Plan:
        """With no agreement the graph is a branch, in which every collective is guarded."""
        slots: list[torch.Tensor | None] = [None]
        slot_of: dict[Value | None, int] = {None: _ABSENT}

        def place(value: Value, tensor: torch.Tensor | None = None) -> int:
            slot_of[value] = len(slots)
            slots.append(tensor)
            return slot_of[value]

        def find(value: Value | None) -> int:
            if value is None or value in slot_of:
                return slot_of[value]
            if value.node.is_constant:
                tensor = self._tensor_of(value.node.attrs["value"])
            else:
                tensor = torch.tensor(value.type.ints, dtype=TORCH[value.type.dtype]).view(value.type.sizes)
            self.lasting.add(address_of(tensor))
            return place(value, tensor)

        input_slots = [place(node.outputs[0]) for node in inputs]
        calls = [
            (kernel, tuple(map(find, sources)), tuple(map(place, targets)), nodes, engine)
            for kernel, sources, targets, nodes, engine in self._calls(graph, agreement)
        ]
        output_slots = list(map(find, outputs))
        kept = {_ABSENT, *output_slots}
        steps = []
        for kernel, sources, targets, nodes, engine in reversed(calls):
            last_uses = tuple(slot for slot in {*sources, *targets} if slot not in kept and slots[slot] is None)
            kept.update(last_uses)
            steps.append(Step(kernel, sources, targets[0] if len(targets) == 1 else targets, last_uses, nodes, engine))
        return Plan(slots, input_slots, steps[::-1], output_slots)

    def _calls(self, graph: Graph, agreement: Agreement | None) -> Iterator[_Call]:
        engine = self._compiled.engine if agreement else None
        partition: list[Node] = []

        def finish_partition() -> Iterator[_Call]:
            if engine and partition:
                kernel, sources, targets, buffers = engine.partition(partition)
                self.lasting.update(map(address_of, buffers))
                yield kernel, sources, targets, tuple(partition), "onnxruntime"
                partition.clear()

        for nodes in _schedule(graph, agreement.batches if agreement else ()):
            self._scheduled.update(nodes)
            if self._needs_no_call(node := nodes[0]):
                continue
            if engine and engine.takes(node, is_in_place=node in self._in_place):
                if not engine.can_extend(partition, node):
                    yield from finish_partition()
                partition.append(node)
            else:
                yield from finish_partition()
                call = self._call(nodes, agreement is None or node.name in agreement.guarded)
                yield *call, [value for member in nodes for value in member.outputs], nodes, "torch"
        yield from finish_partition()

    def _needs_no_call(self, node: Node) -> bool:
        if node in self._postponed:
            return True
        if node.is_assign:  # The state already holds the value, and nobody asks for it.
            return node.operands[1].node in self._in_place and not self._compiled.graph.users[node.outputs[0]]
        is_known = len(node.types) == 1 and node.type.ints is not None and not node.effect
        return is_known or node.is_input or node.is_variable or node.is_constant

    def _members(self, group: str) -> Sequence[int]:
        return self._compiled.trace.members(group, self._transport.rank, self._transport.world_size) or ()

    def _call(self, nodes: tuple[Node, ...], is_guarded: bool) -> tuple[Kernel, Sequence[Value | None]]:
        node = nodes[0]
        if len(nodes) > 1:
            kernel = fused_all_reduce(nodes, Group(self._transport, self._members(node.attrs["group"])))
            return self._announced(node, kernel), [member.inputs[0] for member in nodes]
        if node in self._in_place:
            return IN_PLACE_KERNELS[node.op](node), node.inputs
        if (index := self._compiled.reuse.get(node)) is not None:
            readers = self._compiled.graph.users[node.operands[index]]
            if self._scheduled.issuperset(readers):  # One of them may be waiting for a batch of all-reduces.
                return overwriting(node, index), node.inputs
        if node.op in FIRST_OUTPUT_KERNELS and is_resolved(node) and not self._in_branches:
            users = self._compiled.graph.users
            if not any(users.get(value, True) for value in node.outputs[1:]):
                return FIRST_OUTPUT_KERNELS[node.op](node), node.inputs
        if is_resolved(node):
            return self._kernel(node, is_guarded), kernel_inputs(node, node.inputs)
        made: LRUCache[Kernel] = LRUCache()

        def late(*tensors: torch.Tensor | None) -> Any:
            kernel = made.get(resolution_key(node, tensors), lambda: self._kernel(resolved(node, tensors), is_guarded))
            return kernel(*kernel_inputs(node, tensors))

        return late, node.inputs

    def _kernel(self, node: Node, is_guarded: bool) -> Kernel:
        if node.is_if:
            return self._if(node)
        if node.traits.saturates:
            return saturating_kernel(node, self._tell_overflow)
        if not communicates(node):
            return make_kernel(node)
        transport, members = self._transport, self._members(node.attrs["group"])
        event, kernel = event_of(node), COLLECTIVES[node.op](node, Group(transport, members))
        if not is_guarded:
            if self._keeps_result(node):
                out = torch.empty(node.type.sizes, dtype=TORCH[node.type.dtype])
                self.lasting.add(address_of(out))
                kernel = transport.repeated_sum(members, out)
            return self._announced(node, kernel)

        def guarded(*tensors: torch.Tensor | None) -> Any:
            guard(transport, members, event)
            return kernel(*tensors)

        return guarded

    def _keeps_result(self, node: Node) -> bool:
        """An output would have to be copied out of the kept memory again."""
        is_sum = node.op.name == "HcomAllReduce" and node.attrs["reduction"] == "sum"
        return (
            is_sum and node.type.nbytes <= _MAX_KEPT_SUM_BYTES and node.outputs[0] not in self._compiled.graph.outputs
        )

    def _announced(self, node: Node, kernel: Kernel) -> Kernel:
        transport, label = self._transport, node.label

        def run(*tensors: torch.Tensor | None) -> Any:
            transport.position = label
            return kernel(*tensors)

        return run

    def _if(self, node: Node) -> Kernel:
        graphs = list(map(remove_dead_nodes, branches(node).values()))
        plans = [self.plan(graph, graph.inputs, graph.outputs, None) for graph in graphs]
        events = [list(branch_events(graph, "")) for graph in graphs]

        def run(cond: torch.Tensor, *inputs: torch.Tensor) -> Any:
            taken = 0 if (cond.item() if cond.dim() == 0 else cond.numel()) else 1
            for index, plan in enumerate(plans):
                if index == taken:
                    results = plan.run(inputs, self._in_branches)
                else:  # Say so for each collective that is left out, in case another rank is about to run it.
                    for event in events[index]:
                        guard(self._transport, self._members(event.group), event, is_skipped=True)
            return results[0] if len(results) == 1 else results

        return run


def _schedule(graph: Graph, batches: Sequence[Sequence[Sequence[str]]]) -> Iterator[tuple[Node, ...]]:
    """The nodes in order, except that a batch waits for its last member, and its users wait for the batch."""
    batch_of: Mapping[str, Sequence[Sequence[str]]] = {name: b for b in batches for message in b for name in message}
    members: dict[str, Node] = {}
    waiting: set[Node] = set()
    users: list[Node] = []
    for node in graph.nodes:
        if node.name in batch_of:
            members[node.name] = node
            waiting.add(node)
            if len(members) == sum(map(len, batch_of[node.name])):
                yield from (tuple(members[name] for name in message) for message in batch_of[node.name])
                yield from ((user,) for user in users)
                members, waiting, users = {}, set(), []
        elif waiting and depends_on(node, waiting):
            waiting.add(node)
            users.append(node)
        else:
            yield (node,)

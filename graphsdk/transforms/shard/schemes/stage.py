"""The graph of one stage of a pipeline while it is being written."""

import enum
from collections.abc import Hashable, Mapping, Sequence

from graphsdk import ops
from graphsdk.builder import Replay, TensorHolder, remove_dead_nodes, value_of
from graphsdk.ir import Graph, Node, Value
from graphsdk.ir.plan import MICROBATCH_MARK, Reason
from graphsdk.transforms.shard.schemes.microbatches import Markers
from graphsdk.transforms.shard.schemes.schedule import Task

_COMBINE = {"sum": ops.Add, "max": ops.Maximum, "min": ops.Minimum}


class Lifetime(enum.IntEnum):
    """How long one copy of a node serves a stage."""

    RUN = 0
    MICROBATCH = 1
    TASK = 2  # such as the gather of a weight, which is not kept from the forward pass to the backward pass


class Stage:
    """Copies the nodes of a template into one stage's graph.

    Attributes:
        index: The stage's place in the pipeline.
        replay: It holds the graph so far.
        reasons: Why each transfer was added, by the name of its node.
    """

    def __init__(
        self,
        template: Graph,
        index: int,
        markers: Markers,
        lifetimes: Mapping[Node, Lifetime],
        positions: Mapping[Node, int],
        final_task: Task,
    ) -> None:
        """`positions` has the place of each node in the template."""
        self.index = index
        self.replay = Replay(template)
        self.reasons: dict[str, Reason] = {}
        self._markers = markers
        self._lifetimes = lifetimes
        self._final_task = final_task
        self._microbatches = final_task.microbatch + 1
        self._positions = positions
        self._copies: dict[tuple[Node, Hashable], Node] = {}
        self._values: dict[tuple[Value, Hashable], Value] = {}
        self._named: set[Node] = set()  # the nodes whose own names a copy has taken
        for node in template.inputs:
            self.add(node, Task(0, 0))

    def _instance(self, node: Node, task: Task) -> Hashable:
        """Return what tells the copy of a node that a task reads from its other copies."""
        return (None, task.microbatch, task)[self._lifetimes[node]]

    def has(self, value: Value, task: Task) -> bool:
        return (value, self._instance(value.node, task)) in self._values

    def variables(self) -> list[Node]:
        """Return the template's variables that the stage holds so far."""
        return [node for node in self._named if node.is_variable]

    def tensor(self, value: Value, task: Task) -> TensorHolder:
        return self.replay.tensor(self._values[value, self._instance(value.node, task)])

    def set(self, value: Value, task: Task, tensor: TensorHolder) -> None:
        self._values[value, self._instance(value.node, task)] = value_of(tensor)

    def add_with_sources(self, node: Node, task: Task) -> None:
        """Add a node, and first the nodes that it needs and that the stage lacks, such as its weights."""
        needed, unvisited = {node}, [node]
        while unvisited:
            for value in unvisited.pop().operands:
                if value.node not in needed and not self.has(value, task):
                    needed.add(value.node)
                    unvisited.append(value.node)
        for own in sorted(needed, key=self._positions.__getitem__):
            self.add(own, task)

    def add(self, node: Node, task: Task) -> None:
        """Add a node whose inputs the stage has."""
        if node.name in self._markers.slices:
            self._add_slice(node, task)
        elif node.name in self._markers.totals:
            self._add_to_total(node, task)
        elif node.name in self._markers.joins:
            self._add_join(node, task)
        else:
            instance = self._instance(node, task)
            copy = self._copy(node, task, self._inputs(node, task), instance)
            for value in node.outputs:
                self._values[value, instance] = copy.output(value.index)

    def _inputs(self, node: Node, task: Task) -> list[Value | None]:
        return [value and self._values[value, self._instance(value.node, task)] for value in node.inputs]

    def _copy(self, node: Node, task: Task, inputs: Sequence[Value | None], instance: Hashable) -> Node:
        is_per_microbatch = instance is not None and self._microbatches > 1 and task != self._final_task
        is_repeated = is_per_microbatch or node in self._named
        self._named.add(node)
        name = self.replay.draft.fresh_name(node.name + MICROBATCH_MARK) if is_repeated else node.name
        controls = self._controls(node, task) if node.controls else ()
        copy = self._copies[node, instance] = self.replay.add_like(node, name=name, inputs=inputs, controls=controls)
        return copy

    def _controls(self, node: Node, task: Task) -> list[Node]:
        """A control edge from another stage is left out. The order of the nodes keeps it."""
        copies = (self._copies.get((own, self._instance(own, task))) for own in node.controls)
        return list(filter(None, copies)) or [self.replay.draft.nodes[-1]]

    def _add_slice(self, node: Node, task: Task) -> None:
        whole = node.input("x").node
        instance = self._instance(whole, task)
        split = self._copies.get((node, instance)) if instance is None else None
        if split is None:
            split = self._copy(node, task, self._inputs(node, task), instance)
        self.set(node.output(0), task, self.replay.tensor(split.output(task.microbatch)))

    def _add_to_total(self, node: Node, task: Task) -> None:
        total = self.tensor(node.input("x"), task)
        if task.microbatch:
            so_far = self.tensor(node.output(0), task._replace(microbatch=task.microbatch - 1))
            with self.replay.at(node):
                total = _COMBINE[self._markers.totals[node.name]](so_far, total)
        self.set(node.output(0), task, total)

    def _add_join(self, node: Node, task: Task) -> None:
        if task.microbatch < self._microbatches - 1:
            return
        inputs, part = self._inputs(node, task), node.input_list("x")[0]
        for microbatch, index in enumerate(node.input_indexes("x")):
            # A sample of a pipeline has fewer micro-batches than are joined, and its last stands for the rest.
            own_task = task._replace(microbatch=min(microbatch, task.microbatch))
            inputs[index] = value_of(self.tensor(part, own_task))
        self.set(node.output(0), task, self.replay.tensor(self._copy(node, task, inputs, None).outputs[0]))

    def finish(self) -> Graph:
        template = self.replay.graph
        outputs = [value_of(self.tensor(value, self._final_task)) for value in template.outputs]
        return remove_dead_nodes(self.replay.draft.to_graph(outputs, template.output_names))

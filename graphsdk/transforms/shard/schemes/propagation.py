"""Extending the plan of one axis from a few split values, along the labels of the nodes around them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from graphsdk.analysis.labels import NodeLabel, shape
from graphsdk.ir import Graph, Node, Value, dims
from graphsdk.transforms.shard.splits import AxisPlan, Intervals, LabelSplit, ValueSplit

Labels = Mapping[Node, list[NodeLabel]]
NodeTest = Callable[[Node], bool]


class Propagation:
    """Adds splits to the plan of one axis. It never changes a node that the plan splits already.

    Attributes:
        splits: How each value is split that this object has been told of, or whose node it has split.
    """

    def __init__(self, graph: Graph, labels: Labels, plan: AxisPlan, other_plans: Sequence[AxisPlan] = ()) -> None:
        self.graph = graph
        self.plan = plan
        self.splits: dict[Value, ValueSplit] = {}
        self._labels = labels
        self._other_plans = other_plans

    def options(self, node: Node, intervals: Intervals) -> Iterator[NodeLabel]:
        """Yield the labels by which a node can still be split into these parts."""
        if node in self.plan.node_splits:
            return
        labels = self._labels[node]
        leaders = {label.follows for label in labels}
        taken = [split.label for plan in self._other_plans for split in plan.node_splits.get(node, ())]
        for number, label in enumerate(labels):
            is_alone = label.follows is None and number not in leaders
            if (
                is_alone
                and _cuts_no_unit(node, label, intervals)
                and not any(_overlap(label, other) for other in taken)
            ):
                yield label

    def split(self, node: Node, label: NodeLabel, intervals: Intervals) -> None:
        self.plan.node_splits[node] = [LabelSplit(label, intervals)]
        self.splits.update((node.output(index), ValueSplit(dim, intervals)) for index, dim in label.outputs.items())

    def unsplit(self, node: Node) -> None:
        del self.plan.node_splits[node]
        for value in node.outputs:
            self.splits.pop(value, None)

    def split_to_give(self, value: Value, wanted: ValueSplit) -> NodeLabel | None:
        """Split a value's node so that it gives the value in this way. Return the label, or None if it has none."""
        for label in self.options(value.node, wanted.intervals):
            if label.outputs.get(value.index) == wanted.dim:
                self.split(value.node, label, wanted.intervals)
                return label
        return None

    def forward(self, may_split: NodeTest) -> None:
        """Split each node that can work on the parts of its inputs."""
        for node in self.graph.nodes:
            if node.is_assign or node.traits.reads_only_shape:
                continue
            given = {index: self.splits[value] for index, value in enumerate(node.inputs) if value in self.splits}
            if not given or not may_split(node):
                continue
            index, first = next(iter(given.items()))
            for label in self.options(node, first.intervals):
                if label.inputs.get(index) == first.dim:
                    self.split(node, label, first.intervals)
                    break

    def pull(self, value: Value, wanted: ValueSplit, may_split: NodeTest) -> dict[Value, ValueSplit]:
        """Split the nodes that lead to a value, as far back as they can. Return the values at which that ends."""
        ends = {}
        unvisited = [(value, wanted)]
        while unvisited:
            value, wanted = unvisited.pop()
            node = value.node
            label = self.split_to_give(value, wanted) if may_split(node) else None
            if label is None:
                ends[value] = wanted
                continue
            for index, dim in label.inputs.items():
                operand = node.inputs[index]
                assert operand is not None
                unvisited.append((operand, ValueSplit(dim, wanted.intervals)))
        return ends

    def backward(self, may_split: NodeTest) -> None:
        """Split each node whose readers all want only a part of its result, as they may of a Fill."""
        for node in reversed(self.graph.nodes):
            if node in self.plan.node_splits or len(node.types) != 1 or not node.inputs or node.effect:
                continue
            wanted = set(self.wanted_by_readers(node.outputs[0]))
            if len(wanted) == 1 and (split := wanted.pop()) is not None and may_split(node):
                self.split_to_give(node.outputs[0], split)

    def wanted_by_readers(self, value: Value) -> Iterator[ValueSplit | None]:
        """Yield the way in which each node that reads a value's elements wants it. None stands for whole."""
        for reader in self.graph.users[value]:
            if reader is None or reader.traits.reads_only_shape:
                continue
            planned = self.plan.node_splits.get(reader, [])
            for index in (index for index, own in enumerate(reader.inputs) if own == value):
                yield next((own.of_input(index) for own in planned if index in own.label.inputs), None)

    def split_assigns(self, assigns: Mapping[Node, Iterable[Node]]) -> None:
        """Split the Assigns of each variable as the variable is split."""
        for variable, nodes in assigns.items():
            if (split := self.splits.get(variable.outputs[0])) is not None:
                for node in nodes:
                    self.split_to_give(node.outputs[0], split)

    def dims_split_by_others(self, value: Value) -> set[int]:
        """Return the dimensions of a value that the other axes split."""
        planned = [own.label for plan in self._other_plans for own in plan.node_splits.get(value.node, ())]
        hinted = [plan.hinted.get(value) for plan in self._other_plans]
        from_labels = {label.outputs[value.index] for label in planned if value.index in label.outputs}
        return from_labels | {split.dim for split in hinted if split is not None}


def _cuts_no_unit(node: Node, label: NodeLabel, intervals: Intervals) -> bool:
    """A run checks that a named size divides into equal parts. Other parts need a size such as "6*length"."""
    count = intervals.unit_count
    if dims.is_static(label.units):
        return int(label.units) % count == 0
    if intervals.are_equal_blocks:
        return True
    sizes = [shape(node.inputs[index])[dim] for index, dim in label.inputs.items()]
    sizes += [shape(node.output(index))[dim] for index, dim in label.outputs.items()]
    return dims.UNKNOWN not in sizes and all(own % count == 0 for size in sizes for own in dims.terms(size).values())


def _overlap(first: NodeLabel, second: NodeLabel) -> bool:
    return bool(first.inputs.items() & second.inputs.items() or first.outputs.items() & second.outputs.items())

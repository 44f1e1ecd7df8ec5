"""The options of a collective, which are not in any sharding rule: `shard` adds collectives and never splits one."""

from collections.abc import Iterator, Sequence

from graphsdk.analysis.communication import reduction_of
from graphsdk.analysis.layouts import intent
from graphsdk.analysis.layouts.alignment import JointValue
from graphsdk.analysis.layouts.axes import Reach
from graphsdk.analysis.layouts.evidence import is_from_layer
from graphsdk.analysis.layouts.facts import ONLY_REPLICATED, ONLY_UNKNOWN, Facts, any_layout, any_split
from graphsdk.analysis.layouts.gathers import Fate, fate_of_blocks
from graphsdk.analysis.layouts.scatters import scattered_layouts
from graphsdk.analysis.layouts.solver import Layouts, Option
from graphsdk.ir.layout import REPLICATED, UNKNOWN, Layout, split


class CollectiveOptions:
    """Lists the options of the collectives along one axis, in the order of the graph.

    Attributes:
        fates: For each all-gather, what becomes of its blocks under each split that its input may have.
    """

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self.fates: dict[JointValue, dict[Layout, Fate]] = {}
        self._restored: dict[JointValue, set[Layout]] = {}  # by reduce-scatter: the splits that it hands back
        self._may_be_reordered = False  # The last all-gather left its blocks out of order, and they were lost sight of.

    def of(self, joint: JointValue) -> list[Option]:
        return self._facts.feasible(joint, self._options(joint))

    def _options(self, joint: JointValue) -> Iterator[Option]:
        facts, node = self._facts, joint.node
        collective = node.traits.collective
        assert collective is not None
        reach = facts.axis.reaches.get(node.attrs["group"])
        if collective.direction:  # What another stage sends is like an input.
            pairs = zip(facts.axis.ranks, facts.graph_numbers, strict=True)
            is_from_axis = any(facts.comes_from_axis(joint.values[number].node, rank) for rank, number in pairs)
            yield Option({}, ONLY_UNKNOWN if is_from_axis else any_layout(joint))
        elif collective.tells == "size":
            yield Option({}, ONLY_REPLICATED)
        elif reach is Reach.ACROSS and node.inputs:
            yield from self._across(joint)
        elif reach not in (Reach.SAME, Reach.WIDER):
            yield Option({}, ONLY_UNKNOWN)
        elif collective.gathers and reach is Reach.SAME:
            yield Option({0: self._gathered(joint)}, ONLY_REPLICATED)
        elif reduction_of(node) and len(node.inputs) == 1:
            yield Option({0: self._reduced(joint)}, self.result(joint))
        elif collective.same_result and len(node.inputs) == 1 and self._is_partial_product(joint.operands()[0]):
            return  # A broadcast of one rank's term drops the others.
        else:
            yield Option({}, self.result(joint))

    def result(self, joint: JointValue) -> Layouts:
        """Return what a collective among the ranks of the axis gives, whatever it is given."""
        collective = joint.node.traits.collective
        assert collective is not None
        if not collective.scatters:
            return ONLY_REPLICATED if collective.same_result else ONLY_UNKNOWN
        if joint in self._restored:
            return frozenset(self._restored[joint])
        if self._may_be_reordered or self._facts.axis.reaches[joint.node.attrs["group"]] is Reach.WIDER:
            return any_split(joint) or ONLY_UNKNOWN
        return scattered_layouts(joint, self._facts) if joint.shape else ONLY_UNKNOWN

    def _reduced(self, joint: JointValue) -> Layouts:
        """Return the layouts that a reduction over the ranks may be given."""
        facts = self._facts
        (operand,) = joint.operands().values()
        reduction = reduction_of(joint.node)
        allowed = {REPLICATED, UNKNOWN}
        for layout in facts.possible[operand]:
            if layout.is_split and intent.is_reduced_along(joint, layout.dim, facts):
                allowed.add(layout)
            elif layout.is_partial:
                # The largest of the ranks' own losses or norms is a figure that people do ask for.
                is_figure = layout.reduction == "sum" and not self._is_partial_product(operand)
                if layout.reduction == reduction or is_figure:
                    allowed.add(layout)
        return frozenset(allowed)

    def _gathered(self, joint: JointValue) -> Layouts:
        """Return the layouts that an all-gather may be given, going by what is done with its result."""
        facts = self._facts
        (operand,) = joint.operands().values()
        layouts = facts.possible[operand]
        fates = self.fates[joint] = {own: fate_of_blocks(joint, own, facts) for own in layouts if own.is_split}
        right = {layout: fate for layout, fate in fates.items() if fate.wrong_at is None}
        self._note_order(operand, list(right.values()))
        allowed = {REPLICATED, UNKNOWN, *right}
        if not self._is_partial_product(operand) or intent.are_blocks_added(joint):
            allowed.update(own for own in layouts if own.is_partial)
        return frozenset(allowed)

    def _note_order(self, gathered: JointValue, fates: Sequence[Fate]) -> None:
        """Note which splits a later reduce-scatter gives, from the fates that an all-gather's blocks can have."""
        are_in_place = any(not fate.scatters and not fate.is_lost for fate in fates)
        for fate in fates:
            for scatter, restored in fate.scatters.items():
                self._restored.setdefault(scatter, {split(0)} if are_in_place else set()).add(restored)
        are_lost = bool(fates) and all(fate.is_lost for fate in fates)
        self._may_be_reordered = are_lost or (self._facts.is_unknown(gathered) and len(gathered.shape) > 1)

    def _is_partial_product(self, joint: JointValue) -> bool:
        facts = self._facts
        is_partial = not facts.is_open(joint) and any(own.is_partial for own in facts.possible[joint])
        return is_partial and is_from_layer(joint, facts)

    def _across(self, joint: JointValue) -> Iterator[Option]:
        """Yield the options of a collective along another axis, which is an ordinary node as seen from this one."""
        node = joint.node
        collective = node.traits.collective
        assert collective is not None
        index = joint.value.index if node.op.has_lists else 0
        operand = joint.inputs[index]
        assert operand is not None
        others = {} if node.op.has_lists else {i: ONLY_REPLICATED for i, own in enumerate(joint.inputs) if own and i}
        changes_rows = collective.gathers or collective.scatters
        keeps_places = not others and not collective.equal_blocks
        for layout in self._facts.possible[operand]:
            if layout.is_split and keeps_places:
                result = split(0) if changes_rows and layout.dim == 0 else layout
            elif layout.is_partial and not node.traits.addends and reduction_of(node) in (None, layout.reduction):
                result = layout
            else:
                result = REPLICATED if layout == REPLICATED else UNKNOWN
            yield Option({**others, index: frozenset({layout})}, frozenset({result}))
        for other, own in enumerate(joint.inputs):
            if own and other in others:
                yield Option({other: self._facts.possible[own] - ONLY_REPLICATED}, ONLY_UNKNOWN)

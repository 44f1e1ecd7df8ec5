"""Inferring the layouts along one axis, by visiting the joint values in order and giving the solver their options.

The first node that has no option left is where the graphs stop being parts of any single-device program. After such
a mistake, the inference goes on as if it had been mended, so that one mistake is reported once.
"""

from collections.abc import Callable, Sequence

from graphsdk.analysis.layouts import mistakes, other_designs, sources
from graphsdk.analysis.layouts.alignment import JointValue, Pairing, align
from graphsdk.analysis.layouts.axes import Axis
from graphsdk.analysis.layouts.collective_options import CollectiveOptions
from graphsdk.analysis.layouts.facts import ONLY_PARTIAL, ONLY_REPLICATED, ONLY_UNKNOWN, Facts, any_layout, any_split
from graphsdk.analysis.layouts.mistakes import Kind, Mistake
from graphsdk.analysis.layouts.node_options import NodeOptions
from graphsdk.analysis.layouts.own_parts import OwnPart, RankNumbers, keeps_difference, own_part
from graphsdk.analysis.layouts.solver import Layouts, Option
from graphsdk.analysis.linearity import is_product, linear_inputs
from graphsdk.ir.graph import Graph
from graphsdk.ir.layout import REPLICATED, UNKNOWN, Layout, split

# Gives the layouts that an input or a weight was seen to have in a run, or None.
Observer = Callable[[JointValue, Axis], Layouts | None]


class Inference:
    """The layouts and the mistakes along one axis.

    Attributes:
        facts: The layouts that each value can have.
        joints: The joint values, in order.
        mistakes: The nodes that cannot be right, in order.
    """

    def __init__(
        self, axis: Axis, graphs: Sequence[Graph], output_count: int | None = None, observer: Observer | None = None
    ) -> None:
        """`graphs` has the graph of each rank of the axis. Outputs beyond `output_count` are fetches."""
        self.facts = Facts(axis, graphs)
        self.joints = align(self.facts.graphs, output_count)
        self.mistakes: list[Mistake] = []
        self._observer = observer
        self._numbers = RankNumbers(self.facts)
        self._collectives = CollectiveOptions(self.facts)
        self._gates: set[JointValue] = set()  # single columns of data that each rank picks for itself
        for joint in self.joints:
            self._visit(joint)
        for joint in self.joints:
            if joint.output_index is not None:
                self._report(mistakes.output_mistake(joint, self.facts))
        are_separate_models = bool(self.mistakes) and other_designs.are_separate_models(self.joints, self.facts)
        self.mistakes = [own for own in self.mistakes if not self._is_by_design(own, are_separate_models)]

    def release(self) -> None:
        """End its use. Values and their readers form cycles, which would keep the graphs' weights alive."""
        for joint in self.joints:
            joint.readers.clear()

    def _visit(self, joint: JointValue) -> None:
        facts, node = self.facts, joint.node
        operands = joint.operands().values()
        if self._depends_on_no_input(joint):
            facts.from_weights.add(joint)
        numbers_are_equal = self._numbers.are_equal(joint)
        if numbers_are_equal is not None:
            self._define(joint, ONLY_REPLICATED if numbers_are_equal else ONLY_UNKNOWN, is_equal=numbers_are_equal)
        elif joint.pairing is Pairing.UNLIKE:
            self._define(joint, ONLY_UNKNOWN)
        elif joint.pairing is Pairing.EXTRA_STEPS:
            self._visit_extra_steps(joint)
        elif node.is_input or node.is_constant or node.is_variable:
            self._visit_source(joint)
        elif node.traits.collective:
            self._visit_collective(joint)
        elif declared := sources.declared_layout(node, facts.axis):
            self._visit_declared_output(joint, declared)
        elif node.traits.reads_only_shape:
            is_equal = all(own.has_one_shape for own in operands)
            self._define(joint, ONLY_REPLICATED if is_equal else ONLY_UNKNOWN, is_equal=is_equal)
        else:
            self._visit_computation(joint)
        if numbers_are_equal is False or keeps_difference(joint, facts):
            facts.differing.add(joint)
        if facts.is_open(joint) and not facts.is_differing_weight(joint):
            facts.assumed.add(joint)

    def _depends_on_no_input(self, joint: JointValue) -> bool:
        traits = joint.node.traits
        if joint.pairing is Pairing.UNLIKE or joint.node.is_input:
            return False
        if traits.collective:
            return traits.collective.tells is not None
        return traits.reads_only_shape or self.facts.from_weights.issuperset(joint.operands().values())

    def _define(self, joint: JointValue, layouts: Layouts, *, is_equal: bool = False) -> None:
        """Give a value its layouts, with no tie to those of its inputs."""
        self.facts.possible[joint] = sources.fitting_shapes(joint, layouts) or ONLY_UNKNOWN
        if is_equal and joint.has_one_shape:
            self.facts.equal.add(joint)

    def _add(self, joint: JointValue, options: Sequence[Option]) -> None:
        """Give the solver a node's feasible options. If it cannot take them, the value is unknown."""
        if not joint.has_one_shape:
            options = [own._replace(outputs=sources.fitting_shapes(joint, own.outputs)) for own in options]
            options = [own for own in options if own.outputs]
        if not options or not self.facts.add(joint, options):
            self._define(joint, ONLY_UNKNOWN)

    def _visit_source(self, joint: JointValue) -> None:
        node, axis = joint.node, self.facts.axis
        declared = sources.declared_layout(node, axis)
        if declared is not None:
            if sources.contradicts(joint, declared):
                self._report(Mistake(Kind.CONTRADICTION, joint, joint, UNKNOWN, other=joint))
            self._define(joint, frozenset({declared}), is_equal=declared == REPLICATED)
        elif self._observer is not None and (observed := self._observer(joint, axis)):
            self._define(joint, observed, is_equal=REPLICATED in observed)
        elif sources.is_declared_equal(node, axis):
            self._define(joint, ONLY_REPLICATED, is_equal=True)
        elif node.is_input:
            self._define(joint, any_layout(joint))
        else:
            is_equal = sources.are_equal(joint)
            self._define(joint, sources.weight_layouts(joint, is_equal), is_equal=bool(is_equal) and node.is_constant)

    def _visit_declared_output(self, joint: JointValue, declared: Layout) -> None:
        (operand,) = joint.operands().values()
        layouts = self.facts.possible[operand]
        agreeing = frozenset(own for own in layouts if (own.kind, own.dim) == (declared.kind, declared.dim))
        if agreeing or UNKNOWN in layouts:
            self._add(joint, [Option({0: agreeing | ONLY_UNKNOWN}, frozenset({declared}))])
        else:
            self._report(Mistake(Kind.CONTRADICTION, joint, operand, min(layouts, key=str), other=joint))
            self._define(joint, frozenset({declared}))

    def _visit_extra_steps(self, joint: JointValue) -> None:
        """Terms that only some ranks add keep a partial sum partial, and padding keeps a split."""
        (operand,) = joint.operands().values()
        options = []
        for layout in self.facts.possible[operand]:
            is_kept = layout.is_partial or (layout.is_split and len(operand.shape) == len(joint.shape))
            options.append(Option({0: frozenset({layout})}, frozenset({layout if is_kept else UNKNOWN})))
        self._add(joint, options)

    def _visit_collective(self, joint: JointValue) -> None:
        facts = self.facts
        options = self._collectives.of(joint)
        fates = self._collectives.fates.get(joint, {})
        if not options:
            mistake = mistakes.collective_mistake(joint, facts, fates)
            self._report(mistake)
            # Later nodes may expect the parts that were summed, or else the whole that should have been gathered.
            is_result_unclear = mistake is None or mistake.kind is Kind.SPLIT_SUMMED
            self._define(joint, ONLY_UNKNOWN if is_result_unclear else self._collectives.result(joint))
            return
        if fates:
            self._report(mistakes.reshape_after_gather(joint, facts, fates))
        self._add(joint, options)
        operands = joint.operands().values()
        has_equal_inputs = bool(operands) and facts.equal.issuperset(operands)
        if facts.possible[joint] == ONLY_REPLICATED and (facts.joins_axis(joint) or has_equal_inputs or not operands):
            facts.equal.add(joint)

    def _visit_computation(self, joint: JointValue) -> None:
        facts = self.facts
        operands = joint.operands().values()
        # Static inputs can differ in one graph too, if they are computed from the rank.
        has_own_statics = any(REPLICATED not in facts.possible[own] for own in joint.static_inputs())
        has_own_settings = has_own_statics or joint.has_own_settings()
        has_own_indices = joint.node.traits.lookup and not facts.differing.isdisjoint(operands)
        if (has_own_settings or has_own_indices) and (part := own_part(joint, facts, self._numbers)):
            self._visit_own_part(joint, part)
        elif joint.node.traits.random and (has_own_settings or any(map(facts.is_unknown, operands))):
            # A rank's own mask says nothing of the data. Whether it suits them is checked once they are known.
            self._define(joint, any_split(joint) | {REPLICATED, UNKNOWN})
        elif has_own_settings and not _settings_follow_sizes(joint):
            self._define(joint, ONLY_UNKNOWN)
        elif mistake := mistakes.misplaced_step(joint, facts):
            self._report(mistake)
            self._define(joint, ONLY_UNKNOWN)
        elif options := NodeOptions(joint, facts).all():
            self._add(joint, list(map(_without_replicated, options)) if _differs_in_optional_inputs(joint) else options)
            if facts.equal.issuperset(operands) and REPLICATED in facts.possible[joint]:
                facts.equal.add(joint)
        else:
            self._visit_misfit(joint)

    def _visit_own_part(self, joint: JointValue, part: OwnPart) -> None:
        facts = self.facts
        operand = joint.operands()[part.operand]
        result = frozenset({split(part.dim, is_ordered=part.is_ordered)})
        if operand in facts.from_weights:
            result = (any_split(joint) if part.drops_dim else result) | ONLY_UNKNOWN
        elif part.drops_dim and not (operand.node.traits.reshapes and part.dim < len(joint.shape)):
            result = ONLY_UNKNOWN
        if operand not in facts.from_weights and (part.drops_dim or joint.shape[part.dim] == 1):
            self._gates.add(joint)
        if REPLICATED in facts.possible[operand]:
            self._add(joint, [Option({part.operand: ONLY_REPLICATED}, result)])
        elif (layout := mistakes.partial_layout(operand, facts)) and not facts.exchanges_directly:
            self._report(Mistake(Kind.PARTIAL_SLICED, joint, operand, layout, dim=part.dim))
            self._define(joint, result)
        else:
            self._define(joint, ONLY_UNKNOWN)

    def _visit_misfit(self, joint: JointValue) -> None:
        """Visit a node that computes and has no option."""
        facts = self.facts
        if mistake := mistakes.split_dimension_mistake(joint, facts):
            is_reported = not mistakes.is_intended_along_split(mistake, facts) and self._report(mistake)
            stays_split = is_reported and mistake.at is joint and joint.shape == mistake.operand.shape
            self._define(joint, frozenset({mistake.layout}) if stays_split else ONLY_UNKNOWN)
        elif (mistake := mistakes.partial_mistake(joint, facts)) and not mistakes.may_be_repeating_bias(mistake, facts):
            is_reported = not mistakes.is_intended_partial(mistake, facts) and self._report(mistake)
            self._define(joint, self._after_partial_mistake(mistake) if is_reported else ONLY_UNKNOWN)
        elif options := NodeOptions(joint, facts, tiles=True).all():
            self._add(joint, options)
        else:
            self._report(mistakes.contradiction_at_reader(joint, facts) or mistakes.mismatch(joint, facts))
            self._define(joint, ONLY_UNKNOWN)

    def _after_partial_mistake(self, mistake: Mistake) -> Layouts:
        """Return the layouts that a node would give if its partial inputs had been all-reduced."""
        facts, joint = self.facts, mistake.at
        if mistakes.overcounting_sum(mistake, facts):
            return ONLY_PARTIAL
        partials = [own for own in joint.operands().values() if mistakes.partial_layout(own, facts)]
        if not partials:
            return ONLY_REPLICATED
        with mistakes.supposing(facts, dict.fromkeys(partials, ONLY_REPLICATED)):
            options = NodeOptions(joint, facts).all() or NodeOptions(joint, facts, tiles=True).all()
        return frozenset().union(*(option.outputs for option in options))

    def _report(self, mistake: Mistake | None) -> bool:
        if mistake is not None:
            self.mistakes.append(mistake)
        return mistake is not None

    def _is_by_design(self, mistake: Mistake, are_separate_models: bool) -> bool:
        if mistake.kind is Kind.CONTRADICTION:
            return False
        return are_separate_models or other_designs.is_in_own_expert(mistake.at, self._gates)


def _settings_follow_sizes(joint: JointValue) -> bool:
    """Return whether uneven parts explain why the ranks' settings differ. They do not where a part is padded."""
    if not joint.has_one_shape:
        return True
    traits = joint.node.traits
    may_pad = bool(linear_inputs(joint.value)) and not (
        traits.reshapes or traits.sums_elements or is_product(joint.node)
    )
    return not may_pad and not all(own.has_one_shape for own in joint.operands().values())


def _differs_in_optional_inputs(joint: JointValue) -> bool:
    """Return whether only some ranks connect an input, as when only the first adds a bias."""
    absent = [index for index, own in enumerate(joint.inputs) if own is None]
    return any(value.node.inputs[index] for index in absent for value in joint.values)


def _without_replicated(option: Option) -> Option:
    return option._replace(outputs=frozenset(UNKNOWN if own == REPLICATED else own for own in option.outputs))

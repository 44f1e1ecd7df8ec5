"""The options of a node that computes, read from its operator's sharding rule and traits.

A layout is ruled out only where it would be a known mistake or would not fit the other inputs. `uncovered.py` has the
options for the rest.
"""

from collections.abc import Iterable, Iterator, Mapping

from graphsdk.analysis.labels import NodeLabel
from graphsdk.analysis.layouts import lookups, reshapes
from graphsdk.analysis.layouts.alignment import JointValue
from graphsdk.analysis.layouts.facts import ONLY_PARTIAL, ONLY_REPLICATED, ONLY_UNKNOWN, Facts
from graphsdk.analysis.layouts.solver import Layouts, Option
from graphsdk.analysis.layouts.sources import declared_layout
from graphsdk.analysis.layouts.uncovered import options_despite_unknown, uncovered_options
from graphsdk.analysis.linearity import is_product, linear_inputs
from graphsdk.ir import dims
from graphsdk.ir.dims import Dim
from graphsdk.ir.layout import PARTIAL_SUM, Layout, split


class NodeOptions:
    """Lists the options of one value's node.

    Args:
        joint: The value.
        facts: What is known of its inputs.
        any_terms: Let a partial sum have any other terms, to find out whether those are what is wrong.
        tiles: Let a replicated input stand for a split one, as a table does that repeats for each head.
    """

    def __init__(self, joint: JointValue, facts: Facts, *, any_terms: bool = False, tiles: bool = False) -> None:
        self._joint = joint
        self._node = joint.node
        self._facts = facts
        self._any_terms = any_terms
        self._tiles = tiles
        self._operands = joint.operands()
        self._layouts = {index: facts.possible[operand] for index, operand in self._operands.items()}
        self._linear_sets = [
            [index for index in indexes if index in self._operands] for indexes in linear_inputs(joint.value)
        ]

    def all(self) -> list[Option]:
        """Return the options for which each input can still have an allowed layout."""
        joint, facts = self._joint, self._facts
        if ONLY_UNKNOWN in self._layouts.values():
            is_partial = ONLY_PARTIAL in self._layouts.values()
            options = self._through_linear() if is_partial else options_despite_unknown(joint, facts)
            return facts.feasible(joint, options) or [Option({}, ONLY_UNKNOWN)]
        replicated = Option(self._whole_others(), ONLY_REPLICATED)
        splits = self._through_reshape() if self._node.traits.reshapes else self._through_labels()
        covered = facts.feasible(joint, [replicated, *self._through_linear(), *splits])
        return covered + facts.feasible(joint, uncovered_options(joint, facts, has_covered_options=bool(covered)))

    def _whole_others(self, *given: int) -> dict[int, Layouts]:
        return {index: ONLY_REPLICATED for index in self._operands if index not in given}

    def _through_labels(self) -> Iterator[Option]:
        labels = self._facts.labels(self._node)
        for number, label in enumerate(labels):
            if label.follows is None:
                followers = [other for other in labels if other.follows == number]
                yield from self._through_label(label, {i: dim for own in followers for i, dim in own.inputs.items()})

    def _through_label(self, label: NodeLabel, following: Mapping[int, int]) -> Iterator[Option]:
        """`following` are the inputs that ranks may split or share, such as KV heads, with their dimensions."""
        dims_by_input = {index: dim for index, dim in {**label.inputs, **following}.items() if index in self._operands}
        splits = {
            index: [own for own in self._layouts[index] if own.is_split and own.dim == dim]
            for index, dim in dims_by_input.items()
        }
        may_be_whole = {index for index, dim in dims_by_input.items() if self._may_be_whole(index, dim, label)}
        may_be_whole.update(following.keys() & splits.keys())
        # A label with no inputs is a new dimension, as a broadcast makes one.
        run_counts = {own.runs for index in label.inputs for own in splits.get(index, ())} if label.inputs else {1}
        for runs in run_counts:
            inputs = {index: _with_runs(own, runs) for index, own in splits.items()}
            is_ordered = any(own and all(layout.is_ordered for layout in own) for own in inputs.values())
            outputs = self._outputs_of(label, split(0, runs, is_ordered=is_ordered))
            allowed = {index: own | ONLY_REPLICATED if index in may_be_whole else own for index, own in inputs.items()}
            # Judging the other inputs may mean reading a weight, so that is left until these fit.
            if self._facts.feasible(self._joint, [Option(allowed, outputs)]):
                allowed = self._with_terms({**self._whole_others(), **allowed}, self._terms_added_to(label))
                if inputs and may_be_whole == inputs.keys():  # One of them at least must be split.
                    yield from (Option({**allowed, index: own}, outputs) for index, own in inputs.items())
                else:
                    yield Option(allowed, outputs)

    def _may_be_whole(self, index: int, dim: int, label: NodeLabel) -> bool:
        """Return whether an input may be replicated although a label runs through it. One of size 1 broadcasts."""
        operand = self._operands[index]
        if operand.shape[dim] == 1:
            return True
        may_tile = self._tiles and not label.reduction
        return may_tile and declared_layout(operand.before_copies().node, self._facts.axis) is None

    def _terms_added_to(self, label: NodeLabel) -> set[int]:
        """Return the inputs that the node adds to the partial sum of a label, such as a product's bias."""
        sums = [own for own in self._linear_sets if label.reduction and not label.inputs.keys().isdisjoint(own)]
        return {index for own in sums for index in own} - label.inputs.keys()

    def _outputs_of(self, label: NodeLabel, order: Layout) -> Layouts:
        joint = self._joint
        if joint.value.index in label.outputs:
            dim = label.outputs[joint.value.index]
            keeps_runs = reshapes.exact_quotient(joint.shape[dim], order.runs) is not None
            return frozenset({order._replace(dim=dim) if keeps_runs or order.runs == 1 else split(dim)})
        if not label.reduction:
            return frozenset()
        if self._node.traits.lookup:
            # A lookup gives a partial sum only with a mask. But fed indices may be each rank's own already.
            table, indices = self._operands.values()
            is_fed = indices.before_copies().node.is_input and indices not in self._facts.equal
            may_be_shifted = table in self._facts.from_weights and is_fed
            return ONLY_PARTIAL if may_be_shifted else frozenset()
        if not joint.is_float and not is_product(self._node):  # Ranks count their own tokens, and use the counts.
            return ONLY_UNKNOWN
        return frozenset({Layout("partial", reduction=label.reduction)})

    def _with_terms(self, inputs: Mapping[int, Layouts], terms: set[int]) -> dict[int, Layouts]:
        """Return the inputs with what is allowed for those that are added to a partial sum."""
        allowed = {index: layouts for index, layouts in inputs.items() if index not in terms}
        for index in terms:
            if not self._any_terms and not self._facts.may_be_added_by_all(self._operands[index]):
                allowed[index] = ONLY_PARTIAL
        return allowed

    def _through_linear(self) -> Iterator[Option]:
        for indexes in self._linear_sets:
            for index in indexes:
                if self._node.traits.copies_input:
                    partials = [own for own in self._layouts[index] if own.is_partial and own != PARTIAL_SUM]
                    yield from (Option({index: frozenset({own})}, frozenset({own})) for own in partials)
                if PARTIAL_SUM in self._layouts[index]:
                    factors = {i: own for i, own in self._whole_others(*indexes).items() if not self._is_own_factor(i)}
                    inputs = self._with_terms({**factors, index: ONLY_PARTIAL}, set(indexes) - {index})
                    yield Option(inputs, ONLY_PARTIAL)

    def _is_own_factor(self, index: int) -> bool:
        """Return whether each rank may scale or mask its term of a sum by this input, although it differs."""
        operand = self._operands[index]
        is_own_mask = lookups.is_own_mask(operand, self._facts)
        return self._node.traits.elementwise and (is_own_mask or self._facts.is_differing_weight(operand))

    def _through_reshape(self) -> Iterator[Option]:
        ((index, operand),) = self._operands.items()
        shapes = reshapes.with_named_sizes(operand.shape, self._joint.shape)
        for layout in self._layouts[index]:
            if layout.is_split:
                after = reshapes.splits_after(layout, *shapes) if shapes else ONLY_UNKNOWN
                is_certain = layout.is_ordered and all(map(dims.is_static, operand.shape))
                yield Option({index: frozenset({layout})}, after if after or is_certain else ONLY_UNKNOWN)


def _with_runs(splits: Iterable[Layout], runs: Dim) -> Layouts:
    """Return the splits that fit a number of runs. One whose order is not known fits any."""
    return frozenset(own for own in splits if own.runs == runs or not own.is_ordered)

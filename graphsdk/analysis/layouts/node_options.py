"""The options of a node that computes, read from its operator's sharding rule and traits.

A layout is ruled out only where it would be a known mistake or would not fit the other inputs. Whatever the rules do
not cover gets an option whose result is unknown, so that nothing is concluded from it.
"""

from collections.abc import Iterator, Mapping

from graphsdk.analysis.labels import NodeLabel, has_sharding_rule
from graphsdk.analysis.layouts import lookups, reshapes
from graphsdk.analysis.layouts.alignment import JointValue
from graphsdk.analysis.layouts.facts import ONLY_PARTIAL, ONLY_REPLICATED, ONLY_UNKNOWN, Facts, any_layout
from graphsdk.analysis.layouts.solver import Layouts, Option
from graphsdk.analysis.layouts.sources import declared_layout
from graphsdk.analysis.linearity import linear_inputs
from graphsdk.ir import Node, dims
from graphsdk.ir.layout import PARTIAL_SUM, REPLICATED, Layout, split


def is_product(node: Node) -> bool:
    return node.traits.matmul or bool(node.traits.weight_ports)


def is_product_or_lookup(origin: Node) -> bool:
    """Return whether the node at which a value becomes partial is a layer, and not a statistic such as a mean."""
    is_mask_after_lookup = origin.traits.elementwise
    return is_product(origin) or origin.traits.lookup or is_mask_after_lookup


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
        facts = self._facts
        if ONLY_UNKNOWN in self._layouts.values():
            return facts.feasible(self._joint, self._despite_unknown()) or [Option({}, ONLY_UNKNOWN)]
        options = [Option(dict.fromkeys(self._operands, ONLY_REPLICATED), ONLY_REPLICATED), *self._through_linear()]
        options += self._through_reshape() if self._node.traits.reshapes else self._through_labels()
        options = facts.feasible(self._joint, options)
        return options + facts.feasible(self._joint, self._not_covered(has_other_options=bool(options)))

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
        candidates = [own for index in splits if index not in following for own in splits[index]]
        if not label.inputs:
            candidates = [split(0)]
        for runs in {own.runs for own in candidates}:
            inputs = self._whole_others(*dims_by_input)
            is_ordered = False
            for index, dim in dims_by_input.items():
                fitting = frozenset(own for own in splits[index] if own.runs == runs or not own.is_ordered)
                may_be_whole = index in following or self._operands[index].shape[dim] == 1
                may_be_whole |= self._tiles and not label.reduction and not self._is_declared(index)
                inputs[index] = fitting | ONLY_REPLICATED if may_be_whole else fitting
                is_ordered |= bool(fitting) and all(own.is_ordered for own in fitting)
            outputs = self._outputs_of(label, split(0, runs, is_ordered=is_ordered))
            without_terms = {index: inputs[index] for index in dims_by_input}
            # Judging a term may mean reading a weight, so that is left until the rest fits.
            if label.reduction and self._facts.feasible(self._joint, [Option(without_terms, outputs)]):
                terms = {index for own in self._linear_sets for index in own if not label.inputs.keys().isdisjoint(own)}
                inputs = self._with_terms(inputs, terms - label.inputs.keys())
            if all(REPLICATED in inputs[index] for index in splits) and label.inputs:  # One at least must be split.
                yield from (Option({**inputs, i: inputs[i] - ONLY_REPLICATED}, outputs) for i in splits)
            else:
                yield Option(inputs, outputs)

    def _is_declared(self, index: int) -> bool:
        return declared_layout(self._operands[index].before_copies().node, self._facts.axis) is not None

    def _outputs_of(self, label: NodeLabel, order: Layout) -> Layouts:
        joint = self._joint
        if joint.value.index in label.outputs:
            dim = label.outputs[joint.value.index]
            keeps_runs = reshapes.exact_quotient(joint.shape[dim], order.runs) is not None
            return frozenset({order._replace(dim=dim) if keeps_runs or order.runs == 1 else split(dim)})
        if not label.reduction:
            return frozenset()
        if self._node.traits.lookup:
            # A lookup gives a partial sum only with a mask. But indices that are fed may have been
            # shifted into this rank's rows already.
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

    def _not_covered(self, *, has_other_options: bool) -> Iterator[Option]:
        """Yield the options of which the rules say nothing."""
        facts, node = self._facts, self._node
        are_all_open = all(map(facts.is_open, self._operands.values()))
        unknown = any_layout(self._joint) - ONLY_REPLICATED if are_all_open else ONLY_UNKNOWN
        if not has_sharding_rule(node) or any(value.type.shape is None for value in (*node.operands, *node.outputs)):
            for index, layouts in self._layouts.items():
                is_linear_in_it = any(index in indexes for indexes in self._linear_sets)
                yield Option({index: layouts - {REPLICATED, *(ONLY_PARTIAL if is_linear_in_it else ())}}, unknown)
            return
        harmless = {index: self._harmless_layouts(index) for index in self._operands}
        commits = self._shows_split_weight()
        for index, operand in self._operands.items():
            if are_all_open and not commits:
                yield Option({index: ONLY_UNKNOWN}, ONLY_UNKNOWN)
            is_guess = facts.is_open(operand) and (commits or not are_all_open)
            if node.traits.reshapes or (is_guess and has_other_options):
                continue
            for dim in self._dims_without_label(index):
                layouts = frozenset(own for own in harmless[index] if own.is_split and own.dim == dim)
                if layouts:
                    still_split = facts.feasible(self._joint, self._rearranged(index, dim))
                    yield from still_split
                    # A split that the rules do cover is far likelier, such as that of the heads over that of each head.
                    if not still_split and (are_all_open or not has_other_options):
                        yield Option({**harmless, index: layouts}, unknown)

    def _dims_without_label(self, index: int) -> list[int]:
        unlabelled = self._facts.unlabelled_dims(self._node, index)
        if self._node.traits.lookup:
            labels = self._facts.labels(self._node)
            unlabelled += [own.inputs[index] for own in labels if own.reduction and index in own.inputs]
        return unlabelled

    def _harmless_layouts(self, index: int) -> Layouts:
        """Return the layouts of an input that are no mistake in themselves."""
        needed_whole = dims_needed_whole(self._joint, index, self._facts)
        layouts = self._layouts[index]
        return frozenset(
            own for own in layouts if not own.is_partial and not (own.is_split and own.dim in needed_whole)
        )

    def _rearranged(self, index: int, dim: int) -> Iterator[Option]:
        """Yield the option of a node that slices, joins or repeats along a split dimension, which stays split."""
        node = self._node
        keeps_dims = len(self._joint.shape) == len(self._operands[index].shape)
        indexes = next((own for own in self._linear_sets if index in own), None)
        if indexes is None or not keeps_dims or node.traits.elementwise or is_product(node):
            return
        if any(self._facts.output_dim(self._joint, index, own) not in (own, None) for own in range(dim)):
            return
        if self._joint.has_one_shape and not all(own.has_one_shape for own in self._operands.values()):
            return  # Each rank pads its part to the whole.
        inputs = self._whole_others(*indexes)
        for other in indexes:
            along_dim = frozenset(own for own in self._layouts[other] if own.is_split and own.dim == dim)
            inputs[other] = along_dim if other == index or self._operands[other].shape else ONLY_REPLICATED
        yield Option(inputs, frozenset({split(dim)}))

    def _shows_split_weight(self) -> bool:
        """Return whether the node applies a weight that differs by rank to data, so that the weight is a part."""
        if not is_product(self._node) and not self._node.traits.lookup:
            return False
        operands = self._operands.values()
        has_data = not self._facts.from_weights.issuperset(operands)
        return has_data and any(self._facts.is_differing_weight(own) and len(own.shape) > 1 for own in operands)

    def _despite_unknown(self) -> Iterator[Option]:
        """Yield what can be said of a node although nothing is known of one of its inputs."""
        facts, traits = self._facts, self._node.traits
        if ONLY_PARTIAL in self._layouts.values():
            yield from self._through_linear()
        elif lookups.is_lookup_in_own_rows(lookups.masked_value(self._joint, facts), facts):
            yield Option({}, ONLY_PARTIAL)
        elif traits.elementwise and traits.addends:
            # What is added to a residual must be split as that is, whichever exchanges it came through.
            for index, operand in self._operands.items():
                is_residual = operand.shape == self._joint.shape and operand not in facts.from_weights
                if is_residual and not facts.is_open(operand):
                    splits = [own for own in self._layouts[index] if own.is_split]
                    yield from (Option({index: frozenset({own})}, frozenset({own})) for own in splits)


def dims_needed_whole(joint: JointValue, index: int, facts: Facts) -> list[int]:
    """Return the dimensions of an input along which the node normalizes or ranks floats."""
    node = joint.node
    operand = joint.inputs[index]
    is_whole_port = any(index in node.input_indexes(port) for port in node.traits.whole_ports)
    if operand is None or not is_whole_port or not operand.is_float:
        return []
    # Without labels, the axis is not known before the run. A vector has none in any case.
    return facts.unlabelled_dims(node, index) if facts.labels(node) or len(operand.shape) == 1 else []

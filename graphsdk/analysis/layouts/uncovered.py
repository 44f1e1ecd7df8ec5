"""The options of a node for layouts of which its sharding rule says nothing.

Most give an unknown result. Without them, a layout would be ruled out only because no rule covers it, and a later node
could then raise a false alarm.
"""

from collections.abc import Iterator

from graphsdk.analysis.labels import has_sharding_rule
from graphsdk.analysis.layouts import lookups
from graphsdk.analysis.layouts.alignment import JointValue
from graphsdk.analysis.layouts.facts import ONLY_PARTIAL, ONLY_REPLICATED, ONLY_UNKNOWN, Facts, any_layout
from graphsdk.analysis.layouts.solver import Layouts, Option
from graphsdk.analysis.linearity import is_product, linear_inputs
from graphsdk.ir.layout import split


def uncovered_options(joint: JointValue, facts: Facts, *, has_covered_options: bool) -> Iterator[Option]:
    """Yield those options, for a node none of whose inputs is wholly unknown."""
    node, operands = joint.node, joint.operands()
    are_all_open = all(map(facts.is_open, operands.values()))
    # If nothing is known of the inputs yet, later nodes may still show what the result is.
    result = any_layout(joint) - ONLY_REPLICATED if are_all_open else ONLY_UNKNOWN
    has_unknown_rank = any(value.type.shape is None for value in (*node.operands, *node.outputs))
    if has_unknown_rank or not has_sharding_rule(node):
        linear = {index for indexes in linear_inputs(joint.value) for index in indexes}
        for index, operand in operands.items():
            covered = ONLY_REPLICATED | ONLY_PARTIAL if index in linear else ONLY_REPLICATED
            yield Option({index: facts.possible[operand] - covered}, result)
        return

    yield from _repeated(joint, facts)
    is_undecided = are_all_open and not _applies_own_weight(joint, facts)
    for index, operand in operands.items():
        if is_undecided:
            yield Option({index: ONLY_UNKNOWN}, ONLY_UNKNOWN)
        is_decided_by_others = facts.is_open(operand) and not is_undecided and has_covered_options
        if node.traits.reshapes or is_decided_by_others:
            continue
        for dim in _uncovered_dims(joint, index, facts):
            still_split = facts.feasible(joint, _rearranged(joint, index, dim, facts))
            yield from still_split
            # A split that the rule does cover is far likelier, such as that of the heads over that of each head.
            if not still_split and (are_all_open or not has_covered_options):
                others = {other: _harmless_layouts(joint, other, facts) for other in operands}
                yield Option({**others, index: _splits_along(facts.possible[operand], dim)}, result)


def options_despite_unknown(joint: JointValue, facts: Facts) -> Iterator[Option]:
    """Yield what can be said of a node although nothing is known of one of its inputs."""
    traits = joint.node.traits
    masked = lookups.masked_value(joint, facts)
    if lookups.is_lookup_in_own_rows(masked, facts) or lookups.is_pick_from_own_part(masked, facts):
        yield Option({}, ONLY_PARTIAL)
    elif traits.elementwise and traits.addends:
        # What is added to a residual must be split as that is, whichever exchanges it came through.
        for index, operand in joint.operands().items():
            is_residual = operand.shape == joint.shape and operand not in facts.from_weights
            if is_residual and not facts.is_open(operand):
                splits = [frozenset({own}) for own in facts.possible[operand] if own.is_split]
                yield from (Option({index: own}, own) for own in splits)


def dims_needed_whole(joint: JointValue, index: int, facts: Facts) -> list[int]:
    """Return the dimensions of an input along which the node normalizes or ranks floats."""
    node = joint.node
    operand = joint.inputs[index]
    is_whole_port = any(index in node.input_indexes(port) for port in node.traits.whole_ports)
    if operand is None or not is_whole_port or not operand.is_float:
        return []
    # Without labels, the axis is not known before the run. A vector has none in any case.
    return facts.unlabelled_dims(node, index) if facts.labels(node) or len(operand.shape) == 1 else []


def _applies_own_weight(joint: JointValue, facts: Facts) -> bool:
    """Return whether the node applies a matrix that differs by rank to data. That shows the matrix to be a part."""
    if not is_product(joint.node) and not joint.node.traits.lookup:
        return False
    operands = joint.operands().values()
    has_data = not facts.from_weights.issuperset(operands)
    return has_data and any(facts.is_differing_weight(own) and len(own.shape) > 1 for own in operands)


def _uncovered_dims(joint: JointValue, index: int, facts: Facts) -> list[int]:
    """Return the dimensions along which an input may be split, although no label says so and it is no mistake."""
    node = joint.node
    dims = facts.unlabelled_dims(node, index)
    if node.traits.lookup:  # Its partial sum needs a mask. Without one, each rank picks among its own entries.
        dims += [label.inputs[index] for label in facts.labels(node) if label.reduction and index in label.inputs]
    split_dims = {own.dim for own in _harmless_layouts(joint, index, facts) if own.is_split}
    return [dim for dim in dims if dim in split_dims]


def _harmless_layouts(joint: JointValue, index: int, facts: Facts) -> Layouts:
    """Return the layouts of an input that are no mistake in themselves."""
    needed_whole = dims_needed_whole(joint, index, facts)
    layouts = facts.possible[joint.operands()[index]]
    return frozenset(own for own in layouts if not own.is_partial and not (own.is_split and own.dim in needed_whole))


def _splits_along(layouts: Layouts, dim: int) -> Layouts:
    return frozenset(own for own in layouts if own.is_split and own.dim == dim)


def _repeated(joint: JointValue, facts: Facts) -> Iterator[Option]:
    """Yield the options of a node that repeats a dimension of size 1. Each rank's copies are a part of all of them."""
    operand = joint.operands().get(0)
    if operand is not None and joint.node.traits.copies_input and len(operand.shape) == len(joint.shape):
        for dim in facts.unlabelled_dims(joint.node, 0):
            if operand.shape[dim] == 1 != joint.shape[dim] and not joint.node.traits.reshapes:
                yield Option({0: ONLY_REPLICATED}, frozenset({split(dim)}))


def _rearranged(joint: JointValue, index: int, dim: int, facts: Facts) -> Iterator[Option]:
    """Yield the option of a node that slices, joins or repeats along a split dimension, which stays split."""
    node, operands = joint.node, joint.operands()
    joined = next((own for own in linear_inputs(joint.value) if index in own), None)
    if joined is None or node.traits.elementwise or is_product(node):
        return
    keeps_dims = len(joint.shape) == len(operands[index].shape)
    keeps_dims &= all(facts.output_dim(joint, index, earlier) in (earlier, None) for earlier in range(dim))
    pads_to_whole = joint.has_one_shape and not all(own.has_one_shape for own in operands.values())
    if keeps_dims and not pads_to_whole:
        inputs = {
            other: _splits_along(facts.possible[own], dim) if other in joined and own.shape else ONLY_REPLICATED
            for other, own in operands.items()
        }
        yield Option(inputs, frozenset({split(dim)}))

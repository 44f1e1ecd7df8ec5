"""Signs that what looks like a mistake is part of a correct algorithm. Most of them lie further on in the graph."""

import collections
from collections.abc import Callable, Iterator

from graphsdk.analysis.communication import reduction_of
from graphsdk.analysis.layouts.alignment import JointValue, Pairing
from graphsdk.analysis.layouts.facts import ONLY_REPLICATED, Facts
from graphsdk.analysis.linearity import divides_by, is_product, linear_inputs

_MAX_VALUES_VISITED = 200
_MAX_STEPS_TO_SOFTMAX = 6


def downstream(start: JointValue, may_enter: Callable[[JointValue, JointValue], bool]) -> Iterator[JointValue]:
    """Yield a value and those computed from it, nearest first, but not too many and none behind a collective.

    `may_enter` gets a reader and the value that it reads, and says whether to go on to the reader.
    """
    seen = {start}
    queue = collections.deque([start])
    while queue and len(seen) < _MAX_VALUES_VISITED:
        joint = queue.popleft()
        yield joint
        if joint is start or not joint.node.traits.collective:
            readers = [reader for reader in joint.readers if reader not in seen and may_enter(reader, joint)]
            seen.update(readers)
            queue.extend(readers)


def is_linear_in(reader: JointValue, operand: JointValue) -> bool:
    if reader.pairing is Pairing.EXTRA_STEPS or reader.node.traits.collective:
        return True
    return any(reader.inputs[index] is operand for indexes in linear_inputs(reader.value) for index in indexes)


def sum_downstream(start: JointValue, facts: Facts) -> JointValue | None:
    """Return the collective that sums a value over the axis, perhaps after linear steps, or None if there is none."""
    return next((own for own in downstream(start, keeps_term) if own is not start and is_sum(own, facts)), None)


def keeps_term(reader: JointValue, operand: JointValue) -> bool:
    """Return whether all ranks take a term of a sum through a node alike. They do not through a new layer."""
    is_own_slice = reader.node.op.rules.slicing is not None and reader.has_own_settings()
    if reader.pairing is Pairing.ALIKE and (is_product(reader.node) or is_own_slice):
        return False
    return is_linear_in(reader, operand)


def is_sum(joint: JointValue, facts: Facts) -> bool:
    return facts.joins_axis(joint) and reduction_of(joint.node) == "sum"


def is_mean(collective: JointValue, facts: Facts) -> bool:
    """Return whether a sum over the ranks is divided by their number, just before or just after."""
    count = len(facts.axis.members(collective.node.attrs["group"], facts.axis.ranks[0]))
    is_divided_after = bool(collective.readers) and all(divides_by(own.node, count) for own in collective.readers)
    return is_divided_after or any(divides_by(own.node, count) for own in collective.operands().values())


def shares_norm_weights(joint: JointValue, operand: JointValue, facts: Facts) -> bool:
    """Return whether a norm has the same scale on each rank. It then normalizes one head, and no part of all."""
    if operand.node.traits.collective or any(own.is_ordered for own in facts.possible[operand]):
        return False
    vectors = [own for own in joint.operands().values() if own is not operand and len(own.shape) == 1]
    return any(facts.possible[own] == ONLY_REPLICATED for own in vectors)


def may_be_scores_of_own_head(product: JointValue, facts: Facts) -> bool:
    """Return whether a product may be attention's, on a rank that has one head and so no dimension for the heads."""
    operands = product.operands().values()
    if not product.node.traits.matmul or not facts.from_weights.isdisjoint(operands):
        return False
    steps = downstream(product, lambda reader, _: not is_product(reader.node) and not reader.node.traits.collective)
    for step, _ in zip(steps, range(_MAX_STEPS_TO_SOFTMAX), strict=False):
        is_softmax = bool(step.node.traits.whole_ports) and len(step.operands()) == 1 and step.shape == product.shape
        if is_softmax:
            return True
    return False


def is_reduced_along(collective: JointValue, dim: int, facts: Facts) -> bool:
    """Return whether a reduction of the ranks' parts is one step of a reduction along the split dimension."""
    if collective.operands()[0].shape[dim] == 1:
        return True

    def keeps_places(reader: JointValue, operand: JointValue) -> bool:
        return reader.node.traits.elementwise and reader.shape == operand.shape and is_linear_in(reader, operand)

    values = list(downstream(collective, keeps_places))
    ends = [reader for value in values for reader in value.readers if reader not in values]
    if not ends or any(value.output_index is not None for value in values):
        return False
    reduction = reduction_of(collective.node)
    return all(
        len(own.operands()) == 1
        and any(label.inputs.get(0) == dim and label.reduction == reduction for label in facts.labels(own.node))
        for own in ends
    )


def are_blocks_added(gather: JointValue) -> bool:
    """Return whether the blocks of an all-gather may be added up, which makes an all-reduce of it."""

    def only_moves(reader: JointValue, _: JointValue) -> bool:
        return reader.node.traits.copies_input or reader.node.op.rules.slicing is not None

    moved = list(downstream(gather, only_moves))
    terms = [value for value in moved if any(reader.node.traits.addends for reader in value.readers)]
    return len(terms) > 1 or any(reader.node.traits.sums_elements for value in moved for reader in value.readers)

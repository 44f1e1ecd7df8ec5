"""A rank's own maximum, sum or softmax of a split dimension is no mistake if the graph makes up for it later."""

from graphsdk.analysis.layouts.alignment import JointValue, Pairing
from graphsdk.analysis.layouts.facts import Facts
from graphsdk.analysis.layouts.intent import downstream, is_linear_in, is_sum
from graphsdk.analysis.linearity import is_product, linear_inputs
from graphsdk.ir import dims


def is_exchanged(statistic: JointValue, facts: Facts) -> bool:
    """Return whether the ranks combine their own sums or maxima of a split dimension in some way of their own.

    That is so in an online softmax, a distributed top-k, or a norm that is put together from the ranks' norms. The
    statistic then reaches a collective before it is broadcast against the data again.
    """
    reduction = next((own.reduction for own in facts.possible.get(statistic, ()) if own.is_partial), None)
    nonlinear_steps = {statistic: 0}
    for joint in downstream(statistic, _stays_small):
        for operand in joint.operands().values():
            if operand in nonlinear_steps and joint not in nonlinear_steps:
                nonlinear_steps[joint] = nonlinear_steps[operand] + (not _is_linear_step(joint, operand))
        if joint.is_sent:
            return True
        if facts.joins_axis(joint) and (joint.readers or joint.output_index is not None):
            # One step such as a square root before a sum is the usual mistake. A second one may undo it.
            is_plain_mistake = nonlinear_steps[joint] == (1 if reduction == "sum" else 0)
            if not is_sum(joint, facts) or not is_plain_mistake:
                return True
    return False


def _stays_small(reader: JointValue, operand: JointValue) -> bool:
    traits = reader.node.traits
    if reader.pairing is not Pairing.ALIKE or traits.collective or reader.node.op.has_lists:
        return True
    return dims.product(reader.shape) == dims.product(operand.shape) or traits.sums_elements


def _is_linear_step(reader: JointValue, operand: JointValue) -> bool:
    return is_linear_in(reader, operand) and reader.inputs.count(operand) == 1


def is_scale_that_is_undone(statistic: JointValue) -> bool:
    """Return whether a statistic scales a rank's data and then their product, as it does in dynamic quantization."""
    scales = list(downstream(statistic, _stays_small))
    scaled = [reader for scale in scales for reader in scale.readers if reader not in scales and _scales(reader)]
    for first in scaled:
        up_to_products = downstream(first, lambda _, operand: not is_product(operand.node))
        for product in (own for own in up_to_products if is_product(own.node)):
            if any(own in scaled for own in downstream(product, lambda reader, _: not is_product(reader.node))):
                return True
    return False


def _scales(joint: JointValue) -> bool:
    """A backward pass uses each statistic again, whether or not the forward pass is right, so it does not count."""
    node = joint.node
    is_factor = node.traits.elementwise and not node.traits.addends and bool(linear_inputs(joint.value))
    return is_factor and node.provenance.is_forward


def is_combined_later(joint: JointValue, operand: JointValue, facts: Facts) -> bool:
    """Return whether a node that works on each rank's part alone is the first half of a distributed algorithm."""
    statistics = [
        reader
        for reader in operand.readers
        if reader.is_float and reader.shape != operand.shape and _summarizes(reader) and not reader.node.effect
    ]
    is_norm = len(joint.operands()) > 1
    statistics += _log_sums(operand)
    return not is_norm and any(is_exchanged(statistic, facts) for statistic in statistics)


def _log_sums(logits: JointValue) -> list[JointValue]:
    """Return the slices of logits minus their log-softmax, each element of which is the rank's own log-sum-exp."""
    normalized = [own for own in logits.readers if own.node.traits.whole_ports]
    differences = [
        own for value in normalized for own in value.readers if own.node.traits.addends and logits in own.inputs
    ]
    return [own for value in differences for own in value.readers if own.shape != value.shape]


def _summarizes(joint: JointValue) -> bool:
    return len(joint.operands()) == 1 and (bool(joint.node.traits.whole_ports) or not linear_inputs(joint.value))

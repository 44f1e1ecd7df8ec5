"""Lookups in a table that is split by rows, as a vocabulary-parallel embedding is.

Each rank shifts the indices into its own rows, looks them up, and zeroes those that another rank holds. Only that mask
makes the result a partial sum, and the indices and the mask are each rank's own, so no label covers it.
"""

from graphsdk.analysis.layouts.alignment import JointValue, Pairing
from graphsdk.analysis.layouts.facts import Facts
from graphsdk.analysis.linearity import constant_scalar, linear_inputs
from graphsdk.ir import dtypes
from graphsdk.ir.layout import REPLICATED


def is_own_mask(joint: JointValue, facts: Facts) -> bool:
    source = joint.before_copies()
    if source.node.traits.addends:  # 1 - mask
        terms = [own for own in source.operands().values() if constant_scalar(own.value) != 1]
        source = terms[0].before_copies() if len(terms) == 1 else source
    return facts.is_unknown(joint) and source.value.type.dtype is dtypes.BOOL


def masked_value(joint: JointValue, facts: Facts) -> JointValue | None:
    """Return the value that a node zeroes in places, by a mask that is each rank's own. Copies are looked through."""
    operands = joint.operands()
    for indexes in linear_inputs(joint.value) if joint.node.traits.elementwise else ():
        masks = [own for index, own in operands.items() if index not in indexes]
        if masks and all(is_own_mask(own, facts) for own in masks):
            values = [operands[index] for index in indexes if not facts.may_be_added_by_all(operands[index])]
            if len(values) == 1:
                return values[0].before_copies()
    return None


def is_lookup_in_own_rows(joint: JointValue | None, facts: Facts) -> bool:
    if joint is None or not joint.node.traits.lookup or not joint.inputs:
        return False
    table = joint.operands()[0]
    layouts = facts.possible[table]
    has_own_rows = REPLICATED not in layouts and any(own.is_split and own.dim == 0 for own in layouts)
    return len(table.shape) == 2 and has_own_rows


def is_pick_from_own_part(joint: JointValue | None, facts: Facts) -> bool:
    """Return whether each rank picks elements of a split dimension by its own indices, as a loss picks the label."""
    if joint is None or joint.pairing is not Pairing.ALIKE or linear_inputs(joint.value) != [(0,)]:
        return False
    data, *others = joint.operands().values()
    if len(others) != 1 or others[0].value.type.dtype not in dtypes.INDICES or facts.is_open(data):
        return False
    picked_dims = facts.unlabelled_dims(joint.node, 0)
    return all(own.is_split and own.dim in picked_dims for own in facts.possible[data])

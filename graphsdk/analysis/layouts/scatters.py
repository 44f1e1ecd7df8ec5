"""Which part of a value a reduce-scatter gives each rank.

HcomReduceScatter cuts dimension 0. To scatter another dimension, people first move that dimension's blocks to the
front, by a Split and a concatenation or by a Reshape and a Transpose. The result is then a part of the earlier value.
"""

from graphsdk.analysis.layouts import reshapes
from graphsdk.analysis.layouts.alignment import JointValue, Pairing
from graphsdk.analysis.layouts.facts import Facts, any_split
from graphsdk.analysis.layouts.gathers import is_concatenation
from graphsdk.analysis.layouts.solver import Layouts
from graphsdk.ir.layout import split


def scattered_layouts(scatter: JointValue, facts: Facts) -> Layouts:
    """Return the splits that the result of a reduce-scatter among exactly the ranks of the axis can have."""
    whole = _before_blocks_were_moved(scatter.operands()[0], facts)
    if whole is None:
        return frozenset({split(0, is_ordered=True)})
    new_dims = len(scatter.shape) - len(whole.shape)  # The blocks may have been stacked along a new dimension.
    dim = reshapes.rescaled_dim(scatter.shape[max(new_dims, 0) :], whole.shape, len(facts.axis.ranks))
    return any_split(scatter) if dim is None else frozenset({split(new_dims + dim)})


def _before_blocks_were_moved(joint: JointValue, facts: Facts) -> JointValue | None:
    """Return the value whose blocks this one lists along dimension 0, or None if that is an ordinary dimension."""
    moved = _before_reshapes(joint)
    if is_concatenation(moved):
        if facts.unlabelled_dims(moved.node, 0) != [0]:
            return None
        piece = _before_reshapes(moved.operands()[0])
        is_slice = piece.pairing is Pairing.ALIKE and piece.node.op.rules.slicing is not None
        return next(iter(piece.operands().values())) if is_slice else moved
    is_transpose = _copies(moved) and bool(moved.shape) and facts.output_dim(moved, 0, 0) not in (0, None)
    if is_transpose and moved.shape[0] == len(facts.axis.ranks) and moved.operands()[0].node.traits.reshapes:
        whole = _before_reshapes(moved.operands()[0])
        return whole if len(whole.shape) < len(moved.shape) else None
    return None


def _before_reshapes(joint: JointValue) -> JointValue:
    """Look through the nodes that keep the order of the elements, which a Cast does too."""
    while _copies(joint) and (joint.node.traits.reshapes or joint.node.traits.elementwise):
        joint = joint.operands()[0]
    return joint


def _copies(joint: JointValue) -> bool:
    return joint.pairing is Pairing.ALIKE and joint.node.traits.copies_input and 0 in joint.operands()

"""The layouts that an input or a weight can have, before any node has read it."""

import math
from collections.abc import Sequence

from graphsdk.analysis.layouts.alignment import JointValue
from graphsdk.analysis.layouts.axes import Axis
from graphsdk.analysis.layouts.facts import ONLY_UNKNOWN, any_layout, any_split
from graphsdk.analysis.layouts.solver import Layouts
from graphsdk.analysis.variance import declared_groups
from graphsdk.ir import MissingWeight, Node, Weight
from graphsdk.ir.layout import PARTIAL_SUM, REPLICATED, UNKNOWN, Layout, split
from graphsdk.ir.weights.base import ArrayWeight, FileWeight
from graphsdk.ir.weights.derived import origin
from graphsdk.ir.weights.stacked import Stacked

# Weights from different files are compared whole up to this size, and otherwise by their first rows.
_MAX_BYTES_READ = 1 << 20


def declared_layout(node: Node, axis: Axis) -> Layout | None:
    """Return the layout that the user gave a node with `layout=` for this axis, or None."""
    for group, layout in node.provenance.declared_layouts:
        if axis.is_within(group):
            if isinstance(layout, int):
                return split(layout)
            return REPLICATED if layout == "replicated" else PARTIAL_SUM
    return None


def contradicts(joint: JointValue, declared: Layout) -> bool:
    """Return whether the ranks' shapes or constants rule out a layout. A run compares the values of variables."""
    are_unequal = declared == REPLICATED and joint.node.is_constant and are_equal(joint) is False
    return are_unequal or not fitting_shapes(joint, frozenset({declared}))


def is_declared_equal(node: Node, axis: Axis) -> bool:
    return (node.is_input or node.is_variable) and any(map(axis.is_within, declared_groups(node)))


def are_equal(joint: JointValue) -> bool | None:
    """Return whether the ranks' weights have the same contents, or None if that cannot be told without much reading."""
    weights = [value.node.attrs["value"] for value in joint.values]
    if all(weight is weights[0] for weight in weights):
        return True
    if not joint.has_one_shape:
        return False
    if len({weight.fingerprint for weight in weights}) == 1:
        return True
    return _are_equal_in_origin(list(map(origin, weights)))


def _are_equal_in_origin(weights: Sequence[Weight]) -> bool | None:
    """Different fingerprints prove little, since each rank may load its copy of one weight from a file of its own."""
    if any(weight.is_missing for weight in weights):
        wholes = {weight.identity.partition("[")[0] for weight in weights if isinstance(weight, MissingWeight)}
        return False if len(wholes) == 1 else None
    stacks = [weight.entries for weight in weights if isinstance(weight, Stacked)]
    if len(stacks) == len(weights):  # The first entry that is not known to be equal settles it.
        verdicts = map(_are_equal_in_origin, zip(*stacks, strict=True))
        return next((verdict for verdict in verdicts if verdict is not True), True)
    files = [weight for weight in weights if isinstance(weight, FileWeight)]
    if len(files) == len(weights) and len({weight.stored for weight in files}) == 1:
        return len({weight.block for weight in files}) == 1
    if all(_is_cheap_to_read(weight) or "checksum" in vars(weight) for weight in weights):
        return len({weight.checksum for weight in weights}) == 1
    first_rows = {weight.part(0, 0, 1).checksum for weight in weights}
    return False if len(first_rows) > 1 else None


def _is_cheap_to_read(weight: Weight) -> bool:
    return isinstance(weight, ArrayWeight) or (not weight.is_missing and weight.nbytes <= _MAX_BYTES_READ)


def _constant_dims(weight: Weight) -> list[int]:
    """Return the dimensions along which a weight in memory is constant, so that its parts are all equal."""
    if math.prod(weight.shape) < 2 or not isinstance(weight, ArrayWeight):
        return []
    array = weight.read()
    found = []
    for dim, size in enumerate(weight.shape):
        lines = array.swapaxes(0, dim)
        if size > 1 and (lines[1] == lines[0]).all() and (lines == lines[0]).all():
            found.append(dim)
    return found


def weight_layouts(joint: JointValue, is_equal: bool | None) -> Layouts:
    """Return what an undeclared constant or variable can be, given what `are_equal` says of it."""
    node = joint.node
    if is_equal is False:
        is_a_few_numbers = not joint.shape or joint.value.type.known is not None
        # Only a product shows that these are the parts of one weight. They may as well be each rank's own data.
        return ONLY_UNKNOWN if is_a_few_numbers else any_split(joint) | {UNKNOWN}
    if node.provenance.update_of is not None:  # An optimiser's state starts as zeros, which would take long to read.
        return any_layout(joint)
    constant_dims = _constant_dims(node.attrs["value"]) if is_equal else []
    if is_equal and node.is_constant:
        return frozenset({REPLICATED, *map(split, constant_dims)})
    # A variable may be given other values later. One that starts blank may be where each rank collects its own terms.
    is_blank = 0 < len(constant_dims) == sum(size != 1 for size in joint.shape)
    return any_layout(joint) if is_blank else any_layout(joint) - {PARTIAL_SUM}


def fitting_shapes(joint: JointValue, layouts: Layouts) -> Layouts:
    """Return those of the layouts that the ranks' shapes allow. Sizes can differ only along a split dimension."""
    if joint.has_one_shape:
        return layouts
    shapes = [value.type.shape or () for value in joint.values]
    if len(set(map(len, shapes))) > 1:
        return layouts & ONLY_UNKNOWN
    uneven = [dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    return frozenset(layout for layout in layouts if layout == UNKNOWN or (layout.is_split and [layout.dim] == uneven))

"""Tracing a split or a partial sum back to the node that made it."""

from collections.abc import Callable

from graphsdk.analysis.layouts.alignment import JointValue
from graphsdk.analysis.layouts.facts import Facts
from graphsdk.analysis.linearity import is_product
from graphsdk.ir.layout import Layout


def _lineage(joint: JointValue, facts: Facts, has_layout: Callable[[Layout], bool]) -> list[JointValue]:
    """Return a value and those that handed such a layout on to it, the latest first. Weights are not followed."""
    values = [joint]
    while not facts.joins_axis(joint):
        earlier = [
            own
            for own in joint.operands().values()
            if not facts.is_open(own) and any(map(has_layout, facts.possible[own]))
            if own not in facts.from_weights or joint in facts.from_weights
        ]
        if not earlier:
            break
        joint = min(earlier, key=lambda own: own in facts.assumed)
        values.append(joint)
    return values


def partial_lineage(joint: JointValue, facts: Facts) -> list[JointValue]:
    return _lineage(joint, facts, lambda layout: layout.is_partial)


def partial_origin(joint: JointValue, facts: Facts) -> JointValue:
    return partial_lineage(joint, facts)[-1]


def split_lineage(joint: JointValue, facts: Facts) -> list[JointValue]:
    return _lineage(joint, facts, lambda layout: layout.is_split)


def likeliest_split(joint: JointValue, facts: Facts) -> Layout | None:
    """Return one of the splits that a value can have. Weights are most often split by their last dimension."""
    splits = [layout for layout in facts.possible[joint] if layout.is_split]
    return max(splits, key=lambda layout: (layout.runs == 1, layout.dim, str(layout.runs)), default=None)


def is_from_layer(partial: JointValue, facts: Facts) -> bool:
    """Return whether a value is partial because of a product or a lookup, and not of a statistic such as a mean."""
    origin = partial_origin(partial, facts).node
    is_mask_after_lookup = origin.traits.elementwise
    return is_product(origin) or origin.traits.lookup or is_mask_after_lookup

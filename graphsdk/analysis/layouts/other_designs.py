"""Ranks whose weights differ need not hold the parts of one layer. They may run separate experts or models."""

from collections.abc import Sequence

from graphsdk.analysis.layouts import intent
from graphsdk.analysis.layouts.alignment import JointValue
from graphsdk.analysis.layouts.facts import Facts
from graphsdk.analysis.linearity import is_zeros


def are_separate_models(joints: Sequence[JointValue], facts: Facts) -> bool:
    """Return whether the ranks never meet, and differ in a weight that no split would part, such as a final bias."""
    return not any(map(facts.joins_axis, joints)) and any(_has_own_bias(joint, facts) for joint in joints)


def _has_own_bias(joint: JointValue, facts: Facts) -> bool:
    vectors = [own for own in joint.operands().values() if facts.is_differing_weight(own) and len(own.shape) == 1]
    if not vectors or joint in facts.from_weights or any(layout.is_split for layout in facts.possible[joint]):
        return False
    # A bias that one rank has and the others have zeros for is how a row-parallel layer adds it once.
    return not any(is_zeros(value) for own in vectors for value in own.values)


def is_in_own_expert(joint: JointValue, gates: set[JointValue]) -> bool:
    """Return whether a value is later weighted by one of the gates, which each rank picks for itself."""
    region = set(intent.downstream(joint, lambda reader, _: not reader.node.traits.collective)) if gates else set()
    factors = (own for value in region if value.node.traits.elementwise for own in value.operands().values())
    return any(own not in region and _is_copy_of(own, gates) for own in factors)


def _is_copy_of(joint: JointValue, sources: set[JointValue]) -> bool:
    while joint not in sources and joint.node.traits.copies_input and 0 in joint.operands():
        joint = joint.operands()[0]
    return joint in sources

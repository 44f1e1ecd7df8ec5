"""The chain of evidence for a layout, in sentences."""

from collections.abc import Sequence
from typing import NamedTuple

from graphsdk.analysis.layouts import evidence
from graphsdk.analysis.layouts.alignment import JointValue
from graphsdk.analysis.layouts.facts import Facts
from graphsdk.analysis.layouts.sources import declared_layout, is_declared_equal
from graphsdk.ir import Node
from graphsdk.ir.layout import Layout


class Diagnosis(NamedTuple):
    """A mistake along one axis, put into words."""

    code: str
    message: str
    evidence: Sequence[str]
    remedy: str
    blamed: JointValue
    cause: JointValue  # where the layout that is wrong for it arose; two diagnoses with one cause are one mistake
    also_at: Sequence[JointValue] = ()  # further nodes at which it may be silenced
    involved: Sequence[JointValue] = ()  # the values that the wrong layout came through
    mends: Sequence[JointValue] = ()  # later nodes that the remedy puts right too

    @property
    def involved_nodes(self) -> list[Node]:
        return [joint.node for joint in self.involved]


def name_of(joint: JointValue) -> str:
    """Return a value's name as users can give it to `fetch`."""
    return joint.values[0].name if joint.values[0].index else joint.name


def why_split(joint: JointValue, layout: Layout, facts: Facts) -> list[str]:
    """Say where a split comes from, and how it reaches this value."""
    origin = evidence.split_lineage(joint, facts)[-1]
    lines = [_split_at_origin(origin, layout if origin is joint else None, facts)]
    if origin is not joint:
        lines.append(f"that split reaches {name_of(joint)} in dimension {layout.dim}")
    return lines


def _split_at_origin(origin: JointValue, layout: Layout | None, facts: Facts) -> str:
    node = origin.node
    layout = layout or evidence.likeliest_split(origin, facts)
    along = f"along dimension {layout.dim}" if layout else "over the ranks"
    if declared_layout(node, facts.axis):
        return f"{origin.label} is declared to be split {along}"
    if node.is_input and origin not in facts.assumed:
        return f"the input {origin.name!r} is fed split {along}"
    if facts.is_differing_weight(origin) and not node.inputs:
        return f"the weight {origin.name!r} differs between the ranks"
    if facts.joins_axis(origin):
        return f"{origin.label} gives each rank its own block {along}"
    if origin in facts.assumed:
        return f"{origin.label} must be split {along}, going by how it is used"
    weights = [own for own in origin.operands().values() if facts.is_differing_weight(own) and len(own.shape) > 1]
    if weights:
        weight = weights[0].before_copies().name
        return (
            f"{origin.label} applies {weight!r}, which differs by rank, to a replicated value, so it is split {along}"
        )
    return f"{origin.label} takes each rank's own part {along}"


def why_partial(joint: JointValue, facts: Facts) -> list[str]:
    """Say which node makes a value partial, and why its input is split."""
    origin = evidence.partial_origin(joint, facts)
    node = origin.node
    if declared_layout(node, facts.axis):
        return [f"{origin.label} is declared to be a partial sum"]
    if origin in facts.assumed:
        return [f"{origin.label} must be a partial sum, going by how it is used"]
    if node.traits.elementwise or node.traits.lookup:
        return [f"{origin.label} keeps only what each rank has looked up in its own part, and zeros elsewhere"]
    partial = next((own for own in facts.possible[origin] if own.is_partial), "a partial sum")
    verb = "contracts" if len(origin.operands()) > 1 else "reduces"
    operands = sorted(origin.operands().values(), key=lambda own: own in facts.from_weights)
    for operand in operands:
        if not facts.is_open(operand) and evidence.likeliest_split(operand, facts):
            source = evidence.split_lineage(operand, facts)[-1]
            return [
                _split_at_origin(source, None, facts),
                f"{origin.label} {verb} the split dimension, so each rank has only {partial}",
            ]
    return [f"{origin.label} {verb} a split dimension, so each rank has only {partial}"]


def why_replicated(joint: JointValue, facts: Facts) -> str:
    name = name_of(joint)
    if is_declared_equal(joint.node, facts.axis):
        return f"{name} is declared replicated"
    if facts.joins_axis(joint):
        return f"{name} gives every rank the same result"
    if joint in facts.from_weights:
        return f"{name} is the same on every rank"
    if joint in facts.equal:
        return f"{name} is computed from values that are the same on every rank"
    reader = facts.narrowed_by.get(joint)
    return f"{name} must be replicated, as {reader.label} reads it" if reader else f"{name} is replicated"

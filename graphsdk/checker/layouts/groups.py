"""Collectives that run over another group than they should. It takes two axes to see that."""

from collections.abc import Sequence
from typing import NamedTuple

from graphsdk.analysis.communication import reduction_of
from graphsdk.analysis.layouts import AxisLayouts, evidence, intent
from graphsdk.analysis.layouts.alignment import JointValue, Pairing
from graphsdk.analysis.layouts.axes import Reach
from graphsdk.analysis.layouts.gathers import fate_of_blocks
from graphsdk.analysis.layouts.inference import Inference
from graphsdk.analysis.layouts.mistakes import Kind, partial_layout
from graphsdk.checker.layouts.explanation import Diagnosis, name_of, why_partial, why_split
from graphsdk.ir import Node
from graphsdk.ir.layout import REPLICATED, UNKNOWN, Layout


class _Misfit(NamedTuple):
    """Why a collective does no good along the axis of its own group."""

    reason: str
    is_harmless: bool = False  # It averages equal values, which changes nothing.


def wrong_groups(axes: Sequence[AxisLayouts]) -> dict[int, list[Diagnosis]]:
    """Return the collectives that do no good along their own axis, but are missed along another.

    They are listed under the number of that other axis.
    """
    if len(axes) == 1:
        return {}
    misfits: dict[Node, _Misfit] = {}
    for inference, _ in axes:
        for joint in inference.joints:
            if misfit := _misfit(joint, inference):
                misfits.update({value.node: misfit for value in joint.values})
    found: dict[int, list[Diagnosis]] = {}
    for number, (inference, _) in enumerate(axes):
        for joint in (own for own in inference.joints if own.node in misfits and own.pairing is Pairing.ALIKE):
            diagnose = _wrong_reduction if reduction_of(joint.node) else _wrong_gather
            if diagnosis := diagnose(joint, inference, misfits[joint.node]):
                found.setdefault(number, []).append(diagnosis)
    return found


def _misfit(joint: JointValue, inference: Inference) -> _Misfit | None:
    facts = inference.facts
    if not facts.joins_axis(joint) or len(joint.inputs) != 1:
        return None
    operand = joint.operands()[0]
    subject = f"over {facts.axis.name!r}, {name_of(operand)} is"
    for mistake in (own for own in inference.mistakes if own.at is joint):
        if mistake.kind is Kind.SPLIT_SUMMED:
            return _Misfit(f"{subject} {mistake.layout}")
        if mistake.kind is Kind.WRONG_JOIN and mistake.other and not mistake.other.node.traits.reshapes:
            return _Misfit(f"{subject} {mistake.layout}")
    layouts = facts.possible[operand]
    is_replicated = REPLICATED in layouts and not any(own == UNKNOWN or own.is_partial for own in layouts)
    if not is_replicated or not joint.node.provenance.is_forward:
        return None
    is_averaged = intent.is_mean(joint, facts) or facts.is_divided(operand.value)
    return _Misfit(f"{subject} replicated", is_harmless=is_averaged)


def _wrong_gather(joint: JointValue, inference: Inference, misfit: _Misfit) -> Diagnosis | None:
    facts, node = inference.facts, joint.node
    operand = joint.operands()[0]
    layout = None if facts.is_open(operand) else evidence.likeliest_split(operand, facts)
    is_across = facts.axis.reaches.get(node.attrs["group"]) is Reach.ACROSS
    would_fit = node.attrs.get("rank_size") == len(facts.axis.ranks) and is_across
    if layout is None or not would_fit:
        return None
    reason = misfit.reason
    # Of two all-gathers in a row over one group, the second finds nothing to join. If the blocks belong along
    # dimension 0, it is the first that is out of place, as nothing moves them before the second.
    if layout.dim == 0 and operand.node.op is node.op and operand.node.attrs["group"] == node.attrs["group"]:
        reason = f"{joint.name} gathers over {node.attrs['group']!r} right after it"
        joint, operand = operand, operand.operands()[0]
    fate = fate_of_blocks(joint, layout, facts)
    if fate.wrong_at is not None or fate.is_lost:
        return None  # The other group would not mend it.
    return _diagnosis(joint, layout, [*why_split(operand, layout, facts), reason], facts.axis.name)


def _wrong_reduction(joint: JointValue, inference: Inference, misfit: _Misfit) -> Diagnosis | None:
    facts = inference.facts
    operand = joint.operands()[0]
    layout = partial_layout(operand, facts)
    sums_too_many = facts.axis.reaches.get(joint.node.attrs["group"]) is Reach.WIDER and intent.is_sum(joint, facts)
    if layout is None or not ((sums_too_many and not misfit.is_harmless) or _stays_partial(joint, inference)):
        return None
    return _diagnosis(joint, layout, [*why_partial(operand, facts), misfit.reason], facts.axis.name)


def _stays_partial(joint: JointValue, inference: Inference) -> bool:
    """Return whether a collective's result is the partial value of a later mistake."""
    partial_operands = [own.operand for own in inference.mistakes if own.layout.is_partial]
    return any(joint in evidence.partial_lineage(own, inference.facts) for own in partial_operands)


def _diagnosis(joint: JointValue, layout: Layout, lines: list[str], group: str) -> Diagnosis:
    operand = name_of(joint.operands()[0])
    message = f"{joint.name} runs over {joint.node.attrs['group']!r}, but {operand} is {layout} over {group!r}"
    remedy = f"give {joint.name} the group {group!r}"
    return Diagnosis("wrong-group", message, lines, remedy, blamed=joint, cause=joint)

"""Collectives that run over another group than they should. It takes two axes to see that."""

from collections.abc import Sequence

from graphsdk.analysis.layouts import AxisLayouts, evidence, intent
from graphsdk.analysis.layouts.alignment import JointValue
from graphsdk.analysis.layouts.axes import Reach
from graphsdk.analysis.layouts.inference import Inference
from graphsdk.analysis.layouts.mistakes import Kind, partial_layout
from graphsdk.checker.layouts.explanation import Diagnosis, name_of, why_partial, why_split
from graphsdk.ir import Node
from graphsdk.ir.layout import REPLICATED, UNKNOWN


def wrong_groups(axes: Sequence[AxisLayouts]) -> dict[int, list[Diagnosis]]:
    """Return the collectives that have nothing to do along their own axis, but are missed along another.

    They are listed under the number of that other axis.
    """
    idle: dict[Node, str] = {}
    for axis in axes if len(axes) > 1 else ():
        for joint in axis.inference.joints:
            if reason := _why_idle(joint, axis.inference):
                idle.update({value.node: reason for value in joint.values})
    found: dict[int, list[Diagnosis]] = {}
    for number, axis in enumerate(axes if idle else ()):
        for joint in axis.inference.joints:
            if joint.node in idle and joint.inputs and (own := _diagnose(joint, axis.inference, idle[joint.node])):
                found.setdefault(number, []).append(own)
    return found


def _why_idle(joint: JointValue, inference: Inference) -> str | None:
    """Say what the input of a reduction or an all-gather is along its own axis, if that is nothing that it can join."""
    facts = inference.facts
    if not facts.joins_axis(joint) or len(joint.inputs) != 1:
        return None
    collective = joint.node.traits.collective
    operand = joint.operands()[0]
    layouts = facts.possible[operand]
    if (
        collective is None
        or UNKNOWN in layouts
        or (not joint.node.provenance.is_forward and not _has_mistake(joint, inference))
    ):
        return None
    if collective.gathers:
        is_idle = REPLICATED in layouts or _has_mistake(joint, inference)
    else:
        is_averaged = intent.is_mean(joint, facts) or facts.is_divided(operand.value)
        is_whole = REPLICATED in layouts and not any(layout.is_partial for layout in layouts) and not is_averaged
        is_split = not facts.is_open(operand) and not partial_layout(operand, facts)
        reduces = collective.all_reduces or collective.scatters
        is_idle = reduces and (
            is_whole or (is_split and (_has_mistake(joint, inference) or not intent.is_sum(joint, facts)))
        )
    layout = REPLICATED if REPLICATED in layouts else evidence.likeliest_split(operand, facts)
    return f"over {facts.axis.name!r}, {name_of(operand)} is {layout}" if is_idle and layout else None


def _has_mistake(joint: JointValue, inference: Inference) -> bool:
    return any(own.at is joint and own.kind in (Kind.SPLIT_SUMMED, Kind.WRONG_JOIN) for own in inference.mistakes)


def _diagnose(joint: JointValue, inference: Inference, why_idle: str) -> Diagnosis | None:
    facts, node = inference.facts, joint.node
    collective = node.traits.collective
    operand = joint.operands()[0]
    reach = facts.axis.reaches.get(node.attrs["group"])
    if collective is None or facts.is_open(operand):
        return None
    if collective.gathers:
        layout = evidence.likeliest_split(operand, facts)
        fits = reach is Reach.ACROSS and node.attrs["rank_size"] == len(facts.axis.ranks)
        if layout is None or not fits:
            return None
        # Of two all-gathers in a row with one group, it is the first that has nothing else to show for its order.
        if operand.node.op is node.op and operand.node.attrs["group"] == node.attrs["group"]:
            why_idle = f"{joint.name} gathers over {node.attrs['group']!r} right after it"
            joint, operand = operand, operand.operands()[0]
        lines = why_split(operand, layout, facts)
    else:
        layout = partial_layout(operand, facts)
        is_too_wide = reach is Reach.WIDER and intent.is_sum(joint, facts)
        if layout is None or not (is_too_wide or _stays_partial(joint, inference)):
            return None
        lines = why_partial(operand, facts)
    group = facts.axis.name
    message = f"{joint.name} runs over {node.attrs['group']!r}, but {name_of(operand)} is {layout} over {group!r}"
    return Diagnosis("wrong-group", message, [*lines, why_idle], f"give {joint.name} the group {group!r}", joint, joint)


def _stays_partial(joint: JointValue, inference: Inference) -> bool:
    """Return whether a collective's result is the partial value of a later mistake."""
    partial_operands = [own.operand for own in inference.mistakes if own.layout.is_partial]
    return any(joint in evidence.partial_lineage(own, inference.facts) for own in partial_operands)

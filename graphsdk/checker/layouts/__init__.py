"""The findings that rest on the inferred layouts: wrong numbers that no hang and no error would give away."""

from collections.abc import Sequence

from graphsdk.analysis.layouts import AxisLayouts
from graphsdk.checker.findings import LocatedFinding, finding
from graphsdk.checker.layouts.dropout import dropout_diagnoses
from graphsdk.checker.layouts.explanation import Diagnosis
from graphsdk.checker.layouts.gradients import BackwardPasses
from graphsdk.checker.layouts.groups import wrong_groups
from graphsdk.checker.layouts.messages import diagnose
from graphsdk.ir import Node


def check_layouts(axes: Sequence[AxisLayouts]) -> list[LocatedFinding]:
    """Return the findings of all axes, in the order of the graph. Sets of ranks with the same mistake share one."""
    misplaced = wrong_groups(axes)
    explained = {value.node for own in misplaced.values() for diagnosis in own for value in diagnosis.blamed.values}
    by_message: dict[tuple[str, str], list[tuple[Diagnosis, AxisLayouts]]] = {}
    for number, axis in enumerate(axes):
        for diagnosis in misplaced.get(number, []) + [
            own for own in _diagnoses(axis) if explained.isdisjoint(joint.node for joint in own.involved)
        ]:
            by_message.setdefault((diagnosis.code, diagnosis.message), []).append((diagnosis, axis))
    in_order = sorted(by_message.values(), key=lambda same: same[0][0].blamed.position)
    return [_located(same) for same in in_order]


def _diagnoses(axis: AxisLayouts) -> list[Diagnosis]:
    inference = axis.inference
    backward = BackwardPasses(inference)
    found: list[Diagnosis] = []
    # One node's outputs, and one partial sum's readers, would each tell of the same mistake.
    covered: set[Node] = set()
    for mistake in inference.mistakes:
        diagnosis = backward.diagnose(mistake) if backward.concerns(mistake) else diagnose(mistake, inference.facts)
        if diagnosis is not None and mistake.at.node not in covered and diagnosis.cause.node not in covered:
            covered.update(joint.node for joint in (mistake.at, diagnosis.cause, *diagnosis.mends))
            found.append(diagnosis)
    return found + dropout_diagnoses(inference)


def _located(same: Sequence[tuple[Diagnosis, AxisLayouts]]) -> LocatedFinding:
    first, _ = same[0]
    places = {
        rank: diagnosis.blamed.values[number].node.label
        for diagnosis, axis in same
        for rank, number in axis.graph_numbers.items()
    }
    found = finding(first.code, first.message, places, evidence=first.evidence, remedy=first.remedy)
    joints = [joint for diagnosis, _ in same for joint in (diagnosis.blamed, diagnosis.cause, *diagnosis.also_at)]
    return LocatedFinding(found, tuple(dict.fromkeys(value.node for joint in joints for value in joint.values)))

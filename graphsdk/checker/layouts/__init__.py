"""The findings that rest on the inferred layouts: wrong numbers that no hang and no error would give away."""

from collections.abc import Sequence

from graphsdk.analysis.layouts import AxisLayouts
from graphsdk.analysis.layouts.inference import Inference
from graphsdk.analysis.layouts.mistakes import Kind, Mistake
from graphsdk.checker.findings import LocatedFinding, finding
from graphsdk.checker.layouts import partial_sums
from graphsdk.checker.layouts.contradictions import diagnose_contradiction
from graphsdk.checker.layouts.dropout import dropout_diagnoses
from graphsdk.checker.layouts.explanation import Diagnosis
from graphsdk.checker.layouts.gradients import BackwardPasses
from graphsdk.checker.layouts.groups import wrong_groups
from graphsdk.checker.layouts.splits import diagnose_split
from graphsdk.ir import Node


def check_layouts(axes: Sequence[AxisLayouts]) -> list[LocatedFinding]:
    """Return the findings of all axes, in the order of the graph. Sets of ranks with the same mistake share one."""
    of_groups = wrong_groups(axes)
    # A collective with the wrong group leaves a mistake along each of the two axes. Those are not reported again.
    in_wrong_group = {value.node for found in of_groups.values() for own in found for value in own.blamed.values}
    by_message: dict[tuple[str, str], list[tuple[Diagnosis, AxisLayouts]]] = {}
    for number, axis in enumerate(axes):
        others = [own for own in _diagnoses(axis.inference) if in_wrong_group.isdisjoint(own.involved_nodes)]
        for diagnosis in of_groups.get(number, []) + others:
            by_message.setdefault((diagnosis.code, diagnosis.message), []).append((diagnosis, axis))
    in_order = sorted(by_message.values(), key=lambda same: same[0][0].blamed.position)
    return [_located(same) for same in in_order]


def _diagnoses(inference: Inference) -> list[Diagnosis]:
    backward = BackwardPasses(inference)
    found: list[Diagnosis] = []
    # One node's outputs, and one partial sum's readers, would each tell of the same mistake.
    covered: set[Node] = set()
    for mistake in inference.mistakes:
        diagnosis = backward.diagnose(mistake) if backward.concerns(mistake) else _diagnose(mistake, inference)
        if diagnosis is None:
            continue
        is_repeat = mistake.at.node in covered or diagnosis.cause.node in covered
        if not is_repeat or mistake.kind is Kind.CONTRADICTION:
            covered.update(joint.node for joint in (mistake.at, diagnosis.cause, *diagnosis.mends))
            found.append(diagnosis)
    return found + dropout_diagnoses(inference)


def _diagnose(mistake: Mistake, inference: Inference) -> Diagnosis | None:
    if mistake.kind in partial_sums.CODES:
        return partial_sums.diagnose_partial(mistake, inference.facts)
    if mistake.kind is Kind.CONTRADICTION:
        return diagnose_contradiction(mistake, inference.facts)
    return diagnose_split(mistake, inference.facts)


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

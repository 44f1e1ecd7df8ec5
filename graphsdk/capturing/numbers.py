"""Looking for wrong numbers in a script's graphs, with what the run has shown to be equal across ranks."""

from collections.abc import Sequence

from graphsdk.analysis.layouts import AxisLayouts, evidence, intent
from graphsdk.analysis.layouts.alignment import JointValue
from graphsdk.analysis.layouts.axes import Axis
from graphsdk.analysis.layouts.facts import ONLY_REPLICATED, Facts, any_layout, any_split
from graphsdk.analysis.layouts.mistakes import Kind, Mistake
from graphsdk.analysis.layouts.solver import Layouts
from graphsdk.capturing.conductor import RankGraph
from graphsdk.capturing.drift import drifting_weights, is_weight_of_product
from graphsdk.capturing.wording import in_torch_terms
from graphsdk.checker.check import locate_findings, reported
from graphsdk.checker.findings import Finding, LocatedFinding
from graphsdk.checker.layouts import check_layouts
from graphsdk.ir import Node, dims
from graphsdk.support.garbage import collector_paused

_OF_A_STATISTIC = (Kind.PARTIAL_NOT_LINEAR, Kind.PARTIAL_PLUS_WHOLE, Kind.PARTIAL_OUTPUT)


def check_numbers(ranks: Sequence[RankGraph]) -> list[Finding]:
    """Return the warnings for graphs whose communication fits."""

    def observe(joint: JointValue, axis: Axis) -> Layouts | None:
        seen = [ranks[rank].checksums.get(joint.name) for rank in axis.ranks]
        if joint.node.is_constant or None in seen:
            return None
        if len(set(seen)) > 1:
            return any_layout(joint) - ONLY_REPLICATED if joint.node.is_input else None
        # Ranks that make their parts of a weight from one seed get equal parts.
        if joint.node.is_variable and is_weight_of_product(joint):
            return (
                ONLY_REPLICATED if _stays_equal_on_own_data(joint.name, [ranks[rank] for rank in axis.ranks]) else None
            )
        is_uniform = seen[0] is not None and seen[0].is_uniform
        return ONLY_REPLICATED | any_split(joint) if is_uniform else ONLY_REPLICATED

    def judge(axes: Sequence[AxisLayouts]) -> list[LocatedFinding]:
        for inference, _ in axes:
            inference.mistakes = [own for own in inference.mistakes if not _is_own_metric(own, inference.facts)]
        # The values show for certain which weights drift apart, so the layouts need not guess it.
        found = [own for own in check_layouts(axes) if own.finding.code != "unsummed-gradient"]
        return _of_earliest_step(found, axes) if found else drifting_weights(axes, ranks)

    with collector_paused():
        found = locate_findings([rank.graph for rank in ranks], observer=observe, judge_layouts=judge)
    # Scripts add constants to the counts and the statistics that they sum. Only a layout shows that a bias is meant.
    found = [own for own in found if own.finding.code != "counted-n-times" or own.finding.evidence]
    return list(map(in_torch_terms, reported(found, is_of_loop=True)))


def _stays_equal_on_own_data(weight: str, ranks: Sequence[RankGraph]) -> bool:
    """Return whether training leaves a weight equal on ranks whose inputs differ, as it does on replicas."""
    histories = {rank.histories.get(weight) for rank in ranks}
    is_trained = all(own is not None and (own.updated or own.gradient) for own in histories)
    inputs = (node.name for node in ranks[0].graph.inputs)
    return (
        len(histories) == 1
        and is_trained
        and any(len({rank.checksums.get(own) for rank in ranks}) > 1 for own in inputs)
    )


def _of_earliest_step(found: Sequence[LocatedFinding], axes: Sequence[AxisLayouts]) -> list[LocatedFinding]:
    """Leave out the findings after an optimiser's step that used wrong gradients. They only follow from those."""
    step_numbers: dict[Node, int] = {}
    for inference, _ in axes:
        number, was_update = 0, False
        for joint in inference.joints:
            # A variable's node stands where it is first used, and the assignments stand at the end.
            if joint.inputs and not joint.node.is_assign:
                is_update = joint.node.provenance.update_of is not None
                number += was_update and not is_update
                was_update = is_update
            step_numbers.update((value.node, number) for value in joint.values)
    earliest = min(step_numbers[own.nodes[0]] for own in found)
    return [own for own in found if step_numbers[own.nodes[0]] == earliest]


def _is_own_metric(mistake: Mistake, facts: Facts) -> bool:
    """Return whether a rank only reports a statistic of its own data, such as its loss or its accuracy."""
    if mistake.kind not in _OF_A_STATISTIC or not mistake.layout.is_partial:
        return False
    if evidence.is_from_layer(mistake.operand, facts):
        return False
    if mistake.kind is Kind.PARTIAL_OUTPUT:
        return True
    later = intent.downstream(mistake.at, lambda reader, _: reader.node.provenance.is_forward)
    return all(dims.product(own.shape) == 1 and not facts.joins_axis(own) for own in later)

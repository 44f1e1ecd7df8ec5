"""Diagnoses of a partial sum that is used as a whole value. The remedy depends on the collectives that are there."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from graphsdk.analysis.communication import reduction_of
from graphsdk.analysis.layouts import evidence, intent, lookups
from graphsdk.analysis.layouts.alignment import JointValue, Pairing
from graphsdk.analysis.layouts.facts import Facts
from graphsdk.analysis.layouts.mistakes import Kind, Mistake, overcounting_sum, partial_layout
from graphsdk.analysis.linearity import divides_by, is_product
from graphsdk.checker.findings import REMEDIES
from graphsdk.checker.layouts.explanation import Diagnosis, name_of, why_partial, why_replicated
from graphsdk.ir.layout import REPLICATED

CODES = {
    Kind.PARTIAL_NOT_LINEAR: "partial-nonlinear",
    Kind.PARTIAL_PLUS_WHOLE: "partial-plus-whole",
    Kind.PARTIAL_SLICED: "partial-sliced",
    Kind.PARTIAL_OUTPUT: "partial-output",
}


class _Remedy(NamedTuple):
    text: str
    moves: Sequence[JointValue] = ()  # the collective that it moves
    adds_all_reduce: bool = False


def diagnose_partial(mistake: Mistake, facts: Facts) -> Diagnosis | None:
    """Return the diagnosis of a mistake of one of the kinds in `CODES`, or None if the graph makes up for it."""
    if total := overcounting_sum(mistake, facts):
        return _counted_n_times(mistake, total, facts)
    mistake = _addition_of_assumed_term(mistake, facts) or mistake
    at = mistake.at
    lineage = evidence.partial_lineage(mistake.operand, facts)
    origin = lineage[-1]
    lines = why_partial(mistake.operand, facts)
    is_statistic = origin.node.traits.averages or mistake.layout.reduction != "sum"
    if is_statistic and not at.node.traits.collective:
        code, blamed = "split-dimension", origin
        message = f"{origin.name} reduces a dimension that is split over {facts.axis.name!r}, on each rank alone"
        use = "leaves the graph" if mistake.kind is Kind.PARTIAL_OUTPUT else f"is used by {at.label}"
        lines[-1] = f"each rank's own result {use}, and the ranks do not combine them before that"
    else:
        code, blamed, message = CODES[mistake.kind], at, _message(mistake, facts)
        if mistake.other is not None and REPLICATED in facts.possible[mistake.other]:
            lines.append(why_replicated(mistake.other, facts))
    remedy = _remedy_with_what_is_there(mistake, lineage, facts) or _new_all_reduce(mistake, lineage, facts)
    if remedy.adds_all_reduce:
        message += "; an all-reduce is missing"
    return Diagnosis(
        code, message, lines, remedy.text, blamed, origin, also_at=[at], involved=[at, *lineage], mends=remedy.moves
    )


def _counted_n_times(mistake: Mistake, total: JointValue, facts: Facts) -> Diagnosis | None:
    whole, count = mistake.other, len(facts.axis.ranks)
    assert whole is not None
    steps = list(intent.downstream(mistake.at, intent.keeps_term))
    is_divided = any(divides_by(own.node, count) for own in steps)
    is_masked = any(lookups.is_own_mask(own, facts) for step in steps for own in step.operands().values())
    if is_divided or is_masked or intent.is_mean(total, facts):
        return None
    message = f"{name_of(whole)} is equal on all ranks, so {total.name} counts it {count} times"
    lines = [
        why_partial(mistake.operand, facts)[-1],
        why_replicated(whole, facts),
        f"{mistake.at.name} adds the two, and {total.label} sums that",
    ]
    return Diagnosis("counted-n-times", message, lines, REMEDIES["counted-n-times"], blamed=mistake.at, cause=total)


def _addition_of_assumed_term(mistake: Mistake, facts: Facts) -> Mistake | None:
    """Return the earlier node that added an undeclared input to the partial sum, and so made it count as a term.

    No sum over the ranks has followed, so the input is more likely a replicated residual.
    """
    lineage = evidence.partial_lineage(mistake.operand, facts)
    for later, earlier in reversed(list(itertools.pairwise(lineage))):
        for term in later.operands().values():
            if term in facts.assumed and earlier not in facts.assumed and partial_layout(term, facts):
                return Mistake(Kind.PARTIAL_PLUS_WHOLE, later, earlier, mistake.layout, other=term)
    return None


def _message(mistake: Mistake, facts: Facts) -> str:
    reader, name = mistake.at.name, name_of(mistake.operand)
    partial = f"{mistake.layout} over {facts.axis.name!r}"
    if mistake.kind is Kind.PARTIAL_OUTPUT:
        output = facts.graphs[0].output_names[mistake.at.output_index or 0]
        return f"the output {output!r} is only {partial}"
    if mistake.kind is Kind.PARTIAL_SLICED:
        return f"{reader} takes each rank's own slice of {name}, which is only {partial}"
    if mistake.other is not None:
        term = "its product" if mistake.operand is mistake.at else name
        return f"{reader} combines {name_of(mistake.other)} with {term}, which is only {partial}"
    return f"{reader} needs the whole of {name}, which is only {partial}"


def _remedy_with_what_is_there(mistake: Mistake, lineage: list[JointValue], facts: Facts) -> _Remedy | None:
    """Return the remedy if the graph has the collective already, so that adding one would count the sum twice."""
    at, reduction = mistake.at, mistake.layout.reduction
    if at.node.traits.collective and mistake.kind is Kind.PARTIAL_NOT_LINEAR:
        if reduction_of(at.node):
            return _Remedy(f"give {at.name} the reduction {reduction!r}")
        return _Remedy(f"replace {at.name} by an all-reduce with the reduction {reduction!r}")
    for value in lineage:
        for reader in value.readers:
            if _reduces(reader, reduction, facts) and reader.shape == value.shape and reader is not at:
                return _Remedy(f"use the result of {reader.name} in place of {name_of(value)}")
    target = _earliest_to_reduce(lineage, facts)
    for start in dict.fromkeys([at, target]):
        if misplaced := _reduction_that_comes_too_late(start, target, reduction, facts):
            remedy = f"move {misplaced.name} up, so that it reduces {name_of(target)}"
            return _Remedy(remedy + _about_bias(mistake), moves=[misplaced])
    if shared := intent.sum_downstream(target, facts):
        return _Remedy(f"give {at.name} an all-reduced copy of {name_of(target)}; {shared.name} needs it as it is")
    return None


def _reduces(joint: JointValue, reduction: str, facts: Facts) -> bool:
    return facts.joins_axis(joint) and reduction_of(joint.node) == reduction and len(joint.inputs) == 1


def _about_bias(mistake: Mistake) -> str:
    """Return what a remedy must add if the product adds a bias of its own, before any all-reduce can come."""
    has_own_bias = mistake.operand is mistake.at and mistake.other is not None
    return f", and add {name_of(mistake.other)} only after that" if has_own_bias and mistake.other else ""


def _reduction_that_comes_too_late(
    start: JointValue, partial: JointValue, reduction: str, facts: Facts
) -> JointValue | None:
    """Return a reduction over the axis that follows a node, and that has nothing but this partial value to reduce."""
    before_next_layer = set(intent.downstream(start, lambda reader, _: not is_product(reader.node)))
    for joint in intent.downstream(start, lambda reader, _: True):
        if joint is not start and _reduces(joint, reduction, facts):
            operand = joint.operands()[0]
            if partial_layout(operand, facts):
                is_spare = _has_no_other_terms(operand, partial, facts)
            else:
                is_spare = joint in before_next_layer or not facts.is_unknown(operand)
            if is_spare:
                return joint
    return None


def _has_no_other_terms(value: JointValue, partial: JointValue, facts: Facts) -> bool:
    """Return whether a value is partial only because it is computed from another partial value."""
    while value is not partial:
        terms = {own for own in value.operands().values() if partial_layout(own, facts)}
        if len(terms) != 1:
            return False
        (value,) = terms
    return True


def _new_all_reduce(mistake: Mistake, lineage: list[JointValue], facts: Facts) -> _Remedy:
    remedy = f"all-reduce {name_of(_earliest_to_reduce(lineage, facts))} over {facts.axis.name!r}"
    if mistake.layout.reduction != "sum":
        remedy += f" with the reduction {mistake.layout.reduction!r}"
    if lineage[-1].node.traits.averages and not any(_is_weighted(own, facts) for own in lineage):
        remedy += ", with each rank's mean weighted by its share of the elements"
    if mistake.kind is Kind.PARTIAL_SLICED:
        remedy += ", or use HcomReduceScatter in place of the slice"
    return _Remedy(remedy + _about_bias(mistake), adds_all_reduce=True)


def _is_weighted(joint: JointValue, facts: Facts) -> bool:
    has_own_factor = any(facts.is_differing_weight(own) and not own.shape for own in joint.operands().values())
    return has_own_factor or divides_by(joint.node, len(facts.axis.ranks))


def _earliest_to_reduce(lineage: list[JointValue], facts: Facts) -> JointValue:
    """Return the earliest value whose all-reduce would mend the last one. That mends its other readers too."""
    for later, earlier in itertools.pairwise(lineage):
        others = [own for own in later.operands().values() if not _are_one_value(own, earlier)]
        is_alike = later.pairing is Pairing.ALIKE and all(REPLICATED in facts.possible[own] for own in others)
        # A term that every rank may add to a partial sum is a share, unless it is zeros.
        adds_shares = bool(later.node.traits.addends) and any(facts.is_divided(own.value) for own in others)
        is_weighting = earlier.node.traits.averages and _is_weighted(later, facts)
        if not is_alike or adds_shares or is_weighting or _is_summed_elsewhere(earlier, later, facts):
            return later
    return lineage[-1]


def _are_one_value(first: JointValue, second: JointValue) -> bool:
    """Return whether two values are the same, or one only passes the other on, as StopGradient does."""
    pairs = ((first, second), (second, first))
    return first is second or any(own.node.traits.copies_input and other in own.inputs for own, other in pairs)


def _is_summed_elsewhere(partial: JointValue, reader: JointValue, facts: Facts) -> bool:
    """Return whether another reader adds a partial value to other terms, which are then summed over the ranks."""
    for other in (own for own in partial.readers if own is not reader and intent.keeps_term(own, partial)):
        total = other if intent.is_sum(other, facts) else intent.sum_downstream(other, facts)
        if total is not None and not _has_no_other_terms(total.operands()[0], partial, facts):
            return True
    return False

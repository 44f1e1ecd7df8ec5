"""Turning a mistake into a diagnosis. The remedy depends on the collectives that the graph already has."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from graphsdk.analysis.communication import reduction_of
from graphsdk.analysis.layouts import evidence, intent
from graphsdk.analysis.layouts.alignment import JointValue, Pairing
from graphsdk.analysis.layouts.facts import ONLY_REPLICATED, Facts
from graphsdk.analysis.layouts.mistakes import Kind, Mistake, overcounting_sum, partial_layout
from graphsdk.analysis.layouts.node_options import is_product
from graphsdk.analysis.layouts.sources import declared_layouts
from graphsdk.analysis.linearity import divides_by
from graphsdk.checker.findings import REMEDIES
from graphsdk.checker.layouts.explanation import Diagnosis, name_of, why_partial, why_replicated, why_split
from graphsdk.ir.layout import REPLICATED

_PARTIAL_CODES = {
    Kind.PARTIAL_NOT_LINEAR: "partial-nonlinear",
    Kind.PARTIAL_PLUS_WHOLE: "partial-plus-whole",
    Kind.PARTIAL_SLICED: "partial-sliced",
    Kind.PARTIAL_OUTPUT: "partial-output",
}


class _Remedy(NamedTuple):
    text: str
    moves: Sequence[JointValue] = ()  # the collective that it moves
    adds_all_reduce: bool = False


def diagnose(mistake: Mistake, facts: Facts) -> Diagnosis | None:
    """Return the diagnosis of a mistake, or None if the rest of the graph makes up for it."""
    if total := overcounting_sum(mistake, facts):
        return _counted_n_times(mistake, total, facts)
    if mistake.kind in _PARTIAL_CODES:
        return _partial(_addition_of_assumed_term(mistake, facts) or mistake, facts)
    if mistake.kind is Kind.CONTRADICTION:
        return _contradiction(mistake, facts)
    code, message, remedy = _SPLIT_TEXTS[mistake.kind](mistake, facts)
    lines = why_split(mistake.operand, mistake.layout, facts)
    if mistake.kind is Kind.SPLITS_DIFFER and mistake.other:
        other_layout = evidence.likeliest_split(mistake.other, facts) or mistake.layout
        lines = [lines[0], why_split(mistake.other, other_layout, facts)[0]]
    also_at = [mistake.other] if mistake.other and mistake.kind is Kind.WRONG_JOIN else []
    if also_at and also_at[0] is not mistake.at:
        lines.append(f"{also_at[0].label} takes the blocks as joined, but they lie along dimension {mistake.dim}")
    involved = [mistake.at, *evidence.split_lineage(mistake.operand, facts)]
    return Diagnosis(code, message, lines, remedy, mistake.at, mistake.at, also_at, involved)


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


def _partial(mistake: Mistake, facts: Facts) -> Diagnosis:
    at, operand = mistake.at, mistake.operand
    lineage = evidence.partial_lineage(operand, facts)
    origin = lineage[-1]
    lines = why_partial(operand, facts)
    if mistake.other is not None and REPLICATED in facts.possible[mistake.other]:
        lines.append(why_replicated(mistake.other, facts))
    remedy = _remedy_with_what_is_there(mistake, lineage, facts) or _new_all_reduce(mistake, lineage, facts)
    code, message, blamed = _PARTIAL_CODES[mistake.kind], _partial_message(mistake, facts), at
    is_statistic = origin.node.traits.averages or mistake.layout.reduction != "sum"
    if is_statistic and not at.node.traits.collective:
        code, blamed = "split-dimension", origin
        message = f"{origin.name} reduces a dimension that is split over {facts.axis.name!r}, on each rank alone"
        use = "leaves the graph" if mistake.kind is Kind.PARTIAL_OUTPUT else f"is used by {at.label}"
        lines = [*lines[:-1][:1], f"each rank's own result {use}, and the ranks never combine them before that"]
    if remedy.adds_all_reduce:
        message += "; an all-reduce is missing"
    return Diagnosis(
        code, message, lines, remedy.text, blamed, origin, also_at=[at], involved=[at, *lineage], mends=remedy.moves
    )


def _partial_message(mistake: Mistake, facts: Facts) -> str:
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
            is_all_reduce = facts.joins_axis(reader) and reader.shape == value.shape and reader is not at
            if is_all_reduce and reduction_of(reader.node) == reduction:
                return _Remedy(f"use the result of {reader.name} in place of {name_of(value)}")
    misplaced = _reduction_that_comes_too_late(at, reduction, facts)
    if misplaced is None:
        return None
    target = _earliest_to_reduce(lineage, facts)
    remedy = f"move {misplaced.name} up, so that it reduces {name_of(target)}"
    if mistake.operand is at and mistake.other is not None:
        remedy += f", and add {name_of(mistake.other)} only after it"
    return _Remedy(remedy, moves=[misplaced])


def _new_all_reduce(mistake: Mistake, lineage: list[JointValue], facts: Facts) -> _Remedy:
    group, reduction = facts.axis.name, mistake.layout.reduction
    remedy = f"all-reduce {name_of(_earliest_to_reduce(lineage, facts))} over {group!r}"
    if reduction != "sum":
        remedy += f" with the reduction {reduction!r}"
    if lineage[-1].node.traits.averages and not any(_is_weighted(own, facts) for own in lineage):
        remedy += ", with each rank's mean weighted by its share of the elements"
    if mistake.operand is mistake.at and mistake.other is not None:
        remedy += f", and add {name_of(mistake.other)} only after that"
    if mistake.kind is Kind.PARTIAL_SLICED:
        remedy += ", or use HcomReduceScatter in place of the slice"
    return _Remedy(remedy, adds_all_reduce=True)


def _is_weighted(joint: JointValue, facts: Facts) -> bool:
    has_own_factor = any(facts.is_differing_weight(own) and not own.shape for own in joint.operands().values())
    return has_own_factor or divides_by(joint.node, len(facts.axis.ranks))


def _earliest_to_reduce(lineage: list[JointValue], facts: Facts) -> JointValue:
    """Return the earliest value whose all-reduce would mend the last one. That mends its other readers too."""
    for later, earlier in itertools.pairwise(lineage):
        others = [own for own in later.operands().values() if own is not earlier]
        is_same_on_all_ranks = later.pairing is Pairing.ALIKE and all(
            REPLICATED in facts.possible[own] for own in others
        )
        has_terms = bool(later.node.traits.addends) and later.node.traits.elementwise
        other_readers = [own for own in earlier.readers if own is not later and intent.keeps_term(own, earlier)]
        is_summed_elsewhere = any(
            intent.is_sum(own, facts) or intent.sum_downstream(own, facts) for own in other_readers
        )
        if not is_same_on_all_ranks or has_terms or is_summed_elsewhere:
            return later
    return lineage[-1]


def _reduction_that_comes_too_late(start: JointValue, reduction: str, facts: Facts) -> JointValue | None:
    """Return a reduction over the axis that follows a node and finds nothing left to reduce."""
    before_next_layer = set(intent.downstream(start, lambda reader, _: not is_product(reader.node)))
    for joint in intent.downstream(start, lambda reader, _: True):
        if joint is not start and facts.joins_axis(joint) and reduction_of(joint.node) == reduction:
            operand = joint.operands()[0]
            may_be_needed = partial_layout(operand, facts) or (
                facts.is_unknown(operand) and joint not in before_next_layer
            )
            if len(joint.inputs) == 1 and not may_be_needed:
                return joint
    return None


def _counted_n_times(mistake: Mistake, total: JointValue, facts: Facts) -> Diagnosis | None:
    whole = mistake.other
    assert whole is not None
    between = intent.downstream(mistake.at, intent.keeps_term)
    is_divided = any(divides_by(own.node, len(facts.axis.ranks)) for own in between)
    if is_divided or intent.is_mean(total, facts):
        return None
    count = len(facts.axis.ranks)
    message = f"{name_of(whole)} is equal on all ranks, so {total.name} counts it {count} times"
    lines = [*why_partial(mistake.operand, facts)[-1:], why_replicated(whole, facts)]
    lines.append(f"{mistake.at.name} adds the two, and {total.label} sums that")
    return Diagnosis("counted-n-times", message, lines, REMEDIES["counted-n-times"], mistake.at, total)


def _contradiction(mistake: Mistake, facts: Facts) -> Diagnosis:
    at, declared = mistake.at, mistake.other
    assert declared is not None
    layout = min(declared_layouts(declared.node, facts.axis) or ONLY_REPLICATED)
    claim = f"is declared to be {layout} over {facts.axis.name!r}"
    lines: list[str] = []
    if at is mistake.operand:
        what = "values" if at.has_one_shape else "shapes"
        message = f"{at.name!r} {claim}, but the ranks' {what} differ"
        lines = [f"the ranks hold {', '.join(dict.fromkeys(str(value.type) for value in at.values))}"]
    elif at is declared:
        output = at.name if at.output_index is None else facts.graphs[0].output_names[at.output_index]
        message = f"the output {output!r} {claim}, but it is {mistake.layout}"
        if mistake.layout.is_partial:
            lines = why_partial(mistake.operand, facts)
        elif mistake.layout.is_split:
            lines = why_split(mistake.operand, mistake.layout, facts)
        else:
            lines = [why_replicated(mistake.operand, facts)]
    else:
        message = f"{declared.name!r} {claim}, but {at.name} needs it to be {mistake.layout}"
        for other in at.operands().values():
            if other is not mistake.operand and REPLICATED in facts.possible[other]:
                lines.append(why_replicated(other, facts))
            elif other is not mistake.operand and (other_layout := evidence.likeliest_split(other, facts)):
                lines += why_split(other, other_layout, facts)
        lines = [*lines[:2], f"the declaration is that of {declared.label}"]
    return Diagnosis("layout-contradicted", message, lines, REMEDIES["layout-contradicted"], at, at)


def _along_split(mistake: Mistake, facts: Facts) -> tuple[str, str, str]:
    node, name, dim = mistake.at, name_of(mistake.operand), mistake.layout.dim
    message = f"{node.name} works along dimension {dim} of {name}, which is split over {facts.axis.name!r}"
    remedy = (
        f"gather {name} along dimension {dim} first, or compute the statistics with all-reduces; if each rank is "
        "meant to use only its own part, build the node in gs.ignore_findings('split-dimension')"
    )
    return "split-dimension", message, remedy


def _split_summed(mistake: Mistake, facts: Facts) -> tuple[str, str, str]:
    collective, dim = mistake.at.name, mistake.layout.dim
    message = f"{collective} {'adds up' if intent.is_sum(mistake.at, facts) else 'combines'} different parts of {name_of(mistake.operand)}, which is {mistake.layout}"
    contraction = _contraction_of(mistake.at, dim, facts)
    if contraction is None:
        remedy = (
            f"replace {collective} by an all-gather along dimension {dim}, or remove it if each rank keeps its part"
        )
    elif _is_reduced_next(contraction, facts):
        remedy = f"remove {collective}; {contraction.name} takes each rank's own part"
    else:
        remedy = f"move {collective} down, so that it reduces {name_of(contraction)}"
    return "split-summed", message, remedy


def _is_reduced_next(partial: JointValue, facts: Facts) -> bool:
    """Return whether a collective reduces a value before anything but copies and factors comes between."""

    def only_passes_on(reader: JointValue, operand: JointValue) -> bool:
        traits = reader.node.traits
        return intent.keeps_term(reader, operand) and not traits.addends and not traits.sums_elements

    return any(facts.joins_axis(own) and reduction_of(own.node) for own in intent.downstream(partial, only_passes_on))


def _contraction_of(start: JointValue, dim: int, facts: Facts) -> JointValue | None:
    """Return the first node that reduces a dimension of a collective's result in the same way."""
    split_dims = {start: dim}

    def carries_split(reader: JointValue, operand: JointValue) -> bool:
        if reader.pairing is not Pairing.ALIKE or operand not in split_dims:
            return False
        index = reader.inputs.index(operand)
        labels = [own for own in facts.labels(reader.node) if own.inputs.get(index) == split_dims[operand]]
        if labels and reader.value.index in labels[0].outputs:
            split_dims[reader] = labels[0].outputs[reader.value.index]
        return bool(labels) and (reader in split_dims or labels[0].reduction == reduction_of(start.node))

    return next((own for own in intent.downstream(start, carries_split) if own not in split_dims), None)


def _wrong_join(mistake: Mistake, facts: Facts) -> tuple[str, str, str]:
    gather, name, dim = mistake.at.name, name_of(mistake.operand), mistake.layout.dim
    message = f"{gather} joins {name} along dimension {mistake.dim}, but it is split along dimension {dim}"
    remedy = f"join the blocks along dimension {dim}: "
    if mistake.dim:
        remedy += f"give {dim} as the dimension of the concatenation"
    elif mistake.layout.runs != 1:
        message = f"{gather} joins {name} after it was flattened with its split inside dimension {dim}"
        remedy = "Transpose the split dimension to the front before you flatten and gather it, and back afterwards"
    else:
        remedy += f"Transpose that to the front before {gather} and back after it; a Reshape moves no elements"
    return "wrong-dimension", message, remedy


def _wrong_reshape(mistake: Mistake, facts: Facts) -> tuple[str, str, str]:
    reshape, name = mistake.at.name, name_of(mistake.operand)
    if mistake.other is not None:
        message = f"{name} scatters dimension 0, but {reshape} takes its block for a part of dimension {mistake.dim}"
        remedy = (
            f"Transpose dimension {mistake.dim} to the front before {name} and back after it, in place of {reshape}"
        )
    else:
        message = f"{reshape} mixes dimension {mistake.layout.dim} of {name}, which is split, into other dimensions"
        remedy = "a Reshape keeps the order of the elements; use a Transpose to move a dimension"
    return "wrong-dimension", message, remedy


def _not_gathered(mistake: Mistake, facts: Facts) -> tuple[str, str, str]:
    name = name_of(mistake.operand)
    message = f"{mistake.at.name} joins blocks of {name} as if they were the ranks' parts, but it is one rank's part"
    return "wrong-dimension", message, f"all-gather {name} over {facts.axis.name!r} before it is cut into blocks"


def _splits_differ(mistake: Mistake, facts: Facts) -> tuple[str, str, str]:
    assert mistake.other is not None
    other_layout = evidence.likeliest_split(mistake.other, facts)
    message = (
        f"{mistake.at.name} combines parts that do not correspond: {name_of(mistake.operand)} is "
        f"{mistake.layout}, and {name_of(mistake.other)} is {other_layout}"
    )
    return "split-mismatch", message, REMEDIES["split-mismatch"]


_SPLIT_TEXTS = {
    Kind.ALONG_SPLIT: _along_split,
    Kind.SPLIT_SUMMED: _split_summed,
    Kind.WRONG_JOIN: _wrong_join,
    Kind.WRONG_RESHAPE: _wrong_reshape,
    Kind.NOT_GATHERED: _not_gathered,
    Kind.SPLITS_DIFFER: _splits_differ,
}

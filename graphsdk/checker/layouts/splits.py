"""Diagnoses of a split value that is reduced, joined or combined in a way that does not fit its split."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from graphsdk.analysis.communication import reduction_of
from graphsdk.analysis.layouts import evidence, intent
from graphsdk.analysis.layouts.alignment import JointValue, Pairing
from graphsdk.analysis.layouts.facts import Facts
from graphsdk.analysis.layouts.gathers import is_concatenation
from graphsdk.analysis.layouts.mistakes import Kind, Mistake
from graphsdk.checker.findings import REMEDIES
from graphsdk.checker.layouts.explanation import Diagnosis, name_of, why_split


class _Words(NamedTuple):
    code: str
    message: str
    remedy: str
    evidence: list[str] | None = None  # By default, it is why the operand is split.


def diagnose_split(mistake: Mistake, facts: Facts) -> Diagnosis:
    at = mistake.at
    words = _WORDS[mistake.kind](mistake, facts)
    lines = words.evidence or why_split(mistake.operand, mistake.layout, facts)
    also_at = [mistake.other] if mistake.other and mistake.kind is Kind.WRONG_JOIN else []
    involved = [at, *evidence.split_lineage(mistake.operand, facts)]
    return Diagnosis(words.code, words.message, lines, words.remedy, at, at, also_at=also_at, involved=involved)


def _along_split(mistake: Mistake, facts: Facts) -> _Words:
    name, dim = name_of(mistake.operand), mistake.layout.dim
    message = f"{mistake.at.name} works along dimension {dim} of {name}, which is split over {facts.axis.name!r}"
    remedy = (
        f"gather {name} along dimension {dim} first, or compute the statistics with all-reduces; if each rank is "
        "meant to use only its own part, build the node in gs.ignore_findings('split-dimension')"
    )
    return _Words("split-dimension", message, remedy)


def _split_summed(mistake: Mistake, facts: Facts) -> _Words:
    collective, dim = mistake.at.name, mistake.layout.dim
    verb = "adds up" if intent.is_sum(mistake.at, facts) else "combines"
    message = f"{collective} {verb} different parts of {name_of(mistake.operand)}, which is {mistake.layout}"
    contractions = _contractions(mistake.at, dim, facts)
    unreduced = [own for own in contractions if not _is_reduced_next(own, facts)]
    if unreduced:
        remedy = f"move {collective} down, so that it reduces {name_of(unreduced[0])}"
    elif contractions:
        remedy = f"remove {collective}; {contractions[0].name} takes each rank's own part"
    else:
        remedy = f"replace {collective} by an all-gather along dimension {dim}, or remove it to keep the parts apart"
    return _Words("split-summed", message, remedy)


def _contractions(collective: JointValue, dim: int, facts: Facts) -> list[JointValue]:
    """Return the nodes that reduce a dimension of a collective's result, in the way that the collective does."""
    split_dims = {collective: dim}

    def carries_split(reader: JointValue, operand: JointValue) -> bool:
        if reader.pairing is not Pairing.ALIKE or operand not in split_dims:
            return False
        index = reader.inputs.index(operand)
        labels = [own for own in facts.labels(reader.node) if own.inputs.get(index) == split_dims[operand]]
        if labels and reader.value.index in labels[0].outputs:
            split_dims[reader] = labels[0].outputs[reader.value.index]
        return bool(labels) and (reader in split_dims or labels[0].reduction == reduction_of(collective.node))

    return [own for own in intent.downstream(collective, carries_split) if own not in split_dims]


def _is_reduced_next(partial: JointValue, facts: Facts) -> bool:
    """Return whether a collective reduces a value before anything but copies and factors comes between."""

    def only_passes_on(reader: JointValue, operand: JointValue) -> bool:
        traits = reader.node.traits
        return intent.keeps_term(reader, operand) and not traits.addends and not traits.sums_elements

    return any(facts.joins_axis(own) and reduction_of(own.node) for own in intent.downstream(partial, only_passes_on))


def _summed_before_mask(mistake: Mistake, facts: Facts) -> _Words:
    mask = mistake.other
    assert mask is not None
    message = f"{mistake.at.name} adds up the rows of {name_of(mistake.operand)} before those of other ranks are zeroed"
    lines = [
        f"{mistake.operand.label} looks every index up in each rank's own rows of a table",
        f"{mask.label} zeroes the rows that a rank does not hold, but only after the sum",
    ]
    return _Words("split-summed", message, f"move {mistake.at.name} down, so that it reduces {name_of(mask)}", lines)


def _wrong_join(mistake: Mistake, facts: Facts) -> _Words:
    gather, name, dim = mistake.at.name, name_of(mistake.operand), mistake.layout.dim
    message = f"{gather} joins {name} along dimension {mistake.dim}, but it is split along dimension {dim}"
    if mistake.other and is_concatenation(mistake.other):
        remedy = f"concatenate the blocks along dimension {dim}"
    elif mistake.dim:
        message = f"{gather} puts the blocks of {name} into another dimension than the one that is split"
        remedy = f"make the split dimension the first one of {name}, so that the blocks are joined along it"
    elif mistake.layout.runs != 1:
        message = f"{gather} joins {name} after it was flattened, with its split inside dimension {dim}"
        remedy = "Transpose the split dimension to the front before you flatten and gather it, and back afterwards"
    else:
        remedy = f"Transpose dimension {dim} to the front before {gather} and back after it; a Reshape moves nothing"
    lines = why_split(mistake.operand, mistake.layout, facts)
    if mistake.other not in (None, mistake.at) and mistake.other:
        lines.append(f"{mistake.other.label} takes the blocks as joined, but they lie along dimension {mistake.dim}")
    return _Words("wrong-dimension", message, remedy, lines)


def _wrong_reshape(mistake: Mistake, facts: Facts) -> _Words:
    reshape, name = mistake.at.name, name_of(mistake.operand)
    message = f"{reshape} mixes dimension {mistake.layout.dim} of {name}, which is split, into other dimensions"
    remedy = "a Reshape keeps the order of the elements; use a Transpose to move a dimension"
    return _Words("wrong-dimension", message, remedy)


def _wrong_scatter(mistake: Mistake, facts: Facts) -> _Words:
    reshape, scatter, dim = mistake.at.name, mistake.operand.name, mistake.dim
    message = f"{scatter} scatters dimension 0, but {reshape} takes its block for a part of dimension {dim}"
    remedy = f"Transpose dimension {dim} to the front before {scatter} and back after it, in place of {reshape}"
    return _Words("wrong-dimension", message, remedy)


def _not_gathered(mistake: Mistake, facts: Facts) -> _Words:
    name = name_of(mistake.operand)
    message = f"{mistake.at.name} joins blocks of {name} as if they were the ranks' parts, but it is one rank's part"
    return _Words(
        "wrong-dimension", message, f"all-gather {name} over {facts.axis.name!r} before it is cut into blocks"
    )


def _splits_differ(mistake: Mistake, facts: Facts) -> _Words:
    first, second = mistake.operand, mistake.other
    assert second is not None
    second_layout = evidence.likeliest_split(second, facts) or mistake.layout
    message = (
        f"{mistake.at.name} combines parts that do not correspond: {name_of(first)} is {mistake.layout}, and "
        f"{name_of(second)} is {second_layout}"
    )
    if mistake.layout.dim == second_layout.dim and mistake.layout.runs != second_layout.runs:
        message += " too, but in another order"
    lines = [why_split(first, mistake.layout, facts)[0], why_split(second, second_layout, facts)[0]]
    return _Words("split-mismatch", message, REMEDIES["split-mismatch"], lines)


_WORDS: Mapping[Kind, Callable[[Mistake, Facts], _Words]] = {
    Kind.ALONG_SPLIT: _along_split,
    Kind.SPLIT_SUMMED: _split_summed,
    Kind.SUMMED_BEFORE_MASK: _summed_before_mask,
    Kind.WRONG_JOIN: _wrong_join,
    Kind.WRONG_RESHAPE: _wrong_reshape,
    Kind.WRONG_SCATTER: _wrong_scatter,
    Kind.NOT_GATHERED: _not_gathered,
    Kind.SPLITS_DIFFER: _splits_differ,
}

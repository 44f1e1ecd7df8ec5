"""Dropout masks must agree where the values are replicated, and differ where the ranks hold different examples."""

from graphsdk.analysis.layouts import evidence, intent
from graphsdk.analysis.layouts.alignment import JointValue, Pairing
from graphsdk.analysis.layouts.inference import Inference
from graphsdk.analysis.layouts.node_options import is_product
from graphsdk.checker.layouts.explanation import Diagnosis, name_of, why_replicated, why_split
from graphsdk.ir.layout import REPLICATED, UNKNOWN


def dropout_diagnoses(inference: Inference) -> list[Diagnosis]:
    found = []
    for mask in inference.joints:
        if mask.node.traits.random and mask.pairing is Pairing.ALIKE:
            readers = [own for own in mask.readers if own.node.provenance.is_forward and own.is_float]
            if readers and (diagnosis := _diagnose(mask, readers[0], inference)):
                found.append(diagnosis)
    return found


def _diagnose(mask: JointValue, dropout: JointValue, inference: Inference) -> Diagnosis | None:
    facts = inference.facts
    data = dropout.operands()[0]
    layouts, group = facts.possible[data], facts.axis.name
    if mask in facts.differing and REPLICATED in layouts and UNKNOWN not in layouts:
        message = f"{dropout.name} drops other elements on each rank of {group!r}, although they hold one value"
        lines = [why_replicated(data, facts), "the mask's seed or stream differs between those ranks"]
        remedy = f"give the ranks of {group!r} one seed; add HcomRankId only of the groups that split the data"
        return Diagnosis("dropout-differs", message, lines, remedy, dropout, mask)
    if mask in facts.equal and (lines := _why_examples_differ(data, inference)):
        message = f"{dropout.name} drops the same elements on each rank of {group!r}, although their data differ"
        lines.append("the mask's seed and stream are the same on those ranks")
        return Diagnosis("dropout-repeats", message, lines, f"add HcomRankId of {group!r} to the seed", dropout, mask)
    return None


def _why_examples_differ(data: JointValue, inference: Inference) -> list[str]:
    """Say why the ranks hold different examples or tokens. Parts of one token's features do not count."""
    facts = inference.facts
    if not facts.is_open(data) and (layout := evidence.likeliest_split(data, facts)):
        is_by_weight = any(
            is_product(own.node) and _has_own_weight(own, inference) for own in evidence.split_lineage(data, facts)
        )
        return [] if is_by_weight else why_split(data, layout, facts)
    if UNKNOWN not in facts.possible[data] or data in facts.from_weights:
        return []
    products = [own for own in inference.joints if is_product(own.node) and own.node.provenance.is_forward]
    if not products or any(facts.equal.isdisjoint(own.operands().values()) for own in products):
        return []
    inputs = [own for own in inference.joints if own.node.is_input and own not in facts.equal]
    are_replicas = any(own.node.attrs["replicated_in"] for own in inputs)
    are_replicas |= any(intent.is_sum(own, facts) for own in inference.joints)
    if not inputs or not are_replicas:
        return []
    return [f"the ranks have the same weights, and {name_of(inputs[0])} is not declared to be replicated among them"]


def _has_own_weight(product: JointValue, inference: Inference) -> bool:
    return inference.facts.equal.isdisjoint(product.operands().values())

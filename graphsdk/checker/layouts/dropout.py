"""Dropout masks must agree where the values are replicated, and differ where the ranks hold different examples."""

from graphsdk.analysis.layouts import evidence, intent
from graphsdk.analysis.layouts.alignment import JointValue, Pairing
from graphsdk.analysis.layouts.facts import ONLY_PARTIAL, Facts
from graphsdk.analysis.layouts.inference import Inference
from graphsdk.analysis.linearity import is_product
from graphsdk.checker.layouts.explanation import Diagnosis, name_of, why_partial, why_replicated, why_split
from graphsdk.ir.layout import REPLICATED, UNKNOWN


def dropout_diagnoses(inference: Inference) -> list[Diagnosis]:
    masks = [own for own in inference.joints if own.node.traits.random and own.pairing is Pairing.ALIKE]
    own_data = _input_of_replicas(inference) if masks else None
    found = []
    for mask in masks:
        readers = [own for own in mask.readers if own.node.provenance.is_forward and own.is_float]
        if readers and (diagnosis := _diagnose(mask, readers[0], own_data, inference.facts)):
            found.append(diagnosis)
    return found


def _diagnose(mask: JointValue, dropout: JointValue, own_data: JointValue | None, facts: Facts) -> Diagnosis | None:
    data = dropout.operands()[0]
    layouts, group = facts.possible[data], facts.axis.name
    is_one_value = UNKNOWN not in layouts and (REPLICATED in layouts or layouts == ONLY_PARTIAL)
    if mask in facts.differing and is_one_value:
        message = f"{dropout.name} drops other elements on each rank of {group!r}, although they hold one value"
        reason = why_replicated(data, facts) if REPLICATED in layouts else why_partial(data, facts)[-1]
        lines = [reason, "the mask's seed or stream differs between those ranks"]
        remedy = f"give the ranks of {group!r} one seed; add HcomRankId only of the groups that split the data"
        return Diagnosis("dropout-differs", message, lines, remedy, blamed=dropout, cause=mask)
    if mask in facts.equal and (lines := _why_examples_differ(data, own_data, facts)):
        message = f"{dropout.name} drops the same elements on each rank of {group!r}, although their data differ"
        lines.append("the mask's seed and stream are the same on those ranks")
        remedy = f"add HcomRankId of {group!r} to the seed"
        return Diagnosis("dropout-repeats", message, lines, remedy, blamed=dropout, cause=mask)
    return None


def _why_examples_differ(data: JointValue, own_data: JointValue | None, facts: Facts) -> list[str]:
    """Say why the ranks hold different examples or tokens. Parts of one token's features do not count."""
    if not facts.is_open(data) and (layout := evidence.likeliest_split(data, facts)):
        is_split_by_weight = any(_may_have_own_weight(own, facts) for own in evidence.split_lineage(data, facts))
        return [] if is_split_by_weight else why_split(data, layout, facts)
    if own_data is None or UNKNOWN not in facts.possible[data] or data in facts.from_weights:
        return []
    return [f"the ranks have the same weights, and {name_of(own_data)} is not declared to be replicated among them"]


def _input_of_replicas(inference: Inference) -> JointValue | None:
    """Return an input that differs by rank, if the ranks are data-parallel replicas of one model.

    They are if they have the same weights, and either sum something or have inputs that only other groups share.
    """
    facts, joints = inference.facts, inference.joints
    products = [own for own in joints if is_product(own.node) and own.node.provenance.is_forward]
    if not products or any(_may_have_own_weight(own, facts) for own in products):
        return None
    inputs = [own for own in joints if own.node.is_input and own not in facts.equal]
    is_shared_elsewhere = any(own.node.attrs["replicated_in"] for own in inputs)
    are_replicas = is_shared_elsewhere or any(intent.is_sum(own, facts) for own in joints)
    return inputs[0] if inputs and are_replicas else None


def _may_have_own_weight(joint: JointValue, facts: Facts) -> bool:
    """Return whether a node is a layer whose weight is not known to be the same on all ranks. One may be fed."""
    if not is_product(joint.node) and not joint.node.traits.lookup:
        return False
    operands = list(joint.operands().values())
    fed_weights = [own for own in operands[1:] if own.before_copies().node.is_input and own.is_float]
    weights = [own for own in operands if own in facts.from_weights] + fed_weights
    return not facts.equal.issuperset(weights)

"""Finding the weights that start equal on some ranks, and that training makes differ."""

import itertools
from collections.abc import Sequence

from graphsdk.analysis.layouts import AxisLayouts, intent
from graphsdk.analysis.layouts.alignment import JointValue
from graphsdk.analysis.layouts.inference import Inference
from graphsdk.analysis.linearity import is_product
from graphsdk.capturing.conductor import RankGraph
from graphsdk.checker.findings import LocatedFinding, finding
from graphsdk.formats.torch.distributed.messages import WeightHistory
from graphsdk.ir.layout import REPLICATED
from graphsdk.support.text import name_some

_MAX_NAMES_SHOWN = 3


def drifting_weights(axes: Sequence[AxisLayouts], ranks: Sequence[RankGraph]) -> list[LocatedFinding]:
    """Return one finding for each group in which weights drift apart."""
    by_group: dict[str, tuple[list[JointValue], list[int]]] = {}
    for inference, _ in axes:
        axis = inference.facts.axis
        if drifting := _drifting(inference, [ranks[rank] for rank in axis.ranks]):
            by_group.setdefault(axis.name, (drifting, []))[1].extend(axis.ranks)
    return [_located(group, weights, members, ranks) for group, (weights, members) in by_group.items()]


def _drifting(inference: Inference, ranks: Sequence[RankGraph]) -> list[JointValue]:
    facts = inference.facts
    if facts.exchanges_directly and not _sums_gradients(inference):
        return []  # The stages of a pipeline are equal at first if one seed has made them.
    histories: dict[JointValue, list[WeightHistory]] = {}
    for joint in inference.joints:
        if not joint.inputs and len({value.node.name for value in joint.values}) == 1:
            own = [rank.histories[joint.name] for rank in ranks if joint.name in rank.histories]
            if len(own) == len(ranks) and "unsummed-gradient" not in joint.node.provenance.ignored_findings:
                histories[joint] = own
    equal = [joint for joint, own in histories.items() if len({history.first for history in own}) == 1]
    drifting = [joint for joint in equal if _end_differently(histories[joint]) and _is_one_weight(joint, inference)]
    # If even the parts of split layers are equal, then one seed has made them, and equality shows nothing.
    has_unequal_weights = any(joint not in equal and joint.node.is_variable for joint in histories)
    return drifting if has_unequal_weights or not _has_split_layers(inference) else []


def _end_differently(histories: Sequence[WeightHistory]) -> bool:
    updated, gradients = ({getattr(own, field) for own in histories} - {None} for field in ("updated", "gradient"))
    return len(updated) > 1 or len(gradients) > 1


def _is_one_weight(weight: JointValue, inference: Inference) -> bool:
    """Parts of a split bias all start as zeros, and each rank's own experts may come from one seed."""
    facts = inference.facts
    layouts = facts.possible[weight]
    return REPLICATED in layouts and not _may_be_part(weight, inference) and not _is_in_expert(weight, inference)


def _may_be_part(weight: JointValue, inference: Inference) -> bool:
    facts = inference.facts
    if not any(layout.is_split for layout in facts.possible[weight]) or is_weight_of_product(weight):
        return False
    others = (own for reader in _forward_readers(weight) for own in reader.operands().values())
    has_own_weights = any(facts.is_differing_weight(own) and own.node.is_variable for own in inference.joints)
    return has_own_weights and not all(facts.possible[own] == {REPLICATED} for own in others)


def _is_in_expert(weight: JointValue, inference: Inference) -> bool:
    """Return whether what a weight computes goes into an all-to-all, and is computed from another one."""
    exchanges = [own for own in inference.joints if _is_all_to_all(own) and own.node.provenance.is_forward]
    readers = _forward_readers(weight)
    for dispatch, combine in itertools.pairwise(exchanges):
        between = set(intent.downstream(dispatch, lambda reader, _: not _is_all_to_all(reader)))
        if not between.isdisjoint(readers) and not between.isdisjoint(combine.operands().values()):
            return True
    return False


def _is_all_to_all(joint: JointValue) -> bool:
    collective = joint.node.traits.collective
    return collective is not None and (collective.equal_blocks or collective.count_ports is not None) and joint.is_float


def _sums_gradients(inference: Inference) -> bool:
    sums = (own for own in inference.joints if intent.is_sum(own, inference.facts))
    return sum(len(own.shape) > 0 for own in sums) > 1


def _has_split_layers(inference: Inference) -> bool:
    """Return whether the forward pass sums or gathers activations over the ranks."""
    facts = inference.facts
    first_backward = next((own.position for own in inference.joints if not own.node.provenance.is_forward), 0)
    collectives = (own for own in inference.joints if own.position < first_backward and facts.joins_axis(own))
    return any(own.is_float and len(own.shape) > 1 and own not in facts.from_weights for own in collectives)


def _forward_readers(weight: JointValue) -> list[JointValue]:
    """Return the nodes that compute with a weight, perhaps after a Transpose or a Cast."""
    copies = list(intent.downstream(weight, lambda reader, _: reader.node.traits.copies_input))
    return [own for copy in copies for own in copy.readers if own not in copies and own.node.provenance.is_forward]


def is_weight_of_product(weight: JointValue) -> bool:
    return len(weight.shape) > 1 and any(is_product(reader.node) for reader in _forward_readers(weight))


def _located(
    group: str, weights: Sequence[JointValue], members: Sequence[int], ranks: Sequence[RankGraph]
) -> LocatedFinding:
    names = name_some([repr(own.name) for own in weights], at_most=_MAX_NAMES_SHOWN)
    last = weights[-1]  # The backward pass reaches it first, so it is the nearest to the mistake.
    was_updated = ranks[members[0]].histories[last.name].updated is not None
    verb, own = ("is", "its gradient is") if len(weights) == 1 else ("are", "their gradients are")
    message = f"{names} {verb} equal on the ranks of {group!r}, but {own} not summed over them"
    evidence = [
        f"the ranks have the same {last.name!r} at its first use",
        "they have different values after an update" if was_updated else "they end with different gradients for it",
    ]
    found = finding("unsummed-gradient", message, dict.fromkeys(members, last.label), evidence=evidence)
    return LocatedFinding(found, tuple(value.node for value in last.values))

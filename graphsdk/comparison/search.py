"""Walking back from a wrong output to the node where the ranks first went wrong, and finding the cause."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from graphsdk.comparison import wrong_parts, wrong_settings, wrong_sums
from graphsdk.comparison.causes import Cause
from graphsdk.comparison.expected import rms
from graphsdk.comparison.inferred_causes import InferredCauses
from graphsdk.comparison.matches import Match, Matches, data_inputs, readable
from graphsdk.errors import name_ranks
from graphsdk.ir import Node, Value

# Each of these is tried at a node that has a right input. The more specific ones come first.
_EXPLANATIONS: Sequence[Callable[[Value, Matches], Cause | None]] = (
    wrong_settings.different_masks,
    wrong_sums.mean_of_means,
    wrong_settings.different_attribute,
    wrong_parts.fused_weight,
    wrong_sums.missing_all_reduce,
    wrong_sums.miscount,
)
# The numbers show these where a mistake takes effect, which may be long after it.
_CONSEQUENCES = ("partial-nonlinear", "partial-plus-whole", "counted-n-times", "wrong-factor")
_TOLD_BEST_BY_NUMBERS = ("already-reduced", "counted-n-times")


def find_cause(output: Value, matches: Matches, inferred: InferredCauses) -> Cause:
    """Return why an output is wrong.

    A value that is none of the reference's need not be wrong: the steps of a gather are not. So the first one for which
    a cause can be named is blamed, and only if there is none, the first that computes something from right data.
    """
    suspects = _suspects(output, matches)
    misplaced_heads = _first(wrong_parts.wrong_kv_head(value, matches) for value in suspects)
    for value in suspects:
        cause = _explained(value, matches, inferred)
        if cause is not None and cause.code in _CONSEQUENCES and inferred.at(value.node) is None:
            cause = _earlier_finding(value, matches, inferred) or cause
        if cause is not None:
            # Swapped shards of a key's weight are better told as the heads that they mix up.
            return misplaced_heads if misplaced_heads and cause.code == "swapped-shards" else cause
        if misplaced_heads and misplaced_heads.node is value.node:
            return misplaced_heads
    found = inferred.at(output.node) or _earlier_finding(output, matches, inferred)
    return found or wrong_sums.partial_output(output, matches) or _unexplained(suspects, output, matches)


def _earlier_finding(value: Value, matches: Matches, inferred: InferredCauses) -> Cause | None:
    """Return a finding behind a value. Its own node may look right, as a norm does on rows that are zero elsewhere."""
    return _first(inferred.at(node) for node in ancestors(value, matches) if node is not value.node)


def find_near_tie(outputs: Iterable[Value], matches: Matches) -> Cause | None:
    """Return the first choice behind these outputs that rounding has changed, if there is one."""
    return _first(wrong_settings.near_tie(node, matches) for output in outputs for node in ancestors(output, matches))


def _first(causes: Iterable[Cause | None]) -> Cause | None:
    return next((cause for cause in causes if cause is not None), None)


def ancestors(output: Value, matches: Matches) -> list[Node]:
    """Return the nodes that an output is computed from, in order."""
    needed = {output.node}
    for node in reversed(matches.graph.nodes):
        if node in needed:
            needed.update(value.node for value in node.operands)
    return [node for node in matches.graph.nodes if node in needed]


def _suspects(output: Value, matches: Matches) -> list[Value]:
    """Return the values that lead to the output and are none of the reference's, in order.

    One that leads only to right values is not to blame.
    """
    suspects = set()
    pending = [output]
    while pending:
        value = pending.pop()
        if value not in suspects and matches.first(value) is None:
            suspects.add(value)
            pending += [] if value.node.traits.reads_only_shape else readable(data_inputs(value.node).values())
    return [value for node in matches.graph.nodes for value in node.outputs if value in suspects]


def _explained(value: Value, matches: Matches, inferred: InferredCauses) -> Cause | None:
    node = value.node
    cause = inferred.at(node)
    if cause is not None and cause.code in _TOLD_BEST_BY_NUMBERS:
        in_numbers = wrong_sums.miscount(value, matches)
        return cause._replace(message=in_numbers.message, evidence=[cause.message]) if in_numbers else cause
    if cause is not None:
        return wrong_sums.mean_of_means(value, matches) or cause
    if matches.has_right_data(node):
        cause = _first(explain(value, matches) for explain in _EXPLANATIONS) or wrong_settings.near_tie(node, matches)
    if (
        cause is not None
        and cause.code == "different-attribute"
        and (in_numbers := wrong_sums.miscount(value, matches))
    ):
        return cause._replace(evidence=[in_numbers.message])
    return cause or wrong_parts.swapped_shards(value, matches) or wrong_parts.reordered_gather(value, matches)


def _unexplained(suspects: Sequence[Value], output: Value, matches: Matches) -> Cause:
    """Say what can be said of a wrong value that fits no known mistake."""
    # The other suspects only prepare constants, such as a bias that is scaled on purpose, or run on some ranks only.
    rank_count = len(matches.nodes(output.node))
    with_right_data = [
        value
        for value in suspects
        if matches.has_right_data(value.node) and len(matches.nodes(value.node)) >= rank_count
    ]
    computing = [
        value
        for value in with_right_data
        if matches.readers_in_reference(value.node) and not value.node.traits.copies_input
    ]
    value = next(iter(computing or with_right_data), output)
    node, arrays = value.node, matches.arrays(value)
    not_finite = [rank for rank, array in arrays.items() if not np.isfinite(array).all()]
    if not_finite:
        return Cause("not-finite", node, f"it holds inf or NaN on {name_ranks(not_finite)}")
    readers = [own for own in matches.readers_in_reference(node) if not own.traits.copies_input]
    if len(readers) == 1 and readers[0].op is not node.op and not node.traits.collective:
        return Cause("different-operator", node, f"the reference gives the same data to {readers[0].label}")
    candidates = [own for own in matches.candidates(value) if own.expected.from_feeds]
    of_readers = [own for own in candidates if own.expected.value and own.expected.value.node in readers]
    if not candidates:
        shape = next(iter(arrays.values())).shape
        return Cause("unexplained", node, f"its shape {list(shape)} fits no value of the reference")
    combination, expected = min(of_readers or candidates, key=_relative_error)
    relation = "has the same data as, but is not," if of_readers else "is nearest to"
    message = (
        f"{combination.how.value}, it {relation} the reference's {expected.label}, with an rms error of "
        f"{combination.rms_error(expected):.1e} where rounding explains {expected.rms_rounding:.1e}"
    )
    return Cause("unexplained", node, message + _describe_weights(node, matches))


def _relative_error(candidate: Match) -> float:
    return candidate.combination.rms_error(candidate.expected) / (rms(candidate.expected.exact) or 1)


def _describe_weights(node: Node, matches: Matches) -> str:
    """Name the matrices that a node reads. In a deep model, only they tell in which layer the node is."""
    weights = [value for value in node.operands if value.node.is_constant or value.node.is_variable]
    matrices = [value for value in weights if len(value.type.sizes) > 1]
    if not matrices:
        return ""
    names = " and ".join(repr(value.node.name) for value in matrices)
    are_wrong = all(value in readable(matrices) and matches.first(value) is None for value in matrices)
    return f"; it reads {names}" + (
        ", which the ranks' parts of it do not make up in the reference" if are_wrong else ""
    )

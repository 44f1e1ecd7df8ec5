"""Walking back from a wrong output to the node where the ranks first went wrong, and finding the cause."""

from collections.abc import Callable, Iterable, Sequence

from graphsdk.comparison import wrong_parts, wrong_settings, wrong_sums
from graphsdk.comparison.causes import RootCause
from graphsdk.comparison.inferred_causes import InferredCauses
from graphsdk.comparison.matches import Matches, data_inputs, readable
from graphsdk.comparison.near_ties import near_tie
from graphsdk.comparison.unexplained import unexplained
from graphsdk.comparison.wrong_heads import wrong_kv_head
from graphsdk.ir import Node, Value

# Each of these is tried at a node that has a right input. The more specific ones come first.
_EXPLANATIONS: Sequence[Callable[[Value, Matches], RootCause | None]] = (
    wrong_settings.different_masks,
    wrong_sums.mean_of_means,
    wrong_settings.different_attribute,
    wrong_parts.fused_weight,
    wrong_sums.missing_all_reduce,
    wrong_sums.miscount,
)
# The numbers show these where a mistake takes effect, which may be long after it.
_CONSEQUENCES = ("partial-nonlinear", "partial-plus-whole", "counted-n-times", "wrong-factor")
# If the node of one of these findings gives the reference's value, it was meant to be that way.
_PLAIN_AT_THEIR_NODE = ("split-dimension", "split-mismatch", "dropout-differs", "dropout-repeats")
# For these, the best evidence is by how much the value is too large.
_SHOWN_IN_NUMBERS = ("already-reduced", "counted-n-times", "different-attribute")


def find_cause(output: Value, matches: Matches, inferred: InferredCauses) -> RootCause:
    """Return why an output is wrong.

    A value that is none of the reference's need not be wrong: the steps of a gather are not. So the first one for which
    a cause can be named is blamed, and only if there is none, the first that computes something from right data.
    """
    suspects = _suspects(output, matches)
    misplaced_heads = _first(wrong_kv_head(value, matches) for value in suspects)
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
    in_numbers = wrong_sums.partial_output(output, matches)
    if found and in_numbers and found.code == "unsummed-gradient":
        # The checker goes by equal values alone. The numbers show that the gradient is partial, and over which group.
        return found._replace(remedy=in_numbers.remedy, evidence=[f"at {output.node.label}, {in_numbers.message}"])
    return (
        found
        or in_numbers
        or wrong_parts.reordered_gather(suspects, matches)
        or wrong_parts.unmasked_lookup(suspects, matches)
        or unexplained(suspects, output, matches)
    )


def _earlier_finding(value: Value, matches: Matches, inferred: InferredCauses) -> RootCause | None:
    """Return a finding behind a value. Its own node may look right, as a norm does on rows that one rank holds."""
    for node in _ancestors(value, matches):
        cause = inferred.at(node) if node is not value.node else None
        match = matches.first(node.outputs[0]) if cause else None
        is_meant = cause and cause.code in _PLAIN_AT_THEIR_NODE and match and not match.how.is_partial
        if cause and not is_meant:
            return cause
    return None


def wrongly_received(value: Value, matches: Matches) -> Node | None:
    """Return a node that receives a value which is already wrong, and from which this one is computed."""
    return next((own.node for own in _suspects(value, matches) if own.node.direction == "receive"), None)


def find_near_tie(outputs: Iterable[Value], matches: Matches) -> RootCause | None:
    """Return the first choice behind these outputs that rounding has changed, if there is one."""
    return _first(near_tie(node, matches) for output in outputs for node in _ancestors(output, matches))


def _first(causes: Iterable[RootCause | None]) -> RootCause | None:
    return next((cause for cause in causes if cause is not None), None)


def _ancestors(output: Value, matches: Matches) -> list[Node]:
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


def _explained(value: Value, matches: Matches, inferred: InferredCauses) -> RootCause | None:
    node = value.node
    cause = inferred.at(node)
    if cause is not None:
        cause = wrong_sums.mean_of_means(value, matches) or cause
    elif matches.has_right_data(node):
        cause = _first(explain(value, matches) for explain in _EXPLANATIONS) or near_tie(node, matches)
    if cause is None:
        return wrong_parts.swapped_shards(value, matches)
    in_numbers = wrong_sums.miscount(value, matches) if cause.code in _SHOWN_IN_NUMBERS else None
    if in_numbers is None or in_numbers.message == cause.message:
        return cause
    return cause._replace(evidence=[in_numbers.message])

"""What can still be said of a wrong value that fits no known mistake."""

from collections.abc import Sequence

import numpy as np

from graphsdk.comparison.causes import RootCause
from graphsdk.comparison.expected import rms
from graphsdk.comparison.matches import Match, Matches, readable
from graphsdk.errors import name_ranks
from graphsdk.ir import Node, Value, dtypes


def unexplained(suspects: Sequence[Value], output: Value, matches: Matches) -> RootCause:
    """Blame the first suspect that computes something from right data, or else the output."""
    value = _first_to_compute(suspects, len(matches.nodes(output.node)), matches) or output
    node, arrays = value.node, matches.arrays(value)
    not_finite = [rank for rank, array in arrays.items() if not np.isfinite(array).all()]
    if not_finite:
        return RootCause("not-finite", node, f"it holds inf or NaN on {name_ranks(not_finite)}")
    readers = [own for own in matches.readers_in_reference(node) if not own.traits.copies_input]
    only_moves = node.traits.collective or node.traits.copies_input
    if len(readers) == 1 and readers[0].op is not node.op and not only_moves:
        return RootCause("different-operator", node, f"the reference gives the same data to {readers[0].label}")
    candidates = [own for own in matches.candidates(value) if own.expected.from_feeds]
    if not candidates:
        shape = next(iter(arrays.values())).shape
        return RootCause("unexplained", node, f"its shape {list(shape)} fits no value of the reference")
    of_readers = [own for own in candidates if own.expected.value and own.expected.value.node in readers]
    combination, expected = min(of_readers or candidates, key=_relative_error)
    if of_readers:
        message = f"it reads the same data as the reference's {expected.label}, but differs from it"
    else:
        message = f"{combination.how.value}, it is nearest to the reference's {expected.label}"
    message += f", with an rms error of {combination.rms_error(expected):.1e}"
    message += f" where rounding explains {expected.rms_rounding:.1e}"
    return _with_weights(RootCause("unexplained", node, message), matches)


def _first_to_compute(suspects: Sequence[Value], rank_count: int, matches: Matches) -> Value | None:
    """Other suspects only prepare constants, such as a bias that is scaled on purpose, or run on some ranks only."""
    on_all_ranks = [own for own in suspects if len(matches.nodes(own.node)) >= rank_count]
    with_right_data = [own for own in on_all_ranks if matches.has_right_data(own.node)]
    computing = [own for own in with_right_data if not own.node.traits.copies_input]
    as_the_reference_does = [own for own in computing if matches.readers_in_reference(own.node)]
    return next(iter(as_the_reference_does or with_right_data), None)


def _relative_error(candidate: Match) -> float:
    return candidate.combination.rms_error(candidate.expected) / (rms(candidate.expected.exact) or 1)


def _with_weights(cause: RootCause, matches: Matches) -> RootCause:
    """Name the weights that the node reads. In a deep model, only they tell in which layer it is."""
    weights = _weights_of(cause.node)
    if not weights:
        return cause
    message = f"{cause.message}; it reads {' and '.join(repr(own.node.name) for own in weights)}"
    wrong = [own.node.name for own in readable(weights) if matches.first(own) is None]
    if not wrong:
        return cause._replace(message=message)
    evidence = [f"the ranks' {wrong[0]!r} is no weight of the reference, neither whole nor put together"]
    return RootCause("wrong-weight", cause.node, message, f"check which part of {wrong[0]!r} each rank loads", evidence)


def _weights_of(node: Node) -> list[Value]:
    """Return the node's matrices, and its vectors of floats. Other constants are settings, such as axes or a scale."""
    stored = [value for value in node.operands if value.node.is_constant or value.node.is_variable]
    return [
        value
        for value in stored
        if len(value.type.sizes) > 1 or (value.type.dtype in dtypes.FLOATS and value.type.sizes not in ((), (1,)))
    ]

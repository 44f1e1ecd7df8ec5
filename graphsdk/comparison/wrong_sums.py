"""Causes that show in a sum's numbers: a missing all-reduce, a factor, a term counted too often, a mean of means."""

from collections.abc import Mapping

import numpy as np

from graphsdk.analysis.communication import reduction_of
from graphsdk.analysis.labels import labels_of
from graphsdk.analysis.linearity import first_input, is_division, is_product, linear_inputs
from graphsdk.comparison.causes import RootCause
from graphsdk.comparison.combinations import Combination, Combined
from graphsdk.comparison.expected import Expected, rms
from graphsdk.comparison.matches import Match, Matches, data_inputs
from graphsdk.ir import Node, Value
from graphsdk.ir.dtypes import Array

# With fewer elements, some factor would fit by chance.
_MIN_ELEMENTS_FOR_ANY_FACTOR = 8


def missing_all_reduce(value: Value, matches: Matches) -> RootCause | None:
    """Return the cause if a node needs the whole of an input that the ranks hold terms of."""
    node = value.node
    for index, operand in data_inputs(node).items():
        match = matches.first(operand)
        if match is None or match.how is not Combined.SUMMED or operand.node not in matches.from_feeds:
            continue
        later = _next_sum(value, matches)
        is_linear = any(index in indexes for indexes in linear_inputs(value))
        is_term = is_linear and bool(node.traits.addends)
        if node.traits.collective or (is_linear and (later is not None or not is_term)):
            continue
        if later is None and (divided := _divided_by_rank_count(operand, matches)):
            return divided
        code = "partial-plus-whole" if is_term else "partial-nonlinear"
        message = f"its input {operand.node.label} is only a partial sum of the reference's {match.expected.label}"
        if later is not None:
            return RootCause(code, node, message, f"move {later.name} up, so that it reduces {operand.node.name}")
        remedy = f"all-reduce {operand.node.name} over {match.combination.group!r}"
        return RootCause(code, node, f"{message}; an all-reduce is missing before this node", remedy)
    return None


def _divided_by_rank_count(value: Value, matches: Matches) -> RootCause | None:
    """Return the cause if the ranks' arrays add up to the reference's only because each is the same fraction of it."""
    match = matches.first(value)
    first, *others = matches.arrays(value).values()
    if match is None or match.how is not Combined.SUMMED or not all(np.array_equal(first, own) for own in others):
        return None
    for operand in data_inputs(value.node).values():
        if operand.node in matches.from_feeds and (earlier := _divided_by_rank_count(operand, matches)):
            return earlier
    return _wrong_factor(value.node, "it", 1 / (len(others) + 1), match.expected)


def _wrong_factor(node: Node, subject: str, factor: float, expected: Expected) -> RootCause:
    message = f"{subject} is exactly {factor:g} times the reference's {expected.label}"
    remedy = f"multiply it by {1 / factor:g}, or mend what scales it, such as a sum taken for a mean or the reverse"
    return RootCause("wrong-factor", node, message, remedy)


def _next_sum(start: Value, matches: Matches) -> Node | None:
    """Return a collective that sums what is computed from a value before the next product, if there is one."""
    pending, seen = [start.node], set()
    while pending:
        node = pending.pop()
        if reduction_of(node) == "sum" and node.traits.collective:
            return node
        if node not in seen and not node.traits.collective:
            seen.add(node)
            readers = (reader for value in node.outputs for reader in matches.graph.users[value] if reader)
            pending += [reader for reader in readers if not is_product(reader)]
    return None


def partial_output(output: Value, matches: Matches) -> RootCause | None:
    """Return the cause if the ranks' outputs add up to a value of the reference."""
    match = matches.first(output)
    if match is None or match.how is not Combined.SUMMED:
        return None
    if divided := _divided_by_rank_count(output, matches):
        return divided
    node, group = output.node, match.combination.group
    message = f"it is only a partial sum of the reference's {match.expected.label}"
    if node.traits.collective:
        return RootCause("partial-output", node, message, f"reduce over the ranks of {group!r} too")
    remedy = f"all-reduce {node.name} over {group!r}"
    if not node.provenance.is_forward:
        remedy += "; if it is the gradient of a variable that the ranks share, create that with replicated=True"
    return RootCause("partial-output", node, f"{message}; an all-reduce is missing", remedy)


def miscount(value: Value, matches: Matches) -> RootCause | None:
    """Return the cause if a value is one of the reference's times a factor, or with extra copies of an input."""
    node = value.node
    addends = {}
    for operand in data_inputs(node).values() if node.traits.addends else ():
        match = matches.first(operand)
        if match is not None and match.how is Combined.WHOLE:
            addends[_before_casts(operand).name] = match.combination.arrays[0]
    for candidate in matches.candidates(value):
        combination, expected = candidate
        is_plain = candidate.how in (Combined.WHOLE, Combined.CONCATENATED, Combined.SUMMED)
        if not is_plain or not expected.from_feeds or not rms(expected.exact) or not expected.is_distinctive():
            continue
        subject = "it" if candidate.how is Combined.WHOLE else f"{candidate.how.value} over the ranks, it"
        factor = _factor(candidate, matches)
        if factor is not None:
            return _wrong_factor(node, subject, factor, expected)
        extras = _extra_copies(combination, expected, matches.tolerance, addends)
        if extras is not None:
            reference = f"the reference's {expected.label}"
            message = f"{subject} is {reference} with {extras[0]} counted {extras[1] + 1:g} times, not once"
            return RootCause("counted-n-times", node, message, f"add {extras[0]} once, after the sum over the ranks")
    return None


def _factor(candidate: Match, matches: Matches) -> float | None:
    combination, expected = candidate
    best_fit = float(np.vdot(combination.arrays[0], expected.exact) / np.vdot(expected.exact, expected.exact))
    if not best_fit or not np.isfinite(best_fit):
        return None
    sizes = matches.group_sizes()
    factors = [own for size in sizes for own in (size, 1 / size)]
    if expected.exact.size >= _MIN_ELEMENTS_FOR_ANY_FACTOR and candidate.how is not Combined.SUMMED:
        factors += [np.round(best_fit), 1 / np.round(1 / best_fit), float(f"{best_fit:.2g}"), best_fit]
    for factor in factors:
        if 0 < abs(factor) < np.inf and abs(factor - 1) > 1e-3 and abs(factor / best_fit - 1) < 0.1:
            unscaled = combination._replace(arrays=[array / factor for array in combination.arrays])
            if unscaled.matches(expected, matches.tolerance):
                return float(factor)
    return None


def _extra_copies(
    combination: Combination, expected: Expected, tolerance: float, addends: Mapping[str, Array]
) -> tuple[str, float] | None:
    """Return an addend's name and how many times too often it is counted, if that explains the whole error."""
    array = combination.arrays[0]
    for name, addend in addends.items():
        trailing_sizes = zip(reversed(addend.shape), reversed(array.shape), strict=False)
        can_broadcast = addend.ndim <= array.ndim and all(own in (1, size) for own, size in trailing_sizes)
        if not can_broadcast or array.size == 1:
            continue
        broadcast = np.broadcast_to(addend, array.shape)
        extra = np.round(np.vdot(expected.error(array), broadcast) / np.vdot(broadcast, broadcast))
        if 0 < extra < np.inf and expected.accepts(array - extra * broadcast, tolerance):
            return name, float(extra)
    return None


def _before_casts(value: Value) -> Node:
    """Return the node that made a value, looking through nodes such as Cast and Identity that only pass it on."""
    node = value.node
    while node.traits.elementwise and node.traits.copies_input:
        node = first_input(node).node
    return node


def mean_of_means(value: Value, matches: Matches) -> RootCause | None:
    """Return the cause if the ranks each take a mean over another number of elements, and then count them alike."""
    node = value.node
    counts = _counts_of_mean(node, matches) if node.traits.averages else _counts_of_quotient(node, matches)
    total = _next_sum(value, matches) if counts and len(set(counts)) > 1 else None
    if total is None or not counts or not _is_weighted_alike(value, first_input(total), matches):
        return None
    listed = ", ".join(f"{count:g}" for count in counts)
    message = f"it is each rank's own mean, over {listed} elements, and {total.name} counts those means alike"
    return RootCause("mean-of-means", node, message, "all-reduce the sums and the counts, and divide only then")


def _counts_of_mean(node: Node, matches: Matches) -> list[float] | None:
    operand = first_input(node)
    reduced_dims = [label.inputs[0] for label in labels_of(node) if label.reduction]
    arrays = matches.arrays(operand)
    counts = [float(np.prod([array.shape[dim] for dim in reduced_dims])) for array in arrays.values()]
    return counts if matches.first(operand) else None


def _counts_of_quotient(node: Node, matches: Matches) -> list[float] | None:
    """Return each rank's count, if the node divides its own sum by its own count, as a loss with padding does."""
    match = matches.first(node.input("x1")) if is_division(node) else None
    if match is None or match.how is not Combined.SUMMED or match.expected.value is None:
        return None
    own_counts = list(matches.arrays(node.input("x2")).values())
    divisions = [own for own in matches.reference.users[match.expected.value] if own and is_division(own)]
    whole_counts = [matches.expected[own.input("x2")].exact for own in divisions]
    if any(own.size != 1 for own in (*own_counts, *whole_counts)):
        return None
    counts = [float(own.item()) for own in own_counts]
    # On a mesh, several ranks have each count.
    totals = [whole.item() * copies for whole in whole_counts for copies in {1, *matches.group_sizes()}]
    return counts if np.isclose(sum(counts), totals).any() else None


def _is_weighted_alike(mean: Value, term: Value, matches: Matches) -> bool:
    """Return whether what the ranks bring to a sum is their means times one factor."""
    means, terms = matches.arrays(mean), matches.arrays(term)
    if means.keys() != terms.keys() or any(means[rank].size != terms[rank].size for rank in means):
        return False
    factors = [rms(terms[rank].astype(np.float64)) / (rms(means[rank].astype(np.float64)) or 1) for rank in means]
    return bool(np.allclose(factors, factors[0], rtol=1e-3))

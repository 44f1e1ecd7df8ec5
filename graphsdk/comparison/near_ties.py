"""Choices, such as a router's, that rounding makes otherwise on the ranks than on one device."""

import numpy as np

from graphsdk.comparison.causes import RootCause
from graphsdk.comparison.combinations import Combination, Combined
from graphsdk.comparison.matches import Matches, data_inputs
from graphsdk.comparison.wrong_settings import different_settings
from graphsdk.ir import Node, dtypes
from graphsdk.ir.dtypes import Array

_REMEDY = "the split is not at fault; compute the scores, and the sum before them, in float32 to make this rarer"


def chooses(node: Node) -> bool:
    """Return whether a node picks indices by comparing floats, as a router or an argmax does."""
    scores = next(iter(data_inputs(node).values()), None)
    gives_indices = any(type.dtype in dtypes.INDICES for type in node.types) and not node.traits.reads_only_shape
    return gives_indices and scores is not None and scores.type.dtype in dtypes.FLOATS and not node.traits.elementwise


def near_tie(node: Node, matches: Matches) -> RootCause | None:
    """Return the cause if a node chooses otherwise than on one device, from scores that differ only by rounding."""
    if not chooses(node):
        return None
    indices = next(value for value in node.outputs if value.type.dtype in dtypes.INDICES)
    scores = next(iter(data_inputs(node).values()))
    for reference in matches.readers_in_reference(node):
        if reference.op is not node.op or different_settings(node, reference, matches):
            continue
        match = next((own for own in matches.all(scores) if own.expected.value in reference.inputs), None)
        chosen = match and _whole_choice(list(matches.arrays(indices).values()), match.combination)
        right = matches.expected[reference.outputs[indices.index]].rounded
        if match is None or chosen is None or right is None:
            continue
        if chosen.shape == right.shape and (chosen != right).any():
            return _describe(node, chosen, right, match.expected.exact)
    return None


def _whole_choice(choices: list[Array], scores: Combination) -> Array | None:
    """Put the ranks' choices together as their scores are, unless those are split along the dimension of the choice."""
    if scores.how is Combined.WHOLE:
        return choices[0]
    is_split_by_rows = scores.how is Combined.CONCATENATED and scores.dim < len(scores.shape) - 1
    if not is_split_by_rows or scores.dim >= choices[0].ndim:
        return None
    copies = len(choices) // len(scores.parts)  # On a mesh, neighbouring ranks hold the same rows.
    return np.concatenate(choices[::copies], scores.dim)


def _describe(node: Node, chosen: Array, right: Array, scores: Array) -> RootCause:
    differs = chosen != right
    place = tuple(int(index) for index in np.argwhere(differs)[0])
    own_choice, right_choice = int(chosen[place]), int(right[place])
    changed_rows = differs.any(-1) if chosen.ndim == scores.ndim else differs
    message = (
        "rounding broke a near-tie the other way than on one device, which changed the choice in "
        f"{changed_rows.sum()} of {changed_rows.size} rows"
    )
    evidence = [f"at {list(place)} the ranks choose {own_choice}, and the reference {right_choice}"]
    row = place[: scores.ndim - 1]
    if chosen.shape[: len(row)] == scores.shape[:-1] and max(own_choice, right_choice) < scores.shape[-1]:
        evidence.append(f"their scores are {scores[row][own_choice]:.6g} and {scores[row][right_choice]:.6g}")
    return RootCause("near-tie", node, message, _REMEDY, evidence)

"""Reading format versions 1 and 2, which kept a node's provenance and placement among its annotations."""

import re
from typing import Any

from graphsdk.errors import RuleError
from graphsdk.formats import node_records
from graphsdk.ir import Node, Placement, SplitDimension, dtypes
from graphsdk.ir.provenance import FROM_USER

# These are all the annotations that the releases with those versions wrote. Any other one is the user's own.
_FIELD_OF_ANNOTATION = {
    "_gradient_of": "gradient_of",
    "_update": "update_of",
    "_moves": "only_moves",
    "_share": "mean_share",
    "_reuses_input": "reuses_input",
}
_PLACEMENT_ANNOTATION = "_split"
_SPLIT_PHRASE = re.compile(r"dimension ([0-9]{1,2}), ([0-9]{1,18}):([0-9]{1,18}) of ([0-9]{1,18})")


def would_be_misread(node: Node) -> bool:
    """Whether the user gave the node an annotation that, in a file of version 1 or 2, is taken for a record."""
    return any(name in _FIELD_OF_ANNOTATION or name == _PLACEMENT_ANNOTATION for name in node.annotations)


def migrate(node: Node) -> None:
    """Move what graphsdk wrote among the annotations of a node that was just read to its typed fields.

    An annotation stays if it has such a name, but a value that graphsdk cannot have meant for this node.
    """
    if not would_be_misread(node):
        return
    kept = {}
    for name, value in node.annotations.items():
        if name == _PLACEMENT_ANNOTATION:
            node.placement = _placement_in(value, node)
            is_migrated = node.placement is not None
        else:
            is_migrated = name in _FIELD_OF_ANNOTATION and _try_to_set(node, _FIELD_OF_ANNOTATION[name], value)
        if not is_migrated:
            kept[name] = value
    node.annotations = kept


def _try_to_set(node: Node, field: str, value: Any) -> bool:
    """Set one field of the node's provenance if the value fits it, and return whether it does."""
    before = node.provenance
    try:
        node.provenance = node_records.provenance_from_json(node_records.provenance_to_json(before) | {field: value})
    except RuleError:
        return False
    if field in node_records.misplaced_fields(node) or getattr(node.provenance, field) == getattr(FROM_USER, field):
        node.provenance = before
        return False
    return True


def _placement_in(sentence: Any, node: Node) -> Placement | None:
    """Return the placement in a sentence such as "dimension 1, 0:4 of 8", or None if it does not fit the node."""
    if not isinstance(sentence, str):
        return None
    splits = []
    for phrase in sentence.split("; "):
        match = _SPLIT_PHRASE.fullmatch(phrase)
        if match is None:
            return None
        dim, start, stop, whole_size = map(int, match.groups())
        if not start <= stop <= whole_size:
            return None
        splits.append(SplitDimension(dim, whole_size, ((start, stop),)))

    placement = Placement(tuple(splits))
    if node_records.placement_fits(placement, node):
        return placement
    # `quantize` transposed some matrices, and left their sentence as it was.
    if node.is_constant and node.type.dtype in dtypes.BLOCKS:
        transposed = placement.transposed()
        if node_records.placement_fits(transposed, node):
            return transposed
    return None

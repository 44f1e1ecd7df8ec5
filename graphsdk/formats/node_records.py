"""A node's provenance and placement as JSON, and as the annotations that held them in format versions 1 and 2."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from graphsdk.builder.attributes import to_bool, to_int, to_ints, to_text
from graphsdk.errors import RuleError, require
from graphsdk.ir import Node, Placement, Provenance, SplitDimension
from graphsdk.ir.provenance import FROM_USER


def _to_texts(value: Any) -> tuple[str, ...]:
    require(isinstance(value, list | tuple), f"must be a list of names; got {value!r:.60}")
    return tuple(map(to_text, value))


def _to_fraction(value: Any) -> tuple[int, ...]:
    numbers = to_ints(value)
    require(len(numbers) == 2 and min(numbers) > 0, f"must be two positive integers; got {value!r:.60}")
    return numbers


_PROVENANCE_FIELDS: dict[str, Callable[[Any], Any]] = {
    "gradient_of": to_text,
    "update_of": to_text,
    "gradient_groups": _to_texts,
    "tied_variable": to_text,
    "state_of": to_text,
    "only_moves": to_bool,
    "mean_share": _to_fraction,
    "has_chosen_stream": to_bool,
    "reuses_input": to_int,
}
_FIELD_OF_OLD_ANNOTATION = {
    "_gradient_of": "gradient_of",
    "_update": "update_of",
    "_gradient_shared_in": "gradient_groups",
    "_tied": "tied_variable",
    "_state_of": "state_of",
    "_moves": "only_moves",
    "_share": "mean_share",
    "_chosen_stream": "has_chosen_stream",
    "_reuses_input": "reuses_input",
}
_OLD_PLACEMENT_ANNOTATION = "_split"
_OLD_SPLIT = re.compile(r"dimension ([0-9]{1,2}), ([0-9]{1,18}):([0-9]{1,18}) of ([0-9]{1,18})")


def provenance_to_json(provenance: Provenance) -> dict[str, Any]:
    """Return the fields that are set."""
    return {name: value for name, value in provenance._asdict().items() if value != Provenance._field_defaults[name]}


def provenance_from_json(fields: Mapping[str, Any]) -> Provenance:
    if not fields:
        return FROM_USER
    converted = {}
    for name, value in fields.items():
        require(name in _PROVENANCE_FIELDS, f"its provenance has the field {name!r:.60}; a newer graphsdk may know it")
        try:
            converted[name] = _PROVENANCE_FIELDS[name](value)
        except RuleError as error:
            raise RuleError(f"in its provenance, {name} {error}") from None
    return Provenance(**converted)


def placement_to_json(placement: Placement | None) -> list[dict[str, Any]]:
    return [split._asdict() for split in placement.splits] if placement else []


def placement_from_json(splits: list[Any]) -> Placement | None:
    return Placement(tuple(map(_split_from_json, splits))) if splits else None


def _split_from_json(fields: Any) -> SplitDimension:
    match fields:
        case {"dim": int(dim), "whole_size": int(size), "segments": [*segments], **others} if not others:
            bounds = [to_ints(segment) for segment in segments]
            if all(len(pair) == 2 and 0 <= pair[0] <= pair[1] <= size for pair in bounds):
                return SplitDimension(dim, size, tuple((start, stop) for start, stop in bounds))
    raise RuleError(f"its placement is damaged: {fields!r:.80}")


def check_placement(node: Node) -> None:
    """Check that a stored placement describes the weight that the node holds."""
    if node.placement is None:
        return
    require(node.is_constant or node.is_variable, "it has a placement, but it is no weight")
    sizes = dict(enumerate(node.type.sizes))
    for split in node.placement.splits:
        require(sizes.pop(split.dim, None) == split.local_size, f"its placement ({split}) does not fit {node.type}")


def needs_records(node: Node) -> bool:
    """Whether a file of version 1 or 2 could not hold the node, or would be read as meaning something else."""
    has_old_name = any(
        name in _FIELD_OF_OLD_ANNOTATION or name == _OLD_PLACEMENT_ANNOTATION for name in node.annotations
    )
    return has_old_name or node.placement is not None or node.provenance != FROM_USER


def migrate_annotations(node: Node) -> None:
    """Move what graphsdk wrote among the annotations of a node from an older file to its typed fields.

    An annotation that has such a name but not such a value was the user's own, and stays.
    """
    annotations = dict(node.annotations)
    fields = {}
    for name, value in node.annotations.items():
        if field := _FIELD_OF_OLD_ANNOTATION.get(name):
            try:
                fields[field] = _PROVENANCE_FIELDS[field](value)
            except RuleError:
                continue
            del annotations[name]
    node.provenance = Provenance(**fields)

    sentence = annotations.get(_OLD_PLACEMENT_ANNOTATION)
    matches = [_OLD_SPLIT.fullmatch(part) for part in sentence.split("; ")] if isinstance(sentence, str) else [None]
    if all(matches):
        numbers = [tuple(map(int, match.groups())) for match in matches if match]
        node.placement = Placement(
            tuple(SplitDimension(dim, size, ((start, stop),)) for dim, start, stop, size in numbers)
        )
        try:
            check_placement(node)
        except RuleError:  # A later transform left the sentence on a node that it no longer describes.
            node.placement = None
        else:
            del annotations[_OLD_PLACEMENT_ANNOTATION]
    node.annotations = annotations

"""A node's records, which are its provenance and its placement: their JSON form, and whether they fit the node."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from graphsdk.analysis.linearity import is_addition
from graphsdk.builder.attributes import to_int, to_text
from graphsdk.errors import RuleError, require
from graphsdk.ir import Node, Placement, Provenance, SplitDimension, dtypes
from graphsdk.ir.layout import Declaration, DeclaredLayout, to_declared_layout
from graphsdk.ir.placement import Segment
from graphsdk.ir.provenance import FROM_USER
from graphsdk.transforms.fixed_point.accumulators import can_be_move, is_weighted_mean


def _to_flag(value: Any) -> bool:
    require(isinstance(value, bool), f"must be true or false; got {value!r:.60}")
    return bool(value)


def _to_names(value: Any) -> tuple[str, ...]:
    require(isinstance(value, list | tuple), f"must be a list of names; got {value!r:.60}")
    return tuple(map(to_text, value))


def _to_pair(value: Any) -> tuple[int, int]:
    require(isinstance(value, list | tuple) and len(value) == 2, f"must be two integers; got {value!r:.60}")
    return to_int(value[0]), to_int(value[1])


def _to_share(value: Any) -> tuple[int, int]:
    numerator, denominator = _to_pair(value)
    require(0 < numerator <= denominator, f"must be a fraction above 0 and at most 1; got {value!r:.60}")
    return numerator, denominator


def _to_declaration(value: Any) -> Declaration:
    are_pairs = isinstance(value, list | tuple) and all(
        isinstance(own, list | tuple) and len(own) == 2 for own in value
    )
    require(are_pairs, f"must be pairs of a group and a layout; got {value!r:.60}")
    return tuple((to_text(group), to_declared_layout(layout)) for group, layout in value)


_FIELD_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "gradient_of": to_text,
    "update_of": to_text,
    "gradient_groups": _to_names,
    "tied_variable": to_text,
    "state_of": to_text,
    "only_moves": _to_flag,
    "is_parameter": _to_flag,
    "mean_share": _to_share,
    "adds_parts": _to_flag,
    "has_chosen_stream": _to_flag,
    "reuses_input": to_int,
    "declared_layouts": _to_declaration,
    "ignored_findings": _to_names,
}


def provenance_to_json(provenance: Provenance) -> dict[str, Any]:
    """Return the fields that are set."""
    if provenance == FROM_USER:
        return {}
    return {name: value for name, value in provenance._asdict().items() if value != getattr(FROM_USER, name)}


def provenance_from_json(fields: Mapping[str, Any]) -> Provenance:
    """Return the provenance with these fields, after checking their names and types."""
    if not fields:
        return FROM_USER
    converted = {}
    for name, value in fields.items():
        require(name in _FIELD_CONVERTERS, f"its provenance has the field {name!r:.60}; a newer graphsdk may know it")
        try:
            converted[name] = _FIELD_CONVERTERS[name](value)
        except RuleError as error:
            raise RuleError(f"in its provenance, {name} {error}") from None
    return Provenance(**converted)


def misplaced_fields(node: Node) -> dict[str, str]:
    """Return each field of the node's provenance that cannot be true of that node, with the reason."""
    provenance = node.provenance
    if provenance == FROM_USER:
        return {}
    misplaced = {}
    # `shard` also marks the constants and sizes that it adds, and `fixed_point` hands the marks on to integer nodes.
    # Only those on nodes that compute floats have an effect.
    computes_floats = not node.is_constant and any(type.dtype in dtypes.FLOATS for type in node.types)
    if provenance.mean_share is not None and computes_floats and not is_weighted_mean(node):
        misplaced["mean_share"] = "belongs on a Mul whose first input is a mean"
    if provenance.only_moves and computes_floats and not can_be_move(node):
        misplaced["only_moves"] = "belongs on a node that slices, joins, reshapes, gathers or casts"
    if provenance.adds_parts and computes_floats and not is_addition(node):
        misplaced["adds_parts"] = "belongs on an Add"
    if provenance.gradient_groups is not None and not node.is_variable:
        misplaced["gradient_groups"] = "belongs on a variable"
    if provenance.is_parameter and not (node.is_constant or node.is_variable):
        misplaced["is_parameter"] = "belongs on a Const or a Variable"
    if provenance.reuses_input is not None and provenance.reuses_input not in range(len(node.inputs)):
        misplaced["reuses_input"] = "must be the index of one of its inputs"
    if not all(_can_have_layout(node, layout) for _, layout in provenance.declared_layouts):
        misplaced["declared_layouts"] = "belongs on an input, a weight or an Identity that has those dimensions"
    return misplaced


def _can_have_layout(node: Node, layout: DeclaredLayout) -> bool:
    passes_value_on = node.traits.elementwise and node.traits.copies_input
    if not (node.is_input or node.is_constant or node.is_variable or passes_value_on):
        return False
    return isinstance(layout, str) or layout in range(len(node.type.shape or ()))


def storable_provenance(node: Node) -> dict[str, Any]:
    """Return the JSON fields for a file, without any that a transform carried over to a node that they do not fit."""
    misplaced = misplaced_fields(node)
    return {name: value for name, value in provenance_to_json(node.provenance).items() if name not in misplaced}


def placement_to_json(placement: Placement | None) -> list[dict[str, Any]]:
    return [split._asdict() for split in placement.splits] if placement else []


def placement_from_json(splits: list[Any]) -> Placement | None:
    """Return the placement with these split dimensions, or None if there are none."""
    try:
        return Placement(tuple(map(_split_from_json, splits))) if splits else None
    except RuleError:
        raise RuleError(f"its placement is damaged: {splits!r:.120}") from None


def _split_from_json(fields: Any) -> SplitDimension:
    require(isinstance(fields, dict) and fields.keys() == set(SplitDimension._fields), "has other keys")
    require(isinstance(fields["segments"], list | tuple), "has no list of segments")
    split = SplitDimension(
        to_int(fields["dim"]), to_int(fields["whole_size"]), tuple(map(_to_pair, fields["segments"]))
    )
    require(_are_disjoint_parts(split.segments, split.whole_size), "has impossible segments")
    return split


def _are_disjoint_parts(segments: tuple[Segment, ...], whole_size: int) -> bool:
    """Whether the segments all lie within a dimension of this size, and none overlaps another."""
    bounds = [0, *itertools.chain.from_iterable(sorted(segments)), whole_size]
    return bounds == sorted(bounds)


def placement_fits(placement: Placement, node: Node) -> bool:
    """Whether the node is a weight that has the sizes of the part that the placement describes."""
    if not (node.is_constant or node.is_variable):
        return False
    unsplit_sizes = dict(enumerate(node.type.sizes))  # Each is taken out when used, so no dimension can come twice.
    return all(unsplit_sizes.pop(split.dim, None) == split.local_size for split in placement.splits)


def find_misfit(node: Node) -> str | None:
    """Return why the provenance or the placement that a file gives a node cannot be true of it, or None."""
    if misplaced := misplaced_fields(node):
        return "in its provenance, " + " and ".join(f"{field} {reason}" for field, reason in misplaced.items())
    if node.placement is not None and not placement_fits(node.placement, node):
        return f"its placement ({node.placement}) does not fit it; only a weight of that size can have it"
    return None

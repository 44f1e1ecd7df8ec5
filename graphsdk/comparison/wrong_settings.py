"""Causes in which a node reads the same data as the reference's does, and does something else with it."""

from graphsdk.analysis.labels import labels_of
from graphsdk.analysis.linearity import before_copies, constant_scalar
from graphsdk.comparison.causes import RootCause
from graphsdk.comparison.matches import Matches, data_inputs
from graphsdk.ir import Node, PortKind, Value, dtypes


def different_attribute(value: Value, matches: Matches) -> RootCause | None:
    """Return the cause if the node differs from the reference's in an attribute, an axis or a constant number."""
    node = value.node
    inputs = [matches.first(own) for own in data_inputs(node).values() if own.node in matches.from_feeds]
    # A rank may well scale its term of a sum, and slices and reshapes differ with the size of its part.
    if node.traits.copies_input or node.op.rules.slicing or any(own and own.how.is_partial for own in inputs):
        return None
    by_reference = {
        own: different_settings(node, own, matches) for own in matches.readers_in_reference(node) if own.op is node.op
    }
    if not by_reference or not all(by_reference.values()):
        return None
    reference, differences = min(by_reference.items(), key=lambda item: len(item[1]))
    name, own_setting, right_setting = differences[0]
    message = f"its {name} is {own_setting}, but that of the reference's {reference.label} is {right_setting}"
    return RootCause("different-attribute", node, message, f"make it {right_setting}; a split does not change it")


def different_settings(node: Node, reference: Node, matches: Matches) -> list[tuple[str, str, str]]:
    """Return the name of each setting in which some rank differs, with its value there and in the reference."""
    counts = {name for label in labels_of(reference) for name in label.declared.counts}
    found = []
    for own in matches.nodes(node).values():
        for name, setting in own.attrs.items():
            if name not in counts and name not in own.op.subgraph_attributes and setting != reference.attrs[name]:
                found.append((f"attribute {name}", _shown(setting), _shown(reference.attrs[name])))
        for port, given, right in zip(own.op.port_of_each(len(own.inputs)), own.inputs, reference.inputs, strict=False):
            if given is not None and right is not None:
                numbers = [_setting_at(port.kind, own, value) for value in (given, right)]
                if None not in numbers and numbers[0] != numbers[1]:
                    found.append((f"input {port.name}", str(numbers[0]), str(numbers[1])))
    return found


def _setting_at(kind: PortKind, node: Node, value: Value) -> str | None:
    """Return an input that is a number or a list of axes, as text. Sizes are no settings, as a split changes them."""
    if kind is not PortKind.STATIC:
        number = constant_scalar(value) if value.type.dtype in dtypes.FLOATS else None
        return None if number is None else _shown(number)
    takes_axes = bool(node.traits.whole_ports) or any(label.reduction for label in labels_of(node))
    if not takes_axes or node.traits.weight_ports or value.type.ints is None:
        return None
    dim_count = len(next(iter(data_inputs(node).values())).type.shape or ())
    return str([number + dim_count if number < 0 else number for number in value.type.ints])


def _shown(setting: object) -> str:
    return f"{setting:.6g}" if isinstance(setting, float) else repr(setting)


def different_masks(value: Value, matches: Matches) -> RootCause | None:
    """Return the cause if a node drops other elements of the right data than the reference does."""
    node = value.node
    masks = [own for own in data_inputs(node).values() if before_copies(own).node.traits.random]
    if not masks or value.type.dtype not in dtypes.FLOATS or matches.first(masks[0]):
        return None
    message = "its dropout masks are not the reference's, so the results cannot be compared, though both may be right"
    remedy = "compare with p=0, or let each rank draw the reference's whole mask and slice it, as shard does"
    return RootCause("dropout-masks", node, message, remedy)

"""Choosing the constants that `GraphBuilder.inline` turns into variables."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from graphsdk.errors import RuleError, suggestion
from graphsdk.ir import REGISTRY, Graph, Node, PortKind, Value, dtypes

# An added mask hides an element with -inf, or with a number at least this far below zero, as BERT's does.
_MASKING_VALUE = -1e4


def choose_trainable(graph: Graph, trainable: bool | Sequence[str]) -> set[Node]:
    """Return the constants that the user's `trainable=` picks."""
    if isinstance(trainable, bool | np.bool_):
        if not trainable:
            return set()
        _refuse_weights_in_branches(graph)
        return set(weights_of(graph))
    is_collection = isinstance(trainable, list | tuple | set | frozenset)
    if not is_collection or not all(isinstance(name, str) for name in trainable):
        raise RuleError(f"trainable must be True, False or a list of names; got {trainable!r:.60}")
    nodes = {node.name: node for node in graph.nodes}
    patterns = [name for name in trainable if name not in nodes and "*" in name]
    chosen = {_named_constant(graph, nodes, name) for name in trainable if name not in patterns}
    weights = weights_of(graph) if patterns else []
    for pattern in patterns:
        expression = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.DOTALL)
        matches = [node for node in weights if expression.fullmatch(node.name)]
        if not matches:
            raise RuleError(f"trainable has the pattern {pattern!r}, which matches no weight of {graph.name!r}")
        chosen.update(matches)
    return {node for node in chosen if node.is_constant}  # A variable that is named is trainable already.


def _named_constant(graph: Graph, nodes: dict[str, Node], name: str) -> Node:
    if name not in nodes:
        hint = suggestion(name, [node.name for node in graph.nodes if node.is_constant])
        raise RuleError(f"trainable names {name!r}, but {graph.name!r} has no such constant{hint}")
    node = nodes[name]
    if not (node.is_constant or node.is_variable):
        raise RuleError(f"trainable names {node.label}, which is not a constant")
    if not _holds_floats(node.outputs[0]):
        raise RuleError(f"trainable names {name!r}, which is {node.type}; only floats can be trained")
    return node


def _refuse_weights_in_branches(graph: Graph) -> None:
    for node in graph.walk():
        for branch in node.subgraphs.values():
            if weights := weights_of(branch):
                raise RuleError(
                    f"the weight {weights[0].label} is in a branch of {node.name}, where it cannot be a variable; "
                    "pass it to the If as an input, or give trainable a list of the other weights"
                )


def weights_of(graph: Graph) -> list[Node]:
    """Return the constants that are a model's parameters.

    Those are the floats with at least one dimension from which a gradient could flow to an output or a collective.
    Masks, quantization scales and the tables of RotaryMul are left out. What torch calls a parameter counts even if it
    is a scalar or looks like a mask.
    """
    reached = {value.node for value in graph.outputs}
    for node in reversed(graph.nodes):
        if node in reached or node.effect:
            reached.update(value.node for value in _learned_inputs(node))
    constants = (node for node in graph.nodes if node.is_constant and node in reached)
    floats = (node for node in constants if _holds_floats(node.outputs[0]))
    return [node for node in floats if node.provenance.is_parameter or (node.type.shape and not _is_mask(graph, node))]


def _holds_floats(value: Value) -> bool:
    return dtypes.unpacked(value.type.dtype) in dtypes.FLOATS


def _learned_inputs(node: Node) -> Iterator[Value]:
    """Yield the inputs through which training would reach a parameter."""
    if not node.traits.passes_gradient or node.traits.reads_only_shape:
        return
    if node.op is REGISTRY["RotaryMul"]:
        yield node.input("x")
        return
    addend_ports = {port for ports in node.traits.addends.values() for port in ports}
    for port, value in zip(node.op.port_of_each(len(node.inputs)), node.inputs, strict=True):
        if value is None or not _holds_floats(value):
            continue
        carries_data = port.kind is PortKind.OPERAND or port.name in addend_ports or node.is_if
        if carries_data or not value.node.is_constant:
            yield value


def _is_mask(graph: Graph, constant: Node) -> bool:
    """Return whether a constant is a mask: a mix of zeros and ones, or of zeros and values such as -inf.

    A mask is used element by element. That is checked first, so that the matrices of a model are not read.
    """
    if constant.type.dtype in dtypes.BLOCKS or constant.has_missing_weight:
        return False
    if not _is_only_used_elementwise(graph, constant.outputs[0]):
        return False
    values = constant.attrs["value"].read().astype(np.float64)
    is_zero = values == 0
    if not is_zero.any() or is_zero.all():
        return False
    others = values[~is_zero]
    return bool((others == 1).all() or (others <= _MASKING_VALUE).all())


def _is_only_used_elementwise(graph: Graph, value: Value) -> bool:
    """Return whether every reader works element by element, after any slicing, reshaping or casting."""
    pending = [value]
    while pending:
        for reader in graph.users[pending.pop()]:
            if reader is None:
                return False
            if reader.traits.copies_input:
                pending += reader.outputs
            elif not (reader.traits.elementwise or reader.traits.reads_only_shape):
                return False
    return True

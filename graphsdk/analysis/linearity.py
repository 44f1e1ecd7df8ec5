"""In which inputs a node is linear, going by its operator's traits. A partial sum can pass through those."""

import math
from typing import NamedTuple

from graphsdk import ops
from graphsdk.ir import Node, Value, dtypes


def linear_inputs(output: Value) -> list[tuple[int, ...]]:
    """Return the sets of inputs in which an output is linear while the others stay as they are, by their positions.

    A product has one set for each factor. A sum has a single set, which holds all its terms.
    """
    node = output.node
    traits = node.traits
    terms = traits.addends.get(output.index, ())
    port_sets: list[tuple[str, ...]]
    if traits.is_linear or traits.sums_elements:
        port_sets = [(node.op.ports[0].name,)]
    elif traits.matmul:
        port_sets = [("x1", *terms), ("x2", *terms)]
    elif terms and not traits.collective:
        port_sets = [terms]
    else:
        port_sets = list(traits.linear_ports(node))
    return [tuple(index for port in ports for index in node.input_indexes(port)) for ports in port_sets]


def before_copies(value: Value) -> Value:
    """Return the value whose elements this one holds, looking through nodes such as Cast, Reshape and Slice."""
    while value.node.traits.copies_input:
        value = first_input(value.node)
    return value


def rearranges(node: Node) -> bool:
    """Return whether a node only gives the elements of its first input another shape or order."""
    return node.traits.reshapes or node.op is ops.Transpose


def first_input(node: Node) -> Value:
    """Return the input that a collective reduces, or that the traits `linear` and `copies_input` speak of."""
    return node.input(node.op.ports[0].name)


def constant_scalar(value: Value) -> float | None:
    """Return the number that a value repeats, if it is a constant with one element."""
    node = before_copies(value).node
    if node.is_constant and not node.has_missing_weight and math.prod(node.type.sizes) == 1:
        return float(node.attrs["value"].read().item())
    return None


def is_zeros(value: Value) -> bool:
    """Return whether a value is known to hold only zeros."""
    node = before_copies(value).node
    if node.is_constant:
        is_readable = not node.has_missing_weight and node.type.dtype not in dtypes.BLOCKS
        return is_readable and not node.attrs["value"].read().any()
    if node.op is ops.Fill:
        return constant_scalar(node.input("value")) == 0
    return node.op is ops.ZerosLike


class Scaling(NamedTuple):
    value: Value
    factor: float


def is_addition(node: Node) -> bool:
    return node.op is ops.Add


def is_division(node: Node) -> bool:
    return node.op in (ops.Div, ops.RealDiv)


def scaling_of(node: Node) -> Scaling | None:
    """Return the value and the factor, if the node multiplies or divides a value by a constant scalar."""
    if is_division(node):
        divisor = constant_scalar(node.input("x2"))
        return Scaling(node.input("x1"), 1 / divisor) if divisor else None
    if node.op is ops.Mul:
        for value_port, factor_port in (("x1", "x2"), ("x2", "x1")):
            factor = constant_scalar(node.input(factor_port))
            if factor is not None:
                return Scaling(node.input(value_port), factor)
    return None


def divides_by(node: Node, rank_count: int) -> bool:
    """Return whether a node divides by this number of ranks, within the rounding of a 16-bit float."""
    source = before_copies(node.input("x2")).node.traits.collective if is_division(node) else None
    if source is not None and source.tells == "size":
        return True
    scaling = scaling_of(node)
    return scaling is not None and math.isclose(scaling.factor * rank_count, 1, rel_tol=1e-2)


def is_product(node: Node) -> bool:
    """Return whether a node is a matrix product, a convolution or another layer that multiplies by weights."""
    return node.traits.matmul or bool(node.traits.weight_ports)

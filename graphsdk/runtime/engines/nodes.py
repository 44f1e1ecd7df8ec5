"""What every engine asks of a node, and how it reports one that fails."""

from collections.abc import Sequence
from typing import TypeVar

from graphsdk.errors import RuleError, RunError, require
from graphsdk.ir import Node, PortKind

T = TypeVar("T")

NEGATIVE_INDEX_REMEDY = "; pass negative_index_support=True to count from the end"
NOT_THE_CAUSAL_MASK = (
    "in sparse_mode 2, 3 and 4, atten_mask must be 1 strictly above the diagonal and 0 elsewhere; "
    "for any other mask use sparse_mode 1"
)


class NodeError(RunError):
    """A node failed. The rank that ran it adds its number to the message."""


def which_inputs_are_static(node: Node) -> list[bool]:
    return [port.kind is PortKind.STATIC for port in node.op.port_of_each(len(node.inputs))]


def kernel_inputs(node: Node, items: Sequence[T]) -> list[T]:
    """Given an item for each input of a node, return those that its kernel takes, which are not the static ones."""
    return [item for item, is_static in zip(items, which_inputs_are_static(node), strict=True) if not is_static]


def is_resolved(node: Node) -> bool:
    """Whether the node's kernel can be made before the run. If not, some shape or axis depends on data."""
    for value, is_static in zip(node.inputs, which_inputs_are_static(node), strict=True):
        if value is None:
            continue
        is_known = value.type.ints is not None if is_static else value.type.is_static
        if not is_known:
            return False
    return True


def is_known(node: Node) -> bool:
    """Whether the node's type gives its elements, so that it need not run."""
    return len(node.types) == 1 and node.type.ints is not None and not node.effect


def check_index_range(smallest: int, largest: int, size: int, port: str, *, allow_negative: bool, remedy: str) -> None:
    """Raise RuleError unless these indices lie within a dimension of this size.

    Args:
        smallest: The smallest index.
        largest: The largest one.
        size: The size of the dimension.
        port: The name of the input, for the message.
        allow_negative: Whether a negative index counts from the end.
        remedy: What the message adds if the index would be valid with `allow_negative`.
    """
    lower_limit = -size if allow_negative else 0
    if smallest < lower_limit or largest >= size:
        bad_index = smallest if smallest < lower_limit else largest
        hint = remedy if -size <= smallest < lower_limit else ""
        raise RuleError(f"{port} holds {bad_index}, outside the range {lower_limit} to {size - 1}{hint}")


def check_fits(start: int, count: int, capacity: int) -> None:
    """Raise RuleError unless a cache of this capacity has room for `count` positions from `start` on."""
    if not 0 <= start <= capacity - count:
        raise RuleError(f"{count} positions from {start} on do not fit the capacity of {capacity}")


def check_length(port: str, length: int, limit: int) -> None:
    """Raise RuleError unless attention's sequences can have this length."""
    require(0 <= length <= limit, f"{port} holds {length}; lengths run from 0 to {limit}")

"""What a tape holds: the steps of a rank in order, with a handle in place of each tensor."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from graphsdk.formats.torch.distributed.geometry import Geometry
from graphsdk.formats.torch.distributed.messages import RecordedCall
from graphsdk.formats.torch.distributed.sites import Site
from graphsdk.formats.torch.internals import OpOverload
from graphsdk.ir import Weight

Item = TypeVar("Item")


@dataclasses.dataclass(eq=False)
class Source:
    """Values that no step computes: an input, a weight, a literal or random numbers.

    Attributes:
        weight: The values, or only their type and identity.
        checksum: Of the values, or None if the tensor has no data.
        is_uniform: Whether there are several elements, and all are the same.
        name: Of the parameter or the variable that holds it, if one was found.
        is_state: Whether it was there before the recording began.
        dropout_rate: For a mask that dropout drew, the share of zeros that was asked for.
    """

    weight: Weight
    checksum: str | None
    is_uniform: bool
    site: Site
    name: str | None = None
    is_argument: bool = False
    is_parameter: bool = False
    is_state: bool = False
    dropout_rate: float | None = None


class Handle:
    """A tensor of the program.

    Attributes:
        root: The tensor that it is a view of, or else itself.
        source: On a root that no step has made, the values that it starts with.
        is_written: On a root, whether a step has written to it or to a view of it.
        is_derived: On a root, whether it comes from a parameter, a product or a collective.
    """

    __slots__ = ("geometry", "is_derived", "is_written", "root", "source")

    def __init__(self, geometry: Geometry, root: "Handle | None" = None, source: Source | None = None) -> None:
        self.geometry = geometry
        self.root: Handle = root or self
        self.source = source
        self.is_written = False
        self.is_derived = False


class Context(NamedTuple):
    """What the nodes of a step are marked with."""

    site: Site
    optimizer: str | None  # the one whose step is running
    ignored_findings: tuple[str, ...]


class Operation(NamedTuple):
    """A call of an operator. An exotic tensor, such as a sparse one, is None in it, and makes it opaque."""

    op: OpOverload
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any
    reads: Sequence[Handle]  # all its tensors, with those that it writes to
    writes: Sequence[Handle]
    makes: Sequence[Handle]  # its new tensors and views
    context: Context
    is_opaque: bool = False


class Replacement(NamedTuple):
    """A parameter becomes a source at its first use, since it does not matter how its values came about."""

    handle: Handle
    source: Source
    context: Context


class CallStart(NamedTuple):
    number: int
    call: RecordedCall
    inputs: Sequence[Handle]
    outputs: Sequence[Handle]
    factor: float | None
    context: Context


class CallEnd(NamedTuple):
    number: int


class PythonRead(NamedTuple):
    """Values reach Python, which may branch on them or take them for sizes."""

    handles: Sequence[Handle]
    how: str  # such as "item()"
    context: Context


Step = Operation | Replacement | CallStart | CallEnd | PythonRead


def copying(values: Handle, target: Handle, context: Context) -> Operation:
    """Return the step `target.copy_(values)`."""
    pair = (target, values)
    return Operation(torch.ops.aten.copy_.default, pair, {}, target, pair, [target], [], context)


def replacing(kind: type[Item], replace: Callable[[Item], Any], value: Any) -> Any:
    """Return the arguments or the results of an operator, with each tensor or each handle replaced."""
    if isinstance(value, kind):
        return replace(value)
    if isinstance(value, list | tuple):
        return [replacing(kind, replace, item) for item in value]
    if isinstance(value, dict):
        return {name: replacing(kind, replace, item) for name, item in value.items()}
    return value

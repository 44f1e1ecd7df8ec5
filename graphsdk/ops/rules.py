"""Pieces that many type rules share."""

from collections.abc import Sequence

from graphsdk.errors import RuleError, require
from graphsdk.ir import TensorType, dims, dtypes
from graphsdk.ir.dims import Shape
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.types import MAX_KNOWN_ELEMENTS, MAX_RANK, Elements


def check_dtype(allowed: frozenset[DataType], **operands: TensorType | None) -> None:
    for name, operand in operands.items():
        if operand is not None and operand.dtype not in allowed:
            raise RuleError(f"{name} must be {dtypes.name_set(allowed)}, not {operand.dtype}; Cast it first")


def check_shape(expected: Shape | None, **operands: TensorType | None) -> None:
    for name, operand in operands.items():
        if operand is not None and dims.shapes_differ(operand.shape, expected):
            raise RuleError(f"{name} must have the shape {dims.show(expected)}, not {dims.show(operand.shape)}")


def check_scalar(**operands: TensorType) -> None:
    for name, operand in operands.items():
        require(not any(dims.differ(dim, 1) for dim in operand.shape or ()), f"{name} must hold one element")


def check_broadcasts_to(target: Shape | None, **operands: TensorType) -> None:
    for name, operand in operands.items():
        if dims.shapes_differ(dims.broadcast(target, operand.shape), target):
            raise RuleError(f"{name} must broadcast to {dims.show(target)}")


def refuse(reason: str, **operands: TensorType | None) -> None:
    for name, operand in operands.items():
        require(operand is None, f"the input {name} {reason}; leave it out")


def shape_of(name: str, operand: TensorType, rank: int) -> Shape:
    """The shape of an operand that must have this many dimensions."""
    if operand.shape is None:
        return (dims.UNKNOWN,) * rank
    require(len(operand.shape) == rank, f"{name} must have {rank} dimensions, not {len(operand.shape)}")
    return operand.shape


def axis(value: int, rank: int) -> int:
    require(-rank <= value < rank, f"axis {value} is out of range for {rank} dimensions")
    return value % rank


def axes(values: Sequence[int], rank: int) -> tuple[int, ...]:
    normal = tuple(axis(value, rank) for value in values)
    require(len(set(normal)) == len(normal), f"the axes {list(values)} name a dimension twice")
    return normal


def elements(name: str, operand: TensorType) -> Elements | None:
    """What is known of each element of a shape or a list of axes; None if not even their number is."""
    check_dtype(dtypes.INDICES, **{name: operand})
    require(operand.shape is None or len(operand.shape) <= 1, f"{name} must be a number or a flat list")
    if operand.known is not None or not operand.is_static:
        return operand.known
    count = operand.sizes[0] if operand.shape else 1
    return (None,) * count if count <= MAX_KNOWN_ELEMENTS else None


def ints(name: str, operand: TensorType) -> tuple[int, ...] | None:
    elements(name, operand)
    return operand.ints


def one_int(name: str, operand: TensorType) -> int | None:
    check_scalar(**{name: operand})
    values = ints(name, operand)
    return None if values is None else values[0]


def sizes(name: str, operand: TensorType) -> Shape | None:
    """The shape that an operand spells out."""
    items = elements(name, operand)
    if items is None:
        return None
    require(len(items) <= MAX_RANK, f"a tensor has at most {MAX_RANK} dimensions")
    require(not any(isinstance(item, int) and item < 0 for item in items), f"{name} cannot hold a negative size")
    return tuple(map(dims.from_element, items))


def unless_minus_one(given: Sequence[dims.Dim]) -> Shape:
    """The sizes, for an operator that reads -1 as "the rest". An expression that a feed may make -1 is unknown."""
    return tuple(dims.UNKNOWN if dims.may_be_negative(size) else size for size in given)


def unknown_dims(shape: Shape | None) -> Shape | None:
    return None if shape is None else (dims.UNKNOWN,) * len(shape)


def with_dim(shape: Shape, at: int, *new: dims.Dim) -> Shape:
    return shape[:at] + new + shape[at + 1 :]


def with_known(result: TensorType, known: Elements | None) -> TensorType:
    """Carry elements along while the result is still a short list of indices that its dtype holds."""
    if known is None or result.dtype not in dtypes.INDICES or len(known) > MAX_KNOWN_ELEMENTS:
        return result
    limit = 2 ** (8 * result.dtype.itemsize - 1)
    if result.shape not in ((), (len(known),)) or any(isinstance(e, int) and abs(e) >= limit for e in known):
        return result
    return result._replace(known=known)

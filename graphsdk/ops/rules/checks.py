"""Checks and small computations that many type rules share. Each check raises RuleError, and skips absent inputs."""

from collections.abc import Callable, Sequence

from graphsdk.errors import RuleError, require
from graphsdk.ir import TensorType, dims, dtypes
from graphsdk.ir.dims import Shape
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.types import MAX_KNOWN_ELEMENTS, MAX_RANK, Elements

ONLY_BOOL = frozenset({dtypes.BOOL})


def same_as_input(allowed: frozenset[DataType]) -> Callable[[TensorType], TensorType]:
    """Return the type rule of an operator whose output has the type of its input x, which has one of these dtypes."""

    def infer(x: TensorType) -> TensorType:
        check_dtype(allowed, x=x)
        return x

    return infer


def broadcast_of_inputs(
    allowed: frozenset[DataType], result_dtype: Callable[[DataType, DataType], DataType] = dtypes.promote
) -> Callable[[TensorType, TensorType], TensorType]:
    """Return the type rule of an operator whose inputs x1 and x2 broadcast, and have these dtypes."""

    def infer(x1: TensorType, x2: TensorType) -> TensorType:
        check_dtype(allowed, x1=x1, x2=x2)
        dtypes.promote(x1.dtype, x2.dtype)  # Kernels compute in the promoted dtype, so there has to be one.
        return TensorType(result_dtype(x1.dtype, x2.dtype), dims.broadcast(x1.shape, x2.shape))

    return infer


def check_dtype(allowed: frozenset[DataType], **operands: TensorType | None) -> None:
    for name, operand in operands.items():
        if operand is not None and operand.dtype not in allowed:
            raise RuleError(f"{name} must be {dtypes.name_set(allowed)}, not {operand.dtype}; Cast it first")


def check_same_dtype(reference: TensorType, **operands: TensorType | None) -> None:
    check_dtype(frozenset({reference.dtype}), **operands)


def check_shape(expected: Shape | None, **operands: TensorType | None) -> None:
    for name, operand in operands.items():
        if operand is not None and dims.shapes_differ(operand.shape, expected):
            raise RuleError(f"{name} must have the shape {dims.show(expected)}, not {dims.show(operand.shape)}")


def check_scalar(**operands: TensorType) -> None:
    for name, operand in operands.items():
        require(not any(dims.differ(size, 1) for size in operand.shape or ()), f"{name} must hold one element")


def check_flat(**operands: TensorType) -> None:
    for name, operand in operands.items():
        require(len(operand.shape or ()) <= 1, f"{name} must be a number or a flat list")


def check_broadcasts_to(target: Shape | None, **operands: TensorType | None) -> None:
    for name, operand in operands.items():
        if operand is not None and dims.shapes_differ(dims.broadcast(target, operand.shape), target):
            raise RuleError(f"{name} must broadcast to {dims.show(target)}")


def check_absent(reason: str, **operands: TensorType | None) -> None:
    """Refuse these inputs if they are given. `reason` continues the words "the input x"."""
    for name, operand in operands.items():
        require(operand is None, f"the input {name} {reason}; leave it out")


def shape_with_rank(name: str, operand: TensorType, rank: int) -> Shape:
    """Return the shape of an operand that must have this many dimensions."""
    if operand.shape is None:
        return (dims.UNKNOWN,) * rank
    require(len(operand.shape) == rank, f"{name} must have {rank} dimensions, not {len(operand.shape)}")
    return operand.shape


def normalize_axis(axis: int, rank: int) -> int:
    """Return an axis as a number from 0 up. A negative one counts from the end."""
    require(-rank <= axis < rank, f"axis {axis} is out of range for {rank} dimensions")
    return axis % rank


def normalize_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    normalized = tuple(normalize_axis(axis, rank) for axis in axes)
    require(len(set(normalized)) == len(normalized), f"the axes {list(axes)} name a dimension twice")
    return normalized


def static_elements(name: str, operand: TensorType) -> Elements | None:
    """Return what is known of each element of a static input, or None if not even their number is."""
    check_dtype(dtypes.INDICES, **{name: operand})
    check_flat(**{name: operand})
    if operand.known is not None or not operand.is_static:
        return operand.known
    count = operand.sizes[0] if operand.shape else 1
    return (None,) * count if count <= MAX_KNOWN_ELEMENTS else None


def static_ints(name: str, operand: TensorType) -> tuple[int, ...] | None:
    """Return the elements of a static input, or None if one of them is known only in the run."""
    static_elements(name, operand)
    return operand.ints


def static_int(name: str, operand: TensorType) -> int | None:
    """Return the one element of a static input, or None if it is known only in the run."""
    check_scalar(**{name: operand})
    values = static_ints(name, operand)
    return None if values is None else values[0]


def static_shape(name: str, operand: TensorType) -> Shape | None:
    """Return the shape that the elements of a static input spell out."""
    sizes = static_elements(name, operand)
    if sizes is None:
        return None
    require(len(sizes) <= MAX_RANK, f"a tensor has at most {MAX_RANK} dimensions")
    require(not any(isinstance(size, int) and size < 0 for size in sizes), f"{name} cannot hold a negative size")
    return tuple(map(dims.from_element, sizes))


def static_size(name: str, operand: TensorType) -> dims.Dim:
    """Return the size that the one element of a static input gives."""
    check_scalar(**{name: operand})
    (size,) = static_shape(name, operand) or (dims.UNKNOWN,)
    return size


def unknown_if_maybe_negative(size: dims.Dim) -> dims.Dim:
    """Return a size for an operator that reads -1 as "the rest". An expression that a feed may make -1 is unknown."""
    return dims.UNKNOWN if dims.may_be_negative(size) else size


def unknown_sizes(shape: Shape | None) -> Shape | None:
    """Return a shape of the same rank, in which no size is known."""
    return None if shape is None else (dims.UNKNOWN,) * len(shape)


def replace_dim(shape: Shape, dim: int, *new_sizes: dims.Dim) -> Shape:
    """Return the shape with these sizes in place of one dimension. With none, the dimension is dropped."""
    return shape[:dim] + new_sizes + shape[dim + 1 :]

"""What several families of rules need: reading constant inputs, and computing with sizes."""

from collections.abc import Sequence

from graphsdk import ops
from graphsdk.builder import draft_of, node_of, type_of
from graphsdk.builder.literals import size_scalar, size_vector
from graphsdk.errors import RuleError
from graphsdk.ir import dims, dtypes
from graphsdk.ir.dtypes import Array
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.checks import normalize_axis
from graphsdk.ops.rules.tensors import as_dtype, known_shape, size_of

# A number, an expression in named sizes, or a scalar that the run computes.
Size = int | str | Tensor


def rank(x: Tensor) -> int:
    return len(known_shape(x))


def from_front(axis: int, x: Tensor) -> int:
    """Return an axis of x as a number from 0 up."""
    return normalize_axis(axis, rank(x))


def constant_or_none(x: Tensor) -> Array | None:
    node = node_of(x)
    return node.attrs["value"].read() if node.is_constant else None


def constant(x: Tensor, name: str) -> Array:
    """Return the value of an input that the rule must know."""
    array = constant_or_none(x)
    if array is None:
        raise RuleError(f"the input {name} must be constant")
    return array


def as_scalar(x: Tensor) -> Tensor:
    """Return a tensor of one element without its dimensions."""
    array = constant_or_none(x)
    if x.shape != () and array is not None:
        return draft_of(x).constant(array.reshape(()))
    return x if x.shape == () else ops.Reshape(x, [])


def is_empty(x: Tensor | None) -> bool:
    """Whether an optional input is left out, or is given with no elements, which older opsets do instead."""
    return x is None or x.shape == (0,)


def length_of(vector: Tensor) -> int | None:
    """Return the number of elements in a vector, if it is known."""
    type = type_of(vector)
    return int(dims.product(type.sizes)) if type.is_static else None


def elements_of(vector: Tensor, expected_length: int | None = None) -> list[Size]:
    """Return the elements of a vector of integers, each as far as it is known. The run checks an expected length."""
    length = length_of(vector) if type_of(vector).is_static else expected_length
    if length is None:
        raise RuleError("the length of a shape or of a list of axes must be known")
    known = type_of(vector).known or (None,) * length
    flat = vector if vector.shape == (length,) else ops.Reshape(vector, [length])
    return [as_dtype(flat[index], dtypes.INT64) if own is None else own for index, own in enumerate(known)]


def sizes_of(x: Tensor) -> list[Size]:
    return [size_of(x, dim) if size == dims.UNKNOWN else size for dim, size in enumerate(known_shape(x))]


def is_number(size: Size, number: int) -> bool:
    return isinstance(size, int) and size == number


def is_same(a: Size, b: Size) -> bool:
    """Whether two sizes are sure to be equal."""
    return a is b if isinstance(a, Tensor) or isinstance(b, Tensor) else a == b


def size_tensor(beside: Tensor, size: Size) -> Tensor:
    """Return a size as an int64 scalar in the graph of the tensor `beside`."""
    return size if isinstance(size, Tensor) else size_scalar(draft_of(beside), size, is_exact=True)


def vector_of(beside: Tensor, sizes: Sequence[Size]) -> Tensor:
    """Return sizes as an int64 vector in the graph of the tensor `beside`."""
    if all(isinstance(size, int) for size in sizes):
        return draft_of(beside).constant(list(sizes), dtypes.INT64)
    return size_vector(draft_of(beside), sizes, is_exact=True)


def shape_tensor(x: Tensor) -> Tensor:
    return ops.Shape(x, dtype=dtypes.INT64)


def scattered_over_dims(x: Tensor, values: Tensor, axes: Tensor, default: int) -> Tensor:
    """Return a vector with an element for each dimension of x: `values` for those in `axes`, and else the default."""
    return ops.ScatterElements(vector_of(x, [default] * rank(x)), axes, as_dtype(values, dtypes.INT64))


def along(axis: int, index: int | slice | None) -> tuple[int | slice | None, ...]:
    """Return the key that indexes only one dimension."""
    return (*[slice(None)] * axis, index)


def spread_along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Return a vector in a shape that broadcasts along one dimension of a tensor of this rank."""
    trailing = rank - 1 - axis
    return ops.Unsqueeze(vector, axes=range(1, trailing + 1)) if trailing else vector

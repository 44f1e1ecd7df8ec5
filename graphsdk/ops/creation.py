"""Operators that read a shape, or make a tensor from one."""

from collections.abc import Iterable

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.types import Elements
from graphsdk.ops.define import Operand, Static, Tensor, emit, operator
from graphsdk.ops.rules import checks
from graphsdk.ops.rules.gradients import Gradients, sum_to
from graphsdk.ops.rules.labels import Label, NodePart, dims_except, passing_through, shape, unless_broadcast
from graphsdk.ops.rules.tensors import shape_of, sum_all


def _shape_type(x: TensorType, dtype: DataType) -> TensorType:
    require(dtype in dtypes.INDICES, f"dtype must be int32 or int64, not {dtype}")
    return TensorType(dtype, (dims.UNKNOWN if x.shape is None else len(x.shape),))


@operator(_shape_type, reads_only_shape=True, stops_gradient=True, same_in_fixed_point=True, packed_port="x")
def Shape(x: Operand, *, dtype: DataType = DataType.DT_INT32) -> Tensor:
    """Gives the sizes of x as a vector of `dtype`, which is int32 or int64."""
    return emit(Shape, locals())


@Shape.known_values
def _shape_values(x: TensorType) -> Elements | None:
    return None if x.shape is None else tuple(map(dims.to_element, x.shape))


def _divided_size(size: TensorType, parts: int) -> dims.Dim:
    require(parts > 0, "parts must be at least 1")
    return dims.divide(checks.static_size("size", size), parts, "the size")


def _divide_size_type(size: TensorType, parts: int) -> TensorType:
    _divided_size(size, parts)
    return TensorType(dtypes.INT64, ())


@operator(_divide_size_type, internal=True, stops_gradient=True)
def DivideSize(size: Static, *, parts: int) -> Tensor:
    """Gives size / parts as an int64 scalar. A remainder is an error, so the result can keep a name such as "n/2"."""
    return emit(DivideSize, locals())


@DivideSize.known_values
def _divide_size_values(size: TensorType, parts: int) -> Elements:
    return (dims.to_element(_divided_size(size, parts)),)


def _require_size_type(size: TensorType, minimum: int | None, maximum: int | None, message: str) -> TensorType:
    value = checks.static_int("size", size)
    if value is not None:
        require(minimum is None or value >= minimum, message)
        require(maximum is None or value <= maximum, message)
    return TensorType(dtypes.INT64, ())


@operator(_require_size_type, internal=True, stops_gradient=True)
def RequireSize(size: Static, *, minimum: int | None = None, maximum: int | None = None, message: str) -> Tensor:
    """Gives `size` as an int64 scalar. If it is below `minimum` or above `maximum`, the run fails with `message`.

    It holds what an imported model assumes of its inputs. A control edge keeps it in the graph.
    """
    return emit(RequireSize, locals())


@RequireSize.known_values
def _require_size_values(size: TensorType) -> Elements | None:
    return size.ints


def _range_type(start: TensorType, limit: TensorType, delta: TensorType, is_closed: bool) -> TensorType:
    checks.check_scalar(start=start, limit=limit, delta=delta)
    (first,) = checks.static_elements("start", start) or (None,)
    (stop,) = checks.static_elements("limit", limit) or (None,)
    step = checks.static_int("delta", delta)
    require(step != 0, "delta cannot be 0")
    if is_closed and step is not None:
        stop = dims.plus(stop, 1 if step > 0 else -1)
    if isinstance(first, int) and isinstance(stop, int) and step is not None:
        return TensorType(dtypes.INT64, (len(range(first, stop, step)),))
    counts_from_zero = first == 0 and step == 1 and not dims.may_be_negative(stop)
    return TensorType(dtypes.INT64, (dims.from_element(stop) if counts_from_zero else dims.UNKNOWN,))


@operator(_range_type, stops_gradient=True)
def Range(start: Static, limit: Static, delta: Static, *, is_closed: bool = False) -> Tensor:
    """Gives Python's range(start, limit, delta) in int64.

    The limit may be a named size. With `is_closed`, the limit itself can be reached.
    """
    return emit(Range, locals())


@operator(checks.same_as_input(dtypes.ANY), elementwise=True, stops_gradient=True, same_in_fixed_point=True)
def ZerosLike(x: Operand) -> Tensor:
    """Gives zeros of x's shape and dtype."""
    return emit(ZerosLike, locals())


def _fill_type(sizes: TensorType, value: TensorType, /) -> TensorType:
    checks.check_scalar(value=value)
    return value.with_shape(checks.static_shape("dims", sizes))


@operator(_fill_type, same_in_fixed_point=True)
def Fill(dims: Static, value: Operand) -> Tensor:
    """Gives a tensor of the shape `dims` that is full of the scalar `value`."""
    return emit(Fill, locals())


@Fill.gradient
def _fill_gradient(dy: Tensor, value: Tensor) -> Gradients:
    return {"value": ops.Reshape(sum_all(dy), shape_of(value))}


@Fill.sharding
def _fill_sharding(node: Node, y: TensorType) -> Iterable[Label]:
    return () if dims.UNKNOWN in shape(y) else passing_through(node, dims_except(y), ports=())


@Fill.local_node
def _fill_part(part: NodePart) -> list[Tensor]:
    return part.add(dims=part.output_sizes())


def _broadcast_to_type(x: TensorType, shape: TensorType) -> TensorType:
    target = checks.static_shape("shape", shape)
    checks.check_broadcasts_to(target, x=x)
    return x.with_shape(target)


@operator(_broadcast_to_type, copies_input=True, same_in_fixed_point=True)
def BroadcastTo(x: Operand, shape: Static) -> Tensor:
    """Repeats x to fill `shape`, as numpy broadcasts."""
    return emit(BroadcastTo, locals())


@BroadcastTo.gradient
def _broadcast_to_gradient(dy: Tensor, x: Tensor) -> Gradients:
    return {"x": sum_to(dy, x)}


@BroadcastTo.sharding
def _broadcast_to_sharding(node: Node, y: TensorType) -> Iterable[Label]:
    if dims.UNKNOWN in shape(y):
        return ()
    return unless_broadcast(node, passing_through(node, dims_except(y), ports=["x"]))


@BroadcastTo.local_node
def _broadcast_to_part(part: NodePart) -> list[Tensor]:
    return part.add(shape=part.output_sizes())

"""Products and running products in standard ONNX.

Opset 21 has no running product. So these rules work in rounds, each of which joins every element with an earlier one,
at twice the distance of the round before. Floats are multiplied in double, as the kernels do.
"""

from collections.abc import Iterator, Sequence

from graphsdk import ops
from graphsdk.formats.onnx.emitter import INT64_MAX, Emitter, constant_ints, onnx_rule, rank_of, shape_of
from graphsdk.formats.onnx.rules.reduce import reduce_with
from graphsdk.ir import Node, Value, dims, dtypes
from graphsdk.ops.products import LinearRecurrence

_LONGEST_AXIS = 2**32  # that an axis whose size is not fixed may have


def _distances(value: Value, axis: int) -> Iterator[int]:
    """Yield 1, 2, 4 and so on, below the size of the axis."""
    size = shape_of(value)[axis]
    limit = int(size) if dims.is_static(size) else _LONGEST_AXIS
    return (1 << bit for bit in range(max(limit - 1, 0).bit_length()))


def _shifted(emitter: Emitter, x: str, axis: int, distance: int, filling: int, *, reverse: bool = False) -> str:
    """Return x with each element this many places later along the axis, or earlier, and the filling in the gap."""
    cut = emitter.ints(distance if reverse else -distance)
    start, end = emitter.ints(0), emitter.ints(INT64_MAX)
    head, tail = (emitter.op("Slice", x, *bounds, emitter.ints(axis)) for bounds in ((start, cut), (cut, end)))
    if reverse:
        return emitter.op("Concat", tail, emitter.full(filling, x, emitter.shape(head)), axis=axis)
    return emitter.op("Concat", emitter.full(filling, x, emitter.shape(tail)), head, axis=axis)


def _running_product(emitter: Emitter, x: str, value: Value, axis: int, *, reverse: bool) -> str:
    for distance in _distances(value, axis):
        x = emitter.op("Mul", x, _shifted(emitter, x, axis, distance, 1, reverse=reverse))
    return x


def _floats_in_double(emitter: Emitter, x: str) -> str:
    return emitter.cast(x, dtypes.FP64) if emitter.dtypes[x] in dtypes.FLOATS else x


@onnx_rule(ops.Cumprod)
def _cumprod(emitter: Emitter, node: Node) -> str:
    value, reverse = node.input("x"), node.attrs["reverse"]
    axis = constant_ints(node.input("axis"))[0] % rank_of(value)
    x = _floats_in_double(emitter, emitter.upcast(value))
    if node.attrs["exclusive"]:
        x = _shifted(emitter, x, axis, 1, 1, reverse=reverse)
    return _running_product(emitter, x, value, axis, reverse=reverse)


@onnx_rule(ops.ReduceProd)
def _reduce_prod(emitter: Emitter, node: Node) -> str:
    def product_along(x: str, axes: Sequence[int]) -> str:
        if emitter.dtypes[x] in dtypes.FLOATS:
            return emitter.op("ReduceProd", emitter.cast(x, dtypes.FP64), emitter.ints(*axes))
        # onnxruntime multiplies integers through doubles, so each product is the first of the running ones instead.
        for axis in axes:
            products = _running_product(emitter, x, node.input("x"), axis, reverse=True)
            slice_shape = emitter.concat(emitter.shape(x, end=axis), emitter.ints(1), emitter.shape(x, axis + 1))
            padded = emitter.op("Concat", products, emitter.full(1, x, slice_shape), axis=axis)  # for an empty axis
            x = emitter.op("Slice", padded, emitter.ints(0), emitter.ints(1), emitter.ints(axis))
        return x

    return reduce_with(emitter, node, product_along)


@onnx_rule(LinearRecurrence)
def _linear_recurrence(emitter: Emitter, node: Node) -> str:
    factors, terms = (emitter.get(node.input(port), dtypes.FP64) for port in ("factors", "terms"))
    axis, reverse = node.attrs["axis"] % rank_of(node.input("factors")), node.attrs["reverse"]
    # The first factor has no term before it. It is replaced, so that a NaN there does not spread.
    factors = _shifted(
        emitter, _shifted(emitter, factors, axis, 1, 0, reverse=not reverse), axis, 1, 0, reverse=reverse
    )
    for distance in _distances(node.input("factors"), axis):
        carried = emitter.op("Mul", factors, _shifted(emitter, terms, axis, distance, 0, reverse=reverse))
        terms = emitter.op("Add", terms, carried)
        factors = emitter.op("Mul", factors, _shifted(emitter, factors, axis, distance, 1, reverse=reverse))
    return _shifted(emitter, terms, axis, 1, 0, reverse=reverse)

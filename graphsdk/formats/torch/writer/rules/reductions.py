"""The rules of reductions, and of running sums and products."""

from collections.abc import Mapping

from graphsdk import ops
from graphsdk.formats.torch.writer.code import call, converted, dtype_text
from graphsdk.formats.torch.writer.operands import Argument
from graphsdk.formats.torch.writer.rules.registry import rule
from graphsdk.ir import Node, OpDef, dtypes
from graphsdk.ops.products import LinearRecurrence
from graphsdk.ops.reduce import SumToShape

_METHODS: Mapping[OpDef, str] = {
    ops.ReduceSum: "sum",
    ops.ReduceMean: "mean",
    ops.ReduceMax: "amax",
    ops.ReduceMin: "amin",
    ops.ReduceProd: "prod",
}
_ACCUMULATING = ("sum", "prod")  # torch gives int64 for these, whatever integers they get.
_NEUTRAL_ELEMENTS: Mapping[OpDef, int] = {ops.Cumsum: 0, ops.Cumprod: 1}


def _integer_dtype(x: Argument) -> str | None:
    """Return the `dtype=` that keeps torch from widening integers."""
    return None if x.dtype in dtypes.FLOATS or x.dtype is dtypes.INT64 else dtype_text(x.dtype)


@rule(*_METHODS)
def reduce(x: Argument, axes: Argument, keep_dims: bool, node: Node) -> str:
    method = _METHODS[node.op]
    no_axes_mean_all = not node.attrs.get("noop_with_empty_axes", True)
    dtype = _integer_dtype(x) if method in _ACCUMULATING else None
    if axes.ints == [] and not no_axes_mean_all:
        return str(x)
    if axes.ints == [] and not keep_dims:
        return call(f"{x}.{method}", dtype=dtype)
    if axes.ints and (len(axes.ints) == 1 or method != "prod"):
        listed = axes.item if len(axes.ints) == 1 else axes.sequence
        return call(f"{x}.{method}", listed, keepdim=keep_dims or None, dtype=dtype)
    listed = axes.sequence
    if no_axes_mean_all:
        listed = f"range({x}.dim())" if axes.ints == [] else f"{listed} or range({x}.dim())"
    result = call("operators.reduce", f"torch.{method}", x.widened, listed, keepdim=keep_dims)
    return converted(result, x.widened.dtype, x.dtype)


@rule(*_NEUTRAL_ELEMENTS)
def running(x: Argument, axis: Argument, exclusive: bool, reverse: bool, node: Node) -> str:
    flip = f".flip({axis.item})" if reverse else ""
    terms = f"{x.widened}{flip}"
    if exclusive:
        terms = f"operators.shifted_by({terms}, 1, {axis.item}, {_NEUTRAL_ELEMENTS[node.op]})"
    results = call(f"{terms}.{node.op.name.lower()}", axis.item, dtype=_integer_dtype(x))
    return converted(results + flip, x.widened.dtype, x.dtype)


@rule(SumToShape)
def sum_to_shape(x: Argument, shape: Argument) -> str:
    return f"{x}.sum_to_size({shape.sizes})"


@rule(LinearRecurrence)
def linear_recurrence(factors: Argument, terms: Argument, axis: int, reverse: bool) -> str:
    return call("operators.linear_recurrence", factors, terms, axis=axis, reverse=reverse)

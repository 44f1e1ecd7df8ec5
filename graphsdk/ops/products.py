"""Products over dimensions, and running products along one. Integers wrap around.

Their gradients never divide by x, so they are right where x holds zeros.
"""

from collections.abc import Iterable

from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ir.traits import linear_in
from graphsdk.ir.types import Elements
from graphsdk.ops.define import Operand, Static, Tensor, emit, operator
from graphsdk.ops.reduce import reduction_sharding, reduction_type, running_sharding, running_type, with_kept_dims
from graphsdk.ops.rules import checks, elements
from graphsdk.ops.rules.gradients import Gradients
from graphsdk.ops.rules.labels import Label, dims_except, passing_through
from graphsdk.ops.rules.tensors import at_least_fp32, known_ints


@operator(reduction_type(dtypes.NUMBERS))
def ReduceProd(x: Operand, axes: Static, *, keep_dims: bool = False) -> Tensor:
    """Computes the product of x over `axes`, which stay with size 1 under `keep_dims`. Empty axes reduce nothing."""
    return emit(ReduceProd, locals())


ReduceProd.sharding(reduction_sharding(None))


@ReduceProd.known_values
def _product_values(x: TensorType, y: TensorType) -> Elements | None:
    if x.shape == (0,) and y.shape in ((), (1,)):  # such as the number of elements of a scalar
        return (1,)
    return elements.reduced(dims.times, x, y)


@ReduceProd.gradient
def _product_gradient(dy: Tensor, x: Tensor, axes: Tensor, keep_dims: bool) -> Gradients:
    """An element's slope is the product of all the others. Along one axis, those are the ones before and after it."""
    dx = with_kept_dims(dy, axes, keep_dims)
    factors = at_least_fp32(x)
    for axis in known_ints(axes):
        dx = dx * (Cumprod(factors, axis, exclusive=True) * Cumprod(factors, axis, exclusive=True, reverse=True))
        factors = ReduceProd(factors, [axis], keep_dims=True)
    return {"x": dx}


@operator(running_type)
def Cumprod(x: Operand, axis: Static, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Computes the running product of x along `axis`, in x's dtype.

    With `exclusive`, each product leaves out its own element. With `reverse`, the products run from the end.
    """
    return emit(Cumprod, locals())


Cumprod.sharding(running_sharding)


@Cumprod.gradient
def _cumprod_gradient(dy: Tensor, x: Tensor, axis: Tensor, exclusive: bool, reverse: bool) -> Gradients:
    x, dy = at_least_fp32(x), at_least_fp32(dy)
    (dim,) = known_ints(axis)
    earlier_factors = Cumprod(x, axis, exclusive=True, reverse=reverse)
    if exclusive:
        return {"x": earlier_factors * LinearRecurrence(x, dy, axis=dim, reverse=not reverse)}
    return {"x": earlier_factors * (dy + LinearRecurrence(x, dy * x, axis=dim, reverse=not reverse))}


def _recurrence_type(factors: TensorType, terms: TensorType, axis: int) -> TensorType:
    checks.check_dtype(dtypes.FLOATS - dtypes.HALVES, factors=factors)
    checks.check_same_dtype(factors, terms=terms)
    checks.check_shape(factors.shape, terms=terms)
    if factors.shape is not None:
        checks.normalize_axis(axis, len(factors.shape))
    return factors


@operator(_recurrence_type, internal=True, linear_ports=linear_in("terms"))
def LinearRecurrence(factors: Operand, terms: Operand, *, axis: int, reverse: bool) -> Tensor:
    """Gives y[0] = 0 and y[i + 1] = factors[i] * y[i] + terms[i] along `axis`, or with `reverse` from the end."""
    return emit(LinearRecurrence, locals())


@LinearRecurrence.gradient
def _recurrence_gradient(dy: Tensor, y: Tensor, factors: Tensor, axis: int, reverse: bool) -> Gradients:
    dterms = LinearRecurrence(factors, dy, axis=axis, reverse=not reverse)
    return {"factors": dterms * y, "terms": dterms}


@LinearRecurrence.sharding
def _recurrence_sharding(node: Node, y: TensorType, axis: int) -> Iterable[Label]:
    return passing_through(node, dims_except(y, axis))

"""Dropout.

What is dropped depends only on the seed, the stream and the element's place in the whole tensor. So a backward pass, a
resumed run and the ranks of `gs.shard` all drop the same elements. Feed a new seed in each step, such as the step's
number. Each call in a builder gets the next `stream`, unless it names one. The calls in an If's branches get theirs
from the builder of the If.
"""

from collections.abc import Iterator

from graphsdk.builder import draft_of, with_provenance
from graphsdk.builder.attributes import to_float
from graphsdk.errors import RuleError, require
from graphsdk.ir import TensorType, dtypes
from graphsdk.ir.traits import linear_in
from graphsdk.ops.define import Auxiliary, Operand, Static, Tensor, emit, operator, plain_signature, shorthand
from graphsdk.ops.rules import checks, labels
from graphsdk.ops.rules.gradients import Call, Gradients
from graphsdk.ops.rules.labels import Label, every_dimension
from graphsdk.ops.rules.tensors import at_least_fp32, shape_of


def check_rate(p: float) -> None:
    require(0 <= to_float(p) < 1, f"p is the share to drop, from 0 to below 1; got {p}")


@shorthand
def Dropout(
    x: Tensor, seed: Auxiliary, *, p: float | None = None, stream: int | None = None, dropout_ratio: float | None = None
) -> Tensor:
    """Zeroes each element of x with probability p, and divides the rest by 1 - p.

    Args:
        seed: An integer or a list of them, usually fed anew in each step.
        stream: The number of the stream of random bits. By default each call has one of its own.
        dropout_ratio: GE's name for p. Give one of the two.
    """
    require(p is None or dropout_ratio is None, "p and dropout_ratio are two names for one setting; give only one")
    rate = dropout_ratio if p is None else p
    if rate is None:
        raise RuleError(f"give p, the share to drop\n  the call is {plain_signature(Dropout)}")
    check_rate(rate)
    if not rate:
        return x
    return ApplyDropout(x, keep_mask(x, shape_of(x), seed, rate, stream), p=rate)


def keep_mask(beside: Tensor, shape: Static, seed: Auxiliary, p: float, stream: int | None) -> Tensor:
    """Add a DropoutMask to the graph of the tensor `beside`, on the given stream or else on a new one."""
    draft = draft_of(beside)
    if not isinstance(seed, Tensor):
        seed = draft.constant(seed)
    if stream is None:
        return DropoutMask(shape, seed, p=p, stream=draft.next_stream())
    with with_provenance(has_chosen_stream=True):
        return DropoutMask(shape, seed, p=p, stream=stream)


def _mask_type(shape: TensorType, seed: TensorType, p: float, stream: int) -> TensorType:
    check_rate(p)
    checks.check_dtype(dtypes.INDICES, seed=seed)
    checks.check_flat(seed=seed)
    require(stream >= 0, "stream cannot be negative")
    return TensorType(dtypes.BOOL, checks.static_shape("shape", shape))


# It has no sharding rule on purpose: each rank draws the whole mask, and takes its part.
@operator(_mask_type, internal=True, random=True, stops_gradient=True)
def DropoutMask(shape: Static, seed: Auxiliary, *, p: float, stream: int) -> Tensor:
    """Gives true for the elements to keep."""
    return emit(DropoutMask, locals())


def _mask_rows_type(rows: TensorType, shape: TensorType, seed: TensorType, p: float, stream: int) -> TensorType:
    whole = _mask_type(shape, seed, p, stream)
    checks.check_dtype(dtypes.INDICES, rows=rows)
    require(whole.shape != (), "shape must have a dimension for the rows")
    (count,) = checks.shape_with_rank("rows", rows, 1)
    return whole.with_shape(whole.shape and (count, *whole.shape[1:]))


@operator(_mask_rows_type, internal=True, random=True, stops_gradient=True)
def DropoutMaskRows(rows: Auxiliary, shape: Static, seed: Auxiliary, *, p: float, stream: int) -> Tensor:
    """Gives these rows of the DropoutMask of this shape, and draws no others."""
    return emit(DropoutMaskRows, locals())


@DropoutMaskRows.sharding
def _mask_rows_sharding(rows: TensorType) -> Iterator[Label]:
    yield Label({"rows": 0}, {0: 0}, labels.shape(rows)[0])


def _apply_dropout_type(x: TensorType, keep: TensorType, p: float) -> TensorType:
    check_rate(p)
    checks.check_dtype(dtypes.FLOATS, x=x)
    checks.check_dtype(checks.ONLY_BOOL, keep=keep)
    checks.check_shape(x.shape, keep=keep)
    return x


@operator(_apply_dropout_type, internal=True, fresh_output=True, linear_ports=linear_in("x"))
def ApplyDropout(x: Operand, keep: Auxiliary, *, p: float) -> Tensor:
    """Computes x * keep / (1 - p)."""
    return emit(ApplyDropout, locals())


ApplyDropout.sharding(every_dimension)


@ApplyDropout.decomposition
def _apply_dropout_decomposition(x: Tensor, keep: Tensor, p: float) -> Tensor:
    return at_least_fp32(x) * keep * (1 / (1 - p))


@ApplyDropout.gradient
def _apply_dropout_gradient(dy: Tensor, call: Call) -> Gradients:
    return {"x": call.again(x=dy)[0]}

"""Operators that pick elements by index, and put them in place. An index out of range is an error."""

from collections.abc import Iterable, Iterator
from typing import Literal

from graphsdk import ops
from graphsdk.builder import draft_of, with_provenance
from graphsdk.errors import require
from graphsdk.ir import Node, TensorType, dims, dtypes
from graphsdk.ir.traits import linear_in
from graphsdk.ir.types import Elements
from graphsdk.ops.define import Auxiliary, Operand, Static, Tensor, emit, operator
from graphsdk.ops.rules import checks
from graphsdk.ops.rules.gradients import Call, Gradients
from graphsdk.ops.rules.labels import Label, NodePart, dims_except, passing_through, shape, unless_broadcast
from graphsdk.ops.rules.sorted_indices import are_not_negative
from graphsdk.ops.rules.tensors import (
    as_dtype,
    at_least_fp32,
    count_up_to,
    filled_like,
    flat_positions,
    known_ints,
    known_shape,
    scalar_like,
    shape_of,
    size_of,
)
from graphsdk.ops.slicing import padded_with_zeros

ScatterReduction = Literal["none", "add", "mul", "max", "min"]


def batch_rank(batch_dims: int, indices_rank: int) -> int:
    """Return the number of batch dimensions of a GatherV2. A negative `batch_dims` counts from the indices' end."""
    return batch_dims + indices_rank if batch_dims < 0 else batch_dims


def _gather_type(
    x: TensorType, indices: TensorType, axis: TensorType, batch_dims: int, is_preprocessed: bool
) -> TensorType:
    require(not is_preprocessed, "is_preprocessed=True is not implemented")
    checks.check_dtype(dtypes.INDICES, indices=indices)
    dim = checks.static_int("axis", axis)
    if x.dtype in dtypes.BLOCKS:
        require(len(x.sizes) == 2 and dim in (0, -2), f"of {x.dtype}, only a matrix's rows can be taken; Cast it first")
        x = x.with_dtype(dtypes.FP32)
    if dim is None or x.shape is None or indices.shape is None:
        return x.with_shape(None)
    dim = checks.normalize_axis(dim, len(x.shape))
    batch = batch_rank(batch_dims, len(indices.shape))
    require(0 <= batch <= min(dim, len(indices.shape)), "batch_dims cannot exceed axis or the rank of indices")
    batch_sizes = tuple(dims.merge(x.shape[i], indices.shape[i], "the batch sizes") for i in range(batch))
    return x.with_shape(batch_sizes + x.shape[batch:dim] + indices.shape[batch:] + x.shape[dim + 1 :])


@operator(_gather_type, same_in_fixed_point=True, packed_port="x", lookup=True, linear_ports=linear_in("x"))
def GatherV2(
    x: Operand,
    indices: Auxiliary,
    axis: Static,
    *,
    batch_dims: int = 0,
    is_preprocessed: bool = False,
    negative_index_support: bool = False,
) -> Tensor:
    """Picks the entries of x at `indices` along `axis`, as numpy's take does.

    The result's shape is x[:axis] + indices[batch_dims:] + x[axis+1:]. Rows of a block format come as fp32.

    Args:
        batch_dims: The number of leading dimensions that x and indices share. Each batch has indices of its own.
        is_preprocessed: It must be False.
        negative_index_support: Whether a negative index counts from the end, rather than being an error.
    """
    return emit(GatherV2, locals())


@GatherV2.known_values
def _gather_values(x: TensorType, indices: TensorType, negative_index_support: bool) -> Elements | None:
    if x.known is None or indices.ints is None:
        return None
    lowest = -len(x.known) if negative_index_support else 0
    if not all(lowest <= index < len(x.known) for index in indices.ints):
        return None
    return tuple(x.known[index] for index in indices.ints)


@GatherV2.gradient
def _gather_gradient(
    dy: Tensor, x: Tensor, indices: Tensor, axis: Tensor, batch_dims: int, negative_index_support: bool
) -> Gradients:
    (dim,) = known_ints(axis)
    size = size_of(x, dim)
    if negative_index_support and not are_not_negative(indices):
        indices = ops.SelectV2(indices < 0, indices + size, indices)
    if dim == 0:
        return {"x": UnsortedSegmentSum(dy, indices, size)}
    rank, indices_rank = len(known_shape(x)), len(known_shape(indices))
    dim %= rank
    if batch := batch_rank(batch_dims, indices_rank):
        # Each element of dy gets its index, along one flat dimension.
        flat_dy = ops.Reshape(dy, [-1], axis=dim, num_axes=indices_rank - batch)
        other_dims = [*range(batch, dim), *range(dim + 1, rank)]
        flat_indices = ops.Unsqueeze(ops.Reshape(indices, [-1], axis=batch), axes=other_dims)
        places = ops.BroadcastTo(flat_indices, shape_of(flat_dy))
        return {"x": ScatterElements(filled_like(x, 0), places, flat_dy, axis=dim, reduction="add")}
    # The gathered dimensions go to the front for the sum, and the sum's first dimension goes back.
    gathered = range(dim, dim + indices_rank)
    rows = ops.Transpose(dy, [*gathered, *range(dim), *range(gathered.stop, rank + indices_rank - 1)])
    summed = UnsortedSegmentSum(rows, indices, size)
    return {"x": ops.Transpose(summed, [*range(1, dim + 1), 0, *range(dim + 1, rank)])}


@GatherV2.sharding
def _gather_sharding(
    x: TensorType, indices: TensorType, axis: TensorType, y: TensorType, batch_dims: int, negative_index_support: bool
) -> Iterator[Label]:
    if batch_dims:
        for dim in range(batch_rank(batch_dims, len(shape(indices)))):
            yield Label({"x": dim, "indices": dim}, {0: dim}, shape(y)[dim])
    if not axis.ints or batch_dims:
        return
    gathered = axis.ints[0] % len(shape(x))
    for dim, size in enumerate(shape(x)):
        if dim != gathered:
            yield Label({"x": dim}, {0: dim if dim < gathered else dim + len(shape(indices)) - 1}, size)
        elif dims.is_static(size) and y.dtype in dtypes.FLOATS and not negative_index_support:
            yield Label({"x": dim}, {}, size, "sum")
    for dim, size in enumerate(shape(indices)):
        yield Label({"indices": dim}, {0: gathered + dim}, size)


@GatherV2.local_node
def _gather_part(part: NodePart, x: Tensor, indices: Tensor) -> list[Tensor]:
    """Rows that another rank holds come out as zeros. An index that no rank holds is still an error."""
    if not part.reduced_cuts:
        return part.add()
    label, interval = part.reduced_cuts[0]
    start, stop = interval.bounds(label.units)
    tests = []
    if interval.start > 0:
        tests.append(indices < start)
    if interval.stop < 1:
        tests.append(indices >= stop)
    if not tests:
        return part.add()
    is_elsewhere = ops.LogicalOr(*tests) if len(tests) == 2 else tests[0]
    (rows,) = part.add(indices=ops.SelectV2(is_elsewhere, 0, indices - start if start else indices))
    if trailing_dims := len(known_shape(x)) - 1 - label.inputs["x"]:
        is_elsewhere = is_elsewhere[(..., *[None] * trailing_dims)]
    return [ops.MaskedFill(rows, is_elsewhere, 0)]


def _segment_sum_type(
    x: TensorType, segment_ids: TensorType, num_segments: TensorType, is_preprocessed: bool
) -> TensorType:
    require(not is_preprocessed, "is_preprocessed=True is not implemented")
    checks.check_dtype(dtypes.FLOATS | dtypes.INDICES, x=x)
    checks.check_dtype(dtypes.INDICES, segment_ids=segment_ids)
    count = checks.static_size("num_segments", num_segments)
    if x.shape is None or segment_ids.shape is None:
        return x.with_shape(None)
    checks.check_shape(x.shape[: len(segment_ids.shape)], segment_ids=segment_ids)
    return x.with_shape((count, *x.shape[len(segment_ids.shape) :]))


@operator(_segment_sum_type, sums_elements=True, fresh_output=True)
def UnsortedSegmentSum(
    x: Operand, segment_ids: Auxiliary, num_segments: Static, *, is_preprocessed: bool = False, check_ids: bool = False
) -> Tensor:
    """Gives `num_segments` rows, of which row i is the sum of the parts of x whose id is i.

    Args:
        segment_ids: The ids, in the shape of x's first dimensions.
        is_preprocessed: It must be False.
        check_ids: It changes nothing, because an id out of range is always an error.
    """
    return emit(UnsortedSegmentSum, locals())


@UnsortedSegmentSum.decomposition
def _segment_sum_decomposition(x: Tensor, segment_ids: Tensor, num_segments: Tensor) -> Tensor:
    rows = ops.Reshape(at_least_fp32(x), [-1], axis=0, num_axes=len(known_shape(segment_ids)))
    row_sizes = [size_of(rows, dim) for dim in range(1, len(known_shape(rows)))]
    zeros = ops.Fill([num_segments, *row_sizes], scalar_like(rows, 0))
    places = ops.BroadcastTo(ops.Reshape(segment_ids, [-1] + [1] * len(row_sizes)), shape_of(rows))
    return ScatterElements(zeros, places, rows, reduction="add")


@UnsortedSegmentSum.gradient
def _segment_sum_gradient(dy: Tensor, segment_ids: Tensor) -> Gradients:
    return {"x": GatherV2(dy, segment_ids, 0)}


@UnsortedSegmentSum.sharding
def _segment_sum_sharding(x: TensorType, segment_ids: TensorType) -> Iterator[Label]:
    ids_rank = len(shape(segment_ids))
    for dim, size in enumerate(shape(x)):
        if dim < ids_rank:
            yield Label({"x": dim, "segment_ids": dim}, {}, size, "sum")
        else:
            yield Label({"x": dim}, {0: dim - ids_rank + 1}, size)


@UnsortedSegmentSum.local_node
def _segment_sum_part(part: NodePart, segment_ids: Tensor) -> list[Tensor]:
    """Only `shard` itself splits the segments, as the tokens that a rank routes or as its rows of a vocabulary."""
    label, interval = next((cut for cut in part.cuts if cut[0].outputs.get(0) == 0), (None, None))
    if label is None or interval is None:
        return part.add()
    if label.inputs:  # The ids already count the rank's own tokens.
        return part.add(num_segments=part.output_sizes()[0])
    # The ids of other ranks' rows go to one more segment, which is dropped. The lookup has checked them all.
    start, stop = interval.bounds(label.units)
    own_ids = ops.SelectV2(ops.LogicalOr(segment_ids < start, segment_ids >= stop), stop, segment_ids) - start
    (sums,) = part.add(segment_ids=own_ids, num_segments=draft_of(segment_ids).constant(stop - start + 1))
    with with_provenance(only_moves=True):
        return [sums[:-1]]


def _check_indices_fit(indices: TensorType, other: TensorType, name: str, except_along: int | None) -> None:
    if indices.shape is None or other.shape is None:
        return
    require(len(indices.shape) == len(other.shape), f"the indices and {name} must have the same rank")
    free_dim = None if except_along is None else checks.normalize_axis(except_along, len(indices.shape))
    for dim, (size, limit) in enumerate(zip(indices.shape, other.shape, strict=True)):
        if dim != free_dim and dims.is_static(size) and dims.is_static(limit):
            require(int(size) <= int(limit), f"the indices are larger than {name} in dimension {dim}")


def _dims_of_one_size(node: Node, axis: int) -> Iterable[Label]:
    """Label the dimensions, other than the indexed one, in which all the inputs have the same size."""
    others = dims_except(node.type, axis)
    return passing_through(node, [dim for dim in others if len({shape(x.type)[dim] for x in node.operands}) == 1])


def _gather_elements_type(x: TensorType, index: TensorType, dim: int) -> TensorType:
    checks.check_dtype(dtypes.INDICES, index=index)
    _check_indices_fit(index, x, "x", dim)
    return x.with_shape(index.shape)


@operator(_gather_elements_type, same_in_fixed_point=True, linear_ports=linear_in("x"))
def GatherElements(x: Operand, index: Auxiliary, *, dim: int = 0) -> Tensor:
    """Gives torch.gather(x, dim, index). A negative index counts from the end."""
    return emit(GatherElements, locals())


@GatherElements.gradient
def _gather_elements_gradient(dy: Tensor, x: Tensor, index: Tensor, dim: int) -> Gradients:
    return {"x": ScatterElements(filled_like(x, 0), index, dy, axis=dim, reduction="add")}


@GatherElements.sharding
def _gather_elements_sharding(node: Node, dim: int) -> Iterable[Label]:
    return _dims_of_one_size(node, dim)


def _scatter_elements_type(
    data: TensorType, indices: TensorType, updates: TensorType, axis: int, reduction: ScatterReduction
) -> TensorType:
    checks.check_dtype(dtypes.ANY if reduction == "none" else dtypes.NUMBERS, data=data)
    checks.check_dtype(dtypes.INDICES, indices=indices)
    checks.check_same_dtype(data, updates=updates)
    _check_indices_fit(indices, data, "data", axis)
    _check_indices_fit(indices, updates, "updates", None)
    return data


def _linear_ports_of_scatter(node: Node) -> list[tuple[str, ...]]:
    return [("data", "updates")] if node.attrs["reduction"] in ("none", "add") else []


@operator(_scatter_elements_type, linear_ports=_linear_ports_of_scatter)
def ScatterElements(
    data: Operand, indices: Auxiliary, updates: Operand, *, axis: int = 0, reduction: ScatterReduction = "none"
) -> Tensor:
    """Gives torch.scatter(data, axis, indices, updates). A negative index counts from the end.

    With the `reduction` "add", "mul", "max" or "min", the updates are combined with data, and do not replace it.
    """
    return emit(ScatterElements, locals())


@ScatterElements.gradient
def _scatter_elements_gradient(
    dy: Tensor, y: Tensor, data: Tensor, indices: Tensor, updates: Tensor, axis: int, reduction: ScatterReduction
) -> Gradients:
    uses_all_updates = (
        indices.shape is not None and indices.shape == updates.shape and dims.UNKNOWN not in indices.shape
    )
    origin = ops.Shape(indices) * 0
    used = updates if uses_all_updates else ops.Slice(updates, origin, shape_of(indices))

    def scatter(target: Tensor, values: Tensor, how: ScatterReduction = reduction) -> Tensor:
        return ScatterElements(target, indices, values, axis=axis, reduction=how)

    def gather(source: Tensor) -> Tensor:
        return GatherElements(source, indices, dim=axis)

    def sum_of_others(values: Tensor) -> Tensor:
        """For each update, the sum of the values of the other updates to the same place."""
        return gather(scatter(filled_like(data, 0), values, "add")) - values

    if reduction == "add":
        ddata, dused = dy, gather(dy)
    elif reduction == "none":  # Of several updates to one place, only one counts.
        numbers = flat_positions(indices)
        is_the_one = ops.Equal(gather(scatter(flat_positions(data), numbers)), numbers)
        ddata = scatter(dy, filled_like(used, 0))
        dused = ops.SelectV2(is_the_one, gather(dy), 0)
    elif reduction in ("max", "min"):  # The elements that tie for the extreme share the gradient equally.
        data_wins, update_wins = ops.Equal(data, y), ops.Equal(used, gather(y))
        tie_count = scatter(as_dtype(data_wins, dtypes.INT32), as_dtype(update_wins, dtypes.INT32), "add")
        share = dy / ops.Maximum(tie_count, 1)
        ddata, dused = ops.SelectV2(data_wins, share, 0), ops.SelectV2(update_wins, gather(share), 0)
    else:  # The product of the other updates cannot come from dividing by a zero, so zeros are treated apart.
        is_zero = ops.Equal(used, 0)
        nonzero = ops.SelectV2(is_zero, 1, used)
        other_zero_count = sum_of_others(as_dtype(is_zero, dy.data_type))
        other_zero = sum_of_others(ops.SelectV2(is_zero, used, 0))  # It is 0, but a second derivative needs its slope.
        factor = ops.SelectV2(other_zero_count < 1, 1, ops.SelectV2(other_zero_count < 2, other_zero, 0))
        ddata = scatter(dy, used)
        dused = gather(dy * scatter(data, nonzero)) / nonzero * factor
    return {"data": ddata, "updates": dused if uses_all_updates else padded_with_zeros(dused, origin, like=updates)}


@ScatterElements.sharding
def _scatter_elements_sharding(node: Node, axis: int) -> Iterable[Label]:
    return _dims_of_one_size(node, axis)


def _scatter_type(var: TensorType, indices: TensorType, updates: TensorType, axis: int) -> TensorType:
    checks.check_same_dtype(var, updates=updates)
    checks.check_dtype(dtypes.INDICES, indices=indices)
    checks.check_flat(indices=indices)
    if var.shape is not None:
        axis = checks.normalize_axis(axis, len(var.shape))
        require(axis > 0, "axis cannot be 0, which is the batch")
        checks.check_shape(checks.replace_dim(var.shape, axis, dims.UNKNOWN), updates=updates)
        if indices.shape and dims.differ(indices.shape[0], 1):
            dims.merge(indices.shape[0], var.shape[0], "the number of indices and the batch size")
    return var


@operator(_scatter_type, same_in_fixed_point=True, updated_ports={0: "var"}, linear_ports=linear_in(("var", "updates")))
def Scatter(
    var: Operand, indices: Auxiliary, updates: Operand, *, axis: int, reduce: Literal["update"] = "update"
) -> Tensor:
    """Gives var with `updates` written along `axis`, from position indices[b] on in batch b.

    A single index serves all batches, and `reduce` must be "update". This is how a KV cache grows. Where var is a
    variable that nothing else reads, and the result is assigned to it, the update is done in place. A run that then
    fails loses that variable.
    """
    return emit(Scatter, locals())


@Scatter.gradient
def _scatter_gradient(dy: Tensor, var: Tensor, indices: Tensor, updates: Tensor, axis: int, call: Call) -> Gradients:
    starts = ops.BroadcastTo(ops.Reshape(indices, [-1, 1]), [size_of(var, 0), 1])
    dupdates = GatherV2(dy, starts + count_up_to(dy, size_of(updates, axis)), axis, batch_dims=1)
    (dvar,) = call.again(var=dy, updates=filled_like(updates, 0))
    return {"var": dvar, "updates": dupdates}


@Scatter.sharding
def _scatter_sharding(node: Node, y: TensorType, indices: TensorType, axis: int) -> Iterator[Label]:
    has_index_for_each_batch = shape(indices) not in ((), (1,))
    for label in passing_through(node, dims_except(y, axis), ports=["var", "updates"]):
        if label.outputs[0] == 0 and has_index_for_each_batch:
            yield from unless_broadcast(node, [label._replace(inputs={**label.inputs, "indices": 0})])
        else:
            yield label

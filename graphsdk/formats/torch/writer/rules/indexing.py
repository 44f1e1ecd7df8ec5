"""The rules of the operators that gather, scatter and sort. torch itself refuses an index that is out of range."""

from collections.abc import Mapping

from graphsdk import ops
from graphsdk.formats.torch.writer.code import Code, call, converted
from graphsdk.formats.torch.writer.operands import Argument
from graphsdk.formats.torch.writer.rules.registry import rule
from graphsdk.ir import Node, OpDef, TensorType, dtypes
from graphsdk.ops.indexing_nd import RavelIndices

_TORCH_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}
_SEARCHES: Mapping[OpDef, str] = {ops.ArgMax: "argmax", ops.ArgMaxV2: "argmax", ops.ArgMin: "argmin"}


@rule(ops.GatherV2)
def gather(x: Argument, indices: Argument, axis: Argument, batch_dims: int, negative_index_support: bool) -> str:
    if not batch_dims and not negative_index_support and x.shape is not None and indices.shape is not None:
        if x.rank == 2 and axis.ints == [0] and x.dtype in dtypes.FLOATS:
            return f"F.embedding({indices}, {x})"
        if indices.rank == 1:
            return f"{x}.index_select({axis.item}, {indices})"
    return call(
        "operators.gather",
        x,
        indices,
        axis.item,
        batch_dims=batch_dims or None,
        from_end=negative_index_support or None,
    )


@rule(ops.GatherElements)
def gather_elements(x: Argument, index: Argument, dim: int) -> str:
    return f"{x}.gather({dim}, operators.from_start({index}, {x}.shape[{dim}]))"


@rule(ops.ScatterElements)
def scatter_elements(data: Argument, indices: Argument, updates: Argument, axis: int, reduction: str) -> str:
    index = f"operators.from_start({indices}, {data}.shape[{axis}])"
    if reduction == "none":
        return f"{data}.scatter({axis}, {index}, {updates})"
    result = f'{data.widened}.scatter_reduce({axis}, {index}, {updates.widened}, "{_TORCH_REDUCTIONS[reduction]}")'
    return converted(result, data.widened.dtype, data.dtype)


@rule(ops.Scatter)
def scatter(var: Argument, indices: Argument, updates: Argument, axis: int, code: Code) -> str:
    code.do(f"operators.write_at_({var}, {indices}, {updates}, axis={axis})")
    return str(var)


@rule(ops.UnsortedSegmentSum)
def segment_sum(x: Argument, segment_ids: Argument, num_segments: Argument) -> str:
    return f"operators.segment_sum({x}, {segment_ids}, {num_segments.item})"


@rule(RavelIndices)
def ravel_indices(indices: Argument, sizes: Argument, allow_negative: bool) -> str:
    return f"operators.ravel_indices({indices}, {sizes.sequence}, from_end={allow_negative})"


@rule(*_SEARCHES)
def index_of_extreme(x: Argument, dimension: Argument, node: Node, y: TensorType) -> str:
    return converted(f"{x}.{_SEARCHES[node.op]}({dimension.item})", dtypes.INT64, y.dtype)


def _values_and_indices(search: str, node: Node, code: Code) -> list[str]:
    values, indices = code.let_each(["values", "indices"], search)
    return [values, converted(indices, dtypes.INT64, node.types[1].dtype)]


@rule(ops.TopKV2)
def top_k(x: Argument, k: Argument, dim: int, largest: bool, node: Node, code: Code) -> list[str]:
    return _values_and_indices(call("operators.top_k", x, k.item, dim, largest=None if largest else False), node, code)


@rule(ops.Sort)
def sort(x: Argument, axis: int, descending: bool, node: Node, code: Code) -> list[str]:
    return _values_and_indices(call(f"{x}.sort", dim=axis, descending=descending or None, stable=True), node, code)

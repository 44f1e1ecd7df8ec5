"""Shapes, indexing and control flow in standard ONNX."""

import onnx

from graphsdk import ops
from graphsdk.formats.onnx.emitter import INT64_MAX, Emitter, Unsupported, ints_of, lowers, rank_of, shape_known, wide
from graphsdk.ir import Node, Value, dims, dtypes
from graphsdk.ops.control import branches
from graphsdk.ops.creation import DivideSize
from graphsdk.ops.reduce import is_long_sum
from graphsdk.ops.slicing import slice_key
from graphsdk.ops.state import Const


def _movable(e: Emitter, value: Value) -> str:
    """Runtimes move every dtype but bfloat16."""
    return e.widened(value) if value.type.dtype is dtypes.BF16 else e.get(value)


@lowers(Const)
def _const(e: Emitter, node: Node) -> list[str]:
    return []


@lowers(ops.Shape)
def _shape(e: Emitter, node: Node) -> str:
    return e.shape(e.get(node.operands[0]))


@lowers(DivideSize)
def _divide_size(e: Emitter, node: Node) -> str:
    return e.op("Squeeze", e.op("Div", e.vector(node.operands[0]), e.ints(node.attrs["parts"])))


@lowers(ops.Range)
def _range(e: Emitter, node: Node) -> str:
    start, limit, delta = (e.op("Squeeze", e.vector(value)) for value in node.operands)
    if node.attrs["is_closed"]:
        limit = e.op("Add", limit, e.op("Sign", delta))
    numbers = e.op("Range", start, limit, delta)
    # onnxruntime turns a Gather by a Range into a Slice, which reads negative bounds otherwise.
    # The maximum of one tensor is a copy that it does not see through.
    return e.op("Max", numbers)


@lowers(ops.ZerosLike)
def _zeros_like(e: Emitter, node: Node) -> str:
    return e.filled(0, dtypes.INT32, e.shape(e.get(node.operands[0])))


@lowers(ops.Fill)
def _fill(e: Emitter, node: Node) -> str:
    return e.op("Expand", e.op("Squeeze", _movable(e, node.operands[1])), e.vector(node.operands[0]))


@lowers(ops.BroadcastTo)
def _broadcast_to(e: Emitter, node: Node) -> str:
    return e.op("Expand", _movable(e, node.operands[0]), e.vector(node.operands[1]))


@lowers(ops.Reshape)
def _reshape(e: Emitter, node: Node) -> str:
    value, axis, count = node.operands[0], node.attrs["axis"], node.attrs["num_axes"]
    x, target = e.get(value), e.vector(node.operands[1])
    if (axis, count) == (0, -1):
        return e.op("Reshape", x, target, allowzero=1)
    start = axis if axis >= 0 else rank_of(value) + axis + 1
    stop = rank_of(value) if count == -1 else start + count
    # ONNX cannot work out a -1 if one of the other dimensions is empty, so it is worked out from the run alone.
    run_size = e.op("ReduceProd", e.shape(x, start, end=stop))
    is_open = e.test("Equal", target, e.ints(-1))
    known_size = e.op("Max", e.op("Abs", e.op("ReduceProd", target)), e.ints(1))
    target = e.where(is_open, e.op("Div", run_size, known_size), target)
    return e.op("Reshape", x, e.op("Concat", e.shape(x, end=start), target, e.shape(x, stop), axis=0), allowzero=1)


@lowers(ops.Transpose)
def _transpose(e: Emitter, node: Node) -> str:
    x, given = e.get(node.operands[0]), ints_of(node.operands[1])
    perm = [axis % len(given) for axis in given]
    # onnxruntime takes any Transpose beside a Gemm for a swap, even one that moves nothing.
    return x if perm == sorted(perm) else e.op("Transpose", x, perm=perm)


@lowers(ops.Squeeze, ops.Unsqueeze)
def _squeeze(e: Emitter, node: Node) -> str:
    x, axes = e.get(node.operands[0]), node.attrs.get("axes", node.attrs.get("axis"))
    return e.op(node.op.name, x, e.ints(*axes)) if axes else e.op("Squeeze", x) if node.op.name == "Squeeze" else x


@lowers(ops.ConcatV2)
def _concat(e: Emitter, node: Node) -> str:
    return e.op("Concat", *map(e.get, node.operands[:-1]), axis=ints_of(node.operands[-1])[0])


@lowers(ops.Split, ops.SplitV)
def _split(e: Emitter, node: Node) -> list[str]:
    count = len(node.types)
    if node.op.name == "Split":
        return e.equal_parts(_movable(e, node.operands[1]), count, axis=ints_of(node.operands[0])[0])
    x, sizes, (axis,) = _movable(e, node.operands[0]), e.vector(node.operands[1]), ints_of(node.operands[2])
    if -1 in (node.operands[1].type.ints or [-1]):
        rest = e.op("Sub", e.size(x, axis), e.op("Add", e.op("ReduceSum", sizes), e.ints(1)))
        sizes = e.where(e.test("Equal", sizes, e.ints(-1)), rest, sizes)
    return e.multi("Split", [x, sizes], [e.dtypes[x]] * count, axis=axis)


@lowers(ops.Slice)
def _slice(e: Emitter, node: Node) -> str:
    starts, sizes = map(e.vector, node.operands[1:])
    ends = e.where(e.test("Equal", sizes, e.ints(-1)), e.ints(INT64_MAX), e.op("Add", starts, sizes))
    return e.op("Slice", e.get(node.operands[0]), starts, ends)


@lowers(ops.StridedSlice)
def _strided_slice(e: Emitter, node: Node) -> str:
    source, x = node.operands[0].type.shape or (), e.get(node.operands[0])
    begin, end, strides = node.operands[1:]
    masks = {name: mask for name, mask in node.attrs.items() if mask}
    if None in (begin.type.ints, end.type.ints) and masks.keys() <= {"begin_mask", "end_mask"}:
        steps = ints_of(strides)
        if min(steps) > 0:
            starts, stops = (
                e.where(e.const([node.attrs[name] >> at & 1 for at in range(len(steps))], dtypes.BOOL), *choices)
                for name, choices in (
                    ("begin_mask", (e.ints(0), e.vector(begin))),
                    ("end_mask", (e.ints(INT64_MAX), e.vector(end))),
                )
            )
            return e.op("Slice", x, starts, stops, e.ints(*range(len(steps))), e.ints(*steps))
    key = slice_key(rank_of(node.operands[0]), ints_of(begin), ints_of(end), ints_of(strides), node.attrs)
    entries = [item for item in key if item is not None]
    bounds = []
    for axis, item in enumerate(entries):
        if isinstance(item, int):
            bounds.append((item, item + 1 or INT64_MAX, axis, 1))
        elif item.step > 0 and item != slice(None, None, 1):
            bounds.append((item.start or 0, INT64_MAX if item.stop is None else item.stop, axis, item.step))
        elif item.step < 0:
            if (item.start or 0) < -1 and not dims.is_static(source[axis]):  # ONNX clamps where numpy gives nothing.
                raise Unsupported("a backward slice from a negative start needs a fixed size")
            is_empty = dims.is_static(source[axis]) and not range(int(source[axis]))[item]
            start, stop = -1 if item.start is None else item.start, -INT64_MAX if item.stop is None else item.stop
            bounds.append((0, 0, axis, 1) if is_empty else (start, stop, axis, item.step))
    if bounds:
        x = e.op("Slice", x, *(e.ints(*column) for column in zip(*bounds, strict=True)))
    if dropped := [axis for axis, item in enumerate(entries) if isinstance(item, int)]:
        x = e.op("Squeeze", x, e.ints(*dropped))
    added = [axis for axis, item in enumerate(item for item in key if not isinstance(item, int)) if item is None]
    return e.op("Unsqueeze", x, e.ints(*added)) if added else x


@lowers(ops.GatherV2)
def _gather(e: Emitter, node: Node) -> str:
    table, picks, axis_input = node.operands
    x, indices, (axis,) = e.get(table), e.get(picks, dtypes.INT64), ints_of(axis_input)
    if not (batch := node.attrs["batch_dims"]):
        return e.op("Gather", x, indices, axis=axis)
    rank, axis, batch = rank_of(table), axis % rank_of(table), batch + rank_of(picks) * (batch < 0)
    # GatherND indexes the dimension right after the batch, so the axis goes there and the result comes back.
    x = e.op("Transpose", x, perm=[*range(batch), axis, *range(batch, axis), *range(axis + 1, rank)])
    found, end = e.op("GatherND", x, e.op("Unsqueeze", indices, e.ints(-1)), batch_dims=batch), rank_of(picks)
    middle = range(end, end + axis - batch)
    return e.op(
        "Transpose",
        found,
        perm=[*range(batch), *middle, *range(batch, end), *range(middle.stop, rank_of(node.outputs[0]))],
    )


@lowers(ops.GatherElements)
def _gather_elements(e: Emitter, node: Node) -> str:
    return e.op("GatherElements", *map(e.get, node.operands), axis=node.attrs["dim"])


@lowers(ops.ScatterElements)
def _scatter_elements(e: Emitter, node: Node) -> str:
    data, indices, updates = node.operands
    axis, reduction, dtype = node.attrs["axis"], node.attrs["reduction"], wide(data.type.dtype)
    if reduction == "add" and dtype is dtypes.FP32 and is_long_sum(shape_known(indices), [axis], is_vectorized=False):
        dtype = dtypes.FP64
    used = e.op("Slice", e.get(updates, dtype), e.ints(*[0] * rank_of(indices)), e.shape(e.get(indices)))
    return e.op("ScatterElements", e.get(data, dtype), e.get(indices), used, axis=axis, reduction=reduction)


@lowers(ops.Scatter)
def _scatter(e: Emitter, node: Node) -> str:
    var, starts, updates = _movable(e, node.operands[0]), e.vector(node.operands[1]), _movable(e, node.operands[2])
    rank = rank_of(node.operands[0])
    axis = node.attrs["axis"] % rank
    steps = e.reshape(e.count_up_to(e.size(updates, axis)), -1, *[1] * (rank - axis - 1))
    places = e.op("Expand", e.op("Add", e.reshape(starts, -1, *[1] * (rank - 1)), steps), e.shape(updates))
    return e.op("ScatterElements", var, places, updates, axis=axis)


@lowers(ops.If)
def _if(e: Emitter, node: Node) -> list[str]:
    cond, *arguments = node.operands
    truth = e.op("Size", e.get(cond), dtype=dtypes.INT64) if rank_of(cond) else e.get(cond)
    condition, names, outer = e.cast(truth, dtypes.BOOL), list(map(e.get, arguments)), e.nodes
    graphs = {}
    for attribute, branch in branches(node).items():
        e.nodes = []
        for data, name in zip(branch.inputs, names, strict=False):
            e.bind(data.outputs[0], name)
        for inner in branch.nodes:
            if not inner.is_input:
                e.lower(inner)
        results = e.as_outputs([e.get(value) for value in branch.outputs])
        outputs = [onnx.helper.make_tensor_value_info(n, dtypes.onnx_number(e.dtypes[n]), None) for n in results]
        graphs[attribute] = onnx.helper.make_graph(e.nodes, attribute, [], outputs)
    e.nodes = outer
    return e.multi("If", [condition], [type.dtype for type in node.types], **graphs)

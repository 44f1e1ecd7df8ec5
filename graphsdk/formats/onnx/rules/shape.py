"""Reshaping and transposing in standard ONNX."""

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, constant_ints, onnx_rule, rank_of
from graphsdk.ir import Node


@onnx_rule(ops.Reshape)
def reshape(emitter: Emitter, node: Node) -> str:
    value = node.input("x")
    x = emitter.get(value)
    target = emitter.int_vector(node.input("shape"))
    axis, axis_count = node.attrs["axis"], node.attrs["num_axes"]
    if (axis, axis_count) == (0, -1):
        return emitter.reshape_to(x, target)

    # The target replaces only the dimensions from start to stop.
    start = axis if axis >= 0 else rank_of(value) + axis + 1
    stop = rank_of(value) if axis_count == -1 else start + axis_count
    # ONNX cannot work out a -1 if another dimension is empty, so it is worked out from the replaced ones alone.
    replaced_size = emitter.op("ReduceProd", emitter.shape(x, start, end=stop))
    is_minus_one = emitter.predicate("Equal", target, emitter.ints(-1))
    given_size = emitter.op("Max", emitter.op("Abs", emitter.op("ReduceProd", target)), emitter.ints(1))
    target = emitter.where(is_minus_one, emitter.op("Div", replaced_size, given_size), target)
    return emitter.reshape_to(x, emitter.concat(emitter.shape(x, end=start), target, emitter.shape(x, stop)))


@onnx_rule(ops.Transpose)
def _transpose(emitter: Emitter, node: Node) -> str:
    x = emitter.get(node.input("x"))
    axes = constant_ints(node.input("perm"))
    perm = [axis % len(axes) for axis in axes]
    if perm == sorted(perm):  # onnxruntime takes any Transpose beside a Gemm for a swap, even one that moves nothing.
        return x
    return emitter.op("Transpose", x, perm=perm)


@onnx_rule(ops.Squeeze)
def _squeeze(emitter: Emitter, node: Node) -> str:
    x = emitter.get(node.input("x"))
    axes = node.attrs["axis"]
    return emitter.op("Squeeze", x, emitter.ints(*axes)) if axes else emitter.op("Squeeze", x)


@onnx_rule(ops.Unsqueeze)
def _unsqueeze(emitter: Emitter, node: Node) -> str:
    x = emitter.get(node.input("x"))
    axes = node.attrs["axes"]
    return emitter.op("Unsqueeze", x, emitter.ints(*axes)) if axes else x

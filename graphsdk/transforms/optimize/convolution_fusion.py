"""The pass that joins a convolution by a constant filter with the batch norm and the addition that follow it."""

from typing import NamedTuple

import numpy as np

from graphsdk import ops
from graphsdk.builder import Replay, rewrite, value_of
from graphsdk.ir import ArrayWeight, Node, Value, dims, dtypes
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph
from graphsdk.ops.channel_norms import BATCH_NORM_PARAMETERS
from graphsdk.ops.convolution import FusedConv2D, settings_of
from graphsdk.transforms.optimize.patterns import can_absorb, new_inputs, nodes_without_controls


class _ConvolutionMatch(NamedTuple):
    convolution: Node
    scale_and_bias: tuple[Array, Array] | None  # They stand for a batch norm and the convolution's own bias.
    addend: Value | None


def fuse_convolution(graph: Graph) -> Graph:
    """Turn each fp32 convolution by a constant filter into a FusedConv2D.

    The batch norm's factor stays an input of its own, so that no scaled copy of the filter is added to the graph.
    """
    matches: dict[Node, _ConvolutionMatch] = {}  # by the last node of the pattern
    for node in filter(_has_constant_filter, nodes_without_controls(graph)):
        last = node
        scale_and_bias = addend = None
        reader = _only_reader(graph, last)
        if reader is not None and (scale_and_bias := _folded_batch_norm(node, reader)):
            last, reader = reader, _only_reader(graph, reader)
        if reader is not None and reader not in matches and (addend := _other_addend(reader, last.outputs[0])):
            last = reader
        matches[last] = _ConvolutionMatch(node, scale_and_bias, addend)

    def fuse(replay: Replay, last: Node) -> None:
        convolution, scale_and_bias, addend = matches[last]
        scale: Value | None = None
        bias = convolution.optional_input("bias")
        bias = bias and replay.values[bias]
        if scale_and_bias:
            scale, bias = (value_of(replay.draft.constant(ArrayWeight(array))) for array in scale_and_bias)
        inputs = [addend and replay.values[addend], *new_inputs(replay, convolution, "x", "filter"), scale, bias]
        replay.copy(last, op=FusedConv2D, inputs=inputs, attrs=settings_of(convolution.attrs))

    return rewrite(graph, matches, fuse)


def _has_constant_filter(node: Node) -> bool:
    """Whether the node is such a convolution in fp32. In a half type, fusing would leave out the graph's roundings."""
    if not node.traits.convolution or node.input("x").type.shape is None:
        return False
    return node.input("filter").node.is_constant and all(value.type.dtype is dtypes.FP32 for value in node.operands)


def _only_reader(graph: Graph, node: Node) -> Node | None:
    (value,) = node.outputs
    reader = next(iter(graph.users[value]), None)
    return reader if reader is not None and not reader.controls and can_absorb(graph, reader, value) else None


def _folded_batch_norm(convolution: Node, norm: Node) -> tuple[Array, Array] | None:
    """Return the factor and the bias for each channel, if the node is a batch norm that constants can stand for."""
    if norm.op is not ops.BNInfer or convolution.attrs["data_format"] != "NCHW":
        return None
    parameters = [*map(norm.input, BATCH_NORM_PARAMETERS), *convolution.input_list("bias")]
    if not all(value.node.is_constant for value in parameters):
        return None
    scale, offset, mean, variance, *bias = (value.node.attrs["value"].read().astype(np.float64) for value in parameters)
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + norm.attrs["epsilon"])
        folded = factor.astype(np.float32), ((sum(bias) - mean) * factor + offset).astype(np.float32)
    return folded if np.isfinite(folded).all() else None


def _other_addend(add: Node, result: Value) -> Value | None:
    """Return what the node adds to a result, if it is an Add that neither broadcasts nor promotes."""
    if add.op is not ops.Add or dims.UNKNOWN in (result.type.shape or ()):
        return None
    others = [value for value in add.operands if value != result]
    return others[0] if others and others[0].type == result.type else None

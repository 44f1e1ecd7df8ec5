"""Padding in standard ONNX. Settings that onnxruntime's Pad lacks are left to the decomposition."""

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, constant_ints, onnx_rule
from graphsdk.formats.onnx.rules.limits import rule_covers
from graphsdk.ir import Node, dims, dtypes
from graphsdk.ops.padding import pad_pairs

_PADDED_AS_THEY_ARE = {dtypes.FP32, dtypes.FP64, dtypes.INT8, dtypes.UINT8, dtypes.INT32, dtypes.INT64}


@rule_covers(ops.PadV3)
def _fits_pad(node: Node) -> bool:
    """onnxruntime's Pad fails on some mixtures of cropping and padding, and reflects or wraps x only once."""
    paddings, sizes = node.input("paddings").type.ints, node.input("x").type.shape
    if not paddings or not sizes or min(paddings) < 0 or node.type.dtype not in _PADDED_AS_THEY_ARE | dtypes.HALVES:
        return False
    if node.attrs["mode"] == "constant":
        return True
    pairs = pad_pairs(paddings, node.attrs["paddings_contiguous"])
    return all(
        max(pair) == 0 or (dims.is_static(size) and max(pair) < int(size))
        for size, pair in zip(sizes, pairs, strict=True)
    )


@onnx_rule(ops.PadV3)
def _pad(emitter: Emitter, node: Node) -> str:
    dtype = dtypes.FP32 if node.type.dtype in dtypes.HALVES else node.type.dtype
    befores, afters = zip(
        *pad_pairs(constant_ints(node.input("paddings")), node.attrs["paddings_contiguous"]), strict=True
    )
    inputs = [emitter.get(node.input("x"), dtype), emitter.ints(*befores, *afters)]
    mode = node.attrs["mode"]
    if mode == "constant":
        value = node.optional_input("constant_values")
        scalar = emitter.const(0, dtype) if value is None else emitter.reshape(emitter.get(value, dtype))
        # onnxruntime's optimiser would move a padding of zeros into a MaxPool, whose own padding never counts.
        inputs.append(emitter.hide_from_optimizer(scalar))
    return emitter.op("Pad", *inputs, mode="wrap" if mode == "circular" else mode)

"""The batch norm in standard ONNX. The group norm is written as its decomposition."""

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, onnx_rule
from graphsdk.formats.onnx.rules.limits import rule_covers
from graphsdk.ir import Node, dtypes
from graphsdk.ops.channel_norms import BATCH_NORM_PARAMETERS


@rule_covers(ops.BNInfer)
def _fits_batch_normalization(node: Node) -> bool:
    return node.type.dtype is not dtypes.FP64  # ONNX holds epsilon in fp32.


@onnx_rule(ops.BNInfer)
def _batch_norm(emitter: Emitter, node: Node) -> str:
    inputs = [emitter.get(node.input(port), dtypes.FP32) for port in ("x", *BATCH_NORM_PARAMETERS)]
    return emitter.op("BatchNormalization", *inputs, epsilon=node.attrs["epsilon"])

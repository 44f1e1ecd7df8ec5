"""Products with weights in block formats, on onnxruntime's MatMulNBits."""

import numpy as np

from graphsdk.formats.onnx.emitter import MICROSOFT, Emitter, rank_of
from graphsdk.ir import ArrayWeight, Node, dtypes
from graphsdk.ir.dtypes import BLOCK_SIZE
from graphsdk.ir.weights import blocks
from graphsdk.ops import linalg

_INT8_ACTIVATIONS = 4  # the accuracy level that rounds each block of x to int8, as llama.cpp does


def fits(node: Node) -> bool:
    is_product = node.traits.transpose_flags is not None and linalg.transposes(node) == (False, True)
    return is_product and node.type.dtype is not dtypes.FP64 and node.operands[0].type.shape is not None


def product(e: Emitter, node: Node) -> str:
    """A 5-bit code fits the 8-bit form exactly. Offsets go beside the kernel, which is 40 times slower with them."""
    x, weight = e.get(node.operands[0], dtypes.FP32), node.operands[1].node.attrs["value"]
    (rows, depth), bits = weight.shape, 4 if dtypes.BLOCKS[weight.dtype].bits == 4 else 8
    codes, scales, offsets = blocks.take_apart(weight.read(), weight.dtype)
    unsigned = codes.view(np.uint8)
    unsigned += 1 << (bits - 1)
    stored = unsigned if bits == 8 else unsigned[:, 0::2] | unsigned[:, 1::2] << 4
    count = depth // BLOCK_SIZE
    operands = [
        e.weight(ArrayWeight(stored.reshape(rows, count, -1))),
        e.weight(ArrayWeight(scales.reshape(rows, count))),
    ]
    attrs = {"K": depth, "N": rows, "bits": bits, "block_size": BLOCK_SIZE, "accuracy_level": _INT8_ACTIVATIONS}
    y = e.op("MatMulNBits", x, *operands, dtype=dtypes.FP32, domain=MICROSOFT, **attrs)
    if offsets is None:
        return y
    in_blocks = e.reshape(x, *[0] * (rank_of(node.operands[0]) - 1), count, BLOCK_SIZE)
    sums = e.op("ReduceSum", in_blocks, e.ints(-1), keepdims=0)
    return e.op("Add", y, e.op("MatMul", sums, e.weight(ArrayWeight(offsets.reshape(rows, count).T))))

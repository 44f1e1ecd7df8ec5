"""Products with weights in block formats, on onnxruntime's MatMulNBits."""

import numpy as np

from graphsdk.formats.onnx.emitter import Emitter, rank_of
from graphsdk.ir import ArrayWeight, Node, dtypes
from graphsdk.ir.dtypes import BLOCK_SIZE, Array
from graphsdk.ir.weights import blocks
from graphsdk.ops import linalg
from graphsdk.runtime.engines.onnxruntime.emitter import CONTRIB_DOMAIN

_INT8_ACTIVATIONS = 4  # This accuracy level rounds each block of x to int8, as llama.cpp does.


def fits_matmul_nbits(node: Node) -> bool:
    """Whether a node that reads a block format is x times the transposed weight, in at most fp32."""
    if node.traits.transpose_flags is None or linalg.transposes(node) != (False, True):
        return False
    return node.type.dtype is not dtypes.FP64 and node.input("x1").type.shape is not None


def product(emitter: Emitter, node: Node) -> str:
    """Return x1 times the transposed x2, without the bias."""
    x = emitter.get(node.input("x1"), dtypes.FP32)
    weight = node.input("x2").node.attrs["value"]
    row_count, depth = weight.shape
    block_count = depth // BLOCK_SIZE
    bits = 4 if dtypes.BLOCKS[weight.dtype].bits == 4 else 8  # A 5-bit code fits the 8-bit form exactly.
    codes, scales, offsets = blocks.take_apart(weight.read(), weight.dtype)
    y = emitter.op(
        "MatMulNBits",
        x,
        emitter.weight(ArrayWeight(_repack(codes, bits).reshape(row_count, block_count, -1))),
        emitter.weight(ArrayWeight(scales.reshape(row_count, block_count))),
        domain=CONTRIB_DOMAIN,
        K=depth,
        N=row_count,
        bits=bits,
        block_size=BLOCK_SIZE,
        accuracy_level=_INT8_ACTIVATIONS,
    )
    if offsets is None:
        return y

    # MatMulNBits is 40 times slower with offsets. So each block's offset is multiplied by the sum of its part of x.
    leading_sizes = [0] * (rank_of(node.input("x1")) - 1)
    x_in_blocks = emitter.reshape(x, *leading_sizes, block_count, BLOCK_SIZE)
    block_sums = emitter.op("ReduceSum", x_in_blocks, emitter.ints(-1), keepdims=0)
    offset_matrix = emitter.weight(ArrayWeight(offsets.reshape(row_count, block_count).T))
    return emitter.op("Add", y, emitter.op("MatMul", block_sums, offset_matrix))


def _repack(codes: Array, bits: int) -> Array:
    """Return signed codes as MatMulNBits stores them: unsigned, and two to a byte if they fit. It changes `codes`."""
    unsigned = codes.view(np.uint8)
    unsigned += 1 << (bits - 1)
    if bits == 8:
        return unsigned
    return unsigned[:, 0::2] | (unsigned[:, 1::2] << 4)

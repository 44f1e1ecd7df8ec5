"""Encoding and decoding the block formats, with the codecs of the gguf package.

A packed array has the dtype uint8, and each of its rows holds that row's blocks one after another.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from graphsdk.errors import ConfigError, RuleError, require
from graphsdk.ir import dtypes
from graphsdk.ir.dtypes import BLOCK_SIZE, Array, DataType
from graphsdk.support.gguf_internals import can_decode as can_decode  # part of this module's interface
from graphsdk.support.optional import optional_module

# The types in which weights can be stored, under the names that ggml, the tensor library of llama.cpp, gives them.
STORAGE = dtypes.BLOCKS_BY_NAME | {"f16": dtypes.FP16, "f32": dtypes.FP32}
_BLOCKS_PER_CHUNK = 4096  # With this many at a time, a codec's temporary arrays stay in the CPU's cache.


def storage_type(name: Any) -> DataType:
    """Return the type in STORAGE that a user gave by name or as a DataType, or raise a ConfigError."""
    found = STORAGE.get(name.lower()) if isinstance(name, str) else name
    if not isinstance(found, DataType) or found not in STORAGE.values():
        raise ConfigError(f"there is no type {name!r:.40}; use one of {', '.join(STORAGE)}")
    return found


def short_name(dtype: DataType) -> str:
    """Return ggml's name for a type, such as "f16" or "q4_0"."""
    return {dtypes.FP16: "f16", dtypes.BF16: "bf16", dtypes.FP32: "f32", dtypes.FP64: "f64"}.get(dtype, str(dtype))


def ggml_type(dtype: DataType) -> Any:
    """Return the gguf package's enum member for a type."""
    return optional_module("gguf").GGMLQuantizationType[short_name(dtype).upper()]


def _apply_in_chunks(codec: Callable[[Array], Array], blocks: Array, *, width: int, dtype: type) -> Array:
    """Apply a codec to an array with one block in each row. Each block gives `width` elements of `dtype`."""
    result: Array = np.empty((len(blocks), width), dtype)
    for start in range(0, len(blocks), _BLOCKS_PER_CHUNK):
        chunk = slice(start, start + _BLOCKS_PER_CHUNK)
        result[chunk] = codec(blocks[chunk].reshape(1, -1)).reshape(-1, width)
    return result


def encode(array: Array, dtype: DataType) -> Array:
    """Convert floats to a type of STORAGE, or raise a RuleError if they are not finite or are too large for it."""
    with np.errstate(all="ignore"):
        values = array.astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise RuleError(f"it holds {'NaN' if np.isnan(values).any() else 'inf'}; get the weights again")
        if dtype in dtypes.BLOCKS:
            quantize = functools.partial(optional_module("gguf").quantize, qtype=ggml_type(dtype))
            block_bytes = dtypes.BLOCKS[dtype].nbytes
            blocks = _apply_in_chunks(quantize, values.reshape(-1, BLOCK_SIZE), width=block_bytes, dtype=np.uint8)
            result = blocks.reshape(dtypes.packed_shape(dtype, array.shape))
            stored_floats = _headers(blocks, dtype)
        else:
            result = values.astype(dtype.numpy, copy=False)
            stored_floats = result
    require(np.isfinite(stored_floats).all(), f"its values are too large for {short_name(dtype)}; use f32")
    return result


def decode(packed: Array, dtype: DataType) -> Array:
    """Return the values of a packed array, in fp32."""
    return decode_ggml(packed, ggml_type(dtype).name)


def block_layout(type_name: str) -> tuple[int, int]:
    """Return the number of elements and the number of bytes in a block of a ggml type, such as Q6_K."""
    gguf = optional_module("gguf")
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    return block_size, block_bytes


def decode_ggml(packed: Array, type_name: str) -> Array:
    """Return the fp32 values of an array that is packed in any ggml type that the gguf package can decode."""
    gguf = optional_module("gguf")
    dequantize = functools.partial(gguf.dequantize, qtype=gguf.GGMLQuantizationType[type_name])
    block_size, block_bytes = block_layout(type_name)
    with np.errstate(all="ignore"):
        values = _apply_in_chunks(dequantize, packed.reshape(-1, block_bytes), width=block_size, dtype=np.float32)
    return values.reshape(*packed.shape[:-1], packed.shape[-1] // block_bytes * block_size)


def _headers(blocks: Array, dtype: DataType) -> Array:
    """Return a view of the fp16 numbers that each block starts with: its scale, and in some formats its minimum."""
    header_bytes = 4 if dtypes.BLOCKS[dtype].has_minimum else 2
    return blocks[:, :header_bytes].view(np.float16)


class Codes(NamedTuple):
    """Blocks as separate arrays, such that value = code * scale + offset. The codes are centred on 0."""

    codes: Array  # int8, of the shape [blocks, 32]
    scales: Array  # one for each block
    offsets: Array | None  # one for each block, or None if the format has no minimum


def take_apart(packed: Array, dtype: DataType) -> Codes:
    """Split a packed array into its integer codes, its scales and its offsets."""
    block_format = dtypes.BLOCKS[dtype]
    blocks = packed.reshape(-1, block_format.nbytes).copy()
    headers = _headers(blocks, dtype)
    scales = headers[:, 0].astype(np.float32)
    offsets = None
    # The codec has no call that returns the codes. With a scale of 1, they are the values that it decodes.
    headers[:, 0] = 1
    if block_format.has_minimum:
        # These formats count their codes from 0 up. A minimum of -middle centres them, and the offset makes up for it.
        middle = 1 << (block_format.bits - 1)
        offsets = headers[:, 1].astype(np.float32) + middle * scales
        headers[:, 1] = -middle
    codes = _apply_in_chunks(lambda chunk: decode(chunk, dtype), blocks, width=BLOCK_SIZE, dtype=np.int8)
    return Codes(codes, scales, offsets)

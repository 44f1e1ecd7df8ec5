"""Block formats, through the codecs of the gguf package. A packed array is bytes, with each row's blocks in a row."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from graphsdk.errors import ConfigError, RuleError, require
from graphsdk.ir import dtypes
from graphsdk.ir.dtypes import BLOCK_SIZE, Array, DataType
from graphsdk.support.optional import optional_module

# What weights can be stored as, under ggml's names.
STORAGE = dtypes.BLOCKS_BY_NAME | {"f16": dtypes.FP16, "f32": dtypes.FP32}
_CHUNK = 4096  # blocks; a codec's temporaries then stay in the cache


def storage_type(name: Any) -> DataType:
    found = STORAGE.get(name.lower()) if isinstance(name, str) else name
    if not isinstance(found, DataType) or found not in STORAGE.values():
        raise ConfigError(f"there is no type {name!r:.40}; use one of {', '.join(STORAGE)}")
    return found


def short_name(dtype: DataType) -> str:
    return {dtypes.FP16: "f16", dtypes.BF16: "bf16", dtypes.FP32: "f32", dtypes.FP64: "f64"}.get(dtype, str(dtype))


def ggml_type(dtype: DataType) -> Any:
    return optional_module("gguf").GGMLQuantizationType[short_name(dtype).upper()]


def _by_chunks(codec: Callable[[Array], Array], blocks: Array, width: int, dtype: type) -> Array:
    result: Array = np.empty((len(blocks), width), dtype)
    for start in range(0, len(blocks), _CHUNK):
        result[start : start + _CHUNK] = codec(blocks[start : start + _CHUNK].reshape(1, -1)).reshape(-1, width)
    return result


def encode(array: Array, dtype: DataType) -> Array:
    """Floats in any type of STORAGE. What the type cannot hold is refused."""
    with np.errstate(all="ignore"):
        values = array.astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise RuleError(f"it holds {'NaN' if np.isnan(values).any() else 'inf'}; get the weights again")
        if dtype not in dtypes.BLOCKS:
            result = scales = values.astype(dtype.numpy, copy=False)
        else:
            quantize, kind, size = optional_module("gguf").quantize, ggml_type(dtype), dtypes.BLOCKS[dtype]
            blocks = _by_chunks(lambda x: quantize(x, kind), values.reshape(-1, BLOCK_SIZE), size.nbytes, np.uint8)
            result, scales = blocks.reshape(dtypes.packed_shape(dtype, array.shape)), _headers(blocks, dtype)
    require(np.isfinite(scales).all(), f"its values are too large for {short_name(dtype)}; use f32")
    return result


def decode(packed: Array, dtype: DataType) -> Array:
    """The values of a packed array, in fp32."""
    return decode_ggml(packed, ggml_type(dtype).name)


def block_layout(type_name: str) -> tuple[int, int]:
    """The number of elements and the number of bytes in a block of a ggml type, such as Q6_K."""
    gguf = optional_module("gguf")
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
    return block_size, block_bytes


def decode_ggml(packed: Array, type_name: str) -> Array:
    """The values, in fp32, of an array that is packed in any ggml type for which the gguf package has a decoder."""
    gguf = optional_module("gguf")
    kind = gguf.GGMLQuantizationType[type_name]
    block_size, block_bytes = block_layout(type_name)
    with np.errstate(all="ignore"):
        values = _by_chunks(lambda x: gguf.dequantize(x, kind), packed.reshape(-1, block_bytes), block_size, np.float32)
    return values.reshape(*packed.shape[:-1], packed.shape[-1] // block_bytes * block_size)


@functools.cache
def can_decode(type_name: str) -> bool:
    _, block_bytes = block_layout(type_name)
    try:
        decode_ggml(np.zeros(block_bytes, np.uint8), type_name)
    except NotImplementedError:
        return False
    return True


def _headers(blocks: Array, dtype: DataType) -> Array:
    """A view of the fp16 numbers that each block starts with: its scale, and in some formats its minimum."""
    return blocks[:, : 4 if dtypes.BLOCKS[dtype].has_minimum else 2].view(np.float16)


class Codes(NamedTuple):
    """value = code * scale + offset, with a scale and an offset for each block. The codes centre on 0."""

    codes: Array  # int8 [blocks, 32]
    scales: Array
    offsets: Array | None


def take_apart(packed: Array, dtype: DataType) -> Codes:
    format = dtypes.BLOCKS[dtype]
    blocks = packed.reshape(-1, format.nbytes).copy()
    scales, *minima = _headers(blocks, dtype).astype(np.float32).T
    middle = 1 << (format.bits - 1)
    _headers(blocks, dtype)[:] = (1, -middle) if minima else 1  # With these the codec gives the bare codes.
    codes = _by_chunks(lambda x: decode(x, dtype), blocks, BLOCK_SIZE, np.int8)
    return Codes(codes, scales, minima[0] + middle * scales if minima else None)

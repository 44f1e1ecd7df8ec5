"""The types in which a model's graph holds its weights and computes."""

from typing import NamedTuple

from graphsdk.builder.constants import as_weight
from graphsdk.errors import ConfigError
from graphsdk.ir import MissingWeight, Weight, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.weights.derived import Quantized, Transposed

FLOATS_BY_NAME = {
    **dict.fromkeys(("fp32", "f32", "float32"), dtypes.FP32),
    **dict.fromkeys(("bf16", "bfloat16"), dtypes.BF16),
    **dict.fromkeys(("fp16", "f16", "float16"), dtypes.FP16),
}
_BY_NAME = FLOATS_BY_NAME | dtypes.BLOCKS_BY_NAME


class Precision(NamedTuple):
    """What a `dtype` means for each tensor of a graph."""

    floats: DataType  # of the activations, the KV cache, and the weights that are not in blocks
    blocks: DataType | None = None  # of the matrices whose rows hold whole blocks
    keeps_stored_blocks: bool = False  # whether a matrix that a GGUF file has in a block format stays in it

    def packs(self, shape: tuple[int, ...]) -> bool:
        """Return whether a weight of this shape is converted to a block format."""
        return self.blocks is not None and len(shape) == 2 and shape[1] % dtypes.BLOCK_SIZE == 0

    def convert(self, weight: Weight, name: str) -> Weight:
        """Return a weight in the type that the graph holds it in. Error messages call it `name`."""
        if self.keeps_stored_blocks and weight.dtype in dtypes.BLOCKS and len(weight.shape) == 2:
            return weight
        dtype = self.blocks if self.blocks is not None and self.packs(weight.shape) else self.floats
        return converted(weight, dtype, name)


def precision_of(dtype: str | DataType | None) -> Precision:
    """Return the meaning of a user's `dtype`, or raise a ConfigError."""
    if dtype is None:
        return Precision(dtypes.FP32, keeps_stored_blocks=True)
    found = _BY_NAME.get(dtype.lower()) if isinstance(dtype, str) else dtype
    if not isinstance(found, DataType) or found not in _BY_NAME.values():
        names = ", ".join(["fp32", "bf16", "fp16", *dtypes.BLOCKS_BY_NAME])
        raise ConfigError(f"dtype must be one of {names}; got {dtype!r:.40}")
    return Precision(dtypes.FP16, blocks=found) if found in dtypes.BLOCKS else Precision(found)


def converted(weight: Weight, dtype: DataType, name: str) -> Weight:
    """Return a weight in another type. It is rounded only when it is read, so a rank converts just its own part."""
    if weight.dtype is dtype:
        return weight
    if isinstance(weight, MissingWeight):
        return weight.converted(dtype)
    floats = as_weight(weight, dtypes.FP32)
    return floats if dtype is dtypes.FP32 else Quantized(floats, dtype, name)


def transposed(matrix: Weight) -> Weight:
    """Return the transpose of a matrix, without reading it."""
    if isinstance(matrix, MissingWeight):
        return MissingWeight(matrix.dtype, matrix.shape[::-1], f"{matrix.identity}.T")
    return Transposed(matrix)

"""Element types, under GE's names and numbers, and the one rule for mixing them."""

import enum
import functools
from typing import Any, NamedTuple, cast

import numpy as np

from graphsdk.errors import RuleError

Array = np.ndarray[Any, Any]


class DataType(enum.IntEnum):
    DT_FLOAT = 0
    DT_FLOAT16 = 1
    DT_INT8 = 2
    DT_INT32 = 3
    DT_UINT8 = 4
    DT_INT16 = 6
    DT_UINT16 = 7
    DT_UINT32 = 8
    DT_INT64 = 9
    DT_UINT64 = 10
    DT_DOUBLE = 11
    DT_BOOL = 12
    DT_BF16 = 27
    # Block formats, for constants only. GE has none of these; the numbers are ggml's plus 1000.
    DT_Q4_0 = 1002
    DT_Q4_1 = 1003
    DT_Q5_0 = 1006
    DT_Q5_1 = 1007
    DT_Q8_0 = 1008

    def __str__(self) -> str:
        return self.name[3:].lower() if self in BLOCKS else _FACTS[self].name

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __repr__(self) -> str:
        return f"DataType.{self.name}"

    @property
    def itemsize(self) -> int:
        """Like `numpy`, it is about the bytes that a block format is packed in."""
        return _FACTS[UINT8 if self in BLOCKS else self].itemsize

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is BF16:
            import ml_dtypes  # Half a second to import, so only graphs with bf16 pay for it.

            return cast(np.dtype[Any], np.dtype(ml_dtypes.bfloat16))
        return np.dtype(_FACTS[UINT8 if self in BLOCKS else self].name)


class _Facts(NamedTuple):
    name: str  # numpy's and torch's
    itemsize: int
    onnx: int


FP16, BF16, FP32, FP64 = DataType.DT_FLOAT16, DataType.DT_BF16, DataType.DT_FLOAT, DataType.DT_DOUBLE
INT8, INT16, INT32, INT64 = DataType.DT_INT8, DataType.DT_INT16, DataType.DT_INT32, DataType.DT_INT64
UINT8, UINT16, UINT32, UINT64 = DataType.DT_UINT8, DataType.DT_UINT16, DataType.DT_UINT32, DataType.DT_UINT64
BOOL = DataType.DT_BOOL

_FACTS = {
    FP16: _Facts("float16", 2, 10),
    BF16: _Facts("bfloat16", 2, 16),
    FP32: _Facts("float32", 4, 1),
    FP64: _Facts("float64", 8, 11),
    INT8: _Facts("int8", 1, 3),
    INT16: _Facts("int16", 2, 5),
    INT32: _Facts("int32", 4, 6),
    INT64: _Facts("int64", 8, 7),
    UINT8: _Facts("uint8", 1, 2),
    UINT16: _Facts("uint16", 2, 4),
    UINT32: _Facts("uint32", 4, 12),
    UINT64: _Facts("uint64", 8, 13),
    BOOL: _Facts("bool", 1, 9),
}
BY_NAME = {facts.name: dtype for dtype, facts in _FACTS.items()}
BY_ONNX = {facts.onnx: dtype for dtype, facts in _FACTS.items()}

HALVES = frozenset({FP16, BF16})
FLOATS = HALVES | {FP32, FP64}
INDICES = frozenset({INT32, INT64})
SIGNED = INDICES | {INT8, INT16}
UNSIGNED = frozenset({UINT8, UINT16, UINT32, UINT64})
INTEGERS = SIGNED | UNSIGNED
NUMBERS = FLOATS | INTEGERS
ANY = NUMBERS | {BOOL}


class BlockFormat(NamedTuple):
    nbytes: int
    bits: int
    has_minimum: bool


BLOCK_SIZE = 32  # elements, along the last dimension
BLOCKS = {
    DataType.DT_Q4_0: BlockFormat(18, 4, False),
    DataType.DT_Q4_1: BlockFormat(20, 4, True),
    DataType.DT_Q5_0: BlockFormat(22, 5, False),
    DataType.DT_Q5_1: BlockFormat(24, 5, True),
    DataType.DT_Q8_0: BlockFormat(34, 8, False),
}
BLOCKS_BY_NAME = {str(dtype): dtype for dtype in BLOCKS}


def packed_shape(dtype: DataType, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of the array that holds a tensor."""
    if dtype not in BLOCKS:
        return shape
    if not shape or shape[-1] % BLOCK_SIZE:
        raise RuleError(
            f"{dtype} needs a last dimension that is a multiple of {BLOCK_SIZE}; the shape is {list(shape)}"
        )
    return (*shape[:-1], shape[-1] // BLOCK_SIZE * BLOCKS[dtype].nbytes)


def unpacked(dtype: DataType) -> DataType:
    return FP32 if dtype in BLOCKS else dtype


def onnx_number(dtype: DataType) -> int:
    return _FACTS[unpacked(dtype)].onnx


@functools.cache
def from_numpy(dtype: np.dtype[Any]) -> DataType:
    if dtype.name not in BY_NAME:
        raise RuleError(f"the dtype {dtype} is not supported; use one of {', '.join(BY_NAME)}")
    return BY_NAME[dtype.name]


def as_data_type(value: Any) -> DataType:
    """A DataType that is no block format, from itself, its number, or a numpy dtype."""
    if isinstance(value, int) and value in BLOCKS:
        raise RuleError(f"cannot be {DataType(value)}: block formats are for create_const only")
    try:
        if isinstance(value, int) and not isinstance(value, bool):
            return DataType(value)
        if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
            return from_numpy(np.dtype(value))
    except ValueError:
        pass
    raise RuleError(f"must be a DataType, such as DataType.DT_FLOAT16; got {value!r}")


def name_set(dtypes: frozenset[DataType]) -> str:
    names = ["a float type"] if dtypes >= FLOATS else [str(d) for d in _FACTS if d in dtypes & FLOATS]
    names += ["an integer type"] if dtypes >= INTEGERS else [str(d) for d in _FACTS if d in dtypes & INTEGERS]
    names += ["bool"] if BOOL in dtypes else []
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} or {names[-1]}"


def promote(a: DataType, b: DataType) -> DataType:
    """The dtype of mixed operands: a float beats any integer, and within a kind the one that holds both."""
    if a is b:
        return a
    if a in FLOATS and b in FLOATS:
        return FP64 if FP64 in (a, b) else FP32
    if a in FLOATS or b in FLOATS:
        return a if a in FLOATS else b
    common = from_numpy(np.promote_types(a.numpy, b.numpy))
    if common in FLOATS:
        raise RuleError(f"no integer type holds both {a} and {b}; Cast one of them")
    return common


def convert(array: Array, dtype: DataType) -> Array:
    """The same numbers in another dtype. Floats may round; anything else that changes a value is refused."""
    source = from_numpy(array.dtype)
    if source is dtype:
        return array.astype(dtype.numpy, copy=False)  # Only the byte order can differ.
    with np.errstate(all="ignore"):
        result = array.astype(dtype.numpy)
        lost = np.isfinite(array) & ~np.isfinite(result) if dtype in FLOATS else result != array
    if lost.any():
        raise RuleError(f"the value {array[lost].flat[0]} does not fit {dtype}")
    return result

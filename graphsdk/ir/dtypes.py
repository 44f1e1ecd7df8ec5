"""The element types of tensors, under GE's names and numbers, and the rules for mixing and converting them."""

import enum
import functools
from typing import Any, NamedTuple, cast

import numpy as np

from graphsdk.errors import RuleError

Array = np.ndarray[Any, Any]


class DataType(enum.IntEnum):
    """The type of a tensor's elements. The names and numbers are those of GE, the graph engine of Ascend NPUs.

    `DT_FLOAT` is float32, `DT_DOUBLE` is float64 and `DT_BF16` is bfloat16. `str()` gives numpy's name for a type.
    Wherever a DataType is expected, a numpy dtype is accepted too.

    The types from `DT_Q4_0` to `DT_Q8_0` are the block formats of GGUF files, which store each 32 weights as small
    integers and a shared scale. Only a constant can have one of them.
    """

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
        return self.name[3:].lower() if self in BLOCKS else _PROPERTIES[self].name

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)

    def __repr__(self) -> str:
        return f"DataType.{self.name}"

    @property
    def itemsize(self) -> int:
        """The number of bytes in one element. For a block format it is 1, since such a tensor is held as bytes."""
        return _PROPERTIES[UINT8 if self in BLOCKS else self].itemsize

    @functools.cached_property
    def numpy(self) -> np.dtype[Any]:
        """The numpy dtype of an array of this type. For a block format it is uint8, the type of the packed bytes."""
        if self is BF16:
            import ml_dtypes  # The import takes half a second, so it is left until a graph uses bfloat16.

            return cast(np.dtype[Any], np.dtype(ml_dtypes.bfloat16))
        return np.dtype(_PROPERTIES[UINT8 if self in BLOCKS else self].name)


class _Properties(NamedTuple):
    name: str  # in numpy and torch
    itemsize: int
    onnx: int  # the type's number in ONNX's TensorProto


FP16 = DataType.DT_FLOAT16
BF16 = DataType.DT_BF16
FP32 = DataType.DT_FLOAT
FP64 = DataType.DT_DOUBLE
INT8 = DataType.DT_INT8
INT16 = DataType.DT_INT16
INT32 = DataType.DT_INT32
INT64 = DataType.DT_INT64
UINT8 = DataType.DT_UINT8
UINT16 = DataType.DT_UINT16
UINT32 = DataType.DT_UINT32
UINT64 = DataType.DT_UINT64
BOOL = DataType.DT_BOOL

_PROPERTIES = {
    FP16: _Properties("float16", 2, 10),
    BF16: _Properties("bfloat16", 2, 16),
    FP32: _Properties("float32", 4, 1),
    FP64: _Properties("float64", 8, 11),
    INT8: _Properties("int8", 1, 3),
    INT16: _Properties("int16", 2, 5),
    INT32: _Properties("int32", 4, 6),
    INT64: _Properties("int64", 8, 7),
    UINT8: _Properties("uint8", 1, 2),
    UINT16: _Properties("uint16", 2, 4),
    UINT32: _Properties("uint32", 4, 12),
    UINT64: _Properties("uint64", 8, 13),
    BOOL: _Properties("bool", 1, 9),
}
BY_NAME = {properties.name: dtype for dtype, properties in _PROPERTIES.items()}
BY_ONNX = {properties.onnx: dtype for dtype, properties in _PROPERTIES.items()}

HALVES = frozenset({FP16, BF16})
FLOATS = HALVES | {FP32, FP64}
INDICES = frozenset({INT32, INT64})
SIGNED = INDICES | {INT8, INT16}
UNSIGNED = frozenset({UINT8, UINT16, UINT32, UINT64})
INTEGERS = SIGNED | UNSIGNED
NUMBERS = FLOATS | INTEGERS
ANY = NUMBERS | {BOOL}


class BlockFormat(NamedTuple):
    """The layout of one block of BLOCK_SIZE weights."""

    nbytes: int  # of the whole block
    bits: int  # for each weight
    has_minimum: bool  # whether the block holds a minimum as well as a scale


BLOCK_SIZE = 32  # elements, along the last dimension
BLOCKS = {
    DataType.DT_Q4_0: BlockFormat(nbytes=18, bits=4, has_minimum=False),
    DataType.DT_Q4_1: BlockFormat(nbytes=20, bits=4, has_minimum=True),
    DataType.DT_Q5_0: BlockFormat(nbytes=22, bits=5, has_minimum=False),
    DataType.DT_Q5_1: BlockFormat(nbytes=24, bits=5, has_minimum=True),
    DataType.DT_Q8_0: BlockFormat(nbytes=34, bits=8, has_minimum=False),
}
BLOCKS_BY_NAME = {str(dtype): dtype for dtype in BLOCKS}


def packed_shape(dtype: DataType, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of the array that holds a tensor. For a block format, its last dimension counts bytes."""
    if dtype not in BLOCKS:
        return shape
    if not shape or shape[-1] % BLOCK_SIZE:
        raise RuleError(
            f"{dtype} needs a last dimension that is a multiple of {BLOCK_SIZE}; the shape is {list(shape)}"
        )
    return (*shape[:-1], shape[-1] // BLOCK_SIZE * BLOCKS[dtype].nbytes)


def unpacked(dtype: DataType) -> DataType:
    """Return the type of a tensor's values: fp32 for a block format, and otherwise the type itself."""
    return FP32 if dtype in BLOCKS else dtype


def onnx_number(dtype: DataType) -> int:
    """Return ONNX's number for the type of a tensor's values."""
    return _PROPERTIES[unpacked(dtype)].onnx


@functools.cache
def from_numpy(dtype: np.dtype[Any]) -> DataType:
    """Return the DataType of a numpy dtype, or raise a RuleError."""
    if dtype.name not in BY_NAME:
        raise RuleError(f"the dtype {dtype} is not supported; use one of {', '.join(BY_NAME)}")
    return BY_NAME[dtype.name]


def as_data_type(value: Any) -> DataType:
    """Convert a user's argument, which is a DataType, its number or a numpy dtype. Block formats are refused."""
    if isinstance(value, int) and value in BLOCKS:
        raise RuleError(f"cannot be {DataType(value)}: block formats are for create_const only")
    try:
        if isinstance(value, int) and not isinstance(value, bool):
            return DataType(value)
        is_scalar_class = isinstance(value, type) and issubclass(value, np.generic)
        if isinstance(value, np.dtype) or is_scalar_class:
            return from_numpy(np.dtype(value))
    except ValueError:
        pass
    raise RuleError(f"must be a DataType, such as DataType.DT_FLOAT16; got {value!r}")


def name_set(dtypes: frozenset[DataType]) -> str:
    """Describe a set of types for a message, as in "a float type, int32 or int64"."""
    names = []
    for family, description in ((FLOATS, "a float type"), (INTEGERS, "an integer type")):
        if dtypes >= family:
            names.append(description)
        else:
            names += [str(dtype) for dtype in _PROPERTIES if dtype in dtypes & family]
    if BOOL in dtypes:
        names.append("bool")
    if len(names) == 1:
        return names[0]
    return f"{', '.join(names[:-1])} or {names[-1]}"


def promote(a: DataType, b: DataType) -> DataType:
    """Return the type in which operands of two types are combined.

    A float and an integer give the float's type. Two floats or two integers give the smallest type that holds both.
    """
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
    """Return an array's numbers in another type. Rounding to a float is allowed, and any other change is refused."""
    source = from_numpy(array.dtype)
    if source is dtype:
        return array.astype(dtype.numpy, copy=False)  # Only the byte order can differ.
    with np.errstate(all="ignore"):
        result = array.astype(dtype.numpy)
        # A float loses a value only by overflow, and any other type by any change.
        lost = np.isfinite(array) & ~np.isfinite(result) if dtype in FLOATS else result != array
    if lost.any():
        raise RuleError(f"the value {array[lost].flat[0]} does not fit {dtype}")
    return result

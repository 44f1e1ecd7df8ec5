"""Arrays and weights from what users write where a tensor is due."""

import sys
from typing import Any

import numpy as np

from graphsdk.errors import RuleError
from graphsdk.ir import ArrayWeight, FileWeight, MissingWeight, Weight, dtypes
from graphsdk.ir.dtypes import Array, DataType
from graphsdk.ir.weights.derived import Dequantized, Interleaved, Quantized, in_memory


def is_python_value(value: Any) -> bool:
    """Return whether the value has no dtype of its own. np.float64 is a float, and is what np.sqrt(2) gives."""
    if isinstance(value, list | tuple):
        return not value or is_python_value(value[0])
    return isinstance(value, bool | int | float | range)


def view_as_array(value: Any) -> Array:
    """Return a numpy view of an array, a list, a number or a torch tensor, without importing torch."""
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            if str(value.dtype) == "torch.bfloat16":  # which Tensor.numpy refuses
                value = value.view(sys.modules["torch"].int16).numpy().view(dtypes.BF16.numpy)
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise RuleError(f"cannot make an array of {value!r:.60}: {error}") from None
    if array.dtype.kind in "OSU":
        raise RuleError(f"expected an array or a number; got {value!r:.60}")
    dtypes.from_numpy(array.dtype)
    return array


def to_array(value: Any, dtype: DataType | None = None, beside: DataType | None = None) -> Array:
    """Return a private copy. Python values are fp32 or int64, or take the dtype of the tensor `beside` them."""
    array = view_as_array(value)
    if dtype is None:
        dtype = dtypes.from_numpy(array.dtype)
        if is_python_value(value):
            dtype = _dtype_for_python_value(dtype, beside)
    converted = dtypes.convert(array, dtype)
    return converted.copy() if converted is array else converted


def _dtype_for_python_value(natural: DataType, beside: DataType | None) -> DataType:
    """Return the dtype that a Python value takes.

    A bool takes the dtype of any tensor beside it, an int that of any number, and a float that of any float.
    """
    if natural in dtypes.FLOATS:
        return beside if beside is not None and beside in dtypes.FLOATS else dtypes.FP32
    fitting = dtypes.ANY if natural is dtypes.BOOL else dtypes.NUMBERS
    return beside if beside is not None and beside in fitting else natural


def as_weight(value: Any, data_type: DataType | None) -> Weight:
    """Return the value as a weight of this dtype, or of its own. A weight in a file stays there if it can."""
    wants_blocks = isinstance(data_type, int) and data_type in dtypes.BLOCKS
    if data_type is not None and wants_blocks and getattr(value, "dtype", None) is not data_type:
        floats = as_weight(value, dtypes.FP32)
        dtypes.packed_shape(DataType(data_type), floats.shape)  # It refuses a shape that does not hold whole blocks.
        return in_memory(Quantized(floats, data_type, "the constant"))
    if isinstance(value, Weight) and value.dtype in dtypes.BLOCKS:
        return value if data_type in (None, value.dtype) else as_weight(Dequantized(value), data_type)
    dtype = None if data_type is None else dtypes.as_data_type(data_type)
    if not isinstance(value, Weight):
        return ArrayWeight(to_array(value, dtype))
    if dtype is None or dtype is value.dtype:
        return value
    if isinstance(value, MissingWeight):
        return value.converted(dtype)
    if isinstance(value, Interleaved):
        return Interleaved(as_weight(value.source, dtype), *value.settings)
    is_widening = {dtype, value.dtype} <= dtypes.FLOATS and dtypes.promote(value.dtype, dtype) is dtype
    if isinstance(value, FileWeight) and is_widening:
        return FileWeight(value.stored, dtype, value.block)  # Widening cannot fail, so it can wait.
    return ArrayWeight(to_array(value.read(), dtype))

"""Arrays from what users write where a tensor is due."""

from typing import Any

import numpy as np

from graphsdk.errors import RuleError
from graphsdk.ir import dtypes
from graphsdk.ir.dtypes import Array, DataType


def is_python_value(value: Any) -> bool:
    """Whether it has no dtype of its own. np.float64 is a float, and is what np.sqrt(2) gives."""
    if isinstance(value, list | tuple):
        return not value or is_python_value(value[0])
    return isinstance(value, bool | int | float | range)


def view_as_array(value: Any) -> Array:
    """A numpy view of an array, a list, a number or a torch tensor, without importing torch."""
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            if str(value.dtype) == "torch.bfloat16":  # which Tensor.numpy refuses
                return np.asarray(value.float().numpy().astype(dtypes.BF16.numpy))
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise RuleError(f"cannot make an array of {value!r:.60}: {error}") from None
    if array.dtype.kind in "OSU":
        raise RuleError(f"expected an array or a number; got {value!r:.60}")
    dtypes.from_numpy(array.dtype)
    return array


def to_array(value: Any, dtype: DataType | None = None, beside: DataType | None = None) -> Array:
    """A private copy. Python values are fp32 or int64, or take the dtype of the tensor `beside` them."""
    array = view_as_array(value)
    if dtype is None:
        dtype = dtypes.from_numpy(array.dtype)
        if is_python_value(value):
            is_float = dtype in dtypes.FLOATS
            fitting = dtypes.FLOATS if is_float else dtypes.ANY if dtype is dtypes.BOOL else dtypes.NUMBERS
            dtype = beside if beside is not None and beside in fitting else dtypes.FP32 if is_float else dtype
    converted = dtypes.convert(array, dtype)
    return converted.copy() if converted is array else converted

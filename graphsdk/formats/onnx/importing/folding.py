"""Computing the nodes that work on shapes and other short constants, so that they leave no node in the graph."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from graphsdk import ops
from graphsdk.errors import RuleError
from graphsdk.formats.onnx.importing.elements import ELEMENT_FUNCTIONS, is_at_most
from graphsdk.formats.onnx.importing.registry import OnnxCall
from graphsdk.formats.onnx.importing.tensors import to_dtype
from graphsdk.formats.onnx.importing.values import Element, Folded, Imported, RunElement, type_of_imported
from graphsdk.ir import Weight, dims, dtypes
from graphsdk.ir.dtypes import Array
from graphsdk.ir.types import MAX_KNOWN_ELEMENTS
from graphsdk.ops.define import Tensor


class _NotFoldable(Exception):
    """The node must be left to its rule."""


def fold(call: OnnxCall, inputs: Sequence[Imported | None], attrs: Mapping[str, Any]) -> Folded | None:
    """Return the node's output if it can be computed now. An invalid node is left to its rule, which says why."""
    op_type = call.op_type
    if op_type in _READERS:
        function = _READERS[op_type]
    elif not all(value is None or (isinstance(value, Folded) and not value.is_weight) for value in inputs):
        return None
    elif op_type in _ON_NUMBERS:
        function = _elementwise
    elif op_type in _ON_ARRAYS:
        function = _on_arrays
    else:
        return None
    try:
        with np.errstate(all="ignore"):
            result = function(call, *inputs, **attrs)
    except (_NotFoldable, RuleError, ValueError, IndexError, TypeError, ArithmeticError):
        return None
    return result if result.array.size <= MAX_KNOWN_ELEMENTS else None


def _only_if(condition: object) -> None:
    if not condition:
        raise _NotFoldable


def _objects(elements: Sequence[Element]) -> Array:
    return np.array(elements, dtype=object)


# Operators that can be folded though an input is an ordinary tensor.


def _shape(call: OnnxCall, x: Imported, *, start: int = 0, end: int | None = None) -> Folded:
    shape = type_of_imported(x).shape
    if shape is None:
        raise _NotFoldable
    sizes: list[Element] = list(shape)
    for dim, size in enumerate(shape):
        if size == dims.UNKNOWN:
            sizes[dim] = RunElement(ops.Shape(call.target.tensor(x), dtype=dtypes.INT64)[dim], is_size=True)
    return Folded.of(dtypes.INT64, _objects(sizes[start:end]))


def _size(call: OnnxCall, x: Imported) -> Folded:
    shape = type_of_imported(x).shape
    count = dims.UNKNOWN if shape is None else dims.product(shape)
    _only_if(count != dims.UNKNOWN)
    return Folded.of(dtypes.INT64, np.array(count, dtype=object))


def _concat(call: OnnxCall, *parts: Imported, axis: int) -> Folded:
    """A shape keeps its known sizes even if another part of it is computed in the run."""
    _only_if(any(isinstance(part, Folded) for part in parts))
    arrays = [_elements_of(part) for part in parts]
    if any(array.dtype == object for array in arrays):
        arrays = [array.astype(object) for array in arrays]
    return Folded.of(type_of_imported(parts[0]).dtype, np.concatenate(arrays, axis))


def _elements_of(value: Imported) -> Array:
    if isinstance(value, Folded):
        _only_if(not value.is_weight)
        return value.array
    type = type_of_imported(value)
    _only_if(type.dtype in dtypes.INDICES and type.shape == (1,))
    return _objects([RunElement(value[0])])


def _cast_like(call: OnnxCall, x: Imported, like: Imported, **float8_settings: Any) -> Folded:
    return _cast(call, x, to=dtypes.onnx_number(type_of_imported(like).dtype))


def _cast(call: OnnxCall, x: Imported, *, to: int, **float8_settings: Any) -> Folded:
    dtype = to_dtype(to)
    if not isinstance(x, Folded):
        raise _NotFoldable
    if dtype is x.dtype:
        return x
    _only_if(not x.is_weight and (not x.is_symbolic or {dtype, x.dtype} <= dtypes.INDICES))
    if x.is_symbolic:  # Only a size is sure to fit the narrower dtype.
        _only_if(all(isinstance(element, str) or abs(element) < 2**31 for element in x.array.flat))
    return Folded.of(dtype, x.array)


def _constant_of_shape(call: OnnxCall, shape: Imported, *, value: Weight | None = None) -> Folded:
    if not isinstance(shape, Folded):
        raise _NotFoldable
    sizes = _ints(shape.array)
    _only_if(math.prod(sizes) <= MAX_KNOWN_ELEMENTS)
    if value is None:
        return Folded.of(dtypes.FP32, np.zeros(sizes))
    return Folded.of(value.dtype, np.full(sizes, value.read().reshape(())))


def _one_hot(call: OnnxCall, indices: Imported, depth: Imported, values: Imported, *, axis: int) -> Folded:
    """torch's repeat_interleave makes its list of repeats with it."""
    if not (isinstance(indices, Folded) and isinstance(depth, Folded) and isinstance(values, Folded)):
        raise _NotFoldable
    (count,) = _ints(depth.array)
    _only_if(axis == -1 and 0 < count <= MAX_KNOWN_ELEMENTS and min(_ints(indices.array)) >= 0 and not values.is_weight)
    is_on = indices.array[..., None] == np.arange(count)
    return Folded.of(values.dtype, values.array[is_on.astype(int)])


_READERS: dict[str, Callable[..., Folded]] = {
    "Shape": _shape,
    "Size": _size,
    "Concat": _concat,
    "Cast": _cast,
    "CastLike": _cast_like,
    "ConstantOfShape": _constant_of_shape,
    "OneHot": _one_hot,
}


# Element-wise operators.


def _divide(a: Array, b: Array) -> Any:
    if dtypes.from_numpy(a.dtype) in dtypes.FLOATS:
        return a / b
    return (a - _modulo(a, b, fmod=1)) // b  # ONNX rounds toward zero.


def _modulo(a: Array, b: Array, *, fmod: int = 0) -> Any:
    _only_if(b.all())
    return np.fmod(a, b) if fmod else np.mod(a, b)


_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **_COMPARISONS,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Mod": _modulo,
    "Neg": np.negative,
    "Abs": np.abs,
    "Min": lambda *arrays: functools.reduce(np.minimum, arrays),
    "Max": lambda *arrays: functools.reduce(np.maximum, arrays),
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Where": np.where,
}


def _elementwise(call: OnnxCall, *inputs: Folded, **attrs: Any) -> Folded:
    dtype = dtypes.BOOL if call.op_type in _COMPARISONS else inputs[-1].dtype
    _only_if(math.prod(np.broadcast_shapes(*(value.array.shape for value in inputs))) <= MAX_KNOWN_ELEMENTS)
    if not any(value.is_symbolic for value in inputs):
        return Folded.of(dtype, _ON_NUMBERS[call.op_type](*(value.array for value in inputs), **attrs))
    _only_if(call.op_type in ELEMENT_FUNCTIONS and inputs[-1].dtype in dtypes.INDICES)

    def one_element(*elements: Element) -> Element:
        result = ELEMENT_FUNCTIONS[call.op_type](*elements)
        if result is not None:
            return result
        pairs = zip(inputs, elements, strict=True)
        scalars = [call.target.tensor(Folded.of(value.dtype, np.array(element, object))) for value, element in pairs]
        scalar = call.apply_rule(scalars, attrs)[0]
        assert isinstance(scalar, Tensor)
        return RunElement(scalar, is_size=call.op_type in _KEEP_SIGN and all(is_at_most(0, own) for own in elements))

    results = np.frompyfunc(one_element, len(inputs), 1)(*(value.array.astype(object) for value in inputs))
    return Folded.of(dtype, np.array(results, dtype=object))


# Their result is not negative if no input is.
_KEEP_SIGN = frozenset({"Add", "Mul", "Div", "Mod", "Min", "Max"})


# Operators whose output has the dtype of their first input. Most only move elements, which need not be numbers.


def _on_arrays(call: OnnxCall, x: Folded, *others: Folded | None, **attrs: Any) -> Folded:
    arrays = [None if value is None else value.array for value in others]
    return Folded.of(x.dtype, np.asarray(_ON_ARRAYS[call.op_type](x.array, *arrays, **attrs), dtype=x.array.dtype))


def _ints(array: Array) -> tuple[int, ...]:
    _only_if(array.dtype.kind == "i")
    return tuple(array.reshape(-1).tolist())


def _reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    _only_if(min(_ints(shape), default=0) >= -1)
    return x.reshape([x.shape[dim] if size == 0 and not allowzero else size for dim, size in enumerate(_ints(shape))])


def _slice(x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None) -> Array:
    key = [slice(None)] * x.ndim
    listed_axes = range(starts.size) if axes is None else _ints(axes)
    listed_steps = [1] * starts.size if steps is None else _ints(steps)
    for axis, start, end, step in zip(listed_axes, _ints(starts), _ints(ends), listed_steps, strict=True):
        key[axis] = slice(max(start, -x.shape[axis]), end, step)  # Going backward, ONNX starts at 0 at the least.
    return x[tuple(key)]


def _expand(x: Array, shape: Array) -> Array:
    sizes = np.broadcast_shapes(x.shape, _ints(shape))
    _only_if(math.prod(sizes) <= MAX_KNOWN_ELEMENTS)
    return np.broadcast_to(x, sizes).copy()


def _range(start: Array, limit: Array, delta: Array, **precision: Any) -> Array:
    numbers = range(*_ints(start), *_ints(limit), *_ints(delta))
    _only_if(len(numbers) <= MAX_KNOWN_ELEMENTS)
    return np.array(numbers)


def _product_of_vector(x: Array, axes: Array | None = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Array:
    _only_if(x.ndim == 1 and x.dtype.kind in "iO" and not noop_with_empty_axes)
    _only_if(axes is None or _ints(axes) in ((), (0,), (-1,)))
    product: Element | None = 1
    for element in x.tolist():
        product = ELEMENT_FUNCTIONS["Mul"](product, element)
        _only_if(product is not None)
    return np.array([product] if keepdims else product, dtype=object)


def _sum_of_nothing(x: Array, axes: Array | None = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Array:
    """`export_onnx` makes a zero in this way."""
    _only_if(x.size == 0 and axes is None and not noop_with_empty_axes)
    return np.zeros([1] * x.ndim if keepdims else [])


_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    "Gather": lambda x, indices, *, axis: np.take(x, np.array(_ints(indices), int).reshape(indices.shape), axis),
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else _ints(axes) or None),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, _ints(axes)),
    "Transpose": lambda x, *, perm=None: x.transpose(perm),
    "Expand": _expand,
    "Range": _range,
    "ReduceProd": _product_of_vector,
    "ReduceSum": _sum_of_nothing,
}

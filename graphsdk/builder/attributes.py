"""Checking attribute values, and turning them into the plain, frozen form that nodes hold."""

import numbers
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, cast

import numpy as np

from graphsdk.errors import RuleError
from graphsdk.ir import Graph, Weight, dims
from graphsdk.ir.dtypes import DataType, as_data_type
from graphsdk.ir.rule import DeclarationError
from graphsdk.support.text import is_unicode

Converter = Callable[[Any], Any]
_LARGEST_FLOAT = 3.4e38  # GE's float attributes have 32 bits.


def to_int(value: Any) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or abs(int(value)) >= 2**63:
        raise RuleError(f"must be a 64-bit integer; got {value!r:.60}")
    return int(value)


def to_float(value: Any) -> float:
    if not isinstance(value, numbers.Real) or not abs(cast(float, value)) < _LARGEST_FLOAT:
        raise RuleError(f"must be a finite number; got {value!r:.60}")
    return float(value)


def to_bool(value: Any) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise RuleError(f"must be True or False; got {value!r:.60}")
    return bool(value)


def to_text(value: Any) -> str:
    if not isinstance(value, str) or not is_unicode(value):
        raise RuleError(f"must be a string of valid Unicode; got {value!r:.60}")
    return str(value)


def to_name(name: Any) -> str:
    """Check the name of a graph, a node, an output or a group."""
    if not isinstance(name, str) or not name or "\0" in name:
        raise RuleError(f"a name must be a string that is not empty; got {name!r:.60}")
    return to_text(name)


def _list_of(convert: Converter) -> Callable[[Any], tuple[Any, ...]]:
    """Return a converter for a list, in which a single value counts as a list of one."""

    def convert_list(value: Any) -> tuple[Any, ...]:
        items = value.tolist() if isinstance(value, np.ndarray) else value
        return tuple(map(convert, items if isinstance(items, list | tuple | range) else [items]))

    return convert_list


to_ints: Callable[[Any], tuple[int, ...]] = _list_of(to_int)


def to_names(value: Any) -> tuple[str, ...] | None:
    """Convert one name or a list of names. An empty list gives None."""
    if value is None:
        return None
    return _list_of(to_text)(value) or None


def _is_declarable_size(size: Any) -> bool:
    if isinstance(size, str):
        return size.isidentifier()
    return isinstance(size, numbers.Integral) and int(size) >= dims.UNKNOWN


def to_shape(value: Any) -> dims.Shape | None:
    if value is None:
        return None
    sizes = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(sizes, list | tuple) or not all(map(_is_declarable_size, sizes)):
        raise RuleError(f"must be a list of sizes, names such as 'seq_len', and -1 for unknown; got {value!r:.60}")
    return tuple(size if isinstance(size, str) else to_int(size) for size in sizes)


def to_annotation(value: Any) -> Any:
    """Convert a value for attr_scope, which takes whatever an ONNX attribute can hold without loss."""
    if isinstance(value, list | tuple):
        items = tuple(map(to_annotation, value))
        if len({type(item) for item in items}) > 1 or any(isinstance(item, tuple) for item in items):
            raise RuleError(f"must be a flat list of one type; got {value!r:.60}")
        return items
    if isinstance(value, bool | np.bool_):
        return to_bool(value)
    if isinstance(value, numbers.Integral):
        return to_int(value)
    if isinstance(value, numbers.Real):
        return to_float(value)
    if isinstance(value, str):
        return to_text(value)
    raise RuleError(f"must be a string, a number, a bool or a list of them; got {value!r:.60}")


def _instance_of(kind: type) -> Converter:
    def convert(value: Any) -> Any:
        if not isinstance(value, kind):
            raise RuleError(f"must be a {kind.__name__}; got {value!r:.60}")
        return value

    return convert


def _one_of(choices: tuple[Any, ...]) -> Converter:
    def convert(value: Any) -> Any:
        if not isinstance(value, str | numbers.Integral) or value not in choices:
            raise RuleError(f"= {value!r:.60} is not implemented; use {' or '.join(map(repr, choices))}")
        return choices[choices.index(value)]

    return convert


_SCALARS: dict[Any, Converter] = {int: to_int, float: to_float, bool: to_bool, str: to_text, DataType: as_data_type}
_OTHERS: dict[Any, Converter] = {
    Sequence[str] | None: to_names,
    Sequence[dims.Dim] | None: to_shape,
    Graph: _instance_of(Graph),
    Weight: _instance_of(Weight),
}


def optional_type(annotation: Any) -> Any:
    """Return T for the annotation `T | None`, and None for any other."""
    arguments = typing.get_args(annotation)
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    if is_union and len(arguments) == 2 and arguments[1] is type(None):
        return arguments[0]
    return None


def converter_for(annotation: Any) -> Converter:
    """Return the function that checks and converts the values of an attribute with this annotation."""
    if converter := _SCALARS.get(annotation) or _OTHERS.get(annotation):
        return converter
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return _one_of(arguments)
    if origin is Sequence and arguments[0] in _SCALARS:
        return _list_of(_SCALARS[arguments[0]])
    if (inner := optional_type(annotation)) not in (None, Graph):
        convert = converter_for(inner)
        return lambda value: None if value is None else convert(value)
    raise DeclarationError(
        f"an attribute cannot have the type {annotation}; use int, float, bool, str, DataType or a Literal, "
        "a Sequence of one of the first five, or any of those `| None`"
    )

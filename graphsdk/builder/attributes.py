"""Checking attribute values, and turning them into the plain, frozen form that nodes hold."""

import numbers
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, cast

import numpy as np

from graphsdk.errors import RuleError
from graphsdk.ir import Weight, dims
from graphsdk.ir.dtypes import DataType, as_data_type
from graphsdk.ir.graph import Graph
from graphsdk.support.text import is_unicode


def to_int(value: Any) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or abs(int(value)) >= 2**63:
        raise RuleError(f"must be a 64-bit integer; got {value!r:.60}")
    return int(value)


def to_float(value: Any) -> float:
    if not isinstance(value, numbers.Real) or not abs(cast(float, value)) < 3.4e38:  # GE's attributes are 32-bit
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


def to_ints(value: Any) -> tuple[int, ...]:
    items = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple(map(to_int, items if isinstance(items, list | tuple | range) else [items]))


def to_names(value: Any) -> tuple[str, ...] | None:
    return None if value is None else tuple(map(to_text, value if isinstance(value, list | tuple) else [value])) or None


def to_shape(value: Any) -> dims.Shape | None:
    if value is None:
        return None
    items = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(items, list | tuple) or not all(
        (isinstance(item, str) and item.isidentifier()) or (isinstance(item, numbers.Integral) and int(item) >= -1)
        for item in items
    ):
        raise RuleError(f"must be a list of sizes, names such as 'seq_len', and -1 for unknown; got {value!r:.60}")
    return tuple(item if isinstance(item, str) else to_int(item) for item in items)


def to_annotation(value: Any) -> Any:
    """A value for attr_scope: whatever an ONNX attribute can hold without loss."""
    if isinstance(value, list | tuple):
        items = tuple(map(to_annotation, value))
        if len({type(item) for item in items}) > 1 or any(isinstance(item, tuple) for item in items):
            raise RuleError(f"must be a flat list of one type; got {value!r:.60}")
        return items
    for kind, convert in ((bool | np.bool_, to_bool), (numbers.Integral, to_int), (numbers.Real, to_float)):
        if isinstance(value, kind):
            return convert(value)
    if isinstance(value, str):
        return to_text(value)
    raise RuleError(f"must be a string, a number, a bool or a list of them; got {value!r:.60}")


def _instance_of(kind: type) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        if not isinstance(value, kind):
            raise RuleError(f"must be a {kind.__name__}; got {value!r:.60}")
        return value

    return convert


_CONVERTERS: dict[Any, Callable[[Any], Any]] = {
    int: to_int,
    float: to_float,
    bool: to_bool,
    str: to_text,
    Sequence[int]: to_ints,
    Sequence[str] | None: to_names,
    Sequence[dims.Dim] | None: to_shape,
    DataType: as_data_type,
    Graph: _instance_of(Graph),
    Weight: _instance_of(Weight),
}


def converter_for(annotation: Any) -> Callable[[Any], Any]:
    if typing.get_origin(annotation) is not Literal:
        return _CONVERTERS[annotation]
    choices = typing.get_args(annotation)

    def convert(value: Any) -> Any:
        if not isinstance(value, str | numbers.Integral) or value not in choices:
            raise RuleError(f"= {value!r:.60} is not implemented; use {' or '.join(map(repr, choices))}")
        return choices[choices.index(value)]

    return convert

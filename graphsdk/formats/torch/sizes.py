"""torch's symbolic numbers as scalars of the graph.

torch describes every size, and all arithmetic on sizes, by a sympy expression in a few symbols. Each symbol is a
dimension of an input, or of a result whose size depends on data, or a number that `item()` has read.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphsdk import ops
from graphsdk.builder import GraphDraft, value_of
from graphsdk.builder.literals import size_vector
from graphsdk.errors import RuleError
from graphsdk.formats.torch.internals import expression_of
from graphsdk.ir import dims, dtypes
from graphsdk.ops.define import Static, Tensor
from graphsdk.ops.rules.tensors import as_dtype

Size = int | Tensor  # a number, or an int64 scalar
Number = bool | int | float | Tensor
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _as_float(x: Tensor) -> Tensor:
    return as_dtype(x, dtypes.FP64)


def _as_int(x: Tensor) -> Tensor:
    return as_dtype(x, dtypes.INT64)


def _of_all(combine: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: functools.reduce(combine, operands)


def _piecewise(*values_and_conditions: Tensor) -> Tensor:
    """Return the value before the first condition that holds. The last one always does."""
    value, condition, *others = values_and_conditions
    return ops.SelectV2(condition, value, _piecewise(*others)) if others else value


# By the name of sympy's or torch's class for the function.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "Add": _of_all(operator.add),
    "Mul": _of_all(operator.mul),
    "Max": _of_all(ops.Maximum),
    "Min": _of_all(ops.Minimum),
    "And": _of_all(ops.LogicalAnd),
    "Or": _of_all(ops.LogicalOr),
    "Not": ops.LogicalNot,
    "Abs": ops.Abs,
    "Identity": lambda x: x,
    "Pow": lambda x, power: _as_float(x) ** _as_float(power),
    "FloatPow": lambda x, power: _as_float(x) ** _as_float(power),
    "PowByNatural": operator.pow,
    "OpaqueUnaryFn_sqrt": lambda x: ops.Sqrt(_as_float(x)),
    "OpaqueUnaryFn_log": lambda x: ops.Log(_as_float(x)),
    "OpaqueUnaryFn_exp": lambda x: ops.Exp(_as_float(x)),
    "OpaqueUnaryFn_log2": lambda x: ops.Log(_as_float(x), base=2),
    "FloorDiv": ops.FloorDiv,
    "CleanDiv": ops.FloorDiv,
    "Mod": ops.FloorMod,
    "PythonMod": ops.FloorMod,
    "IntTrueDiv": lambda x, y: _as_float(x) / _as_float(y),
    "FloatTrueDiv": lambda x, y: _as_float(x) / _as_float(y),
    "ToFloat": _as_float,
    "TruncToInt": _as_int,
    "FloorToInt": lambda x: _as_int(ops.Floor(_as_float(x))),
    "CeilToInt": lambda x: _as_int(ops.Ceil(_as_float(x))),
    "RoundToInt": lambda x: _as_int(ops.Round(_as_float(x))),
    "TruncToFloat": lambda x: _as_float(_as_int(x)),
    "floor": lambda x: _as_int(ops.Floor(_as_float(x))),
    "ceiling": lambda x: _as_int(ops.Ceil(_as_float(x))),
    "BitwiseFn_bitwise_and": ops.BitwiseAnd,
    "BitwiseFn_bitwise_or": ops.BitwiseOr,
    "BitwiseFn_bitwise_xor": ops.BitwiseXor,
    "Piecewise": _piecewise,
    "Equality": ops.Equal,
    "Unequality": ops.NotEqual,
    "LessThan": ops.LessEqual,
    "StrictLessThan": ops.Less,
    "GreaterThan": ops.GreaterEqual,
    "StrictGreaterThan": ops.Greater,
}


def dim_of(size: Size) -> dims.Dim:
    """Return what is known of a size, in the form that shapes have."""
    if isinstance(size, int):
        return size
    (element,) = value_of(size).type.known or (None,)
    return dims.from_element(element)


def element_count(sizes: Sequence[Size]) -> Size:
    return functools.reduce(operator.mul, sizes) if sizes else 1


def floor_div(size: Size, divisor: Size) -> Size:
    return size // divisor if isinstance(size, int) and isinstance(divisor, int) else ops.FloorDiv(size, divisor)


def doubling_steps(length: Size) -> int:
    """Return how often 1 must be doubled to exceed a length. One that varies is taken to be below 2**32."""
    return length.bit_length() if isinstance(length, int) else 32


class Sizes:
    """Adds the nodes that compute symbolic numbers to one graph, each only once and only if it is used."""

    def __init__(self, draft: GraphDraft) -> None:
        self._draft = draft
        self._sources: dict[Any, Callable[[], Tensor]] = {}
        self._scalars: dict[Any, Tensor] = {}
        self._shapes: dict[Tensor, Tensor] = {}
        self._vectors: dict[tuple[Any, ...], Tensor] = {}

    def define(self, expression: Any, source: Callable[[], Tensor]) -> None:
        """Say where an expression's value comes from, unless it follows from those that are defined."""
        if not self.can_compute(expression):
            self._sources[expression] = source

    def define_by_shape(self, fake: torch.Tensor, tensor: Tensor) -> None:
        """Read the sizes that are new in a fake tensor from the tensor that stands for it."""
        for dim, size in enumerate(fake.shape):
            if isinstance(size, torch.SymInt):
                self.define(expression_of(size), functools.partial(self.read_size, tensor, dim))

    def can_compute(self, expression: Any) -> bool:
        return expression in self._sources or expression.free_symbols <= self._sources.keys()

    def can_compute_shape(self, fake: torch.Tensor) -> bool:
        sizes: Sequence[int | torch.SymInt] = fake.shape
        return all(self.can_compute(expression_of(size)) for size in sizes if isinstance(size, torch.SymInt))

    def read_size(self, tensor: Tensor, dim: int) -> Tensor:
        if tensor not in self._shapes:
            self._shapes[tensor] = ops.Shape(tensor, dtype=dtypes.INT64)
        return self._shapes[tensor][dim]

    def number(self, value: Any) -> Any:
        """Return a symbolic number as a Python number if it is fixed, and else as a scalar. Others stay as they are."""
        if not isinstance(value, SYMBOLIC):
            return value
        expression = expression_of(value)
        return self.scalar(expression) if expression.free_symbols else _python_number(expression)

    def of_value(self, fake: torch.Tensor) -> list[Size]:
        """Return the sizes of the graph's value for a tensor. A complex one has a last dimension for its two parts."""
        return [*map(self.number, fake.shape), *([2] if fake.dtype.is_complex else [])]

    def scalar(self, expression: Any) -> Tensor:
        if expression not in self._scalars:
            self._scalars[expression] = self._computed(expression)
        return self._scalars[expression]

    def _computed(self, expression: Any) -> Tensor:
        if expression in self._sources:
            return self._sources[expression]()
        if not expression.free_symbols:
            number = _python_number(expression)
            return self._draft.constant(number, dtypes.FP64 if isinstance(number, float) else None)
        kind = type(expression).__name__
        if kind == "Pow" and expression.exp.is_Integer and expression.exp > 0:
            return _FUNCTIONS["Mul"](*[self.scalar(expression.base)] * int(expression.exp))  # It keeps its name so.
        if kind not in _FUNCTIONS:
            raise RuleError(f"the size {expression} cannot be computed from the inputs")
        operands = itertools.chain(*expression.args) if kind == "Piecewise" else expression.args
        return _FUNCTIONS[kind](*map(self.scalar, operands))

    def vector(self, sizes: Sequence[Size]) -> Static:
        """Return sizes as a static input takes them."""
        if all(isinstance(size, int) for size in sizes):
            return list(sizes)
        key = tuple(size if isinstance(size, int) else value_of(size) for size in sizes)
        if key not in self._vectors:
            self._vectors[key] = size_vector(self._draft, sizes)
        return self._vectors[key]


def _python_number(expression: Any) -> bool | int | float:
    if expression.is_Boolean:
        return bool(expression)
    return int(expression) if expression.is_integer else float(expression)

"""How a rule for a torch operator is declared, and what it gets.

A rule takes a `TorchCall`, and then the operator's arguments in the order of its schema, with the defaults filled in.
Those that only say where and how the result is stored are left out. A tensor comes as a tensor of the graph, and so
does a size that varies. The rule returns a tensor, or a list of them, which are then cast to the dtypes that torch
gives. It raises RuleError for what it cannot follow exactly.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from graphsdk import ops
from graphsdk.builder import GraphDraft
from graphsdk.errors import require
from graphsdk.formats.torch import internals
from graphsdk.formats.torch.assumptions import Assumptions
from graphsdk.formats.torch.memory import TorchTensor
from graphsdk.formats.torch.sizes import SYMBOLIC, Number, Size, Sizes, dim_of
from graphsdk.formats.torch.tensors import data_type_of
from graphsdk.ir import dims, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ops.define import Static, Tensor
from graphsdk.ops.rules.tensors import as_dtype, known_shape

Function = TypeVar("Function", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}
COMPLEX_RULES: dict[str, Callable[..., Any]] = {}
WRITE_BACKS: dict[str, Callable[..., Tensor]] = {}
STORAGE_OPTIONS = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "copy"})


def rule(*names: str) -> Callable[[Function], Function]:
    """Register a rule for operators, which are named as in "relu", "add.Tensor" or "library.op"."""
    return functools.partial(_register, RULES, names)


def complex_rule(*names: str) -> Callable[[Function], Function]:
    """Register the rule that serves instead if the operator takes or gives complex numbers."""
    return functools.partial(_register, COMPLEX_RULES, names)


def write_back(*names: str) -> Callable[[Function], Function]:
    """Register the inverse of views: it gets the base, the view's new value and the view's other arguments.

    It returns the base with that value in the view's place. A view that has none is written back element by element,
    which is slower and cannot be split.
    """
    return functools.partial(_register, WRITE_BACKS, names)


def _register(table: dict[str, Any], names: Sequence[str], function: Function) -> Function:
    for name in names:
        assert name not in table, f"{name} has two rules"
        table[name] = function
    return function


def rule_arguments(op: internals.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Return a call's arguments in the order in which its rule takes them."""
    require(kwargs.get("layout") in (None, torch.strided), "graphsdk has only dense tensors")
    return [
        args[position] if position < len(args) else kwargs.get(name, default)
        for position, name, default in _parameters(op)
    ]


@functools.cache
def _parameters(op: internals.OpOverload) -> list[tuple[int, str, Any]]:
    arguments = enumerate(internals.schema_of(op).arguments)
    return [(position, own.name, own.default_value) for position, own in arguments if own.name not in STORAGE_OPTIONS]


@dataclasses.dataclass
class TorchCall:
    """One call of a torch operator, with what torch knows of its result."""

    draft: GraphDraft
    symbols: Sizes
    assumptions: Assumptions
    arguments: Sequence[Any]  # as torch has them, with a TorchTensor for each tensor
    fake_result: Any

    def _fake(self, output: int = 0) -> torch.Tensor:
        fake: torch.Tensor = (
            self.fake_result[output] if isinstance(self.fake_result, list | tuple) else self.fake_result
        )
        return fake

    @property
    def dtype(self) -> DataType:
        """The dtype of the first result, or of its parts if it is complex."""
        return data_type_of(self._fake().dtype.to_real())

    @property
    def promoted_dtype(self) -> DataType:
        """The dtype in which torch combines the first two arguments."""
        return data_type_of(torch.result_type(*map(_example_of, self.arguments[:2])))

    def sizes(self, output: int = 0) -> list[Size]:
        """Return the sizes of a result."""
        return [self.symbols.number(size) for size in self._fake(output).shape]

    def sizes_of(self, x: Tensor) -> list[Size]:
        """Return the sizes of any tensor."""
        for argument in self.arguments:
            if isinstance(argument, TorchTensor) and argument.read() is x:
                return [self.symbols.number(size) for size in argument.fake.shape]
        shape = known_shape(x)
        return [int(size) if dims.is_static(size) else self.symbols.read_size(x, dim) for dim, size in enumerate(shape)]

    def vector(self, sizes: Sequence[Size]) -> Static:
        return self.symbols.vector(sizes)

    def cast(self, value: Number, dtype: DataType | None = None) -> Tensor:
        """Return a tensor or a number in this dtype, by default the result's. A number is converted as torch does."""
        dtype = self.dtype if dtype is None else dtype
        if isinstance(value, Tensor):
            return as_dtype(value, dtype)
        require(not isinstance(value, complex), "graphsdk has no complex numbers")
        with np.errstate(all="ignore"):
            return self.draft.constant(np.asarray(value).astype(dtype.numpy))

    def operand(self, value: Number) -> Tensor:
        """Return an operand of arithmetic in the result's dtype. Beside a half type, torch keeps a scalar in fp32."""
        if self.dtype in dtypes.HALVES and isinstance(value, int | float):
            with np.errstate(all="ignore"):
                is_exact = float(np.asarray(value).astype(self.dtype.numpy)) == value
            return self.cast(value, self.dtype if is_exact else dtypes.FP32)
        if self.dtype in dtypes.HALVES and isinstance(value, Tensor) and value.shape == ():
            return self.cast(value, self.dtype if value.data_type is self.dtype else dtypes.FP32)
        return self.cast(value)

    def full(self, value: Number, sizes: Sequence[Size] | None = None, dtype: DataType | None = None) -> Tensor:
        """Return a tensor that is full of one value. By default it has the result's type."""
        sizes = self.sizes() if sizes is None else sizes
        scalar = self.cast(value, dtype)
        return ops.Fill(self.vector(sizes), scalar) if sizes else scalar

    def count_up_to(self, size: Size) -> Tensor:
        """Return 0, 1, ... below `size`."""
        return ops.Range(self.draft.constant(0), size, 1)

    def reshape(self, x: Tensor, sizes: Sequence[Size]) -> Tensor:
        """Return x in these sizes. Only the dimensions that change are named, which usually leaves just constants."""
        old, new = known_shape(x), tuple(map(dim_of, sizes))
        kept_before = _common_length(old, new)
        kept_after = _common_length(old[kept_before:][::-1], new[kept_before:][::-1])
        replaced_count = len(old) - kept_before - kept_after
        target = list(sizes[kept_before : len(new) - kept_after])
        if not replaced_count and not target:
            return x
        varying = [position for position, size in enumerate(target) if not isinstance(size, int)]
        if len(varying) == 1 and not any(isinstance(size, int) and size == 0 for size in target):
            target[varying[0]] = -1
        return ops.Reshape(x, self.vector(target), axis=kept_before, num_axes=replaced_count)

    def broadcast(self, x: Tensor, sizes: Sequence[Size]) -> Tensor:
        shape = tuple(map(dim_of, sizes))
        return x if x.shape == shape and dims.UNKNOWN not in shape else ops.BroadcastTo(x, self.vector(sizes))


def _common_length(first: dims.Shape, second: dims.Shape) -> int:
    """Return the number of leading sizes that two shapes provably share."""
    count = 0
    while count < min(len(first), len(second)) and first[count] == second[count] != dims.UNKNOWN:
        count += 1
    return count


def _example_of(argument: Any) -> Any:
    """Return a real tensor or number that torch promotes as it does the argument."""
    if isinstance(argument, TorchTensor):
        return torch.empty((0,) * argument.fake.ndim, dtype=argument.fake.dtype, device="meta")
    if isinstance(argument, SYMBOLIC):
        return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}[type(argument)]
    return argument


def rank(x: Tensor) -> int:
    return len(known_shape(x))


def axis_of(x: Tensor, dim: int) -> int:
    """Return a dimension as a number from 0 up. torch lets a scalar have the dimensions 0 and -1."""
    return dim % max(rank(x), 1)


def is_number(value: Number | None, number: float) -> bool:
    """Whether an argument is this very number, and not a tensor that may turn out to hold it."""
    return isinstance(value, int | float) and value == number


def fixed(what: str, sizes: Sequence[Size]) -> list[int]:
    """Return sizes that an attribute is made of, and that therefore cannot vary."""
    numbers = [size for size in sizes if isinstance(size, int)]
    require(len(numbers) == len(sizes), f"{what} must be fixed, and here it depends on a size that varies")
    return numbers


def transposed(x: Tensor, order: Sequence[int]) -> Tensor:
    return x if list(order) == sorted(order) else ops.Transpose(x, list(order))


def inverse_of(order: Sequence[int]) -> list[int]:
    """Return the transposition that undoes another."""
    return sorted(range(len(order)), key=order.__getitem__)


def as_number(x: Tensor) -> Tensor:
    """Return bools as integers, which have an order."""
    return as_dtype(x, dtypes.UINT8) if x.data_type is dtypes.BOOL else x

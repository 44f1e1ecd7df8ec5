"""The inputs of an imported graph, and the names of their sizes."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from graphsdk import ops
from graphsdk.errors import RuleError
from graphsdk.formats.torch import internals
from graphsdk.formats.torch.exporting import Exported
from graphsdk.formats.torch.memory import TorchTensor
from graphsdk.formats.torch.tensors import data_type_of
from graphsdk.formats.torch.translation import Translation
from graphsdk.ir import dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.state import Data


class _VaryingSize(NamedTuple):
    """A dimension of an input whose size is not fixed."""

    input_number: int
    dim: int
    expression: Any  # torch's, which is a symbol or follows from one, as 2*n+1 does


class Inputs:
    """Adds a Data node for each tensor of the traced call.

    Attributes:
        values: What stands for each argument of the call, by its placeholder. One that is no tensor is fixed.
        tensors: The tensors among them, by name.
    """

    def __init__(self, exported: Exported, placeholders: Sequence[torch.fx.Node], translation: Translation) -> None:
        self._exported = exported
        self._translation = translation
        self._sizes = translation.operators.sizes
        self._shape_env: Any = translation.operators.fake_mode.shape_env
        self.values: dict[torch.fx.Node, Any] = {node: node.meta.get("val") for node in placeholders}
        nodes = [node for node, value in self.values.items() if isinstance(value, torch.Tensor)]
        self._names = [exported.input_names.get(number, node.name) for number, node in enumerate(nodes)]
        self._join_sizes_of_one_name([self.values[node] for node in nodes])
        self._varying = [
            _VaryingSize(number, dim, internals.expression_of(size))
            for number, node in enumerate(nodes)
            for dim, size in enumerate(self.values[node].shape)
            if isinstance(size, torch.SymInt) and internals.expression_of(size).free_symbols
        ]
        self._symbol_names = self._name_symbols()
        self.tensors: dict[str, TorchTensor] = {}
        for number, (node, name) in enumerate(zip(nodes, self._names, strict=True)):
            self.values[node] = self.tensors[name] = self._add_input(number, self.values[node])
        self._define_symbols()
        self._refuse_varying_numbers()

    def _join_sizes_of_one_name(self, fakes: Sequence[torch.Tensor]) -> None:
        """torch gives each dimension a symbol of its own, and so cannot tell that the sizes of one name cancel out."""
        first_sizes: dict[str, Any] = {}
        for (number, dim), name in self._exported.size_names.items():
            size: Any = fakes[number].shape[dim]
            internals.assume_equal(first_sizes.setdefault(name, size), size)

    def _name_symbols(self) -> dict[sympy.Symbol, str]:
        """Name each symbol as the user did, or else after the first dimension that has it."""
        names = internals.names_of_dims(self._shape_env) if self._varying else {}
        plain_sizes = [size for size in self._varying if size.expression.is_Symbol]
        named_first = sorted(
            plain_sizes, key=lambda size: (size.input_number, size.dim) not in self._exported.size_names
        )
        for size in named_first:
            names.setdefault(size.expression, self._own_name(size))
        symbols = [symbol for size in self._varying for symbol in size.expression.free_symbols]
        return {symbol: names.get(symbol, symbol.name) for symbol in symbols}

    def _own_name(self, size: _VaryingSize) -> str:
        default = f"{self._names[size.input_number]}_dim{size.dim}"
        return self._exported.size_names.get((size.input_number, size.dim), default)

    def _add_input(self, number: int, fake: torch.Tensor) -> TorchTensor:
        names = {
            size.dim: self._symbol_names.get(size.expression) or self._own_name(size)
            for size in self._varying
            if size.input_number == number
        }
        shape = [names.get(dim) or self._sizes.number(size) for dim, size in enumerate(fake.shape)]
        try:
            dtype = data_type_of(fake.dtype)
        except RuleError as error:
            self._translation.report(f"the input {self._names[number]}", error)
            dtype = dtypes.FP32
        attrs = {"index": number, "dtype": dtype, "shape": shape}
        return TorchTensor(fake, self._translation.draft.add(Data, (), attrs, name=self._names[number])[0])

    def _read(self, size: _VaryingSize) -> Tensor:
        data = self._translation.draft.inputs[size.input_number]
        return self._sizes.read_size(self._translation.draft.tensor(data.outputs[0]), size.dim)

    def _define_symbols(self) -> None:
        """Say how each symbol is read from the inputs. One that stands only in a size such as 2*n+1 is solved for."""
        for size in self._varying:
            if size.expression.is_Symbol:
                self._sizes.define(size.expression, functools.partial(self._read, size))
        for size in self._varying:
            for symbol in size.expression.free_symbols:
                self._sizes.define(symbol, functools.partial(self._solve, size, symbol))

    def _solve(self, size: _VaryingSize, symbol: sympy.Symbol) -> Tensor:
        return ops.FloorDiv(self._read(size) - int(size.expression.subs(symbol, 0)), int(size.expression.coeff(symbol)))

    def _refuse_varying_numbers(self) -> None:
        for node, value in self.values.items():
            if isinstance(value, torch.SymInt) and not self._sizes.can_compute(internals.expression_of(value)):
                reason = "only the sizes of tensors can vary; pass a tensor, or take it out of dynamic_shapes"
                self._translation.report(f"the argument {node.name}", reason)
                self._translation.stand_in(value)

    def check_sizes_in_runs(self) -> None:
        """Add the checks of all that torch has assumed of the sizes. Call it last, since decompositions assume more."""
        if not self._varying:
            return
        assumptions = self._translation.operators.assumptions
        with assumptions.before_all_else():
            for symbol, name in self._symbol_names.items():
                assumptions.require_range(symbol, name, self._shape_env.var_to_range[symbol])
            for name, tensor, expression in self._equations():
                holds = ops.Equal(tensor, self._sizes.scalar(expression))
                assumptions.require_of_sizes(holds, f"{name} == {self._as_text(expression)}")
            for guard in dict.fromkeys(self._shape_env.get_nontrivial_guards()):
                if guard.free_symbols and guard.free_symbols <= self._symbol_names.keys():
                    assumptions.require_of_sizes(self._sizes.scalar(guard), self._as_text(guard))

    def _equations(self) -> Iterator[tuple[str, Tensor, Any]]:
        """Yield the sizes that follow from others, each with its name, its value in the run and torch's expression."""
        for size in self._varying:
            expression = self._shape_env.replace(size.expression)
            if not size.expression.is_Symbol or expression != size.expression:
                yield self._symbol_names.get(size.expression) or self._own_name(size), self._read(size), expression

    def _as_text(self, expression: Any) -> str:
        named = expression.xreplace({symbol: sympy.Symbol(name) for symbol, name in self._symbol_names.items()})
        return f"{named.lhs} {named.rel_op} {named.rhs}" if named.is_Relational else str(named)

"""Turning an exported program into a graph: its inputs, its weights and its outputs."""

import functools
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.multiprocessing.reductions import StorageWeakRef

from graphsdk import ops
from graphsdk.builder import GraphDraft, fresh_scope, remove_dead_nodes, value_of
from graphsdk.errors import RuleError, caller
from graphsdk.formats.torch import internals
from graphsdk.formats.torch.exporting import Exported
from graphsdk.formats.torch.locations import Place, Problems
from graphsdk.formats.torch.memory import TorchTensor
from graphsdk.formats.torch.tensors import data_type_of, weight_of
from graphsdk.formats.torch.translation import Lazy, Translation
from graphsdk.ir import Graph, dims, dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.state import Data
from graphsdk.transforms.recognize import recognize

_WEIGHT_KINDS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_WEIGHT_MUTATIONS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
_WRITTEN_INPUT = "the module writes to it, and a graph cannot change its feeds; clone it first, or make it a buffer"


def to_graph(exported: Exported) -> Graph:
    with fresh_scope():
        importer = _Importer(exported, variables=())
        graph = importer.run()
        # Only the translation finds out which buffers are written to. They must be variables from their first use on.
        if written := importer.written_weights():
            graph = _Importer(exported, variables=written).run()
        return recognize(graph)


class _Importer:
    """Builds the graph, with the weights of the given names as variables and the others as constants."""

    def __init__(self, exported: Exported, variables: Collection[str]) -> None:
        self._exported = exported
        self._program = program = exported.program
        self._variable_names = variables
        self._placeholders = program.graph.find_nodes(op="placeholder")
        self._fake_mode = internals.fake_mode_of([node.meta.get("val") for node in self._placeholders])
        self._draft = GraphDraft(exported.name)
        self._draft.source = caller()
        self._problems = Problems()
        self._translation = Translation(self._draft, self._fake_mode, self._problems, Place("", caller()))
        self._sizes = self._translation.operators.sizes
        self._inputs: dict[str, TorchTensor] = {}
        self._weights: dict[str, TorchTensor] = {}
        self._weight_names: dict[Hashable, str] = {}  # Tied weights have one name, which is that of the first.
        self._variables: dict[str, Tensor] = {}
        self._symbol_names: dict[sympy.Symbol, str] = {}

    def run(self) -> Graph:
        specs = self._program.graph_signature.input_specs
        pairs = list(zip(self._placeholders, specs, strict=True))
        given = self._add_inputs([node for node, spec in pairs if spec.kind is InputKind.USER_INPUT])
        inputs = [
            functools.partial(given.get, node) if node in given else self._lazy_weight(spec, node.meta.get("val"))
            for node, spec in pairs
        ]
        results = self._translation.run(self._program.graph_module, inputs)
        named_outputs = self._outputs(results)
        for name, tensor in self._inputs.items():
            if tensor.is_written:
                self._problems.add(f"the input {name}", _WRITTEN_INPUT, self._translation.place)
        self._problems.raise_if_any(self._exported.name)

        assumptions = self._translation.operators.assumptions
        if self._symbol_names:
            assumptions.require_of_sizes(self._fake_mode.shape_env, self._symbol_names, list(self._equal_sizes()))
        outputs = assumptions.after_checks([tensor for _, tensor in named_outputs])
        for name, variable in self._variables.items():
            ops.Assign(variable, self._weights[name].read())
        graph = self._draft.to_graph(list(map(value_of, outputs)), [name for name, _ in named_outputs])
        return remove_dead_nodes(graph)

    def written_weights(self) -> set[str]:
        return {name for name, tensor in self._weights.items() if tensor.is_written}

    def _add_inputs(self, placeholders: Sequence[torch.fx.Node]) -> dict[torch.fx.Node, Any]:
        """Add a Data node for each tensor of the call, and return what stands for each argument."""
        given = {node: node.meta.get("val") for node in placeholders}
        tensors = [node for node in placeholders if isinstance(given[node], torch.Tensor)]
        names = [self._exported.input_names.get(index, node.name) for index, node in enumerate(tensors)]
        self._name_symbols([given[node] for node in tensors], names)
        for index, (node, name) in enumerate(zip(tensors, names, strict=True)):
            given[node] = self._inputs[name] = self._add_input(index, name, given[node])
        self._define_sizes()
        for node, value in given.items():
            if isinstance(value, torch.SymInt) and not self._sizes.can_compute(internals.expression_of(value)):
                reason = "only the sizes of tensors can vary; pass a tensor, or take it out of dynamic_shapes"
                self._problems.add(f"the argument {node.name}", reason, self._translation.place)
                self._translation.stand_in(value)
        return given

    def _name_symbols(self, fakes: Sequence[torch.Tensor], input_names: Sequence[str]) -> None:
        """Name each size that varies: as the user did, or else after the first dimension that has it."""
        sizes = [(index, dim, size) for index, fake in enumerate(fakes) for dim, size in _symbolic_sizes(fake)]
        if not sizes:
            return
        dim_names = internals.names_of_dims(self._fake_mode.shape_env)
        given_names = self._exported.size_names
        for index, dim, size in sorted(sizes, key=lambda entry: entry[:2] not in given_names):
            name = given_names.get((index, dim)) or dim_names.get(size) or _size_name(input_names[index], dim)
            for symbol in size.free_symbols:
                if size.is_Symbol:
                    self._symbol_names.setdefault(symbol, name)

    def _add_input(self, index: int, name: str, fake: torch.Tensor) -> TorchTensor:
        shape: list[dims.Dim] = []
        for dim, size in enumerate(fake.shape):
            expression = internals.expression_of(size) if isinstance(size, torch.SymInt) else sympy.Integer(size)
            if expression.is_Integer:
                shape.append(int(expression))
            else:
                shape.append(self._symbol_names.get(expression) or _size_name(name, dim))
        try:
            dtype = data_type_of(fake.dtype)
        except RuleError as error:
            self._problems.add(f"the input {name}", error, self._translation.place)
            dtype = dtypes.FP32
        (tensor,) = self._draft.add(Data, (), {"index": index, "dtype": dtype, "shape": shape}, name=name)
        return TorchTensor(fake, tensor)

    def _define_sizes(self) -> None:
        """Read each symbol from the inputs' shapes. One that stands only in a size such as 2*n+1 is solved for."""
        sizes = [(x, dim, size) for x in self._inputs.values() for dim, size in _symbolic_sizes(x.fake)]
        self._traced_sizes = [(x.read(), dim, size) for x, dim, size in sizes]
        for tensor, dim, size in sorted(self._traced_sizes, key=lambda entry: not entry[2].is_Symbol):
            read = functools.partial(self._sizes.read_size, tensor, dim)
            if size.is_Symbol:
                self._sizes.define(size, read)
                continue
            # The dimension has a name of its own in the graph, and a run checks that it equals torch's expression.
            own = sympy.Symbol(_size_name(tensor.name.rpartition(":")[0], dim), integer=True)
            self._sizes.define(own, read)
            self._symbol_names[own] = own.name
            if not self._sizes.can_compute(size) and len(size.free_symbols) == 1:
                (symbol,) = size.free_symbols
                offset, factor = int(size.subs(symbol, 0)), int(size.coeff(symbol))
                self._sizes.define(symbol, functools.partial(_solved, read, offset, factor))
                self._symbol_names[symbol] = internals.names_of_dims(self._fake_mode.shape_env).get(symbol, "n")

    def _equal_sizes(self) -> Iterator[Any]:
        """Yield the equations that tie an input's size to others, including any that a decomposition has added."""
        symbols = {name: symbol for symbol, name in reversed(self._symbol_names.items())}
        for tensor, dim, size in self._traced_sizes:
            now = self._fake_mode.shape_env.replace(size)
            if now != size or not size.is_Symbol:
                own = size if size.is_Symbol else symbols[str((tensor.shape or ())[dim])]
                yield sympy.Eq(own, now, evaluate=False)

    def _lazy_weight(self, spec: InputSpec, fake: Any) -> Lazy:
        if spec.kind not in _WEIGHT_KINDS:
            reason = "graphsdk takes only tensors, and operators with no effect outside them"
            self._problems.add(f"{spec.target or spec.arg.name}", reason, self._translation.place)
            return lambda: self._translation.stand_in(fake)
        name = self._weight_name(spec.target or "")
        return lambda: self._weight(name, spec, fake)

    def _stored(self, target: str) -> torch.Tensor:
        program = self._program
        tensor: torch.Tensor = program.state_dict[target] if target in program.state_dict else program.constants[target]
        return tensor

    def _weight_name(self, target: str) -> str:
        tensor = self._stored(target)
        key: Hashable = id(tensor)
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided:
            place = (tensor.storage_offset(), tensor.shape, tensor.stride())
            key = (StorageWeakRef(tensor.untyped_storage()), tensor.dtype, *place)
        return self._weight_names.setdefault(key, target)

    def _weight(self, name: str, spec: InputSpec, fake: torch.Tensor) -> TorchTensor:
        if name not in self._weights:
            try:
                self._weights[name] = TorchTensor(fake, self._add_weight(name, spec))
            except RuleError as error:
                self._problems.add(f"the weight {name}", error, self._translation.place)
                self._weights[name] = self._translation.stand_in(fake)
        return self._weights[name]

    def _add_weight(self, name: str, spec: InputSpec) -> Tensor:
        is_variable = name in self._variable_names
        weight = weight_of(self._stored(spec.target or ""), is_copied=is_variable)
        node_name = self._draft.fresh_name(name) if self._draft.is_taken(name) else name  # An input may have it.
        if is_variable:
            tensor = self._variables[name] = self._draft.variable(weight, name=node_name)
        else:
            tensor = self._draft.constant(weight, name=node_name)
        if weight.dtype not in dtypes.FLOATS:
            return tensor
        if spec.kind is not InputKind.PARAMETER:  # Without a gradient, `inline(trainable=True)` leaves it alone.
            return ops.StopGradient(tensor)
        # `recognize` would take a parameter of one element for a number, and might turn it into an attribute.
        return ops.Identity(tensor) if weight.shape in ((), (1,)) else tensor

    def _outputs(self, results: Sequence[Any]) -> list[tuple[str | None, Tensor]]:
        """Return the user's outputs and their names. A program that torch has made functional lists its writes too."""
        signature = self._program.graph_signature
        returned = []
        for spec, result in zip(signature.output_specs, results, strict=True):
            if spec.kind in _WEIGHT_MUTATIONS:
                (input_spec,) = [own for own in signature.input_specs if own.target == spec.target]
                weight = self._weight(self._weight_name(spec.target or ""), input_spec, result.fake)
                returned.append((weight, result.read()))
            elif spec.kind is OutputKind.USER_INPUT_MUTATION:
                self._problems.add(f"the input {spec.target}", _WRITTEN_INPUT, self._translation.place)
        is_users = [spec.kind is OutputKind.USER_OUTPUT for spec in signature.output_specs]
        values = [result for result, own in zip(results, is_users, strict=True) if own]
        outputs = []
        for name, value in zip(_output_names(self._program.call_spec.out_spec), values, strict=True):
            try:
                if value is not None:
                    outputs.append((name, self._translation.as_tensor(value)))
            except RuleError as error:
                self._problems.add(f"the output {name or len(outputs)}", error, self._translation.place)
        for weight, value in returned:
            weight.write(value)
        if not outputs and not self.written_weights():
            self._problems.add("its result", "it holds no tensor", self._translation.place)
        return outputs


def _symbolic_sizes(fake: torch.Tensor) -> Iterator[tuple[int, Any]]:
    """Yield the dimensions of a fake tensor that vary, each with its expression."""
    for dim, size in enumerate(fake.shape):
        if isinstance(size, torch.SymInt) and internals.expression_of(size).free_symbols:
            yield dim, internals.expression_of(size)


def _size_name(input_name: str, dim: int) -> str:
    return f"{input_name if input_name.isidentifier() else 'input'}_dim{dim}"


def _solved(read_size: Any, offset: int, factor: int) -> Tensor:
    return ops.FloorDiv(read_size() - offset, factor)


def _output_names(structure: Any, path: tuple[str, ...] = ()) -> Iterator[str | None]:
    """Yield a name for each leaf of a module's result, from the keys that lead to it. A position alone is no name."""
    if structure.is_leaf():
        yield None if all(key.isdecimal() for key in path) else "_".join(path)
        return
    keys = getattr(structure.context, "_fields", structure.context)
    if structure.context and isinstance(keys, list) and keys and isinstance(keys[0], list):
        keys = keys[0]  # A dataclass lists the fields that have values, and then those that do not.
    if not isinstance(keys, list | tuple) or len(keys) != structure.num_children:
        keys = range(structure.num_children)
    for key, child in zip(keys, structure.children(), strict=True):
        yield from _output_names(child, (*path, str(key)))

"""Turning an exported program into a graph, from its inputs and weights to its outputs."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, InputSpec, OutputKind

from graphsdk.builder import GraphDraft, fresh_scope, value_of
from graphsdk.errors import RuleError, caller
from graphsdk.formats.torch import internals
from graphsdk.formats.torch.exporting import Exported
from graphsdk.formats.torch.inputs import Inputs
from graphsdk.formats.torch.locations import CallSite, UnsupportedParts
from graphsdk.formats.torch.translation import Translation
from graphsdk.formats.torch.weights import WEIGHT_KINDS, Weights
from graphsdk.ir import Graph
from graphsdk.ops.define import Tensor
from graphsdk.transforms.recognize import recognize

_WRITES_TO_WEIGHTS = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


def to_graph(exported: Exported) -> Graph:
    with fresh_scope():
        importer = _Importer(exported, variable_names=())
        graph = importer.run()
        # Only the translation finds out which buffers are written to. They must be variables from their first use on.
        if written := importer.weights.written_names():
            graph = _Importer(exported, variable_names=written).run()
        return recognize(graph)


class _Importer:
    def __init__(self, exported: Exported, variable_names: Collection[str]) -> None:
        self._program = program = exported.program
        placeholders = program.graph.find_nodes(op="placeholder")
        self._specs = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
        self._draft = GraphDraft(exported.name)
        self._draft.source = caller()
        fake_mode = internals.fake_mode_of([node.meta.get("val") for node in placeholders])
        self._translation = Translation(self._draft, fake_mode, UnsupportedParts(), CallSite("", caller()))
        arguments = [node for node, spec in self._specs.items() if spec.kind is InputKind.USER_INPUT]
        self._inputs = Inputs(exported, arguments, self._translation)
        self.weights = Weights(program, self._translation, variable_names)

    def run(self) -> Graph:
        translation = self._translation
        placeholders = [functools.partial(self._value_of_placeholder, *pair) for pair in self._specs.items()]
        results = translation.run(self._program.graph_module, placeholders)
        outputs = self._outputs(results)
        self._apply_listed_writes(results)
        for name, tensor in self._inputs.tensors.items():
            if tensor.is_written:
                self._refuse_written_input(name)
        if not outputs and not self.weights.written_names():
            translation.report("its result", "it holds no tensor")
        translation.problems.raise_if_any(self._draft.name)
        self.weights.refuse_writes_to_shared_memory()  # By now all weights are known to be readable.
        translation.problems.raise_if_any(self._draft.name)

        self._inputs.check_sizes_in_runs()
        tensors = translation.operators.assumptions.after_checks([tensor for _, tensor in outputs])
        self.weights.assign_variables()
        return self._draft.to_graph(list(map(value_of, tensors)), [name for name, _ in outputs])

    def _value_of_placeholder(self, node: torch.fx.Node, spec: InputSpec) -> Any:
        if spec.kind is InputKind.USER_INPUT:
            return self._inputs.values[node]
        if spec.kind in WEIGHT_KINDS:
            return self.weights.get(spec.target or "")
        reason = "graphsdk takes only tensors, and operators that have no effect outside them"
        self._translation.report(spec.target or node.name, reason)
        return self._translation.stand_in(node.meta.get("val"))

    def _outputs(self, results: Sequence[Any]) -> list[tuple[str | None, Tensor]]:
        """Return what the module returns, without its Nones, and with a name for each that has one."""
        pairs = zip(self._program.graph_signature.output_specs, results, strict=True)
        returned = [result for spec, result in pairs if spec.kind is OutputKind.USER_OUTPUT]
        outputs: list[tuple[str | None, Tensor]] = []
        for name, value in zip(_names_of_leaves(self._program.call_spec.out_spec), returned, strict=True):
            is_repeated = any(name == earlier for earlier, _ in outputs)
            try:
                if value is not None:
                    outputs.append((None if is_repeated else name, self._translation.as_tensor(value)))
            except RuleError as error:
                self._translation.report(f"the output {name or len(outputs)}", error)
        return outputs

    def _apply_listed_writes(self, results: Sequence[Any]) -> None:
        """After `run_decompositions`, a program has no in-place operators, and gives the new values as results."""
        pairs = list(zip(self._program.graph_signature.output_specs, results, strict=True))
        # All are read first, since one may be a view of another's old value.
        new_values = {spec.target: result.read() for spec, result in pairs if spec.kind in _WRITES_TO_WEIGHTS}
        for path, value in new_values.items():
            self.weights.get(path or "").write(value)
        for spec, _ in pairs:
            if spec.kind is OutputKind.USER_INPUT_MUTATION:
                self._refuse_written_input(spec.target or "")

    def _refuse_written_input(self, name: str) -> None:
        reason = "the module writes to it, and a graph cannot change its feeds; clone it first, or make it a buffer"
        self._translation.report(f"the input {name}", reason)


def _names_of_leaves(structure: Any, path: tuple[str, ...] = ()) -> Iterator[str | None]:
    """Yield a name for each leaf of a module's result, from the keys that lead to it. Positions alone are no name."""
    if structure.is_leaf():
        yield None if all(key.isdecimal() for key in path) else "_".join(path)
        return
    keys = getattr(structure.context, "_fields", structure.context)  # Only a named tuple has fields.
    if isinstance(keys, list) and keys and isinstance(keys[0], list):
        keys = keys[0]  # A dataclass lists the fields that have values, and then those that do not.
    if not isinstance(keys, list | tuple) or len(keys) != structure.num_children:
        keys = range(structure.num_children)
    for key, child in zip(keys, structure.children(), strict=True):
        yield from _names_of_leaves(child, (*path, str(key)))

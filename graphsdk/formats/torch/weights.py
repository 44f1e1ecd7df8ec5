"""The parameters, buffers and constant tensors of an imported module."""

from collections.abc import Collection, Hashable
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.multiprocessing.reductions import StorageWeakRef

from graphsdk import ops
from graphsdk.builder import with_provenance
from graphsdk.errors import RuleError
from graphsdk.formats.torch.memory import TorchTensor
from graphsdk.formats.torch.tensors import array_of, weight_of
from graphsdk.formats.torch.translation import Translation
from graphsdk.ir import dtypes
from graphsdk.ops.define import Tensor

WEIGHT_KINDS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


class Weights:
    """Adds each weight to the graph when it is first read: as a variable if its name is given, else as a constant.

    A weight is known by its path in the module. Tied weights become one, under the first of their paths.
    """

    def __init__(self, program: ExportedProgram, translation: Translation, variable_names: Collection[str]) -> None:
        self._translation = translation
        self._variable_names = variable_names
        self._stored = {**program.constants, **program.state_dict}
        pairs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
        weights = [(spec, node) for spec, node in pairs if spec.kind in WEIGHT_KINDS]
        self._fakes = {spec.target: node.meta["val"] for spec, node in weights}
        self._parameters = set(program.graph_signature.parameters)
        first_paths: dict[Hashable, str] = {}
        paths = [spec.target or "" for spec, _ in weights]
        self._names = {path: first_paths.setdefault(_identity_of(self._stored[path]), path) for path in paths}
        self._tensors: dict[str, TorchTensor] = {}
        self._variables: dict[str, Tensor] = {}

    def get(self, path: str) -> TorchTensor:
        name = self._names[path]
        if name not in self._tensors:
            try:
                self._tensors[name] = TorchTensor(self._fakes[path], self._add(name))
            except RuleError as error:
                self._translation.report(f"the weight {name}", error)
                self._tensors[name] = self._translation.stand_in(self._fakes[path])
        return self._tensors[name]

    def _add(self, name: str) -> Tensor:
        draft = self._translation.draft
        is_variable = name in self._variable_names
        stored = self._stored[name]
        stored = torch.view_as_real(stored.resolve_conj()) if stored.is_complex() else stored
        weight = weight_of(stored, is_copied=is_variable)  # Calling the module would change a variable's.
        node_name = draft.fresh_name(name) if draft.is_taken(name) else name  # An input may have the name.
        is_parameter = name in self._parameters
        with with_provenance(is_parameter=is_parameter):
            if is_variable:
                tensor = self._variables[name] = draft.variable(weight, name=node_name)
            else:
                tensor = draft.constant(weight, name=node_name)
        # Without a gradient, a buffer is left alone by `inline(trainable=True)`.
        return tensor if is_parameter or weight.dtype not in dtypes.FLOATS else ops.StopGradient(tensor)

    def written_names(self) -> set[str]:
        return {name for name, tensor in self._tensors.items() if tensor.is_written}

    def refuse_writes_to_shared_memory(self) -> None:
        """Report each weight that is written to and overlaps another that is read. The other would miss the write."""
        for written in self.written_names():
            for name in self._tensors:
                if name != written and _overlap(self._stored[written], self._stored[name]):
                    reason = (
                        f"the module writes to it, and it shares memory with {name}; give each its own, with clone()"
                    )
                    self._translation.report(f"the weight {written}", reason)

    def assign_variables(self) -> None:
        for name, variable in self._variables.items():
            ops.Assign(variable, self._tensors[name].read())


def _identity_of(tensor: Any) -> Hashable:
    """Return a key that is equal for tensors that are the same elements of the same memory."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return id(tensor)
    return (
        StorageWeakRef(tensor.untyped_storage()),
        tensor.dtype,
        tensor.storage_offset(),
        tensor.shape,
        tensor.stride(),
    )


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.device.type == second.device.type == "cpu" and np.shares_memory(array_of(first), array_of(second))

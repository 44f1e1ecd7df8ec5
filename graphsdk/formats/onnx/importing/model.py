"""Importing a whole model: its inputs, its nodes and its outputs."""

import collections
import os
from pathlib import Path

import onnx

from graphsdk import ops
from graphsdk.builder import fresh_scope, value_of
from graphsdk.errors import FileError, GraphError, RuleError, SourceLocation
from graphsdk.formats.onnx.importing.files import check_outline, read_onnx
from graphsdk.formats.onnx.importing.frames import Failed, OnnxFrame, read_opsets
from graphsdk.formats.onnx.importing.problems import InvalidModel, refusing_invalid_model, require_valid
from graphsdk.formats.onnx.importing.slice_bounds import SliceBounds
from graphsdk.formats.onnx.importing.tensors import DimensionNames
from graphsdk.formats.onnx.importing.translator import OnnxTranslator
from graphsdk.formats.onnx.importing.values import TargetGraph
from graphsdk.ir import Graph
from graphsdk.ops.define import Tensor
from graphsdk.support.files import PathLike, as_path
from graphsdk.transforms.recognize import recognize

_NEXT_VALUE = ".next"  # `export_onnx` ends the name of a variable's output with it.


def import_model(path_or_model: "PathLike | onnx.ModelProto") -> Graph:
    """Do the work of `import_onnx`."""
    if isinstance(path_or_model, onnx.ModelProto):
        with refusing_invalid_model("this ModelProto"), fresh_scope():
            check_outline(path_or_model)
            return _import_with_confirmed_slices(path_or_model, None)
    if not isinstance(path_or_model, str | os.PathLike):
        raise FileError(f"import_onnx takes the path of a file or an onnx.ModelProto; got {path_or_model!r:.60}")
    with refusing_invalid_model(path_or_model), fresh_scope():
        return _import_with_confirmed_slices(read_onnx(path_or_model), as_path(path_or_model))


def _import_with_confirmed_slices(model: onnx.ModelProto, path: Path | None) -> Graph:
    unconfirmed: set[str] = set()
    while True:
        slice_bounds = SliceBounds(unconfirmed)
        graph = _ModelImporter(model, path, slice_bounds).run()
        newly_unconfirmed = slice_bounds.unconfirmed(graph.nodes)
        if not newly_unconfirmed:
            return recognize(graph)
        unconfirmed |= newly_unconfirmed


class _ModelImporter:
    """One pass over a model."""

    def __init__(self, model: onnx.ModelProto, path: Path | None, slice_bounds: SliceBounds) -> None:
        self._model = model
        self._path = path
        self._translator = OnnxTranslator(model, path, slice_bounds)
        self._target = TargetGraph(model.graph.name or (path.stem if path else "graph"))
        self._target.draft.source = SourceLocation(self._translator.file_name, 0)
        self._frame = OnnxFrame(self._target, collections.ChainMap(), read_opsets(model.opset_import))
        self._dimension_names = DimensionNames(list(model.graph.input))

    def run(self) -> Graph:
        graph = self._model.graph
        self._add_inputs()
        variables = self._exported_variables()
        self._translator.add_initializers(graph, self._frame, variables)
        self._translator.add_nodes(graph.node, self._frame)
        outputs = {info.name: tensor for info in graph.output if (tensor := self._output(info)) is not None}
        self._translator.problems.raise_if_any(str(self._path or f"the model {graph.name!r}"))
        require_valid(len(outputs) == len(graph.output), "two outputs have the same name")
        for name, variable in self._target.draft.variables().items():
            ops.Assign(self._target.draft.tensor(variable.outputs[0]), outputs.pop(name + _NEXT_VALUE))
        return self._target.draft.to_graph([value_of(tensor) for tensor in outputs.values()], list(outputs))

    def _add_inputs(self) -> None:
        """An input that has an initializer is a weight. Many exporters list every weight as an input."""
        graph = self._model.graph
        weights = {tensor.name for tensor in graph.initializer} | {own.values.name for own in graph.sparse_initializer}
        for info in graph.input:
            require_valid(info.name, "an input has no name")
            if info.name in weights:
                continue
            self._frame.define(info.name, Failed())
            try:
                type = self._dimension_names.read_type(info.type)
                self._frame.values[info.name] = self._target.add_input(type, info.name)
            except (RuleError, GraphError) as error:
                self._translator.problems.add(str(error), f"the input {info.name!r}")

    def _exported_variables(self) -> list[str]:
        """Return the names of the inputs that `export_onnx` made of variables."""
        graph = self._model.graph
        if self._model.producer_name != "graphsdk":
            return []
        outputs = {info.name for info in graph.output}
        weights = {tensor.name for tensor in graph.initializer}
        return [info.name for info in graph.input if info.name in weights and info.name + _NEXT_VALUE in outputs]

    def _output(self, info: onnx.ValueInfoProto) -> Tensor | None:
        value = self._frame.look_up(info.name, "an output")
        if value is None:
            raise InvalidModel("an output has no name")
        tensor = None if isinstance(value, Failed) else self._target.tensor(value)
        if info.type.tensor_type.elem_type or info.type.WhichOneof("value") not in (None, "tensor_type"):
            try:
                dtype = self._dimension_names.read_type(info.type).dtype
            except RuleError as error:
                self._translator.problems.add(str(error), f"the output {info.name!r}")
                return None
            if tensor is not None and tensor.data_type is not dtype:
                raise InvalidModel(f"the output {info.name!r} is declared as {dtype}, but is {tensor.data_type}")
        return tensor

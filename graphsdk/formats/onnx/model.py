"""Writing a whole graph as an ONNX file."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

import onnx

import graphsdk.formats.onnx.rules  # noqa: F401  (It fills RULES.)
from graphsdk.analysis.communication import communicates
from graphsdk.analysis.incomplete import refuse_incomplete
from graphsdk.builder import remove_dead_nodes
from graphsdk.errors import GraphError
from graphsdk.formats.onnx.emitter import RULES, Emitter, Unsupported
from graphsdk.formats.onnx.older_opsets import IR_VERSIONS, OpsetEmitter, checked_opset, needs_decomposition
from graphsdk.formats.onnx.rules.limits import lacks_onnx_rule
from graphsdk.formats.pbtxt.writer import WeightFile, write_value_info
from graphsdk.ir import TensorType, Value, Weight
from graphsdk.ir.graph import Graph
from graphsdk.ir.node import variable_of
from graphsdk.support.files import PathLike, as_path, staging
from graphsdk.transforms.decompose import decompose

_MAX_INLINE_BYTES = 1 << 30  # A protobuf message cannot exceed 2 GiB.


def make_model(
    emitter: Emitter,
    name: str,
    *,
    inputs: Mapping[str, TensorType],
    outputs: Mapping[str, TensorType],
    write_tensor: Callable[[onnx.TensorProto, Weight], None],
) -> onnx.ModelProto:
    """Return a model with the emitter's nodes. `write_tensor` fills in each weight, and decides where its data go."""
    model = onnx.ModelProto(ir_version=IR_VERSIONS[emitter.opset], producer_name="graphsdk")
    for domain in sorted({"", *(node.domain for node in emitter.nodes)}):
        model.opset_import.add(domain=domain, version=1 if domain else emitter.opset)
    model.graph.name = name
    model.graph.node.extend(emitter.nodes)
    for tensor, type in inputs.items():
        write_value_info(model.graph.input.add(), tensor, type)
    for tensor, type in outputs.items():
        write_value_info(model.graph.output.add(), tensor, type)
    for tensor, weight in emitter.weights.items():
        write_tensor(model.graph.initializer.add(name=tensor), weight)
    return model


def write_model(graph: Graph, path: PathLike, opset: int) -> Path:
    """Do the work of `export_onnx`."""
    if not isinstance(graph, Graph):
        raise GraphError(f"export_onnx takes one Graph; got {graph!r:.60}")
    opset = checked_opset(opset)
    refuse_incomplete([graph], "export")
    _check_no_collectives(graph)
    graph = decompose(remove_dead_nodes(graph), lambda node: lacks_onnx_rule(node) or needs_decomposition(node, opset))
    _check_ranks_are_known(graph)
    emitter, inputs, outputs = _translate(graph, opset)

    target = as_path(path)
    is_large = sum(weight.nbytes for weight in emitter.weights.values()) > _MAX_INLINE_BYTES
    with staging(target.parent, target) as stage:
        weight_file = WeightFile(emitter.weights.values() if is_large else (), stage)
        with stage.open() as file:
            model = make_model(
                emitter, graph.name, inputs=inputs, outputs=outputs, write_tensor=weight_file.write_tensor
            )
            file.write(model.SerializeToString())
        with weight_file.published():
            os.replace(file.name, target)
    return target


def _check_no_collectives(graph: Graph) -> None:
    for node in graph.walk():
        if communicates(node) and not node.subgraphs:
            raise GraphError(
                f"cannot export {node.label}: standard ONNX has no collectives; export the single-device graph"
            )


def _check_ranks_are_known(graph: Graph) -> None:
    for value in (*(node.outputs[0] for node in graph.inputs), *graph.outputs):
        if value.type.shape is None:
            raise GraphError(
                f"cannot export {value.node.label}: ONNX needs its rank; give the inputs shapes, with names for sizes"
            )


def _translate(graph: Graph, opset: int) -> tuple[Emitter, dict[str, TensorType], dict[str, TensorType]]:
    """Return an emitter with the whole graph, and the types of the model's inputs and outputs by name."""
    emitter = OpsetEmitter(RULES, lambda value: bool(graph.users.get(value, True)), opset)
    next_values = {variable_of(node): node.outputs[0] for node in graph.nodes if node.is_assign}
    inputs = {emitter.bind(node.outputs[0], node.name): node.type for node in (*graph.inputs, *next_values)}
    for variable in next_values:  # In ONNX, a weight with the name of an input is that input's default.
        emitter.weights[variable.name] = variable.attrs["value"]

    emitter.enable_hiding(next(iter(inputs)) if inputs else emitter.ints(0))
    for node in graph.nodes:
        if node.is_input or node.is_variable:
            continue
        try:
            emitter.translate(node)
        except Unsupported as error:
            raise GraphError(f"cannot export {node.explain(error)}") from None

    named_results = list(zip(graph.output_names, graph.outputs, strict=True))
    named_results += [(f"{variable.name}.next", value) for variable, value in next_values.items()]
    outputs: dict[str, Value] = {}
    for name, value in named_results:
        if name in inputs or name in outputs:
            raise GraphError(f"cannot export: in ONNX an input and an output cannot both be named {name!r}; rename one")
        outputs[name] = value
    tensors = emitter.as_outputs([emitter.get(value) for value in outputs.values()])
    emitter.remove_unused([*tensors, *inputs])
    emitter.rename(dict(zip(tensors, outputs, strict=True)))
    return emitter, inputs, {name: value.type for name, value in outputs.items()}

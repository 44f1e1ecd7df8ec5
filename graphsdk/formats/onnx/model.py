"""A whole graph as an ONNX file."""

import os
from collections.abc import Callable
from pathlib import Path

import onnx

from graphsdk.analysis.communication import communicates
from graphsdk.builder import remove_dead_nodes
from graphsdk.errors import GraphError
from graphsdk.formats.onnx import arithmetic, attention, layers, movement, reductions  # noqa: F401  (they fill RULES)
from graphsdk.formats.onnx.emitter import IR_VERSION, OPSET, RULES, Emitter, Unsupported
from graphsdk.formats.pbtxt.writer import WeightFile, describe_value
from graphsdk.ir import TensorType, Weight
from graphsdk.ir.graph import Graph
from graphsdk.ir.node import variable_of
from graphsdk.support.files import PathLike, as_path, staging
from graphsdk.transforms.decompose import decompose

_MAX_INLINE_BYTES = 1 << 30  # protobuf ends at 2 GiB


def assemble(
    e: Emitter,
    name: str,
    inputs: dict[str, TensorType],
    outputs: dict[str, TensorType],
    describe_weight: Callable[[onnx.TensorProto, Weight], None],
) -> onnx.ModelProto:
    model = onnx.ModelProto(ir_version=IR_VERSION, producer_name="graphsdk")
    for domain in sorted({"", *(node.domain for node in e.nodes)}):
        model.opset_import.add(domain=domain, version=1 if domain else OPSET)
    model.graph.name = name
    model.graph.node.extend(e.nodes)
    for infos, types in ((model.graph.input, inputs), (model.graph.output, outputs)):
        for edge, type in types.items():
            describe_value(infos.add(), edge, type)
    for edge, weight in e.weights.items():
        describe_weight(model.graph.initializer.add(name=edge), weight)
    return model


def write_model(graph: Graph, path: PathLike) -> Path:
    if not isinstance(graph, Graph):
        raise GraphError(f"export_onnx takes one Graph; got {graph!r:.60}")
    if node := next((node for node in graph.walk() if communicates(node) and not node.subgraphs), None):
        raise GraphError(
            f"cannot export {node.label}: standard ONNX has no collectives; export the single-device graph"
        )
    e, inputs, outputs = _lower(decompose(remove_dead_nodes(graph), lambda node: node.op not in RULES))
    target = as_path(path)
    is_large = sum(weight.nbytes for weight in e.weights.values()) > _MAX_INLINE_BYTES
    with staging(target.parent, target) as stage:
        weights = WeightFile(e.weights.values() if is_large else (), stage)
        with stage.open() as file:
            file.write(assemble(e, graph.name, inputs, outputs, weights.describe).SerializeToString())
        with weights.published():
            os.replace(file.name, target)
    return target


def _lower(graph: Graph) -> tuple[Emitter, dict[str, TensorType], dict[str, TensorType]]:
    e = Emitter(RULES, lambda value: bool(graph.users.get(value, True)))
    assigned = {variable_of(node): node.outputs[0] for node in graph.nodes if node.is_assign}
    inputs = {e.bind(node.outputs[0], node.name): node.type for node in (*graph.inputs, *assigned)}
    e.weights |= {node.name: node.attrs["value"] for node in assigned}
    results = [
        *zip(graph.output_names, graph.outputs, strict=True),
        *((f"{v.name}.next", new) for v, new in assigned.items()),
    ]
    for value in (*(node.outputs[0] for node in graph.inputs), *graph.outputs):
        if value.type.shape is None:
            raise GraphError(
                f"cannot export {value.node.label}: ONNX needs its rank; give the inputs shapes, with names for sizes"
            )
    e.enable_opaque(next(iter(inputs), None) or e.ints(0))
    for node in graph.nodes:
        try:
            if not (node.is_input or node.is_variable):
                e.lower(node)
        except Unsupported as error:
            raise GraphError(f"cannot export {node.explain(error)}") from None
    outputs: dict[str, TensorType] = {}
    for name, value in results:
        if name in inputs or name in outputs:
            raise GraphError(f"cannot export: in ONNX an input and an output cannot both be named {name!r}; rename one")
        outputs[name] = value.type
    edges = e.as_outputs([e.get(value) for _, value in results])
    e.keep_only([*edges, *inputs])
    e.rename(dict(zip(edges, outputs, strict=True)))
    return e, inputs, outputs

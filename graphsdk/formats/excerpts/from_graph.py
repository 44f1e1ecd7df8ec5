"""The outline of a Graph."""

import functools
from collections.abc import Sequence

from graphsdk.formats.assemble import control_edge
from graphsdk.formats.excerpts.outline import NodeKind, Outline, OutlineNode
from graphsdk.formats.pbtxt.ge.nodes import Descriptor
from graphsdk.ir import Graph, Node
from graphsdk.ir.opdef import Effect


def outline_of_graph(graph: Graph) -> Outline:
    values = (value for node in graph.nodes for value in node.outputs)
    types = {value.name: Descriptor(str(value.type.dtype), value.type.shape) for value in values}
    output_names = {value.name: name for value, name in zip(graph.outputs, graph.output_names, strict=True)}
    return Outline(graph.name, list(map(_outline_node, graph.nodes)), types, output_names)


def _outline_node(node: Node) -> OutlineNode:
    return OutlineNode(
        name=node.name,
        op=node.op.name,
        kind=_kind(node),
        inputs=[value.name for value in node.operands],
        outputs=[value.name for value in node.outputs],
        controls=list(map(control_edge, node.controls)),
        control_edge=control_edge(node),
        attributes=functools.partial(_attributes, node),
        elements=functools.partial(_elements, node),
    )


def _kind(node: Node) -> NodeKind:
    if node.is_input:
        return NodeKind.INPUT
    if len(node.types) == 1 and node.type.known is not None:  # That includes sizes that are computed from shapes.
        return NodeKind.SIZES
    if node.is_constant or node.is_variable:
        return NodeKind.WEIGHT
    collective = node.traits.collective
    only_tells = collective is not None and collective.tells is not None
    return NodeKind.COLLECTIVE if Effect.COMMUNICATION in node.effect and not only_tells else NodeKind.OPERATOR


def _attributes(node: Node) -> dict[str, object]:
    records = {"source": node.source, "gradient_of": node.provenance.gradient_of}
    return {name: value for name, value in {**node.attrs, **node.annotations, **records}.items() if value is not None}


def _elements(node: Node) -> Sequence[object] | None:
    if node.type.known is not None:
        return node.type.known
    if node.is_constant and node.type.shape == () and not node.has_missing_weight:
        return [float(node.attrs["value"].read())]
    return None

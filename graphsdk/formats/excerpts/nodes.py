"""The picture of some of a graph's nodes, with what enters and leaves them."""

from collections.abc import Sequence

import onnx

from graphsdk.formats.excerpts.canvas import BoxRow, Canvas, terminal_name
from graphsdk.formats.excerpts.outline import NodeKind, Outline, OutlineNode

_SHOWN_OF_A_COLLECTIVE = ("group", "dest_rank", "src_rank", "root_rank", "sr_tag")


def draw_nodes(outline: Outline, nodes: Sequence[OutlineNode], title: str, *, with_names: bool) -> onnx.ModelProto:
    """Draw these nodes as boxes. `with_names` puts each node's name into its box."""
    canvas = Canvas(title)
    boxes = set(nodes)
    entering, leaving = _crossing_edges(outline, nodes)
    names = {edge: terminal_name(_edge_name(outline, edge), outline.type_of(edge)) for edge in (*entering, *leaving)}
    for edge in entering:
        canvas.add_input(names[edge], outline.type_of(edge))
    for edge in leaving:
        canvas.add_output(names[edge], outline.type_of(edge))

    for node in nodes:
        rows = [name_row(outline, node)] if with_names else []
        rows += peer_rows(node)
        details = dict(node.attributes())
        inputs = []
        for port, edge in enumerate(node.inputs):
            source = outline.producers.get(edge)
            if source is None or source in boxes or not source.is_stored:
                inputs.append(names.get(edge, edge))
            elif source.kind is NodeKind.WEIGHT:
                rows.append(_weight_row(outline, source, edge))
            else:
                elements = source.elements()
                details[f"input {port}"] = source.name if elements is None else list(elements)
        inputs += (edge for edge in node.controls if outline.producers.get(edge) in boxes)

        outputs = [names.get(edge, edge) for edge in node.outputs]
        for edge, name in zip(node.outputs, outputs, strict=True):
            canvas.set_type(name, outline.type_of(edge))
        if not boxes.isdisjoint(outline.readers.get(node.control_edge, ())):
            outputs.append(node.control_edge)
            canvas.set_label(node.control_edge, "then")
        canvas.add_box(node.op, node.name, rows=rows, inputs=inputs, outputs=outputs, details=details)
    return canvas.model


def needs_box(node: OutlineNode) -> bool:
    """Return whether a node computes. The others show as rows or as the picture's inputs, or not at all."""
    return node.kind in (NodeKind.OPERATOR, NodeKind.COLLECTIVE)


def name_row(outline: Outline, node: OutlineNode) -> BoxRow:
    """Return a row with a node's name and the shape of its result, or of its input if it has none, as a send does."""
    return BoxRow(node.name, outline.type_of(next(iter([*node.outputs, *node.inputs]), "")))


def peer_rows(node: OutlineNode) -> list[BoxRow]:
    """Return the rows that say with whom a node communicates."""
    attributes = node.attributes() if node.kind is NodeKind.COLLECTIVE else {}
    return [BoxRow(name, value=attributes[name]) for name in _SHOWN_OF_A_COLLECTIVE if name in attributes]


def _weight_row(outline: Outline, weight: OutlineNode, edge: str) -> BoxRow:
    type = outline.type_of(edge)
    elements = weight.elements() if type.shape == () else None
    return BoxRow(weight.name, type, elements[0] if elements else None)


def _crossing_edges(outline: Outline, nodes: Sequence[OutlineNode]) -> tuple[list[str], list[str]]:
    """Return the edges by which data enter these nodes, and those by which data leave them."""
    boxes = set(nodes)

    def enters(edge: str) -> bool:
        source = outline.producers.get(edge)
        return source is None or not (source in boxes or source.is_stored)

    def leaves(edge: str) -> bool:
        readers = outline.readers.get(edge, ())
        return edge in outline.output_names or any(own not in boxes and needs_box(own) for own in readers)

    entering = dict.fromkeys(edge for node in nodes for edge in node.inputs if enters(edge))
    return list(entering), [edge for node in nodes for edge in node.outputs if leaves(edge)]


def _edge_name(outline: Outline, edge: str) -> str:
    return outline.output_names.get(edge) or edge.removesuffix(":0")

"""A picture of a graph in Graphviz's language, DOT. It cannot be loaded again."""

from collections.abc import Mapping

from graphsdk.ir import Effect, Graph, Node

_PHASE_COLOURS = {"forward": "#dbe9f6", "backward": "#fde3c8", "update": "#dcf0d8"}
_COLLECTIVE_STYLE = 'style=filled, shape=hexagon, color="#b2182b", penwidth=2.5'
_MAX_LINE_LENGTH = 200  # Graphviz fails on a node that is thousands of characters wide.
_MAX_ELEMENTS_SHOWN = 8


def to_text(graph: Graph) -> str:
    """Return the text of the picture. Nodes are coloured by phase: forward pass, backward pass or update."""
    lines = [
        "digraph {",
        f"  label={_label(graph.name)}; labelloc=t; fontname=Helvetica;",
        '  node [shape=box, style="filled,rounded", fontname=Helvetica, fontsize=11];',
        "  edge [fontname=Helvetica, fontsize=9];",
        *_graph_lines(graph, id_prefix="n"),
        *_legend_lines(graph),
        "}",
    ]
    return "\n".join(lines) + "\n"


def _legend_lines(graph: Graph) -> list[str]:
    phases = set(map(_phase, graph.walk()))
    lines = ['  subgraph cluster_legend { label="legend"; color=gray;']
    lines += [f'    {phase} [fillcolor="{colour}"];' for phase, colour in _PHASE_COLOURS.items() if phase in phases]
    if Effect.COMMUNICATION in graph.effect:
        lines.append(f"    collective [fillcolor=white, {_COLLECTIVE_STYLE}];")
    return [*lines, "  }"]


def _graph_lines(graph: Graph, id_prefix: str) -> list[str]:
    """Return the nodes, edges and outputs of a graph or a branch. Each drawn node has an id with the prefix."""
    always_drawn = {value.node for value in graph.outputs}
    always_drawn.update(control for node in graph.nodes for control in node.controls)
    ids = {
        node: f"{id_prefix}{index}"
        for index, node in enumerate(graph.nodes)
        if node in always_drawn or not _is_literal(node)
    }
    lines = []
    for node, node_id in ids.items():
        lines.append(f"  {node_id} [{_node_attributes(node, ids)}];")
        for value in node.operands:
            if value.node in ids:
                lines.append(f"  {ids[value.node]} -> {node_id} [label={_label(f' {value.type}')}];")
        for control in node.controls:
            lines.append(f"  {ids[control]} -> {node_id} [style=dashed];")
        for name, branch in node.subgraphs.items():
            lines.append(f"  subgraph cluster_{node_id}{name} {{ label={_label(f'{node.name}: {name}')};")
            lines += _graph_lines(branch, id_prefix=f"{node_id}{name}")
            lines.append("  }")
    for index, (name, value) in enumerate(zip(graph.output_names, graph.outputs, strict=True)):
        output_id = f"{id_prefix}_out{index}"
        lines.append(f"  {output_id} [label={_label(name)}, shape=note, style=solid];")
        lines.append(f"  {ids[value.node]} -> {output_id} [label={_label(f' {value.type}')}];")
    return lines


def _node_attributes(node: Node, ids: Mapping[Node, str]) -> str:
    """Return a node's label, its class in SVG, and its look."""
    label_lines = [node.name]
    if not _has_automatic_name(node):
        label_lines.append(node.op.name)
    if node.provenance.gradient_of:
        label_lines.append(f"for {node.provenance.gradient_of}")
    if node.traits.collective:
        label_lines.append(node.attrs["group"])
    if literals := [_literal_text(value.node) for value in node.operands if value.node not in ids]:
        label_lines.append(", ".join(literals))

    phase = _phase(node)
    svg_class = f"{phase} collective" if node.traits.collective else phase
    attributes = [f"label={_label(*label_lines)}", f'class="{svg_class}"', f'fillcolor="{_PHASE_COLOURS[phase]}"']
    if node.traits.collective:
        attributes.append(_COLLECTIVE_STYLE)
    elif not node.inputs:
        attributes.append("shape=ellipse")
    return ", ".join(attributes)


def _phase(node: Node) -> str:
    if node.provenance.gradient_of is not None:
        return "backward"
    return "forward" if node.provenance.is_forward else "update"


def _has_automatic_name(node: Node) -> bool:
    return node.name.startswith(f"{node.op.name}_")


def _is_literal(node: Node) -> bool:
    """Whether the node is an unnamed number, shape or list of axes. These are written on their readers instead."""
    if not node.is_constant or node.has_missing_weight:
        return False
    return _has_automatic_name(node) and (node.type.known is not None or node.type.shape == ())


def _literal_text(node: Node) -> str:
    array = node.attrs["value"].read()
    if array.ndim == 0:
        return f"{array.item():g}"
    return str(array.tolist()) if array.size <= _MAX_ELEMENTS_SHOWN else "[...]"


def _label(*lines: str) -> str:
    """Return these lines as one quoted string."""
    shortened = [line if len(line) <= _MAX_LINE_LENGTH else f"{line[:_MAX_LINE_LENGTH]}..." for line in lines]
    return '"' + "\\n".join(map(_escape, shortened)) + '"'


def _escape(text: str) -> str:
    """Make control characters visible, and escape the backslashes, quotes and HTML entities that Graphviz reads."""
    visible = "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
    return visible.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

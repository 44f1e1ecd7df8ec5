"""A picture of a graph for Graphviz. It cannot be loaded again."""

from graphsdk.ir import Effect, Graph, Node

_COLOURS = {"forward": "#dbe9f6", "backward": "#fde3c8", "update": "#dcf0d8"}
_COLLECTIVE = 'shape=hexagon, color="#b2182b", penwidth=2.5'
_LONGEST_LINE = 200  # Graphviz fails on a node that is thousands of characters wide.


def _quoted(*lines: str) -> str:
    """Graphviz reads backslashes and HTML entities in labels, so both are escaped."""

    def escaped(character: str) -> str:
        shown = character if character.isprintable() else character.encode("unicode_escape").decode()
        return shown.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

    shortened = (line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..." for line in lines)
    return '"' + "\\n".join("".join(map(escaped, line)) for line in shortened) + '"'


def _phase(node: Node) -> str:
    if node.provenance.gradient_of is not None:
        return "backward"
    return "forward" if node.provenance.is_forward else "update"


def _is_literal(node: Node) -> bool:
    """Shapes, axes and numbers without a name are written on their users, or they would fill the picture."""
    return node.is_constant and node.name.startswith("Const_") and (node.type.known is not None or not node.type.shape)


def _literal(node: Node) -> str:
    value = node.attrs["value"].read()
    return f"{value.item():g}" if not value.ndim else str(value.tolist()) if value.size <= 8 else "[...]"


def to_text(graph: Graph) -> str:
    lines = ["digraph {", f"  label={_quoted(graph.name)}; labelloc=t; fontname=Helvetica;"]
    lines.append('  node [shape=box, style="filled,rounded", fontname=Helvetica, fontsize=11];')
    lines.append("  edge [fontname=Helvetica, fontsize=9];")
    lines += _body(graph, "n")
    lines.append('  subgraph cluster_legend { label="legend"; color=gray;')
    for phase in (phase for phase in _COLOURS if any(_phase(node) == phase for node in graph.walk())):
        lines.append(f'    {phase} [fillcolor="{_COLOURS[phase]}"];')
    if Effect.COMMUNICATION in graph.effect:
        lines.append(f"    collective [fillcolor=white, style=filled, {_COLLECTIVE}];")
    return "\n".join([*lines, "  }", "}", ""])


def _body(graph: Graph, prefix: str) -> list[str]:
    kept = {value.node for value in graph.outputs} | {control for node in graph.nodes for control in node.controls}
    ids = {node: f"{prefix}{at}" for at, node in enumerate(graph.nodes) if node in kept or not _is_literal(node)}
    lines = []
    for node, own in ids.items():
        is_collective = node.traits.collective is not None
        text = [node.name] if node.name.startswith(f"{node.op.name}_") else [node.name, node.op.name]
        text += [f"for {node.provenance.gradient_of}"] if node.provenance.gradient_of else []
        text += [node.attrs["group"]] if is_collective else []
        literals = [_literal(value.node) for value in node.operands if value.node not in ids]
        look = f", style=filled, {_COLLECTIVE}" if is_collective else ", shape=ellipse" * (not node.inputs)
        kind = _phase(node) + " collective" * is_collective
        label = _quoted(*text, *[", ".join(literals)] * bool(literals))
        lines.append(f'  {own} [label={label}, class="{kind}", fillcolor="{_COLOURS[_phase(node)]}"{look}];')
        lines += [f"  {ids[v.node]} -> {own} [label={_quoted(f' {v.type}')}];" for v in node.operands if v.node in ids]
        lines += [f"  {ids[control]} -> {own} [style=dashed];" for control in node.controls]
        for name, branch in node.subgraphs.items():
            lines += [f"  subgraph cluster_{own}{name} {{ label={_quoted(f'{node.name}: {name}')};"]
            lines += [*_body(branch, f"{own}{name}"), "  }"]
    for at, (name, value) in enumerate(zip(graph.output_names, graph.outputs, strict=True)):
        lines.append(f"  {prefix}_out{at} [label={_quoted(name)}, shape=note, style=solid];")
        lines.append(f"  {ids[value.node]} -> {prefix}_out{at} [label={_quoted(f' {value.type}')}];")
    return lines

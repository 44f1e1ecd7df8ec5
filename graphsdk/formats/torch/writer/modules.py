"""Writing the classes of one rank's graph."""

from typing import NamedTuple

from graphsdk.formats.torch.writer.classes import ClassWriter
from graphsdk.formats.torch.writer.loops import with_loops
from graphsdk.formats.torch.writer.names import SourceLines
from graphsdk.formats.torch.writer.preparation import prepare
from graphsdk.formats.torch.writer.statements import Stored
from graphsdk.formats.torch.writer.translation import ForwardWriter, stored_name
from graphsdk.ir import Graph, Node


class ModuleSource(NamedTuple):
    """The code of one rank.

    Attributes:
        classes: The source of each class. `Model` is the last.
        tensors: The node of each tensor that they read, by its name in the weight file.
        caches: The variables among those that have no name and are only written into, as KV caches are.
    """

    classes: list[str]
    tensors: dict[str, Node]
    caches: set[Node]


def write_module(original: Graph) -> ModuleSource:
    """Return the classes for a graph, or raise a GraphError. Their lines are not wrapped yet."""
    graph = prepare(original)
    lines = SourceLines()
    forward = ForwardWriter(graph, lines)
    writer = ClassWriter(lines)
    model = writer.body(forward.parameters, with_loops(forward.statements, lines), is_layer=False)
    classes = [f"class {name}(nn.Module):\n{body}" for body, name in writer.layer_classes.items()]

    read = {atom.name for statement in forward.statements for atom in statement.code.atoms if isinstance(atom, Stored)}
    tensors = {name: node for name, node in forward.tensors.items() if name in read or node.is_variable}
    for node in original.nodes:
        if node.is_variable and node.name not in graph.node_names:  # Nothing reads it, but a checkpoint holds it.
            tensors[stored_name(node.name, tensors.keys())] = node
    return ModuleSource(
        [*classes, f"class Model(nn.Module):\n{model}"],
        tensors,
        {node for node in graph.nodes if _is_cache(node, graph)},
    )


def _is_cache(node: Node, graph: Graph) -> bool:
    if not node.is_variable or node.attrs["shared_name"]:
        return False
    readers = [user for user in graph.users[node.output(0)] if user is None or not user.is_assign]
    return bool(readers) and all(user is not None and user.traits.updated_ports for user in readers)

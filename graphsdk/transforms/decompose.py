"""Replacing operators by their decompositions, which is what every stage does when it has no rule for one."""

from collections.abc import Callable, Sequence

from graphsdk import ops
from graphsdk.builder import GraphDraft, Replay, TensorHolder, fresh_scope, node_of, rewrite, value_of
from graphsdk.errors import GraphError, RuleError
from graphsdk.ir import Graph, Node, PortKind, dims
from graphsdk.ir.rule import DeclarationError
from graphsdk.ops.rules.tensors import NotYetKnown, as_dtype
from graphsdk.ops.state import Data


def is_composite(node: Node) -> bool:
    """Whether only the node's decomposition tells how values flow through it, since it has no sharding rule."""
    rules = node.op.rules
    return rules.decomposition is not None and rules.sharding is None


def add_decomposition(draft: GraphDraft, node: Node, inputs: Sequence[TensorHolder | None]) -> list[TensorHolder]:
    """Add the node's decomposition on these inputs, and return a tensor for each of its outputs."""
    decomposition = node.op.rules.decomposition
    assert decomposition is not None
    node_count = len(draft.nodes)
    results = decomposition(node.op.by_port(inputs), node.attrs)
    outputs = [results] if isinstance(results, TensorHolder) else list(results)
    _check_decomposition(node, outputs, draft.nodes[node_count:])
    return [as_dtype(output, type.dtype) for output, type in zip(outputs, node.types, strict=True)]


def _check_decomposition(node: Node, outputs: Sequence[TensorHolder], added: Sequence[Node]) -> None:
    what = f"the decomposition of {node.op.name}"
    if len(outputs) != len(node.types):
        raise DeclarationError(f"{what} gives {len(outputs)} outputs, but the operator has {len(node.types)}")
    for output, type in zip(outputs, node.types, strict=True):
        if dims.shapes_differ(output.shape, type.shape):
            raise DeclarationError(f"{what} gives the shape {dims.show(output.shape)}, but the type rule says {type}")
    for inner in added:
        if inner.op is node.op or inner.effect or inner.is_if or inner.traits.random:
            raise DeclarationError(
                f"{what} uses {inner.op.name}; it can use only other operators that compute from their inputs alone"
            )


def decompose(graph: Graph, is_wanted: Callable[[Node], bool], *, where_possible: bool = False) -> Graph:
    """Replace the wanted nodes that have a decomposition, in branches too, until none is left.

    The node that gives the result keeps the old node's name, and the others get names below it, as "Mish_0/Tanh_0".
    With `where_possible`, a node stays if its decomposition needs a rank or a value that only the feeds will tell.
    """
    postponed: set[str] = set()

    def is_chosen(node: Node) -> bool:
        return node.op.rules.decomposition is not None and node.name not in postponed and is_wanted(node)

    def replace(replay: Replay, node: Node) -> None:
        try:
            _replace_by_decomposition(replay, node)
        except RuleError as error:
            if not (where_possible and isinstance(error, NotYetKnown)):
                raise GraphError(node.explain(error)) from None
            postponed.add(node.name)
            replay.copy(node)

    def decompose_branches(replay: Replay, node: Node) -> None:
        attrs = {name: decompose(own, is_wanted, where_possible=where_possible) for name, own in node.subgraphs.items()}
        replay.copy(node, attrs=attrs)

    def has_chosen_inside(node: Node) -> bool:
        return any(is_chosen(inner) for branch in node.subgraphs.values() for inner in branch.walk())

    graph = rewrite(graph, {node for node in graph.nodes if node.is_if and has_chosen_inside(node)}, decompose_branches)
    while chosen := set(filter(is_chosen, graph.nodes)):
        graph = rewrite(graph, chosen, replace)
    return graph


def _replace_by_decomposition(replay: Replay, node: Node) -> None:
    draft = replay.draft
    node_count = len(draft.nodes)
    outputs = add_decomposition(draft, node, [value and replay.tensor(value) for value in replay.inputs(node)])
    if len(outputs) == 1 and (
        node_of(outputs[0]) not in draft.nodes[node_count:] or len(node_of(outputs[0]).types) > 1
    ):
        outputs = [ops.Identity(outputs[0])]  # It carries the name, which fetches and hints go by.
    for added in draft.nodes[node_count:]:
        is_result = len(outputs) == 1 and added is node_of(outputs[0])
        draft.rename(added, node.name if is_result else draft.fresh_name(f"{node.name}/{added.op.name}"))
    replay.replace(node, outputs)


def decomposition_as_graph(node: Node) -> Graph:
    """Return a graph that computes one node whose static inputs are known. Its inputs are the node's other inputs."""
    draft = GraphDraft(node.name)
    inputs: list[TensorHolder | None] = []
    with fresh_scope(), draft.located_at(node.source):
        for port, value in zip(node.op.port_of_each(len(node.inputs)), node.inputs, strict=True):
            if value is None:
                inputs.append(None)
            elif port.kind is PortKind.STATIC:
                elements = value.type.ints or ()
                inputs.append(draft.constant(list(elements) if value.type.shape else elements[0], value.type.dtype))
            else:
                attrs = {"index": len(draft.inputs), "dtype": value.type.dtype, "shape": value.type.shape}
                inputs += draft.add(Data, (), attrs)
        outputs = add_decomposition(draft, node, inputs)
    return draft.to_graph([value_of(output) for output in outputs])

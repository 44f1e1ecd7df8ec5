"""Rewriting a graph so that each of its nodes has a rule, or refusing it by name."""

from graphsdk import ops
from graphsdk.builder import Replay, remove_dead_nodes, rewrite, value_of
from graphsdk.errors import GraphError
from graphsdk.formats.torch.writer.rules import RULES, has_rule
from graphsdk.ir import Graph, Node, OpDef, Value, dtypes
from graphsdk.ir.traits import Role
from graphsdk.support.text import name_some
from graphsdk.transforms.decompose import decompose
from graphsdk.transforms.optimize.basic import fold_transposes

# torch stores and converts these dtypes, but computes almost nothing in them.
_STORAGE_ONLY = frozenset({dtypes.UINT16, dtypes.UINT32, dtypes.UINT64})


def has_torch_form(op: OpDef) -> bool:
    """Whether an operator can be exported, by a rule of its own or by its decomposition."""
    return op.traits.role is not Role.COMPUTE or op in RULES or op.rules.decomposition is not None


def prepare(graph: Graph) -> Graph:
    """Return a graph with the same results in which every node has a rule, or raise a GraphError."""
    graph = decompose(remove_dead_nodes(graph), lambda node: not has_rule(node))
    unsupported = [node for node in graph.walk() if node.traits.role is Role.COMPUTE and not has_rule(node)]
    if unsupported:
        names = [
            f"{node.attrs['op_type']} at {node.label}" if node.traits.opaque else node.label for node in unsupported
        ]
        raise GraphError(
            f"cannot export {graph.name!r} to torch, which has no form for {name_some(names)}. "
            "Write that part with other operators"
        )
    return _with_unsigned_in_int64(fold_transposes(graph))


def _with_unsigned_in_int64(graph: Graph) -> Graph:
    def cast(replay: Replay, value: Value, dtype: dtypes.DataType) -> Value:
        return value if value.type.dtype is dtype else value_of(ops.Cast(replay.tensor(value), dst_type=dtype))

    def change(replay: Replay, node: Node) -> None:
        if node.is_if:
            replay.copy(node, attrs={name: _with_unsigned_in_int64(own) for name, own in node.subgraphs.items()})
            return
        inputs = [
            cast(replay, value, dtypes.INT64) if value and value.type.dtype in _STORAGE_ONLY else value
            for value in replay.inputs(node)
        ]
        pairs = zip(replay.copy(node, inputs=inputs).outputs, node.types, strict=True)
        replay.replace(node, [cast(replay, result, type.dtype) for result, type in pairs])

    return rewrite(graph, {node for node in graph.nodes if node.is_if or _computes_in_unsigned(node)}, change)


def _computes_in_unsigned(node: Node) -> bool:
    """Whether a node needs int64 in place of an unsigned dtype. It raises if int64 would give other results."""
    traits = node.traits
    used = {value.type.dtype for value in node.operands} & _STORAGE_ONLY
    only_converts = traits.copies_input and traits.elementwise
    if not used or traits.role is not Role.COMPUTE or traits.collective or traits.reads_only_shape or only_converts:
        return False
    only_moves = traits.copies_input or traits.lookup or traits.joins_along or traits.cuts_along
    if dtypes.UINT64 in used and not only_moves:
        raise GraphError(f"cannot export {node.label} to torch, which cannot compute in uint64; Cast to int64 first")
    return True

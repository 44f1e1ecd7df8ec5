"""Finding the dtypes and the reductions that graphsdk takes and an Ascend card does not.

The tables follow the prototypes of GE 9.2 and HCCL's manual. They have not been tried on a card. An operator or a port
that is not in them is not checked.
"""

from collections.abc import Iterator, Mapping, Sequence

from graphsdk import ops
from graphsdk.checker.findings import Finding, finding
from graphsdk.errors import ConfigError
from graphsdk.ir import Graph, Node, OpDef, OpTable, dtypes
from graphsdk.ir.dtypes import BF16, BOOL, FP16, FP32, HALVES, INDICES, INT8, INT16, INT32, INT64, DataType

TARGETS = ("a2",)

_FLOATS = HALVES | {FP32}
_REDUCED = INDICES | {FP32, FP16, INT8, INT16}
_MOVED = dtypes.NUMBERS - {BF16}

# The dtypes that a card takes at each port. "y" stands for the first output.
_TAKEN: OpTable[Mapping[str, frozenset[DataType]]] = OpTable("list of dtypes on a card")


def _take(*operators: OpDef, **by_port: frozenset[DataType] | set[DataType]) -> None:
    _TAKEN.register(*operators)({port: frozenset(taken) for port, taken in by_port.items()})


_take(ops.Cast, ops.GatherV2, x=dtypes.ANY)  # That leaves out the block formats.
_take(ops.Gelu, ops.GeluV2, ops.MoeGatingTopKSoftmax, x=_FLOATS)
_take(ops.ScatterElements, data=dtypes.NUMBERS)
_take(ops.MaskedFill, x=_FLOATS | INDICES | {INT8, BOOL})
_take(ops.MatMul, ops.BatchMatMul, x1=_FLOATS | {INT32}, x2=_FLOATS | {INT32})
_take(ops.MatMulV2, ops.BatchMatMulV2, x1=_FLOATS | {INT32, INT8}, x2=_FLOATS | {INT32, INT8})
_take(ops.RmsNorm, ops.LayerNorm, x=_FLOATS, gamma=_FLOATS)
_take(ops.AddRmsNorm, x1=_FLOATS, x2=_FLOATS, gamma=_FLOATS)
_take(ops.ApplyAdamW, var=_FLOATS)
_take(ops.HcomAllReduce, x=_REDUCED | {BF16})
_take(ops.HcomReduce, ops.HcomReduceScatter, x=_REDUCED)
_take(ops.HcomBroadcast, ops.HcomAllToAll, ops.HcomSend, x=_MOVED)
_take(ops.HcomAllToAllV, send_data=_MOVED)
_take(ops.HcomReceive, y=_MOVED)
_take(ops.MatmulAllReduce, x1=HALVES | {INT8})
_take(ops.DynamicQuant, x=HALVES, group_index={INT32})
_take(
    ops.GroupedMatmulFinalizeRouting,
    **{port: {FP32} for port in ("scale", "pertoken_scale", "logit")},
    group_list={INT64},
    shared_input={BF16},
)
_take(
    ops.PromptFlashAttention,
    query=HALVES,
    pse_shift=HALVES,
    actual_seq_lengths={INT64},
    actual_seq_lengths_kv={INT64},
)
_take(ops.IncreFlashAttention, query=HALVES, actual_seq_lengths={INT64})


def check_on_card(graphs: Sequence[Graph], target: str) -> list[Finding]:
    """Return a warning for each thing that the card refuses. Nodes from one line with the same problem share one."""
    if target not in TARGETS:
        raise ConfigError(f"there is no target {target!r:.40}; use {' or '.join(map(repr, TARGETS))}")
    problems_of = {graph: _problems(graph) for graph in set(graphs)}
    places: dict[tuple[str, str, object], dict[int, str]] = {}
    for rank, graph in enumerate(graphs):
        for problem, (first, *others) in problems_of[graph].items():
            more = f", and {len(others)} more from that line" if others else ""
            places.setdefault(problem, {})[rank] = first.label + more
    return [finding(code, message, labels) for (code, message, _), labels in places.items()]


def _problems(graph: Graph) -> dict[tuple[str, str, object], list[Node]]:
    """Return the nodes that have each code, message and line."""
    problems: dict[tuple[str, str, object], list[Node]] = {}
    for node in graph.walk():
        for code, message in (*_wrong_dtypes(node), *_wrong_reductions(node)):
            if code not in node.provenance.ignored_findings:
                problems.setdefault((code, message, node.source), []).append(node)
    return problems


def _wrong_dtypes(node: Node) -> Iterator[tuple[str, str]]:
    """Yield the first port that has a dtype which the card lacks. The others usually follow from it."""
    for port, taken in _TAKEN.get(node.op, {}).items():
        values = node.input_list(port) if port in node.op.port_numbers else node.outputs[:1]
        for value in values:
            if value.type.dtype not in taken:
                allowed = dtypes.name_set(taken)
                yield "card-dtype", f"on an A2 card, {node.op.name}'s {port} must be {allowed}, not {value.type.dtype}"
                return


def _wrong_reductions(node: Node) -> Iterator[tuple[str, str]]:
    reduction = node.attrs.get("reduction")
    if node.traits.collective and reduction == "prod" and node.type.dtype in (INT16, BF16):
        yield "card-reduction", f"on an A2 card, {node.op.name} takes no product of {node.type.dtype}"
    elif not node.traits.collective and node.op in _TAKEN and reduction in ("max", "min"):
        yield (
            "card-reduction",
            f"on an A2 card, {node.op.name} has only the reductions 'add' and 'mul', not {reduction!r}",
        )

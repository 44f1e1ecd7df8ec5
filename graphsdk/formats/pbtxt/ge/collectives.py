"""Which of GE's operators communicate, and what the other ranks must know of each such node."""

import math
import re
from typing import Literal, NamedTuple

from graphsdk.analysis.communication import Event
from graphsdk.analysis.dumped_calls import UNNAMED_GROUP
from graphsdk.formats.pbtxt.ge.graphs import Dump, DumpGraph, completed
from graphsdk.formats.pbtxt.ge.nodes import Descriptor, DumpNode, make_descriptor
from graphsdk.ir import dims, dtypes

_Counts = tuple[int, ...] | None


class _GeCollective(NamedTuple):
    # What must have the same type on all ranks. After fusion, even an all-reduce can have several inputs.
    payload: Literal["inputs", "output", "gathered input", "dtype", "nothing"]
    direction: Literal["send", "receive"] | None = None
    equal_blocks: bool = False
    counts: Literal["lists", "matrix"] | None = None


_OPERATORS = {
    "HcomAllReduce": _GeCollective("inputs"),
    "HcomAllGather": _GeCollective("inputs"),
    "HcomReduceScatter": _GeCollective("inputs"),
    "HcomBroadcast": _GeCollective("inputs"),
    "HcomReduce": _GeCollective("inputs"),
    "HcomGather": _GeCollective("inputs"),
    "HcomAllToAll": _GeCollective("inputs", equal_blocks=True),
    "HcomAllToAllV": _GeCollective("dtype", counts="lists"),
    "HcomAllToAllVC": _GeCollective("dtype", counts="matrix"),
    "HcomSend": _GeCollective("inputs", direction="send"),
    "HcomReceive": _GeCollective("output", direction="receive"),
    "MatmulAllReduce": _GeCollective("output"),
    "MatmulReduceScatter": _GeCollective("output"),
    "AllGatherMatmul": _GeCollective("gathered input"),
}
# GE has more collectives, fused or with uneven blocks, and their names say so.
_NAME_OF_A_COLLECTIVE = re.compile("AllReduce|AllGather|ReduceScatter|AllToAll", re.IGNORECASE)
_OTHER_COLLECTIVE = _GeCollective("nothing")
_SEND_COUNTS_PORT = 1
_RECEIVE_COUNTS_PORT = 3
_DTYPE_NAMES = {dtype.value: dtype.name for dtype in dtypes.DataType}


def is_call(node: DumpNode) -> bool:
    return node.op_type in _OPERATORS or bool(_NAME_OF_A_COLLECTIVE.search(node.op_type))


def is_unknown(node: DumpNode) -> bool:
    """Whether the node seems to communicate, in a way that is not known here."""
    return node.op_type not in _OPERATORS and (is_call(node) or node.op_type.startswith("Hcom"))


def event_in_dump(dump: Dump, graph: DumpGraph, node: DumpNode, *, label: str, branch: str) -> Event:
    """Describe a node for which `is_call` holds. A field that the dump does not tell is None."""
    operator = _OPERATORS.get(node.op_type, _OTHER_COLLECTIVE)
    payload = _payload(dump, graph, node, operator)
    send_counts, recv_counts = _counts(graph, node, operator)
    return Event(
        name=node.name,
        label=label,
        op=node.op_type,
        group=node.text("group") or UNNAMED_GROUP,
        dtypes=tuple(tensor.dtype for tensor in payload),
        shapes=tuple(tensor.shape for tensor in payload),
        is_static=bool(payload) and all(map(_is_static, payload)),
        reduction=node.text("reduction") or node.text("reduce_op"),
        root=node.integer("root_rank"),
        rank_size=node.integer("rank_size") or None,  # The fused operators have 0 for "not given".
        equal_blocks=operator.equal_blocks,
        direction=operator.direction,
        peer=node.integer("dest_rank" if operator.direction == "send" else "src_rank") if operator.direction else None,
        tag=node.integer("sr_tag"),
        has_counts=operator.counts is not None,
        send_counts=send_counts,
        recv_counts=recv_counts,
        tied_variable=None,
        branch=branch,
    )


def _is_static(tensor: Descriptor) -> bool:
    return tensor.shape is not None and all(map(dims.is_static, tensor.shape))


def _payload(dump: Dump, graph: DumpGraph, node: DumpNode, operator: _GeCollective) -> list[Descriptor]:
    match operator.payload:
        case "inputs":
            return [dump.port_type(graph, node, "input", port) for port in range(len(node.inputs) or 1)]
        case "gathered input":
            return [dump.port_type(graph, node, "input", 1 if node.integer("gather_index") else 0)]
        case "dtype":
            return [Descriptor(dump.port_type(graph, node, "input", 0).dtype)]
        case "output":
            return [completed(dump.port_type(graph, node, "output", 0), _declared_type(node))]
        case "nothing":
            return []


def _declared_type(node: DumpNode) -> Descriptor:
    """Return the type in a receive's attributes, which is there before shapes are inferred."""
    number = node.integer("dtype")
    return make_descriptor(None if number is None else _DTYPE_NAMES.get(number), node.integers("shape"))


def _counts(graph: DumpGraph, node: DumpNode, operator: _GeCollective) -> tuple[_Counts, _Counts]:
    """Return how many elements the node sends to each rank and receives from each, if those are constants."""

    def constant_at(port: int) -> _Counts:
        producer = graph.producer(node, port)
        return producer.constant_integers() if producer else None

    if operator.counts is None:
        return None, None
    sent = constant_at(_SEND_COUNTS_PORT)
    if operator.counts == "lists":
        received = constant_at(_RECEIVE_COUNTS_PORT)
        have_one_length = sent is None or received is None or len(sent) == len(received)
        return (sent, received) if have_one_length else (None, None)
    # Row i of the matrix is what rank i sends.
    rank = node.integer("rank")
    size = math.isqrt(len(sent or ()))
    if sent is None or rank is None or len(sent) != size * size or not 0 <= rank < size:
        return None, None
    return sent[rank * size : (rank + 1) * size], sent[rank::size]

"""The table of one rank's collectives, each with its size and the reason for it."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from graphsdk.ir import dims
from graphsdk.ir.node import Node
from graphsdk.ir.plan import MICROBATCH_MARK, Reason
from graphsdk.ir.plan_tables.table import ADDED_LATER, TOTAL, Row, Table, with_count
from graphsdk.ir.types import TensorType
from graphsdk.support.folding import MIN_REPEATS, fold_names, pattern_of
from graphsdk.support.text import format_bytes

if TYPE_CHECKING:
    from graphsdk.ir.graph import Graph

_MAX_NAMES = 2


class PlannedCollective(NamedTuple):
    node: Node
    reason: Reason | None
    times: int  # how often it runs in a step, which is once for each micro-batch

    @property
    def name(self) -> str:
        return self.node.name.partition(MICROBATCH_MARK)[0]

    @property
    def likeness(self) -> Hashable:
        """What the row shares with the same row of another layer or stage."""
        node = self.node
        cause = self.reason and (self.reason.cause, pattern_of(self.reason.reader))
        return node.op, node.attrs.get("group"), _payload(node), self.times, cause, node.source


def collective_rows(graph: "Graph", reasons: Mapping[str, Reason]) -> list[PlannedCollective]:
    """Return a row for each collective. Those that repeat it for further micro-batches share its row."""
    repeats: dict[Hashable, list[Node]] = {}
    reason_of: dict[Node, Reason | None] = {}
    for node in (node for node in graph.nodes if node.traits.collective):
        # A transform that replaces a node by several names them below it, as "HcomAllReduce_0/HcomAllReduce_0".
        names = itertools.accumulate(node.name.split("/"), lambda outer, inner: f"{outer}/{inner}")
        reason = reason_of[node] = next((reasons[name] for name in names if name in reasons), None)
        original = (node.op, reason) if node.direction and reason else node.name.partition(MICROBATCH_MARK)[0]
        repeats.setdefault((original, _payload(node)), []).append(node)
    return [PlannedCollective(nodes[0], reason_of[nodes[0]], len(nodes)) for nodes in repeats.values()]


def collective_table(title: str, rows: Sequence[PlannedCollective]) -> Table:
    """Return the table in which the rows that repeat over layers are folded."""
    alike: dict[Hashable, list[PlannedCollective]] = {}
    keys = [(row.likeness, row.reason and row.reason.reader) for row in rows]
    for key, row in zip(keys, rows, strict=True):
        alike.setdefault(key, []).append(row)
    shown = []
    for key, row in zip(keys, rows, strict=True):
        if len(alike[key]) < MIN_REPEATS:
            shown.append(_cells([row]))
        elif row is alike[key][0]:
            shown.append(_cells(alike[key]))
    if len(shown) < len(rows):
        sizes = [dims.product((_byte_count(_payload(row.node)), row.times)) for row in rows]
        calls = sum(row.times for row in rows)
        shown.append((with_count(TOTAL, calls), "", _size_text(dims.total(sizes)), ""))
    return Table(title, ("name", "type", "size", "reason"), shown)


def _cells(rows: Sequence[PlannedCollective]) -> Row:
    """Return one row for collectives that are alike."""
    first = rows[0]
    payload = _payload(first.node)
    size = _size_text(_byte_count(payload)) + (f", {first.times} times" if first.times > 1 else "")
    if len(rows) == 1:
        return first.name, payload, size, first.reason or ADDED_LATER
    reason = first.reason and first.reason._replace(node=_names_text(row.reason.node for row in rows if row.reason))
    return with_count(_names_text(row.name for row in rows), len(rows)), payload, size, reason or ADDED_LATER


def _names_text(names: Iterable[str]) -> str:
    folded = fold_names(names)
    text = ", ".join(map(str, folded[:_MAX_NAMES]))
    hidden_count = sum(own.name_count for own in folded[_MAX_NAMES:])
    return f"{text} and {hidden_count} more" if hidden_count else text


def _payload(collective: Node) -> TensorType:
    """Return the type of what a collective brings, or of what a receive gets."""
    return collective.type if collective.direction == "receive" else next(iter(collective.operands)).type


def _byte_count(type: TensorType) -> dims.Dim:
    return dims.UNKNOWN if type.shape is None else dims.product((*type.shape, type.dtype.itemsize))


def _size_text(byte_count: dims.Dim) -> str:
    """Return a size such as "1.5 KiB", or "128*batch B" if it depends on a named dimension."""
    if byte_count == dims.UNKNOWN:
        return "? B"
    return f"{byte_count} B" if isinstance(byte_count, str) else format_bytes(byte_count)

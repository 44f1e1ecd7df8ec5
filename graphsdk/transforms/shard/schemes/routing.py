"""Letting each rank route its own tokens to the experts.

Routing sorts the rows of the whole batch by expert, so no sharding rule can split it. But if the rows are put back in
the end, their order in between does not matter, and each rank may sort just its own. The rules here follow the order
of each value, and which rows each index points to. A value in such an order, or one that holds such indexes, is not a
slice of the single-device value. `batch.py` therefore keeps the split only if no other node ever sees one.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from graphsdk import ops
from graphsdk.analysis.labels import NodeLabel, resolved, shape
from graphsdk.analysis.linearity import before_copies, constant_scalar
from graphsdk.ir import Node, OpTable, Value, dims
from graphsdk.ops.grouped_matmul import GroupedOuterProduct
from graphsdk.ops.rules.labels import Label


class Sorted(NamedTuple):
    """The order of rows that a node has sorted by these keys."""

    keys: Value


class Flattened(NamedTuple):
    """The order of [repeats, rows] after it is flattened, in which a rank's rows come several times."""

    repeats: dims.Dim


class Target(NamedTuple):
    """The rows to which the elements of a value point."""

    order: Hashable
    size: dims.Dim
    is_permutation: bool = False


class Rows(NamedTuple):
    """What is known of the dimension in which a value has the batch."""

    dim: int
    order: Hashable = None  # None is the batch's own order.
    target: Target | None = None
    routers: frozenset[Node] = frozenset()  # the nodes whose rules made it private

    @property
    def is_private(self) -> bool:
        """Whether a rank's part means something only on that rank."""
        return self.order is not None or self.target is not None


class Routed(NamedTuple):
    """How a rule splits a node."""

    label: NodeLabel
    outputs: Mapping[int, Rows]


RowsByPort = Mapping[str, Rows]
Rule = Callable[[Node, RowsByPort], Routed | None]
RULES: OpTable[Rule] = OpTable("rule for routing")


def is_uniform(value: Value) -> bool:
    """Return whether all elements of a value are equal, so that any slice of it suits any order."""
    source = before_copies(value)
    return source.node.op in _UNIFORM or source.type.shape == ()


_UNIFORM = (ops.Fill, ops.ZerosLike)


def _routed(node: Node, inputs: Mapping[str, int], outputs: Mapping[int, Rows]) -> Routed:
    label = Label(inputs, {index: rows.dim for index, rows in outputs.items()}, dims.UNKNOWN)
    return Routed(resolved(node, label), outputs)


def _has_rows(node: Node, given: RowsByPort, port: str, dim: int = 0, order: Hashable = None) -> bool:
    """Return whether an input holds data in this order, or is whole and can be sliced to do so."""
    rows = given.get(port)
    if rows is None:
        return order is None or is_uniform(node.input(port))
    return (rows.dim, rows.order, rows.target) == (dim, order, None)


def _points_to(indices: Rows | None, order: Hashable, size: dims.Dim) -> bool:
    target = indices.target if indices else None
    return target is not None and (target.order, target.size) == (order, size)


@RULES.register(ops.Sort)
def _sort(node: Node, given: RowsByPort) -> Routed | None:
    keys, rows = node.input("x"), given["x"]
    if len(shape(keys)) != 1 or node.attrs["descending"]:
        return None
    own_rows = Target(rows.order, shape(keys)[0], is_permutation=True)
    if rows.target is None:
        return _routed(node, {"x": 0}, {0: Rows(0, Sorted(keys)), 1: Rows(0, Sorted(keys), own_rows)})
    if not rows.target.is_permutation:
        return None
    order = rows.target.order  # Sorting a permutation inverts it.
    return _routed(node, {"x": 0}, {0: Rows(0, order, rows.target), 1: Rows(0, order, own_rows)})


@RULES.register(ops.MoeGatingTopKSoftmax)
def _gating(node: Node, given: RowsByPort) -> Routed | None:
    if not _has_rows(node, given, "x"):
        return None
    copies = Target(Flattened(node.attrs["k"]), dims.product(shape(node.outputs[0])), is_permutation=True)
    return _routed(node, {"x": 0, "finished": 0}, {0: Rows(0), 1: Rows(0), 2: Rows(0, None, copies)})


@RULES.register(ops.MoeInitRouting)
def _init_routing(node: Node, given: RowsByPort) -> Routed | None:
    experts = node.input("expert_idx")
    numbering = Flattened(shape(experts)[1])
    (copy_count,) = shape(node.outputs[1])
    drops_rows = shape(node.outputs[0])[0] != copy_count
    is_plain = _has_rows(node, given, "x") and _has_rows(node, given, "expert_idx")
    if drops_rows or not is_plain or not _points_to(given.get("row_idx"), numbering, copy_count):
        return None
    order = Sorted(experts)
    places = Rows(0, numbering, Target(order, copy_count, is_permutation=True))
    return _routed(node, {"x": 0, "row_idx": 0, "expert_idx": 0}, {0: Rows(0, order), 1: places, 2: Rows(0, order)})


@RULES.register(ops.FloorDiv)
def _row_of_each_copy(node: Node, given: RowsByPort) -> Routed | None:
    """Each token has k copies in a row, so copy i is of token i // k."""
    copies, count = given.get("x1"), constant_scalar(node.input("x2"))
    if copies is None or copies.target is None or copies.target.order is not None or not count or count < 0:
        return None
    tokens = Target(None, dims.from_element(dims.over(dims.to_element(copies.target.size), int(count))))
    if node.type.shape != shape(node.input("x1")):
        return None
    return _routed(node, {"x1": copies.dim}, {0: copies._replace(target=tokens)})


@RULES.register(ops.Reshape)
def _interleaving(node: Node, given: RowsByPort) -> Routed | None:
    """[repeats, rows] and [repeats * rows] can be split together, though the second is not cut in one piece."""
    rows, old, new = given.get("x"), shape(node.input("x")), shape(node.outputs[0])
    if rows is None or dims.UNKNOWN in (*old, *new):
        return None
    if rows.dim == 1 and rows.order is None and old[0] != 1 and new[:1] == (dims.product(old[:2]),):
        return _routed(node, {"x": 1}, {0: rows._replace(dim=0, order=Flattened(old[0]))})
    is_interleaved = rows.dim == 0 and len(new) > 1 and rows.order == Flattened(new[0])
    if is_interleaved and old[0] == dims.product(new[:2]) != new[0]:
        return _routed(node, {"x": 0}, {0: rows._replace(dim=1, order=None)})
    return None


def _picked_rows(node: Node, given: RowsByPort) -> Routed | None:
    source, indices = given.get("x", Rows(0)), given.get("indices")
    if indices is None or source.dim != 0 or not _points_to(indices, source.order, shape(node.input("x"))[0]):
        return None
    target = source.target and source.target._replace(is_permutation=False)
    return _routed(node, {"x": 0, "indices": indices.dim}, {0: Rows(indices.dim, indices.order, target)})


@RULES.register(ops.GatherV2)
def _gather(node: Node, given: RowsByPort) -> Routed | None:
    picks_rows = node.input("axis").type.ints == (0,) and not node.attrs["batch_dims"]
    return _picked_rows(node, given) if picks_rows else None


@RULES.register(ops.GatherNd)
def _gather_nd(node: Node, given: RowsByPort) -> Routed | None:
    return _picked_rows(node, given) if shape(node.input("indices"))[-1:] == (1,) else None


def _placed_rows(node: Node, given: RowsByPort, index_port: str, update_port: str) -> Rows | None:
    """Return the rows of a node's result, if it puts each row of its updates where that row's index points."""
    indices = given.get(index_port)
    if indices is None or indices.target is None or indices.target.size != shape(node.outputs[0])[0]:
        return None
    return Rows(0, indices.target.order) if _has_rows(node, given, update_port, indices.dim, indices.order) else None


@RULES.register(ops.UnsortedSegmentSum)
def _segment_sum(node: Node, given: RowsByPort) -> Routed | None:
    result = _placed_rows(node, given, "segment_ids", "x")
    if result is None:
        return None
    return _routed(node, dict.fromkeys(("x", "segment_ids"), given["segment_ids"].dim), {0: result})


@RULES.register(ops.ScatterNdUpdate)
def _scatter_nd(node: Node, given: RowsByPort) -> Routed | None:
    result = _placed_rows(node, given, "indices", "updates")
    if result is None or shape(node.input("indices"))[-1] != 1:
        return None
    if not _has_rows(node, given, "x", 0, result.order):
        return None
    dim = given["indices"].dim
    return _routed(node, {"x": 0, "indices": dim, "updates": dim}, {0: result})


def _is_sorted(rows: Rows | None) -> bool:
    return rows is not None and rows.dim == 0 and isinstance(rows.order, Sorted) and rows.target is None


@RULES.register(ops.GroupedMatmul)
def _grouped_matmul(node: Node, given: RowsByPort) -> Routed | None:
    if not _is_sorted(given.get("x")) or node.attrs["transpose_x"]:
        return None
    return _routed(node, {"x": 0}, {0: given["x"]})


@RULES.register(GroupedOuterProduct)
def _grouped_outer_product(node: Node, given: RowsByPort) -> Routed | None:
    rows = next(iter(given.values()))
    if not _is_sorted(rows) or not all(_has_rows(node, given, port, 0, rows.order) for port in ("x1", "x2")):
        return None
    return Routed(resolved(node, Label({"x1": 0, "x2": 0}, {}, dims.UNKNOWN, "sum")), {})

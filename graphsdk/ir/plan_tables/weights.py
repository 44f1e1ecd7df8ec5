"""The table of a stage's weights, each with its whole type and the ranks' parts."""

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from graphsdk.ir import dtypes
from graphsdk.ir.node import Node
from graphsdk.ir.placement import WHOLE, SplitDimension
from graphsdk.ir.plan import ShardPlan, holds_weight
from graphsdk.ir.plan_tables.table import ADDED_LATER, TOTAL, Row, Table, with_count
from graphsdk.ir.types import TensorType
from graphsdk.support.folding import MIN_REPEATS, fold_names, pattern_of
from graphsdk.support.text import format_bytes

if TYPE_CHECKING:
    from graphsdk.ir.graph import Graph

_MAX_PARTS_LISTED = 4

Holders = Mapping[int, Node]  # the node of one weight on each rank of a stage


class WeightRow(NamedTuple):
    name: str
    whole_type: TensorType
    placement: str
    is_optimizer_state: bool

    @property
    def likeness(self) -> Hashable:
        """What the row shares with the same row of another layer."""
        return pattern_of(self.name), self.whole_type, self.placement


def weights_by_rank(graphs: Sequence["Graph"]) -> dict[str, dict[int, Node]]:
    """Return the node of each rank for each weight of rank 0. Only rank 0 is listed for one that is not split."""
    weights = {node.name: {0: node} for node in graphs[0].nodes if holds_weight(node)}
    placed = {graph: [node for node in graph.nodes if node.placement is not None] for graph in set(graphs)}
    for rank, graph in enumerate(graphs):
        for node in placed[graph]:
            if node.name in weights:
                weights[node.name][rank] = node
    return weights


def weight_rows(plan: ShardPlan, weights: Mapping[str, Holders], first_rank: int) -> list[WeightRow]:
    """Return the rows of one stage, not yet folded."""
    rows = []
    known_forms: dict[Hashable, list[tuple[TensorType, str]]] = {}  # Most layers are split alike.
    for name, holders in weights.items():
        first = holders[0]
        if not first.type.shape:
            continue
        if first.placement is None:
            held = "replicated" if _stage_mesh(plan) else "whole"
            forms = [(first.type, held if name in plan.weight_sources else ADDED_LATER)]
        else:
            parts = tuple((rank, node.type, node.placement) for rank, node in holders.items())
            if parts not in known_forms:
                known_forms[parts] = _forms(plan, holders, first_rank)
            forms = known_forms[parts]
        is_state = first.is_variable and first.provenance.update_of is not None
        rows += [WeightRow(name, whole_type, text, is_state) for whole_type, text in forms]
    return rows


def weight_table(title: str, rows: Iterable[WeightRow]) -> Table:
    """Return the table in which the rows that repeat over layers are folded."""
    distinct = list(dict.fromkeys(rows))  # Several stages may hold one weight.
    shown: list[Row] = []
    for row, count in _with_slots_joined(_with_layers_joined(distinct)):
        shown.append((with_count(row.name, count) if count > 1 else row.name, row.whole_type, row.placement))
    if len(shown) < len(distinct):
        sizes = {row.name: _whole_bytes(row.whole_type) for row in distinct}
        shown.append((with_count(TOTAL, len(sizes)), format_bytes(sum(sizes.values())), ""))
    return Table(title, ("name", "whole type", "placement"), shown)


def _whole_bytes(type: TensorType) -> int:
    """A whole row need not hold whole blocks, if only some ranks' parts are quantized."""
    *outer, width = type.sizes
    if block_format := dtypes.BLOCKS.get(type.dtype):
        return math.prod(outer) * width * block_format.nbytes // dtypes.BLOCK_SIZE
    return type.nbytes


def _with_layers_joined(rows: Sequence[WeightRow]) -> list[tuple[WeightRow, int]]:
    """Return each row or folded row, with the number of weights that it stands for, in the order of the first ones."""
    positions: dict[WeightRow, dict[str, int]] = {}
    for position, row in enumerate(rows):
        positions.setdefault(row._replace(name=""), {})[row.name] = position
    by_position = {}
    for common, position_of in positions.items():
        for folded in fold_names(position_of):
            own = [position_of[name] for name in folded.names()]
            if len(own) >= MIN_REPEATS:
                by_position[min(own)] = (common._replace(name=str(folded)), len(own))
            else:
                by_position |= {position: (rows[position], 1) for position in own}
    return [by_position[position] for position in sorted(by_position)]


def _with_slots_joined(rows: Sequence[tuple[WeightRow, int]]) -> list[tuple[WeightRow, int]]:
    """In a table that is folded anyway, let the state of one variable share a row, as `<variable>/{m,v}`."""
    if all(count == 1 for _, count in rows):
        return list(rows)
    slots: dict[tuple[WeightRow, int], list[str]] = {}
    for row, count in rows:
        variable, _, slot = row.name.rpartition("/")
        if row.is_optimizer_state and variable:
            slots.setdefault((row._replace(name=f"{variable}/"), count), []).append(slot)
        else:
            slots[row, count] = [""]
    joined = []
    for (row, count), own in slots.items():
        ending = own[0] if len(own) == 1 else f"{{{','.join(own)}}}"
        joined.append((row._replace(name=row.name + ending), count * len(own)))
    return joined


def _stage_mesh(plan: ShardPlan) -> Mapping[str, int]:
    """Return the axes within one stage of the pipeline."""
    return {axis: size for axis, size in plan.mesh.items() if axis != "pp" or plan.keywords is None}


def _forms(plan: ShardPlan, holders: Holders, first_rank: int) -> list[tuple[TensorType, str]]:
    """Return the whole type and the placement of a split weight, once for each form in which the ranks store it.

    There are several when only some ranks' parts hold whole blocks, so that `quantize` converts only those.
    """
    by_form: dict[tuple[TensorType, tuple[int, ...]], dict[int, Node]] = {}
    for rank, node in holders.items():
        placement = node.placement or WHOLE
        whole_type = TensorType(node.type.dtype, placement.whole_shape(node.type.sizes))
        split_dims = tuple(split.dim for split in placement.splits)
        by_form.setdefault((whole_type, split_dims), {})[rank] = node
    forms = []
    for (whole_type, split_dims), own in by_form.items():
        if len(own) == math.prod(_stage_mesh(plan).values()):
            text = "; ".join(_describe_split(plan, dim, own) for dim in split_dims)
        else:
            text = "; ".join(f"rank {first_rank + rank} has {node.placement}" for rank, node in own.items())
        forms.append((whole_type, text))
    return forms


def _describe_split(plan: ShardPlan, dim: int, holders: Holders) -> str:
    """Describe one dimension of a weight, by finding the axes along which the ranks' segments differ."""
    mesh = _stage_mesh(plan)
    splits = list(filter(None, ((node.placement or WHOLE).split_of(dim) for node in holders.values())))
    by_text = {split.segments_text: split for split in splits}
    segments = np.array([split.segments_text for split in splits]).reshape(list(mesh.values()))
    differs = [bool((segments != segments.take([0], number)).any()) for number in range(len(mesh))]
    if not any(differs):
        return f"every rank has {segments.flat[0]} of dimension {dim}"
    shown = segments[tuple(slice(None) if own else 0 for own in differs)]
    has_several_axes = sum(size > 1 for size in plan.mesh.values()) > 1
    over = " over " + " and ".join(itertools.compress(mesh, differs)) if has_several_axes else ""
    parts = [by_text[text] for text in shown.flat]
    summary = _summarize_parts(parts) if len(parts) > _MAX_PARTS_LISTED else None
    return f"split on dimension {dim}{over}: {summary or ', '.join(shown.flat)}"


def _summarize_parts(parts: Sequence[SplitDimension]) -> str | None:
    """Return a text such as "8 equal parts", or None unless each rank's segments follow those of the rank before."""
    runs = [(part, len(list(copies))) for part, copies in itertools.groupby(parts)]
    distinct = [part for part, _ in runs]
    copy_counts = {count for _, count in runs}
    if len(copy_counts) > 1 or len({len(part.segments) for part in distinct}) > 1:
        return None
    ranges = []
    are_equal = True
    for slices in zip(*(part.segments for part in distinct), strict=True):
        if any(stop != start for (_, stop), (start, _) in itertools.pairwise(slices)):
            return None
        are_equal &= len({stop - start for start, stop in slices}) == 1
        ranges.append(f"{slices[0][0]}:{slices[-1][1]}")

    text = f"{len(distinct)} equal parts" if are_equal else f"{len(distinct)} parts"
    if ranges != [f"0:{parts[0].whole_size}"]:
        text += f" of {' and of '.join(ranges)}"
    if not are_equal:
        sizes = [part.local_size for part in distinct]
        text += f", with sizes from {min(sizes)} to {max(sizes)}"
    (copy_count,) = copy_counts
    return f"{text}, each {copy_count} times in a row" if copy_count > 1 else text

"""Showing the collectives of several ranks side by side. Ranks that have the same ones share a column."""

import itertools
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from graphsdk.checker.findings import ranks_by_value
from graphsdk.cli.common import printable
from graphsdk.errors import name_ranks
from graphsdk.formats.pbtxt.summary import CollectiveRow
from graphsdk.ir.node import WORLD_GROUP

_MAX_ROWS = 30
_ROWS_BEFORE_DIFFERENCE = 10
_MAX_COLUMNS = 8
_MAX_TYPE_LENGTH = 48  # A fused all-reduce can have hundreds of tensors.
_MIN_WIDTH = 120
_GAP = "   "
_NOTHING = "-"
_PEERS = ("dest_rank", "src_rank")
_WORDING = {
    "reduction": "{}",
    "root_rank": "root {}",
    "dest_rank": "to {}",
    "src_rank": "from {}",
    "sr_tag": "tag {}",
    "group": "in {}",
}

RowsByRank = Mapping[int, Sequence[CollectiveRow]]


class _RankColumn(NamedTuple):
    ranks: list[int]
    cells: Sequence[str]


def first_difference(rows: RowsByRank) -> int | None:
    """Return the first position at which the ranks' collectives differ in more than their names and streams."""
    differing = (position for position, at in enumerate(itertools.zip_longest(*rows.values())) if _differ(at))
    return next(differing, None)


def _differ(rows: Sequence[CollectiveRow | None]) -> bool:
    return len({row and (row.op, row.type, *sorted(row.attributes.items())) for row in rows}) > 1


def lines(rows: RowsByRank) -> Iterator[str]:
    """Yield the table, or of a long one the part around the first difference, and then that difference."""
    length = max(map(len, rows.values()))
    if length == 0:
        yield "collectives: none"
        return
    difference = first_difference(rows)
    start = max(0, min((difference or 0) - _ROWS_BEFORE_DIFFERENCE, length - _MAX_ROWS))
    positions = range(start, min(start + _MAX_ROWS, length))
    is_cut = len(positions) < length
    yield f"collectives {start + 1} to {positions.stop} of {length} (--json has all):" if is_cut else "collectives:"
    if len(_columns(rows, positions)) > _MAX_COLUMNS:
        rows = {rank: [_with_relative_peers(row, rank) for row in own] for rank, own in rows.items()}
    yield from _table(rows, positions)
    if difference is not None:
        yield f"first difference, at collective {difference + 1}:"
        yield from _difference({rank: _at(own, difference) for rank, own in rows.items()})
    elif len(rows) > 1:
        yield "first difference: none"


def _at(rows: Sequence[CollectiveRow], position: int) -> CollectiveRow | None:
    return rows[position] if position < len(rows) else None


def _table(rows: RowsByRank, positions: range) -> Iterator[str]:
    columns = _columns(rows, positions)
    marks = ["*" if _differ([_at(own, position) for own in rows.values()]) else " " for position in positions]
    digits = len(str(positions.stop))
    margin = [" " * (digits + 2), *(f"{mark} {at + 1:{digits}}" for mark, at in zip(marks, positions, strict=True))]

    for number, block in enumerate(_blocks(columns[:_MAX_COLUMNS], margin_width=len(margin[0]))):
        if number:
            yield ""
        widths = [max(map(len, column.cells)) for column in block]
        for start, *cells in zip(margin, *(column.cells for column in block), strict=True):
            yield _GAP.join([start, *map(str.ljust, cells, widths)]).rstrip()
    if hidden := [rank for column in columns[_MAX_COLUMNS:] for rank in column.ranks]:
        yield f"and {len(columns) - _MAX_COLUMNS} more columns, for {name_ranks(hidden)} (--json has all)"


def _columns(rows: RowsByRank, positions: range) -> list[_RankColumn]:
    ranks_by_cells: dict[tuple[str, ...], list[int]] = {}
    for rank, own in rows.items():
        ranks_by_cells.setdefault(tuple(_cell(_at(own, position)) for position in positions), []).append(rank)
    return [_RankColumn(ranks, [name_ranks(ranks), *cells]) for cells, ranks in ranks_by_cells.items()]


def _with_relative_peers(row: CollectiveRow, rank: int) -> CollectiveRow:
    """Give a peer as in "rank+8", so that the ranks of a pipeline's stage can share a column."""
    if row.attributes.get("group", WORLD_GROUP) != WORLD_GROUP:
        return row
    peers = {name: f"rank{int(value) - rank:+}" for name, value in row.attributes.items() if name in _PEERS}
    return row._replace(attributes={**row.attributes, **peers})


def _blocks(columns: Sequence[_RankColumn], margin_width: int) -> list[list[_RankColumn]]:
    """Cut the columns into tables that fit the terminal, but keep at least two side by side."""
    room = max(shutil.get_terminal_size().columns, _MIN_WIDTH) - margin_width
    widest = max(len(cell) for column in columns for cell in column.cells) + len(_GAP)
    count = max(room // widest, 2)
    return [list(columns[start : start + count]) for start in range(0, len(columns), count)]


def _difference(rows: Mapping[int, CollectiveRow | None]) -> Iterator[str]:
    variants = ranks_by_value({rank: _description(row) for rank, row in rows.items()})
    for text, ranks in itertools.islice(variants.items(), _MAX_COLUMNS):
        row = rows[ranks[0]]
        yield f"  {name_ranks(ranks)}: {text} ({_one_line(row.name)})" if row else f"  {name_ranks(ranks)}: no more"
    if len(variants) > _MAX_COLUMNS:
        yield f"  and {len(variants) - _MAX_COLUMNS} more"


def _cell(row: CollectiveRow | None) -> str:
    if row is not None and len(row.type) > _MAX_TYPE_LENGTH:
        row = row._replace(type=f"{row.type[:_MAX_TYPE_LENGTH]}...")
    return _description(row)


def _description(row: CollectiveRow | None) -> str:
    if row is None:
        return _NOTHING
    words = [row.op.removeprefix("Hcom"), row.type]
    shown = {name: value for name, value in row.attributes.items() if value != WORLD_GROUP}
    words += [wording.format(shown[name]) for name, wording in _WORDING.items() if name in shown]
    stream = "" if row.stream is None else f", stream {row.stream}"
    return _one_line(" ".join(words) + stream)


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")

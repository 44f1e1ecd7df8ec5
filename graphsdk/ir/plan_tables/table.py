"""What the tables of a plan share."""

from collections.abc import Sequence
from typing import NamedTuple

ADDED_LATER = "added by a later transform"
TOTAL = "total"  # It starts the last row of a table in which rows were folded, since those are hard to add up.

Row = tuple[object, ...]


class Table(NamedTuple):
    title: str
    columns: tuple[str, ...]
    rows: Sequence[Row]


def with_count(names: str, count: int) -> str:
    """Return the first cell of a row that stands for several."""
    return f"{names}  \N{MULTIPLICATION SIGN}{count}"

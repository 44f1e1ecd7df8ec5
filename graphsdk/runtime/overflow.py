"""Where the runs of fixed-point graphs saturated."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from graphsdk.ops.fixed import largest_frac_bits
from graphsdk.support import notebook
from graphsdk.support.text import format_table
from graphsdk.support.user_warnings import warn_user

_COLUMNS = ("node", "rank", "elements", "needed", "frac_bits that fit", "line")


class OverflowWarning(UserWarning):
    """A fixed-point run saturated, and the caller gave no OverflowReport to record it in."""


class Overflow(NamedTuple):
    """The saturation of one node on one rank.

    Attributes:
        node: The node's name.
        rank: The rank on which it saturated.
        source: The file and line of the user's code that made the node.
        count: How many elements saturated, over all runs.
        magnitude: The largest absolute value that the node would have had to hold.
    """

    node: str
    rank: int
    source: str
    count: int  # type: ignore[assignment]  # It hides tuple.count.
    magnitude: float

    @property
    def frac_bits(self) -> int | None:
        """The largest `frac_bits` with which the values would have fitted, or None if there is none."""
        return largest_frac_bits(self.magnitude)


class OverflowReport:
    """Collects the nodes at which fixed-point runs saturated.

    Pass one as `overflows=` to any number of runs, and then print it or loop over it. Each entry has the attributes
    `node`, `rank`, `source`, `count`, `magnitude` and `frac_bits`. The report is empty if nothing saturated.
    """

    def __init__(self) -> None:
        self._found: dict[tuple[str, int, str], Overflow] = {}

    def _add(self, overflows: Iterable[Overflow]) -> None:
        for new in overflows:
            key = (new.node, new.rank, new.source)
            old = self._found.get(key)
            if old is None:
                self._found[key] = new
            else:
                magnitude = max(old.magnitude, new.magnitude)
                self._found[key] = new._replace(count=old.count + new.count, magnitude=magnitude)

    def __iter__(self) -> Iterator[Overflow]:
        """Iterate in the order in which the overflows first happened, so that causes come before their effects."""
        return iter(self._found.values())

    def __len__(self) -> int:
        return len(self._found)

    def __str__(self) -> str:
        if not self._found:
            return "no overflow"
        return format_table("overflows", [_COLUMNS, *self._rows()])

    def _repr_html_(self) -> str:
        if not self._found:
            return notebook.paragraph("No fixed-point value overflowed.")
        return notebook.heading("Fixed-point overflows") + notebook.table(_COLUMNS, self._rows())

    def _rows(self) -> list[tuple[object, ...]]:
        return [
            (entry.node, entry.rank, entry.count, f"{entry.magnitude:.6g}", entry.frac_bits or "none", entry.source)
            for entry in self
        ]


class OverflowWarner:
    """Warns of overflows for a caller who gave no report. It warns only once for each node."""

    def __init__(self) -> None:
        self._warned: set[tuple[str, str]] = set()  # each node's name and source line

    def warn(self, overflows: Iterable[Overflow]) -> None:
        new = [overflow for overflow in overflows if (overflow.node, overflow.source) not in self._warned]
        if not new:
            return
        self._warned.update((overflow.node, overflow.source) for overflow in new)
        report = OverflowReport()
        report._add(new)
        warn_user(f"fixed point saturated, so results are off; {report}", OverflowWarning)

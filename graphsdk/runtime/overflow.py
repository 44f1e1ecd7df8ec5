"""Where the runs of fixed-point graphs saturated."""

import warnings
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from graphsdk.errors import ConfigError
from graphsdk.ops.fixed import largest_frac_bits
from graphsdk.support.text import format_table


class OverflowWarning(UserWarning):
    """A fixed-point run saturated, and no OverflowReport was given to hear of it."""


class Overflow(NamedTuple):
    node: str
    rank: int
    source: str  # the user's file and line
    count: int  # type: ignore[assignment]  # elements, over all runs
    magnitude: float  # the largest that was needed

    @property
    def frac_bits(self) -> int | None:
        """The most that would have fitted, if any would."""
        return largest_frac_bits(self.magnitude)


class OverflowReport:
    """Pass one as `overflows=` to any number of runs, then print it or loop over it. It is empty if none saturated."""

    def __init__(self) -> None:
        self._found: dict[tuple[str, int, str], Overflow] = {}

    def _add(self, overflows: Iterable[Overflow]) -> None:
        for new in overflows:
            old = self._found.get(key := new[:3], new._replace(count=0))
            self._found[key] = new._replace(count=old.count + new.count, magnitude=max(old.magnitude, new.magnitude))

    def __iter__(self) -> Iterator[Overflow]:
        """In the order in which they first happened, so causes come before their effects."""
        return iter(self._found.values())

    def __len__(self) -> int:
        return len(self._found)

    def __str__(self) -> str:
        if not self._found:
            return "no overflow"
        rows = [(o.node, o.rank, o.count, f"{o.magnitude:.6g}", o.frac_bits or "none", o.source) for o in self]
        return format_table("overflows", [("node", "rank", "elements", "needed", "frac_bits that fit", "line"), *rows])


class Listener:
    """Hands a run's overflows to the caller's report. With none it warns, once for each node."""

    def __init__(self) -> None:
        self._warned: set[tuple[str, str]] = set()

    def tell(self, overflows: Iterable[Overflow], report: OverflowReport | None, depth: int = 3) -> None:
        if report is not None:
            report._add(overflows)
        elif news := [overflow for overflow in overflows if (overflow.node, overflow.source) not in self._warned]:
            self._warned.update((overflow.node, overflow.source) for overflow in news)
            (own := OverflowReport())._add(news)
            warnings.warn(f"fixed point saturated, so results are off; {own}", OverflowWarning, stacklevel=depth)


def check_report(report: object) -> None:
    if report is not None and not isinstance(report, OverflowReport):
        raise ConfigError(f"overflows takes a graphsdk.OverflowReport; got {report!r:.60}")

"""Formatting sizes and tables for reports, and checking that text can be encoded."""

import re
from collections.abc import Sequence

_MAX_COLUMN_WIDTH = 50  # A longer cell is printed in full, but does not widen its column.
_MAX_NAMES = 8


def format_bytes(count: float) -> str:
    """Return a size such as "12 B" or "1.5 MiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def format_table(title: str, rows: Sequence[Sequence[object]], *, max_width: int = _MAX_COLUMN_WIDTH) -> str:
    """Return the title, followed by the rows in aligned columns."""
    if not rows:
        return f"{title}: none"
    cells = [[str(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [min(max_width, max(map(len, column))) for column in zip(*cells, strict=True)]
    lines = [f"{title}:"]
    for row in cells:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  " + "  ".join(padded).rstrip())
    return "\n".join(lines)


def name_some(names: Sequence[str], separator: str = ", ", *, at_most: int = _MAX_NAMES) -> str:
    """Return the names as a list in a sentence, or the first few and the number of the others."""
    shown = separator.join(names[:at_most])
    return shown if len(names) <= at_most else f"{shown} and {len(names) - at_most} more"


def snake_case(name: str) -> str:
    """Return a name such as "FixedMatMul" as "fixed_mat_mul"."""
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()


def is_unicode(text: str) -> bool:
    """Return whether UTF-8 can encode the text. It cannot encode lone surrogates, which JSON and argv may hold."""
    return text == text.encode(errors="replace").decode()


def format_flops(count: float) -> str:
    """Return a number of operations, such as "1.5 TFLOP"."""
    for prefix in ("", "k", "M", "G", "T", "P"):
        if count < 999.5:
            return f"{count:.3g} {prefix}FLOP"
        count /= 1000
    return f"{count:,.1f} EFLOP"


def format_seconds(seconds: float) -> str:
    """Return a time such as "250 us" or "13.8 s"."""
    for unit, factor in (("us", 1e6), ("ms", 1e3), ("s", 1)):
        if seconds * factor < 999.5:
            return f"{seconds * factor:.3g} {unit}"
    return f"{seconds:,.0f} s"

"""Checking text, and printing sizes and tables as reports do."""

from collections.abc import Sequence


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def format_table(title: str, rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell).replace("\n", "\\n") for cell in row] for row in rows]
    widths = [min(50, max(map(len, column))) for column in zip(*cells, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n".join([f"{title}:" + " none" * (not rows), *lines])


def is_unicode(text: str) -> bool:
    """False for a string with lone surrogates, which JSON and command lines can give and UTF-8 cannot hold."""
    return text == text.encode(errors="replace").decode()

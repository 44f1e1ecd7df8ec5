"""HTML for the objects that show themselves in a notebook. All text is escaped, because names come from users."""

import html
from collections.abc import Iterable, Sequence

MAX_ROWS = 200  # Longer tables are cut short, so that a big model does not stall the page.
_CELL_STYLE = "text-align: left; vertical-align: top; white-space: pre-wrap"


def heading(text: str) -> str:
    return f"<p><strong>{html.escape(text)}</strong></p>"


def paragraph(text: str) -> str:
    return f'<p style="white-space: pre-wrap">{html.escape(text)}</p>'


def table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Return a table with these column titles, or nothing if there are no rows."""
    if not rows:
        return ""
    body = "".join(_row("td", row) for row in rows[:MAX_ROWS])
    note = paragraph(f"... and {len(rows) - MAX_ROWS} more rows") if len(rows) > MAX_ROWS else ""
    return f"<table><thead>{_row('th', columns)}</thead><tbody>{body}</tbody></table>{note}"


def collapsed(title: str, content: str) -> str:
    """Return HTML `content` behind a title that opens it when clicked."""
    return f"<details><summary>{html.escape(title)}</summary>{content}</details>"


def _row(tag: str, cells: Iterable[object]) -> str:
    inner = "".join(f'<{tag} style="{_CELL_STYLE}">{html.escape(str(cell))}</{tag}>' for cell in cells)
    return f"<tr>{inner}</tr>"

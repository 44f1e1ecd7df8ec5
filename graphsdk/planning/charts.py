"""Stacked bars of the memory and the time of one or several plans, for a terminal and as SVG."""

import html
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from graphsdk.planning.figures import Figures
from graphsdk.support.text import format_bytes, format_seconds

_TEXT_WIDTH = 56
_ENTRIES_IN_A_LINE = 4
_FILLS = "#=+:o*x%~"
_COLOURS = ("#4e79a7", "#f28e2b", "#59a14f", "#e15759", "#b07aa1", "#76b7b2", "#edc948", "#9c755f", "#bab0ac")
_SVG_WIDTH = 900
_BAR_WIDTH = 780
_MARGIN = 16
_LINE = 18  # the height of a line of text, and of a bar
_LETTER_WIDTH = 7


class Chart(NamedTuple):
    """One bar for each plan."""

    title: str
    bars: Sequence[Mapping[str, float]]
    show: Callable[[float], str]
    limit: float | None = None

    @property
    def parts(self) -> list[str]:
        return list(dict.fromkeys(part for bar in self.bars for part in bar))

    def edges(self, bar: Mapping[str, float], width: float) -> list[tuple[float, float]]:
        """Return where each part of a bar starts and stops, if the longest bar or the limit takes this width."""
        ends = itertools.accumulate((bar.get(part, 0) for part in self.parts), initial=0)
        return list(itertools.pairwise(self.position(end, width) for end in ends))

    def position(self, amount: float, width: float) -> float:
        longest = max(self.limit or 0, *(sum(bar.values()) for bar in self.bars))
        return width * amount / longest if longest else 0


def _charts(plans: Sequence[Figures]) -> list[Chart]:
    hardware = plans[0].hardware
    memory_bars = [plan.memory_by_part() for plan in plans]
    limit = None if hardware is None else hardware.memory_bytes
    charts = [Chart("memory of the fullest rank", memory_bars, format_bytes, limit)]
    if hardware is not None:
        charts.append(Chart("time of the busiest rank", [plan.seconds_by_part() for plan in plans], format_seconds))
    return charts


def text_chart(plans: Sequence[Figures]) -> str:
    """Return the charts as text. Several plans are numbered, and the legend of a single one has its amounts."""
    return "\n".join(line for chart in _charts(plans) for line in _text_lines(chart))


def _text_lines(chart: Chart) -> Iterator[str]:
    fills = list(itertools.islice(itertools.cycle(_FILLS), len(chart.parts)))
    is_single = len(chart.bars) == 1
    yield chart.title + (f", where | marks {chart.show(chart.limit)}:" if chart.limit else ":")
    for number, bar in enumerate(chart.bars, start=1):
        edges = chart.edges(bar, _TEXT_WIDTH)
        text = "".join(fill * (round(stop) - round(start)) for fill, (start, stop) in zip(fills, edges, strict=True))
        text = text.ljust(_TEXT_WIDTH)
        if chart.limit:
            mark = round(chart.position(chart.limit, _TEXT_WIDTH))
            text = f"{text[:mark]}|{text[mark:]}"
        yield f"  {'' if is_single else f'{number}  '}{text}  {chart.show(sum(bar.values()))}"
    amounts = [f" {chart.show(chart.bars[0][part])}" if is_single else "" for part in chart.parts]
    entries = [f"{fill} {part}{amount}" for fill, part, amount in zip(fills, chart.parts, amounts, strict=True)]
    for start in range(0, len(entries), _ENTRIES_IN_A_LINE):
        yield "  " + "   ".join(entries[start : start + _ENTRIES_IN_A_LINE])


def svg_chart(plans: Sequence[Figures], labels: Sequence[str]) -> str:
    """Return the charts as a picture, with a label above each plan's bar."""
    shapes: list[str] = []
    top = float(_MARGIN)
    for chart in _charts(plans):
        top = _draw(chart, labels, top, shapes) + _MARGIN
    size = f'width="{_SVG_WIDTH}" height="{top:.0f}" viewBox="0 0 {_SVG_WIDTH} {top:.0f}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def _draw(chart: Chart, labels: Sequence[str], top: float, shapes: list[str]) -> float:
    """Add a chart's shapes from this height down, and return the height below them."""
    colours = dict(zip(chart.parts, itertools.cycle(_COLOURS)))
    limit_text = f" (the line marks {chart.show(chart.limit)})" if chart.limit else ""
    shapes.append(_text(_MARGIN, top, chart.title + limit_text, 'font-weight="bold" font-size="14"'))
    left, top = float(_MARGIN), top + 1.3 * _LINE
    for part, colour in colours.items():
        width = 2 * _LINE + _LETTER_WIDTH * len(part)
        if left + width > _SVG_WIDTH:
            left, top = _MARGIN, top + _LINE
        shapes += [_box(left, top + 3, 12, 12, colour, part), _text(left + _LINE, top, part)]
        left += width
    for label, bar in zip(labels, chart.bars, strict=True):
        shapes.append(_text(_MARGIN, top + 1.3 * _LINE, label))
        top += 2.3 * _LINE
        for part, (start, stop) in zip(chart.parts, chart.edges(bar, _BAR_WIDTH), strict=True):
            tip = f"{part}: {chart.show(bar.get(part, 0))}"
            shapes.append(_box(_MARGIN + start, top, stop - start, _LINE, colours[part], tip))
        if chart.limit:
            mark = _MARGIN + chart.position(chart.limit, _BAR_WIDTH)
            shapes.append(_box(mark, top - 2, 2, _LINE + 4, "black", "a card's memory"))
        shapes.append(_text(2 * _MARGIN + _BAR_WIDTH, top, chart.show(sum(bar.values()))))
    return top + _LINE


def _text(left: float, top: float, text: str, style: str = "") -> str:
    return f'<text x="{left:.1f}" y="{top + 13:.1f}" {style}>{_escaped(text)}</text>'


def _box(left: float, top: float, width: float, height: float, colour: str, tip: str) -> str:
    place = f'x="{left:.1f}" y="{top:.1f}" width="{width:.1f}" height="{height}"'
    return f'<rect {place} fill="{colour}"><title>{_escaped(tip)}</title></rect>'


def _escaped(text: str) -> str:
    """XML has no way to write most control characters."""
    return html.escape("".join(letter if letter.isprintable() else "?" for letter in text))

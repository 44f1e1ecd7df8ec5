"""The tables in which a plan is printed. Ranks that are alike share a row, so that any job fits one screen."""

import collections
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath

from graphsdk.errors import SourceLocation, name_ranks
from graphsdk.ir.plan_tables.table import Row, Table
from graphsdk.planning.charts import text_chart
from graphsdk.planning.figures import Figures, RankEstimate
from graphsdk.support import notebook
from graphsdk.support.text import format_bytes, format_flops, format_seconds, format_table

_MAX_RANK_ROWS = 5
_MAX_SOURCE_ROWS = 4


def as_text(figures: Figures) -> str:
    tables = [format_table(table.title, [table.columns, *table.rows]) for table in _tables(figures) if table.rows]
    notes = [f"note: {note}" for note in figures.notes()]
    return "\n".join([figures.title, *tables, text_chart([figures]), *notes, *verdicts(figures)])


def as_html(figures: Figures) -> str:
    tables = [
        notebook.heading(own.title) + notebook.table(own.columns, own.rows) for own in _tables(figures) if own.rows
    ]
    sentences = [*verdicts(figures), *figures.notes()]
    return "".join([notebook.heading(figures.title), *map(notebook.paragraph, sentences), *tables])


def verdicts(figures: Figures) -> list[str]:
    """Return whether the job fits, and how long it takes."""
    needs = f"rank {figures.fullest_rank} needs {format_bytes(figures.memory_bytes)}"
    hardware = figures.hardware
    if hardware is None or figures.seconds is None:
        return [f"{needs}; name the hardware to see whether that fits, and how long a run takes"]
    card = format_bytes(hardware.memory_bytes)
    lacking = format_bytes(figures.memory_bytes - hardware.memory_bytes)
    fit = (
        f"it fits: {needs} of {card}" if figures.fits else f"it does not fit: {needs}, which is {lacking} above {card}"
    )
    servers = "1 server" if figures.server_count == 1 else f"{figures.server_count} servers"
    flops_per_second = sum(rank.flops for rank in figures.ranks) / len(figures.ranks) / (figures.seconds or 1)
    speed = f"{format_flops(flops_per_second)}/s a card"
    return [fit, f"a run takes about {format_seconds(figures.seconds)} on {servers} of {hardware.name}, at {speed}"]


def _tables(figures: Figures) -> list[Table]:
    return [_rank_table(figures.ranks), _traffic_table(figures.ranks), _peak_table(figures), _time_table(figures)]


def _rank_table(ranks: Sequence[RankEstimate]) -> Table:
    columns: dict[str, tuple[Callable[[RankEstimate], int], Callable[[float], str]]] = {
        "weights": (lambda rank: rank.weights_bytes, format_bytes),
        "state": (lambda rank: rank.state_bytes, format_bytes),
        "peak activations": (lambda rank: rank.peak_activation_bytes, format_bytes),
        "memory": (lambda rank: rank.memory_bytes, format_bytes),
        "computes": (lambda rank: rank.flops, format_flops),
        "sends": (lambda rank: rank.sent_bytes, format_bytes),
    }
    alike = collections.defaultdict(list)
    for number, rank in enumerate(ranks):
        alike[tuple(show(read(rank)) for read, show in columns.values())].append(number)
    rank_sets = list(alike.values())
    if len(rank_sets) > _MAX_RANK_ROWS:  # In a long pipeline, the first and the last stage differ the most.
        rank_sets = [rank_sets[0], [number for own in rank_sets[1:-1] for number in own], rank_sets[-1]]
    rows: list[Row] = []
    for numbers in rank_sets:
        cells = [_range_text((read(ranks[own]) for own in numbers), show) for read, show in columns.values()]
        rows.append((name_ranks(numbers), *cells))
    if len(ranks) > 1:
        rows.append(("total", *(show(sum(map(read, ranks))) for read, show in columns.values())))
    return Table("each rank, in one run", ("", *columns), rows)


def _range_text(numbers: Iterable[int], show: Callable[[float], str]) -> str:
    ordered = sorted(numbers)
    least, most = show(ordered[0]), show(ordered[-1])
    return most if least == most else f"{least.removesuffix(most[most.index(' ') :])} to {most}"


def _traffic_table(ranks: Sequence[RankEstimate]) -> Table:
    sent = collections.defaultdict(list)
    for rank in ranks:
        for group, by_kind in rank.sent_by_group.items():
            for kind, nbytes in by_kind.items():
                sent[group, kind].append(nbytes)
    rows = [
        (group, kind, len(counts), _range_text(counts, format_bytes), format_bytes(sum(counts)))
        for (group, kind), counts in sorted(sent.items(), key=lambda item: -sum(item[1]))
    ]
    return Table("bytes sent", ("group", "collective", "ranks", "each", "total"), rows)


def _peak_table(figures: Figures) -> Table:
    largest = figures.world.work[figures.fullest_rank].peak_by_origin.most_common(_MAX_SOURCE_ROWS)
    rows = [
        (format_bytes(nbytes), _operator_text(origin.op, origin.is_forward), _line_text(origin.source))
        for origin, nbytes in largest
        if nbytes
    ]
    return Table(f"the largest activations at the peak of rank {figures.fullest_rank}", ("size", "from", "line"), rows)


def _time_table(figures: Figures) -> Table:
    if not figures.tracks:
        return Table("", (), [])
    track = figures.busiest_track
    seconds: dict[tuple[str, str], float] = collections.defaultdict(float)
    for timed, count in track.counted():
        node = timed.operation.node
        key = _operator_text(node.op.name, node.provenance.is_forward), _line_text(node.source)
        seconds[key] += (timed.compute_seconds + timed.message_seconds) * count
    slowest = sorted(seconds, key=seconds.__getitem__, reverse=True)[:_MAX_SOURCE_ROWS]
    rows = [(format_seconds(seconds[key]), *key) for key in slowest]
    return Table(f"the slowest operators of {name_ranks(track.ranks)}", ("time", "in", "line"), rows)


def _operator_text(op: str, is_forward: bool) -> str:
    return op if is_forward else f"{op}, after the forward pass"


def _line_text(source: SourceLocation | None) -> str:
    return "unknown" if source is None else f"{PurePath(source.file).name}:{source.line}"

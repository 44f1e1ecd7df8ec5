"""What `graphsdk info` prints, for one file or for the files of several ranks."""

import argparse
import functools
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from graphsdk.checker.dumps.matching import MatchedGraphs, match_graphs
from graphsdk.cli import ge_dumps, side_by_side
from graphsdk.cli.common import print_table, printable
from graphsdk.errors import name_ranks
from graphsdk.formats.kinds import is_onnx_file, refuse_torch_file
from graphsdk.formats.onnx.importing.summary import summarize_onnx
from graphsdk.formats.pbtxt.ge.files import DumpFile
from graphsdk.formats.pbtxt.ge.graphs import Dump
from graphsdk.formats.pbtxt.summary import CollectiveRow, Summary, summarize, summarize_dump
from graphsdk.support.text import format_bytes
from graphsdk.topology import choose_table

_MAX_FILES_SHOWN = 8


class _RankFile(NamedTuple):
    path: str
    graph_id: int | None  # GE's, where a rank has several graphs
    summary: Summary


_FilesByRank = Mapping[int, Sequence[_RankFile]]


def print_report(arguments: argparse.Namespace) -> None:
    if ge_dumps.are_dumps(arguments.graphs):
        files, notes = _read_dumps(arguments)
    else:
        ge_dumps.refuse_flags(arguments, for_check=False)
        read = functools.cache(_read_graph)
        files = {rank: [read(path)] for rank, path in enumerate(arguments.graphs)}
        notes = []

    with_ids = {rank: [(file.graph_id or 0, file) for file in own] for rank, own in files.items()}
    matches = list(match_graphs(with_ids, communicates=lambda file: bool(file.summary.collectives)))
    if not all(match.is_certain for match in matches):
        notes.append("the ranks have not dumped the same graphs, so the last table joins several that may not match")
    is_one_file = len(arguments.graphs) == 1 and not os.path.isdir(arguments.graphs[0])
    if arguments.json:
        print(json.dumps(_as_json(files, matches, [] if is_one_file else notes), indent=2))
    elif is_one_file:
        _print_summary(next(iter(files.values()))[0].summary)
    else:
        _print_ranks(matches, notes)


def _read_graph(path: str) -> _RankFile:
    refuse_torch_file(path)
    return _RankFile(path, None, summarize_onnx(path) if is_onnx_file(path) else summarize(path))


def _read_dumps(arguments: argparse.Namespace) -> tuple[_FilesByRank, list[str]]:
    # Files that are simply named are shown whatever job the environment describes.
    uses_environment = os.environ.get("RANK_TABLE_FILE") and any(map(os.path.isdir, arguments.graphs))
    table = choose_table(arguments.rank_table, None) if arguments.rank_table or uses_environment else None
    ranked, files = ge_dumps.choose_files(arguments, table)
    has_several_graphs = any(len(own) > 1 for own in files.values())

    @functools.cache
    def read(file: DumpFile) -> _RankFile:
        return _RankFile(str(file.path), file.graph_id if has_several_graphs else None, summarize_dump(Dump.read(file)))

    return {rank: list(map(read, own)) for rank, own in files.items()}, ranked.notes


def _print_summary(summary: Summary) -> None:
    print(printable(f"graph: {summary.name} ({summary.origin})"))
    print_table("inputs", summary.inputs)
    print_table("outputs", summary.outputs)
    print_table(f"operators ({summary.op_counts.total()} nodes)", summary.op_counts.most_common())
    weight_size = f"{summary.weight_bytes} bytes"
    if summary.weight_bytes >= 1024:
        weight_size += f" ({format_bytes(summary.weight_bytes)})"
    print(f"weights: {weight_size}")
    print_table("collectives", [(row.name, row.type, _details(row)) for row in summary.collectives])
    if summary.split_weights:
        print_table("split weights", summary.split_weights)
    if summary.added_nodes:
        print_table("nodes added by", summary.added_nodes)


def _details(row: CollectiveRow) -> str:
    return ", ".join(f"{name}={value}" for name, value in row.attributes.items())


def _print_ranks(matches: Sequence[MatchedGraphs[_RankFile]], notes: Sequence[str]) -> None:
    for number, match in enumerate(matches):
        if number:
            print()
        _print_files(match.by_rank)
        print("\n".join(side_by_side.lines(_collectives(match))))
    for note in notes:
        print(printable(f"note: {note}"))


def _print_files(files: _FilesByRank) -> None:
    ranks_by_path: dict[str, list[int]] = {}
    for rank, own in files.items():
        for file in own:
            ranks_by_path.setdefault(file.path, []).append(rank)
    summary_of = {file.path: file.summary for own in files.values() for file in own}
    rows = [(name_ranks(ranks), *_sizes(summary_of[path]), path) for path, ranks in ranks_by_path.items()]
    graph_ids = dict.fromkeys(str(file.graph_id) for own in files.values() for file in own if file.graph_id is not None)
    print_table(f"files of graph {', '.join(graph_ids)}" if graph_ids else "files", rows[:_MAX_FILES_SHOWN])
    if len(rows) > _MAX_FILES_SHOWN:
        print(f"  and {len(rows) - _MAX_FILES_SHOWN} more")


def _sizes(summary: Summary) -> tuple[str, str]:
    return f"{summary.op_counts.total()} nodes", f"{format_bytes(summary.weight_bytes)} of weights"


def _collectives(match: MatchedGraphs[_RankFile]) -> dict[int, list[CollectiveRow]]:
    return {rank: [row for file in own for row in file.summary.collectives] for rank, own in match.by_rank.items()}


def _as_json(files: _FilesByRank, matches: Sequence[MatchedGraphs[_RankFile]], notes: Sequence[str]) -> dict[str, Any]:
    return {
        "files": [_file_as_json(rank, file) for rank, own in files.items() for file in own],
        "first_difference": next(filter(None, map(_difference_as_json, matches)), None),
        "notes": notes,
    }


def _file_as_json(rank: int, file: _RankFile) -> dict[str, Any]:
    summary = file.summary
    return {
        "rank": rank,
        "path": file.path,
        "name": summary.name,
        "origin": summary.origin,
        "inputs": [{"name": name, "type": type} for name, type in summary.inputs],
        "outputs": [{"name": name, "type": type} for name, type in summary.outputs],
        "operators": dict(summary.op_counts.most_common()),
        "weight_bytes": summary.weight_bytes,
        "collectives": [row._asdict() for row in summary.collectives],
        "split_weights": [dict(zip(("name", "type", "placement"), row, strict=True)) for row in summary.split_weights],
        "added_nodes": dict(summary.added_nodes),
    }


def _difference_as_json(match: MatchedGraphs[_RankFile]) -> dict[str, Any] | None:
    index = side_by_side.first_difference(_collectives(match))
    if index is None:
        return None
    ranks = []
    for rank, own in match.by_rank.items():
        rows = [{"path": file.path, "collective": row._asdict()} for file in own for row in file.summary.collectives]
        ranks.append({"rank": rank, **(rows[index] if index < len(rows) else {"path": None, "collective": None})})
    return {"index": index, "ranks": ranks}

"""What the commands `check` and `info` do with GE's own dumps."""

import argparse
import collections
import functools
import os
import re
from collections.abc import Sequence

from graphsdk.analysis.dumped_calls import DumpedCommunication
from graphsdk.checker.dumps import check_dumps
from graphsdk.checker.outcome import CheckOutcome
from graphsdk.cli.common import names_world
from graphsdk.errors import ConfigError, FileError
from graphsdk.formats.pbtxt.ge.files import DumpFile, is_dump
from graphsdk.formats.pbtxt.ge.folders import choose_stage
from graphsdk.formats.pbtxt.ge.ranks import RankedDumps, assign_ranks
from graphsdk.ir.node import WORLD_GROUP, RankSets
from graphsdk.support.text import name_some
from graphsdk.topology import RankTable, choose_table
from graphsdk.topology.table import MAX_RANKS

_RANKS = re.compile(r"(?P<first>\d{1,9})(?:-(?P<last>\d{1,9}))?")


def add_flags(parser: argparse.ArgumentParser, *, for_check: bool = True) -> None:
    """Add the flags that apply only to GE's dumps. `check` has those of the world already, and `info` has no groups."""
    flags = parser.add_argument_group(
        "GE's dumps", "With DUMP_GE_GRAPH=1, GE writes ge_onnx_*.pbtxt under $DUMP_GRAPH_PATH."
    )
    flags.add_argument(
        "--stage",
        metavar="NAME",
        help="the stage of compilation to read from a folder, such as PreRunBegin (default: Build, or else the "
        "latest that all ranks have)",
    )
    if for_check:
        flags.add_argument(
            "--group",
            metavar="NAME=RANKS",
            dest="groups",
            action="append",
            type=_group,
            help="the members of a group, in their order, such as tp=0-3 or dp=0,4; repeat the flag for other "
            "groups, and for other sets of ranks that use the same name (default: the ranks whose dumps use the name)",
        )
        return
    flags.add_argument(
        "--rank-table",
        metavar="FILE",
        help="the job's HCCL rank table, which tells the rank of each device's folder (default: the file that "
        "$RANK_TABLE_FILE names, or else the devices in ascending order)",
    )
    flags.add_argument(
        "--server-id",
        metavar="ID",
        help="the server_id of the server that the dumps are from (default: the one that a folder or device tells)",
    )


def are_dumps(paths: Sequence[str]) -> bool:
    """Return whether the paths are GE's dumps or folders of them. A mix with other files is refused."""
    dumps = [path for path in paths if os.path.isdir(path) or is_dump(path)]
    others = [path for path in paths if path not in dumps]
    if not dumps or not others:
        return bool(dumps)
    if not os.path.exists(others[0]):
        raise FileError(f"cannot read the dump {others[0]}: No such file or directory")
    kind = "a folder" if os.path.isdir(dumps[0]) else "a dump by GE"
    problem = "is empty" if os.path.isfile(others[0]) and not os.path.getsize(others[0]) else "is not"
    raise ConfigError(f"{dumps[0]} is {kind}, but {others[0]} {problem}; pass only GE's dumps, or none")


def refuse_flags(arguments: argparse.Namespace, *, for_check: bool = True) -> None:
    """Refuse the flags of `add_flags`, for input that is no dump."""
    given = {"--stage": arguments.stage}
    if for_check:
        given["--group"] = arguments.groups
    else:
        given |= {"--rank-table": arguments.rank_table, "--server-id": arguments.server_id}
    for flag, value in given.items():
        if value is not None:
            raise ConfigError(f"{flag} is only for GE's own dumps, and {arguments.graphs[0]} is none; leave it out")


def check(arguments: argparse.Namespace) -> CheckOutcome:
    # These import onnx, which is slow.
    from graphsdk.formats.pbtxt.ge.calls import communication_of
    from graphsdk.formats.pbtxt.ge.graphs import Dump

    groups = _rank_sets(arguments.groups or ())
    table = choose_table(arguments.rank_table, arguments.nproc) if names_world(arguments) else None
    ranked, files = choose_files(arguments, table)
    has_several_graphs = any(len(own) > 1 for own in files.values())

    @functools.cache
    def read(file: DumpFile) -> DumpedCommunication:
        return communication_of(Dump.read(file), names_graph=has_several_graphs)

    graphs = {rank: [(file.graph_id, read(file)) for file in own] for rank, own in files.items()}
    outcome = check_dumps(graphs, ranked.world_size, groups, ranks_are_assumed=ranked.ranks_are_assumed)
    return outcome._replace(notes=[*ranked.notes, *outcome.notes])


def choose_files(
    arguments: argparse.Namespace, table: RankTable | None
) -> tuple[RankedDumps, dict[int, list[DumpFile]]]:
    """Return how the dumps were matched to ranks, and each rank's files of one stage."""
    ranked = assign_ranks(arguments.graphs, table, arguments.server_id)
    files, stage_notes = choose_stage(ranked.processes, arguments.stage)
    ranked.notes += stage_notes
    if any(len(own) > 1 for own in files.values()):
        graph_ids = dict.fromkeys(str(file.graph_id) for own in files.values() for file in own)
        ranked.notes.append(f"there are several graphs, which are taken in this order: {name_some(list(graph_ids))}")
    return ranked, files


def _group(text: str) -> tuple[str, tuple[int, ...]]:
    """Parse an argument such as tp=0-3,8."""
    name, _, listed = text.rpartition("=")
    ranks: list[int] = []
    for part in listed.split(","):
        match = _RANKS.fullmatch(part.strip())
        run = range(int(match["first"]), int(match["last"] or match["first"]) + 1) if match else range(0)
        if not name or not run or run[-1] >= MAX_RANKS:
            raise argparse.ArgumentTypeError(f"{text!r} is not a name with ranks, such as tp=0-3 or dp=0,4")
        ranks += run
    if name == WORLD_GROUP:
        raise argparse.ArgumentTypeError(f"{WORLD_GROUP} always holds all ranks; give it with --nproc or --rank-table")
    return name, tuple(ranks)


def _rank_sets(flags: Sequence[tuple[str, tuple[int, ...]]]) -> dict[str, RankSets]:
    groups: dict[str, RankSets] = {}
    for name, ranks in flags:
        groups[name] = (*groups.get(name, ()), ranks)
        rank, count = collections.Counter(rank for own in groups[name] for rank in own).most_common(1)[0]
        if count > 1:
            raise ConfigError(f"--group {name} has rank {rank} twice; a rank is in only one group of each name")
    return groups

"""The commands that start ranks: sample, launch and run."""

import argparse
import os
import runpy
from pathlib import Path

from graphsdk.cli.arrays import read_feed, remove_stale_results, write_results
from graphsdk.cli.common import Commands, add_backends, add_command, add_world, one_for_each, printable
from graphsdk.errors import ConfigError, FileError
from graphsdk.formats import load
from graphsdk.runtime import request
from graphsdk.runtime.executor import Executor
from graphsdk.runtime.launch import script
from graphsdk.runtime.profile import Profile
from graphsdk.topology import choose_table


def add_commands(commands: Commands) -> None:
    add_world(add_command(commands, "sample", sample))

    parser = add_command(commands, "launch", launch)
    add_world(parser)
    parser.add_argument("script", metavar="SCRIPT", type=Path)
    parser.add_argument("arguments", metavar="ARG", nargs=argparse.REMAINDER).required = False

    parser = add_command(commands, "run", run)
    parser.add_argument("graphs", metavar="GRAPH", nargs="+", help="one for all ranks, or one for each")
    add_world(parser)
    parser.add_argument(
        "--input", metavar="FILE.npz", nargs="+", action="extend", help="likewise; arrays by input name"
    )
    parser.add_argument(
        "--out",
        metavar="DIR",
        type=Path,
        required=True,
        help="gets rank<r>.npz for each rank; such files of ranks that this world lacks are removed",
    )
    add_backends(parser, "gloo", "torch")
    parser.add_argument("--timeout", metavar="SECONDS", type=float, help="how long a rank waits for the others")
    parser.add_argument("--fetch", metavar="NAME", action="append", default=[], help="also write this node's value")
    parser.add_argument("--check-finite", action="store_true", help="stop at the first node that yields inf or NaN")
    parser.add_argument("--profile", metavar="FILE", help="write a Chrome trace, and print the slowest nodes")


def _bundled(*parts: str) -> Path:
    """A wheel holds samples/ and rank_tables/ inside the package; a checkout holds them beside it."""
    package = Path(__file__).parents[1]
    return (package if package.joinpath(*parts).exists() else package.parent).joinpath(*parts)


def sample(arguments: argparse.Namespace) -> int:
    """build, dump and run the tensor-parallel sample in the current directory"""
    table = arguments.rank_table
    if table is None and arguments.nproc is None:
        table = os.environ.get("RANK_TABLE_FILE") or _bundled("rank_tables", "a2", "rank_table_2p.json")
    choose_table(table, arguments.nproc).ranks_to_start(arguments.local, arguments.server_id)  # before any output
    build_and_run = runpy.run_path(str(_bundled("samples", "tp_block.py")))["build_and_run"]
    return int(build_and_run(table, nproc=arguments.nproc, local=arguments.local, server_id=arguments.server_id))


def launch(arguments: argparse.Namespace) -> None:
    """run a Python script once for each rank, with the rank's variables set"""
    table = choose_table(arguments.rank_table, arguments.nproc)
    script.launch(table, arguments.local, arguments.server_id, arguments.script, arguments.arguments)


def run(arguments: argparse.Namespace) -> None:
    """check and run saved graphs"""
    table = choose_table(arguments.rank_table, arguments.nproc)
    table.ranks_to_start(arguments.local, arguments.server_id)
    graphs = one_for_each(arguments.graphs, load, table.world_size, "graphs")
    feeds = one_for_each(arguments.input, read_feed, table.world_size, "input files") if arguments.input else None
    if arguments.out.exists() and not arguments.out.is_dir():
        raise FileError(f"--out {arguments.out} is a file; name a folder")
    fetch = tuple(arguments.fetch)
    if clash := [name for name in fetch for graph in graphs if name in graph.output_names]:
        raise ConfigError(f"an output is already named {clash[0]!r}; to fetch the node of that name, pass {clash[0]}:0")
    request.Preflight(warn=False).bind(graphs, feeds, fetch)  # Nobody should wait for ranks to hear of a mistake.
    profile = Profile() if arguments.profile else None
    options = {
        name: getattr(arguments, name) for name in ("nproc", "local", "server_id", "transport", "engine", "timeout")
    }
    with Executor(table.path, **options) as executor:
        results = executor.run(graphs, feeds, fetch=fetch, check_finite=arguments.check_finite, profile=profile)
    named = {r: dict(zip([*graphs[r].output_names, *fetch], results[r], strict=True)) for r in executor.ranks}
    paths = write_results(arguments.out, named)  # first, so that no failure to print or to profile loses them
    remove_stale_results(arguments.out, table.world_size, arguments.input or [])
    if profile is not None:
        print(printable(profile))
        print(printable(f"wrote {profile.save(arguments.profile)}; open it in Perfetto"))
    for path, arrays in zip(paths, named.values(), strict=True):
        print(printable(f"wrote {path}: {', '.join(f'{name} {a.dtype}{list(a.shape)}' for name, a in arrays.items())}"))

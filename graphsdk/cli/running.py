"""The commands that start ranks: sample, launch and run."""

import argparse
import os
import runpy
from pathlib import Path

from graphsdk.cli.arrays import read_feed, write_results
from graphsdk.cli.common import GRAPHS_HELP, Commands, add_backends, add_command, add_world, one_for_each, printable
from graphsdk.errors import ConfigError, FileError
from graphsdk.formats import load
from graphsdk.formats.torch.standalone.npz_files import remove_stale_results
from graphsdk.runtime.executor import Executor
from graphsdk.runtime.launch import script
from graphsdk.runtime.preflight import Preflight
from graphsdk.runtime.profile import Profile
from graphsdk.topology import choose_table


def add_commands(commands: Commands) -> None:
    _add_sample(commands)
    _add_launch(commands)
    _add_run(commands)


def _add_sample(commands: Commands) -> None:
    parser = add_command(
        commands,
        "sample",
        sample,
        details="The sample is an attention block whose heads are split over the ranks. The command writes the graph "
        "and each rank's outputs into the current directory, and compares the outputs with an unsplit computation.",
        examples=["graphsdk sample", "graphsdk sample --nproc 4"],
    )
    add_world(parser, without_table="a built-in table of two ranks")


def _add_launch(commands: Commands) -> None:
    parser = add_command(
        commands,
        "launch",
        launch,
        details="Each process gets RANK_ID, DEVICE_ID and RANK_TABLE_FILE in its environment, so that a Session in "
        "the script finds the other ranks. If one rank fails, the others are stopped.",
        examples=["graphsdk launch --nproc 2 train.py --epochs 3"],
    )
    add_world(parser)
    parser.add_argument("script", metavar="SCRIPT", type=Path, help="the Python file that every rank runs")
    script_arguments = parser.add_argument(
        "arguments",
        metavar="ARG",
        nargs=argparse.REMAINDER,
        help="arguments for the script; everything after its name is passed on, including flags",
    )
    script_arguments.required = False  # Otherwise the message for a missing SCRIPT would ask for ARG too.


def _add_run(commands: Commands) -> None:
    parser = add_command(
        commands,
        "run",
        run,
        details="It starts the ranks, runs the graphs once, and writes each rank's outputs as a numpy .npz file.",
        examples=[
            "graphsdk run model.pbtxt --nproc 2 --input x.npz --out results",
            "graphsdk run rank0.pbtxt rank1.pbtxt --nproc 2 --input x0.npz x1.npz --out results",
        ],
    )
    parser.add_argument("graphs", metavar="GRAPH", nargs="+", help=GRAPHS_HELP)
    add_world(parser)
    parser.add_argument(
        "--input",
        metavar="FILE.npz",
        nargs="+",
        action="extend",
        help="the graph's inputs, as np.savez(path, x=array) writes them, with one array under each input's name. "
        "Give one file for all ranks, or one for each rank (default: no inputs)",
    )
    parser.add_argument(
        "--out",
        metavar="DIR",
        type=Path,
        required=True,
        help="the folder for the outputs: rank0.npz, rank1.npz and so on. Such files from an earlier run with more "
        "ranks are removed",
    )
    add_backends(parser, transport="gloo", engine="torch")
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=float,
        help="how long a rank waits for the others before the run fails (default: $HCCL_CONNECT_TIMEOUT or 120 at "
        "the start, and $HCCL_EXEC_TIMEOUT or 180 in a collective)",
    )
    parser.add_argument(
        "--fetch",
        metavar="NAME",
        action="append",
        default=[],
        help="also write the value of the node with this name; may be repeated (default: only the graph's outputs)",
    )
    parser.add_argument(
        "--check-finite", action="store_true", help="fail at the first node whose result holds inf or NaN, and name it"
    )
    parser.add_argument(
        "--profile",
        metavar="FILE",
        help="time each node, print the slowest ones, and write a Chrome trace to this file, which Perfetto can open "
        "(default: no profile)",
    )


def _bundled(*parts: str) -> Path:
    """Return the path of a sample or a rank table. A wheel holds them inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    inside_package = package.joinpath(*parts)
    return inside_package if inside_package.exists() else package.parent.joinpath(*parts)


def sample(arguments: argparse.Namespace) -> int:
    """Build, save and run a small tensor-parallel sample."""
    table = arguments.rank_table
    if table is None and arguments.nproc is None:
        table = os.environ.get("RANK_TABLE_FILE") or _bundled("rank_tables", "a2", "rank_table_2p.json")
    # Refuse a wrong choice of ranks before the sample writes any file.
    choose_table(table, arguments.nproc).ranks_to_start(arguments.local, arguments.server_id)
    build_and_run = runpy.run_path(str(_bundled("samples", "tp_block.py")))["build_and_run"]
    return int(build_and_run(table, nproc=arguments.nproc, local=arguments.local, server_id=arguments.server_id))


def launch(arguments: argparse.Namespace) -> None:
    """Run a Python script once for each rank."""
    table = choose_table(arguments.rank_table, arguments.nproc)
    script.launch(table, arguments.local, arguments.server_id, arguments.script, arguments.arguments)


def run(arguments: argparse.Namespace) -> None:
    """Check and run saved graphs."""
    table = choose_table(arguments.rank_table, arguments.nproc)
    table.ranks_to_start(arguments.local, arguments.server_id)  # This refuses a wrong choice of ranks.
    graphs = one_for_each(arguments.graphs, load, table.world_size, "graphs")
    feeds = one_for_each(arguments.input, read_feed, table.world_size, "input files") if arguments.input else None
    if arguments.out.exists() and not arguments.out.is_dir():
        raise FileError(f"--out {arguments.out} is a file; name a folder")
    fetch = tuple(arguments.fetch)
    for name in fetch:
        if any(name in graph.output_names for graph in graphs):
            raise ConfigError(f"an output is already named {name!r}; to fetch the node of that name, pass {name}:0")
    # Report mistakes in the graphs and feeds now, because starting the ranks takes seconds.
    Preflight(warn=False).bind(graphs, feeds, fetch)

    profile = Profile() if arguments.profile else None
    with Executor(
        table.path,
        nproc=arguments.nproc,
        local=arguments.local,
        server_id=arguments.server_id,
        transport=arguments.transport,
        engine=arguments.engine,
        timeout=arguments.timeout,
    ) as executor:
        results = executor.run(graphs, feeds, fetch=fetch, check_finite=arguments.check_finite, profile=profile)

    named = {}
    for rank in executor.ranks:
        names = [*graphs[rank].output_names, *fetch]
        named[rank] = dict(zip(names, results[rank], strict=True))
    # The results are written first, so that a failure to print or to save the profile cannot lose them.
    paths = write_results(arguments.out, named)
    remove_stale_results(arguments.out, table.world_size, arguments.input or [])
    if profile is not None:
        print(printable(profile))
        print(printable(f"wrote {profile.save(arguments.profile)}; open it in Perfetto"))
    for path, arrays in zip(paths, named.values(), strict=True):
        contents = ", ".join(f"{name} {array.dtype}{list(array.shape)}" for name, array in arrays.items())
        print(printable(f"wrote {path}: {contents}"))

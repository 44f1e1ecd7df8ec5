"""The command `shard`."""

import argparse
from pathlib import Path
from typing import Any

from graphsdk.cli.common import GRAPH_HELP, Commands, add_command, positive, printable
from graphsdk.cli.schemes import add_scheme, scheme_keywords
from graphsdk.formats import load
from graphsdk.transforms import shard as sharding


def add_commands(commands: Commands) -> None:
    parser = add_command(
        commands,
        "shard",
        shard,
        details="It chooses how to split the weights, inserts the collectives, and prints the plan. `graphsdk run` "
        "runs the resulting files.",
        examples=[
            "graphsdk shard model.pbtxt --nproc 2 --out sharded",
            "graphsdk shard model.onnx --nproc 4 --out sharded",
            "graphsdk shard step.pbtxt --tp 2 --pp 2 --dp 2 --zero 1 --microbatches 8 --out sharded",
            "graphsdk shard model.pbtxt --mesh dp=2,tp=2 --hint x=dp:0 --out sharded",
        ],
    )
    parser.add_argument("graph", metavar="GRAPH", help=f"{GRAPH_HELP}, for a single device")
    size = parser.add_mutually_exclusive_group()
    size.add_argument(
        "--nproc",
        metavar="N",
        type=positive,
        help="split the weights over N ranks, as --tp does (default: tp x pp x dp x ep)",
    )
    size.add_argument(
        "--mesh",
        metavar="AXIS=N,...",
        type=_parse_mesh,
        help="split the graph over a grid of ranks with named axes; dp=2,tp=4 means 8 ranks, in 2 rows of 4 "
        "(default: the axes of --tp, --pp, --dp and --ep)",
    )
    add_scheme(parser)
    parser.add_argument(
        "--hint",
        metavar="NAME=[AXIS:]DIM",
        type=_parse_hint,
        action="append",
        default=[],
        help="say how to split the input, weight or node NAME: x=0 splits dimension 0 of x, x=dp:0 does so along the "
        "mesh axis dp, and w=replicated keeps w whole on every rank; may be repeated (default: graphsdk chooses)",
    )
    parser.add_argument(
        "--out",
        metavar="DIR",
        type=Path,
        required=True,
        help="the folder for the ranks' graphs: rank0.pbtxt, rank1.pbtxt and so on",
    )


def _parse_mesh(text: str) -> dict[str, int]:
    mesh = {}
    for part in text.split(","):
        axis, _, size = part.partition("=")
        mesh[axis.strip()] = positive(size)
    return mesh


def _parse_hint(text: str) -> tuple[str, str, int | str]:
    """Return the name, the mesh axis or "", and the dimension or "replicated"."""
    name, _, placement = text.rpartition("=")
    axis, _, dim = placement.rpartition(":")
    if name and dim == "replicated":
        return name, axis, dim
    if name and dim.removeprefix("-").isdecimal():
        return name, axis, int(dim)
    raise argparse.ArgumentTypeError(f"{text!r} is not like x=0, x=dp:0 or w=replicated")


def shard(arguments: argparse.Namespace) -> None:
    """Split a saved single-device graph into one graph for each rank."""
    hints: dict[str, Any] = {}
    for name, axis, dim in arguments.hint:
        if not axis:
            hints[name] = dim
        elif isinstance(hints.get(name), dict):
            hints[name][axis] = dim
        else:
            hints[name] = {axis: dim}
    program = sharding.shard(
        load(arguments.graph), arguments.nproc, mesh=arguments.mesh, hints=hints, **scheme_keywords(arguments)
    )
    paths = program.save(arguments.out)
    print(printable(program))
    print(f"wrote {paths[0]} to {paths[-1].name}")

"""The commands that turn saved graphs into others."""

import argparse
from pathlib import Path
from typing import Any

from graphsdk.cli.common import Commands, add_command, positive, printable
from graphsdk.errors import FileError
from graphsdk.formats import load
from graphsdk.formats.onnx import export_onnx
from graphsdk.transforms import shard as sharding


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "shard", shard)
    parser.add_argument("graph", metavar="GRAPH")
    size = parser.add_mutually_exclusive_group(required=True)
    size.add_argument("--nproc", metavar="N", type=positive)
    size.add_argument("--mesh", metavar="AXIS=N,...", type=_mesh, help="such as dp=2,tp=4")
    parser.add_argument(
        "--hint",
        metavar="NAME=[AXIS:]DIM",
        type=_hint,
        action="append",
        default=[],
        help="DIM may also be 'replicated'",
    )
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="gets rank<r>.pbtxt for each rank")

    parser = add_command(commands, "export", export)
    parser.add_argument("graph", metavar="GRAPH")
    parser.add_argument("out", metavar="OUT.onnx", type=Path)


def _mesh(text: str) -> dict[str, int]:
    return {axis.strip(): positive(size) for axis, _, size in (part.partition("=") for part in text.split(","))}


def _hint(text: str) -> tuple[str, str, Any]:
    name, _, place = text.rpartition("=")
    axis, _, dim = place.rpartition(":")
    if not name or not (dim == "replicated" or dim.removeprefix("-").isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not like x=0, x=dp:0 or w=replicated")
    return name, axis, dim if dim == "replicated" else int(dim)


def shard(arguments: argparse.Namespace) -> None:
    """split a saved single-device graph into one for each rank, and print the plan"""
    hints: dict[str, Any] = {}
    for name, axis, dim in arguments.hint:
        earlier = hints[name] if isinstance(hints.get(name), dict) else {}
        hints[name] = earlier | {axis: dim} if axis else dim
    program = sharding.shard(load(arguments.graph), arguments.nproc, mesh=arguments.mesh, hints=hints)
    paths = program.save(arguments.out)
    print(printable(program))
    print(f"wrote {paths[0]} to {paths[-1].name}")


def export(arguments: argparse.Namespace) -> None:
    """write a saved single-rank graph as a standard ONNX model"""
    graph = load(arguments.graph)
    if arguments.out.exists() and arguments.out.samefile(arguments.graph):
        raise FileError(f"{arguments.out} is the graph itself; name another file, ending in .onnx")
    print(f"wrote {export_onnx(graph, arguments.out)}")

"""The command `export`, which writes an ONNX model or a folder of PyTorch."""

import argparse
from pathlib import Path

from graphsdk.cli.arrays import read_feed
from graphsdk.cli.common import GRAPHS_HELP, Commands, add_command, one_for_each, positive, printable
from graphsdk.errors import ConfigError, FileError
from graphsdk.exporting import export_torch, notes_on
from graphsdk.formats import load
from graphsdk.formats.onnx import DEFAULT_OPSET, export_onnx
from graphsdk.ir.graph import Graphs
from graphsdk.runtime.feeds import Feeds

_FLAGS_OF_ONE_FORMAT = {"opset": "onnx", "nproc": "torch", "input": "torch", "sample": "torch"}


def add_commands(commands: Commands) -> None:
    parser = add_command(
        commands,
        "export",
        export,
        details="An ONNX model holds a graph for a single device, and uses only ONNX's own operators. A folder of "
        "PyTorch holds any graphs, and runs under torchrun on CPUs, GPUs or NPUs, without graphsdk.",
        examples=[
            "graphsdk export model.pbtxt model.onnx --opset 17",
            "graphsdk export sharded/rank*.pbtxt exported --format torch",
            "torchrun --nproc-per-node 2 exported/run.py --verify",
        ],
    )
    parser.add_argument("graphs", metavar="GRAPH", nargs="+", help=GRAPHS_HELP)
    parser.add_argument("out", metavar="OUT", type=Path, help="the ONNX file or the folder to write")
    parser.add_argument("--format", choices=("onnx", "torch"), default="onnx", help="what to write (default: onnx)")

    onnx = parser.add_argument_group("for --format onnx")
    onnx.add_argument(
        "--opset", metavar="N", type=positive, help=f"ONNX's operator set, from 17 on (default: {DEFAULT_OPSET})"
    )
    torch = parser.add_argument_group("for --format torch")
    torch.add_argument(
        "--nproc",
        metavar="N",
        type=positive,
        help="the number of ranks that run a single GRAPH (default: any number that its collectives allow)",
    )
    torch.add_argument(
        "--input",
        metavar="FILE.npz",
        nargs="+",
        action="extend",
        help="the inputs of the sample that `run.py --verify` runs: one file for all ranks, or one for each rank "
        "(default: random inputs)",
    )
    torch.add_argument(
        "--sample",
        action=argparse.BooleanOptionalAction,
        help="whether to run the graphs here, to save that sample (default: if they have weights, of at most 1 GiB)",
    )


def export(arguments: argparse.Namespace) -> None:
    """Write saved graphs as a standard ONNX model, or as plain PyTorch for torchrun."""
    for flag, format in _FLAGS_OF_ONE_FORMAT.items():
        if getattr(arguments, flag) is not None and arguments.format != format:
            raise ConfigError(f"--{flag} is only for --format {format}")
    if arguments.format == "onnx":
        _export_onnx(arguments)
    else:
        _export_torch(arguments)


def _export_onnx(arguments: argparse.Namespace) -> None:
    path, *others = arguments.graphs
    if others:
        raise ConfigError("an ONNX model holds one graph; for the graphs of several ranks, use --format torch")
    graph = load(path)
    if arguments.out.exists() and arguments.out.samefile(path):
        raise FileError(f"{arguments.out} is the graph itself; name another file, ending in .onnx")
    print(f"wrote {export_onnx(graph, arguments.out, opset=arguments.opset or DEFAULT_OPSET)}")


def _export_torch(arguments: argparse.Namespace) -> None:
    paths, inputs = arguments.graphs, arguments.input or []
    graphs: Graphs = (
        load(paths[0]) if len(paths) == 1 else one_for_each(paths, load, arguments.nproc or len(paths), "graphs")
    )
    feeds: Feeds = read_feed(inputs[0]) if len(inputs) == 1 else list(map(read_feed, inputs)) or None
    folder = export_torch(graphs, arguments.out, nproc=arguments.nproc, feeds=feeds, sample=arguments.sample)
    print(printable("\n".join([f"wrote {folder}", *notes_on(folder)])))

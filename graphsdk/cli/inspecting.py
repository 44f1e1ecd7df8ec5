"""The commands that only read graphs: check, info and view."""

import argparse
import contextlib
import dataclasses
import json
import signal
import threading
import webbrowser
from pathlib import Path

from graphsdk.checker import check as check_graphs
from graphsdk.cli.common import Commands, add_command, add_world, names_world, one_for_each, print_table, printable
from graphsdk.errors import ConfigError
from graphsdk.formats import load
from graphsdk.support.text import format_bytes
from graphsdk.topology import choose_table


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "check", check)
    parser.add_argument("graphs", metavar="GRAPH", nargs="+", help="one for all ranks, or one for each")
    add_world(parser)
    parser.add_argument("--json", action="store_true", help="print a list of findings as JSON")

    add_command(commands, "info", info).add_argument("graph", metavar="GRAPH")

    parser = add_command(commands, "view", view)
    parser.add_argument("graph", metavar="GRAPH")
    parser.add_argument("--port", type=int, default=0, help="on 127.0.0.1 (default: any free one)")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")


def check(arguments: argparse.Namespace) -> int:
    """find hangs, mismatches and double counting in saved graphs, without running them"""
    size = len(arguments.graphs)
    if size == 1 or names_world(arguments):
        size = choose_table(arguments.rank_table, arguments.nproc).world_size
    findings = check_graphs(one_for_each(arguments.graphs, load, size, "graphs"))
    errors = sum(finding.severity == "error" for finding in findings)
    if arguments.json:
        print(json.dumps([dataclasses.asdict(finding) for finding in findings], indent=2))
    else:
        for finding in findings:
            print(printable(finding))
        print(f"{size} ranks checked; errors: {errors}, warnings: {len(findings) - errors}")
    return int(errors > 0)


def info(arguments: argparse.Namespace) -> None:
    """print a graph's inputs, outputs, operators, weights and collectives; reads GE's own dumps too"""
    from graphsdk.formats.pbtxt.summary import summarize  # imports onnx

    summary = summarize(arguments.graph)
    print(printable(f"graph: {summary.name} ({summary.origin})"))
    print_table("inputs", summary.inputs)
    print_table("outputs", summary.outputs)
    print_table(f"operators ({summary.op_counts.total()} nodes)", summary.op_counts.most_common())
    print(
        f"weights: {summary.weight_bytes} bytes"
        + f" ({format_bytes(summary.weight_bytes)})" * (summary.weight_bytes > 1023)
    )
    print_table("collectives", summary.collectives)


def view(arguments: argparse.Namespace) -> None:
    """show a graph in netron, served on 127.0.0.1 until Ctrl-C"""
    from graphsdk.cli.viewer import Viewer  # imports http.server
    from graphsdk.formats.pbtxt.model_text import read_model  # imports onnx

    model = read_model(arguments.graph).SerializeToString()
    try:
        viewer = Viewer(model, Path(arguments.graph).stem, arguments.port)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot serve on port {arguments.port}: {error}; choose another --port") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with viewer, contextlib.suppress(KeyboardInterrupt):
        print(printable(f"Serving {arguments.graph} at {viewer.url} until Ctrl-C"), flush=True)
        if not arguments.no_browser:  # A browser in the terminal returns only when it is closed.
            threading.Thread(target=webbrowser.open, args=[viewer.url], daemon=True).start()
        viewer.serve_forever()

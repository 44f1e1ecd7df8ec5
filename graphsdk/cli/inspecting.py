"""The commands that only read graphs: info and view."""

import argparse
import contextlib
import signal
import threading
import webbrowser
from pathlib import Path

from graphsdk.cli.common import (
    GRAPH_HELP,
    Commands,
    add_command,
    print_table,
    printable,
)
from graphsdk.errors import ConfigError
from graphsdk.formats.kinds import is_onnx_file, refuse_torch_file
from graphsdk.support.text import format_bytes


def add_commands(commands: Commands) -> None:
    parser = add_command(
        commands,
        "info",
        info,
        details="It also reads the dumps of GE, the graph engine of Ascend NPUs. For an ONNX model it describes the "
        "imported graph, or lists what cannot be imported.",
        examples=["graphsdk info model.pbtxt", "graphsdk info model.onnx"],
    )
    parser.add_argument("graph", metavar="GRAPH", help=f"{GRAPH_HELP}, or a .pbtxt dump by GE")

    parser = add_command(
        commands,
        "view",
        view,
        details="It serves the page on 127.0.0.1 until you press Ctrl-C, and sends nothing to other machines.",
        examples=["graphsdk view model.pbtxt", "graphsdk view model.pbtxt --port 8080 --no-browser"],
    )
    parser.add_argument("graph", metavar="GRAPH", help=f"{GRAPH_HELP}, or a .pbtxt dump by GE")
    parser.add_argument(
        "--port", type=int, default=0, help="the port on 127.0.0.1 at which the page is served (default: any free port)"
    )
    parser.add_argument("--no-browser", action="store_true", help="print the page's address without opening a browser")


def info(arguments: argparse.Namespace) -> None:
    """Print a graph's inputs, outputs, operators, weights and collectives."""
    # These import onnx, which is slow.
    from graphsdk.formats.onnx.importing.summary import summarize_onnx
    from graphsdk.formats.pbtxt.summary import summarize

    refuse_torch_file(arguments.graph)
    summary = summarize_onnx(arguments.graph) if is_onnx_file(arguments.graph) else summarize(arguments.graph)
    print(printable(f"graph: {summary.name} ({summary.origin})"))
    print_table("inputs", summary.inputs)
    print_table("outputs", summary.outputs)
    print_table(f"operators ({summary.op_counts.total()} nodes)", summary.op_counts.most_common())
    weight_size = f"{summary.weight_bytes} bytes"
    if summary.weight_bytes >= 1024:
        weight_size += f" ({format_bytes(summary.weight_bytes)})"
    print(f"weights: {weight_size}")
    print_table("collectives", summary.collectives)
    if summary.split_weights:
        print_table("split weights", summary.split_weights)
    if summary.added_nodes:
        print_table("nodes added by", summary.added_nodes)


def view(arguments: argparse.Namespace) -> None:
    """Show a graph in the browser, with the viewer netron."""
    # These import http.server and onnx, which would slow down the start of every other command.
    from graphsdk.cli.viewer import Viewer
    from graphsdk.formats.onnx.importing.files import read_onnx
    from graphsdk.formats.pbtxt.model_text import read_model

    refuse_torch_file(arguments.graph)
    read = read_onnx if is_onnx_file(arguments.graph) else read_model
    model = read(arguments.graph).SerializeToString()
    try:
        viewer = Viewer(model, Path(arguments.graph).stem, arguments.port)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot serve on port {arguments.port}: {error}; choose another --port") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with viewer, contextlib.suppress(KeyboardInterrupt):
        print(printable(f"Serving {arguments.graph} at {viewer.url} until Ctrl-C"), flush=True)
        if not arguments.no_browser:
            # This needs a thread, because a browser that runs in the terminal returns only when it is closed.
            threading.Thread(target=webbrowser.open, args=[viewer.url], daemon=True).start()
        viewer.serve_forever()

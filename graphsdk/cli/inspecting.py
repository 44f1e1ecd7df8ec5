"""The commands that only read graphs: info and view."""

import argparse
import contextlib
import signal
import threading
import webbrowser
from pathlib import Path

from graphsdk.cli import ge_dumps
from graphsdk.cli.common import (
    GRAPH_HELP,
    Commands,
    add_command,
    printable,
)
from graphsdk.errors import ConfigError
from graphsdk.formats.kinds import is_onnx_file, refuse_torch_file


def add_commands(commands: Commands) -> None:
    parser = add_command(
        commands,
        "info",
        info,
        details="Given a file for each rank, it shows their collectives side by side, with the first difference. It "
        "also reads the dumps of GE, the graph engine of Ascend NPUs. For an ONNX model it describes the imported "
        "graph, or lists what cannot be imported.",
        examples=[
            "graphsdk info model.pbtxt",
            "graphsdk info model.onnx --json",
            "graphsdk info rank0.pbtxt rank1.pbtxt",
            "graphsdk info $DUMP_GRAPH_PATH --rank-table table.json",
        ],
    )
    parser.add_argument(
        "graphs",
        metavar="GRAPH",
        nargs="+",
        help=f"{GRAPH_HELP}, or a .pbtxt dump by GE; pass one, or one for each rank, or the folder of GE's dumps",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of text")
    ge_dumps.add_flags(parser, for_check=False)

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
    from graphsdk.cli import info_report  # It imports onnx, which is slow.

    info_report.print_report(arguments)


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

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
    positive,
    printable,
)
from graphsdk.errors import ConfigError

_DEFAULT_STEPS = 3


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
        examples=[
            "graphsdk view model.pbtxt",
            "graphsdk view model.pbtxt --port 8080 --no-browser",
            "graphsdk view rank0.pbtxt --layer 0",
            "graphsdk view rank0.pbtxt --around HcomAllReduce_7 --steps 2",
            "graphsdk view rank0.pbtxt --collectives",
        ],
    )
    parser.add_argument("graph", metavar="GRAPH", help=f"{GRAPH_HELP}, or a .pbtxt dump by GE")
    parser.add_argument(
        "--port", type=int, default=0, help="the port on 127.0.0.1 at which the page is served (default: any free port)"
    )
    parser.add_argument("--no-browser", action="store_true", help="print the page's address without opening a browser")
    _add_part_flags(parser)


def _add_part_flags(parser: argparse.ArgumentParser) -> None:
    flags = parser.add_argument_group("a part of a big graph", "netron draws a part in seconds, with weights' names.")
    place = flags.add_mutually_exclusive_group()
    place.add_argument(
        "--layer",
        metavar="N",
        type=int,
        help="show one layer with its backward pass, where 0 is the first layer in the file; not for GE's dumps "
        "(default: the whole graph)",
    )
    place.add_argument(
        "--around",
        metavar="NODE",
        help="show a node or a weight, what it depends on and what depends on it (default: the whole graph)",
    )
    flags.add_argument(
        "--steps",
        metavar="K",
        type=positive,
        help=f"how many nodes --around goes back and forward (default: {_DEFAULT_STEPS})",
    )
    flags.add_argument(
        "--collectives",
        action="store_true",
        help="show only the collectives, in their order, with edges for what depends on what; with --layer or "
        "--around, those of that place",
    )


def info(arguments: argparse.Namespace) -> None:
    """Print a graph's inputs, outputs, operators, weights and collectives."""
    from graphsdk.cli import info_report  # It imports onnx, which is slow.

    info_report.print_report(arguments)


def view(arguments: argparse.Namespace) -> None:
    """Show a graph in the browser, with the viewer netron."""
    # These import http.server and onnx, which would slow down the start of every other command.
    from graphsdk.cli.excerpts import choose_picture
    from graphsdk.cli.viewer import Viewer

    if arguments.steps is not None and (arguments.around is None or arguments.collectives):
        raise ConfigError("--steps is only for --around NODE without --collectives; leave it out")
    picture = choose_picture(
        arguments.graph,
        layer=arguments.layer,
        around=arguments.around,
        steps=arguments.steps or _DEFAULT_STEPS,
        only_collectives=arguments.collectives,
    )
    try:
        viewer = Viewer(picture.model.SerializeToString(), Path(arguments.graph).stem, arguments.port)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot serve on port {arguments.port}: {error}; choose another --port") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with viewer, contextlib.suppress(KeyboardInterrupt):
        print(printable(f"Serving {arguments.graph} at {viewer.url} until Ctrl-C"), flush=True)
        if picture.note:
            print(printable(f"note: {picture.note}"), flush=True)
        if not arguments.no_browser:
            # This needs a thread, because a browser that runs in the terminal returns only when it is closed.
            threading.Thread(target=webbrowser.open, args=[viewer.url], daemon=True).start()
        viewer.serve_forever()

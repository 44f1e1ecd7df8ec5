"""The commands `hardware template`, `hardware show` and `hardware measure`."""

import argparse

from graphsdk.cli.common import Commands, add_command, add_parser, positive
from graphsdk.cli.streams import print_error
from graphsdk.planning import measuring
from graphsdk.planning.hardware import BUILT_IN, shipped_text
from graphsdk.runtime.backend import TRANSPORTS


def add_commands(commands: Commands) -> None:
    template_example = "graphsdk hardware template > my-card.toml"
    show_example = f"graphsdk hardware show {BUILT_IN[0]}"
    measure_example = "graphsdk hardware measure --nproc 2 > here.toml"
    group = add_parser(
        commands,
        "hardware",
        summary="print a hardware file for plan",
        description="Print a hardware file. That is the TOML file that tells `graphsdk plan` the memory and the speed "
        "of a card, and the speed of the links between cards.",
        examples=[template_example, show_example, measure_example],
    )
    actions = group.add_subparsers(title="actions", metavar="ACTION", required=True)
    add_command(actions, "template", template, examples=[template_example])

    parser = add_command(actions, "show", show, examples=[show_example])
    parser.add_argument("name", metavar="NAME", choices=BUILT_IN, help=f"the hardware's name: {', '.join(BUILT_IN)}")

    parser = add_command(
        actions,
        "measure",
        measure,
        details="Each rank's share of the machine counts as a card. It takes some 20 seconds, in which nothing else "
        "should run.",
        examples=[measure_example],
    )
    parser.add_argument(
        "--nproc",
        metavar="N",
        type=positive,
        default=2,
        help="the number of ranks that your jobs will have, which share the cores (default: %(default)s)",
    )
    parser.add_argument(
        "--transport",
        choices=TRANSPORTS,
        default="gloo",
        help="how the ranks of your jobs will exchange tensors (default: %(default)s)",
    )


def template(_: argparse.Namespace) -> None:
    """Print a file to fill in for your own cards, with a comment on each setting."""
    print(shipped_text("template"), end="")


def show(arguments: argparse.Namespace) -> None:
    """Print the file of hardware that graphsdk knows by name."""
    print(shipped_text(arguments.name), end="")


def measure(arguments: argparse.Namespace) -> None:
    """Time this machine, and print the file for it."""
    print(measuring.measure(arguments.nproc, arguments.transport, progress=print_error), end="")

"""The command `check`, which takes graphs, a torch.distributed script, or GE's own dumps."""

import argparse
import dataclasses
import json

from graphsdk.checker import check as check_graphs
from graphsdk.checker.cards import TARGETS
from graphsdk.checker.outcome import CheckOutcome
from graphsdk.cli import ge_dumps, scripts
from graphsdk.cli.common import GRAPHS_HELP, Commands, add_command, add_world, names_world, one_for_each, printable
from graphsdk.cli.streams import print_error
from graphsdk.errors import ConfigError
from graphsdk.formats import load
from graphsdk.ir import Effect
from graphsdk.topology import choose_table


def add_commands(commands: Commands) -> None:
    parser = add_command(
        commands,
        "check",
        check,
        details="It compares the collectives that the ranks would call, infers which values are split or partial, "
        "and prints each finding. Graphs and dumps are only read, but a script is run, with all that it does. The exit "
        "status is 1 if there is an error, or with --strict any finding, and else 0.",
        examples=[
            "graphsdk check train.py --nproc 8 -- --steps 2",
            "graphsdk check model.pbtxt --nproc 4",
            "graphsdk check model.pbtxt --nproc 8 --target a2",
            "graphsdk check rank0.pbtxt rank1.pbtxt --json",
            "graphsdk check $DUMP_GRAPH_PATH --rank-table table.json",
        ],
    )
    parser.add_argument(
        "graphs",
        metavar="GRAPH",
        nargs="+",
        help=f"{GRAPHS_HELP}; or a torch.distributed script (.py), with its own arguments after --; or "
        "GE's own dumps, or their folder",
    )
    add_world(parser, without_table="one rank for each GRAPH, if there are several", starts_ranks=False)
    parser.add_argument(
        "--target",
        choices=TARGETS,
        type=str.lower,
        help="also warn of the dtypes and reductions in graphs that this Ascend card does not take (default: no card)",
    )
    parser.add_argument("--strict", action="store_true", help="fail on warnings too, as a CI job should")
    parser.add_argument(
        "--json", action="store_true", help="print the findings as a JSON list, and the notes to standard error"
    )
    scripts.add_flags(parser)
    ge_dumps.add_flags(parser)


def check(arguments: argparse.Namespace) -> int:
    """Find hangs, mismatches and wrong numbers in graphs, a torch.distributed script or GE's dumps."""
    outcome = _outcome(arguments)
    _print(outcome, as_json=arguments.json)
    return 1 if outcome.error_count or (arguments.strict and outcome.findings) else 0


def _outcome(arguments: argparse.Namespace) -> CheckOutcome:
    if arguments.target and (scripts.is_script(arguments.graphs) or ge_dumps.are_dumps(arguments.graphs)):
        raise ConfigError("--target checks graph files and ONNX models, not a script or GE's dumps; leave it out")
    if scripts.is_script(arguments.graphs):
        ge_dumps.refuse_flags(arguments)
        return scripts.check(arguments)
    scripts.refuse_flags(arguments)
    if ge_dumps.are_dumps(arguments.graphs):
        return ge_dumps.check(arguments)
    ge_dumps.refuse_flags(arguments)
    return _check_saved_graphs(arguments)


def _check_saved_graphs(arguments: argparse.Namespace) -> CheckOutcome:
    world_size = len(arguments.graphs)
    if world_size == 1 and arguments.target and not names_world(arguments):
        graph = load(arguments.graphs[0])
        if Effect.COMMUNICATION not in graph.effect:  # It is for one card.
            return CheckOutcome(1, check_graphs(graph, 1, target=arguments.target))
    if world_size == 1 or names_world(arguments):
        world_size = choose_table(arguments.rank_table, arguments.nproc).world_size
    graphs = one_for_each(arguments.graphs, load, world_size, "graphs")
    return CheckOutcome(world_size, check_graphs(graphs, target=arguments.target))


def _print(outcome: CheckOutcome, *, as_json: bool) -> None:
    if as_json:
        print(json.dumps([dataclasses.asdict(finding) for finding in outcome.findings], indent=2))
        for note in outcome.notes:
            print_error(printable(f"note: {note}"))
        return
    for finding in outcome.findings:
        print(printable(finding))
    for note in outcome.notes:
        print(printable(f"note: {note}"))
    warning_count = len(outcome.findings) - outcome.error_count
    ranks = "1 rank" if outcome.world_size == 1 else f"{outcome.world_size} ranks"
    print(f"{ranks} checked; errors: {outcome.error_count}, warnings: {warning_count}")

"""The command `plan`, which estimates a job or searches for its best split."""

import argparse
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from graphsdk.cli.common import Commands, add_command, add_revision, one_for_each, positive, printable
from graphsdk.cli.schemes import add_scheme, scheme_keywords
from graphsdk.cli.streams import print_error
from graphsdk.errors import ConfigError
from graphsdk.formats import load
from graphsdk.formats.kinds import is_graph_text, is_onnx_file
from graphsdk.models.catalog import open_checkpoint
from graphsdk.planning import Estimate
from graphsdk.planning.charts import svg_chart
from graphsdk.planning.entry import figures_of_graphs, figures_of_scheme
from graphsdk.planning.figures import Figures
from graphsdk.planning.hardware import BUILT_IN, Hardware, read_hardware
from graphsdk.planning.jobs import DEFAULT_LENGTH, Attention, ModelRun, Workload, job_of_model, training_step
from graphsdk.planning.search import search
from graphsdk.planning.search_report import flags_of, reason_for, search_text
from graphsdk.planning.sizes import checked_sizes, with_sizes
from graphsdk.support.files import write_atomically
from graphsdk.support.garbage import collector_paused
from graphsdk.topology import RankTable, choose_table
from graphsdk.topology.table import checked_nproc
from graphsdk.transforms.shard.schemes.settings import KEYWORDS, Scheme

_MODEL_FLAGS = ("dtype", "decode", "attention", "revision")


def add_commands(commands: Commands) -> None:
    parser = add_command(
        commands,
        "plan",
        plan,
        details="It reads no weights and runs nothing. The figures are counted from the graphs that `graphsdk shard` "
        "makes, and the times are estimates.",
        examples=[
            "graphsdk plan config.json --tp 8 --pp 2 --length 8192 --hardware a100-80g",
            "graphsdk plan config.json --train --batch 256 --cards 64 --hardware a100-80g",
            "graphsdk plan model.onnx --size batch=32 --tp 2 --json",
            "graphsdk plan sharded/rank*.pbtxt --hardware my-card.toml --trace trace.json",
        ],
    )
    parser.add_argument(
        "sources",
        metavar="MODEL_OR_GRAPH",
        nargs="+",
        help="a model's config.json, its folder, its name on Hugging Face or a GGUF file; or a graph file (.pbtxt or "
        ".onnx) for a single device or for all ranks; or one for each rank",
    )
    _add_job_flags(parser)
    add_scheme(parser)
    parser.set_defaults(**dict.fromkeys(KEYWORDS))  # With None, a search can tell which flags were given.
    _add_cluster_flags(parser)
    output = parser.add_argument_group("what to write")
    output.add_argument("--json", action="store_true", help="print the figures as a JSON object instead of text")
    output.add_argument(
        "--trace", metavar="FILE.json", type=Path, help="write the ranks' schedules for Perfetto (default: no trace)"
    )
    output.add_argument(
        "--chart", metavar="FILE.svg", type=Path, help="draw the memory and the time by part (default: only as text)"
    )


def _add_job_flags(parser: argparse.ArgumentParser) -> None:
    job = parser.add_argument_group("the job")
    job.add_argument("--train", action="store_true", help="plan a training step with AdamW, and not a forward pass")
    job.add_argument(
        "--decode", action="store_true", help="plan one new token with a full KV cache, and not a model's prefill"
    )
    job.add_argument(
        "--dtype",
        metavar="TYPE",
        help="a model's type: bf16, fp16, fp32, or a block format such as q8_0 (default: that of its config, or fp32)",
    )
    job.add_argument(
        "--batch",
        metavar="B",
        type=positive,
        help="the sequences of one run over all ranks, or a graph's size named batch (default for a model: dp x ep x "
        "microbatches, or one for each card in a search for training)",
    )
    job.add_argument(
        "--length",
        metavar="L",
        type=positive,
        help=f"the tokens of each sequence, or a graph's size named length (default for a model: {DEFAULT_LENGTH}, or "
        "its limit)",
    )
    job.add_argument(
        "--size",
        metavar="NAME=N",
        type=_parse_size,
        action="append",
        default=[],
        help="give a graph's named size a value; may be repeated (default: none has one)",
    )
    job.add_argument(
        "--attention",
        choices=get_args(Attention),
        help="whether a model's training keeps the scores for the backward pass (default: stored for GPT-2, and else "
        "fused)",
    )
    add_revision(parser)


def _add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    cluster = parser.add_argument_group("the cluster")
    cluster.add_argument(
        "--hardware",
        metavar="NAME_OR_FILE",
        help=f"{', '.join(BUILT_IN)}, or a file as `graphsdk hardware` writes it (default: estimate no times)",
    )
    size = cluster.add_mutually_exclusive_group()
    size.add_argument(
        "--cards",
        metavar="N",
        type=positive,
        help="search for the fastest splits of N cards that fit; flags such as --tp stay as you give them (default: "
        "no search)",
    )
    size.add_argument(
        "--rank-table",
        metavar="FILE",
        help="an HCCL rank table, which says which ranks share a server (default: they fill the servers in order)",
    )
    size.add_argument(
        "--nproc",
        metavar="N",
        type=positive,
        help="the number of ranks that run one graph file as it is (default: tp x pp x dp x ep, or one for each file)",
    )


def _parse_size(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"{text!r} is not like batch=8")
    return name.strip(), positive(size.strip())


def plan(arguments: argparse.Namespace) -> None:
    """Estimate a job's memory, traffic and time, or search for its fastest split."""
    hardware = None if arguments.hardware is None else read_hardware(arguments.hardware)
    if hardware is None and (arguments.cards or arguments.trace):
        flag = "--cards" if arguments.cards else "--trace"
        raise ConfigError(f"{flag} needs times, which depend on the hardware; add --hardware {BUILT_IN[0]} or a file")
    keywords = {name: value for name, value in scheme_keywords(arguments).items() if value is not None}
    with collector_paused():
        if hardware is not None and arguments.cards:
            _search(arguments, keywords, hardware)
        else:
            _estimate(arguments, keywords, hardware)


def _estimate(arguments: argparse.Namespace, keywords: Mapping[str, Any], hardware: Hardware | None) -> None:
    table = None
    if arguments.rank_table or arguments.nproc:
        table = choose_table(arguments.rank_table, arguments.nproc)
    description = ""
    if _are_graphs(arguments):
        figures = _figures_of_files(arguments, keywords, hardware, table)
    else:
        scheme = Scheme(**keywords)
        parts = scheme.batch_ranks * scheme.microbatches
        if (arguments.batch or parts) % parts:
            raise ConfigError(
                f"--batch is {arguments.batch}, which does not divide by dp * ep * microbatches = {parts}; give a "
                f"multiple of {parts}"
            )
        job = _model_job(arguments, default_batch=parts)
        scheme = Scheme(**{**job.keywords, **keywords})
        figures, description = figures_of_scheme(job.graph(), scheme, {}, hardware, table), job.description
    _write_files(arguments, [figures], [figures.title])
    estimate = Estimate(figures)
    print(json.dumps(estimate.to_dict(), indent=2) if arguments.json else _with_heading(description, str(estimate)))


def _figures_of_files(
    arguments: argparse.Namespace, keywords: Mapping[str, Any], hardware: Hardware | None, table: RankTable | None
) -> Figures:
    if keywords or arguments.train:
        graph = load(_only_source(arguments))
        graph = training_step(graph) if arguments.train else graph
        return figures_of_scheme(graph, Scheme(**keywords), _sizes(arguments), hardware, table)
    world_size = len(arguments.sources) if table is None else table.world_size
    graphs = one_for_each(arguments.sources, load, world_size, "graphs")
    return figures_of_graphs(graphs[0] if len(arguments.sources) == 1 else graphs, _sizes(arguments), hardware, table)


def _search(arguments: argparse.Namespace, pinned: Mapping[str, Any], hardware: Hardware) -> None:
    cards = checked_nproc(arguments.cards)
    if "cuts" in pinned:
        raise ConfigError("--cut suits only one number of stages, so it cannot be combined with --cards")
    if _are_graphs(arguments):
        graph = load(_only_source(arguments))
        job = Workload(with_sizes(graph, checked_sizes([graph], _sizes(arguments))), arguments.train)
    else:
        parts = pinned.get("dp", 1) * pinned.get("ep", 1)
        job = _model_job(arguments, (cards if arguments.train else parts) * pinned.get("microbatches", 1))
    result = search(job, cards, hardware, {**job.keywords, **pinned}, progress=print_error)
    best = result.picks[0]
    _write_files(arguments, [pick.figures for pick in result.picks], [flags_of(pick.scheme) for pick in result.picks])
    if not arguments.json:
        print(_with_heading(job.description, search_text(result)))
        return
    splits = [
        {
            "flags": flags_of(pick.scheme),
            "keywords": pick.scheme.keywords(),
            "seconds": pick.figures.seconds,
            "memory_bytes": pick.figures.memory_bytes,
            "fits": pick.figures.fits,
            "reason": reason_for(pick, best),
        }
        for pick in result.picks
    ]
    print(json.dumps({"splits": splits, **Estimate(best.figures).to_dict()}, indent=2))


def _are_graphs(arguments: argparse.Namespace) -> bool:
    """Return whether the sources are graph files, and refuse the flags that are for the other kind."""
    first = arguments.sources[0]
    is_graph = Path(first).suffix.lower() == ".pbtxt" or is_graph_text(first) or is_onnx_file(first)
    if not is_graph and arguments.size:
        raise ConfigError("--size is for graph files; give a model its sizes with --batch and --length")
    for name in _MODEL_FLAGS:
        if is_graph and getattr(arguments, name):
            raise ConfigError(f"--{name} is for a model, and a graph file is planned as it is; leave it out")
    return is_graph


def _only_source(arguments: argparse.Namespace) -> str:
    if len(arguments.sources) > 1:
        raise ConfigError(
            f"got {len(arguments.sources)} files, but only one model or graph for a single device can be split or "
            "trained; several graph files are planned as they are, one for each rank"
        )
    return str(arguments.sources[0])


def _sizes(arguments: argparse.Namespace) -> dict[str, int]:
    by_flag = [(name, getattr(arguments, name)) for name in ("batch", "length") if getattr(arguments, name)]
    sizes: dict[str, int] = {}
    for name, size in [*by_flag, *arguments.size]:
        if sizes.setdefault(name, size) != size:
            raise ConfigError(f"the size {name!r} is given as {sizes[name]} and as {size}; give it once")
    return sizes


def _model_job(arguments: argparse.Namespace, default_batch: int) -> Workload:
    run = ModelRun(
        batch=arguments.batch or default_batch,
        length=arguments.length,
        dtype=arguments.dtype,
        is_trained=arguments.train,
        is_decoding=arguments.decode,
        attention=arguments.attention,
    )
    return job_of_model(open_checkpoint(_only_source(arguments), arguments.revision, weights=False), run)


def _write_files(arguments: argparse.Namespace, plans: Sequence[Figures], labels: Sequence[str]) -> None:
    if arguments.trace:
        print_error(printable(f"wrote {Estimate(plans[0]).save_trace(arguments.trace)}, which Perfetto opens"))
    if arguments.chart:
        print_error(printable(f"wrote {write_atomically(arguments.chart, svg_chart(plans, labels).encode())}"))


def _with_heading(description: str, text: str) -> str:
    return printable(f"{description}\n{text}" if description else text)

"""The flags that choose how a model is split. They have the names of `shard`'s keywords."""

import argparse
from typing import Any, get_args

from graphsdk.cli.common import positive
from graphsdk.transforms.shard.schemes.settings import KEYWORDS, ZERO_STAGES, Recompute

_AXES = {
    "tp": "tensor parallelism: split each layer's weights over N ranks",
    "pp": "pipeline parallelism: put the layers on N stages",
    "dp": "data parallelism: split the batch over N ranks",
    "ep": "expert parallelism: spread the experts over N ranks, which also split the batch",
}


def add_mesh_size(parser: argparse.ArgumentParser, axis: str, default: int | None = 1, default_text: str = "1") -> None:
    help_text = f"{_AXES[axis]} (default: {default_text})"
    parser.add_argument(f"--{axis}", metavar="N", type=positive, default=default, help=help_text)


def add_scheme(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each field of a Scheme."""
    for axis in _AXES:
        add_mesh_size(parser, axis)
    parser.add_argument(
        "--sequence-parallel",
        action="store_true",
        help="let the --tp ranks split norms, dropout and residuals by the sequence",
    )
    parser.add_argument(
        "--zero",
        metavar="STAGE",
        type=int,
        choices=ZERO_STAGES,
        default=0,
        help="let the ranks that split the batch each hold a slice: with 1 of the optimiser's state, with 2 of the "
        "gradients too, and with 3 of the weights too (default: 0, for none)",
    )
    parser.add_argument(
        "--microbatches",
        metavar="N",
        type=positive,
        default=1,
        help="run the batch in N parts, one after another, and add up their gradients (default: 1)",
    )
    parser.add_argument(
        "--recompute",
        choices=get_args(Recompute),
        help="compute each layer, or only its attention, again in the backward pass (default: keep all activations)",
    )
    parser.add_argument(
        "--chunks",
        metavar="N",
        type=positive,
        default=1,
        help="interleave the pipeline, with N separate runs of layers on each stage (default: 1)",
    )
    parser.add_argument(
        "--cut",
        metavar="NODE",
        dest="cuts",
        action="append",
        help="cut the pipeline after the node of this name; give it once for each cut (default: balance the work)",
    )
    parser.add_argument(
        "--fp16-sums",
        action=argparse.BooleanOptionalAction,
        default=False,
        help="send the ranks' parts of an fp16 product in fp16, which halves the traffic but can overflow (default: "
        "only in the plan of a model)",
    )


def scheme_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the flags of `add_scheme` as keywords of `shard`."""
    return {name: getattr(arguments, name) for name in KEYWORDS}

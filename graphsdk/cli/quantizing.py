"""The quantize command."""

import argparse
import math
import sys
import time
from pathlib import Path

from graphsdk.cli.common import MODEL_HELP, TYPES, Commands, add_command, add_revision, printable, storage_name
from graphsdk.ir import dims
from graphsdk.ir.weights.blocks import short_name, storage_type
from graphsdk.models.catalog import open_checkpoint
from graphsdk.models.gguf.conversion import Conversion, Converted
from graphsdk.support.optional import optional_module
from graphsdk.support.text import format_bytes


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "quantize", quantize)
    parser.add_argument("model", metavar="MODEL", help=f"{MODEL_HELP} in f32 or f16")
    parser.add_argument("out", metavar="OUT.gguf", type=Path)
    parser.add_argument("type", metavar="TYPE", type=storage_name, help=f"one of {TYPES}")
    add_revision(parser)


def quantize(arguments: argparse.Namespace) -> None:
    """write a BERT or Llama-family model as a GGUF file, with its matrices in a block format"""
    start = time.monotonic()
    checkpoint = open_checkpoint(arguments.model, revision=arguments.revision)
    conversion = Conversion(checkpoint, storage_type(arguments.type), arguments.out)
    shapes = [weight.shape for weight in conversion.tensors.values()]
    widths = max(map(len, conversion.tensors)), max(len(dims.show(shape)) for shape in shapes)
    bar = optional_module("tqdm").tqdm(
        total=sum(map(math.prod, shapes)),
        desc="quantizing",
        unit=" weights",
        unit_scale=True,
        leave=False,
        disable=None,
    )

    def line(name: str, shape: str, old: str, new: str, error: str, remark: str = "") -> None:
        text = f"{name:<{widths[0]}}  {shape:<{widths[1]}}  {old:<4}  {new:<4}  {error:>9}  {remark}"
        bar.write(printable(text.rstrip()), sys.stdout)

    def report(done: Converted) -> None:
        names = map(short_name, (done.old.dtype, done.new))
        line(done.name, dims.show(done.old.shape), next(names), next(names), f"{done.error:.2%}", done.remark)

    with bar:
        line("tensor", "shape", "from", "to", "rms error")
        conversion.write(report, bar.update)
    sizes = f"{format_bytes(conversion.old_bytes)} -> {format_bytes(arguments.out.stat().st_size)}"
    print(printable(f"wrote {arguments.out}: {sizes} in {time.monotonic() - start:.1f} s"))

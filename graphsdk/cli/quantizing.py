"""The quantize command, which writes a model as a GGUF file."""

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
    parser = add_command(
        commands,
        "quantize",
        quantize,
        details="graphsdk and llama.cpp can both run the file. The command prints each tensor's old and new type, "
        "and the error that the rounding causes.",
        examples=["graphsdk quantize HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf q8_0"],
    )
    parser.add_argument("model", metavar="MODEL", help=f"{MODEL_HELP} that is not quantized yet")
    parser.add_argument("out", metavar="OUT.gguf", type=Path, help="the GGUF file to write")
    parser.add_argument(
        "type",
        metavar="TYPE",
        type=storage_name,
        help=f"the type in which the matrices are stored: one of {TYPES}. The first number in a name is the bits "
        "for each weight; fewer bits give a smaller file and a larger error",
    )
    add_revision(parser)


def quantize(arguments: argparse.Namespace) -> None:
    """Write a BERT, Llama or Qwen2 model as a GGUF file, with quantized weights."""
    start = time.monotonic()
    checkpoint = open_checkpoint(arguments.model, revision=arguments.revision)
    conversion = Conversion(checkpoint, storage_type(arguments.type), arguments.out)
    shapes = [weight.shape for weight in conversion.tensors.values()]
    name_width = max(map(len, conversion.tensors))
    shape_width = max(len(dims.show(shape)) for shape in shapes)
    bar = optional_module("tqdm").tqdm(
        total=sum(map(math.prod, shapes)),
        desc="quantizing",
        unit=" weights",
        unit_scale=True,
        leave=False,
        disable=None,  # The bar shows only on a terminal.
    )

    def print_row(name: str, *, shape: str, old: str, new: str, error: str, remark: str = "") -> None:
        text = f"{name:<{name_width}}  {shape:<{shape_width}}  {old:<4}  {new:<4}  {error:>9}  {remark}"
        bar.write(printable(text.rstrip()), sys.stdout)

    def report(tensor: Converted) -> None:
        print_row(
            tensor.name,
            shape=dims.show(tensor.old.shape),
            old=short_name(tensor.old.dtype),
            new=short_name(tensor.new),
            error=f"{tensor.error:.2%}",
            remark=tensor.remark,
        )

    with bar:
        print_row("tensor", shape="shape", old="from", new="to", error="rms error")
        conversion.write(report, bar.update)
    sizes = f"{format_bytes(conversion.old_bytes)} -> {format_bytes(arguments.out.stat().st_size)}"
    print(printable(f"wrote {arguments.out}: {sizes} in {time.monotonic() - start:.1f} s"))

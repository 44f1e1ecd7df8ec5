"""Write docs/operators.md from the operators' own signatures and docstrings. With --check, only compare."""

import inspect
import sys
import textwrap
from pathlib import Path

from graphsdk import ops
from graphsdk.ops.define import plain_signature

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
FAMILIES = [
    "elementwise",
    "shape",
    "indexing",
    "reduce",
    "linalg",
    "nn",
    "attention",
    "dropout",
    "loss",
    "optimizers",
    "moe",
    "hcom",
    "control",
    "state",
]
INTRODUCTION = Path(__file__).with_name("operators_introduction.md")


def render():
    parts, left = [INTRODUCTION.read_text()], set(ops.__all__)
    for family in FAMILIES:
        module = sys.modules[f"graphsdk.ops.{family}"]
        parts.append(f"## {family}\n\n{inspect.getdoc(module)}\n")
        for name, function in vars(module).items():
            if name in left and function.__module__ == module.__name__:
                left.remove(name)
                fields = getattr(function.__annotations__["return"], "_fields", ())
                call = plain_signature(function) + (f" -> {', '.join(fields)}" if fields else "")
                wrapped = textwrap.fill(call, 110, subsequent_indent="    ")
                parts.append(f"### {name}\n\n```\n{wrapped}\n```\n\n{inspect.getdoc(function)}\n")
    if left:
        sys.exit(f"add the family of {sorted(left)} to FAMILIES")
    return "\n".join(parts)


if sys.argv[1:] != ["--check"]:
    PAGE.write_text(render())
elif PAGE.read_text() != render():
    sys.exit("docs/operators.md is out of date; run scripts/operator_docs.py")

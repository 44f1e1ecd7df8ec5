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
INTRODUCTION = """\
# Operators

<!-- Written by scripts/operator_docs.py from the code; edit the docstrings, not this page. -->

`graphsdk.ops` has GE's operators under GE's names, with inputs first and attributes after them. Where GE's
behaviour is not documented, the text below states graphsdk's choice. An attribute value or input that is not
implemented is refused by name. `use_locking`, `comm_turn` and `tuning_config` are scheduling hints and change nothing.

- **Dtypes.** Wherever a float is allowed, fp16, bf16, fp32 and double all are, though a card takes fewer. Reducing
  collectives take floats and signed integers, and the others take unsigned integers too; none takes bool.
- **Promotion.** A float beside an integer or bool keeps its dtype. Two different floats give fp32, or double if one is
  double. Two integers give the smallest type that holds both. Integer arithmetic wraps.
- **Literals.** A number, list or array may stand for a tensor. Python numbers take the dtype of the tensor beside
  them, and one that does not fit it is an error. Shapes may hold names, as in `Reshape(x, ["batch", -1])`.
"""


def render():
    parts, left = [INTRODUCTION], set(ops.__all__)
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

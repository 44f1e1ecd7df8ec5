"""docs/operators.md, from the operators' signatures and docstrings, and docs/operator-support.md, from their rules."""

import inspect
import sys
from pathlib import Path

import graphsdk.formats.onnx.rules  # noqa: F401  (it fills the table of rules for ONNX)
from generators.docstrings import call_block, to_markdown, undocumented_parameters
from generators.exports import public_operators
from graphsdk import GraphError, fixed_point
from graphsdk.formats.onnx.emitter import RULES as ONNX_RULES
from graphsdk.formats.torch.writer.rules import RULES as TORCH_RULES
from graphsdk.ir import OpDef
from graphsdk.ir.traits import Role
from graphsdk.ops.rules.labels import never_split
from graphsdk.runtime.engines.kernels import KERNELS
from graphsdk.runtime.engines.native.rules import RULES as NATIVE_RULES
from graphsdk.runtime.engines.onnxruntime.rules import ENGINE_RULES
from graphsdk.transforms.fixed_point.rules import RULES as FIXED_POINT_RULES

INTRODUCTION = Path(__file__).with_name("operators_introduction.md")
# A family that is not listed here comes last, under its module's name.
TITLES = {
    "arithmetic": "Arithmetic",
    "rounding": "Rounding and remainders",
    "bitwise": "Bits",
    "functions": "Mathematical functions",
    "trigonometry": "Trigonometry",
    "activations": "Activations",
    "logic": "Comparisons and logic",
    "copies": "Casts and copies",
    "creation": "Reading and filling shapes",
    "shape": "Reshaping",
    "joining": "Joining and splitting",
    "slicing": "Slicing",
    "indexing": "Gathering and scattering",
    "indexing_nd": "Gathering and scattering in several dimensions",
    "patterns": "Tiles, triangles and one-hot codes",
    "reduce": "Reductions",
    "products": "Products of elements",
    "search": "Searches",
    "linalg": "Matrix products",
    "convolution": "Convolutions",
    "pooling": "Pooling",
    "padding": "Padding",
    "resizing": "Resizing",
    "channel_norms": "Batch and group norms",
    "nn": "Softmax, norms and rotary positions",
    "attention": "Attention",
    "attention_training": "Attention in training",
    "dropout": "Dropout",
    "loss": "Losses",
    "optimizers": "Optimiser steps",
    "grouped_matmul": "Grouped matrix products",
    "moe": "Mixture of experts",
    "hcom": "Collectives",
    "hcom_matmul": "Matrix products with a collective",
    "control": "Control flow",
    "state": "State",
}
SUPPORT_INTRODUCTION = """# What each operator supports

<!-- scripts/generate.py writes this page from the operators' declarations. -->

Every operator can be built, saved, checked and run. This table says what else it can do. **Decomposed** means that
graphsdk replaces the operator by the simpler ones that define it. A dash means that the question does not arise.

| Column | Says |
|---|---|
| torch | whether the torch engine has a kernel for it |
| native | whether that engine runs it. It leaves the others, and [some nodes](native.md#what-runs-natively), to torch |
| onnxruntime | the same for that engine, which has [its own exceptions](engines.md#onnxruntime) |
| Gradient | whether `gs.grad` passes through it. **Stops** means that it acts as a constant |
| Sharding | whether `gs.shard` can split it. Otherwise every rank computes it whole |
| ONNX | whether `gs.export_onnx` writes it |
| PyTorch | whether `gs.export_torch` writes it. Some are decomposed for unusual settings too |
| Fixed point | whether `gs.fixed_point` converts it. [Some only in part](fixed-point.md), such as Div and Pow |

CrossEntropyLoss, Dropout, DropoutAttention and MseLoss are not listed, because they only add other operators.

| Operator | torch | native | onnxruntime | Gradient | Sharding | ONNX | PyTorch | Fixed point |
|---|---|---|---|---|---|---|---|---|
"""


def by_family():
    families = {name: {} for name in TITLES}
    for name, function in public_operators().items():
        families.setdefault(function.__module__.rpartition(".")[2], {})[name] = function
    return families


def render_reference():
    parts = [INTRODUCTION.read_text()]
    for family, functions in by_family().items():
        module = sys.modules[f"graphsdk.ops.{family}"]
        parts.append(f"## {TITLES.get(family, family)}\n\n{inspect.getdoc(module)}\n")
        for name, function in functions.items():
            if missing := undocumented_parameters(function, inspect.getdoc(function) or ""):
                sys.exit(f"the docstring of {name} must say what these are: {', '.join(missing)}")
            outputs = getattr(inspect.signature(function).return_annotation, "_fields", ())
            result = f" -> {', '.join(outputs)}" if outputs else ""
            parts.append(f"### {name}\n\n{call_block(name, function, result)}\n\n{to_markdown(function)}\n")
    return "\n".join(parts)


def support(op, has_rule):
    if has_rule:
        return "yes"
    return "decomposed" if op.rules.decomposition else "no"


def gradient_support(op):
    if op.traits.stops_gradient:
        return "stops"
    if op.traits.zero_gradient:
        return "zero"
    if not op.ports and not op.rules.gradient:
        return "-"
    if isinstance(op.traits.no_gradient, str):
        return "no"
    return support(op, op.rules.gradient or op.subgraph_attributes)


def fixed_point_support(op):
    """Few operators have a fixed-point form, so a decomposition is tried, on the tests' example of the operator."""
    if op in FIXED_POINT_RULES:
        return "yes"
    has_no_floats = op.traits.stops_gradient or not op.ports  # as with logic on bools, and the number of a rank
    if has_no_floats:
        return "-"
    if not op.rules.decomposition:
        return "no"
    try:
        fixed_point(example_of(op))
    except GraphError:
        return "no"
    return "decomposed"


def example_of(op):
    sys.path.append(str(Path(__file__).parents[2] / "tests"))
    from support import graph_of
    from sweep_cases import SWEPT

    for case in SWEPT:
        graph = graph_of(case.function, case.arrays(0, case.dtypes[0]))
        if graph.outputs[0].node.op is op:
            return graph
    sys.exit(f"give {op.name} a row in tests/op_cases.py")


def engine_support(op, rules, is_on_torch):
    """An operator that torch has a kernel for is left to that, and not decomposed."""
    return "no" if is_on_torch and op not in rules else support(op, op in rules)


def support_row(op):
    is_on_torch = op in KERNELS or op.traits.collective or op.subgraph_attributes
    is_split = op.traits.elementwise or op.rules.sharding
    cells = [
        f"[{op.name}](operators.md#{op.name.lower()})",
        support(op, is_on_torch),
        engine_support(op, NATIVE_RULES, is_on_torch),
        engine_support(op, ENGINE_RULES, is_on_torch),
        gradient_support(op),
        "no" if op.rules.sharding and op.rules.sharding.function is never_split else support(op, is_split),
        support(op, op in ONNX_RULES),
        support(op, op in TORCH_RULES or op.traits.role is not Role.COMPUTE),
        fixed_point_support(op),
    ]
    return f"| {' | '.join(cells)} |\n"


def render_support():
    operators = [op for family in by_family().values() for op in family.values() if isinstance(op, OpDef)]
    return SUPPORT_INTRODUCTION + "".join(map(support_row, operators))

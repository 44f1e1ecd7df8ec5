"""If, and the loops whose number of steps is known. graphsdk has no loop, so each step is written out."""

from collections.abc import Sequence

import onnx

from graphsdk import ops
from graphsdk.builder import remove_dead_nodes, value_of
from graphsdk.errors import RuleError, require
from graphsdk.formats.onnx.importing.registry import OnnxCall, import_rule
from graphsdk.formats.onnx.importing.rules.common import along, as_scalar, from_front, rank, shape_tensor
from graphsdk.formats.onnx.importing.values import Folded, Imported, TargetGraph
from graphsdk.ir import dims, dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import as_dtype, known_shape

MAX_STEPS = 1024
Ints = Sequence[int] | None


def _known_number(value: Imported | None) -> int | None:
    return int(value.array.reshape(())) if isinstance(value, Folded) and not value.is_symbolic else None


@import_rule("If", keeps_folded=True)
def _if(
    condition: Imported, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto, call: OnnxCall
) -> Sequence[Imported]:
    if (known := _known_number(condition)) is not None:
        return call.translate_subgraph(then_branch if known else else_branch, [], call.target)
    # graphsdk's If takes any vector that is not empty for true.
    is_true = as_scalar(call.target.tensor(condition))
    captured: list[Tensor] = []
    branches = []
    for graph in (then_branch, else_branch):
        branch = TargetGraph(graph.name or "branch", call.target, captured)
        branches.append((branch, [branch.tensor(value) for value in call.translate_subgraph(graph, [], branch)]))
    (_, then_outputs), (_, else_outputs) = branches
    require(len(then_outputs) == len(else_outputs), "its branches must have the same number of outputs")
    for index, (first, second) in enumerate(zip(then_outputs, else_outputs, strict=True)):
        if dims.shapes_differ(first.shape, second.shape):
            for branch, outputs in branches:
                outputs[index] = _with_hidden_shape(outputs[index], branch.tensor(is_true), rank(first) != rank(second))
    graphs = [remove_dead_nodes(branch.draft.to_graph(list(map(value_of, outputs)))) for branch, outputs in branches]
    return ops.If(is_true, captured, len(then_outputs), graphs[0], graphs[1])


def _with_hidden_shape(x: Tensor, condition: Tensor, hides_rank: bool) -> Tensor:
    """Return x in a type that does not tell its sizes. ONNX lets the branches' shapes differ, and graphsdk does not."""
    zero_in_the_run = as_dtype(condition, dtypes.INT64) * 0
    sizes = shape_tensor(x) + zero_in_the_run
    return ops.Reshape(x, ops.Slice(sizes, [0], [zero_in_the_run + rank(x)]) if hides_rank else sizes)


def _checked_step_count(count: dims.Dim | None) -> int:
    if count is None or not dims.is_static(count) or not 0 < int(count) <= MAX_STEPS:
        raise RuleError(f"its number of steps must be a constant from 1 to {MAX_STEPS}, since each step is written out")
    return int(count)


def _stacked(steps: Sequence[Imported], axis: int, call: OnnxCall) -> Tensor:
    return ops.ConcatV2([ops.Unsqueeze(call.target.tensor(step), axes=[axis]) for step in steps], axis)


@import_rule("Loop", keeps_folded=True)
def _loop(
    trip_count: Imported | None, condition: Imported | None, *state: Imported, body: onnx.GraphProto, call: OnnxCall
) -> list[Imported]:
    goes_on: Imported = Folded.of(dtypes.BOOL, True)
    carried, results = list(state), []
    for step in range(_checked_step_count(_known_number(trip_count))):
        if condition is not None:
            require(_known_number(goes_on if step else condition), "its condition must be constant and true")
        goes_on, *outputs = call.translate_subgraph(
            body, [Folded.of(dtypes.INT64, step), goes_on, *carried], call.target
        )
        carried = outputs[: len(state)]
        results.append(outputs[len(state) :])
    return [*carried, *(_stacked(steps, 0, call) for steps in zip(*results, strict=True))]


@import_rule("Scan")
def _scan(
    *inputs: Tensor,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Ints = None,
    scan_input_directions: Ints = None,
    scan_output_axes: Ints = None,
    scan_output_directions: Ints = None,
    call: OnnxCall,
) -> list[Imported]:
    require(0 < num_scan_inputs <= len(inputs), "num_scan_inputs does not fit its inputs")
    state_count = len(inputs) - num_scan_inputs
    scanned = inputs[state_count:]
    axes = [from_front(axis, x) for x, axis in zip(scanned, scan_input_axes or [0] * len(scanned), strict=True)]
    lengths = [known_shape(x)[axis] for x, axis in zip(scanned, axes, strict=True)]
    require(not any(dims.differ(length, lengths[0]) for length in lengths), "its inputs must have one length")
    carried: list[Imported] = list(inputs[:state_count])
    results = []
    for step in range(_checked_step_count(lengths[0])):
        positions = [-1 - step if is_backward else step for is_backward in scan_input_directions or [0] * len(scanned)]
        items = [x[along(axis, position)] for x, axis, position in zip(scanned, axes, positions, strict=True)]
        outputs = call.translate_subgraph(body, [*carried, *items], call.target)
        carried = outputs[:state_count]
        results.append(outputs[state_count:])
    defaults = [0] * len(results[0])
    settings = zip(scan_output_axes or defaults, scan_output_directions or defaults, strict=True)
    for steps, (axis, is_backward) in zip(zip(*results, strict=True), settings, strict=True):
        carried.append(_stacked(steps[::-1] if is_backward else steps, axis, call))
    return carried

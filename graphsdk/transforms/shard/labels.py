"""Along which dimensions each operator can be cut, said with labels as in einsum."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from graphsdk.ir import REGISTRY, Node, Value, dims, dtypes
from graphsdk.ir.dims import Dim
from graphsdk.ops import elementwise, linalg
from graphsdk.ops.indexing import slice_key
from graphsdk.ops.optimizers import ADAMS
from graphsdk.ops.reduce import reduced_axes


class Label(NamedTuple):
    """One way to cut a node: the dimension that it runs through in each input and output that has it."""

    inputs: Mapping[int, int]
    outputs: Mapping[int, int]  # With none, the ranks' results are partial, and `reduction` joins them.
    units: Dim  # the number of pieces that cannot be cut further, such as heads
    reduction: str | None = None
    leader: int | None = None  # This label is cut exactly when that one is: KV heads follow query heads.


Rule = Callable[[Node], Iterable[Label]]
RULES: dict[str, Rule] = {}
ATTENTIONS = ("PromptFlashAttention", "IncreFlashAttention")
TRAINING_ATTENTIONS = ("AttentionWithDropout", "AttentionGrad")
REDUCTIONS = {"ReduceSum": "sum", "ReduceMean": "sum", "ReduceMax": "max", "ReduceMin": "min"}


def labels_of(node: Node) -> list[Label]:
    values = [*node.operands, *node.outputs]
    if node.op.name not in RULES or any(v.type.shape is None for v in values) or node.type.known is not None:
        return []
    return [_in_whole_blocks(node, label) for label in RULES[node.op.name](node)]


def _in_whole_blocks(node: Node, label: Label) -> Label:
    ends = [(node.inputs[at], dim) for at, dim in label.inputs.items()]
    for value, dim in ends + [(node.outputs[at], dim) for at, dim in label.outputs.items()]:
        if value and value.type.dtype in dtypes.BLOCKS and dim == len(shape(value)) - 1:
            return label._replace(units=value.type.sizes[dim] // dtypes.BLOCK_SIZE)
    return label


def rule(*op_names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_names, function))
        return function

    return register


def shape(value: Value | None) -> dims.Shape:
    return (value.type.shape or ()) if value else ()


def _aligned(node: Node, dim: int, inputs: Iterable[int]) -> dict[int, int]:
    """Where a dimension of the first output lies in the inputs that broadcast to it and really have it."""
    found = {}
    for index in inputs:
        own = shape(node.inputs[index])
        if (at := dim - len(shape(node.outputs[0])) + len(own)) >= 0 and own[at] != 1:
            found[index] = at
    return found


def _along(node: Node, kept: Iterable[int], inputs: Iterable[int]) -> Iterator[Label]:
    """Labels for dimensions that pass through as they are, into every output."""
    for dim in kept:
        yield Label(
            _aligned(node, dim, inputs), dict.fromkeys(range(len(node.types)), dim), shape(node.outputs[0])[dim]
        )


def _unless_broadcast(node: Node, labels: Iterable[Label]) -> Iterator[Label]:
    """The labels whose inputs all have the output's size. Any other size is a name that a feed may make 1."""
    for label in labels:
        size = shape(node.outputs[0])[label.outputs[0]]
        if all(shape(node.inputs[index])[dim] == size for index, dim in label.inputs.items()):
            yield label


def _except(node: Node, *axes: int) -> list[int]:
    rank = len(shape(node.outputs[0]))
    return [dim for dim in range(rank) if dim not in [axis % rank for axis in axes]]


def _static(node: Node, index: int) -> tuple[int, ...] | None:
    return node.operands[index].type.ints


@rule("Assign", "Const", "Variable", "GeluGrad", "ApplyDropout", *ADAMS)
def _elementwise(node: Node) -> Iterable[Label]:
    return _along(node, _except(node), [index for index, value in enumerate(node.inputs) if value])


@rule(*(name for name in vars(elementwise) if name in REGISTRY))
def _broadcasting(node: Node) -> Iterable[Label]:
    return _unless_broadcast(node, _elementwise(node))


@rule("SoftmaxV2", "RotaryMul")
def _rowwise(node: Node) -> Iterable[Label]:
    kept = _except(node, *node.attrs.get("axes", [-1]))
    return _unless_broadcast(node, _along(node, kept, range(len(node.inputs))))


@rule("RmsNorm", "AddRmsNorm", "LayerNorm")
def _norm(node: Node) -> Iterable[Label]:
    rank = len(shape(node.outputs[0]))
    start = node.attrs["begin_norm_axis"] % rank if node.op.name == "LayerNorm" else rank - len(shape(node.inputs[-1]))
    return _along(node, range(start), range(len(node.inputs)))


@rule("SparseSoftmaxCrossEntropyWithLogits")
def _cross_entropy(node: Node) -> Iterable[Label]:
    return (Label({0: dim, 1: dim}, {0: dim, 1: dim}, size) for dim, size in enumerate(shape(node.outputs[0])))


@rule("TopKV2")
def _top_k(node: Node) -> Iterable[Label]:
    return _along(node, _except(node, node.attrs["dim"]), [0])


@rule("ConcatV2", "Split", "SplitV")
def _joins(node: Node) -> Iterable[Label]:
    axis_input, data = {"ConcatV2": (-1, range(len(node.inputs) - 1)), "Split": (0, [1]), "SplitV": (2, [0])}[
        node.op.name
    ]
    axis = _static(node, axis_input)
    return _along(node, _except(node, *axis), data) if axis else ()


@rule("Scatter")
def _scatter(node: Node) -> Iterable[Label]:
    for label in _along(node, _except(node, node.attrs["axis"]), [0, 2]):
        has_own_indices = label.outputs[0] == 0 and shape(node.inputs[1]) not in ((), (1,))
        if has_own_indices:
            yield from _unless_broadcast(node, [label._replace(inputs={**label.inputs, 1: 0})])
        else:
            yield label


@rule("GatherElements", "ScatterElements")
def _by_elements(node: Node) -> Iterable[Label]:
    kept = _except(node, node.attrs.get("dim", node.attrs.get("axis", 0)))
    same = [dim for dim in kept if len({shape(value)[dim] for value in node.operands}) == 1]
    return _along(node, same, range(len(node.inputs)))


@rule("BroadcastTo", "Fill")
def _spread(node: Node) -> Iterable[Label]:
    if dims.UNKNOWN in shape(node.outputs[0]):
        return ()
    return _unless_broadcast(node, _along(node, _except(node), [0] if node.op.name == "BroadcastTo" else []))


@rule("Transpose")
def _transpose(node: Node) -> Iterable[Label]:
    source = shape(node.inputs[0])
    return (Label({0: old % len(source)}, {0: new}, source[old]) for new, old in enumerate(_static(node, 1) or ()))


@rule("Reshape", "Squeeze", "Unsqueeze")
def _reshape(node: Node) -> Iterable[Label]:
    """Two dimensions can be cut together if the same elements lie before both, as [9, 64] and [576] can."""
    old, new = shape(node.inputs[0]), shape(node.outputs[0])

    def is_same(a: dims.Shape, b: dims.Shape) -> bool:
        return dims.product(a) == dims.product(b) != dims.UNKNOWN

    if new.count(dims.UNKNOWN) > 1 or 0 in old:
        return
    for i, a in enumerate(old):
        for j, b in enumerate(new):
            if 1 not in (a, b) and (is_same(old[:i], new[:j]) or is_same(old[i:], new[j:])):
                numbers = [int(size) for size in (a, b) if dims.is_static(size)]
                yield Label({0: i}, {0: j}, math.gcd(*numbers) if len(numbers) == 2 else dims.UNKNOWN)


def whole_dimensions(node: Node) -> dict[int, int]:
    """For a slice: the input dimensions that it takes whole, and where they are in the output."""
    source, result = shape(node.inputs[0]), shape(node.outputs[0])
    numbers = [_static(node, index) for index in range(1, min(len(node.inputs), 4))]
    if node.op.name == "StridedSliceGrad":
        source, result = result, source
    if node.op.name == "Slice":
        offsets = node.operands[1].type.known or ()
        return {at: at for at, offset in enumerate(offsets) if offset == 0 and source[at] == result[at] != dims.UNKNOWN}
    if None in numbers:
        return {}
    whole, old, new = {}, 0, 0
    for item in slice_key(len(source), *(n or () for n in numbers), **node.attrs):
        if item == slice(None, None, 1):
            whole[old] = new
        old, new = old + (item is not None), new + (not isinstance(item, int))
    return whole


@rule("Slice", "StridedSlice")
def _slice(node: Node) -> Iterable[Label]:
    if node.op.name == "Slice" and dims.UNKNOWN in shape(node.outputs[0]):
        return ()
    return (Label({0: old}, {0: new}, shape(node.inputs[0])[old]) for old, new in whole_dimensions(node).items())


@rule("StridedSliceGrad")
def _slice_grad(node: Node) -> Iterable[Label]:
    whole = whole_dimensions(node) if dims.UNKNOWN not in shape(node.outputs[0]) else {}
    return (Label({0: small}, {0: large}, shape(node.outputs[0])[large]) for large, small in whole.items())


@rule("UnsortedSegmentSum")
def _segment_sum(node: Node) -> Iterable[Label]:
    picks = len(shape(node.inputs[1]))
    for dim, size in enumerate(shape(node.inputs[0])):
        yield Label({0: dim, 1: dim}, {}, size, "sum") if dim < picks else Label({0: dim}, {0: dim - picks + 1}, size)


@rule("GatherV2")
def _gather(node: Node) -> Iterable[Label]:
    table, picks, axis = shape(node.inputs[0]), shape(node.inputs[1]), _static(node, 2)
    if not axis or node.attrs["batch_dims"]:
        return
    at = axis[0] % len(table)
    for dim, size in enumerate(table):
        if dim != at:
            yield Label({0: dim}, {0: dim if dim < at else dim + len(picks) - 1}, size)
        elif dims.is_static(size) and node.type.dtype in dtypes.FLOATS and not node.attrs["negative_index_support"]:
            yield Label({0: dim}, {}, size, "sum")
    for dim, size in enumerate(picks):
        yield Label({1: dim}, {0: at + dim}, size)


@rule(*REDUCTIONS, "ArgMax", "ArgMaxV2")
def _reduce(node: Node) -> Iterable[Label]:
    source, axes = shape(node.inputs[0]), _static(node, 1)
    if axes is None:
        return
    gone = reduced_axes(len(source), axes, node.attrs.get("noop_with_empty_axes", True))
    for dim, size in enumerate(source):
        if dim not in gone:
            yield Label({0: dim}, {0: dim if node.attrs.get("keep_dims") else dim - sum(g < dim for g in gone)}, size)
        elif node.op.name in REDUCTIONS and node.type.dtype not in dtypes.UNSIGNED:
            yield Label({0: dim}, {}, size, REDUCTIONS[node.op.name])


@rule(*linalg.MATMULS)
def _matmul(node: Node) -> Iterable[Label]:
    result, (flip1, flip2) = shape(node.outputs[0]), linalg.transposes(node.attrs)
    rank, last1, last2 = len(result), len(shape(node.inputs[0])) - 1, len(shape(node.inputs[1])) - 1
    yield from _unless_broadcast(node, _along(node, range(rank - 2), [0, 1]))
    yield Label({0: last1 - (not flip1)}, {0: rank - 2}, result[-2])
    yield Label({1: last2 - flip2} | ({2: 0} if linalg.bias_of(node) else {}), {0: rank - 1}, result[-1])
    yield Label({0: last1 - flip1, 1: last2 - (not flip2)}, {}, shape(node.inputs[1])[last2 - (not flip2)], "sum")


def _head_dimensions(layout: str) -> tuple[int, int]:
    """Where the heads lie in attention's inputs, and in its output."""
    return 1 if layout.startswith("BNSD") else 2, 1 if layout.endswith("BNSD") else 2


@rule(*ATTENTIONS)
def _attention(node: Node) -> Iterable[Label]:
    ports: dict[str, list[int]] = {}
    for index, port in enumerate(node.op.port_of_each(len(node.inputs))):
        ports.setdefault(port.name, []).extend([index] * (node.inputs[index] is not None))
    layout, heads = node.attrs["input_layout"], node.attrs["num_heads"]
    inner, outer = _head_dimensions(layout)
    if all(dims.product(shape(node.inputs[index])) == 1 for index in ports["quant_scale2"]):
        yield Label({0: inner} | dict.fromkeys(ports["pse_shift"], 1), {0: outer}, heads)
        yield Label(
            dict.fromkeys(ports["key"] + ports["value"], inner),
            {},
            node.attrs["num_key_value_heads"] or heads,
            leader=0,
        )
    batch = shape(node.inputs[0])[0]
    has_batch = [i for i in ports["atten_mask"] if len(shape(node.inputs[i])) > 2 or node.op.name == ATTENTIONS[1]]
    has_batch += ports["pse_shift"] + ports["actual_seq_lengths"] + ports.get("actual_seq_lengths_kv", [])
    own = [index for index in has_batch if shape(node.inputs[index])[:1] not in ((), (1,))]
    if len(ports["key"]) == 1 and all(shape(node.inputs[index])[0] == batch for index in own):
        yield Label(dict.fromkeys([0, *ports["key"], *ports["value"], *own], 0), {0: 0}, batch)


@rule(*TRAINING_ATTENTIONS)
def _training_attention(node: Node) -> Iterable[Label]:
    """Only whole groups of heads: ranks that shared a KV head would each have a part of its gradient."""
    layout, (keep, mask) = node.attrs["input_layout"], node.inputs[3:5]
    inner, outer = _head_dimensions(layout)
    is_grad = node.op.name == "AttentionGrad"
    heads = dict.fromkeys(range(3), inner) | ({3: 1} if keep else {}) | ({5: outer} if is_grad else {})
    results = range(len(node.types))
    kv_heads = node.attrs["num_key_value_heads"] or node.attrs["num_heads"]
    yield Label(heads, dict.fromkeys(results, inner if is_grad else outer), kv_heads)
    own_mask = [4] if len(shape(mask)) > 2 and shape(mask)[0] != 1 else []
    batch = shape(node.inputs[0])[0]
    if not own_mask or shape(mask)[0] == batch:
        yield Label(dict.fromkeys([*heads, *own_mask], 0), dict.fromkeys(results, 0), batch)

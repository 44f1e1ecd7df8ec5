"""The operators for mixtures of experts in standard ONNX."""

from graphsdk import ops
from graphsdk.formats.onnx.emitter import Emitter, Unsupported, onnx_rule, rank_of, shape_of
from graphsdk.formats.onnx.rules.nn import softmax
from graphsdk.formats.onnx.rules.reduce import max_along
from graphsdk.formats.onnx.rules.search import top_k
from graphsdk.ir import Node, dims, dtypes

_LARGEST_CODE = 127


def _group_of_each_row(emitter: Emitter, group_ends: str, row_count: str) -> str:
    """Return the index of each row's group, which is the number of groups that end at or before the row."""
    rows = emitter.reshape(emitter.arange(row_count), -1, 1)
    has_ended = emitter.predicate("GreaterOrEqual", rows, group_ends)
    return emitter.op("ReduceSum", emitter.cast(has_ended, dtypes.INT64), emitter.ints(1), keepdims=0)


@onnx_rule(ops.DynamicQuant)
def _dynamic_quant(emitter: Emitter, node: Node) -> list[str]:
    x = _smooth(emitter, node, emitter.upcast(node.input("x")))
    largest = max_along(emitter, emitter.op("Abs", x), [rank_of(node.input("x")) - 1])
    scale = emitter.op("Div", largest, emitter.const(_LARGEST_CODE, x))
    is_zero_row = emitter.predicate("Equal", scale, emitter.const(0, x))
    divisor = emitter.where(is_zero_row, emitter.const(1, x), scale)
    codes = emitter.op("Round", emitter.op("Div", x, divisor))
    is_nan = emitter.predicate("IsNaN", codes)
    zero = emitter.const(0, codes)
    clipped = emitter.op("Clip", codes, emitter.const(-_LARGEST_CODE, codes), emitter.const(_LARGEST_CODE, codes))
    return [emitter.where(is_nan, zero, clipped), emitter.op("Squeeze", scale, emitter.ints(-1))]


def _smooth(emitter: Emitter, node: Node, x: str) -> str:
    """Multiply the input of a DynamicQuant by its smooth scales, if it has any."""
    smooth_scales = node.optional_input("smooth_scales")
    if smooth_scales is None:
        return x
    scales = emitter.get(smooth_scales, emitter.dtypes[x])
    if group_index := node.optional_input("group_index"):
        group_ends = emitter.int_vector(group_index)
        row_count = emitter.op("ReduceProd", emitter.shape(x, end=-1))
        groups = _group_of_each_row(emitter, group_ends, row_count)
        scales = emitter.reshape_to(emitter.op("Gather", scales, groups), emitter.shape(x))
    return emitter.op("Mul", x, scales)


@onnx_rule(ops.MoeGatingTopKSoftmax)
def _gating(emitter: Emitter, node: Node) -> list[str]:
    x = emitter.upcast(node.input("x"))
    shape = shape_of(node.input("x"))
    k = node.attrs["k"]
    probabilities = softmax(emitter, x, shape, [-1])
    weights, experts = top_k(emitter, probabilities, emitter.ints(k), axis=len(shape) - 1)
    if finished := node.optional_input("finished"):  # A finished row gets the number of experts as its expert.
        is_finished = emitter.op("Unsqueeze", emitter.get(finished), emitter.ints(-1))
        experts = emitter.where(is_finished, emitter.size(x, -1), experts)
    # The choices are numbered column by column: first each row's first choice, then each row's second, and so on.
    numbers = emitter.arange(emitter.op("ReduceProd", emitter.shape(weights)))
    row_indices = emitter.transpose_matrices(emitter.reshape(numbers, k, -1), 2)
    return [weights, experts, emitter.reshape_to(row_indices, emitter.shape(weights))]


@onnx_rule(ops.GroupedMatmulFinalizeRouting)
def _finalize_routing(emitter: Emitter, node: Node) -> str:
    """Multiply every row by every expert, keep each row's own product, and add that to its row of the output."""
    weights_shape = node.input("w").type.shape
    if weights_shape is None or not dims.is_static(weights_shape[0]):
        raise Unsupported("the number of experts must be fixed")
    expert_count = int(weights_shape[0])
    x = emitter.get(node.input("x"), dtypes.INT32)
    weights = emitter.get(node.input("w"), dtypes.INT32)
    if node.attrs["transpose_x"]:
        x = emitter.transpose_matrices(x, 2)
    if node.attrs["transpose_w"]:
        weights = emitter.transpose_matrices(weights, 3)
    row_count = emitter.size(x, 0)
    column_count = emitter.size(weights, 2)

    experts = _expert_of_each_row(emitter, node, row_count)
    products = emitter.full(0, dtypes.FP32, emitter.concat(row_count, column_count))
    for expert in range(expert_count):
        own_weights = emitter.op("Gather", weights, emitter.const(expert, dtypes.INT64))
        product = _rescale(emitter, node, emitter.cast(emitter.op("MatMul", x, own_weights), dtypes.FP32), expert)
        products = emitter.where(emitter.predicate("Equal", experts, emitter.ints(expert)), product, products)

    y = _initial_output(emitter, node, row_count, column_count)
    row_index = node.optional_input("row_index")
    targets = emitter.reshape(emitter.int_vector(row_index) if row_index else emitter.arange(row_count), -1, 1)
    # A row that lies past the last group has a product of 0, and its index may be anything.
    has_expert = emitter.predicate("Less", experts, emitter.ints(expert_count))
    targets = emitter.where(has_expert, targets, emitter.ints(0))
    targets = emitter.op("Expand", targets, emitter.shape(products))
    return emitter.op("ScatterElements", y, targets, products, axis=0, reduction="add")


def _expert_of_each_row(emitter: Emitter, node: Node, row_count: str) -> str:
    """Return the index of each row's expert, as a column."""
    group_list = node.optional_input("group_list")
    group_ends = emitter.int_vector(group_list) if group_list else row_count
    if node.attrs["group_list_type"] == 1:  # The list holds the size of each group.
        group_ends = emitter.op("CumSum", group_ends, emitter.const(0, group_ends))
    return emitter.reshape(_group_of_each_row(emitter, group_ends, row_count), -1, 1)


def _rescale(emitter: Emitter, node: Node, product: str, expert: int) -> str:
    """Return (product * scale * pertoken_scale + bias) * logit, leaving out the inputs that are absent."""

    def for_expert(x: str) -> str:
        return emitter.op("Gather", x, emitter.ints(expert))

    def for_each_row(x: str) -> str:
        return emitter.reshape(x, -1, 1)

    steps = [
        ("Mul", "scale", for_expert),
        ("Mul", "pertoken_scale", for_each_row),
        ("Add", "bias", for_expert),
        ("Mul", "logit", for_each_row),
    ]
    for op_type, port, arrange in steps:
        if operand := node.optional_input(port):
            product = emitter.op(op_type, product, arrange(emitter.get(operand, dtypes.FP32)))
    return product


def _initial_output(emitter: Emitter, node: Node, row_count: str, column_count: str) -> str:
    """Return zeros in the shape of the output, with the shared experts' weighted result in its rows."""
    if node.attrs["output_bs"]:
        row_count = emitter.ints(node.attrs["output_bs"])
    zeros = emitter.full(0, dtypes.FP32, emitter.concat(row_count, column_count))
    shared_input = node.optional_input("shared_input")
    if shared_input is None:
        return zeros
    shared = emitter.op(
        "Mul", emitter.get(shared_input, dtypes.FP32), emitter.const(node.attrs["shared_input_weight"], zeros)
    )
    rows = emitter.op("Add", emitter.arange(emitter.size(shared, 0)), emitter.ints(node.attrs["shared_input_offset"]))
    return emitter.op("ScatterND", zeros, emitter.reshape(rows, -1, 1), shared)

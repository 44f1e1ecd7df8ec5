"""Following a gathered value back to its all-gather, so that its partial gradient can be reduce-scattered."""

from graphsdk import ops
from graphsdk.builder import TensorHolder, draft_of
from graphsdk.ir import Node, Value, dims
from graphsdk.ops.rules.gradients import Call
from graphsdk.ops.rules.tensors import shape_of
from graphsdk.transforms.blocks import blocks_along_rows


def gather_behind(value: Value) -> Node | None:
    """Return the node that gathered a value, perhaps then reshaped or with its blocks along another dimension."""
    while (earlier := _before_arranging(value)) is not None:
        value = earlier
    if value.node.gathers_x1:
        return value.node if value == value.node.outputs[1] else None
    collective = value.node.traits.collective
    return value.node if collective is not None and collective.gathers else None


def gathered_x1(call: Call, *, needs_elements: bool) -> TensorHolder:
    """Return what a product that gathers x1 multiplied by x2, or a tensor of that type if no element is needed."""
    node, x1 = call.node, call.inputs["x1"]
    if node.attrs["is_gather_out"]:
        return call.draft.tensor(node.outputs[1])
    if needs_elements:
        return ops.HcomAllGather(x1, node.attrs["rank_size"], node.attrs["group"])
    return ops.ConcatV2([x1] * node.attrs["rank_size"], 0)  # An all-gather would stay even if nothing read it.


def one_step_back(value: Value, dy: TensorHolder) -> tuple[Value, TensorHolder]:
    """Given such an arranged value and a gradient of it, return the value that it was made from, and that one's."""
    node, earlier = value.node, _before_arranging(value)
    assert earlier is not None
    if node.traits.joins_along is None:
        return earlier, ops.Reshape(dy, shape_of(draft_of(dy).tensor(earlier)))
    (dim,) = node.static_ints(node.traits.joins_along)
    return earlier, blocks_along_rows(dy, dim % len(node.type.shape or ()), len(node.input_list("x")))


def _before_arranging(value: Value) -> Value | None:
    """Return the value that this one is a reshape of, or whose blocks of rows it joins along some dimension."""
    node = value.node
    if node.traits.reshapes:
        return node.input("x")
    port = node.traits.joins_along
    if port is None or node.type.shape is None or node.input(port).type.ints is None:
        return None
    blocks = list(node.input_list("x"))
    split = blocks[0].node
    if split.traits.cuts_along is None or split.input(split.traits.cuts_along).type.ints != (0,):
        return None
    are_equal = (
        len({block.type.shape for block in blocks}) == 1 and dims.UNKNOWN not in (blocks[0].type.shape or ())[:1]
    )
    return split.input("x") if are_equal and blocks == split.outputs else None

"""Control flow."""

from collections.abc import Sequence

from graphsdk.builder import specialize
from graphsdk.builder.streams import with_new_streams
from graphsdk.errors import RuleError, require
from graphsdk.ir import Graph, Node, TensorType, dims
from graphsdk.ir.traits import Role
from graphsdk.ops.define import Auxiliary, OutputCount, Tensor, check_output_count, draft_among, emit_all, operator

MAX_NESTING = 8


def branches(node: Node) -> dict[str, Graph]:
    """Return the branches of an If by attribute name, with the shapes of this call. Any other node has none."""
    if not node.is_if:
        return {}
    types = [value.type for value in node.input_list("input")]
    return {name: _with_input_types(branch, types) for name, branch in node.subgraphs.items()}


def _with_input_types(branch: Graph, given: Sequence[TensorType]) -> Graph:
    require(len(branch.inputs) <= len(given), f"the branch {branch.name!r} takes {len(branch.inputs)} inputs")
    types = []
    for index, (node, operand) in enumerate(zip(branch.inputs, given, strict=False)):
        if operand.dtype is not node.type.dtype or dims.shapes_differ(operand.shape, node.type.shape):
            raise RuleError(f"input {index} is {operand}, but the branch {branch.name!r} declares {node.type}")
        types.append(_without_names(node.type) if operand.shape is None else operand)
    return specialize(branch, types)


def _without_names(type: TensorType) -> TensorType:
    """Forget a branch's names for its sizes, because the same name can stand for another size outside it."""
    if type.shape is None:
        return type
    return type.with_shape(tuple(dims.UNKNOWN if isinstance(size, str) else size for size in type.shape))


def _if_type(input: list[TensorType], then_branch: Graph, else_branch: Graph) -> list[TensorType]:
    for branch in (then_branch, else_branch):
        require(branch.depth < MAX_NESTING, f"branches nest at most {MAX_NESTING} deep")
        require(
            not any(node.is_variable for node in branch.nodes),
            f"the branch {branch.name!r} has a variable; pass its value in, and Assign the If's output",
        )
    then_outputs = _with_input_types(then_branch, input).outputs
    else_outputs = _with_input_types(else_branch, input).outputs
    require(
        len(then_outputs) == len(else_outputs), f"the branches have {len(then_outputs)} and {len(else_outputs)} outputs"
    )
    pairs = enumerate(zip(then_outputs, else_outputs, strict=True))
    return [_common_type(index, first.type, second.type) for index, (first, second) in pairs]


def _common_type(index: int, first: TensorType, second: TensorType) -> TensorType:
    require(
        first.dtype is second.dtype and not dims.shapes_differ(first.shape, second.shape),
        f"output {index} is {first} in one branch and {second} in the other; they must match",
    )
    if first.shape is None or second.shape is None:
        return first.with_shape(None)
    pairs = zip(first.shape, second.shape, strict=True)
    return first.with_shape(tuple(size if size == other else dims.UNKNOWN for size, other in pairs))


# It has no rules but its type rule. Each stage applies itself to the branches instead.
@operator(_if_type, role=Role.IF)
def If(
    cond: Auxiliary, input: Sequence[Auxiliary], output_num: OutputCount, then_branch: Graph, else_branch: Graph
) -> list[Tensor]:
    """Runs one of two graphs, and gives its outputs.

    Args:
        cond: A scalar is true if it is not zero. Any other tensor is true if it is not empty, whatever it holds.
        input: The list of tensors that the branches get, by the index of their inputs.
        output_num: The number of outputs that each branch has.
        then_branch: The graph that runs if the condition is true.
        else_branch: The graph that runs otherwise.
    """
    if isinstance(then_branch, Graph):
        check_output_count(output_num, len(then_branch.outputs), "that of the branches")
    draft = draft_among([cond, input])
    if draft is not None and isinstance(then_branch, Graph) and isinstance(else_branch, Graph):
        then_branch, else_branch = with_new_streams([then_branch, else_branch], draft)
    return emit_all(If, locals())

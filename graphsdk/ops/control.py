"""Control flow."""

from collections.abc import Sequence

from graphsdk.builder import specialize
from graphsdk.errors import RuleError, require
from graphsdk.ir import TensorType, dims
from graphsdk.ir.graph import Graph
from graphsdk.ops.define import Auxiliary, OutputCount, Tensor, builder_of, check_count, emit_all, operator
from graphsdk.ops.dropout import with_new_streams

MAX_NESTING = 8


def bind_branch(branch: Graph, given: Sequence[TensorType]) -> Graph:
    """The branch with what its caller knows of the inputs' shapes."""
    require(len(branch.inputs) <= len(given), f"the branch {branch.name!r} takes {len(branch.inputs)} inputs")
    types = []
    for index, (node, operand) in enumerate(zip(branch.inputs, given, strict=False)):
        if operand.dtype is not node.type.dtype or dims.shapes_differ(operand.shape, node.type.shape):
            raise RuleError(f"input {index} is {operand}, but the branch {branch.name!r} declares {node.type}")
        types.append(_without_names(node.type) if operand.shape is None else operand)
    return specialize(branch, types)


def _without_names(type: TensorType) -> TensorType:
    """A branch's names for its sizes are its own: the same name can stand for another size outside."""
    if type.shape is None:
        return type
    return type.with_shape(tuple(dims.UNKNOWN if isinstance(dim, str) else dim for dim in type.shape))


def _if(cond: TensorType, inputs: list[TensorType], *, then_branch: Graph, else_branch: Graph) -> list[TensorType]:
    for branch in (then_branch, else_branch):
        require(branch.depth < MAX_NESTING, f"branches nest at most {MAX_NESTING} deep")
        require(
            all(node.op.name != "Variable" for node in branch.nodes),
            f"the branch {branch.name!r} has a variable; pass its value in, and Assign the If's output",
        )
    first, second = (bind_branch(branch, inputs).outputs for branch in (then_branch, else_branch))
    require(len(first) == len(second), f"the branches have {len(first)} and {len(second)} outputs")
    results = []
    for index, (a, b) in enumerate((a.type, b.type) for a, b in zip(first, second, strict=True)):
        require(
            a.dtype is b.dtype and not dims.shapes_differ(a.shape, b.shape),
            f"output {index} is {a} in one branch and {b} in the other; they must match",
        )
        if a.shape is None or b.shape is None:
            results.append(a.with_shape(None))
        else:
            pairs = zip(a.shape, b.shape, strict=True)
            results.append(a.with_shape(tuple(x if x == y else dims.UNKNOWN for x, y in pairs)))
    return results


@operator(_if)
def If(
    cond: Auxiliary, input: Sequence[Auxiliary], output_num: OutputCount, then_branch: Graph, else_branch: Graph
) -> list[Tensor]:
    """Runs one of two graphs, whose input i is `input[i]`.

    A scalar condition is true if it is not zero. Any other is true if it is not empty, whatever it holds.
    """
    if isinstance(then_branch, Graph):
        check_count(If, output_num, len(then_branch.outputs), "that of the branches")
    builder = builder_of([cond, input])
    if builder is not None and isinstance(then_branch, Graph) and isinstance(else_branch, Graph):
        then_branch, else_branch = with_new_streams([then_branch, else_branch], builder)
    return emit_all(If, locals())

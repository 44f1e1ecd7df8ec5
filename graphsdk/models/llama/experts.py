"""The routed experts of a mixture: their stacked matrices, and the nodes that send each token through its own."""

from collections.abc import Callable
from typing import NamedTuple

from graphsdk import ops
from graphsdk.errors import ModelError
from graphsdk.ir import Weight
from graphsdk.ir.weights.stacked import Stacked
from graphsdk.models.decoder import Decoder, Tensor
from graphsdk.models.precision import converted

_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_MIXTRAL_PROJECTIONS = ("w1", "w3", "w2")


class ExpertMatrices(NamedTuple):
    """The matrices of all experts of a layer, each as [experts, outputs, inputs]."""

    gate: Tensor
    up: Tensor
    down: Tensor


class ExpertChoice(NamedTuple):
    """A router's result. Both tensors are [tokens, choices], and a row depends only on its own token."""

    experts: Tensor
    weights: Tensor


def expert_matrices(model: Decoder, name: str, *, count: int, width: int, inner_width: int) -> ExpertMatrices:
    """Add the matrices of `count` experts. Their names are the same however the checkpoint stores them."""
    checkpoint = model.checkpoint
    if blocks := model.options.precision.blocks:
        raise ModelError(
            f"{checkpoint.name}: the matrices of {name} cannot be {blocks}, because a product with experts takes no "
            "block format; use the dtype bf16, fp16 or fp32"
        )
    stored_names = _MIXTRAL_PROJECTIONS if checkpoint.config["model_type"] == "mixtral" else _PROJECTIONS
    gate_name, up_name, down_name = stored_names
    if any(checkpoint.find(f"{name}.0.{stored_name}.weight") for stored_name in stored_names):
        gate = _stack(model, name, gate_name, count, (inner_width, width))
        up = _stack(model, name, up_name, count, (inner_width, width))
        down = _stack(model, name, down_name, count, (width, inner_width))
    else:
        gate_and_up = checkpoint.tensor(f"{name}.gate_up_proj", (count, 2 * inner_width, width))
        gate = gate_and_up.part(1, 0, inner_width)
        up = gate_and_up.part(1, inner_width, 2 * inner_width)
        down = checkpoint.tensor(f"{name}.down_proj", (count, width, inner_width))
    named = zip(_PROJECTIONS, (gate, up, down), strict=True)
    return ExpertMatrices(*(model.parameter(f"{name}.{own}.weight", weight) for own, weight in named))


def _stack(model: Decoder, name: str, projection: str, count: int, shape: tuple[int, int]) -> Weight:
    names = (f"{name}.{expert}.{projection}.weight" for expert in range(count))
    # Each entry is converted, because converting the stack would read it.
    return Stacked([converted(model.checkpoint.tensor(own, shape), model.dtype, own) for own in names])


def routed_experts(
    hidden: Tensor,
    route: Callable[[Tensor], ExpertChoice],
    matrices: ExpertMatrices,
    activate: Callable[[Tensor], Tensor],
) -> Tensor:
    """Return the weighted sum of each token's experts. `hidden` and the result are [batch, length, width].

    `route` is given the tokens as [tokens, width]. Sharding finds the experts by the form of these nodes, so keep it.
    """
    assert hidden.shape and matrices.gate.shape
    batch_size, _, width = hidden.shape
    x = ops.Reshape(hidden, [-1, width])
    experts, weights = route(x)
    assert experts.shape
    choices = int(experts.shape[1])

    # Each token is copied once for each of its choices, and the copies for one expert lie together.
    flat = ops.Reshape(experts, [-1])
    _, order = ops.Sort(flat)
    rows = ops.GatherV2(x, ops.FloorDiv(order, choices), 0)
    counts = ops.UnsortedSegmentSum(ops.Fill(ops.Shape(flat), 1), flat, int(matrices.gate.shape[0]))

    def product(inputs: Tensor, stacked: Tensor) -> Tensor:
        (outputs,) = ops.GroupedMatmul(
            [inputs], [stacked], group_list=counts, group_list_type=1, group_type=0, split_item=3, transpose_weight=True
        )
        return outputs

    y = product(activate(product(rows, matrices.gate)) * product(rows, matrices.up), matrices.down)
    _, places = ops.Sort(order)
    by_token = ops.Reshape(ops.GatherV2(y, places, 0), [-1, choices, width])
    mixed = ops.ReduceSum(by_token * ops.Unsqueeze(weights, axes=[2]), [1])
    return ops.Reshape(mixed, [batch_size, -1, width])

"""One training step: gradients, the loss scale, clipping, and the optimiser."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from graphsdk import ops
from graphsdk.builder import draft_of, node_of, with_provenance
from graphsdk.errors import require
from graphsdk.ir import dtypes
from graphsdk.ir.node import WORLD_GROUP
from graphsdk.ops.define import explaining_misuse
from graphsdk.ops.rules.tensors import as_dtype, at_least_fp32, sum_all
from graphsdk.training.optimizers import Optimizer, Tensor, Trained, Update, check_range
from graphsdk.transforms.grad.differentiation import Differentiation, Groups
from graphsdk.transforms.grad.mesh import Axes

_SCALE_LIMITS = (2.0**-24, 2.0**64)  # From 0 or inf it could never recover.


@dataclasses.dataclass(frozen=True)
class LossScale:
    """A factor on the loss that keeps small fp16 gradients from vanishing. It adapts as torch's GradScaler does."""

    initial: float = 65536.0
    _: dataclasses.KW_ONLY
    growth: float = 2.0
    backoff: float = 0.5
    interval: int = 2000

    def __post_init__(self) -> None:
        check_range("initial", self.initial, *_SCALE_LIMITS)
        check_range("growth", self.growth, 1)
        check_range("backoff", self.backoff, 0, 1, above=True)
        check_range("interval", self.interval, 1)


class Step(NamedTuple):
    """Tensors that a graph may give as outputs. The update happens whether or not it does."""

    gradients: list[Tensor]  # as the optimiser gets them
    grad_norm: Tensor | None  # before clipping by norm; only with clip_norm or a loss scale
    skipped: Tensor | None  # only with a loss scale, as is the next
    loss_scale: Tensor | None


@explaining_misuse
def minimize(
    loss: Tensor,
    optimizer: Optimizer,
    variables: Sequence[Tensor] | None = None,
    *,
    clip_value: float | None = None,
    clip_norm: float | None = None,
    loss_scale: LossScale | None = None,
    no_decay: Sequence[Tensor] = (),
    sum_over: Groups = (),
    name: str = "optimizer",
) -> Step:
    """Make each run of the graph a step that lowers the sum of the loss's elements.

    `variables` are by default the float variables that the loss depends on and that nothing assigns. One that no
    gradient reaches, as behind StopGradient, is left as it is. Gradients are clipped by value first, then by their
    joint norm. `sum_over` is that of `grad`.
    """
    require(isinstance(optimizer, Optimizer), f"optimizer must be an SGD, Adam or AdamW; got {optimizer!r:.60}")
    require(loss_scale is None or isinstance(loss_scale, LossScale), "loss_scale must be a training.LossScale")
    for limit_name, limit in (("clip_value", clip_value), ("clip_norm", clip_norm)):
        if limit is not None:
            check_range(limit_name, limit, 0, above=True)
    trained = _trained(loss, variables)
    require(isinstance(no_decay, list | tuple), "no_decay must be a list of variables")
    spared = {node_of(draft_of(loss).check_own(x)) for x in no_decay}
    differentiation = Differentiation(loss, trained, sum_over)
    scale = norm = is_taken = None
    if loss_scale is not None:
        with with_provenance(update_of=name):
            scale = draft_of(loss).variable(float(loss_scale.initial), name=f"{name}/loss_scale", replicated=True)
    grads = differentiation.gradients(scale)
    with with_provenance(update_of=name):
        if loss_scale is not None and scale is not None:
            grads = [grad / scale for grad in grads]
            norm = _norm(grads, differentiation)
            is_taken = norm < math.inf  # nor NaN
            _adapt(scale, is_taken, loss_scale, name)
        if clip_value is not None:
            grads = [ops.Minimum(ops.Maximum(grad, -clip_value), clip_value) for grad in grads]
        if clip_norm is not None:
            norm = _norm(grads, differentiation) if norm is None or clip_value is not None else norm
            factor = ops.Minimum(clip_norm / (norm + 1e-6), 1)
            grads = [as_dtype(grad * factor, grad.data_type) for grad in grads]
        update = Update(trained, is_taken, name)
        grads = [update.unless_skipped(grad, 0) for grad in grads]
        entries = [
            Trained(x, grad, is_decayed=node_of(x) not in spared, is_frozen=not differentiation.has_gradient(x))
            for x, grad in zip(trained, grads, strict=True)
        ]
        optimizer.apply(update, entries)
        return Step(grads, norm, None if is_taken is None else ops.LogicalNot(is_taken), scale)


def _trained(loss: Tensor, variables: Sequence[Tensor] | None) -> list[Tensor]:
    if variables is None:
        nodes, draft = Differentiation(loss, [], ()).nodes, draft_of(loss)
        assigned = {node.operands[0].node for node in draft.nodes if node.is_assign}
        found = (node for node in nodes if node.is_variable and node not in assigned)
        variables = [draft.tensor(node.outputs[0]) for node in found if node.type.dtype in dtypes.FLOATS]
    require(isinstance(variables, list | tuple), f"variables must be a list; got {variables!r:.60}")
    require(variables, "there is nothing to train; make the weights with create_variable")
    for x in variables:
        require(isinstance(x, Tensor) and node_of(x).is_variable, f"{x!r:.60} is not from create_variable")
        require(
            x.data_type not in dtypes.HALVES,
            f"small updates would vanish in {node_of(x).label}, which is {x.data_type}; "
            "keep it in float32, and Cast it where it is used",
        )
    require(len({node_of(x) for x in variables}) == len(variables), "variables holds one of them twice")
    return list(variables)


def _norm(grads: Sequence[Tensor], differentiation: Differentiation) -> Tensor:
    """That of the single-device program's gradients, in which a replicated variable counts once."""
    mesh, squares = differentiation.mesh, dict[Axes, list[Tensor]]()
    for x, grad in zip(differentiation.xs, grads, strict=True):
        squares.setdefault(differentiation.shared_axes(x), []).append(sum_all(at_least_fp32(grad) * grad))
    first, *rest = (mesh.share(sum(own[1:], own[0]), axes) for axes, own in squares.items())
    if differentiation.exchanges:  # The stages of a pipeline each have some of the variables.
        return ops.Sqrt(ops.HcomAllReduce(sum(rest, first), "sum", WORLD_GROUP))
    return ops.Sqrt(mesh.sum(sum(rest, first), mesh.axes))


def _adapt(scale: Tensor, is_taken: Tensor, settings: LossScale, name: str) -> None:
    clean = draft_of(scale).variable(0, name=f"{name}/clean_steps", replicated=True)
    count = ops.SelectV2(is_taken, clean + 1, 0)
    grows = count >= int(settings.interval)
    changed = ops.SelectV2(is_taken, ops.SelectV2(grows, scale * settings.growth, scale), scale * settings.backoff)
    ops.Assign(scale, ops.Minimum(ops.Maximum(changed, _SCALE_LIMITS[0]), _SCALE_LIMITS[1]))
    ops.Assign(clean, ops.SelectV2(grows, 0, count))

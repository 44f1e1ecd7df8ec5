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
from graphsdk.training.optimizers import Optimizer, Tensor, TrainedVariable, UpdateContext, add_updates, check_range
from graphsdk.transforms.grad.differentiation import Differentiation, Groups, Through
from graphsdk.transforms.grad.mesh import Axes

_SCALE_LIMITS = (2.0**-24, 2.0**64)  # From 0 or inf it could never recover.


@dataclasses.dataclass(frozen=True)
class LossScale:
    """A factor on the loss that keeps small fp16 gradients from vanishing. It adapts as torch's GradScaler does.

    If a gradient on any rank is inf or NaN, all ranks skip the step.

    Args:
        initial: The first value of the factor.
        growth: What the factor is multiplied by after `interval` steps in a row that were not skipped.
        backoff: What the factor is multiplied by in a step that is skipped.
        interval: The number of steps after which the factor grows.

    Raises:
        ConfigError: A setting is outside its range.
    """

    initial: float = 65536.0
    _: dataclasses.KW_ONLY
    growth: float = 2.0
    backoff: float = 0.5
    interval: int = 2000

    def __post_init__(self) -> None:
        check_range("initial", self.initial, *_SCALE_LIMITS)
        check_range("growth", self.growth, 1)
        check_range("backoff", self.backoff, 0, 1, exclude_low=True)
        check_range("interval", self.interval, 1)


class Step(NamedTuple):
    """What `minimize` returns: tensors that a graph may give as outputs. The update happens whether or not it does.

    Args:
        gradients: The gradient of each trained variable, after unscaling and clipping. It is in at least fp32.
        grad_norm: The joint norm of the gradients before clipping by norm. It is None without `clip_norm` or a loss
            scale.
        skipped: Whether this step was skipped because a gradient overflowed. It is None without a loss scale.
        loss_scale: The factor that this step used. It is None without a loss scale.
    """

    gradients: list[Tensor]
    grad_norm: Tensor | None
    skipped: Tensor | None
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
    master_weights: bool = False,
    no_decay: Sequence[Tensor] = (),
    sum_over: Groups = (),
    through: Through = None,
    name: str = "optimizer",
) -> Step:
    """Make each run of the graph a step that lowers the sum of the loss's elements.

    Args:
        loss: A float tensor. With several ranks it must be the same on all of them, unless `sum_over` is given.
        optimizer: An SGD, Adam or AdamW.
        variables: The variables to train. The default is the float variables that the loss depends on and that
            nothing assigns. One that no gradient reaches, as behind StopGradient, is left as it is.
        clip_value: The limit on the size of each element of a gradient. It is applied before `clip_norm`.
        clip_norm: The limit on the joint norm of all gradients, over all ranks.
        loss_scale: A LossScale, for training in fp16.
        master_weights: Whether variables in fp16 or bf16 may be trained. Each then gets an fp32 copy, named
            `<variable>/master`, which the optimiser updates and which is rounded into the variable in each step.
        no_decay: The variables to which weight decay does not apply.
        sum_over: The groups over whose ranks the losses are summed, as in `graphsdk.grad`.
        through: In a pipeline, the sends and receives that gradients travel back along, as in `graphsdk.grad`.
        name: The prefix in the names of the optimiser's scalar state.

    Returns:
        A Step with the gradients, their norm, and the state of the loss scale.

    Raises:
        GraphError: There is nothing to train, a variable is in half precision and `master_weights` is not set, or the
            loss has no gradient.
        ConfigError: A limit is not a positive number.
    """
    require(isinstance(optimizer, Optimizer), f"optimizer must be an SGD, Adam or AdamW; got {optimizer!r:.60}")
    require(loss_scale is None or isinstance(loss_scale, LossScale), "loss_scale must be a training.LossScale")
    for limit_name, limit in (("clip_value", clip_value), ("clip_norm", clip_norm)):
        if limit is not None:
            check_range(limit_name, limit, 0, exclude_low=True)
    trained = _checked_variables(_default_variables(loss, sum_over, through) if variables is None else variables)
    require(isinstance(master_weights, bool), f"master_weights must be True or False; got {master_weights!r:.60}")
    if not master_weights:
        _refuse_half_precision(trained)
    require(isinstance(no_decay, list | tuple), "no_decay must be a list of variables")
    draft = draft_of(loss)
    undecayed = {node_of(draft.check_own(variable)) for variable in no_decay}
    differentiation = Differentiation(loss, trained, sum_over, through)
    scale = None
    if loss_scale is not None:
        with with_provenance(update_of=name):
            scale = draft.variable(float(loss_scale.initial), name=f"{name}/loss_scale", replicated=True)
    grads = differentiation.gradients(scale)

    with with_provenance(update_of=name):
        grads = [at_least_fp32(grad) for grad in grads]  # Unscaling in fp16 would lose what the scale has saved.
        norm = None
        is_taken = None
        if loss_scale is not None and scale is not None:
            grads = [grad / scale for grad in grads]
            norm = _joint_norm(grads, differentiation)
            is_taken = norm < math.inf  # This is false for NaN too.
            _update_loss_scale(scale, is_taken, loss_scale, name)
        if clip_value is not None:
            grads = [ops.Minimum(ops.Maximum(grad, -clip_value), clip_value) for grad in grads]
        if clip_norm is not None:
            if norm is None or clip_value is not None:
                norm = _joint_norm(grads, differentiation)
            factor = ops.Minimum(clip_norm / (norm + 1e-6), 1)
            grads = [as_dtype(grad * factor, grad.data_type) for grad in grads]
        update = UpdateContext(trained, is_taken, name)
        grads = [update.unless_skipped(grad, 0) for grad in grads]
        entries = [
            TrainedVariable(
                variable,
                grad,
                is_decayed=node_of(variable) not in undecayed,
                is_frozen=not differentiation.has_gradient(variable),
            )
            for variable, grad in zip(trained, grads, strict=True)
        ]
        add_updates(optimizer, update, entries)
        skipped = None if is_taken is None else ops.LogicalNot(is_taken)
        return Step(gradients=grads, grad_norm=norm, skipped=skipped, loss_scale=scale)


def _default_variables(loss: Tensor, sum_over: Groups, through: Through) -> list[Tensor]:
    """Return the float variables that the loss depends on and that nothing assigns."""
    dependencies = Differentiation(loss, [], sum_over, through).nodes
    draft = draft_of(loss)
    assigned = {node.input("ref").node for node in draft.nodes if node.is_assign}
    unassigned = (node for node in dependencies if node.is_variable and node not in assigned)
    return [draft.tensor(node.outputs[0]) for node in unassigned if node.type.dtype in dtypes.FLOATS]


def _checked_variables(variables: Sequence[Tensor]) -> list[Tensor]:
    require(isinstance(variables, list | tuple), f"variables must be a list; got {variables!r:.60}")
    require(variables, "there is nothing to train; make the weights with create_variable, or inline with trainable=")
    for variable in variables:
        is_variable = isinstance(variable, Tensor) and node_of(variable).is_variable
        require(is_variable, f"{variable!r:.60} is not from create_variable")
    require(len(set(map(node_of, variables))) == len(variables), "variables holds one of them twice")
    return list(variables)


def _refuse_half_precision(variables: Sequence[Tensor]) -> None:
    for variable in variables:
        require(
            variable.data_type not in dtypes.HALVES,
            f"small updates would vanish in {node_of(variable).label}, which is {variable.data_type}; "
            "pass master_weights=True, or keep it in float32, and Cast it where it is used",
        )


def _joint_norm(grads: Sequence[Tensor], differentiation: Differentiation) -> Tensor:
    """Return the norm of the single-device program's gradients, in which a replicated variable counts once."""
    mesh = differentiation.mesh
    squares_by_axes: dict[Axes, list[Tensor]] = {}
    for variable, grad in zip(differentiation.xs, grads, strict=True):
        squares = squares_by_axes.setdefault(differentiation.shared_axes(variable), [])
        squares.append(sum_all(grad * grad))
    own_total = _total([mesh.share(_total(squares), axes) for axes, squares in squares_by_axes.items()])
    if differentiation.is_pipeline:  # The stages of a pipeline each have some of the variables.
        return ops.Sqrt(ops.HcomAllReduce(own_total, "sum", WORLD_GROUP))
    return ops.Sqrt(mesh.sum(own_total, mesh.axes))


def _total(terms: Sequence[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


def _update_loss_scale(scale: Tensor, is_taken: Tensor, settings: LossScale, name: str) -> None:
    """Add the nodes that lower the scale after a skipped step, and raise it after enough steps that were taken."""
    clean_steps = draft_of(scale).variable(0, name=f"{name}/clean_steps", replicated=True)
    count = ops.SelectV2(is_taken, clean_steps + 1, 0)
    grows = count >= int(settings.interval)
    if_taken = ops.SelectV2(grows, scale * settings.growth, scale)
    next_scale = ops.SelectV2(is_taken, if_taken, scale * settings.backoff)
    smallest, largest = _SCALE_LIMITS
    ops.Assign(scale, ops.Minimum(ops.Maximum(next_scale, smallest), largest))
    ops.Assign(clean_steps, ops.SelectV2(grows, 0, count))

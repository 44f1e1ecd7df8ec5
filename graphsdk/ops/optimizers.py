"""Optimiser steps. Each adds its node, and an Assign for each of var, m and v.

Both set m = beta1 m + (1 - beta1) grad and v = beta2 v + (1 - beta2) grad^2. Neither advances beta1_power or
beta2_power, which `graphsdk.training` does. If nothing reads the results, the variables are updated in place once all
the rest of the run has succeeded.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from graphsdk import ops
from graphsdk.builder import control_dependency_scope, node_of
from graphsdk.errors import require
from graphsdk.ir import Node, OpDef, TensorType, dtypes
from graphsdk.ir.node import variable_of
from graphsdk.ops.define import Operand, Tensor, emit_all, operator
from graphsdk.ops.rules import checks
from graphsdk.ops.rules.labels import every_dimension
from graphsdk.ops.rules.tensors import at_least_fp32

# The scalar inputs of each operator, in the order of its ports.
ADAM_SCALARS = ("beta1_power", "beta2_power", "lr", "beta1", "beta2", "epsilon")
ADAM_W_SCALARS = ("beta1_power", "beta2_power", "lr", "weight_decay", "beta1", "beta2", "epsilon")
STATE_PORTS = ("var", "m", "v")

_STEP: Mapping[str, Any] = {"optimizer_step": True, "no_gradient": "use the variables' values from before the step"}


class AdamOutput(NamedTuple):
    ref_var: Tensor
    ref_m: Tensor
    ref_v: Tensor


def scalar_ports(node: Node) -> tuple[str, ...]:
    """Return the ports of an optimiser step's scalar inputs."""
    return tuple(port for port in ADAM_W_SCALARS if port in node.op.port_numbers)


def _step_type(
    var: TensorType, m: TensorType, v: TensorType, grad: TensorType, inputs: Mapping[str, Any]
) -> list[TensorType]:
    scalars = {port: inputs[port] for port in ADAM_W_SCALARS if port in inputs}
    checks.check_dtype(dtypes.FLOATS, var=var, **scalars)
    checks.check_same_dtype(var, m=m, v=v, grad=grad)
    checks.check_shape(var.shape, m=m, v=v, grad=grad)
    checks.check_scalar(**scalars)
    return [var, var, var]


def _add_step_and_assigns(op: OpDef, arguments: Mapping[str, Any]) -> AdamOutput:
    var, m, v = (arguments[port] for port in STATE_PORTS)
    variables = {variable_of(node_of(x)) for x in (var, m, v) if isinstance(x, Tensor)}
    require(
        len(variables) == 3 and all(node.is_variable for node in variables),
        "var, m and v must be three variables, from create_variable",
    )
    new_var, new_m, new_v = emit_all(op, arguments)
    moments = ops.Assign(m, new_m), ops.Assign(v, new_v)
    with control_dependency_scope(moments):  # Whatever waits for var waits for all three.
        return AdamOutput(ops.Assign(var, new_var), *moments)


def _in_fp32(inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the connected inputs in fp32 or better, with the scalars' dimensions of size 1 removed."""
    tensors = {port: at_least_fp32(x) for port, x in inputs.items() if x is not None}
    return {port: ops.Reshape(x, []) if port in ADAM_W_SCALARS else x for port, x in tensors.items()}


def _next_moments(given: Mapping[str, Tensor], grad: Tensor) -> tuple[Tensor, Tensor]:
    beta1, beta2 = given["beta1"], given["beta2"]
    return beta1 * given["m"] + (1 - beta1) * grad, beta2 * given["v"] + (1 - beta2) * grad * grad


@operator(_step_type, **_STEP)
def ApplyAdam(
    var: Operand,
    m: Operand,
    v: Operand,
    beta1_power: Operand,
    beta2_power: Operand,
    lr: Operand,
    beta1: Operand,
    beta2: Operand,
    epsilon: Operand,
    grad: Operand,
    *,
    use_locking: bool = False,
    use_nesterov: bool = False,
) -> Tensor:
    """Takes a step of Adam as TensorFlow defines it, and gives the new var.

    It subtracts lr sqrt(1 - beta2_power) / (1 - beta1_power) * m / (sqrt(v) + epsilon) from var. In step t, the powers
    are beta1^t and beta2^t. torch puts epsilon in another place.

    Args:
        use_locking: It changes nothing, because a rank runs one node at a time.
        use_nesterov: It puts beta1 m + (1 - beta1) grad in place of m.
    """
    return _add_step_and_assigns(ApplyAdam, locals()).ref_var


ApplyAdam.sharding(every_dimension)


@ApplyAdam.decomposition
def _adam_decomposition(inputs: Mapping[str, Any], use_nesterov: bool) -> AdamOutput:
    given = _in_fp32(inputs)
    beta1, grad = given["beta1"], given["grad"]
    m, v = _next_moments(given, grad)
    direction = beta1 * m + (1 - beta1) * grad if use_nesterov else m
    rate = given["lr"] * ops.Sqrt(1 - given["beta2_power"]) / (1 - given["beta1_power"])
    return AdamOutput(given["var"] - rate * direction / (ops.Sqrt(v) + given["epsilon"]), m, v)


def _adam_w_type(
    var: TensorType, m: TensorType, v: TensorType, grad: TensorType, inputs: Mapping[str, Any], amsgrad: bool
) -> list[TensorType]:
    require(not amsgrad, "amsgrad=True is not implemented")
    checks.check_absent("is for amsgrad, which is not implemented", max_grad_norm=inputs["max_grad_norm"])
    return _step_type(var, m, v, grad, inputs)


@operator(_adam_w_type, **_STEP)
def ApplyAdamW(
    var: Operand,
    m: Operand,
    v: Operand,
    beta1_power: Operand,
    beta2_power: Operand,
    lr: Operand,
    weight_decay: Operand,
    beta1: Operand,
    beta2: Operand,
    epsilon: Operand,
    grad: Operand,
    max_grad_norm: Operand | None = None,
    *,
    amsgrad: bool = False,
    maximize: bool = False,
) -> AdamOutput:
    """Takes a step of AdamW as torch defines it, and gives the new var, m and v.

    With p1 = beta1_power * beta1 and p2 = beta2_power * beta2, it sets
    var = var (1 - lr weight_decay) - lr / (1 - p1) * m / (sqrt(v / (1 - p2)) + epsilon). In step t, the powers are
    beta1^(t-1) and beta2^(t-1), so they are 1 in the first step.

    Args:
        amsgrad: It is not implemented, and neither is its input `max_grad_norm`.
        maximize: It negates grad first.
    """
    return _add_step_and_assigns(ApplyAdamW, locals())


ApplyAdamW.sharding(every_dimension)


@ApplyAdamW.decomposition
def _adam_w_decomposition(inputs: Mapping[str, Any], maximize: bool) -> AdamOutput:
    given = _in_fp32(inputs)
    m, v = _next_moments(given, -given["grad"] if maximize else given["grad"])
    root = ops.Sqrt(v / (1 - given["beta2_power"] * given["beta2"])) + given["epsilon"]
    decayed = given["var"] * (1 - given["lr"] * given["weight_decay"])
    return AdamOutput(decayed - given["lr"] / (1 - given["beta1_power"] * given["beta1"]) * m / root, m, v)

"""Optimiser steps. Each adds its node, and an Assign for each of var, m and v.

With p1 and p2 the powers, both set m = beta1 m + (1 - beta1) g and v = beta2 v + (1 - beta2) g^2. Neither advances
the powers; `graphsdk.training` does. If nothing reads the results, the variables are updated in place once all the
rest of the run has succeeded.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from graphsdk.builder import control_dependency_scope
from graphsdk.builder.builder import variable_of
from graphsdk.errors import require
from graphsdk.ir import TensorType, dtypes
from graphsdk.ops import rules
from graphsdk.ops.define import Operand, Tensor, emit_all, operator
from graphsdk.ops.state import Assign

ADAMS = ("ApplyAdam", "ApplyAdamW")
ADAM_SCALARS = ("beta1_power", "beta2_power", "lr", "beta1", "beta2", "epsilon")
ADAM_W_SCALARS = (*ADAM_SCALARS[:3], "weight_decay", *ADAM_SCALARS[3:])


class AdamOutput(NamedTuple):
    ref_var: Tensor
    ref_m: Tensor
    ref_v: Tensor


def _step(var: TensorType, m: TensorType, v: TensorType, grad: TensorType, **scalars: TensorType) -> list[TensorType]:
    rules.check_dtype(dtypes.FLOATS, var=var, **scalars)
    rules.check_dtype(frozenset({var.dtype}), m=m, v=v, grad=grad)
    rules.check_shape(var.shape, m=m, v=v, grad=grad)
    rules.check_scalar(**scalars)
    return [var] * 3


def _adam(var: TensorType, m: TensorType, v: TensorType, *others: TensorType, **_: Any) -> list[TensorType]:
    return _step(var, m, v, others[-1], **dict(zip(ADAM_SCALARS, others, strict=False)))


def _adam_w(var: TensorType, m: TensorType, v: TensorType, *others: Any, amsgrad: bool, **_: Any) -> list[TensorType]:
    require(not amsgrad, "amsgrad=True is not implemented")
    rules.refuse("is for amsgrad, which is not implemented", max_grad_norm=others[-1])
    return _step(var, m, v, others[-2], **dict(zip(ADAM_W_SCALARS, others, strict=False)))


def _assigned(function: Callable[..., Any], arguments: Mapping[str, Any]) -> AdamOutput:
    state = [arguments[name] for name in ("var", "m", "v")]
    variables = {variable_of(x._node) for x in state if isinstance(x, Tensor)}
    require(
        len(variables) == 3 and all(node.op.name == "Variable" for node in variables),
        "var, m and v must be three variables, from create_variable",
    )
    var, m, v = emit_all(function, arguments)
    moments = Assign(state[1], m), Assign(state[2], v)
    with control_dependency_scope(moments):  # Whatever waits for var waits for all three.
        return AdamOutput(Assign(state[0], var), *moments)


@operator(_adam)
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
    """var -= lr sqrt(1 - p2) / (1 - p1) * m / (sqrt(v) + epsilon), where p = beta^t. Gives the new var.

    Epsilon sits as in TensorFlow, not as in torch. Nesterov puts beta1 m + (1 - beta1) g in place of m.
    """
    return _assigned(ApplyAdam, locals()).ref_var


@operator(_adam_w)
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
    """torch's AdamW, where p = beta^(t-1) is 1 in the first step. `maximize` negates grad first.

    var = var (1 - lr weight_decay) - lr / (1 - p1 beta1) * m / (sqrt(v / (1 - p2 beta2)) + epsilon)
    """
    return _assigned(ApplyAdamW, locals())

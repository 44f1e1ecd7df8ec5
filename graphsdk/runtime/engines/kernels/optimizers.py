"""The kernels of the optimiser steps."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.ir import Node, OpTable
from graphsdk.ops.optimizers import scalar_ports
from graphsdk.runtime.engines import torch_internals
from graphsdk.runtime.engines.kernels.conversions import working_dtype
from graphsdk.runtime.engines.kernels.registry import IN_PLACE_KERNELS, Kernel, Tensor, in_place_kernel, kernel

# torch's fused kernel corrects the moments' bias from a step count. At this count it corrects nothing, which is wanted
# because the coefficients below already hold the correction.
_HUGE_STEP_COUNT = torch.tensor(1e30)


class Coefficients(NamedTuple):
    """The numbers with which either kind of step is var = var (1 - decay) - rate m / (sqrt(v) + epsilon)."""

    beta1: float
    beta2: float
    rate: float
    epsilon: float
    decay: float


# Each function takes the scalar inputs in the order of their ports, and raises RuleError if they are invalid.
COEFFICIENTS: OpTable[Callable[..., Coefficients]] = OpTable("function that computes the coefficients of its step")


@COEFFICIENTS.register(ops.ApplyAdam)
def _adam_coefficients(
    beta1_power: float, beta2_power: float, lr: float, beta1: float, beta2: float, epsilon: float
) -> Coefficients:
    correction1 = 1 - beta1_power
    correction2 = 1 - beta2_power
    require(
        correction1 > 0 and correction2 > 0,
        "beta1_power and beta2_power must be below 1; they start at beta, not at 1",
    )
    rate = lr * math.sqrt(correction2) / correction1
    return Coefficients(beta1, beta2, rate=rate, epsilon=epsilon, decay=0.0)


@COEFFICIENTS.register(ops.ApplyAdamW)
def _adam_w_coefficients(
    beta1_power: float, beta2_power: float, lr: float, weight_decay: float, beta1: float, beta2: float, epsilon: float
) -> Coefficients:
    correction1 = 1 - beta1_power * beta1
    correction2 = 1 - beta2_power * beta2
    require(
        correction1 > 0 and correction2 > 0,
        "beta1_power * beta1 and beta2_power * beta2 must be below 1; the powers start at 1, and the betas are below 1",
    )
    root = math.sqrt(correction2)
    return Coefficients(beta1, beta2, rate=lr * root / correction1, epsilon=epsilon * root, decay=lr * weight_decay)


def _step_in_place(node: Node, *, maximize: bool, use_nesterov: bool) -> Kernel:
    coefficients_of = COEFFICIENTS[node.op]
    scalar_count = len(scalar_ports(node))
    compute_dtype = working_dtype(node.type.dtype)
    fused_step = None if use_nesterov else torch_internals.fused_adamw()

    def run(var: Tensor, m: Tensor, v: Tensor, *scalars_and_grad: Tensor) -> tuple[Tensor, ...]:
        beta1, beta2, rate, epsilon, decay = coefficients_of(*map(float, scalars_and_grad[:scalar_count]))
        grad = scalars_and_grad[scalar_count].contiguous()
        if fused_step and var.dtype is compute_dtype and rate != 0 and max(beta1, beta2) < 1:
            fused_step(
                [var],
                [grad],
                [m],
                [v],
                [],  # the maxima of v, which only AMSGrad has
                [_HUGE_STEP_COUNT],
                lr=rate,
                beta1=beta1,
                beta2=beta2,
                weight_decay=decay / rate,
                eps=epsilon,
                amsgrad=False,
                maximize=maximize,
            )
            return var, m, v
        grad = -grad.to(compute_dtype) if maximize else grad.to(compute_dtype)
        new_m = m.to(compute_dtype).mul_(beta1).add_(grad, alpha=1 - beta1)
        new_v = v.to(compute_dtype).mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        momentum = torch.add(new_m * beta1, grad, alpha=1 - beta1) if use_nesterov else new_m
        if rate or decay:
            decayed = var.to(compute_dtype).mul_(1 - decay)
            var.copy_(decayed.addcdiv_(momentum, new_v.sqrt().add_(epsilon), value=-rate))
        return var, m.copy_(new_m), v.copy_(new_v)

    return run


@in_place_kernel(ops.ApplyAdam)
def adam_in_place(node: Node) -> Kernel:
    return _step_in_place(node, maximize=False, use_nesterov=node.attrs["use_nesterov"])


@in_place_kernel(ops.ApplyAdamW)
def adam_w_in_place(node: Node) -> Kernel:
    return _step_in_place(node, maximize=node.attrs["maximize"], use_nesterov=False)


@kernel(ops.ApplyAdam, ops.ApplyAdamW)
def step_on_copies(node: Node) -> Kernel:
    update = IN_PLACE_KERNELS[node.op](node)

    def run(var: Tensor, m: Tensor, v: Tensor, *others: Tensor | None) -> tuple[Tensor, ...]:
        copies = (state.clone(memory_format=torch.contiguous_format) for state in (var, m, v))
        new_state: tuple[Tensor, ...] = update(*copies, *others)
        return new_state

    return run


def step_overwriting_moments(node: Node) -> Kernel:
    """Return a kernel that leaves var as it is, since it may be a view of a weight that other nodes still read."""
    update = IN_PLACE_KERNELS[node.op](node)
    return lambda var, *others: update(var.clone(memory_format=torch.contiguous_format), *others)

import math

import torch

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.ir import Node
from graphsdk.ops.optimizers import ADAM_SCALARS, ADAM_W_SCALARS
from graphsdk.runtime.engines import torch_internals
from graphsdk.runtime.engines.kernels.registry import IN_PLACE_KERNELS, Kernel, Tensor, kernel, working_dtype

# torch's fused kernel corrects the bias from a step count. At this one it corrects nothing, and the caller does.
_ENDLESS = torch.tensor(1e30)


def adam_numbers(node: Node, scalars: list[float]) -> dict[str, float]:
    """Either operator as var = var (1 - decay) - rate m / (sqrt(v) + epsilon)."""
    is_w = node.op.name == "ApplyAdamW"
    given = dict(zip(ADAM_W_SCALARS if is_w else ADAM_SCALARS, scalars, strict=True))
    first, second = (1 - given[f"{beta}_power"] * (given[beta] if is_w else 1) for beta in ("beta1", "beta2"))
    start = "1" if is_w else "beta, not at 1"
    require(first > 0 and second > 0, f"the betas' powers must come out below 1; they start at {start}")
    return {
        "beta1": given["beta1"],
        "beta2": given["beta2"],
        "rate": given["lr"] * math.sqrt(second) / first,
        "epsilon": given["epsilon"] * (math.sqrt(second) if is_w else 1),
        "decay": given["lr"] * given.get("weight_decay", 0),
    }


@IN_PLACE_KERNELS.register(ops.ApplyAdam, ops.ApplyAdamW)
def adam_in_place(node: Node) -> Kernel:
    maximize, nesterov = node.attrs.get("maximize", False), node.attrs.get("use_nesterov", False)
    wide, count = working_dtype(node.type.dtype), len(node.operands) - 4
    fused_step = torch_internals.fused_adamw()

    def run(var: Tensor, m: Tensor, v: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        beta1, beta2, rate, epsilon, decay = adam_numbers(node, list(map(float, others[:count]))).values()
        grad = others[count].contiguous()
        if fused_step and var.dtype is wide and not nesterov and rate and max(beta1, beta2) < 1:
            fused_step(
                [var],
                [grad],
                [m],
                [v],
                [],
                [_ENDLESS],
                lr=rate,
                beta1=beta1,
                beta2=beta2,
                weight_decay=decay / rate,
                eps=epsilon,
                amsgrad=False,
                maximize=maximize,
            )
            return var, m, v
        grad = -grad.to(wide) if maximize else grad.to(wide)
        first = m.to(wide).mul_(beta1).add_(grad, alpha=1 - beta1)
        second = v.to(wide).mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        ahead = torch.add(first * beta1, grad, alpha=1 - beta1) if nesterov else first
        if rate or decay:
            var.copy_(var.to(wide).mul_(1 - decay).addcdiv_(ahead, second.sqrt().add_(epsilon), value=-rate))
        return var, m.copy_(first), v.copy_(second)

    return run


@kernel(ops.ApplyAdam, ops.ApplyAdamW)
def adam(node: Node) -> Kernel:
    update = adam_in_place(node)
    return lambda *inputs: update(*(x.clone(memory_format=torch.contiguous_format) for x in inputs[:3]), *inputs[3:])

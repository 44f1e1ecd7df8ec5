"""The rules of dropout, the optimiser steps and the fixed-point operators, which the runtime computes."""

from collections.abc import Mapping
from typing import Any

from graphsdk import ops
from graphsdk.formats.torch.writer.code import Code, call, tuple_text
from graphsdk.formats.torch.writer.operands import Argument
from graphsdk.formats.torch.writer.rules.registry import rule
from graphsdk.ir import Node, dtypes
from graphsdk.ops.dropout import ApplyDropout, DropoutMask, DropoutMaskRows
from graphsdk.ops.fixed import FIXED_POINT_OPERATORS
from graphsdk.ops.optimizers import STATE_PORTS, scalar_ports
from graphsdk.support.text import snake_case

Inputs = Mapping[str, Any]


@rule(DropoutMask)
def dropout_mask(shape: Argument, seed: Argument, p: float, stream: int) -> str:
    return call("dropout.keep_mask", shape.sequence, seed, p=p, stream=stream)


@rule(DropoutMaskRows)
def dropout_mask_rows(rows: Argument, shape: Argument, seed: Argument, p: float, stream: int) -> str:
    return call("dropout.keep_mask_rows", rows, shape.sequence, seed, p=p, stream=stream)


@rule(ApplyDropout)
def apply_dropout(x: Argument, keep: Argument, p: float) -> str:
    return f"{x} * {keep} / (1 - {p})"


def _step(class_name: str, node: Node, inputs: Inputs, grad: str, code: Code, **keywords: object) -> list[str]:
    """Write an optimiser's step. The weights that have the same settings share one object."""
    in_fp32 = all(inputs[port].dtype is not dtypes.FP64 for port in scalar_ports(node))

    def scalar(port: str) -> str:
        own: Argument = inputs[port]
        return (own if in_fp32 else own.to(dtypes.FP64)).scalar_or_tensor

    settings = {port: scalar(port) for port in scalar_ports(node) if not port.startswith("beta")}
    powers, betas = (tuple_text(scalar(f"beta{number}{suffix}") for number in (1, 2)) for suffix in ("_power", ""))
    made = call(
        f"optimizers.{class_name}", powers, betas=betas, **settings, **keywords, in_fp32=None if in_fp32 else False
    )
    state = [str(inputs[port]) for port in STATE_PORTS]
    code.do(call(f"{code.let_once('step', made)}.update_", *state, grad))
    return state


@rule(ops.ApplyAdam)
def adam(inputs: Inputs, grad: Argument, use_nesterov: bool, node: Node, code: Code) -> list[str]:
    return _step("AdamStep", node, inputs, str(grad), code, nesterov=use_nesterov or None)


@rule(ops.ApplyAdamW)
def adam_w(inputs: Inputs, grad: Argument, maximize: bool, node: Node, code: Code) -> list[str]:
    return _step("AdamWStep", node, inputs, f"-{grad}" if maximize else str(grad), code)


@rule(*FIXED_POINT_OPERATORS)
def fixed_point(inputs: Inputs, node: Node, code: Code) -> str:
    settings = {name: code.string(own) if isinstance(own, str) else own for name, own in node.attrs.items()}
    operator = f"fixed_point.{snake_case(node.op.name)}"
    return call("fixed_point.on_host", operator, *inputs.values(), saturates=node.traits.saturates or None, **settings)

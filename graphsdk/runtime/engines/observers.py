"""Observers, which watch each kernel call of a run: one finds the first inf or NaN, and one measures time."""

from typing import Any

import torch

from graphsdk.analysis.communication import communicates
from graphsdk.ir import Node, dtypes
from graphsdk.runtime.engines.nodes import NodeError
from graphsdk.runtime.engines.plan import KernelCall, Observer, outputs_of
from graphsdk.runtime.engines.timing import source_of, timed
from graphsdk.runtime.profile import TimedSpan
from graphsdk.runtime.transport.base import Transport


def check_finite(call: KernelCall, inputs: list[Any]) -> Any:
    """Make a kernel call, and raise if it yields NaN or a new inf."""
    result = call.kernel(*inputs)
    # An inf that came in with the inputs is not this call's fault, and masks hold -inf on purpose.
    had_inf = any(tensor is not None and tensor.is_floating_point() and bool(tensor.isinf().any()) for tensor in inputs)
    node_of_each_output = [node for node in call.nodes for _ in node.outputs]
    for node, tensor in zip(node_of_each_output, outputs_of(result), strict=True):
        refuse_non_finite(node, tensor, allow_inf=had_inf or bool(node.subgraphs))
    return result


def refuse_non_finite(node: Node, tensor: torch.Tensor, allow_inf: bool = False) -> None:
    """Raise an error that names the node if its tensor holds NaN, or inf unless that is allowed."""
    if not tensor.is_floating_point():
        return
    is_nan = tensor.isnan()
    if is_nan.any():
        raise NodeError(node.explain(_describe_elements("NaN", is_nan)))
    if allow_inf:
        return
    is_inf = tensor.isinf()
    if is_inf.any():
        problem = _describe_elements("inf", is_inf)
        if node.inputs and node.type.dtype is dtypes.FP16:
            verb = "reduce" if communicates(node) else "compute"
            problem += f". float16 ends at 65504; scale the values down, or {verb} in float32 or bfloat16"
        raise NodeError(node.explain(problem))


def _describe_elements(kind: str, is_affected: torch.Tensor) -> str:
    first_index = is_affected.nonzero()[0].tolist()
    count = int(is_affected.sum())
    return f"the first node to yield {kind}: {count} of {is_affected.numel()} elements, from {first_index} on"


def profiler(transport: Transport, spans: list[TimedSpan], inner: Observer | None) -> Observer:
    """Return an observer that adds the time of each kernel call to `spans`. It calls through `inner`, if given."""

    def observe(call: KernelCall, inputs: list[Any]) -> Any:
        if call.timed_kernel is not None:
            return call.timed_kernel(spans, *inputs)
        node = call.nodes[0]
        name = node.name if len(call.nodes) == 1 else f"{node.name} and {len(call.nodes) - 1} more"
        with timed(transport, spans, name, op=node.op.name, source=source_of(node), engine=call.engine):
            return call.kernel(*inputs) if inner is None else inner(call, inputs)

    return observe

"""Watching a run step by step: for the first inf or NaN, and for time."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

import torch

from graphsdk.analysis.communication import communicates
from graphsdk.ir import Node, dtypes
from graphsdk.runtime.engines.plan import NodeError, Observer, Step, outputs_of
from graphsdk.runtime.profile import TimedSpan
from graphsdk.runtime.transport.base import Transport


def check_finite(step: Step, inputs: list[Any]) -> Any:
    result = step.kernel(*inputs)
    # An inf that is passed on is no news, and masks hold -inf on purpose.
    had_inf = any(x is not None and x.is_floating_point() and bool(x.isinf().any()) for x in inputs)
    owners = [node for node in step.nodes for _ in node.outputs]
    for node, tensor in zip(owners, outputs_of(result), strict=True):
        refuse_non_finite(node, tensor, allow_inf=had_inf or bool(node.subgraphs))
    return result


def refuse_non_finite(node: Node, tensor: torch.Tensor, allow_inf: bool = False) -> None:
    if not tensor.is_floating_point():
        return
    for what, found in [("NaN", tensor.isnan())] + [("inf", tensor.isinf())] * (not allow_inf):
        if count := int(found.sum()):
            first = [int(index) for index in found.nonzero()[0]]
            problem = f"the first node to yield {what}: {count} of {tensor.numel()} elements, from {first} on"
            if what == "inf" and node.inputs and node.type.dtype is dtypes.FP16:
                step = "reduce" if communicates(node) else "compute"
                problem += f". float16 ends at 65504; scale the values down, or {step} in float32 or bfloat16"
            raise NodeError(node.explain(problem))


def profiler(transport: Transport, spans: list[TimedSpan], inner: Observer | None) -> Observer:
    def observe(step: Step, inputs: list[Any]) -> Any:
        node, more = step.nodes[0], len(step.nodes) - 1
        name = node.name + (f" and {more} more" if more else "")
        with timed(transport, spans, name, node.op.name, os.path.basename(str(node.source or ""))):
            return step.kernel(*inputs) if inner is None else inner(step, inputs)

    return observe


@contextlib.contextmanager
def timed(transport: Transport, spans: list[TimedSpan], name: str, op: str = "", source: str = "") -> Iterator[None]:
    waits = transport.waits = []
    transport.bytes_sent, start = 0, time.monotonic()
    try:
        yield
    finally:
        transport.waits = None
    spans.append(
        TimedSpan(transport.rank, name, op, source, start, time.monotonic() - start, waits, transport.bytes_sent, "")
    )

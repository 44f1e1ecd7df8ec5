"""Warning about a model's own `torch.autograd.Function`s. torch.export traces their forward, and drops their backward.

Such a model is not refused, because its results are right, and so are its gradients if backward is only a faster way
to the derivative.
"""

from collections.abc import Iterator

import torch

from graphsdk.errors import SourceLocation
from graphsdk.formats.torch.locations import CallSite, site_of, users_lines
from graphsdk.support.user_warnings import warn_user


def warn_of_dropped_backwards(traced: torch.fx.GraphModule) -> None:
    """Give one warning that names each Function that the traced program calls, with the place of its first call."""
    function_at = dict(_lines_of_forwards(torch.autograd.Function))
    first_calls: dict[str, CallSite] = {}
    for module in traced.modules():  # The branches of a cond are graphs of their own.
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            if name := _function_around(node, function_at):
                first_calls.setdefault(name, site_of(node, CallSite("", None)))
    if first_calls:
        calls = ", ".join(f"{name} in {site}" for name, site in first_calls.items())
        warn_user(
            f"the graph has the forward, but not the backward, of {calls}. Its results are not affected, but gs.grad "
            "gives the derivative of forward. For another gradient, write the step with detach(), as in "
            "x + (x.round() - x).detach()",
            UserWarning,
        )


def _lines_of_forwards(base: type[torch.autograd.Function]) -> Iterator[tuple[SourceLocation, str]]:
    """Yield each line of the forward of every subclass, with the name of its class."""
    for function in base.__subclasses__():
        if code := getattr(function.forward, "__code__", None):
            for _, _, line in code.co_lines():
                yield SourceLocation(code.co_filename, line or 0), function.__name__
        yield from _lines_of_forwards(function)


def _function_around(node: torch.fx.Node, function_at: dict[SourceLocation, str]) -> str | None:
    for line in users_lines(node.meta.get("stack_trace") or ""):
        if line in function_at:
            return function_at[line]
    # A forward that returns its input has no operator. torch then adds x.view_as(x) at the line of the call.
    is_view_of_itself = node.target is torch.ops.aten.view_as.default and node.args[0] is node.args[1]
    return "a Function that returns its input (traced as x.view_as(x))" if is_view_of_itself else None

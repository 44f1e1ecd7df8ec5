"""torch's views and in-place operators, in a graph whose values never change.

A write to a tensor gives it a new value of the graph. A write to a view also gives one to the tensor that it is a view
of. Other views of that tensor notice when they are next read, and are taken again.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from graphsdk import ops
from graphsdk.builder import node_of
from graphsdk.errors import RuleError
from graphsdk.formats.torch.internals import pytree
from graphsdk.ops.define import Tensor


class TorchTensor:
    """A tensor of the traced program, and the value of the graph that it holds now.

    Attributes:
        fake: torch's description of it, with a dtype, sizes and strides but no data.
        view: How it was made from another tensor, if it may share that one's memory.
        is_written: Whether the program has written to it, directly or through a view.
    """

    def __init__(self, fake: torch.Tensor, value: Tensor | RuleError) -> None:
        """`value` is an error for an output that a rule cannot compute. That is raised only if it is read."""
        self.fake = fake
        self.view: ViewLink | None = None
        self.is_written = False
        self._value = value

    def read(self) -> Tensor:
        if isinstance(self._value, RuleError):
            raise self._value
        view = self.view
        if view is not None and view.base.read() is not view.base_value:
            if view.shares_memory:
                self._value = view.take(view.base.read())
            view.base_value = view.base.read()
        return self._value

    def owner(self) -> "TorchTensor":
        """Return the tensor whose memory this one lies in, which is itself unless it is a view."""
        return self.view.base.owner() if self.view is not None and self.view.shares_memory else self

    def write(self, value: Tensor) -> None:
        self._value = value
        self.is_written = True
        view = self.view
        if view is not None and view.shares_memory:
            view.base.write(view.put_back(view.base.read(), value))
            view.base_value = view.base.read()


@dataclasses.dataclass
class ViewLink:
    """The link from a tensor to the one that it may be a view of."""

    base: TorchTensor
    base_value: Tensor  # what the base held when the view was last taken
    take: Callable[[Tensor], Tensor]  # gives the view of another value of the base
    put_back: Callable[[Tensor, Tensor], Tensor]  # gives the base's value, with the view's elements replaced
    find_sharing: Callable[[], bool]

    @functools.cached_property
    def shares_memory(self) -> bool:
        """Whether it really is a view. Operators such as reshape copy or not, depending on the strides."""
        return self.find_sharing()


def fakes_of(arguments: Any) -> Any:
    """Return the arguments of a call with a fake tensor for each TorchTensor."""
    return pytree.tree_map_only(TorchTensor, lambda tensor: tensor.fake, arguments)


def with_gradient_of(old: Tensor, new: Tensor) -> Tensor:
    """Return what a tensor holds after a write that autograd does not see: new values, and the old gradient."""
    if node_of(old).traits.stops_gradient:
        return ops.StopGradient(new)
    zero = ops.StopGradient(old) - old
    return ops.StopGradient(new) - ops.MaskedFill(zero, ops.IsNan(zero), 0)

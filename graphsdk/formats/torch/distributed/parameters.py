"""Following each parameter from its first use to its first update."""

import dataclasses

import torch

from graphsdk.formats.torch.distributed import internals
from graphsdk.formats.torch.distributed.messages import WeightHistory
from graphsdk.formats.torch.distributed.snapshots import checksum_of, values_of
from graphsdk.formats.torch.distributed.steps import Handle, Source


@dataclasses.dataclass(eq=False)
class Parameter:
    """A tensor that can be trained.

    Attributes:
        tensor: The Parameter, a DTensor, or any other leaf that requires a gradient.
        source: Its values at its first use in a computation, and None until then.
        root: The handle that has those values.
        is_stale: Whether it has been written to since then, and after a backward pass.
        updated: Its checksum at the first use after that.
    """

    tensor: torch.Tensor
    source: Source | None = None
    root: Handle | None = None
    is_stale: bool = False
    updated: str | None = None

    @property
    def local(self) -> torch.Tensor:
        return internals.local_part(self.tensor)

    def note_forward_use(self) -> None:
        if self.is_stale and self.updated is None:
            self.updated = checksum_of(values_of(self.local))

    def history(self, *, has_finished: bool, had_backward: bool) -> WeightHistory | None:
        """A rank that was stopped may be in the middle of a step, so its last state is left out."""
        if self.source is None or self.source.checksum is None:
            return None
        history = WeightHistory(self.source.checksum, self.updated)
        if self.updated is not None or not has_finished or not had_backward:
            return history
        last = checksum_of(values_of(self.local))
        if last != history.first:
            return history._replace(updated=last)
        gradient = None if self.tensor.grad is None else internals.local_part(self.tensor.grad)
        # A DTensor knows that its gradient is partial, and sums it when it is used.
        is_plain = gradient is not None and gradient is self.tensor.grad and internals.is_plain(gradient)
        return (
            history._replace(gradient=checksum_of(values_of(gradient)))
            if gradient is not None and is_plain
            else history
        )

"""Following each parameter from its first use to its first update."""

import dataclasses
from collections.abc import Callable, Sequence

import torch

from graphsdk.formats.torch.distributed import internals
from graphsdk.formats.torch.distributed.geometry import Geometry
from graphsdk.formats.torch.distributed.messages import WeightHistory
from graphsdk.formats.torch.distributed.operator_facts import OperatorFacts
from graphsdk.formats.torch.distributed.snapshots import checksum_of, values_of
from graphsdk.formats.torch.distributed.steps import Context, Replacement, Source, Step
from graphsdk.formats.torch.distributed.storages import Storage, Storages


@dataclasses.dataclass(eq=False)
class Parameter:
    """A tensor that can be trained.

    Attributes:
        tensor: The Parameter, a DTensor, or any other leaf that requires a gradient.
        source: Its values at its first use in a computation, and None until then.
        is_stale: Whether it has been written to since then, and after a backward pass.
        updated: Its checksum at the first use after that.
    """

    tensor: torch.Tensor
    source: Source | None = None
    is_stale: bool = False
    updated: str | None = None

    @property
    def local(self) -> torch.Tensor:
        return internals.local_part(self.tensor)

    def note_forward_use(self) -> None:
        if self.is_stale and self.updated is None:
            self.updated = checksum_of(values_of(self.local))

    def history(self, first: str, *, with_last_state: bool) -> WeightHistory:
        history = WeightHistory(first, self.updated)
        if self.updated is not None or not with_last_state:
            return history
        last = checksum_of(values_of(self.local))
        if last != history.first:
            return history._replace(updated=last)
        gradient = self.tensor.grad
        # A DTensor knows that its gradient is partial, and sums it when it is used.
        if gradient is None or not internals.is_plain(gradient):
            return history
        return history._replace(gradient=checksum_of(values_of(gradient)))


class Parameters:
    """All tensors of a rank that can be trained.

    Attributes:
        had_backward: Whether a backward pass has begun. A write before that is initialisation, and no update.
    """

    def __init__(self, storages: Storages, add_step: Callable[[Step], None], *, is_of_script: bool) -> None:
        self.had_backward = False
        self._storages = storages
        self._add_step = add_step
        self._is_of_script = is_of_script
        self._by_storage: dict[Storage, list[Parameter]] = {}
        self._filled_by_fsdp: set[Storage] = set()

    def add(self, tensor: torch.Tensor) -> None:
        """Follow a tensor from now on, unless it is followed already. It may be a DTensor."""
        local = internals.local_part(tensor)
        if internals.is_plain(local):
            known = self._by_storage.setdefault(self._storages.of(local), [])
            if not any(own.tensor is tensor or Geometry.of(own.local) == Geometry.of(local) for own in known):
                known.append(Parameter(tensor))

    def note_use(
        self, tensors: Sequence[torch.Tensor], written: Sequence[torch.Tensor], facts: OperatorFacts, context: Context
    ) -> Parameter | None:
        """Take note of the parameters among an operator's tensors, and return one of them."""
        found = None
        for tensor in filter(internals.is_plain, tensors):
            is_written = any(tensor is own for own in written)
            if is_written:
                self.note_write(tensor)
                if context.site.part_of_torch == "FSDP":
                    self._filled_by_fsdp.add(self._storages.of(tensor))
            for parameter in self._within(tensor):
                found = parameter
                if is_written or not facts.computes:
                    continue
                if parameter.source is None:
                    self._begin(parameter, self._storages.of(tensor), context)
                elif not context.site.is_backward and context.optimizer is None:
                    parameter.note_forward_use()
        return found

    def note_write(self, tensor: torch.Tensor) -> None:
        if self.had_backward and internals.is_plain(tensor):
            for parameter in self._within(tensor):
                parameter.is_stale |= parameter.source is not None

    def histories(self, *, has_finished: bool) -> dict[Source, WeightHistory]:
        """A rank that was stopped may be in the middle of a step, so its last state is left out."""
        return {
            own.source: own.history(own.source.checksum, with_last_state=has_finished and self.had_backward)
            for parameters in self._by_storage.values()
            for own in parameters
            if own.source is not None and own.source.checksum is not None
        }

    def _within(self, tensor: torch.Tensor) -> list[Parameter]:
        parameters = self._by_storage.get(self._storages.of(tensor), [])
        if len(parameters) > 1:  # They lie in one flat buffer.
            return [own for own in parameters if Geometry.of(own.local).overlaps(Geometry.of(tensor))]
        return parameters

    def _begin(self, parameter: Parameter, storage: Storage, context: Context) -> None:
        """Make a parameter a source at its first use, unless it is computed as a part of the model."""
        local = parameter.local
        if self._storages.of(local) is not storage:  # It has been given other memory since it was seen.
            return
        handle = self._storages.handle(local, context)
        root = handle.root
        is_weight = isinstance(parameter.tensor, torch.nn.Parameter)
        is_whole = root.geometry.element_count == local.numel()
        is_computed = storage in self._filled_by_fsdp or (root.is_derived and not is_weight)
        if root.source is not None and not root.is_written and is_whole:
            source = root.source
        else:
            source = self._storages.source(local, context)
            if self._is_of_script and is_whole and not is_computed:
                self._add_step(Replacement(handle, source, context))
        source.is_parameter = is_weight
        if not source.is_argument:
            source.name = self._storages.names.of(local, is_parameter=is_weight) or source.name
        parameter.source = source
        root.is_derived = True

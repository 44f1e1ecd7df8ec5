"""The record of what one rank computes."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from graphsdk.builder import scopes
from graphsdk.formats.torch.distributed import internals
from graphsdk.formats.torch.distributed.geometry import Geometry
from graphsdk.formats.torch.distributed.messages import RecordedCall, RecordingSettings
from graphsdk.formats.torch.distributed.operator_facts import (
    WEIGHT_POSITIONS,
    OperatorFacts,
    named_arguments,
    tensors_in,
    written_tensors,
)
from graphsdk.formats.torch.distributed.parameters import Parameters
from graphsdk.formats.torch.distributed.sites import Site, Sites
from graphsdk.formats.torch.distributed.steps import (
    CallEnd,
    CallStart,
    Context,
    Handle,
    Operation,
    PythonRead,
    Step,
    copying,
    replacing,
)
from graphsdk.formats.torch.distributed.storages import Storages
from graphsdk.formats.torch.distributed.transfers import Transfer
from graphsdk.formats.torch.internals import OpOverload

aten = torch.ops.aten

# A script's tape ends once this many operators and collectives in a row were all repeats. An operator is a repeat if
# its line has applied it to the same parameter before. So a loop goes round at least twice.
_MAX_REPEATED_OPERATORS = 1500
_MIN_REPEATED_CALLS = 2
_MAX_STEPS = 300_000
# Without values, a graph shows few mistakes, and those of a model's first layers are those of the others too.
_MAX_STEPS_WITHOUT_VALUES = 10_000


class _OperatorCall(NamedTuple):
    op: OpOverload
    facts: OperatorFacts
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    written: Sequence[torch.Tensor]
    result: Any
    context: Context


class Tape:
    """The steps of a rank.

    Attributes:
        is_running: Whether steps are added.
        is_cut_short: Whether the script went on after the tape had ended.
        call_count: The number of the rank's calls that had started when the tape ended, or have by now.
        optimizer: The name of the optimiser whose step is running.
    """

    def __init__(self, sites: Sites, settings: RecordingSettings, *, is_of_script: bool) -> None:
        """The tape of a script runs from the start, and leaves out how parameters are initialised."""
        self.steps: list[Step] = []
        self.storages = Storages(self.steps.append, keeps_values=settings.wants_graphs)
        self.arguments: list[Handle] = []
        self.parameters = Parameters(self.storages, self.steps.append, is_of_script=is_of_script)
        self.is_running = is_of_script
        self.is_cut_short = False
        self.is_of_script = is_of_script
        self.call_count = 0
        self.optimizer: str | None = None
        self.random_sites: list[Site] = []
        self._sites = sites
        self._max_steps = (
            _MAX_STEPS_WITHOUT_VALUES if settings.shapes_only and not settings.wants_graphs else _MAX_STEPS
        )
        self._seen: set[Hashable] = set()
        self._repeated_operators = 0
        self._repeated_calls = 0

    def context(self) -> Context:
        return Context(self._sites.current(), self.optimizer, scopes.current.get().provenance.ignored_findings)

    def add_argument(self, tensor: torch.Tensor, name: str) -> None:
        """Make a tensor an input of the graph."""
        storage, geometry = self.storages.of(tensor), Geometry.of(tensor)
        source = self.storages.source(tensor, self.context())
        source.name, source.is_argument = name, True
        self.arguments.append(Handle(geometry, source=source))
        if geometry not in storage.handles:  # It may be passed twice.
            storage.add_root(self.arguments[-1])

    def run(self, op: OpOverload, facts: OperatorFacts, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run an operator, and record it."""
        context = self.context()
        if context.site.is_shape_propagation:
            return op(*args, **kwargs)
        self.parameters.had_backward |= context.site.is_backward
        tensors = list(tensors_in([*args, *kwargs.values()]))
        for tensor in tensors:
            if isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf):
                self.parameters.add(tensor)
        if facts.is_view:
            return self._run_view(op, facts, args, kwargs, context)
        if facts.is_random:
            return self._run_random(op, facts, args, kwargs, context)
        written = written_tensors(facts, args, kwargs)
        parameter = self.parameters.note_use(tensors, written, facts, context)
        # The handles are found first, because a source must have the values from before any write.
        handles = {id(own): self.storages.handle(own, context) for own in tensors if internals.is_plain(own)}
        result = op(*args, **kwargs)
        self._renew_resized(written, handles, context)
        self._add_operation(_OperatorCall(op, facts, args, kwargs, written, result, context), handles)
        self._count_repeat((op, context.site, parameter))
        return result

    def _add_operation(self, call: _OperatorCall, handles: dict[int, Handle]) -> None:
        """`handles` has those of the call's plain tensors, by their ids. It gains those of the results."""
        op, facts, args, kwargs, written, result, context = call
        reads = list(handles.values())
        results = list(tensors_in([result]))
        if reads and _gives_data_to_python(facts, args, results, written):
            how = f"the shape of the result of {op.__name__.partition('.')[0]}" if results else "item()"
            self.steps.append(PythonRead(reads, how, context))

        is_opaque = any(id(own) not in handles for own in tensors_in([*args, *kwargs.values()]))
        writes = [handles[id(own)] for own in written if id(own) in handles]
        new_tensors = (own for own in results if id(own) not in handles and internals.is_plain(own))
        makes = [self._add_result(own, handles) for own in new_tensors]
        if not writes and not makes:
            return
        is_derived = op in WEIGHT_POSITIONS or (facts.reads_elements and any(own.root.is_derived for own in reads))
        for handle in (*writes, *makes):
            handle.root.is_derived |= is_derived
        for handle in writes:
            handle.root.is_written = True
        with_handles = replacing(torch.Tensor, lambda own: handles.get(id(own)), (args, dict(kwargs), result))
        own_args, own_kwargs, own_result = with_handles
        self.steps.append(Operation(op, own_args, own_kwargs, own_result, reads, writes, makes, context, is_opaque))

    def _renew_resized(self, written: Sequence[torch.Tensor], handles: dict[int, Handle], context: Context) -> None:
        """torch gives an empty out= tensor new memory, so the call is recorded as a write to a new tensor."""
        for tensor in written:
            if id(tensor) in handles and handles[id(tensor)].geometry != Geometry.of(tensor):
                self.storages.of(tensor).forget()
                handle = self._add_result(tensor, handles)
                args = (list(tensor.shape),)
                self.steps.append(Operation(aten.zeros.default, args, {}, handle, [], [], [handle], context))

    def _add_result(self, tensor: torch.Tensor, handles: dict[int, Handle]) -> Handle:
        storage = self.storages.of(tensor)
        storage.is_made_here = True
        handle = handles[id(tensor)] = Handle(Geometry.of(tensor))
        return storage.add_root(handle)

    def _run_view(
        self, op: OpOverload, facts: OperatorFacts, args: Sequence[Any], kwargs: Mapping[str, Any], context: Context
    ) -> Any:
        result = op(*args, **kwargs)
        base = args[0]
        views = list(tensors_in([result]))
        if not all(map(internals.is_plain, [base, *views])):
            return result
        storage = self.storages.of(base)
        if op is aten.lift_fresh.default:  # torch.tensor() has just made it.
            storage.is_made_here = True
            self.storages.of(result).is_made_here = True
        geometries = list(map(Geometry.of, views))
        is_new = any(own not in storage.handles for own in geometries) and geometries != [Geometry.of(base)]
        if facts.recorded_as is None or not is_new:
            return result
        base_handle = self.storages.handle(base, context)
        handles = {id(view): Handle(own, base_handle.root) for view, own in zip(views, geometries, strict=True)}
        for handle in handles.values():
            storage.handles.setdefault(handle.geometry, handle)
        recorded = replacing(torch.Tensor, lambda own: handles[id(own)], result)
        makes = list(handles.values())
        view_args = (base_handle, *replacing(torch.Tensor, lambda own: self.storages.handle(own, context), args[1:]))
        self.steps.append(Operation(facts.recorded_as, view_args, kwargs, recorded, [base_handle], [], makes, context))
        return result

    def _run_random(
        self, op: OpOverload, facts: OperatorFacts, args: Sequence[Any], kwargs: Mapping[str, Any], context: Context
    ) -> Any:
        """Random numbers become a source."""
        result = op(*args, **kwargs)
        self.random_sites.append(context.site)
        for tensor in filter(internals.is_plain, tensors_in([result])):
            storage, geometry = self.storages.of(tensor), Geometry.of(tensor)
            storage.is_made_here |= not facts.written
            is_argument = any(own.source and own.source.is_argument for own in storage.roots)
            if all(geometry.contains(own.geometry) for own in storage.roots) and not is_argument:
                storage.forget()
                if op is aten.bernoulli_.float:
                    storage.dropout_rate = 1 - named_arguments(op, args, kwargs).get("p", 0.5)
            else:
                handle = self.storages.handle(tensor, context)
                values = Handle(geometry, source=self.storages.source(tensor, context))
                handle.root.is_written = True
                self.steps.append(copying(values, handle, context))
        return result

    def _count_repeat(self, key: Hashable) -> None:
        self._repeated_operators += 1
        if key not in self._seen:
            self._seen.add(key)
            self._repeated_operators = self._repeated_calls = 0
        only_repeats = self._repeated_operators > _MAX_REPEATED_OPERATORS and self._repeated_calls > _MIN_REPEATED_CALLS
        if self.is_of_script and (only_repeats or len(self.steps) > self._max_steps):
            self.is_running, self.is_cut_short = False, True

    def read_by_python(self, tensor: torch.Tensor, how: str) -> None:
        if self.is_running and internals.is_plain(tensor):
            context = self.context()
            self.steps.append(PythonRead([self.storages.handle(tensor, context)], how, context))

    def start_call(self, number: int, call: RecordedCall, transfer: Transfer) -> None:
        if not self.is_running:
            return
        context = self.context()
        inputs = [self._handle_of_any(own, context) for own in transfer.inputs]
        outputs = [self._handle_of_any(own, context) for own in transfer.outputs]
        for tensor, handle in zip(transfer.outputs, outputs, strict=True):
            handle.root.is_written = handle.root.is_derived = True
            self.parameters.note_write(tensor)
        self.steps.append(CallStart(number, call, inputs, outputs, transfer.factor, context))
        self.call_count = number + 1
        self._repeated_calls += 1

    def _handle_of_any(self, tensor: torch.Tensor, context: Context) -> Handle:
        """A sparse tensor comes from an opaque step, and is known only by its type."""
        if internals.is_plain(tensor):
            return self.storages.handle(tensor, context)
        with internals.unrecorded():
            stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        return self.storages.handle(stand_in, context)

    def end_call(self, number: int) -> None:
        if self.is_running:
            self.steps.append(CallEnd(number))


def _gives_data_to_python(
    facts: OperatorFacts, args: Sequence[Any], results: Sequence[torch.Tensor], written: Sequence[torch.Tensor]
) -> bool:
    if facts.has_data_dependent_shape:
        # Of the calls of `index`, only those with a mask are of this kind.
        indices = list(tensors_in(args[1:2])) if args[1:] and isinstance(args[1], list | tuple) else []
        return not indices or any(own.dtype is torch.bool for own in indices)
    return facts.gives_number and not results and not written

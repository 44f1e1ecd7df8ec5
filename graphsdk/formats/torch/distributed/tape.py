"""The record of what one rank computes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from graphsdk.builder import scopes
from graphsdk.formats.torch.distributed import internals
from graphsdk.formats.torch.distributed.geometry import Geometry
from graphsdk.formats.torch.distributed.messages import RecordedCall
from graphsdk.formats.torch.distributed.operator_facts import (
    WEIGHT_POSITIONS,
    OperatorFacts,
    facts_of,
    named_arguments,
    tensors_in,
    written_tensors,
)
from graphsdk.formats.torch.distributed.parameters import Parameter
from graphsdk.formats.torch.distributed.sites import Site, Sites
from graphsdk.formats.torch.distributed.steps import (
    CallEnd,
    CallStart,
    Context,
    Handle,
    Operation,
    PythonRead,
    Replacement,
    Step,
)
from graphsdk.formats.torch.distributed.storages import Storage, Storages
from graphsdk.formats.torch.distributed.transfers import Transfer
from graphsdk.formats.torch.internals import OpOverload

aten = torch.ops.aten

# A script's tape ends once this many operators and collectives in a row were all repeats. An operator is a repeat if
# its line has applied it to the same parameter before. So a loop goes round at least twice.
_MAX_REPEATED_OPERATORS = 1500
_MIN_REPEATED_CALLS = 2
_MAX_STEPS = 300_000


class Tape:
    """The steps of a rank.

    Attributes:
        is_running: Whether steps are added.
        is_cut_short: Whether the script went on after the tape had ended.
        call_count: The number of the rank's calls that had started when the tape ended, or have by now.
        optimizer: The name of the optimiser whose step is running.
    """

    def __init__(self, sites: Sites, *, is_of_script: bool, keeps_values: bool) -> None:
        """The tape of a script runs from the start, and leaves out how parameters are initialised."""
        self.steps: list[Step] = []
        self.storages = Storages(self.steps.append, keeps_values=keeps_values)
        self.arguments: list[Handle] = []
        self.parameters: dict[Storage, list[Parameter]] = {}
        self.is_running = is_of_script
        self.is_cut_short = False
        self.is_of_script = is_of_script
        self.had_backward = False
        self.call_count = 0
        self.optimizer: str | None = None
        self.random_sites: list[Site] = []
        self._sites = sites
        self._seen: set[Hashable] = set()
        self._repeated_operators = 0
        self._repeated_calls = 0
        self._filled_by_fsdp: set[Storage] = set()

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

    def note_parameter(self, tensor: torch.Tensor) -> None:
        """Take note of a tensor that can be trained. It may be a DTensor."""
        local = internals.local_part(tensor)
        if internals.is_plain(local):
            known = self.parameters.setdefault(self.storages.of(local), [])
            if not any(own.tensor is tensor or Geometry.of(own.local) == Geometry.of(local) for own in known):
                known.append(Parameter(tensor))

    def run(self, op: OpOverload, facts: OperatorFacts, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run an operator, and record it."""
        context = self.context()
        if context.site.is_shape_propagation:
            return op(*args, **kwargs)
        self.had_backward |= context.site.is_backward
        tensors = list(tensors_in([*args, *kwargs.values()]))
        for tensor in tensors:
            if isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf):
                self.note_parameter(tensor)
        if facts.is_view:
            return self._run_view(op, facts, args, kwargs, context)
        if facts.is_random:
            return self._run_random(op, facts, args, kwargs, context)
        written = written_tensors(facts, args, kwargs)
        parameter = self._use_parameters(tensors, written, facts, context)
        # The handles are found first, because a source must have the values from before any write.
        handles = {id(own): self.storages.handle(own, context) for own in tensors if internals.is_plain(own)}
        result = op(*args, **kwargs)
        self._add_operation(op, facts, (args, kwargs, result), handles, written, context)
        self._count_repeat((op, context.site, parameter))
        return result

    def _add_operation(
        self,
        op: OpOverload,
        facts: OperatorFacts,
        call: tuple[Sequence[Any], Mapping[str, Any], Any],
        handles: dict[int, Handle],
        written: Sequence[torch.Tensor],
        context: Context,
    ) -> None:
        args, kwargs, result = call
        reads = list(handles.values())
        results = list(tensors_in([result]))
        if _gives_data_to_python(facts, args, results, written) and reads:
            how = "the shape of the result of " + op.__name__.partition(".")[0] if results else "item()"
            self.steps.append(PythonRead(reads, how, context))
        is_opaque = any(id(own) not in handles for own in tensors_in([*args, *kwargs.values()]))
        writes = [handles[id(own)] for own in written if id(own) in handles]
        resized = [own for own in written if id(own) in handles and handles[id(own)].geometry != Geometry.of(own)]
        if resized:  # torch gives an empty out= tensor new memory.
            return self._add_resizing(op, call, handles, resized, context)
        makes = [
            self._add_result(own, handles) for own in results if id(own) not in handles and internals.is_plain(own)
        ]
        if not writes and not makes:
            return None
        is_derived = op in WEIGHT_POSITIONS or (facts.reads_elements and any(own.root.is_derived for own in reads))
        for handle in (*writes, *makes):
            handle.root.is_derived |= is_derived
        for handle in writes:
            handle.root.is_written = True
        own_args, own_kwargs, own_result = _replaced(
            (args, dict(kwargs), result), lambda tensor: handles.get(id(tensor))
        )
        self.steps.append(Operation(op, own_args, own_kwargs, own_result, reads, writes, makes, context, is_opaque))
        return None

    def _add_resizing(
        self,
        op: OpOverload,
        call: tuple[Sequence[Any], Mapping[str, Any], Any],
        handles: dict[int, Handle],
        resized: Sequence[torch.Tensor],
        context: Context,
    ) -> None:
        """Record a call whose out= tensors have changed their shapes, as a write to new tensors."""
        for tensor in resized:
            self.storages.of(tensor).forget()
            handle = self._add_result(tensor, handles)
            args = (list(tensor.shape),)
            self.steps.append(Operation(aten.zeros.default, args, {}, handle, [], [], [handle], context))
        facts = facts_of(op)
        self._add_operation(op, facts, call, handles, written_tensors(facts, *call[:2]), context)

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
        recorded = _replaced(result, lambda tensor: handles[id(tensor)])
        makes = list(handles.values())
        view_args = (base_handle, *_replaced(args[1:], lambda tensor: self.storages.handle(tensor, context)))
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
                copy = Operation(
                    aten.copy_.default, (handle, values), {}, handle, [handle, values], [handle], [], context
                )
                self.steps.append(copy)
        return result

    def _use_parameters(
        self, tensors: Sequence[torch.Tensor], written: Sequence[torch.Tensor], facts: OperatorFacts, context: Context
    ) -> Parameter | None:
        """Follow the parameters among an operator's tensors, and return one of them."""
        found = None
        for tensor in filter(internals.is_plain, tensors):
            storage = self.storages.of(tensor)
            is_written = any(tensor is own for own in written)
            if is_written and context.site.part_of_torch == "FSDP":
                self._filled_by_fsdp.add(storage)
            for parameter in self._parameters_in(tensor, storage):
                found = parameter
                if is_written:
                    parameter.is_stale |= parameter.source is not None and self.had_backward
                elif facts.computes and parameter.source is None:
                    self._begin(parameter, storage, context)
                elif facts.computes and not context.site.is_backward and self.optimizer is None:
                    parameter.note_forward_use()
        return found

    def _parameters_in(self, tensor: torch.Tensor, storage: Storage) -> list[Parameter]:
        parameters = self.parameters.get(storage, [])
        if len(parameters) > 1:  # They lie in one flat buffer.
            return [own for own in parameters if Geometry.of(own.local).overlaps(Geometry.of(tensor))]
        return parameters

    def _begin(self, parameter: Parameter, storage: Storage, context: Context) -> None:
        """Make a parameter a source at its first use, unless it is computed as a part of the model."""
        local = parameter.local
        if self.storages.of(local) is not storage:  # It has been given other memory since it was seen.
            return
        root = self.storages.handle(local, context).root
        is_weight = isinstance(parameter.tensor, torch.nn.Parameter)
        is_whole = root.geometry.element_count == local.numel()
        is_computed = storage in self._filled_by_fsdp or (root.is_derived and not is_weight)
        if root.source is not None and not root.is_written and is_whole:
            parameter.source = root.source
        else:
            parameter.source = self.storages.source(local, context)
            if self.is_of_script and is_whole and not is_computed:
                self.steps.append(Replacement(self.storages.handle(local, context), parameter.source, context))
        parameter.root = root
        parameter.source.is_parameter = is_weight
        name = self.storages.names.of(local, is_parameter=is_weight)
        parameter.source.name = parameter.source.name if parameter.source.is_argument else name or parameter.source.name
        root.is_derived = True

    def _count_repeat(self, key: Hashable) -> None:
        self._repeated_operators += 1
        if key not in self._seen:
            self._seen.add(key)
            self._repeated_operators = self._repeated_calls = 0
        only_repeats = self._repeated_operators > _MAX_REPEATED_OPERATORS and self._repeated_calls > _MIN_REPEATED_CALLS
        if self.is_of_script and (only_repeats or len(self.steps) > _MAX_STEPS):
            self.is_running, self.is_cut_short = False, True

    def read_by_python(self, tensor: torch.Tensor, how: str) -> None:
        if self.is_running and internals.is_plain(tensor):
            context = self.context()
            self.steps.append(PythonRead([self.storages.handle(tensor, context)], how, context))

    def start_call(self, number: int, call: RecordedCall, transfer: Transfer) -> None:
        if not self.is_running:
            return
        context = self.context()
        inputs, outputs = ([self._handle_of_any(own, context) for own in side] for side in transfer[1:3])
        for tensor, handle in zip(transfer.outputs, outputs, strict=True):
            handle.root.is_written = handle.root.is_derived = True
            for parameter in (
                self._parameters_in(tensor, self.storages.of(tensor)) if internals.is_plain(tensor) else ()
            ):
                parameter.is_stale |= parameter.source is not None and self.had_backward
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


def _replaced(value: Any, replace: Callable[[torch.Tensor], Handle | None]) -> Any:
    if isinstance(value, torch.Tensor):
        return replace(value)
    if isinstance(value, list | tuple):
        return [_replaced(item, replace) for item in value]
    if isinstance(value, dict):
        return {name: _replaced(item, replace) for name, item in value.items()}
    return value

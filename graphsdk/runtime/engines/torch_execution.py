"""Running a graph as a plan of torch kernels, among which may be partitions of another engine."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from graphsdk.analysis.agreement import Agreement
from graphsdk.ir import Node, Weight
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph
from graphsdk.runtime.engines import observers
from graphsdk.runtime.engines.deferred_steps import DeferredSteps
from graphsdk.runtime.engines.execution import Execution, Prepared, Spans
from graphsdk.runtime.engines.kernels.fixed import OverflowReporter
from graphsdk.runtime.engines.lowering import Lowering
from graphsdk.runtime.engines.native.stretches import Stretches
from graphsdk.runtime.engines.nodes import NodeError, is_resolved
from graphsdk.runtime.engines.partitions import Partitioner
from graphsdk.runtime.engines.plan import Observer
from graphsdk.runtime.engines.tensors import address_of, to_array, to_tensor
from graphsdk.runtime.engines.torch_internals import inference_mode
from graphsdk.runtime.engines.variables import Variables
from graphsdk.runtime.transport.base import Transport
from graphsdk.transforms.optimize.buffers import steps_that_own_their_moments

_NOTHING = torch.empty(0)


def set_thread_count(count: int) -> None:
    """Let torch's kernels use this many threads."""
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


class _Computed(NamedTuple):
    variables: list[torch.Tensor]  # their values before the run
    results: list[torch.Tensor]  # the outputs, the variables' new values, and then what the optimiser's steps need


class TorchExecution(Execution[_Computed]):
    """Runs any graph.

    A variable gets its new value in one of three ways: a node overwrites it during the run, an optimiser's step
    overwrites it after the run, or a result replaces it.
    """

    def __init__(
        self,
        prepared: Prepared,
        agreement: Agreement,
        transport: Transport,
        variables: Variables,
        *,
        tensor_of: Callable[[Weight], torch.Tensor],
        check_finite: bool,
        report_overflow: OverflowReporter,
    ) -> None:
        super().__init__(prepared, agreement, transport, variables)
        graph, compiled = prepared.graph, prepared.compiled
        self._tensor_of = tensor_of
        self._checker: Observer | None = observers.check_finite if check_finite else None
        self._deferred = DeferredSteps(graph, prepared.variables)
        self._updates = prepared.updates(assigns_to_skip=self._deferred.nodes)
        self._changes_variables_afterwards = bool(self._deferred.nodes or self._updates)
        self._handed_over: set[int] = set()  # the places of the inputs that the plan frees at their last use
        overwriting_moments: set[Node] = set()
        if prepared.digest.peers:
            # A failed run with peers ends the rank with all its variables, so nobody can miss their old values.
            places = enumerate(prepared.variables, start=len(graph.inputs))
            self._handed_over = {place for place, node in places if node in self._updates}
            overwriting_moments = set(filter(is_resolved, steps_that_own_their_moments(graph)))

        outputs = [*graph.outputs, *self._updates.values(), *self._deferred.other_inputs]
        partitioner: Partitioner | None = compiled.onnxruntime
        if compiled.native:
            partitioner = Stretches(compiled.native, prepared, agreement, transport, plan_outputs=outputs)
        lowering = Lowering(
            transport,
            compiled,
            partitioner=partitioner,
            tensor_of=tensor_of,
            in_place=set(prepared.in_place.values()),
            overwriting_moments=overwriting_moments,
            deferred=self._deferred.nodes,
            branch_observer=self._checker,
            report_overflow=report_overflow,
        )
        with inference_mode():
            self._plan = lowering.plan(graph, [*graph.inputs, *prepared.variables], outputs, agreement)
        self._constant_addresses = lowering.constant_addresses

    def run(self, graph: Graph, feeds: Sequence[Array], spans: Spans) -> list[Array]:
        with inference_mode():
            return super().run(graph, feeds, spans)

    def _observer(self, spans: Spans) -> Observer | None:
        return self._checker if spans is None else observers.profiler(self._transport, spans, self._checker)

    def _compute(self, graph: Graph, feeds: Sequence[Array], spans: Spans) -> _Computed:
        prepared = self._prepared
        inputs = list(map(to_tensor, feeds))
        addresses_in_use = set(map(address_of, inputs))
        if prepared.variables:
            inputs += self._variables.tensors(graph, prepared.variables)
            addresses_in_use.update(self._variables.addresses)
        if self._checker:
            self._check_inputs_and_constants(inputs)
        plan_inputs: Iterable[torch.Tensor] = inputs
        if self._handed_over:
            addresses_in_use = {address_of(x) for place, x in enumerate(inputs) if place not in self._handed_over}
            self._mark_as_lost(graph, self._updates)  # until `_store` writes their new values
            plan_inputs = _handing_over(inputs, self._handed_over)
        try:
            results = _unshared(
                self._plan.run(plan_inputs, self._observer(spans)), addresses_in_use, self._constant_addresses
            )
        except BaseException:
            self._mark_as_lost(graph, prepared.in_place)
            raise
        return _Computed(inputs[len(feeds) :], results)

    def _store(self, graph: Graph, results: _Computed, spans: Spans) -> list[Array]:
        variables, tensors = results
        deferred = self._deferred
        if deferred.nodes:
            at_risk = list(self._prepared.in_place)
            step_inputs = variables + tensors[-len(deferred.other_inputs) :]
            del tensors[-len(deferred.other_inputs) :]
            try:
                deferred.check(step_inputs)
                at_risk += deferred.overwritten
                deferred.plan.run(step_inputs, self._observer(spans))
            except BaseException:
                self._mark_as_lost(graph, at_risk)
                raise
        for variable in reversed(self._updates):
            self._variables.write(graph, variable, tensors.pop())
        return list(map(to_array, tensors))

    def _check_inputs_and_constants(self, inputs: Sequence[torch.Tensor]) -> None:
        """Refuse NaN and inf in the values that no kernel computes. A constant may hold inf, as masks do."""
        graph = self._prepared.graph
        for node, tensor in zip([*graph.inputs, *self._prepared.variables], inputs, strict=True):
            observers.refuse_non_finite(node, tensor)
        for node in graph.walk():
            if node.is_constant:
                observers.refuse_non_finite(node, self._tensor_of(node.attrs["value"]), allow_inf=True)


def _handing_over(tensors: list[torch.Tensor], places: Collection[int]) -> Iterator[torch.Tensor]:
    """Yield the tensors, and take those at these places out of the list, so that it does not keep them alive."""
    for place, tensor in enumerate(tensors):
        if place in places:
            tensors[place] = _NOTHING
        yield tensor


def _unshared(results: list[torch.Tensor], addresses_in_use: set[int], constants: set[int]) -> list[torch.Tensor]:
    """Copy each result that is a view, or shares memory with a feed, a constant, a variable or another result."""
    for index, tensor in enumerate(results):
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
        is_shared = address in addresses_in_use or address in constants
        if is_shared or storage.nbytes() != tensor.nbytes or not tensor.is_contiguous():
            try:
                results[index] = tensor.clone(memory_format=torch.contiguous_format)
            except RuntimeError:
                raise NodeError(
                    f"there is not enough memory for result {index}, of shape {list(tensor.shape)}"
                ) from None
        addresses_in_use.add(address)
    return results

"""One rank: its transport, its variables, and the plans that it has made."""

import functools
import os
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import torch

from graphsdk.analysis.agreement import Agreement
from graphsdk.checker.findings import Finding
from graphsdk.checker.replicas import Replica
from graphsdk.errors import RunError
from graphsdk.ir import FileWeight, Node
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph
from graphsdk.ir.node import variable_of
from graphsdk.runtime.backend import Backend
from graphsdk.runtime.engines import observers
from graphsdk.runtime.engines.compiler import Compiled, CompileOptions, Compiler
from graphsdk.runtime.engines.deferred_steps import DeferredSteps
from graphsdk.runtime.engines.handshake import Handshake, PlanDigest
from graphsdk.runtime.engines.lowering import Lowering
from graphsdk.runtime.engines.plan import NodeError, Observer, Plan, is_resolved
from graphsdk.runtime.engines.replicas import ReplicaCheck
from graphsdk.runtime.engines.tensors import address_of, to_array, to_tensor
from graphsdk.runtime.engines.torch_internals import inference_mode, return_free_memory
from graphsdk.runtime.engines.variables import Variables
from graphsdk.runtime.interrupts import RUN_GRACE_SECONDS, DeferredSignals
from graphsdk.runtime.overflow import Overflow
from graphsdk.runtime.profile import TimedSpan
from graphsdk.runtime.request import Diagnostics, RunRequest, RunResult
from graphsdk.runtime.transport.base import Transport
from graphsdk.runtime.transport.gloo import GlooTransport
from graphsdk.runtime.transport.local import LocalWorld
from graphsdk.support.lru_cache import LRUCache
from graphsdk.topology.place import Place, Timeouts, threads_per_rank
from graphsdk.transforms.optimize.buffers import state_updated_in_place, steps_that_own_their_moments

_NOTHING = torch.empty(0)


class _Prepared:
    """A compiled graph as one rank runs it."""

    def __init__(self, compiled: Compiled, transport: Transport, replicas: Mapping[str, Replica]) -> None:
        self.compiled = compiled
        self.graph = compiled.graph
        self.replicas = replicas  # by node name
        replica_names = [replica.name for replica in replicas.values()]
        self.digest = PlanDigest(compiled.trace, transport.rank, transport.world_size, replica_names)
        self.variables = [node for node in self.graph.nodes if node.is_variable]
        # A variable gets its new value in one of three ways. `in_place`: a node, such as a cache update, overwrites it
        # during the run. `deferred`: an optimiser step overwrites it after the run. `updates`: a result replaces it.
        self.in_place = {
            variable: node for variable, node in state_updated_in_place(self.graph).items() if is_resolved(node)
        }
        self.deferred = DeferredSteps(self.graph, self.variables)
        assigns = (node for node in self.graph.nodes if node.is_assign and node not in self.deferred.nodes)
        assigned = {variable_of(node): node.outputs[0] for node in assigns}
        self.updates = {variable: value for variable, value in assigned.items() if variable not in self.in_place}
        self.handed_over: set[int] = set()  # the places of the inputs that the plan frees at their last use
        self.overwriting_moments: set[Node] = set()
        if self.digest.peers:
            # A failed run with peers ends the rank with all its variables, so nobody can miss their old values.
            places = enumerate(self.variables, start=len(self.graph.inputs))
            self.handed_over = {place for place, node in places if node in self.updates}
            self.overwriting_moments = set(filter(is_resolved, steps_that_own_their_moments(self.graph)))
        self.agreement: Agreement | None = None  # the agreement with the peers that `plan` was made for
        self.plan = Plan(slots=[], inputs=[], steps=[], outputs=[])
        self.persistent_buffers: set[int] = set()  # the addresses of memory that the plan keeps between runs


class Rank:
    """Compiles and runs graphs as one rank, and keeps that rank's variables."""

    def __init__(self, transport: Transport, compiler: Compiler) -> None:
        self.transport = transport
        self._compiler = compiler
        self._handshake = Handshake(transport)
        self._variables = Variables()
        self._replica_check = ReplicaCheck(transport)
        self._prepared: weakref.WeakKeyDictionary[Graph, LRUCache[_Prepared]] = weakref.WeakKeyDictionary()
        self._overflows: list[Overflow] = []  # of the last run
        self._findings: list[Finding] = []  # warnings about replicated variables that no result has carried yet
        # False during a run that involves other ranks. If that run fails it stays False, and the rank is unusable.
        self.is_in_sync = True

    @classmethod
    def join(cls, place: Place, timeouts: Timeouts, backend: Backend) -> "Rank":
        """Connect to the other ranks of the world, and return when all have joined."""
        if place.table.world_size == 1:
            return cls(LocalWorld(1).transports[0], Compiler(backend))
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(threads_per_rank(len(place.neighbours)))
        if backend.transport == "gloo":
            return cls(GlooTransport(place, timeouts), Compiler(backend))
        from graphsdk.runtime.transport.shm import ShmTransport  # needs Linux

        return cls(ShmTransport(place, timeouts), Compiler(backend))

    def run(self, request: RunRequest) -> RunResult:
        """Carry out this rank's part of a run."""
        graph, arrays, options = request.graph, request.arrays, request.options
        check_finite = options.check_finite
        spans: list[TimedSpan] | None = [] if options.profile else None
        self._overflows.clear()
        try:
            with inference_mode():
                prepared = self._prepare(graph, arrays, options.fetch, check_finite)
                inputs = list(map(to_tensor, arrays))
                if prepared.variables:
                    inputs += self._variables.read(graph, prepared.variables)
                observer: Observer | None = observers.check_finite if check_finite else None
                self.is_in_sync = not prepared.digest.peers
                agreement = self._agree_with_peers(prepared, inputs, spans)
                if agreement is not prepared.agreement and agreement != prepared.agreement:
                    self._make_plan(prepared, agreement, observer)
                if check_finite:
                    _check_inputs_and_constants(prepared, inputs, self._compiler)
                if spans is not None:
                    observer = observers.profiler(self.transport, spans, observer)
                results = [] if options.prepare_only else self._execute(graph, prepared, inputs, observer)
        except NodeError as error:
            raise RunError(f"rank {self.transport.rank}: {error}") from None
        self.is_in_sync = True
        outputs = list(map(to_array, results))
        if not (spans or self._overflows or self._findings):
            return RunResult(outputs)
        diagnostics = Diagnostics(spans or [], self._overflows.copy(), self._findings.copy())
        self._findings.clear()
        return RunResult(outputs, diagnostics)

    def return_free_memory(self) -> None:
        """Give the system back the memory that is kept only to make the next run faster."""
        self.transport.pool.clear()
        return_free_memory()

    def _prepare(self, graph: Graph, arrays: Sequence[Array], fetch: tuple[str, ...], as_written: bool) -> _Prepared:
        """Return the graph compiled for the shapes of these arrays, from the cache if possible."""
        shapes = tuple([array.shape for array in arrays])
        cache = self._prepared.get(graph) or self._prepared.setdefault(graph, LRUCache())
        return cache.get(
            (fetch, as_written, shapes),
            lambda: _Prepared(
                self._compiler.compile(graph, CompileOptions(fetch, as_written), shapes),
                self.transport,
                self._replica_check.replicas_in(graph),
            ),
        )

    def _agree_with_peers(
        self, prepared: _Prepared, inputs: list[torch.Tensor], spans: list[TimedSpan] | None
    ) -> Agreement:
        """Check that the peers plan matching collectives, and compare replicated variables with new peers."""

        def compare_replicas(peers: Sequence[int]) -> None:
            variables = zip(prepared.variables, inputs[len(prepared.graph.inputs) :], strict=True)
            held = {prepared.replicas[node.name]: value for node, value in variables if node.name in prepared.replicas}
            self._findings += self._replica_check.compare(peers, held)

        if spans is None or not prepared.digest.peers:
            return self._handshake(prepared.digest, compare_replicas)
        with observers.timed(self.transport, spans, "compare plans"):
            return self._handshake(prepared.digest, compare_replicas)

    def _make_plan(self, prepared: _Prepared, agreement: Agreement, branch_observer: Observer | None) -> None:
        """Lower the compiled graph to a list of kernel calls. This is also when its weights are loaded."""
        graph = prepared.graph
        lowering = Lowering(
            self.transport,
            prepared.compiled,
            tensor_of=self._compiler.tensor,
            in_place=set(prepared.in_place.values()),
            overwriting_moments=prepared.overwriting_moments,
            deferred=prepared.deferred.nodes,
            branch_observer=branch_observer,
            report_overflow=functools.partial(_record_overflow, self._overflows, self.transport.rank),
        )
        inputs = [*graph.inputs, *prepared.variables]
        outputs = [*graph.outputs, *prepared.updates.values(), *prepared.deferred.other_inputs]
        read_before = FileWeight.bytes_read
        prepared.plan = lowering.plan(graph, inputs, outputs, agreement)
        if FileWeight.bytes_read > read_before:
            return_free_memory()
        prepared.agreement = agreement
        prepared.persistent_buffers = lowering.persistent_buffers

    def _execute(
        self, graph: Graph, prepared: _Prepared, inputs: list[torch.Tensor], observer: Observer | None
    ) -> list[torch.Tensor]:
        """Run the plan, update the variables, and return the graph's outputs.

        Ctrl-C is deferred while variables are half updated, but never while this rank may be waiting for another.
        """
        if prepared.in_place and not prepared.digest.peers:
            with DeferredSignals(RUN_GRACE_SECONDS):
                results = self._compute(graph, prepared, inputs, observer)
                return self._store(graph, prepared, inputs, results, observer)
        results = self._compute(graph, prepared, inputs, observer)
        if not prepared.deferred.nodes and not prepared.updates:
            return results
        with DeferredSignals():
            results = self._store(graph, prepared, inputs, results, observer)
            self.is_in_sync = True  # The run is complete, so a deferred Ctrl-C leaves the Session open.
        return results

    def _compute(
        self, graph: Graph, prepared: _Prepared, inputs: list[torch.Tensor], observer: Observer | None
    ) -> list[torch.Tensor]:
        """Return the graph's outputs, then the variables' new values, and then what the optimiser's steps need."""
        addresses_in_use = set(map(address_of, inputs[: len(graph.inputs)]))
        if prepared.variables:
            addresses_in_use.update(self._variables.addresses)
        plan_inputs: Iterable[torch.Tensor] = inputs
        if prepared.handed_over:
            addresses_in_use = {address_of(x) for place, x in enumerate(inputs) if place not in prepared.handed_over}
            self._mark_as_lost(graph, prepared.updates)  # until `_store` writes their new values
            plan_inputs = _handing_over(inputs, prepared.handed_over)
        try:
            return _unshared(prepared.plan.run(plan_inputs, observer), addresses_in_use, prepared.persistent_buffers)
        except BaseException:
            self._mark_as_lost(graph, prepared.in_place)
            raise

    def _store(
        self,
        graph: Graph,
        prepared: _Prepared,
        inputs: list[torch.Tensor],
        results: list[torch.Tensor],
        observer: Observer | None,
    ) -> list[torch.Tensor]:
        """Update the variables from the results of `_compute`, and return the graph's outputs."""
        deferred = prepared.deferred
        if deferred.nodes:
            at_risk = list(prepared.in_place)
            step_inputs = inputs[len(graph.inputs) :] + results[-len(deferred.other_inputs) :]
            del results[-len(deferred.other_inputs) :]
            try:
                deferred.check(step_inputs)
                at_risk += deferred.overwritten
                deferred.plan.run(step_inputs, observer)
            except BaseException:
                self._mark_as_lost(graph, at_risk)
                raise
        for variable in reversed(prepared.updates):
            self._variables.write(graph, variable, results.pop())
        return results

    def _mark_as_lost(self, graph: Graph, variables: Iterable[Node]) -> None:
        for variable in variables:
            self._variables.write(graph, variable, None)


def _handing_over(tensors: list[torch.Tensor], places: Collection[int]) -> Iterator[torch.Tensor]:
    """Yield the tensors, and take those at these places out of the list, so that it does not keep them alive."""
    for place, tensor in enumerate(tensors):
        if place in places:
            tensors[place] = _NOTHING
        yield tensor


def _record_overflow(overflows: list[Overflow], rank: int, node: Node, count: int, magnitude: float) -> None:
    overflows.append(Overflow(node.name, rank, str(node.source or ""), count, magnitude))


def _check_inputs_and_constants(prepared: _Prepared, inputs: Sequence[torch.Tensor], compiler: Compiler) -> None:
    """Refuse NaN and inf in the values that no kernel computes. A constant may hold inf, as masks do."""
    for node, tensor in zip([*prepared.graph.inputs, *prepared.variables], inputs, strict=True):
        observers.refuse_non_finite(node, tensor)
    for node in prepared.graph.walk():
        if node.is_constant:
            observers.refuse_non_finite(node, compiler.tensor(node.attrs["value"]), allow_inf=True)


def _unshared(results: list[torch.Tensor], addresses_in_use: set[int], persistent: set[int]) -> list[torch.Tensor]:
    """Copy each result that is a view, or shares memory with a feed, a constant, a variable or another result."""
    for index, tensor in enumerate(results):
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
        is_shared = address in addresses_in_use or address in persistent
        if is_shared or storage.nbytes() != tensor.nbytes or not tensor.is_contiguous():
            try:
                results[index] = tensor.clone(memory_format=torch.contiguous_format)
            except RuntimeError:
                raise NodeError(
                    f"there is not enough memory for result {index}, of shape {list(tensor.shape)}"
                ) from None
        addresses_in_use.add(address)
    return results

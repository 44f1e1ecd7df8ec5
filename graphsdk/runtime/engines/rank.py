"""One rank: its transport, its variables, and the plans that it has made."""

import functools
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence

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
from graphsdk.runtime.engines.commit import Commit
from graphsdk.runtime.engines.compiler import Compiled, Compiler, Recipe
from graphsdk.runtime.engines.handshake import Handshake, Offer
from graphsdk.runtime.engines.lowering import Lowering
from graphsdk.runtime.engines.plan import NodeError, Observer, Plan, is_resolved
from graphsdk.runtime.engines.replicas import ReplicaCheck
from graphsdk.runtime.engines.tensors import address_of, return_free_memory, to_array, to_tensor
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
from graphsdk.transforms.optimize.buffers import state_updated_in_place


class _Prepared:
    """A compiled graph as one rank runs it."""

    def __init__(self, compiled: Compiled, transport: Transport, replicas: Mapping[str, Replica]) -> None:
        self.compiled, self.graph = compiled, compiled.graph
        self.replicas = replicas  # by the name of the node
        names = [replica.name for replica in replicas.values()]
        self.offer = Offer(compiled.trace, transport.rank, transport.world_size, names)
        self.variables = [node for node in self.graph.nodes if node.is_variable]
        self.in_place = {var: node for var, node in state_updated_in_place(self.graph).items() if is_resolved(node)}
        self.commit = Commit(self.graph, self.variables)
        assigns = (node for node in self.graph.nodes if node.is_assign and node not in self.commit.nodes)
        assigned = {variable_of(node): node.outputs[0] for node in assigns}
        self.updates = {variable: value for variable, value in assigned.items() if variable not in self.in_place}
        self.agreement: Agreement | None = None  # the one that the next two were made for
        self.plan = Plan([], [], [], [])
        self.lasting: set[int] = set()


class Rank:
    def __init__(self, transport: Transport, compiler: Compiler) -> None:
        self.transport = transport
        self._compiler = compiler
        self._handshake = Handshake(transport)
        self._variables = Variables()
        self._replica_check = ReplicaCheck(transport)
        self._prepared: weakref.WeakKeyDictionary[Graph, LRUCache[_Prepared]] = weakref.WeakKeyDictionary()
        self._overflows: list[Overflow] = []  # of the last run
        self._findings: list[Finding] = []  # warnings about replicated variables that no result has carried yet
        self.is_in_sync = True  # False while other ranks count on this one, and after it has let them down.

    @classmethod
    def join(cls, place: Place, timeouts: Timeouts, backend: Backend) -> "Rank":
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
            with torch._C._InferenceMode(True):  # torch.inference_mode costs several microseconds more.
                prepared = self._prepare(graph, arrays, options.fetch, check_finite)
                inputs = list(map(to_tensor, arrays))
                if prepared.variables:
                    inputs += self._variables.read(graph, prepared.variables)
                observer: Observer | None = observers.check_finite if check_finite else None
                self.is_in_sync = not prepared.offer.peers
                self._agree(prepared, inputs, observer, spans)
                if check_finite:
                    _check_sources(prepared, inputs, self._compiler)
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

    def _prepare(self, graph: Graph, arrays: Sequence[Array], fetch: tuple[str, ...], as_written: bool) -> _Prepared:
        shapes = tuple([array.shape for array in arrays])
        recent = self._prepared.get(graph) or self._prepared.setdefault(graph, LRUCache())
        return recent.get(
            (fetch, as_written, shapes),
            lambda: _Prepared(
                self._compiler.compile(graph, Recipe(fetch, as_written), shapes),
                self.transport,
                self._replica_check.replicas_in(graph),
            ),
        )

    def _agree(
        self,
        prepared: _Prepared,
        tensors: list[torch.Tensor],
        in_branches: Observer | None,
        spans: list[TimedSpan] | None,
    ) -> None:
        def compare_replicas(peers: Sequence[int]) -> None:
            variables = zip(prepared.variables, tensors[len(prepared.graph.inputs) :], strict=True)
            held = {prepared.replicas[node.name]: own for node, own in variables if node.name in prepared.replicas}
            self._findings += self._replica_check.compare(peers, held)

        if spans is None or not prepared.offer.peers:
            agreement = self._handshake(prepared.offer, compare_replicas)
        else:
            with observers.timed(self.transport, spans, "compare plans"):
                agreement = self._handshake(prepared.offer, compare_replicas)
        if agreement is not prepared.agreement and agreement != prepared.agreement:
            graph, in_place = prepared.graph, set(prepared.in_place.values())
            lowering = Lowering(
                self.transport,
                prepared.compiled,
                self._compiler.tensor,
                in_place,
                prepared.commit.nodes,
                in_branches,
                functools.partial(_note, self._overflows, self.transport.rank),
            )
            inputs, outputs = (
                [*graph.inputs, *prepared.variables],
                [*graph.outputs, *prepared.updates.values(), *prepared.commit.needs],
            )
            read_before = FileWeight.bytes_read
            prepared.plan = lowering.plan(graph, inputs, outputs, agreement)
            if FileWeight.bytes_read > read_before:
                return_free_memory()
            prepared.agreement, prepared.lasting = agreement, lowering.lasting

    def _execute(
        self, graph: Graph, prepared: _Prepared, inputs: list[torch.Tensor], observer: Observer | None
    ) -> list[torch.Tensor]:
        """Ctrl-C waits while variables are half updated, but never while this rank may be waiting for another."""
        if prepared.in_place and not prepared.offer.peers:
            with DeferredSignals(RUN_GRACE_SECONDS):
                return self._store(graph, prepared, inputs, self._compute(graph, prepared, inputs, observer), observer)
        results = self._compute(graph, prepared, inputs, observer)
        if not prepared.commit.nodes and not prepared.updates:
            return results
        with DeferredSignals():
            results = self._store(graph, prepared, inputs, results, observer)
            self.is_in_sync = True  # A Ctrl-C that has waited till now leaves the Session open.
        return results

    def _compute(
        self, graph: Graph, prepared: _Prepared, inputs: list[torch.Tensor], observer: Observer | None
    ) -> list[torch.Tensor]:
        """The graph's outputs, then the variables' new values, then what the optimiser's steps need."""
        taken = set(map(address_of, inputs[: len(graph.inputs)]))
        taken.update(self._variables.addresses if prepared.variables else ())
        try:
            return _detached(prepared.plan.run(inputs, observer), taken, prepared.lasting)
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
        commit = prepared.commit
        if commit.nodes:
            at_risk = list(prepared.in_place)
            given = inputs[len(graph.inputs) :] + results[-len(commit.needs) :]
            del results[-len(commit.needs) :]
            try:
                commit.check(given)
                at_risk += commit.overwritten
                commit.plan.run(given, observer)
            except BaseException:
                self._mark_as_lost(graph, at_risk)
                raise
        for variable in reversed(prepared.updates):
            self._variables.write(graph, variable, results.pop())
        return results

    def _mark_as_lost(self, graph: Graph, variables: Iterable[Node]) -> None:
        for variable in variables:
            self._variables.write(graph, variable, None)


def _note(overflows: list[Overflow], rank: int, node: Node, count: int, magnitude: float) -> None:
    overflows.append(Overflow(node.name, rank, str(node.source or ""), count, magnitude))


def _check_sources(prepared: _Prepared, inputs: Sequence[torch.Tensor], compiler: Compiler) -> None:
    for node, tensor in zip([*prepared.graph.inputs, *prepared.variables], inputs, strict=True):
        observers.refuse_non_finite(node, tensor)
    for node in prepared.graph.walk():
        if node.is_constant:
            observers.refuse_non_finite(node, compiler.tensor(node.attrs["value"]), allow_inf=True)


def _detached(results: list[torch.Tensor], taken: set[int], constants: set[int]) -> list[torch.Tensor]:
    """Results that share memory with nothing: not with a feed, a constant, a variable or each other."""
    for at, tensor in enumerate(results):
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
        if address in taken or address in constants or storage.nbytes() != tensor.nbytes or not tensor.is_contiguous():
            try:
                results[at] = tensor.clone(memory_format=torch.contiguous_format)
            except RuntimeError:
                raise NodeError(f"there is not enough memory for result {at}, of shape {list(tensor.shape)}") from None
        taken.add(address)
    return results

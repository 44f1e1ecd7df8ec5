"""One rank: its transport, its variables, and the graphs that it has prepared.

This module and what it imports need no torch. That is imported for the first graph that does not run natively.
"""

import dataclasses
import functools
import os
import weakref
from collections.abc import Sequence
from typing import Any

from graphsdk.analysis.agreement import Agreement
from graphsdk.checker.findings import Finding
from graphsdk.errors import RunError
from graphsdk.ir import FileWeight, Node
from graphsdk.ir.graph import Graph
from graphsdk.runtime.backend import Backend
from graphsdk.runtime.engines.compiler import CompileOptions, Compiler
from graphsdk.runtime.engines.execution import Execution, Prepared, Spans
from graphsdk.runtime.engines.handshake import Handshake
from graphsdk.runtime.engines.memory import return_free_memory
from graphsdk.runtime.engines.native.exchanges import HashSwap, shares_memory_with
from graphsdk.runtime.engines.native.execution import NativeExecution
from graphsdk.runtime.engines.nodes import NodeError
from graphsdk.runtime.engines.replicas import ReplicaCheck
from graphsdk.runtime.engines.timing import timed
from graphsdk.runtime.engines.variables import Variables
from graphsdk.runtime.feeds import Shapes
from graphsdk.runtime.overflow import Overflow
from graphsdk.runtime.request import Diagnostics, RunRequest, RunResult
from graphsdk.runtime.transport.base import Transport
from graphsdk.runtime.transport.gloo import GlooTransport
from graphsdk.runtime.transport.local import LocalWorld
from graphsdk.support.lru_cache import LRUCache
from graphsdk.topology.place import Place, Timeouts, threads_per_rank


@dataclasses.dataclass
class _Version:
    """A graph for one set of options and shapes, with its execution under the latest agreement."""

    prepared: Prepared
    swap_hashes: HashSwap | None
    execution: Execution[Any] | None = None


class Rank:
    """Compiles and runs graphs as one rank, and keeps that rank's variables."""

    def __init__(self, transport: Transport, compiler: Compiler, thread_count: int | None = None) -> None:
        """Without a `thread_count`, torch's own setting stays."""
        self.transport = transport
        self._compiler = compiler
        self._thread_count = thread_count
        self._handshake = Handshake(transport)
        self._variables = Variables()
        self._replica_check = ReplicaCheck(transport)
        self._versions: weakref.WeakKeyDictionary[Graph, LRUCache[_Version]] = weakref.WeakKeyDictionary()
        self._overflows: list[Overflow] = []  # of the last run
        self._findings: list[Finding] = []  # warnings about replicated variables that no result has carried yet
        if compiler.native is None:
            self._start_torch()

    @classmethod
    def join(cls, place: Place, timeouts: Timeouts, backend: Backend) -> "Rank":
        """Connect to the other ranks of the world, and return when all have joined."""
        if place.table.world_size == 1:
            return cls(LocalWorld(1).transports[0], Compiler(backend))
        thread_count = None if "OMP_NUM_THREADS" in os.environ else threads_per_rank(len(place.neighbours))
        compiler = Compiler(backend, thread_count)
        if backend.transport == "gloo" or len(place.neighbours) == 1:
            return cls(GlooTransport(place, timeouts, backend.transport), compiler, thread_count)
        from graphsdk.runtime.transport.shm import ShmTransport  # needs Linux

        return cls(ShmTransport(place, timeouts), compiler, thread_count)

    def run(self, request: RunRequest) -> RunResult:
        """Carry out this rank's part of a run."""
        graph, options = request.graph, request.options
        spans: Spans = [] if options.profile else None
        self._overflows.clear()
        try:
            version = self._version_for(request)
            prepared, execution = version.prepared, version.execution
            if prepared.variables:
                self._variables.check(graph, prepared.variables)
            self.transport.is_in_sync = not prepared.digest.peers
            agreement = self._agree_with_peers(graph, version, spans)
            if execution is None or (agreement is not execution.agreement and agreement != execution.agreement):
                execution = version.execution = self._plan(prepared, agreement, options.check_finite)
            outputs = [] if options.prepare_only else execution.run(graph, request.arrays, spans)
        except NodeError as error:
            raise RunError(f"rank {self.transport.rank}: {error}") from None
        self.transport.is_in_sync = True
        if not (spans or self._overflows or self._findings):
            return RunResult(outputs)
        diagnostics = Diagnostics(spans or [], self._overflows.copy(), self._findings.copy())
        self._findings.clear()
        return RunResult(outputs, diagnostics)

    def return_free_memory(self) -> None:
        """Give the system back the memory that is kept only to make the next run faster."""
        self.transport.pool.clear()
        if self._compiler.native:
            self._compiler.native.return_free_memory()
        return_free_memory()

    def _version_for(self, request: RunRequest) -> _Version:
        """Return the graph compiled for the shapes of the request's arrays, from the cache if possible."""
        graph, options = request.graph, request.options
        shapes = tuple([array.shape for array in request.arrays])

        cache = self._versions.get(graph) or self._versions.setdefault(graph, LRUCache())
        return cache.get((options.fetch, options.check_finite, shapes), lambda: self._prepare(request, shapes))

    def _prepare(self, request: RunRequest, shapes: Shapes) -> _Version:
        graph, options = request.graph, request.options
        compiled = self._compiler.compile(graph, CompileOptions(options.fetch, options.check_finite), shapes)
        prepared = Prepared(compiled, self.transport, self._replica_check.replicas_in(graph))
        engine, digest = compiled.native, prepared.digest
        if engine and digest.peers and shares_memory_with(self.transport, digest.peers):
            return _Version(prepared, HashSwap(digest, self.transport, engine.processor, engine.arena))
        return _Version(prepared, swap_hashes=None)

    def _agree_with_peers(self, graph: Graph, version: _Version, spans: Spans) -> Agreement:
        """Check that the peers plan matching collectives, and compare replicated variables with new peers."""
        prepared = version.prepared

        def compare_replicas(peers: Sequence[int]) -> None:
            variables = zip(prepared.variables, self._variables.arrays(graph, prepared.variables), strict=True)
            held = {prepared.replicas[node.name]: value for node, value in variables if node.name in prepared.replicas}
            self._findings += self._replica_check.compare(peers, held)

        if spans is None or not prepared.digest.peers:
            return self._handshake(prepared.digest, compare_replicas, version.swap_hashes)
        with timed(self.transport, spans, "compare plans"):
            return self._handshake(prepared.digest, compare_replicas)

    def _plan(self, prepared: Prepared, agreement: Agreement, check_finite: bool) -> Execution[Any]:
        """Choose how to run the graph, and load its weights."""
        read_before = FileWeight.bytes_read
        execution: Execution[Any] | None
        execution = NativeExecution.if_possible(prepared, agreement, self.transport, self._variables)
        if execution is None:
            self._start_torch()
            from graphsdk.runtime.engines.torch_execution import TorchExecution

            execution = TorchExecution(
                prepared,
                agreement,
                self.transport,
                self._variables,
                tensor_of=self._compiler.tensor,
                check_finite=check_finite,
                report_overflow=functools.partial(_record_overflow, self._overflows, self.transport.rank),
            )
        if FileWeight.bytes_read > read_before:
            return_free_memory()
        return execution

    def _start_torch(self) -> None:
        """Import torch and its kernels, and the first time also give it this rank's share of the cores."""
        from graphsdk.runtime.engines.torch_execution import set_thread_count

        if self._thread_count is not None:
            set_thread_count(self._thread_count)
            self._thread_count = None


def _record_overflow(overflows: list[Overflow], rank: int, node: Node, count: int, magnitude: float) -> None:
    overflows.append(Overflow(node.name, rank, str(node.source or ""), count, magnitude))

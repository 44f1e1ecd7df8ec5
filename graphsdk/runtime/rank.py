"""One rank: its transport, its variables, and the plans that it has made."""

import contextlib
import os
import weakref
from collections.abc import Iterator, Sequence

import torch

from graphsdk.analysis.agreement import Agreement
from graphsdk.builder.builder import variable_of
from graphsdk.dtypes import Array
from graphsdk.errors import RunError
from graphsdk.graph import Graph
from graphsdk.profile import Span
from graphsdk.request import Recent
from graphsdk.runtime import observers
from graphsdk.runtime.compiler import Compiled, Compiler, Recipe
from graphsdk.runtime.handshake import Handshake, Offer
from graphsdk.runtime.lowering import Lowering
from graphsdk.runtime.plan import NodeError, Observer, Plan, is_resolved
from graphsdk.runtime.tensors import to_array, to_tensor
from graphsdk.runtime.transport.base import Transport
from graphsdk.runtime.transport.gloo import GlooTransport
from graphsdk.runtime.transport.local import LocalWorld
from graphsdk.runtime.variables import Variables, updates_in_place
from graphsdk.topology.place import Place, Timeouts, threads_per_rank


class _Prepared:
    """A compiled graph as one rank runs it."""

    def __init__(self, compiled: Compiled, transport: Transport) -> None:
        self.graph = compiled.graph
        self.offer = Offer(compiled.trace, transport.rank, transport.world_size)
        self.variables = [node for node in self.graph.nodes if node.op.name == "Variable"]
        self.in_place = {var: node for var, node in updates_in_place(self.graph).items() if is_resolved(node)}
        assigned = {variable_of(node): node.outputs[0] for node in self.graph.nodes if node.op.name == "Assign"}
        self.updates = {variable: value for variable, value in assigned.items() if variable not in self.in_place}
        self.plans: Recent[tuple[Plan, set[int]]] = Recent(4)


class Rank:
    def __init__(self, transport: Transport, compiler: Compiler | None = None) -> None:
        self.transport = transport
        self._compiler = compiler or Compiler()
        self._handshake = Handshake(transport)
        self._variables = Variables()
        self._prepared: weakref.WeakKeyDictionary[Graph, Recent[_Prepared]] = weakref.WeakKeyDictionary()
        self.is_in_step = True  # False while other ranks count on this one, and after it has let them down.

    @classmethod
    def join(cls, place: Place, timeouts: Timeouts) -> "Rank":
        if place.table.world_size == 1:
            return cls(LocalWorld(1).transports[0])
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(threads_per_rank(len(place.neighbours)))
        return cls(GlooTransport(place, timeouts))

    def run(
        self,
        graph: Graph,
        arrays: Sequence[Array],
        fetch: tuple[str, ...],
        check_finite: bool,
        spans: list[Span] | None,
    ) -> list[Array]:
        """`arrays` are bound feeds. With a list for `spans`, the run is profiled into it."""
        with self._running():
            prepared = self._prepare(graph, arrays, Recipe(fetch, check_finite))
            inputs = [*map(to_tensor, arrays), *self._variables.read(graph, prepared.variables)]
            plan, constants, observer = self._plan(prepared, check_finite, spans)
            if check_finite:
                _check_sources(prepared, inputs, self._compiler)
            try:
                results = plan.run(inputs, observer)
            except BaseException:
                for variable in prepared.in_place:
                    self._variables.write(graph, variable, None)
                raise
            results = _detached(results, inputs, constants)
        count = len(prepared.graph.outputs)
        for variable, tensor in zip(prepared.updates, results[count:], strict=True):
            self._variables.write(graph, variable, tensor)
        return [to_array(tensor) for tensor in results[:count]]

    def prepare(self, graph: Graph, arrays: Sequence[Array]) -> None:
        with self._running():
            prepared = self._prepare(graph, arrays, Recipe())
            self._variables.read(graph, prepared.variables)
            self._plan(prepared, False, None)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with torch.inference_mode():
                yield
        except NodeError as error:
            raise RunError(f"rank {self.transport.rank}: {error}") from None
        self.is_in_step = True

    def _prepare(self, graph: Graph, arrays: Sequence[Array], recipe: Recipe) -> _Prepared:
        shapes = tuple([array.shape for array in arrays])
        if graph not in self._prepared:
            self._prepared[graph] = Recent()
        return self._prepared[graph].get(
            (recipe, shapes), lambda: _Prepared(self._compiler.compile(graph, recipe, shapes), self.transport)
        )

    def _plan(
        self, prepared: _Prepared, check_finite: bool, spans: list[Span] | None
    ) -> tuple[Plan, set[int], Observer | None]:
        self.is_in_step = not prepared.offer.peers
        checker = observers.check_finite if check_finite else None

        def lower(agreement: Agreement) -> tuple[Plan, set[int]]:
            graph = prepared.graph
            plan = Lowering(self.transport, prepared.offer.trace, self._compiler.tensor, checker).plan(
                graph,
                [*graph.inputs, *prepared.variables],
                [*graph.outputs, *prepared.updates.values()],
                agreement,
                prepared.in_place.values(),
            )
            weights = [node.attrs["value"] for node in graph.walk() if node.op.name == "Const"]
            return plan, {_address(self._compiler.tensor(weight)) for weight in weights}

        if spans is None or not prepared.offer.peers:
            agreement = self._handshake(prepared.offer)
        else:
            with observers.timed(self.transport, spans, "compare plans"):
                agreement = self._handshake(prepared.offer)
        plan, constants = prepared.plans.get(agreement, lambda: lower(agreement))
        return (plan, constants, checker if spans is None else observers.profiler(self.transport, spans, checker))


def _check_sources(prepared: _Prepared, inputs: Sequence[torch.Tensor], compiler: Compiler) -> None:
    for node, tensor in zip([*prepared.graph.inputs, *prepared.variables], inputs, strict=True):
        observers.refuse_non_finite(node, tensor)
    for node in prepared.graph.walk():
        if node.op.name == "Const":
            observers.refuse_non_finite(node, compiler.tensor(node.attrs["value"]), allow_inf=True)


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _detached(results: list[torch.Tensor], inputs: Sequence[torch.Tensor], constants: set[int]) -> list[torch.Tensor]:
    """Results that share memory with nothing: not with a feed, a constant, a variable or each other."""
    taken = set(map(_address, inputs))
    for at, tensor in enumerate(results):
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
        if address in taken or address in constants or storage.nbytes() != tensor.nbytes or not tensor.is_contiguous():
            results[at] = tensor.clone(memory_format=torch.contiguous_format)
        taken.add(address)
    return results

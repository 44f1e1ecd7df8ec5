"""Native programs as the partitions of a plan whose other nodes run on torch."""

from collections.abc import Sequence
from typing import Any

import torch

from graphsdk.analysis.agreement import Agreement
from graphsdk.ir import Node, Value
from graphsdk.runtime.engines.execution import Prepared, Spans
from graphsdk.runtime.engines.native.engine import NativeEngine, has_kernel_for
from graphsdk.runtime.engines.native.planner import ProgramPlanner, as_argument
from graphsdk.runtime.engines.native.program import ENGINE_NAME
from graphsdk.runtime.engines.native.rules import RULES
from graphsdk.runtime.engines.nodes import is_known
from graphsdk.runtime.engines.partitions import Partition
from graphsdk.runtime.engines.schedule import Step
from graphsdk.runtime.engines.tensors import to_array, to_tensor
from graphsdk.runtime.transport.base import Transport


class Stretches:
    """The Partitioner of the native engine. `plan_outputs` are the values that the whole plan must give."""

    name = ENGINE_NAME

    def __init__(
        self,
        engine: NativeEngine,
        prepared: Prepared,
        agreement: Agreement,
        transport: Transport,
        *,
        plan_outputs: Sequence[Value],
    ) -> None:
        self._planner = ProgramPlanner(engine, prepared, agreement, transport)
        self._graph = prepared.graph
        self._plan_outputs = set(plan_outputs)

    def takes(self, step: Step, *, is_in_place: bool, is_first: bool) -> bool:
        if not all(map(has_kernel_for, step)) or not self._planner.can_communicate(step):
            return False
        return not (is_first and RULES[step[0].op].is_view)  # Alone in a stretch, a view would become a copy.

    def can_extend(self, steps: Sequence[Step], node: Node) -> bool:
        return True

    def partition(self, steps: Sequence[Step]) -> Partition:
        members = {node for step in steps for node in step}

        def is_needed_outside(value: Value) -> bool:
            readers = (user for user in self._graph.users[value] if user not in members)
            return value in self._plan_outputs or any(user is None or not is_known(user) for user in readers)

        needed = [value for step in steps for node in step for value in node.outputs if is_needed_outside(value)]
        # A cache that is overwritten in place is handed on as it is.
        caches = {value: cache for value in needed if (cache := self._cache_behind(value, members))}
        fresh = [value for value in needed if value not in caches]
        call = self._planner.assemble(steps, fresh)
        cache_places = [call.inputs.index(cache) for cache in caches.values()]

        def timed_kernel(spans: Spans, *tensors: torch.Tensor) -> Any:
            arrays = [as_argument(to_array(tensor)) for tensor in tensors]
            call.program.bind(0, arrays)
            results = [*map(to_tensor, call.run(spans)), *(tensors[place] for place in cache_places)]
            return results[0] if len(results) == 1 else results

        def kernel(*tensors: torch.Tensor) -> Any:
            return timed_kernel(None, *tensors)

        return Partition(kernel, list(call.inputs), [*fresh, *caches], timed_kernel=timed_kernel)

    def _cache_behind(self, value: Value, members: set[Node]) -> Value | None:
        """If a value is the new state of a variable that these nodes overwrite, return that variable."""
        if value.node.is_assign:
            value = value.node.input("value")
        node = value.node
        port = node.traits.updated_ports.get(value.index)
        return node.input(port) if port and node in members and node in self._planner.in_place else None

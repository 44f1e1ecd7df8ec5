"""Running a whole graph as one program, with no Python between its nodes and no need for torch."""

from collections.abc import Sequence

from graphsdk.analysis.agreement import Agreement
from graphsdk.ir.dtypes import Array
from graphsdk.ir.graph import Graph
from graphsdk.runtime.engines.execution import Execution, Prepared, Spans
from graphsdk.runtime.engines.native.planner import ProgramPlanner, as_argument
from graphsdk.runtime.engines.schedule import Step, needs_no_call, scheduled
from graphsdk.runtime.engines.variables import Variables
from graphsdk.runtime.transport.base import Transport


class NativeExecution(Execution[list[Array]]):
    """Runs a graph whose every step the native engine takes."""

    def __init__(
        self,
        prepared: Prepared,
        agreement: Agreement,
        transport: Transport,
        variables: Variables,
        *,
        planner: ProgramPlanner,
        steps: Sequence[Step],
    ) -> None:
        super().__init__(prepared, agreement, transport, variables)
        graph = prepared.graph
        self._updates = prepared.updates()
        self._changes_variables_afterwards = bool(self._updates)
        inputs = [node.output(0) for node in (*graph.inputs, *prepared.variables)]
        self._call = planner.assemble(steps, [*graph.outputs, *self._updates.values()], first_inputs=inputs)
        self._bound_write_count = -1

    @classmethod
    def if_possible(
        cls, prepared: Prepared, agreement: Agreement, transport: Transport, variables: Variables
    ) -> "NativeExecution | None":
        """Return the execution, or None if some of the graph must run on torch."""
        graph, engine = prepared.graph, prepared.compiled.native
        if engine is None or not prepared.compiled.is_all_native:
            return None
        planner = ProgramPlanner(engine, prepared, agreement, transport)
        steps = [
            step for step in scheduled(graph, agreement.batches) if not needs_no_call(graph, step[0], planner.in_place)
        ]
        if not all(map(planner.can_communicate, steps)):
            return None
        return cls(prepared, agreement, transport, variables, planner=planner, steps=steps)

    def _compute(self, graph: Graph, feeds: Sequence[Array], spans: Spans) -> list[Array]:
        program = self._call.program
        feeds = list(map(as_argument, feeds))
        program.bind(0, feeds)
        if self._bound_write_count != self._variables.write_count:
            program.bind(len(feeds), self._variables.arrays(graph, self._prepared.variables))
            self._bound_write_count = self._variables.write_count
        try:
            return self._call.run(spans)
        except BaseException:
            self._mark_as_lost(graph, self._prepared.in_place)
            raise

    def _store(self, graph: Graph, results: list[Array], spans: Spans) -> list[Array]:
        for variable in reversed(self._updates):
            self._variables.write(graph, variable, results.pop())
        return results

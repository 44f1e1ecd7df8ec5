"""Making one program of consecutive steps of a graph."""

from collections.abc import Sequence

import numpy as np

from graphsdk.analysis.agreement import Agreement
from graphsdk.analysis.communication import communicates
from graphsdk.errors import RuleError
from graphsdk.ir import Node, TensorType, Value
from graphsdk.ir.dtypes import Array
from graphsdk.runtime.engines.execution import Prepared
from graphsdk.runtime.engines.native.assembler import Assembler
from graphsdk.runtime.engines.native.engine import NativeEngine
from graphsdk.runtime.engines.native.exchanges import shares_memory_with
from graphsdk.runtime.engines.native.expressions import Expression
from graphsdk.runtime.engines.native.program import NativeProgram
from graphsdk.runtime.engines.native.rules import RULES
from graphsdk.runtime.engines.native.rules.collectives import batched_all_reduce
from graphsdk.runtime.engines.native.views import View
from graphsdk.runtime.engines.nodes import NodeError
from graphsdk.runtime.engines.schedule import Step
from graphsdk.runtime.profile import TimedSpan
from graphsdk.runtime.transport.base import Transport


class ProgramCall:
    """A program as a function of arrays. Its first arguments are `inputs`, and its results are new arrays."""

    def __init__(
        self,
        program: NativeProgram,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        last: Node,
        transport: Transport,
    ) -> None:
        """A shortage of memory is reported at the node `last`."""
        self.program = program
        self.inputs = inputs
        self._last = last
        self._pool = transport.pool
        self._outputs = [(value.type, self._pool.serves(value.type.nbytes)) for value in outputs]

    def run(self, spans: list[TimedSpan] | None) -> list[Array]:
        """Run on the inputs that the program is bound to, and return the outputs."""
        try:
            results = [
                self._from_pool(type) if is_large else np.empty(type.sizes, type.dtype.numpy)
                for type, is_large in self._outputs
            ]
            self.program.bind(len(self.inputs), results)
            if spans is None:
                self.program.run()
            else:
                self.program.run_timed(spans)
        except MemoryError as error:
            raise NodeError(self._last.explain(f"there is not enough memory to get this far: {error}")) from None
        return results

    def _from_pool(self, type: TensorType) -> Array:
        return self._pool.empty(type.nbytes).view(type.dtype.numpy).reshape(type.sizes)


def as_argument(array: Array) -> Array:
    """Return the array, or a copy if it is not contiguous and aligned."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


class ProgramPlanner:
    """Makes the programs of one prepared graph, for one rank."""

    def __init__(self, engine: NativeEngine, prepared: Prepared, agreement: Agreement, transport: Transport) -> None:
        self._engine = engine
        self._prepared = prepared
        self._agreement = agreement
        self._transport = transport
        self.in_place = set(prepared.in_place.values())

    def can_communicate(self, step: Step) -> bool:
        """Whether the step's peers, if it has any, share memory with this rank and need no check in Python first."""
        node, transport = step[0], self._transport
        if not communicates(node):
            return True
        members = self._prepared.compiled.trace.members(node.attrs["group"], transport.rank, transport.world_size) or ()
        return shares_memory_with(transport, members) and node.name not in self._agreement.guarded

    def assemble(
        self, steps: Sequence[Step], outputs: Sequence[Value], *, first_inputs: Sequence[Value] = ()
    ) -> ProgramCall:
        """Return one call that computes the outputs. Its inputs are `first_inputs`, and then the others."""
        engine = self._engine
        asm = Assembler(
            self._prepared.graph,
            trace=self._prepared.compiled.trace,
            transport=self._transport,
            processor=engine.processor,
            weights=engine.weights,
            in_place=self.in_place,
            outputs=set(outputs),
        )
        for value in first_inputs:
            asm.declare_input(value)
        try:
            for step in steps:
                _write(asm, step)
            results = asm.own_buffers(outputs)
        except RuleError as error:
            raise NodeError(asm.node.explain(error)) from None
        except MemoryError as error:
            raise NodeError(asm.node.explain(f"there is not enough memory for its weights: {error}")) from None
        arguments = [*asm.inputs.values(), *results]
        program = NativeProgram(
            asm.code, arguments, engine.processor, engine.arena, origins=asm.origins, transport=self._transport
        )
        return ProgramCall(program, list(asm.inputs), outputs, asm.node, self._transport)


def _write(asm: Assembler, step: Step) -> None:
    node = asm.node = step[0]
    results = RULES[node.op].write(asm, node) if len(step) == 1 else batched_all_reduce(asm, step)
    outputs = [value for member in step for value in member.outputs]
    for value, result in zip(outputs, [results] if isinstance(results, View | Expression) else results, strict=True):
        if result is not None:
            asm.define(value, result)

"""Collecting the instructions of consecutive nodes, and keeping track of where each value lies."""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from graphsdk.analysis.communication import CommunicationTrace
from graphsdk.ir import Node, Value, dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.ir.graph import Graph
from graphsdk.runtime.engines.native.encoding import LIMITS, OPERATIONS, Bytecode
from graphsdk.runtime.engines.native.expressions import Expression, load
from graphsdk.runtime.engines.native.processor import Processor
from graphsdk.runtime.engines.native.program import IndexCheck, InstructionOrigin
from graphsdk.runtime.engines.native.views import Buffer, Sizes, View, merge_dims
from graphsdk.runtime.engines.native.weights import WeightStore
from graphsdk.runtime.transport.base import Transport

T = TypeVar("T")

# A chain is stored once it is this long or this deep, which leaves room for the steps of any one more node.
_MAX_FUSED_STEPS = 48
_MAX_FUSED_DEPTH = LIMITS["max_stack_depth"] - 4
# Rough times on one core, which decide only whether threads share an instruction.
_STEP_NANOSECONDS = 0.06
_COPIED_BYTE_NANOSECONDS = 0.03


class Assembler:
    """What the rules write to.

    A value is either a View, or an Expression that its only reader will extend or store.

    Attributes:
        node: The node whose rule is running. Its instructions are reported under its name.
        inputs: The values that come from outside, in the order of their first use.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        trace: CommunicationTrace,
        transport: Transport,
        processor: Processor,
        weights: WeightStore,
        in_place: Collection[Node],
        outputs: Collection[Value],
    ) -> None:
        """`in_place` has the nodes that overwrite their variables, and `outputs` the values to give at the end."""
        self.graph = graph
        self.trace = trace
        self.transport = transport
        self.weights = weights
        self.in_place = in_place
        self.node = graph.nodes[-1]
        self.code = Bytecode()
        self.origins: list[InstructionOrigin] = []
        self.inputs: dict[Value, Buffer] = {}
        self._processor = processor
        self._outputs = outputs
        self._views: dict[Value, View] = {}
        self._expressions: dict[Value, Expression] = {}
        self._shared: dict[Hashable, Any] = {}

    # Instructions and memory.

    def emit(
        self,
        instruction: str,
        *,
        nanoseconds: float = 0,
        check: IndexCheck | None = None,
        bytes_sent: int | None = None,
        **fields: Any,
    ) -> None:
        """Add an instruction with these fields. `nanoseconds` is a guess of its time, if threads can share it."""
        self.code.append(instruction, self._processor.tasks_for(nanoseconds), fields)
        self.origins.append(InstructionOrigin(self.node, check, bytes_sent))

    def allocate(self, shape: Sizes, dtype: DataType = dtypes.FP32) -> View:
        return View.whole(Buffer(math.prod(shape) * dtype.itemsize), dtype, shape)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return what `make` gave the first time for this key, so that several nodes share its instructions."""
        if key not in self._shared:
            self._shared[key] = make()
        result: T = self._shared[key]
        return result

    def compute(self, expression: Expression, target: View) -> View:
        """Store an expression in a view whose rows are contiguous, and return that view."""
        steps = expression.steps
        if steps[-1].operation == f"round_to_{target.dtype}":  # Storing does that anyway.
            steps = steps[:-1]
        operands = [step.operand.broadcast_to(target.shape) for step in steps if step.operand]
        result, *merged = merge_dims([target, *operands])
        assert result.has_contiguous_rows and expression.depth <= LIMITS["max_stack_depth"]
        next_operand = iter(merged).__next__
        encoded = [
            {"operation": OPERATIONS[operation], "constant": constant, "operand": operand and next_operand()}
            for operation, operand, constant in steps
        ]
        nanoseconds = target.size * len(steps) * _STEP_NANOSECONDS
        self.emit(
            "Map", nanoseconds=nanoseconds, loop=result.shape, result=result, step_count=len(steps), steps=encoded
        )
        return target

    def copy(
        self, source: View, target: View, *, indices: View | None = None, source_step: int = 0, target_step: int = 0
    ) -> View:
        """Copy a view into another of its shape and dtype, and return the target. instructions.h explains `indices`."""
        assert source.shape == target.shape and source.dtype is target.dtype
        operands = [source, target] if indices is None else [source, target, indices.broadcast_to(source.shape)]
        merged = merge_dims(operands)
        self.emit(
            "Copy",
            nanoseconds=source.nbytes * _COPIED_BYTE_NANOSECONDS,
            loop=merged[0].shape,
            element_bytes=source.dtype.itemsize,
            source=merged[0],
            target=merged[1],
            indices=indices and merged[2],
            source_step=source_step,
            target_step=target_step,
        )
        return target

    def contiguous(self, view: View) -> View:
        """Return the view, or a copy if it is not contiguous."""
        return view if view.is_contiguous else self.copy(view, self.allocate(view.shape, view.dtype))

    def with_contiguous_rows(self, view: View) -> View:
        return view if view.has_contiguous_rows else self.contiguous(view)

    def reshaped(self, view: View, shape: Sizes) -> View:
        """Return the view in another shape, as a copy if need be."""
        result = view.reshaped(shape) or self.contiguous(view).reshaped(shape)
        assert result is not None
        return result

    def checked_indices(self, value: Value, *, lowest: int, highest: int, wrap: int = 0, check: IndexCheck) -> View:
        """Return a value as int64 indices within these limits. The run ends with the error of `check` if one is not.

        They are a copy, so that nobody can change them between the check and their use.
        """

        def copy_and_check() -> View:
            indices = self.compute(self.expression(value), self.allocate(value.type.sizes, dtypes.INT64))
            self.emit(
                "CheckIndices",
                check=check,
                indices=indices,
                count=indices.size,
                lowest=lowest,
                highest=highest,
                wrap=wrap,
            )
            return indices

        return self.once(("indices", value, lowest, highest, wrap), copy_and_check)

    # Reading and defining values.

    def view(self, value: Value) -> View:
        """Return where a value lies, after storing it if it is still an expression."""
        view = self._views.get(value)
        if view is None:
            view = self._store(value, value.type.dtype) if value in self._expressions else self._source(value)
            self._views[value] = view
        return view

    def floats(self, value: Value) -> View:
        """Return a value of a float type as fp32."""
        if value.type.dtype is dtypes.FP32:
            return self.view(value)
        return self.once(("floats", value), lambda: self._store(value, dtypes.FP32))

    def expression(self, value: Value, shape: Sizes | None = None) -> Expression:
        """Return a value for use in an expression of `shape`. It is stored first if it would be computed repeatedly."""
        pending = self._expressions.get(value)
        if pending is None or value in self._views or (shape is not None and shape != value.type.shape):
            return load(self.view(value))
        return pending

    def pending(self, value: Value) -> Expression | None:
        """Return the expression of a value that has not been stored."""
        return None if value in self._views else self._expressions.get(value)

    def define(self, value: Value, result: View | Expression) -> None:
        """Record a node's output. A float or an int64 is cast to the value's dtype."""
        dtype = value.type.dtype
        if isinstance(result, View) and result.dtype is dtype:
            assert result.shape == value.type.shape, f"{value} is not {result.shape}"
            self._views[value] = result
            return
        expression = (load(result) if isinstance(result, View) else result).cast(dtype)
        self._expressions[value] = expression
        is_too_large = len(expression.steps) > _MAX_FUSED_STEPS or expression.depth > _MAX_FUSED_DEPTH
        if is_too_large or len(self.graph.users[value]) > 1 or value in self._outputs:
            self.view(value)

    def is_used(self, value: Value) -> bool:
        return bool(self.graph.users[value]) or value in self._outputs

    def _store(self, value: Value, dtype: DataType) -> View:
        expression = self.pending(value)
        reader = self.node
        if expression is not None:
            self.node = value.node
        view = self.compute(expression or load(self.view(value)), self.allocate(value.type.sizes, dtype))
        self.node = reader
        return view

    def _source(self, value: Value) -> View:
        """Return the view of a value that no rule has defined."""
        type = value.type
        if value.node.is_constant:
            return self.weights.plain(value.node.attrs["value"])
        if type.ints is not None:
            return self.weights.place(np.array(type.ints, type.dtype.numpy).reshape(type.sizes))
        return self.declare_input(value)

    def declare_input(self, value: Value) -> View:
        """Make a value the program's next input."""
        type = value.type
        self.inputs[value] = Buffer(type.nbytes, is_input=True)
        self._views[value] = View.whole(self.inputs[value], type.dtype, type.sizes)
        return self._views[value]

    def own_buffers(self, values: Sequence[Value]) -> list[Buffer]:
        """Return a buffer for each value that holds just that value. Where there is none, the value is copied."""
        buffers: dict[Buffer, None] = {}
        for value in values:
            view = self.view(value)
            is_whole = view.is_contiguous and view.nbytes == view.buffer.nbytes
            if not is_whole or not view.buffer.is_temporary or view.buffer in buffers:
                view = self.copy(view, self.allocate(view.shape, view.dtype))
            buffers[view.buffer] = None
        return list(buffers)

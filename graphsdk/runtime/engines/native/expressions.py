"""Element-wise computations that have not been stored yet. Their chains become one instruction."""

from typing import NamedTuple

from graphsdk.ir import dtypes
from graphsdk.ir.dtypes import DataType
from graphsdk.runtime.engines.native.views import Sizes, View

FLOAT_TYPES = dtypes.HALVES | {dtypes.FP32}
COMPUTED_TYPES = FLOAT_TYPES | dtypes.INDICES | {dtypes.BOOL}  # The core can only copy the others.


class StackStep(NamedTuple):
    """One step of the core's stack machine. instructions.h lists the operations."""

    operation: str
    operand: View | None = None
    constant: float = 0.0


class Expression(NamedTuple):
    """Steps that leave one entry on the stack, and the views among them broadcast to one shape.

    The entry holds exactly a value of `dtype`: for a half type it has been rounded, and for int32 wrapped. The
    operators + and * compute in fp32.
    """

    steps: tuple[StackStep, ...]
    dtype: DataType
    depth: int = 1  # the most entries that the stack holds at a time

    def then(self, operation: str, *others: "Expression | float", dtype: DataType = dtypes.FP32) -> "Expression":
        """Return an operation on this value and the others."""
        steps, depth = self.steps, self.depth
        for below, other in enumerate(others, 1):
            operand = other if isinstance(other, Expression) else constant(other)
            steps += operand.steps
            depth = max(depth, below + operand.depth)
        return Expression((*steps, StackStep(operation)), dtype, depth)

    def __add__(self, other: "Expression | float") -> "Expression":  # type: ignore[override]
        return self.then("add", other)

    def __mul__(self, other: "Expression | float") -> "Expression":  # type: ignore[override]
        return self.then("multiply", other)

    def negated_truth(self) -> "Expression":
        """Return True where this float or bool is 0."""
        return self.then("equal", 0, dtype=dtypes.BOOL)

    def cast(self, dtype: DataType) -> "Expression":
        """Return the value in another dtype. Floats cannot become integers."""
        if dtype is self.dtype:
            return self
        if dtype in dtypes.INDICES:
            if self.dtype is dtypes.BOOL:
                return self.then("bool_to_int", dtype=dtype)
            return self.then("wrap_to_int32", dtype=dtype) if dtype is dtypes.INT32 else self._replace(dtype=dtype)
        floats = self.then("int_to_float") if self.dtype in dtypes.INDICES else self
        if dtype is dtypes.BOOL:
            return floats.negated_truth().negated_truth()
        return floats._replace(dtype=dtype) if dtype is dtypes.FP32 else floats.then(f"round_to_{dtype}", dtype=dtype)

    def reshaped(self, old_shape: Sizes, shape: Sizes) -> "Expression | None":
        """Return the same elements in another shape, or None if one of the views does not allow that."""
        steps = []
        for step in self.steps:
            view = step.operand and step.operand.broadcast_to(old_shape).reshaped(shape)
            if step.operand and not view:
                return None
            steps.append(step._replace(operand=view))
        return self._replace(steps=tuple(steps))


def load(view: View) -> Expression:
    return Expression((StackStep("load", view),), view.dtype)


def constant(value: float) -> Expression:
    return Expression((StackStep("constant", constant=value),), dtypes.FP32)

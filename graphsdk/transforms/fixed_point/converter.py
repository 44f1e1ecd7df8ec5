"""The integer graph that is being built, as the rules see it.

A float of the old graph has two forms in the new one. A fixed value is an int32 with `frac_bits` bits of fraction. An
accumulator is an exact product or sum with twice as many bits of fraction. It is held in two int64 limbs, along an
extra last dimension. `Widen` turns the first form into the second, and `Narrow` rounds the second to the first.
"""

import dataclasses
from typing import NamedTuple

from graphsdk.builder import Replay, TensorHolder
from graphsdk.ir import Node, Value, dtypes
from graphsdk.ir.graph import Graph
from graphsdk.ops import fixed

Tensor = TensorHolder


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """The settings that the user gave to `fixed_point`."""

    frac_bits: int
    rounding: fixed.Rounding
    exact_functions: bool


class Accumulator(NamedTuple):
    """A result that has not been rounded yet."""

    limbs: Tensor
    divisor: Tensor | None = None  # what a mean has yet to be divided by


def is_float(value: Value) -> bool:
    """Whether the value holds floats. One in a block format does."""
    return dtypes.unpacked(value.type.dtype) in dtypes.FLOATS


def touches_floats(node: Node) -> bool:
    return any(map(is_float, (*node.operands, *node.outputs)))


class Converter:
    """Builds the fixed-point form of one graph. Its methods take values of the old graph, and return new tensors.

    Attributes:
        accumulators: The accumulators of the values that crossed between ranks unrounded.
    """

    def __init__(self, graph: Graph, arithmetic: Arithmetic) -> None:
        self.replay = Replay(graph)
        self.draft = self.replay.draft
        self.frac_bits = arithmetic.frac_bits
        self.rounding = arithmetic.rounding
        self.exact_functions = arithmetic.exact_functions
        self.accumulators: dict[Value, Accumulator] = {}

    def tensor(self, value: Value) -> Tensor:
        """Return what stands for the value: a fixed value for a float, and the same elements for anything else."""
        return self.replay.tensor_for(value)

    def to_fixed(self, value: Value) -> Tensor:
        """Return the value as a fixed value, even if it is an integer or a bool."""
        if is_float(value):
            return self.tensor(value)
        return fixed.ToFixed(self.tensor(value), frac_bits=self.frac_bits)

    def widen(self, value: Value) -> Tensor:
        """Return the limbs of an accumulator that holds the value as it was rounded."""
        return fixed.Widen(self.to_fixed(value), frac_bits=self.frac_bits)

    def narrow(self, accumulator: Accumulator) -> Tensor:
        """Round an accumulator to a fixed value."""
        return fixed.Narrow(accumulator.limbs, accumulator.divisor, frac_bits=self.frac_bits, rounding=self.rounding)

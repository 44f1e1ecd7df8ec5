"""How another engine takes its share of a plan whose remaining nodes run on torch."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from graphsdk.ir import Node, Value
from graphsdk.runtime.engines.kernels import Kernel
from graphsdk.runtime.engines.schedule import Step


class Partition(NamedTuple):
    """One call that computes several nodes."""

    kernel: Kernel
    inputs: list[Value]
    outputs: list[Value]
    timed_kernel: Kernel | None = None  # as in KernelCall


class Partitioner(Protocol):
    """An engine that computes runs of consecutive nodes."""

    name: str

    def takes(self, step: Step, *, is_in_place: bool, is_first: bool) -> bool:
        """Whether the step runs on this engine.

        `is_in_place` tells whether it may overwrite the state that it updates, and `is_first` whether it would start
        a partition.
        """

    def can_extend(self, steps: Sequence[Step], node: Node) -> bool:
        """Whether a node that the engine takes can join the partition that holds these steps."""

    def partition(self, steps: Sequence[Step]) -> Partition:
        """Return one call that computes these steps."""

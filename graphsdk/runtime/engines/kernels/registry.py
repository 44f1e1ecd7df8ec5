"""The tables in which kernels are registered, and the check that an operator has the kernels that it needs.

What is registered is a function that makes a kernel. It is called once for each node, whose shapes and static inputs
are all known by then, and should do there whatever need not be repeated in each run. The kernel is called with the
node's other inputs in the order of their ports, with None for an absent one. It returns a tensor, or a sequence of
them for several outputs. It never writes to an input, unless its table says so.
"""

from collections.abc import Callable
from typing import Any

import torch

from graphsdk.ir import Node, OpDef, OpTable
from graphsdk.ir.dtypes import Array
from graphsdk.ir.rule import DeclarationError
from graphsdk.ir.traits import Role
from graphsdk.runtime.transport.group import Group

Tensor = torch.Tensor
Kernel = Callable[..., Any]
KernelMaker = Callable[[Node], Kernel]
# Clips fixed-point values to their range, and reports those that were outside it.
Saturate = Callable[[Array], Array]

KERNELS: OpTable[KernelMaker] = OpTable("kernel")
kernel = KERNELS.register

# For operators whose kernel takes only some nodes. The function tells which, and the others run as the decomposition.
KERNEL_LIMITS: OpTable[Callable[[Node], bool]] = OpTable("limit of its kernel")
kernel_covers = KERNEL_LIMITS.register

# For operators with the trait `collective`. The maker also gets the group of ranks that the node runs on.
COLLECTIVE_KERNELS: OpTable[Callable[[Node, Group], Kernel]] = OpTable("kernel that communicates")
collective_kernel = COLLECTIVE_KERNELS.register

# For operators with the trait `saturates`. The maker also gets the function that clips and reports.
SATURATING_KERNELS: OpTable[Callable[[Node, Saturate], Kernel]] = OpTable("kernel that saturates")
saturating_kernel = SATURATING_KERNELS.register

# For operators with the trait `can_overwrite_input`. The maker also gets the position of the input that the kernel may
# write its result over. That input has the output's shape, and all inputs have the output's float dtype.
OVERWRITING_KERNELS: OpTable[Callable[[Node, int], Kernel]] = OpTable("kernel that overwrites an input")
overwriting_kernel = OVERWRITING_KERNELS.register

# For operators with the trait `updated_ports` or `optimizer_step`. The kernel writes the new state over the old.
IN_PLACE_KERNELS: OpTable[KernelMaker] = OpTable("kernel that updates its state in place")
in_place_kernel = IN_PLACE_KERNELS.register

# An optional faster kernel for a node whose other outputs are unused. It returns None for each of those.
FIRST_OUTPUT_KERNELS: OpTable[KernelMaker] = OpTable("kernel that computes only the first output")
first_output_kernel = FIRST_OUTPUT_KERNELS.register


def identity(x: Tensor) -> Tensor:
    """Return the input. This is the kernel of any node that has nothing to do."""
    return x


def check_kernels_of(op: OpDef) -> None:
    """Raise DeclarationError if the operator cannot run, or lacks a kernel that its traits promise."""
    traits = op.traits

    def refuse(problem: str, decorator: str) -> None:
        raise DeclarationError(f"{op.name} {problem}; register one with @{decorator} in {__package__}")

    if traits.opaque:
        return  # A graph with one is refused before a run.
    if traits.collective:
        if op not in COLLECTIVE_KERNELS:
            refuse("cannot run, because it is a collective with no kernel", "collective_kernel")
    elif traits.saturates:
        if op not in SATURATING_KERNELS:
            refuse("cannot run, because it has the trait saturates but no kernel that does", "saturating_kernel")
    # The plan itself provides inputs, weights and branches, so those need no kernel.
    elif traits.role is Role.COMPUTE and op not in KERNELS and op.rules.decomposition is None:
        refuse("cannot run, because it has neither a decomposition nor a kernel", "kernel")

    if traits.can_overwrite_input and op not in OVERWRITING_KERNELS:
        refuse("has the trait can_overwrite_input but no kernel that overwrites an input", "overwriting_kernel")
    if traits.updated_ports and op not in IN_PLACE_KERNELS:
        refuse("has the trait updated_ports but no kernel that updates them in place", "in_place_kernel")
    if traits.optimizer_step and op not in IN_PLACE_KERNELS:
        refuse("has the trait optimizer_step but no kernel that updates its state in place", "in_place_kernel")

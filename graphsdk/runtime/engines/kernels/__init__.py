"""The torch kernels, in files named as those of `graphsdk.ops`."""

from graphsdk.ir import REGISTRY
from graphsdk.ir.rule import DeclarationError
from graphsdk.ir.traits import Role
from graphsdk.runtime.engines.kernels import (  # noqa: F401  (importing them registers their kernels)
    attention,
    attention_blocks,
    dropout,
    elementwise,
    fixed,
    hcom,
    indexing,
    linalg,
    loss,
    moe,
    nn,
    optimizers,
    reduce,
    shape,
)
from graphsdk.runtime.engines.kernels.registry import KERNELS, Kernel

__all__ = ["KERNELS", "Kernel"]


def _check_that_every_operator_can_run() -> None:
    for op in REGISTRY.values():
        if op.traits.collective:
            can_run = op in hcom.COLLECTIVES
        elif op.traits.saturates:
            can_run = op in fixed.SATURATING_KERNELS
        else:  # The plan itself provides inputs, weights and branches.
            can_run = op in KERNELS or op.rules.decomposition is not None or op.traits.role is not Role.COMPUTE
        if not can_run:
            raise DeclarationError(f"{op.name} cannot run; give it a decomposition, or a kernel in {__name__}")


_check_that_every_operator_can_run()

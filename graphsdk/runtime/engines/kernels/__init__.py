"""The torch kernels. An operator's kernel is in the file that has the name of its family in `graphsdk.ops`.

The other files hold what several families share: `registry`, `conversions`, `packed`, `attention_flash`,
`attention_blocks` and `integers`. If has no kernel here, because it runs the plans of its branches; see `lowering`.
"""

from graphsdk.ir import REGISTRY
from graphsdk.runtime.engines.kernels import (  # noqa: F401  (importing them registers their kernels)
    activations,
    arithmetic,
    attention,
    attention_training,
    bitwise,
    channel_norms,
    convolution,
    convolution_fused,
    copies,
    creation,
    dropout,
    fixed,
    functions,
    grouped_matmul,
    hcom,
    hcom_matmul,
    indexing,
    indexing_nd,
    joining,
    linalg,
    logic,
    loss,
    moe,
    nn,
    optimizers,
    padding,
    patterns,
    pooling,
    products,
    reduce,
    resizing,
    rounding,
    search,
    shape,
    slicing,
    state,
    trigonometry,
)
from graphsdk.runtime.engines.kernels.registry import KERNELS, Kernel, check_kernels_of

__all__ = ["KERNELS", "Kernel"]

for _op in REGISTRY.values():
    check_kernels_of(_op)

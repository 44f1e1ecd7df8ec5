"""The rules that translate operators to standard ONNX. Importing this package fills `emitter.RULES`.

Each module has the name of the family in `graphsdk.ops` that it translates, but `images`, `integers` and `limits` hold
helpers. An operator that has a decomposition needs no rule.
"""

from graphsdk.formats.onnx.rules import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    bitwise,
    channel_norms,
    control,
    convolution,
    copies,
    creation,
    functions,
    grouped_matmul,
    indexing,
    indexing_nd,
    joining,
    linalg,
    logic,
    moe,
    nn,
    padding,
    pooling,
    products,
    reduce,
    rounding,
    search,
    shape,
    slicing,
    state,
    trigonometry,
)

"""The rules that turn ONNX's operators into graphsdk's, in a file for each family. `registry.py` says how they look."""

from graphsdk.formats.onnx.importing.rules import (  # noqa: F401  (Importing them fills IMPORT_RULES.)
    attention,
    control,
    convolution,
    creation,
    elementwise,
    indexing,
    linalg,
    nn,
    quantization,
    reductions,
    resampling,
    shapes,
    slicing,
)

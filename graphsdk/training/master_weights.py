"""Master weights: the fp32 copies that an optimiser updates in place of variables in half precision."""

from graphsdk.ir import FileWeight, MissingWeight, Weight, dtypes
from graphsdk.ir.weights.derived import Widened

MASTER_SLOT = "master"


def master_name(variable_name: str) -> str:
    return f"{variable_name}/{MASTER_SLOT}"


def widened(weight: Weight) -> Weight:
    """Return the fp32 values of a weight in half precision, without reading it."""
    if isinstance(weight, MissingWeight):
        return weight.converted(dtypes.FP32)
    if isinstance(weight, FileWeight) and weight.dtype is weight.stored.dtype:  # A rank can read this by itself.
        return FileWeight(weight.stored, dtypes.FP32, weight.block)
    return Widened(weight)

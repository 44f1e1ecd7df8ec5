"""Arranging a tensor for HcomReduceScatter, which cuts only dimension 0."""

from graphsdk import ops
from graphsdk.builder import TensorHolder, with_provenance


def blocks_along_rows(x: TensorHolder, dim: int, count: int) -> TensorHolder:
    """Cut a dimension into equal blocks, and join those along dimension 0. `dim` is not negative."""
    if dim == 0:
        return x
    with with_provenance(only_moves=True):
        return ops.ConcatV2(ops.Split(dim, x, count, num_split=count), 0)

"""The operators that only rearrange elements. Most give another view of their input, and need no instruction."""

import numpy as np

from graphsdk import ops
from graphsdk.ir import Node
from graphsdk.ops.slicing import key_of
from graphsdk.runtime.engines.native.assembler import Assembler
from graphsdk.runtime.engines.native.rules.registry import Result, rule
from graphsdk.runtime.engines.native.views import View


@rule(ops.Identity, ops.StopGradient, ops.Reshape, ops.Squeeze, ops.Unsqueeze, is_view=True)
def reshape(asm: Assembler, node: Node) -> Result:
    x = node.input("x")
    pending = asm.pending(x)
    reshaped = pending and pending.reshaped(x.type.sizes, node.type.sizes)
    return reshaped or asm.reshaped(asm.view(x), node.type.sizes)


@rule(ops.Assign, is_view=True)
def assign(asm: Assembler, node: Node) -> View:
    """It only passes the value on. The rank stores that in the variable once the run has succeeded."""
    return asm.view(node.input("value"))


@rule(ops.Transpose, is_view=True)
def transpose(asm: Assembler, node: Node) -> View:
    return asm.view(node.input("x")).permuted(node.static_ints("perm"))


@rule(ops.BroadcastTo, is_view=True)
def broadcast_to(asm: Assembler, node: Node) -> View:
    return asm.view(node.input("x")).broadcast_to(node.type.sizes)


@rule(ops.Fill, is_view=True)
def fill(asm: Assembler, node: Node) -> View:
    return asm.reshaped(asm.view(node.input("value")), ()).broadcast_to(node.type.sizes)


def zeros(asm: Assembler, node: Node) -> View:
    """Return zeros of the node's type, which take the memory of one element."""
    return asm.weights.place(np.zeros((), node.type.dtype.numpy)).broadcast_to(node.type.sizes)


rule(ops.ZerosLike, is_view=True)(zeros)


@rule(ops.Range)
def range_(asm: Assembler, node: Node) -> View:
    (start,), (step,), (count,) = node.static_ints("start"), node.static_ints("delta"), node.type.sizes
    return asm.weights.place((start + step * np.arange(count)).astype(node.type.dtype.numpy))


@rule(ops.Slice, is_view=True)
def slice_(asm: Assembler, node: Node) -> View:
    bounds = zip(node.static_ints("offsets"), node.type.sizes, strict=True)
    return asm.view(node.input("x")).indexed([slice(start, start + size) for start, size in bounds])


@rule(ops.StridedSlice, is_view=True)
def strided_slice(asm: Assembler, node: Node) -> View:
    x = asm.view(node.input("x"))
    key = key_of(node, len(x.shape))
    assert key is not None
    return x.indexed(key)


def _parts(whole: View, dim: int, sizes: list[int]) -> list[View]:
    starts = np.cumsum([0, *sizes[:-1]]).tolist()
    return [whole.narrowed(dim, start, size) for start, size in zip(starts, sizes, strict=True)]


@rule(ops.Split, ops.SplitV, is_view=True)
def split(asm: Assembler, node: Node) -> list[View]:
    (dim,) = node.static_ints("split_dim")
    return _parts(asm.view(node.input("x")), dim, [type.sizes[dim] for type in node.types])


@rule(ops.ConcatV2, when=lambda node: all(value.type.dtype is node.type.dtype for value in node.input_list("x")))
def concat(asm: Assembler, node: Node) -> View:
    (dim,) = node.static_ints("concat_dim")
    sources = list(map(asm.view, node.input_list("x")))
    result = asm.allocate(node.type.sizes, node.type.dtype)
    for source, target in zip(sources, _parts(result, dim, [source.shape[dim] for source in sources]), strict=True):
        asm.copy(source, target)
    return result

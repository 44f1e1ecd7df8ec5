"""Matrix products."""

import collections
import re
from collections.abc import Sequence

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.formats.onnx.importing.registry import import_rule
from graphsdk.formats.onnx.importing.rules.common import rank, sizes_of, vector_of
from graphsdk.ir import dtypes
from graphsdk.ops.define import Tensor
from graphsdk.ops.rules.tensors import count_up_to, size_of


@import_rule("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """A vector is a row on the left and a column on the right. An unknown rank is taken to be 2 or more."""
    if b.shape is not None and len(b.shape) == 1:
        return ops.Squeeze(matmul(a, ops.Unsqueeze(b, axes=[1])), axis=[-1])
    if a.shape is not None and len(a.shape) == 1:
        return ops.Squeeze(matmul(ops.Unsqueeze(a, axes=[0]), b), axis=[-2])
    if a.data_type in dtypes.FLOATS or a.data_type is dtypes.INT32:
        return a @ b
    return ops.ReduceSum(a[..., None] * b[..., None, :, :], [-2])  # graphsdk has no product for the other integers.


@import_rule("Gemm")
def _gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    require(a.data_type in dtypes.FLOATS, f"the dtype {a.data_type} is not supported, only floats")
    if a.shape is not None and len(a.shape) == 1:
        return _gemm(a[None], b, c, alpha=alpha, beta=beta, transA=0, transB=transB)[0]
    if a.shape is not None and len(a.shape) > 2:
        product = ops.BatchMatMul(a, b, adj_x1=bool(transA), adj_x2=bool(transB))
    else:
        is_bias = c is not None and alpha == beta == 1 and b.shape and c.shape == (b.shape[0 if transB else -1],)
        product = ops.MatMul(a, b, c if is_bias else None, transpose_x1=bool(transA), transpose_x2=bool(transB))
        if is_bias:
            return product
    if alpha != 1:
        product = product * alpha
    if c is None or beta == 0:
        return product
    return product + (c if beta == 1 else c * beta)


# A tensor, with a label for each dimension. Those under "..." have the labels "0", "1" and so on, from the end.
_Labelled = tuple[Tensor, list[str]]


@import_rule("Einsum")
def _einsum(*inputs: Tensor, equation: str) -> Tensor:
    terms, arrow, result = equation.replace(" ", "").partition("->")
    require(len(terms.split(",")) == len(inputs), f"the equation {equation!r:.60} is not for {len(inputs)} inputs")
    operands = [(x, _labels(term, rank(x))) for x, term in zip(inputs, terms.split(","), strict=True)]
    counts = collections.Counter(label for _, labels in operands for label in labels)
    dotted = sorted(filter(str.isdecimal, counts), key=int, reverse=True)
    if not arrow:
        wanted = dotted + sorted(label for label, count in counts.items() if count == 1 and label.isalpha())
    else:
        wanted = _labels(result, len(result.replace("...", "")) + (len(dotted) if "..." in result else 0))
    is_valid = len(set(wanted)) == len(wanted) and set(wanted) <= set(counts)
    require(is_valid, f"the result of the equation {equation!r:.60} repeats a letter, or has one that no input has")

    operands = [_diagonals(operand) for operand in operands]
    product = operands[0]
    for position, operand in enumerate(operands[1:], start=1):
        needed_later = set(wanted).union(*(labels for _, labels in operands[position + 1 :]))
        product = _contract(product, operand, needed_later)
    return _ordered(_summed_except(product, set(wanted)), wanted)


def _labels(term: str, rank: int) -> list[str]:
    require(re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", term), f"the term {term!r:.40} is not valid")
    before, dots, after = term.partition("...")
    dotted = rank - len(before) - len(after)
    require(dotted >= 0 if dots else dotted == 0, f"the term {term!r:.40} does not fit {rank} dimensions")
    return [*before, *map(str, reversed(range(dotted))), *after]


def _ordered(operand: _Labelled, order: Sequence[str]) -> Tensor:
    x, labels = operand
    return x if labels == list(order) else ops.Transpose(x, [labels.index(label) for label in order])


def _diagonals(operand: _Labelled) -> _Labelled:
    """Keep only the diagonal of the dimensions that have the same label."""
    x, labels = operand
    for second, label in enumerate(labels):
        if (first := labels.index(label)) != second:
            others = [dim for dim in range(len(labels)) if dim not in (first, second)]
            squares = ops.Reshape(ops.Transpose(x, [*others, first, second]), [-1], axis=len(others))
            size = size_of(x, first)
            diagonal = ops.GatherV2(squares, count_up_to(x, size) * (size + 1), -1)
            return _diagonals((diagonal, [*(labels[dim] for dim in others), label]))
    return operand


def _summed_except(operand: _Labelled, kept: set[str]) -> _Labelled:
    x, labels = operand
    axes = [dim for dim, label in enumerate(labels) if label not in kept]
    return (ops.ReduceSum(x, axes) if axes else x), [label for label in labels if label in kept]


def _contract(left: _Labelled, right: _Labelled, needed: set[str]) -> _Labelled:
    """Multiply two operands as batches of matrices, and sum over the labels that they share and that are not needed."""
    left = _summed_except(left, needed | set(right[1]))
    right = _summed_except(right, needed | set(left[1]))
    batch = [label for label in left[1] if label in right[1] and label in needed]
    depth = [label for label in left[1] if label in right[1] and label not in needed]
    rows = [label for label in left[1] if label not in right[1]]
    columns = [label for label in right[1] if label not in left[1]]
    a, b = _ordered(left, batch + rows + depth), _ordered(right, batch + depth + columns)
    row_sizes = sizes_of(a)[len(batch) : len(batch) + len(rows)]
    column_sizes = sizes_of(b)[len(batch) + len(depth) :]
    product = matmul(_as_matrices(a, len(batch), len(rows)), _as_matrices(b, len(batch), len(depth)))
    sizes = [*sizes_of(product)[: len(batch)], *row_sizes, *column_sizes]
    return ops.Reshape(product, vector_of(product, sizes)), batch + rows + columns


def _as_matrices(x: Tensor, batch_rank: int, row_rank: int) -> Tensor:
    if row_rank != 1:
        x = ops.Reshape(x, [-1], axis=batch_rank, num_axes=row_rank)
    return x if rank(x) == batch_rank + 2 else ops.Reshape(x, [-1], axis=batch_rank + 1)

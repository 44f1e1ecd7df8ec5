"""Making a node that computes only a piece of what another does, from inputs that are already cut."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

from graphsdk import ops
from graphsdk.builder import Replay, TensorHolder, scopes
from graphsdk.ir import REGISTRY, Node, Value, dims, dtypes
from graphsdk.ir.dims import Dim
from graphsdk.ir.marks import SHARE_MARK
from graphsdk.ops import linalg
from graphsdk.transforms.shard.labels import ATTENTIONS, TRAINING_ATTENTIONS, Label, shape


class Span(NamedTuple):
    """A part of a dimension, in fractions of its size, so that it means the same for heads and for their columns."""

    start: Fraction
    stop: Fraction

    def bounds(self, size: Dim) -> tuple[int, int]:
        return int(self.start * int(size)), int(self.stop * int(size))

    def of(self, size: Dim) -> Dim:
        share = self.stop - self.start
        return dims.from_element(dims.over(dims.times(dims.to_element(size), share.numerator), share.denominator))


Cuts = Sequence[tuple[Label, Span]]
Make = Callable[..., Node]  # Replay.copy, or something like it


def localize(replay: Replay, make: Make, node: Node, inputs: list[Value | None], cuts: Cuts) -> list[TensorHolder]:
    """The node's outputs under these cuts. Where a label is reduced, they are partial and lack any bias."""
    op, attrs, new_op = node.op.name, dict(node.attrs), node.op
    partial = [(label, span) for label, span in cuts if label.reduction]
    local = list(shape(node.outputs[0])) if node.types else []
    for label, span in cuts:
        if 0 in label.outputs:
            local[label.outputs[0]] = span.of(local[label.outputs[0]])
    if cuts and op in ("Reshape", "Squeeze", "Unsqueeze"):
        new_op, attrs, inputs = REGISTRY["Reshape"], {"axis": 0, "num_axes": -1}, [inputs[0], replay.sizes(local)]
    elif cuts and op in ("Fill", "BroadcastTo", "Slice", "StridedSliceGrad"):
        inputs[0 if op == "Fill" else -1] = replay.sizes(local)
    elif op in ATTENTIONS:
        for label, span in cuts:
            if label.inputs.get(0) != 0:
                attrs["num_heads" if label.leader is None else "num_key_value_heads"] = span.of(label.units)
    elif op in TRAINING_ATTENTIONS:
        for span in (span for label, span in cuts if label.inputs[0] != 0):
            attrs |= {name: span.of(attrs[name]) for name in ("num_heads", "num_key_value_heads")}
    elif partial and op in linalg.MATMULS and linalg.bias_of(node):
        inputs[2] = None
    elif partial and op == "GatherV2":
        return [_look_up_own_rows(replay, make, node, inputs, *partial[0])]
    outputs = [replay.tensor(value) for value in make(node, op=new_op, inputs=inputs, attrs=attrs).outputs]
    for _, span in partial if op == "ReduceMean" else ():
        share = span.stop - span.start
        with scopes.marked({SHARE_MARK: share.as_integer_ratio()}):
            outputs = [outputs[0] * float(share)]
    return outputs


def _look_up_own_rows(
    replay: Replay, make: Make, node: Node, inputs: list[Value | None], label: Label, span: Span
) -> TensorHolder:
    """Rows that another rank holds come out as zeros. An index that nobody holds is still an error."""
    table, picks, axis = inputs
    assert table is not None and picks is not None
    start, stop = span.bounds(label.units)
    indices = replay.tensor(picks)
    tests = [ops.Less(indices, start)] if span.start > 0 else []
    tests += [ops.GreaterEqual(indices, stop)] if span.stop < 1 else []
    if not tests:
        return replay.tensor(make(node, inputs=inputs).outputs[0])
    elsewhere = ops.LogicalOr(*tests) if len(tests) == 2 else tests[0]
    own = ops.SelectV2(elsewhere, 0, indices - start if start else indices)
    rows = replay.tensor(make(node, inputs=[table, own._value, axis]).outputs[0])
    trailing = len(shape(table)) - 1 - label.inputs[0]
    return ops.MaskedFill(rows, elsewhere[(..., *[None] * trailing)] if trailing else elsewhere, 0)


def slice_of(x: TensorHolder, dim: int, span: Span) -> TensorHolder:
    assert x.shape is not None
    if dims.is_static(x.shape[dim]):
        return x[(slice(None),) * dim + (slice(*span.bounds(x.shape[dim])),)]
    count = int(1 / (span.stop - span.start))  # Named sizes are cut evenly, which Split checks in each run.
    return ops.Split(dim, x, count, num_split=count)[int(span.start * count)]


def gather(x: TensorHolder, dim: int, size: Dim, spans: Sequence[Span], group: str) -> TensorHolder:
    """The whole value from each rank's span. HcomAllGather joins only equal blocks, and only on dimension 0."""
    if x.data_type is dtypes.BOOL:
        return ops.Cast(gather(ops.Cast(x, dst_type=dtypes.UINT8), dim, size, spans, group), dst_type=dtypes.BOOL)
    assert x.shape is not None
    before, count = (slice(None),) * dim, len(spans)
    if all(span == (Fraction(at, count), Fraction(at + 1, count)) for at, span in enumerate(spans)):
        joined = ops.HcomAllGather(x, count, group)
        if dim and set(x.shape[:dim]) == {1}:  # The blocks already lie as they should.
            return ops.Reshape(joined, [*x.shape[:dim], dims.product((x.shape[dim], count))], num_axes=dim + 1)
        return ops.ConcatV2(ops.Split(0, joined, count, num_split=count), dim) if dim else joined
    longest, own = max(int(span.of(size)) for span in spans), int(x.shape[dim])
    if own < longest:
        x = ops.ConcatV2([x] * -(-longest // own), dim)[(*before, slice(longest))]
    blocks = dict(zip(spans, ops.Split(0, ops.HcomAllGather(x, count, group), count, num_split=count), strict=True))
    return ops.ConcatV2([block[(*before, slice(span.of(size)))] for span, block in blocks.items()], dim)

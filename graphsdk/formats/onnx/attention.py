"""Attention and the operators for experts in standard ONNX. Unlike the kernels, these hold all scores at once."""

import math
from collections.abc import Mapping
from typing import Any

from graphsdk import ops
from graphsdk.formats.onnx import layers, reductions
from graphsdk.formats.onnx.emitter import Emitter, Unsupported, lowers, rank_of, shape_known, wide
from graphsdk.ir import Node, Value, dims, dtypes
from graphsdk.ops.rules.attention_types import SOFT_MASK_WEIGHT, is_present, window

Ports = Mapping[str, Any]


def _ports(node: Node) -> Ports:
    return dict(zip((port.name for port in node.op.ports), node.op.by_port(node.inputs), strict=True))


def _heads_first(e: Emitter, value: Value, layout: str, heads: int) -> str:
    x = e.widened(value)
    if layout == "BSH":
        head_size = e.op("Div", e.size(x, 2), e.ints(heads))
        x = e.op("Reshape", x, e.op("Concat", e.shape(x, end=2), e.ints(heads), head_size, axis=0), allowzero=1)
    return x if layout.startswith("BNSD") else e.op("Transpose", x, perm=[0, 2, 1, 3])


def _attend(e: Emitter, node: Node, q: str, k: str, v: str, extras: Mapping[str, str], mode: int) -> str:
    """Everything is in BNSD. `extras` may hold shift, mask, queries and keys, each 4-d."""
    heads = node.attrs["num_heads"]
    if (group := heads // (node.attrs["num_key_value_heads"] or heads)) > 1:
        k, v = (e.op("Gather", x, e.ints(*(head // group for head in range(heads))), axis=1) for x in (k, v))
    rows, columns = e.size(q, 2), e.size(k, 2)
    i, j = e.reshape(e.count_up_to(rows), 1, 1, -1, 1), e.reshape(e.count_up_to(columns), 1, 1, 1, -1)
    queries, keys = extras.get("queries", rows), extras.get("keys", columns)

    def corner(name: str) -> str:
        return e.op("Slice", extras[name], e.ints(0, 0), e.op("Concat", rows, columns, axis=0), e.ints(2, 3))

    scores = e.op("Mul", e.op("MatMul", q, e.swap_last(k, 4)), e.opaque(e.const(node.attrs["scale_value"], q)))
    if "shift" in extras:
        scores = e.op("Add", scores, e.cast(corner("shift"), e.dtypes[q]))
    visible = e.op("And", e.test("Less", i, queries), e.test("Less", j, keys))
    ahead_by = e.op("Sub", e.op("Sub", j, i), e.op("Sub", keys, queries) if mode >= 3 else e.ints(0))
    for kind, limit, sign in zip(("GreaterOrEqual", "LessOrEqual"), window(mode, node.attrs), (-1, 1), strict=True):
        if limit != math.inf:
            visible = e.op("And", visible, e.test(kind, ahead_by, e.ints(sign * int(limit))))
    alive = visible
    if "mask" in extras and e.dtypes[extras["mask"]] is dtypes.FP16:
        mask = e.cast(corner("mask"), e.dtypes[q])
        scores = e.op("Add", scores, e.op("Mul", mask, e.const(SOFT_MASK_WEIGHT, q)))
        alive = e.op("And", visible, e.test("Less", mask, e.const(1, q)))
    elif "mask" in extras:
        alive = visible = e.op("And", visible, e.op("Not", e.cast(corner("mask"), dtypes.BOOL)))
    weights = layers.softmax(e, e.where(visible, scores, e.const(-math.inf, q)), (dims.UNKNOWN,) * 4, [3])
    if "keys" in extras:  # Values past the length may hold anything.
        v = e.where(e.swap_last(e.test("Less", j, keys), 4), v, e.const(0, v))
    has_key = reductions.any_along(e, alive, [3])
    return e.where(has_key, e.op("MatMul", weights, v), e.const(0, q))


def _extras(
    e: Emitter, ports: Ports, q: str, lengths: Mapping[str, str], mask_is_by_batch: bool, mode: int
) -> dict[str, str]:
    extras = {"shift": e.get(ports["pse_shift"])} if ports["pse_shift"] else {}
    if (mask := ports["atten_mask"]) and is_present(mask.type) and mode < 2:
        added = {2: (1, 2) if mask_is_by_batch else (0, 1), 3: (1,), 4: ()}[rank_of(mask)]
        extras["mask"] = e.op("Unsqueeze", e.get(mask), e.ints(*added)) if added else e.get(mask)
    for name, port in lengths.items():
        if ports[port]:
            extras[name] = e.reshape(e.op("Slice", e.vector(ports[port]), e.ints(0), e.size(q, 0)), -1, 1, 1, 1)
    return extras


def _finish(e: Emitter, node: Node, ports: Ports, out: str) -> str:
    for kind, port in (("Mul", "quant_scale2"), ("Add", "quant_offset2")):
        if value := ports[port]:
            if not value.type.is_static:
                raise Unsupported(f"the shape of {port} must be fixed")
            heads = node.attrs["num_heads"] if math.prod(value.type.sizes) > 1 else 1
            out = e.op(kind, out, e.reshape(e.get(value, e.dtypes[out]), heads, 1, -1))
    if ports["quant_scale2"]:
        out = e.op("Clip", e.op("Round", out), e.const(-128, out), e.const(127, out))
    layout = node.attrs["input_layout"]
    out = out if layout == "BNSD" else e.op("Transpose", out, perm=[0, 2, 1, 3])
    if layout != "BSH":
        return out
    width = e.op("ReduceProd", e.shape(out, 2))
    return e.op("Reshape", out, e.op("Concat", e.shape(out, end=2), width, axis=0), allowzero=1)


@lowers(ops.PromptFlashAttention)
def _prompt_attention(e: Emitter, node: Node) -> str:
    ports, layout, heads = _ports(node), node.attrs["input_layout"], node.attrs["num_heads"]
    q = _heads_first(e, ports["query"], layout, heads)
    k, v = (
        _heads_first(e, ports[name], layout, node.attrs["num_key_value_heads"] or heads) for name in ("key", "value")
    )
    mode = node.attrs["sparse_mode"] if ports["atten_mask"] and is_present(ports["atten_mask"].type) else 1
    extras = _extras(e, ports, q, {"queries": "actual_seq_lengths", "keys": "actual_seq_lengths_kv"}, False, mode)
    return _finish(e, node, ports, _attend(e, node, q, k, v, extras, mode))


@lowers(ops.IncreFlashAttention)
def _incremental_attention(e: Emitter, node: Node) -> str:
    ports, layout, heads = _ports(node), node.attrs["input_layout"], node.attrs["num_heads"]
    q, count = _heads_first(e, ports["query"], layout, heads), len(ports["key"])
    extras = _extras(e, ports, q, {"keys": "actual_seq_lengths"}, True, 1)

    def own(x: str, batch: int) -> str:
        return x if count == 1 else e.op("Gather", x, e.op("Mod", e.ints(batch), e.size(x, 0)), axis=0)

    parts = []
    for batch, pair in enumerate(zip(ports["key"], ports["value"], strict=True)):
        k, v = (_heads_first(e, value, layout, node.attrs["num_key_value_heads"] or heads) for value in pair)
        parts.append(_attend(e, node, own(q, batch), k, v, {name: own(x, batch) for name, x in extras.items()}, 1))
    return _finish(e, node, ports, e.op("Concat", *parts, axis=0))


def _run_of_each_row(e: Emitter, totals: str, rows: str) -> str:
    """For each row, how many runs end at or before it."""
    has_ended = e.test("GreaterOrEqual", e.reshape(e.count_up_to(rows), -1, 1), totals)
    return e.op("ReduceSum", e.cast(has_ended, dtypes.INT64), e.ints(1), keepdims=0)


@lowers(ops.DynamicQuant)
def _dynamic_quant(e: Emitter, node: Node) -> list[str]:
    value, smooth, groups = node.inputs
    x = e.widened(node.operands[0])
    if value and smooth:
        scales = e.get(smooth, wide(value.type.dtype))
        if groups:
            runs = _run_of_each_row(e, e.vector(groups), e.op("ReduceProd", e.shape(x, end=-1)))
            scales = e.op("Reshape", e.op("Gather", scales, runs), e.shape(x), allowzero=1)
        x = e.op("Mul", x, scales)
    largest = reductions.extreme(e, "ReduceMax", e.op("Abs", x), [rank_of(node.operands[0]) - 1])
    scale = e.op("Div", largest, e.const(127, x))
    y = e.op("Round", e.op("Div", x, e.where(e.test("Equal", scale, e.const(0, x)), e.const(1, x), scale)))
    y = e.where(e.test("IsNaN", y), e.const(0, y), e.op("Clip", y, e.const(-127, y), e.const(127, y)))
    return [y, e.op("Squeeze", scale, e.ints(-1))]


@lowers(ops.MoeGatingTopKSoftmax)
def _gating(e: Emitter, node: Node) -> list[str]:
    x, finished, k = e.widened(node.operands[0]), node.inputs[1], node.attrs["k"]
    shape = shape_known(node.operands[0])
    weights, experts = reductions.top_k(e, layers.softmax(e, x, shape, [-1]), e.ints(k), len(shape) - 1)
    if finished:
        experts = e.where(e.op("Unsqueeze", e.get(finished), e.ints(-1)), e.size(x, -1), experts)
    rows = e.swap_last(e.reshape(e.count_up_to(e.op("ReduceProd", e.shape(weights))), k, -1), 2)
    return [weights, experts, e.op("Reshape", rows, e.shape(weights), allowzero=1)]


@lowers(ops.GroupedMatmulFinalizeRouting)
def _finalize_routing(e: Emitter, node: Node) -> str:
    ports, attrs = _ports(node), node.attrs
    if not dims.is_static(experts := (ports["w"].type.shape or [dims.UNKNOWN])[0]):
        raise Unsupported("the number of experts must be fixed")
    x, w = (e.get(ports[name], dtypes.INT32) for name in "xw")
    x, w = e.swap_last(x, 2) if attrs["transpose_x"] else x, e.swap_last(w, 3) if attrs["transpose_w"] else w
    rows, columns = e.size(x, 0), e.size(w, 2)
    totals = e.vector(ports["group_list"]) if ports["group_list"] else rows
    totals = e.op("CumSum", totals, e.const(0, totals)) if attrs["group_list_type"] else totals
    run = e.reshape(_run_of_each_row(e, totals, rows), -1, 1)
    total = e.filled(0, dtypes.FP32, e.op("Concat", rows, columns, axis=0))
    for expert in range(int(experts)):
        part = e.cast(e.op("MatMul", x, e.op("Gather", w, e.const(expert, run))), dtypes.FP32)
        for kind, name in (("Mul", "scale"), ("Mul", "pertoken_scale"), ("Add", "bias"), ("Mul", "logit")):
            if ports[name]:
                factor = e.get(ports[name], dtypes.FP32)
                part = e.op(
                    kind,
                    part,
                    e.op("Gather", factor, e.ints(expert)) if name in ("scale", "bias") else e.reshape(factor, -1, 1),
                )
        total = e.where(e.test("Equal", run, e.ints(expert)), part, total)
    output_rows = e.ints(attrs["output_bs"]) if attrs["output_bs"] else rows
    y = e.filled(0, dtypes.FP32, e.op("Concat", output_rows, columns, axis=0))
    if ports["shared_input"]:
        shared = e.op("Mul", e.get(ports["shared_input"], dtypes.FP32), e.const(attrs["shared_input_weight"], y))
        places = e.op("Add", e.count_up_to(e.size(shared, 0)), e.ints(attrs["shared_input_offset"]))
        y = e.op("ScatterND", y, e.reshape(places, -1, 1), shared)
    targets = e.reshape(e.vector(ports["row_index"]) if ports["row_index"] else e.count_up_to(rows), -1, 1)
    targets = e.where(e.test("Less", run, e.ints(int(experts))), targets, e.ints(0))
    return e.op("ScatterElements", y, e.op("Expand", targets, e.shape(total)), total, axis=0, reduction="add")

"""The passes that turn several nodes into one.

None may make a value depend on a collective that it did not depend on before: the ranks have agreed on
their batches of all-reduces from the graphs as written.
"""

import functools
from collections.abc import Hashable

import numpy as np

from graphsdk import ops
from graphsdk.builder import Replay, rewrite, value_of
from graphsdk.ir import Node, OpDef, Value, Weight, dims, dtypes
from graphsdk.ir.graph import Graph
from graphsdk.ir.weights.derived import Joined
from graphsdk.ops import linalg
from graphsdk.ops.arithmetic import is_square
from graphsdk.ops.attention import CachedAttention
from graphsdk.ops.linalg import FusedMatMul
from graphsdk.ops.nn import AddLayerNorm
from graphsdk.ops.reduce import SumOfSquares
from graphsdk.ops.rules.attention_types import causal_mask
from graphsdk.ops.state import Const

# In a half type the graph rounds between a product and what follows, and fusing would leave that out.
_UNROUNDED = (dtypes.FP32, dtypes.FP64)


def _nodes(graph: Graph, *wanted: OpDef) -> list[Node]:
    return [node for node in graph.nodes if node.op in wanted and not node.controls]


def _feeds_only(graph: Graph, value: Value, user: Node, *wanted: OpDef) -> bool:
    return value.node.op in wanted and not value.node.controls and set(graph.users[value]) == {user}


def _adjoints(node: Node) -> dict[str, bool]:
    return dict(zip(("adj_x1", "adj_x2"), linalg.transposes(node), strict=True))


def fuse_bias(graph: Graph) -> Graph:
    found = {}
    for add in _nodes(graph, ops.Add):
        for product, bias in (add.operands, add.operands[::-1]):
            if _feeds_only(graph, product, add, *linalg.MATMULS) and not linalg.bias_of(product.node):
                shape = product.type.shape
                is_row = shape and dims.is_static(shape[-1]) and bias.type.shape == shape[-1:]
                if is_row and product.type.dtype is bias.type.dtype and bias.type.dtype in _UNROUNDED:
                    found[add] = product.node, bias

    def fuse(replay: Replay, add: Node) -> None:
        product, bias = found[add]
        inputs = [*replay.inputs(product)[:2], replay.values[bias], None]
        replay.copy(add, op=ops.BatchMatMulV2, inputs=inputs, attrs=_adjoints(product) | {"offset_x": 0})

    return rewrite(graph, found, fuse)


def merge_matmuls(graph: Graph) -> Graph:
    """Products of one input with several weights, as for Q, K and V, become one product and a split."""
    kinds: dict[Hashable, list[Node]] = {}
    for node in _nodes(graph, *linalg.MATMULS):
        x, *weights = node.operands
        if all(_feeds_only(graph, weight, node, Const) for weight in weights) and len(weights[0].type.sizes) == 2:
            depth = weights[0].type.sizes[linalg.transposes(node)[1]]
            kinds.setdefault((x, linalg.transposes(node), depth, *(w.type.dtype for w in weights)), []).append(node)
    teams = {node: team for team in kinds.values() if len(team) > 1 for node in team}
    parts: dict[Node, Value] = {}

    def merge(replay: Replay, node: Node) -> None:
        if node not in parts:
            team, dim = teams[node], int(not linalg.transposes(node)[1])
            inputs = list(replay.inputs(node))
            for index in range(1, len(node.operands)):
                weights = [member.operands[index].node.attrs["value"] for member in team]
                inputs[index] = value_of(replay.draft.constant(Joined(weights, dim if index == 1 else 0)))
            product = replay.tensor(replay.add_like(node, inputs=inputs).outputs[0])
            widths = [member.operands[1].type.sizes[dim] for member in team]
            pieces = ops.SplitV(product, widths, -1, len(team), num_split=len(team))
            parts.update((member, value_of(piece)) for member, piece in zip(team, pieces, strict=True))
        replay.replace(node, [parts[node]])

    return rewrite(graph, teams, merge)


def fuse_activation(graph: Graph) -> Graph:
    found = {}
    for node in _nodes(graph, ops.Relu, ops.Gelu, ops.GeluV2):
        product = node.operands[0]
        if _feeds_only(graph, product, node, *linalg.MATMULS) and product.type.dtype in _UNROUNDED:
            name = linalg.activation_of(node)
            user, *_ = graph.users[node.outputs[0]] or [None]
            if name == "relu" and user and _feeds_only(graph, node.outputs[0], user, ops.Relu) and is_square(user):
                found[user] = product.node, "squared_relu"
            else:
                found[node] = product.node, name

    def fuse(replay: Replay, node: Node) -> None:
        product, activation = found[node]
        inputs = [*replay.inputs(product), None][:3]
        replay.copy(
            node,
            op=FusedMatMul,
            inputs=inputs,
            attrs=_adjoints(product) | {"activation": activation},
        )

    return rewrite(graph, found, fuse)


def fuse_squares(graph: Graph) -> Graph:
    found = {
        node: square.node
        for node in _nodes(graph, ops.ReduceSum)
        if node.type.shape == ()
        and node.type.dtype in _UNROUNDED
        and _feeds_only(graph, square := node.operands[0], node, ops.Mul, ops.Pow)
        and is_square(square.node)
    }
    op = SumOfSquares
    return rewrite(graph, found, lambda replay, n: replay.copy(n, op=op, inputs=replay.inputs(found[n])[:1], attrs={}))


def fuse_add_norm(graph: Graph) -> Graph:
    found = set()
    for norm in _nodes(graph, ops.RmsNorm, ops.LayerNorm):
        total, *parameters = norm.operands
        if total.node.op.name != "Add" or total.node.controls or graph.users[total][0] is not norm:
            continue
        shape, is_plain = total.type.shape, not any(value.node.inputs for value in parameters)
        if (
            shape
            and dims.UNKNOWN not in shape
            and is_plain
            and all(value.type == total.type for value in total.node.operands)
        ):
            axes = {norm.attrs.get(key, -1) % len(shape) for key in ("begin_norm_axis", "begin_params_axis")}
            if norm.op.name == "RmsNorm" or (
                axes == {len(shape) - 1} and not any(graph.users[v] for v in norm.outputs[1:])
            ):
                found.add(norm)

    def fuse(replay: Replay, norm: Node) -> None:
        add = norm.operands[0].node
        inputs, attrs = [*replay.inputs(add), *replay.inputs(norm)[1:]], {"epsilon": norm.attrs["epsilon"]}
        replay.replace(
            add,
            replay.copy(
                norm, op=ops.AddRmsNorm if norm.op is ops.RmsNorm else AddLayerNorm, inputs=inputs, attrs=attrs
            ).outputs[-1:],
        )

    return rewrite(graph, found, fuse)


def fuse_cached_attention(graph: Graph) -> Graph:
    """Causal attention over two caches that were just extended by its own tokens, as every decoder has it."""
    is_triangle = functools.cache(_is_triangle)
    found = {}
    for node in _nodes(graph, ops.PromptFlashAttention):
        query, key, value, shift, mask, query_lengths, lengths, *others = node.inputs
        is_causal = node.attrs["sparse_mode"] == 3 and mask and mask.node.is_constant and node.attrs["scale_value"] > 0
        is_bare = not any([shift, query_lengths, *others]) and node.attrs["input_layout"] in ("BNSD", "BNSD_BSND")
        if is_causal and is_bare and query and key and value and mask and lengths and key != value:
            scatters = [_cache_update(graph, cache, node, query, lengths) for cache in (key, value)]
            if (
                scatters[0]
                and scatters[1]
                and scatters[0].inputs[1] == scatters[1].inputs[1]
                and is_triangle(mask.node.attrs["value"])
            ):
                found[node] = scatters[0], scatters[1]
    assigns = {cache.node for node in found for cache in node.operands[1:3]}

    def fuse(replay: Replay, node: Node) -> None:
        if node in assigns:  # They come back after the attention.
            return
        (key_cache, position, key), (value_cache, _, value) = map(replay.inputs, found[node])
        inputs = [replay.values[node.operands[0]], key, value, key_cache, value_cache, position]
        op = CachedAttention
        out, *caches = replay.copy(node, op=op, inputs=inputs, attrs={"scale_value": node.attrs["scale_value"]}).outputs
        for old, ref, cache in zip(node.operands[1:3], (key_cache, value_cache), caches, strict=True):
            replay.copy(old.node, inputs=[ref, cache])
        if node.attrs["input_layout"] == "BNSD":
            replay.replace(node, [value_of(ops.Transpose(replay.tensor(out), [0, 2, 1, 3]))])

    return rewrite(graph, {*found, *assigns}, fuse)


def _cache_update(graph: Graph, cache: Value, attention: Node, query: Value, lengths: Value) -> Node | None:
    """The Scatter behind an assigned cache, if it ends exactly at the attention's key length."""
    if not _feeds_only(graph, cache, attention, ops.Assign) or any(cache.node in node.controls for node in graph.nodes):
        return None
    ref, updated = cache.node.operands
    if (
        not _feeds_only(graph, updated, cache.node, ops.Scatter)
        or len(graph.users[ref]) != 2
        or not ref.node.is_variable
    ):
        return None
    var, position, updates = updated.node.operands
    count = (updates.type.shape or [None] * 4)[-2]
    addends = lengths.node.operands if lengths.node.op.name == "Add" else []
    ends_there = position in addends and any(value.type.known == (count,) for value in addends if value != position)
    fits = var == ref and updated.node.attrs["axis"] in (2, -2) and position.type.shape in ((), (1,))
    return (
        updated.node
        if ends_there and fits and count is not None and query.type.shape and query.type.shape[2] == count
        else None
    )


def _is_triangle(mask: Weight) -> bool:
    triangle = causal_mask()
    return mask.nbytes == triangle.size and np.array_equal(mask.read().reshape(triangle.shape), triangle)

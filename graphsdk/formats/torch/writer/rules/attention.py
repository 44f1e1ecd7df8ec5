"""The rules of attention, which is torch's scaled_dot_product_attention wherever that can express it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphsdk import ops
from graphsdk.errors import require
from graphsdk.formats.torch.writer.code import Code, call, dtype_text, number_text
from graphsdk.formats.torch.writer.operands import Argument
from graphsdk.formats.torch.writer.rules.registry import rule
from graphsdk.ir import Node, dims, dtypes
from graphsdk.ops.attention import CachedAttention
from graphsdk.ops.attention_training import AttentionGrad
from graphsdk.ops.rules import attention_types
from graphsdk.ops.rules.attention_types import input_layout_of, is_present, kv_head_count, output_layout_of

Attributes = Mapping[str, Any]


def _suits_torch(node: Node) -> bool:
    """Whether it has none of what only the decomposition does: dropout, int8, or a key for each batch."""
    ports = node.op.port_numbers
    has_other_input = any(port in ports and node.optional_input(port) for port in ("keep", "quant_scale2"))
    return len(node.input_list("key")) == 1 and not has_other_input


def _gradient_suits_torch(node: Node) -> bool:
    mask = node.optional_input("atten_mask")
    return _suits_torch(node) and not (mask and mask.type.dtype is dtypes.FP16)


def _as_bnsd(x: Argument, layout: str, heads: int) -> str:
    split = f"{x}.unflatten(-1, ({heads}, -1))" if layout == "BSH" else str(x)
    return split if layout == "BNSD" else f"{split}.transpose(1, 2)"


def _from_bnsd(x: str, layout: str) -> str:
    return {"BNSD": x, "BSND": f"{x}.transpose(1, 2)", "BSH": f"{x}.transpose(1, 2).flatten(2)"}[layout]


def _operands(query: Argument, key: Argument, value: Argument, attrs: Attributes, code: Code) -> list[str]:
    """Return variables with the query, the key and the value in torch's layout."""
    layout = input_layout_of(attrs["input_layout"])
    if layout == "BNSD":
        return [str(query), str(key), str(value)]
    return [
        code.let("query", _as_bnsd(query, layout, attrs["num_heads"])),
        code.let("key", _as_bnsd(key, layout, kv_head_count(attrs))),
        code.let("value", _as_bnsd(value, layout, kv_head_count(attrs))),
    ]


def _settings(attrs: Attributes) -> dict[str, object]:
    shares_keys = attrs["num_key_value_heads"] not in (0, attrs["num_heads"]) or attrs["num_heads"] == dims.UNKNOWN
    return {"scale": number_text(attrs["scale_value"]), "enable_gqa": shares_keys or None}


def _limits(node: Node, mask: Argument | None) -> dict[str, object]:
    """Return the keywords of `attention.visible_keys` that the mask and the sparse mode stand for."""
    mask_value = node.optional_input("atten_mask")
    if mask_value is None or not is_present(mask_value.type):
        return {}
    sparse_mode = node.attrs.get("sparse_mode", 1)
    if sparse_mode >= 2 and mask_value.node.is_constant and not mask_value.node.has_missing_weight:
        stored = mask_value.node.attrs["value"].read().reshape(attention_types.causal_mask().shape)
        is_triangle = np.array_equal(stored.astype(bool, copy=False), attention_types.causal_mask())
        require(is_triangle, f"in sparse_mode {sparse_mode}, atten_mask must be the triangle; use sparse_mode 1")
    back, ahead = attention_types.window(sparse_mode, node.attrs)
    limits = {
        "hidden": mask if sparse_mode < 2 else None,
        "back": None if back in (math.inf, attention_types.WHOLE_PAST) else back,
        "ahead": None if ahead == math.inf else ahead,
        "from_end": sparse_mode >= 3 or None,
    }
    return {name: limit for name, limit in limits.items() if limit is not None}


def _is_plainly_causal(limits: Attributes, query: Argument, key: Argument, attrs: Attributes) -> bool:
    """Whether torch's `is_causal` says the same, which lines the first query up with the first key."""
    if attrs["scale_value"] <= 0:  # torch scales the hidden scores too, which gives NaN then.
        return False
    if limits == {"ahead": 0, "from_end": True} and query.shape and key.shape:
        length_dim = 2 if input_layout_of(attrs["input_layout"]) == "BNSD" else 1
        return query.shape[length_dim] == key.shape[length_dim] != dims.UNKNOWN
    return limits == {"ahead": 0}


def _attend(
    operands: Sequence[Argument], limits: dict[str, object], shift: Argument | None, attrs: Attributes, code: Code
) -> str:
    query, key, value = _operands(operands[0], operands[1], operands[2], attrs, code)
    layout = output_layout_of(attrs["input_layout"])
    is_causal = _is_plainly_causal(limits, operands[0], operands[1], attrs)
    if shift is None and (is_causal or not limits):
        attended = call(
            "F.scaled_dot_product_attention", query, key, value, is_causal=is_causal or None, **_settings(attrs)
        )
        return _from_bnsd(attended, layout)

    if "key_lengths" in limits:
        key = code.let("key", f"attention.used_part({key}, {limits['key_lengths']})")
        value = code.let("value", f"attention.used_part({value}, {limits['key_lengths']})")
    hidden = limits.get("hidden")
    soft = limits.pop("hidden") if isinstance(hidden, Argument) and hidden.dtype is dtypes.FP16 else None
    mask = code.let("visible", call("attention.visible_keys", query, key, **limits))
    if shift is not None:
        mask = code.let("bias", f"attention.with_bias({mask}, {shift.to(operands[0].dtype)})")
    if soft is not None:
        weight, dtype = number_text(attention_types.SOFT_MASK_WEIGHT), dtype_text(operands[0].dtype)
        mask = code.let("bias", call("attention.with_soft_mask", mask, soft, weight, dtype))
    attended = code.let("attended", call("F.scaled_dot_product_attention", query, key, value, mask, **_settings(attrs)))
    return _from_bnsd(f"attention.zero_if_nothing_visible({attended}, {mask})", layout)


@rule(ops.PromptFlashAttention, when=_suits_torch)
def prompt_attention(
    query: Argument, key: Argument, value: Argument, inputs: Attributes, node: Node, code: Code
) -> str:
    lengths = {"query_lengths": inputs["actual_seq_lengths"], "key_lengths": inputs["actual_seq_lengths_kv"]}
    limits = {name: own for name, own in lengths.items() if own is not None} | _limits(node, inputs["atten_mask"])
    return _attend([query, key, value], limits, inputs["pse_shift"], node.attrs, code)


@rule(ops.IncreFlashAttention, when=_suits_torch)
def incremental_attention(
    query: Argument, key: list[Argument], value: list[Argument], inputs: Attributes, node: Node, code: Code
) -> str:
    limits = _limits(node, inputs["atten_mask"])
    if limits and inputs["atten_mask"].rank == 2:  # It has the batch, but no queries.
        limits["hidden"] = f"{limits['hidden']}[:, None]"
    if inputs["actual_seq_lengths"] is not None:
        limits["key_lengths"] = inputs["actual_seq_lengths"]
    return _attend([query, *key, *value], limits, inputs["pse_shift"], node.attrs, code)


@rule(CachedAttention)
def cached_attention(query: Argument, inputs: Attributes, scale_value: float, code: Code) -> list[str]:
    position, caches = inputs["position"], [inputs["key_cache"], inputs["value_cache"]]
    for cache, new in zip(caches, [inputs["key"], inputs["value"]], strict=True):
        code.do(f"operators.write_at_({cache}, {position}, {new}, axis=2)")
    limits = {"key_lengths": code.let("key_count", f"{position} + {query}.shape[2]"), "ahead": 0, "from_end": True}
    heads, kv_heads = (own.shape[1] if own.shape else dims.UNKNOWN for own in (query, caches[0]))
    attrs = {
        "input_layout": "BNSD_BSND",
        "scale_value": scale_value,
        "num_heads": heads,
        "num_key_value_heads": kv_heads,
    }
    return [_attend([query, *caches], limits, None, attrs, code), *map(str, caches)]


@rule(AttentionGrad, when=_gradient_suits_torch)
def attention_grad(
    query: Argument, key: Argument, value: Argument, inputs: Attributes, node: Node, code: Code
) -> list[str]:
    attrs = node.attrs
    operands = _operands(query, key, value, attrs, code)
    output_grad = _as_bnsd(inputs["output_grad"], output_layout_of(attrs["input_layout"]), attrs["num_heads"])
    limits = _limits(node, inputs["atten_mask"])
    masking: dict[str, object] = {}
    if _is_plainly_causal(limits, query, key, attrs):
        masking["is_causal"] = True
    elif limits:
        masking["attn_mask"] = code.let("visible", call("attention.visible_keys", *operands[:2], **limits))
    backward = call("attention.gradients", *operands, output_grad, **masking, **_settings(attrs))
    gradients = code.let_each(["query_grad", "key_grad", "value_grad"], backward)
    return [_from_bnsd(gradient, input_layout_of(attrs["input_layout"])) for gradient in gradients]

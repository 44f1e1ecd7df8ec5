"""Computing attention with torch's flash attention, on tensors in the layout BNSD.

That takes only dense masks, so masks are made for one block of queries at a time and memory stays linear.
"""

import math

import torch
import torch.nn.functional as F

from graphsdk.ops.rules.attention_types import SOFT_MASK_WEIGHT
from graphsdk.runtime.engines.kernels.conversions import without_repeats
from graphsdk.runtime.engines.kernels.registry import Tensor

_MASK_ELEMENTS = 1 << 21  # of one block's mask: 8 MB in fp32
_MIN_BLOCK_ROWS = 16
_MIN_FLASH_KEYS = 16  # With fewer keys than fill a vector, and no mask, torch's kernel turns a row of NaN into zeros.
_MIN_INSPECTED_KEYS = 64  # With fewer, looking for a simpler form of the mask costs more than it saves.

# How many keys before and after its own index a query sees: query i sees the keys from i - before to i + after.
Window = tuple[float, float]
ALL_KEYS: Window = (math.inf, math.inf)
_CAUSAL: Window = (math.inf, 0)


def zeros_like_output(q: Tensor, v: Tensor) -> Tensor:
    """Return zeros with a row for each query, which is as wide as a value's."""
    return torch.zeros_like(q) if q.shape[3] == v.shape[3] else q.new_zeros((*q.shape[:3], v.shape[3]))


def _attend_with_all_scores(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> Tensor:
    """Compute attention by its definition, which holds all the scores at once."""
    grouped: Tensor = q.unflatten(1, (k.shape[1], q.shape[1] // k.shape[1]))
    scores = (grouped @ k.unsqueeze(2).mT).mul_(scale)
    if causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu_(1), -math.inf)
    return (scores.softmax(-1) @ v.unsqueeze(2)).flatten(1, 2)


def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, bias: Tensor | None = None, causal: bool = False
) -> Tensor:
    """Call torch's flash attention, avoiding the cases that it gets wrong."""
    key_size, value_size = k.shape[3], v.shape[3]
    # Heads of two sizes are padded below. For a few queries that copy would be larger than all the scores.
    is_cheaper_unpadded = key_size != value_size and q.shape[2] <= key_size
    if bias is None and (k.shape[2] < _MIN_FLASH_KEYS or is_cheaper_unpadded):
        return _attend_with_all_scores(q, k, v, scale, causal)
    if scale <= 0:  # torch scales after it has masked, which would turn -inf into +inf or NaN.
        q = q * scale
        scale = 1.0
    # With heads of two sizes, or with any other stride, torch falls back to a kernel that holds all the scores at once.
    if value_size < key_size:
        v = F.pad(v, (0, key_size - value_size))
    elif key_size < value_size:
        q, k = (F.pad(x, (0, value_size - key_size)) for x in (q, k))
    q, k, v = (x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    out = F.scaled_dot_product_attention(
        q, k, v, bias, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return out[..., :value_size] if value_size < key_size else out


def _outside_window(rows: slice, columns: slice, visible: Window) -> Tensor | None:
    """Return which scores of a block lie outside the window, or None if none does."""
    before, after = visible
    height = rows.stop - rows.start
    width = columns.stop - columns.start
    diagonal = rows.start - columns.start
    is_outside = None
    if diagonal + after < width - 1:
        is_outside = torch.ones((1, 1, height, width), dtype=torch.bool).triu_(int(diagonal + after + 1))
    if diagonal - before > 1 - height:
        is_behind = torch.ones((1, 1, height, width), dtype=torch.bool).tril_(int(diagonal - before - 1))
        is_outside = _either(is_outside, is_behind)
    return is_outside


def _either(flags: Tensor | None, other_flags: Tensor) -> Tensor:
    return other_flags if flags is None else flags | other_flags


def score_bias(
    dtype: torch.dtype, rows: slice, columns: slice, visible: Window, *, shift: Tensor | None, mask: Tensor | None
) -> Tensor:
    """Return what to add to one block of scores: the shift, and -inf for each key that is hidden from a query.

    The result has four dimensions, and broadcasts to the block. It may be a view of the shift. torch's attention gives
    0 for a row that is -inf throughout.
    """
    is_hidden = _outside_window(rows, columns, visible)
    if shift is None:
        bias = torch.zeros((1, 1, 1, 1), dtype=dtype)
    else:
        bias = without_repeats(shift[:, :, rows, columns]).to(dtype)
    if mask is not None:
        mask = without_repeats(mask[:, :, rows, columns])
        if mask.is_floating_point():
            # A float mask only lowers scores, so a row that it masks fully must be hidden explicitly.
            bias = torch.add(bias, mask.to(dtype), alpha=SOFT_MASK_WEIGHT)
            mask = _either(is_hidden, mask >= 1).all(-1, keepdim=True)
        is_hidden = _either(is_hidden, mask.bool())
    return bias if is_hidden is None else torch.where(is_hidden, -math.inf, bias)


def _as_window(mask: Tensor) -> Window | None:
    """Return the window that hides the same keys as a bool mask, if that hides none or is causal.

    An imported model always passes a mask, even for a batch with no padding. torch is faster without one.
    """
    codes = mask.view(torch.uint8)  # torch compares and reduces these much faster than bools.
    if not without_repeats(codes).max():
        return ALL_KEYS
    if mask[0, 0, -1, 0] or not mask[0, 0, 0, -1]:  # Two corners rule out most other masks.
        return None
    triangle = torch.ones(mask.shape[2:], dtype=torch.uint8).triu_(1)
    return None if (codes ^ triangle).max() else _CAUSAL


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    visible: Window,
    *,
    shift: Tensor | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """Compute attention in which each query sees the keys in its window that the mask does not hide."""
    query_count, key_count = q.shape[2], k.shape[2]
    if not (q.shape[:3].numel() and v.numel()):
        return zeros_like_output(q, v)
    if mask is not None and mask.dtype is torch.bool and visible == ALL_KEYS and key_count >= _MIN_INSPECTED_KEYS:
        equivalent = _as_window(mask[:, :, :query_count, :key_count])
        if equivalent is not None:
            visible, mask = equivalent, None
    before, after = visible
    sees_all_keys = before >= query_count - 1 and after >= key_count - 1
    if shift is None and mask is None and (sees_all_keys or (before >= query_count - 1 and after == 0)):
        return flash_attention(q, k, v, scale, causal=not sees_all_keys)

    if mask is None and sees_all_keys and shift is not None and shift.dtype is q.dtype:
        block_rows = query_count  # The shift serves as it is, so there is no mask to make.
    else:
        batch = max(1 if x is None else x.shape[0] for x in (shift, mask))
        bias_matrices = batch * (1 if shift is None else shift.shape[1])
        block_rows = max(_MIN_BLOCK_ROWS, _MASK_ELEMENTS // (bias_matrices * key_count))
    out = zeros_like_output(q, v) if block_rows < query_count else None  # A single block is itself the result.
    for start in range(0, query_count, block_rows):
        rows = slice(start, min(start + block_rows, query_count))
        columns = slice(int(max(0, start - before)), int(min(key_count, rows.stop + after)))
        if columns.start >= columns.stop:
            continue
        bias = score_bias(q.dtype, rows, columns, visible, shift=shift, mask=mask)
        block = flash_attention(q[:, :, rows], k[:, :, columns], v[:, :, columns], scale, bias)
        if out is None:
            return block
        out[:, :, rows] = block
    return zeros_like_output(q, v) if out is None else out

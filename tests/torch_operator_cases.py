"""Calls of torch's operators, by family. The parameters of a case say which of the inputs it takes."""

import torch
from torch import inf, nan
from torch.nn import functional as F

SHAPES = {name: ["rows", None] for name in ("x", "y", "ints", "mask", "index")} | {
    "image": [None, None, "height", None]
}


def inputs_of_size(rows, height):
    torch.manual_seed(rows)
    return {
        "x": torch.randn(rows, 4),
        "y": torch.randn(rows, 4),
        "odd": torch.tensor([[-0.0, 2.5, inf, nan], [-inf, 0, -1.5, 100]]),
        "ints": torch.randint(-9, 10, (rows, 4), dtype=torch.int32),
        "mask": torch.rand(rows, 4) < 0.5,
        "index": torch.randint(4, (rows, 4)),
        "image": torch.randn(2, 4, height, 6),
    }


def weight(x, *shape):
    """Return a weight of a fixed shape that is made of x, so that its gradient is checked too."""
    return x[:2].flatten().repeat(20)[: torch.Size(shape).numel()].view(shape)


def rotate(x, y):
    turns = torch.polar(torch.ones_like(y[:, :2]), y[:, :2]) * 0.5
    return torch.view_as_real(torch.view_as_complex(x.reshape(1, -1, 2, 2)) * turns[None]).flatten(2), turns.imag


ELEMENTWISE = [
    lambda odd: [f(odd) for f in (torch.sign, torch.trunc, torch.round, torch.frac, torch.isfinite, torch.nan_to_num)],
    lambda odd: [f(odd) for f in (torch.log1p, torch.acos, torch.rsqrt, torch.exp2, F.relu, F.softplus, F.hardtanh)],
    lambda odd: [f(odd, odd.flip(1)) for f in (torch.maximum, torch.fmin, torch.hypot, torch.atan2, torch.xlogy)],
    lambda odd: (odd.clamp(-1, 1), odd.clamp(min=odd.flip(1)), odd.signbit(), odd.bool(), odd != odd),
    lambda x: (
        F.gelu(x, approximate="tanh"),
        F.celu(x, 2),
        F.hardswish(x),
        F.logsigmoid(x),
        F.glu(x),
        F.softplus(x, 2, 1),
    ),
    lambda x, y: (x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x.copysign(y), x.lerp(y, 0.3), F.prelu(x, y[0])),
    lambda x, y: (x.lerp(y, 0.9), x.lerp(y[0], 1), x.addcmul(x, y[0]), x.addcdiv(x, y.abs() + 1, value=-0.1)),
    lambda x, y: (torch.rsub(x, y, alpha=2), x.addcmul(x, y, value=3), 2**x, x.abs() ** y, x.logaddexp(y)),
    lambda ints: (ints // -4, ints % -4, ints.fmod(4), ints.div(4, rounding_mode="trunc"), ints / 4, ints.sin()),
    lambda ints: (ints**2, ints ** ints.clamp(-2, 2), ints << 2, ints >> 1, ~ints, ints ^ 5, -ints.byte(), ints > 0.5),
    lambda ints, x, mask: (ints + x, ints * 1.5, mask + ints, ints + x[0, 0].double(), torch.where(mask, ints, 0.5)),
    lambda mask: (mask + mask, mask * mask[0], mask > mask[0], mask ^ True, mask + 1, mask.logical_xor(mask[0] * 2.0)),
    lambda x, y: (x.half() * 1e-3, x.bfloat16() + 1e-3, x.half() + y.bfloat16().detach(), x.double().exp()),
    lambda x, odd: (x.half() * 1e-3 * torch.tensor(1e5), odd**0.5, odd**-0.5, x.renorm(2, 0, 1)),
    rotate,
]
REDUCTIONS = [
    lambda x: (
        x.sum(),
        x.mean((0, -1), True),
        x.prod(1),
        x.amax(0),
        x.min(1),
        x.argmax(),
        x.aminmax(dim=1)[0].detach(),
    ),
    lambda x: (x.var(0), x.std(1, correction=0), torch.var_mean(x), x.logsumexp(0), x.norm(3, 1), F.normalize(x)),
    lambda x: (x.cumsum(0), x.cumprod(1), x.cummax(0), x.cummin(1), x.logcumsumexp(1), x.softmax(0), x.log_softmax(1)),
    lambda x: (x.sort(0, True), x.topk(2, largest=False), x.kthvalue(2), x.median(0), x.median(), x.relu().norm(dim=1)),
    lambda x: (x[0, 0].sum(0), x[0, 0].cumsum(0), x[0, 0].max(0), x[:0].sum(0), x[:0].prod(0), x[:0].mean(0).isnan()),
    lambda odd: (odd.max(1), odd.amin(1), odd.cummax(1), odd.median(1), odd.nansum(1), odd.logsumexp(1), odd.argsort()),
    lambda mask: (mask.sum(0), mask.any(1), mask.all(), mask.cumsum(1), mask.max(1), mask.count_nonzero()),
    lambda ints: (ints.sum(1), ints.prod(1), ints.cummin(0), ints.sort(stable=True), ints.mean(dtype=torch.float64)),
    lambda x, ints: (torch.searchsorted(x.sort()[0], ints, right=True), torch.bucketize(ints, x[:, 0].sort()[0])),
    lambda x, ints: (x.detach().histc(4, -1, 1), x.detach().histc(3), torch.isin(ints, ints[0])),
]
SHAPES_AND_INDICES = [
    lambda x: (x.roll((1, -2), (0, 1)), x.flip(0, 1), x.repeat(2, 1, 2), x.repeat_interleave(2, 0), x[-3:-1], x[1::2]),
    lambda x: (x.tril(-1), x[:4].diagonal(1), x.diag_embed(), x.unfold(0, 2, 1), x.t().as_strided((2, 2), (1, 3), 1)),
    lambda x, y: (
        x.slice_scatter(y[:, :2], 1, 1, None, 2),
        x.select_scatter(y[0], 0, -1),
        x[:4].diagonal_scatter(y[0]),
    ),
    lambda x, ints: (torch.cat([x, ints, x.new_empty(0)]), torch.stack([x, x], -1), x.tensor_split(3, 1), x.unbind(1)),
    lambda x: (F.pad(x, (1, -1, 2, 0), value=3), F.pad(x, (2, 1), "reflect"), F.pad(x[None], (1, 2), "circular")),
    lambda x: (torch.arange(x.shape[0], 0, -1.5), torch.eye(x.shape[0], 3)),
    lambda x: (torch.linspace(4, 9, 7, dtype=torch.int32), x.new_full((2,), x.shape[0])),
    lambda x, index: (x.gather(1, index), x[index, index - 4], x[None][:, index[0], None, index[1]], x.take(index)),
    lambda x, y, index: (
        x.scatter_add(1, index, y),
        x.scatter(1, index[:, :1], 2),
        x.index_add(1, index[0], y, alpha=2),
    ),
    lambda x, y, index: [x.scatter_reduce(1, index, y, how, include_self=False) for how in ("mean", "amax", "prod")],
    lambda x, y, index: (x.index_put((index, index[0]), y, True), x.index_fill(1, index[0], 2), x.put(index, y, True)),
    lambda x, y, mask: (x.masked_scatter(mask, y), x.masked_fill(mask, y[0, 0]), x.index_put((mask,), y[0, 0])),
    lambda mask, index: (mask.scatter_add(1, index, ~mask), mask.index_add(1, index[0], ~mask)),
    lambda x, index: (F.embedding(index, x, 1), F.one_hot(index, 5)),
]
LAYERS = [
    lambda x, y: (
        x @ y[0],
        x[0] @ y.t(),
        torch.einsum("ij,kj,k->i", x, y, y[:, 0]),
        x[0].outer(y[0]),
        torch.cdist(x, y, 1),
    ),
    lambda x, y: (
        x.addmm(x, y[:4], beta=2, alpha=3),
        y[0].addbmm(x[None, :3], y[None, :4]),
        F.bilinear(x[:3], y[:3], weight(x, 2, 4, 4)),
    ),
    lambda ints, x: (ints @ ints.t(), ints.long() @ ints[0].long(), F.pdist(x[:3]), torch._weight_norm(x, x[:, :1], 0)),
    lambda x, y: (F.layer_norm(x, (4,)), F.rms_norm(x, (4,), y[0]), F.group_norm(x[..., None].expand(-1, -1, 2), 2)),
    lambda image, y: (F.instance_norm(image, weight=y[0]), F.batch_norm(image, None, None, y[0], y[1], True)),
    lambda x, index: F.cross_entropy(x, index[:, 0], x[0].detach().abs(), ignore_index=1, label_smoothing=0.1),
    lambda x, y: (F.huber_loss(x, y), F.binary_cross_entropy_with_logits(x, y.sigmoid()), F.cosine_similarity(x, y)),
    lambda image: F.scaled_dot_product_attention(image, image[:, :2], image[:, 2:], is_causal=True, enable_gqa=True),
    lambda x, y, mask: F.scaled_dot_product_attention(x, y[:4], x[:4], mask & mask[:, :1], scale=0.3),
]
IMAGES = [
    lambda image, x: F.conv2d(image, weight(x, 2, 2, 3, 2), x[0, :2], (2, 1), (1, 0), (1, 2), groups=2),
    lambda image, x: F.conv1d(image[0], weight(x, 1, 1, 1).expand(2, image.shape[2], 2), padding="same"),
    lambda image, x: F.conv3d(image[None], weight(x, 3, 2, 2, 2, 2), x[0, :3], (2, 1, 1), 1),
    lambda image, x: F.conv_transpose2d(image, weight(x, 4, 1, 3, 3), x[0, :2], 2, 1, (1, 0), groups=2),
    lambda image, x: F.conv_transpose3d(image, weight(x, 2, 3, 3, 2, 2), x[0, :3], 2, 1, 1, dilation=(2, 1, 1)),
    lambda image: (
        F.max_pool2d(image, 3, 2, 1, ceil_mode=True, return_indices=True),
        F.max_pool1d(image[0], 2, 1, 0, 2),
    ),
    lambda image: (F.max_pool3d(image, (2, 3, 2), (1, 2, 2), 1, return_indices=True), F.avg_pool3d(image, 2, 2, 1)),
    lambda image: (F.avg_pool2d(image, 3, 2, 1, True, False), F.avg_pool2d(image, 2, divisor_override=3)),
    lambda image: (F.adaptive_avg_pool2d(image, (3, 4)), F.adaptive_avg_pool3d(image, (3, None, 4))),
    lambda image: (F.adaptive_max_pool2d(image, (3, 4), True), F.adaptive_max_pool1d(image[0], 4)),
    lambda image: [F.interpolate(image, (5, 9), mode=mode) for mode in ("nearest", "nearest-exact", "bicubic")],
    lambda image: (F.interpolate(image, None, 1.5, "bilinear"), F.interpolate(image[0], 4, None, "linear", True)),
    lambda image: [F.interpolate(image, (3, 8), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")],
    lambda image: (F.pixel_shuffle(image, 2), F.fold(F.unfold(image, 2), image.shape[2:], 2)),
    lambda image: F.grid_sample(image, image[..., :2], "bilinear", "reflection", align_corners=False),
]
FAMILIES_FOR_ANY_SIZE = {
    "elementwise": ELEMENTWISE,
    "reductions": REDUCTIONS,
    "shapes_and_indices": SHAPES_AND_INDICES,
    "layers": LAYERS,
    "images": IMAGES,
}
# torch.export traces these only at fixed sizes.
FIXED_SIZES = [
    lambda x: torch.linspace(-1, 2, x.shape[0]),
    lambda x: x.detach().clone().resize_(2, 3),
    lambda x, index: F.embedding_bag(index, x, padding_idx=0),
]
FAMILIES = FAMILIES_FOR_ANY_SIZE | {"fixed_sizes": FIXED_SIZES}

# Each stands under a part of its message.
REFUSALS = {
    "aten.randn_like: torch's random numbers": torch.randn_like,
    "aten.normal_: torch's random numbers": lambda x: x.clone().normal_(),
    "aten.lgamma: ": torch.lgamma,
    "aten.view.dtype: ": lambda x: x.view(torch.int32),
    "graphsdk has no dtype float8_e5m2": lambda x: x.to(torch.float8_e5m2),
    "aten.exp: graphsdk has no complex numbers": lambda x: torch.complex(x, x).exp().real,
    "it is complex; use view_as_real": lambda x: torch.complex(x, x),
    "aten.embedding: scale_grad_by_freq": lambda x: F.embedding(x.long(), x, scale_grad_by_freq=True),
    "aten.add_.Tensor: it writes to a view by aten.expand": lambda x: x.sum(0).expand(2, 4)[0].add_(1),
}

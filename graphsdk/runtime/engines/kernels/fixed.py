"""Fixed-point kernels. Beside the node they need a place to tell of overflows."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from graphsdk.errors import require
from graphsdk.ir import Node, OpTable
from graphsdk.ir.dtypes import Array
from graphsdk.ops.fixed import (
    LARGEST,
    FixedAdam,
    FixedAdd,
    FixedLog,
    FixedMatMul,
    FixedMul,
    FixedRsqrt,
    FixedSigmoid,
    FixedSub,
    FixedTanh,
    FromFixed,
    Narrow,
    ToFixed,
    WideMatMul,
    WideMul,
    Widen,
)
from graphsdk.ops.optimizers import ADAM_SCALARS, ADAM_W_SCALARS
from graphsdk.runtime.engines.kernels import integers
from graphsdk.runtime.engines.kernels.registry import Kernel, Tensor, kernel

Tell = Callable[[Node, int, float], None]  # how many elements saturated, and the largest magnitude among them
Saturate = Callable[[Array], Array]
Maker = Callable[[Node, Saturate], Callable[..., Any]]

SATURATING_KERNELS: OpTable[Maker] = OpTable("kernel that saturates")
_saturating = SATURATING_KERNELS.register


def saturating_kernel(node: Node, tell: Tell) -> Kernel:
    def saturate(x: Array) -> Array:
        if x.size and (largest := max(x.max(), -x.min())) > LARGEST:
            tell(node, int(np.count_nonzero(np.abs(x) > LARGEST)), math.ldexp(largest, -node.attrs["frac_bits"]))
            x = np.clip(x, -LARGEST, LARGEST)
        return x

    compute = SATURATING_KERNELS[node.op](node, saturate)

    def run(*inputs: Tensor | None) -> Any:
        results = compute(*inputs)
        return list(map(_fixed, results)) if isinstance(results, list) else _fixed(saturate(results))

    return run


def _long(x: Tensor) -> Array:
    return x.numpy().astype(np.int64)


def _maybe(x: Tensor | None) -> Array | None:
    return None if x is None else _long(x)


def _fixed(x: Array) -> Tensor:
    return torch.from_numpy(np.asarray(x, np.int32))


def _stacked(wide: integers.Wide) -> Tensor:
    return torch.from_numpy(np.stack(wide, -1))


def _format(node: Node) -> tuple[int, str]:
    return node.attrs["frac_bits"], node.attrs["rounding"]


@_saturating(ToFixed)
def to_fixed(node: Node, _: Saturate) -> Kernel:
    def run(x: Tensor) -> Array:
        values = (x.double() * 2.0 ** node.attrs["frac_bits"]).numpy()
        require(not np.isnan(values.min(initial=0)), "fixed point has no NaN")
        return np.rint(values)

    return run


@kernel(FromFixed)
def from_fixed(node: Node) -> Kernel:
    return lambda x: x.double().mul_(2.0 ** -node.attrs["frac_bits"])


@_saturating(FixedAdd, FixedSub)
def add(node: Node, _: Saturate) -> Kernel:
    function = np.add if node.op.name == "FixedAdd" else np.subtract
    return lambda x1, x2: function(x1.numpy(), x2.numpy(), dtype=np.int64)


@_saturating(FixedMul)
def mul(node: Node, _: Saturate) -> Kernel:
    return lambda x1, x2: integers.shifted(_long(x1) * x2.numpy(), *_format(node))


@kernel(WideMul)
def wide_mul(node: Node) -> Kernel:
    return lambda x1, x2: _stacked(integers.split(_long(x1) * x2.numpy()))


@kernel(Widen)
def widen(node: Node) -> Kernel:
    return lambda x: _stacked(integers.split(_long(x) << node.attrs["frac_bits"]))


def _factors(node: Node, x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
    return x1.mT if node.attrs["adj_x1"] else x1, x2.mT if node.attrs["adj_x2"] else x2


@_saturating(FixedMatMul)
def matmul(node: Node, _: Saturate) -> Kernel:
    def run(x1: Tensor, x2: Tensor) -> Array:
        if (total := integers.plain_product(*(factors := _factors(node, x1, x2)))) is not None:
            return integers.shifted(total, *_format(node))
        return integers.narrowed(integers.wide_product(*factors), None, *_format(node))

    return run


@kernel(WideMatMul)
def wide_matmul(node: Node) -> Kernel:
    return lambda x1, x2: _stacked(integers.wide_product(*_factors(node, x1, x2)))


@_saturating(Narrow)
def narrow(node: Node, _: Saturate) -> Kernel:
    return lambda x, divisor: integers.narrowed((x.numpy()[..., 0], x.numpy()[..., 1]), _maybe(divisor), *_format(node))


@kernel(FixedSigmoid, FixedTanh)
def squash(node: Node) -> Kernel:
    function = integers.sigmoid if node.op.name == "FixedSigmoid" else integers.tanh
    return lambda x, pieces: _fixed(function(_long(x), _maybe(pieces), node.attrs["frac_bits"]))


@_saturating(FixedRsqrt)
def rsqrt(node: Node, _: Saturate) -> Kernel:
    return lambda x, pieces: integers.rsqrt(_long(x), _maybe(pieces), node.attrs["frac_bits"])


@_saturating(FixedLog)
def log(node: Node, _: Saturate) -> Kernel:
    return lambda x: integers.log(_long(x), node.attrs["frac_bits"])


@_saturating(FixedAdam)
def adam(node: Node, saturate: Saturate) -> Kernel:
    (bits, rounding), is_w = _format(node), node.attrs["is_adam_w"]
    one = 1 << bits

    def rounded(x: Array) -> Array:
        return saturate(integers.shifted(x, bits, rounding))

    def run(*tensors: Tensor) -> list[Array]:
        var, m, v, grad, settings = map(_long, tensors)
        given = dict(zip(ADAM_W_SCALARS if is_w else ADAM_SCALARS, settings.tolist(), strict=True))
        beta1, beta2, lr = given["beta1"], given["beta2"], given["lr"]
        require(0 <= min(beta1, beta2, given["epsilon"]) <= max(beta1, beta2) <= one, "the betas must be from 0 to 1")
        first, second = (one * one - given[f"{b}_power"] * (given[b] if is_w else one) for b in ("beta1", "beta2"))
        require(min(first, second) > 0, "the betas' powers must come out below 1; try more frac_bits")
        root = math.isqrt(second)
        rate = saturate(np.array((2 * lr * root * one + first) // (2 * first), float)).astype(np.int64)
        epsilon = min(given["epsilon"] * root >> bits if is_w else given["epsilon"], LARGEST)
        m = rounded(beta1 * m + (one - beta1) * grad)
        v = rounded(beta2 * v + rounded((one - beta2) * grad) * grad)
        require((v >= 0).all(), "v cannot be negative")
        ahead = rounded(beta1 * m + (one - beta1) * grad) if node.attrs["use_nesterov"] else m
        # A v that has vanished stands for anything below its last bit, so that bit is added.
        step = integers.quotient(rate * ahead, integers.square_root(v + 1 << bits) + epsilon, bits, rounding)
        decay = rounded(var * rounded(np.array(lr * given["weight_decay"]))) if is_w else 0
        return [saturate(var - decay - step), m, v]

    return run

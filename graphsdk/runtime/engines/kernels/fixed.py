"""The fixed-point kernels. Their results are part of the file format, so they must never change by a bit.

`graphsdk.ops.fixed` says what fixed and wide values are, and `integers` has the arithmetic. A saturating kernel here
returns numpy arrays that may be out of range, and `with_saturation` turns it into an ordinary kernel.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from graphsdk.errors import require
from graphsdk.ir import Node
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
from graphsdk.ops.linalg import transposes
from graphsdk.ops.optimizers import ADAM_SCALARS, ADAM_W_SCALARS
from graphsdk.runtime.engines.kernels import integers
from graphsdk.runtime.engines.kernels.registry import (
    SATURATING_KERNELS,
    Kernel,
    Saturate,
    Tensor,
    kernel,
    saturating_kernel,
)

# Called with a node, the number of its elements that saturated, and the largest magnitude among them.
OverflowReporter = Callable[[Node, int, float], None]


def with_saturation(node: Node, report_overflow: OverflowReporter) -> Kernel:
    """Return the kernel of a node that can saturate.

    If the registered kernel returns one array, it is saturated here. One that returns a list has saturated each itself.
    """

    def saturate(x: Array) -> Array:
        if not x.size:
            return x
        largest = max(x.max(), -x.min())
        if largest > LARGEST:
            count = int(np.count_nonzero(np.abs(x) > LARGEST))
            report_overflow(node, count, math.ldexp(largest, -node.attrs["frac_bits"]))
            return np.clip(x, -LARGEST, LARGEST)
        return x

    compute = SATURATING_KERNELS[node.op](node, saturate)

    def run(*inputs: Tensor | None) -> Any:
        results = compute(*inputs)
        if isinstance(results, list):
            return list(map(_fixed_tensor, results))
        return _fixed_tensor(saturate(results))

    return run


def _int64(x: Tensor) -> Array:
    return x.numpy().astype(np.int64)


def _int64_or_none(x: Tensor | None) -> Array | None:
    return None if x is None else _int64(x)


def _fixed_tensor(x: Array) -> Tensor:
    return torch.from_numpy(np.asarray(x, np.int32))


def _wide_tensor(wide: integers.Wide) -> Tensor:
    return torch.from_numpy(np.stack(wide, -1))


@saturating_kernel(ToFixed)
def to_fixed(node: Node, _: Saturate) -> Kernel:
    scale = 2.0 ** node.attrs["frac_bits"]

    def run(x: Tensor) -> Array:
        scaled = (x.double() * scale).numpy()
        require(not np.isnan(scaled.min(initial=0)), "the input holds NaN, but fixed point has no NaN")
        return np.rint(scaled)

    return run


@kernel(FromFixed)
def from_fixed(node: Node) -> Kernel:
    scale = 2.0 ** -node.attrs["frac_bits"]
    return lambda x: x.double().mul_(scale)


@saturating_kernel(FixedAdd)
def add(node: Node, _: Saturate) -> Kernel:
    return lambda x1, x2: np.add(x1.numpy(), x2.numpy(), dtype=np.int64)


@saturating_kernel(FixedSub)
def sub(node: Node, _: Saturate) -> Kernel:
    return lambda x1, x2: np.subtract(x1.numpy(), x2.numpy(), dtype=np.int64)


@saturating_kernel(FixedMul)
def mul(node: Node, _: Saturate) -> Kernel:
    bits, rounding = node.attrs["frac_bits"], node.attrs["rounding"]
    return lambda x1, x2: integers.rounded_shift(_int64(x1) * x2.numpy(), bits, rounding)


@kernel(WideMul)
def wide_mul(node: Node) -> Kernel:
    return lambda x1, x2: _wide_tensor(integers.to_wide(_int64(x1) * x2.numpy()))


@kernel(Widen)
def widen(node: Node) -> Kernel:
    bits = node.attrs["frac_bits"]
    return lambda x: _wide_tensor(integers.to_wide(_int64(x) << bits))


def _transposer(node: Node) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Return a function that transposes a product's two operands as the node asks."""
    transpose_x1, transpose_x2 = transposes(node)
    return lambda x1, x2: (x1.mT if transpose_x1 else x1, x2.mT if transpose_x2 else x2)


@saturating_kernel(FixedMatMul)
def matmul(node: Node, _: Saturate) -> Kernel:
    bits, rounding = node.attrs["frac_bits"], node.attrs["rounding"]
    transposed = _transposer(node)

    def run(x1: Tensor, x2: Tensor) -> Array:
        x1, x2 = transposed(x1, x2)
        product = integers.int64_product(x1, x2)
        if product is not None:
            return integers.rounded_shift(product, bits, rounding)
        return integers.narrow(integers.wide_product(x1, x2), None, bits, rounding)

    return run


@kernel(WideMatMul)
def wide_matmul(node: Node) -> Kernel:
    transposed = _transposer(node)
    return lambda x1, x2: _wide_tensor(integers.wide_product(*transposed(x1, x2)))


@saturating_kernel(Narrow)
def narrow(node: Node, _: Saturate) -> Kernel:
    bits, rounding = node.attrs["frac_bits"], node.attrs["rounding"]

    def run(x: Tensor, divisor: Tensor | None) -> Array:
        halves = x.numpy()
        return integers.narrow((halves[..., 0], halves[..., 1]), _int64_or_none(divisor), bits, rounding)

    return run


@kernel(FixedSigmoid)
def sigmoid(node: Node) -> Kernel:
    bits = node.attrs["frac_bits"]
    return lambda x, pieces: _fixed_tensor(integers.sigmoid(_int64(x), _int64_or_none(pieces), bits))


@kernel(FixedTanh)
def tanh(node: Node) -> Kernel:
    bits = node.attrs["frac_bits"]
    return lambda x, pieces: _fixed_tensor(integers.tanh(_int64(x), _int64_or_none(pieces), bits))


@saturating_kernel(FixedRsqrt)
def rsqrt(node: Node, _: Saturate) -> Kernel:
    bits = node.attrs["frac_bits"]
    return lambda x, pieces: integers.rsqrt(_int64(x), _int64_or_none(pieces), bits)


@saturating_kernel(FixedLog)
def log(node: Node, _: Saturate) -> Kernel:
    bits = node.attrs["frac_bits"]
    return lambda x: integers.log(_int64(x), bits)


@saturating_kernel(FixedAdam)
def adam(node: Node, saturate: Saturate) -> Kernel:
    """The formula is that of `optimizers.Coefficients`, with every product rounded to fixed point."""
    bits, rounding = node.attrs["frac_bits"], node.attrs["rounding"]
    is_adam_w, use_nesterov = node.attrs["is_adam_w"], node.attrs["use_nesterov"]
    scalar_names = ADAM_W_SCALARS if is_adam_w else ADAM_SCALARS
    one = 1 << bits

    def rounded(product: Array) -> Array:
        return saturate(integers.rounded_shift(product, bits, rounding))

    def run(*tensors: Tensor) -> list[Array]:
        var, m, v, grad, settings = map(_int64, tensors)
        scalars = dict(zip(scalar_names, settings.tolist(), strict=True))
        beta1, beta2, lr, epsilon = scalars["beta1"], scalars["beta2"], scalars["lr"], scalars["epsilon"]
        require(
            min(beta1, beta2, epsilon) >= 0 and max(beta1, beta2) <= one,
            "the betas must be from 0 to 1, and epsilon cannot be negative",
        )
        # The bias corrections have twice the bits of fraction. AdamW's powers are those of the step before.
        correction1 = one * one - scalars["beta1_power"] * (beta1 if is_adam_w else one)
        correction2 = one * one - scalars["beta2_power"] * (beta2 if is_adam_w else one)
        require(min(correction1, correction2) > 0, "the betas' powers must come out below 1; try more frac_bits")
        root = math.isqrt(correction2)
        nearest_rate = (2 * lr * root * one + correction1) // (2 * correction1)
        rate = saturate(np.array(nearest_rate, float)).astype(np.int64)
        if is_adam_w:
            epsilon = (epsilon * root) >> bits
        epsilon = min(epsilon, LARGEST)

        m = rounded(beta1 * m + (one - beta1) * grad)
        v = rounded(beta2 * v + rounded((one - beta2) * grad) * grad)
        require((v >= 0).all(), "the second moment v cannot be negative")
        momentum = rounded(beta1 * m + (one - beta1) * grad) if use_nesterov else m
        # A v that was rounded to 0 stands for anything below its last bit, so that bit is added.
        denominator = integers.square_root((v + 1) << bits) + epsilon
        step = integers.rounded_quotient(rate * momentum, denominator, bits, rounding)
        decay = rounded(var * rounded(np.array(lr * scalars["weight_decay"]))) if is_adam_w else 0
        return [saturate(var - decay - step), m, v]

    return run

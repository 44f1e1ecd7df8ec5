"""The fixed-point operators. Their results are part of graphsdk's file format, so they must never change by a bit.

A fixed value is int32, with `frac_bits` bits of fraction. A wide value has twice as many, and is int64 with a last
dimension of 2. Each function here is named after its operator, takes tensors on the CPU, and returns numpy arrays. The
functions that can leave the range of int32 get `saturate`, which clips values to that range and reports them.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphsdk.errors import require
from graphsdk.formats.torch.standalone import integers
from graphsdk.formats.torch.standalone.integers import LARGEST, Array

Saturate = Callable[[Array], Array]


def on_host(operator: Callable[..., Any], *inputs: Tensor | None, saturates: bool = False, **settings: Any) -> Any:
    """Compute an operator of this module on the CPU, and return its results on the device of its first input."""
    assert inputs[0] is not None
    device = inputs[0].device

    def report(count: int, largest: float) -> None:
        message = f"{count} elements of a {operator.__name__} saturated; the largest was {largest:.6g}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    if saturates:
        settings["saturate"] = saturation(settings["frac_bits"], report)
    results = operator(*(None if x is None else x.cpu() for x in inputs), **settings)
    if isinstance(results, list):
        return [as_tensor(result).to(device) for result in results]
    return as_tensor(results).to(device)


def saturation(frac_bits: int, report: Callable[[int, float], None]) -> Saturate:
    """Return a function that clips values to int32. `report` gets the number of those outside, and the largest."""

    def saturate(x: Array) -> Array:
        largest = max(x.max(), -x.min()) if x.size else 0
        if largest <= LARGEST:
            return x
        report(int(np.count_nonzero(np.abs(x) > LARGEST)), math.ldexp(largest, -frac_bits))
        return np.clip(x, -LARGEST, LARGEST)

    return saturate


def as_tensor(x: Array) -> Tensor:
    """Return the result of an operator as a tensor. numpy's arithmetic gives a scalar in place of a 0-d array."""
    return torch.from_numpy(np.asarray(x))


def _int64(x: Tensor) -> Array:
    return x.numpy().astype(np.int64)


def _int64_or_none(x: Tensor | None) -> Array | None:
    return None if x is None else _int64(x)


def _fixed(x: Array) -> Array:
    return np.asarray(x, np.int32)


def _wide(halves: integers.Wide) -> Array:
    return np.stack(halves, -1)


def to_fixed(x: Tensor, *, frac_bits: int, saturate: Saturate) -> Array:
    scaled = (x.double() * 2.0**frac_bits).numpy()
    require(not np.isnan(scaled.min(initial=0)), "the input holds NaN, but fixed point has no NaN")
    return _fixed(saturate(np.rint(scaled)))


def from_fixed(x: Tensor, *, frac_bits: int) -> Array:
    return x.numpy() * 2.0**-frac_bits


def fixed_add(x1: Tensor, x2: Tensor, *, frac_bits: int, saturate: Saturate) -> Array:
    return _fixed(saturate(np.add(x1.numpy(), x2.numpy(), dtype=np.int64)))


def fixed_sub(x1: Tensor, x2: Tensor, *, frac_bits: int, saturate: Saturate) -> Array:
    return _fixed(saturate(np.subtract(x1.numpy(), x2.numpy(), dtype=np.int64)))


def fixed_mul(x1: Tensor, x2: Tensor, *, frac_bits: int, rounding: str, saturate: Saturate) -> Array:
    return _fixed(saturate(integers.rounded_shift(_int64(x1) * x2.numpy(), frac_bits, rounding)))


def wide_mul(x1: Tensor, x2: Tensor) -> Array:
    return _wide(integers.to_wide(_int64(x1) * x2.numpy()))


def widen(x: Tensor, *, frac_bits: int) -> Array:
    return _wide(integers.to_wide(_int64(x) << frac_bits))


def fixed_mat_mul(
    x1: Tensor, x2: Tensor, *, adj_x1: bool, adj_x2: bool, frac_bits: int, rounding: str, saturate: Saturate
) -> Array:
    x1, x2 = x1.mT if adj_x1 else x1, x2.mT if adj_x2 else x2
    product = integers.int64_product(x1, x2)
    if product is None:
        return _fixed(saturate(integers.narrow(integers.wide_product(x1, x2), None, frac_bits, rounding)))
    return _fixed(saturate(integers.rounded_shift(product, frac_bits, rounding)))


def wide_mat_mul(x1: Tensor, x2: Tensor, *, adj_x1: bool, adj_x2: bool) -> Array:
    return _wide(integers.wide_product(x1.mT if adj_x1 else x1, x2.mT if adj_x2 else x2))


def narrow(x: Tensor, divisor: Tensor | None, *, frac_bits: int, rounding: str, saturate: Saturate) -> Array:
    halves = x.numpy()
    rounded = integers.narrow((halves[..., 0], halves[..., 1]), _int64_or_none(divisor), frac_bits, rounding)
    return _fixed(saturate(rounded))


def fixed_sigmoid(x: Tensor, pieces: Tensor | None, *, frac_bits: int) -> Array:
    return _fixed(integers.sigmoid(_int64(x), _int64_or_none(pieces), frac_bits))


def fixed_tanh(x: Tensor, pieces: Tensor | None, *, frac_bits: int) -> Array:
    return _fixed(integers.tanh(_int64(x), _int64_or_none(pieces), frac_bits))


def fixed_rsqrt(x: Tensor, pieces: Tensor | None, *, frac_bits: int, saturate: Saturate) -> Array:
    return _fixed(saturate(integers.rsqrt(_int64(x), _int64_or_none(pieces), frac_bits)))


def fixed_log(x: Tensor, *, frac_bits: int, saturate: Saturate) -> Array:
    return _fixed(saturate(integers.log(_int64(x), frac_bits)))


def fixed_adam(
    *inputs: Tensor, is_adam_w: bool, use_nesterov: bool, frac_bits: int, rounding: str, saturate: Saturate
) -> list[Array]:
    """Take a step of Adam or AdamW, with every product rounded to fixed point. Return the next var, m and v."""
    var, m, v, grad, settings = map(_int64, inputs)
    one = 1 << frac_bits
    if is_adam_w:
        beta1_power, beta2_power, lr, weight_decay, beta1, beta2, epsilon = settings.tolist()
    else:
        beta1_power, beta2_power, lr, beta1, beta2, epsilon = settings.tolist()

    def rounded(product: Array) -> Array:
        return saturate(integers.rounded_shift(product, frac_bits, rounding))

    require(
        min(beta1, beta2, epsilon) >= 0 and max(beta1, beta2) <= one,
        "the betas must be from 0 to 1, and epsilon cannot be negative",
    )
    # The bias corrections have twice the bits of fraction. AdamW's powers are those of the step before.
    correction1 = one * one - beta1_power * (beta1 if is_adam_w else one)
    correction2 = one * one - beta2_power * (beta2 if is_adam_w else one)
    require(min(correction1, correction2) > 0, "the betas' powers must come out below 1; try more frac_bits")
    root = math.isqrt(correction2)
    nearest_rate = (2 * lr * root * one + correction1) // (2 * correction1)
    rate = saturate(np.array(nearest_rate, float)).astype(np.int64)
    if is_adam_w:
        epsilon = (epsilon * root) >> frac_bits
    epsilon = min(epsilon, LARGEST)

    m = rounded(beta1 * m + (one - beta1) * grad)
    v = rounded(beta2 * v + rounded((one - beta2) * grad) * grad)
    require((v >= 0).all(), "the second moment v cannot be negative")
    momentum = rounded(beta1 * m + (one - beta1) * grad) if use_nesterov else m
    # A v that was rounded to 0 stands for anything below its last bit, so that bit is added.
    denominator = integers.square_root((v + 1) << frac_bits) + epsilon
    step = integers.rounded_quotient(rate * momentum, denominator, frac_bits, rounding)
    decay = rounded(var * rounded(np.array(lr * weight_decay))) if is_adam_w else 0
    return [_fixed(saturate(var - decay - step)), _fixed(m), _fixed(v)]

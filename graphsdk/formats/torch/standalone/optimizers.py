"""The steps of Adam and AdamW. Each updates a weight and its two moments in place, and computes in fp32 or better."""

import math

import torch
from torch import Tensor

from graphsdk.formats.torch.standalone.operators import in_fp32_or_better

Scalar = Tensor | float

_FP32_DIGITS = 24


def _scalars(*values: Scalar, in_fp32: bool) -> list[Scalar]:
    return [_scalar(value, in_fp32) for value in values]


def _scalar(value: Scalar, in_fp32: bool) -> Scalar:
    if isinstance(value, Tensor):
        return in_fp32_or_better(value.reshape(()))
    if not in_fp32 or not math.isfinite(value):
        return value
    # 1 - 0.999 differs in its fifth digit between fp32 and double, and must fit the powers, which are in fp32.
    mantissa, exponent = math.frexp(value)
    return math.ldexp(round(mantissa * 2**_FP32_DIGITS), exponent - _FP32_DIGITS)


def _update_moments(m: Tensor, v: Tensor, grad: Tensor, beta1: Scalar, beta2: Scalar) -> tuple[Tensor, Tensor]:
    """Update the moments, and return them from before they were rounded to a half type."""
    new_m = in_fp32_or_better(m).mul_(beta1).add_(grad * (1 - beta1))
    new_v = in_fp32_or_better(v).mul_(beta2).addcmul_(grad * (1 - beta2), grad)
    m.copy_(new_m)
    v.copy_(new_v)
    return new_m, new_v


class AdamStep:
    """One step of Adam as TensorFlow defines it, for any number of weights.

    In step t, `powers` are the betas to the power of t. With `in_fp32`, a Python number stands for the nearest fp32.
    """

    def __init__(
        self,
        powers: tuple[Scalar, Scalar],
        *,
        lr: Scalar,
        betas: tuple[Scalar, Scalar],
        epsilon: Scalar,
        nesterov: bool = False,
        in_fp32: bool = True,
    ) -> None:
        power1, power2, lr, self._beta1, self._beta2, self._epsilon = _scalars(
            *powers, lr, *betas, epsilon, in_fp32=in_fp32
        )
        self._rate = lr * (1 - power2) ** 0.5 / (1 - power1)
        self._nesterov = nesterov

    def update_(self, weight: Tensor, m: Tensor, v: Tensor, grad: Tensor) -> None:
        grad = in_fp32_or_better(grad)
        new_m, new_v = _update_moments(m, v, grad, self._beta1, self._beta2)
        direction = new_m * self._beta1 + grad * (1 - self._beta1) if self._nesterov else new_m
        weight.sub_(direction * self._rate / (torch.sqrt(new_v) + self._epsilon))


class AdamWStep:
    """One step of AdamW as torch defines it, for any number of weights.

    In step t, `powers` are the betas to the power of t - 1. `in_fp32` is as in AdamStep.
    """

    def __init__(
        self,
        powers: tuple[Scalar, Scalar],
        *,
        lr: Scalar,
        betas: tuple[Scalar, Scalar],
        epsilon: Scalar,
        weight_decay: Scalar,
        in_fp32: bool = True,
    ) -> None:
        power1, power2, lr, weight_decay = _scalars(*powers, lr, weight_decay, in_fp32=in_fp32)
        self._beta1, self._beta2, self._epsilon = _scalars(*betas, epsilon, in_fp32=in_fp32)
        self._rate = lr / (1 - power1 * self._beta1)
        self._second_correction = 1 - power2 * self._beta2
        self._decay = 1 - lr * weight_decay

    def update_(self, weight: Tensor, m: Tensor, v: Tensor, grad: Tensor) -> None:
        new_m, new_v = _update_moments(m, v, in_fp32_or_better(grad), self._beta1, self._beta2)
        root = torch.sqrt(new_v / self._second_correction).add_(self._epsilon)
        weight.copy_(in_fp32_or_better(weight).mul_(self._decay).addcdiv_(new_m * -self._rate, root))

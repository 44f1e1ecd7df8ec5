"""Fixed-point arithmetic on int64 arrays. Nothing here saturates; results may be larger than int32."""

import functools

import numpy as np
import torch

from graphsdk.errors import require
from graphsdk.ir.dtypes import Array
from graphsdk.ops.fixed import COEFFICIENT_BITS, LARGEST, SIGMOID_SPAN

Wide = tuple[Array, Array]  # high * 2^32 + low

_LOW = 2**32 - 1
_EXACT_TERMS = 1 << 20  # A double holds the sum of so many products of 16-bit halves.
_ONE = 1 << COEFFICIENT_BITS


def round_parts(whole: Array, fraction: Array, bits: int, rounding: str, has_rest: Array | bool = False) -> Array:
    """A magnitude from its integer part and `bits` bits of fraction. `has_rest` is whether more bits follow."""
    if rounding == "stochastic":  # The lower half of the fraction stands in for a random number.
        return whole + (fraction >> bits // 2 > fraction & (1 << bits // 2) - 1)
    return whole + (fraction + (whole & 1 | has_rest) > 1 << bits - 1)


def shifted(x: Array, bits: int, rounding: str) -> Array:
    """x / 2^bits, rounded."""
    size = np.abs(x)
    result = round_parts(size >> bits, size & (1 << bits) - 1, bits, rounding)
    result *= np.sign(x)
    return result


def quotient(x: Array, divisor: Array, bits: int, rounding: str) -> Array:
    """x / divisor, rounded by `bits` bits of fraction. The divisor is from 1 to below 2^33."""
    whole, rest = np.divmod(np.abs(x), divisor)
    fraction, rest = np.divmod(rest << bits, divisor)
    return np.sign(x) * round_parts(whole, fraction, bits, rounding, rest != 0)


def split(x: Array) -> Wide:
    return x >> 32, x & _LOW


def narrowed(wide: Wide, divisor: Array | None, bits: int, rounding: str) -> Array:
    """wide / divisor / 2^bits, rounded. Past 2^62 nothing could fit, and the result is doubles, for the report."""
    high, low = wide[0] + (wide[1] >> 32), wide[1] & _LOW
    if divisor is None and (not high.size or -(2**30) < high.min() <= high.max() < 2**30):
        return shifted(high << 32 | low, bits, rounding)
    sign = np.where(high < 0, -1, 1)
    high, low = high * sign + (low * sign >> 32), low * sign & _LOW
    rest: Array = np.zeros((), np.int64)
    if divisor is not None:
        require(divisor.all() or not high.size, "it divides by zero, or takes the mean of nothing")
        require(((divisor >= -LARGEST) & (divisor <= LARGEST)).all(), "the divisor must be below 2^31")
        sign, divisor = sign * np.sign(divisor), np.abs(divisor)
        high, rest = np.divmod(high, divisor)
        low, rest = np.divmod(rest << 32 | low, divisor)
    size = np.minimum(high, 2**30) << 32 | low
    rounded = round_parts(size >> bits, size & (1 << bits) - 1, bits, rounding, rest != 0)
    return sign * np.where(high > 2**30, high * 2.0 ** (32 - bits), rounded)


def _bit_length(x: torch.Tensor) -> int:
    return max(abs(int(end)) for end in torch.aminmax(x)).bit_length() if x.numel() else 0


def plain_product(x1: torch.Tensor, x2: torch.Tensor) -> Array | None:
    """The exact matrix product in int64, if the values are small enough for one or two products of doubles."""
    room, size = 53 - _bit_length(x1) - (x1.shape[-1] - 1).bit_length(), _bit_length(x2)
    if size <= room:
        return (x1.double() @ x2.double()).long().numpy()
    if size > room + min(room, 9):  # The upper part would not fit a double, or the sum an int64.
        return None
    a = x1.double()
    upper, lower = ((a @ part.double()).long() for part in (x2 >> room, x2 & (1 << room) - 1))
    return lower.add_(upper, alpha=1 << room).numpy()


def wide_product(x1: torch.Tensor, x2: torch.Tensor) -> Wide:
    """The exact matrix product of any int32 tensors, from products of their halves in doubles, where BLAS is."""
    sums = []
    for start in range(0, max(x1.shape[-1], 1), _EXACT_TERMS):
        a, b = x1[..., start : start + _EXACT_TERMS], x2[..., start : start + _EXACT_TERMS, :]
        a1, a0, b1, b0 = ((a >> 16).double(), (a & 0xFFFF).double(), (b >> 16).double(), (b & 0xFFFF).double())
        top, middle, bottom = (part.long().numpy() for part in (a1 @ b1, (a1 @ b0).add_(a0 @ b1), a0 @ b0))
        sums.append((top + (middle >> 16) + (bottom >> 32), (bottom & _LOW) + ((middle & 0xFFFF) << 16)))
    return functools.reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), sums)


def square_root(x: Array) -> Array:
    """Rounded down, for x from 0 to 2^62."""
    root = np.sqrt(x).astype(np.int64)
    root -= root * root > x
    return root + ((root + 1) * (root + 1) <= x)


def _nearest(x: Array, shift: Array | int) -> Array:
    """x / 2^shift for x from 0 up, halves upward. A negative shift multiplies."""
    down = np.maximum(shift, 0)
    return (x << np.maximum(-shift, 0)) + (1 << down >> 1) >> down


def _piecewise(place: Array, pieces: Array) -> Array:
    """`place` runs from 0 to below 1 over all the pieces. It and the result have COEFFICIENT_BITS of fraction."""
    index, within = np.divmod(place * len(pieces), _ONE)
    first, *rest = np.moveaxis(pieces[index], -1, 0)
    for coefficient in rest:
        first = (first * within >> COEFFICIENT_BITS) + coefficient
    return first


def _above_half(size: Array, pieces: Array, bits: int) -> Array:
    """sigmoid(size) - 1/2."""
    place = (np.minimum(size, SIGMOID_SPAN << bits) << COEFFICIENT_BITS - bits) // SIGMOID_SPAN
    return np.where(place < _ONE, np.clip(_piecewise(np.minimum(place, _ONE - 1), pieces), 0, _ONE // 2), _ONE // 2)


def sigmoid(x: Array, pieces: Array | None, bits: int) -> Array:
    if pieces is None:
        return np.rint((np.tanh(x / 2.0 ** (bits + 1)) + 1) * 2.0 ** (bits - 1)).astype(np.int64)
    return (1 << bits - 1) + np.sign(x) * _nearest(_above_half(np.abs(x), pieces, bits), COEFFICIENT_BITS - bits)


def tanh(x: Array, pieces: Array | None, bits: int) -> Array:
    if pieces is None:
        return np.rint(np.tanh(x / 2.0**bits) * 2.0**bits).astype(np.int64)
    return np.sign(x) * _nearest(_above_half(2 * np.abs(x), pieces, bits), COEFFICIENT_BITS - bits - 1)


def rsqrt(x: Array, pieces: Array | None, bits: int) -> Array:
    """Doubles, so that 0 can give inf."""
    require((x >= 0).all(), "it takes the root of a negative number")
    positive = np.maximum(x, 1)
    if pieces is None:
        return np.where(x > 0, np.rint(2.0 ** (1.5 * bits) / np.sqrt(positive)), np.inf)
    power = np.searchsorted(4 ** np.arange(1, 16), positive, side="right")  # x is 4^power times 1 to below 4.
    root = _piecewise(((positive << COEFFICIENT_BITS - 2 * power) - _ONE) // 3, pieces)
    return np.where(x > 0, _nearest(root, COEFFICIENT_BITS + power - 3 * bits // 2), np.inf)


_LOG_TWO = 744261118  # ln 2, with COEFFICIENT_BITS of fraction


def log(x: Array, bits: int) -> Array:
    """Return the natural logarithm, in doubles so that 0 can give -inf.

    x is a power of 2 times a mantissa from 1 to below 2. Each squaring of the mantissa gives one more bit of its
    binary logarithm.
    """
    require((x >= 0).all(), "it takes the logarithm of a negative number")
    positive = np.maximum(x, 1)
    exponent = np.searchsorted(2 ** np.arange(1, 32), positive, side="right")
    mantissa = (positive << COEFFICIENT_BITS) >> exponent
    fraction = np.zeros_like(mantissa)
    for _ in range(COEFFICIENT_BITS):
        mantissa = _nearest(mantissa * mantissa, COEFFICIENT_BITS)
        next_bit = mantissa >> (COEFFICIENT_BITS + 1)
        mantissa = mantissa >> next_bit
        fraction = 2 * fraction + next_bit
    result = (exponent - bits) * _LOG_TWO + _nearest(fraction * _LOG_TWO, COEFFICIENT_BITS)
    return np.where(x > 0, np.sign(result) * _nearest(np.abs(result), COEFFICIENT_BITS - bits), -np.inf)

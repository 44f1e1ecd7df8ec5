"""Fixed-point arithmetic on int64 arrays. Its results are part of the file format, and must never change by a bit.

Nothing here saturates, so a result may not fit int32. `bits` is always the number of bits of fraction, and `pieces`
holds the coefficients of a piecewise polynomial, one row for each piece. Without `pieces`, a function is computed in
doubles and then rounded.
"""

import functools
from typing import Any

import numpy as np
import torch

from graphsdk.errors import require

Array = np.ndarray[Any, Any]

LARGEST = 2**31 - 1
COEFFICIENT_BITS = 30  # the bits of fraction in a polynomial's coefficients
# A polynomial's pieces share an interval evenly: the sigmoid's is 0 to 16, and that of Rsqrt 1 to 4.
SIGMOID_SPAN = 16

# A wide value (high, low) stands for high * 2^32 + low.
Wide = tuple[Array, Array]

_LOW_32_BITS = 2**32 - 1
_LOW_16_BITS = 2**16 - 1
_DOUBLE_BITS = 53  # A double holds every integer of this many bits.
_EXACT_TERMS = 1 << 20  # A double holds the sum of this many products of 16-bit integers.
_ONE = 1 << COEFFICIENT_BITS
_LOG_TWO = 744261118  # ln 2, with COEFFICIENT_BITS of fraction


def _round_magnitude(
    whole: Array, fraction: Array, bits: int, rounding: str, is_inexact: Array | bool = False
) -> Array:
    """Round a magnitude, given as its integer part and `bits` bits of fraction.

    `is_inexact` says whether further bits that are not 0 follow the fraction, so that it cannot be a tie.
    """
    if rounding == "stochastic":  # The lower half of the fraction stands in for a random number.
        half_of_bits = bits // 2
        return whole + ((fraction >> half_of_bits) > (fraction & ((1 << half_of_bits) - 1)))
    one_half = 1 << (bits - 1)
    rounds_up_at_half = (whole & 1) | is_inexact  # An exact tie goes to the even neighbour.
    return whole + (fraction + rounds_up_at_half > one_half)


def rounded_shift(x: Array, bits: int, rounding: str) -> Array:
    """Return x / 2^bits, rounded."""
    magnitude = np.abs(x)
    result = _round_magnitude(magnitude >> bits, magnitude & ((1 << bits) - 1), bits, rounding)
    result *= np.sign(x)
    return result


def rounded_quotient(x: Array, divisor: Array, bits: int, rounding: str) -> Array:
    """Return x / divisor, rounded by looking at `bits` bits of fraction. The divisor is from 1 to below 2^33."""
    whole, remainder = np.divmod(np.abs(x), divisor)
    fraction, remainder = np.divmod(remainder << bits, divisor)
    return np.sign(x) * _round_magnitude(whole, fraction, bits, rounding, is_inexact=remainder != 0)


def to_wide(x: Array) -> Wide:
    """Split int64 values into their high and low 32 bits."""
    return x >> 32, x & _LOW_32_BITS


def narrow(wide: Wide, divisor: Array | None, bits: int, rounding: str) -> Array:
    """Return wide / divisor / 2^bits, rounded.

    A value past 2^62 is sure to saturate. It is returned only roughly, as a double, for the report of the overflow.
    """
    high, low = wide
    high = high + (low >> 32)  # After a sum, the low half holds a carry.
    low = low & _LOW_32_BITS
    if divisor is None and (not high.size or -(2**30) < high.min() <= high.max() < 2**30):  # It all fits int64.
        return rounded_shift((high << 32) | low, bits, rounding)

    # From here on, high and low are those of the magnitude.
    sign = np.where(high < 0, -1, 1)
    high = high * sign + ((low * sign) >> 32)
    low = (low * sign) & _LOW_32_BITS
    remainder: Array = np.zeros((), np.int64)
    if divisor is not None:
        require(divisor.all() or not high.size, "it divides by zero, or takes the mean of nothing")
        require(((divisor >= -LARGEST) & (divisor <= LARGEST)).all(), "the divisor must be below 2^31")
        sign = sign * np.sign(divisor)
        divisor = np.abs(divisor)
        high, remainder = np.divmod(high, divisor)
        low, remainder = np.divmod((remainder << 32) | low, divisor)
    magnitude = (np.minimum(high, 2**30) << 32) | low
    fraction = magnitude & ((1 << bits) - 1)
    rounded = _round_magnitude(magnitude >> bits, fraction, bits, rounding, is_inexact=remainder != 0)
    return sign * np.where(high > 2**30, high * 2.0 ** (32 - bits), rounded)


def _bit_length(x: torch.Tensor) -> int:
    """Return the number of bits of the largest magnitude."""
    return max(abs(int(extreme)) for extreme in torch.aminmax(x)).bit_length() if x.numel() else 0


def int64_product(x1: torch.Tensor, x2: torch.Tensor) -> Array | None:
    """Return the exact matrix product, or None if the values are too large for one or two products of doubles."""
    bits_for_sum = (x1.shape[-1] - 1).bit_length()
    bits_left_for_x2 = _DOUBLE_BITS - _bit_length(x1) - bits_for_sum
    x2_bits = _bit_length(x2)
    if x2_bits <= bits_left_for_x2:
        return (x1.double() @ x2.double()).long().numpy()
    # x2 is split in two. Its upper part must fit a double too, and the sum an int64, which has 9 bits more to spare.
    if x2_bits - bits_left_for_x2 > min(bits_left_for_x2, 9):
        return None
    x1 = x1.double()
    upper = (x1 @ (x2 >> bits_left_for_x2).double()).long()
    lower = (x1 @ (x2 & ((1 << bits_left_for_x2) - 1)).double()).long()
    return lower.add_(upper, alpha=1 << bits_left_for_x2).numpy()


def _halves_as_doubles(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return (x >> 16).double(), (x & _LOW_16_BITS).double()


def wide_product(x1: torch.Tensor, x2: torch.Tensor) -> Wide:
    """Return the exact matrix product of any int32 tensors. Their 16-bit halves are multiplied as doubles, by BLAS."""
    partial_sums = []
    for start in range(0, max(x1.shape[-1], 1), _EXACT_TERMS):
        terms = slice(start, start + _EXACT_TERMS)
        high1, low1 = _halves_as_doubles(x1[..., terms])
        high2, low2 = _halves_as_doubles(x2[..., terms, :])
        # The product is top * 2^32 + middle * 2^16 + bottom.
        top = (high1 @ high2).long().numpy()
        middle = (high1 @ low2).add_(low1 @ high2).long().numpy()
        bottom = (low1 @ low2).long().numpy()
        high = top + (middle >> 16) + (bottom >> 32)
        low = (bottom & _LOW_32_BITS) + ((middle & _LOW_16_BITS) << 16)
        partial_sums.append((high, low))
    return functools.reduce(lambda total, part: (total[0] + part[0], total[1] + part[1]), partial_sums)


def square_root(x: Array) -> Array:
    """Return the square root, rounded down, of x from 0 to 2^62."""
    root = np.sqrt(x).astype(np.int64)  # Doubles can leave this off by one either way.
    root -= root * root > x
    return root + ((root + 1) * (root + 1) <= x)


def _shift_to_nearest(x: Array, shift: Array | int) -> Array:
    """Return x / 2^shift for x from 0 up, with ties rounded up. A negative shift multiplies."""
    right_shift = np.maximum(shift, 0)
    left_shift = np.maximum(-shift, 0)
    one_half = (1 << right_shift) >> 1
    return ((x << left_shift) + one_half) >> right_shift


def _evaluate_pieces(position: Array, pieces: Array) -> Array:
    """Evaluate a piecewise polynomial by Horner's rule.

    `position` runs from 0 to below 1 over all the pieces. It and the result have COEFFICIENT_BITS of fraction.
    """
    piece_index, within_piece = np.divmod(position * len(pieces), _ONE)
    result, *lower_coefficients = np.moveaxis(pieces[piece_index], -1, 0)
    for coefficient in lower_coefficients:
        result = ((result * within_piece) >> COEFFICIENT_BITS) + coefficient
    return result


def _sigmoid_minus_half(magnitude: Array, pieces: Array, bits: int) -> Array:
    """Return sigmoid(magnitude) - 1/2, with COEFFICIENT_BITS of fraction."""
    position = (np.minimum(magnitude, SIGMOID_SPAN << bits) << (COEFFICIENT_BITS - bits)) // SIGMOID_SPAN
    approximation = np.clip(_evaluate_pieces(np.minimum(position, _ONE - 1), pieces), 0, _ONE // 2)
    return np.where(position < _ONE, approximation, _ONE // 2)


def sigmoid(x: Array, pieces: Array | None, bits: int) -> Array:
    """Return the sigmoid, which is (tanh(x / 2) + 1) / 2."""
    if pieces is None:
        return np.rint((np.tanh(x / 2.0 ** (bits + 1)) + 1) * 2.0 ** (bits - 1)).astype(np.int64)
    one_half = 1 << (bits - 1)
    distance = _shift_to_nearest(_sigmoid_minus_half(np.abs(x), pieces, bits), COEFFICIENT_BITS - bits)
    return one_half + np.sign(x) * distance


def tanh(x: Array, pieces: Array | None, bits: int) -> Array:
    """Return tanh, which is 2 (sigmoid(2 x) - 1/2). The pieces are those of the sigmoid."""
    if pieces is None:
        return np.rint(np.tanh(x / 2.0**bits) * 2.0**bits).astype(np.int64)
    return np.sign(x) * _shift_to_nearest(_sigmoid_minus_half(2 * np.abs(x), pieces, bits), COEFFICIENT_BITS - bits - 1)


def rsqrt(x: Array, pieces: Array | None, bits: int) -> Array:
    """Return 1 / sqrt(x), in doubles so that 0 can give inf."""
    require((x >= 0).all(), "it takes the root of a negative number")
    positive = np.maximum(x, 1)
    if pieces is None:
        return np.where(x > 0, np.rint(2.0 ** (1.5 * bits) / np.sqrt(positive)), np.inf)
    # x is 4^exponent times a mantissa from 1 to below 4, which is the interval that the pieces cover.
    exponent = np.searchsorted(4 ** np.arange(1, 16), positive, side="right")
    mantissa = positive << (COEFFICIENT_BITS - 2 * exponent)
    of_mantissa = _evaluate_pieces((mantissa - _ONE) // 3, pieces)
    return np.where(x > 0, _shift_to_nearest(of_mantissa, COEFFICIENT_BITS + exponent - 3 * bits // 2), np.inf)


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
        mantissa = _shift_to_nearest(mantissa * mantissa, COEFFICIENT_BITS)
        next_bit = mantissa >> (COEFFICIENT_BITS + 1)
        mantissa = mantissa >> next_bit
        fraction = 2 * fraction + next_bit
    result = (exponent - bits) * _LOG_TWO + _shift_to_nearest(fraction * _LOG_TWO, COEFFICIENT_BITS)
    return np.where(x > 0, np.sign(result) * _shift_to_nearest(np.abs(result), COEFFICIENT_BITS - bits), -np.inf)

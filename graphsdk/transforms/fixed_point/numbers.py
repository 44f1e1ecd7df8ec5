"""Fixed-point numbers outside a run: constants, and the values and names of variables."""

import re

import numpy as np

from graphsdk.errors import RuleError, require
from graphsdk.ir.dtypes import Array
from graphsdk.ops.fixed import LARGEST, largest_frac_bits


def scale_and_round(array: Array, frac_bits: int) -> Array:
    """Return the fixed-point integers for these floats. They come as doubles, since they may not fit int32."""
    values = array.astype(np.float64)
    require(not np.isnan(values).any(), "it holds NaN, which fixed point cannot represent")
    with np.errstate(over="ignore"):
        return np.asarray(np.rint(np.ldexp(values, frac_bits)))


def to_state(array: Array, frac_bits: int) -> Array:
    """Return a variable's value in fixed point. One that does not fit is an error, since no run would report it."""
    integers = scale_and_round(array, frac_bits)
    largest_integer = float(np.abs(integers).max(initial=0))
    if largest_integer > LARGEST:
        magnitude = largest_integer / 2**frac_bits
        bits_that_fit = largest_frac_bits(magnitude)
        remedy = f"use frac_bits={bits_that_fit} or fewer" if bits_that_fit else "scale it down"
        limit = 2 ** (31 - frac_bits)
        raise RuleError(f"it holds {magnitude:.6g}, and frac_bits={frac_bits} reaches {limit}; {remedy}")
    return integers.astype(np.int32)


def state_name(name: str, frac_bits: int) -> str:
    """Return the name of a variable in fixed point. A variable with no name keeps none.

    The name differs from the original, so that one session can hold a model in floats and in several formats.
    """
    return f"{name}@fixed{frac_bits}" if name else ""


def parse_state_name(name: str) -> tuple[str, int | None]:
    """Undo `state_name`: return the original name and `frac_bits`, which is None for any other variable."""
    match = re.fullmatch(r"(.+)@fixed(\d\d?)", name, re.DOTALL)
    return (match[1], int(match[2])) if match else (name, None)

"""Fixed-point numbers outside a run: constants, and the values and names of variables."""

import re

import numpy as np

from graphsdk.errors import RuleError, require
from graphsdk.ir.dtypes import Array
from graphsdk.ops.fixed import LARGEST, largest_frac_bits


def scaled(array: Array, frac_bits: int) -> Array:
    """Whole numbers in doubles, which may be too large."""
    values = array.astype(np.float64)
    require(not np.isnan(values).any(), "it holds NaN, and fixed point has none")
    with np.errstate(over="ignore"):
        return np.asarray(np.rint(np.ldexp(values, frac_bits)))


def to_state(array: Array, frac_bits: int) -> Array:
    """A variable's value. No run would tell of its overflow, so that is an error."""
    raw = scaled(array, frac_bits)
    if (largest := float(np.abs(raw).max(initial=0))) > LARGEST:
        bits = largest_frac_bits(needed := largest / 2**frac_bits)
        remedy = f"use frac_bits={bits} or fewer" if bits else "scale it down"
        raise RuleError(f"it holds {needed:.6g}, and frac_bits={frac_bits} reaches {2 ** (31 - frac_bits)}; {remedy}")
    return raw.astype(np.int32)


def state_name(name: str, frac_bits: int) -> str:
    """A name of its own, so that one session can hold a model in floats and in several fixed-point formats."""
    return name and f"{name}@fixed{frac_bits}"


def parse_state_name(name: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(.+)@fixed(\d\d?)", name, re.DOTALL)
    return (match[1], int(match[2])) if match else (name, None)

"""Rows for remainders, bits, trigonometry and the less common activations, beside references in numpy."""

import math

import numpy as np
from op_case import Case, between, indices
from support import UNSIGNED, bfloat16

from graphsdk import ops

ONE, PAIR = [(2, 3, 4)], [(3, 1, 4), (2, 4)]
# The slow sweep gives the rows with these two lists all the dtypes of their kind.
SOME_INTEGERS = [np.int32, np.uint16]
SOME_NUMBERS = [np.float32, np.float64, *SOME_INTEGERS]
# A kernel that treats all half types alike needs only one of them.
THREE_FLOATS = [np.float32, bfloat16, np.float64]
WITHIN_ONE = [between(-0.9, 0.9, 2, 3, 4)]


def divisors(rng, dtype):
    signs = 1 if dtype in UNSIGNED else np.array([1, -1, -1, 1])
    return (rng.uniform(1, 4, 4) * signs).astype(dtype)


def dividends(rng, dtype):
    return rng.uniform(1 if dtype in UNSIGNED else -20, 20, (3, 4)).astype(dtype)


def counts(rng, dtype):
    return indices(0, 10, 2, 4)(rng, dtype).astype(dtype)


def elu(x):
    return 1.5 * np.where(x > 0, x, 0.5 * np.expm1(2 * x))


ELEMENTWISE_CASES = [
    Case("Floor", ops.Floor, np.floor, [dividends], [*THREE_FLOATS, np.int32]),
    Case("Ceil", ops.Ceil, np.ceil, [dividends], [*THREE_FLOATS, np.int32]),
    Case("Sign", ops.Sign, np.sign, ONE, [*THREE_FLOATS, np.int8, np.int64, np.uint32]),
    Case("Reciprocal", ops.Reciprocal, np.reciprocal, [divisors], THREE_FLOATS),
    Case("IsNan", ops.IsNan, np.isnan, ONE, [*THREE_FLOATS, np.int32]),
    Case("IsInf", ops.IsInf, np.isinf, ONE, [*THREE_FLOATS, np.int32, bool]),
    Case("FloorDiv", ops.FloorDiv, np.floor_divide, [dividends, divisors], SOME_NUMBERS),
    Case("FloorMod", ops.FloorMod, np.remainder, [dividends, divisors], SOME_NUMBERS),
    Case("Mod", ops.Mod, np.fmod, [dividends, divisors], SOME_NUMBERS),
    Case(
        "ClipByValue",
        ops.ClipByValue,
        lambda x, low, high: np.minimum(np.maximum(x, low), high),
        [*PAIR, (4,)],
        SOME_NUMBERS,
    ),
    Case("ClipByValue by numbers", lambda x: ops.ClipByValue(x, -0.5, 1), lambda x: x.clip(-0.5, 1), ONE, THREE_FLOATS),
    Case("BitwiseAnd", ops.BitwiseAnd, np.bitwise_and, PAIR, SOME_INTEGERS),
    Case("BitwiseOr", ops.BitwiseOr, np.bitwise_or, PAIR, SOME_INTEGERS),
    Case("BitwiseXor", ops.BitwiseXor, np.bitwise_xor, PAIR, SOME_INTEGERS),
    Case("LeftShift", ops.LeftShift, np.left_shift, [(3, 1, 4), counts], SOME_INTEGERS),
    Case("RightShift", ops.RightShift, np.right_shift, [(3, 1, 4), counts], SOME_INTEGERS),
    Case("Invert", ops.Invert, np.invert, ONE, SOME_INTEGERS),
    Case("Expm1", ops.Expm1, np.expm1, ONE, THREE_FLOATS),
    Case("Log1p", ops.Log1p, np.log1p, WITHIN_ONE, THREE_FLOATS),
    Case("Erfc", ops.Erfc, np.vectorize(math.erfc, otypes=[float]), ONE, THREE_FLOATS),
    Case("Tan", ops.Tan, np.tan, WITHIN_ONE, THREE_FLOATS),
    Case("Asin", ops.Asin, np.arcsin, WITHIN_ONE, THREE_FLOATS),
    Case("Acos", ops.Acos, np.arccos, WITHIN_ONE, THREE_FLOATS),
    Case("Atan", ops.Atan, np.arctan, ONE, THREE_FLOATS),
    Case("Atan2", ops.Atan2, np.arctan2, PAIR, THREE_FLOATS),
    Case("Sinh", ops.Sinh, np.sinh, ONE, THREE_FLOATS),
    Case("Cosh", ops.Cosh, np.cosh, ONE, THREE_FLOATS),
    Case("Asinh", ops.Asinh, np.arcsinh, ONE, THREE_FLOATS),
    Case("Acosh", ops.Acosh, np.arccosh, [between(1.2, 5, 2, 3, 4)], THREE_FLOATS),
    Case("Atanh", ops.Atanh, np.arctanh, WITHIN_ONE, THREE_FLOATS),
    Case(
        "LeakyRelu",
        lambda x: ops.LeakyRelu(x, negative_slope=0.25),
        lambda x: np.where(x > 0, x, x / 4),
        ONE,
        THREE_FLOATS,
    ),
    Case("Elu", lambda x: ops.Elu(x, alpha=0.5, scale=1.5, input_scale=2), elu, ONE, THREE_FLOATS),
]

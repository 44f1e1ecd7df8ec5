"""The form of a row in the tables of operator cases, and the makers of its inputs."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from support import FLOATS, SIGNED, UNSIGNED, random_array

NUMBERS = FLOATS + SIGNED + UNSIGNED
ANY = [*NUMBERS, bool]
# onnxruntime has no kernel in double for what these rows are exported as. docs/engines.md lists that limit.
NO_EXPORT_IN_DOUBLE = {"Erf", "GeluV2", "GeluGrad none", "Tan", "Asin", "Acos", "Atan", "Atan2"}
NO_EXPORT_IN_DOUBLE |= {"Sinh", "Cosh", "Asinh", "Acosh", "Atanh"}


class Case(NamedTuple):
    name: str
    function: Callable
    reference: Callable
    inputs: list  # a shape, for the dtype under test, or a function of a random generator and that dtype
    dtypes: list = FLOATS

    def arrays(self, seed, dtype):
        rng = np.random.default_rng(seed)
        return [
            np.asarray(spec(rng, dtype)) if callable(spec) else random_array(rng, spec, dtype) for spec in self.inputs
        ]


def of(dtype, *shape):
    return lambda rng, _: random_array(rng, shape, dtype)


def between(low, high, *shape, dtype=None):
    return lambda rng, tested: rng.uniform(low, high, shape).astype(dtype or tested)


def indices(low, high, *shape):
    return lambda rng, _: rng.integers(low, high, shape, np.int32)


def fixed(values, dtype=np.int64):
    return lambda *_: np.array(values, dtype)

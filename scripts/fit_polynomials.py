"""Fit the polynomials of fixed point, and write them into the package. With --check, only compare."""

import json
import sys
from pathlib import Path

import numpy as np

from graphsdk.formats.torch.standalone.integers import COEFFICIENT_BITS, SIGMOID_SPAN

FILE = Path(__file__).parents[1] / "graphsdk" / "transforms" / "fixed_point" / "polynomials.json"
DEGREE = 3
FUNCTIONS = {
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)) - 0.5, 0, SIGMOID_SPAN, 32),
    "rsqrt": (lambda x: x**-0.5, 1, 4, 12),
}


def fit(function, start, stop, count):
    """Through Chebyshev's extrema. That is near the least error, and as they include the ends, the pieces join."""
    within = (1 - np.cos(np.pi * np.arange(DEGREE + 1) / DEGREE)) / 2
    values = function(start + (np.arange(count) + within[:, None]) * (stop - start) / count)
    return np.rint(np.linalg.solve(np.vander(within), values).T * 2**COEFFICIENT_BITS).astype(int).tolist()


fitted = {name: fit(*arguments) for name, arguments in FUNCTIONS.items()}
if sys.argv[1:] != ["--check"]:
    FILE.write_text(json.dumps(fitted).replace("[[", "[\n[").replace("], ", "],\n") + "\n")
elif any(np.abs(np.subtract(pieces, fitted[name])).max() > 1 for name, pieces in json.loads(FILE.read_text()).items()):
    sys.exit(f"{FILE.name} is out of date; run scripts/fit_polynomials.py")  # Solvers differ in the last bit.

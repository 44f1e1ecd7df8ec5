"""An exact 256 x 256 fixed-point product, against numpy's int64 matmul with the same rounding, on one thread each."""

import numpy as np
import torch
from common import race, report

import graphsdk as gs

SIZE, BITS = 256, 24

torch.set_num_threads(1)
builder = gs.GraphBuilder()
x, y = (builder.create_input(at, name=name, shape=[SIZE, SIZE]) for at, name in enumerate("xy"))
graph, session = gs.fixed_point(builder.build_and_reset([x @ y]), BITS), gs.Session()


def with_numpy(a, b):
    total = a @ b
    size, half = np.abs(total), 2 ** (BITS // 2)
    rounded = (size >> BITS) + ((size >> BITS // 2 & half - 1) > (size & half - 1))
    return np.sign(total) * np.minimum(rounded, 2**31 - 1)


def compare(title, largest):
    a, b = np.random.default_rng(0).integers(-(2**BITS), 2**BITS, (2, SIZE, SIZE))
    a[0, 0] = b[1, 1] = largest << BITS
    feeds = {"x": a / 2**BITS, "y": b / 2**BITS}

    def ours():
        return session.run(graph, feeds, overflows=gs.OverflowReport())[0]

    assert (ours() * 2**BITS == with_numpy(a, b)).all()
    report(title, race({"graphsdk, from and to floats": ours, "numpy, int64": lambda: with_numpy(a, b)}, 5))


compare("values within 1", 1)
compare("values up to 127, where an int64 accumulator is not safe", 127)

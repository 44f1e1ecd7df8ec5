"""`compare` names a variable that several stages hold, but that is not declared replicated."""

import numpy as np
import pytest
from support import WORLD

import graphsdk as gs
from graphsdk import DataType, ops

rng = np.random.default_rng(0)
BATCHES, TIED, MIDDLE = rng.standard_normal((2, 2, 3)), rng.standard_normal((3, 3)), rng.standard_normal((3, 3))


def layers(places, count, *, is_declared=False, factor=1):
    """The first and the last of `count` layers share a weight. Only a stage that holds it has an output."""
    b = gs.GraphBuilder()
    has_tied = 0 in places or count - 1 in places
    replicated = is_declared and has_tied and b.create_group("ends", [0, count - 1])
    weight = b.create_variable(TIED, name="tied", replicated=replicated) if has_tied else b.create_const(MIDDLE)
    gradients = []
    for batch in BATCHES:
        first, last = places[0], places[-1]
        h = ops.HcomReceive(b, WORLD, 0, first - 1, [2, 3], DataType.DT_DOUBLE) if first else b.create_const(batch)
        for place in places:
            h = ops.Tanh(h @ (weight if place in (0, count - 1) else MIDDLE))
        gradients += gs.grad(h if last == count - 1 else ops.HcomSend(h, WORLD, 0, last + 1), [weight])
    return b.build_and_reset([sum(gradients) * factor] if has_tied else [])


def compared(count, **options):
    return gs.compare(layers(range(count), count), [layers([place], count, **options) for place in range(count)], {})


@pytest.mark.parametrize("count", [2, 3])
def test_the_parts_of_an_undeclared_variable_are_named_and_the_remedy_works(count):
    report = compared(count)
    assert (report.ok, report.code) == (False, "partial-output"), report
    assert "partial sum" in str(report)
    assert "create 'tied' with replicated=" in report.remedy
    assert compared(count, is_declared=True).ok


def test_parts_that_do_not_add_up_are_not_called_a_partial_sum():
    report = compared(2, factor=3)
    assert not report.ok
    assert "partial sum" not in str(report)

"""One fault is planted in sharded graphs. benchmarks/planted_faults.py gives the rates for many more."""

import numpy as np
import pytest
from mutants import KINDS, Tally, model_subjects, random_subjects
from torch_models import ARCHITECTURES

pytestmark = pytest.mark.filterwarnings("ignore::graphsdk.CheckWarning")


def assert_targets(tally):
    assert tally.false_alarms == [] and tally.harmful_advice == []
    assert all(tally.counts[kind]["mutants"] for kind in KINDS)
    assert tally.total("flagged") >= 0.9 * tally.total("mutants")
    assert tally.total("right_line") >= 0.95 * tally.total("compared")
    assert tally.total("mended") >= 0.9 * tally.total("followed") > 0


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_mutants_of_random_graphs():
    tally, rng = Tally(), np.random.default_rng(0)
    for seed in range(1000, 1080):
        for subject in random_subjects(seed):
            tally.add(subject, rng, count=3, compared=1)
    assert_targets(tally)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_mutants_of_imported_models():
    tally, rng = Tally(), np.random.default_rng(0)
    for number, name in enumerate(ARCHITECTURES):
        for subject in model_subjects(name, [("tp", "mesh", "tp", "uneven")[number % 4]]):
            tally.add(subject, rng, count=4, compared=1)
    assert_targets(tally)

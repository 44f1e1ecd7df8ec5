"""How many planted faults gs.check flags and gs.compare locates, by kind. The tests try a smaller set of the same."""

import sys
import warnings
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from mutants import KINDS, Tally, model_subjects, random_subjects
from torch_models import ARCHITECTURES

import graphsdk as gs

SEEDS = range(2000, 2400)
COLUMNS = ("mutants", "flagged", "right_line", "nearest", "followed", "mended")


def report(title, subjects, mutants_each):
    tally, rng = Tally(), np.random.default_rng(0)
    for subject in subjects:
        tally.add(subject, rng, mutants_each)
    print(f"{title}: {tally.unmutated} sharded graphs, {len(tally.false_alarms)} false alarms")
    print(f"  {'':<10}" + "".join(f"{name:>12}" for name in COLUMNS))
    for kind in KINDS:
        print(f"  {kind:<10}" + "".join(f"{tally.counts[kind][name]:>12}" for name in COLUMNS))
    print(f"  {'all':<10}" + "".join(f"{tally.total(name):>12}" for name in COLUMNS))
    print(f"  advice that made the error larger: {len(tally.harmful_advice)}", flush=True)
    for problem in tally.false_alarms + tally.harmful_advice:
        print(problem)


def main():
    warnings.simplefilter("ignore", gs.CheckWarning)
    parts = sys.argv[1:] or ["random", "models"]
    if "random" in parts:
        report("random graphs", (subject for seed in SEEDS for subject in random_subjects(seed)), 4)
    if "models" in parts:
        subjects = (subject for name in ARCHITECTURES for subject in model_subjects(name, ("tp", "uneven", "mesh")))
        report("imported models", subjects, 6)


if __name__ == "__main__":
    main()

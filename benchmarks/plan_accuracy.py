"""`gs.estimate` against real training steps on 2 ranks, for each scheme, and the pick of a search against the best."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import megabytes, race, reset_peak
from scheme_graphs import mixture

import graphsdk as gs
from graphsdk.planning.hardware import read_hardware
from graphsdk.planning.jobs import Workload
from graphsdk.planning.measuring import measure
from graphsdk.planning.search import search
from graphsdk.planning.sizes import with_sizes

sys.path.append(str(Path(__file__).parents[1] / "samples"))
import nanogpt

DENSE_SCHEMES = [
    {"dp": 2},
    {"dp": 2, "zero": 1},
    {"dp": 2, "zero": 2, "microbatches": 2},
    {"dp": 2, "zero": 3},
    {"dp": 2, "recompute": "attention"},
    {"dp": 2, "recompute": "full"},
    {"tp": 2},
    {"tp": 2, "sequence_parallel": True},
    {"pp": 2, "microbatches": 4},
    {"pp": 2, "microbatches": 4, "chunks": 2},
]


class Case:
    def __init__(self, graph, scheme, feeds, sizes):
        self.title = ", ".join(f"{name}={value}" for name, value in scheme.items())
        self.program, self.feeds, self.sizes = gs.shard(graph, **scheme), feeds, sizes


def peak_megabytes(case):
    """The resident memory of each rank at the peak of a step, above what it holds between steps."""
    # glibc then hands every large block back at once, so that holes in its heap do not count.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with gs.Executor(nproc=2) as executor:
        del os.environ["MALLOC_MMAP_THRESHOLD_"]
        idle = [megabytes("RssAnon", pid) for pid in executor.pids]
        executor.run(case.program, case.feeds)
        for pid in executor.pids:
            reset_peak(pid)
        executor.run(case.program, case.feeds)
        peaks = [megabytes("VmHWM", pid) - megabytes("RssFile", pid) for pid in executor.pids]
    return max(peak - base for peak, base in zip(peaks, idle, strict=True))


def sent_bytes(executor, case):
    profile = gs.Profile()
    executor.run(case.program, case.feeds, profile=profile)
    return sum(profile.bytes_sent.values())


def compare(cases, hardware):
    """Print each estimate as a share of what was measured, and return the measured times."""
    print(f"{'':<34}{'sent':>8}{'peak MB':>9}{'ratio':>7}{'step ms':>9}{'ratio':>7}")
    times = {}
    for case in cases:
        with gs.Executor(nproc=2) as executor:
            run = {case.title: lambda case=case, executor=executor: executor.run(case.program, case.feeds)}
            times |= race(run, calls=1, rounds=options.rounds)
            sent = sent_bytes(executor, case)
        estimate = gs.estimate(case.program, case.sizes, hardware)
        peak, seconds = peak_megabytes(case), times[case.title]
        print(
            f"{case.title:<34}{sum(rank.sent_bytes for rank in estimate.ranks) / sent:8.4f}"
            f"{peak:9.0f}{max(rank.memory_bytes for rank in estimate.ranks) / 1e6 / peak:7.2f}"
            f"{seconds * 1e3:9.0f}{estimate.seconds / seconds:7.2f}",
            flush=True,
        )
    return times


def main(hardware):
    rng = np.random.default_rng(0)
    graph = nanogpt.training_graph(SHAPE, nanogpt.first_weights(SHAPE))
    feeds = {"window": rng.integers(SHAPE.vocabulary, size=(BATCH, SHAPE.context + 1)), "lr": 1e-3, "step": 0}
    sizes = {"batch": BATCH}
    cases = [Case(graph, scheme, feeds, sizes) for scheme in DENSE_SCHEMES]
    tokens = rng.standard_normal((8 * BATCH, 16, EXPERT_WIDTH), np.float32)
    experts = Case(mixture(EXPERT_WIDTH)[0], {"ep": 2}, {"x": tokens}, {"batch": len(tokens)})
    print(
        "Each ratio is the estimate over the measurement. Targets: 1 for bytes, within 0.15 and 0.25 of 1 for the rest."
    )
    compare([*cases, experts], hardware)

    pick = search(Workload(with_sizes(graph, sizes), False), 2, read_hardware(hardware), {}, lambda _: None).picks[0]
    picked = Case(graph, pick.scheme.keywords(), feeds, sizes)
    rivals = {case.title: case for case in [*cases, picked]}
    executors = {title: gs.Executor(nproc=2) for title in rivals}
    runs = {title: lambda title=title: executors[title].run(rivals[title].program, feeds) for title in rivals}
    times = race(runs, calls=1, rounds=options.rounds)
    for executor in executors.values():
        executor.close()
    best = min(times, key=times.get)
    print(
        f"The search picks {picked.title}, which takes {times[picked.title] / times[best]:.2f} times as long as {best}."
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tiny", action="store_true", help="use tiny models, only to see that the script works")
parser.add_argument("--rounds", type=int, default=7, help="the steps of which the median counts")
options = parser.parse_args()
SHAPE, BATCH, EXPERT_WIDTH = nanogpt.Shape(1024, 256, 256, 4, 4), 4, 384
if options.tiny:
    SHAPE, BATCH, EXPERT_WIDTH = nanogpt.Shape(16, 8, 16, 2, 2), 4, 16
    DENSE_SCHEMES, options.rounds = DENSE_SCHEMES[:1], 1

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "here.toml")
    path.write_text(measure(2, "gloo", lambda _: None, seconds=0 if options.tiny else 1))
    print(path.read_text())
    main(path)

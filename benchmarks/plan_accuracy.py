"""`gs.estimate` against real training steps on 2 ranks, for each scheme, and the pick of a search against the best."""

import argparse
import contextlib
import math
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import megabytes, reset_peak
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


def resident_megabytes(case):
    """Return what the fullest rank holds in a pause and at the peak of a step, above what it held when it started."""
    # glibc then hands every large block back at once, so that holes in its heap do not count.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with gs.Executor(nproc=2) as executor:
        del os.environ["MALLOC_MMAP_THRESHOLD_"]
        idle = {pid: megabytes("RssAnon", pid) for pid in executor.pids}
        executor.run(case.program, case.feeds)
        for pid in idle:
            reset_peak(pid)
        executor.run(case.program, case.feeds)
        peaks = {pid: megabytes("VmHWM", pid) - megabytes("RssFile", pid) - base for pid, base in idle.items()}
        fullest = max(peaks, key=peaks.get)
        time.sleep(PAUSE_SECONDS)
        return megabytes("RssAnon", fullest) - idle[fullest], peaks[fullest]


def memory():
    print("Estimates over measurements. Targets: 1 for the bytes sent, and within 0.15 of 1 for the peak.")
    print(f"{'':<34}{'sent':>8}{'peak MB':>9}{'ratio':>7}{'above a pause':>15}{'ratio':>7}")
    for case in cases(MEMORY_BATCH):
        profile = gs.Profile()
        with gs.Executor(nproc=2) as executor:
            executor.run(case.program, case.feeds, profile=profile)
        ranks = gs.estimate(case.program, case.sizes).ranks
        fullest = max(ranks, key=lambda rank: rank.memory_bytes)
        paused, peak = resident_megabytes(case)
        print(
            f"{case.title:<34}{sum(rank.sent_bytes for rank in ranks) / sum(profile.bytes_sent.values()):8.4f}"
            f"{peak:9.0f}{fullest.memory_bytes / 1e6 / peak:7.2f}"
            f"{peak - paused:15.0f}{fullest.peak_activation_bytes / 1e6 / (peak - paused):7.2f}",
            flush=True,
        )


def fastest_steps(rivals):
    """The schemes take turns, and the fastest step of each counts, as in `graphsdk hardware measure`."""
    fastest = dict.fromkeys(rivals, math.inf)
    with contextlib.ExitStack() as stack:
        executors = {title: stack.enter_context(gs.Executor(nproc=2)) for title in rivals}
        for _ in range(options.rounds):
            for title, case in rivals.items():
                for _ in range(2):  # After a pause, the first step has to get its memory again.
                    start = time.perf_counter()
                    executors[title].run(case.program, case.feeds)
                    fastest[title] = min(fastest[title], time.perf_counter() - start)
    return fastest


def times():
    *dense, experts = cases(TIME_BATCH)
    with tempfile.TemporaryDirectory() as folder:
        hardware = Path(folder, "here.toml")
        hardware.write_text(measure(2, "gloo", lambda _: None, rounds=options.rounds))
        print(hardware.read_text())
        workload = Workload(with_sizes(GPT, dense[0].sizes), is_trained=False)
        (pick, *_), _ = search(workload, 2, read_hardware(hardware), {}, lambda _: None)
        picked = Case(GPT, pick.scheme.keywords(), dense[0].feeds, dense[0].sizes)
        rivals = {case.title: case for case in [*dense, picked, experts]}
        measured = fastest_steps(rivals)
        print("A step in ms, and the estimate over that. Target: within 0.25 of 1.")
        for title, case in rivals.items():
            seconds = gs.estimate(case.program, case.sizes, hardware).seconds
            print(f"{title:<34}{measured[title] * 1e3:9.0f}{seconds / measured[title]:7.2f}")
    best = min((case.title for case in [*dense, picked]), key=measured.get)
    print(f"The search picks {picked.title}: {measured[picked.title] / measured[best]:.2f} times the step of {best}.")


def cases(batch):
    rng = np.random.default_rng(0)
    feeds = {"window": rng.integers(SHAPE.vocabulary, size=(batch, SHAPE.context + 1)), "lr": 1e-3, "step": 0}
    tokens = rng.standard_normal((batch * SHAPE.context // 8, 16, EXPERT_WIDTH), np.float32)
    experts = Case(mixture(EXPERT_WIDTH)[0], {"ep": 2}, {"x": tokens}, {"batch": len(tokens)})
    return [*(Case(GPT, scheme, feeds, {"batch": batch}) for scheme in DENSE_SCHEMES), experts]


PARTS = {"memory": memory, "times": times}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", choices=PARTS, help="measure one part")
parser.add_argument("--tiny", action="store_true", help="use tiny models, only to see that the script works")
parser.add_argument("--rounds", type=int, default=6, help="how often each scheme gets its turn")
options = parser.parse_args()

SHAPE, EXPERT_WIDTH = nanogpt.Shape(1024, 256, 256, 4, 4), 384
MEMORY_BATCH, TIME_BATCH = 16, 4
PAUSE_SECONDS = 2  # An Executor's rank gives its free memory back after a second without work.
if options.tiny:
    SHAPE, EXPERT_WIDTH, MEMORY_BATCH = nanogpt.Shape(16, 8, 16, 2, 2), 16, 4
    DENSE_SCHEMES, options.rounds = DENSE_SCHEMES[:1], 1
GPT = nanogpt.training_graph(SHAPE, nanogpt.first_weights(SHAPE))

for name, part in PARTS.items():
    if options.only in (None, name):
        part()

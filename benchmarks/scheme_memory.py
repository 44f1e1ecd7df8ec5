"""The resident memory of an Executor's ranks while they train under each scheme of `shard`, on Linux."""

import argparse
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import megabytes, reset_peak
from scheme_graphs import mixture

import graphsdk as gs

sys.path.append(str(Path(__file__).parents[1] / "samples"))
import nanogpt

STEPS = 3
PAUSE_SECONDS = 2  # An Executor's rank gives its free memory back after a second without work.
TOLERANCE = 1.1


class Usage(NamedTuple):
    """Megabytes above an idle rank, on the rank that has the most."""

    paused: float
    after_step: float
    peak: float


def measure(program, feeds):
    """Take some steps on new ranks. Pages of files are left out, because they are the libraries' code."""
    with gs.Executor(nproc=len(program.graphs)) as executor:
        idle = {pid: megabytes("RssAnon", pid) for pid in executor.pids}

        def held():
            return max(megabytes("RssAnon", pid) - base for pid, base in idle.items())

        executor.run(program, feeds)  # The first step also receives the graph and compiles it.
        for pid in idle:
            reset_peak(pid)
        for _ in range(STEPS - 1):
            executor.run(program, feeds)
        after_step = held()
        peak = max(megabytes("VmHWM", pid) - megabytes("RssFile", pid) - base for pid, base in idle.items())
        time.sleep(PAUSE_SECONDS)
        return Usage(held(), after_step, peak)


def title_of(scheme):
    return ", ".join(f"{name}={value}" for name, value in scheme.items()) or "one device"


def verdict(is_met):
    return "met" if is_met else "MISSED"


class GPT:
    def __init__(self, shape):
        weights = nanogpt.first_weights(shape)
        self.shape = shape
        self.weight_count = sum(array.size for array in weights.values())
        self.graph = nanogpt.training_graph(shape, weights)

    def __str__(self):
        return f"{self.weight_count / 1e6:.1f}M weights, rows of {self.shape.context} tokens"

    def measure(self, scheme, batch):
        window = np.random.default_rng(0).integers(self.shape.vocabulary, size=(batch, self.shape.context + 1))
        return measure(gs.shard(self.graph, **scheme), {"window": window, "lr": 1e-3, "step": 0})


def print_state(title, promised_bytes, usage):
    promised = promised_bytes / 1e6
    share = usage.paused / promised
    print(
        f"  {title:<16}{promised:9.0f}{usage.paused:9.0f}{share:7.2f} {verdict(share <= TOLERANCE):<7}"
        f"{usage.after_step:11.0f}{usage.peak:7.0f}",
        flush=True,
    )


def state():
    model = GPT(FEW_TOKENS)
    print(f"Weights and AdamW's state in MB: {model}. Target: at most {TOLERANCE} times the promise.")
    print(f"  {'':<16}{'promised':>9}{'paused':>9}{'ratio':>7}{'after a step':>19}{'peak':>7}")
    promised_bytes_a_weight = [
        ({}, 12),
        ({"dp": 2}, 12),
        ({"dp": 2, "zero": 1}, 4 + 8 / 2),
        ({"dp": 2, "zero": 2}, 4 + 8 / 2),
        ({"dp": 2, "zero": 3}, 12 / 2),
        ({"tp": 2}, 12 / 2),
        ({"pp": 2}, 12 / 2),
    ]
    for scheme, promised in promised_bytes_a_weight:
        print_state(title_of(scheme), promised * model.weight_count, model.measure(scheme, batch=2))
    graph, in_experts, in_routers = mixture(EXPERT_WIDTH)
    x = np.random.default_rng(0).standard_normal((2, 16, EXPERT_WIDTH), np.float32)
    print_state("ep=2, a mixture", 12 * (in_experts / 2 + in_routers), measure(gs.shard(graph, ep=2), {"x": x}))


def pipeline():
    model = GPT(MANY_TOKENS)
    print(f"The peak of pp=2 in MB: {model}, {MICROBATCH_ROWS} rows a micro-batch. Target: it does not grow.")
    # What a paused rank holds beside its weights is the graph and the plan, which have nodes for each micro-batch.
    print(f"  {'micro-batches':<16}{'peak':>7}{'paused':>9}{'difference':>12}")
    peaks = []
    for count in (2, 4, 8, 16):
        usage = model.measure({"pp": 2, "microbatches": count}, batch=MICROBATCH_ROWS * count)
        peaks.append(usage.peak)
        print(f"  {count:<16}{usage.peak:7.0f}{usage.paused:9.0f}{usage.peak - usage.paused:12.0f}", flush=True)
    growth = max(peaks) / peaks[0]
    print(f"  the largest peak is {growth:.2f} times the first: {verdict(growth <= 1)}")


def compare_peaks(model, batch, common, variants):
    print(f"The peak with {title_of(common)} in MB: {model}, {batch} rows")
    peaks = []
    for variant in variants:
        peaks.append(model.measure(common | variant, batch).peak)
        print(f"  {title_of(variant):<26}{peaks[-1]:7.0f}{peaks[-1] / peaks[0]:7.2f}", flush=True)


def savings():
    model = GPT(MANY_TOKENS)
    compare_peaks(model, 8, {}, [{"recompute": kind} for kind in (None, "attention", "full")])
    compare_peaks(model, 8, {"tp": 2}, [{"sequence_parallel": is_on} for is_on in (False, True)])
    compare_peaks(GPT(FEW_TOKENS), 4, {"dp": 2, "microbatches": 2}, [{"zero": 1}, {"zero": 2}])


PARTS = {"state": state, "pipeline": pipeline, "savings": savings}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", choices=PARTS, help="measure one part")
parser.add_argument("--tiny", action="store_true", help="use tiny models, only to see that the script works")
options = parser.parse_args()

# The weights take most of the memory with few tokens, and the activations do with many.
FEW_TOKENS = nanogpt.Shape(256, 16, 1024, 8, 4)
MANY_TOKENS = nanogpt.Shape(256, 256, 128, 4, 8)
EXPERT_WIDTH = 1024
MICROBATCH_ROWS = 4
if options.tiny:
    FEW_TOKENS = MANY_TOKENS = nanogpt.Shape(16, 8, 16, 2, 2)
    EXPERT_WIDTH = 16
    PAUSE_SECONDS = 0

for name, part in PARTS.items():
    if options.only in (None, name):
        part()

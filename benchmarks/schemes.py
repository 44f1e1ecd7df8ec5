"""A training step of the nanoGPT sample's model on two ranks: zero=3 against FSDP2, and pp=2 against Schedule1F1B."""

import argparse
import contextlib
import functools
import sys
from pathlib import Path

import numpy as np
import torch
from common import join_torch_distributed, race, relaunch_on_ranks, report
from torch_schemes import fsdp_stepper, pipeline_stepper

import graphsdk as gs

sys.path.append(str(Path(__file__).parents[1] / "samples"))
import nanogpt

# A shape, the batch, and the pipeline's micro-batches.
WORKLOADS = {
    "tiny": (nanogpt.Shape(16, 8, 16, 2, 2), 4, 2),  # only to see that the script works
    "small": (nanogpt.Shape(96, 64, 96, 4, 4), 16, 4),
    "medium": (nanogpt.Shape(96, 256, 256, 8, 4), 8, 8),
    "large": (nanogpt.Shape(8192, 64, 512, 8, 6), 8, 4),
}
LEARNING_RATE = 1e-3
# Rounding differs, and training magnifies that, so only the first steps' losses are compared.
COMPARED_STEPS = 4
LOSS_TOLERANCE = 1e-4


def largest_loss_difference(steps):
    """Take the first steps with each contender, and stop if their losses differ."""
    losses = {name: [step() for _ in range(COMPARED_STEPS)] for name, step in steps.items()}
    table = np.array(list(losses.values()))
    difference = np.abs(table / table[0] - 1).max()
    if not difference <= LOSS_TOLERANCE:
        sys.exit(f"the losses differ: {losses}")
    return difference


def compare(shape, batch, scheme, peer, make_peer, target):
    weights = nanogpt.first_weights(shape)
    window = np.random.default_rng(0).integers(shape.vocabulary, size=(batch, shape.context + 1))
    program = gs.shard(nanogpt.training_graph(shape, weights), **scheme)
    feeds = {"window": window, "lr": LEARNING_RATE, "step": 0}
    with contextlib.ExitStack() as stack:
        steps = {}
        for transport in ("gloo", "shm"):
            session = stack.enter_context(gs.Session(transport=transport))
            steps[f"graphsdk on {transport}"] = lambda session=session: float(session.run(program, feeds)[0])
        peers = {peer: {}, f"{peer}, fused AdamW": {"fused": True}}
        for name, settings in peers.items():
            steps[name] = make_peer(shape, weights, window, lr=LEARNING_RATE, **settings)
        difference = largest_loss_difference(steps)
        times = race(steps, 3 if shape.width < 256 else 1, options.rounds, between=dist.barrier)
    if dist.get_rank() == 0:
        millions = sum(array.size for array in weights.values()) / 1e6
        keywords = ", ".join(f"{name}={value}" for name, value in scheme.items())
        report(f"{keywords}: {millions:.1f}M weights, {batch * shape.context} tokens a step", times)
        speed_up = min(times[name] for name in peers) / times["graphsdk on gloo"]
        verdict = "met" if speed_up >= target else "MISSED"
        print(f"  on gloo, against the faster peer: {speed_up:.2f}; target {target}: {verdict}")
        print(f"  the first {COMPARED_STEPS} losses agree within {difference:.0e}", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=7, help="how often each contender is timed")
parser.add_argument("--sizes", nargs="+", choices=WORKLOADS, default=["small", "medium", "large"], help="the models")
options = parser.parse_args()
relaunch_on_ranks(2)
torch.set_num_threads(1)
dist = join_torch_distributed()
for shape, batch, microbatches in map(WORKLOADS.get, options.sizes):
    compare(shape, batch, {"dp": 2, "zero": 3}, "FSDP2", fsdp_stepper, target=1.2)
    pipeline = functools.partial(pipeline_stepper, microbatches=microbatches)
    compare(shape, batch, {"pp": 2, "microbatches": microbatches}, "Schedule1F1B", pipeline, target=1.0)
dist.destroy_process_group()

"""A step of the nanoGPT sample: on one rank against eager torch, and on two against DistributedDataParallel."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from common import join_torch_distributed, megabytes, race, relaunch_on_ranks, report, reset_peak
from torch.nn.parallel import DistributedDataParallel
from torch_gpt import TorchGPT, stepper

import graphsdk as gs

sys.path.append(str(Path(__file__).parents[1] / "samples"))
import nanogpt

# A shape, the batch, and the dropout.
WORKLOADS = {
    "the sample": (nanogpt.Shape(96), 12, 0.1),
    "the sample, no dropout": (nanogpt.Shape(96), 12, 0.0),
    "3M weights, 256 tokens, no dropout": (nanogpt.Shape(96, 256, 256, 8, 4), 8, 0.0),
    "23M weights, few tokens, no dropout": (nanogpt.Shape(8192, 64, 512, 8, 6), 4, 0.0),
}


def contenders(title, sessions):
    """For each, a function that builds the model and gives a function that takes a step."""
    shape, batch, dropout = WORKLOADS[title]
    window = np.random.default_rng(0).integers(shape.vocabulary, size=(batch, shape.context + 1))
    first = next(iter(sessions.values()))

    def ours(session):
        graph = nanogpt.training_graph(shape, nanogpt.first_weights(shape), dropout)
        program = nanogpt.split(graph, session.world_size, "dp")
        return lambda: session.run(program, {"window": window, "lr": 1e-3, "step": 0})

    def theirs(**options):
        model, own = TorchGPT(shape, nanogpt.first_weights(shape), dropout), np.split(window, first.world_size)
        step = stepper(DistributedDataParallel(model) if first.world_size > 1 else model, **options)
        return lambda: step(own[first.rank], 1e-3)

    peer = "DDP on gloo" if first.world_size > 1 else "eager torch"
    made = {name: lambda session=session: ours(session) for name, session in sessions.items()}
    return made | {peer: theirs, f"{peer}, fused AdamW": lambda: theirs(fused=True)}


def time_steps(title, names):
    """Sessions of their own, because variables are shared by name."""
    sessions = {name: gs.Session(transport=transport) for name, transport in names.items()}
    steps = {name: make() for name, make in contenders(title, sessions).items()}
    times = race(steps, 10 if title.startswith("the sample") else 2, rounds=7)
    first = next(iter(sessions.values()))
    if first.rank == 0:
        report(f"{title}, on {first.world_size} rank{'s' * (first.world_size > 1)}", times)
    for session in sessions.values():
        session.close()


def print_peak(title, name):
    """In a process of its own, above what it holds after a step of a tiny model has loaded all the code."""
    WORKLOADS["tiny"] = (nanogpt.Shape(8, 64, 64, 2, 1), 2, 0.1)
    with gs.Session() as session:
        contenders("tiny", {"graphsdk": session})[name]()()
    base = reset_peak()
    step = contenders(title, {"graphsdk": gs.Session()})[name]()
    for _ in range(4):
        step()
    print(megabytes("VmHWM") - base)


if sys.argv[1:]:
    print_peak(*sys.argv[1:])
elif "RANK_ID" in os.environ:
    join_torch_distributed()
    for title in WORKLOADS:
        time_steps(title, {"graphsdk on gloo": "gloo"})
else:
    for title in WORKLOADS:
        time_steps(title, {"graphsdk": "gloo"})
        ours, theirs = (
            float(subprocess.check_output([sys.executable, __file__, title, name], timeout=600))
            for name in ("graphsdk", "eager torch")
        )
        print(f"  peak memory: {ours:.0f} MB, {ours / theirs:.2f} times eager torch's {theirs:.0f} MB", flush=True)
    relaunch_on_ranks(2)

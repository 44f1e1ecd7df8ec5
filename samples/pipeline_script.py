"""Trains a small network with one stage of a pipeline on each rank, on the schedule "one forward, one backward".

This is a plain torch.distributed script, which knows nothing of graphsdk. Run it or check it:

    torchrun --nproc-per-node 4 samples/pipeline_script.py
    graphsdk check samples/pipeline_script.py --nproc 4 -- --mistake blocking-send
"""

import argparse
import collections

import torch
import torch.distributed as dist
from torch import nn

WIDTH, BATCH = 32, 8
MISTAKES = {
    "blocking-send": "neighbours both send before they receive",
    "last-batch": "the last microbatch is smaller than its receiver expects",
    "no-wait": "a stage computes with activations that may not have arrived",
}
parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--microbatches", type=int, default=6)
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--mistake", choices=MISTAKES, help="; ".join(f"{key}: {text}" for key, text in MISTAKES.items()))
options = parser.parse_args()


class Stage:
    def __init__(self):
        self.rank = dist.get_rank()
        self.is_first, self.is_last = self.rank == 0, self.rank == dist.get_world_size() - 1
        torch.manual_seed(self.rank)
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())
        self.in_flight = collections.deque()  # the input and the output of each microbatch that awaits its backward
        self.sends = []
        self.total_loss = torch.zeros(())

    def send(self, tensor, rank):
        if options.mistake == "blocking-send":
            dist.send(tensor, rank)
        else:
            self.sends.append(dist.isend(tensor, rank))

    def receive(self, rank):
        tensor = torch.empty(BATCH, WIDTH)
        work = dist.irecv(tensor, rank)
        if options.mistake != "no-wait" or rank > self.rank:
            work.wait()
        return tensor

    def forward(self, number):
        is_short = options.mistake == "last-batch" and number == options.microbatches - 1
        x = torch.randn(BATCH - is_short, WIDTH) if self.is_first else self.receive(self.rank - 1).requires_grad_()
        y = self.layers(x)
        if self.is_last:
            y = (y - 0.5).square().mean() / options.microbatches
            self.total_loss += y.detach()
        else:
            self.send(y.detach(), self.rank + 1)
        self.in_flight.append((x, y))

    def backward(self):
        x, y = self.in_flight.popleft()
        y.backward(None if self.is_last else self.receive(self.rank + 1))
        if not self.is_first:
            self.send(x.grad, self.rank - 1)

    def run_microbatches(self):
        later_stages = dist.get_world_size() - 1 - self.rank
        for number in range(options.microbatches):
            self.forward(number)
            if number >= later_stages:
                self.backward()
        while self.in_flight:
            self.backward()
        while self.sends:
            self.sends.pop().wait()


def main():
    dist.init_process_group("gloo")
    stage = Stage()
    optimizer = torch.optim.SGD(stage.layers.parameters(), lr=1.0)
    for step in range(options.steps):
        optimizer.zero_grad()
        stage.total_loss.zero_()
        stage.run_microbatches()
        optimizer.step()
        if stage.is_last:
            print(f"step {step}: loss {stage.total_loss:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

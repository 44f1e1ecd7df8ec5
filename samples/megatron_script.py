"""Trains a small transformer with Megatron's tensor parallelism, and with data parallelism on the other ranks.

This is a plain torch.distributed script, which knows nothing of graphsdk. Run it or check it:

    torchrun --nproc-per-node 4 samples/megatron_script.py
    graphsdk check samples/megatron_script.py --nproc 4 -- --mistake rank-0-only
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

VOCABULARY, LENGTH = 256, 32
MISTAKES = {
    "rank-0-only": "the loss is all-reduced for the log on rank 0 alone",
    "uneven-data": "one replica has a batch less",
    "group-order": "each rank makes only its own groups",
    "no-all-reduce": "the MLP's partial sums are not added up",
    "early-bias": "each rank adds the bias before the all-reduce",
    "no-backward-all-reduce": "the gradient of a split layer's input stays partial",
    "no-gradient-sum": "the replicas do not average their gradients",
    "no-wait": "the optimiser does not wait for the gradients",
}
parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--tp", type=int, default=2, help="the number of ranks that share each layer")
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--layers", type=int, default=2)
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--mistake", choices=MISTAKES, help="; ".join(f"{key}: {text}" for key, text in MISTAKES.items()))
options = parser.parse_args()


class CopyToRanks(torch.autograd.Function):
    """Megatron's f: each rank uses the whole input, so their gradients for it add up."""

    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        if options.mistake != "no-backward-all-reduce":
            dist.all_reduce(gradient, group=ctx.group)
        return gradient, None


class SumOverRanks(torch.autograd.Function):
    """Megatron's g: it adds up the ranks' partial sums."""

    @staticmethod
    def forward(ctx, x, group):
        total = x.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def own_part(rows, columns, dim, group):
    """Every rank draws the same whole matrix, and keeps its own part."""
    whole = torch.randn(rows, columns) * columns**-0.5
    return nn.Parameter(whole.chunk(group.size(), dim)[group.rank()].clone())


class Block(nn.Module):
    def __init__(self, width, group):
        super().__init__()
        self.group = group
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value = (own_part(width, width, 0, group) for _ in range(3))
        self.output = own_part(width, width, 1, group)
        self.up, self.down = own_part(4 * width, width, 0, group), own_part(width, 4 * width, 1, group)
        self.bias = nn.Parameter(torch.randn(width) * 0.02)

    def attention(self, x):
        x = CopyToRanks.apply(x, self.group)
        heads = [F.linear(x, own).unflatten(2, (-1, 8)).transpose(1, 2) for own in (self.query, self.key, self.value)]
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return SumOverRanks.apply(F.linear(mixed, self.output), self.group)

    def mlp(self, x):
        hidden = F.gelu(F.linear(CopyToRanks.apply(x, self.group), self.up))
        partial = F.linear(hidden, self.down)
        if options.mistake == "no-all-reduce":
            return partial + self.bias
        if options.mistake == "early-bias":
            return SumOverRanks.apply(partial + self.bias, self.group)
        return SumOverRanks.apply(partial, self.group) + self.bias

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


def own_group(sets_of_ranks):
    """Every rank has to make every group, even one that it is not in."""
    rank = dist.get_rank()
    if options.mistake == "group-order":
        sets_of_ranks = [ranks for ranks in sets_of_ranks if rank in ranks]
    groups = {tuple(ranks): dist.new_group(ranks) for ranks in sets_of_ranks}
    return next(group for ranks, group in groups.items() if rank in ranks)


def average_gradients(model, group):
    gradients = [parameter.grad.div_(group.size()) for parameter in model.parameters()]
    works = [dist.all_reduce(gradient, group=group, async_op=True) for gradient in gradients]
    if options.mistake != "no-wait":
        for work in works:
            work.wait()


def main():
    has_cards = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_cards else torch.device("cpu")
    if has_cards:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_cards else "gloo")
    rank, world_size, tp = dist.get_rank(), dist.get_world_size(), options.tp
    tp_group = own_group([range(start, start + tp) for start in range(0, world_size, tp)])
    dp_group = own_group([range(start, world_size, tp) for start in range(tp)])

    torch.manual_seed(0)
    blocks = [Block(options.width, tp_group) for _ in range(options.layers)]
    model = nn.Sequential(nn.Embedding(VOCABULARY, options.width), *blocks, nn.Linear(options.width, VOCABULARY))
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    torch.manual_seed(1 + dp_group.rank())
    step_count = options.steps - (options.mistake == "uneven-data" and dp_group.rank() == 1)
    for step in range(step_count):
        tokens = torch.randint(VOCABULARY, (4, LENGTH), device=device)
        loss = F.cross_entropy(model(tokens).flatten(0, 1), (tokens.flatten() + 1) % VOCABULARY)
        optimizer.zero_grad()
        loss.backward()
        if options.mistake != "no-gradient-sum":
            average_gradients(model, dp_group)
        optimizer.step()

        total = loss.detach()
        if rank == 0 or options.mistake != "rank-0-only":
            dist.all_reduce(total)
        if rank == 0:
            print(f"step {step}: loss {total / world_size:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

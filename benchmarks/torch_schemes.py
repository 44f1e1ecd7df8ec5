"""The peers of schemes.py: the model of torch_gpt.py on two ranks, under FSDP2 and as a 1F1B pipeline.

Each function gives another, which takes one step on the whole batch and gives its loss.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch_gpt import adam_w, cross_entropy, layer, norm, rotations, weights_of_layer


class Block(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        for name, array in weights.items():
            self.register_parameter(name, torch.nn.Parameter(torch.tensor(array)))

    def forward(self, x, cos, sin):
        return layer(x, dict(self.named_parameters()), cos, sin)


class Layers(torch.nn.Module):
    """A range of the model's layers. With the first layer it takes tokens, and with the last it gives logits."""

    def __init__(self, shape, weights, layers):
        super().__init__()
        self.is_first, self.is_last = layers.start == 0, layers.stop == shape.layers
        self.cos, self.sin = rotations(shape, shape.context)
        self.embedding = torch.nn.Parameter(torch.tensor(weights["embedding"]))
        self.blocks = torch.nn.ModuleList(Block(weights_of_layer(weights, at)) for at in layers)
        if self.is_last:
            self.norm = torch.nn.Parameter(torch.tensor(weights["norm"]))

    def forward(self, x):
        if self.is_first:
            x = F.embedding(x, self.embedding)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return F.linear(norm(x, self.norm), self.embedding) if self.is_last else x


def fsdp_stepper(shape, weights, window, **options):
    mesh = init_device_mesh("cpu", (2,))
    model = Layers(shape, weights, range(shape.layers))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = adam_w(model, **options)
    rows = torch.from_numpy(window).chunk(2)[dist.get_rank()]

    def step():
        loss = cross_entropy(model(rows[:, :-1]), rows[:, 1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        mean = loss.detach() / 2
        dist.all_reduce(mean)
        return mean.item()

    return step


def balanced_cut(shape):
    """The number of layers on the first stage with which the slower stage has the fewest multiply-adds."""
    for_layer = 12 * shape.width**2 + shape.context * shape.width
    for_logits = shape.vocabulary * shape.width
    return min(
        range(1, shape.layers), key=lambda cut: max(cut * for_layer, (shape.layers - cut) * for_layer + for_logits)
    )


def pipeline_stepper(shape, weights, window, microbatches, **options):
    cut = balanced_cut(shape)
    rank = dist.get_rank()
    model = Layers(shape, weights, range(cut) if rank == 0 else range(cut, shape.layers))
    schedule = Schedule1F1B(PipelineStage(model, rank, 2, torch.device("cpu")), microbatches, cross_entropy)
    optimizer = adam_w(model, **options)
    tokens, targets = torch.from_numpy(window[:, :-1].copy()), torch.from_numpy(window[:, 1:].copy())
    # Both stages hold the tied embedding, which counts only once in the norm.
    counted = [p for p in model.parameters() if model.is_first or p is not model.embedding]

    def step():
        losses = []
        if model.is_first:
            schedule.step(tokens)
        else:
            schedule.step(target=targets, losses=losses, return_outputs=False)
        dist.all_reduce(model.embedding.grad)
        own_norm = torch.nn.utils.get_total_norm([p.grad for p in counted])
        totals = torch.tensor([own_norm**2, sum(loss.item() for loss in losses) / microbatches])
        dist.all_reduce(totals)
        squared_norm, loss = totals
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, squared_norm.sqrt())
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step

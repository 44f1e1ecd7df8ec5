"""Functions that use torch.distributed, for 4 ranks. As a script, this file runs them all and saves their results.

Each program gets a function that draws this rank's own data, and returns what `gs.capture` wants of `build`.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

RANKS = 4
PROGRAMS = {}
Op = dist.ReduceOp


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def on_one_tensor(function):
    """Most programs need no set-up, and get one tensor of the shape [4, 6]."""
    PROGRAMS[function.__name__] = lambda draw: (function, (draw(4, 6),))
    return function


def build(name, seed=0):
    generator = torch.Generator().manual_seed(100 * seed + dist.get_rank())
    torch.manual_seed(7)
    return PROGRAMS[name](lambda *shape: torch.randn(shape, generator=generator))


def neighbours():
    rank = dist.get_rank()
    return (rank - 1) % RANKS, (rank + 1) % RANKS


def reduced(x, op):
    y = x.clone()
    dist.all_reduce(y, op)
    return y


@on_one_tensor
def all_reduce(x):
    return [reduced(x, op) for op in (Op.SUM, Op.AVG, Op.PRODUCT, Op.MIN, Op.MAX)]


@on_one_tensor
def all_reduce_of_other_dtypes(x):
    whole = (x * 20).to(torch.int32)
    bitwise = [reduced(whole, op) for op in (Op.BAND, Op.BOR, Op.BXOR)]
    numbers = [reduced(own, Op.MAX) for own in (whole.abs().to(torch.uint8), x.bfloat16(), x.double(), x[0, 0])]
    return *bitwise, *numbers, reduced(x > 0.8, Op.MAX), reduced(x > -0.8, Op.MIN)


@on_one_tensor
def all_reduce_of_a_slice(x):
    y = x * 2
    dist.all_reduce(y[1:3])
    return y


@on_one_tensor
def all_reduce_of_complex_numbers(x):
    y = torch.view_as_complex(x.reshape(4, 3, 2).clone())
    dist.all_reduce(y)
    return torch.view_as_real(y)


@on_one_tensor
def all_reduce_of_one_side_flattened(x):
    return reduced(x.flatten() if dist.get_rank() % 2 else x, Op.SUM)


@on_one_tensor
def coalesced(x):
    first, second = x * 2, x[0] * 3
    gathered, scattered = x.new_empty(16, 6), x.new_empty(1, 6)
    with dist._coalescing_manager():
        dist.all_reduce(first)
        dist.all_reduce(second)
    with dist._coalescing_manager():
        dist.all_gather_single(gathered, x)
    with dist._coalescing_manager():
        dist.reduce_scatter_single(scattered, x)
    return first, second, gathered, scattered


@on_one_tensor
def reduce(x):
    y = x.clone()
    dist.reduce(y, 2, Op.MAX)
    return y if dist.get_rank() == 2 else x


@on_one_tensor
def broadcast(x):
    y, mask = x.clone(), x > 0
    dist.broadcast(y, 1)
    dist.broadcast(mask, 3)
    return y, mask


@on_one_tensor
def all_gather(x):
    blocks, whole, scalars = [torch.empty_like(x) for _ in range(RANKS)], x.new_empty(16, 6), list(x.new_empty(4))
    dist.all_gather(blocks, x)
    dist.all_gather_single(whole, x)
    dist.all_gather(scalars, x.sum())
    return torch.cat(blocks, 1), whole, torch.stack(scalars)


@on_one_tensor
def all_gather_into_columns(x):
    whole = x.new_empty(4, 24)
    dist.all_gather(list(whole.chunk(RANKS, 1)), x)
    return whole


@on_one_tensor
def gather_and_scatter(x):
    blocks = [torch.zeros_like(x) for _ in range(RANKS)]
    dist.gather(x, blocks if dist.get_rank() == 1 else None, 1)
    row = x.new_empty(6)
    dist.scatter(row, list(x) if dist.get_rank() == 2 else None, 2)
    return torch.stack(blocks), row


@on_one_tensor
def reduce_scatter(x):
    row, block = x.new_empty(6), x.new_empty(1, 6)
    dist.reduce_scatter(row, list(x), Op.MAX)
    dist.reduce_scatter_single(block, x)
    return row, block


@on_one_tensor
def all_to_all(x):
    even, rows = torch.empty_like(x), [x.new_empty(6) for _ in range(RANKS)]
    dist.all_to_all_single(even, x)
    dist.all_to_all(rows, list(x))
    sent = [[1, 0, 3, 0], [0, 2, 1, 1], [4, 0, 0, 0], [1, 1, 1, 1]]
    received = [own[dist.get_rank()] for own in sent]
    uneven = x.new_empty(sum(received), 6)
    dist.all_to_all_single(uneven, x, received, sent[dist.get_rank()])
    return even, torch.stack(rows), uneven


@on_one_tensor
def barriers(x):
    dist.barrier()
    dist.barrier(async_op=True).wait()
    dist.monitored_barrier()
    return x + 1


@on_one_tensor
def objects(x):
    rank, gathered, shared, own = dist.get_rank(), [None] * RANKS, [None, None], [None]
    dist.all_gather_object(gathered, {"rank": "r" * rank})
    if rank == 1:
        shared = [2.5, "text"]
    dist.broadcast_object_list(shared, 1)
    dist.scatter_object_list(own, [10, 20, 30, 40] if rank == 0 else None, 0)
    on_root = [0] * RANKS
    dist.gather_object(rank + 1, on_root if rank == 3 else None, 3)
    if rank == 0:
        dist.send_object_list([7], 2)
    if rank == 2:
        dist.recv_object_list(own, 0)
    return x * shared[0] + sum(len(item["rank"]) for item in gathered) + own[0] + sum(on_root)


@on_one_tensor
def send_and_receive(x):
    rank, y = dist.get_rank(), torch.zeros_like(x)
    if rank > 0:
        dist.recv(y, rank - 1, tag=rank)
    if rank < RANKS - 1:
        dist.send(x + y, rank + 1, tag=rank + 1)
    return y


@on_one_tensor
def receive_from_any_rank(x):
    y = torch.zeros_like(x)
    if dist.get_rank() == 2:
        dist.send(x, 0, tag=9)
    return dist.recv(y, tag=9) + y if dist.get_rank() == 0 else y


@on_one_tensor
def tags_out_of_order(x):
    rank, first, second = dist.get_rank(), torch.zeros_like(x), torch.zeros(6)
    works = []
    if rank == 0:
        works = [dist.isend(x, 1, tag=1), dist.isend(x[0], 1, tag=2)]
    if rank == 1:
        works = [dist.irecv(second, 0, tag=2), dist.irecv(first, 0, tag=1)]
    for work in works:
        work.wait()
    return first, second


@on_one_tensor
def ring(x):
    before, after = neighbours()
    total = x
    for _ in range(RANKS - 1):
        received = torch.empty_like(x)
        for work in [dist.isend(x, after), dist.irecv(received, before)]:
            work.wait()
        x, total = received, total + received
    return total


@on_one_tensor
def ring_in_both_directions(x):
    before, after = neighbours()
    left, right = torch.empty_like(x), torch.empty_like(x)
    sends = [dist.P2POp(dist.isend, x, after), dist.P2POp(dist.isend, -x, before)]
    receives = [dist.P2POp(dist.irecv, left, before), dist.P2POp(dist.irecv, right, after)]
    for work in dist.batch_isend_irecv(sends + receives):
        work.wait()
    return left, right


@on_one_tensor
def asynchronous(x):
    first, second, third = x * 2, x * 3, x * 4
    works = [dist.all_reduce(own, async_op=True) for own in (first, second, third)]
    meanwhile = x.tanh()
    works[1].wait()
    while not works[0].is_completed():
        pass
    return first + second + meanwhile, works[2].get_future().wait()[0]


@program
def subgroups(draw):
    rows, _ = dist.new_subgroups(2)
    odd, outer = dist.new_group([1, 3]), dist.new_group([0, 3])

    def function(x):
        y = x.clone()
        dist.all_reduce(y, group=rows)
        if dist.get_rank() in (1, 3):
            dist.broadcast(y, 3, odd)
        if dist.get_rank() == 0:
            dist.send(y, 3, outer)
        if dist.get_rank() == 3:
            dist.recv(y, 0, outer)
        return y

    return function, (draw(4, 6),)


@program
def groups_entered_in_other_orders_without_blocking(draw):
    first, second = dist.new_group(), dist.new_group()

    def function(x):
        pairs = [(x * 2, first), (x[0] * 3, second)]
        in_own_order = pairs[::-1] if dist.get_rank() % 2 else pairs
        for work in [dist.all_reduce(y, group=group, async_op=True) for y, group in in_own_order]:
            work.wait()
        return [y for y, _ in pairs]

    return function, (draw(4, 6),)


@program
def functional_collectives(draw):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    world = dist.group.WORLD

    def function(x):
        return (
            functional.all_reduce(x, "sum", mesh["tp"]) * 2,
            functional.all_reduce(x, "avg", world),
            functional.all_gather_single(x, 1, mesh["dp"]),
            functional.reduce_scatter_single(x, "sum", 1, mesh["tp"]),
            functional.all_to_all_single(x, None, None, world),
            functional.broadcast(x, 1, world),
            functional.permute_tensor(x.flatten(), [1, 2, 3, 0], world),
            *functional.all_reduce_coalesced([x, x[0]], "max", world),
            *functional.all_gather_single_coalesced([x, x[0]], world),
            *functional.reduce_scatter_single_coalesced([x, x[:, 0]], "sum", [0, 0], world),
        )

    return function, (draw(4, 6),)


@on_one_tensor
def functional_collectives_with_backward(x):
    x = x.detach().requires_grad_()
    gathered = functional.all_gather_single(x, 0, dist.group.WORLD)
    y = functional.reduce_scatter_single(gathered.sin() * dist.get_rank(), "sum", 0, dist.group.WORLD)
    return y, *torch.autograd.grad(y.square().sum(), x)


class SumInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return reduced(gradient, Op.SUM)


class SumInForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return reduced(x, Op.SUM)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class SplitMlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(6)
        self.up = nn.Parameter(torch.randn(16, 6).chunk(RANKS)[dist.get_rank()].clone())
        self.down = nn.Parameter(torch.randn(6, 16).chunk(RANKS, 1)[dist.get_rank()].clone())

    def forward(self, x):
        return x + SumInForward.apply(F.linear(F.gelu(F.linear(SumInBackward.apply(self.norm(x)), self.up)), self.down))


def training_step(model, optimizer, call=None):
    def step(x):
        loss = (call or model)(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss, *model.parameters()

    return step


@program
def megatron_step(draw):
    model = SplitMlp()
    return training_step(model, torch.optim.AdamW(model.parameters(), 0.1)), (draw(4, 6),)


@program
def recomputed_step_with_foreach_optimizer(draw):
    model = SplitMlp()
    optimizer = torch.optim.Adam(model.parameters(), 0.1, foreach=True)
    return training_step(model, optimizer, lambda x: checkpoint(model, x, use_reentrant=False)), (draw(4, 6),)


@program
def attention_with_backward(draw):
    def function(q, k, v):
        q, k, v = (own.detach().requires_grad_() for own in (q, k, v))
        causal = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        masked = F.scaled_dot_product_attention(k, k, v, torch.ones(5, 5).triu(1) > 0, scale=0.3)
        gradients = torch.autograd.grad(causal.sin().sum() + masked.sin().sum(), [q, k, v])
        return [reduced(own.contiguous(), Op.SUM) for own in gradients]

    return function, (draw(2, 4, 5, 8), draw(2, 2, 5, 8), draw(2, 2, 5, 8))


def small_mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6))


@program
def ddp(draw):
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(small_mlp())
    return training_step(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)), (draw(4, 6),)


@program
def ddp_with_gradients_in_its_buckets(draw):
    model = nn.parallel.DistributedDataParallel(small_mlp(), gradient_as_bucket_view=True)
    step = training_step(model, torch.optim.SGD(model.parameters(), 0.1))
    return lambda x: (step(x), step(-x))[1], (draw(4, 6),)


@program
def fsdp2(draw):
    model, mesh = small_mlp(), init_device_mesh("cpu", (RANKS,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    step = training_step(model, torch.optim.SGD(model.parameters(), 0.1))
    return lambda x: (step(x), step(-x))[1], (draw(4, 6),)


@program
def dtensor(draw):
    mesh = init_device_mesh("cpu", (2, 2))
    weight = distribute_tensor(torch.randn(6, 6) + dist.get_rank(), mesh, [Replicate(), Shard(1)])

    def function(x):
        rows = DTensor.from_local(x, mesh, [Shard(0), Partial()])
        y = (rows @ weight).relu()
        return y.redistribute(mesh, [Shard(1), Replicate()]), y.full_tensor()

    return function, (draw(4, 6),)


@program
def parallelized_module(draw):
    model = nn.Sequential(nn.LayerNorm(6), *small_mlp())
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "3": RowwiseParallel(output_layouts=Shard(1)),
    }
    parallelize_module(model, init_device_mesh("cpu", (RANKS,)), plan)
    return training_step(model, torch.optim.SGD(model.parameters(), 0.1)), (draw(2, 3, 6),)


@program
def transformers_llama(draw):
    import transformers

    config = transformers.distributed.DistributedConfig(tp_size=RANKS)
    model = transformers.AutoModelForCausalLM.from_pretrained(os.environ["TINY_LLAMA"], distributed_config=config)

    def function(input_ids):
        result = model(input_ids, labels=input_ids, use_cache=False)
        result.loss.backward()
        return result.logits, model.model.layers[0].mlp.up_proj.weight.grad, model.model.embed_tokens.weight.grad

    input_ids = (draw(2, 5).abs() * 10).long() % 32
    dist.broadcast(input_ids, 0)
    return function, (input_ids,)


def plain(tensor):
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return (local + 0 if local.is_floating_point() else local).detach().clone()


def main(folder, seed_count):
    dist.init_process_group("gloo")
    results = {}
    for name in PROGRAMS:
        for seed in range(seed_count):
            function, args = build(name, seed)
            outputs = function(*args)
            outputs = [outputs] if isinstance(outputs, torch.Tensor) else outputs
            results[name, seed] = [own.clone() for own in args], list(map(plain, outputs))
    torch.save(results, Path(folder, f"{dist.get_rank()}.pt"))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

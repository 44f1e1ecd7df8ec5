"""Correct scripts in the styles that people write. None may raise an alarm or stop the check."""

import pytest
from checked_scripts import assert_clean, check

pytestmark = pytest.mark.slow

SCRIPTS = {}

SCRIPTS["a convolutional net with accumulation, evaluation and an average of weights"] = """
import contextlib, copy
model = nn.Sequential(
    nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten(),
    nn.Linear(4, 5),
).to(memory_format=torch.channels_last)
average = copy.deepcopy(model)
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=1e-4)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
for epoch in range(2):
    model.train()
    for step in range(2):
        images, labels = torch.randn(4, 3, 8, 8), torch.randint(5, (4,))
        with contextlib.nullcontext() if step else model.no_sync():
            (F.cross_entropy(model(images), labels, label_smoothing=0.1) / 2).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    schedule.step()
    with torch.no_grad():
        for own, other in zip(average.parameters(), model.parameters()):
            own.mul_(0.9).add_(other, alpha=0.1)
    model.eval()
    totals = torch.zeros(2)
    with torch.inference_mode():
        totals[0] += (model(images).topk(2).indices == labels[:, None]).any(1).sum()
        totals[1] += len(labels)
    dist.all_reduce(totals)
    print((totals[0] / totals[1]).item())
"""

SCRIPTS["recurrent and transformer layers with uneven inputs"] = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(10, 8, sparse=True), nn.LSTM(8, 8, batch_first=True)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, tokens):
        return self.layer(self.lstm(self.embedding(tokens))[0])

model = nn.parallel.DistributedDataParallel(Model())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
with model.join():
    for step in range(2 + rank):
        model(torch.randint(10, (2, 5))).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""

SCRIPTS["a vocabulary that is split, in the embedding and in the loss"] = """
class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone())
        return x

    backward = staticmethod(lambda ctx, gradient: gradient)

class Copy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient

table, start = nn.Parameter(torch.randn(8, 6)), 8 * rank
torch.manual_seed(0)
norm = nn.RMSNorm(6)
optimizer = torch.optim.AdamW([table, *norm.parameters()])
for step in range(2):
    tokens = torch.randint(8 * world, (12,))
    is_foreign = (tokens < start) | (tokens >= start + 8)
    own_tokens = tokens - start
    own_tokens[is_foreign] = 0
    hidden = F.embedding(own_tokens, table)
    hidden[is_foreign, :] = 0.0
    logits = Copy.apply(norm(Sum.apply(hidden))) @ table.T
    largest = logits.detach().amax(-1, keepdim=True)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    logits = logits - largest
    target = Sum.apply(logits[torch.arange(12), own_tokens].masked_fill(is_foreign, 0))
    loss = (Sum.apply(logits.exp().sum(-1)).log() - target).mean()
    loss.backward()
    squares = table.grad.square().sum()
    dist.all_reduce(squares)
    size = (squares + norm.weight.grad.square().sum()).sqrt()
    for parameter in (table, norm.weight):
        parameter.grad /= size.clamp(min=1)
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item())
"""

SCRIPTS["sequence parallelism"] = """
class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_gather_single(whole := x.new_empty(len(x) * world, 6), x.contiguous())
        return whole

    backward = staticmethod(lambda ctx, gradient: Scatter.apply(gradient))

class Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.reduce_scatter_single(part := x.new_empty(len(x) // world, 6), x.contiguous())
        return part

    backward = staticmethod(lambda ctx, gradient: Gather.apply(gradient))

up, down, norm = nn.Linear(6, 8), nn.Linear(8, 6, bias=False), nn.LayerNorm(6)
optimizer = torch.optim.Adam(nn.Sequential(up, down, norm).parameters())
for step in range(2):
    y = x + Scatter.apply(down(F.silu(up(Gather.apply(norm(x))))))
    y.square().mean().backward()
    for parameter in norm.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    optimizer.zero_grad()
"""

SCRIPTS["experts with counts that depend on the data"] = """
expert = nn.Linear(6, 6)
torch.manual_seed(0)
router = nn.Linear(6, world)
weights, choices = router(x).softmax(-1).max(-1)
order, sent = choices.argsort(), torch.bincount(choices, minlength=world)
dist.all_to_all_single(received := torch.empty_like(sent), sent)
tokens = x.new_empty(int(received.sum()), 6)
dist.all_to_all_single(tokens, x[order], received.tolist(), sent.tolist())
dist.all_to_all_single(back := torch.empty_like(x), expert(tokens).detach(), sent.tolist(), received.tolist())
print(back[order.argsort()] * weights[:, None])
"""

SCRIPTS["ring attention"] = """
query, keys = x, torch.randn(2, 4, 6)
total, weight = torch.zeros(4, 6), torch.zeros(4, 1)
for step in range(world):
    following = torch.empty_like(keys)
    send = dist.P2POp(dist.isend, keys, (rank + 1) % world)
    works = dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, following, (rank - 1) % world)])
    scores = (query @ keys[0].T).exp()
    total, weight = total + scores @ keys[1], weight + scores.sum(-1, keepdim=True)
    for work in works:
        work.wait()
    keys = following
print(total / weight)
"""

SCRIPTS["a contrastive loss on gathered features"] = """
model = nn.parallel.DistributedDataParallel(nn.Linear(6, 4))
features = F.normalize(model(x))
gathered = [torch.zeros_like(features) for _ in range(world)]
dist.all_gather(gathered, features.detach())
gathered[rank] = features
loss = F.cross_entropy(features @ torch.cat(gathered).T, torch.arange(4) + 4 * rank)
loss.backward()
dist.reduce(loss := loss.detach() / world, 0)
"""

SCRIPTS["local steps, with weights averaged now and then"] = """
model = nn.Linear(6, 6)
for parameter in model.parameters():
    dist.broadcast(parameter.data, 0)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(4):
    optimizer.zero_grad()
    model(x).tanh().sum().backward()
    optimizer.step()
    if step % 2:
        for parameter in model.parameters():
            dist.all_reduce(parameter.data, dist.ReduceOp.AVG)
"""

SCRIPTS["FSDP with tensor parallelism, mixed precision and recomputation"] = """
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
mesh = dist.init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
with torch.device("meta"):
    block = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 6))
parallelize_module(block, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
model = fully_shard(checkpoint_wrapper(block), mesh=mesh["dp"], mp_policy=MixedPrecisionPolicy(torch.bfloat16))
model.to_empty(device="cuda")
torch.manual_seed(mesh["dp"].get_local_rank())
for parameter in model.parameters():
    nn.init.normal_(parameter)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(2):
    model(torch.randn(4, 6, device="cuda")).float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""

SCRIPTS["FSDP without a mesh"] = """
from torch.distributed.fsdp import fully_shard
model = fully_shard(nn.Linear(6, 8).cuda())
model(x).sum().backward()
"""

SCRIPTS["SyncBatchNorm"] = """
model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8))).cuda()
nn.parallel.DistributedDataParallel(model, device_ids=[rank])(x).sin().sum().backward()
"""

SCRIPTS["the first FSDP"] = """
from torch.distributed.fsdp import FullyShardedDataParallel
model = FullyShardedDataParallel(nn.Linear(6, 8), device_id=torch.cuda.current_device())
optimizer = torch.optim.Adam(model.parameters())
for step in range(2):
    model(x).sum().backward()
    optimizer.step()
"""

SCRIPTS["generating with transformers' tensor parallelism"] = """
import transformers
sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 8, "num_key_value_heads": 4}
if rank == 0:
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=32, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("llama", is_main_process=True)
dist.barrier()
config = transformers.distributed.DistributedConfig(tp_size=world)
model = transformers.AutoModelForCausalLM.from_pretrained("llama", distributed_config=config)
print(model.generate(torch.tensor([[1, 2, 3]]).to(model.device), max_new_tokens=3, do_sample=False))
"""


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_correct_script_is_clean(name):
    assert_clean(check(SCRIPTS[name], nproc=4, backend="nccl"))

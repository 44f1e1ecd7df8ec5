"""Wrong numbers in scripts, and the usual kinds of parallelism in which there are none."""

import pytest
from checked_scripts import assert_clean, check, check_file, line_with, only_finding
from support import ROOT

MEGATRON, PIPELINE = (ROOT / "samples" / f"{name}_script.py" for name in ("megatron", "pipeline"))


@pytest.mark.parametrize("sample", [MEGATRON, PIPELINE], ids=lambda path: path.stem)
def test_a_sample_is_clean_and_has_no_unknown_operator(sample):
    outcome = check_file(sample, 4, "--steps", "2")
    assert_clean(outcome)
    assert "does not know" not in "\n".join(outcome.notes)


@pytest.mark.parametrize(
    ("sample", "mistake", "code", "line"),
    [
        (MEGATRON, "rank-0-only", "wait-cycle", "dist.all_reduce(total)"),
        (MEGATRON, "uneven-data", "missing-collective", "async_op=True"),
        (MEGATRON, "group-order", "group-mismatch", "dist.new_group"),
        (MEGATRON, "no-all-reduce", "partial-plus-whole", "return partial + self.bias"),
        (MEGATRON, "early-bias", "counted-n-times", "apply(partial + self.bias"),
        (MEGATRON, "no-backward-all-reduce", "partial-plus-whole", "hidden = F.gelu"),
        (MEGATRON, "no-gradient-sum", "unsummed-gradient", "F.cross_entropy"),
        (MEGATRON, "no-wait", "read-before-wait", "optimizer.step()"),
        (PIPELINE, "blocking-send", "wait-cycle", "dist.send"),
        (PIPELINE, "last-batch", "shape-mismatch", "dist.isend"),
        (PIPELINE, "no-wait", "read-before-wait", "y = self.layers(x)"),
    ],
    ids=lambda value: getattr(value, "stem", value),
)
@pytest.mark.slow
def test_each_mistake_of_a_sample(sample, mistake, code, line):
    size = ["--layers", "1"] if sample is MEGATRON else []
    findings = check_file(sample, 4, "--mistake", mistake, "--steps", "2", *size).findings
    # Attention and the MLP both lack their backward all-reduce.
    assert [finding.code for finding in findings] == [code] * (1 + (mistake == "no-backward-all-reduce"))
    assert line_with(line, sample) in str(findings[0])


SPLIT_MLP = """
torch.manual_seed(0)
x, bias = torch.randn(4, 6), torch.randn(6)
up, down = torch.randn(6, 8).chunk(world, 1)[rank], torch.randn(8, 6).chunk(world)[rank]
y = (x @ up).relu() @ down
"""


@pytest.mark.parametrize(
    ("ending", "code", "line"),
    [
        ("z = y.tanh()\ndist.all_reduce(z)", "partial-nonlinear", "tanh"),
        ("z = y + bias\ndist.all_reduce(z)", "counted-n-times", "y + bias"),
        ("dist.all_reduce(y)\nz = y * 2\ndist.all_reduce(z)", "already-reduced", "all_reduce(z)"),
        ("print(y + x)", "partial-plus-whole", "y + x"),
        ("z = (x @ up).softmax(1) @ down\ndist.all_reduce(z)\ndist.all_reduce(y)", "split-dimension", "softmax"),
    ],
)
def test_what_is_equal_across_ranks_is_seen_and_not_declared(ending, code, line):
    text = only_finding(check(SPLIT_MLP + ending), code)
    assert line_with(line) in text
    assert "Hcom" not in text.partition("fix:")[2].replace("HcomAllReduce_", "")


def test_a_warning_can_be_silenced_in_the_script():
    ending = (
        "import graphsdk as gs\nwith gs.ignore_findings('partial-nonlinear'):\n    z = y.tanh()\ndist.all_reduce(z)"
    )
    assert_clean(check(SPLIT_MLP + ending))


def test_dropout_on_a_whole_value_needs_one_seed():
    ending = "dist.all_reduce(y)\ntorch.manual_seed({})\nz = F.dropout(y, 0.5) @ up @ down\ndist.all_reduce(z)"
    text = only_finding(check(SPLIT_MLP + ending.format("rank")), "dropout-differs")
    assert line_with("dropout") in text
    assert_clean(check(SPLIT_MLP + ending.format(5)))


def test_an_unknown_operator_does_not_stop_a_check():
    ending = """
@torch.library.custom_op("mine::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2

dist.all_reduce(y)
z = twice(torch.fft.rfft(y).abs()) + y.to_sparse().to_dense()[:, :4]
dist.all_reduce(z, dist.ReduceOp.MAX)
w = (x @ up @ down).tanh()
dist.all_reduce(w)
"""
    outcome = check(SPLIT_MLP + ending)
    assert line_with("tanh") in only_finding(outcome, "partial-nonlinear")
    assert f"mine.twice at {line_with('rfft')}" in "\n".join(outcome.notes)


TRAINING = """
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(0.1), nn.Linear(8, 6))
mesh = dist.init_device_mesh("cpu", (world,))
{wrap}
optimizer = {optimizer}
torch.manual_seed(rank + 1)
for step in range(3):
    x = torch.randn(4, 6)
    loss = F.mse_loss(model(x), x)
    loss.backward()
    {after_backward}
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item())
"""
ADAM = "torch.optim.Adam(model.parameters(), 0.01)"
DDP = "model = nn.parallel.DistributedDataParallel(model{})"
FSDP = "from torch.distributed.fsdp import fully_shard\nfully_shard(model[0], mesh=mesh)\nfully_shard(model, mesh=mesh)"
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 1.0)"
FLAT_SUM = (
    "flat = torch.cat([p.grad.flatten() for p in model.parameters()]); dist.all_reduce(flat); "
    "parts = flat.div(world).split([p.numel() for p in model.parameters()]); "
    "[p.grad.copy_(part.view_as(p)) for p, part in zip(model.parameters(), parts)]"
)
ZERO = "ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)"


def training(wrap="", optimizer=ADAM, after_backward="pass"):
    return TRAINING.format(wrap=wrap, optimizer=optimizer, after_backward=after_backward)


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(training(DDP.format(""), after_backward=CLIP), id="DDP"),
        pytest.param(training(DDP.format(", find_unused_parameters=True")), id="DDP with unused parameters"),
        pytest.param(training(DDP.format(", static_graph=True")), id="DDP with a static graph"),
        pytest.param(training(FSDP, after_backward=CLIP), id="FSDP"),
        pytest.param(training(after_backward=FLAT_SUM), id="one flat all-reduce"),
        pytest.param(
            training(after_backward="[dist.all_reduce(p.grad, dist.ReduceOp.AVG) for p in model.parameters()]"),
            id="averaged gradients",
        ),
        pytest.param(
            training(
                "[p.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad)) for p in model.parameters()]"
            ),
            id="hooks",
        ),
        pytest.param(
            training("from torch.distributed.optim import ZeroRedundancyOptimizer\n" + DDP.format(""), ZERO), id="ZeRO"
        ),
    ],
)
@pytest.mark.slow
def test_data_parallelism_is_clean(body):
    assert_clean(check(body))


def test_a_model_that_goes_round_ddp():
    text = only_finding(check(training(DDP.format("") + ".module")), "unsummed-gradient")
    assert "'0.weight'" in text


def test_one_gradient_that_is_not_summed():
    after_backward = "[dist.all_reduce(p.grad) for name, p in model.named_parameters() if name != '1.bias']"
    assert "'1.bias' is equal" in only_finding(check(training(after_backward=after_backward)), "unsummed-gradient")


def test_dropout_with_one_seed_on_different_data():
    body = training(DDP.format("")).replace("manual_seed(rank + 1)", "manual_seed(1)")
    body = body.replace("randn(4, 6)", "randn(4, 6, generator=torch.Generator().manual_seed(rank))")
    assert "add the data-parallel rank to the seed" in only_finding(check(body), "dropout-repeats")


def test_the_parts_of_split_layers_may_come_from_one_seed():
    body = """
    import torch.distributed.nn.functional as collectives
    torch.manual_seed(0)
    up, down = nn.Linear(6, 4), nn.Linear(4, 6, bias=False)
    optimizer = torch.optim.SGD([*up.parameters(), *down.parameters()], 0.1)
    for step in range(2):
        collectives.all_reduce(down(up(torch.randn(4, 6)).relu())).square().mean().backward()
        optimizer.step()
    """
    assert [own for own in check(body).findings if own.code == "unsummed-gradient"] == []


def test_experts_may_come_from_one_seed():
    body = """
    from torch.distributed._functional_collectives import all_to_all_single_autograd as exchange
    torch.manual_seed(0)
    shared, expert = nn.Linear(6, 6), nn.Linear(6, 6)
    optimizer = torch.optim.SGD([*shared.parameters(), *expert.parameters()], 0.1)
    for step in range(2):
        tokens = exchange(shared(x), None, None, dist.group.WORLD)
        exchange(expert(tokens).relu(), None, None, dist.group.WORLD).square().mean().backward()
        for parameter in shared.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()
    """
    assert_clean(check(body))


def test_the_pipeline_schedules_of_torch():
    body = """
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B
    torch.manual_seed(0)
    layer = nn.Linear(6, 6)
    schedule = Schedule1F1B(PipelineStage(layer, rank, world, torch.device("cpu")), 2, F.mse_loss)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    for step in range(2):
        schedule.step(target=x) if rank else schedule.step(x)
        optimizer.step()
    """
    assert_clean(check(body))


def test_a_distributed_checkpoint():
    body = """
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.tensor import DTensor, Shard
    mesh = dist.init_device_mesh("cpu", (world,))
    checkpoint.save({"x": DTensor.from_local(x, mesh, [Shard(0)])}, checkpoint_id="saved")
    loaded = {"x": torch.empty(8, 6)}
    checkpoint.load(loaded, checkpoint_id="saved")
    assert torch.equal(loaded["x"].chunk(2)[rank], x)
    """
    assert_clean(check(body))

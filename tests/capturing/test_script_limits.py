"""Stopping a long script, checking it without values, and leaving no process behind."""

from pathlib import Path

import pytest
from checked_scripts import assert_clean, check, check_file, line_with, only_finding
from support import ROOT, eventually, is_alive

WRITE_PID = "open(f'{rank}.pid', 'w').write(str(os.getpid()))\n"


def assert_all_ended(count):
    pids = [int(path.read_text()) for path in Path().glob("*.pid")]
    assert len(pids) == count
    assert eventually(lambda: not any(map(is_alive, pids)))


def test_an_endless_loop_is_stopped_after_a_number_of_collectives():
    outcome = check(WRITE_PID + "while True:\n    dist.all_reduce(x.clone())", max_collectives=50)
    assert outcome.findings == []
    assert outcome.notes[0] == (
        "--max-collectives 50 stopped the script after 50 collectives on each rank, and the rest is not checked: "
        f"ranks 0, 1 at {line_with('all_reduce')}"
    )
    assert_all_ended(2)


def test_a_rank_that_is_stopped_is_no_hang_for_the_others():
    body = """
    alone = [dist.new_group([0]), dist.new_group([1])][rank]
    for step in range(1 + 100 * rank):
        dist.barrier(alone)
    dist.barrier()
    """
    outcome = check(body, max_collectives=20)
    assert outcome.findings == []
    assert f"rank 0 waiting at barrier ({line_with('barrier()')})" in outcome.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("stall", ["time.sleep(600)", "sum(range(10**13))"])
def test_a_slow_script_is_stopped_after_a_number_of_seconds(stall):
    outcome = check(f"{WRITE_PID}dist.barrier()\nrank and {stall}\ndist.all_reduce(x)", max_seconds=8)
    assert outcome.findings == []
    assert outcome.notes[0].startswith("--max-seconds 8 stopped the script after 1 to 2 collectives on each rank")
    assert_all_ended(2)


def test_a_hang_late_in_a_long_script_is_found():
    body = """
    layer = nn.parallel.DistributedDataParallel(nn.Linear(6, 6))
    for step in range(300 + rank):
        layer(x).sum().backward()
    """
    only_finding(check(body), "missing-collective")


def test_the_children_of_a_hung_script_end_too():
    body = """
    import subprocess
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    open(f"child{rank}.pid", "w").write(str(child.pid))
    dist.recv(x, 1 - rank)
    """
    only_finding(check(body), "wait-cycle")
    assert_all_ended(2)


def test_a_script_without_torch_distributed():
    assert "never called init_process_group" in check("print(torch.ones(1))", backend=None).notes[0]


def test_shapes_only_needs_no_memory_for_weights():
    body = """
    model = nn.Sequential(nn.Linear(6, 1 << 18), nn.Linear(1 << 18, 1 << 18)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    model(x).sum().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad[rank * {}:])
    optimizer.step()
    """
    assert_clean(check(body.format(0), shapes_only=True))
    assert "float32[262144, 6] on rank 0" in only_finding(check(body.format(1), shapes_only=True), "shape-mismatch")


@pytest.mark.parametrize(
    "use", ["x.sum().item()", "bool(x.sum() > 0)", "x.tolist()", "x.numpy()", "x[x > 0]", "x.nonzero()"]
)
def test_shapes_only_names_the_line_that_needs_data(use):
    outcome = check(f"dist.all_reduce(x)\n{use}\ndist.barrier()", shapes_only=True)
    assert f"ranks 0, 1: at {line_with(use)}" in only_finding(outcome, "needs-data")


def test_shapes_only_does_not_take_a_reduced_number_for_the_ranks_own():
    body = """
    count = torch.tensor(rank)
    dist.all_reduce(count)
    if count.item():
        dist.barrier()
    """
    only_finding(check(body, shapes_only=True), "needs-data")


@pytest.mark.parametrize(
    "wrap",
    [
        "model = nn.parallel.DistributedDataParallel(model)",
        "fully_shard(model, mesh=mesh)",
        "parallelize_module(model, mesh, {'0': ColwiseParallel(), '1': RowwiseParallel()})",
    ],
    ids=["DDP", "FSDP", "DTensor"],
)
@pytest.mark.slow
def test_shapes_only_with_the_parallel_parts_of_torch(wrap):
    body = f"""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    names = [None, None]
    dist.all_gather_object(names, f"rank {{rank}}")
    assert names == ["rank 0", "rank 1"]
    mesh = dist.init_device_mesh("cuda", (2,), mesh_dim_names=["all"])["all"]
    model = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 6)).to("cuda")
    {wrap}
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(3 + rank * EXTRA):
        loss = model(x).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"{{loss:.3f}}", loss)
    """
    assert_clean(check(body.replace("EXTRA", "0"), shapes_only=True))
    only_finding(check(body.replace("EXTRA", "1"), shapes_only=True), "missing-collective")


@pytest.mark.parametrize("name", ["megatron", "pipeline"])
@pytest.mark.slow
def test_shapes_only_on_the_samples(name):
    assert_clean(check_file(ROOT / "samples" / f"{name}_script.py", 4, "--steps", "1", shapes_only=True))

"""Scripts that are written for cards, and the surroundings that torchrun would give them."""

import json
from pathlib import Path

import pytest
from checked_scripts import assert_clean, check, only_finding, write
from support import write_table

from graphsdk.capturing import check_script
from graphsdk.topology import choose_table


def test_a_script_for_cuda_and_nccl():
    body = """
    from datetime import timedelta
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    assert torch.cuda.is_available() and dist.is_nccl_available() and torch.cuda.device_count() == 2
    local_rank = int(os.environ["LOCAL_RANK"])
    device = torch.device(f"cuda:{local_rank}")
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", init_method="env://", timeout=timedelta(seconds=5), device_id=device)
    assert dist.get_backend() == "nccl"
    torch.manual_seed(0)
    torch.cuda.manual_seed_all(0)
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True

    data = TensorDataset(torch.randn(16, 6), torch.randint(3, (16,)))
    loader = DataLoader(data, 4, sampler=DistributedSampler(data), num_workers=1, pin_memory=True)
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3)).cuda(local_rank)
    model = torch.compile(nn.parallel.DistributedDataParallel(model.to(local_rank), device_ids=[local_rank]))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cuda")
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for x, y in loader:
        x, y = x.cuda(non_blocking=True), y.to(device, non_blocking=True)
        with torch.autocast("cuda"), torch.cuda.stream(torch.cuda.Stream()):
            logits = model(x)
            loss = F.cross_entropy(logits, y)
        assert logits.dtype == torch.float16 and logits.is_cuda
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    end.record()
    torch.cuda.synchronize()
    print(start.elapsed_time(end), torch.cuda.max_memory_allocated(), torch.cuda.get_device_name())

    total = torch.ones(2, device="cuda") + torch.randn(2, generator=torch.Generator("cuda"), device=device) * 0
    dist.all_reduce(total)
    assert total.cpu().tolist() == [2, 2]
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), "weights.pt")
    dist.barrier(device_ids=[local_rank])
    model.load_state_dict(torch.load("weights.pt", map_location={"cuda:0": f"cuda:{local_rank}"}))
    dist.destroy_process_group()
    """
    assert_clean(check(body, backend=None))


def test_a_script_for_torch_npu_and_hccl():
    body = """
    import torch_npu
    from torch_npu.contrib import transfer_to_npu

    local_rank = int(os.environ["LOCAL_RANK"])
    assert torch_npu.npu.is_available() and torch.npu.device_count() == 2
    torch_npu.npu.set_device(local_rank)
    dist.init_process_group(backend="hccl", rank=local_rank, world_size=2)
    device = torch.device(f"npu:{local_rank}")
    mesh = dist.init_device_mesh("npu", (2,))
    group = dist.new_group([0, 1], backend="hccl")

    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(6, 2).npu().to("npu:0"), device_ids=[local_rank])
    with torch.npu.amp.autocast(), torch.autocast("npu", dtype=torch.bfloat16):
        loss = model(torch.full((4, 6), float(local_rank), device=f"npu:{local_rank}")).sum()
    loss.backward()
    y = torch.ones(2).npu() + torch.ones(2).to(device) + torch.ones(2).to("npu", torch.float32)
    dist.all_reduce(y, group=group)
    torch.npu.synchronize()
    assert y.tolist() == [6, 6] and dist.get_backend(group) == "hccl"
    """
    assert_clean(check(body, backend=None))


def test_an_operator_of_torch_npu_is_refused_by_name():
    text = only_finding(check("import torch_npu\ntorch_npu.npu_rms_norm(x, x[0])"), "rank-raised")
    assert "torch_npu.npu_rms_norm needs an NPU" in text


def test_the_variables_of_torchrun_and_of_the_rank_table():
    table = choose_table(write_table({"first": [4, 5], "second": [2, 3]}), None)
    script = write("import json\njson.dump([sys.argv, __name__, dict(os.environ)], open(f'{rank}.json', 'w'))")
    assert_clean(check_script(table, script, ["--lr", "a b"])[0])
    arguments, name, variables = json.loads(Path("3.json").read_text())
    assert (arguments, name) == (["train.py", "--lr", "a b"], "__main__")
    expected = {"RANK": "3", "LOCAL_RANK": "1", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "1"}
    expected |= {"RANK_ID": "3", "RANK_SIZE": "4", "DEVICE_ID": "3", "RANK_TABLE_FILE": str(table.path)}
    assert {name: variables[name] for name in expected} == expected


def test_a_script_that_starts_its_own_ranks():
    body = """
    def work(rank, world):
        dist.init_process_group("nccl", "tcp://127.0.0.1:1", rank=rank, world_size=world)
        y = torch.tensor(rank + 1)
        dist.all_reduce(y)
        assert y == 3

    if __name__ == "__main__":
        torch.multiprocessing.spawn(work, (2,), nprocs=2)
    """
    assert_clean(check(body, backend=None))
    assert "check it with --nproc 2" in only_finding(check(body, nproc=3, backend=None), "rank-raised")


def test_a_script_imports_the_modules_beside_it():
    Path("layers.py").write_text("import torch.distributed as dist\n\ndef total(x):\n    dist.all_reduce(x)\n")
    text = only_finding(check("import layers\n(lambda: rank or layers.total(x))()"), "missing-collective")
    assert "layers.py:4, from train.py:11" in text


def test_the_process_group_can_be_made_again():
    body = """
    dist.all_reduce(x)
    dist.destroy_process_group()
    dist.init_process_group("gloo")
    dist.barrier()
    """
    assert_clean(check(body))


def test_a_sum_with_a_factor():
    body = """
    y = torch.full((2,), rank + 1.0)
    dist.all_reduce(y, dist._make_nccl_premul_sum(0.5))
    assert y.tolist() == [1.5, 1.5]
    """
    assert_clean(check(body, backend="nccl"))


def test_a_rank_has_no_network_socket():
    body = """
    import socket
    dist.all_reduce(x, group=dist.new_group([0, 1]))
    for number in os.listdir("/proc/self/fd"):
        if os.path.exists(f"/proc/self/fd/{number}") and "socket" in os.readlink(f"/proc/self/fd/{number}"):
            assert socket.socket(fileno=os.dup(int(number))).family == socket.AF_UNIX
    """
    assert_clean(check(body))


def test_a_group_of_one_rank():
    body = """
    alone, _ = dist.new_subgroups(1)
    y, gathered, scattered = x.clone(), torch.empty(4, 6), torch.empty(4, 6)
    dist.all_reduce(y, dist.ReduceOp.AVG, alone)
    dist.broadcast(y, rank, alone)
    dist.all_gather([gathered], y, alone)
    dist.reduce_scatter_single(scattered, gathered, group=alone)
    assert torch.equal(scattered, x)
    """
    assert_clean(check(body))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_sync_batch_norm_computes_what_one_device_does_on_the_whole_batch(momentum):
    body = f"""
    torch.manual_seed(0)
    whole, slopes = torch.randn(5, 3, 4, requires_grad=True), torch.randn(5, 3, 4)
    reference, layer = nn.BatchNorm1d(3, momentum={momentum}), nn.SyncBatchNorm(3, momentum={momentum})
    expected = reference(whole)
    expected.backward(slopes)
    part = whole.detach().chunk(2)[rank].requires_grad_()
    y = layer(part)
    y.backward(slopes.chunk(2)[rank])
    torch.testing.assert_close([y, part.grad], [expected.chunk(2)[rank], whole.grad.chunk(2)[rank]])
    torch.testing.assert_close(layer.state_dict(), reference.state_dict())
    """
    assert [own for own in check(body, backend="nccl").findings if own.severity == "error"] == []

"""Tensors that are used before a wait, and collectives on strided views."""

import pytest
from checked_scripts import assert_clean, check, line_with, only_finding


@pytest.mark.parametrize(
    "use", ["y = x + 1", "y = x[2].sum()", "x.tolist()", "print(x)", "x.numpy()", "x[0, 0].item()"]
)
def test_a_result_that_is_read_before_its_wait(use):
    text = only_finding(check(f"work = dist.all_reduce(x, async_op=True)\n{use}\nwork.wait()"), "read-before-wait")
    assert f"a tensor of all_reduce ({line_with('all_reduce')}) is read" in text
    assert f"read at {line_with(use)}" in text


def test_a_buffer_that_is_changed_while_it_is_sent():
    body = """
    work = dist.irecv(x, 0) if rank else dist.isend(x, 1)
    if rank == 0:
        x.zero_()
    work.wait()
    """
    text = only_finding(check(body), "write-before-wait")
    assert f"rank 0: changed at {line_with('zero_')}" in text


def test_uses_that_are_safe_before_a_wait():
    body = """
    y = x.clone()
    works = [dist.all_reduce(x[:2], async_op=True), dist.irecv(y, 0) if rank else dist.isend(y, 1)]
    x[2:] += 1
    views = x.T, x.shape, torch.empty_like(x)
    if rank == 0:
        y.sum()
    for work in works:
        work.wait()
    x.sum()
    """
    assert_clean(check(body))


def test_a_misuse_in_a_loop_is_reported_once():
    body = """
    for step in range(20):
        work = dist.all_reduce(x, async_op=True)
        x.sum()
        x.max()
        work.wait()
    """
    text = only_finding(check(body), "read-before-wait")
    assert line_with("x.sum") in text


def test_a_card_completes_the_collectives_of_a_group_in_order():
    body = """
    dist.all_reduce(x, async_op=True)
    dist.all_reduce(torch.ones(1))
    x.sum()
    """
    assert_clean(check(body, backend="nccl"))
    only_finding(check(body, backend="gloo"), "read-before-wait")


def test_synchronizing_a_card_waits_for_its_collectives():
    assert_clean(check("dist.all_reduce(x, async_op=True)\ntorch.cuda.synchronize()\nx.sum()", backend="nccl"))


@pytest.mark.parametrize(
    ("backend", "call"),
    [
        ("gloo", "dist.all_reduce(x[:, :2])"),
        ("gloo", "dist.broadcast(x[::2], 0)"),
        ("gloo", "dist.recv(torch.empty(6, 4), 0) if rank else dist.send(x.T, 1)"),
        ("nccl", "dist.all_gather_into_tensor(torch.empty(12, 4), x.T)"),
        ("hccl", "dist.all_reduce(x[:, 0])"),
    ],
)
def test_a_collective_on_a_strided_view(backend, call):
    text = only_finding(check(call, backend=backend), "strided-view")
    assert line_with(call) in text
    assert "strides" in text


def test_views_that_a_backend_takes():
    body = """
    dist.all_reduce(x[1:3])
    dist.all_reduce(x.T)
    dist.all_gather(list(torch.empty(4, 12).chunk(2, 1)), x)
    """
    assert_clean(check(body))

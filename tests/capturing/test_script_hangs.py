"""What makes the ranks of a script hang or disagree, and the lines that are named for it."""

import pytest
from checked_scripts import assert_clean, check, line_with, only_finding


def test_a_collective_that_one_rank_skips():
    outcome = check("if rank != 2:\n    dist.all_reduce(x)", nproc=3)
    text = only_finding(outcome, "missing-collective")
    assert f"ranks 0, 1: all_reduce ({line_with('all_reduce')})" in text
    assert "rank 2: ended before any collective" in text


@pytest.mark.parametrize(
    ("code", "call"),
    [
        ("shape-mismatch", "dist.all_reduce(x[rank:])"),
        ("shape-mismatch", "dist.all_reduce(x.reshape(6, 4) if rank else x)"),
        ("dtype-mismatch", "dist.all_reduce(x.half() if rank else x.bfloat16())"),
        ("reduction-mismatch", "dist.all_reduce(x, dist.ReduceOp.AVG if rank else dist.ReduceOp.SUM)"),
        ("root-mismatch", "dist.broadcast(x, rank)"),
        ("operator-mismatch", "dist.barrier() if rank else dist.all_reduce(x)"),
        ("count-mismatch", "dist.all_to_all_single(torch.empty(4, 6), x, [2, 2], [1, 3])"),
        ("tag-mismatch", "dist.recv(x, 0, tag=1) if rank else dist.send(x, 1, tag=2)"),
        ("wait-cycle", "dist.recv(x, 1 - rank)"),
        ("wait-cycle", "dist.send(x, 1 - rank)"),
        ("unmatched-send", "rank or dist.send(x, 1)"),
        ("unmatched-send", "rank or dist.isend(x, 1)"),
        ("unmatched-receive", "rank or dist.recv(x)"),
        ("missing-collective", "rank or dist.all_gather_object([None, None], 'text')"),
        ("missing-collective", "rank or dist.all_reduce(x, async_op=True)"),
    ],
)
def test_ranks_that_disagree(code, call):
    text = only_finding(check(call), code)
    assert line_with(call) in text
    assert "Hcom" not in text
    assert "hccl_world_group" not in text
    assert "site-packages" not in text


def test_only_gloo_matches_by_tags():
    assert_clean(check("dist.recv(x, 0, tag=1) if rank else dist.send(x, 1, tag=2)", backend="nccl"))


def test_groups_that_are_entered_in_different_orders():
    body = """
    row_group = dist.new_group()
    column_group = dist.new_group()
    for group in (row_group, column_group) if rank else (column_group, row_group):
        dist.all_reduce(x, group=group)
    """
    text = only_finding(check(body), "wait-cycle")
    assert f"rank 0: all_reduce ({line_with('all_reduce')}) in 'column_group' (ranks 0, 1) waits for rank 1" in text
    assert "in 'row_group' (ranks 0, 1) waits for rank 0" in text


def test_groups_that_are_made_in_different_orders():
    body = """
    for ranks in ([0, 1], [1, 2]) if rank else ([1, 2], [0, 1]):
        dist.new_group(ranks)
    """
    text = only_finding(check(body, nproc=3), "group-mismatch")
    assert "[1, 2] on rank 0 against [0, 1] on ranks 1, 2" in text
    assert line_with("new_group") in text


def test_groups_that_only_their_members_make():
    body = """
    group = dist.new_group([rank // 2 * 2, rank // 2 * 2 + 1], use_local_synchronization=True)
    y = torch.tensor(float(rank))
    dist.all_reduce(y, group=group)
    assert y == [1, 1, 5, 5][rank]
    """
    assert_clean(check(body, nproc=4))


@pytest.mark.parametrize(
    ("afterwards", "code"),
    [("", "missing-collective"), ("dist.barrier()", "operator-mismatch")],
    ids=["end", "barrier"],
)
def test_a_rank_that_leaves_its_loop_early(afterwards, code):
    body = f"""
    for step in range(10):
        if rank == 1 and step == 7:
            break
        dist.all_reduce(x.clone())
    {afterwards}
    """
    text = only_finding(check(body), code)
    assert f"all_reduce ({line_with('all_reduce')}) is reached 8 times on rank 0 and 7 times on rank 1" in text
    assert "loop" in text.partition("fix:")[2]


def test_a_branch_that_depends_on_values_is_followed():
    body = """
    count = torch.tensor(rank + 1)
    dist.all_reduce(count)
    if count.item() == {} + rank:
        dist.barrier()
    """
    only_finding(check(body.format(3)), "missing-collective")
    outcome = check(body.format(7))
    assert_clean(outcome)
    assert f"item() at {line_with('item()')}" in "\n".join(outcome.notes)


def test_a_backward_collective_names_its_forward_line():
    body = """
    class Copy(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, gradient):
            dist.all_reduce(gradient.clone())
            return gradient

    y = Copy.apply(x.requires_grad_(rank == 0)) * nn.Parameter(torch.ones(6))
    y.sum().backward()
    """
    text = only_finding(check(body), "missing-collective")
    assert f"({line_with('all_reduce')}, in the backward pass of {line_with('Copy.apply')})" in text


def test_a_hang_in_ddp_is_at_the_line_of_the_script():
    body = """
    model = nn.parallel.DistributedDataParallel(nn.Linear(6, 2))
    for step in range(3 + rank):
        model(x).sum().backward()
    """
    text = only_finding(check(body), "missing-collective")
    assert line_with("backward()") in text
    assert "in the backward pass" in text
    assert "site-packages" not in text


def test_a_hang_in_fsdp_is_at_the_line_of_the_script():
    body = """
    from torch.distributed.fsdp import fully_shard
    model = fully_shard(nn.Linear(6, 2), mesh=dist.init_device_mesh("cpu", (2,)))
    if rank == 0:
        model(x)
    """
    text = only_finding(check(body), "missing-collective")
    assert f"{line_with('model(x)')}, by FSDP" in text


def test_a_rank_that_raises_is_the_cause_of_the_others_waiting(capfd):
    body = """
    if rank == 1:
        {}["key"]
    dist.barrier()
    """
    text = only_finding(check(body, nproc=3), "rank-raised")
    assert "rank 1 failed: KeyError: 'key'" in text
    assert f"rank 1: at {line_with('key')}" in text
    assert f"ranks 0, 2: would wait for ever at barrier ({line_with('barrier')})" in text
    traceback = capfd.readouterr().err
    assert "KeyError" in traceback
    assert "graphsdk" not in traceback


@pytest.mark.parametrize(
    ("ending", "code", "said"),
    [
        ("sys.exit(3)", "rank-raised", "it exits with 3"),
        ("os._exit(3)", "rank-raised", "its process"),
        ("os.kill(os.getpid(), 9)", "rank-raised", "SIGKILL"),
        ("sys.exit()", "missing-collective", "rank 1 has ended"),
        ("os._exit(0)", "missing-collective", "rank 1 has ended"),
    ],
)
def test_a_rank_that_exits(ending, code, said):
    assert said in only_finding(check(f"rank and {ending}\ndist.barrier()"), code)


def test_a_hang_is_found_although_the_script_catches_errors_and_polls():
    body = """
    try:
        work = dist.irecv(x, 1 - rank)
        while not work.is_completed():
            pass
    except BaseException:
        dist.barrier()
    """
    only_finding(check(body), "wait-cycle")


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("dist.all_gather([x], x)", "the list has 1 tensors, but the group has 2 ranks"),
        ("dist.all_gather_into_tensor(torch.empty(4, 6), x)", "[4, 6] is not 2 blocks"),
        ("dist.all_to_all_single(x[:3].clone(), x[:3])", "does not divide among 2 ranks"),
        ("dist.broadcast(x, 5)", "5"),
    ],
)
def test_arguments_that_a_backend_refuses(call, said):
    assert said in only_finding(check(call), "rank-raised").partition("\n")[0]


def test_a_collective_in_another_thread_is_refused():
    body = """
    import threading
    thread = threading.Thread(target=lambda: dist.all_reduce(x))
    thread.start()
    thread.join()
    """
    assert "only in the main thread" in only_finding(check(body), "rank-raised")

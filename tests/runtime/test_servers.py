"""Ranks on two servers, which are network namespaces."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from namespaces import HOSTS, SECOND_LINK, inside, ip, sent_on
from support import GRAPHSDK, WORLD, finish, graph_of, started, write_script, write_table

from graphsdk import ops

pytestmark = pytest.mark.slow

SUM = """
    with gs.Session() as session:
        for _ in range(int(os.environ.get("STEPS", 1))):
            print(int(session.run(all_reduce_graph(), {"x": np.full(250_000, 10.0**RANK)})[0].max()), flush=True)
"""


@contextlib.contextmanager
def on_both(spaces, servers, command, tables=("table.json",) * 2, variables=({}, {})):
    with contextlib.ExitStack() as stack:
        launchers = []
        for space, server, table, own in zip(spaces, servers, tables, variables, strict=True):
            world = ["--rank-table", table, "--server-id", server]
            launcher = started(*inside(space), *GRAPHSDK, command[0], *world, *command[1:], **own)
            launchers.append(stack.enter_context(launcher))
        yield launchers


@pytest.mark.parametrize(
    ("servers", "variables", "link"),
    [
        (HOSTS, [{}, {}], "main0"),
        (HOSTS, [{"TEST_TRANSPORT": "shm"}] * 2, "main0"),
        (HOSTS, [{"TEST_TRANSPORT": "shm", "TEST_ENGINE": "native"}] * 2, "main0"),
        (["box_a", "box_b"], [{"MASTER_ADDR": SECOND_LINK[0], "MASTER_PORT": 4000}] * 2, "fast0"),
        (HOSTS, [{"HCCL_SOCKET_IFNAME": "fa"}, {"HCCL_SOCKET_IFNAME": "^=main0"}], "fast0"),
        (HOSTS, [{"HCCL_IF_IP": address, "HCCL_SOCKET_IFNAME": "main"} for address in SECOND_LINK], "fast0"),
    ],
    ids=["host_ip", "shm within each server", "native engine", "MASTER_ADDR", "HCCL_SOCKET_IFNAME", "HCCL_IF_IP"],
)
def test_four_ranks_on_two_servers(spaces, servers, variables, link):
    write_table({server: [0, 1] for server in servers})
    with on_both(spaces, servers, ["launch", write_script(SUM)], variables=variables) as launchers:
        for result in map(finish, launchers):
            assert (result.returncode, result.stdout) == (0, "1111\n" * 2), result.stderr
    assert [name for name in ("main0", "fast0") if sent_on(spaces[1], name) > 10**6] == [link]


def resolve_as_debian_does(spaces):
    """node0 is the first server, which alone takes that name for 127.0.1.1."""
    for space, address in zip(spaces, ("127.0.1.1", HOSTS[0]), strict=True):
        Path(f"{space}.hosts").write_text(f"127.0.0.1 localhost\n{address} node0\n")


@pytest.mark.parametrize(
    ("where", "variables"),
    [
        ((0, 1), [{"MASTER_ADDR": "node0"}] * 2),
        ((0, 1), [{"MASTER_ADDR": "node0", "HCCL_IF_IP": address} for address in SECOND_LINK]),
        ((0, 1), [{"MASTER_ADDR": "0.0.0.0"}, {"MASTER_ADDR": HOSTS[0]}]),
        ((0, 0), [{"MASTER_ADDR": "node0"}] * 2),
        ((0, 0), [{"MASTER_ADDR": "127.0.0.2"}] * 2),
    ],
    ids=["host name", "host name and HCCL_IF_IP", "wildcard", "host name on one machine", "loopback on one machine"],
)
def test_a_master_addr_that_is_loopback_on_its_own_server(spaces, where, variables):
    resolve_as_debian_does(spaces)
    write_table({"box_a": [0, 1], "box_b": [0, 1]})
    machines = [spaces[at] for at in where]
    with on_both(machines, ["box_a", "box_b"], ["launch", write_script(SUM)], variables=variables) as launchers:
        for result in map(finish, launchers):
            assert (result.returncode, result.stdout) == (0, "1111\n" * 2), result.stderr


def test_ranks_that_wait_on_loopback_for_another_machine_say_so(spaces):
    write_table({"box_a": [0], "box_b": [0]})
    variables = [{"MASTER_ADDR": "localhost", "HCCL_CONNECT_TIMEOUT": 1}] * 2
    with on_both(spaces, ["box_a", "box_b"], ["launch", write_script(SUM)], variables=variables) as launchers:
        for result in map(finish, launchers):
            assert result.returncode == 1 and "On this server localhost is loopback" in result.stderr


@pytest.mark.parametrize("rank", [0, 1])
def test_loopback_is_not_advertised_to_another_machine(spaces, rank):
    write_table({server: [0] for server in HOSTS})
    variables = [{"HCCL_SOCKET_IFNAME": "lo"} if at == rank else {} for at in range(2)]
    with on_both(spaces, HOSTS, ["launch", write_script(SUM)], variables=variables) as launchers:
        result = finish(launchers[rank])
        assert result.returncode == 1 and f"puts rank {rank} on loopback" in result.stderr


def test_run_writes_each_servers_own_results_and_meets_at_a_server_id(spaces):
    path = Path(write_table({server: [0] for server in HOSTS}))
    path.write_text(path.read_text().replace("host_ip", "note"))
    graph_of(lambda x: ops.HcomAllGather(x, 2, WORLD), [np.ones(1)]).save("g.pbtxt")
    for rank in range(2):
        np.savez(f"{rank}.npz", x0=[rank + 1.0])
    os.mkdir("out")
    Path("out/rank2.npz").write_text("from a larger world")
    with on_both(spaces, HOSTS, ["run", "g.pbtxt", "--input", "0.npz", "1.npz", "--out", "out"]) as launchers:
        assert [finish(launcher).stdout.split(":")[0] for launcher in launchers] == [
            f"wrote out/rank{r}.npz" for r in (0, 1)
        ]
    assert [np.load(f"out/rank{rank}.npz")["output_0"].tolist() for rank in range(2)] == [[1, 2]] * 2
    assert sorted(os.listdir("out")) == ["rank0.npz", "rank1.npz"]


def test_a_peer_with_another_table_is_refused(spaces):
    tables = [write_table({HOSTS[0]: [0], HOSTS[1]: [device]}, f"{device}.json") for device in (0, 5)]
    with on_both(spaces, HOSTS, ["launch", write_script(SUM)], tables) as launchers:
        for result in map(finish, launchers):
            assert (result.returncode, result.stdout) == (1, "")
            assert "rank 1 has a different rank table" in result.stderr


@pytest.mark.parametrize("is_within_a_message", [False, True])
def test_a_cut_link_ends_both_sides_at_the_time_out(spaces, is_within_a_message):
    write_table({server: [0] for server in HOSTS})
    variables = [{"STEPS": 10**4, "HCCL_EXEC_TIMEOUT": 2}] * 2
    with on_both(spaces, HOSTS, ["launch", write_script(SUM)], variables=variables) as launchers:
        assert launchers[0].stdout.readline() == "11\n"
        if is_within_a_message:  # Half a megabyte takes seconds at this rate.
            try:
                ip(f"netns exec {spaces[1]} tc qdisc add dev main0 root tbf rate 1mbit burst 32kb latency 1s")
            except subprocess.CalledProcessError as error:
                pytest.skip(f"cannot slow the link down: {error.stderr}")
            time.sleep(0.3)
        ip(f"-n {spaces[1]} link set main0 down")
        for rank, launcher in enumerate(launchers):
            result = finish(launcher, seconds=20)
            assert result.returncode == 1
            assert f"rank {1 - rank} is missing" in result.stderr
            assert f"rank {rank}: waiting at HcomAllReduce_0" in result.stderr

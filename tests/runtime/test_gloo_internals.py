"""The transport on a torch that lacks the private parts of gloo. Each rank hides them before it connects."""

import shutil

import pytest
import torch
from support import by_hand, write_script

from graphsdk import ConfigError
from graphsdk.runtime.transport.gloo_internals import GlooGroup

SUM_AND_SOCKETS = """
    import os, subprocess, torch
    gloo = torch.distributed.ProcessGroupGloo
    # The two ranks lack different parts.
    delattr(*[(gloo, "_Options"), (gloo._Options, "_devices")][RANK])
    b = gs.GraphBuilder()
    graph = b.build_and_reset([ops.HcomAllReduce(b.create_input(0, name="x"), "sum", WORLD)])
    with gs.Session(timeout=60) as session:
        (total,) = session.run(graph, {"x": np.float32([10**RANK])})
        listing = subprocess.run(["ss", "-Htlnp"], capture_output=True, text=True).stdout.splitlines()
    hosts = {line.split()[3].rpartition(":")[0] for line in listing if f"pid={os.getpid()}," in line}
    print(total[0], *hosts, os.environ["GLOO_SOCKET_IFNAME"])
"""


def one_rank(host):
    return GlooGroup(torch.distributed.HashStore(), rank=0, world_size=1, host=host, seconds=5)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ss"), reason="needs ss, from iproute2")
def test_without_the_private_options_ranks_connect_and_stay_on_loopback():
    # gloo would fail on the user's interface, which does not exist. The variable must be restored afterwards.
    for result in by_hand(write_script(SUM_AND_SOCKETS), [0, 1], GLOO_SOCKET_IFNAME="absent0"):
        assert result.stdout.split() == ["11.0", "127.0.0.1", "absent0"], result.stderr


def test_without_the_private_options_an_address_that_no_interface_name_selects_is_refused(monkeypatch):
    one_rank("127.0.0.2")
    monkeypatch.delattr(torch.distributed.ProcessGroupGloo, "_Options")
    one_rank("127.0.0.1")
    with pytest.raises(ConfigError, match="to listen on 127.0.0.2 alone; install") as error:
        one_rank("127.0.0.2")
    assert torch.__version__ in str(error.value)


def test_a_torch_without_gloo_is_named(monkeypatch):
    monkeypatch.delattr(torch.distributed, "ProcessGroupGloo")
    with pytest.raises(ConfigError, match="has no gloo process group.*pip install"):
        one_rank("127.0.0.1")
